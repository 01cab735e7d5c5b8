//! Logins that are pinned to resources.

use crate::support::*;
use crate::tools::complaint;

const CATALOG: &str = r#"
[[events]]
name = "note.added"
scope = "notes:read"
filters.box = {}
fetch_tool = { name = "note_get", argument = "id", field = "/id" }
[[events]]
name = "several"
scope = "notes:read"
filters.box = { op = "any_of" }
[[events]]
name = "inverted"
scope = "notes:read"
filters.box = { op = "none_of" }
[[events]]
name = "unfiltered"
scope = "notes:read"
"#;

#[test]
fn every_way_of_reading_needs_the_logins_own_values() {
    let rig = Rig::with_config(CATALOG, &[]);
    let agent = rig.login(json!({ "only": { "box": ["a", "b"] } }));
    assert_eq!(column(&agent.call("events/list", &json!({}))["events"], "name"), [NOTE, "several"]);
    let forbidden = [
        (NOTE, json!({})),
        (NOTE, json!({ "box": "c" })),
        ("several", json!({ "box": ["a", "c"] })),
        ("inverted", json!({ "box": ["a"] })),
        ("unfiltered", json!({})),
    ];
    for (name, arguments) in forbidden {
        let params = subscription(name, arguments, &rig.hook.url("/a"));
        for method in ["events/subscribe", "events/poll", "events/stream"] {
            agent.fails(method, &params, -32012);
        }
        assert!(complaint(&agent.tool("events_recent", params)).contains("`box`"));
    }
    agent.subscribe(&subscription("several", json!({ "box": ["b", "a"] }), &rig.hook.url("/a")));

    for (name, id, own) in [(NOTE, "mine", "a"), (NOTE, "theirs", "c"), ("unfiltered", "loose", "a")] {
        rig.emit(name, id, json!({ "id": id, "box": own }));
    }
    assert_eq!(
        column(
            &agent.tool("events_recent", json!({ "arguments": { "box": "a" } }))["structuredContent"]["events"],
            "eventId"
        ),
        ["mine"]
    );
    for (tool, argument) in [("events_get", "eventId"), ("note_get", "id")] {
        let found = ["mine", "theirs", "loose"]
            .map(|id| agent.tool(tool, json!({ argument: id }))["structuredContent"].is_object());
        assert_eq!(found, [true, false, false], "{tool}");
    }
}

#[test]
fn the_list_of_types_requires_each_pinned_filter_and_gives_its_values() {
    let rig = Rig::with_config(CATALOG, &[]);
    let list = rig.login(json!({ "only": { "box": ["a", "b"] } })).call("events/list", &json!({}));
    for (index, pointer) in ["/properties/box/enum", "/properties/box/items/enum"].into_iter().enumerate() {
        let schema = &list["events"][index]["inputSchema"];
        assert_eq!((&schema["required"], schema.pointer(pointer)), (&json!(["box"]), Some(&json!(["a", "b"]))));
    }
    assert!(!rig.agent().call("events/list", &json!({})).to_string().contains("enum"));
}

#[test]
fn narrower_pins_stop_at_once_what_they_no_longer_allow() {
    let rig = Rig::with_config(CATALOG, &[]);
    let agent = rig.login(json!({ "only": { "box": ["a", "b"] } }));
    let change = |arguments: &[&str]| rig.process.run(&[&["logins", "change", &agent.id], arguments].concat()).0;
    let params = |own: &str| subscription(NOTE, json!({ "box": own }), &rig.hook.url(&format!("/{own}")));
    let [_, lost] = ["a", "b"].map(|own| agent.subscribe(&params(own)));
    let mut stream = agent.stream("events/stream", &params("b"));
    stream.next().unwrap();

    assert_eq!(change(&["--only", "box=a"]), 0);
    for own in ["a", "b"] {
        rig.emit(NOTE, own, json!({ "box": own }));
    }
    rig.settle();
    assert_eq!((rig.hook.ids("/a"), rig.hook.ids("/b")), (vec!["a".to_owned()], vec![]));
    assert_eq!(stream.next().unwrap()["method"], "notifications/events/terminated");
    assert_eq!(rig.actor(&lost)["status"], "suspended");

    assert_eq!((change(&["--no-pins"]), &rig.actor(&lost)["status"]), (0, &json!("active")));
    agent.cursor("unfiltered");
}
