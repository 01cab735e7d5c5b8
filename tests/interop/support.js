// A router, an HTTPS callback and a source, for tests with real clients.
import assert from "node:assert/strict";
import { execFile, execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:https";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { chromium } from "playwright-core";

export const ROOT = resolve(import.meta.dirname, "../..");
export const BINARY = process.env.ROOKERY_BINARY ?? join(ROOT, "target/debug/rookery");
export const ADMIN_KEY = "the-admin-key-of-this-test";
export const NOTE = "note.added";
export const SHIPPED = readFileSync(join(ROOT, "config.toml"), "utf8");
export const CONFIG = `${SHIPPED}\n[[events]]\nname = "${NOTE}"\nscope = "notes:read"\nfilters.topic = {}\n`;

export async function until(what, probe) {
  for (const deadline = Date.now() + 60_000; Date.now() < deadline; await sleep(20)) {
    const found = await probe();
    if (found) return found;
  }
  assert.fail(`gave up waiting for ${what}`);
}

export async function listen(t, server) {
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  return server.address().port;
}

/** Runs a command of an installed package, and returns its exit code and output. */
export function tool(name, args, env = {}) {
  return new Promise((done) => {
    execFile(join(ROOT, "node_modules/.bin", name), args, { env: { ...process.env, ...env } }, (error, out, err) =>
      done({ code: error?.code ?? 0, out, err }),
    );
  });
}

/** Starts a program that prints where it listens as the last word of its first line. */
export async function launch(t, command, args, options) {
  const child = spawn(command, args, { ...options, stdio: ["ignore", "pipe", "inherit"] });
  t.after(() => child.kill("SIGKILL"));
  const lines = createInterface(child.stdout)[Symbol.asyncIterator]();
  const { value } = await lines.next();
  assert.ok(value, `${command} did not start`);
  return { child, lines, url: value.split(" ").at(-1) };
}

export class Rig {
  /** `hook.handler` is a fetch-style function that answers callbacks. */
  static async start(t, { config = CONFIG, env = {} } = {}) {
    const rig = new Rig();
    rig.t = t;
    rig.folder = mkdtempSync(join(tmpdir(), "rookery-"));
    const [key, cert] = ["key.pem", "ca.pem"].map((name) => join(rig.folder, name));
    const request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=hook -days 2".split(" ");
    const extensions = ["subjectAltName=IP:127.0.0.1", "basicConstraints=CA:FALSE"].flatMap((x) => ["-addext", x]);
    execFileSync("openssl", [...request, ...extensions, "-keyout", key, "-out", cert], { stdio: "ignore" });

    rig.hook = { posts: [] };
    const server = createServer({ key: readFileSync(key), cert: readFileSync(cert) }, async (incoming, outgoing) => {
      const { headers, method } = incoming;
      const body = method === "POST" ? await text(incoming) : undefined;
      const response = await rig.hook.handler(new Request(rig.hook.origin + incoming.url, { method, headers, body }));
      rig.hook.posts.push({ path: incoming.url, headers, body, status: response.status });
      outgoing.writeHead(response.status, Object.fromEntries(response.headers));
      outgoing.end(Buffer.from(await response.arrayBuffer()));
    });
    rig.hook.origin = `https://127.0.0.1:${await listen(t, server)}`;

    writeFileSync(join(rig.folder, "config.toml"), config);
    rig.env = {
      ROOKERY_ADMIN_KEY: ADMIN_KEY,
      ROOKERY_LOG: "warn",
      ROOKERY_SERVER__LISTEN: "127.0.0.1:0",
      ROOKERY_STORAGE__MIN_FREE: "1MiB",
      ROOKERY_CALLBACKS__ALLOW_NETWORKS: "127.0.0.0/8",
      ROOKERY_CALLBACKS__CA_FILE: "ca.pem",
      ...env,
    };
    await rig.serve();
    t.after(() => {
      rig.child.kill("SIGKILL");
      rmSync(rig.folder, { recursive: true, force: true, maxRetries: 5 });
    });
    rig.source = (await rig.admin("POST", "/api/source-keys", { name: "source" })).key;
    return rig;
  }

  async serve() {
    Object.assign(this, await launch(this.t, BINARY, ["serve"], { cwd: this.folder, env: this.env }));
    this.env.ROOKERY_SERVER__LISTEN = new URL(this.url).host;
  }

  async kill(signal = "SIGKILL") {
    this.child.kill(signal);
    await once(this.child, "exit");
  }

  async call(method, path, key, body) {
    const headers = { authorization: `Bearer ${key}`, connection: "close" };
    const response = await fetch(this.url + path, { method, headers, body: body && JSON.stringify(body) });
    const answer = await response.text();
    assert.ok(response.ok, answer);
    return answer && JSON.parse(answer);
  }

  admin(method, path, body) {
    return this.call(method, path, ADMIN_KEY, body);
  }

  login(fields = {}) {
    const scopes = ["notes:read", "sms:read", "mailbox:read", "webhooks:write"];
    return this.admin("POST", "/api/logins", { name: "agent", scopes, ...fields });
  }

  emit(eventId, data = {}, name = NOTE) {
    return this.call("POST", "/ingest", this.source, { name, eventId, data });
  }

  /** The official client, signed in with a login key. */
  async connect(key, options, path = "/mcp") {
    const client = new Client({ name: "interop", version: "1" }, { versionNegotiation: { mode: "auto" }, ...options });
    const requestInit = { headers: { authorization: `Bearer ${key}` } };
    await client.connect(new StreamableHTTPClientTransport(new URL(this.url + path), { requestInit }));
    this.t.after(() => client.close());
    return client;
  }
}

/** Gathers what a subscription of the official client yields. */
export function gather(subscription) {
  const gathered = { events: [], ids: () => gathered.events.map((event) => event.eventId) };
  (async () => {
    for await (const event of subscription) gathered.events.push(event);
  })().catch((error) => {
    gathered.error = error;
  });
  return gathered;
}

/** A page in headless Chromium. The test fails if a page breaks its own content security policy. */
export async function browse(t, options = {}) {
  const executablePath = process.env.CHROMIUM ?? execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
  const args = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"];
  const browser = await chromium.launch({ executablePath, args });
  const page = await browser.newPage(options);
  const complaints = [];
  page.on("console", (message) => /Content Security Policy/.test(message.text()) && complaints.push(message.text()));
  t.after(async () => {
    await browser.close();
    assert.deepEqual(complaints, []);
  });
  return page;
}

/** Saves a picture of the page where SCREENSHOTS names a folder. */
export async function picture(page, name) {
  if (process.env.SCREENSHOTS) await page.screenshot({ path: join(process.env.SCREENSHOTS, `${name}.png`) });
}
