// Claude Code, woken by events.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Claude } from "./agents.js";
import { NOTE, Rig } from "./support.js";
import { BUILDS, connected, testWatching } from "./watching.js";

testWatching(Claude);

test("Claude: watch says so when the hooks are off", async (t) => {
  const { agent, listeners } = await connected(t, Claude, ["--settings", '{"disableAllHooks": true}']);
  assert.match(await agent.call("watch", BUILDS), /hooks did not run.*rookery connect claude/);
  assert.deepEqual(await listeners(), []);
});

test("Claude: a second process on the conversation leaves the first one's watch working", async (t) => {
  const { agent, emit } = await connected(t, Claude);
  await agent.call("watch", BUILDS);
  const second = Object.assign(new Claude(), agent);
  t.after(() => second.quit());
  await second.start(agent.conversation);
  await second.call("watches");
  await second.quit();
  await emit("after-second");
  await agent.noticeWith('"after-second"');
});

test("Claude: the user's own hooks stay, and a notice that one blocks is not handed over", async (t) => {
  const rig = await Rig.start(t);
  const agent = new Claude();
  await agent.prepare(t, rig);
  writeFileSync(agent.settingsFile, '{ "model": "sonnet", }');
  assert.match((await agent.rookery(["connect", "claude"])).said, /settings.json: it is not plain JSON/);
  assert.deepEqual((await rig.admin("GET", "/api/logins")).data, []);

  const command = "if grep -q blocked; then exit 2; fi # hook --connection prod";
  writeFileSync(
    agent.settingsFile,
    JSON.stringify({ hooks: { UserPromptSubmit: [{ hooks: [{ type: "command", command }] }] } }),
  );
  await agent.connect();
  await agent.start();
  await agent.call("watch", { name: NOTE });
  await rig.emit("blocked");
  await sleep(3000);
  assert.deepEqual([agent.notices(), (await rig.admin("GET", "/api/listeners")).data[0].waiting], [[], 1]);
});
