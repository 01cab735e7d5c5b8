use crate::support::*;

const LEGACY: [&str; 3] = ["2025-03-26", "2025-06-18", "2025-11-25"];

#[test]
fn t1_t2_both_handshakes_advertise_events() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let discovered = agent.call("server/discover", &json!({}));
    assert_eq!(discovered["supportedVersions"], json!([STATELESS, LEGACY[2], LEGACY[1], LEGACY[0]]));
    assert_eq!(discovered["capabilities"]["events"], json!({ "listChanged": true }));
    assert_eq!(
        discovered["capabilities"]["extensions"]["io.modelcontextprotocol/events"],
        json!({ "listChanged": true })
    );
    assert_eq!(
        (&discovered["resultType"], &discovered["ttlMs"], &discovered["cacheScope"]),
        (&json!("complete"), &json!(0), &json!("private"))
    );

    for (asked, granted) in LEGACY.map(|version| (version, version)).into_iter().chain([("2024-11-05", LEGACY[2])]) {
        let reply = agent.on("").send("initialize", &json!({ "protocolVersion": asked, "capabilities": {} }), &[]);
        assert_eq!(
            (&reply.json["result"]["protocolVersion"], &reply.json["result"]["capabilities"]["events"]),
            (&json!(granted), &json!({}))
        );
        assert_eq!(reply.header("mcp-session-id"), "");
        assert_eq!(agent.on(granted).call("ping", &json!({})), json!({}));
    }
    let notified =
        http::call("POST", &agent.url, &agent.key, &json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }));
    assert_eq!((notified.status, &*notified.text), (202, ""));
}

#[test]
fn t1_events_work_on_all_four_revisions() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    for version in LEGACY.into_iter().chain([STATELESS]) {
        let path = format!("/{version}");
        let subscribed = agent.on(version).call("events/subscribe", &rig.notes(&path));
        assert_eq!(subscribed.get("resultType").is_some(), version == STATELESS);
        rig.note(version);
        assert_eq!(rig.hook.wait(&path, 1)[0].id(), version);
    }
}

#[test]
fn t1_only_the_oldest_revision_takes_batches() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let batch = json!([{ "jsonrpc": "2.0", "id": 1, "method": "ping" }, { "jsonrpc": "2.0", "method": "notifications/x" }, { "jsonrpc": "2.0", "id": "b", "method": "nope" }]);
    let answers = http::call("POST", &agent.url, &agent.key, &batch).expect(200);
    assert_eq!((column(&answers, "id"), &answers[1]["error"]["code"]), (vec!["1".into(), "b".into()], &json!(-32601)));
    let headers = [("authorization", &*format!("Bearer {}", agent.key)), ("mcp-protocol-version", LEGACY[1])];
    assert_eq!(http::send("POST", &agent.url, &headers, batch.to_string()).expect(400)["error"]["code"], -32600);
    assert_eq!(http::send("POST", &agent.url, &headers, "{").expect(400)["error"]["code"], -32700);
}

#[test]
fn t3_headers_must_agree_with_the_body() {
    let rig = Rig::new(&[]);
    let (agent, poll) = (rig.agent(), json!({ "name": NOTE }));
    let outcome = |method, changes: &[_]| {
        let reply = agent.send(method, &poll, changes);
        (reply.status, reply.json["error"]["code"].as_i64())
    };
    for wrong in [
        ("mcp-protocol-version", ""),
        ("mcp-protocol-version", LEGACY[2]),
        ("mcp-method", ""),
        ("mcp-method", "events/list"),
        ("mcp-name", "other"),
        ("mcp-name", "=?base64?!?="),
    ] {
        assert_eq!(outcome("events/poll", &[wrong]), (400, Some(-32020)), "{wrong:?}");
    }
    assert_eq!(outcome("events/poll", &[("mcp-name", "=?base64?bm90ZS5hZGRlZA==?=")]), (200, None));
    assert_eq!(outcome("events/poll", &[("mcp-name", "")]), (200, None));
    assert_eq!(outcome("tools/call", &[("mcp-name", "")]), (400, Some(-32020)));
    for removed in ["events/nope", "initialize", "ping"] {
        assert_eq!(outcome(removed, &[]), (404, Some(-32601)));
    }
    let unknown = agent.on("2099-01-01").send("events/list", &json!({}), &[]).expect(400);
    assert_eq!(
        (&unknown["error"]["code"], &unknown["error"]["data"]["supported"][0]),
        (&json!(-32022), &json!(STATELESS))
    );

    let strict = Rig::new(&[("MCP__DIALECT", "final")]);
    assert_eq!(strict.agent().send("events/poll", &poll, &[("mcp-name", "")]).expect(400)["error"]["code"], -32020);
}

#[test]
fn t4_strangers_other_origins_and_get_are_refused() {
    let rig = Rig::new(&[("SERVER__ALLOWED_ORIGINS", "https://app.example")]);
    let agent = rig.agent();
    for key in ["", "nonsense", ADMIN_KEY, &rig.source, &format!("{}0", agent.key)] {
        let reply = rig.bearer(key).send("events/list", &json!({}), &[]);
        assert!(reply.status == 401 && reply.header("www-authenticate").starts_with("Bearer"), "{reply:?}");
    }
    let from = |origin| agent.send("events/list", &json!({}), &[("origin", origin)]);
    assert_eq!(["https://evil.example", "null", &rig.process.url].map(|origin| from(origin).status), [403, 403, 200]);
    assert_eq!(from("https://app.example").header("access-control-allow-origin"), "https://app.example");
    assert_eq!(http::call("GET", &agent.url, &agent.key, &Value::Null).status, 405);
}

#[test]
fn t5_t6_absent_fields_have_defaults_and_answers_suit_strict_clients() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    let params = json!({ "name": "sms.received", "delivery": { "url": rig.hook.url("/a"), "secret": secret(1), "x": 1 }, "unknown": [] });
    let first = agent.call("events/subscribe", &params);
    assert_eq!(
        (first.get("cursor"), &first["truncated"], first.get("deliveryStatus")),
        (Some(&Value::Null), &json!(false), None)
    );
    let renewed = agent.call("events/subscribe", &with(&params, "/arguments", json!({})));
    assert_eq!(
        (&renewed["id"], &renewed["deliveryStatus"]),
        (&first["id"], &json!({ "active": true, "lastError": null }))
    );

    let list = agent.call("events/list", &Value::Null);
    assert_eq!(
        (list.get("nextCursor"), list["events"][5].get("description"), &list["cacheScope"]),
        (None, None, &json!("private"))
    );
}

#[test]
fn the_listener_can_speak_tls() {
    let mut rig = Rig::prepare(SHIPPED, &[("SERVER__TLS_CERT", "ca.pem"), ("SERVER__TLS_KEY", "key.pem")]);
    std::fs::write(rig.process.path("key.pem"), &rig.hook.certificate.key_pem).unwrap();
    rig.process.start();
    assert!(rig.process.url.starts_with("https://"));

    use rustls::pki_types::pem::PemObject;
    let mut roots = rustls::RootCertStore::empty();
    roots.add(rustls::pki_types::CertificateDer::from_pem_slice(rig.hook.certificate.pem.as_bytes()).unwrap()).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(signing::provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let connection = rustls::ClientConnection::new(config.into(), "127.0.0.1".try_into().unwrap()).unwrap();
    let mut socket = rustls::StreamOwned::new(connection, http::raw(&rig.process.url, ""));
    std::io::Write::write_all(&mut socket, b"GET /readyz HTTP/1.1\r\nhost: x\r\n\r\n").unwrap();
    assert_eq!(http::status_line(socket), "HTTP/1.1 200 OK");
}
