//! Tool calls passing through to an upstream.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::json;

use crate::load::percentile;
use crate::report::{Goal, Report, WARM_UP, duration};
use crate::system::{Kind, ON_FIRST_CORE, System, mcp};
use crate::wire::Connection;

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
