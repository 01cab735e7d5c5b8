//! A search finds what lies far back, or says that it was cut short and how to go on.

use crate::support::*;

const CONFIG: &str = r#"
[[events]]
name = "note.added"
scope = "notes:read"
filters.above = { field = "/number", op = "min" }

[[events]]
name = "rare"
scope = "notes:read"
"#;

fn recent(agent: &Agent, arguments: Value) -> Value {
    agent.tool("events_recent", arguments)["structuredContent"].take()
}

#[test]
fn a_match_far_back_is_found_and_one_beyond_the_bound_is_reached_by_a_cursor() {
    let rig = Rig::with_config(CONFIG, &[]);
    let (agent, search) = (rig.agent(), json!({ "name": NOTE, "arguments": { "above": 5 } }));
    rig.emit("rare", "rare", json!({}));
    rig.emit(NOTE, "high", json!({ "number": 9 }));
    rig.many(3000, &json!({ "number": 1 }));
    let found = recent(&agent, search.clone());
    assert_eq!((column(&found["events"], "eventId"), &found["nextCursor"]), (vec!["high".into()], &Value::Null));
    assert_eq!(column(&rig.get("/api/events?name=rare")["data"], "eventId"), ["rare"]);

    rig.many(50_000, &json!({ "number": 1 }));
    let cut = recent(&agent, search.clone());
    assert!(cut["events"] == json!([]) && cut["note"].as_str().unwrap().contains("cut short"), "{cut}");
    assert_eq!(recent(&agent, with(&search, "/cursor", cut["nextCursor"].clone()))["events"][0]["eventId"], "high");
    let (_, listed) = rig.process.run(&["events", "list", "--name", "rare"]);
    assert!(listed.starts_with("None so far.\nFor more, add --cursor"), "{listed}");
}

#[test]
fn an_answer_that_is_cut_for_its_size_goes_on_over_all_types_without_a_miss() {
    let rig = Rig::with_config(CONFIG, &[]);
    let (agent, text) = (rig.agent(), "x".repeat(1_000_000));
    let mut ids: Vec<_> = (0..12).map(|number| format!("e{number}")).collect();
    for (id, name) in ids.iter().zip([NOTE, NOTE, "rare"].into_iter().cycle()) {
        rig.emit(name, id, json!({ "text": text }));
    }
    let mut pages = vec![recent(&agent, json!({ "limit": 100 }))];
    while let Some(cursor) = pages[pages.len() - 1]["nextCursor"].as_str() {
        pages.push(recent(&agent, json!({ "limit": 100, "cursor": cursor })));
    }
    ids.reverse();
    assert_eq!((pages.len(), pages.iter().flat_map(|page| column(&page["events"], "eventId")).collect()), (3, ids));
}

#[test]
fn events_of_a_type_that_the_catalog_has_lost_are_still_listed() {
    let mut rig = Rig::with_config(CONFIG, &[]);
    rig.emit("rare", "e", json!({}));
    std::fs::write(rig.process.path("config.toml"), NOTE_TYPE).unwrap();
    rig.restart(Signal::TERM);
    assert_eq!(column(&rig.get("/api/events?workspace=default")["data"], "eventId"), ["e"]);
    assert_eq!(rig.get("/api/events/e?workspace=default")["name"], "rare");
}
