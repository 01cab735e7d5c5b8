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
