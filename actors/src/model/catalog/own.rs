//! Rookery's own event types, which tell of its troubles.

use std::sync::LazyLock;

use serde_json::{Map, Value, json};

use super::EventType;
use crate::model::scope::HEALTH_SCOPE;

const WEBHOOK: &[&str] = &["subscription", "client", "login", "login_name", "event", "origin", "since"];

/// Each type's name, its description, and the members of its payload.
const TYPES: [(&str, &str, &[&str]); 6] = [
    ("rookery.callback.down", "A webhook's callback has failed or declined three attempts in a row.", WEBHOOK),
    ("rookery.callback.recovered", "A callback that was down has taken an event.", WEBHOOK),
    (
        "rookery.events.given_up",
        "A webhook or listener has begun to give events up.",
        &["subscription", "listener", "client", "login", "login_name", "event", "origin", "since"],
    ),
    ("rookery.source.failing", "A look at a source has failed.", &["source", "since"]),
    ("rookery.source.recovered", "A source that was failing works again.", &["source", "since"]),
    ("rookery.login.throttled", "Events wait for a login's wakes_per_hour.", &["login", "login_name", "since"]),
];
const FILTERS: [&str; 5] = ["subscription", "listener", "login", "event", "source"];

pub fn types() -> &'static [EventType] {
    static MADE: LazyLock<[EventType; TYPES.len()]> = LazyLock::new(|| TYPES.map(define));
    &*MADE
}

fn define((name, description, members): (&str, &str, &[&str])) -> EventType {
    let each = |members: &mut dyn Iterator<Item = &&str>, value: Value| {
        members.map(|member| (member.to_string(), value.clone())).collect::<Map<_, _>>()
    };
    let definition = json!({
        "name": name,
        "scope": HEALTH_SCOPE,
        "description": description,
        "payload_schema": { "type": "object", "properties": each(&mut members.iter(), json!({ "type": "string" })) },
        "filters": each(&mut members.iter().filter(|member| FILTERS.contains(member)), json!({})),
    });
    EventType::new(serde_json::from_value(definition).expect("it has a definition's keys")).expect("it is valid")
}

pub fn is_own_type(name: &str) -> bool {
    TYPES.iter().any(|(own, ..)| *own == name)
}
