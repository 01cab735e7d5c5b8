//! Read-only tools, for agents that were woken without a payload and for clients without events.

use std::sync::Arc;

use rookery_actors::model::catalog::{Catalog, EventType, FetchTool, GET_TOOL, OWN_TOOLS, RECENT_TOOL};
use rookery_actors::model::event::{Event, EventId};
use rookery_actors::model::json::{excerpt, quote};
use rookery_actors::model::login::Login;
use rookery_actors::model::refusal::Refusal;
use serde_json::{Value, json};

use super::params;
use super::rpc::Call;
use crate::context::App;

const RECENT_EVENTS: u64 = 10;
const MOST_RECENT_EVENTS: u64 = 100;

fn fetch_tools(catalog: &Catalog) -> impl Iterator<Item = (&Arc<EventType>, &FetchTool)> {
    catalog.types().iter().filter_map(|kind| Some((kind, kind.definition.fetch_tool.as_ref()?)))
}

pub fn list(app: &App, login: &Login) -> Vec<Value> {
    let catalog = app.router.catalog();
    let describe = |name: &str, title: &str, description: &str, properties: Value, required: &[&str]| {
        json!({
            "name": name,
            "title": title,
            "description": description,
            "inputSchema": { "type": "object", "properties": properties, "required": required },
            "annotations": { "readOnlyHint": true, "destructiveHint": false, "idempotentHint": true, "openWorldHint": false },
        })
    };
    let names: Vec<_> = catalog.types().iter().filter(|kind| login.view(kind).is_ok()).map(|kind| &kind.name).collect();
    let mut name = json!({ "type": "string", "description": "The event type." });
    if (1..=100).contains(&names.len()) {
        name["enum"] = json!(names);
    }
    let recent = json!({
        "name": name,
        "arguments": { "type": "object", "description": "Filters, as in a subscription to that type." },
        "limit": { "type": "integer", "minimum": 1, "maximum": MOST_RECENT_EVENTS, "default": RECENT_EVENTS },
    });
    let get = json!({ "eventId": { "type": "string" }, "name": name });
    let mut tools = vec![
        describe(
            RECENT_TOOL,
            "Recent events",
            "Lists the latest events, newest first: those of one type, or without `name` those of every type.",
            recent,
            &[],
        ),
        describe(
            GET_TOOL,
            "Get an event",
            "Returns one event with its whole payload, even if its webhook was shortened or too large to send.",
            get,
            &["eventId"],
        ),
    ];
    for (kind, tool) in fetch_tools(&catalog).filter(|(kind, _)| login.view(kind).is_ok()) {
        let description = format!(
            "Returns the whole of the latest {} event with this {}, even if its webhook was shortened.",
            kind.name, tool.argument
        );
        let argument = json!({ &tool.argument: { "type": "string", "description": format!("The value at {} in the event's data.", tool.field) } });
        tools.push(describe(&tool.name, &format!("Get {}", kind.name), &description, argument, &[&tool.argument]));
    }
    if app.config.auth.signs_in() {
        // ChatGPT has been seen to ask only for the scopes that tools name, and reads them in either place.
        for (index, tool) in tools.iter_mut().enumerate() {
            let scopes = if index == 0 { crate::auth::scopes(app) } else { Vec::new() };
            tool["securitySchemes"] = json!([{ "type": "oauth2", "scopes": scopes }]);
            tool["_meta"] = json!({ "securitySchemes": tool["securitySchemes"] });
        }
    }
    tools
}

pub fn is_own(catalog: &Catalog, name: &str) -> bool {
    OWN_TOOLS.contains(&name) || fetch_tools(catalog).any(|(_, tool)| tool.name == name)
}

/// A refusal of the arguments is a tool error, which the model gets to see and can act on.
pub async fn call(app: &App, login: &Login, call: &Call) -> Result<String, Refusal> {
    let (name, input, catalog) =
        (params::string(&call.params, "name")?, params::arguments(&call.params), app.router.catalog());
    let found = match (name, fetch_tools(&catalog).find(|(_, tool)| tool.name == name)) {
        (RECENT_TOOL, _) => recent(app, login, input).await,
        (GET_TOOL, _) => get(app, login, input).await,
        (_, Some((kind, tool))) => fetch(app, login, kind, tool, &input[&tool.argument]).await,
        (_, None) => {
            return Err(Refusal::Invalid(format!(
                "There is no tool {}; tools/list shows the ones on offer.",
                excerpt(name)
            )));
        }
    };
    match found {
        Ok(found) => {
            Ok(format!(r#"{{"content":[{{"type":"text","text":{}}}],"structuredContent":{found}}}"#, quote(&found)))
        }
        Err(refusal @ Refusal::Store(_)) => Err(refusal),
        Err(refusal) => {
            Ok(json!({ "content": [{ "type": "text", "text": refusal.to_string() }], "isError": true }).to_string())
        }
    }
}

fn object(event: &Event, data: &str) -> String {
    let mut text = String::new();
    event.write_open(&mut text, data);
    text + "}"
}

async fn recent(app: &App, login: &Login, input: &Value) -> Result<String, Refusal> {
    let (limit, arguments) =
        (params::count(input, "limit", RECENT_EVENTS, MOST_RECENT_EVENTS)?, params::arguments(input));
    let selectors = if input["name"].is_null() {
        let catalog = app.router.catalog();
        let readable = catalog.types().iter().filter(|kind| login.view(kind).is_ok());
        let (taken, refused): (Vec<_>, Vec<_>) =
            readable.map(|kind| login.select(kind, arguments)).partition(Result::is_ok);
        if taken.is_empty() { refused } else { taken }
    } else {
        vec![login.select(&params::event_type(app, input)?, arguments)]
    };
    let mut events = Vec::new();
    for selector in selectors {
        events.extend(app.router.reader().latest(&selector?, limit).await?);
        events.sort_by_key(|event| std::cmp::Reverse(event.position));
        events.truncate(limit);
    }
    Ok(format!(
        r#"{{"events":[{}]}}"#,
        events.iter().map(|event| object(event, event.agent_data())).collect::<Vec<_>>().join(",")
    ))
}

async fn get(app: &App, login: &Login, input: &Value) -> Result<String, Refusal> {
    let id = EventId::given(params::string(input, "eventId")?);
    let views = if input["name"].is_null() {
        app.router.catalog().types().iter().filter_map(|kind| login.view(kind).ok()).collect()
    } else {
        vec![login.view(&params::event_type(app, input)?)?]
    };
    let mut events = Vec::new();
    for view in views {
        events.extend(
            app.router
                .reader()
                .find(&id, Some((&login.workspace, &view.kind.name)), 1)
                .await?
                .into_iter()
                .filter(|event| view.covers(event))
                .take(1),
        );
    }
    match &events[..] {
        [event] if event.is_damaged() => Err(Refusal::Invalid(format!("The stored copy of {id} is damaged."))),
        [event] => Ok(object(event, &event.data)),
        [] => Err(not_found(app, &format!("the id {id}"))),
        _ => Err(Refusal::Invalid(format!(
            "Several types have this id; give `name` as one of {}.",
            events.iter().map(|event| &*event.name).collect::<Vec<_>>().join(", ")
        ))),
    }
}

async fn fetch(
    app: &App,
    login: &Login,
    kind: &Arc<EventType>,
    tool: &FetchTool,
    argument: &Value,
) -> Result<String, Refusal> {
    let selector = login.view(kind)?.fetching(argument).filter(|_| argument.is_string() || argument.is_number());
    let selector =
        selector.ok_or_else(|| Refusal::Invalid(format!("`{}` is required, as a string.", tool.argument)))?;
    let latest = app.router.reader().latest(&selector, 1).await?;
    latest
        .first()
        .map(|event| object(event, &event.data))
        .ok_or_else(|| not_found(app, &format!("that {}", tool.argument)))
}

fn not_found(app: &App, what: &str) -> Refusal {
    Refusal::Invalid(format!(
        "No event that this login may read has {what}. Events are kept for {}.",
        humantime::format_duration(app.config.storage.retention)
    ))
}
