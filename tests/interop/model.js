// A model that speaks Anthropic's Messages API and OpenAI's Responses API, and records each request.
// It answers a prompt of the form `CALL tool {arguments}` by calling that tool of Rookery's, and all else with "Done."
import { createServer } from "node:http";
import { text } from "node:stream/consumers";

let made = 0;
const newId = (prefix) => `${prefix}_${++made}`;

/** The call that the latest prompt asks for, unless it has been made. */
function askedCall(items, isResult) {
  const at = items.findLastIndex((item) => item.role === "user" && JSON.stringify(item).includes("CALL "));
  if (at < 0 || items.slice(at + 1).some(isResult)) return undefined;
  const { content } = items[at];
  const prompt = typeof content === "string" ? content : content.map((part) => part.text).join("\n");
  const [, name, input] = prompt.match(/CALL (\w+) (\{.*\})/) ?? [];
  return name && { name, input };
}

function messages(request) {
  const isResult = (message) => JSON.stringify(message).includes('"tool_result"');
  const call = request.tools?.length && askedCall(request.messages, isResult);
  const usage = { input_tokens: 1, output_tokens: 1 };
  const [block, delta] = call
    ? [
        { type: "tool_use", id: newId("toolu"), name: `mcp__rookery__${call.name}`, input: {} },
        { type: "input_json_delta", partial_json: call.input },
      ]
    : [
        { type: "text", text: "" },
        { type: "text_delta", text: "Done." },
      ];
  return [
    {
      type: "message_start",
      message: { id: newId("msg"), type: "message", role: "assistant", model: request.model, content: [], usage },
    },
    { type: "content_block_start", index: 0, content_block: block },
    { type: "content_block_delta", index: 0, delta },
    { type: "content_block_stop", index: 0 },
    { type: "message_delta", delta: { stop_reason: call ? "tool_use" : "end_turn" }, usage },
    { type: "message_stop" },
  ];
}

function responses(request) {
  const call = request.tools?.length && askedCall(request.input, (item) => item.type === "function_call");
  const id = newId("resp");
  const item = call
    ? {
        type: "function_call",
        call_id: newId("call"),
        namespace: "mcp__rookery",
        name: call.name,
        arguments: call.input,
      }
    : { type: "message", role: "assistant", id: newId("msg"), content: [{ type: "output_text", text: "Done." }] };
  return [
    { type: "response.created", response: { id } },
    { type: "response.output_item.done", item },
    { type: "response.completed", response: { id } },
  ];
}

/** While `model.gate` is a promise, answers wait for it. */
export function mockModel() {
  const model = { requests: [] };
  model.server = createServer(async (incoming, outgoing) => {
    const answer = { "/v1/messages": messages, "/v1/responses": responses }[incoming.url.split("?")[0]];
    if (!answer || incoming.method !== "POST") return outgoing.writeHead(404).end();
    const body = await text(incoming);
    const at = performance.now();
    const request = JSON.parse(body);
    // An agent also asks for titles and the like, with no tools.
    if (request.tools?.length)
      model.requests.push({ at, items: request.messages ?? request.input, tools: request.tools });
    await model.gate;
    outgoing.writeHead(200, { "content-type": "text/event-stream" });
    outgoing.end(
      answer(request).reduce((all, event) => `${all}event: ${event.type}\ndata: ${JSON.stringify(event)}\n\n`, ""),
    );
  });
  return model;
}
