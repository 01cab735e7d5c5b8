//! What is known of delivery that is over.

use crate::support::*;

/// Each delivery's login and status, in the order of the logins.
pub fn outcomes(trace: &Value) -> Vec<String> {
    let [logins, statuses] = ["login_name", "status"].map(|key| column(&trace["deliveries"], key));
    let mut all: Vec<_> = logins.iter().zip(statuses).map(|(login, status)| format!("{login} {status}")).collect();
    all.sort();
    all
}

#[test]
fn what_waited_for_a_webhook_is_dropped_with_the_reason_and_the_name_after_a_restart_too() {
    let mut rig = Rig::new(&[]);
    let names = ["anew", "deleted", "resumed", "revoked", "skipped"];
    let agents = names.map(|name| rig.login(json!({ "name": name })));
    let ids = agents.each_ref().map(|agent| agent.subscribe(&rig.notes("/a")));
    let elsewhere = agents[0].subscribe(&with(&rig.notes("/b"), "/arguments/topic", "other"));
    rig.note("sent");
    until("the deliveries", || {
        (column(&rig.get("/api/events/sent")["deliveries"], "status") == ["delivered"; 5]).then_some(())
    });
    let act =
        |id: &str, action, body| rig.admin("POST", &format!("/api/subscriptions/{id}/{action}"), body).expect(200);
    ids.iter().for_each(|id| drop(act(id, "pause", json!({}))));
    rig.note("waiting");
    for id in [&ids[0], &ids[1], &elsewhere] {
        rig.admin("DELETE", &format!("/api/subscriptions/{id}"), Value::Null).expect(204);
    }
    agents[0].subscribe(&rig.notes("/a"));
    rig.set_scopes(&agents[2], &["webhooks:write"]);
    rig.set_scopes(&agents[2], &SCOPES);
    rig.revoke(&agents[3]);
    act(&ids[4], "resume", json!({ "skip_backlog": true }));
    rig.restart(Signal::KILL);

    let trace = rig.get("/api/events/waiting");
    assert_eq!(
        outcomes(&trace),
        ["anew dropped", "deleted dropped", "resumed dropped", "revoked dropped", "skipped skipped"]
    );
    assert!(column(&trace["deliveries"], "detail").contains(&"An operator deleted it.".into()));
    assert!(rig.actor(&ids[3])["detail"].as_str().unwrap().contains("revoked"));
    assert_eq!(outcomes(&rig.get("/api/events/sent")), names.map(|name| format!("{name} delivered")));
    assert_eq!(column(&rig.get("/api/ended-subscriptions?search=ANEW")["data"], "id").len(), 2);
    assert_eq!(column(&rig.get("/api/ended-subscriptions?search=topic%20=%20%22other%22")["data"], "id"), [elsewhere]);
}

#[test]
fn an_ending_is_forgotten_with_its_events() {
    let rig = Rig::new(&[("STORAGE__RETENTION", "3s"), QUICK_RETRIES]);
    let id = rig.agent().subscribe(&rig.notes("/a"));
    rig.admin("DELETE", &format!("/api/subscriptions/{id}"), Value::Null).expect(204);
    until("the sweep", || (rig.get("/api/ended-subscriptions")["data"] == json!([])).then_some(()));
}

#[test]
fn a_trace_keeps_its_listeners_and_its_matches_when_they_end_or_the_filters_change() {
    let rig = Rig::new(&[]);
    let webhook = rig.agent().subscribe(&with(&rig.notes("/a"), "/arguments/topic", "b"));
    let mut listening = Listening::start(&rig.process, &[NOTE, "topic=a", "--name", "l"]);
    rig.emit(NOTE, "taken", json!({ "topic": "a", "other": "b" }));
    until("the hand-over", || (rig.get("/api/events/taken")["listeners"][0]["status"] == "delivered").then_some(()));
    listening.stop(Signal::TERM);
    rig.emit(NOTE, "left", json!({ "topic": "a", "other": "a" }));
    rig.settle();
    let changed = NOTE_TYPE.replace("filters.topic = {}", "filters.topic.field = '/other'");
    std::fs::write(rig.process.path("config.toml"), format!("{SHIPPED}{changed}")).unwrap();
    rig.admin("POST", "/api/catalog/reload", Value::Null).expect(200);
    rig.admin("DELETE", "/api/listeners/l", Value::Null).expect(204);

    let taken = rig.get(&format!("/api/events/taken?subscription={webhook}"));
    assert_eq!((&taken["deliveries"], &taken["explanation"]["reason"]), (&json!([]), &json!("filter")));
    assert_eq!(column(&taken["listeners"], "status"), ["delivered"]);
    let left = rig.get("/api/events/left")["listeners"][0].take();
    assert_eq!([&left["status"], &left["detail"]], ["dropped", "An operator deleted it."]);
}
