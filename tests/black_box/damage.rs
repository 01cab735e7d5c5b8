//! Data folders with damaged files. `DAMAGE_ROUNDS=100` makes the seeded test a long one.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::support::*;

const EVENTS: usize = 120;
const SUBSCRIPTIONS: usize = 3;
const PAGE: usize = 4096;

fn text_of(id: &str) -> String {
    format!("<{id}>").repeat(if id.ends_with("07") { 5000 } else { 30 })
}

fn emit(rig: &Rig, ids: impl Iterator<Item = usize>) {
    let line = |number| {
        let id = format!("e{number:03}");
        format!("{}\n", json!({ "name": NOTE, "eventId": id, "data": { "topic": "a", "text": text_of(&id) } }))
    };
    rig.ingest(&[], ids.map(line).collect::<String>()).expect(202);
}

/// Enough different values that the index writes its file.
fn fill_index(rig: &Rig) {
    for round in 0..2 {
        let tags: Vec<_> = (0..110_000).map(|number| format!("{round}{number:x}")).collect();
        rig.emit(NOTE, "", json!({ "topic": "b", "meta": { "tags": tags } }));
    }
}

fn copy(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    assert!(Command::new("cp").arg("-a").arg(from).arg(to).status().unwrap().success());
}

fn files_in(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut found: Vec<_> =
        paths.filter(|path| path.file_name().unwrap().to_str().unwrap().starts_with(prefix)).collect();
    found.sort();
    found
}

fn overwrite(file: &Path, offset: usize, bytes: &[u8]) {
    std::fs::File::options().write(true).open(file).unwrap().write_all_at(bytes, offset as u64).unwrap();
}

fn cut(file: &Path, length: usize) {
    std::fs::File::options().write(true).open(file).unwrap().set_len(length as u64).unwrap();
}

/// Flips a bit in every copy of these words, and returns whether there was one.
pub fn flip_in(file: &Path, words: &str) -> bool {
    let bytes = std::fs::read(file).unwrap();
    memchr::memmem::find_iter(&bytes, words).map(|at| overwrite(file, at, &[bytes[at] ^ 1])).count() > 0
}

/// A stopped router with undelivered events in a sealed and an open file, a live login and a revoked one.
struct Stopped {
    rig: Rig,
    agent: Agent,
    revoked: Agent,
    cursor: Value,
}

impl Stopped {
    fn new(signal: Signal, has_index: bool) -> Self {
        let mut rig = Rig::new(&[SLOW_RETRY]);
        let (agent, revoked) = (rig.agent().in_final(), rig.agent());
        let cursor = agent.cursor(NOTE);
        for number in 0..SUBSCRIPTIONS {
            let path = format!("/{number}");
            agent.subscribe(&with(&rig.notes(&path), "/arguments/topic", "a"));
            rig.hook.on(&path, |_| status(503));
        }
        emit(&rig, 0..EVENTS / 2);
        // These are in the log too.
        crate::alerts::alerts(&rig, "rookery.callback.down", SUBSCRIPTIONS);
        if has_index {
            fill_index(&rig);
        }
        // A backup seals the open file, and a restart has sled make a snapshot.
        rig.admin("POST", "/api/backups", json!({ "dir": rig.process.path("backup") })).expect(201);
        rig.restart(Signal::TERM);
        (EVENTS / 2..EVENTS).step_by(10).for_each(|first| emit(&rig, first..first + 10));
        rig.checkpoint();
        rig.get("/api/events/e000");
        rig.revoke(&revoked);
        rig.process.stop(signal);
        copy(&rig.process.path("data"), &rig.process.path("whole"));
        Self { rig, agent, revoked, cursor }
    }

    fn data(&self, name: &str) -> PathBuf {
        self.rig.process.path("data").join(name)
    }

    fn log_files(&self) -> Vec<PathBuf> {
        files_in(&self.data("events"), "0")
    }

    fn restore(&mut self) {
        copy(&self.rig.process.path("whole"), &self.rig.process.path("data"));
        self.rig.process = self.rig.process.twin();
    }

    /// Starts the router, after a salvage if it refuses, and returns what that salvage printed.
    fn start(&mut self) -> Option<String> {
        let refusal = self.rig.process.try_start().err()?;
        assert!(refusal.contains("is damaged") && refusal.contains("rookery verify --salvage"), "{refusal}");
        assert_eq!(self.rig.process.run(&["verify"]).0, 1, "{refusal}");
        let (code, said) = self.rig.process.run(&["verify", "--salvage"]);
        assert!(code == 0 && said.contains("Lost: "), "{said}");
        let (code, again) = self.rig.process.run(&["verify"]);
        assert_eq!(code, 0, "{again}");
        self.rig.process.start();
        Some(said)
    }

    /// Has all that waits delivered. Returns how many subscriptions there are, and how many deliveries were lost.
    fn deliver(&self) -> (usize, usize) {
        let rig = &self.rig;
        assert_eq!(rig.bearer(&self.revoked.key).send("events/list", &json!({}), &[]).status, 401);
        let paths: Vec<_> = (0..SUBSCRIPTIONS).map(|number| format!("/{number}")).collect();
        let before: Vec<_> = paths.iter().map(|path| rig.hook.posts(path).len()).collect();
        paths.iter().for_each(|path| rig.hook.on(path, |_| status(200)));
        let mut listed = rig.get("/api/subscriptions")["data"].take();
        listed.as_array_mut().unwrap().retain(|subscription| subscription["status"] == "active");
        let active = column(&listed, "id");
        until("every retry", || {
            active.iter().for_each(|id| _ = rig.admin("POST", &format!("/api/subscriptions/{id}/retry"), Value::Null));
            rig.settle();
            active.iter().all(|id| rig.actor(id)["retrying"] == 0 && rig.actor(id)["in_flight"] == 0).then_some(())
        });
        paths.iter().for_each(|path| rig.hook.on(path, |_| status(503)));

        let mut lost = active.len() * EVENTS;
        for (path, before) in paths.iter().zip(before) {
            let bodies: Vec<_> = rig.hook.posts(path).iter().skip(before).map(|post| post.json.clone()).collect();
            let events: Vec<_> = bodies.iter().filter(|body| body["type"] != "gap").collect();
            for event in &events {
                assert!(event["data"] == json!({ "topic": "a", "text": text_of(event["eventId"].as_str().unwrap()) }));
            }
            let ids: BTreeSet<_> = events.iter().map(|event| event["eventId"].as_str()).collect();
            lost -= ids.len();
            assert!(bodies.is_empty() || ids.len() == EVENTS || bodies.len() > events.len(), "a loss without a gap");
        }
        assert!(rig.counted("damaged").as_u64().unwrap() >= lost as u64, "{lost} losses are not all counted");
        (active.len(), lost)
    }

    fn poll(&self) -> Value {
        let params = json!({ "name": NOTE, "arguments": { "topic": "a" }, "cursor": self.cursor, "maxEvents": 1000 });
        self.rig.bearer(&self.agent.key).call("events/poll", &params)
    }
}

/// Damages a place that holds something, and says how.
fn damage(file: &Path, random: &mut StdRng) -> String {
    let bytes = std::fs::read(file).unwrap();
    let used: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at] != 0).collect();
    let Some(&at) = used.choose(random) else { return "nothing".into() };
    // The header and the first pages are few, and matter most.
    let at = if random.random_ratio(1, 4) { at % 600.min(bytes.len()) } else { at };
    let page = at / PAGE * PAGE..bytes.len().min((at / PAGE + 1) * PAGE);
    let how = ["a flipped bit", "a zeroed page", "a page of noise", "a cut"].choose(random).unwrap();
    match *how {
        "a flipped bit" => overwrite(file, at, &[bytes[at] ^ (1 << random.random_range(0..8))]),
        "a zeroed page" => overwrite(file, page.start, &vec![0; page.len()]),
        "a page of noise" => overwrite(file, page.start, &page.map(|_| random.random()).collect::<Vec<u8>>()),
        _ => cut(file, at),
    }
    format!("{how} at {at} of {}", file.display())
}

fn damage_every_kind_of_file(signal: Signal, seed: u64) {
    let (mut stopped, mut random) = (Stopped::new(signal, true), StdRng::seed_from_u64(seed));
    let mut files = ["events/head", "index.redb", "history.redb", "state.mark", "state/db", "state/conf"]
        .map(|name| stopped.data(name))
        .to_vec();
    files.extend(stopped.log_files().into_iter().chain(files_in(&stopped.data("state"), "snap.")));
    assert_eq!(files.len(), 9, "{files:?}");
    for _ in 0..std::env::var("DAMAGE_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap()) {
        for file in &files {
            stopped.restore();
            eprint!("{}: ", damage(file, &mut random));
            let salvage = stopped.start();
            let (subscriptions, lost) = stopped.deliver();
            eprintln!("salvaged: {}, subscriptions: {subscriptions}, lost deliveries: {lost}", salvage.is_some());
            assert!(
                subscriptions == SUBSCRIPTIONS
                    || salvage
                        .is_some_and(|said| said.contains(": at least") || said.contains("Lost: Every subscription"))
            );
            assert!(lost == 0 || stopped.log_files().contains(file));
            stopped.rig.process.stop(Signal::KILL);
        }
    }
}

#[test]
fn embedded_damage_after_a_stop_is_mended_refused_or_counted() {
    damage_every_kind_of_file(Signal::TERM, 1);
}

#[test]
fn embedded_damage_after_a_crash_is_mended_refused_or_counted() {
    damage_every_kind_of_file(Signal::KILL, 2);
}

#[test]
fn embedded_payloads_with_a_flipped_bit_are_never_sent_and_everybody_is_told() {
    let mut stopped = Stopped::new(Signal::TERM, false);
    let files = stopped.log_files();
    assert!(flip_in(&files[0], "<e003>\"") && flip_in(&files[1], "<e107>\""));
    let (code, said) = stopped.rig.process.run(&["verify"]);
    assert!(code == 1 && said.contains("these events: e003.") && said.contains("these events: e107."), "{said}");

    assert_eq!(stopped.start(), None);
    assert_eq!(stopped.deliver(), (SUBSCRIPTIONS, 2 * SUBSCRIPTIONS));
    let (rig, page) = (&stopped.rig, stopped.poll());
    assert_eq!((page["events"].as_array().unwrap().len(), &page["truncated"]), (EVENTS - 2, &json!(true)));
    let agent = rig.bearer(&stopped.agent.key);
    let mut stream = agent.stream("events/stream", &json!({ "name": NOTE, "cursor": stopped.cursor }));
    assert_eq!(stream.nth(1).unwrap()["params"]["truncated"], true);
    assert_eq!(agent.tool("events_get", json!({ "eventId": "e003" }))["isError"], true);
    let trace = rig.get("/api/events/e003");
    assert_eq!([&trace["status"], &trace["deliveries"][0]["status"]], ["damaged"; 2]);
    assert!(rig.admin("GET", "/metrics", Value::Null).text.contains("rookery_damaged_events_total 2\n"));
    rig.process.wait_for_log("00000000000000000001.redb");
    assert_eq!(["e003", "e107", "e004"].map(|id| rig.emit(NOTE, id, json!({}))), ["accepted", "accepted", "duplicate"]);
}

#[test]
fn embedded_state_that_has_lost_a_revocation_is_refused_and_salvaged_without_that_key() {
    let mut stopped = Stopped::new(Signal::KILL, false);
    let backup = stopped.rig.process.path("backup");
    let (code, said) = stopped.rig.process.run(&["verify", backup.to_str().unwrap()]);
    assert_eq!((code, said.trim()), (0, "Nothing is damaged. Events: 63. Subscriptions: 3."));

    // The state of the backup is from before the revocation.
    copy(&backup.join("state"), &stopped.data("state"));
    assert!(stopped.rig.process.try_start().unwrap_err().contains("state/db is damaged: it has lost its latest"));
    assert!(stopped.start().unwrap().contains("events are sent again"));
    assert_eq!(stopped.rig.bearer(&stopped.revoked.key).send("events/list", &json!({}), &[]).status, 401);
    assert_eq!(stopped.poll()["events"].as_array().unwrap().len(), EVENTS);
    assert!(stopped.rig.process.run(&["verify"]).1.contains("in use"));
}

#[test]
fn embedded_state_with_one_flipped_bit_is_salvaged_but_for_that_record() {
    let mut stopped = Stopped::new(Signal::TERM, false);
    stopped.rig.process.start();
    let (early, hit, late) =
        (stopped.rig.agent(), stopped.rig.login(json!({ "name": "unlucky" })), stopped.rig.agent());
    stopped.rig.revoke(&early);
    stopped.rig.process.stop(Signal::TERM);
    assert!(flip_in(&stopped.data("state/db"), "unlucky"));
    let said = stopped.start().unwrap();
    // The login and its key both have the name.
    assert!(said.contains("Logins, keys and other records: at least 2."), "{said}");
    let status = |agent: Agent| stopped.rig.bearer(&agent.key).send("events/list", &json!({}), &[]).status;
    assert_eq!([early, hit, late].map(status), [401, 401, 200]);
    assert_eq!(stopped.deliver(), (SUBSCRIPTIONS, 0));
}

#[test]
fn embedded_log_files_that_are_cut_or_gone_are_named_and_the_rest_is_salvaged() {
    let mut stopped = Stopped::new(Signal::TERM, false);
    let [sealed, open] = &stopped.log_files()[..] else { panic!() };
    cut(sealed, 0);
    assert!(stopped.rig.process.try_start().unwrap_err().contains("00000000000000000001.redb is damaged"));
    assert!(stopped.start().unwrap().contains("63 of its 63 events"));
    assert_eq!(stopped.deliver(), (SUBSCRIPTIONS, SUBSCRIPTIONS * EVENTS / 2));
    stopped.rig.process.stop(Signal::KILL);

    stopped.restore();
    std::fs::remove_file(open).unwrap();
    assert!(stopped.start().unwrap().contains("61 of its 124 events"));
    assert_eq!(stopped.deliver(), (SUBSCRIPTIONS, SUBSCRIPTIONS * EVENTS / 2));
    stopped.rig.process.stop(Signal::KILL);

    stopped.restore();
    std::fs::remove_dir_all(stopped.data("events")).unwrap();
    assert!(stopped.start().unwrap().contains("Events: 0."));
    assert_eq!(stopped.poll()["truncated"], true);
    stopped.rig.process.stop(Signal::KILL);

    stopped.restore();
    std::fs::remove_file(sealed).unwrap();
    assert!(stopped.start().unwrap().contains("it is gone, with the events from 1 to 63"));
    assert_eq!(stopped.poll()["truncated"], true);
    std::fs::remove_file(open).unwrap();
    assert_eq!(stopped.rig.process.exit().code(), Some(1));

    stopped.restore();
    std::fs::remove_dir_all(stopped.data("state")).and(std::fs::remove_file(stopped.data("state.mark"))).unwrap();
    assert!(stopped.start().unwrap().contains("Every subscription, login and key."));
}

#[test]
fn embedded_leftovers_of_a_crash_are_no_damage() {
    let mut stopped = Stopped::new(Signal::TERM, false);
    std::fs::write(stopped.data("state/snap.FFFF000000000000.generating"), "").unwrap();
    assert_eq!(stopped.rig.process.run(&["verify"]).0, 0);
    // A repair that was cut short, with the old state half removed.
    std::fs::create_dir(stopped.data("state.next")).unwrap();
    ["state", "state.mark"]
        .into_iter()
        .for_each(|name| copy(&stopped.data(name), &stopped.data("state.next").join(name)));
    std::fs::remove_file(stopped.data("state/db")).unwrap();
    assert_eq!(stopped.start(), None);
    assert_eq!(stopped.deliver(), (SUBSCRIPTIONS, 0));
    assert!(!stopped.rig.process.log().contains("damaged"));
}

#[test]
fn embedded_layouts_that_a_salvage_has_lost_are_found_again_in_the_log() {
    let mut stopped = Stopped::new(Signal::TERM, false);
    std::fs::write(stopped.rig.process.path("config.toml"), format!("{SHIPPED}{NOTE_TYPE}filters.text = {{}}"))
        .unwrap();
    assert!(flip_in(&stopped.data("state/db"), "/meta/tags"));
    assert!(stopped.start().is_some());
    let params = json!({ "name": NOTE, "arguments": { "text": text_of("e001") }, "cursor": stopped.cursor });
    assert_eq!(stopped.rig.bearer(&stopped.agent.key).call("events/poll", &params)["events"][0]["eventId"], "e001");
}

#[test]
fn embedded_history_that_is_damaged_while_it_runs_starts_afresh_and_the_index_ends_the_process() {
    let mut rig = Rig::new(&[("STORAGE__CACHE", "64KiB")]);
    let agent = rig.agent();
    let cursor = agent.cursor(NOTE);
    agent.subscribe(&with(&rig.notes("/a"), "/arguments/topic", "a"));
    emit(&rig, 0..1);
    rig.hook.wait("/a", 1);
    fill_index(&rig);
    let zero_pages = |file: PathBuf| overwrite(&file, PAGE, &vec![0; file.metadata().unwrap().len() as usize - PAGE]);
    until("the index", || (rig.process.path("data/index.redb").metadata().unwrap().len() > 3_000_000).then_some(()));
    rig.get("/api/events/e000");

    rig.process.stop(Signal::TERM);
    zero_pages(rig.process.path("data/history.redb"));
    rig.start_again();
    assert_eq!(rig.get("/api/events/e000")["deliveries"][0]["status"], "settled");
    rig.process.wait_for_log("the history of attempts starts afresh");

    zero_pages(rig.process.path("data/index.redb"));
    let poll =
        json!({ "jsonrpc": "2.0", "id": 1, "method": "events/poll", "params": { "name": NOTE, "cursor": cursor } });
    let _ = http::open(
        "POST",
        &agent.url,
        &[("authorization", &format!("Bearer {}", agent.key))],
        poll.to_string().as_bytes(),
    );
    assert_eq!(rig.process.exit().code(), Some(1));
    rig.start_again();
    rig.process.wait_for_log("it is built again from the log");
    assert_eq!(agent.call("events/poll", &poll["params"])["events"][0]["eventId"], "e000");
}

#[test]
fn embedded_admin_key_that_is_cut_short_is_refused() {
    let mut process = Process::new("", &[("ADMIN_KEY", "")]);
    process.start();
    process.stop(Signal::TERM);
    cut(&process.path("data/admin.key"), 11);
    assert!(process.try_start().unwrap_err().contains("admin.key is cut short"));
}
