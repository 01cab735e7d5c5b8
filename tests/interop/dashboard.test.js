import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { test } from "node:test";
import { BINARY, browse, launch, picture, until } from "./support.js";

test("the dashboard of `rookery demo --keep`", async (t) => {
  const demo = await launch(t, BINARY, ["demo", "--keep"]);
  const told = {};
  while (!told.Dashboard) {
    const [, name, value] = /^ {2}(Admin key|Dashboard) +(\S+)/.exec((await demo.lines.next()).value) ?? [];
    told[name] = value;
  }
  const page = await browse(t, { viewport: { width: 1200, height: 720 } });
  const origins = new Set();
  page.on("request", (request) => origins.add(new URL(request.url()).origin));
  const go = (name) => page.getByRole("navigation").getByRole("link", { name, exact: true }).click();
  const press = (name) => page.getByRole("button", { name, exact: true }).first().click();
  const reloadUntil = (text) => until(text, async () => (await page.reload()) && page.getByText(text).count());
  const status = () => page.getByRole("status").textContent();

  await t.test("signing in by keyboard leads to the page that was asked for", async () => {
    await page.goto(`${told.Dashboard}/webhooks`);
    await page.getByLabel("Admin key").fill(told["Admin key"]);
    await page.keyboard.press("Enter");
    await page.waitForSelector("table");
    await reloadUntil("failing");
    assert.equal(await page.locator("tbody tr").count(), 5);
    await page.keyboard.press("Tab");
    assert.equal(await page.locator(":focus").textContent(), "Skip to the content");
  });

  await t.test("the overview has charts", async () => {
    await go("Overview");
    await reloadUntil(process.env.SCREENSHOTS ? /in the last [3-5]\ds/ : /Peak .*, in the last/);
    assert.equal(await page.locator("svg polyline").count(), 6);
    await picture(page, "overview");
    await go("Webhooks");
    await picture(page, "webhooks");
  });

  await t.test("a failing webhook shows its attempts, and can be retried and tested", async () => {
    await page.getByRole("search").getByRole("textbox").fill("nightly");
    await press("Search");
    await page.getByRole("link", { name: "Nightly Digest" }).click();
    assert.match(await page.textContent("main"), /the answer had status 503/);
    await picture(page, "webhook");
    await press("Retry now");
    assert.match(await status(), /Retries brought forward: [1-9]/);
    await page.getByRole("link", { name: "Send a test event" }).click();
    await press("Send the event");
    await page.getByText("sent by an operator").waitFor();
  });

  await t.test("a webhook is paused, found by its health, and resumed", async () => {
    await go("Webhooks");
    await page.getByRole("link", { name: "Nightly Digest" }).click();
    await press("Pause");
    await go("Webhooks");
    await page.getByLabel("Health").selectOption("paused");
    await press("Search");
    await picture(page, "paused");
    assert.deepEqual(await page.locator("tbody a").allTextContents(), ["Nightly Digest"]);
    await page.locator("tbody a").click();
    await press("Resume with the backlog");
    assert.equal(await status(), "It goes on, with its backlog.");
  });

  await t.test("an event's page explains a miss", async () => {
    await go("Webhooks");
    const id = (await page.getByRole("link", { name: "Support Agent" }).getAttribute("href")).split("/").at(-1);
    await page.goto(`${told.Dashboard}/events?name=order.placed`);
    await page.goto(
      new URL(`${await page.locator("tbody a").first().getAttribute("href")}&refresh=0`, page.url()).href,
    );
    await page.getByLabel("Webhook or listener").selectOption(id);
    await press("Explain");
    assert.equal(await status(), 'It is for "ticket.opened", and the event is "order.placed".');
    await picture(page, "event");
  });

  await t.test("a listener shows what it gave up, and takes that again", async () => {
    const name = "<b>triage</b> of the orders that come in overnight";
    const words = ["listen", "order.*", "--name", name, "--exec", "exit 3", "--retry-delays", "none", "--count", "1"];
    const env = {
      PATH: process.env.PATH,
      ROOKERY_URL: new URL(told.Dashboard).origin,
      ROOKERY_ADMIN_KEY: told["Admin key"],
    };
    await once(spawn(BINARY, words, { env, stdio: "ignore" }), "exit");
    await go("Listeners");
    await picture(page, "listeners");
    await page.getByRole("link", { name }).click();
    assert.match(await page.textContent("main"), /Given up: 1.*exit status: 3/s);
    await picture(page, "listener");
    await page.locator("tbody a").first().click();
    assert.match(await page.textContent("main"), /Listeners: 1.*given up/s);
    await go("Listeners");
    await page.getByRole("link", { name }).click();
    await press("Redeliver all that were given up");
    assert.equal(await status(), "Events to be sent again: 1.");
  });

  await t.test("a login is made, and a webhook deleted", async () => {
    await go("Logins");
    await page.getByRole("link", { name: "New login" }).click();
    await page.getByLabel("Name", { exact: true }).fill("new agent");
    await page.getByRole("checkbox", { name: "orders:read" }).check();
    await press("Make the login");
    assert.match(await page.textContent("#new-key"), /^rk_lgn_/);
    await picture(page, "logins");
    await go("Webhooks");
    await page.getByText("Delete…").first().press("Enter");
    await press("Delete now");
    await page.getByRole("status").waitFor();
    assert.equal(await page.locator("tbody tr").count(), 4);
  });

  await t.test("every section fits a phone, in the dark too, and loads nothing from elsewhere", async () => {
    const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const light = await background();
    await page.emulateMedia({ colorScheme: "dark" });
    assert.notEqual(await background(), light);
    await page.setViewportSize({ width: 375, height: 740 });
    const fits = async (name) => assert.ok(await page.evaluate(() => document.body.scrollWidth <= innerWidth), name);
    for (const name of await page.getByRole("navigation").getByRole("link").allTextContents()) {
      await go(name);
      await fits(name);
      if (name === "Webhooks") await picture(page, "phone");
      if (["Webhooks", "Listeners", "Events"].includes(name)) await page.locator("tbody a").first().click();
      await fits(`one of ${name}`);
    }
    assert.deepEqual([...origins], [new URL(told.Dashboard).origin]);
    await press("Sign out");
    await page.getByLabel("Admin key").waitFor();
  });
  demo.child.kill("SIGINT");
  await until("the demo to clean up", () => demo.child.exitCode === 0);
});
