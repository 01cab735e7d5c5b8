import assert from "node:assert/strict";
import { test } from "node:test";
import { EventsClientExtension, generateWebhookSecret } from "@modelcontextprotocol/client/ext/events";
import { Webhook } from "standardwebhooks";
import { gather, NOTE, Rig, until } from "./support.js";

async function connect(rig, key, secrets = []) {
  const secretProvider = () => secrets[secrets.push(generateWebhookSecret()) - 1];
  const webhook = { url: `${rig.hook.origin}/hooks`, secretProvider };
  const events = new EventsClientExtension({ webhook });
  const client = await rig.connect(key, { extensions: [events] });
  rig.hook.handler = events.createWebhookHandler();
  return { client, events };
}

test("two subscriptions that match one event both get it, with good signatures", async (t) => {
  const rig = await Rig.start(t);
  const [login, secrets] = [await rig.login(), []];
  const { events } = await connect(rig, login.key, secrets);
  assert.ok((await events.list()).events.some((kind) => kind.name === "sms.received"));
  const subscribe = (filters) => events.subscribe({ name: "sms.received", arguments: filters, delivery: "webhook" });
  const subscriptions = [await subscribe({}), await subscribe({ to: "+31612345678" })];
  const both = subscriptions.map(gather);

  await rig.emit("e1", { to: "+31612345678", text: "hé 🦉" }, "sms.received");
  await until("both", () => both.every((one) => one.events[0]?.data.text === "hé 🦉"));
  await until("the answers", () => rig.hook.posts.length === 3);
  const first = rig.hook.posts[0].headers["x-mcp-subscription-id"];
  for (const { body, headers } of rig.hook.posts) {
    new Webhook(secrets[headers["x-mcp-subscription-id"] === first ? 0 : 1]).verify(body, headers);
  }

  await subscriptions[0].cancel();
  assert.equal((await rig.admin("GET", "/api/subscriptions")).data.length, 1);
  await rig.admin("DELETE", `/api/logins/${login.id}`);
  assert.equal((await until("the end", () => both[1].error)).kind, "forbidden");
});

for (const delivery of ["webhook", "poll", "push"]) {
  test(`${delivery} misses nothing across a kill -9, and resumes from its cursor in a new client`, async (t) => {
    const rig = await Rig.start(t);
    const { key } = await rig.login();
    const options = { name: NOTE, arguments: { topic: "a" }, delivery, onGap: () => assert.fail("a gap") };
    const emit = async (prefix) => {
      const ids = Array.from({ length: 20 }, (_, number) => `${prefix}${number}`);
      for (const id of ids) await Promise.all([rig.emit(id, { topic: "a" }), rig.emit(`x${id}`, { topic: "b" })]);
      return ids;
    };
    const holds = (gathered, ids) => () => ids.every((id) => gathered.ids().includes(id));

    const first = await connect(rig, key);
    const subscription = await first.events.subscribe(options);
    const live = gather(subscription);
    const before = await emit("before");
    await rig.kill();
    await rig.serve();
    await until("both sides of the kill", holds(live, [...before, ...(await emit("after"))]));
    assert.equal(new Set(live.ids()).size, 40);
    const { cursor } = subscription;
    await subscription.cancel();
    await first.client.close();

    const away = await emit("away");
    await rig.kill();
    await rig.serve();
    const resumed = gather(await (await connect(rig, key)).events.subscribe({ ...options, cursor }));
    await until("what was missed", holds(resumed, away));
    if (delivery !== "webhook") assert.deepEqual(resumed.ids(), away);
  });
}

test("a client without events, on an initialize revision, reads them with tools", async (t) => {
  const rig = await Rig.start(t);
  const client = await rig.connect((await rig.login()).key, { versionNegotiation: undefined });
  assert.equal(client.getProtocolEra(), "legacy");
  await rig.emit("e1", { topic: "a" });
  assert.equal((await client.listTools()).tools.length, 3);
  const { structuredContent } = await client.callTool({ name: "events_get", arguments: { eventId: "e1" } });
  assert.deepEqual(structuredContent.data, { topic: "a" });
});
