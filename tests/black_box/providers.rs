//! Each provider's requests, against the starter that `rookery add` gives it.

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use sha2::{Digest, Sha256};

use crate::sources::{Request, now, post};
use crate::support::providers::{SendGrid, twilio_signature};
use crate::support::signing::mac;
use crate::support::*;

const SECRET: &str = "the-secret";
const PUBLIC: &str = "https://events.example.com";
const HOUR: i64 = 3600;

/// The shipped catalog with one starter added, whose variables all have `secret`.
fn added(kind: &str, secret: &str) -> Rig {
    let mut rig = Rig::prepare(SHIPPED, &[("SERVER__PUBLIC_URL", PUBLIC)]);
    let (code, said) = rig.process.run(&["add", kind]);
    assert!(code == 0 && said.contains(&format!("{PUBLIC}/ingest/{kind}")), "{said}");
    let variables = said.split("export ").skip(1).filter_map(|rest| rest.split_once('='));
    rig.process.variables.extend(variables.map(|(variable, _)| (variable.into(), secret.into())));
    rig.started()
}

/// The names and whole payloads of all stored events, oldest first.
fn stored(rig: &Rig) -> Vec<(String, Value)> {
    let rows = rig.get("/api/events?limit=1000")["data"].take();
    let read = |(id, name): (String, String)| {
        let data = rig.get(&format!("/api/events/{id}?name={name}"))["data"].take();
        (name, data)
    };
    column(&rows, "eventId").into_iter().zip(column(&rows, "name")).rev().map(read).collect()
}

fn names(rig: &Rig) -> Vec<String> {
    stored(rig).into_iter().map(|(name, _)| name).collect()
}

fn hex_mac(secret: &str, text: &str) -> String {
    hex::encode(mac(secret.as_bytes(), &[text.as_bytes()]))
}

fn twilio(token: &str, url: &str, fields: &[(&str, &str)]) -> Request {
    (vec![("x-twilio-signature", twilio_signature(token, url, fields))], http::encode(fields))
}

const SMS: [(&str, &str); 5] =
    [("To", "+3120"), ("MessageSid", "SM1"), ("Body", "é & 🦉+ "), ("SmsStatus", "received"), ("From", "+3161")];

#[test]
fn twilio_signs_the_public_url_and_the_form_and_gets_twiml() {
    let rig = added("twilio", SECRET);
    let url = format!("{PUBLIC}/ingest/twilio?b=%20&a=1");
    let send = |request: &Request| post(&rig, "twilio?b=%20&a=1", request);
    send(&twilio("other", &url, &SMS)).refused(401, &format!("{PUBLIC}/ingest/twilio"));
    send(&twilio(SECRET, &rig.url("/ingest/twilio?b=%20&a=1"), &SMS)).refused(401, "server.public_url");
    send(&twilio(SECRET, &format!("{PUBLIC}/ingest/twilio"), &SMS)).refused(401, "does not match");
    let (headers, body) = twilio(SECRET, &url, &SMS);
    send(&(headers, body + "&Extra=1")).refused(401, "does not match");
    for url in [url.clone(), url.replace(".com", ".com:443")] {
        let answer = send(&twilio(SECRET, &url, &SMS));
        assert_eq!((answer.status, answer.header("content-type")), (200, "text/xml"));
        assert!(answer.text.ends_with("<Response></Response>"));
    }
    let sms = json!({ "sms_id": "SM1", "to": "+3120", "from": "+3161", "text": "é & 🦉+ " });
    assert_eq!(stored(&rig), [("sms.received".into(), sms)]);
}

#[test]
fn twilios_other_requests_are_not_text_messages() {
    let rig = added("twilio", SECRET);
    let url = format!("{PUBLIC}/ingest/twilio");
    let send = |fields: &[_]| assert!(post(&rig, "twilio", &twilio(SECRET, &url, fields)).text.contains("<Response>"));
    for status in ["sent", "delivered", "undelivered", "undelivered"] {
        send(&[("MessageSid", "SM2"), ("MessageStatus", status), ("SmsStatus", status), ("From", "+1"), ("To", "+2")]);
    }
    send(&[("MessageSid", "SM5"), ("MessageStatus", "failed"), ("From", "whatsapp:+1"), ("To", "whatsapp:+2")]);
    send(&[("CallSid", "CA1"), ("CallStatus", "ringing"), ("From", "+1"), ("To", "+2")]);
    send(&[("Sid", "NO1"), ("Level", "ERROR")]);
    send(&[("MessageSid", "SM3"), ("From", "whatsapp:+1"), ("To", "whatsapp:+2"), ("Body", "hi")]);
    send(&[("MessageSid", "MM4"), ("From", "+1"), ("To", "+2"), ("Body", ""), ("MediaUrl0", "https://m/0")]);

    let query = format!("?{}", http::encode(&SMS));
    let signature = twilio_signature(SECRET, &format!("{url}{query}"), &[]);
    let get = |query| {
        http::send("GET", &rig.url(&format!("/ingest/twilio{query}")), &[("x-twilio-signature", &signature)], "")
    };
    assert_eq!([get(query.replace("SM1", "SM9")).status, get(query).status], [401, 200]);

    let events = stored(&rig);
    assert_eq!(names(&rig), ["sms.undelivered", "whatsapp.received", "sms.received", "sms.received"]);
    assert_eq!([&events[1].1["to"]["phone_number"], &events[1].1["text"]["body"]], ["+2", "hi"]);
    assert_eq!([&events[2].1["text"], &events[2].1["MediaUrl0"], &events[3].1["sms_id"]], ["", "https://m/0", "SM1"]);
    let refusals = rig.get("/api/refusals").to_string();
    assert!(refusals.contains("nothing that the source's rules take") && refusals.contains("whatsapp.failed"));
}

#[test]
fn a_json_body_under_a_signed_url_counts_only_with_its_hash() {
    let rig = added("twilio", SECRET);
    let body = r#"{"MessageSid":"SM1","From":"+1","To":"+2","Body":"hi"}"#;
    let send = |query: &str, body: &str| {
        let (headers, _) = twilio(SECRET, &format!("{PUBLIC}/ingest/twilio{query}"), &[]);
        post(&rig, &format!("twilio{query}"), &(headers, body.into()))
    };
    let query = format!("?bodySHA256={}", hex::encode(Sha256::digest(body)));
    send("", body).refused(401, "does not match");
    send(&query, &body.replace("hi", "ho")).refused(401, "bodySHA256");
    assert_eq!((send(&query, body).status, names(&rig)), (200, vec!["sms.received".into()]));
}

fn meta(secret: &str, entries: Value) -> Request {
    let body = json!({ "object": "whatsapp_business_account", "entry": entries }).to_string();
    (vec![("x-hub-signature-256", format!("sha256={}", hex_mac(secret, &body)))], body)
}

#[test]
fn metas_handshake_is_answered_and_each_message_of_a_batch_is_an_event() {
    let rig = added("meta", SECRET);
    let shake = |mode: &str, token: &str| {
        let query = http::encode(&[("hub.mode", mode), ("hub.verify_token", token), ("hub.challenge", "<b>1")]);
        http::send("GET", &rig.url(&format!("/ingest/meta?{query}")), &[], "")
    };
    let answer = shake("subscribe", SECRET);
    assert_eq!(
        (answer.status, &*answer.text, answer.header("content-type")),
        (200, "<b>1", "text/plain; charset=utf-8")
    );
    assert_eq!(
        [shake("subscribe", "x").status, shake("subscribe", "").status, shake("other", SECRET).status],
        [403; 3]
    );

    let text = |id: &str| json!({ "id": id, "from": "3161", "timestamp": "1798761600", "type": "text", "text": { "body": id } });
    let change = |field: &str, to: &str, mut value: Value| {
        value["metadata"] = json!({ "display_phone_number": to, "phone_number_id": "7" });
        json!({ "field": field, "value": value })
    };
    let image =
        json!({ "id": "wamid.c", "from_user_id": "NL.1", "type": "image", "image": { "id": "9", "caption": "look" } });
    let statuses =
        json!([{ "id": "wamid.x", "status": "read" }, { "id": "wamid.y", "status": "failed", "recipient_id": "3162" }]);
    let entries = json!([
        { "changes": [change("messages", "3120", json!({ "messages": [text("wamid.a"), text("wamid.b")] }))] },
        { "changes": [
            change("messages", "3130", json!({ "messages": [image], "statuses": statuses })),
            change("history", "3130", json!({ "messages": [text("wamid.old")] })),
        ] },
    ]);
    post(&rig, "meta", &meta("other", entries.clone())).refused(401, "does not match");
    for status in ["accepted", "duplicate"] {
        assert_eq!(
            column(&post(&rig, "meta", &meta(SECRET, entries.clone())).expect(200)["events"], "status"),
            [status; 4]
        );
    }
    let events = stored(&rig);
    let seen = events.iter().map(|(name, data)| {
        json!([name, data["whatsapp_id"], data["from"], data["to"]["phone_number"], data["text"]["body"]])
    });
    assert_eq!(
        Value::from_iter(seen),
        json!([
            ["whatsapp.received", "wamid.a", { "phone_number": "+3161" }, "+3120", "wamid.a"],
            ["whatsapp.received", "wamid.b", { "phone_number": "+3161" }, "+3120", "wamid.b"],
            ["whatsapp.received", "wamid.c", { "user_id": "NL.1" }, "+3130", "look"],
            ["whatsapp.failed", "wamid.y", { "phone_number": "+3130", "phone_number_id": "7" }, "+3162", null],
        ])
    );
    assert_eq!(events[2].1["image"]["id"], "9");

    let broken = with(&text("wamid.e"), "/text/body", 5);
    let entries = json!([{ "changes": [change("messages", "1", json!({ "messages": [text("wamid.d"), broken] }))] }]);
    assert_eq!(post(&rig, "meta", &meta(SECRET, entries)).refused(422, "Nothing was stored")["index"], 1);
    assert_eq!(names(&rig).len(), 4);
}

#[test]
fn sendgrids_batches_are_taken_once_for_as_long_as_it_retries() {
    let sendgrid = SendGrid::new();
    let rig = added("sendgrid", &sendgrid.verification_key());
    let event = |index: usize| {
        let kind = if index.is_multiple_of(2) { "delivered" } else { "open" };
        json!({ "event": kind, "email": "a@example.com", "sg_event_id": format!("e{index}=="), "sg_message_id": "m.1", "marketing_campaign_id": 12, "order": "7" })
    };
    let body = format!("{}\r\n", Value::from_iter((0..2000).map(event)));
    let send = |signer: &SendGrid, age: i64, body: &str| {
        post(&rig, "sendgrid", &(signer.headers(now() - age, body.as_bytes()), body.into()))
    };
    send(&SendGrid::new(), 0, &body).refused(401, "does not match");
    send(&sendgrid, 25 * HOUR, &body).refused(401, "timestamp");
    send(&sendgrid, -HOUR, &body).refused(401, "timestamp");
    for (age, status) in [(23 * HOUR, "accepted"), (0, "duplicate")] {
        let answer = send(&sendgrid, age, &body).expect(200);
        assert_eq!(
            (column(&answer["events"], "status"), &answer["ignored"]),
            (vec![status.into(); 1000], &json!("email.open"))
        );
    }
    let id = &rig.get("/api/events?limit=1")["data"][0]["eventId"];
    let data = rig.get(&format!("/api/events/{}", id.as_str().unwrap()))["data"].take();
    assert_eq!(
        ["email_id", "recipient_id", "recipient", "broadcast_id", "order"].map(|key| &data[key]),
        ["m.1", "m.1", "a@example.com", "12", "7"]
    );
    assert_eq!(send(&sendgrid, 0, "[]").expect(200), json!({ "events": [] }));
}

#[test]
fn discords_pings_events_and_interactions_each_get_their_answer() {
    let key = Ed25519KeyPair::generate().unwrap();
    let rig = added("discord", &hex::encode(key.public_key()));
    let send = |key: &Ed25519KeyPair, age: i64, body: &Value| {
        let time = (now() - age).to_string();
        let signature = hex::encode(key.sign(format!("{time}{body}").as_bytes()));
        let answer = post(
            &rig,
            "discord",
            &(vec![("x-signature-ed25519", signature), ("x-signature-timestamp", time)], body.to_string()),
        );
        (answer.status, answer.json)
    };
    let event = json!({ "type": 1, "event": { "type": "APPLICATION_AUTHORIZED", "timestamp": "2027-01-01T00:00:00.5", "data": {} } });
    assert_eq!([send(&Ed25519KeyPair::generate().unwrap(), 0, &event).0, send(&key, HOUR, &event).0], [401; 2]);
    for (body, status, answer) in [
        (json!({ "type": 0 }), 204, Value::Null),
        (event, 204, Value::Null),
        (json!({ "type": 1, "id": "1" }), 200, json!({ "type": 1 })),
        (json!({ "type": 2, "id": "2" }), 200, json!({ "type": 5 })),
        (json!({ "type": 3, "id": "3" }), 200, json!({ "type": 6 })),
        (json!({ "type": 4, "id": "4" }), 200, json!({ "type": 8, "data": { "choices": [] } })),
        (json!({ "type": 5, "id": "5" }), 200, json!({ "type": 5 })),
    ] {
        [0, 600].into_iter().for_each(|age| assert_eq!(send(&key, age, &body), (status, answer.clone()), "{body}"));
    }
    let types = ["APPLICATION_AUTHORIZED", "APPLICATION_COMMAND", "MESSAGE_COMPONENT", "MODAL_SUBMIT"];
    assert_eq!(names(&rig), types.map(|kind| format!("discord.{kind}")));
    assert_eq!(rig.get("/api/events")["data"][3]["timestamp"], "2027-01-01T00:00:00.5Z");
}

#[test]
fn each_other_provider_refuses_a_forgery_and_takes_a_repeat_once() {
    type Sign = fn(&str, &str) -> String;
    let token: Sign = |secret, _| secret.into();
    let cases: [(&str, &str, Sign, &str, Value, Value); 5] = [
        (
            "gitlab",
            "x-gitlab-token",
            token,
            "gitlab.note.create",
            json!({ "mentions": "HELP" }),
            json!({ "object_kind": "note", "object_attributes": { "note": "help me" } }),
        ),
        (
            "telegram",
            "x-telegram-bot-api-secret-token",
            token,
            "telegram.message",
            json!({ "chat": -5 }),
            json!({ "update_id": 1, "message": { "chat": { "id": -5 }, "text": "help me" } }),
        ),
        (
            "sentry",
            "sentry-hook-signature",
            hex_mac,
            "sentry.issue.created",
            json!({ "levels": ["fatal"] }),
            json!({ "action": "created", "data": { "issue": { "level": "fatal", "title": "help me" } } }),
        ),
        (
            "jira",
            "x-hub-signature",
            |secret, body| format!("sha256={}", hex_mac(secret, body)),
            "jira.comment_created",
            json!({ "issue": "OPS-7" }),
            json!({ "webhookEvent": "comment_created", "timestamp": 1, "issue": { "key": "OPS-7" }, "comment": { "body": "help me" } }),
        ),
        (
            "pagerduty",
            "x-pagerduty-signature",
            |secret, body| format!("v1=00, v1={}", hex_mac(secret, body)),
            "pagerduty.incident.triggered",
            json!({ "urgency": "high" }),
            json!({ "event": { "id": "01", "event_type": "incident.triggered", "agent": null, "data": { "urgency": "high", "title": "help me" } } }),
        ),
    ];
    for (kind, header, sign, name, arguments, body) in cases {
        let rig = added(kind, SECRET);
        rig.login(json!({ "scopes": [format!("{kind}:read"), "webhooks:write"] })).subscribe(&subscription(
            name,
            arguments,
            &rig.hook.url("/a"),
        ));
        let send = |secret: &str, attempt: &str| {
            let unsigned =
                ["request-id", "x-webhook-id", "x-atlassian-webhook-identifier"].map(|name| (name, attempt.into()));
            let own = [(header, sign(secret, &body.to_string())), ("sentry-hook-resource", "issue".into())];
            post(&rig, kind, &([&own[..], &unsigned].concat(), body.to_string()))
        };
        for forged in ["other", "the-secre", "the-secret2", ""] {
            send(forged, "0").refused(401, "does not match");
        }
        post(&rig, kind, &(Vec::new(), body.to_string())).refused(401, "header");
        assert_eq!(
            ["1", "2"].map(|attempt| send(SECRET, attempt).expect(200)["events"][0]["status"].take()),
            ["accepted", "duplicate"]
        );
        assert!(rig.hook.wait("/a", 1)[0].text.contains("help me"), "{kind}");
        assert_eq!(http::send("GET", &rig.url(&format!("/ingest/{kind}")), &[], "").status, 405);
    }
}

#[test]
fn linears_retries_count_once_whatever_their_id_and_time() {
    let rig = added("linear", SECRET);
    let send = |title: &str, age: i64, id: &str| {
        let data = json!({ "title": title });
        let body = json!({ "type": "Issue", "action": "create", "createdAt": "2027-01-01T00:00:00Z", "data": data, "webhookTimestamp": (now() - age) * 1000 });
        let headers = vec![("linear-signature", hex_mac(SECRET, &body.to_string())), ("linear-delivery", id.into())];
        post(&rig, "linear", &(headers, body.to_string()))
    };
    let statuses = [("a", 7 * HOUR + 60, "1"), ("a", 7 * HOUR + 60, "2"), ("a", 0, "1"), ("b", 0, "1")]
        .map(|(title, age, id)| send(title, age, id).expect(200)["events"][0]["status"].take());
    assert_eq!(statuses, ["accepted", "duplicate", "duplicate", "accepted"]);
    send("c", 9 * HOUR, "3").refused(401, "timestamp");
}

#[test]
fn shopifys_shop_and_time_reach_filters_workspaces_and_agents_with_either_header() {
    let source =
        "[[sources]]\nname = 'shop'\nkind = 'shopify'\nsecret_env = 'ROOKERY_KEY'\nworkspace_field = '/shop_domain'\n";
    let strict = "[[events]]\nname = 'strict'\nscope = 's'\npayload_schema = { additionalProperties = false, properties.n = {} }\n";
    let rig = Rig::with_config(&format!("{source}{strict}[[events]]\nname = 'order'\nscope = 's'"), &[("KEY", SECRET)]);
    for (x, topic) in [("x-", "order"), ("", "order"), ("", "strict")] {
        let (body, id) = (r#"{"n": 1.0}"#, format!("{x}{topic}"));
        let signature = BASE64.encode(mac(SECRET.as_bytes(), &[body.as_bytes()]));
        let headers = [
            ("hmac-sha256", &*signature),
            ("topic", topic),
            ("webhook-id", &id),
            ("shop-domain", "a.example"),
            ("triggered-at", "2027-01-01T00:00:00Z"),
        ]
        .map(|(name, value)| (format!("{x}shopify-{name}"), value));
        http::send("POST", &rig.url("/ingest/shop"), &headers.each_ref().map(|(name, value)| (&**name, *value)), body)
            .expect(200);
        let event = rig.get(&format!("/api/events/{id}"));
        assert_eq!([&event["workspace"], &event["timestamp"]], ["a.example", "2027-01-01T00:00:00Z"]);
        let extended = json!({ "n": 1.0, "shop_domain": "a.example", "triggered_at": "2027-01-01T00:00:00Z" });
        assert_eq!(event["data"], if topic == "order" { extended } else { json!({ "n": 1.0 }) });
    }
}

#[test]
fn slacks_team_is_in_the_payload_and_a_command_gets_an_empty_answer() {
    let rig = added("slack", SECRET);
    let send = |body: String| {
        let time = now().to_string();
        let signature = format!("v0={}", hex_mac(SECRET, &format!("v0:{time}:{body}")));
        post(&rig, "slack", &(vec![("x-slack-request-timestamp", time), ("x-slack-signature", signature)], body))
    };
    send(json!({ "event_id": "e", "team_id": "T1", "event": { "type": "message", "text": "hi" } }).to_string())
        .expect(200);
    for fields in [
        &[("command", "/ask"), ("team_id", "T2"), ("trigger_id", "1.2")][..],
        &[("payload", r#"{"type":"view_submission"}"#)],
    ] {
        let answer = send(http::encode(fields));
        assert_eq!((answer.status, &*answer.text), (200, ""));
    }
    let (message, command) = (
        json!({ "type": "message", "text": "hi", "team_id": "T1" }),
        json!({ "command": "/ask", "team_id": "T2", "trigger_id": "1.2" }),
    );
    assert_eq!(stored(&rig), [("slack.message".into(), message), ("slack.slash_command".into(), command)]);
}

#[test]
fn any_source_can_split_and_map_and_a_map_cannot_multiply_a_body_without_end() {
    let source = "[[sources]]\nname = 'own'\nkind = 'hmac'\nsecret_env = 'ROOKERY_KEY'\nalgorithm = 'token'\nheader = 'Authorization'\n\
                  signature_prefix = 'Bearer '\nform = true\nform_field = 'json'\neach = '/rows/*'\ntype = 'note.{/verb}'\n\
                  map = { topic = '../../topic', meta.via = '{header:X-Via}!' }\nanswer = { status = 202, body = '{}' }";
    let rig = Rig::with_config(&format!("{NOTE_TYPE}{source}"), &[("KEY", SECRET), ("LIMITS__INGEST_BYTES", "100000")]);
    let send = |topic: &str, count: usize| {
        let json = json!({ "topic": topic, "rows": vec![json!({ "verb": "added" }); count] }).to_string();
        post(
            &rig,
            "own",
            &(
                vec![("authorization", format!("Bearer {SECRET}")), ("x-via", "v".into())],
                http::encode(&[("json", &json)]),
            ),
        )
    };
    send(&"x".repeat(50_000), 100).refused(413, "bytes of payloads");
    assert_eq!(send("t", 2).expect(202), json!({}));
    assert_eq!(stored(&rig), vec![(NOTE.into(), json!({ "verb": "added", "topic": "t", "meta": { "via": "v!" } })); 2]);
}

#[test]
fn items_do_not_share_their_requests_id_and_a_sources_own_keys_beat_its_presets() {
    let source = |name: &str, kind: &str, keys: &str| {
        format!("[[sources]]\nname = '{name}'\nkind = '{kind}'\nsecret_env = 'ROOKERY_KEY'\n{keys}\n")
    };
    let config = [
        source("lab", "gitlab", "each = '/rows/*'\ntype = 'sms.received'\nid_field = '/id'\nmap.to = '/number'"),
        source("bot", "telegram", "type_field = '/kind'\nworkspace_field = '/message/chat/id'"),
        source("meta", "meta", "verify_token_env = 'ROOKERY_KEY'"),
    ];
    let rig = Rig::with_config(&format!("{SHIPPED}{NOTE_TYPE}{}", config.concat()), &[("KEY", SECRET)]);
    let send = |source, body: Value| {
        let headers = ["x-gitlab-token", "x-telegram-bot-api-secret-token"].map(|name| (name, SECRET.into()));
        post(&rig, source, &([&headers[..], &[("idempotency-key", "r".into())]].concat(), body.to_string()))
    };
    let ids = column(&send("lab", json!({ "rows": [{}, {}, { "id": "own" }] })).expect(200)["events"], "eventId");
    assert_eq!(ids, ["r-0", "r-1", "own"]);
    send("lab", json!({ "rows": [{ "number": 5 }] })).refused(422, "/to");
    send("bot", json!({ "message": { "kind": NOTE, "chat": { "id": 7 } } })).expect(200);
    assert_eq!(rig.get("/api/events")["data"][0]["workspace"], "7");

    let change = json!({ "field": "x".repeat(200_000), "value": { "messages": vec![json!({}); 50_000] } });
    post(&rig, "meta", &meta(SECRET, json!([{ "changes": [change] }]))).refused(413, "values");
}
