// The peer: the official TypeScript SDK's events server, with one emit-only type and an ingest route.
// It gets a keep-alive sender, since its own opens a connection for each delivery.
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { Agent, request } from "node:https";
import type { AddressInfo } from "node:net";
import { text } from "node:stream/consumers";
import { toNodeHandler } from "@modelcontextprotocol/node";
import { createMcpHandler, McpServer } from "@modelcontextprotocol/server";
import { EventsExtension, type WebhookSender } from "@modelcontextprotocol/server/ext/events";
import { z } from "zod";

const [certificate = "", callbackOrigin = ""] = process.argv.slice(2);
const agent = new Agent({ keepAlive: true, maxSockets: 256, ca: readFileSync(certificate) });

const send: WebhookSender = ({ url, headers, body }) =>
  new Promise((resolve) => {
    const outgoing = request(url, { method: "POST", agent, headers }, (response) => {
      let answer = "";
      response.on("data", (chunk) => {
        answer += chunk;
      });
      response.on("end", () => resolve({ status: response.statusCode ?? 0, body: answer }));
    });
    outgoing.on("error", () => resolve({ error: "connection_refused" }));
    outgoing.end(body);
  });

const events = new EventsExtension({
  webhookSender: send,
  webhookTtlMs: 3_600_000,
  trustedOrigins: [callbackOrigin],
  getPrincipal: () => "bench",
  maxSubscriptions: 10_000_000,
  emitBuffer: { maxEvents: 100_000 },
  onerror: (error) => console.error(error),
});
const kind = events.registerEvent("bench.event", {
  emitOnly: true,
  inputSchema: z.object({ key: z.string().optional(), not: z.array(z.string()).optional() }),
  payloadSchema: z.looseObject({ seq: z.number(), sent: z.number(), key: z.string(), text: z.string() }),
  match: (_context, event, filters) => filters.key === undefined || filters.key === event.data.key,
});

const mcp = toNodeHandler(
  createMcpHandler(() => new McpServer({ name: "peer", version: "1" }, { extensions: [events] })),
);
const server = createServer(async (incoming, outgoing) => {
  if (incoming.url !== "/ingest") return mcp(incoming, outgoing);
  for (const line of (await text(incoming)).trimEnd().split("\n")) await kind.emit({ data: JSON.parse(line).data });
  outgoing.writeHead(202, { "content-length": 0 }).end();
});
server.keepAliveTimeout = 600_000;
server.listen(0, "127.0.0.1", () => console.log((server.address() as AddressInfo).port));
