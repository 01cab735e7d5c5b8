import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { ADMIN_KEY, BINARY, CONFIG, Rig, ROOT, until } from "./support.js";

const SERVER = join(ROOT, "node_modules/.bin/mcp-server-everything");

/** The shell stays between the router and the server, as `npx` does. It notes its id, which is that of their group. */
async function start(t) {
  const command = ["/bin/sh", "-c", 'echo $$ > group; "$0" "$1" stdio; exit', process.execPath, SERVER];
  const config = `${CONFIG}\n[[mcp.endpoints]]\ncommand = ${JSON.stringify(command)}\nenv = ["NAMED"]\n`;
  const rig = await Rig.start(t, { config, env: { NAMED: "yes", UNNAMED: "no" } });
  const connect = async (mode = "auto") => rig.connect((await rig.login()).key, { versionNegotiation: { mode } });
  return { rig, connect, group: () => Number(readFileSync(join(rig.folder, "group"), "utf8")) };
}

const textOf = async (client, name, args = {}) => (await client.callTool({ name, arguments: args })).content[0].text;

function isAlive(group) {
  try {
    return process.kill(-group, 0);
  } catch {
    return false;
  }
}

test("a stdio server gains events, and gets only the variables that are named", async (t) => {
  const { rig, connect } = await start(t);
  await rig.emit("e1");
  for (const mode of ["auto", "legacy"]) {
    const client = await connect(mode);
    const names = (await client.listTools()).tools.map((tool) => tool.name);
    assert.ok(names.includes("echo") && names.includes("events_recent"), `${names}`);
    assert.ok((await client.listPrompts()).prompts.length && (await client.listResources()).resources.length);
    assert.match(await textOf(client, "events_recent"), /"e1"/);
    const { PWD: _, ...variables } = JSON.parse(await textOf(client, "get-env"));
    assert.deepEqual(variables, { NAMED: "yes" });
  }
});

test("logins that use the same ids get only their own answers and progress", async (t) => {
  const { connect } = await start(t);
  const clients = await Promise.all(["auto", "auto", "legacy", "legacy"].map(connect));
  const overheard = [];
  for (const client of clients) client.fallbackNotificationHandler = async (message) => void overheard.push(message);
  await textOf(clients[0], "toggle-simulated-logging");
  const work = async (client, index) => {
    const [steps, totals] = [index + 2, new Set()];
    const call = { name: "trigger-long-running-operation", arguments: { duration: 1, steps } };
    const done = client.callTool(call, { onprogress: ({ total }) => totals.add(total) });
    for (let round = 0; round < 20; round++) {
      assert.equal(await textOf(client, "echo", { message: `${index}\n${round}` }), `Echo: ${index}\n${round}`);
    }
    assert.match((await done).content[0].text, new RegExp(`Steps: ${steps}`));
    assert.deepEqual([...totals], [steps]);
  };
  await Promise.all(clients.map(work));
  assert.deepEqual(overheard, []);
});

test("a stdio server that dies is started again, and stops with the router", async (t) => {
  const { rig, connect, group } = await start(t);
  const client = await connect();
  const first = group();
  const call = { name: "trigger-long-running-operation", arguments: { duration: 600, steps: 6000 } };
  const kill = () => isAlive(first) && process.kill(-first, "SIGKILL");
  await assert.rejects(client.callTool(call, { onprogress: kill }), /ended before it answered/);
  assert.equal(await textOf(client, "echo", { message: "again" }), "Echo: again");
  assert.notEqual(group(), first);

  // Its timer keeps it from ending when its input does.
  await textOf(client, "toggle-simulated-logging");
  rig.child.kill("SIGTERM");
  assert.deepEqual(await once(rig.child, "exit"), [0, null]);
  await until("its end", () => !isAlive(group()));
});

test("a stdio server's list tool is a source of events, by structured content or by text", async (t) => {
  const source = (name, items) =>
    `[[sources]]\nname = "${name}"\nkind = "tool"\nevent = "note.added"\ntool = "${name}"\n` +
    `arguments = { folder = "inbox" }\nevery = "100ms"\nitems = "${items}"\nid = "/topic"\n`;
  const command = [process.execPath, join(ROOT, "tests/interop/files.js")];
  const config = `${CONFIG}${source("structured", "/files")}${source("text", "")}[[mcp.endpoints]]\ncommand = ${JSON.stringify(command)}\n`;
  const rig = await Rig.start(t, { config });
  const get = async (path) => (await rig.call("GET", path, ADMIN_KEY)).data;
  const all = (health) => until(health, async () => (await get("/api/sources")).every((row) => row.health === health));
  await all("failing");
  assert.match((await get("/api/sources"))[0].last_error, /ENOENT/);

  mkdirSync(join(rig.folder, "ready"));
  writeFileSync(join(rig.folder, "ready/old"), "");
  renameSync(join(rig.folder, "ready"), join(rig.folder, "inbox"));
  await all("healthy");
  writeFileSync(join(rig.folder, "inbox/new"), "");
  await until("two events", async () => (await get("/api/events")).length >= 2);
  const payloads = await Promise.all((await get("/api/events")).map((row) => get(`/api/events/${row.eventId}`)));
  assert.deepEqual(payloads, [{ topic: "new" }, { topic: "new" }]);

  const tried = execFileSync(BINARY, ["sources", "test", "text"], { cwd: rig.folder, encoding: "utf8", stdio: "pipe" });
  assert.equal(tried.trim().split("\n").length, 2);
});
