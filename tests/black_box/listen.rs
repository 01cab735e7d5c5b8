//! `rookery listen`.

use crate::commands::{fails, ok};
use crate::support::*;

const SMS: &str = "sms.received";
/// Prints its events, and fails for one that is poison until there is a cure.
const PICKY: &str = r#"events=$(cat); echo "$events"; test -e cured || ! echo "$events" | grep -q poison"#;

#[test]
fn it_prints_events_across_a_restart_and_leaves_nothing() {
    let mut rig = Rig::new(&[("LIMITS__STREAMS_PER_LOGIN", "1")]);
    let mut listening = Listening::start(&rig.process, &[SMS, "to=+311", "--count", "2"]);
    assert_eq!(rig.get("/api/listeners")["data"], json!([]));
    rig.emit(SMS, "e1", json!({ "to": "+311" }));
    rig.restart(Signal::KILL);
    for (id, to) in [("other", "+312"), ("e2", "+311"), ("e3", "+311")] {
        rig.emit(SMS, id, json!({ "to": to }));
    }
    assert_eq!((listening.exit(), listening.printed(2)), (Some(0), vec!["e1".into(), "e2".into()]));
    let event: Value = listening.lines()[0].parse().unwrap();
    assert_eq!((&event["data"], event.get("cursor")), (&json!({ "to": "+311" }), Some(&Value::Null)));
    assert_eq!(rig.get("/api/logins")["data"], json!([]));
    // The one listener that the limit allows is free again.
    until("the hold to end", || (rig.get("/debug/actors")["streams"] == json!([])).then_some(()));
    ok(&rig, "listen note.added --name next --count 0");
}

#[test]
fn a_mistake_is_named_and_makes_no_listener() {
    let rig = Rig::new(&[]);
    fails(&rig.process, "listen note.added nope=1 --name a", 1, "has no filter \"nope\"");
    fails(&rig.process, "listen *.received nope=1 --name a", 1, "has no filter \"nope\"");
    fails(&rig.process, "listen note.added,nope.* --name a", 1, "no event type \"nope.*\"; the catalog has");
    fails(&rig.process, "listen note.added --exec x --retry-delays 5", 2, "--retry-delays");
    fails(&rig.process, "listen note.added --batch", 2, "--exec");
    assert_eq!(rig.get("/api/listeners")["data"], json!([]));
}

#[test]
fn several_types_come_in_order_and_one_value_serves_a_list() {
    let kind = |name| format!("[[events]]\nname = '{name}'\nscope = 's'\nfilters.tag = {{ op = 'any_of' }}\n");
    let rig = Rig::with_config(
        &[kind("a.one"), kind("a.two"), kind("b"), NOTE_TYPE.replace("note.", "a.").replace("filters.tag", "#")]
            .concat(),
        &[],
    );
    let listening = Listening::start(&rig.process, &["a.*, b", "tag=x"]);
    assert_eq!(listening.said(), "Listening for a.one, a.two, b.\n");
    let events = (0..6000).map(|index| {
        let (name, tag) = (["b", "a.two", "a.one", "a.added", "b"][index % 5], ["x", "x", "y"][index % 3]);
        json!({ "name": name, "eventId": format!("e{index}"), "data": { "tag": tag } })
    });
    let events: Vec<_> = events.collect();
    rig.ingest(&[], json!(events).to_string()).expect(202);
    let wanted = events.into_iter().filter(|event| event["name"] != "a.added" && event["data"]["tag"] == "x");
    let wanted = column(&wanted.collect(), "eventId");
    assert_eq!(listening.printed(wanted.len()), wanted);
}

#[test]
fn a_failed_run_is_retried_then_given_up_and_can_be_redelivered() {
    let rig = Rig::new(&[]);
    let command = format!(r#"test -z "$ROOKERY_ADMIN_KEY" || exit; {PICKY}"#);
    let listening =
        Listening::start(&rig.process, &[SMS, "--name", "n", "--exec", &command, "--retry-delays", "1ms,1ms"]);
    ["e1", "poison", "e3"].iter().for_each(|id| _ = rig.emit(SMS, id, json!({})));
    assert_eq!(listening.printed(5), ["e1", "poison", "poison", "poison", "e3"]);
    assert!(listening.said().contains("Gave up the event poison: the command failed (exit status: 1)"));
    assert_eq!(column(&rig.listener_when("n", "waiting", 0)["given_up_events"], "eventId"), ["poison"]);
    for line in ["listeners show n", "events show poison", "events explain poison n"] {
        assert!(ok(&rig, line).contains("exit status: 1"), "{line}");
    }
    assert!(rig.admin("GET", "/metrics", Value::Null).text.contains("rookery_listener_give_ups_total 1\n"));

    std::fs::write(rig.process.path("cured"), "").unwrap();
    assert_eq!(ok(&rig, "listeners redeliver n --since 1h"), "Events to be sent again: 1.");
    assert_eq!(rig.listener_when("n", "waiting", 0)["given_up"], 0);
    ok(&rig, "listeners redeliver n e1");
    assert_eq!(listening.printed(7)[5..], ["poison", "e1"]);
    assert_eq!(column(&rig.get("/api/events/poison")["listeners"], "status"), ["delivered"]);
}

#[test]
fn the_place_moves_only_after_success_and_outlasts_both_sides() {
    let mut rig = Rig::new(&[]);
    let arguments = [SMS, "--exec", PICKY, "--retry-delays", "1h"];
    let mut first = Listening::start(&rig.process, &arguments);
    let name = column(&rig.get("/api/listeners")["data"], "name").remove(0);
    ["e1", "poison"].iter().for_each(|id| _ = rig.emit(SMS, id, json!({})));
    rig.listener_when(&name, "status", "retrying");
    first.stop(Signal::KILL);
    rig.emit(SMS, "while-away", json!({}));
    rig.restart(Signal::KILL);
    assert_eq!(rig.listener_when(&name, "status", "away")["waiting"], 2);

    std::fs::write(rig.process.path("cured"), "").unwrap();
    let mut second = Listening::start(&rig.process, &[&arguments[..], &["--count", "2"]].concat());
    assert_eq!((second.exit(), second.printed(2)), (Some(0), vec!["poison".into(), "while-away".into()]));
    assert_eq!(rig.get(&format!("/api/listeners/{name}"))["waiting"], 0);
}

#[test]
fn a_burst_is_one_run() {
    let rig = Rig::new(&[]);
    let batch = |more: &[&str]| Listening::start(&rig.process, &[&[NOTE, "--batch", "--exec", "wc -l"], more].concat());
    let by_count = batch(&["--name", "a", "--quiet", "1h", "--longest", "1h", "--count", "2560"]);
    let by_quiet = batch(&["--name", "b", "--quiet", "50ms", "--longest", "1h"]);
    let by_longest = batch(&["--name", "c", "--quiet", "1h", "--longest", "50ms"]);
    rig.many(2500, &json!({}));
    assert_eq!([by_quiet.printed(1), by_longest.printed(1)], [["2500"]; 2]);
    (0..60).for_each(|index| rig.note(&format!("e{index}")));
    assert_eq!(by_count.printed(1), ["2560"]);
    rig.listener_when("a", "waiting", 0);
}

#[test]
fn a_run_that_hangs_is_ended_with_all_that_it_started() {
    let rig = Rig::new(&[]);
    let hanging = [NOTE, "--exec", "sleep 1000 & echo $!; wait", "--retry-delays", "none", "--name"];
    let mut timed = Listening::start(&rig.process, &[&hanging[..], &["a", "--timeout", "1s", "--count", "1"]].concat());
    let mut stopped = Listening::start(&rig.process, &[&hanging[..], &["b"]].concat());
    rig.emit(NOTE, "e1", json!({ "more than a pipe holds": "x".repeat(200_000) }));
    let sleepers = [timed.printed(1).remove(0), stopped.printed(1).remove(0)];
    assert_eq!([timed.exit(), stopped.stop(Signal::TERM)], [Some(1), Some(0)]);
    for pid in sleepers {
        assert!(!std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains("(sleep) S")));
    }
    assert_eq!(rig.get("/api/listeners/a")["given_up_events"][0]["reason"], "the command took over 1s");
    assert_eq!(rig.get("/api/listeners/b")["waiting"], 1);
}

#[test]
fn a_second_client_waits_until_the_first_has_gone() {
    let mut rig = Rig::new(&[]);
    let mut first = Listening::start(&rig.process, &[NOTE, "--name", "n"]);
    let mut second = Listening::spawn(&rig.process, &[NOTE, "--name", "n"]);
    second.wait_to_say("Another client holds the listener n");
    rig.restart(Signal::KILL);
    rig.listener_when("n", "status", "listening");
    rig.note("e1");
    until("one of them", || (first.lines().len() + second.lines().len() == 1).then_some(()));
    if first.lines().is_empty() {
        std::mem::swap(&mut first, &mut second);
    }
    rig.listener_when("n", "waiting", 0);
    first.stop(Signal::KILL);
    rig.note("e2");
    assert_eq!(second.printed(1), ["e2"]);

    let mut third = Listening::spawn(&rig.process, &[NOTE, "--name", "n"]);
    third.wait_to_say("Another client holds");
    ok(&rig, "listeners delete n");
    assert!([second.exit(), third.exit()] == [Some(1); 2] && second.said().contains("it was deleted"));
}

#[test]
fn a_place_in_a_file_of_the_first_release_is_taken_over_once() {
    let rig = Rig::new(&[]);
    let agent = rig.agent();
    rig.note("handled");
    let cursor = agent.cursor(NOTE);
    rig.note("waiting");
    let parts = json!([rig.url("/"), "default", NOTE, "{}", "cat"]).to_string();
    let digest = <sha2::Sha256 as sha2::Digest>::digest(parts);
    let by_default = rig.process.path(&format!("state/rookery/listen_{}", hex::encode(&digest[..16])));
    std::fs::create_dir_all(by_default.parent().unwrap()).unwrap();
    for (file, more) in [(by_default, &[][..]), (rig.process.path("place"), &["--cursor-file", "place"])] {
        std::fs::write(&file, format!("{}\n", cursor.as_str().unwrap())).unwrap();
        let arguments = [&[NOTE, "--exec", "cat", "--count", "1"], more].concat();
        let mut listening = Listening::start(&rig.process, &arguments);
        assert_eq!((listening.exit(), listening.printed(1), file.exists()), (Some(0), vec!["waiting".into()], false));
    }
    rig.note("later");
    assert_eq!(Listening::start(&rig.process, &[NOTE, "--cursor-file", "place"]).printed(1), ["later"]);
}
