//! Callbacks that hang or are down, and routers that are stopped.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;

use crate::load::{FIRST_ROW, Shape, percentile};
use crate::report::{Goal, Report, WARM_UP, duration, warm_speed};
use crate::system::{Kind, System};

/// Adds subscriptions whose callback never answers, each to the events of one of `keys` keys, or with none to all.
async fn add_hanging(system: &System, count: usize, keys: usize) {
    let arguments = |index: usize| index.checked_rem(keys).map_or(json!({}), |key| json!({ "key": format!("k{key}") }));
    system
        .each(count, async |index, connection| {
            drop(connection.json(&system.subscribe(0, arguments(index), &format!("/hang/{index}"), true)).await)
        })
        .await;
}

/// Every event goes to one healthy subscription and to ten that hang.
pub async fn fairness(report: &Report) {
    let mut system = System::start(Kind::Rookery).await;
    FIRST_ROW.subscribe(&mut system).await;
    let alone = warm_speed(&system, FIRST_ROW).await;
    add_hanging(&system, 1000, 100).await;
    // Long enough for the first attempts to hang, time out and be made again.
    let long = duration().max(Duration::from_secs(15));
    let beside = FIRST_ROW.run(&system, long).await;
    report.figure(
        "healthy throughput beside 1,000 that hang",
        beside.per_second / alone.per_second,
        "× alone",
        Goal::AtLeast(0.8),
        format_args!("{beside}; alone {alone}"),
    );

    let mut system = System::start(Kind::Rookery).await;
    FIRST_ROW.subscribe(&mut system).await;
    add_hanging(&system, 1000, 100).await;
    let latencies = FIRST_ROW.latencies(&system, 200, long).await;
    report.figure("their p99 at 200 events/s", percentile(&latencies, 0.99), " ms", Goal::AtMost(100.0), "");
}

pub async fn outage(report: &Report) {
    come_back(report, 1).await;
}

pub async fn outages(report: &Report) {
    come_back(report, 10_000).await;
}

async fn come_back(report: &Report, subscriptions: u64) {
    let (shape, mut system) = (Shape { subscriptions, ..FIRST_ROW }, System::start(Kind::Rookery).await);
    shape.subscribe(&mut system).await;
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
    let mut system = System::start(Kind::Rookery).await;
    FIRST_ROW.subscribe(&mut system).await;
    add_hanging(&system, 1, 0).await;
    let mut rate = 0.0;
    while system.sent.get() < 1_000_000 {
        rate = FIRST_ROW.run(&system, Duration::from_secs(5)).await.per_second;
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
