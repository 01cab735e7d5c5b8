//! What is wrong just now, and mistakes that are taken with a warning.

use crate::support::*;

/// Each as `state subject count`.
fn concerns(rig: &Rig, key: &str) -> Vec<String> {
    let all = http::call("GET", &rig.url("/api/attention"), key, &Value::Null).expect(200)["data"].take();
    let line = |one: &Value| format!("{} {} {}", one["state"], one["subject"], one["count"]).replace('"', "");
    all.as_array().unwrap().iter().map(line).collect()
}

#[test]
fn a_callback_that_declines_is_failing_after_a_restart_too_and_gets_its_events_again_once() {
    let mut rig = Rig::new(&[]);
    let id = rig.agent().subscribe(&rig.notes("/a"));
    rig.hook.on("/a", |_| status(410));
    rig.many(3, &json!({}));
    rig.hook.wait("/a", 3);
    rig.restart(Signal::TERM);
    assert_eq!(rig.actor_when(&id, "health", "failing")["declining"], true);
    assert!(rig.process.run(&["attention"]).1.contains(&format!("on note.added ({id})")));

    let act = |action, body| rig.admin("POST", &format!("/api/subscriptions/{id}/{action}"), body);
    act("pause", json!({})).expect(200);
    assert_eq!([(); 2].map(|()| act("redeliver", json!({ "since": "1h" })).expect(202)["count"].take()), [3, 0]);
    rig.hook.on("/a", |_| status(200));
    act("resume", json!({})).expect(200);
    rig.actor_when(&id, "health", "healthy");
    assert_eq!((rig.hook.wait("/a", 6).len(), concerns(&rig, ADMIN_KEY).len()), (6, 0));
}

#[test]
fn an_operator_is_told_of_the_own_workspace_alone() {
    let rig = Rig::new(&[SLOW_RETRY]);
    let key =
        |workspace| rig.admin("POST", "/api/operator-keys", json!({ "name": "o", "workspace": workspace })).expect(201);
    let [own, other] = ["default", "other"].map(|workspace| key(workspace)["key"].as_str().unwrap().to_owned());
    let failing = rig.agent().subscribe(&rig.notes("/fail"));
    let paused = rig.login(json!({ "workspace": "other" })).subscribe(&rig.notes("/a"));
    rig.admin("POST", &format!("/api/subscriptions/{paused}/pause"), json!({})).expect(200);
    let _listening =
        Listening::start(&rig.process, &[NOTE, "--name", "l", "--exec", "false", "--retry-delays", "none"]);
    rig.hook.on("/fail", |_| status(500));
    rig.note("e1");
    for id in ["r1", "r2"] {
        rig.ingest(&[], json!({ "name": NOTE, "id": id, "data": 1 }).to_string()).expect(422);
    }
    rig.actor_when(&failing, "health", "failing");
    rig.listener_when("l", "given_up", 1);
    assert_eq!(concerns(&rig, &own), ["failing webhooks 1", "failing listeners 1", "refused events 2"]);
    assert_eq!(concerns(&rig, &other), ["paused webhooks 1"]);
    let noisy = rig.source_key("other");
    for number in 0..200 {
        http::call(
            "POST",
            &rig.url("/ingest"),
            &noisy,
            &json!({ "name": NOTE, "id": format!("n{number}"), "data": 1 }),
        )
        .expect(422);
    }
    let listeners = |health| column(&rig.get(&format!("/api/listeners?health={health}"))["data"], "name");
    assert_eq!([listeners("failing"), listeners("healthy")], [vec!["l"], vec![]]);
    let refused = rig.get("/api/refusals?search=r2")["data"].take();
    assert_eq!(["eventId", "name", "workspace"].map(|key| column(&refused, key)), [["r2"], [NOTE], ["default"]]);
}

#[test]
fn an_unknown_scope_or_pin_is_taken_with_a_warning_that_names_the_nearest() {
    let rig = Rig::new(&[]);
    let (code, said) = rig.process.run(&["logins", "create", "a", "--scopes", "note:read"]);
    assert!(code == 0 && said.contains(r#"The nearest is "notes:read""#) && said.contains("gets no events"), "{said}");
    let path = format!("/api/logins/{}", rig.agent().id);
    let changed = rig.admin("PATCH", &path, json!({ "only": { "topik": ["a"] } })).expect(200);
    assert!(changed["warnings"][0].as_str().unwrap().contains(r#"The nearest is "topic""#));
    assert_eq!(rig.admin("PATCH", &path, json!({ "only": {} })).expect(200)["warnings"], json!([]));
}
