//! Callbacks that hang or are down, beside healthy ones on the same host.

use crate::support::*;

const FEW_SOCKETS: [(&str, &str); 2] = [("CALLBACKS__TIMEOUT", "10m"), ("LIMITS__CALLBACK_CONNECTIONS", "16")];

/// Subscribes to every note, `count` times over, at `/hang`.
fn subscribe_many(rig: &Rig, count: usize) -> Value {
    let (agent, topics) = (rig.agent().in_final(), (0..count).map(|number| number.to_string()).collect::<Vec<_>>());
    for topic in &topics {
        agent.subscribe(&subscription(NOTE, json!({ "topic": topic }), &rig.hook.url("/hang")));
    }
    json!({ "topic": topics })
}

#[test]
fn new_callbacks_that_hang_leave_sockets_for_a_proven_one() {
    let rig = Rig::new(&FEW_SOCKETS);
    rig.agent().subscribe(&rig.notes("/healthy"));
    rig.note("proof");
    rig.settle();
    rig.hook.on("/hang", |_| hang());
    let everything = subscribe_many(&rig, 40);
    rig.many(10, &everything);
    rig.hook.wait("/hang", 12);
    rig.hook.wait_for_all("/healthy", &rig.many(500, &everything));
    assert_eq!(rig.hook.posts("/hang").len(), 12);
}

#[test]
fn a_new_subscriptions_first_events_do_not_queue_behind_those_that_hang() {
    let rig = Rig::new(&FEW_SOCKETS);
    rig.hook.on("/hang", |_| hang());
    let everything = subscribe_many(&rig, 4);
    rig.many(10, &everything);
    rig.hook.wait("/hang", 4);
    rig.agent().subscribe(&rig.notes("/healthy"));
    rig.hook.wait_for_all("/healthy", &rig.many(10, &everything));
}

#[test]
fn callbacks_that_begin_to_hang_with_full_windows_leave_sockets_for_the_others() {
    let rig = Rig::new(&FEW_SOCKETS);
    let everything = subscribe_many(&rig, 6);
    rig.many(1, &everything);
    rig.settle();
    rig.hook.on("/hang", |_| hang());
    rig.many(10, &everything);
    rig.hook.wait("/hang", 12);
    rig.agent().subscribe(&rig.notes("/healthy"));
    rig.hook.wait_for_all("/healthy", &rig.many(10, &everything));
}

#[test]
fn large_events_for_callbacks_that_hang_stay_out_of_memory_and_keep_none_from_the_others() {
    const HANGING: usize = 300;
    let rig =
        Rig::new(&[("CALLBACKS__TIMEOUT", "10m"), ("LIMITS__CALLBACK_CONNECTIONS", "800"), ("STORAGE__CACHE", "2MiB")]);
    let text = "x".repeat(250_000);
    // Each gets an event of its own, once while nothing takes them and once while all hang.
    let emit_to_each =
        || (0..HANGING).for_each(|topic| _ = rig.many(1, &json!({ "topic": topic.to_string(), "text": text })));
    emit_to_each();
    rig.hook.on("/hang", |_| hang());
    subscribe_many(&rig, HANGING);
    let before = rig.process.resident_bytes();
    emit_to_each();
    until("an attempt at each", || (rig.hook.ids("/hang").len() == HANGING).then_some(()));
    let each = rig.process.resident_bytes().saturating_sub(before) / HANGING;
    assert!(each < text.len() * 3 / 4, "{each} bytes for each attempt");

    rig.agent().subscribe(&rig.notes("/healthy"));
    rig.hook.wait_for_all("/healthy", &rig.many(1, &json!({ "text": text })));
}

#[test]
fn a_large_event_arrives_whole_and_signed_also_when_its_pieces_come_from_the_disk() {
    let settings = [("CALLBACKS__TIMEOUT", "2s"), ("CALLBACKS__RETRY_DELAYS", "10ms"), ("STORAGE__CACHE", "256KiB")];
    let rig = Rig::new(&settings);
    rig.hook.on("/a", |post| if post.repeat == 0 { hang() } else { status(200) });
    rig.agent().subscribe(&rig.notes("/a"));
    let data = json!({ "text": (0..24_000).map(|number| format!("{number}🦉")).collect::<String>() });
    rig.many(1, &data);
    for post in rig.hook.wait("/a", 2) {
        assert_eq!((&post.json["data"], post.signers()), (&data, vec![1]));
    }
}

/// Two subscriptions whose callbacks are down, with a backlog that routing only counts. Returns their ids, and the events'.
fn stuck(rig: &Rig) -> ([String; 2], Vec<String>) {
    let ids = ["/a", "/b"].map(|path| {
        rig.hook.on(path, |_| status(503));
        rig.agent().subscribe(&rig.notes(path))
    });
    let mut events = rig.many(500, &json!({}));
    for round in 0..3 {
        let is_counted = |actor: Value| {
            let [in_flight, retrying, waiting] =
                ["in_flight", "retrying", "waiting"].map(|key| actor[key].as_u64().unwrap());
            retrying >= 100 && in_flight + retrying + waiting == 500 + 10 * round
        };
        until("a count of every event", || ids.iter().all(|id| is_counted(rig.actor(id))).then_some(()));
        events.extend(rig.many(10, &json!({})));
    }
    (ids, events)
}

#[test]
fn a_subscription_that_was_stuck_gets_each_event_once_and_one_that_ends_counts_each_as_dropped() {
    let rig = Rig::new(&[SLOW_RETRY]);
    let ([mended, ended], mut events) = stuck(&rig);
    until("routing", || {
        Some(rig.get("/debug/actors")).filter(|all| all["registry"]["routed"] == all["registry"]["head"])
    });
    rig.admin("DELETE", &format!("/api/subscriptions/{ended}"), Value::Null).expect(204);
    until("the drops", || (rig.counted("dropped") == 530).then_some(()));

    rig.hook.on("/a", |_| status(200));
    rig.admin("POST", &format!("/api/subscriptions/{mended}/retry"), Value::Null).expect(202);
    for _ in 0..3 {
        events.extend(rig.many(1, &json!({})));
        rig.hook.wait_for_all("/a", &events);
        rig.checkpoint();
    }
    rig.actor_when(&mended, "retrying", 0);
    assert_eq!([rig.counted("delivered"), rig.counted("expired")], [533, 0]);
}

#[test]
fn a_subscription_that_is_stuck_loses_nothing_in_a_restart() {
    for signal in [Signal::KILL, Signal::TERM] {
        let mut rig = Rig::new(&[SLOW_RETRY]);
        let ([id, _], events) = stuck(&rig);
        rig.hook.on("/a", |_| status(200));
        rig.restart(signal);
        rig.admin("POST", &format!("/api/subscriptions/{id}/retry"), Value::Null).expect(202);
        rig.hook.wait_for_all("/a", &events);
    }
}
