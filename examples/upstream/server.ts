// A small MCP server on the official TypeScript SDK. It knows nothing of events or of Rookery.
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { toNodeHandler } from "@modelcontextprotocol/node";
import { createMcpHandler, McpServer } from "@modelcontextprotocol/server";
import { z } from "zod";

let mailboxes = 0;

function mailServer(): McpServer {
  const server = new McpServer({ name: "mail", version: "1.0.0" });
  server.registerTool("email_mailboxes_create", { outputSchema: z.object({ id: z.string() }) }, () => {
    const mailbox = { id: `mbx_${++mailboxes}` };
    return { content: [{ type: "text", text: JSON.stringify(mailbox) }], structuredContent: mailbox };
  });
  const reply = z.object({ thread_id: z.string(), seconds: z.number().default(0) });
  server.registerTool("email_reply", { inputSchema: reply }, async ({ thread_id, seconds }, { mcpReq }) => {
    const progressToken = mcpReq._meta?.progressToken;
    if (progressToken !== undefined) {
      await mcpReq.notify({ method: "notifications/progress", params: { progressToken, progress: 1 } });
    }
    await sleep(seconds * 1000, undefined, { signal: mcpReq.signal }).catch(() => console.log("cancelled"));
    return { content: [{ type: "text", text: `Replied in ${thread_id}.` }] };
  });
  return server;
}

const http = createServer(toNodeHandler(createMcpHandler(mailServer)));
http.listen(Number(process.argv[2] ?? 3000), "127.0.0.1", () => {
  console.log(`Listening on http://127.0.0.1:${(http.address() as AddressInfo).port}/mcp`);
});
