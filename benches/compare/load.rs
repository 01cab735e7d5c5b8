//! Subscriptions and events of a given shape, sent as fast as they are delivered or at a steady rate.

use std::io::Write;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde_json::json;

use crate::receiver::now_us;
use crate::system::{CONNECTIONS, NAME, System, own_cpu_seconds};
use crate::wire::Connection;

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Single,
    Array(u64),
    Lines(u64),
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub subscriptions: u64,
    /// How many of them each event matches.
    pub fan_out: u64,
    pub workspaces: u64,
    /// Whether each also gives a filter that all share, and that sorts first.
    pub shares_a_filter: bool,
    pub bytes: usize,
    pub form: Form,
    pub has_ids: bool,
}

pub const FIRST_ROW: Shape = Shape {
    subscriptions: 100,
    fan_out: 1,
    workspaces: 1,
    shares_a_filter: false,
    bytes: 1024,
    form: Form::Single,
    has_ids: false,
};

/// What a load got done, and the times that took, in seconds.
#[derive(Clone, Copy, Default)]
pub struct Speed {
    pub delivered: f64,
    pub seconds: f64,
    pub system_cpu: f64,
    pub load_cpu: f64,
}

impl Speed {
    pub fn per_second(self) -> f64 {
        self.delivered / self.seconds
    }

    /// The system's CPU time for each delivery, in microseconds.
    pub fn cpu_us(self) -> f64 {
        self.system_cpu * 1e6 / self.delivered
    }
}

impl std::ops::AddAssign for Speed {
    fn add_assign(&mut self, more: Self) {
        self.delivered += more.delivered;
        self.seconds += more.seconds;
        self.system_cpu += more.system_cpu;
        self.load_cpu += more.load_cpu;
    }
}

/// Where the load's own core is busy nearly all the time, that was the limit.
impl std::fmt::Display for Speed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (rate, cpu, load) = (self.per_second(), self.cpu_us(), self.load_cpu / self.seconds * 100.0);
        write!(f, "{rate:.0}/s ({cpu:.1} µs of CPU each, load's core {load:.0}%)")
    }
}

impl Shape {
    fn keys(&self) -> u64 {
        self.subscriptions / self.fan_out
    }

    pub async fn subscribe(&self, system: &mut System) {
        system.receiver.tally.fan_out.set(self.fan_out);
        system.add_workspaces(self.workspaces as usize - 1).await;
        let subscribe = async |index: usize, connection: &mut Connection| {
            let (key, copy) = (index as u64 / self.fan_out, index as u64 % self.fan_out);
            let mut arguments = json!({ "key": format!("k{key}") });
            if self.shares_a_filter {
                arguments["group"] = "all".into();
            }
            if self.fan_out > 1 {
                arguments["not"] = json!([copy.to_string()]);
            }
            let made =
                connection.json(&system.subscribe((key % self.workspaces) as usize, arguments, "/ok", true)).await;
            let id = made["result"]["id"].as_str().unwrap().into();
            system.receiver.tally.copies.borrow_mut().extend((copy > 0).then_some((id, copy)));
        };
        // One first, so that the rest find its URL verified.
        system.each(1, &subscribe).await;
        system
            .each(self.subscriptions as usize - 1, async |index, connection| subscribe(index + 1, connection).await)
            .await;
    }

    pub fn batch(&self) -> u64 {
        match self.form {
            Form::Single => 1,
            Form::Array(count) | Form::Lines(count) => count,
        }
    }

    pub fn payload(&self, out: &mut Vec<u8>, seq: u64, text: &str) {
        // A large prime, so that consecutive events go to keys that were not subscribed one after the other.
        let key = seq * 7_368_787 % self.keys();
        write!(out, r#"{{"seq":{seq},"sent":{},"group":"all","key":"k{key}","text":"{text}"}}"#, now_us()).unwrap();
    }

    pub fn text(&self) -> String {
        "The quick brown fox jumps over the lazy dog. ".chars().cycle().take(self.bytes - 68).collect()
    }

    /// Sends the next request's worth of events, again if the system asks for a pause.
    async fn send(
        &self,
        system: &System,
        connection: &mut Connection,
        (head, text): &(String, String),
        body: &mut Vec<u8>,
    ) {
        let first = system.sent.replace(system.sent.get() + self.batch());
        let [open, between, close] =
            if matches!(self.form, Form::Array(_)) { ["[", ",", "]"] } else { ["", "\n", "\n"] };
        body.clear();
        for seq in first..first + self.batch() {
            let workspace = seq * 7_368_787 % self.keys() % self.workspaces;
            write!(
                body,
                r#"{}{{"name":"{NAME}","workspace":"w{workspace}","#,
                if seq == first { open } else { between }
            )
            .unwrap();
            if self.has_ids {
                write!(body, r#""eventId":"{:032x}","#, rand::random::<u128>()).unwrap();
            }
            body.extend_from_slice(br#""data":"#);
            self.payload(body, seq, text);
            body.push(b'}');
        }
        body.extend_from_slice(close.as_bytes());
        loop {
            match connection.try_call(head, body).await.expect("the connection broke") {
                (202, _) => return,
                (429, _) => tokio::time::sleep(Duration::from_millis(20)).await,
                (status, body) => panic!("{status}: {}", String::from_utf8_lossy(&body)),
            }
        }
    }

    fn parts(&self, system: &System) -> (String, String) {
        (format!("POST /ingest HTTP/1.1\r\nauthorization: Bearer {}\r\n", system.source), self.text())
    }

    /// Stores `events` events without waiting for their delivery.
    pub async fn fill(&self, system: &System, events: u64) {
        let (shape, parts) = (Self { form: Form::Lines(50), ..*self }, self.parts(system));
        system
            .each((events / 50) as usize, async |_, connection| {
                shape.send(system, connection, &parts, &mut Vec::new()).await
            })
            .await;
    }

    /// Sends for `duration` and waits for every delivery.
    pub async fn run(&self, system: &System, duration: Duration) -> Speed {
        let parts = self.parts(system);
        measure(system, self.fan_out * self.batch(), duration, async |connection, body| {
            self.send(system, connection, &parts, body).await
        })
        .await
    }

    /// Sends `rate` events a second, and returns the sorted times from the start of each request to its delivery, in ms.
    pub async fn latencies(&self, system: &System, rate: u32, duration: Duration) -> Vec<f64> {
        let (tally, parts, began) = (&system.receiver.tally, self.parts(system), tokio::time::Instant::now());
        tally.latencies_us.replace(Some(Vec::new()));
        let send = async |index: usize, connection: &mut Connection| {
            tokio::time::sleep_until(began + Duration::from_secs(index as u64) / rate).await;
            self.send(system, connection, &parts, &mut Vec::new()).await;
        };
        system.each((duration * rate).as_secs() as usize, send).await;
        tally.wait_for(system.sent.get() * tally.fan_out.get()).await;
        let mut latencies = tally.latencies_us.take().unwrap();
        latencies.sort_unstable();
        latencies.into_iter().map(|us| us as f64 / 1000.0).collect()
    }
}

/// Repeats `send`, which causes `each` deliveries, on every connection. It holds back while many are outstanding,
/// so that the figure is what the system sustains.
pub async fn measure(
    system: &System,
    each: u64,
    duration: Duration,
    send: impl AsyncFn(&mut Connection, &mut Vec<u8>),
) -> Speed {
    let tally = &system.receiver.tally;
    let owed = || system.sent.get() * tally.fan_out.get();
    let (before, cpu, load, began) = (tally.delivered.get(), system.cpu_seconds(), own_cpu_seconds(), Instant::now());
    let most = (3 * each).max(4_000);
    let sender = async |_| {
        let (mut connection, mut body) = (system.connect().await, Vec::new());
        while began.elapsed() < duration {
            if owed() < tally.delivered.get() + most {
                send(&mut connection, &mut body).await;
            } else {
                let _ = tokio::time::timeout(Duration::from_millis(50), tally.progress.notified()).await;
            }
        }
    };
    (0..CONNECTIONS).map(sender).collect::<FuturesUnordered<_>>().count().await;
    tally.wait_for(owed()).await;
    Speed {
        delivered: (tally.delivered.get() - before) as f64,
        seconds: began.elapsed().as_secs_f64(),
        system_cpu: system.cpu_seconds() - cpu,
        load_cpu: own_cpu_seconds() - load,
    }
}

pub fn percentile(sorted: &[f64], share: f64) -> f64 {
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}
