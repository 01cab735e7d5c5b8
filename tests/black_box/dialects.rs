use crate::support::*;

#[test]
fn d_each_dialect_has_its_own_error_codes() {
    let rig = Rig::new(&[("LIMITS__SUBSCRIPTIONS_PER_ORGANIZATION", "1"), ("LIMITS__VERIFICATIONS_PER_MINUTE", "2")]);
    rig.hook.on_challenge("/down", |_| status(500));
    for (is_final, first, rate) in [(false, -32011, "rate"), (true, -32023, "verification")] {
        let agent = Agent { is_final, ..rig.login(json!({ "workspace": rate })) };
        let data = |agent: &Agent, params: &Value, code| agent.fails("events/subscribe", params, code)["data"].take();
        let params = rig.notes("/a");
        assert_eq!(data(&agent, &with(&params, "/name", "nope"), first), json!({ "kind": "event" }));
        assert_eq!(
            data(&Agent { is_final, ..rig.login(json!({ "scopes": [] })) }, &params, first - 1),
            json!({ "required": "notes:read webhooks:write" })
        );
        assert_eq!(
            data(&agent, &with(&params, "/delivery/mode", "push"), first - 3),
            json!({ "feature": "deliveryMode", "value": "push" })
        );
        assert_eq!(data(&agent, &rig.notes("/down"), first - 4), json!({ "reason": "http_5xx" }));
        agent.subscribe(&params);
        assert_eq!(data(&agent, &rig.notes("/b"), first - 2), json!({ "limit": "subscriptions", "max": 1 }));
        let limited = data(&agent, &with(&params, "/delivery/secret", secret(2)), first - 2);
        assert!(
            limited["limit"] == rate
                && limited["max"] == 2
                && (1..=30_000).contains(&limited["retryAfterMs"].as_u64().unwrap()),
            "{limited}"
        );
    }
}

#[test]
fn d_unsubscribing_from_nothing_is_an_error_only_in_the_final_dialect() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    assert_eq!(agent.call("events/unsubscribe", &rig.notes("/a")), json!({ "resultType": "complete" }));
    assert_eq!(
        agent.in_final().fails("events/unsubscribe", &rig.notes("/a"), -32023)["data"],
        json!({ "kind": "subscription" })
    );
}

#[test]
fn d_the_webhook_id_follows_the_latest_subscribe() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let paths = ["/draft", "/final-1", "/final-2", "/tanstack?mcp_event_subscription=1"];
    paths.iter().for_each(|path| drop(agent.in_final().subscribe(&rig.notes(path))));
    agent.subscribe(&rig.notes("/draft"));
    rig.note("e1");
    let [draft, one, two, tanstack] = paths.map(|path| rig.hook.wait(path, 1)[0].headers["webhook-id"].clone());
    assert_eq!((&*draft, &*tanstack), ("e1", "e1"));
    assert!(one.starts_with("msg_") && two.starts_with("msg_") && one != two, "{one} {two}");
}

#[test]
fn d_a_message_id_survives_retries_and_restarts_but_not_a_new_subscription() {
    let mut rig = Rig::new(&[("CALLBACKS__RETRY_DELAYS", &"200ms,".repeat(100))]);
    let agent = rig.agent().in_final();
    let params = with(&rig.notes("/a"), "/cursor", agent.cursor(NOTE));
    rig.hook.on("/a", |_| status(500));
    agent.subscribe(&params);
    rig.note("e1");
    rig.hook.wait("/a", 2);
    rig.restart(Signal::KILL);
    let posts = rig.hook.wait("/a", rig.hook.posts("/a").len() + 1);
    assert!(posts.iter().all(|post| post.headers["webhook-id"] == posts[0].headers["webhook-id"]));

    agent.call("events/unsubscribe", &params);
    agent.subscribe(&params);
    until("a new id", || {
        rig.hook
            .posts("/a")
            .into_iter()
            .find(|post| post.id() == "e1" && post.headers["webhook-id"] != posts[0].headers["webhook-id"])
    });
}

#[test]
fn d_the_setting_forces_a_dialect() {
    let draft = Rig::new(&[("MCP__DIALECT", "draft")]);
    draft.agent().in_final().fails("events/poll", &json!({ "name": "nope" }), -32011);

    let rig = Rig::new(&[("MCP__DIALECT", "final")]);
    rig.agent().fails("events/poll", &json!({ "name": "nope" }), -32023);
    rig.agent().subscribe(&rig.notes("/a?mcp_event_subscription=1"));
    rig.note("e1");
    assert!(rig.hook.wait("/a?mcp_event_subscription=1", 1)[0].headers["webhook-id"].starts_with("msg_"));
}

#[test]
fn d_a_login_has_a_dialect_for_a_client_that_declares_none() {
    let rig = Rig::new(&[]);
    let (agent, unknown) = (rig.login(json!({ "dialect": "final" })), json!({ "name": "nope" }));
    let change = |arguments: &[&str]| rig.process.run(&[&["logins", "change", &agent.id], arguments].concat()).0;
    agent.fails("events/poll", &unknown, -32023);
    agent.subscribe(&rig.notes("/a"));
    assert_eq!(change(&["--scopes", "sms:read"]), 0);
    assert_eq!(rig.hook.wait("/a", 1)[0].json["type"], "terminated");
    agent.fails("events/poll", &unknown, -32023);

    for dialect in ["auto", "draft"] {
        assert_eq!(change(&["--dialect", dialect]), 0);
        agent.fails("events/poll", &unknown, -32011);
        agent.in_final().fails("events/poll", &unknown, -32023);
    }
    assert_eq!(change(&[]), 2);
}
