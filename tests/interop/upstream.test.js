import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { EventsClientExtension } from "@modelcontextprotocol/client/ext/events";
import { gather, launch, Rig, ROOT, until } from "./support.js";

const example = (name) => join(ROOT, "examples/upstream", name);
const SERVERS = { TypeScript: [process.execPath, "server.ts"], Python: [process.env.PYTHON ?? "python3", "server.py"] };

for (const [sdk, [command, file]] of Object.entries(SERVERS)) {
  test(`an unmodified server on the ${sdk} SDK gains events`, async (t) => {
    const upstream = await launch(t, command, [example(file), "0"]);
    const config = readFileSync(example("config.toml"), "utf8").replaceAll("http://127.0.0.1:3000/mcp", upstream.url);
    const rig = await Rig.start(t, { config, env: { MAIL_KEY: "a", DYNAMIC_KEY: "b", PUBLIC_KEY: "c" } });
    const { key } = await rig.login({ scopes: ["mailbox:read", "mailbox:write", "webhooks:write"] });
    const names = async (client) => (await client.listTools()).tools.map((tool) => tool.name).join(" ");

    await t.test("a client follows the suggestion, gets that mailbox's mail and replies", async () => {
      const events = new EventsClientExtension({ webhook: { url: `${rig.hook.origin}/hooks` } });
      const client = await rig.connect(key, { extensions: [events] }, "/");
      rig.hook.handler = events.createWebhookHandler();
      assert.equal(await names(client), "email_mailboxes_create email_reply events_recent events_get events_types");
      const created = await client.callTool({ name: "email_mailboxes_create", arguments: {} });
      assert.deepEqual([created.structuredContent, created.content.length], [{ id: "mbx_1" }, 2]);
      const [suggestion] = created._meta["rookery/suggestedSubscriptions"];
      const mail = gather(await events.subscribe({ ...suggestion, delivery: "webhook" }));
      await rig.emit("other", { mailbox_id: "mbx_2", thread_id: "thr_2" }, suggestion.name);
      await rig.emit("mine", { mailbox_id: "mbx_1", thread_id: "thr_1" }, suggestion.name);
      const { thread_id } = (await until("the mail", () => mail.events[0])).data;
      const replied = await client.callTool({ name: "email_reply", arguments: { thread_id } });
      assert.deepEqual([replied.content[0].text, mail.ids()], ["Replied in thr_1.", ["mine"]]);
    });

    // Without a session, as the TypeScript server has it on `initialize`, a cancellation cannot name its request.
    for (const mode of sdk === "Python" ? ["auto", "legacy"] : ["auto"]) {
      await t.test(`progress comes while the tool runs, and cancelling reaches it (${mode})`, async () => {
        const client = await rig.connect(key, { versionNegotiation: { mode } }, "/dynamic");
        const cancel = new AbortController();
        const call = { name: "email_reply", arguments: { thread_id: "t", seconds: 600 } };
        await assert.rejects(client.callTool(call, { signal: cancel.signal, onprogress: () => cancel.abort() }));
        assert.ok(cancel.signal.aborted);
        assert.equal((await upstream.lines.next()).value, "cancelled");
      });
    }

    await t.test("the open endpoint has the server's tools and nothing of events", async () => {
      for (const mode of ["auto", "legacy"]) {
        const client = await rig.connect("", { versionNegotiation: { mode } }, "/public");
        assert.equal(await names(client), "email_mailboxes_create email_reply");
        assert.doesNotMatch(JSON.stringify(client.getServerCapabilities()), /events/);
      }
    });
  });
}
