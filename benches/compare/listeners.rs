//! Listeners, `rookery listen`, and the wakes of coding agents.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::load::FIRST_ROW;
use crate::report::{Goal, Report, duration};
use crate::system::{Kind, NAME, System, request};

const IDLE: usize = 10_000;
/// The default limit of one login.
const FOR_EACH_LOGIN: usize = 1000;

pub async fn listeners(report: &Report) {
    idle(report).await;
    let system = System::start(Kind::Rookery).await;
    let rows = [
        ("printed", 200_000, &[][..]),
        ("with --exec and --batch", 200_000, &["--exec", "cat", "--batch"]),
        ("with --exec", 2000, &["--exec", "cat"]),
    ];
    for (what, events, options) in rows {
        let listen = |count: usize| {
            let words = ["listen", NAME, "--workspace", "w0", "--name", what, "--count", &count.to_string()];
            let mut command = Command::new(&system.process.program);
            command.args(words).args(options).envs(system.process.variables.iter().cloned());
            command.env("ROOKERY_URL", &system.process.url).stdout(Stdio::null()).stderr(Stdio::null());
            assert!(command.status().unwrap().success());
        };
        listen(0);
        FIRST_ROW.fill(&system, events as _).await;
        let began = Instant::now();
        listen(events);
        let rate = events as f64 / began.elapsed().as_secs_f64();
        report.figure(&format!("a backlog through `rookery listen`, {what}"), rate, "/s", Goal::None, "");
    }
}

async fn idle(report: &Report) {
    let mut system = System::start(Kind::Rookery).await;
    system.add_workspaces(IDLE / FOR_EACH_LOGIN - 1).await;
    let (before, mut open) = (system.mib("VmRSS"), Vec::new());
    for index in 0..IDLE {
        let terms = json!({ "client": "bench", "types": [NAME], "arguments": { "key": format!("k{index}") } });
        let path = format!("/self/listeners/l{index}/hold");
        let (head, body) = request("POST", &path, &system.logins[index / FOR_EACH_LOGIN], &terms);
        let mut connection = system.connect().await;
        connection.send(&head, body.as_bytes()).await;
        connection.reader.message().await.unwrap();
        open.push(connection);
    }
    assert_eq!(system.admin("GET", "/debug/actors?limit=1", Value::Null).await["registry"]["streams"], IDLE);
    // At least one heartbeat each.
    let (cpu, time) = (system.cpu_seconds(), duration().max(Duration::from_secs(12)));
    tokio::time::sleep(time).await;
    let share = (system.cpu_seconds() - cpu) / time.as_secs_f64() * 100.0;
    let memory = (system.mib("VmRSS") - before) * 1024.0 / IDLE as f64;
    let detail = format!("{share:.1}% of a core");
    report.figure("memory for each of 10,000 idle listeners, held", memory, " KiB", Goal::AtMost(32.0), detail);
    for list in ["/api/listeners", "/api/listeners/l5"] {
        let began = Instant::now();
        system.admin("GET", list, Value::Null).await;
        report.figure(&format!("  {list}"), began.elapsed().as_secs_f64() * 1000.0, " ms", Goal::None, "");
    }
}

/// The router, the agent and the mock model share both cores, as on a user's machine.
pub async fn agents(report: &Report) {
    let mut node = Command::new("taskset");
    node.args(["-c", "0,1", "node", concat!(env!("CARGO_MANIFEST_DIR"), "/benches/agents.ts")]);
    let output = node.env("ROOKERY_BINARY", env!("CARGO_BIN_EXE_rookery")).stderr(Stdio::inherit()).output().unwrap();
    let times: BTreeMap<String, Vec<f64>> = serde_json::from_slice(&output.stdout).expect("it needs `npm ci`");
    for (agent, mut times) in times {
        times.sort_by(f64::total_cmp);
        let (median, slowest) = (times[times.len() / 2], times[times.len() - 1]);
        let what = format!("{agent}: from ingest to the model's request");
        report.figure(&what, median, " ms", Goal::AtMost(150.0), format_args!("the slowest {slowest:.0} ms"));
    }
}
