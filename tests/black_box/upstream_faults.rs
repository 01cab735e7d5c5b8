//! HTTP upstreams that are slow, redirect, deny, break off or are down.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use crate::support::hook::Post;
use crate::support::*;
use crate::upstream::{JSON, LEGACY, old_server, start, tool};

fn tool_names(agent: &Agent) -> String {
    column(&agent.call("tools/list", &json!({ "cursor": "2" }))["tools"], "name").join(" ")
}

/// The old server, except where `quirk` has an answer of its own.
fn with_quirk(upstream: &Hook, quirk: impl Fn(&Post) -> Option<Vec<Act>> + Send + Sync + 'static) {
    let server = old_server();
    upstream.on("/up", move |post| quirk(post).unwrap_or_else(|| server(post)));
}

fn result(post: &Post, result: Value) -> Vec<Act> {
    answer(200, JSON, &json!({ "jsonrpc": "2.0", "id": post.json["id"], "result": result }).to_string())
}

#[test]
fn a_slow_handshake_is_waited_for_as_long_as_the_endpoint_says() {
    for (setting, works) in [("", true), ("upstream_timeout = '200ms'", false)] {
        let ((rig, upstream), server) = (start(setting), old_server());
        upstream.on("/up", move |post| {
            let pause = (post.json["method"] == "initialize").then_some(Act::Pause(Duration::from_secs(4)));
            pause.into_iter().chain(server(post)).collect()
        });
        let text = rig.agent().send("tools/call", &tool("any"), &[]).text;
        assert!(text.contains(if works { "mbx_1" } else { "upstream_timeout" }), "{text}");
    }
}

#[test]
fn a_redirect_is_followed_only_within_the_origin() {
    let ((rig, upstream), elsewhere) = (start(""), Hook::start("127.0.0.1:0", false));
    upstream.on("/up/", old_server());
    for (location, expected) in
        [(upstream.url("/up/"), "mbx_1"), (elsewhere.url("/up"), "another origin"), ("/up".into(), "circle")]
    {
        upstream.on("/up", move |_| answer(307, &format!("location: {location}\r\n"), ""));
        let text = rig.agent().send("tools/call", &tool("any"), &[]).text;
        assert!(text.contains(expected), "{text}");
    }
    assert_eq!(elsewhere.connections(), 0);
}

#[test]
fn compression_is_ruled_out_and_never_passed_on_as_text() {
    let (rig, upstream) = start("");
    let compressed = || answer(200, &format!("{JSON}content-encoding: gzip\r\n"), "garbage");
    with_quirk(&upstream, move |post| {
        let is_ruled_out = post.headers.get("accept-encoding").is_some_and(|encodings| encodings == "identity");
        (!is_ruled_out || post.json["params"]["name"] == "stubborn").then(compressed)
    });
    assert!(rig.agent().send("tools/call", &tool("any"), &[("accept-encoding", "gzip")]).text.contains("mbx_1"));
    rig.agent().fails("tools/call", &tool("stubborn"), -32603);
}

#[test]
fn a_denial_is_passed_on_and_is_no_outage() {
    let (rig, upstream) = start("");
    with_quirk(&upstream, |post| match post.json["params"]["name"].as_str()? {
        "denied" => {
            let error = json!({ "code": -32001, "message": "Not for you." });
            Some(answer(403, JSON, &json!({ "jsonrpc": "2.0", "id": post.json["id"], "error": error }).to_string()))
        }
        "blocked" => Some(answer(403, "content-type: text/html\r\n", "<h1>Forbidden</h1>")),
        _ => None,
    });
    for agent in [rig.agent(), rig.agent().on(LEGACY)] {
        let denied = agent.send("tools/call", &tool("denied"), &[]).expect(200);
        assert_eq!((&denied["id"], &denied["error"]["message"]), (&json!(7), &json!("Not for you.")));
        assert_eq!(agent.fails("tools/call", &tool("blocked"), -32603)["data"]["reason"], "upstream_denied");
        agent.tool("any", json!({}));
    }
}

#[test]
fn an_upstream_gets_the_version_that_it_has_agreed_on() {
    const OLDEST: &str = "2024-11-05";
    for session in ["", "mcp-session-id: 1\r\n"] {
        let (rig, upstream) = start("");
        upstream.on("/up", move |post| match post.json["method"].as_str() {
            Some("initialize") => {
                let result = json!({ "protocolVersion": OLDEST, "capabilities": { "tools": {} } });
                answer(
                    200,
                    &format!("{JSON}{session}"),
                    &json!({ "id": post.json["id"], "result": result }).to_string(),
                )
            }
            _ if post.headers["mcp-protocol-version"] != OLDEST => status(400),
            _ => result(post, json!({ "tools": [tool("theirs")], "nextCursor": "" })),
        });
        let (agent, older) = (rig.agent(), rig.agent().on(LEGACY));
        assert_eq!(tool_names(&agent), "theirs events_recent events_get events_types amb_get");
        let opened = older.send("initialize", &json!({ "protocolVersion": LEGACY }), &[]);
        let list = older.send("tools/list", &json!({}), &[("mcp-session-id", opened.header("mcp-session-id"))]);
        assert_eq!(column(&list.json["result"]["tools"], "name")[..2], ["theirs", "events_recent"]);
        assert_eq!(list.json["result"].get("nextCursor"), None);
    }
}

#[test]
fn only_a_request_without_effect_is_repeated() {
    let ((rig, upstream), lists) = (start(""), AtomicUsize::new(0));
    with_quirk(&upstream, move |post| match post.json["params"]["name"].as_str() {
        Some("breaks") => Some(vec![Act::Close]),
        Some("refuses") => Some(answer(400, JSON, r#"{"error":"not JSON-RPC"}"#)),
        Some("stops") => Some(answer(200, "content-type: text/event-stream\r\n", ": nothing\n\n")),
        _ if post.json["method"] == "ping" => Some(answer(404, JSON, r#"{"id":0,"error":{"code":-32601}}"#)),
        _ => (post.json["method"] == "tools/list" && lists.fetch_add(1, SeqCst) == 0).then(|| vec![Act::Close]),
    });
    let agent = rig.agent();
    assert!(tool_names(&agent).starts_with("email_mailboxes_create"));
    assert_eq!(agent.stream("tools/call", &tool("stops")).next().unwrap()["error"]["code"], -32603);
    for name in ["breaks", "refuses"] {
        agent.fails("tools/call", &tool(name), -32603);
        assert_eq!(
            upstream.posts("/up").iter().filter(|post| post.json["params"]["name"] == name).count(),
            1,
            "{name}"
        );
    }
}

#[test]
fn while_the_upstream_is_down_its_methods_say_so_and_events_go_on() {
    let (rig, upstream) = start("");
    let agent = rig.agent();
    upstream.on("/up", |_| status(401));
    assert!(agent.fails("tools/call", &tool("any"), -32603)["message"].as_str().unwrap().contains("upstream_key_env"));
    upstream.close();
    for agent in [agent.clone(), agent.on(LEGACY)] {
        assert_eq!(agent.fails("tools/call", &tool("any"), -32603)["data"]["reason"], "upstream_unavailable");
        agent.subscribe(&rig.notes("/a"));
        agent.tool("events_recent", json!({}));
    }
    assert!(
        agent.call("server/discover", &json!({}))["capabilities"]["events"].is_object()
            && agent.on(LEGACY).call("initialize", &json!({}))["capabilities"]["events"].is_object()
    );
    rig.note("e1");
    rig.hook.wait("/a", 1);
}
