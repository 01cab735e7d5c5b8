// What an operator meets when things go wrong, in a browser that runs no script.
import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { ADMIN_KEY, browse, CONFIG, NOTE, picture, Rig, until } from "./support.js";

const ORDER = `
[[events]]
name = "order.placed"
scope = "orders:read"
filters.shop = {}
payload_schema = { required = ["id", "shop"], properties.id = { type = "string", pattern = '^ord_[0-9]+$' } }
[[events]]
name = "order.digest"
scope = "orders:read"
from = "order.placed"
digest = {}
[[sources]]
name = "the-feed-of-a-supplier-that-is-away"
kind = "feed"
event = "${NOTE}"
url = "http://127.0.0.1:1/feed"
`;
const LONG_NAME = "Customer Escalations and Refunds Assistant for the Northern European Region";
const SCOPES = ["notes:read", "orders:read", "webhooks:write"];

test("the dashboard leads to what is broken, and says what is so", async (t) => {
  const env = { ROOKERY_CALLBACKS__RETRY_DELAYS: "1h" };
  const rig = await Rig.start(t, { config: CONFIG + ORDER, env });
  const statuses = { "/failing": 500, "/gone": 410 };
  const ids = (path) => rig.hook.posts.filter((post) => post.path === path && post.body.includes("eventId"));
  let hold = Promise.resolve();
  rig.hook.handler = async (request) => {
    const body = await request.json();
    if (body.challenge) return Response.json({ challenge: body.challenge });
    await hold;
    return new Response(null, { status: statuses[new URL(request.url).pathname] ?? 200 });
  };
  async function subscribe({ key }, client, path, name = NOTE, args = {}) {
    const _meta = {
      "io.modelcontextprotocol/protocolVersion": "2026-07-28",
      "io.modelcontextprotocol/clientCapabilities": {},
      "io.modelcontextprotocol/clientInfo": { name: client, version: "1" },
    };
    const delivery = { mode: "webhook", url: rig.hook.origin + path, secret: `whsec_${btoa("s".repeat(32))}` };
    const params = { name, arguments: args, delivery, _meta };
    const headers = {
      authorization: `Bearer ${key}`,
      "content-type": "application/json",
      "mcp-protocol-version": "2026-07-28",
      "mcp-method": "events/subscribe",
      connection: "close",
    };
    const body = JSON.stringify({ jsonrpc: "2.0", id: 1, method: "events/subscribe", params });
    const answer = await (await fetch(`${rig.url}/mcp`, { method: "POST", headers, body })).json();
    assert.ok(answer.result, JSON.stringify(answer));
    return answer.result.id;
  }
  const login = (name, fields) => rig.login({ name, scopes: SCOPES, ...fields });

  const page = await browse(t, { viewport: { width: 1280, height: 720 }, javaScriptEnabled: false });
  const open = (path) => page.goto(`${rig.url}/dashboard${path}`);
  const press = (name) => page.getByRole("button", { name, exact: true }).first().click();
  const follow = (name) => page.getByRole("main").getByRole("link", { name }).first().click();
  const shows = async (text) => assert.match(await page.textContent("main"), text);
  const rows = () => page.locator("tbody tr").count();
  const badge = () => page.locator("h1 .badge").textContent();
  async function signIn(key) {
    await page.context().clearCookies();
    await open("");
    await page.getByLabel("Admin key").fill(key);
    await press("Sign in");
  }
  /** Presses a button, and then sends the very same request again, as a second click or a reload does. */
  async function pressTwice(name) {
    const [request] = await Promise.all([page.waitForRequest((one) => one.method() === "POST"), press(name)]);
    const headers = { "content-type": "application/x-www-form-urlencoded" };
    const again = await page.request.post(request.url(), { headers, data: request.postData() });
    assert.equal(again.status(), 200);
    return again.text();
  }

  await t.test("a first visit says what to do next", async () => {
    await signIn(ADMIN_KEY);
    await shows(/No agent is connected yet.*rookery connect claude/s);
    await picture(page, "first-visit");
  });

  const [triage, crowd] = [await login("Support triage"), await login("Crowd")];
  for (let number = 0; number < 126; number++) {
    await subscribe(number % 2 ? triage : crowd, `Agent ${number}`, `/ok/${number}`, NOTE, {
      topic: number < 60 ? "many" : "none",
    });
  }
  const failing = await subscribe(triage, LONG_NAME, "/failing");
  const declining = await subscribe(triage, "Archive", "/gone");
  const shop = await subscribe(await login("Shop"), "Lisbon desk", "/shop", "order.placed", { shop: "lisbon" });
  await rig.emit("e1");
  await rig.emit("e2");

  await t.test("the overview names the failing among many, also to an operator and after a restart", async () => {
    await until("the attempts", () => ids("/failing").length + ids("/gone").length === 4);
    await rig.kill("SIGTERM");
    await rig.serve();
    for (const [workspace, count] of [
      ["other", 0],
      ["default", 1],
    ]) {
      await signIn((await rig.admin("POST", "/api/operator-keys", { name: "o", workspace })).key);
      assert.equal(await page.getByRole("link", { name: LONG_NAME }).count(), count);
    }
    await follow("2 webhooks");
    assert.deepEqual((await page.locator("tbody .badge").allTextContents()).sort(), ["declining", "failing"]);
    await signIn(ADMIN_KEY);
    await follow("the-feed-of-a-supplier");
    await shows(/refused/);
  });

  await t.test("declined events are redelivered together, and once", async () => {
    await open(`/webhooks/${declining}`);
    await shows(/has declined the latest attempt/);
    statuses["/gone"] = 200;
    assert.match(await pressTwice("Redeliver failures"), /Events to be sent again: 2/);
    await until("the deliveries", async () => (await open(`/webhooks/${declining}`)) && (await badge()) === "active");
    await rig.emit("e3");
    await until("a later event", () => ids("/gone").some((post) => post.body.includes('"e3"')));
    assert.equal(ids("/gone").length, 5);
  });

  await t.test("a test event fits the schema, can be edited, and its trace follows it", async () => {
    await open(`/webhooks/${shop}`);
    assert.equal(await page.getByRole("button", { name: "Retry now" }).count(), 0);
    await follow("Send a test event");
    const sample = await page.getByLabel("Payload").inputValue();
    assert.deepEqual(JSON.parse(sample), { id: "ord_1", shop: "lisbon" });
    await page.getByLabel("Payload").fill('{"id": "seven", "shop": "lisbon"}');
    await press("Send the event");
    assert.match(await page.getByRole("alert").textContent(), /\/id/);
    assert.match(await page.getByLabel("Payload").inputValue(), /seven/);
    await page.getByLabel("Payload").fill(sample);
    const { promise, resolve } = Promise.withResolvers();
    hold = promise;
    await press("Send the event");
    await page.getByRole("row", { name: /Lisbon desk.*pending/ }).waitFor();
    await sleep(80);
    resolve();
    await page.getByRole("row", { name: /Lisbon desk.*delivered/ }).waitFor();
    assert.equal(await page.locator("meta[http-equiv=refresh]").count(), 0);
  });

  await t.test("the catalog sends an event, once", async () => {
    await open("/catalog");
    await page
      .getByRole("row", { name: /^order.placed/ })
      .getByRole("link", { name: "Send an event" })
      .click();
    await pressTwice("Send the event");
    await shows(/The event is stored.*order.digest/s);
    const { data } = await rig.admin("GET", "/api/events?name=order.placed");
    assert.deepEqual(
      data.map((event) => event.status),
      ["accepted", "test"],
    );
  });

  await t.test("a search finds what a row shows, and a form returns to it", async () => {
    await open("/webhooks");
    await page.getByRole("search").getByRole("textbox").fill('shop = "lisbon"');
    await press("Search");
    assert.equal(await rows(), 1);
    await rig.admin("POST", `/api/subscriptions/${shop}/pause`);
    await rig.emit("waiting", { id: "ord_2", shop: "lisbon" }, "order.placed");
    await page.getByText("Delete…").click();
    assert.match(await pressTwice("Delete now"), /It is deleted/);
    assert.equal(await page.getByRole("search").getByRole("textbox").inputValue(), 'shop = "lisbon"');
  });

  await t.test("an ended webhook keeps its names, its history and what it dropped", async () => {
    await follow("Ended webhooks");
    await page.getByRole("search").getByRole("textbox").fill("Shop");
    await press("Search");
    await follow("Lisbon desk");
    await shows(/An operator deleted it.*waiting.*dropped/s);
    assert.equal(await page.getByRole("main").getByRole("button").count(), 0);
    await open("/events/waiting?refresh=0");
    await shows(/Lisbon desk.*Shop.*dropped.*An operator deleted it/s);
    await page.getByLabel("Webhook or listener").selectOption(shop);
    await press("Explain");
    await shows(/It matched, but ended/);
  });

  await t.test("a trace has names, a search and pages, and folds a long payload", async () => {
    await rig.emit("big", { topic: "many", lines: Array(400).fill("a line of the payload") });
    await open("/events/big?refresh=0");
    assert.equal(await rows(), 50);
    assert.ok((await page.getByRole("heading", { name: "Deliveries: 62" }).boundingBox()).y < 720);
    assert.match(await page.textContent("pre"), /\n {4}"a line of the payload",\n/);
    await page.getByRole("search").getByRole("textbox").fill("escalations");
    await press("Search");
    assert.equal(await rows(), 1);
  });

  await t.test("each refused event is found by its id", async () => {
    for (const id of ["bad1", "bad2"]) await assert.rejects(rig.emit(id, {}, "order.placed"));
    await open("/events?search=bad1");
    await shows(/It was refused.*in default.*order.placed bad1/s);
    assert.equal(await rows(), 1);
  });

  await t.test("a login's form shows its mistakes in place, and makes one key", async () => {
    await open("/logins/new");
    await page.getByLabel("Name", { exact: true }).fill("Night shift");
    await press("Make the login");
    assert.match(await page.getByRole("alert").textContent(), /Choose at least one scope/);
    await page.getByLabel("sms:read").check();
    const again = await pressTwice("Make the login");
    assert.ok(again.includes(await page.textContent("#new-key")));
    assert.equal((await rig.admin("GET", "/api/logins?search=night")).data.length, 1);
    await page.getByText("Pins", { exact: true }).click();
    await page.getByLabel("to", { exact: true }).fill("0612");
    await press("Save");
    assert.match(await page.getByRole("alert").textContent(), /can have “0612” as its to/);
  });

  const owner = await login("Owner of grants");
  const redirect_uri = `${rig.url}/healthz`;
  const client = await rig.call("POST", "/oauth/register", "", {
    client_name: "Night Owl",
    redirect_uris: [redirect_uri],
    token_endpoint_auth_method: "none",
  });
  const code_verifier = "v".repeat(43);
  const digest = await crypto.subtle.digest("SHA-256", Buffer.from(code_verifier));
  const asked = { client_id: client.client_id, redirect_uri, response_type: "code", code_challenge_method: "S256" };
  const query = new URLSearchParams({ ...asked, code_challenge: Buffer.from(digest).toString("base64url") });

  await t.test("the consent page has in view what is wrong with a key", async () => {
    const revoked = await login("Revoked");
    await rig.admin("DELETE", `/api/logins/${revoked.id}`);
    await page.goto(`${rig.url}/oauth/authorize?${query}`);
    for (const [key, message] of [
      [owner.key.slice(0, -1), /not all of one/],
      [revoked.key, /has been revoked/],
      [(await login("Blind", { scopes: ["webhooks:write"] })).key, /none of the chosen scopes/],
    ]) {
      await page.getByLabel("Your login key").fill(key);
      await press("Allow");
      assert.match(await page.getByRole("alert").textContent(), message);
      const { y, height } = await page.getByRole("alert").boundingBox();
      assert.ok(y >= 0 && y + height <= 720);
    }
  });

  await t.test("a login has its grants and their webhooks, and revoking says what ends", async () => {
    await page.getByLabel("Your login key").fill(owner.key);
    await press("Allow");
    const code = new URL(page.url()).searchParams.get("code");
    const body = new URLSearchParams({ ...asked, grant_type: "authorization_code", code, code_verifier });
    const { access_token } = await (await fetch(`${rig.url}/oauth/token`, { method: "POST", body })).json();
    const granted = await subscribe({ key: access_token }, "Night Owl", "/ok");
    await open("/logins?search=owner+of");
    await follow("Night Owl");
    assert.deepEqual(await page.locator(".choice").allTextContents(), SCOPES);
    await follow("Owner of grants");
    await follow("Webhooks: 1");
    await shows(/Night Owl/);
    await open("/logins?search=owner+of");
    await page.getByText("Revoke…").click();
    await shows(/So do its OAuth grants, to Night Owl/);
    assert.match(await pressTwice("Revoke now"), /The login is revoked/);
    await open(`/webhooks/${granted}`);
    await shows(/It is suspended.*revoked/s);
    assert.equal(await page.getByRole("link", { name: "Send a test event" }).count(), 0);
  });

  await t.test("every page fits each width, with whole words and a low header", async () => {
    await rig.admin("POST", `/api/subscriptions/${declining}/pause`);
    const pages = ["", "webhooks?search=escalations", `webhooks/${failing}?refresh=0`, `webhooks/${failing}/test`];
    pages.push("webhooks/ended", `webhooks/${shop}`, "listeners", "events", "events/e1?refresh=0", "sources");
    pages.push("refusals", "catalog", "logins", "logins/new", `logins/${triage.id}`, "source-keys", "operator-keys");
    for (const width of [390, 768, 1280]) {
      await page.setViewportSize({ width, height: 800 });
      for (const [index, path] of pages.entries()) {
        await open(`/${path}`);
        await picture(page, `${width}-${index}`);
        const measure = () => [document.documentElement.scrollWidth, document.querySelector("header").offsetHeight];
        const [across, header] = await page.evaluate(measure);
        assert.ok(across <= width && header < 800 / 5, `${path} at ${width}: ${across} across, header ${header}`);
      }
      await open(`/${pages[1]}`);
      const linesOfWords = await page.locator("tbody a bdi").evaluate(({ firstChild }) =>
        [...firstChild.data.matchAll(/\S+/g)].map(({ 0: word, index }) => {
          const range = new Range();
          range.setStart(firstChild, index);
          range.setEnd(firstChild, index + word.length);
          return range.getClientRects().length;
        }),
      );
      assert.equal(Math.max(...linesOfWords), 1);
    }
  });

  await t.test("a copy of the cookie is of no use after signing out", async () => {
    const cookies = await page.context().cookies();
    await press("Sign out");
    await page.context().addCookies(cookies);
    await open("/logins");
    await page.getByLabel("Admin key").waitFor();
  });
});
