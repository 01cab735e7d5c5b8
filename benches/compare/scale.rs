//! Many subscriptions, long logs and long runs.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::load::{FIRST_ROW, Shape, Speed, percentile};
use crate::report::{Goal, Report, WARM_UP, duration, speed};
use crate::system::{Kind, NAME, System, mcp, own_cpu_seconds};
use crate::turns::shapes_in_turns;

/// 10,000 subscriptions, each made with a cursor from before its 100 events in a log of a million.
pub async fn drain(report: &Report) {
    let (shape, system) = (Shape { subscriptions: 10_000, ..FIRST_ROW }, System::start(Kind::Rookery).await);
    let poll = mcp("/mcp", &system.logins[0], "events/poll", json!({ "name": NAME }), true);
    let cursor = system.connect().await.json(&poll).await["result"]["cursor"].take();
    shape.fill(&system, 1_000_000).await;
    system.receiver.tally.fan_out.set(1);
    let (began, cpu, load) = (Instant::now(), system.cpu_seconds(), own_cpu_seconds());
    let subscribe = async |index: usize, connection: &mut crate::wire::Connection| {
        let (head, body) = system.subscribe(0, json!({ "key": format!("k{index}") }), "/ok", true);
        connection
            .call(&head, body.replacen(r#""params":{"#, &format!(r#""params":{{"cursor":{cursor},"#), 1).as_bytes())
            .await;
    };
    system.each(10_000, subscribe).await;
    system.receiver.tally.wait_for(1_000_000).await;
    let (seconds, system_cpu) = (began.elapsed().as_secs_f64(), system.cpu_seconds() - cpu);
    let drained = Speed { delivered: 1e6, seconds, system_cpu, load_cpu: own_cpu_seconds() - load };
    drop(system);
    let speeds = [drained, speed(Kind::Rookery, FIRST_ROW).await];
    report.ratio("10,000 subscriptions, each 100 behind, drain", speeds, "first row", Goal::AtLeast(0.5));
}

pub async fn million(report: &Report) {
    let (shape, mut system) = (Shape { subscriptions: 1_000_000, ..FIRST_ROW }, System::start(Kind::Rookery).await);
    let before = system.mib("VmRSS");
    shape.subscribe(&mut system).await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    let cpu = system.cpu_seconds();
    tokio::time::sleep(duration()).await;
    report.figure(
        "1,000,000 subscriptions: CPU when idle",
        (system.cpu_seconds() - cpu) / duration().as_secs_f64() * 100.0,
        "% of a core",
        Goal::AtMost(1.0),
        "",
    );
    report.figure("  memory for each", (system.mib("VmRSS") - before) * 1024.0 / 1e6, " KiB", Goal::AtMost(2.5), "");
    let few = System::subscribed(Kind::Rookery, FIRST_ROW).await;
    let speeds = shapes_in_turns(duration(), (&system, shape), (&few, FIRST_ROW)).await;
    report.ratio("  one match each", speeds, "first row", Goal::None);
    drop(few);

    let lists = [
        "/api/subscriptions",
        "/api/subscriptions?workspace=w0&name=bench.event",
        "/api/subscriptions?workspace=none",
        "/api/logins",
        "/debug/actors",
    ];
    let browse = async {
        let mut slowest = 0.0_f64;
        for list in lists.iter().cycle().take(100) {
            tokio::time::sleep(duration() / 120).await;
            let began = Instant::now();
            system.admin("GET", list, Value::Null).await;
            slowest = slowest.max(began.elapsed().as_secs_f64() * 1000.0);
        }
        slowest
    };
    let (slowest, latencies) = tokio::join!(browse, shape.latencies(&system, 200, duration()));
    let detail = format!("deliveries meanwhile: p99 {:.2} ms", percentile(&latencies, 0.99));
    report.figure("  the slowest of 100 admin and debug pages", slowest, " ms", Goal::AtMost(50.0), detail);

    while system.sent.get() < 1_000_000 {
        shape.run(&system, WARM_UP).await;
    }
    for (signal, name) in [(Signal::KILL, "kill -9"), (Signal::TERM, "SIGTERM")] {
        system.stop(signal).await;
        let began = Instant::now();
        system.launch();
        system.admin("GET", "/readyz", Value::Null).await;
        let ready = began.elapsed().as_secs_f64();
        shape.run(&system, WARM_UP).await;
        report.figure(
            &format!("  ready with a million events, after {name}"),
            ready,
            " s",
            Goal::AtMost(15.0),
            format_args!("{:.0} MiB", system.mib("VmRSS")),
        );
    }
}

/// Ten minutes at full speed, with a retention of one.
pub async fn soak(report: &Report) {
    let mut system =
        System::with(Kind::Rookery, "", &[("STORAGE__RETENTION", "1m"), ("CALLBACKS__RETRY_DELAYS", "5s,30s")]).await;
    let shape = Shape { has_ids: true, ..FIRST_ROW };
    shape.subscribe(&mut system).await;
    let mut samples = Vec::new();
    for _ in 0..30 {
        samples.push([shape.run(&system, duration() * 2).await.per_second(), system.mib("VmRSS"), system.disk_mib()]);
    }
    for (index, (what, unit, goal)) in [
        ("throughput", "/s", Goal::AtLeast(0.9)),
        ("memory", " MiB", Goal::AtMost(1.1)),
        ("disk", " MiB", Goal::AtMost(1.1)),
    ]
    .into_iter()
    .enumerate()
    {
        let [early, late] =
            [9..15, 24..30].map(|range| samples[range].iter().map(|sample| sample[index]).sum::<f64>() / 6.0);
        report.figure(
            &format!("{what}: minutes 9 and 10 against 4 and 5"),
            late / early,
            "×",
            goal,
            format_args!("{late:.0}{unit} against {early:.0}{unit}"),
        );
    }
}
