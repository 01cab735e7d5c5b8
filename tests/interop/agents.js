// The real Claude Code and Codex, each in a home folder of its own, with a cleared environment and the mock model.
import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import {
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  realpathSync,
  rmSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { createInterface } from "node:readline";
import { WebSocket } from "ws";
import { mockModel } from "./model.js";
import { ADMIN_KEY, BINARY, listen, ROOT, until } from "./support.js";

const strings = (value) =>
  typeof value === "string" ? [value] : value && typeof value === "object" ? Object.values(value).flatMap(strings) : [];

class Agent {
  async prepare(t, rig) {
    this.rig = rig;
    this.home = mkdtempSync(join(tmpdir(), "home-"));
    this.model = mockModel();
    this.modelUrl = `http://127.0.0.1:${await listen(t, this.model.server)}`;
    const bin = join(this.home, "bin");
    mkdirSync(bin);
    symlinkSync(process.execPath, join(bin, "node"));
    symlinkSync(join(ROOT, "node_modules", this.program), join(bin, this.name));
    this.env = { HOME: this.home, PATH: `${bin}:/usr/bin:/bin`, ...this.variables() };
    this.settingsFile = join(this.home, this.settingsPath);
    mkdirSync(dirname(this.settingsFile));
    writeFileSync(this.settingsFile, this.ownSettings());
    t.after(async () => {
      await this.quit();
      rmSync(this.home, { recursive: true, force: true, maxRetries: 10 });
    });
  }

  /** Runs Rookery as this user, and returns its exit code and all that it printed. */
  rookery(args, env = { ROOKERY_ADMIN_KEY: ADMIN_KEY }) {
    const options = { cwd: this.home, env: { ...this.env, ROOKERY_URL: this.rig.url, ...env } };
    return new Promise((done) => {
      execFile(BINARY, args, options, (error, out, err) => done({ code: error?.code ?? 0, said: out + err }));
    });
  }

  async connect(env) {
    const { code, said } = await this.rookery(["connect", this.name], env);
    assert.equal(code, 0, said);
  }

  settings() {
    return readFileSync(this.settingsFile, "utf8");
  }

  spawn(args) {
    const options = { cwd: this.home, env: this.env, stdio: ["pipe", "pipe", "ignore"], detached: true };
    this.child = spawn(this.name, args, options);
    this.exited = once(this.child, "exit");
  }

  async quit(signal = "SIGTERM") {
    if (!this.child || this.child.exitCode !== null || this.child.signalCode) return;
    process.kill(signal === "SIGKILL" ? -this.child.pid : this.child.pid, signal);
    await this.exited;
  }

  /** The command lines of Rookery's processes that run for this user. */
  processes() {
    const commandLine = (pid) => {
      try {
        return readFileSync(`/proc/${pid}/cmdline`, "utf8").replaceAll("\0", " ");
      } catch {
        return "";
      }
    };
    const all = readdirSync("/proc").map(commandLine);
    return all.filter((line) => line.includes(`--connection ${this.home}`));
  }

  /** Has the model call a tool, and returns the tool's result as the model got it. */
  async call(name, input = {}) {
    const before = this.model.requests.length;
    await this.say(`CALL ${name} ${JSON.stringify(input)}`);
    const isResult = (item) => item.call_id?.startsWith("call_") || JSON.stringify(item).includes('"tool_result"');
    const answered = await until(`the result of ${name}`, () => this.model.requests[before + 1]);
    await this.idle();
    return strings(answered.items.findLast(isResult)).join("\n");
  }

  /** Each notice that the model has got, with the item that carried it and the time of its first request. */
  notices() {
    const found = new Map();
    for (const { items, at } of this.model.requests) {
      for (const item of items) {
        for (const text of strings(item)) {
          const mark = text.match(/Rookery (notice-\w+)/)?.[1];
          if (mark && !found.has(mark)) found.set(mark, { text, item, at });
        }
      }
    }
    return [...found.values()];
  }

  noticeWith(words) {
    return until(`a notice with ${words}`, () => this.notices().find((notice) => notice.text.includes(words)));
  }

  idle() {
    return until("the end of the turn", () => !this.isBusy);
  }
}

export class Claude extends Agent {
  name = "claude";
  program = `@anthropic-ai/claude-code-linux-${process.arch}/claude`;
  settingsPath = ".claude/settings.json";

  variables() {
    return {
      ANTHROPIC_BASE_URL: this.modelUrl,
      ANTHROPIC_AUTH_TOKEN: "mock",
      CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1",
    };
  }

  ownSettings() {
    return `{
    "permissions": { "defaultMode": "default", "allow": ["Bash(ls)", "mcp__rookery__watches"] },
    "hooks": { "Stop": [{ "hooks": [{ "type": "command", "command": "true" }] }] },
    "cleanupPeriodDays": 20
}`;
  }

  async start(conversation, more = []) {
    const streams = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"];
    this.spawn(["-p", ...streams, ...(conversation ? ["--resume", conversation] : []), ...more]);
    createInterface(this.child.stdout).on("line", (line) => {
      const message = JSON.parse(line);
      this.conversation = message.session_id ?? this.conversation;
      if (message.type === "result") this.isBusy = false;
    });
  }

  async say(content) {
    this.isBusy = true;
    this.child.stdin.write(`${JSON.stringify({ type: "user", message: { role: "user", content } })}\n`);
  }

  async clear() {
    await this.say("/clear");
    await this.idle();
  }

  isFromUser({ text }) {
    return !text.includes("NOT USER INPUT");
  }
}

export class Codex extends Agent {
  name = "codex";
  program = "@openai/codex/bin/codex.js";
  settingsPath = ".codex/config.toml";

  variables() {
    return {};
  }

  ownSettings() {
    return `# The user's own comment
model = "mock"
model_provider = 'mock'
analytics.enabled = false

[mcp_servers.other]
command = "true"   # and another
enabled = false

[model_providers.mock]
name = "mock"
base_url = "${this.modelUrl}/v1"
wire_api = "responses"

[features]
plugins = false
apps = false
`;
  }

  /** With `isOffDaemon` it listens where Rookery does not look. */
  async start(conversation, { isOffDaemon, ...options } = {}) {
    const socket = join(this.home, ".codex", isOffDaemon ? "other.sock" : "app-server-control/app-server-control.sock");
    rmSync(socket, { force: true });
    this.spawn(["app-server", "--listen", isOffDaemon ? `unix://${socket}` : "unix://"]);
    await until("Codex's socket", () => existsSync(socket));
    this.socket = new WebSocket(`ws+unix://${realpathSync(socket)}:/`, { perMessageDeflate: false });
    this.answers = [];
    this.socket.on("error", () => {});
    this.socket.on("message", (data) => {
      const message = JSON.parse(data);
      if (message.method === "turn/started") this.turn = message.params.turn.id;
      if (message.method === "turn/completed") this.isBusy = false;
      if (!message.method) this.answers[message.id](message);
    });
    await once(this.socket, "open");
    await this.request("initialize", { clientInfo: { name: "interop", version: "1" } });
    this.socket.send(JSON.stringify({ method: "initialized" }));
    await this.open(conversation, options);
  }

  async request(method, params) {
    const answer = await new Promise((done) => {
      this.socket.send(JSON.stringify({ id: this.answers.push(done) - 1, method, params }));
    });
    assert.equal(answer.error, undefined);
    return answer.result;
  }

  async open(threadId, options) {
    const { thread } = await this.request(threadId ? "thread/resume" : "thread/start", { threadId, ...options });
    this.conversation = thread.id;
  }

  async say(text) {
    this.isBusy = true;
    await this.request("turn/start", { threadId: this.conversation, input: [{ type: "text", text }] });
  }

  async clear() {
    await this.request("thread/unsubscribe", { threadId: this.conversation });
    await this.open();
  }

  isFromUser({ item }) {
    return item.type !== "function_call_output";
  }
}
