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

    let forced = Rig::new(&[("MCP__DIALECT", "final")]);
    forced.agent().send("events/poll", &poll, &[("mcp-name", "")]).expect(200);
}

#[test]
fn t4_strangers_other_origins_and_get_are_refused() {
    let rig = Rig::new(&[("SERVER__ALLOWED_ORIGINS", "https://app.example,chrome-extension://abcdef")]);
    let agent = rig.agent();
    for key in ["", "nonsense", ADMIN_KEY, &rig.source, &format!("{}0", agent.key)] {
        let reply = rig.bearer(key).send("events/list", &json!({}), &[]);
        assert!(reply.status == 401 && reply.header("www-authenticate").starts_with("Bearer"), "{reply:?}");
    }
    let from = |origin| agent.send("events/list", &json!({}), &[("origin", origin)]);
    assert_eq!(["https://evil.example", "null", &rig.process.url].map(|origin| from(origin).status), [403, 403, 200]);
    for origin in ["https://app.example", "chrome-extension://abcdef", "https://claude.ai", "https://chatgpt.com"] {
        assert_eq!(from(origin).header("access-control-allow-origin"), origin);
    }
    assert_eq!(rig.bearer("").send("events/list", &json!({}), &[("origin", "https://claude.ai")]).status, 401);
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
fn t2_initialize_negotiates_by_its_body_whatever_the_header_says() {
    let rig = Rig::new(&[]);
    for header in ["2024-11-05", "2099-01-01", LEGACY[0]] {
        let result = rig.agent().on(header).call("initialize", &json!({ "protocolVersion": LEGACY[1] }));
        assert_eq!(result["protocolVersion"], LEGACY[1]);
    }
}

#[test]
fn every_route_takes_spare_slashes_head_and_the_headers_of_proxies() {
    let rig = Rig::new(&[]);
    for path in ["/mcp/", "//mcp", "/mcp?from=proxy"] {
        Agent { url: rig.url(path), ..rig.agent() }.call("events/list", &json!({}));
    }
    http::call("POST", &rig.url("/ingest/"), &rig.source, &json!({ "name": NOTE, "data": {} })).expect(202);

    let pages = [
        "/healthz",
        "/readyz/",
        "/metrics",
        "/api/logins/",
        "/dashboard/",
        "/openapi.json",
        "/.well-known/oauth-protected-resource/mcp/",
    ];
    let ask = |line: String, more: &str| {
        let request = format!("{line}\r\nauthorization: bearer {ADMIN_KEY}\r\n{more}\r\n");
        std::io::read_to_string(http::raw(&rig.process.url, &request)).unwrap()
    };
    for path in pages {
        let head = ask(format!("HEAD {path} HTTP/1.1"), "host: x\r\nconnection: close\r\n");
        assert!(head.starts_with("HTTP/1.1 200") && head.ends_with("\r\n\r\n"), "{path}: {head}");
        assert!(ask(format!("GET {path} HTTP/1.0"), "").contains(" 200 OK"), "{path}");
    }

    // Java's client offers HTTP/2 in this way, and curl waits for leave to send a large body.
    let event = json!({ "name": NOTE, "data": {} }).to_string();
    let habits =
        ["connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAEAAEAA", "expect: 100-continue"];
    for habit in habits {
        let (key, length) = (&rig.source, event.len());
        let request = format!(
            "POST /ingest HTTP/1.1\r\nhost: x\r\n{habit}\r\nauthorization: Bearer {key}\r\ncontent-length: {length}\r\n\r\n{event}"
        );
        let lines = std::io::BufRead::lines(std::io::BufReader::new(http::raw(&rig.process.url, &request)));
        let status = lines.map(Result::unwrap).find(|line| line.starts_with("HTTP/") && !line.contains(" 100 "));
        assert_eq!(status.unwrap(), "HTTP/1.1 202 Accepted", "{habit}");
    }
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
