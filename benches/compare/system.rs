//! A system under test, on the first core, with its own receiver on the second.

use std::cell::Cell;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::load::Shape;
use crate::process::{ADMIN_KEY, Process};
use crate::receiver::Receiver;
use crate::signing::secret;
use crate::wire::Connection;

pub const CONNECTIONS: usize = 64;
pub const NAME: &str = "bench.event";
pub const ON_FIRST_CORE: [&str; 3] = ["taskset", "-c", "0"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Rookery,
    /// An earlier build, named by `BENCH_RELEASE`.
    Release,
    Sdk,
}

pub fn release() -> Option<String> {
    std::env::var("BENCH_RELEASE").ok()
}

pub struct System {
    pub process: Process,
    peer: Option<Child>,
    pub address: String,
    pub receiver: Receiver,
    /// A login's key for each workspace.
    pub logins: Vec<String>,
    pub source: String,
    /// How many events have been sent.
    pub sent: Cell<u64>,
}

pub fn request(method: &str, path: &str, key: &str, body: &Value) -> (String, String) {
    (
        format!("{method} {path} HTTP/1.1\r\nauthorization: Bearer {key}\r\ncontent-type: application/json\r\n"),
        if body.is_null() { String::new() } else { body.to_string() },
    )
}

/// An MCP request on 2026-07-28. A final one skips the challenge at a URL that has passed one.
pub fn mcp(path: &str, key: &str, method: &str, mut params: Value, is_final: bool) -> (String, String) {
    let capabilities =
        if is_final { json!({ "extensions": { "io.modelcontextprotocol/events": {} } }) } else { json!({}) };
    params["_meta"] = json!({ "io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": capabilities });
    let (head, body) =
        request("POST", path, key, &json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }));
    let name = params["name"].as_str().unwrap_or_default();
    (
        format!(
            "{head}accept: application/json, text/event-stream\r\nmcp-protocol-version: 2026-07-28\r\nmcp-method: {method}\r\nmcp-name: {name}\r\n"
        ),
        body,
    )
}

impl System {
    pub async fn start(kind: Kind) -> Self {
        Self::with(kind, "", &[]).await
    }

    pub async fn subscribed(kind: Kind, shape: Shape) -> Self {
        let mut system = Self::start(kind).await;
        shape.subscribe(&mut system).await;
        system
    }

    pub async fn with(kind: Kind, more_config: &str, settings: &[(&str, &str)]) -> Self {
        let (mut process, receiver) =
            (Process::new(&[include_str!("config.toml"), more_config].concat(), settings), Receiver::start());
        std::fs::write(process.path("ca.pem"), &receiver.certificate).unwrap();
        if kind == Kind::Release {
            process.program = release().unwrap();
        }
        process.wrapper = ON_FIRST_CORE.map(String::from).into();
        let mut system = Self {
            process,
            peer: None,
            address: String::new(),
            receiver,
            logins: Vec::new(),
            source: String::new(),
            sent: 0.into(),
        };
        if kind == Kind::Sdk {
            let mut command = Command::new(ON_FIRST_CORE[0]);
            command
                .args(&ON_FIRST_CORE[1..])
                .args(["node", concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peer/server.ts")]);
            let peer = system.peer.insert(
                command
                    .arg(system.process.path("ca.pem"))
                    .arg(&system.receiver.origin)
                    .stdout(Stdio::piped())
                    .spawn()
                    .unwrap(),
            );
            let port = BufReader::new(peer.stdout.as_mut().unwrap())
                .lines()
                .next()
                .expect("the peer needs Node 22 and `npm ci`")
                .unwrap();
            (system.address, system.logins) = (format!("127.0.0.1:{port}"), vec!["none".into()]);
        } else {
            system.launch();
            system.source =
                system.admin("POST", "/api/source-keys", json!({ "name": "bench", "workspace": "*" })).await["key"]
                    .as_str()
                    .unwrap()
                    .into();
            system.add_workspaces(1).await;
        }
        system
    }

    pub fn launch(&mut self) {
        self.process.start();
        self.address = self.process.url.replace("http://", "");
    }

    /// Lets the receiver keep answering while the router stops.
    pub async fn stop(&mut self, signal: Signal) {
        self.process.signal(signal);
        while !self.proc("stat").contains(") Z ") {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        self.process.stop(signal);
    }

    pub async fn add_workspaces(&mut self, count: usize) {
        let (first, keys) = (self.logins.len(), std::cell::RefCell::new(vec![String::new(); count]));
        let login = |index| {
            request(
                "POST",
                "/api/logins",
                ADMIN_KEY,
                &json!({ "name": "bench", "workspace": format!("w{}", first + index), "scopes": ["bench:read", "webhooks:write"] }),
            )
        };
        self.each(count, async |index, connection| {
            let made = connection.json(&login(index)).await;
            keys.borrow_mut()[index] = made["key"].as_str().unwrap().into();
        })
        .await;
        self.logins.extend(keys.into_inner());
    }

    pub async fn connect(&self) -> Connection {
        Connection::open(&self.address).await
    }

    pub async fn admin(&self, method: &str, path: &str, body: Value) -> Value {
        self.connect().await.json(&request(method, path, ADMIN_KEY, &body)).await
    }

    /// Does `work` for each index over the load's connections, and returns how many that was in a second.
    pub async fn each(&self, count: usize, work: impl AsyncFn(usize, &mut Connection)) -> f64 {
        let (next, began) = (Cell::new(0), Instant::now());
        let worker = async |_| {
            let mut connection = self.connect().await;
            while next.get() < count {
                work(next.replace(next.get() + 1), &mut connection).await;
            }
        };
        join_all((0..CONNECTIONS.min(count)).map(worker)).await;
        count as f64 / began.elapsed().as_secs_f64()
    }

    pub fn subscribe(&self, workspace: usize, arguments: Value, path: &str, is_final: bool) -> (String, String) {
        let delivery =
            json!({ "mode": "webhook", "url": format!("{}{path}", self.receiver.origin), "secret": secret(1) });
        mcp(
            "/mcp",
            &self.logins[workspace],
            "events/subscribe",
            json!({ "name": NAME, "arguments": arguments, "delivery": delivery, "ttlMs": 3_600_000 }),
            is_final,
        )
    }

    /// Makes `count` subscriptions to the type `name`, of which one matches each event.
    pub async fn subscribe_each(&self, name: &str, path: &str, count: usize, arguments: impl Fn(usize) -> Value) {
        self.receiver.tally.fan_out.set(1);
        let subscribe = async |index, connection: &mut Connection| {
            let (head, body) = self.subscribe(0, arguments(index), path, true);
            let made = connection.json(&(head.replace(NAME, name), body.replace(NAME, name))).await;
            assert!(made["result"].is_object(), "{made}");
        };
        self.each(count, subscribe).await;
    }

    fn pid(&self) -> Pid {
        self.peer.as_ref().map_or_else(|| self.process.pid(), Pid::from_child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    fn proc(&self, file: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{file}", self.pid())).unwrap()
    }

    pub fn cpu_seconds(&self) -> f64 {
        cpu_seconds(&self.proc("stat"))
    }

    /// `VmRSS` is the resident memory now, and `VmHWM` the most that it has been.
    pub fn mib(&self, field: &str) -> f64 {
        self.proc("status")
            .lines()
            .find_map(|line| line.strip_prefix(field))
            .unwrap()
            .split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<f64>()
            .unwrap()
            / 1024.0
    }

    pub fn disk_mib(&self) -> f64 {
        let output = Command::new("du").arg("-sk").arg(self.process.path("data")).output().unwrap();
        crate::wire::number(&output.stdout) as f64 / 1024.0
    }
}

pub fn own_cpu_seconds() -> f64 {
    cpu_seconds(&std::fs::read_to_string("/proc/self/stat").unwrap())
}

/// User and system time, from the text of a `stat` file.
fn cpu_seconds(stat: &str) -> f64 {
    let ticks: f64 = stat
        .rsplit(')')
        .next()
        .unwrap()
        .split_whitespace()
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap())
        .sum();
    ticks / rustix::param::clock_ticks_per_second() as f64
}

impl Drop for System {
    fn drop(&mut self) {
        if let Some(peer) = &mut self.peer {
            let _ = peer.kill().and_then(|()| peer.wait());
        }
    }
}
