//! Callbacks that hang or are down, and routers that are stopped.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::load::{FIRST_ROW, Shape, percentile};
use crate::report::{Goal, Report, WARM_UP, duration};
use crate::system::{Kind, System, release};
use crate::throughput::ALL_MATCH;
use crate::turns::shapes_in_turns;
use crate::wire::Connection;

/// Adds subscriptions whose callback never answers (`/hang`), answers only once (`/hang-later`) or answers 500 (`/fail`).
async fn add_bad(system: &System, count: usize, path: &str, arguments: fn(usize) -> Value) {
    let subscribe = async |index, connection: &mut Connection| {
        connection.json(&system.subscribe(0, arguments(index), &format!("{path}/{index}"), true)).await;
    };
    system.each(count, subscribe).await;
}

/// 1,000 bad callbacks beside the 100 healthy ones, on the same host and port.
pub async fn fairness(report: &Report) {
    let by_key: fn(usize) -> Value = |index| json!({ "key": format!("k{}", index % 100) });
    let all = |index: usize| json!({ "not": [format!("other {index}")] });
    let cases = [
        ("hang, ten matching each event", "/hang", by_key, FIRST_ROW, 0),
        ("hang, all matching", "/hang", all, FIRST_ROW, 0),
        ("hang, with all 1,100 matching", "/hang", all, ALL_MATCH, 0),
        ("hang, ten matching each of 64 KiB", "/hang", by_key, Shape { bytes: 64 << 10, ..FIRST_ROW }, 0),
        ("answer once and then hang, all matching", "/hang-later", all, FIRST_ROW, 0),
        ("do so, while the healthy take 100 ms", "/hang-later", all, FIRST_ROW, 100),
        ("answer 500, all matching", "/fail", all, FIRST_ROW, 0),
    ];
    // Long enough for the first attempts to hang, time out and be made again.
    let long = duration().max(Duration::from_secs(15));
    for (what, path, arguments, shape, answer_ms) in cases {
        let start = async |kind, bad| {
            let system = System::subscribed(kind, shape).await;
            system.receiver.tally.delay.set(Duration::from_millis(answer_ms));
            // Until a callback has answered once, nothing tells it from those that hang.
            shape.fill(&system, 100).await;
            system.receiver.tally.wait_for(100 * shape.fan_out).await;
            add_bad(&system, bad, path, arguments).await;
            system
        };
        let (beside, alone) = (start(Kind::Rookery, 1000).await, start(Kind::Rookery, 0).await);
        let speeds = shapes_in_turns(long, (&beside, shape), (&alone, shape)).await;
        report.ratio(&format!("beside 1,000 that {what}"), speeds, "alone", Goal::AtLeast(0.7));
        drop((beside, alone));
        if release().is_some() {
            let (own, released) = (start(Kind::Rookery, 1000).await, start(Kind::Release, 1000).await);
            let speeds = shapes_in_turns(long, (&own, shape), (&released, shape)).await;
            report.ratio("    against the release beside the same", speeds, "release", Goal::None);
        }

        // Latency says something about fairness only while the load is under half of what can be delivered.
        let rate = (0.45 * speeds[1].per_second() / shape.fan_out as f64).min(200.0) as u32;
        let latencies = shape.latencies(&start(Kind::Rookery, 1000).await, rate, long).await;
        let (p99, slowest) = (percentile(&latencies, 0.99), percentile(&latencies, 1.0));
        let detail = format!("the slowest {slowest:.0} ms");
        report.figure(&format!("    p99 at {rate} events/s"), p99, " ms", Goal::AtMost(250.0), detail);
    }
}

pub async fn outage(report: &Report) {
    come_back(report, 1).await;
}

pub async fn outages(report: &Report) {
    come_back(report, 10_000).await;
}

async fn come_back(report: &Report, subscriptions: u64) {
    let shape = Shape { subscriptions, ..FIRST_ROW };
    let system = System::subscribed(Kind::Rookery, shape).await;
    tokio::time::sleep(WARM_UP).await;
    let (tally, before) = (&system.receiver.tally, system.mib("VmRSS"));
    tally.is_down.set(true);
    shape.fill(&system, 1_000_000).await;
    tokio::time::sleep(Duration::from_secs(30)).await;
    // The default storage.cache.
    let added = system.mib("VmHWM") - before - 64.0;
    report.figure(
        &format!("a million undelivered over {subscriptions}: memory beyond caches"),
        added,
        " MiB",
        Goal::AtMost(100.0),
        format_args!("at the peak, from {before:.0} MiB"),
    );
    tally.is_down.set(false);
    let began = Instant::now();
    tally.wait_for(1_000_000).await;
    report.figure("  all delivered after the callback recovers", began.elapsed().as_secs_f64(), " s", Goal::None, "");
}

/// One callback hangs through a million events, while the others are delivered to at full speed.
pub async fn repeats(report: &Report) {
    let mut system = System::subscribed(Kind::Rookery, FIRST_ROW).await;
    add_bad(&system, 1, "/hang", |_| json!({})).await;
    let mut rate = 0.0;
    while system.sent.get() < 1_000_000 {
        rate = FIRST_ROW.run(&system, Duration::from_secs(5)).await.per_second();
    }
    for (signal, name, goal) in [(Signal::KILL, "kill -9", 2.0), (Signal::TERM, "SIGTERM", 0.0)] {
        let tally = system.receiver.tally.clone();
        FIRST_ROW.run(&system, Duration::from_millis(3000 + rand::random_range(0..750))).await;
        FIRST_ROW.fill(&system, 20_000).await;
        tally.repeats.set(0);
        system.stop(signal).await;
        system.launch();
        FIRST_ROW.run(&system, WARM_UP).await;
        report.figure(
            &format!("deliveries repeated after {name}"),
            tally.repeats.get() as f64 / rate,
            " s' worth",
            Goal::AtMost(goal),
            format_args!("{} at {rate:.0}/s", tally.repeats.get()),
        );
    }
}
