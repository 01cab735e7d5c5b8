//! Cursors, replay and poll.

use std::time::Duration;

use crate::support::*;

pub fn poll(agent: &Agent, params: &Value) -> (Vec<String>, Value) {
    let result = agent.call("events/poll", &with(params, "/name", NOTE));
    (column(&result["events"], "eventId"), result)
}

#[test]
fn r1_a_type_without_replay_has_no_cursors_and_no_poll() {
    let rig = Rig::new(&[]);
    let agent = rig.agent().in_final();
    assert_eq!(
        agent.fails("events/poll", &json!({ "name": "sms.received" }), -32026)["data"],
        json!({ "feature": "deliveryMode", "value": "poll" })
    );
    let cursor = agent.cursor(NOTE);
    rig.emit("sms.received", "before", json!({}));
    let subscribed = agent.call(
        "events/subscribe",
        &with(&subscription("sms.received", json!({}), &rig.hook.url("/a")), "/cursor", cursor),
    );
    assert_eq!((&subscribed["cursor"], &subscribed["truncated"]), (&Value::Null, &json!(false)));
    assert_eq!(rig.emit("sms.received", "large", json!({ "text": "x".repeat(300_000) })), "too_large");
    rig.emit("sms.received", "after", json!({}));
    rig.settle();
    assert_eq!(
        rig.hook.posts("/a").iter().map(|post| (post.id(), post.json.get("cursor"))).collect::<Vec<_>>(),
        [("after", Some(&Value::Null))]
    );
}

#[test]
fn r2_a_webhooks_cursor_never_passes_an_unsettled_event() {
    let rig = Rig::new(&[SLOW_RETRY]);
    let agent = rig.agent();
    rig.hook.on("/a", |post| status(if post.id() == "e2" { 500 } else { 200 }));
    agent.subscribe(&rig.notes("/a"));
    for id in ["e1", "e2", "e3"] {
        rig.note(id);
        rig.settle();
    }
    let renewed = agent.call("events/subscribe", &rig.notes("/a"));
    for cursor in [&rig.hook.posts("/a")[2].json["cursor"], &renewed["cursor"]] {
        assert_eq!(poll(&agent, &json!({ "cursor": cursor })).0, ["e2", "e3"]);
    }
}

#[test]
fn r2_a_new_subscription_replays_from_its_cursor_and_a_live_one_ignores_it() {
    let mut rig = Rig::new(&[]);
    let agent = rig.agent();
    rig.note("too-early");
    let params = with(&with(&rig.notes("/a"), "/cursor", agent.cursor(NOTE)), "/arguments/topic", "a");
    let mut missed = rig.many(700, &json!({ "topic": "a" }));
    rig.many(50, &json!({ "topic": "b" }));
    rig.restart(Signal::KILL);
    assert_eq!(agent.call("events/subscribe", &params)["truncated"], false);
    rig.hook.wait_for_all("/a", &missed);
    rig.settle();
    let renewed = agent.call("events/subscribe", &params);
    rig.settle();
    missed.sort();
    assert_eq!((rig.hook.ids("/a"), &renewed["cursor"]), (missed, &agent.cursor(NOTE)));
}

#[test]
fn r2_a_replay_survives_a_kill_right_after_the_subscribe() {
    let mut rig = Rig::new(&[("CALLBACKS__TIMEOUT", "10m")]);
    let agent = rig.agent();
    let params = with(&rig.notes("/a"), "/cursor", agent.cursor(NOTE));
    let missed = rig.many(20, &json!({}));
    rig.checkpoint();
    rig.hook.on("/a", |_| hang());
    agent.subscribe(&params);
    rig.process.stop(Signal::KILL);
    rig.hook.on("/a", |_| status(200));
    rig.start_again();
    rig.hook.wait_for_all("/a", &missed);
}

#[test]
fn r2_max_age_bounds_a_replay_by_time_of_acceptance() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let cursor = agent.cursor(NOTE);
    rig.ingest(
        &[],
        json!({ "name": NOTE, "id": "old-stamp", "timestamp": "2001-01-01T00:00:00Z", "data": { "topic": "a" } })
            .to_string(),
    )
    .expect(202);
    std::thread::sleep(Duration::from_millis(5));
    let outcome = |age: u64, topic| {
        let (ids, result) =
            poll(&agent, &json!({ "cursor": cursor, "maxAgeMs": age, "arguments": { "topic": topic } }));
        (ids.len(), result["truncated"] == true)
    };
    assert_eq!([outcome(3_600_000, "a"), outcome(1, "a"), outcome(1, "b")], [(1, false), (0, true), (0, false)]);
    let params = with(&with(&rig.notes("/a"), "/cursor", cursor), "/maxAgeMs", 1);
    assert_eq!(agent.call("events/subscribe", &params)["truncated"], true);
    rig.note("new");
    rig.settle();
    assert_eq!(rig.hook.ids("/a"), ["new"]);
}

#[test]
fn r2_a_cursor_from_before_retention_is_truncated() {
    let rig = Rig::new(&[("STORAGE__RETENTION", "1s"), QUICK_RETRIES]);
    let agent = rig.agent();
    let cursor = json!({ "cursor": agent.cursor(NOTE) });
    rig.note("e1");
    let (ids, result) =
        until("retention", || Some(poll(&agent, &cursor)).filter(|(_, result)| result["truncated"] == true));
    assert!(ids.is_empty());
    assert_eq!(poll(&agent, &json!({ "cursor": result["cursor"] })).1["truncated"], false);
}

#[test]
fn r3_lost_events_are_reported_by_a_gap_in_the_final_dialect() {
    let rig = Rig::new(&[QUICK_RETRIES]);
    let agent = rig.agent();
    for (agent, path) in [(&agent, "/draft"), (&agent.in_final(), "/final")] {
        rig.hook.on(path, |post| status(post.id().parse().unwrap_or(if post.repeat == 0 { 500 } else { 200 })));
        agent.subscribe(&rig.notes(path));
    }
    let gaps = |path| rig.hook.posts(path).into_iter().filter(|post| post.json["type"] == "gap").collect::<Vec<_>>();
    rig.note("410");
    rig.settle();
    for (round, size) in [(1, 0), (2, 300_000)] {
        rig.emit(NOTE, &format!("50{round}"), json!({ "text": "x".repeat(size) }));
        let sent = until("a gap and its retry", || Some(gaps("/final")).filter(|gaps| gaps.len() == 2 * round));
        let [.., first, retry] = &sent[..] else { unreachable!() };
        assert_eq!(first.json, json!({ "type": "gap", "cursor": first.json["cursor"].as_str().unwrap() }));
        assert!(poll(&agent, &json!({ "cursor": first.json["cursor"] })).0.is_empty());
        assert!(
            first.text == retry.text
                && retry.repeat == 1
                && retry.headers["webhook-id"].starts_with("msg_gap_")
                && retry.signers() == [1]
        );
    }
    assert!(gaps("/draft").is_empty());
}

#[test]
fn r3_terminated_is_cancelled_when_the_subscription_is_made_anew() {
    let mut rig = Rig::new(&[("CALLBACKS__RETRY_DELAYS", &"50ms,".repeat(200))]);
    let agent = rig.agent().in_final();
    rig.hook.on("/a", |post| status(if post.id().is_empty() { 500 } else { 200 }));
    let id = agent.subscribe(&rig.notes("/a"));
    rig.set_scopes(&agent, &[]);
    rig.restart(Signal::KILL);
    rig.hook.wait("/a", rig.hook.posts("/a").len() + 1);
    rig.set_scopes(&agent, &SCOPES);
    assert!(agent.call("events/subscribe", &rig.notes("/a")).get("deliveryStatus").is_none());
    assert_eq!(
        (&rig.actor(&id)["retrying"], &rig.actor(&id)["in_flight"], rig.hook.challenges("/a").len()),
        (&json!(0), &json!(0), 2)
    );
}

#[test]
fn r4_a_cursor_grants_nothing_and_a_foreign_one_starts_from_now() {
    let (rig, other) = (Rig::new(&[]), Rig::new(&[]));
    let agent = rig.agent();
    let (own, foreign) = (agent.cursor(NOTE), other.agent().cursor(NOTE));
    rig.many(20, &json!({}));
    assert!(poll(&rig.login(json!({ "workspace": "other" })), &json!({ "cursor": own })).0.is_empty());
    let (ids, result) = poll(&agent, &json!({ "cursor": foreign }));
    assert_eq!((ids.len(), &result["truncated"], &result["cursor"]), (0, &json!(true), &agent.cursor(NOTE)));
    assert_eq!(own.as_str().unwrap().len(), result["cursor"].as_str().unwrap().len());
    for malformed in [json!(""), json!("x".repeat(32)), json!(5)] {
        agent.fails("events/poll", &json!({ "name": NOTE, "cursor": malformed }), -32602);
    }
}

#[test]
fn r5_poll_keeps_log_order_and_says_when_there_is_more() {
    let rig = Rig::new(&[]);
    let agent = rig.login(json!({ "scopes": ["notes:read"] }));
    rig.note("before");
    let (none, first) = poll(&agent, &json!({}));
    assert_eq!(
        (none.len(), &first["hasMore"], &first["truncated"], &first["nextPollMs"]),
        (0, &json!(false), &json!(false), &json!(2000))
    );
    let wanted: Vec<_> = (0..3)
        .flat_map(|_| (rig.many(10, &json!({ "topic": "a" })), rig.many(7, &json!({ "topic": "b" }))).0)
        .collect();
    let page =
        |cursor: &Value| poll(&agent, &json!({ "cursor": cursor, "maxEvents": 15, "arguments": { "topic": "a" } }));
    let pages: Vec<_> = std::iter::successors(Some(page(&first["cursor"])), |(_, last)| {
        (last["hasMore"] == true).then(|| page(&last["cursor"]))
    })
    .collect();
    assert_eq!(pages.iter().map(|(ids, _)| &ids[..]).collect::<Vec<_>>(), [&wanted[..15], &wanted[15..]]);
    assert_eq!(pages[1].1["cursor"], agent.cursor(NOTE));
    agent.fails("events/poll", &json!({ "name": "sms.received" }), -32012);
}

#[test]
fn r5_poll_returns_the_sources_text_whole_and_bounds_each_answer() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let params = json!({ "name": NOTE, "cursor": agent.cursor(NOTE) });
    let pretty = "{\r\n  \"z\": 1.0,\r\n  \"a\": \"\\u00e9\"\r\n}";
    rig.ingest(&[], format!(r#"{{"name":"{NOTE}","data":{pretty}}}"#)).expect(202);
    rig.many(8, &json!({ "text": "x".repeat(1_500_000) }));
    let reply = agent.send("events/poll", &params, &[]);
    assert!(reply.text.contains(pretty));
    assert_eq!(
        (reply.json["result"]["events"].as_array().unwrap().len(), &reply.json["result"]["hasMore"]),
        (4, &json!(true))
    );
}
