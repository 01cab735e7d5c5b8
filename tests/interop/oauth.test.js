import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { Client, StreamableHTTPClientTransport, UnauthorizedError } from "@modelcontextprotocol/client";
import { EventsClientExtension } from "@modelcontextprotocol/client/ext/events";
import { browse, gather, listen, NOTE, picture, Rig, ROOT, until } from "./support.js";

async function allow(page, address, key) {
  await page.goto(address);
  await page.getByLabel("Your login key").fill(key);
  await page.keyboard.press("Enter");
  await page.waitForURL(/code=/);
}

for (const registration of ["dynamic registration", "a metadata document"]) {
  test(`the official client goes from its first 401 to a delivery, by ${registration}`, async (t) => {
    const rig = await Rig.start(t, { env: { ROOKERY_AUTH__ACCESS_TOKEN_LIFETIME: "2s" } });
    const back = createServer((_, response) => response.end("Back."));
    const redirectUrl = `http://127.0.0.1:${await listen(t, back)}/back`;
    const clientMetadata = { client_name: "Night Owl", redirect_uris: [redirectUrl] };
    const clientMetadataUrl = registration === "a metadata document" ? `${rig.hook.origin}/client.json` : undefined;
    rig.hook.handler = () => Response.json({ ...clientMetadata, client_id: clientMetadataUrl });
    const kept = {};
    const authProvider = { redirectUrl, clientMetadata, clientMetadataUrl };
    for (const name of ["ClientInformation", "Tokens", "CodeVerifier", "DiscoveryState"]) {
      authProvider[`save${name}`] = (value) => Object.assign(kept, { [name]: value });
      authProvider[name[0].toLowerCase() + name.slice(1)] = () => kept[name];
    }
    authProvider.redirectToAuthorization = (url) => Object.assign(kept, { url });
    const transport = () => new StreamableHTTPClientTransport(new URL(`${rig.url}/mcp`), { authProvider });
    const client = (extensions) =>
      new Client({ name: "x", version: "1" }, { versionNegotiation: { mode: "auto" }, extensions });

    const first = transport();
    await assert.rejects(client().connect(first), UnauthorizedError);
    const page = await browse(t, { viewport: { width: 900, height: 900 } });
    await page.goto(kept.url.href);
    assert.equal(await page.getByRole("heading").textContent(), "Connect Night Owl");
    assert.match(await page.textContent("main"), new RegExp(new URL(redirectUrl).host));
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
