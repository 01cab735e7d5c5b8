//! Past each stated limit comes a clear refusal.

use std::io::{Read, Write};

use crate::support::*;

fn head(key: &str, framing: &str) -> String {
    format!("POST /ingest HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}\r\n{framing}\r\n\r\n")
}

#[test]
fn a_body_past_the_limit_is_refused_without_being_read_to_its_end() {
    let rig =
        Rig::new(&[("LIMITS__INGEST_BYTES", "20000"), ("LIMITS__INGEST_EVENTS", "3"), ("LIMITS__BODY_TIMEOUT", "1h")]);
    let unfinished = |request: String| http::status_line(http::raw(&rig.process.url, &request));
    assert_eq!(unfinished(head(&rig.source, "content-length: 20001")), "HTTP/1.1 413 Payload Too Large");
    assert_eq!(
        unfinished(head(&rig.source, "transfer-encoding: chunked") + "ffffff\r\n" + &" ".repeat(20_001)),
        "HTTP/1.1 413 Payload Too Large"
    );
    assert_eq!(unfinished(head("wrong", "content-length: 100")), "HTTP/1.1 401 Unauthorized");
    rig.ingest(&[("content-encoding", "gzip")], crate::ingest::gzip(&[b' '; 1_000_000])).refused(413, "20000 bytes");
    rig.ingest(&[], format!("{}\n", json!({ "name": NOTE, "data": {} })).repeat(4))
        .refused(413, "limits.ingest_events");
    rig.ingest(&[], format!("{:20000}", json!({ "name": NOTE, "data": {} }).to_string())).expect(202);
}

#[test]
fn deep_nesting_is_refused() {
    let rig = Rig::new(&[]);
    let nested = |depth| format!(r#"{{"name":"{NOTE}","data":{{"a":{}{}}}}}"#, "[".repeat(depth), "]".repeat(depth));
    rig.ingest(&[], nested(126)).expect(202);
    for body in [nested(127), nested(10_000), "[".repeat(10_000)] {
        assert_eq!(rig.ingest(&[], &body).status, 400);
    }
    let agent = rig.agent();
    assert_eq!(
        http::send("POST", &agent.url, &[("authorization", &format!("Bearer {}", agent.key))], nested(10_000))
            .expect(400)["error"]["code"],
        -32700
    );
}

#[test]
fn a_request_that_stalls_is_refused() {
    let rig = Rig::new(&[("LIMITS__BODY_TIMEOUT", "1s")]);
    let stalled = [head(&rig.source, "content-length: 100") + "{", "POST /ingest HTTP/1.1\r\nhost".into()]
        .map(|request| http::raw(&rig.process.url, &request));
    assert_eq!(stalled.map(http::status_line), ["HTTP/1.1 408 Request Timeout"; 2]);
}

#[test]
fn a_head_that_stalls_on_a_kept_connection_is_cut_off() {
    let rig = Rig::new(&[("LIMITS__BODY_TIMEOUT", "1s"), ("LIMITS__IDLE_TIMEOUT", "2s")]);
    let mut socket = http::raw(&rig.process.url, "GET /healthz HTTP/1.1\r\nhost: x\r\n\r\n");
    assert!(socket.read(&mut [0; 1024]).unwrap() > 0);
    socket.write_all(b"GET /healthz HTTP/1.1\r\nhost").unwrap();
    socket.read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn connections_past_the_limit_are_told_so() {
    let rig = Rig::new(&[("LIMITS__CONNECTIONS", "4")]);
    let health = || http::send("GET", &rig.url("/healthz"), &[], "");
    let mut held = Vec::new();
    while held.len() < 4 {
        let socket = http::raw(&rig.process.url, "GET /healthz HTTP/1.1\r\nhost: x\r\n\r\n");
        held.extend((http::status_line(&socket) == "HTTP/1.1 200 OK").then_some(socket));
    }
    assert_eq!(health().header("retry-after"), "2");
    health().refused(503, "limits.connections");
    drop(held);
    until("room", || (health().status == 200).then_some(()));
}

#[test]
fn bodies_in_memory_are_bounded() {
    let rig = Rig::new(&[("LIMITS__BODY_TIMEOUT", "1h")]);
    let most_of_a_body = head(&rig.source, "content-length: 26000000") + &" ".repeat(25_500_000);
    let hold = |_| {
        let mut socket = http::raw(&rig.process.url, "");
        let _ = socket.write_all(most_of_a_body.as_bytes());
        socket.set_nonblocking(true).unwrap();
        socket
    };
    let mut held: Vec<_> = (0..12).map(hold).collect();
    let mut answer = [0; 512];
    let length = until("a refusal", || held.iter_mut().find_map(|socket| socket.read(&mut answer).ok()));
    let answer = String::from_utf8_lossy(&answer[..length]);
    assert!(answer.starts_with("HTTP/1.1 429") && answer.contains("retry-after: 1"), "{answer}");
    drop(held);
    until("room", || {
        http::open(
            "POST",
            &rig.url("/ingest"),
            &[("authorization", &format!("Bearer {}", rig.source))],
            &vec![32; 20_000_000],
        )
        .ok()
        .filter(|reply| reply.status() == 400)
    });
}

#[cfg(target_os = "linux")]
#[test]
fn the_descriptor_limit_is_raised_at_start() {
    let mut rig = Rig::prepare(SHIPPED, &[]);
    rig.process.wrapper = ["sh", "-c", r#"ulimit -S -n 256 && exec "$0" "$@""#].map(String::from).into();
    rig.process.start();
    let limits = std::fs::read_to_string(format!("/proc/{}/limits", rig.process.pid().as_raw_nonzero())).unwrap();
    let numbers: Vec<u64> = limits
        .lines()
        .find(|line| line.contains("open files"))
        .unwrap()
        .split_whitespace()
        .filter_map(|word| word.parse().ok())
        .collect();
    assert_eq!(numbers[0], numbers[1].min(1 << 20));
}
