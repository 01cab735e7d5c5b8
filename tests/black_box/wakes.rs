//! What keeps an agent from being woken: text filters, its own events, its budget, and a pause.

use crate::commands::ok;
use crate::derived::{BURST, COMMENT, config, polled};
use crate::support::*;

fn explained(rig: &Rig, event: &str, id: &str) -> Value {
    rig.get(&format!("/api/events/{event}?subscription={id}"))["explanation"].take()
}

fn arrived(rig: &Rig, path: &str, count: usize) -> Vec<String> {
    let mut ids = column(&rig.hook.wait(path, count).into_iter().map(|post| post.json).collect(), "eventId");
    ids.sort();
    ids
}

fn of_health(rig: &Rig, health: &str) -> Vec<String> {
    column(&rig.get(&format!("/api/subscriptions?health={health}"))["data"], "id")
}

#[test]
fn text_filters_read_text_of_any_length_in_every_mode() {
    let rig = Rig::with_config(&config("most = 9"), &[]);
    let agent = rig.agent();
    let (arguments, cursor) = (json!({ "mentions": "Billing", "branch": "release/*.?" }), agent.cursor(COMMENT));
    let id = agent.subscribe(&subscription(COMMENT, arguments.clone(), &rig.hook.url("/a")));
    let listening = Listening::start(&rig.process, &[COMMENT, "mentions=Billing", "branch=release/*.?"]);
    rig.emit(COMMENT, "other", json!({ "body": "billing", "ref": "main" }));
    rig.emit(COMMENT, "none", json!({ "body": 7, "ref": "release/1.2" }));
    rig.emit(COMMENT, "long", json!({ "body": "é".repeat(60_000) + " BILLING", "ref": "release/v/1.2" }));
    let params = json!({ "name": COMMENT, "arguments": arguments, "cursor": cursor });
    let recent = agent.tool("events_recent", json!({ "name": COMMENT, "arguments": arguments }));
    for found in [&agent.call("events/poll", &params), &recent["structuredContent"]] {
        assert_eq!(column(&found["events"], "eventId"), ["long"]);
    }
    assert_eq!([arrived(&rig, "/a", 1), listening.printed(1)], [["long"]; 2]);
    assert_eq!(
        explained(&rig, "other", &id)["detail"],
        r#"Its filter `branch` needs that /ref fits the pattern "release/*.?", and the event has "main" there."#
    );
}

#[test]
fn a_logins_own_events_do_not_wake_it_and_the_tools_still_have_them() {
    let rig = Rig::with_config(&config(r#"quiet = "1h", longest = "2h", most = 2"#), &[]);
    let agent =
        rig.login(json!({ "scopes": ["notes:read", "bursts:read", "webhooks:write"], "acts_as": ["bot", "42"] }));
    let cursor = agent.cursor(COMMENT);
    let id = agent.subscribe(&subscription(COMMENT, json!({}), &rig.hook.url("/a")));
    let listening = Listening::start(&rig.process, &[COMMENT, "--name", "n", "--key", &agent.key]);
    let mut stream = agent.stream("events/stream", &json!({ "name": COMMENT })).skip(1);
    let senders = [json!("bot"), json!(42), json!("bot"), Value::Null, json!("bot"), json!("ada")];
    for (index, sender) in senders.iter().enumerate() {
        rig.emit(COMMENT, &format!("e{index}"), json!({ "sender": sender }));
    }
    let pushed = column(&stream.by_ref().take(2).map(|mut message| message["params"].take()).collect(), "eventId");
    let by_poll = column(&polled(&agent, COMMENT, &cursor).into(), "eventId");
    assert_eq!([arrived(&rig, "/a", 2), listening.printed(2), pushed, by_poll], [["e3", "e5"]; 4]);
    assert_eq!(crate::derived::digested(&agent, &cursor, 4), [["e2", "e3"], ["e4", "e5"]]);

    let recent = |name| agent.tool("events_recent", json!({ "name": name }))["structuredContent"]["events"].take();
    assert_eq!([COMMENT, BURST].map(|name| recent(name).as_array().unwrap().len()), [6, 3]);
    assert_eq!([id.as_str(), "n"].map(|id| explained(&rig, "e0", id)["reason"].take()), ["own_event"; 2]);

    rig.admin("PATCH", &format!("/api/logins/{}", agent.id), json!({ "acts_as": [] })).expect(200);
    rig.emit(COMMENT, "e6", json!({ "sender": "bot" }));
    assert_eq!(arrived(&rig, "/a", 3), ["e3", "e5", "e6"]);
    assert_eq!([id.as_str(), "n"].map(|id| explained(&rig, "e0", id)["reason"].take()), ["own_event"; 2]);
}

#[test]
fn what_is_over_the_budget_waits_through_a_restart_and_retries_are_free() {
    let mut rig = Rig::new(&[QUICK_RETRIES]);
    let agent = rig.login(json!({ "wakes_per_hour": 3 }));
    let (id, free) = (agent.subscribe(&rig.notes("/a")), rig.agent().subscribe(&rig.notes("/free")));
    let once = r#"test -e failed && cat || { touch failed; false; }"#;
    let arguments = [NOTE, "--name", "n", "--key", &agent.key, "--exec", once, "--retry-delays", "1ms"];
    let listening = Listening::start(&rig.process, &arguments);
    let failures = std::sync::atomic::AtomicU32::new(0);
    rig.hook.on("/a", move |_| {
        status(if failures.fetch_add(1, std::sync::atomic::Ordering::SeqCst) < 2 { 500 } else { 200 })
    });
    (1..=6).for_each(|index| rig.note(&format!("e{index}")));
    for _ in 0..2 {
        rig.actor_when(&id, "health", "throttled");
        assert_eq!(rig.actor_when(&id, "retrying", 0)["waiting"], 3);
        assert_eq!(rig.listener_when("n", "status", "throttled")["waiting"], 3);
        rig.checkpoint();
        rig.restart(Signal::KILL);
    }
    rig.actor_when(&id, "health", "throttled");
    rig.listener_when("n", "status", "throttled");
    assert_eq!([of_health(&rig, "throttled"), of_health(&rig, "healthy")], [[id.clone()], [free]]);
    assert_eq!([id.as_str(), "n"].map(|id| explained(&rig, "e5", id)["reason"].take()), ["throttled"; 2]);
    let status = agent.call("events/subscribe", &rig.notes("/a"))["deliveryStatus"].take();
    assert!(status["throttled"] == true && (1..=1_200_000).contains(&status["retryAfterMs"].as_u64().unwrap()));
    let mut tried = arrived(&rig, "/a", 5);
    tried.dedup();
    assert_eq!([tried, listening.printed(3)], [["e1", "e2", "e3"]; 2]);

    // At this rate the empty bucket gets a token every 100 ms.
    ok(&rig, &format!("logins change {} --wakes-per-hour 36000", agent.id));
    assert_eq!(listening.printed(6)[3..], ["e4", "e5", "e6"]);
    assert_eq!(arrived(&rig, "/a", 8)[5..], ["e4", "e5", "e6"]);
    rig.admin("PATCH", &format!("/api/logins/{}", agent.id), json!({ "wakes_per_hour": 0 })).refused(422, "pause it");
}

#[test]
fn a_pause_outlasts_renewals_and_restarts_and_ends_with_the_backlog_or_without() {
    let mut rig = Rig::new(&[]);
    let agent = rig.agent();
    let id = agent.subscribe(&rig.notes("/a"));
    let listening = Listening::start(&rig.process, &[NOTE, "--name", "n"]);
    let both = |rig: &Rig, words: &str| {
        ok(rig, &format!("subscriptions {}", words.replace("ID", &id)));
        ok(rig, &format!("listeners {}", words.replace("ID", "n")));
    };
    both(&rig, "pause ID");
    rig.note("kept");
    assert_eq!(agent.call("events/subscribe", &rig.notes("/a"))["deliveryStatus"]["throttled"], true);
    rig.restart(Signal::KILL);
    rig.actor_when(&id, "waiting", 1);
    assert_eq!(
        (of_health(&rig, "paused"), &rig.get("/api/listeners/n")["status"]),
        (vec![id.clone()], &json!("paused"))
    );
    assert_eq!([id.as_str(), "n"].map(|id| explained(&rig, "kept", id)["reason"].take()), ["paused"; 2]);
    assert!(listening.lines().is_empty());
    both(&rig, "resume ID");
    assert_eq!([arrived(&rig, "/a", 1), listening.printed(1)], [["kept"]; 2]);
    rig.listener_when("n", "waiting", 0);

    both(&rig, "pause ID");
    rig.note("skipped");
    both(&rig, "resume ID --skip-backlog");
    rig.note("later");
    assert_eq!([arrived(&rig, "/a", 2), listening.printed(2)], [["kept", "later"]; 2]);
    assert_eq!([id.as_str(), "n"].map(|id| explained(&rig, "skipped", id)["reason"].take()), ["skipped"; 2]);
    assert_eq!(explained(&rig, "kept", "n")["reason"], "delivered");
}

#[test]
fn a_skip_ends_the_retries_of_a_run_and_refills_no_budget() {
    let rig = Rig::new(&[]);
    let id = rig.login(json!({ "wakes_per_hour": 1 })).subscribe(&rig.notes("/a"));
    let command = "cat | tee seen; until test -e go; do sleep .05; done; ! grep -q poison seen";
    let listening = Listening::start(&rig.process, &[NOTE, "--name", "n", "--exec", command, "--retry-delays", "1ms"]);
    rig.note("poison");
    assert_eq!([arrived(&rig, "/a", 1), listening.printed(1)], [["poison"]; 2]);
    rig.checkpoint();
    ok(&rig, "listeners resume n --skip-backlog");
    ok(&rig, &format!("subscriptions resume {id} --skip-backlog"));
    std::fs::write(rig.process.path("go"), "").unwrap();
    rig.note("next");
    assert_eq!(listening.printed(2), ["poison", "next"]);
    assert_eq!(rig.actor_when(&id, "health", "throttled")["waiting"], 1);
}
