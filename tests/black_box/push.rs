use crate::support::*;

const STREAM: &str = "events/stream";

fn open_streams(rig: &Rig) -> Value {
    rig.get("/debug/actors")["streams"].take()
}

#[test]
fn r5_a_stream_replays_then_follows_and_beats_with_its_cursor() {
    let rig = Rig::new(&[]);
    let agent = rig.login(json!({ "scopes": ["notes:read"] }));
    let cursor = agent.cursor(NOTE);
    let mut expected = rig.many(300, &json!({ "topic": "a" }));
    let mut stream = agent
        .stream(STREAM, &json!({ "name": NOTE, "arguments": { "topic": "a" }, "cursor": cursor, "heartbeatMs": 1 }));
    let meta = json!({ "io.modelcontextprotocol/subscriptionId": 7 });
    let active = json!({ "cursor": cursor, "truncated": false, "heartbeatMs": 1000, "_meta": meta });
    assert_eq!(
        stream.next().unwrap(),
        json!({ "jsonrpc": "2.0", "method": "notifications/events/active", "params": active })
    );
    expected.extend(rig.many(5, &json!({ "topic": "a" })));
    rig.many(5, &json!({ "topic": "b" }));

    let events: Vec<_> = stream
        .by_ref()
        .filter(|message| message["method"] == "notifications/events/event")
        .take(305)
        .map(|mut message| message["params"].take())
        .collect();
    assert_eq!((column(&json!(events), "eventId"), &events[0]["_meta"]), (expected.clone(), &meta));
    assert_eq!(
        crate::replay::poll(&agent, &json!({ "cursor": events[299]["cursor"], "arguments": { "topic": "a" } })).0,
        expected[300..]
    );
    let now = agent.cursor(NOTE);
    assert_eq!(
        stream.find(|message| message["params"]["cursor"] == now).unwrap()["method"],
        "notifications/events/heartbeat"
    );
}

#[test]
fn pretty_printed_json_is_one_unbroken_frame() {
    let rig = Rig::new(&[]);
    let mut stream = rig.agent().on("2025-06-18").stream(STREAM, &json!({ "name": "sms.received" }));
    assert_eq!(stream.next().unwrap()["params"]["heartbeatMs"], 30_000);
    rig.ingest(&[], "{\"name\":\"sms.received\",\"data\":{\r\n\"z\": 1.0,\r\n\r\n\"text\": \"a\\nb\"\r}}").expect(202);
    assert!(stream.0.next().unwrap().contains(r#""data":{  "z": 1.0,    "text": "a\nb" },"cursor":null"#));
}

#[test]
fn streams_are_limited_shown_and_freed() {
    let rig = Rig::new(&[("LIMITS__STREAMS_PER_LOGIN", "2")]);
    let (agent, params) = (rig.agent().in_final(), json!({ "name": NOTE, "arguments": { "topic": "a" } }));
    agent.fails(STREAM, &json!({ "name": "nope" }), -32023);
    agent.fails(STREAM, &with(&params, "/arguments/nope", 1), -32602);
    let streams = [agent.stream(STREAM, &params), agent.stream(STREAM, &params)];
    assert_eq!(agent.fails(STREAM, &params, -32025)["data"], json!({ "limit": "streams", "max": 2 }));
    assert_eq!(
        (column(&open_streams(&rig), "login"), &open_streams(&rig)[0]["arguments"]),
        (vec![agent.id.clone(); 2], &params["arguments"])
    );
    rig.agent().stream(STREAM, &params);
    drop(streams);
    until("the streams to go", || (open_streams(&rig) == json!([])).then_some(()));
    agent.stream(STREAM, &params);
}

#[test]
fn losing_access_ends_a_stream() {
    let rig = Rig::new(&[]);
    let (narrowed, revoked) = (rig.agent().in_final(), rig.agent());
    let streams = [&narrowed, &revoked].map(|agent| agent.stream(STREAM, &json!({ "name": NOTE })));
    let listening = revoked.stream("subscriptions/listen", &json!({ "notifications": {} }));
    rig.set_scopes(&narrowed, &[]);
    rig.revoke(&revoked);
    rig.note("after");
    for (stream, code) in streams.into_iter().zip([-32024, -32012]) {
        let [_, terminated, last] = &stream.collect::<Vec<_>>()[..] else { panic!("three messages") };
        assert_eq!(
            (&terminated["method"], &terminated["params"]["error"]["code"]),
            (&json!("notifications/events/terminated"), &json!(code))
        );
        assert_eq!(
            last["result"],
            json!({ "resultType": "complete", "_meta": { "io.modelcontextprotocol/subscriptionId": 7 } })
        );
    }
    assert_eq!(listening.count(), 2);
}

#[test]
fn a_slow_reader_falls_behind_in_the_log_and_misses_nothing() {
    let rig = Rig::new(&[]);
    let stream = rig.agent().stream(STREAM, &json!({ "name": NOTE }));
    let expected: Vec<_> = (0..4).flat_map(|_| rig.many(100, &json!({ "text": "x".repeat(100_000) }))).collect();
    rig.checkpoint();
    assert!(
        open_streams(&rig)[0]["position"].as_u64().unwrap() < 300,
        "the router read ahead of what the socket takes"
    );
    assert_eq!(
        stream
            .filter_map(|message| message["params"]["eventId"].as_str().map(String::from))
            .take(400)
            .collect::<Vec<_>>(),
        expected
    );
}

#[test]
fn a_reader_that_retention_overtakes_is_told_of_the_gap() {
    let rig = Rig::new(&[("STORAGE__RETENTION", "1s"), QUICK_RETRIES]);
    let mut stream = rig.agent().stream(STREAM, &json!({ "name": NOTE }));
    (0..3).for_each(|_| drop(rig.many(100, &json!({ "text": "x".repeat(100_000) }))));
    until("retention", || (rig.get("/debug/actors")["registry"]["trimmed"] == 300).then_some(()));
    assert_eq!(
        stream.find(|message| message["params"]["truncated"] == true).unwrap()["method"],
        "notifications/events/active"
    );
    rig.note("after");
    assert_eq!(stream.next().unwrap()["params"]["eventId"], "after");
}
