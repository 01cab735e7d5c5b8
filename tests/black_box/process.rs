//! Crashes, stops, full disks and backups.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::support::*;

fn files(folder: &Path) -> Vec<std::path::PathBuf> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// Sends notes from several threads while `meanwhile` runs, and returns the ids that were answered 202.
pub fn under_load(urls: &[String], source: &str, meanwhile: impl FnOnce(&dyn Fn(usize))) -> Vec<String> {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let (accepted, is_done, bearer) = (Mutex::new(Vec::new()), AtomicBool::new(false), format!("Bearer {source}"));
    std::thread::scope(|scope| {
        let _stop = Stop(&is_done);
        for url in urls.iter().cycle().take(3) {
            scope.spawn(|| {
                while !is_done.load(SeqCst) {
                    let body = format!("{}\n", json!({ "name": NOTE, "data": {} })).repeat(rand::random_range(1..4));
                    if let Ok(Reply { status: 202, json, .. }) =
                        http::open("POST", &*url, &[("authorization", &bearer)], body.as_bytes()).and_then(http::read)
                    {
                        accepted.lock().unwrap().extend(column(&json["events"], "eventId"));
                    }
                    std::thread::sleep(Duration::from_millis(5));
                }
            });
        }
        meanwhile(&|more| {
            let goal = accepted.lock().unwrap().len() + more;
            until("accepted events", || (accepted.lock().unwrap().len() >= goal).then_some(()));
        });
    });
    accepted.into_inner().unwrap()
}

/// `CRASH_ROUNDS=200 cargo test --release --test black_box crash_loop` runs the long version.
#[test]
fn crash_loop_loses_no_accepted_event() {
    let mut rig = Rig::new(&[("CALLBACKS__RETRY_DELAYS", &"50ms,".repeat(20)), ("CALLBACKS__PACE", "20ms")]);
    let succeeded = std::sync::Arc::new(Mutex::new(std::collections::HashSet::new()));
    let noted = succeeded.clone();
    rig.hook.on("/flaky", move |post| match rand::random_ratio(1, 4) {
        true => status(500),
        false => (noted.lock().unwrap().insert(post.id().to_owned()), status(200)).1,
    });
    rig.agent().subscribe(&rig.notes("/steady"));
    rig.agent().in_final().subscribe(&rig.notes("/flaky"));
    let accepted = under_load(&[rig.url("/ingest")], &rig.source.clone(), |wait_for_more| {
        for _ in 0..std::env::var("CRASH_ROUNDS").map_or(4, |rounds| rounds.parse().unwrap()) {
            wait_for_more(rand::random_range(1..900));
            rig.restart(Signal::KILL);
        }
    });
    rig.hook.wait_for_all("/steady", &accepted);
    until("a 2xx for every event", || accepted.iter().all(|id| succeeded.lock().unwrap().contains(id)).then_some(()));
    eprintln!(
        "{} events were accepted, and {} deliveries were repeats",
        accepted.len(),
        rig.hook.posts("/steady").iter().filter(|post| post.repeat > 0).count()
    );
}

#[test]
fn retries_keep_their_count_and_due_time_through_a_kill() {
    let mut rig = Rig::new(&[("CALLBACKS__RETRY_DELAYS", "10ms,10ms,1h")]);
    rig.hook.on("/a", |_| status(500));
    let id = rig.agent().subscribe(&rig.notes("/a"));
    rig.note("e1");
    rig.hook.wait("/a", 3);
    let retries = rig.actor_when(&id, "retrying", 1)["retries"].take();
    rig.checkpoint();
    rig.restart(Signal::KILL);
    rig.settle();
    assert_eq!(
        (&rig.actor(&id)["retries"], &retries[0]["attempt"], rig.hook.posts("/a").len()),
        (&retries, &json!(3), 3)
    );
}

#[test]
fn a_wide_outage_is_checkpointed_in_slices_and_loses_nothing_through_a_kill() {
    let mut rig = Rig::new(&[SLOW_RETRY, ("CALLBACKS__PACE", "1h"), ("LOG", "rookery_actors::registry=debug")]);
    let (agent, paths) = (rig.agent().in_final(), (0..2).map(|index| format!("/{index}")).collect::<Vec<_>>());
    paths
        .iter()
        .for_each(|path| rig.hook.on(path, |post| status(if post.json["data"]["ok"] == true { 200 } else { 500 })));
    let ids: Vec<_> = paths.iter().map(|path| agent.subscribe(&rig.notes(path))).collect();
    let note = |index| format!("{}\n", json!({ "name": NOTE, "data": { "ok": index % 5 == 0 } }));
    rig.ingest(&[], (0..13_000).map(note).collect::<String>()).expect(202);
    ids.iter().for_each(|id| drop(rig.actor_when(id, "retrying", 10_400)));
    rig.checkpoint();
    let logged = rig.process.log().len();
    rig.many(1, &json!({}));
    ids.iter().for_each(|id| drop(rig.actor_when(id, "retrying", 10_401)));
    rig.checkpoint();
    until("a slice", || rig.process.log()[logged..].contains("rows=1 is_slice=true").then_some(()));
    rig.restart(Signal::KILL);
    ids.iter().for_each(|id| drop(rig.actor_when(id, "retrying", 10_401)));
}

#[test]
fn a_callback_that_hangs_does_not_make_others_repeat_after_a_kill() {
    let mut rig = Rig::new(&[("CALLBACKS__TIMEOUT", "10m")]);
    rig.hook.on("/hang", |_| hang());
    rig.agent().subscribe(&rig.notes("/hang"));
    let healthy = rig.agent().subscribe(&rig.notes("/healthy"));
    let events = rig.many(600, &json!({}));
    rig.hook.wait_for_all("/healthy", &events);
    rig.actor_when(&healthy, "waiting", 0);
    rig.checkpoint();
    rig.hook.on("/hang", |_| status(200));
    rig.restart(Signal::KILL);
    rig.hook.wait_for_all("/hang", &events);
    rig.settle();
    assert_eq!(rig.hook.posts("/healthy").len(), 600);
}

#[test]
fn a_stop_finishes_attempts_exits_0_and_repeats_nothing_acknowledged() {
    let mut rig = Rig::new(&[("CALLBACKS__TIMEOUT", "3s")]);
    rig.hook.on("/slow", |_| [Act::Pause(Duration::from_millis(100))].into_iter().chain(status(200)).collect());
    rig.hook.on("/hang", |_| hang());
    let agent = rig.agent();
    ["/slow", "/hang"].iter().for_each(|path| drop(agent.subscribe(&rig.notes(path))));
    let mut stream = agent.stream("events/stream", &json!({ "name": "sms.received" }));
    let accepted = under_load(&[rig.url("/ingest")], &rig.source.clone(), |wait_for_more| {
        for signal in [Signal::TERM, Signal::INT] {
            wait_for_more(100);
            rig.restart(signal);
        }
    });
    rig.hook.wait_for_all("/slow", &accepted);
    assert!(rig.hook.posts("/slow").iter().all(|post| post.repeat == 0));
    assert_eq!(stream.nth(1).unwrap()["result"]["resultType"], "complete");
}

#[test]
fn embedded_a_second_process_on_the_folder_is_refused() {
    let rig = Rig::new(&[]);
    assert!(rig.process.twin().try_start().unwrap_err().contains("is in use by another Rookery process"));
    rig.note("unharmed");
}

#[test]
fn embedded_no_key_or_secret_is_stored_logged_or_shown() {
    let mut rig = Rig::new(&[("LOG", "debug")]);
    let agent = rig.agent();
    let id = agent.subscribe(&rig.notes("/a"));
    rig.note("e1");
    rig.settle();
    let shown =
        ["/api/logins", "/api/source-keys", "/api/subscriptions", "/debug/actors", &format!("/debug/actors/{id}")]
            .map(|path| rig.get(path).to_string().into_bytes());
    assert!(rig.process.stop(Signal::TERM).success());
    let stored: Vec<_> =
        files(rig.process.folder.path()).iter().map(|file| std::fs::read(file).unwrap()).chain(shown).collect();
    let is_anywhere =
        |needle: &[u8]| stored.iter().any(|bytes| bytes.windows(needle.len()).any(|window| window == needle));
    assert!(is_anywhere(agent.id.as_bytes()));
    for needle in [
        agent.key.as_bytes(),
        rig.source.as_bytes(),
        ADMIN_KEY.as_bytes(),
        &secret(1).as_bytes()[6..],
        &[&[32][..], &[1; 32]].concat(),
    ] {
        assert!(!is_anywhere(needle), "{}", String::from_utf8_lossy(needle));
    }
}

#[test]
fn another_secret_key_is_refused() {
    let mut rig = Rig::new(&[("SECRET_KEY", &BASE64_STANDARD.encode([1; 32]))]);
    rig.process.stop(Signal::TERM);
    for (key, words) in [
        (&*BASE64_STANDARD.encode([2; 32]), "encrypted with another key"),
        ("short", "base64 of 32 bytes"),
        ("", "secret key is missing"),
    ] {
        rig.process.set("SECRET_KEY", key);
        assert!(rig.process.try_start().unwrap_err().contains(words), "{words}");
    }
}

#[test]
fn nothing_is_logged_for_each_event() {
    let rig = Rig::new(&[QUICK_RETRIES]);
    rig.hook.on("/a", |post| status(if post.repeat == 0 { 500 } else { 200 }));
    rig.agent().subscribe(&rig.notes("/a"));
    let before = until("the first line", || Some(rig.process.log()).filter(|log| log.contains("ready")));
    rig.many(20, &json!({}));
    rig.ingest(&[], "{").refused(400, "JSON");
    rig.hook.wait("/a", 40);
    assert_eq!(rig.process.log(), before);
}

#[test]
fn embedded_below_min_free_ingest_is_refused_and_deliveries_go_on() {
    let mut rig = Rig::new(&[("CALLBACKS__RETRY_DELAYS", &"100ms,".repeat(200))]);
    rig.hook.on("/a", |_| status(500));
    rig.agent().subscribe(&rig.notes("/a"));
    rig.note("e1");
    rig.process.set("STORAGE__MIN_FREE", "1000PiB");
    rig.restart(Signal::TERM);
    let refused = rig.ingest(&[], json!({ "name": NOTE, "data": {} }).to_string());
    assert_eq!(refused.header("retry-after"), "2");
    refused.refused(503, "storage.min_free");
    rig.admin("GET", "/readyz", Value::Null).refused(503, "storage.min_free");
    rig.hook.on("/a", |_| status(200));
    until("the delivery", || (rig.counted("delivered") == 1).then_some(()));
}

/// Makes writes fail with `fill`, and work again with `free`.
fn survives_failing_writes(mut rig: Rig, fill: impl Fn(&Rig), free: impl Fn(&Rig)) {
    let agent = rig.agent();
    let id = agent.subscribe(&rig.notes("/a"));
    let note = json!({ "name": NOTE, "data": { "text": "x".repeat(50_000) } }).to_string();
    let mut accepted = rig.many(10, &json!({}));
    fill(&rig);
    until("a refused ingest", || match rig.ingest(&[], &note) {
        Reply { status: 202, json, .. } => (accepted.extend(column(&json["events"], "eventId")), None).1,
        refused => Some(refused.expect(503)),
    });
    let mut paths = (0..).map(|number| format!("/{number}/{}", "x".repeat(3000)));
    let failed = until("a refused subscribe", || {
        paths.next().filter(|path| {
            agent.in_final().send("events/subscribe", &rig.notes(path), &[]).json["error"]["code"] == -32603
        })
    });
    rig.hook.wait_for_all("/a", &accepted);
    assert_eq!(rig.admin("GET", "/readyz", Value::Null).status, 503);

    free(&rig);
    until("readiness", || (rig.admin("GET", "/readyz", Value::Null).status == 200).then_some(()));
    agent.subscribe(&rig.notes(&failed));
    rig.hook.wait_for_all(&failed, &rig.many(3, &json!({})));
    rig.restart(Signal::KILL);
    assert_eq!(rig.actor(&id)["status"], "active");
    assert!(accepted.iter().all(|id| rig.emit(NOTE, id, json!({})) == "duplicate"));
}

#[cfg(target_os = "linux")]
#[test]
fn embedded_both_stores_recover_by_themselves_from_failing_writes() {
    use rustix::process::{Resource, Rlimit, prlimit};
    let limit = |current| {
        move |rig: &Rig| {
            _ = prlimit(Some(rig.process.pid()), Resource::Fsize, Rlimit { current, maximum: None }).unwrap()
        }
    };
    survives_failing_writes(Rig::new(&[]), limit(Some(0)), limit(None));
}

#[test]
#[ignore = "mounts a small file system, which needs root"]
fn embedded_a_disk_that_really_fills_is_survived() {
    struct Mount(std::path::PathBuf);
    impl Drop for Mount {
        fn drop(&mut self) {
            let _ = std::process::Command::new("umount").arg("--lazy").arg(&self.0).status();
        }
    }
    for min_free in ["0B", "8MiB"] {
        let rig = Rig::prepare(&format!("{SHIPPED}{NOTE_TYPE}"), &[("STORAGE__MIN_FREE", min_free)]);
        let (_folder, mount) = (rig.process.folder.clone(), Mount(rig.process.path("data")));
        std::fs::create_dir(&mount.0).unwrap();
        assert!(
            std::process::Command::new("mount")
                .args(["-t", "tmpfs", "-o", "size=64m", "tmpfs"])
                .arg(&mount.0)
                .status()
                .unwrap()
                .success()
        );
        let ballast = mount.0.join("ballast");
        survives_failing_writes(
            rig.started(),
            |_| drop(std::fs::write(&ballast, vec![1; 64 << 20]).unwrap_err()),
            |_| std::fs::remove_file(&ballast).unwrap(),
        );
    }
}

#[test]
fn embedded_the_size_cap_refuses_new_events_until_retention_frees_space() {
    let rig = Rig::new(&[("STORAGE__MAX_SIZE", "4MiB"), ("STORAGE__RETENTION", "3s"), QUICK_RETRIES]);
    rig.agent().subscribe(&rig.notes("/a"));
    let bytes = || {
        files(&rig.process.path("data/events"))
            .iter()
            .filter_map(|file| file.metadata().ok())
            .map(|file| std::os::unix::fs::MetadataExt::blocks(&file) * 512)
            .sum::<u64>()
    };
    let accepted = rig.many(50, &json!({ "text": "x".repeat(100_000) }));
    rig.ingest(&[], json!({ "name": NOTE, "data": {} }).to_string()).refused(503, "storage.max_size");
    assert!(bytes() > 5_000_000);
    rig.hook.wait_for_all("/a", &accepted);
    until("the space to be freed", || (bytes() < 1_500_000).then_some(()));
    assert_eq!(rig.emit(NOTE, &accepted[0], json!({})), "accepted");
}

#[test]
fn embedded_a_backup_of_a_running_router_restores_whole() {
    let mut rig = Rig::new(&[("CALLBACKS__TIMEOUT", "10m")]);
    let agent = rig.agent();
    rig.hook.on("/a", |_| hang());
    agent.subscribe(&rig.notes("/a"));
    let (early, accepted) = (agent.cursor(NOTE), rig.many(300, &json!({})));
    under_load(&[rig.url("/ingest")], &rig.source, |wait_for_more| {
        wait_for_more(20);
        assert_eq!(rig.process.run(&["backup", "copy"]).0, 0);
    });
    rig.note("too-late");
    let late = agent.cursor(NOTE);
    assert!(matches!(rig.process.run(&["backup", "copy"]), (1, said) if said.contains("not empty")));

    rig.process.stop(Signal::KILL);
    std::fs::remove_dir_all(rig.process.path("data")).unwrap();
    std::fs::rename(rig.process.path("copy"), rig.process.path("data")).unwrap();
    rig.hook.on("/a", |_| status(200));
    rig.start_again();
    rig.hook.wait_for_all("/a", &accepted);
    rig.many(1000, &json!({}));
    rig.note("too-late");
    let poll = |cursor| agent.call("events/poll", &json!({ "name": NOTE, "cursor": cursor }));
    let (kept, lost) = (poll(early), poll(late));
    assert_eq!((column(&kept["events"], "eventId"), &kept["truncated"]), (accepted[..100].to_vec(), &json!(false)));
    assert_eq!((&lost["events"], &lost["truncated"]), (&json!([]), &json!(true)));
}

#[test]
#[ignore = "needs strace"]
fn embedded_every_change_is_synced_before_its_answer() {
    let mut rig = Rig::prepare(&format!("{SHIPPED}{NOTE_TYPE}"), &[]);
    let calls = "trace=pwrite64,pwritev,fdatasync,fsync,sendto,writev,write";
    rig.process.wrapper = ["strace", "-D", "-f", "-y", "-s", "16", "-e", calls, "-o", "trace"].map(String::from).into();
    let mut rig = rig.started();
    let agent = rig.agent();
    let ids = ["/a", "/b"].map(|path| agent.subscribe(&rig.notes(path)));
    agent.call("events/unsubscribe", &rig.notes("/a"));
    rig.admin("DELETE", &format!("/api/subscriptions/{}", ids[1]), Value::Null).expect(204);
    rig.revoke(&agent);
    rig.note("e1");
    rig.process.stop(Signal::TERM);

    // For each answer: the files that were written and then synced since the answer before it.
    let trace = until("the trace", || {
        std::fs::read_to_string(rig.process.path("trace")).ok().filter(|trace| trace.contains("HTTP/1.1 202"))
    });
    let (mut answers, mut written, mut syncing, mut synced) =
        (Vec::new(), Vec::new(), std::collections::HashMap::new(), Vec::new());
    for line in trace.lines() {
        let (thread, file) =
            (line.split(' ').next().unwrap(), ["/state/db>", "/events/"].into_iter().find(|file| line.contains(file)));
        if line.contains("pwrite") {
            written.extend(file);
        } else if line.contains("sync(") {
            syncing.insert(thread, file.filter(|file| written.contains(file)));
        }
        if line.contains("sync") && line.ends_with("= 0") {
            synced.extend(syncing.remove(thread).flatten());
        } else if line.contains("\"HTTP/1.1 20") {
            written.clear();
            answers.push(std::mem::take(&mut synced));
        }
    }
    assert_eq!(answers.len(), 8, "{answers:?}");
    assert!(
        answers[..7].iter().all(|files| files.contains(&"/state/db>")) && answers[7].contains(&"/events/"),
        "{answers:?}"
    );
}

/// Returns the way to set the router's clock off by some time.
pub fn fake_clock(rig: &mut Rig) -> impl Fn(&str) + use<> {
    let clock = rig.process.path("clock");
    let library = "/usr/$LIB/faketime/libfaketimeMT.so.1";
    let variables = [
        ("LD_PRELOAD", library),
        ("FAKETIME_TIMESTAMP_FILE", clock.to_str().unwrap()),
        ("FAKETIME_NO_CACHE", "1"),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
    ];
    rig.process.variables.extend(variables.map(|(name, value)| (name.into(), value.into())));
    let step = move |offset: &str| {
        std::fs::write(clock.with_extension("new"), offset).unwrap();
        std::fs::rename(clock.with_extension("new"), &clock).unwrap();
    };
    step("+0");
    step
}

#[test]
#[ignore = "needs libfaketime and PostgreSQL"]
fn an_event_accepted_by_a_clock_that_was_ahead_does_not_keep_later_ones_from_leaving() {
    let database = postgres::Server::start(&[]);
    for is_embedded in [true, false] {
        let mut rig = Rig::prepare(NOTE_TYPE, &[("CALLBACKS__RETRY_DELAYS", "1ms"), ("STORAGE__RETENTION", "1h")]);
        let step = fake_clock(&mut rig);
        if !is_embedded {
            rig.process.use_postgres(&database.url("postgres"));
        }
        let mut rig = rig.started();
        step("+5h");
        rig.note("early");
        step("+0");
        rig.restart(Signal::TERM);
        rig.many(10, &json!({}));
        step("+2h");
        rig.note("young");
        until("retention", || (column(&rig.get("/api/events")["data"], "eventId") == ["young"]).then_some(()));
    }
}

#[test]
#[ignore = "needs libfaketime"]
fn embedded_a_start_with_a_wrong_clock_neither_stalls_retention_nor_hastens_it() {
    let stored = |rig: &Rig| column(&rig.get("/api/events")["data"], "eventId");
    for (retention, wrong) in [("2s", "+5h"), ("8h", "-9h")] {
        let mut rig = Rig::prepare(NOTE_TYPE, &[("CALLBACKS__RETRY_DELAYS", "1ms"), ("STORAGE__RETENTION", retention)]);
        let step = fake_clock(&mut rig);
        let mut rig = rig.started();
        for (offset, id) in [(wrong, "before"), ("+0", "wrong")] {
            rig.note(id);
            rig.process.stop(Signal::TERM);
            step(offset);
            rig.start_again();
        }
        rig.note("after");
        if retention == "2s" {
            until("retention", || stored(&rig).is_empty().then_some(()));
        } else {
            // Retention has run at the start.
            rig.restart(Signal::TERM);
            std::thread::sleep(std::time::Duration::from_millis(1500));
            assert_eq!(stored(&rig), ["after", "wrong", "before"]);
        }
    }
}

#[test]
#[ignore = "needs libfaketime"]
fn embedded_a_start_without_the_file_does_not_shorten_retention() {
    let mut rig = Rig::prepare(&format!("[storage]\nretention = \"3d\"\n{NOTE_TYPE}"), &[]);
    let step = fake_clock(&mut rig);
    let mut rig = rig.started();
    rig.note("four days old");
    step("+2d");
    rig.note("kept");
    std::fs::remove_file(rig.process.path("config.toml")).unwrap();
    rig.restart(Signal::TERM);
    step("+4d");
    until("retention", || (column(&rig.get("/api/events")["data"], "eventId") == ["kept"]).then_some(()));
    rig.process.wait_for_log("events are kept for 3days as before");
}

#[test]
#[ignore = "needs libfaketime"]
fn embedded_a_clock_step_ends_only_the_leases_that_it_passes() {
    let mut rig = Rig::prepare(&format!("{SHIPPED}{NOTE_TYPE}"), &[("CALLBACKS__RETRY_DELAYS", "1h,1h,1h")]);
    let step = fake_clock(&mut rig);
    let rig = rig.started();
    rig.hook.on("/long", |post| status(if post.id() == "e1" { 500 } else { 200 }));
    let long = rig.agent().subscribe(&rig.notes("/long"));
    rig.agent().subscribe(&with(&rig.notes("/short"), "/ttlMs", 3_600_000));
    rig.note("e1");
    rig.actor_when(&long, "retrying", 1);

    step("+5h");
    rig.hook.wait("/long", 2);
    until("the short lease to end", || (rig.get("/debug/actors")["registry"]["subscriptions"] == 1).then_some(()));
    step("-5h");
    rig.note("e2");
    rig.settle();
    assert_eq!((rig.hook.ids("/long"), rig.subscriptions()), (["e1", "e1", "e2"].map(String::from).into(), vec![long]));
}
