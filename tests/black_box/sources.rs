//! Providers' own webhooks, CloudEvents, `keep`, and the kinds of filter.

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;

use crate::support::signing::mac;
use crate::support::*;

const SECRET: &str = "whsec_c2hvcnQ=";
const KINDS: [&str; 6] = ["standard-webhooks", "github", "stripe", "slack", "shopify", "linear"];

pub type Request = (Vec<(&'static str, String)>, String);

pub fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}

/// An event of the type `a.b` (Slack: `a`) with the id `e1`, as each provider's documentation describes it.
fn signed(kind: &str, secret: &str, time: i64) -> Request {
    let hex = |text: &str| hex::encode(mac(secret.as_bytes(), &[text.as_bytes()]));
    let owned =
        |headers: &[(&'static str, &str)]| headers.iter().map(|(name, value)| (*name, value.to_string())).collect();
    let body = match kind {
        "standard-webhooks" => r#"{"type":"a.b","timestamp":"2027-01-01T00:00:00Z","data":{"n": 1.0}}"#.into(),
        "github" => r#"{"action":"b","n": 1.0}"#.into(),
        "stripe" => r#"{"id":"e1","type":"a.b","created":1798761600,"n": 1.0}"#.into(),
        "slack" => r#"{"type":"event_callback","event_id":"e1","event":{"type":"a.b","n": 1.0}}"#.into(),
        "shopify" => r#"{"n": 1.0}"#.into(),
        _ => format!(r#"{{"type":"a","action":"b","webhookTimestamp":{time}000,"n": 1.0}}"#),
    };
    let headers = match kind {
        "standard-webhooks" => {
            let signature =
                BASE64.encode(mac(&BASE64.decode(&secret[6..]).unwrap(), &[format!("e1.{time}.{body}").as_bytes()]));
            owned(&[
                ("svix-id", "e1"),
                ("svix-timestamp", &time.to_string()),
                ("svix-signature", &format!("v1,AAAA v1,{signature}")),
            ])
        }
        "github" => owned(&[
            ("x-github-event", "a"),
            ("x-github-delivery", "e1"),
            ("x-hub-signature-256", &format!("sha256={}", hex(&body))),
        ]),
        "stripe" => {
            owned(&[("stripe-signature", &format!("t={time},v1=00,v1={},v0=00", hex(&format!("{time}.{body}"))))])
        }
        "slack" => owned(&[
            ("x-slack-request-timestamp", &time.to_string()),
            ("x-slack-signature", &format!("v0={}", hex(&format!("v0:{time}:{body}")))),
        ]),
        "shopify" => owned(&[
            ("x-shopify-topic", "a.b"),
            ("x-shopify-webhook-id", "e1"),
            ("x-shopify-hmac-sha256", &BASE64.encode(mac(secret.as_bytes(), &[body.as_bytes()]))),
        ]),
        _ => owned(&[("linear-delivery", "e1"), ("linear-signature", &hex(&body))]),
    };
    (headers, body)
}

pub fn post(rig: &Rig, source: &str, (headers, body): &Request) -> Reply {
    http::send(
        "POST",
        &rig.url(&format!("/ingest/{source}")),
        &headers.iter().map(|(name, value)| (*name, &**value)).collect::<Vec<_>>(),
        body,
    )
}

fn providers() -> Rig {
    let source = |kind| {
        format!(
            "[[sources]]\nname = '{kind}'\nkind = '{kind}'\nsecret_env = ['ROOKERY_OLD', 'ROOKERY_NEW']\nprefix = '{kind}.'\n[[events]]\nname = '{kind}.a.b'\nscope = 'notes:read'\n"
        )
    };
    Rig::with_config(&KINDS.map(source).concat(), &[("OLD", "whsec_b2xk"), ("NEW", SECRET)])
}

pub fn github(secret: &str, event: &str, body: &str) -> Request {
    (
        vec![
            ("x-github-event", event.into()),
            ("x-hub-signature-256", format!("sha256={}", hex::encode(mac(secret.as_bytes(), &[body.as_bytes()])))),
        ],
        body.into(),
    )
}

#[test]
fn each_providers_webhook_becomes_an_event_once() {
    let (rig, time) = (providers(), now());
    for kind in KINDS {
        rig.agent().subscribe(&subscription(&format!("{kind}.a.b"), json!({}), &rig.hook.url(&format!("/{kind}"))));
        for (secret, status) in [(SECRET, "accepted"), ("whsec_b2xk", "duplicate")] {
            let events = post(&rig, kind, &signed(kind, secret, time)).expect(200)["events"].take();
            assert_eq!(column(&events, "status"), [status], "{kind}");
            assert_eq!(events[0]["eventId"] == "e1", kind != "linear", "{kind}");
        }
        let post = rig.hook.wait(&format!("/{kind}"), 1).remove(0);
        assert!(post.json["data"]["n"] == 1.0 && post.text.contains(r#""n": 1.0"#), "{post:?}");
        assert_eq!(post.json["timestamp"] == "2027-01-01T00:00:00Z", ["standard-webhooks", "stripe"].contains(&kind));
    }
}

#[test]
fn a_bad_signature_or_a_stale_time_is_401() {
    let rig = providers();
    for kind in KINDS {
        let (headers, body) = signed(kind, SECRET, now());
        post(&rig, kind, &signed(kind, "whsec_d3Jvbmc=", now())).refused(401, "does not match");
        post(&rig, kind, &(headers, body.clone() + " ")).refused(401, "does not match");
        post(&rig, kind, &(Vec::new(), body)).refused(401, "header");
    }
    for (kind, seconds) in [("standard-webhooks", 400), ("stripe", 400), ("slack", 400), ("linear", 30_000)] {
        for time in [now() - seconds, now() + seconds] {
            post(&rig, kind, &signed(kind, SECRET, time)).refused(401, "timestamp");
        }
    }
    post(&rig, "nope", &signed("github", SECRET, 0)).refused(404, "[[sources]]");
    assert_eq!(rig.get("/api/events")["data"], json!([]));
}

#[test]
fn handshakes_forms_and_unknown_types_are_answered_as_providers_need() {
    let rig = providers();
    let (body, time) = (r#"{"type":"url_verification","challenge":"c\"1"}"#, now());
    let signature = format!("v0={}", hex::encode(mac(SECRET.as_bytes(), &[format!("v0:{time}:{body}").as_bytes()])));
    assert_eq!(
        post(
            &rig,
            "slack",
            &(vec![("x-slack-request-timestamp", time.to_string()), ("x-slack-signature", signature)], body.into())
        )
        .expect(200),
        json!({ "challenge": "c\"1" })
    );

    let made =
        post(&rig, "github", &github(SECRET, "a", &http::encode(&[("payload", r#"{"action":"b","t":"é &+"}"#)])))
            .expect(200);
    assert_eq!(rig.get(&format!("/api/events/{}", column(&made["events"], "eventId")[0]))["data"]["t"], "é &+");

    (0..2).for_each(|_| drop(post(&rig, "github", &github(SECRET, "ping", "{}")).expect(200)));
    let notice = rig.get("/api/refusals")["data"][0].take();
    assert!(
        notice["kind"] == "ignored_type"
            && notice["count"] == 2
            && notice["detail"].as_str().unwrap().contains("github.ping"),
        "{notice}"
    );
    assert!(
        rig.admin("GET", "/metrics", Value::Null).text.contains("rookery_ignored_events_total{source=\"github\"} 2")
    );
}

#[test]
fn githubs_known_answer_verifies() {
    let rig = Rig::with_config(
        "[[sources]]\nname = 'github'\nkind = 'github'\nsecret_env = 'ROOKERY_KEY'",
        &[("KEY", "It's a Secret to Everybody")],
    );
    let known = |body: &str| {
        (
            vec![(
                "x-hub-signature-256",
                "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17".into(),
            )],
            body.into(),
        )
    };
    post(&rig, "github", &known("Hello, World!")).refused(400, "signature is good");
    post(&rig, "github", &known("Hello, World?")).refused(401, "signature");
}

#[test]
fn a_source_of_ones_own_is_a_few_settings_and_needs_its_secret() {
    let source = "[[sources]]\nname = 'shop'\nkind = 'hmac'\nsecret_env = 'ROOKERY_KEY'\nheader = 'X-Sig'\nencoding = 'base64'\nsignature_prefix = 'mac '\nseparator = ';'\n\
                  type_field = '/meta/kind'\nid_field = '/meta/n'\ndata_field = '/body'\nworkspace_field = '/tenant'";
    let mut rig = Rig::prepare(&format!("{NOTE_TYPE}{source}"), &[]);
    assert!(
        rig.process
            .try_start()
            .unwrap_err()
            .contains("the source \"shop\" needs its secret in the environment variable ROOKERY_KEY")
    );
    rig.process.set("KEY", "k");
    let rig = rig.started();
    let send = |body: Value| {
        post(
            &rig,
            "shop",
            &(
                vec![("x-sig", format!("mac {}", BASE64.encode(mac(b"k", &[body.to_string().as_bytes()]))))],
                body.to_string(),
            ),
        )
    };
    send(json!({ "meta": { "kind": NOTE, "n": 7 }, "body": { "a": 1 }, "tenant": 42 })).expect(200);
    let event = rig.get("/api/events/7");
    assert_eq!((&event["workspace"], &event["data"]), (&json!("42"), &json!({ "a": 1 })));
    send(json!({ "meta": { "kind": NOTE } })).refused(422, "/tenant");
    send(json!({})).refused(422, "/meta/kind");
}

#[test]
fn birds_webhooks_fit_the_shipped_catalog() {
    let rig = Rig::with_config(
        &format!("{SHIPPED}[[sources]]\nname = 'bird'\nkind = 'standard-webhooks'\nsecret_env = 'ROOKERY_KEY'"),
        &[("KEY", &secret(1))],
    );
    let name = "email_mailbox.message_received";
    rig.agent().subscribe(&subscription(name, json!({ "mailbox_id": "mbx_1" }), &rig.hook.url("/a")));
    let data = json!({ "message_id": "rem_1", "mailbox_id": "mbx_1", "thread_id": "thr_1", "from": "a@example.com", "to": ["b@example.com"], "subject": null, "extracted_text": null, "attachment_count": 0, "spf_pass": null });
    let (body, time) =
        (json!({ "type": name, "timestamp": "2027-01-01T00:00:00Z", "data": data }).to_string(), now().to_string());
    let signature = signing::signature(1, b"msg_1", time.as_bytes(), body.as_bytes());
    post(
        &rig,
        "bird",
        &(vec![("webhook-id", "msg_1".into()), ("webhook-timestamp", time), ("webhook-signature", signature)], body),
    )
    .expect(200);
    assert_eq!(rig.hook.wait("/a", 1)[0].json["data"], data);
}

#[test]
fn cloud_events_come_structured_binary_and_in_batches() {
    let rig = Rig::new(&[]);
    let event = json!({ "specversion": "1.0", "type": NOTE, "source": "/é", "id": "1", "time": "2027-01-01T00:00:00Z", "data": { "a": 1 } });
    let first =
        rig.ingest(&[("content-type", "application/cloudevents+json")], event.to_string()).expect(202)["events"][0]
            .take();
    let stored = rig.get(&format!("/api/events/{}", first["eventId"].as_str().unwrap()));
    assert_eq!((&stored["timestamp"], &stored["data"]), (&event["time"], &json!({ "a": 1, "ce_source": "/é" })));
    let binary = [
        ("ce-specversion", "1.0"),
        ("ce-type", NOTE),
        ("ce-source", "/%C3%A9"),
        ("ce-id", "1"),
        ("content-type", "application/json"),
    ];
    assert_eq!(rig.ingest(&binary, r#"{"a": 1}"#).expect(202)["events"][0], with(&first, "/status", "duplicate"));

    let encoded =
        with(&with(&with(&event, "/id", "2"), "/data", Value::Null), "/data_base64", BASE64.encode(r#"{"b":2}"#));
    let batch = rig
        .ingest(
            &[("content-type", "application/cloudevents-batch+json")],
            json!([event, with(&event, "/source", "/other"), encoded]).to_string(),
        )
        .expect(202);
    assert_eq!(column(&batch["events"], "status"), ["duplicate", "accepted", "accepted"]);
    assert_eq!(rig.get(&format!("/api/events/{}", column(&batch["events"], "eventId")[2]))["data"]["b"], 2);
    rig.ingest(&[], with(&event, "/source", Value::Null).to_string()).refused(422, "`source`");
    rig.ingest(&binary, "text").refused(400, "not JSON");
}

#[test]
fn a_cloud_events_sender_gets_consent_and_its_quoted_attributes_reach_the_payload() {
    let rig = Rig::new(&[]);
    let consent = http::send("OPTIONS", &rig.url("/ingest"), &[("webhook-request-origin", "grid.example")], "");
    let granted = ["webhook-allowed-origin", "webhook-allowed-rate", "allow"].map(|name| consent.header(name));
    assert_eq!((consent.status, granted), (200, ["grid.example", "*", "OPTIONS, POST"]));

    let send = |key: &str, subject: &str| {
        let headers = [
            ("ce-specversion", "\"1.0\""),
            ("ce-type", NOTE),
            ("ce-source", "/s"),
            ("ce-id", "1"),
            ("ce-subject", subject),
        ];
        http::send("POST", &rig.url(&format!("/ingest?access_token={key}")), &headers, r#"{"ce_source": "own"}"#)
    };
    send("wrong", "a").expect(401);
    send(&rig.source, "%C0%A0").refused(400, "ce-subject");
    let id = column(&send(&rig.source, r#""a \"b\" %2522""#).expect(202)["events"], "eventId").remove(0);
    assert_eq!(
        rig.get(&format!("/api/events/{id}"))["data"],
        json!({ "ce_source": "own", "ce_subject": "a \"b\" %22" })
    );
}

#[test]
fn the_admin_key_sends_to_the_workspace_that_an_event_names() {
    let rig = Rig::new(&[]);
    let events =
        json!([{ "name": NOTE, "id": "a", "data": {}, "workspace": "shop" }, { "name": NOTE, "id": "b", "data": {} }]);
    rig.admin("POST", "/api/events?workspace=other", events.clone()).refused(403, "shop");
    rig.admin("POST", "/api/events", events).expect(202);
    assert_eq!(column(&rig.get("/api/events")["data"], "workspace"), ["default", "shop"]);
}

/// Starts a router on the configuration that `rookery init --source` writes.
fn starter(source: &str) -> Rig {
    let mut rig = Rig::prepare("", &[]);
    std::fs::remove_file(rig.process.path("config.toml")).unwrap();
    let (code, said) = rig.process.run(&["init", "--source", source]);
    let variable = format!("{}_WEBHOOK_SECRET", source.to_uppercase());
    assert!(code == 0 && said.contains(&format!("/ingest/{source}")) && said.contains(&variable), "{said}");
    rig.process.variables.push((variable, SECRET.into()));
    rig.started()
}

#[test]
fn the_github_starter_filters_on_the_whole_payload_and_delivers_what_it_keeps() {
    let rig = starter("github");
    let (agent, name) =
        (rig.login(json!({ "scopes": ["github:read", "webhooks:write"] })), "github.issue_comment.created");
    let arguments = json!({ "repository": "o/r", "labels": ["bug", "urgent"], "not_by": ["bot"] });
    let params = with(&subscription(name, arguments, &rig.hook.url("/a")), "/cursor", agent.cursor(name));
    agent.subscribe(&params);
    let comment = |by: &str, label: &str| {
        let issue = json!({ "number": 1, "labels": [{ "name": "other", "id": 1 }, { "name": label, "id": 2 }], "user": { "bio": "x".repeat(300_000) } });
        let body = json!({ "action": "created", "issue": issue, "comment": { "body": "hi" }, "repository": { "full_name": "o/r", "id": 5 }, "sender": { "login": by } });
        post(&rig, "github", &github(SECRET, "issue_comment", &body.to_string())).expect(200)["events"][0]["eventId"]
            .take()
    };
    comment("bot", "bug");
    comment("ada", "question");
    let id = comment("ada", "urgent");
    rig.settle();
    let kept = json!({ "issue": { "number": 1, "labels": [{ "name": "other" }, { "name": "urgent" }] }, "comment": { "body": "hi" }, "repository": { "full_name": "o/r" }, "sender": { "login": "ada" } });
    assert_eq!(rig.hook.posts("/a").iter().map(|post| &post.json["data"]).collect::<Vec<_>>(), [&kept]);
    assert_eq!(column(&agent.call("events/poll", &params)["events"], "data"), [kept.to_string()]);
    assert_eq!(agent.tool("events_get", json!({ "eventId": id }))["structuredContent"]["data"]["repository"]["id"], 5);

    let listed = agent.call("events/list", &json!({}))["events"][3].take();
    assert_eq!(listed["inputSchema"]["properties"]["not_by"]["items"], json!({ "type": "string" }));
    assert_eq!(listed["payloadSchema"]["properties"]["repository"], json!({ "properties": { "full_name": {} } }));
}

#[test]
fn the_stripe_starter_has_a_minimum_and_a_maximum_can_be_added() {
    let rig = starter("stripe");
    let config = std::fs::read_to_string(rig.process.path("config.toml"))
        .unwrap()
        .replace("filters.customer", "filters.max = { field = '/data/object/amount', op = 'max' }\nfilters.customer");
    std::fs::write(rig.process.path("config.toml"), config).unwrap();
    assert_eq!(rig.process.run(&["reload"]).0, 0);
    let agent = rig.login(json!({ "scopes": ["stripe:read", "webhooks:write"] }));
    agent.subscribe(&subscription(
        "stripe.payment_intent.succeeded",
        json!({ "min_amount": 100, "max": 200.5 }),
        &rig.hook.url("/a"),
    ));
    for amount in [json!(99), json!(100), json!(200), json!(201), json!("150"), Value::Null] {
        let (body, time) = (json!({ "id": format!("e{amount}"), "type": "payment_intent.succeeded", "data": { "object": { "amount": amount } } }).to_string(), now());
        let signature =
            format!("t={time},v1={}", hex::encode(mac(SECRET.as_bytes(), &[format!("{time}.{body}").as_bytes()])));
        post(&rig, "stripe", &(vec![("stripe-signature", signature)], body)).expect(200);
    }
    rig.settle();
    assert_eq!(rig.hook.ids("/a"), ["e100", "e200"]);
}
