use crate::support::*;

const LIMIT: usize = 262_144;

#[test]
fn w1_w2_events_after_the_subscribe_arrive_signed() {
    let rig = Rig::new(&[]);
    rig.note("before");
    let id = rig.agent().subscribe(&subscription("sms.received", json!({}), &rig.hook.url("/a?x=1")));
    rig.agent().subscribe(&rig.notes("/notes"));
    rig.ingest(
        &[],
        r#"{"name":"sms.received","eventId":"e1","timestamp":"2027-01-02T03:04:05.5+01:00","data":{"text":"hi"}}"#,
    )
    .expect(202);
    rig.settle();
    let [post] = &rig.hook.posts("/a?x=1")[..] else { panic!("one delivery") };
    assert_eq!(
        post.text,
        r#"{"eventId":"e1","name":"sms.received","timestamp":"2027-01-02T02:04:05.5Z","data":{"text":"hi"},"cursor":null}"#
    );
    assert_eq!(
        (post.signers(), &post.headers["x-mcp-subscription-id"], &*post.headers["content-type"]),
        (vec![1], &id, "application/json")
    );
    assert_eq!(post.headers["host"], rig.hook.origin.replace("https://", ""));
    assert!(jiff::Timestamp::now().as_second() - post.headers["webhook-timestamp"].parse::<i64>().unwrap() < 300);
    assert!(rig.hook.posts("/notes").is_empty());
}

#[test]
fn w3_data_is_the_sources_own_text() {
    let rig = Rig::new(&[]);
    rig.agent().subscribe(&rig.notes("/a"));
    let payloads = [
        r#"{"z":1,"a":1.0,"big":1152921506151679042,"s":"\u00e9"}"#,
        "{\r\n  \"huge\": 123456789012345678901234567890,\r\n  \"nul\": \"\\u0000\"\r\n}",
    ];
    for (index, data) in payloads.iter().enumerate() {
        rig.ingest(&[], format!(r#"{{"name":"{NOTE}","data": {data} }}"#)).expect(202);
        assert!(rig.hook.wait("/a", index + 1)[index].text.contains(&format!(r#""data":{data},"cursor":"#)));
    }
}

#[test]
fn w4_a_body_may_have_the_limit_exactly_and_not_a_byte_more() {
    let rig = Rig::new(&[]);
    for name in [NOTE, "sms.received"] {
        let path = format!("/{name}");
        rig.agent().subscribe(&subscription(name, json!({}), &rig.hook.url(&path)));
        rig.emit(name, "", json!({ "text": "" }));
        let room = LIMIT - rig.hook.wait(&path, 1)[0].text.len();
        assert_eq!(
            [room + 1, room].map(|length| rig.emit(name, "", json!({ "text": "x".repeat(length) }))),
            ["too_large", "accepted"]
        );
        rig.settle();
        assert_eq!(rig.hook.posts(&path).iter().skip(1).map(|post| post.text.len()).collect::<Vec<_>>(), [LIMIT]);
    }
    assert_eq!(rig.counted("too_large"), 2);
}

#[test]
fn w4_a_truncate_rule_cuts_as_little_as_fits() {
    let rig = Rig::new(&[]);
    rig.agent().subscribe(&subscription("amb.received", json!({}), &rig.hook.url("/a")));
    let message = |body: &str, other: &str| json!({ "message": { "id": other, "content": { "body": body } } });
    let text = "🦉\"\u{1}é\\".repeat(16_384);
    assert_eq!(rig.emit("amb.received", "cut", message(&text, "m1")), "accepted");
    assert_eq!(rig.emit("amb.received", "hopeless", message("short", &"x".repeat(LIMIT))), "too_large");
    rig.settle();
    let [post] = &rig.hook.posts("/a")[..] else { panic!("one delivery") };
    let kept = post.json["data"]["message"]["content"]["body"].as_str().unwrap();
    let next = json!(text.strip_prefix(kept).unwrap().chars().next()).to_string().len() - 2;
    assert!(post.text.len() <= LIMIT && post.text.len() + next > LIMIT, "{}", post.text.len());
    assert_eq!((&post.json["data"]["body_truncated"], post.signers()), (&json!(true), vec![1]));
}

#[test]
fn w5_only_2xx_410_and_413_end_the_attempts_early() {
    let rig = Rig::new(&[QUICK_RETRIES]);
    let elsewhere = format!("location: {}\r\n", rig.hook.url("/elsewhere"));
    rig.hook.on("/a", move |post| answer(post.id().parse().unwrap(), &elsewhere, ""));
    let id = rig.agent().subscribe(&rig.notes("/a"));
    for (code, attempts) in [("410", 1), ("413", 1), ("403", 9), ("302", 9), ("500", 9), ("202", 1)] {
        rig.note(code);
        rig.settle();
        rig.actor_when(&id, "retrying", 0);
        assert_eq!(rig.hook.ids("/a").iter().filter(|id| *id == code).count(), attempts, "{code}");
    }
    assert!(
        rig.hook.posts("/a").iter().all(|post| post.signers() == [1] && !post.id().is_empty())
            && rig.hook.posts("/elsewhere").is_empty()
    );
    assert_eq!([rig.counted("given_up"), rig.counted("declined"), rig.counted("delivered")], [3, 2, 1]);
}

#[test]
fn w5_retry_after_is_read_or_ignored_then_clamped() {
    let rig = Rig::new(&[("CALLBACKS__RETRY_DELAYS", "200s")]);
    let in_half_an_hour = (jiff::Timestamp::now() + std::time::Duration::from_secs(1800))
        .strftime("%a, %d %b %Y %H:%M:%S GMT")
        .to_string();
    let cases = [
        (429, "900", 900.0),
        (503, &in_half_an_hour, 1800.0),
        (429, "9999999999", 3600.0),
        (429, "-1", 220.0),
        (503, "1e30", 220.0),
        (429, "1", 220.0),
        (500, "900", 220.0),
    ];
    let agent = rig.agent();
    let ids = cases.iter().enumerate().map(|(index, (code, header, _))| {
        let (path, code, header) = (format!("/{index}"), *code, format!("retry-after: {header}\r\n"));
        rig.hook.on(&path, move |_| answer(code, &header, ""));
        agent.subscribe(&rig.notes(&path))
    });
    let ids: Vec<_> = ids.collect();
    rig.note("e1");
    for (id, (_, header, seconds)) in ids.iter().zip(cases) {
        let retry = rig.actor_when(id, "retrying", 1)["retries"][0].take();
        assert!(
            retry["eventId"] == "e1"
                && retry["attempt"] == 1
                && (seconds - 80.0..=seconds).contains(&seconds_until(&retry["due_at"])),
            "{header}: {retry}"
        );
    }
}

#[test]
fn w5_an_event_is_given_up_when_it_leaves_retention() {
    let rig = Rig::new(&[("STORAGE__RETENTION", "1s"), ("CALLBACKS__RETRY_DELAYS", "10ms,10ms")]);
    rig.hook.on("/a", |post| if post.id().is_empty() { status(200) } else { answer(429, "retry-after: 4\r\n", "") });
    rig.agent().in_final().subscribe(&rig.notes("/a"));
    rig.note("e1");
    until("the gap", || rig.hook.posts("/a").into_iter().find(|post| post.json["type"] == "gap"));
    assert_eq!(rig.counted("expired"), 1);
}

#[test]
fn w6_a_failing_event_holds_back_no_other_and_each_subscription_has_its_own_retries() {
    let rig = Rig::new(&[SLOW_RETRY]);
    let ids = ["/a", "/b"].map(|path| {
        rig.hook.on(path, |post| status(if post.id() == "bad" { 500 } else { 200 }));
        rig.agent().subscribe(&rig.notes(path))
    });
    rig.note("bad");
    let later = rig.many(50, &json!({}));
    for (id, path) in ids.iter().zip(["/a", "/b"]) {
        rig.hook.wait_for_all(path, &later);
        assert_eq!(column(&rig.actor_when(id, "retrying", 1)["retries"], "eventId"), ["bad"]);
    }
}

#[test]
fn w6_a_callback_that_is_down_is_paced_and_one_success_brings_everything() {
    let mut rig = Rig::new(&[SLOW_RETRY, ("CALLBACKS__PACE", "1h")]);
    rig.hook.on("/a", |_| status(503));
    let agent = rig.agent();
    let id = agent.subscribe(&rig.notes("/a"));
    let events = rig.many(1000, &json!({}));
    let actor = rig.actor_when(&id, "paced", true);
    let tried = rig.hook.posts("/a").len();
    assert!((100..=104).contains(&tried) && actor["status"] == "active", "{tried}");
    rig.actor_when(&id, "waiting", 1000 - tried);
    assert!(agent.call("events/subscribe", &rig.notes("/a"))["deliveryStatus"]["throttled"].is_null());

    // A start makes one attempt at once, and that one succeeds.
    rig.hook.on("/a", |_| status(200));
    rig.restart(Signal::TERM);
    rig.hook.wait_for_all("/a", &events);
    rig.actor_when(&id, "retrying", 0);
    rig.settle();
    assert_eq!(rig.hook.posts("/a").len(), 1000 + tried);
}

#[test]
fn w6_a_callback_that_only_fails_is_not_throttled_and_its_error_outlasts_a_restart() {
    let mut rig = Rig::new(&[SLOW_RETRY, ("CALLBACKS__PACE", "50ms")]);
    rig.hook.on("/a", |_| status(500));
    let agent = rig.agent();
    let id = agent.subscribe(&rig.notes("/a"));
    until("the callback to count as down", || {
        rig.many(50, &json!({}));
        (rig.actor(&id)["paced"] == true).then_some(())
    });
    let before = agent.call("events/subscribe", &rig.notes("/a"))["deliveryStatus"].take();
    assert!(seconds_until(&before["failedSince"]) < 0.0);
    assert_eq!(before, json!({ "active": true, "lastError": "http_5xx", "failedSince": before["failedSince"] }));
    rig.restart(Signal::TERM);
    assert_eq!(agent.call("events/subscribe", &rig.notes("/a"))["deliveryStatus"], before);
}

#[test]
fn w6_refused_payloads_hold_up_no_later_event() {
    let rig = Rig::new(&[SLOW_RETRY, ("CALLBACKS__PACE", "1h")]);
    for (path, code) in [("/400", 400), ("/500", 500)] {
        rig.hook.on(path, move |post| status(if post.json["data"]["is_odd"] == true { code } else { 200 }));
        rig.agent().subscribe(&rig.notes(path));
    }
    rig.many(2000, &json!({ "is_odd": true }));
    let good = rig.many(10, &json!({}));
    ["/400", "/500"].iter().for_each(|path| rig.hook.wait_for_all(path, &good));
}

#[test]
fn w6_the_probe_of_a_callback_that_seems_down_has_the_newest_event() {
    let rig = Rig::new(&[SLOW_RETRY, ("CALLBACKS__PACE", "1s")]);
    rig.hook.on("/a", |post| status(if post.json["data"]["is_odd"] == true { 503 } else { 200 }));
    let id = rig.agent().subscribe(&subscription(NOTE, json!({ "topic": "a" }), &rig.hook.url("/a")));
    rig.many(1000, &json!({ "topic": "a", "is_odd": true }));
    rig.actor_when(&id, "paced", true);
    let mut good = rig.many(3, &json!({ "topic": "a" }));
    rig.many(10, &json!({ "topic": "other" }));
    rig.hook.wait_for_all("/a", &good);

    rig.hook.on("/a", |_| status(200));
    rig.admin("POST", &format!("/api/subscriptions/{id}/retry"), Value::Null).expect(202);
    rig.settle();
    good.sort();
    assert_eq!(rig.hook.ids("/a").into_iter().filter(|id| good.contains(id)).collect::<Vec<_>>(), good);
}

#[test]
fn w6_a_replay_of_old_events_loses_none_in_a_short_outage() {
    let rig = Rig::new(&[("CALLBACKS__RETRY_DELAYS", "8s"), ("CALLBACKS__PACE", "100ms")]);
    let agent = rig.agent();
    let cursor = agent.cursor(NOTE);
    let events = rig.many(5000, &json!({}));
    // They are then older than all retry delays together.
    std::thread::sleep(std::time::Duration::from_secs(8));
    rig.hook.on("/a", |_| status(503));
    let id = agent.subscribe(&with(&rig.notes("/a"), "/cursor", cursor));
    rig.hook.wait("/a", 110);
    assert_eq!(rig.actor(&id)["paced"], true);
    rig.hook.on("/a", |_| status(200));
    until("5,000 deliveries", || (rig.counted("delivered") == 5000).then_some(()));
    rig.hook.wait_for_all("/a", &events);
    assert_eq!(rig.counted("stale"), 0);
}

#[test]
fn w6_events_go_stale_once_their_callback_has_been_down_for_as_long_as_retries_take() {
    let rig = Rig::new(&[("CALLBACKS__RETRY_DELAYS", "1s"), ("CALLBACKS__PACE", "50ms")]);
    rig.hook.on("/a", |_| answer(503, "retry-after: 3600\r\n", ""));
    let id = rig.agent().subscribe(&rig.notes("/a"));
    rig.many(1000, &json!({}));
    rig.hook.wait("/a", 100);
    let retrying = rig.actor_when(&id, "waiting", 0)["retrying"].as_u64().unwrap();
    assert!(retrying < 200);
    assert_eq!(rig.counted("stale"), 1000 - retrying);
}

#[test]
fn w7_a_private_address_sees_no_connection_unless_it_is_allowed() {
    let mut rig = Rig::new(&[SLOW_RETRY]);
    let agent = rig.agent();
    let id = agent.subscribe(&rig.notes("/a"));
    rig.process.set("CALLBACKS__ALLOW_NETWORKS", "[]");
    rig.restart(Signal::TERM);
    let before = rig.hook.connections();
    for host in ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"] {
        let params = subscription(NOTE, json!({}), &rig.hook.url("/b").replace("127.0.0.1", host));
        assert_eq!(agent.fails("events/subscribe", &params, -32015)["data"]["reason"], "connection_refused");
    }
    rig.note("e1");
    assert_eq!(rig.actor_when(&id, "retrying", 1)["last_error"], "connection_refused");
    assert_eq!(rig.hook.connections(), before);
}

#[test]
fn w7_no_proxy_variable_is_read_and_plain_http_needs_its_setting() {
    let (proxy, plain) = (Hook::start("127.0.0.1:0", false), Hook::start("127.0.0.1:0", false));
    let mut rig = Rig::prepare(&format!("{SHIPPED}{NOTE_TYPE}"), &[("CALLBACKS__ALLOW_HTTP", "true")]);
    rig.process.variables.extend(
        ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY"]
            .map(|name| (name.into(), proxy.origin.clone())),
    );
    let rig = rig.started();
    for url in [plain.url("/a"), rig.hook.url("/a").replace("127.0.0.1", "localhost")] {
        rig.agent().subscribe(&subscription(NOTE, json!({}), &url));
    }
    rig.note("e1");
    rig.settle();
    assert_eq!((plain.ids("/a").len(), rig.hook.ids("/a").len(), proxy.connections()), (1, 1, 0));
}
