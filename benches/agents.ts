// Prints, for each coding agent, the milliseconds from the start of an ingest to the model's request with its notice.
import { setTimeout as sleep } from "node:timers/promises";
import { Claude, Codex } from "../tests/interop/agents.js";
import { NOTE, Rig } from "../tests/interop/support.js";

const WAKES = 11;
/** Longer than the gap between two wakes. */
const IDLE_MS = 5500;

const times: Record<string, number[]> = {};
for (const Kind of [Claude, Codex]) {
  const cleanups: (() => unknown)[] = [];
  const scope = { after: (cleanup: () => unknown) => cleanups.push(cleanup) };
  try {
    const rig = await Rig.start(scope);
    const agent = new Kind();
    await agent.prepare(scope, rig);
    await agent.connect();
    await agent.start();
    await agent.call("watch", { name: NOTE });
    times[Kind.name] = [];
    for (let wake = 0; wake < WAKES; wake++) {
      await sleep(IDLE_MS);
      const began = performance.now();
      await rig.emit(`e${wake}`);
      times[Kind.name].push((await agent.noticeWith(`"e${wake}"`)).at - began);
    }
  } finally {
    for (const cleanup of cleanups.reverse()) await cleanup();
  }
}
console.log(JSON.stringify(times));
