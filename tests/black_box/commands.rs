//! The command line.

use crate::support::*;

#[track_caller]
pub fn ok(rig: &Rig, line: &str) -> String {
    let output = rig.process.command(&line.split(' ').collect::<Vec<_>>()).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

pub fn json_of(rig: &Rig, line: &str) -> Value {
    serde_json::from_str(&ok(rig, &format!("{line} --json"))).unwrap()
}

#[track_caller]
pub fn fails(process: &Process, line: &str, code: i32, words: &str) {
    let said = process.run(&line.split(' ').collect::<Vec<_>>());
    assert!(said.0 == code && said.1.contains(words), "{line}: {said:?}");
}

#[test]
fn init_writes_what_check_accepts_and_overwrites_nothing() {
    let process = Process::new("[leases]\nmin = '2d'", &[]);
    fails(&process, "check", 1, "config.toml, line 2: leases.min");
    fails(&process, "init", 1, "config.toml");
    fails(&process, "init --config new.toml", 0, "Wrote new.toml");
    fails(&process, "check --config new.toml", 0, "Event types: 5");
    fails(&process, "completions bash", 0, "source-keys");
    fails(&process, "logins frobnicate", 2, "Usage");
    for example in ["upstream/config.toml", "sources/github.toml"] {
        assert_eq!(
            process.run(&["check", "--config", &format!("{}/examples/{example}", env!("CARGO_MANIFEST_DIR"))]).0,
            0,
            "{example}"
        );
    }
}

#[test]
fn logins_keys_and_subscriptions_are_managed_with_the_admin_key() {
    let mut rig = Rig::new(&[]);
    let agent = rig.bearer(&ok(&rig, "logins create \u{1b}[2Jagent --only topic=a"));
    rig.source = ok(&rig, "source-keys create app");
    let id = agent.subscribe(&with(&rig.notes("/a"), "/arguments/topic", "a"));
    rig.emit(NOTE, "e1", json!({ "topic": "\u{9b}b" }));
    assert!(
        ok(&rig, "logins").contains("\\u001b[2Jagent")
            && ok(&rig, "subscriptions").contains(&id)
            && ok(&rig, &format!("subscriptions show {id}")).contains("in_flight")
    );
    assert!(
        ok(&rig, "events show e1").contains(r#"{"topic":"\u009bb"}"#)
            && ok(&rig, &format!("events explain e1 {id}")).contains("/topic equals \"a\"")
    );
    assert_eq!(json_of(&rig, "events list --name note.added"), rig.get("/api/events"));
    ok(&rig, &format!("subscriptions test {id} topic=a n:=1"));
    assert_eq!(rig.hook.wait("/a", 1)[0].json["data"], json!({ "topic": "a", "n": 1 }));
    assert_eq!(json_of(&rig, &format!("subscriptions redeliver {id} --since 1h"))["count"], 0);
    ok(&rig, &format!("subscriptions delete {id}"));
    assert!(ok(&rig, "subscriptions ended").contains("An operator deleted it."));
    fails(&rig.process, &format!("subscriptions retry {id}"), 1, "no subscription");

    let login = column(&json_of(&rig, "logins")["data"], "id").remove(0);
    assert_eq!(json_of(&rig, &format!("logins scopes {login} a,b"))["scopes"], json!(["a", "b"]));
    ok(&rig, &format!("logins revoke {login}"));
    assert_eq!(ok(&rig, "logins list"), "There are none.");
    rig.process.stop(Signal::TERM);
    fails(&rig.process, "logins", 1, "start it with `rookery serve`");
}

#[test]
fn emit_takes_arguments_files_and_standard_input_and_names_a_bad_line() {
    let rig = Rig::new(&[]);
    ok(&rig, "emit note.added topic=1 number:=1 --id args --workspace w");
    assert_eq!(
        (&rig.get("/api/events/args")["data"], &rig.get("/api/events/args")["workspace"]),
        (&json!({ "topic": "1", "number": 1 }), &json!("w"))
    );
    let line = |number| format!("{{\"name\": \"{NOTE}\", \"id\": {number}, \"data\": {{}}}}\r\n\r\n");
    std::fs::write(
        rig.process.path("events"),
        format!("\u{feff}{}{{\"name\": \"nope\"}}\r\n", (0..2500).map(line).collect::<String>()),
    )
    .unwrap();
    fails(&rig.process, "emit --file events", 1, "line 5001: ");
    fails(&rig.process, "emit events", 1, "The 2000 events before line 4001 are stored.");

    std::fs::write(rig.process.path("events"), (0..2500).map(line).collect::<String>()).unwrap();
    let piped = rig
        .process
        .command(&["emit"])
        .stdin(std::fs::File::open(rig.process.path("events")).unwrap())
        .output()
        .unwrap();
    assert_eq!(
        String::from_utf8(piped.stdout).unwrap(),
        "Accepted: 500. Duplicates: 2000. Too large for a webhook: 0.\n"
    );
    std::fs::write(rig.process.path("events"), r#"[{"a": 1.0}, {"a": 2}]"#).unwrap();
    assert_eq!(column(&json_of(&rig, "emit note.added -f events")["events"], "status"), ["accepted"; 2]);
}
