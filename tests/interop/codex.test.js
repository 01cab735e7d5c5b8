// Codex, woken by events.
import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Codex } from "./agents.js";
import { until } from "./support.js";
import { BUILDS, connected, holdAnswers, testWatching } from "./watching.js";

testWatching(Codex);

test("Codex: watch says so when the thread is off the daemon", async (t) => {
  const { agent, listeners } = await connected(t, Codex, { isOffDaemon: true });
  assert.match(await agent.call("watch", BUILDS), /not run on Codex's shared daemon.*--no-daemon/);
  assert.deepEqual(await listeners(), []);
});

test("Codex: a notice whose turn is interrupted comes again", async (t) => {
  const { agent, emit } = await connected(t, Codex);
  await agent.call("watch", BUILDS);
  const release = holdAnswers(agent);
  await agent.say("Work on something.");
  await emit("interrupted");
  await sleep(2000);
  await agent.request("turn/interrupt", { threadId: agent.conversation, turnId: agent.turn });
  release();
  await agent.noticeWith('"interrupted"');
});

test("Codex: a thread that is not saved is woken once", async (t) => {
  const { agent, emit, statusOf } = await connected(t, Codex, { ephemeral: true });
  await agent.call("watch", BUILDS);
  await emit("unsaved");
  await until("the hand-over", async () => (await statusOf("unsaved")) === "delivered");
  assert.equal(agent.notices().length, 1);
});
