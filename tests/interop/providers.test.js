import assert from "node:assert/strict";
import { createHmac } from "node:crypto";
import { test } from "node:test";
import { LinearWebhookClient } from "@linear/sdk/webhooks";
import { sign } from "@octokit/webhooks-methods";
import bolt from "@slack/bolt";
import { CloudEvent, HTTP } from "cloudevents";
import Stripe from "stripe";
import { Webhook } from "svix";
import { Rig } from "./support.js";

const SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";
const hmac = (text) => createHmac("sha256", SECRET).update(text).digest("hex");
const seconds = () => Math.floor(Date.now() / 1000);

// Slack's and Linear's libraries can only verify, so they vouch for a signature that is made here.
const PROVIDERS = {
  github: async (body) => ({
    "x-hub-signature-256": await sign(SECRET, body),
    "x-github-event": "thing",
    "x-github-delivery": "e1",
  }),
  stripe: (payload) => ({ "stripe-signature": Stripe.webhooks.generateTestHeaderString({ payload, secret: SECRET }) }),
  "standard-webhooks": (body, time = seconds()) => ({
    "svix-id": "e1",
    "svix-timestamp": time,
    "svix-signature": new Webhook(SECRET).sign("e1", new Date(time * 1000), body),
  }),
  slack: (body, time = seconds()) => {
    const headers = { "x-slack-request-timestamp": time, "x-slack-signature": `v0=${hmac(`v0:${time}:${body}`)}` };
    bolt.verifySlackRequest({ signingSecret: SECRET, body, headers });
    return headers;
  },
  linear: (body) => {
    assert.ok(new LinearWebhookClient(SECRET).verify(Buffer.from(body), hmac(body)));
    return { "linear-signature": hmac(body), "linear-delivery": "e1" };
  },
};

test("requests signed by the providers' own libraries", async (t) => {
  const source = (kind) =>
    `[[sources]]\nname = "${kind}"\nkind = "${kind}"\nsecret_env = "KEY"\nworkspace = "${kind}"\n`;
  const config = `${Object.keys(PROVIDERS).map(source).join("")}[[events]]\nname = "thing"\nscope = "s"\n`;
  const rig = await Rig.start(t, { config, env: { KEY: SECRET } });
  for (const [kind, headersFor] of Object.entries(PROVIDERS)) {
    const body = JSON.stringify({
      id: "e1",
      event_id: "e1",
      type: "thing",
      webhookTimestamp: Date.now(),
      text: "é 🦉",
    });
    const headers = await headersFor(body);
    const post = (body) => fetch(`${rig.url}/ingest/${kind}`, { method: "POST", headers, body });
    assert.equal((await post(body.replace("é", "e"))).status, 401, kind);
    assert.deepEqual(await (await post(body)).json(), { events: [{ eventId: "e1", status: "accepted" }] }, kind);
  }

  const event = new CloudEvent({ type: "thing", source: "/shop", id: "1", data: { a: 1 } });
  for (const [form, status] of [
    [HTTP.binary, "accepted"],
    [HTTP.structured, "duplicate"],
  ]) {
    const { headers, body } = form(event);
    const request = { method: "POST", headers: { ...headers, authorization: `Bearer ${rig.source}` }, body };
    assert.equal((await (await fetch(`${rig.url}/ingest`, request)).json()).events[0].status, status);
  }
});
