import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { Client, StreamableHTTPClientTransport, UnauthorizedError } from "@modelcontextprotocol/client";
import { EventsClientExtension } from "@modelcontextprotocol/client/ext/events";
import { UnauthorizedError as OlderUnauthorizedError } from "@modelcontextprotocol/sdk/client/auth.js";
import { Client as OlderClient } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport as OlderTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";
import { browse, gather, listen, NOTE, picture, Rig, ROOT, until } from "./support.js";

async function allow(page, address, key) {
  await page.goto(address);
  await page.getByLabel("Your login key").fill(key);
  await page.keyboard.press("Enter");
  await page.waitForURL(/code=/);
}

/** What the official clients need for OAuth. What they save is in `kept`. */
async function memoryProvider(t, clientMetadataUrl) {
  const back = createServer((_, response) => response.end("Back."));
  const redirectUrl = `http://127.0.0.1:${await listen(t, back)}/back`;
  const clientMetadata = { client_name: "Night Owl", redirect_uris: [redirectUrl] };
  const kept = {};
  const authProvider = { redirectUrl, clientMetadata, clientMetadataUrl };
  for (const name of ["ClientInformation", "Tokens", "CodeVerifier", "DiscoveryState"]) {
    authProvider[`save${name}`] = (value) => Object.assign(kept, { [name]: value });
    authProvider[name[0].toLowerCase() + name.slice(1)] = () => kept[name];
  }
  authProvider.redirectToAuthorization = (url) => Object.assign(kept, { url });
  return { authProvider, kept };
}

for (const registration of ["dynamic registration", "a metadata document"]) {
  test(`the official client goes from its first 401 to a delivery, by ${registration}`, async (t) => {
    const rig = await Rig.start(t, { env: { ROOKERY_AUTH__ACCESS_TOKEN_LIFETIME: "2s" } });
    const clientMetadataUrl = registration === "a metadata document" ? `${rig.hook.origin}/client.json` : undefined;
    const { authProvider, kept } = await memoryProvider(t, clientMetadataUrl);
    rig.hook.handler = () => Response.json({ ...authProvider.clientMetadata, client_id: clientMetadataUrl });
    const transport = () => new StreamableHTTPClientTransport(new URL(`${rig.url}/mcp`), { authProvider });
    const client = (extensions) =>
      new Client({ name: "x", version: "1" }, { versionNegotiation: { mode: "auto" }, extensions });

    const first = transport();
    await assert.rejects(client().connect(first), UnauthorizedError);
    const page = await browse(t, { viewport: { width: 900, height: 900 } });
    await page.goto(kept.url.href);
    assert.equal(await page.getByRole("heading").textContent(), "Connect Night Owl");
    assert.match(await page.textContent("main"), new RegExp(new URL(authProvider.redirectUrl).host));
    await page.getByLabel("sms:read").uncheck();
    await page.getByLabel("Your login key").fill("wrong");
    await page.getByRole("button", { name: "Allow" }).click();
    assert.match(await page.getByRole("alert").textContent(), /not a login key/);
    await picture(page, "consent");
    await page.getByLabel("Your login key").fill((await rig.login()).key);
    await page.keyboard.press("Enter");
    await page.waitForURL(/code=/);
    await first.finishAuth(new URL(page.url()).searchParams);
    assert.equal(kept.Tokens.scope, "mailbox:read notes:read webhooks:write");

    const events = new EventsClientExtension({ webhook: { url: `${rig.hook.origin}/hooks` } });
    const signedIn = client([events]);
    await signedIn.connect(transport());
    t.after(() => signedIn.close());
    rig.hook.handler = events.createWebhookHandler();
    const gathered = gather(await events.subscribe({ name: NOTE, delivery: "webhook" }));
    const { access_token } = kept.Tokens;
    await until("a refresh", async () => (await events.list()) && kept.Tokens.access_token !== access_token);
    await rig.emit("e1");
    await until("the delivery", () => gathered.ids().includes("e1"));
    assert.equal((await rig.admin("GET", "/api/subscriptions")).data[0].client, "Night Owl");
  });
}

test("the official client 1.x stays signed in through parallel calls across a token's expiry", async (t) => {
  const rig = await Rig.start(t, { env: { ROOKERY_AUTH__ACCESS_TOKEN_LIFETIME: "3s" } });
  const { authProvider, kept } = await memoryProvider(t);
  // The client itself fails a call whose 401 comes just after another's refresh, so the refreshes wait for each other.
  const [parallel, refreshed] = [8, []];
  const spy = async (url, init) => {
    if (init?.body instanceof URLSearchParams && init.body.has("refresh_token")) {
      refreshed.push(init.body.get("refresh_token"));
      await until("the other refreshes", () => refreshed.length % parallel === 0);
    }
    return fetch(url, init);
  };
  const transport = () => new OlderTransport(new URL(`${rig.url}/mcp`), { authProvider, fetch: spy });
  const first = transport();
  await assert.rejects(new OlderClient({ name: "x", version: "1" }).connect(first), OlderUnauthorizedError);
  const page = await browse(t);
  await allow(page, kept.url.href, (await rig.login()).key);
  await first.finishAuth(new URL(page.url()).searchParams.get("code"));
  const client = new OlderClient({ name: "x", version: "1" });
  await client.connect(transport());
  t.after(() => client.close());

  for (let expiry = 0; expiry < 2; expiry++) {
    const headers = { authorization: `Bearer ${kept.Tokens.access_token}` };
    await until("the token to expire", async () => (await fetch(`${rig.url}/mcp`, { headers })).status === 401);
    const calls = Array.from({ length: parallel }, () => client.callTool({ name: "events_recent", arguments: {} }));
    for (const result of await Promise.all(calls)) assert.deepEqual(result.structuredContent, { events: [] });
  }
  assert.deepEqual([new Set(refreshed).size, refreshed.length], [2, 2 * parallel]);
});

test("the conformance runner's authorization scenarios", async (t) => {
  const rig = await Rig.start(t);
  const probe = createServer();
  const port = await listen(t, probe);
  probe.close();
  const { client_id } = await rig.call("POST", "/oauth/register", "", { redirect_uris: ["http://127.0.0.1/callback"] });
  const args = [
    "authorization",
    "--url",
    rig.url,
    "--client-id",
    client_id,
    "--resource",
    `${rig.url}/mcp`,
    "-p",
    port,
  ];
  const runner = spawn(join(ROOT, "node_modules/.bin/conformance"), args, { stdio: ["ignore", "pipe", "inherit"] });
  t.after(() => runner.kill());
  const [exit, said] = [once(runner, "exit"), []];
  for await (const line of createInterface(runner.stdout)) {
    said.push(line);
    if (line.startsWith(`${rig.url}/oauth/authorize`)) await allow(await browse(t), line, (await rig.login()).key);
  }
  assert.equal((await exit)[0], 0, said.join("\n"));
  assert.match(said.join("\n"), /Total: 3 passed, 0 failed/);
});
