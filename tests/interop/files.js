// A stdio server on the official SDK, with two tools that list a folder.
import { readdirSync } from "node:fs";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { z } from "zod";

const server = new McpServer({ name: "files", version: "1" });
const inputSchema = { folder: z.string() };
const list = (folder) => readdirSync(folder).map((topic) => ({ topic }));

server.registerTool("structured", { inputSchema }, ({ folder }) => ({
  content: [{ type: "text", text: "These are the files." }],
  structuredContent: { files: list(folder) },
}));
server.registerTool("text", { inputSchema }, ({ folder }) => ({
  content: [{ type: "text", text: JSON.stringify(list(folder)) }],
}));
await server.connect(new StdioServerTransport());
