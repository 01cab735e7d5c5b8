//! Standing in front of an MCP server. Servers built on the official SDKs are in `tests/interop`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::support::hook::Post;
use crate::support::*;

pub const LEGACY: &str = "2025-11-25";
pub const JSON: &str = "content-type: application/json\r\n";

/// A server that has only `initialize`, with sessions. Its tools are in two pages, and one has a name of Rookery's.
pub fn old_server() -> impl Fn(&Post) -> Vec<Act> {
    let (sessions, forgotten) = (AtomicUsize::new(0), AtomicUsize::new(0));
    move |post| {
        let (id, params) = (&post.json["id"], &post.json["params"]);
        let reply = |headers: &str, result: &str| {
            answer(200, &format!("{JSON}{headers}"), &format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#))
        };
        let is_known = post
            .headers
            .get("mcp-session-id")
            .is_some_and(|session| session.parse::<usize>().unwrap() > forgotten.load(SeqCst));
        match (post.json["method"].as_str().unwrap_or_default(), params["name"].as_str()) {
            ("initialize", _) => {
                let capabilities = json!({ "tools": { "listChanged": true }, "prompts": {}, "events": {} });
                let result = json!({ "protocolVersion": LEGACY, "capabilities": capabilities, "serverInfo": { "name": "old", "version": "1" }, "instructions": "Theirs." });
                reply(&format!("mcp-session-id: {}\r\n", sessions.fetch_add(1, SeqCst) + 1), &result.to_string())
            }
            _ if !is_known => status(404),
            _ if id.is_null() || post.json.get("method").is_none() => status(202),
            ("tools/list", _) if params["cursor"].is_null() => {
                reply("", r#"{"tools":[{"name":"events_get"}],"nextCursor":"2"}"#)
            }
            ("tools/list", _) => reply("", r#"{"tools":[{"name":"email_mailboxes_create"}]}"#),
            (_, Some("forget")) => (forgotten.store(sessions.load(SeqCst), SeqCst), reply("", "{}")).1,
            (_, Some("slow")) => {
                let frames = "data: {\"jsonrpc\":\"2.0\",\"id\":9,\"method\":\"ping\"}\n\ndata: {\"jsonrpc\":\"2.0\",\"method\":\"notifications/progress\"}\n\n";
                let start = format!(
                    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n{:x}\r\n{frames}\r\n",
                    frames.len()
                );
                [Act::Write(start.into())].into_iter().chain(hang()).collect()
            }
            _ => reply(
                "",
                &format!(
                    r#"{{"content":[],"isError":{},"structuredContent":{{"n": 12345678901234567890123,"id":"mbx_1"}}}}"#,
                    params["arguments"]["fails"] == true
                ),
            ),
        }
    }
}

pub fn start(endpoint: &str) -> (Rig, Hook) {
    let upstream = Hook::start("127.0.0.1:0", false);
    upstream.on("/up", old_server());
    let endpoint =
        format!("[[mcp.endpoints]]\nupstream = '{}'\nupstream_key_env = 'ROOKERY_UP'\n{endpoint}", upstream.url("/up"));
    (
        Rig::with_config(
            &format!("{SHIPPED}{NOTE_TYPE}{endpoint}"),
            &[("UP", "upstream-key"), ("CALLBACKS__ALLOW_NETWORKS", "127.0.0.1/32")],
        ),
        upstream,
    )
}

pub fn tool(name: &str) -> Value {
    json!({ "name": name })
}

#[test]
fn the_upstream_gets_its_own_key_and_the_verified_login() {
    let (rig, upstream) = start("workspace = '*'");
    let agent = rig.login(json!({ "workspace": "é w", "scopes": ["a", "b"], "only": { "box": ["x"] } }));
    let forged = [("rookery-workspace", "other"), ("rookery-anything", "1"), ("cookie", "a=b")];
    assert!(agent.send("tools/call", &tool("any"), &forged).text.contains(r#""id":7,"result":{"#));
    for post in upstream.posts("/up") {
        let seen = ["authorization", "rookery-login", "rookery-workspace", "rookery-scopes", "rookery-only"]
            .map(|name| &*post.headers[name]);
        assert_eq!(seen, ["Bearer upstream-key", &agent.id, "%C3%A9%20w", "a b", r#"{"box":["x"]}"#]);
        assert!(
            !format!("{post:?}").contains(&agent.key)
                && !post.headers.contains_key("cookie")
                && !post.headers.contains_key("rookery-anything")
        );
    }
}

#[test]
fn a_tool_of_the_upstream_may_have_more_values_than_rookery_would_parse() {
    let (rig, _upstream) = start("");
    let (agent, rows) = (rig.agent(), json!({ "rows": vec![0; 50_000] }));
    let call = |name| agent.send("tools/call", &json!({ "name": name, "arguments": rows }), &[]).text;
    assert!(call("any").contains(r#""id":7,"result":{"#));
    assert!(call("events_recent").contains("more than 20000 JSON values"));
}

#[test]
fn other_workspaces_and_logins_without_its_scopes_get_only_events() {
    let (rig, upstream) = start("upstream_scopes = ['mail:send']");
    let strangers = [rig.login(json!({ "workspace": "other", "scopes": ["mail:send"] })), rig.agent()];
    for agent in strangers.iter().flat_map(|agent| [agent.clone(), agent.on(LEGACY)]) {
        agent.fails("tools/call", &tool("any"), -32012);
        agent.fails("prompts/list", &json!({}), -32012);
        assert_eq!(
            column(&agent.call("tools/list", &json!({}))["tools"], "name")[..2],
            ["events_recent", "events_get"]
        );
        assert_eq!(agent.on(LEGACY).call("initialize", &json!({}))["serverInfo"]["name"], "rookery");
    }
    assert_eq!(upstream.connections(), 0);
    assert!(rig.get("/.well-known/oauth-protected-resource")["scopes_supported"].to_string().contains("mail:send"));
}

#[test]
fn a_session_belongs_to_the_login_that_opened_it() {
    let (rig, upstream) = start("");
    let (agent, other) = (rig.agent().on(LEGACY), rig.agent().on(LEGACY));
    let opened = agent.send("initialize", &json!({ "protocolVersion": LEGACY }), &[]);
    assert_eq!(
        opened.json["result"]["capabilities"],
        json!({ "tools": { "listChanged": true }, "prompts": {}, "events": {} })
    );
    let session = [("mcp-session-id", opened.header("mcp-session-id"))];
    assert!(agent.send("tools/call", &tool("any"), &session).text.contains("12345678901234567890123"));
    assert_eq!(upstream.posts("/up")[1].headers["mcp-session-id"], "1");
    assert_eq!(
        [
            other.send("tools/call", &tool("any"), &session).status,
            other.send("tools/call", &tool("any"), &[("mcp-session-id", "1")]).status
        ],
        [404; 2]
    );
    let end = |agent: &Agent| {
        http::send("DELETE", &agent.url, &[("authorization", &format!("Bearer {}", agent.key)), session[0]], "").status
    };
    assert_eq!(([end(&other), end(&agent)], upstream.posts("/up").len()), ([404, 202], 3));
}

#[test]
fn the_stateless_revision_is_bridged_and_our_tools_are_added_once() {
    let (rig, upstream) = start("");
    let agent = rig.agent();
    let discovered = agent.call("server/discover", &json!({}));
    assert!(
        discovered["capabilities"]["prompts"].is_object()
            && discovered["capabilities"]["extensions"]["io.modelcontextprotocol/events"].is_object()
    );
    assert!(
        discovered["instructions"].as_str().unwrap().starts_with("Theirs.")
            && discovered["supportedVersions"][0] == STATELESS
    );
    let pages = [json!({}), json!({ "cursor": "2" })].map(|params| agent.call("tools/list", &params));
    assert_eq!(
        pages.each_ref().map(|page| column(&page["tools"], "name").join(" ")),
        ["events_get", "email_mailboxes_create events_recent events_types amb_get"]
    );
    assert!(
        pages
            .iter()
            .all(|page| page["resultType"] == "complete" && page["cacheScope"] == "private" && page["ttlMs"] == 0)
    );
    assert_eq!(agent.tool("events_get", json!({}))["structuredContent"]["id"], "mbx_1");
    assert_eq!(agent.tool("events_recent", json!({}))["structuredContent"], json!({ "events": [] }));

    agent.tool("forget", json!({}));
    agent.tool("any", json!({}));
    rig.agent().tool("any", json!({}));
    let calls: Vec<_> = upstream.posts("/up").into_iter().filter(|post| post.json["params"]["name"] == "any").collect();
    assert_eq!(calls.iter().map(|post| &*post.headers["mcp-session-id"]).collect::<Vec<_>>(), ["1", "2", "3"]);
    assert!(
        calls.iter().all(
            |post| post.headers["mcp-protocol-version"] == LEGACY && !post.text.contains("io.modelcontextprotocol")
        )
    );
}

#[test]
fn a_bridged_stream_comes_as_it_is_sent_and_closing_it_cancels() {
    let (rig, upstream) = start("");
    let mut stream = rig.agent().stream("tools/call", &tool("slow"));
    assert_eq!(stream.next().unwrap()["method"], "notifications/progress");
    drop(stream);
    let find = |wanted: &dyn Fn(&Value) -> bool| {
        until("a message", || upstream.posts("/up").into_iter().map(|post| post.json).find(wanted))
    };
    assert_eq!(
        find(&|message| message["method"] == "notifications/cancelled")["params"]["requestId"],
        find(&|message| message["params"]["name"] == "slow")["id"]
    );
    assert_eq!(find(&|message| message["id"] == 9)["result"], json!({}));
}

#[test]
fn a_suggestion_follows_a_success_for_a_login_that_may_subscribe() {
    let (rig, _upstream) = start("");
    let create = |agent: &Agent, fails| {
        agent.send("tools/call", &with(&tool("email_mailboxes_create"), "/arguments/fails", fails), &[])
    };
    let reply = create(&rig.agent(), false);
    assert!(reply.text.contains(r#""structuredContent":{"n": 12345678901234567890123,"id":"mbx_1"}"#));
    let proposal = json!({ "name": "email_mailbox.message_received", "arguments": { "mailbox_id": "mbx_1" } });
    assert_eq!(reply.json["result"]["_meta"], json!({ "rookery/suggestedSubscriptions": [proposal] }));
    assert!(
        matches!(&column(&reply.json["result"]["content"], "text")[..], [text] if text.contains("mbx_1") && text.contains("message_received"))
    );

    let logins = [
        json!({ "scopes": ["mailbox:read"] }),
        json!({ "scopes": ["webhooks:write"] }),
        json!({ "only": { "mailbox_id": ["mbx_2"] } }),
    ];
    for reply in logins.map(|fields| create(&rig.login(fields), false)).into_iter().chain([create(&rig.agent(), true)])
    {
        assert!(
            reply.json["result"]["content"] == json!([]) && reply.json["result"].get("_meta").is_none(),
            "{}",
            reply.text
        );
    }
}

#[test]
fn an_open_endpoint_has_no_events_and_no_tools_that_read_them() {
    let (rig, upstream) = start("path = '/public'\nlogin = false\nevents = false");
    let anybody = Agent { url: rig.url("/public"), ..rig.bearer("") };
    for handshake in [anybody.call("server/discover", &json!({})), anybody.on(LEGACY).call("initialize", &json!({}))] {
        assert!(!handshake.to_string().contains("events"), "{handshake}");
    }
    anybody.fails("events/list", &json!({}), -32601);
    assert_eq!(
        column(&anybody.call("tools/list", &json!({ "cursor": "2" }))["tools"], "name"),
        ["email_mailboxes_create"]
    );
    assert_eq!(
        Agent { key: rig.agent().key, ..anybody }.tool("events_recent", json!({}))["structuredContent"]["id"],
        "mbx_1"
    );
    assert!(upstream.posts("/up").iter().all(|post| !post.headers.contains_key("rookery-login")));
    assert!(
        Process::new("[[mcp.endpoints]]\nlogin = false", &[])
            .try_start()
            .unwrap_err()
            .contains("line 2: mcp.endpoints.0.login: events need a login")
    );
}

#[test]
fn strangers_share_no_session() {
    let (rig, upstream) = start("path = '/public'\nlogin = false\nevents = false");
    let anybody = Agent { url: rig.url("/public"), ..rig.bearer("") };
    (0..2).for_each(|_| drop(anybody.tool("any", json!({}))));
    let sessions = |method: Value| {
        let posts = upstream.posts("/up").into_iter().filter(|post| post.json["method"] == method);
        let mut sessions: Vec<_> = posts.map(|post| post.headers["mcp-session-id"].clone()).collect();
        sessions.sort();
        sessions
    };
    assert_eq!(sessions("tools/call".into()), ["2", "3"]);
    until("both to be deleted", || (sessions(Value::Null) == ["2", "3"]).then_some(()));
}

#[test]
fn each_login_gets_the_handshake_that_was_made_in_its_name() {
    let (rig, upstream) = start("workspace = '*'");
    upstream.on("/up", |post| {
        let result = json!({ "supportedVersions": [STATELESS], "capabilities": {}, "instructions": post.headers["rookery-workspace"] });
        answer(200, JSON, &json!({ "jsonrpc": "2.0", "id": 0, "result": result }).to_string())
    });
    for workspace in ["first-tenant", "second-tenant"] {
        let discovered = rig.login(json!({ "workspace": workspace })).call("server/discover", &json!({}));
        assert!(discovered["instructions"].as_str().unwrap().contains(workspace), "{discovered}");
    }
}

#[test]
fn a_sessions_stream_ends_when_its_login_is_revoked() {
    let (rig, upstream) = start("");
    let agent = rig.agent().on(LEGACY);
    let opened = agent.send("initialize", &json!({ "protocolVersion": LEGACY }), &[]);
    let head =
        "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\na\r\ndata: {}\n\n\r\n";
    upstream.on("/up", move |_| [Act::Write(head.into())].into_iter().chain(hang()).collect());
    let headers =
        [("authorization", &*format!("Bearer {}", agent.key)), ("mcp-session-id", opened.header("mcp-session-id"))];
    let mut stream = http::Events::new(http::open("GET", &agent.url, &headers, &[]).unwrap());
    assert_eq!(stream.next(), Some(json!({})));
    rig.revoke(&agent);
    until("its seat to be free", || {
        rig.admin("GET", "/metrics", Value::Null).text.contains("rookery_streams 0").then_some(())
    });
    assert_eq!(stream.next(), None);
}
