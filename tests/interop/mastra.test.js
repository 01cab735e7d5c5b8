import assert from "node:assert/strict";
import { test } from "node:test";
import { MCPClient } from "@mastra/mcp";
import { gather, NOTE, Rig, until } from "./support.js";

for (const delivery of ["webhook", "poll", "push"]) {
  test(`@mastra/mcp gets events by ${delivery}, and learns that it has lost access`, async (t) => {
    const rig = await Rig.start(t);
    const { id, key } = await rig.login({ dialect: "final" });
    const rookery = { url: new URL(`${rig.url}/mcp`), requestInit: { headers: { authorization: `Bearer ${key}` } } };
    const client = new MCPClient({ servers: { rookery }, webhook: { url: `${rig.hook.origin}/hooks` } });
    t.after(() => client.disconnect());
    rig.hook.handler = client.events.handleWebhook;

    const subscription = await client.events.subscribe("rookery", NOTE, { topic: "a" }, { delivery });
    const gathered = gather(subscription);
    await until("its first cursor", () => subscription.cursor);
    await rig.emit("other", { topic: "b" });
    await rig.emit("mine", { topic: "a" });
    await until("the event", () => gathered.events.length);
    assert.deepEqual([subscription.mode, gathered.ids()], [delivery, ["mine"]]);

    await rig.admin("PATCH", `/api/logins/${id}`, { scopes: ["webhooks:write"] });
    await until("the end", () => gathered.error);
  });
}
