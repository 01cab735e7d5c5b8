import assert from "node:assert/strict";
import { createHmac, generateKeyPairSync, sign as signWith } from "node:crypto";
import { test } from "node:test";
import { LinearWebhookClient } from "@linear/sdk/webhooks";
import { sign } from "@octokit/webhooks-methods";
import sendgrid from "@sendgrid/eventwebhook";
import bolt from "@slack/bolt";
import { CloudEvent, HTTP } from "cloudevents";
import { verifyKey } from "discord-interactions";
import Stripe from "stripe";
import { Webhook } from "svix";
import twilio from "twilio";
import { Rig } from "./support.js";

const SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";
const hmac = (text) => createHmac("sha256", SECRET).update(text).digest("hex");
const source = (kind) => `[[sources]]\nname = "${kind}"\nkind = "${kind}"\nsecret_env = "KEY"\nworkspace = "${kind}"\n`;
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
    const [{ eventId, status }] = (await (await post(body)).json()).events;
    assert.deepEqual([eventId === "e1", status], [kind !== "linear", "accepted"], kind);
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

test("forms and JSON that Twilio's library has signed", async (t) => {
  const rig = await Rig.start(t, { config: source("twilio"), env: { KEY: SECRET } });
  const post = async (url, fields, body) => {
    const headers = { "x-twilio-signature": twilio.getExpectedTwilioSignature(SECRET, url, fields) };
    const answer = await fetch(url, { method: "POST", headers, body });
    return answer.ok ? (await answer.text()).replace("<Response></Response>", "<Response/>") : answer.status;
  };
  const twiml = new twilio.twiml.MessagingResponse().toString();

  const url = `${rig.url}/ingest/twilio?x=a%20b`;
  const fields = { MessageSid: "SM1", From: "+1", To: "+2", Body: " é 🦉\r\n", a: "", Tag: ["z", "b", "z"] };
  const form = new URLSearchParams(
    Object.entries(fields).flatMap(([key, all]) => [all].flat().map((one) => [key, one])),
  );
  assert.equal(await post(url, fields, form), twiml);
  assert.equal(await post(url, { ...fields, Body: "" }, form), 401);

  const json = JSON.stringify(fields);
  const hashed = `${url}&bodySHA256=${twilio.getExpectedBodyHash(json)}`;
  assert.equal(await post(hashed, {}, json), twiml);
  assert.equal(await post(hashed, {}, `${json} `), 401);
});

// These libraries can only verify, so Rookery has to agree with them on each request.
const PUBLIC_KEYS = {
  sendgrid: {
    pair: generateKeyPairSync("ec", { namedCurve: "P-256" }),
    hash: "sha256",
    encoding: "base64",
    headers: [sendgrid.EventWebhookHeader.SIGNATURE(), sendgrid.EventWebhookHeader.TIMESTAMP()],
    keyBytes: (der) => der,
    body: '[{"event":"delivered","email":"é@example.com"}]\r\n',
    verify: (key, body, signature, time) => {
      const webhook = new sendgrid.EventWebhook();
      return webhook.verifySignature(webhook.convertPublicKeyToECDSA(key), body, signature, time);
    },
  },
  discord: {
    pair: generateKeyPairSync("ed25519"),
    hash: null,
    encoding: "hex",
    headers: ["x-signature-ed25519", "x-signature-timestamp"],
    keyBytes: (der) => der.subarray(-32),
    body: '{"type":1,"note":"é"}',
    verify: (key, body, signature, time) => verifyKey(body, signature, time, key),
  },
};

for (const [kind, { pair, hash, encoding, headers, keyBytes, body, verify }] of Object.entries(PUBLIC_KEYS)) {
  test(`Rookery takes what ${kind}'s library takes`, async (t) => {
    const key = keyBytes(pair.publicKey.export({ type: "spki", format: "der" })).toString(encoding);
    const rig = await Rig.start(t, { config: source(kind), env: { KEY: key } });
    const now = String(seconds());
    const signature = signWith(hash, Buffer.from(now + body), pair.privateKey).toString(encoding);
    for (const [text, time, isGood] of [
      [body, now, true],
      [body.replace("é", "e"), now, false],
      [body, String(now - 1), false],
    ]) {
      const request = { method: "POST", headers: { [headers[0]]: signature, [headers[1]]: time }, body: text };
      const { status } = await fetch(`${rig.url}/ingest/${kind}`, request);
      assert.deepEqual([await verify(key, text, signature, time), status], [isGood, isGood ? 200 : 401]);
    }
  });
}
