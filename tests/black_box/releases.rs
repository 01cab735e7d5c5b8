//! Data that earlier releases stored. `tests/releases/make.py` made it, and says what it holds.

use std::path::PathBuf;
use std::process::Command;

use crate::support::http::post_form;
use crate::support::postgres::Server;
use crate::support::*;

const CONFIG: &str = include_str!("../releases/config.toml");
/// Every released format.
const FORMATS: [&str; 1] = ["format-1"];

fn fixture(format: &str, file: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/releases", format, file].iter().collect()
}

/// Requires all that the release answered. Members that later releases have added do not matter.
#[track_caller]
fn require_same(now: &Value, then: &Value, place: &str) {
    match (now, then) {
        (_, Value::Object(members)) => {
            members.iter().for_each(|(key, then)| require_same(&now[key], then, &format!("{place}.{key}")));
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| require_same(now, then, place));
        }
        _ => assert_eq!(now, then, "{place}"),
    }
}

/// A router on stored data, and what was known of that data when it was stored.
struct Opened {
    rig: Rig,
    then: Value,
}

impl Opened {
    fn start(mut process: Process, expected: PathBuf) -> Self {
        let then: Value = serde_json::from_slice(&std::fs::read(expected).unwrap()).unwrap();
        let hook = Hook::start(then["origin"].as_str().unwrap().trim_start_matches("http://"), false);
        process.start();
        let source = then["keys"]["source"].as_str().unwrap().into();
        Self { rig: Rig { process, hook, source }, then }
    }

    fn text(&self, pointer: &str) -> &str {
        self.then.pointer(pointer).unwrap().as_str().unwrap()
    }

    fn subscription(&self, path: &str) -> &str {
        self.then["subscriptions"][path].as_str().unwrap()
    }

    fn check(mut self) {
        self.the_backlog_arrives_once();
        self.records_and_history_are_the_same();
        // What the first start wrote has to open too.
        self.rig.restart(Signal::TERM);
        self.records_and_history_are_the_same();
        self.keys_and_tokens_work();
        self.cursors_replay();
        self.retries_and_new_events_arrive_signed();
        self.rig.hook.close();
    }

    fn the_backlog_arrives_once(&self) {
        let mut waiting: Vec<_> = (0..400).map(|number| format!("waiting-{number}")).collect();
        waiting.sort();
        self.rig.hook.wait_for_all("/down", &waiting);
        self.rig.actor_when(self.subscription("/down"), "retrying", 0);
        self.rig.settle();
        assert_eq!(self.rig.hook.ids("/down"), waiting);
    }

    fn records_and_history_are_the_same(&self) {
        for (path, answer) in self.then["answers"].as_object().unwrap() {
            require_same(&self.rig.get(path), answer, path);
        }
        require_same(&self.rig.actor(self.subscription("/final"))["retries"], &self.then["retries"], "retries");
    }

    fn keys_and_tokens_work(&self) {
        let rig = &self.rig;
        let status = |key: &str| rig.bearer(key).send("events/list", &json!({}), &[]).status;
        let keys = ["/keys/agent", "/keys/pinned", "/tokens/access_token", "/keys/revoked"];
        assert_eq!(keys.map(|key| status(self.text(key))), [200, 200, 200, 401]);
        rig.bearer(self.text("/keys/pinned")).fails("events/poll", &json!({ "name": NOTE }), -32012);
        http::call("GET", &rig.url("/api/logins"), self.text("/keys/operator"), &Value::Null).expect(200);
        let refresh = [
            ("grant_type", "refresh_token"),
            ("refresh_token", self.text("/tokens/refresh_token")),
            ("client_id", self.text("/tokens/client_id")),
        ];
        let tokens = post_form(&rig.url("/oauth/token"), &[], &refresh).expect(200);
        assert_eq!(status(tokens["access_token"].as_str().unwrap()), 200);
    }

    fn cursors_replay(&self) {
        let events = ["delivered", "declined", "retried", "cut"];
        for (cursor, expected) in [("/cursors/0", &events[..]), ("/cursors/1", &events[2..])] {
            let params = json!({ "name": NOTE, "arguments": { "topic": "a" }, "cursor": self.text(cursor) });
            let page = self.rig.bearer(self.text("/keys/agent")).call("events/poll", &params);
            assert_eq!(column(&page["events"], "eventId"), expected);
            assert_eq!(page["truncated"], false);
            assert_eq!(page["events"][expected.len() - 1]["data"]["text"], "x".repeat(300_000));
        }
    }

    fn retries_and_new_events_arrive_signed(&self) {
        let rig = &self.rig;
        let statuses = ["delivered", "new"].map(|id| rig.emit(NOTE, id, json!({ "topic": "a" })));
        assert_eq!(statuses, ["duplicate", "accepted"]);
        for (path, signers) in [("/draft", vec![2, 1]), ("/final", vec![1]), ("/grant", vec![1])] {
            let retry = format!("/api/subscriptions/{}/retry", self.subscription(path));
            rig.admin("POST", &retry, Value::Null).expect(202);
            for post in rig.hook.wait(path, 2) {
                assert_eq!(post.signers(), signers);
                assert_eq!(post.headers["webhook-id"].starts_with("msg_"), path == "/final");
            }
            assert_eq!(rig.hook.ids(path), ["new", "retried"]);
        }
        assert!(rig.hook.posts("/suspended").is_empty());
    }
}

#[test]
fn embedded_data_of_every_release_opens_whole() {
    for format in FORMATS {
        Opened::start(unpacked(format), fixture(format, "embedded.json")).check();
    }
    // The release's own files have no checksums, but sled's settings can still be done without.
    let process = unpacked("format-1");
    assert!(process.run(&["verify"]).1.contains("The state has format 1"));
    std::fs::write(process.path("data/state/conf"), "damaged beyond reading").unwrap();
    assert!(process.run(&["verify", "--salvage"]).1.contains("Perhaps its latest changes"));
    Opened::start(process, fixture("format-1", "embedded.json")).check();
}

fn unpacked(format: &str) -> Process {
    let process = Process::new(CONFIG, &[("SECRET_KEY", process::SECRET_KEY)]);
    let mut unpack = Command::new("tar");
    unpack.arg("-xzf").arg(fixture(format, "embedded.tar.gz")).current_dir(process.path(""));
    assert!(unpack.status().unwrap().success());
    process
}

/// A router for a database that has what the release stored.
fn restored(database: &Server, format: &str) -> Process {
    let mut process = Process::new(CONFIG, &[]);
    let mut dump = flate2::read::GzDecoder::new(std::fs::File::open(fixture(format, "postgres.sql.gz")).unwrap());
    std::io::copy(&mut dump, &mut std::fs::File::create(process.path("dump.sql")).unwrap()).unwrap();
    let mut restore = Command::new("psql");
    restore.args([&database.url("postgres"), "-Xq", "--set=ON_ERROR_STOP=1", "--file"]).arg(process.path("dump.sql"));
    assert!(restore.output().unwrap().status.success());
    process.use_postgres(&database.url("postgres"));
    process
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_database_is_not_upgraded_under_running_nodes_of_its_old_release() {
    let database = Server::start(&[]);
    let mut process = restored(&database, "format-1");
    database.sql("postgres", "UPDATE rookery.nodes SET expires = now() + interval '1 hour'");
    assert!(process.try_start().unwrap_err().contains("stop them all"));
    assert_eq!(database.sql("postgres", "SELECT format_version FROM rookery.store"), "1");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_database_of_every_release_opens_whole() {
    for format in FORMATS {
        let database = Server::start(&[]);
        Opened::start(restored(&database, format), fixture(format, "postgres.json")).check();
    }
}
