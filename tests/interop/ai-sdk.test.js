import assert from "node:assert/strict";
import { test } from "node:test";
import * as older from "ai-sdk-mcp-102";
import * as newer from "ai-sdk-mcp-108";
import { Webhook } from "standardwebhooks";
import { NOTE, Rig, until } from "./support.js";

function memoryStore() {
  const saved = new Map();
  return {
    saved,
    get: async (key) => saved.get(key),
    getById: async (id) => [...saved.values()].find((subscription) => subscription.id === id),
    set: async (subscription) => void saved.set(subscription.key, subscription),
    update: async (key, patch) => void saved.set(key, { ...saved.get(key), ...patch }),
    delete: async (key) => void saved.delete(key),
  };
}

const declared = { extensions: { "io.modelcontextprotocol/events": {} } };
const cases = [
  ["2.0.102", older, undefined, "draft"],
  ["2.0.108", newer, undefined, "draft"],
  ["2.0.108 declaring the extension", newer, declared, "final"],
];

for (const [version, sdk, capabilities, dialect] of cases) {
  test(`@ai-sdk/mcp ${version} subscribes, receives, renews and unsubscribes`, async (t) => {
    const rig = await Rig.start(t);
    const [store, received] = [memoryStore(), []];
    const onEvent = async ({ event }) => void received.push(event);
    rig.hook.handler = sdk.experimental_createMCPEventWebhook({ store, onEvent });
    const headers = { authorization: `Bearer ${(await rig.login()).key}` };
    const transport = { type: "http", url: `${rig.url}/mcp`, headers };
    const client = await sdk.createMCPClient({ transport, capabilities, experimental_events: { store } });
    t.after(() => client.close());

    const events = client.experimental_events;
    const delivery = { mode: "webhook", url: `${rig.hook.origin}/hooks` };
    const { id } = await events.subscribe({ name: NOTE, arguments: { topic: "a" }, delivery });
    assert.equal((await rig.admin("GET", `/debug/actors/${id}`)).dialect, dialect);
    await rig.emit("e1", { topic: "a" });
    await until("the event", () => rig.hook.posts.length === 2);
    assert.deepEqual([received[0].eventId, received[0].data], ["e1", { topic: "a" }]);
    const { secret } = [...store.saved.values()][0].delivery;
    for (const { body, headers } of rig.hook.posts) new Webhook(secret).verify(body, headers);

    assert.equal((await events.refresh({ id })).id, id);
    await events.unsubscribe({ id });
    assert.deepEqual((await rig.admin("GET", "/api/subscriptions")).data, []);
  });
}
