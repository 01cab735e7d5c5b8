use crate::support::*;

#[test]
fn c1_the_list_has_the_types_that_the_login_may_read() {
    let rig = Rig::new(&[]);
    let events =
        rig.login(json!({ "scopes": ["sms:read", "notes:read"] })).call("events/list", &json!({}))["events"].take();
    assert_eq!(column(&events, "name"), ["sms.received", NOTE]);
    assert_eq!(column(&events, "delivery"), [r#"["webhook","push"]"#, r#"["webhook","push","poll"]"#]);
    let properties =
        json!({ "topic": { "type": "string" }, "number": { "type": "number" }, "tag": { "type": "string" } });
    assert_eq!(
        events[1]["inputSchema"],
        json!({ "type": "object", "properties": properties, "additionalProperties": false })
    );
    assert_eq!(events[1]["payloadSchema"], json!({ "type": "object" }));
}

#[test]
fn c1_a_long_catalog_is_paged() {
    let config: String =
        (0..250).map(|number| format!("[[events]]\nname = 't{number}'\nscope = 'notes:read'\n")).collect();
    let rig = Rig::with_config(&config, &[]);
    let agent = rig.agent();
    let next =
        |page: &Value| page.get("nextCursor").map(|cursor| agent.call("events/list", &json!({ "cursor": cursor })));
    let pages: Vec<_> = std::iter::successors(Some(agent.call("events/list", &json!({}))), next)
        .map(|page| column(&page["events"], "name"))
        .collect();
    assert_eq!((pages.len(), pages.concat()), (3, (0..250).map(|number| format!("t{number}")).collect()));
    agent.fails("events/list", &json!({ "cursor": "nope" }), -32602);
}

#[test]
fn c2_every_given_filter_must_hold_and_nothing_crosses_workspaces() {
    let rig = Rig::new(&[]);
    let cases = [
        (json!({}), "array big both missing near null other"),
        (json!({ "topic": "a" }), "both near"),
        (json!({ "topic": "a", "number": 1 }), "both"),
        (json!({ "tag": "x" }), "array"),
        (json!({ "number": 9_007_199_254_740_993_u64 }), "big"),
    ];
    let agent = rig.agent();
    for (index, (arguments, _)) in cases.iter().enumerate() {
        agent.subscribe(&subscription(NOTE, arguments.clone(), &rig.hook.url(&format!("/{index}"))));
    }
    rig.login(json!({ "workspace": "other" })).subscribe(&rig.notes("/other"));
    rig.emit(NOTE, "both", json!({ "topic": "a", "number": 1.0 }));
    rig.emit(NOTE, "other", json!({ "topic": "b", "number": 1 }));
    rig.emit(NOTE, "array", json!({ "meta": { "tags": ["y", "x", "x"] } }));
    rig.emit(NOTE, "null", json!({ "topic": null, "meta": null }));
    rig.emit(NOTE, "missing", json!({}));
    rig.emit(NOTE, "big", json!({ "number": 9_007_199_254_740_993_u64 }));
    rig.emit(NOTE, "near", json!({ "topic": "a", "number": 9_007_199_254_740_992_u64 }));
    rig.emit("sms.received", "sms", json!({}));
    rig.settle();
    for (index, (arguments, expected)) in cases.iter().enumerate() {
        assert_eq!(rig.hook.ids(&format!("/{index}")).join(" "), *expected, "{arguments}");
    }
    assert!(rig.hook.posts("/other").is_empty());
}

#[test]
fn c3_the_shipped_catalog_has_the_five_samples() {
    let rig = Rig::with_config(SHIPPED, &[]);
    let keys = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ");
    let describe = |kind: &Value| {
        assert!(
            kind["description"].is_string()
                && kind["delivery"] == json!(["webhook", "push"])
                && keys(&kind["payloadSchema"]) == "properties type",
            "{kind}"
        );
        format!(
            "{} {} [{}] {}",
            kind["name"],
            kind["scope"],
            keys(&kind["inputSchema"]["properties"]),
            keys(&kind["payloadSchema"]["properties"])
        )
        .replace('"', "")
    };
    assert_eq!(
        rig.get("/api/catalog")["data"].as_array().unwrap().iter().map(describe).collect::<Vec<_>>(),
        [
            "email_mailbox.message_received mailbox:read [automatic mailbox_id thread_id] attachment_count extracted_text from mailbox_id message_id subject thread_id to",
            "email.delivered emails:read [broadcast_id] broadcast_id email_id recipient recipient_id",
            "sms.received sms:read [to] from sms_id text to",
            "whatsapp.received whatsapp:read [] from text to whatsapp_id",
            "amb.received amb:read [] body_truncated message",
        ]
    );
}

#[test]
fn a_cut_payload_fits_the_schema_that_clients_are_given() {
    let closed = r#"truncate = { field = "/text", flag = "is_cut" }
payload_schema = { type = "object", properties = { text = { type = "string" } }, additionalProperties = false }"#;
    let rig = Rig::with_config(&format!("[[events]]\nname = '{NOTE}'\nscope = 'notes:read'\n{closed}"), &[]);
    let agent = rig.agent();
    agent.subscribe(&rig.notes("/a"));
    rig.emit(NOTE, "e1", json!({ "text": "x".repeat(300_000) }));
    let (list, posts) = (agent.call("events/list", &json!({})), rig.hook.wait("/a", 1));
    assert!(posts[0].json["data"]["is_cut"] == true);
    assert!(jsonschema::is_valid(&list["events"][0]["payloadSchema"], &posts[0].json["data"]));
}
