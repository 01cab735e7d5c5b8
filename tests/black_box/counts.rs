//! Backlogs and drops are counted exactly, or said to be lower bounds.

use crate::support::*;

const NO_PROBES: (&str, &str) = ("CALLBACKS__PACE", "1h");

fn registry(rig: &Rig) -> Value {
    rig.get("/debug/actors?limit=1")["registry"].take()
}

fn unsettled(actor: &Value) -> u64 {
    ["in_flight", "retrying", "waiting"].iter().map(|key| actor[key].as_u64().unwrap()).sum()
}

#[track_caller]
fn require_dropped(rig: &Rig, count: u64) {
    until("the drops", || rig.counted("dropped").as_u64().filter(|dropped| *dropped >= count));
    assert_eq!((rig.counted("dropped"), &registry(rig)["deliveries_exact"]), (count.into(), &true.into()));
}

#[test]
fn the_backlog_of_a_lease_that_lapses_while_the_router_is_stopped_is_counted() {
    let mut rig = Rig::new(&[SLOW_RETRY, NO_PROBES, ("LEASES__MIN", "1s")]);
    rig.hook.on("/a", |_| status(503));
    let agent = rig.agent();
    let id = agent.subscribe(&rig.notes("/a"));
    rig.many(700, &json!({}));
    rig.actor_when(&id, "paced", true);
    // No checkpoint need have these.
    rig.many(50, &json!({}));
    let end = agent.call("events/subscribe", &with(&rig.notes("/a"), "/ttlMs", 3000))["refreshBefore"].take();
    rig.process.stop(Signal::KILL);
    until("the lease to end", || (seconds_until(&end) < 0.0).then_some(()));
    rig.start_again();
    require_dropped(&rig, 750);
}

#[test]
fn the_backlog_is_counted_from_the_moment_of_a_start() {
    let mut rig = Rig::new(&[SLOW_RETRY, NO_PROBES]);
    rig.hook.on("/a", |_| status(503));
    let id = rig.agent().subscribe(&rig.notes("/a"));
    rig.many(700, &json!({}));
    rig.actor_when(&id, "paced", true);
    rig.restart(Signal::TERM);
    let registry = registry(&rig);
    assert_eq!((&registry["backlog"], &registry["backlog_exact"]), (&700.into(), &true.into()));
}

#[test]
fn a_replays_backlog_is_counted_in_the_log_when_somebody_asks_and_when_it_ends() {
    let rig = Rig::new(&[SLOW_RETRY, NO_PROBES]);
    let agent = rig.agent();
    let cursor = agent.cursor(NOTE);
    // The index finds more events than match both filters.
    for (topic, number) in [("a", 1), ("a", 2), ("b", 1)] {
        rig.many(3000, &json!({ "topic": topic, "number": number }));
    }
    rig.hook.on("/a", |_| status(503));
    let params = subscription(NOTE, json!({ "topic": "a", "number": 1 }), &rig.hook.url("/a"));
    let id = agent.subscribe(&with(&params, "/cursor", cursor));
    let actor = rig.actor_when(&id, "paced", true);
    assert_eq!((unsettled(&actor), &actor["waiting_exact"]), (3000, &true.into()));
    assert_eq!(rig.get("/debug/actors")["data"][0]["waiting_exact"], false);
    rig.revoke(&agent);
    require_dropped(&rig, 3000);
}

#[test]
fn in_a_wide_outage_a_count_is_exact_or_says_at_least() {
    let rig = Rig::new(&[SLOW_RETRY, NO_PROBES]);
    rig.hook.on("/a", |_| status(503));
    let (agent, topics) = (rig.agent().in_final(), (0..12).map(|number| number.to_string()).collect::<Vec<_>>());
    let subscribe = |topic| agent.subscribe(&subscription(NOTE, json!({ "topic": topic }), &rig.hook.url("/a")));
    let ids: Vec<_> = topics.iter().map(subscribe).collect();
    let everything = json!({ "topic": topics });
    rig.many(400, &everything);
    ids.iter().for_each(|id| drop(rig.actor_when(id, "paced", true)));
    rig.many(1, &everything);
    until("an exact backlog", || {
        Some(registry(&rig)).filter(|all| all["backlog"] == 12 * 401 && all["backlog_exact"] == true)
    });

    // More matches than routing counts between two checkpoints.
    rig.many(5000, &everything);
    rig.checkpoint();
    let backlog = until("a lower bound", || Some(registry(&rig)).filter(|all| all["backlog_exact"] == false));
    assert!((12 * 401..12 * 5401).contains(&backlog["backlog"].as_u64().unwrap()), "{backlog}");
    assert!(rig.admin("GET", "/metrics", Value::Null).text.contains("rookery_backlog_exact 0\n"));
    for listed in rig.get("/debug/actors")["data"].as_array().unwrap() {
        assert!(listed["waiting_exact"] == false && unsettled(listed) < 5401, "{listed}");
    }
    let asked = rig.actor(&ids[0]);
    assert_eq!((unsettled(&asked), &asked["waiting_exact"]), (5401, &true.into()));
    rig.revoke(&agent);
    require_dropped(&rig, 12 * 5401);
}

#[test]
fn a_backlog_too_long_to_count_is_shown_as_a_lower_bound() {
    let rig = Rig::new(&[SLOW_RETRY, NO_PROBES]);
    let agent = rig.agent();
    let cursor = agent.cursor(NOTE);
    (0..6).for_each(|_| drop(rig.many(9000, &json!({}))));
    rig.hook.on("/a", |_| status(503));
    let id = agent.subscribe(&with(&rig.notes("/a"), "/cursor", cursor));
    rig.hook.wait("/a", 100);
    let (_, shown) = rig.process.run(&["subscriptions", "show", &id]);
    assert!(shown.contains("at least 50000"), "{shown}");
    let signed_in = http::post_form(&rig.url("/dashboard/sign-in"), &[], &[("key", ADMIN_KEY)]);
    let page = |path: &str| http::send("GET", &rig.url(path), &[("cookie", &signed_in.cookie())], "").text;
    assert!(page(&format!("/dashboard/webhooks/{id}")).contains("at least 50000 waiting"));
    until("the overview", || page("/dashboard").contains("at least 10").then_some(()));

    rig.admin("DELETE", &format!("/api/subscriptions/{id}"), Value::Null).expect(204);
    until("the count", || (registry(&rig)["deliveries_exact"] == false).then_some(()));
    assert!((50_100..54_000).contains(&rig.counted("dropped").as_u64().unwrap()));
}
