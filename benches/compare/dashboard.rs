//! The dashboard's pages, with many subscriptions of which few fail.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::load::{FIRST_ROW, Shape, percentile};
use crate::process::ADMIN_KEY;
use crate::report::{Goal, Report};
use crate::system::{Kind, NAME, System};
use crate::wire::header;

const FAILING: usize = 10;

async fn sign_in(system: &System) -> String {
    let mut connection = system.connect().await;
    connection.send("POST /dashboard/sign-in HTTP/1.1\r\n", format!("key={ADMIN_KEY}").as_bytes()).await;
    let (head, _) = connection.reader.message().await.unwrap();
    String::from_utf8_lossy(header(&connection.reader.buffer[head], "set-cookie").unwrap()).split(';').take(1).collect()
}

pub async fn dashboard(report: &Report) {
    let system =
        System::subscribed(Kind::Rookery, Shape { subscriptions: 100_000 - FAILING as u64, ..FIRST_ROW }).await;
    system.subscribe_each(NAME, "/fail", FAILING, |index| json!({ "key": format!("failing{index}") })).await;
    let event = |index| {
        let data = json!({ "key": format!("failing{index}"), "seq": 0, "sent": 0, "text": "" });
        json!({ "name": NAME, "id": format!("e{index}"), "data": data })
    };
    system.admin("POST", "/api/events?workspace=w0", (0..FAILING).map(event).collect()).await;
    let failing = loop {
        match system.admin("GET", "/api/attention", Value::Null).await["data"][0].clone() {
            concern if concern["count"] == FAILING => break concern["things"][0]["id"].as_str().unwrap().to_owned(),
            _ => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    };
    let (cookie, mut connection) = (sign_in(&system).await, system.connect().await);
    for (name, path, shown, goal) in [
        ("the overview, with 10 of 100,000 failing", "", "10 webhooks", Goal::AtMost(100.0)),
        ("the list of failing ones", "/webhooks?health=failing", "failing9", Goal::AtMost(100.0)),
        ("a page of all", "/webhooks", "Next page", Goal::None),
        ("a search that finds none", "/webhooks?search=key+%3D+1", "searches more", Goal::None),
        ("a failing one", &format!("/webhooks/{failing}"), "status 500", Goal::None),
        ("its event's trace", "/events/e0", "retrying", Goal::None),
    ] {
        let (head, mut times) = (format!("GET /dashboard{path} HTTP/1.1\r\ncookie: {cookie}\r\n"), Vec::new());
        for _ in 0..21 {
            let began = Instant::now();
            let page = connection.call(&head, b"").await;
            times.push(began.elapsed().as_secs_f64() * 1000.0);
            assert!(String::from_utf8_lossy(&page).contains(shown), "{name} lacks {shown}");
        }
        times.sort_by(f64::total_cmp);
        report.figure(
            name,
            times[20],
            " ms",
            goal,
            format!("the slowest of 21; the median is {:.1} ms", percentile(&times, 0.5)),
        );
    }
}
