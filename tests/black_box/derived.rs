//! Views and digests.

use crate::commands::{fails, ok};
use crate::support::*;
use crate::tools::complaint;

pub const COMMENT: &str = "comment.created";
pub const BURST: &str = "comment.burst";
const VIEW: &str = "comment.by_member";

pub fn config(digest: &str) -> String {
    format!(
        r#"{SHIPPED}{NOTE_TYPE}
[[events]]
name = "comment.burst"
scope = "bursts:read"
from = "comment.created"
digest = {{ by = ["issue"], {digest} }}

[[events]]
name = "comment.created"
scope = "notes:read"
actor = "/sender"
filters.issue = {{ schema = {{ type = "integer" }} }}
filters.role = {{ op = "any_of" }}
filters.mentions = {{ field = "/body", op = "contains" }}
filters.branch = {{ field = "/ref", op = "glob" }}
keep = ["/issue", "/body", "/sender"]

[[events]]
name = "comment.by_member"
scope = "members:read"
from = "comment.created"
where = {{ role = ["owner", "member"] }}
"#
    )
}

pub fn reader(rig: &Rig) -> Agent {
    rig.login(json!({ "scopes": ["bursts:read", "members:read", "webhooks:write"] }))
}

/// The events of a type after a cursor.
pub fn polled(agent: &Agent, name: &str, cursor: &Value) -> Vec<Value> {
    let (mut all, mut cursor) = (Vec::new(), cursor.clone());
    loop {
        let mut page = agent.call("events/poll", &json!({ "name": name, "cursor": cursor, "maxEvents": 1000 }));
        all.extend(page["events"].as_array().unwrap().iter().cloned());
        cursor = page["cursor"].take();
        if page["hasMore"] == false {
            return all;
        }
    }
}

/// Waits until digests hold this many events, and returns the ids in each.
pub fn digested(agent: &Agent, cursor: &Value, count: usize) -> Vec<Vec<String>> {
    until("digests", || {
        let ids = |digest: &Value| column(&digest["data"]["events"], "eventId");
        Some(polled(agent, BURST, cursor).iter().map(ids).collect::<Vec<_>>()).filter(|all| all.concat().len() >= count)
    })
}

#[test]
fn a_view_gives_its_login_no_other_event_of_the_origin() {
    let rig = Rig::with_config(&config("most = 1"), &[]);
    let agent = rig.login(json!({ "scopes": ["members:read", "webhooks:write"] }));
    agent.subscribe(&subscription(VIEW, json!({ "issue": 7 }), &rig.hook.url("/a")));
    rig.emit(COMMENT, "stranger", json!({ "issue": 7, "role": "none", "body": "secret" }));
    rig.emit(COMMENT, "member", json!({ "issue": 7, "role": "member", "body": "hello" }));
    let delivered = rig.hook.wait("/a", 1).remove(0).json;
    assert_eq!((&delivered["name"], &delivered["data"]), (&json!(VIEW), &json!({ "issue": 7, "body": "hello" })));

    let id = delivered["eventId"].as_str().unwrap();
    assert_eq!(agent.tool("events_get", json!({ "eventId": id }))["structuredContent"]["data"]["role"], "member");
    assert_eq!(column(&agent.tool("events_recent", json!({}))["structuredContent"]["events"], "eventId"), [id]);
    assert!(complaint(&agent.tool("events_get", json!({ "eventId": "stranger" }))).contains("No event"));
    agent.fails("events/poll", &json!({ "name": COMMENT }), -32012);
    rig.ingest(&[], json!({ "name": VIEW, "data": {} }).to_string()).refused(422, "is derived");

    assert_eq!(column(&rig.get(&format!("/api/events/{id}"))["origins"], "eventId"), ["member"]);
    assert!(ok(&rig, "events show member").contains(id));
    assert!(ok(&rig, "events show stranger").contains(r#"In its `where`, the filter `role` needs"#));
}

#[test]
fn a_digest_gathers_by_its_values_in_each_workspace_and_the_trace_leads_both_ways() {
    let rig = Rig::with_config(&config(r#"quiet = "1h", longest = "2h", most = 3"#), &[]);
    let agent = reader(&rig);
    let cursor = agent.cursor(BURST);
    agent.subscribe(&subscription(BURST, json!({ "issue": 7 }), &rig.hook.url("/a")));
    let elsewhere = json!({ "name": COMMENT, "eventId": "elsewhere", "data": { "issue": 7 } });
    rig.admin("POST", "/api/events?workspace=other", elsewhere).expect(202);
    for (id, issue) in [("a1", 7), ("b1", 8), ("a2", 7), ("b2", 8), ("b3", 8), ("a3", 7), ("a4", 7)] {
        rig.emit(COMMENT, id, json!({ "issue": issue, "body": id, "role": "not kept" }));
    }
    assert_eq!(digested(&agent, &cursor, 6), [["b1", "b2", "b3"], ["a1", "a2", "a3"]]);
    let digest = rig.hook.wait("/a", 1).remove(0).json;
    let data = &digest["data"];
    assert_eq!((&data["issue"], &data["count"]), (&json!(7), &json!(3)));
    assert_eq!(data["events"][0]["data"], json!({ "issue": 7, "body": "a1" }));

    let derived = |id| rig.get(&format!("/api/events/{id}"))["derived"][0].take();
    assert_eq!((&derived("a2")["event"]["eventId"], &derived("a4")["status"]), (&digest["eventId"], &json!("pending")));
    let origins = rig.get(&format!("/api/events/{}", digest["eventId"].as_str().unwrap()))["origins"].take();
    assert_eq!(column(&origins, "eventId"), ["a1", "a2", "a3"]);
}

#[test]
fn a_digest_that_would_not_fit_keeps_the_ids_and_says_so() {
    let rig = Rig::with_config(&config(r#"quiet = "1h", longest = "2h", most = 2"#), &[]);
    let agent = reader(&rig);
    agent.subscribe(&subscription(BURST, json!({}), &rig.hook.url("/a")));
    ["e1", "e2"].iter().for_each(|id| _ = rig.emit(COMMENT, id, json!({ "body": "x".repeat(200_000) })));
    let digest = rig.hook.wait("/a", 1).remove(0).json;
    assert_eq!((&digest["data"]["payloads_omitted"], &digest["data"]["issue"]), (&json!(true), &Value::Null));
    assert_eq!(
        [column(&digest["data"]["events"], "eventId"), column(&digest["data"]["events"], "data")],
        [["e1", "e2"], ["null"; 2]]
    );
    let whole = agent.tool("events_get", json!({ "eventId": digest["eventId"] }))["structuredContent"]["data"].take();
    assert_eq!(whole["events"][1]["data"]["body"].as_str().unwrap().len(), 200_000);
}

#[test]
fn an_odd_payload_neither_hides_a_digest_nor_passes_a_pin() {
    let rig = Rig::with_config(&config(r#"quiet = "1h", longest = "2h", most = 2"#), &[]);
    let agent = rig.login(json!({ "scopes": ["bursts:read"], "only": { "issue": [1] } }));
    let params = json!({ "name": BURST, "arguments": { "issue": 1 } });
    let params = with(&params, "/cursor", agent.call("events/poll", &params)["cursor"].take());
    ["list-1", "list-2"].iter().for_each(|id| _ = rig.emit(COMMENT, id, json!({ "issue": [[1, 2]] })));
    rig.emit(COMMENT, "plain", json!({ "issue": 1 }));
    rig.emit(COMMENT, "deep", json!({ "issue": 1, "body": (0..125).fold(json!(0), |inner, _| json!([inner])) }));
    let first = until("a digest", || agent.call("events/poll", &params)["events"].get(0).cloned());
    assert_eq!(column(&first["data"]["events"], "eventId"), ["plain", "deep"]);
}

#[test]
fn each_event_is_in_one_digest_through_kills_and_reloads() {
    let mut rig = Rig::with_config(&config(r#"quiet = "300ms", longest = "1s", most = 7"#), &[]);
    let agent = reader(&rig);
    let (cursor, mut sent) = (agent.cursor(BURST), Vec::new());
    for round in 0..8 {
        for index in 0..40 {
            sent.push(format!("e{round}-{index}"));
            rig.emit(COMMENT, &sent[sent.len() - 1], json!({ "issue": index % 3 }));
        }
        if round % 2 == 0 {
            rig.restart(Signal::KILL);
        } else {
            let changed = config(&format!(r#"quiet = "300ms", longest = "1s", most = {}"#, 2 + round));
            std::fs::write(rig.process.path("config.toml"), changed).unwrap();
            ok(&rig, "reload");
        }
    }
    let mut all = digested(&agent, &cursor, sent.len()).concat();
    all.sort();
    sent.sort();
    assert_eq!(all, sent);
}

#[test]
fn check_names_each_mistake_in_a_derived_type() {
    let cases = [
        ("from = 'b'\n[[events]]\nname = 'b'\nscope = 's'\nfrom = 'a'", "in a circle: a, b, a"),
        ("from = 'a'", "in a circle: a, a"),
        ("from = 'nope'", "no type \"nope\""),
        ("from = 'note.added'\nwhere = { nope = 1 }", "has no filter \"nope\""),
        ("from = 'note.added'\nkeep = ['/a']", "has this from its origin"),
        ("from = 'note.added'\ndigest = { by = ['nope'] }", "`by` takes filters"),
        ("from = 'note.added'\ndigest = { most = 0 }", "`most` must be"),
        ("from = 'note.added'\ndigest = { longest = '2d' }", "would vanish first"),
        ("digest = {}", "needs `from`"),
    ];
    for (rest, words) in cases {
        fails(
            &Process::new(&format!("{NOTE_TYPE}[[events]]\nname = 'a'\nscope = 's'\n{rest}"), &[]),
            "check",
            1,
            words,
        );
    }
}
