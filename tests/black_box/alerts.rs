//! Rookery's own event types.

use crate::fetched::{Api, looked};
use crate::support::*;

const DOWN: &str = "rookery.callback.down";
const RECOVERED: &str = "rookery.callback.recovered";
const GIVEN_UP: &str = "rookery.events.given_up";
const THROTTLED: &str = "rookery.login.throttled";

/// Waits for `count` events of the type, and returns the payloads of all.
#[track_caller]
pub fn alerts(rig: &Rig, name: &str, count: usize) -> Vec<Value> {
    let list = || column(&rig.get(&format!("/api/events?name={name}"))["data"], "eventId");
    let ids = until(name, || Some(list()).filter(|ids| ids.len() >= count));
    ids.iter().map(|id| rig.get(&format!("/api/events/{id}"))["data"].take()).collect()
}

fn pager(rig: &Rig, workspace: &str) -> Agent {
    rig.login(json!({ "scopes": ["rookery:health", "webhooks:write"], "workspace": workspace }))
}

#[test]
fn an_outage_makes_one_event_at_each_end_in_its_workspace_also_across_a_restart() {
    let mut rig = Rig::new(&[QUICK_RETRIES]);
    for (workspace, path) in [("default", "/pager"), ("other", "/stranger")] {
        let pager = pager(&rig, workspace);
        for name in [DOWN, RECOVERED, GIVEN_UP] {
            pager.subscribe(&subscription(name, json!({}), &rig.hook.url(path)));
        }
    }
    let id = rig.login(json!({ "name": "triage" })).subscribe(&rig.notes("/secret-path"));
    rig.hook.on("/secret-path", |_| status(500));
    rig.note("e1");
    rig.hook.wait("/pager", 2);
    rig.restart(Signal::TERM);
    assert_eq!(rig.actor(&id)["health"], "failing");
    rig.note("e2");
    rig.hook.wait("/secret-path", 18);
    rig.hook.on("/secret-path", |_| status(200));
    rig.note("e3");
    let mut posts = rig.hook.wait("/pager", 3);
    posts.sort_by_key(|post| post.json["name"].to_string());
    assert_eq!(Vec::from_iter(posts.iter().map(|post| post.json["name"].clone())), [DOWN, RECOVERED, GIVEN_UP]);
    let data = &posts[0].json["data"];
    assert_eq!([&data["subscription"], &data["login_name"], &data["event"]], [&id, "triage", NOTE]);
    assert!(!data.to_string().contains("secret-path") && rig.hook.posts("/stranger").is_empty());
    assert_eq!(column(&rig.get("/api/events")["data"], "eventId"), ["e3", "e2", "e1"]);
}

#[test]
fn a_pager_that_fails_raises_no_alert() {
    let rig = Rig::new(&[QUICK_RETRIES]);
    let pager = pager(&rig, "default").subscribe(&subscription(DOWN, json!({}), &rig.hook.url("/fail")));
    let id = rig.agent().subscribe(&rig.notes("/fail"));
    rig.hook.on("/fail", |_| status(500));
    rig.note("e1");
    until("both to give up", || (rig.counted("given_up") == 2).then_some(()));
    rig.hook.on("/fail", |_| status(200));
    rig.admin("POST", &format!("/api/subscriptions/{pager}/test"), json!({})).expect(202);
    rig.actor_when(&pager, "health", "healthy");
    rig.note("e2");
    for name in [RECOVERED, GIVEN_UP] {
        assert_eq!(column(&alerts(&rig, name, 1).into(), "subscription"), [&*id], "{name}");
    }
}

#[test]
fn no_default_has_the_scope_and_no_source_can_send_the_types() {
    let rig = Rig::new(&[]);
    rig.agent().fails("events/poll", &json!({ "name": DOWN }), -32012);
    assert_eq!(rig.process.run(&["logins", "create", "plain"]).0, 0);
    let told = [
        rig.get("/api/logins"),
        rig.get("/.well-known/oauth-authorization-server"),
        rig.agent().call("events/list", &json!({})),
    ];
    assert!(told.iter().all(|told| !told.to_string().contains("rookery:health") && !told.to_string().contains(DOWN)));
    assert_eq!(column(&pager(&rig, "default").call("events/list", &json!({}))["events"], "name").len(), 6);
    rig.ingest(&[], json!({ "name": DOWN, "data": {} }).to_string()).refused(422, "Rookery's own");
}

#[test]
fn a_throttled_login_and_a_listener_that_gives_up_are_told_of() {
    let rig = Rig::new(&[]);
    let agent = rig.login(json!({ "wakes_per_hour": 1 }));
    agent.subscribe(&rig.notes("/a"));
    let _listening =
        Listening::start(&rig.process, &[NOTE, "--name", "l", "--exec", "false", "--retry-delays", "none"]);
    rig.many(2, &json!({}));
    assert_eq!(alerts(&rig, THROTTLED, 1)[0]["login"], agent.id);
    assert_eq!(alerts(&rig, GIVEN_UP, 1)[0]["client"], "l");
}

#[test]
fn a_source_that_fails_makes_one_event_at_each_end_also_across_a_restart() {
    let api = Api::start();
    let mut rig = looked(Rig::with_config(&api.source("every = '30ms'"), &[]), "api");
    api.serve("/list", 500, "", "");
    assert_eq!(alerts(&rig, "rookery.source.failing", 1)[0]["source"], "api");
    assert_eq!(rig.get("/api/attention")["data"][0]["things"][0]["name"], "api");
    rig.restart(Signal::KILL);
    api.wait_for_look();
    api.list(&[]);
    assert_eq!(alerts(&rig, "rookery.source.recovered", 1), alerts(&rig, "rookery.source.failing", 1));
}

#[test]
fn an_outage_outlasts_a_skipped_backlog_and_a_suspension_and_gives_up_once() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let id = agent.subscribe(&rig.notes("/a"));
    rig.hook.on("/a", |_| status(410));
    rig.many(3, &json!({}));
    alerts(&rig, DOWN, 1);
    rig.checkpoint();
    rig.admin("POST", &format!("/api/subscriptions/{id}/resume"), json!({ "skip_backlog": true })).expect(200);
    rig.set_scopes(&agent, &["webhooks:write"]);
    until("the concern", || (rig.get("/api/attention")["data"][0]["state"] == "suspended").then_some(()));
    rig.set_scopes(&agent, &SCOPES);
    assert_eq!(rig.actor(&id)["health"], "failing");
    rig.hook.on("/a", |_| status(200));
    rig.note("taken");
    assert_eq!([RECOVERED, DOWN, GIVEN_UP].map(|name| alerts(&rig, name, 1).len()), [1; 3]);
}
