//! Callbacks that misbehave.

use std::time::Duration;

use crate::support::*;

fn write(text: &str) -> Act {
    Act::Write(text.into())
}

#[test]
fn after_a_2xx_status_the_body_does_not_matter() {
    let rig = Rig::new(&[SLOW_RETRY]);
    rig.hook.on("/a", |post| match post.id() {
        "huge" => answer(200, "", &"x".repeat(10_000_000)),
        "gzip" => answer(200, "content-encoding: gzip\r\n", "not gzip at all"),
        "binary" => vec![write("HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\n"), Act::Write(vec![0xff, 0, 0xfe])],
        "endless" => [write("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")]
            .into_iter()
            .chain((0..100).flat_map(|_| [write("1\r\nx\r\n"), Act::Pause(Duration::from_secs(1))]))
            .collect(),
        "cut" => vec![write("HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\nhalf"), Act::Close],
        "old" => vec![write("HTTP/1.0 200 OK\r\n\r\nuntil the end"), Act::Close],
        _ => vec![write("HTTP/1.1 204 No Content\r\n\r\n")],
    });
    let id = rig.agent().subscribe(&rig.notes("/a"));
    for event in ["huge", "gzip", "binary", "endless", "cut", "old", "empty"] {
        rig.note(event);
        rig.settle();
        assert_eq!(rig.actor(&id)["last_error"], Value::Null, "{event}");
    }
    assert_eq!((rig.counted("delivered"), rig.hook.posts("/a").len()), (json!(7), 7));
}

#[test]
fn one_deadline_covers_an_answer_that_trickles() {
    let rig = Rig::new(&[SLOW_RETRY, ("CALLBACKS__TIMEOUT", "500ms")]);
    rig.hook.on("/a", |_| {
        "HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n"
            .bytes()
            .flat_map(|byte| [Act::Write(vec![byte]), Act::Pause(Duration::from_millis(200))])
            .collect()
    });
    let id = rig.agent().subscribe(&rig.notes("/a"));
    rig.note("e1");
    let actor = rig.actor_when(&id, "retrying", 1);
    assert_eq!((&actor["last_error"], &actor["window"]), (&json!("timeout"), &json!(1)));
}

#[test]
fn an_interim_answer_is_never_taken_for_the_final_one() {
    let rig = Rig::new(&[SLOW_RETRY]);
    rig.hook.on("/a", |post| {
        let hints = [
            write("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n"),
            Act::Pause(Duration::from_millis(50)),
        ];
        hints.into_iter().chain(status(if post.id() == "bad" { 500 } else { 200 })).collect()
    });
    let id = rig.agent().subscribe(&rig.notes("/a"));
    for event in ["first", "bad", "last"] {
        rig.note(event);
        rig.settle();
    }
    assert_eq!(column(&rig.actor(&id)["retries"], "eventId"), ["bad"]);
}

#[test]
fn connections_are_reused_and_a_closed_one_costs_no_retry() {
    let rig = Rig::new(&[SLOW_RETRY]);
    rig.hook.on("/a", |post| match (post.id(), post.repeat) {
        ("then-closed", _) => status(200).into_iter().chain([Act::Close]).collect(),
        // The same as a close that crosses the request on the wire.
        ("crossed", 0) => vec![Act::Close],
        _ => status(200),
    });
    rig.agent().subscribe(&rig.notes("/a"));
    for event in ["first", "then-closed", "next", "crossed"] {
        rig.note(event);
        rig.settle();
    }
    let connections: Vec<_> = rig.hook.posts("/a").iter().map(|post| post.connection).collect();
    assert_eq!(connections, [0, 0, 1, 1, 2].map(|offset| connections[0] + offset));
    assert_eq!([rig.counted("delivered"), rig.counted("failed")], [4, 0]);
}

#[test]
fn a_callback_that_drops_connections_or_talks_nonsense_is_retried() {
    let rig = Rig::new(&[QUICK_RETRIES]);
    rig.hook.on("/a", |post| match post.repeat {
        0..3 => vec![Act::Close],
        3 => vec![write("SSH-2.0-OpenSSH\r\n\r\n")],
        _ => status(200),
    });
    rig.agent().subscribe(&rig.notes("/a"));
    rig.note("e1");
    until("the delivery", || (rig.counted("delivered") == 1).then_some(()));
    assert_eq!((rig.hook.posts("/a").len(), rig.counted("failed")), (5, json!(4)));
}

#[test]
fn a_callback_that_refuses_connections_is_retried() {
    let rig = Rig::new(&[("CALLBACKS__RETRY_DELAYS", &"100ms,".repeat(200))]);
    let (id, hook) = (rig.agent().subscribe(&rig.notes("/a")), &rig.hook);
    hook.close();
    rig.note("e1");
    assert_eq!(
        rig.actor_when(&id, "last_error_detail", "the connection was refused")["last_error"],
        "connection_refused"
    );
    let again = Hook::on_listener(
        until("the port", || std::net::TcpListener::bind(hook.origin.replace("https://", "")).ok()),
        true,
        rig.hook.certificate.clone(),
    );
    assert_eq!(again.wait("/a", 1)[0].id(), "e1");
}

#[test]
#[ignore = "gives the router a hosts file of its own, which needs root"]
fn a_callback_whose_name_stops_resolving_is_retried() {
    let delays = "100ms,".repeat(200);
    let mut rig = Rig::prepare(&format!("{SHIPPED}{NOTE_TYPE}"), &[("CALLBACKS__RETRY_DELAYS", &delays)]);
    let hosts = rig.process.path("hosts");
    let name = |name: &str| std::fs::write(&hosts, format!("127.0.0.1 {name}\n")).unwrap();
    name("localhost");
    std::fs::write(rig.process.path("nsswitch.conf"), "hosts: files\n").unwrap();
    let script = r#"for file in hosts nsswitch.conf; do mount --bind $file /etc/$file || exit; done; exec "$@""#;
    rig.process.wrapper = ["unshare", "--mount", "sh", "-c", script, "sh"].map(String::from).into();
    let mut rig = rig.started();
    let id =
        rig.agent().subscribe(&subscription(NOTE, json!({}), &rig.hook.url("/a").replace("127.0.0.1", "localhost")));
    name("another");
    // So that the connection of the challenge is gone.
    rig.restart(Signal::TERM);
    rig.note("e1");
    let actor = rig.actor_when(&id, "last_error", "connection_refused");
    assert!(actor["last_error_detail"].as_str().unwrap().contains("resolve"), "{actor}");
    name("localhost");
    assert_eq!(rig.hook.wait("/a", 1)[0].id(), "e1");
}

#[test]
fn a_callback_at_an_ipv6_literal_works() {
    let Ok(listener) = std::net::TcpListener::bind("[::1]:0") else {
        return eprintln!("skipped: this machine has no IPv6 loopback");
    };
    let rig = Rig::new(&[("CALLBACKS__ALLOW_NETWORKS", "::1/128")]);
    let hook = Hook::on_listener(listener, true, rig.hook.certificate.clone());
    rig.agent().subscribe(&subscription(NOTE, json!({}), &hook.url("/a")));
    rig.note("e1");
    assert_eq!(hook.wait("/a", 1)[0].headers["host"], hook.origin.replace("https://", ""));
}

#[test]
fn the_operator_is_told_what_is_wrong_with_a_certificate() {
    let cases: [(fn(&mut rcgen::CertificateParams), _); 4] = [
        (|params| params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained), "CA:FALSE"),
        (|params| params.subject_alt_names.truncate(0), "for another name"),
        (|params| params.not_after = rcgen::date_time_ymd(2001, 1, 1), "has expired"),
        (|params| params.distinguished_name.push(rcgen::DnType::CommonName, "unknown"), "intermediate certificates"),
    ];
    for (change, cause) in cases {
        let (rig, certificate) = (Rig::prepare(NOTE_TYPE, &[]), signing::changed_certificate(change));
        if !cause.contains("intermediate") {
            std::fs::write(rig.process.path("ca.pem"), &certificate.pem).unwrap();
        }
        let hook = Hook::on_listener(std::net::TcpListener::bind("127.0.0.1:0").unwrap(), true, certificate.into());
        let rig = Rig { hook, ..rig }.started();
        assert_eq!(rig.agent().fails("events/subscribe", &rig.notes("/a"), -32015)["data"]["reason"], "tls_error");
        let refusals = until("the refusal", || Some(rig.get("/api/refusals")).filter(|list| list["data"] != json!([])));
        assert!(refusals.to_string().contains(cause), "{refusals}");
    }
}
