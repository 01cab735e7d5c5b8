import assert from "node:assert/strict";
import { test } from "node:test";
import { NOTE, Rig, tool } from "./support.js";

test("MCP Inspector's CLI lists and polls", async (t) => {
  const rig = await Rig.start(t);
  const header = `Authorization: Bearer ${(await rig.login()).key}`;
  const inspect = async (...args) => {
    const target = ["--cli", `${rig.url}/mcp`, "--protocol-era", "auto", "--header", header, "--method"];
    const { code, out, err } = await tool("mcp-inspector", [...target, ...args], { HOME: rig.folder });
    assert.equal(code, 0, err);
    return JSON.parse(out);
  };
  assert.ok((await inspect("events/list")).events.some((kind) => kind.name === NOTE));
  assert.equal((await inspect("tools/list", "--strict")).tools[0].name, "events_recent");

  const poll = ["events/poll", "--event-name", NOTE, "--event-arg", "topic=a"];
  const { cursor } = await inspect(...poll);
  await rig.emit("e1", { topic: "a" });
  await rig.emit("e2", { topic: "b" });
  const { events } = await inspect(...poll, "--cursor", cursor);
  assert.deepEqual(
    events.map((event) => event.eventId),
    ["e1"],
  );
});
