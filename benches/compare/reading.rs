//! Push, poll and replay.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::load::{FIRST_ROW, Shape};
use crate::report::{Goal, Report, duration};
use crate::system::{Kind, NAME, System, mcp};
use crate::wire::{Connection, find};

fn request(system: &System, method: &str, mut params: Value) -> (String, String) {
    params["name"] = NAME.into();
    mcp("/mcp", &system.logins[0], method, params, true)
}

async fn cursor(system: &System) -> Value {
    system.connect().await.json(&request(system, "events/poll", json!({}))).await["result"]["cursor"].take()
}

async fn open_stream(system: &System, params: Value) -> Connection {
    let (mut connection, (head, body)) = (system.connect().await, request(system, "events/stream", params));
    connection.send(&head, body.as_bytes()).await;
    connection.reader.message().await.unwrap();
    connection
}

fn count_events(text: &[u8]) -> u64 {
    memchr::memmem::find_iter(text, br#""eventId""#).count() as u64
}

/// Events a second that reach 100 streams which all match, from ingest on.
async fn push(kind: Kind) -> f64 {
    let system = System::start(kind).await;
    let tally = system.receiver.tally.clone();
    tally.fan_out.set(100);
    for _ in 0..100 {
        let (mut connection, tally) = (open_stream(&system, json!({})).await, tally.clone());
        tokio::task::spawn_local(async move {
            while let Some(chunk) = connection.reader.chunk().await {
                tally.delivered.set(tally.delivered.get() + count_events(chunk));
                tally.progress.notify_waiters();
            }
        });
    }
    crate::report::warm_speed(&system, crate::throughput::ALL_MATCH).await.per_second()
}

/// Polls to the end of the log, and returns how many events and polls that was.
async fn poll_all(system: &System, connection: &mut Connection, mut params: Value) -> (u64, u64) {
    let (mut events, mut polls) = (0, 0);
    loop {
        let (head, body) = request(system, "events/poll", params.clone());
        let answer = connection.call(&head, body.as_bytes()).await;
        (events, polls) = (events + count_events(&answer), polls + 1);
        let tail = &answer[memchr::memmem::rfind(&answer, br#""cursor":""#).unwrap() + 10..];
        params["cursor"] = str::from_utf8(&tail[..find(tail, b"\"").unwrap()]).unwrap().into();
        if find(tail, br#""hasMore":true"#).is_none() {
            return (events, polls);
        }
    }
}

/// Events a second in pages of 100, and empty polls a second.
async fn poll(kind: Kind) -> [f64; 2] {
    let system = System::start(kind).await;
    let first = cursor(&system).await;
    FIRST_ROW.fill(&system, 5_000).await;
    let mut rates = [0.0; 2];
    for (rate, (cursor, expected)) in rates.iter_mut().zip([(first, 5_000), (cursor(&system).await, 0)]) {
        let (began, done) = (Instant::now(), Cell::new(0));
        let poller = async |_| {
            let mut connection = system.connect().await;
            while began.elapsed() < duration() {
                let (events, polls) =
                    poll_all(&system, &mut connection, json!({ "cursor": cursor, "maxEvents": 100 })).await;
                assert_eq!(events, expected);
                done.set(done.get() + events.max(polls));
            }
        };
        join_all((0..16).map(poller)).await;
        *rate = done.get() as f64 / began.elapsed().as_secs_f64();
    }
    rates
}

pub async fn streams(report: &Report) {
    let ([own_pages, own_empty], [sdk_pages, sdk_empty]) = (poll(Kind::Rookery).await, poll(Kind::Sdk).await);
    let pushed = ("events pushed to 100 streams", push(Kind::Rookery).await, push(Kind::Sdk).await);
    for (what, own, sdk) in
        [pushed, ("events polled, 100 in a page", own_pages, sdk_pages), ("empty polls", own_empty, sdk_empty)]
    {
        report.figure(what, own / sdk, "× SDK", Goal::AtLeast(4.0), format_args!("{own:.0}/s; SDK {sdk:.0}/s"));
    }

    let system = System::start(Kind::Rookery).await;
    let (before, mut open) = (system.mib("VmRSS"), Vec::new());
    for index in 0..10_000 {
        open.push(
            open_stream(&system, json!({ "arguments": { "key": format!("k{index}") }, "heartbeatMs": 1000 })).await,
        );
    }
    tokio::time::sleep(Duration::from_secs(5)).await;
    report.figure(
        "memory for each of 10,000 idle streams",
        (system.mib("VmRSS") - before) * 1024.0 / 10_000.0,
        " KiB",
        Goal::AtMost(50.0),
        "",
    );
}

pub async fn replay(report: &Report) {
    let system = System::start(Kind::Rookery).await;
    let first = cursor(&system).await;
    Shape { subscriptions: 100_000, ..FIRST_ROW }.fill(&system, 1_000_000).await;

    let (mut connection, began) = (open_stream(&system, json!({ "cursor": first })).await, Instant::now());
    let (mut events, mut memory) = (0, Vec::new());
    while events < 1_000_000 {
        events += count_events(connection.reader.chunk().await.unwrap());
        if events / 100_000 > memory.len() as u64 {
            memory.push(system.mib("VmRSS"));
        }
    }
    let growth = memory.iter().copied().fold(0.0, f64::max) - memory[0];
    let detail = format!("{:.0} events/s, from {:.0} MiB", 1e6 / began.elapsed().as_secs_f64(), memory[0]);
    report.figure("memory growth while a stream replays a million events", growth, " MiB", Goal::AtMost(20.0), detail);

    let (mut connection, began) = (system.connect().await, Instant::now());
    let (events, polls) =
        poll_all(&system, &mut connection, json!({ "cursor": first, "arguments": { "key": "k5" } })).await;
    assert_eq!((events, polls), (10, 1));
    report.figure("one poll for 10 events in a million", began.elapsed().as_secs_f64() * 1000.0, " ms", Goal::None, "");
}
