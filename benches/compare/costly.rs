//! How long a workspace waits behind another whose events are costly to route.

use std::time::Instant;

use serde_json::json;

use crate::load::{FIRST_ROW, Shape};
use crate::report::{Goal, Report};
use crate::system::{Kind, System, mcp, release, request};

const TYPE: &str = r#"
[[events]]
name = "bench.reading"
scope = "bench:read"
filters.above = { field = "/values", op = "min" }
"#;
const SUBSCRIPTIONS: usize = 4000;

pub async fn neighbours(report: &Report) {
    for (events, values) in [(20, 10_000), (20_000, 1)] {
        let what = format!("wait behind {events} events of {values} numbers");
        let own = wait_ms(Kind::Rookery, events, values).await;
        report.figure(&what, own, " ms", Goal::AtMost(1000.0), "");
        if release().is_some() {
            let other = wait_ms(Kind::Release, events, values).await;
            report.figure(&what, own / other, "× release", Goal::None, format_args!("release {other:.0} ms"));
        }
    }
}

/// From the answer to the costly request, until the next event of another workspace has arrived.
async fn wait_ms(kind: Kind, events: usize, values: usize) -> f64 {
    let (mut system, shape) = (System::with(kind, TYPE, &[]).await, Shape { subscriptions: 1, ..FIRST_ROW });
    shape.subscribe(&mut system).await;
    system.add_workspaces(1).await;
    let delivery = json!({ "url": format!("{}/", system.receiver.origin), "secret": crate::signing::secret(1) });
    let subscribe = |index| {
        let params = json!({ "name": "bench.reading", "arguments": { "above": values + index }, "delivery": delivery });
        mcp("/mcp", &system.logins[1], "events/subscribe", params, true)
    };
    system
        .each(SUBSCRIPTIONS, async |index, connection| {
            assert!(connection.json(&subscribe(index)).await["result"].is_object())
        })
        .await;

    let event = json!({ "name": "bench.reading", "workspace": "w1", "data": { "values": Vec::from_iter(0..values) } });
    system.connect().await.json(&request("POST", "/ingest", &system.source, &json!(vec![event; events]))).await;
    let began = Instant::now();
    shape.fill(&system, 50).await;
    system.receiver.tally.wait_for(1).await;
    began.elapsed().as_secs_f64() * 1000.0
}
