//! Small requests that ask for much. Each router here dies if it maps more than 1 GiB.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::*;

const MIB: usize = 1024 * 1024;
const MANY_VERIFICATIONS: (&str, &str) = ("LIMITS__VERIFICATIONS_PER_MINUTE", "1000");
const MORE_TYPES: &str = r#"
[[events]]
name = "reading"
scope = "notes:read"
filters.above = { field = "/values", op = "min" }

[[sources]]
name = "github"
kind = "github"
secret_env = "SECRET"
"#;

fn capped(settings: &[(&str, &str)]) -> Rig {
    let mut rig = Rig::prepare(&format!("{SHIPPED}{NOTE_TYPE}{MORE_TYPES}"), settings);
    rig.process.wrapper = ["sh", "-c", r#"ulimit -d 1048576 && exec "$0" "$@""#].map(String::from).into();
    // The allocator would otherwise map that much at once.
    let variables = [("MIMALLOC_ARENA_RESERVE", "32MiB"), ("SECRET", "s")];
    rig.process.variables.extend(variables.map(|(name, value)| (name.into(), value.into())));
    rig.started()
}

fn post(agent: &Agent, body: &str) -> Reply {
    http::send("POST", &agent.url, &[("authorization", &format!("Bearer {}", agent.key))], body)
}

fn call(method: &str, params: &Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params })
}

fn small_objects(bytes: usize) -> String {
    format!("[{}0]", r#"{"a":0},"#.repeat(bytes / 8))
}

#[test]
fn the_calls_of_a_batch_share_one_budget_for_their_answers() {
    let rig = capped(&[]);
    let agent = rig.agent();
    let poll = call("events/poll", &json!({ "name": NOTE, "cursor": agent.cursor(NOTE) }));
    let recent = call("tools/call", &json!({ "name": "events_recent", "arguments": { "limit": 100 } }));
    rig.many(50, &json!({ "text": "x".repeat(100_000) }));
    for call in [poll, recent] {
        let growth = rig.process.growth_during(|| {
            let answers = post(&agent, &json!(vec![&call; 100]).to_string()).expect(200);
            assert!(answers[0]["result"].is_object());
            assert!(answers[99]["error"]["message"].as_str().unwrap().contains("send this call by itself"));
        });
        assert!(growth < 100 * MIB, "{growth}");
    }
}

#[test]
fn a_long_id_is_refused() {
    let rig = capped(&[]);
    let stream = with(&call("events/stream", &json!({ "name": NOTE })), "/id", "x".repeat(3_000_000));
    assert_eq!(
        post(&rig.agent(), &stream.to_string()).expect(400)["error"]["message"],
        "`id` is longer than 1024 bytes."
    );
}

#[test]
fn values_that_nothing_reads_take_no_memory_and_the_others_have_a_limit() {
    let rig = capped(&[]);
    let event = |member| format!(r#"{{"name":"{NOTE}","data":{{"{member}":{}}}}}"#, small_objects(24_000_000));
    let growth = rig.process.growth_during(|| drop(rig.ingest(&[], event("unread")).expect(202)));
    assert!(growth < 12 * 24 * MIB, "{growth}");
    rig.ingest(&[], event("topic")).refused(413, "more than 250000 values");
    let tags = json!({ "name": NOTE, "data": { "meta": { "tags": (0..210_000).collect::<Vec<_>>() } } });
    rig.ingest(&[], format!("{tags}\n").repeat(2)).refused(413, "more than 300000 values");

    let agent = rig.agent();
    let subscribe = call("events/subscribe", &with(&rig.notes("/a"), "/unread", "?")).to_string();
    let growth = rig.process.growth_during(|| {
        let answer = post(&agent, &subscribe.replace(r#""?""#, &small_objects(4_000_000))).expect(200);
        assert_eq!(answer["error"]["message"], "The request has more than 20000 JSON values; send less.");
    });
    assert!(growth < 10 * 4 * MIB, "{growth}");
}

#[test]
fn repeated_ids_are_found_without_their_payloads() {
    let mut rig = capped(&[("STORAGE__CACHE", "1MiB")]);
    let lines = |ids: std::ops::Range<usize>, text: &str| -> String {
        ids.map(|id| format!(r#"{{"name":"{NOTE}","eventId":"e{id}","data":{{"text":"{text}"}}}}"#)).collect()
    };
    (0..100)
        .step_by(10)
        .for_each(|first| drop(rig.ingest(&[], lines(first..first + 10, &"x".repeat(MIB))).expect(202)));
    rig.checkpoint();
    rig.restart(Signal::TERM);
    // Counts what the process reads from files and sockets. Retention reads a few of the events too.
    let read = || {
        let counters = std::fs::read_to_string(format!("/proc/{}/io", rig.process.pid())).unwrap();
        counters.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    let before = read();
    let growth = rig.process.growth_during(|| {
        assert_eq!(column(&rig.ingest(&[], lines(0..100, "")).expect(202)["events"], "status"), ["duplicate"; 100]);
    });
    assert!(growth < 50 * MIB && read() - before < 50 * MIB, "{growth}, {}", read() - before);
}

#[test]
fn unsigned_uploads_that_drag_on_give_way_to_other_requests() {
    let rig = capped(&[("LIMITS__BODY_TIMEOUT", "1h")]);
    let upload = |bytes: usize| {
        let head =
            "POST /ingest/github HTTP/1.1\r\nhost: x\r\nx-hub-signature-256: sha256=00\r\ncontent-length: 26000000";
        let mut socket = http::raw(&rig.process.url, &format!("{head}\r\n\r\n"));
        socket.write_all(&vec![b' '; bytes]).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket
    };
    // Together they hold all but one byte of the budget.
    let mut held: Vec<_> = [24 * MIB; 10].into_iter().chain([16 * MIB - 1]).map(upload).collect();
    let mut answer = [0; 12];
    until("an upload to give way", || {
        assert_eq!(http::post_form(&rig.url("/oauth/token"), &[], &[("grant_type", "none")]).status, 400);
        held[0].read(&mut answer).ok()
    });
    assert_eq!(&answer, b"HTTP/1.1 429");
    let signed = [("x-hub-signature-256", "sha256=00"), ("content-encoding", "gzip")];
    http::send("POST", &rig.url("/ingest/github"), &signed, crate::ingest::gzip(&vec![b' '; 20 * MIB])).expect(413);
}

/// Sends many events that are each checked against many subscriptions, and then one for another workspace.
/// Returns the login whose subscriptions make the cost, and match nothing.
fn send_costly_events(rig: &Rig) -> Agent {
    let (costly, other) = (rig.agent(), rig.login(json!({ "workspace": "other" })));
    other.subscribe(&rig.notes("/other"));
    for bound in 0..200 {
        let agent = if bound == 0 { &rig.agent() } else { &costly };
        agent.subscribe(&subscription("reading", json!({ "above": 1000 + bound }), &rig.hook.url("/costly")));
    }
    let reading = |id: &str, values: Value| {
        format!("{}\n", json!({ "name": "reading", "eventId": id, "data": { "values": values } }))
    };
    let many = reading("", json!([1, 2, 3])).repeat(30_000);
    let mixed = [
        reading("first", json!((-9000..=1000).collect::<Vec<_>>())),
        many,
        reading("last", json!([5, 1000, "9999"])),
        json!({ "name": NOTE, "workspace": "other", "data": {} }).to_string(),
    ];
    let body = mixed.concat().replace(r#""name":"reading""#, r#""name":"reading","workspace":"default""#);
    http::send("POST", &rig.url("/ingest"), &[("authorization", &format!("Bearer {}", rig.source_key("*")))], body)
        .expect(202);
    costly
}

#[test]
fn a_workspace_that_is_costly_to_route_is_passed_by_the_others_and_loses_nothing() {
    let rig = capped(&[MANY_VERIFICATIONS]);
    send_costly_events(&rig);
    rig.hook.wait("/other", 1);
    assert!(!rig.hook.ids("/costly").contains(&"last".into()), "the other workspace has waited");
    rig.settle();
    assert_eq!(rig.hook.ids("/costly"), ["first", "last"]);
}

#[test]
fn a_crash_loses_nothing_that_waits_in_a_slow_lane() {
    let mut rig = capped(&[MANY_VERIFICATIONS]);
    let costly = send_costly_events(&rig);
    rig.hook.wait("/other", 1);
    // Long enough for a checkpoint.
    std::thread::sleep(std::time::Duration::from_secs(1));
    rig.restart(Signal::KILL);
    // In a cluster each of its subscriptions would now read the log by itself, which takes a debug build long.
    rig.revoke(&costly);
    rig.hook.wait_for_all("/costly", &["first".into(), "last".into()]);
}

/// Makes a request whose answer is never read.
fn unread(rig: &Rig, agent: &Agent, call: &Value) -> TcpStream {
    let (head, body) =
        (format!("POST /mcp HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {}", agent.key), call.to_string());
    let socket = http::raw(&rig.process.url, &format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()));
    socket.peek(&mut [0]).unwrap();
    socket
}

#[test]
fn answers_and_streams_that_a_login_does_not_read_share_one_budget() {
    let rig = capped(&[]);
    let (agent, other) = (rig.agent(), rig.agent());
    let (get, from_start) = (json!({ "eventId": "large" }), json!({ "name": NOTE, "cursor": agent.cursor(NOTE) }));
    rig.emit(NOTE, "large", json!({ "text": "x".repeat(12 * MIB) }));
    let calls =
        [call("tools/call", &json!({ "name": "events_get", "arguments": get })), call("events/stream", &from_start)];
    let mut sockets = Vec::new();
    let growth = rig
        .process
        .growth_during(|| sockets.extend(calls.iter().cycle().take(60).map(|call| unread(&rig, &agent, call))));
    assert!(growth < 400 * MIB, "{growth}");
    assert_eq!(agent.fails("tools/call", &calls[0]["params"], -32013)["data"]["limit"], "bytes of unread answers");
    assert_eq!(other.tool("events_get", get)["structuredContent"]["eventId"], "large");

    let mut waiting = agent.stream("events/stream", &from_start);
    drop(sockets);
    assert_eq!(waiting.nth(1).unwrap()["params"]["eventId"], "large");
}

#[test]
fn a_filter_that_is_younger_than_an_event_reads_no_more_of_it_than_ingest_would() {
    let rig = capped(&[]);
    let agent = rig.agent();
    let poll = json!({ "name": "reading", "arguments": { "k": "a" }, "cursor": agent.cursor("reading") });
    rig.ingest(&[], format!(r#"{{"name":"reading","data":{{"k":{}}}}}"#, small_objects(20_000_000))).expect(202);
    let config = MORE_TYPES.replace("filters.above", "filters.k = {}\nfilters.above");
    std::fs::write(rig.process.path("config.toml"), config).unwrap();
    rig.admin("POST", "/api/catalog/reload", Value::Null).expect(200);
    assert_eq!(agent.call("events/poll", &poll)["events"], json!([]));
}

/// Opens streams that are never read, and fills their sockets.
fn unread_streams(rig: &Rig, agent: &Agent) -> Vec<TcpStream> {
    let stream = call("events/stream", &json!({ "name": NOTE, "cursor": agent.cursor(NOTE) }));
    rig.many(20, &json!({ "text": "x".repeat(MIB) }));
    (0..4).map(|_| unread(rig, agent, &stream)).collect()
}

fn wait_until_closed(rig: &Rig, sockets: Vec<TcpStream>) {
    until("the streams to close", || {
        rig.admin("GET", "/metrics", Value::Null).text.contains("rookery_streams 0\n").then_some(())
    });
    for mut socket in sockets {
        assert!(socket.read_to_end(&mut Vec::new()).is_ok_and(|bytes| bytes < 20 * MIB));
    }
}

#[test]
fn streams_that_are_not_read_close_when_their_login_is_revoked() {
    let rig = capped(&[("LIMITS__IDLE_TIMEOUT", "1h")]);
    let agent = rig.agent();
    let sockets = unread_streams(&rig, &agent);
    // A stream that is stuck no longer moves on.
    let mut before = Value::Null;
    until("the sockets to fill", || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        let now = rig.get("/debug/actors")["streams"].take();
        (std::mem::replace(&mut before, now.clone()) == now).then_some(())
    });
    rig.revoke(&agent);
    wait_until_closed(&rig, sockets);
}

#[test]
fn streams_that_are_not_read_close_after_the_idle_timeout_and_quiet_ones_stay() {
    let rig = capped(&[("LIMITS__IDLE_TIMEOUT", "1s")]);
    let agent = rig.agent();
    wait_until_closed(&rig, unread_streams(&rig, &agent));
    let mut quiet = agent.stream("events/stream", &json!({ "name": NOTE, "heartbeatMs": 2500 }));
    assert_eq!(quiet.nth(1).unwrap()["method"], "notifications/events/heartbeat");
}
