//! Webhook deliveries and subscribes, when nothing goes wrong.

use std::io::Write;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::load::{FIRST_ROW, Form, Shape, percentile};
use crate::report::{Goal, Report, WARM_UP, duration, warm_speed};
use crate::system::{Kind, System};

pub const ALL_MATCH: Shape = Shape { fan_out: 100, ..FIRST_ROW };

pub async fn table(report: &Report) {
    report.against_sdk("100 subscriptions, one match each", FIRST_ROW, Goal::AtLeast(6.0)).await;
    report.against_sdk("100 subscriptions, all match", ALL_MATCH, Goal::AtLeast(9.0)).await;
    let many = Shape { subscriptions: 10_000, ..FIRST_ROW };
    report.against_first_row("10,000 subscriptions, one match each", many, Goal::AtLeast(0.85)).await;
    for (what, shape) in [("one match each", FIRST_ROW), ("all match", ALL_MATCH), ("10,000 subscriptions", many)] {
        report.against_release(what, shape, Goal::AtLeast(0.95)).await;
    }
    report.against_first_row("the first row again, which shows the noise", FIRST_ROW, Goal::None).await;
}

pub async fn latency(report: &Report) {
    let mut sorted = Vec::new();
    for kind in [Kind::Sdk, Kind::Rookery] {
        let system = System::subscribed(kind, FIRST_ROW).await;
        FIRST_ROW.latencies(&system, 200, WARM_UP).await;
        sorted.push(FIRST_ROW.latencies(&system, 200, duration()).await);
    }
    // An append and its fsync, on the same disk and at the same rate.
    let mut file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut sync = |_| {
        std::thread::sleep(Duration::from_millis(5));
        let began = Instant::now();
        file.write_all(&[1; 1024]).and_then(|()| file.sync_data()).unwrap();
        began.elapsed().as_secs_f64() * 1000.0
    };
    let mut syncs: Vec<_> = (0..400).map(&mut sync).collect();
    syncs.sort_by(f64::total_cmp);
    let ([sdk, own], fsync) =
        ([&sorted[0], &sorted[1]].map(|sorted| percentile(sorted, 0.99)), percentile(&syncs, 0.5));
    let detail = format!(
        "{:.2}× SDK ({sdk:.2} ms); medians {:.2} and {:.2} ms; one fsync {fsync:.2} ms",
        own / sdk,
        percentile(&sorted[1], 0.5),
        percentile(&sorted[0], 0.5)
    );
    report.figure("p99 from ingest to callback at 200 events/s", own, " ms", Goal::AtMost(sdk / 2.0 + fsync), detail);
}

pub async fn forms(report: &Report) {
    let cases = [
        ("with source ids", Shape { has_ids: true, ..FIRST_ROW }),
        ("arrays of 50", Shape { form: Form::Array(50), ..FIRST_ROW }),
        ("NDJSON of 1,000", Shape { form: Form::Lines(1000), ..FIRST_ROW }),
        ("NDJSON of 1,000, with source ids", Shape { form: Form::Lines(1000), has_ids: true, ..FIRST_ROW }),
    ];
    for (what, shape) in cases {
        report.against_first_row(what, shape, Goal::None).await;
    }
    for (what, bytes) in [("200 B", 200), ("32 KiB", 32 << 10), ("250 KiB", 250 << 10)] {
        report.against_sdk(&format!("payloads of {what}"), Shape { bytes, ..FIRST_ROW }, Goal::None).await;
    }
    let too_large = Shape { bytes: 260 << 10, ..FIRST_ROW };
    report.against_first_row("payloads of 260 KiB, cut to fit", too_large, Goal::None).await;
}

pub async fn shapes(report: &Report) {
    let many = Shape { subscriptions: 10_000, ..FIRST_ROW };
    let cases = [
        ("10,000 subscriptions, 100 match", Shape { fan_out: 100, ..many }),
        ("10,000 subscriptions, all match", Shape { fan_out: 10_000, ..many }),
        ("10,000 subscriptions in 10,000 workspaces", Shape { workspaces: 10_000, ..many }),
        ("10,000 subscriptions that share their first filter", Shape { shares_a_filter: true, ..many }),
    ];
    for (what, shape) in cases {
        report.against_first_row(what, shape, Goal::None).await;
    }
}

pub async fn slow(report: &Report) {
    for (subscriptions, goal) in [(1, 300.0), (1000, 10_000.0)] {
        let shape = Shape { subscriptions, ..FIRST_ROW };
        let system = System::subscribed(Kind::Rookery, shape).await;
        system.receiver.tally.delay.set(Duration::from_millis(100));
        let speed = warm_speed(&system, shape).await;
        report.figure(
            &format!("callbacks that take 100 ms, subscriptions: {subscriptions}"),
            speed.per_second(),
            "/s",
            Goal::AtLeast(goal),
            speed,
        );
    }
}

/// Rookery challenges every new subscription here. The SDK does so once, as they share a URL.
pub async fn subscribing(report: &Report) {
    let mut rates = Vec::new();
    for (kind, count) in [(Kind::Rookery, 30_000), (Kind::Sdk, 6_000)] {
        let system = System::start(kind).await;
        let round = async |first: usize, count| {
            system
                .each(count, async |index, connection| {
                    drop(
                        connection
                            .json(&system.subscribe(
                                0,
                                json!({ "key": format!("k{}", first + index) }),
                                "/ok",
                                kind == Kind::Sdk,
                            ))
                            .await,
                    )
                })
                .await
        };
        round(0, 1).await;
        round(1, 2000).await;
        rates.push([round(10_000, count).await, round(10_000, count).await]);
    }
    for (index, what) in ["subscribe, with a challenge", "renewal"].into_iter().enumerate() {
        let (own, sdk) = (rates[0][index], rates[1][index]);
        report.figure(what, own / sdk, "× SDK", Goal::AtLeast(3.0), format_args!("{own:.0}/s; SDK {sdk:.0}/s"));
    }
}
