//! A router, a callback server and a source, ready for a test.

pub mod agent;
pub mod dovecot;
pub mod hook;
pub mod http;
pub mod listening;
pub mod postgres;
pub mod process;
pub mod providers;
pub mod signing;

use std::time::{Duration, Instant};

pub use rustix::process::Signal;
pub use serde_json::{Value, json};

pub use self::agent::{Agent, STATELESS, subscription, with};
pub use self::hook::{Act, Hook, answer, hang, status};
pub use self::http::Reply;
pub use self::listening::Listening;
pub use self::process::{ADMIN_KEY, Process};
pub use self::signing::secret;

pub const SHIPPED: &str = include_str!("../../../config.toml");
/// A type with replay, beside the shipped ones.
pub const NOTE: &str = "note.added";
pub const NOTE_TYPE: &str = r#"
[[events]]
name = "note.added"
scope = "notes:read"
filters.topic = {}
filters.number = { schema = { type = "number" } }
filters.tag = { field = "/meta/tags" }
"#;
pub const SCOPES: [&str; 7] =
    ["notes:read", "mailbox:read", "emails:read", "sms:read", "whatsapp:read", "amb:read", "webhooks:write"];
/// With the URL of a server in this variable, up to its last slash, each rig gets a database there.
pub const ON_POSTGRES: &str = "ROOKERY_TEST_POSTGRES";
/// Eight retries that take no time.
pub const QUICK_RETRIES: (&str, &str) = ("CALLBACKS__RETRY_DELAYS", "20ms,20ms,20ms,20ms,20ms,20ms,20ms,20ms");
/// One retry that no test waits for.
pub const SLOW_RETRY: (&str, &str) = ("CALLBACKS__RETRY_DELAYS", "1h");

/// Waits for something that is bound to happen. The deadline only keeps a broken test from hanging.
#[track_caller]
pub fn until<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(began.elapsed() < Duration::from_secs(60), "gave up waiting for {what}");
        std::thread::sleep((began.elapsed() / 8).clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}

impl Process {
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        until(&format!("{text:?} in the log"), || self.log().contains(text).then_some(()));
    }
}

/// The seconds from now to an RFC 3339 time, which must be in UTC.
#[track_caller]
pub fn seconds_until(time: &Value) -> f64 {
    let text = time.as_str().unwrap();
    assert!(text.contains('T') && text.ends_with('Z'), "{text}");
    text.parse::<jiff::Timestamp>().unwrap().duration_since(jiff::Timestamp::now()).as_secs_f64()
}

/// One member of each item of a list.
#[track_caller]
pub fn column(list: &Value, key: &str) -> Vec<String> {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| item[key].as_str().map_or_else(|| item[key].to_string(), String::from))
        .collect()
}

pub struct Rig {
    pub process: Process,
    pub hook: Hook,
    pub source: String,
}

impl Rig {
    pub fn new(settings: &[(&str, &str)]) -> Self {
        Self::with_config(&format!("{SHIPPED}{NOTE_TYPE}"), settings)
    }

    pub fn with_config(config: &str, settings: &[(&str, &str)]) -> Self {
        Self::prepare(config, settings).started()
    }

    /// A rig whose router has not been started.
    pub fn prepare(config: &str, settings: &[(&str, &str)]) -> Self {
        let base = [
            ("CALLBACKS__ALLOW_NETWORKS", "127.0.0.0/8"),
            ("CALLBACKS__CA_FILE", "ca.pem"),
            ("STORAGE__MIN_FREE", "1MiB"),
        ];
        let (mut process, hook) = (Process::new(config, &[&base, settings].concat()), Hook::start("127.0.0.1:0", true));
        if let Ok(server) = std::env::var(ON_POSTGRES) {
            let database = format!("test_{}", rand::random::<u64>());
            postgres::sql(&format!("{server}postgres"), &format!("CREATE DATABASE {database}"));
            process.use_postgres(&format!("{server}{database}"));
        }
        std::fs::write(process.path("ca.pem"), &hook.certificate.pem).unwrap();
        Self { process, hook, source: String::new() }
    }

    pub fn started(mut self) -> Self {
        self.process.start();
        self.source = self.source_key("default");
        self
    }

    /// Stops the router and starts it on the same port, where its clients look for it.
    pub fn restart(&mut self, signal: Signal) {
        let status = self.process.stop(signal);
        assert!(signal == Signal::KILL || status.success(), "{status}");
        self.start_again();
    }

    pub fn start_again(&mut self) {
        self.process.start_again();
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.process.url)
    }

    #[track_caller]
    pub fn admin(&self, method: &str, path: &str, body: Value) -> Reply {
        http::call(method, &self.url(path), ADMIN_KEY, &body)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.admin("GET", path, Value::Null).expect(200)
    }

    pub fn source_key(&self, workspace: &str) -> String {
        self.admin("POST", "/api/source-keys", json!({ "name": "source", "workspace": workspace })).expect(201)["key"]
            .as_str()
            .unwrap()
            .into()
    }

    /// A login with every scope, in the default workspace and the draft dialect.
    pub fn agent(&self) -> Agent {
        self.login(json!({}))
    }

    pub fn login(&self, mut fields: Value) -> Agent {
        for (key, default) in [("name", json!("agent")), ("scopes", json!(SCOPES))] {
            fields.as_object_mut().unwrap().entry(key).or_insert(default);
        }
        let made = self.admin("POST", "/api/logins", fields).expect(201);
        Agent { id: made["id"].as_str().unwrap().into(), ..self.bearer(made["key"].as_str().unwrap()) }
    }

    pub fn bearer(&self, key: &str) -> Agent {
        Agent { id: String::new(), key: key.into(), url: self.url("/mcp"), version: STATELESS, is_final: false }
    }

    pub fn set_scopes(&self, agent: &Agent, scopes: &[&str]) {
        self.admin("PATCH", &format!("/api/logins/{}", agent.id), json!({ "scopes": scopes })).expect(200);
    }

    pub fn revoke(&self, agent: &Agent) {
        self.admin("DELETE", &format!("/api/logins/{}", agent.id), Value::Null).expect(204);
    }

    /// The parameters that subscribe to every note, at a path of the callback server.
    pub fn notes(&self, path: &str) -> Value {
        subscription(NOTE, json!({}), &self.hook.url(path))
    }

    #[track_caller]
    pub fn ingest(&self, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Reply {
        http::send(
            "POST",
            &self.url("/ingest"),
            &[&[("authorization", &*format!("Bearer {}", self.source))], headers].concat(),
            body,
        )
    }

    /// Returns the event's status.
    #[track_caller]
    pub fn emit(&self, name: &str, id: &str, data: Value) -> String {
        column(
            &self.ingest(&[], json!({ "name": name, "eventId": id, "data": data }).to_string()).expect(202)["events"],
            "status",
        )
        .remove(0)
    }

    #[track_caller]
    pub fn note(&self, id: &str) {
        assert_eq!(self.emit(NOTE, id, json!({})), "accepted");
    }

    /// Sends `count` notes with this payload in one request, and returns their ids.
    pub fn many(&self, count: usize, data: &Value) -> Vec<String> {
        column(
            &self.ingest(&[], format!("{}\n", json!({ "name": NOTE, "data": data })).repeat(count)).expect(202)["events"],
            "eventId",
        )
    }

    pub fn actor(&self, id: &str) -> Value {
        self.get(&format!("/debug/actors/{id}"))
    }

    #[track_caller]
    pub fn actor_when(&self, id: &str, key: &str, value: impl Into<Value>) -> Value {
        let value = value.into();
        until(&format!("{key} = {value}"), || {
            Some(self.actor(id)).filter(|actor| actor[key] == value && actor["in_flight"] == 0)
        })
    }

    /// Waits until a member of the listener with this name has a value.
    #[track_caller]
    pub fn listener_when(&self, name: &str, key: &str, value: impl Into<Value>) -> Value {
        let value = value.into();
        until(&format!("{key} = {value}"), || {
            Some(self.get(&format!("/api/listeners/{name}"))).filter(|listener| listener[key] == value)
        })
    }

    pub fn subscriptions(&self) -> Vec<String> {
        column(&self.get("/api/subscriptions?limit=1000")["data"], "id")
    }

    /// Waits until everything accepted has been tried once, after which what has not arrived was not sent.
    #[track_caller]
    pub fn settle(&self) {
        until("routing", || {
            Some(self.get("/debug/actors?limit=1"))
                .filter(|debug| debug["registry"]["routed"] == debug["registry"]["head"])
        });
        let is_idle =
            |actor: &Value| actor["in_flight"] == 0 && actor["waiting"] == 0 && actor["waiting_exact"] == true;
        until("deliveries", || {
            self.get("/debug/actors?limit=1000")["data"].as_array().unwrap().iter().all(is_idle).then_some(())
        });
    }

    /// Waits until a checkpoint has stored the state of this moment.
    pub fn checkpoint(&self) {
        self.emit("whatsapp.received", "", json!({}));
        until("a checkpoint", || {
            Some(self.get("/debug/actors?limit=1"))
                .filter(|debug| debug["registry"]["checkpointed"] == debug["registry"]["head"])
        });
    }

    pub fn counted(&self, outcome: &str) -> Value {
        self.get("/debug/actors?limit=1")["registry"]["deliveries"][outcome].take()
    }
}
