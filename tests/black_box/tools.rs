use crate::support::*;

#[track_caller]
pub fn complaint(result: &Value) -> &str {
    assert_eq!(result["isError"], true, "{result}");
    result["content"][0]["text"].as_str().unwrap()
}

#[test]
fn the_tools_are_read_only_and_follow_the_scopes() {
    let rig = Rig::new(&[]);
    let tools = rig.agent().call("tools/list", &json!({}))["tools"].take();
    assert_eq!(column(&tools, "name"), ["events_recent", "events_get", "events_types", "amb_get"]);
    assert!(tools.as_array().unwrap().iter().all(|tool| tool["annotations"]["readOnlyHint"] == true));
    let reader = rig.login(json!({ "scopes": ["sms:read"] }));
    assert_eq!(
        column(&reader.call("tools/list", &json!({}))["tools"], "name"),
        ["events_recent", "events_get", "events_types"]
    );
    assert_eq!(column(&reader.tool("events_types", json!({}))["structuredContent"]["types"], "name"), ["sms.received"]);
    reader.fails("tools/call", &json!({ "name": "nope" }), -32602);

    rig.emit("amb.received", "e1", json!({ "message": { "id": "m1" } }));
    for stranger in [&reader, &rig.login(json!({ "workspace": "other" }))] {
        assert!(complaint(&stranger.tool("events_get", json!({ "eventId": "e1" }))).contains("No event"));
        complaint(&stranger.tool("amb_get", json!({ "message_id": "m1" })));
        assert_eq!(stranger.tool("events_recent", json!({}))["structuredContent"], json!({ "events": [] }));
    }
    assert!(complaint(&reader.tool("events_recent", json!({ "name": "amb.received" }))).contains("amb:read"));
}

#[test]
fn recent_events_come_newest_first() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    for (name, id, topic) in
        [(NOTE, "1", "a"), (NOTE, "2", "a"), ("sms.received", "3", "a"), (NOTE, "4", "b"), (NOTE, "5", "a")]
    {
        rig.emit(name, id, json!({ "topic": topic }));
    }
    let recent = |input| column(&agent.tool("events_recent", input)["structuredContent"]["events"], "eventId").concat();
    assert_eq!(recent(json!({ "name": NOTE, "arguments": { "topic": "a" }, "limit": 2 })), "52");
    assert_eq!([recent(json!({ "name": "sms.received" })), recent(json!({ "limit": 4 }))], ["3", "5432"]);
    assert!(complaint(&agent.tool("events_recent", json!({ "arguments": { "nope": 1 } }))).contains("no filter"));
}

#[test]
fn the_whole_payload_can_be_fetched_where_the_webhook_was_cut_or_too_large() {
    let rig = Rig::new(&[]);
    let (agent, text) = (rig.agent(), "é".repeat(200_000));
    let message = json!({ "message": { "id": "m1", "content": { "body": text } } });
    rig.emit("amb.received", "same", message.clone());
    rig.emit("amb.received", "other", json!({ "message": { "id": "m2" } }));
    assert_eq!(rig.emit(NOTE, "same", json!({ "text": text })), "too_large");
    let made = rig.many(1, &json!({ "made": true })).remove(0);

    let fetched = agent.tool("amb_get", json!({ "message_id": "m1" }));
    assert_eq!(fetched["structuredContent"]["data"], message);
    assert_eq!(
        serde_json::from_str::<Value>(fetched["content"][0]["text"].as_str().unwrap()).unwrap(),
        fetched["structuredContent"]
    );
    assert!(complaint(&agent.tool("events_get", json!({ "eventId": "same" }))).contains("amb.received, note.added"));
    assert_eq!(
        agent.tool("events_get", json!({ "eventId": "same", "name": NOTE }))["structuredContent"]["data"]["text"],
        text
    );
    assert_eq!(
        agent.tool("events_get", json!({ "eventId": made }))["structuredContent"]["data"],
        json!({ "made": true })
    );
}
