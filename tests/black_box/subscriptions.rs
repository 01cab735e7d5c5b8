use std::time::Duration;

use crate::support::*;

const SUBSCRIBE: &str = "events/subscribe";

#[test]
fn s1_a_renewal_reports_the_state_of_delivery() {
    let rig = Rig::new(&[SLOW_RETRY]);
    let (agent, params) = (rig.agent(), rig.notes("/a"));
    rig.hook.on("/a", |post| status(if post.id() == "bad" { 403 } else { 204 }));
    let id = agent.subscribe(&params);
    assert!(id.starts_with("sub_"));
    let status_after = |event| {
        rig.note(event);
        rig.settle();
        agent.call(SUBSCRIBE, &params)["deliveryStatus"].take()
    };
    let failing = status_after("bad");
    assert!(
        failing["active"] == true
            && failing["lastError"] == "http_4xx"
            && seconds_until(&failing["failedSince"]) <= 0.0
            && failing.get("lastDeliveryAt").is_none(),
        "{failing}"
    );
    let healthy = status_after("good");
    assert!(
        healthy["lastError"].is_null()
            && seconds_until(&healthy["lastDeliveryAt"]) <= 0.0
            && healthy.get("failedSince").is_none(),
        "{healthy}"
    );
}

#[test]
fn s2_checks_run_in_order_and_a_failed_one_changes_nothing() {
    let rig = Rig::new(&[("LIMITS__SUBSCRIPTIONS_PER_ORGANIZATION", "1"), ("LIMITS__VERIFICATIONS_PER_MINUTE", "1")]);
    let (agent, reader) = (rig.agent(), rig.login(json!({ "scopes": ["notes:read"] })));
    let kept = agent.subscribe(&rig.notes("/kept"));
    rig.hook.on_challenge("/a", |_| status(404));
    let (good, bad) = (rig.notes("/a"), with(&rig.notes("/a"), "/delivery/secret", "short"));
    reader.fails(SUBSCRIBE, &with(&bad, "/name", "nope"), -32011);
    assert_eq!(reader.fails(SUBSCRIBE, &bad, -32012)["data"]["required"], "webhooks:write");
    agent.fails(SUBSCRIBE, &bad, -32602);
    assert_eq!(agent.fails(SUBSCRIBE, &good, -32013)["data"]["limit"], "subscriptions");
    assert_eq!(rig.subscriptions(), [kept]);
    agent.call("events/unsubscribe", &rig.notes("/kept"));
    assert_eq!(agent.fails(SUBSCRIBE, &good, -32013)["data"]["limit"], "rate");
    assert!(rig.hook.challenges("/a").is_empty());
    rig.agent().fails(SUBSCRIBE, &good, -32015);
    assert!(rig.subscriptions().is_empty());
}

#[test]
fn s2_bad_parameters_are_named() {
    let rig = Rig::new(&[]);
    let (agent, good) = (rig.agent(), subscription("sms.received", json!({}), &rig.hook.url("/a")));
    let url = |scheme: &str, rest: &str| json!(rig.hook.url(rest).replace("https://", scheme));
    let cases = [
        ("/arguments", json!({ "from": "x" }), "no filter \"from\"; it has to"),
        ("/arguments", json!({ "to": "0612345678" }), "arguments/to"),
        ("/arguments", json!({ "to": 31 }), "arguments/to"),
        ("/arguments", json!([]), "must be an object"),
        ("/arguments", json!({ "to": "1".repeat(9000) }), "longer than 8192"),
        ("/delivery/url", url("http://", "/a"), "https://"),
        ("/delivery/url", url("https://me:pw@", "/a"), "user name or password"),
        ("/delivery/url", url("https://", "/a#b"), "fragment"),
        ("/delivery/url", url("https://", &"/a".repeat(3000)), "longer than 4096"),
        ("/delivery/url", json!("/a"), "absolute"),
        ("/delivery/secret", json!(secret(1).replace("whsec_", "")), "whsec_"),
        ("/delivery/secret", json!("whsec_c2hvcnQ="), "24 to 64"),
        ("/delivery", Value::Null, "delivery.url"),
        ("/ttlMs", json!("soon"), "ttlMs"),
        ("/cursor", json!("nonsense"), "cursor"),
        ("/name", Value::Null, "name"),
    ];
    for (pointer, value, words) in cases {
        let error = agent.fails(SUBSCRIBE, &with(&good, pointer, value), -32602);
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
    assert_eq!((rig.hook.connections(), rig.subscriptions().len()), (0, 0));
}

#[test]
fn s3_identity_is_login_url_name_and_canonical_arguments() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let params = subscription(NOTE, json!({ "topic": "a", "number": 1 }), &rig.hook.url("/a"));
    let id = agent.subscribe(&params);
    assert_eq!(agent.subscribe(&with(&params, "/arguments/number", 1.0)), id);
    rig.agent().subscribe(&params);
    agent.subscribe(&with(&params, "/arguments/number", 2));
    agent.subscribe(&with(&params, "/delivery/url", rig.hook.url("/b")));
    assert_eq!(rig.subscriptions().len(), 4);
}

#[test]
fn s3_concurrent_calls_make_one_subscription_and_never_overshoot_the_organization() {
    let rig = Rig::new(&[("LIMITS__SUBSCRIPTIONS_PER_ORGANIZATION", "4")]);
    let agents = ["a", "b"].map(|workspace| rig.login(json!({ "workspace": workspace, "organization": "acme" })));
    let race = |call: &(dyn Fn(usize) -> Reply + Sync)| {
        std::thread::scope(|scope| {
            (0..16)
                .map(|index| scope.spawn(move || call(index)))
                .collect::<Vec<_>>()
                .into_iter()
                .map(|thread| thread.join().unwrap().json)
                .collect::<Vec<_>>()
        })
    };
    let same = race(&|_| agents[0].send(SUBSCRIBE, &rig.notes("/same"), &[]));
    assert!(same.iter().all(|answer| answer["result"]["id"] == rig.subscriptions()[0]));
    assert_eq!(rig.hook.challenges("/same").len(), 1);

    let different = race(&|index| agents[index % 2].send(SUBSCRIBE, &rig.notes(&format!("/{index}")), &[]));
    assert_eq!(
        (different.iter().filter(|answer| answer["error"]["code"] == -32013).count(), rig.subscriptions().len()),
        (13, 4)
    );
    agents[0].subscribe(&rig.notes("/same"));
    rig.agent().subscribe(&rig.notes("/another-organization"));
}

#[test]
fn s4_the_challenge_is_a_signed_post() {
    let rig = Rig::new(&[]);
    let id = rig.agent().subscribe(&rig.notes("/a"));
    let [challenge] = &rig.hook.challenges("/a")[..] else { panic!("one challenge") };
    assert_eq!(challenge.json.as_object().unwrap().len(), 2);
    assert!(
        challenge.json["challenge"].as_str().unwrap().len() >= 32
            && challenge.headers["webhook-id"].starts_with("msg_verification_")
    );
    assert_eq!((challenge.signers(), &challenge.headers["x-mcp-subscription-id"]), (vec![1], &id));
}

#[test]
fn s4_a_failed_challenge_gives_its_class_and_nothing_of_the_answer() {
    let rig = Rig::new(&[("CALLBACKS__VERIFY_TIMEOUT", "2s")]);
    let (hook, elsewhere) = (&rig.hook, format!("location: {}\r\n", rig.hook.url("/elsewhere")));
    hook.on_challenge("/4", |_| answer(418, "", "private"));
    hook.on_challenge("/5", |_| answer(503, "", "private"));
    hook.on_challenge("/wrong", |_| answer(200, "", r#"{"challenge": "private"}"#));
    hook.on_challenge("/text", |_| answer(200, "", "private"));
    hook.on_challenge("/redirect", move |_| answer(307, &elsewhere, ""));
    hook.on_challenge("/hang", |_| hang());
    hook.on_challenge("/slow-body", |_| {
        vec![Act::Write(b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{".into()), Act::Pause(Duration::from_secs(60))]
    });
    // Bound, so that nothing else can have the port, but not listening.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let cases = [
        (hook.url("/4"), "http_4xx"),
        (hook.url("/5"), "http_5xx"),
        (hook.url("/wrong"), "challenge_failed"),
        (hook.url("/text"), "challenge_failed"),
        (hook.url("/redirect"), "challenge_failed"),
        (hook.url("/hang"), "timeout"),
        (hook.url("/slow-body"), "timeout"),
        (Hook::start("127.0.0.1:0", true).url("/untrusted"), "tls_error"),
        (format!("https://{}/", closed.local_addr().unwrap()), "connection_refused"),
        // A label this long is refused by the resolver without a query being sent.
        (format!("https://{}.invalid/", "a".repeat(70)), "connection_refused"),
    ];
    let agent = rig.agent();
    for (url, reason) in cases {
        let error = agent.fails(SUBSCRIBE, &subscription(NOTE, json!({}), &url), -32015);
        assert!(
            error["data"] == json!({ "reason": reason })
                && !error.to_string().contains("private")
                && !error.to_string().contains("418"),
            "{url}: {error}"
        );
    }
    assert!(hook.challenges("/elsewhere").is_empty() && rig.subscriptions().is_empty());
}

#[test]
fn s5_what_is_challenged() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let mut seen = 0;
    let mut is_challenged = |agent: &Agent, topic: &str, seed| {
        agent.subscribe(&with(&with(&rig.notes("/a"), "/arguments/topic", topic), "/delivery/secret", secret(seed)));
        std::mem::replace(&mut seen, rig.hook.challenges("/a").len()) < seen
    };
    assert!(is_challenged(&agent.in_final(), "first", 1));
    assert!(!is_challenged(&agent, "first", 1), "a plain renewal");
    assert!(is_challenged(&agent.in_final(), "first", 2), "a changed secret");
    assert!(is_challenged(&agent, "draft", 1));
    assert!(!is_challenged(&agent.in_final(), "vouched for", 3));
    rig.admin("DELETE", &format!("/api/subscriptions/{}", rig.subscriptions()[0]), Value::Null).expect(204);
    assert!(is_challenged(&agent.in_final(), "after a delete", 1));
    assert!(!is_challenged(&agent.in_final(), "vouched for again", 1));
    assert!(is_challenged(&rig.agent().in_final(), "another login", 1));
}

#[test]
fn s6_the_lease_is_clamped() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    for (ttl, seconds) in [
        (json!(1), 300.0),
        (json!(-5), 300.0),
        (json!(3_600_000), 3600.0),
        (json!(1e30), 86_400.0),
        (Value::Null, 86_400.0),
    ] {
        let left = seconds_until(&agent.call(SUBSCRIBE, &with(&rig.notes("/a"), "/ttlMs", ttl))["refreshBefore"]);
        assert!(seconds - 60.0 < left && left <= seconds, "{left} for {seconds}");
    }
}

#[test]
fn s7_a_changed_secret_signs_beside_the_one_before() {
    let rig = Rig::new(&[("CALLBACKS__RETRY_DELAYS", &"100ms,".repeat(200))]);
    let agent = rig.agent();
    let keyed = |seed| with(&rig.notes("/a"), "/delivery/secret", secret(seed));
    let signed_by = |signers: [u8; 2]| {
        until("signatures", || rig.hook.posts("/a").last().filter(|post| post.signers() == signers).map(drop))
    };
    rig.hook.on("/a", |_| status(500));
    let id = agent.subscribe(&keyed(1));
    rig.note("retried");
    assert_eq!(rig.hook.wait("/a", 1)[0].signers(), [1]);
    agent.subscribe(&keyed(2));
    assert_eq!(rig.hook.challenges("/a")[1].signers(), [2]);
    signed_by([2, 1]);
    agent.subscribe(&keyed(3));
    agent.subscribe(&keyed(3));
    signed_by([3, 2]);

    let before = rig.actor(&id);
    rig.hook.on_challenge("/a", |_| status(500));
    agent.fails(SUBSCRIBE, &with(&keyed(4), "/ttlMs", 1), -32015);
    let after = rig.actor(&id);
    assert_eq!((&after["secrets"], &after["refresh_before"]), (&before["secrets"], &before["refresh_before"]));
    assert!((240.0..=300.0).contains(&seconds_until(&after["secrets"][1]["expires_at"])));
}

#[test]
fn s7_under_load_each_rotation_opens_a_fresh_window_and_an_expired_secret_never_signs() {
    let rig = Rig::new(&[("CALLBACKS__OLD_SECRET_SIGNS_FOR", "2s")]);
    let agent = rig.agent();
    let (mut ids, mut ends) = (Vec::new(), Vec::new());
    for seed in 1..=3 {
        ids.extend(rig.many(300, &json!({})));
        ends.push(rig.actor(&agent.subscribe(&with(&rig.notes("/a"), "/delivery/secret", secret(seed))))["secrets"][1]["expires_at"].clone());
    }
    assert!(ends[1].as_str() < ends[2].as_str());
    rig.hook.wait_for_all("/a", &ids[300..]);
    until("the window to close", || (seconds_until(&ends[2]) < 0.0).then_some(()));
    rig.note("late");
    rig.settle();
    let posts = rig.hook.posts("/a");
    assert!(posts.iter().all(|post| [&[1][..], &[2, 1], &[2], &[3, 2], &[3]].contains(&&*post.signers())));
    assert_eq!(posts.last().unwrap().signers(), [3]);
}

#[test]
fn s8_each_end_drops_retries_and_frees_the_room() {
    let rig = Rig::new(&[
        ("CALLBACKS__RETRY_DELAYS", &"50ms,".repeat(200)),
        ("LEASES__MIN", "1ms"),
        ("LIMITS__SUBSCRIPTIONS_PER_ORGANIZATION", "2"),
    ]);
    let agent = rig.agent().in_final();
    for path in ["/unsubscribed", "/lapsed", "/deleted", "/clock"] {
        rig.hook.on(path, |_| status(500));
    }
    agent.subscribe(&rig.notes("/clock"));
    for path in ["/unsubscribed", "/lapsed", "/deleted"] {
        let id = agent.subscribe(&rig.notes(path));
        rig.note(&path[1..]);
        rig.hook.wait(path, 2);
        match path {
            "/unsubscribed" => drop(
                agent.call("events/unsubscribe", &json!({ "name": NOTE, "delivery": { "url": rig.hook.url(path) } })),
            ),
            "/lapsed" => drop(agent.subscribe(&with(&rig.notes(path), "/ttlMs", 1))),
            _ => drop(rig.admin("DELETE", &format!("/api/subscriptions/{id}"), Value::Null).expect(204)),
        }
        until("its actor to go", || (rig.get("/debug/actors")["registry"]["subscriptions"] == 1).then_some(()));
        // The other subscription's retries measure out the time in which this one's would have come.
        let tick = |count| rig.hook.wait("/clock", rig.hook.posts("/clock").len() + count);
        tick(3);
        let sent = rig.hook.posts(path);
        tick(12);
        assert_eq!(rig.hook.posts(path).len(), sent.len(), "{path}");
        assert!(sent.iter().all(|post| post.json.get("type").is_none()), "{path} was told");
        rig.admin("DELETE", &format!("/api/subscriptions/{id}"), Value::Null).refused(404, &id);
    }
    assert_eq!(rig.counted("dropped"), 3);
    assert!(agent.call(SUBSCRIBE, &rig.notes("/deleted")).get("deliveryStatus").is_none());
    assert_eq!(rig.hook.challenges("/deleted").len(), 2);
}

#[test]
fn s9_a_draft_subscription_is_suspended_and_comes_back_to_new_events_only() {
    let mut rig = Rig::new(&[SLOW_RETRY]);
    let agent = rig.agent();
    rig.hook.on("/a", |post| status(if post.id() == "before" { 500 } else { 200 }));
    let id = agent.subscribe(&rig.notes("/a"));
    rig.note("before");
    rig.actor_when(&id, "retrying", 1);
    rig.set_scopes(&agent, &[]);
    rig.note("during");
    rig.restart(Signal::KILL);
    assert_eq!((&rig.actor(&id)["status"], &rig.actor(&id)["retrying"]), (&json!("suspended"), &json!(0)));
    rig.set_scopes(&agent, &["notes:read"]);
    rig.note("after");
    rig.settle();
    rig.revoke(&agent);
    rig.note("revoked");
    rig.settle();
    assert_eq!((rig.hook.ids("/a"), rig.hook.posts("/a").len()), (vec!["after".into(), "before".into()], 2));
    assert_eq!(column(&rig.get("/api/subscriptions")["data"], "status"), ["suspended"]);
    assert_eq!(agent.send("events/list", &json!({}), &[]).status, 401);
}

#[test]
fn s8_unsubscribing_needs_no_scope() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    agent.subscribe(&rig.notes("/a"));
    rig.set_scopes(&agent, &[]);
    agent.in_final().call("events/unsubscribe", &rig.notes("/a"));
    assert!(rig.subscriptions().is_empty());
}

#[test]
fn s9_a_final_subscription_is_terminated() {
    let rig = Rig::new(&[QUICK_RETRIES]);
    let (narrowed, revoked) = (rig.agent().in_final(), rig.agent().in_final());
    rig.hook.on("/revoked", |post| status(if post.repeat < 2 { 500 } else { 200 }));
    narrowed.subscribe(&rig.notes("/narrowed"));
    revoked.subscribe(&rig.notes("/revoked"));
    rig.set_scopes(&narrowed, &["webhooks:write"]);
    rig.revoke(&revoked);
    assert!(rig.subscriptions().is_empty());
    rig.note("after");
    until("the actors to go", || (rig.get("/debug/actors")["registry"]["subscriptions"] == 0).then_some(()));
    for (path, attempts) in [("/narrowed", 1), ("/revoked", 3)] {
        let posts = rig.hook.posts(path);
        assert_eq!(posts.len(), attempts);
        for post in posts {
            assert!(
                post.json["type"] == "terminated" && post.json["error"]["code"] == -32024 && post.signers() == [1],
                "{post:?}"
            );
            assert!(post.headers["webhook-id"].starts_with("msg_terminated_"));
        }
    }
}

#[test]
fn s9_a_revocation_during_the_challenge_leaves_no_subscription() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let login = rig.url(&format!("/api/logins/{}", agent.id));
    rig.hook.on_challenge("/a", move |post| {
        http::call("DELETE", &login, ADMIN_KEY, &Value::Null).expect(204);
        hook::echo(post)
    });
    agent.fails(SUBSCRIBE, &rig.notes("/a"), -32012);
    assert!(rig.subscriptions().is_empty());
}

#[test]
fn s10_every_answered_change_survives_a_kill() {
    let mut rig = Rig::new(&[]);
    let agent = rig.agent();
    let ids = ["/a", "/b", "/c"].map(|path| agent.subscribe(&rig.notes(path)));
    agent.subscribe(&with(&with(&rig.notes("/a"), "/delivery/secret", secret(2)), "/ttlMs", 3_600_000));
    let before = rig.actor(&ids[0]);
    rig.restart(Signal::KILL);
    assert_eq!((rig.actor(&ids[0]), rig.subscriptions().len()), (before, 3));
    agent.call("events/unsubscribe", &rig.notes("/b"));
    rig.admin("DELETE", &format!("/api/subscriptions/{}", ids[2]), Value::Null).expect(204);
    rig.restart(Signal::KILL);
    assert_eq!(rig.subscriptions(), ids[..1]);
    rig.note("e1");
    assert_eq!(rig.hook.wait("/a", 1)[0].signers(), [2, 1]);
    rig.revoke(&agent);
    rig.restart(Signal::KILL);
    assert_eq!(agent.send("events/list", &json!({}), &[]).status, 401);
}
