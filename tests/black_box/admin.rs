use crate::support::*;

#[test]
fn a_key_works_only_on_the_routes_of_its_kind() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    for path in
        ["/api/logins", "/api/source-keys", "/api/subscriptions", "/debug/actors", "/debug/actors/sub_1", "/metrics"]
    {
        for key in ["", &agent.key, &rig.source] {
            http::call("GET", &rig.url(path), key, &Value::Null).refused(401, "admin key");
        }
    }
    for key in [ADMIN_KEY, &agent.key] {
        http::call("POST", &rig.url("/ingest"), key, &json!({ "name": NOTE, "data": {} })).refused(401, "source key");
    }
    for path in ["/healthz", "/readyz", "/openapi.json"] {
        http::send("GET", &rig.url(path), &[], "").expect(200);
    }
    rig.admin("GET", "/nope", Value::Null).refused(404, "no route");
    rig.admin("PUT", "/api/logins", json!({})).refused(405, "PUT");
}

#[test]
fn logins_and_source_keys_are_made_listed_and_ended() {
    let rig = Rig::new(&[]);
    let (first, other) = (rig.agent(), rig.login(json!({ "name": "b", "workspace": "other", "scopes": ["a"] })));
    assert_eq!(column(&rig.get("/api/logins")["data"], "workspace").len(), 2);
    let listed = rig.get("/api/logins?workspace=other")["data"].take();
    assert_eq!(
        (column(&listed, "id"), column(&listed, "organization")),
        (vec![other.id.clone()], vec!["other".into()])
    );
    assert_eq!(
        rig.admin("PATCH", &format!("/api/logins/{}", other.id), json!({ "scopes": ["x"] })).expect(200)["scopes"],
        json!(["x"])
    );
    rig.revoke(&other);
    assert_eq!(column(&rig.get("/api/logins")["data"], "id"), [first.id]);
    rig.admin("DELETE", &format!("/api/logins/{}", other.id), Value::Null).refused(404, "no login");

    rig.admin("POST", "/api/logins", json!({ "name": "a" })).refused(422, "scopes");
    rig.admin("POST", "/api/logins", json!({ "name": "a", "scopes": ["a b"] })).refused(422, "not a scope");
    rig.admin("POST", "/api/logins", json!({ "name": "a", "scopes": [], "worksapce": "b" })).refused(422, "worksapce");
    rig.admin("POST", "/api/logins", json!({ "name": "a", "scopes": [], "workspace": "*" })).refused(422, "workspace");

    let id = column(&rig.get("/api/source-keys")["data"], "id").remove(0);
    rig.admin("DELETE", &format!("/api/logins/{id}"), Value::Null).refused(404, "no login");
    rig.note("still-works");
    rig.admin("DELETE", &format!("/api/source-keys/{id}"), Value::Null).expect(204);
    rig.ingest(&[], "{}").refused(401, "source key");
}

#[test]
fn subscriptions_are_listed_by_filter_and_page() {
    let rig = Rig::new(&[]);
    let (agent, other) = (rig.agent().on("2025-11-25"), rig.login(json!({ "workspace": "other" })));
    agent.call("initialize", &json!({ "protocolVersion": "2025-11-25", "clientInfo": { "name": "Test Client" } }));
    (0..5).for_each(|number| drop(other.subscribe(&rig.notes(&format!("/{number}")))));
    let id = agent.subscribe(&subscription("sms.received", json!({ "to": "+31612345678" }), &rig.hook.url("/a")));

    let mut row = rig.get(&format!("/api/subscriptions?login={}", agent.id))["data"][0].take();
    assert!(seconds_until(&row["refresh_before"].take()) > 0.0 && seconds_until(&row["created_at"].take()) <= 0.0);
    let expected = json!({
        "id": id, "workspace": "default", "login": agent.id, "login_name": "agent", "detail": null, "client": "Test Client", "name": "sms.received", "arguments": { "to": "+31612345678" },
        "url": rig.hook.url("/a"), "status": "active", "health": "healthy", "refresh_before": null, "created_at": null,
    });
    assert_eq!(row, expected);
    let count = |query| rig.get(&format!("/api/subscriptions?{query}"))["data"].as_array().unwrap().len();
    assert_eq!(
        [
            "workspace=other",
            "name=sms.received",
            "workspace=other&name=sms.received",
            "workspace=other&name=note.added"
        ]
        .map(count),
        [5, 1, 0, 5]
    );

    for list in ["/api/subscriptions", "/debug/actors"] {
        let next = |page: &Value| {
            page["next_cursor"].as_str().map(|cursor| rig.get(&format!("{list}?limit=2&cursor={cursor}")))
        };
        let pages: Vec<_> = std::iter::successors(Some(rig.get(&format!("{list}?limit=2"))), next)
            .map(|page| column(&page["data"], "id"))
            .collect();
        assert_eq!((pages.len(), pages.concat()), (3, rig.subscriptions()));
    }
    rig.admin("GET", "/api/subscriptions?limit=0", Value::Null).refused(400, "query");
    rig.admin("GET", "/api/subscriptions?cursor=x", Value::Null).refused(400, "cursor");
}

#[test]
fn an_operator_key_reaches_one_workspace() {
    let rig = Rig::new(&[]);
    let made = rig.admin("POST", "/api/operator-keys", json!({ "name": "support", "workspace": "mine" })).expect(201);
    let operate = |method, path: &str, body| http::call(method, &rig.url(path), made["key"].as_str().unwrap(), &body);
    let (mine, other) = (rig.login(json!({ "workspace": "mine" })), rig.agent());
    let (own, foreign) = (mine.subscribe(&rig.notes("/a")), other.subscribe(&rig.notes("/a")));

    for (list, ids) in [
        ("/api/subscriptions", vec![own.clone()]),
        ("/debug/actors", vec![own]),
        ("/api/logins", vec![mine.id]),
        ("/api/source-keys", vec![]),
    ] {
        assert_eq!(column(&operate("GET", list, Value::Null).expect(200)["data"], "id"), ids);
        operate("GET", &format!("{list}?workspace=default"), Value::Null).refused(403, "\"mine\" only");
    }
    for (method, path) in [
        ("GET", format!("/debug/actors/{foreign}")),
        ("DELETE", format!("/api/subscriptions/{foreign}")),
        ("DELETE", format!("/api/logins/{}", other.id)),
    ] {
        assert_eq!(operate(method, &path, Value::Null).status, 404);
    }
    other.call("events/list", &json!({}));
    operate("POST", "/api/source-keys", json!({ "name": "x", "workspace": "*" })).refused(403, "only");
    operate("POST", "/api/logins", json!({ "name": "x", "scopes": [], "organization": "default" }))
        .refused(403, "admin key");
    for (method, path) in [
        ("GET", "/metrics"),
        ("GET", "/api/operator-keys"),
        ("POST", "/api/catalog/reload"),
        ("POST", "/api/catalog/end-held"),
        ("POST", "/api/backups"),
    ] {
        operate(method, path, Value::Null).refused(403, "admin key");
    }
    rig.admin("DELETE", &format!("/api/operator-keys/{}", made["id"].as_str().unwrap()), Value::Null).expect(204);
    assert_eq!(operate("GET", "/api/logins", Value::Null).status, 401);
}
