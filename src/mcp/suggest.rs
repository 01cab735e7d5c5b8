//! Proposes a subscription in the answer of a tool that has just made the thing to subscribe to.

use rookery_actors::model::catalog::{EventType, Suggestion};
use rookery_actors::model::json;
use rookery_actors::model::login::Login;
use rookery_actors::model::scope::WEBHOOK_SCOPE;
use serde_json::{Map, Value, json};

use super::rpc::Call;
use crate::context::App;

const META_KEY: &str = "rookery/suggestedSubscriptions";

/// A change to the text of the call's result, if the catalog has a suggestion for its tool.
pub fn after(app: &App, login: &Login, call: &Call) -> Option<impl Fn(&str) -> Option<String> + use<>> {
    let (tool, catalog) = (
        call.params["name"].as_str().filter(|_| call.method == "tools/call" && login.holds(WEBHOOK_SCOPE))?,
        app.router.catalog(),
    );
    let all = catalog
        .types()
        .iter()
        .flat_map(|kind| kind.definition.suggest.iter().map(move |suggestion| (kind, suggestion)));
    let fitting: Vec<_> = all
        .filter(|(_, suggestion)| suggestion.after_tool == tool)
        .map(|(kind, suggestion)| (kind.clone(), suggestion.clone()))
        .collect();
    let login = Some(login).filter(|_| !fitting.is_empty())?.clone();
    Some(move |text: &str| {
        let result = serde_json::from_str::<Value>(text)
            .ok()
            .filter(|result| result["isError"] != true && result["content"].is_array())?;
        let propose = |(kind, suggestion): &(std::sync::Arc<EventType>, Suggestion)| {
            let arguments = arguments(kind, suggestion, &result["structuredContent"])?;
            login.select(kind, &arguments).ok().map(|_| json!({ "name": kind.name, "arguments": arguments }))
        };
        add(text, &fitting.iter().filter_map(propose).collect::<Vec<_>>())
    })
}

fn arguments(kind: &EventType, suggestion: &Suggestion, structured: &Value) -> Option<Value> {
    let fill = |(name, pointer): (&String, &String)| {
        let value = structured.pointer(pointer)?;
        let needs_list =
            kind.filters().iter().any(|filter| filter.name == *name && filter.op.takes_list()) && !value.is_array();
        Some((name.clone(), if needs_list { json!([value]) } else { value.clone() }))
    };
    suggestion.arguments.iter().map(fill).collect::<Option<Map<_, _>>>().map(Value::Object)
}

/// Adds one text block and one entry in `_meta`, and leaves every other byte as the upstream wrote it.
fn add(result: &str, proposals: &[Value]) -> Option<String> {
    let sentence = |proposal: &Value| {
        format!(
            "To be told of {} events for this, subscribe to that event with the arguments {}.",
            proposal["name"], proposal["arguments"]
        )
    };
    let text = Some(proposals.iter().map(sentence).collect::<Vec<_>>().join(" ")).filter(|text| !text.is_empty())?;
    let block = json!({ "type": "text", "text": text }).to_string();
    let blocks = [json::items(json::member(result, "content")?)?, vec![&block]].concat();
    let meta = json::with_member(
        json::member(result, "_meta").filter(|meta| meta.starts_with('{')).unwrap_or("{}"),
        META_KEY,
        &json!(proposals).to_string(),
    );
    Some(json::with_member(&json::with_member(result, "content", &format!("[{}]", blocks.join(","))), "_meta", &meta))
}
