//! A provider's webhooks coming in, and tool calls passing through to an upstream.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use hmac::{KeyInit, Mac};
use serde_json::json;

use crate::load::{FIRST_ROW, measure, percentile};
use crate::receiver::now_us;
use crate::report::{Goal, Report, WARM_UP, duration};
use crate::system::{Kind, ON_FIRST_CORE, System, mcp};
use crate::turns::in_turns;
use crate::wire::Connection;

const SOURCE: &str = r#"
[[sources]]
name = "github"
kind = "github"
secret_env = "ROOKERY_BENCH_SECRET"
workspace = "w0"
prefix = "bench."
"#;

/// Like GitHub's, the payload is mostly small nested fields.
pub async fn provider(report: &Report) {
    let account = |index| json!({ "login": "octocat", "id": index, "url": "https://api.github.com/users/octocat", "admin": false });
    let filler = json!((0..305).map(account).collect::<Vec<_>>()).to_string();
    let mut system = System::with(Kind::Rookery, SOURCE, &[("BENCH_SECRET", "secret")]).await;
    FIRST_ROW.subscribe(&mut system).await;
    let send = async |connection: &mut Connection, body: &mut Vec<u8>| {
        let seq = system.sent.replace(system.sent.get() + 1);
        body.clear();
        write!(body, r#"{{"seq":{seq},"sent":{},"key":"k{}","text":"","accounts":{filler}}}"#, now_us(), seq % 100)
            .unwrap();
        let signature = hmac::Hmac::<sha2::Sha256>::new_from_slice(b"secret").unwrap().chain_update(&body).finalize();
        let head = format!(
            "POST /ingest/github HTTP/1.1\r\nx-github-event: event\r\nx-github-delivery: d{seq}\r\nx-hub-signature-256: sha256={}\r\n",
            hex::encode(signature.into_bytes())
        );
        connection.call(&head, body).await;
    };
    let plain = System::subscribed(Kind::Rookery, FIRST_ROW).await;
    let speeds = in_turns(
        duration(),
        (&system, async |time| measure(&system, 1, time, &send).await),
        (&plain, async |time| FIRST_ROW.run(&plain, time).await),
    );
    report.ratio(&format!("GitHub webhooks of {} KiB", filler.len() / 1024), speeds.await, "first row", Goal::None);
}

/// Calls go in turn to the example server itself and to Rookery in front of it.
pub async fn upstream(report: &Report) {
    let mut server = Command::new("node");
    server.args([concat!(env!("CARGO_MANIFEST_DIR"), "/examples/upstream/server.ts"), "0"]).stdout(Stdio::piped());
    let mut server = server.spawn().unwrap();
    let greeting = BufReader::new(server.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let url = greeting.rsplit(' ').next().unwrap();
    let endpoint = format!("[[mcp.endpoints]]\npath = \"/mcp\"\nupstream = \"{url}\"\nworkspace = \"w0\"\n");
    let system = System::with(Kind::Rookery, &endpoint, &[]).await;
    let call = mcp(
        "/mcp",
        &system.logins[0],
        "tools/call",
        json!({ "name": "email_mailboxes_create", "arguments": { "name": "a" } }),
        false,
    );
    let mut ways =
        [(Connection::open(url.split('/').nth(2).unwrap()).await, Vec::new()), (system.connect().await, Vec::new())];
    let began = Instant::now();
    while began.elapsed() < WARM_UP + duration() {
        for (connection, times) in &mut ways {
            let sent = Instant::now();
            assert!(connection.json(&call).await["result"]["structuredContent"].is_object());
            times.extend((began.elapsed() > WARM_UP).then(|| sent.elapsed().as_secs_f64() * 1000.0));
        }
    }
    server.kill().and_then(|()| server.wait()).unwrap();
    report_added(report, "what passing through adds at the median", ways.map(|(_, times)| times), Goal::AtMost(0.3));
}

/// The same for a stdio server, against a second copy that is called through its own pipes.
pub async fn stdio(report: &Report) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/node_modules/.bin/mcp-server-everything");
    let node = which::which("node").unwrap();
    let endpoint = format!("[[mcp.endpoints]]\ncommand = [{node:?}, {script:?}]\nworkspace = \"w0\"\n");
    let system = System::with(Kind::Rookery, &endpoint, &[]).await;
    let mut connection = system.connect().await;
    // On the router's core, where its own copy runs.
    let mut server = Command::new(ON_FIRST_CORE[0]);
    server
        .args(&ON_FIRST_CORE[1..])
        .arg(node)
        .arg(script)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut server = server.spawn().unwrap();
    let (mut input, mut output) = (server.stdin.take().unwrap(), BufReader::new(server.stdout.take().unwrap()).lines());

    for bytes in [100, 100_000] {
        let params = json!({ "name": "echo", "arguments": { "message": "x".repeat(bytes) } });
        let line = format!("{}\n", json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params }));
        let call = mcp("/mcp", &system.logins[0], "tools/call", params, false);
        let (began, mut times) = (Instant::now(), [Vec::new(), Vec::new()]);
        while began.elapsed() < WARM_UP + duration() {
            for (is_through, times) in [false, true].into_iter().zip(&mut times) {
                let sent = Instant::now();
                let answer = if is_through {
                    connection.json(&call).await
                } else {
                    input.write_all(line.as_bytes()).unwrap();
                    serde_json::from_str(&output.next().unwrap().unwrap()).unwrap()
                };
                assert!(answer["result"]["content"][0]["text"].as_str().unwrap().len() > bytes);
                times.extend((began.elapsed() > WARM_UP).then(|| sent.elapsed().as_secs_f64() * 1000.0));
            }
        }
        report_added(report, &format!("what passing {bytes} bytes each way adds at the median"), times, Goal::None);
    }
    server.kill().and_then(|()| server.wait()).unwrap();
}

fn report_added(report: &Report, what: &str, times: [Vec<f64>; 2], goal: Goal) {
    let [direct, through] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        percentile(&times, 0.5)
    });
    report.figure(what, through - direct, " ms", goal, format!("{through:.2} ms against {direct:.2} ms"));
}
