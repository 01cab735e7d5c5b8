//! Changes to the catalog, while the router runs and while it is stopped.

use crate::support::*;

fn write_catalog(rig: &Rig, notes: &str) {
    std::fs::write(rig.process.path("config.toml"), format!("{SHIPPED}{notes}")).unwrap();
}

fn reload(rig: &Rig) -> Reply {
    rig.admin("POST", "/api/catalog/reload", Value::Null)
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
    until("the complaint", || rig.process.log().contains("the old catalog stays").then_some(()));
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
fn a_removed_filter_ends_the_subscriptions_and_streams_that_use_it() {
    let rig = Rig::new(&[]);
    let agent = rig.agent().in_final();
    let kept = agent.subscribe(&with(&rig.notes("/kept"), "/arguments/tag", "x"));
    agent.subscribe(&with(&rig.notes("/ended"), "/arguments/topic", "a"));
    let mut stream = agent.stream("events/stream", &json!({ "name": NOTE, "arguments": { "topic": "a" } }));
    write_catalog(&rig, &NOTE_TYPE.replace("filters.topic", "filters.author"));
    assert_eq!(reload(&rig).expect(200)["changed"], true);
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
fn a_removed_type_ends_its_subscriptions_on_a_reload_and_on_a_start() {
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
        let terminated = &rig.hook.wait("/final", 1)[0].json;
        assert_eq!(
            (&terminated["type"], &terminated["error"]["code"], &terminated["error"]["data"]),
            (&json!("terminated"), &json!(-32023), &json!({ "kind": "event" }))
        );
        assert!(rig.subscriptions().is_empty() && rig.hook.posts("/draft").is_empty());
    }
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
