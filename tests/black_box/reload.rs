//! Changes to the catalog, while the router runs and while it is stopped.

use crate::support::*;

fn write_catalog(rig: &Rig, notes: &str) {
    std::fs::write(rig.process.path("config.toml"), format!("{SHIPPED}{notes}")).unwrap();
}

fn reload(rig: &Rig) -> Reply {
    rig.admin("POST", "/api/catalog/reload", Value::Null)
}

fn end_held(rig: &Rig) -> Value {
    rig.admin("POST", "/api/catalog/end-held", Value::Null).expect(200)["ended"].take()
}

#[test]
fn listeners_hear_of_a_reload_and_a_bad_file_changes_nothing() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let mut listening = agent.stream(
        "subscriptions/listen",
        &json!({ "notifications": { "eventsListChanged": true, "promptsListChanged": true } }),
    );
    assert_eq!(listening.next().unwrap()["params"]["notifications"], json!({ "eventsListChanged": true }));
    let types = || column(&agent.call("events/list", &json!({}))["events"], "name").len();

    assert_eq!(reload(&rig).expect(200)["changed"], false);
    write_catalog(&rig, "[[events]]\nname = 'broken'\n");
    reload(&rig).refused(422, "missing key `scope`");
    rig.process.signal(Signal::HUP);
    rig.process.wait_for_log("the old catalog stays");
    assert_eq!(types(), 6);

    write_catalog(&rig, &format!("{NOTE_TYPE}[[events]]\nname = 'new'\nscope = 'notes:read'\n"));
    rig.process.signal(Signal::HUP);
    let changed = listening.next().unwrap();
    assert_eq!(
        (&changed["method"], &changed["params"]["_meta"]["io.modelcontextprotocol/subscriptionId"]),
        (&json!("notifications/events/list_changed"), &json!(7))
    );
    assert_eq!((types(), &*rig.emit("new", "", json!({}))), (7, "accepted"));
}

#[test]
fn a_removed_filter_ends_the_streams_that_use_it_and_after_a_confirmation_the_subscriptions() {
    let rig = Rig::new(&[]);
    let agent = rig.agent().in_final();
    let kept = agent.subscribe(&with(&rig.notes("/kept"), "/arguments/tag", "x"));
    agent.subscribe(&with(&rig.notes("/ended"), "/arguments/topic", "a"));
    let mut stream = agent.stream("events/stream", &json!({ "name": NOTE, "arguments": { "topic": "a" } }));
    write_catalog(&rig, &NOTE_TYPE.replace("filters.topic", "filters.author"));
    assert_eq!(reload(&rig).expect(200), json!({ "changed": true, "types": 6, "held": { NOTE: 1 } }));
    assert_eq!(rig.subscriptions().len(), 2);
    assert_eq!(end_held(&rig), json!({ NOTE: 1 }));
    for error in [&rig.hook.wait("/ended", 1)[0].json["error"], &stream.nth(1).unwrap()["params"]["error"]] {
        assert_eq!(
            (&error["code"], &error["data"]),
            (&json!(-32026), &json!({ "feature": "inputSchema", "reason": "schema_changed" }))
        );
    }
    assert_eq!(rig.subscriptions(), [kept]);
    rig.emit(NOTE, "e1", json!({ "meta": { "tags": ["x"] } }));
    assert_eq!(rig.hook.wait("/kept", 1)[0].id(), "e1");
}

#[test]
fn a_retyped_field_holds_the_subscriptions_that_were_made_before_and_a_new_field_does_not() {
    let with_fields = |fields: &str| format!("{NOTE_TYPE}payload_schema.properties = {{ {fields} }}\n");
    let mut rig = Rig::with_config(&format!("{SHIPPED}{}", with_fields("n.type = 'number'")), &[]);
    let agent = rig.agent().in_final();
    agent.subscribe(&rig.notes("/old"));
    let mut stream = agent.stream("events/stream", &json!({ "name": NOTE }));
    write_catalog(&rig, &with_fields("n.type = 'number', more.type = 'string'"));
    assert_eq!(reload(&rig).expect(200)["held"], json!({}));

    write_catalog(&rig, &with_fields("n.type = 'string'"));
    assert!(rig.process.run(&["check"]).1.contains("would then end: 1 (note.added: 1)"));
    assert_eq!(reload(&rig).expect(200)["held"], json!({ NOTE: 1 }));
    let ended = stream.nth(1).unwrap()["params"]["error"].take();
    let new = agent.subscribe(&rig.notes("/new"));
    rig.restart(Signal::TERM);
    let refused = agent.fails("events/subscribe", &rig.notes("/old"), -32026);
    assert_eq!((end_held(&rig), rig.subscriptions()), (json!({ NOTE: 1 }), vec![new]));
    for error in [&ended, &refused, &rig.hook.wait("/old", 1)[0].json["error"]] {
        assert_eq!(error["data"], json!({ "feature": "payloadSchema", "reason": "schema_changed" }));
    }
    agent.subscribe(&rig.notes("/old"));
}

#[test]
fn a_confirmation_ends_the_subscriptions_of_a_type_that_a_reload_or_a_start_has_removed() {
    for is_restart in [false, true] {
        let mut rig = Rig::new(&[]);
        rig.agent().subscribe(&rig.notes("/draft"));
        rig.agent().in_final().subscribe(&rig.notes("/final"));
        write_catalog(&rig, "");
        if is_restart {
            rig.restart(Signal::TERM)
        } else {
            drop(reload(&rig).expect(200))
        }
        assert!(rig.subscriptions().len() == 2 && rig.hook.posts("/final").is_empty());
        assert_eq!(end_held(&rig), json!({ NOTE: 2 }));
        let terminated = &rig.hook.wait("/final", 1)[0].json;
        assert_eq!(
            (&terminated["type"], &terminated["error"]["code"], &terminated["error"]["data"]),
            (&json!("terminated"), &json!(-32023), &json!({ "kind": "event" }))
        );
        assert!(rig.subscriptions().is_empty() && rig.hook.posts("/draft").is_empty());
    }
}

#[test]
fn a_start_without_the_configuration_keeps_subscriptions_and_their_backlog() {
    let mut rig = Rig::new(&[SLOW_RETRY, ("CALLBACKS__PACE", "1h")]);
    rig.hook.on("/a", |_| status(503));
    let agent = rig.agent().in_final();
    let id = agent.subscribe(&rig.notes("/a"));
    let events = rig.many(500, &json!({}));
    rig.actor_when(&id, "paced", true);
    std::fs::remove_file(rig.process.path("config.toml")).unwrap();
    rig.restart(Signal::TERM);
    let tried = rig.hook.posts("/a").len();
    rig.hook.on("/a", |_| status(200));

    until("a warning", || {
        rig.process.log().lines().find(|line| line.contains("are held") && line.contains(NOTE)).map(drop)
    });
    assert_eq!(rig.actor(&id)["status"], "held");
    agent.fails("events/subscribe", &rig.notes("/a"), -32023);
    rig.admin("POST", &format!("/api/subscriptions/{id}/test"), json!({})).refused(409, "held");
    assert_eq!(rig.get(&format!("/api/events/{}?subscription={id}", events[499]))["explanation"]["reason"], "held");
    let signed_in = http::post_form(&rig.url("/dashboard/sign-in"), &[], &[("key", ADMIN_KEY)]);
    let page = |path: &str| http::send("GET", &rig.url(path), &[("cookie", &signed_in.cookie())], "").text;
    assert!(page("/dashboard").contains(r#"href="/dashboard/webhooks?health=held"><strong>1 webhook<"#));
    assert!(page(&format!("/dashboard/webhooks/{id}")).contains("missing from the catalog"));
    rig.checkpoint();
    assert_eq!(rig.hook.posts("/a").len(), tried);

    write_catalog(&rig, NOTE_TYPE);
    rig.restart(Signal::KILL);
    until("every event", || (rig.counted("delivered") == 500).then_some(()));
    assert_eq!((rig.hook.posts("/a").len(), &rig.actor(&id)["status"]), (tried + 500, &json!("active")));
}

#[test]
fn a_held_subscription_gets_what_came_meanwhile_once_the_mistake_is_undone() {
    for (right, wrong) in [("filters.topic", "filters.topci"), ("notes:read", "notes:raed")] {
        for is_killed in [false, true] {
            let mut rig = Rig::new(&[]);
            for agent in [rig.agent(), rig.agent().in_final()] {
                agent.subscribe(&with(&rig.notes("/a"), "/arguments/topic", "a"));
            }
            rig.checkpoint();
            write_catalog(&rig, &NOTE_TYPE.replace(right, wrong));
            assert!(rig.process.run(&["check"]).1.contains(": 2 (note.added: 2)."), "{wrong}");
            assert!(rig.process.run(&["reload"]).1.contains("are held: 2 (note.added: 2)."));
            assert_eq!(column(&rig.get("/api/subscriptions")["data"], "status"), ["held"; 2]);
            rig.emit(NOTE, "match", json!({ "topic": "a" }));
            rig.emit(NOTE, "miss", json!({ "topic": "b" }));
            rig.checkpoint();
            if is_killed {
                rig.restart(Signal::KILL);
            }
            assert!(rig.hook.posts("/a").is_empty());

            write_catalog(&rig, NOTE_TYPE);
            assert_eq!(reload(&rig).expect(200)["held"], json!({}));
            assert_eq!(rig.process.run(&["subscriptions", "end-held"]).1, "Subscriptions ended: 0.\n");
            rig.settle();
            assert_eq!(rig.hook.ids("/a"), ["match"; 2]);
        }
    }
}

#[test]
fn a_held_subscription_still_ends_with_its_login_or_by_its_client() {
    let rig = Rig::new(&[]);
    let (revoked, leaving) = (rig.agent().in_final(), rig.agent());
    revoked.subscribe(&rig.notes("/revoked"));
    leaving.subscribe(&rig.notes("/leaving"));
    write_catalog(&rig, "");
    reload(&rig).expect(200);
    rig.revoke(&revoked);
    leaving.call("events/unsubscribe", &rig.notes("/leaving"));
    assert_eq!(rig.hook.wait("/revoked", 1)[0].json["error"]["data"]["reason"], "revoked");
    assert_eq!((rig.subscriptions(), end_held(&rig)), (vec![], json!({})));
}

#[test]
fn a_new_filter_finds_events_that_are_older_than_it() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let cursor = agent.cursor(NOTE);
    let emit = |id, author| rig.emit(NOTE, id, json!({ "author": author }));
    emit("old-yes", "me");
    emit("old-no", "you");
    write_catalog(&rig, &format!("{NOTE_TYPE}filters.author = {{}}\n"));
    reload(&rig).expect(200);
    emit("new-yes", "me");
    emit("new-no", "you");
    assert_eq!(
        crate::replay::poll(&agent, &json!({ "cursor": cursor, "arguments": { "author": "me" } })).0,
        ["old-yes", "new-yes"]
    );
}
