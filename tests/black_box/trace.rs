//! History, explanations, actions and metrics.

use crate::support::*;

fn act(rig: &Rig, id: &str, action: &str, body: Value) -> Reply {
    rig.admin("POST", &format!("/api/subscriptions/{id}/{action}"), body)
}

#[test]
fn an_event_shows_whom_it_matched_and_every_attempt_also_after_a_restart() {
    let mut rig = Rig::new(&[("CALLBACKS__RETRY_DELAYS", "10ms,1h")]);
    rig.hook.on("/flaky", |post| status(if post.repeat == 0 { 503 } else { 204 }));
    rig.hook.on("/down", |_| status(404));
    let [flaky, down] = ["/flaky", "/down"].map(|path| rig.agent().subscribe(&rig.notes(path)));
    let data = r#"{"z":1,"a":1.0,"big":1152921506151679042,"s":"\u00e9"}"#;
    rig.ingest(&[], format!(r#"{{"name":"{NOTE}","id":"e1","data":{data}}}"#)).expect(202);
    ["/flaky", "/down"].iter().for_each(|path| drop(rig.hook.wait(path, 2)));
    rig.settle();
    rig.restart(Signal::TERM);

    let trace = rig.admin("GET", "/api/events/e1", Value::Null);
    assert!(trace.text.contains(data));
    let deliveries = &trace.json["deliveries"];
    assert_eq!(
        (column(deliveries, "subscription"), column(deliveries, "status")),
        (vec![down, flaky], vec!["retrying".into(), "delivered".into()])
    );
    let attempts = &deliveries[1]["attempts"];
    assert_eq!([column(attempts, "status"), column(attempts, "error")], [["503", "204"], ["http_5xx", "null"]]);
    assert!(seconds_until(&attempts[0]["at"]) < 0.0 && attempts[0]["duration_ms"].is_u64());
}

#[test]
fn events_are_listed_and_an_id_that_is_not_unique_asks_for_more() {
    let mut rig = Rig::new(&[]);
    ["a", "b", "c"].iter().for_each(|id| rig.note(id));
    rig.emit("sms.received", "a", json!({}));
    rig.source = rig.source_key("other");
    rig.note("a");
    let ids = |query: &str| column(&rig.get(&format!("/api/events?{query}"))["data"], "eventId").concat();
    assert_eq!(
        ["", "workspace=default", "name=note.added", "workspace=default&name=note.added"].map(ids),
        ["aacba", "acba", "acba", "cba"]
    );
    for query in ["limit=2", "limit=1&workspace=default"] {
        assert!(
            ids(&format!(
                "{query}&cursor={}",
                rig.get(&format!("/api/events?{query}"))["next_cursor"].as_str().unwrap()
            ))
            .starts_with('c')
        );
    }
    rig.admin("GET", "/api/events/a?workspace=default", Value::Null).refused(409, "`workspace` and `name`");
    assert_eq!(rig.get("/api/events/a?workspace=default&name=sms.received")["name"], "sms.received");
    rig.admin("GET", "/api/events/nope", Value::Null).refused(404, "refused at ingest");

    let operator =
        rig.admin("POST", "/api/operator-keys", json!({ "name": "o", "workspace": "other" })).expect(201)["key"].take();
    let operate = |path| http::call("GET", &rig.url(path), operator.as_str().unwrap(), &Value::Null);
    assert_eq!((&operate("/api/events/a").json["workspace"], operate("/api/events/b").status), (&json!("other"), 404));
    assert_eq!(column(&operate("/api/events").json["data"], "workspace"), ["other"]);
}

#[test]
fn each_kind_of_miss_is_explained() {
    let rig = Rig::new(&[("LEASES__MIN", "1ms")]);
    let (agent, revoked, ended) = (rig.agent(), rig.agent(), rig.agent().in_final());
    let mut cases = vec![
        (
            rig.login(json!({ "workspace": "other" })).subscribe(&rig.notes("/a")),
            "other_workspace",
            "\"other\", and the event in \"default\"",
        ),
        (
            agent.subscribe(&subscription("sms.received", json!({}), &rig.hook.url("/a"))),
            "other_type",
            "\"sms.received\"",
        ),
        (
            agent.subscribe(&with(&rig.notes("/a"), "/arguments/topic", "wanted")),
            "filter",
            "/topic equals \"wanted\", and the event has \"given\"",
        ),
        (agent.subscribe(&with(&rig.notes("/a"), "/arguments/tag", "x")), "filter", "the event has nothing"),
        (agent.subscribe(&with(&rig.notes("/lapsed"), "/ttlMs", 1)), "lease_ended", "lease ended at"),
        (revoked.subscribe(&rig.notes("/a")), "login_revoked", "was revoked"),
        (ended.subscribe(&rig.notes("/a")), "login_revoked", "has been revoked"),
        (agent.subscribe(&rig.notes("/a")), "delivered", "acknowledged"),
    ];
    [&revoked, &ended].iter().for_each(|agent| rig.revoke(agent));
    let mut reasons = until("two ends", || {
        Some(column(&rig.get("/api/ended-subscriptions")["data"], "reason")).filter(|reasons| reasons.len() == 2)
    });
    reasons.sort();
    assert_eq!(reasons, ["lease_ended", "login_revoked"]);
    rig.emit(NOTE, "e1", json!({ "topic": "given" }));
    rig.emit(NOTE, "large", json!({ "text": "x".repeat(300_000) }));
    rig.settle();
    let explain = |event, id: &str| rig.get(&format!("/api/events/{event}?subscription={id}"))["explanation"].take();
    assert_eq!(explain("large", &cases[7].0)["reason"], "too_large");
    cases.push((agent.subscribe(&rig.notes("/late")), "subscribed_later", "after the event was accepted"));
    for (id, reason, words) in cases {
        let explanation =
            until(reason, || Some(explain("e1", &id)).filter(|explanation| explanation["reason"] != "settled"));
        assert!(
            explanation["reason"] == reason && explanation["detail"].as_str().unwrap().contains(words),
            "{explanation}"
        );
    }
}

#[test]
fn refusals_are_shown_with_reasons_in_bounded_space() {
    let rig = Rig::new(&[]);
    rig.agent().fails(
        "events/subscribe",
        &subscription(NOTE, json!({}), &Hook::start("127.0.0.1:0", true).url("/")),
        -32015,
    );
    (0..210)
        .for_each(|number| drop(rig.ingest(&[], json!({ "name": format!("type-{number}"), "data": {} }).to_string())));
    let refusals = rig.get("/api/refusals?limit=1000")["data"].take();
    let details = column(&refusals, "detail");
    assert!(
        details.len() == 201
            && details[..3].concat().contains("type-209")
            && details[200].contains("callbacks.ca_file"),
        "{details:?}"
    );
    assert_eq!(rig.get("/api/refusals?workspace=other")["data"], json!([]));
}

#[test]
fn retry_now_makes_an_attempt_that_does_not_count() {
    let rig = Rig::new(&[SLOW_RETRY]);
    rig.hook.on("/a", |post| status(if post.repeat < 2 { 500 } else { 200 }));
    let id = rig.agent().subscribe(&rig.notes("/a"));
    rig.note("e1");
    for (attempts, left) in [(2, 1), (3, 0)] {
        rig.actor_when(&id, "retrying", 1);
        assert_eq!(act(&rig, &id, "retry", Value::Null).expect(202)["count"], 1);
        rig.hook.wait("/a", attempts);
        rig.actor_when(&id, "retrying", left);
    }
}

#[test]
fn an_event_or_all_that_were_given_up_can_be_sent_again() {
    let rig = Rig::new(&[("CALLBACKS__RETRY_DELAYS", "[]")]);
    let agent = rig.agent().in_final();
    rig.hook.on("/a", |post| status(if post.id().starts_with("lost") { 500 } else { 200 }));
    let id = agent.subscribe(&with(&rig.notes("/a"), "/arguments/topic", "a"));
    for (event, topic) in [("ok", "a"), ("lost1", "a"), ("lost2", "a"), ("unmatched", "b")] {
        rig.emit(NOTE, event, json!({ "topic": topic }));
    }
    rig.settle();
    rig.hook.on("/a", |_| status(200));
    let again =
        |body| (act(&rig, &id, "redeliver", body).expect(202)["count"].take(), rig.actor_when(&id, "retrying", 0)).0;
    assert_eq!(again(json!({ "eventId": "ok" })), 1);
    assert_eq!(again(json!({ "since": "2099-01-01T00:00:00Z" })), 0);
    assert_eq!(again(json!({ "since": "1h" })), 2);
    until("the history", || {
        (rig.get("/api/events/lost2")["deliveries"][0]["status"] == "delivered"
            && rig.get("/api/events/lost1")["deliveries"][0]["status"] == "delivered")
            .then_some(())
    });
    assert_eq!(again(json!({ "since": "1h" })), 0);
    assert_eq!(rig.hook.ids("/a"), ["lost1", "lost1", "lost2", "lost2", "ok", "ok"]);
    assert!(
        rig.hook.posts("/a").iter().all(|post| post.repeat == 0),
        "a receiver would drop a message id that it has seen"
    );
    act(&rig, &id, "redeliver", json!({ "eventId": "unmatched" })).refused(422, "filters");
    act(&rig, &id, "redeliver", json!({ "since": "then" })).refused(422, "since");
}

#[test]
fn a_test_event_reaches_one_subscription_only() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let [id, _] = ["/a", "/b"].map(|path| {
        agent.subscribe(&subscription("sms.received", json!({ "to": "+31612345678" }), &rig.hook.url(path)))
    });
    let event = act(&rig, &id, "test", Value::Null).expect(202)["eventId"].take();
    let post = rig.hook.wait("/a", 1).remove(0);
    assert_eq!(
        (&post.json["eventId"], &post.json["data"]["to"], &post.json["data"]["text"]),
        (&event, &json!("+31612345678"), &json!("test"))
    );
    rig.settle();
    assert!(
        rig.hook.posts("/b").is_empty()
            && agent.tool("events_recent", json!({}))["structuredContent"]["events"] == json!([])
    );
    act(&rig, &id, "test", json!({ "data": { "text": 5 } })).refused(422, "/text");
    rig.revoke(&agent);
    act(&rig, &id, "test", Value::Null).refused(409, "suspended");
}

#[test]
fn metrics_count_what_happened_and_the_example_alerts_use_only_those() {
    let rig = Rig::new(&[SLOW_RETRY]);
    rig.hook.on("/a", |post| status(if post.id() == "bad" { 500 } else { 200 }));
    rig.agent().subscribe(&rig.notes("/a"));
    ["good", "bad", "good"].iter().for_each(|id| drop(rig.emit(NOTE, id, json!({}))));
    rig.ingest(&[], "{").refused(400, "JSON");
    let is_current =
        |text: &String| text.contains("rookery_backlog 1\n") && !text.contains("rookery_backlog_age_seconds 0\n");
    let text = until("the backlog", || Some(rig.admin("GET", "/metrics", Value::Null).text).filter(is_current));
    let lines = [
        r#"ingested_events_total{status="accepted"} 2"#,
        r#"ingested_events_total{status="duplicate"} 1"#,
        r#"refused_ingests_total{reason="invalid"} 1"#,
        r#"deliveries_total{outcome="delivered"} 1"#,
        r#"deliveries_total{outcome="failed"} 1"#,
        "delivery_latency_seconds_count 1",
        "subscriptions 1",
        "actor_restarts_total 0",
    ];
    assert!(lines.iter().all(|line| text.contains(&format!("rookery_{line}\n"))), "{text}");
    let words =
        include_str!("../../examples/deploy/alerts.yml").split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    assert!(words.filter(|word| word.starts_with("rookery_")).all(|metric| text.contains(metric)));
}

#[test]
fn every_documented_route_exists() {
    let rig = Rig::new(&[]);
    let api = rig.get("/openapi.json");
    for (path, operations) in api["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys() {
            let reply = http::send(&method.to_uppercase(), &rig.url(&path.replace(['{', '}'], "")), &[], "");
            assert!(
                matches!(reply.status, 200 | 401) || reply.text.contains("[[sources]]"),
                "{method} {path}: {reply:?}"
            );
        }
    }
    assert!(api["paths"]["/api/events/{event_id}"]["get"].is_object() && api["paths"]["/ingest"]["post"].is_object());
    for name in api.to_string().split("#/components/schemas/").skip(1).filter_map(|rest| rest.split('"').next()) {
        assert!(api["components"]["schemas"][name].is_object(), "{name}");
    }
}
