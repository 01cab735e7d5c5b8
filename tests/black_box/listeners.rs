//! Listeners in the router: who may use and see them, what is told of them, and when they end.

use crate::commands::ok;
use crate::support::*;

const SMS: &str = "sms.received";

/// Makes a listener that no client holds.
fn make(rig: &Rig, key: &str, name: &str, terms: Value) -> Value {
    let (url, bearer) = (rig.url(&format!("/self/listeners/{name}/hold")), format!("Bearer {key}"));
    let body = with(&terms, "/client", "test").to_string();
    http::Events::new(http::open("POST", &url, &[("authorization", &bearer)], body.as_bytes()).unwrap()).next().unwrap()
}

fn act(rig: &Rig, key: &str, path: &str, body: Value) -> Reply {
    http::call("POST", &rig.url(&format!("/self/listeners/{path}")), key, &body)
}

fn ids(page: &Value) -> Vec<&str> {
    page["events"].as_array().unwrap().iter().map(|item| item["event"]["eventId"].as_str().unwrap()).collect()
}

#[test]
fn a_listener_stays_within_its_login_and_ends_with_it() {
    let rig = Rig::new(&[("LIMITS__STREAMS_PER_LOGIN", "2")]);
    let (pinned, stranger) = (rig.login(json!({ "only": { "topic": ["a"] } })), rig.login(json!({ "workspace": "w" })));
    let notes = |topic| json!({ "client": "test", "types": [NOTE], "arguments": { "topic": topic } });
    act(&rig, &pinned.key, "n/hold", notes("b")).refused(403, "`topic`");
    act(&rig, &rig.source, "n/hold", notes("a")).expect(401);
    assert_eq!(make(&rig, &pinned.key, "n", with(&notes("a"), "/types", json!(["*"])))["types"], json!([NOTE]));
    rig.emit(NOTE, "own", json!({ "topic": "a" }));
    rig.emit(NOTE, "other", json!({ "topic": "b" }));
    act(&rig, &stranger.key, "n/take", json!({})).refused(410, "has ended");
    rig.admin("POST", "/api/listeners/n/redeliver", json!({ "eventId": "other" })).refused(422, "not one that");
    let operator = rig.admin("POST", "/api/operator-keys", json!({ "name": "o", "workspace": "w" })).expect(201);
    let as_operator = |path: &str| http::call("GET", &rig.url(path), operator["key"].as_str().unwrap(), &Value::Null);
    assert_eq!(as_operator("/api/listeners").expect(200)["data"], json!([]));
    as_operator(&format!("/api/listeners/{}", rig.get("/api/listeners/n")["id"].as_str().unwrap())).expect(404);
    as_operator("/self?workspace=default").expect(403);

    rig.set_scopes(&pinned, &[]);
    act(&rig, &pinned.key, "n/take", json!({})).refused(403, "notes:read");
    assert_eq!(rig.get("/api/events/own?subscription=n")["explanation"]["reason"], "suspended");
    rig.set_scopes(&pinned, &SCOPES);
    assert_eq!(ids(&act(&rig, &pinned.key, "n/take", json!({})).expect(200)), ["own"]);

    make(&rig, &pinned.key, "second", notes("a"));
    until("the holds to end", || (rig.get("/debug/actors")["streams"] == json!([])).then_some(()));
    act(&rig, &pinned.key, "third/hold", notes("a")).refused(429, "2 listeners");
    let mut listening = Listening::start(&rig.process, &[NOTE, "topic=a", "--name", "n", "--key", &pinned.key]);
    http::call("DELETE", &rig.url("/self"), &pinned.key, &Value::Null).expect(204);
    assert_eq!((listening.exit(), rig.get("/api/listeners")["data"].take()), (Some(1), json!([])));
}

#[test]
fn a_type_without_replay_gives_nothing_from_before_or_twice() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let cursor = agent.cursor(NOTE);
    rig.emit(SMS, "before", json!({}));
    make(&rig, &agent.key, "n", json!({ "types": [NOTE, SMS], "cursor": cursor }));
    rig.emit(SMS, "after", json!({}));
    let take = || act(&rig, &agent.key, "n/take", json!({ "after": cursor })).expect(200);
    let page = take();
    assert_eq!(ids(&page), ["after"]);
    let settle =
        |through: &Value| act(&rig, &agent.key, "n/settle", json!({ "outcome": "delivered", "through": through }));
    // Of another log.
    settle(&json!(format!("{:032x}", 2))).expect(204);
    assert_eq!(ids(&take()), ["after"]);
    settle(&page["through"]).expect(204);
    settle(&cursor).expect(204);
    assert_eq!(take()["events"], json!([]));

    // Nor does a type that is added to a listener whose place is old.
    make(&rig, &agent.key, "old", json!({ "types": [NOTE], "cursor": cursor }));
    rig.note("note");
    make(&rig, &agent.key, "old", json!({ "types": [NOTE, SMS] }));
    rig.emit(SMS, "since", json!({}));
    assert_eq!(ids(&act(&rig, &agent.key, "old/take", json!({})).expect(200)), ["note", "since"]);
}

#[test]
fn a_pattern_does_not_drop_the_waiting_events_of_a_type_that_is_out_of_reach() {
    let rig = Rig::new(&[]);
    let (agent, terms) = (rig.agent(), json!({ "client": "test", "types": ["*"] }));
    make(&rig, &agent.key, "n", terms.clone());
    rig.note("waiting");
    rig.set_scopes(&agent, &["sms:read"]);
    act(&rig, &agent.key, "n/hold", terms.clone()).refused(422, "Events of note.added may wait");
    rig.set_scopes(&agent, &["sms:read", "notes:read"]);
    assert_eq!(make(&rig, &agent.key, "n", terms)["types"], json!([NOTE, SMS]));
    assert_eq!(ids(&act(&rig, &agent.key, "n/take", json!({})).expect(200)), ["waiting"]);
}

#[test]
fn the_trace_and_the_explanation_tell_what_became_of_an_event() {
    let rig = Rig::new(&[]);
    let terms = |topic| json!({ "types": [NOTE], "arguments": { "topic": topic } });
    rig.emit(NOTE, "earlier", json!({ "topic": "a" }));
    let id = make(&rig, ADMIN_KEY, "n", terms("a"))["id"].as_str().unwrap().to_owned();
    for (id, topic) in [("missed", "b"), ("taken", "a"), ("waiting", "a")] {
        rig.emit(NOTE, id, json!({ "topic": topic }));
    }
    rig.emit(SMS, "sms", json!({}));
    let through = act(&rig, ADMIN_KEY, "n/take", json!({ "limit": 1 })).expect(200)["through"].take();
    act(&rig, ADMIN_KEY, "n/settle", json!({ "outcome": "delivered", "through": through })).expect(204);
    let told = |event| {
        let trace = rig.get(&format!("/api/events/{event}?subscription={id}"));
        format!(
            "{}/{}",
            column(&trace["listeners"], "status").concat(),
            trace["explanation"]["reason"].as_str().unwrap()
        )
    };
    assert_eq!(
        ["earlier", "missed", "taken", "waiting", "sms"].map(told),
        ["/subscribed_later", "/filter", "delivered/delivered", "pending/pending", "/other_type"]
    );
    assert!(
        column(&rig.get("/debug/actors")["listeners"], "id") == [id.clone()] && ok(&rig, "listeners").contains(&id)
    );

    // New filters do not make the past untrue.
    make(&rig, ADMIN_KEY, "n", terms("b"));
    assert_eq!(["missed", "taken"].map(told), ["/subscribed_later"; 2]);
}

#[test]
fn a_type_that_leaves_the_catalog_suspends_its_listener_and_loses_nothing() {
    let rig = Rig::new(&[]);
    let listening = Listening::start(&rig.process, &["note.added,sms.received", "--name", "n"]);
    let reload = |config: &str| {
        std::fs::write(rig.process.path("config.toml"), config).unwrap();
        ok(&rig, "reload");
    };
    reload(SHIPPED);
    rig.emit(SMS, "meanwhile", json!({}));
    listening.wait_to_say("no event type \"note.added\"");
    assert_eq!((&rig.get("/api/listeners/n")["status"], listening.lines()), (&json!("suspended"), vec![]));
    reload(&format!("{SHIPPED}{NOTE_TYPE}"));
    rig.note("back");
    assert_eq!(listening.printed(2), ["meanwhile", "back"]);
}

#[test]
fn retention_ends_an_unused_listener_and_tells_a_slow_one_but_not_an_idle_one() {
    let rig = Rig::new(&[("STORAGE__RETENTION", "4s"), QUICK_RETRIES]);
    make(&rig, ADMIN_KEY, "unused", json!({ "types": [NOTE] }));
    let idle = Listening::start(&rig.process, &[SMS, "--name", "idle"]);
    let slow =
        Listening::start(&rig.process, &[NOTE, "--name", "slow", "--exec", "cat; until test -e go; do sleep .1; done"]);
    ["running", "lost"].iter().for_each(|id| rig.note(id));
    rig.checkpoint();
    until("retention", || (rig.get("/debug/actors")["registry"]["trimmed"] == 3).then_some(()));
    until("its end", || (rig.admin("GET", "/api/listeners/unused", Value::Null).status == 404).then_some(()));

    std::fs::write(rig.process.path("go"), "").unwrap();
    slow.wait_to_say("left retention");
    rig.note("next");
    rig.emit(SMS, "sms", json!({}));
    assert_eq!([slow.printed(2), idle.printed(1)].concat(), ["running", "next", "sms"]);
    assert!(!idle.said().contains("left retention"));
}
