//! The tools `watch`, `unwatch` and `watches`.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rookery_actors::model::json::canonical;
use rookery_actors::model::listener::stands_for;
use rookery_actors::model::time::Moment;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connection::Connection;
use super::conversation::{Conversation, Watch};
use crate::agent::Client;
use crate::agent::listen::type_list;
use crate::agent::listener::Batch;

pub const NAMES: [&str; 3] = ["watch", "unwatch", "watches"];
const DAY: Duration = Duration::from_secs(86_400);
const EXPIRES_IN: Duration = DAY;
const LONGEST_EXPIRY: Duration = DAY.saturating_mul(30);
const WAKES_PER_HOUR: usize = 20;
/// One wake in each gap between two notices.
const MOST_WAKES_PER_HOUR: usize = 720;
const MOST_WATCHES: usize = 50;
/// How long after its expiry a watch is kept, for its conversation to be resumed and told.
const KEPT_EXPIRED: Duration = DAY.saturating_mul(7);

pub fn descriptions() -> [Value; 3] {
    let describe = |name, description, properties, required: &[&str]| {
        json!({
            "name": name,
            "description": description,
            "inputSchema": { "type": "object", "properties": properties, "required": required },
            "annotations": { "readOnlyHint": name == "watches", "destructiveHint": false, "openWorldHint": false },
        })
    };
    let watch = json!({
        "name": { "type": "string", "description": "An event type, several with commas, or a pattern such as github.*" },
        "arguments": { "type": "object", "description": "Values for the type's filters, as events_types lists them." },
        "expires_in": { "type": "string", "default": "24h", "description": "Such as 30m or 8h, and at most 30d." },
        "wakes_per_hour": { "type": "integer", "minimum": 1, "maximum": MOST_WAKES_PER_HOUR, "default": WAKES_PER_HOUR },
    });
    let unwatch = json!({
        "id": { "type": "string", "description": "A watch's id." },
        "name": { "type": "string", "description": "In place of id: an event type, to end the watches of it." },
    });
    [
        describe(
            "watch",
            "Has this conversation woken whenever an event comes, such as a failed build or a new message. Use it when \
             asked to watch, wait or keep an eye out for something. events_types lists the types and their filters. \
             It returns at once: end your turn then, and do not poll. The same call again renews the watch.",
            watch,
            &["name"],
        ),
        describe("unwatch", "Ends a watch of this conversation, or with no input all of them.", unwatch, &[]),
        describe("watches", "Lists the watches of this conversation, and says whether each works.", json!({}), &[]),
    ]
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WatchInput {
    name: String,
    arguments: Option<Value>,
    #[serde(default, with = "humantime_serde")]
    expires_in: Option<Duration>,
    wakes_per_hour: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UnwatchInput {
    id: Option<String>,
    name: Option<String>,
    arguments: Option<Value>,
}

/// The member that a hook adds to a tool's input.
pub const CONVERSATION_KEY: &str = "rookery_conversation";

/// Takes the parameters of a `tools/call` of one of `NAMES`.
pub async fn call(connection: &Connection, client: &Client, params: &Value) -> Result<String> {
    let conversation = Conversation::new(connection, connection.agent()?.conversation(params)?)?;
    let mut input = params["arguments"].as_object().cloned().unwrap_or_default();
    input.remove(CONVERSATION_KEY);
    let input = Value::Object(input);
    match params["name"].as_str() {
        Some("watch") => watch(connection, client, &conversation, serde_path_to_error::deserialize(input)?).await,
        Some("unwatch") => unwatch(client, &conversation, serde_path_to_error::deserialize(input)?).await,
        _ => watches(connection, client, &conversation).await,
    }
}

async fn watch(
    connection: &Connection,
    client: &Client,
    conversation: &Conversation,
    input: WatchInput,
) -> Result<String> {
    let (expires_in, wakes_per_hour) =
        (input.expires_in.unwrap_or(EXPIRES_IN), input.wakes_per_hour.unwrap_or(WAKES_PER_HOUR));
    ensure!(!expires_in.is_zero() && expires_in <= LONGEST_EXPIRY, "expires_in must be over zero and at most 30d");
    ensure!((1..=MOST_WAKES_PER_HOUR).contains(&wakes_per_hour), "wakes_per_hour must be 1 to {MOST_WAKES_PER_HOUR}");
    connection.agent()?.check(connection, &conversation.id).await?;

    let (types, arguments) = (type_list(&input.name), input.arguments.unwrap_or(json!({})));
    let id = crate::keys::derived_id(&connection.agent, &[&conversation.id, &types.join(","), &canonical(&arguments)]);
    let id = &id[..connection.agent.len() + 13];
    let others = conversation.read()?.watches.iter().filter(|watch| watch.id != id).count();
    ensure!(others < MOST_WATCHES, "this conversation has {MOST_WATCHES} watches; end one with unwatch first");
    let (_, opened) =
        conversation.listener(client, id).connect(json!({ "types": types, "arguments": arguments })).await?;

    let (now, names) = (Moment::now(), opened.types.join(", "));
    let expires_at = now + expires_in;
    conversation.update(|state| {
        let wakes = state.watches.extract_if(.., |watch| watch.id == id).flat_map(|watch| watch.wakes).collect();
        state.watches.push(Watch {
            id: id.into(),
            types: opened.types,
            arguments,
            expires_at,
            wakes_per_hour,
            wakes,
            is_suspended: false,
        });
    })?;
    for other in Conversation::all(connection) {
        let _ = other.end_watches(client, |watch| now.since(watch.expires_at) > KEPT_EXPIRED).await;
    }
    Ok(format!(
        "Watching {names} as {id}, until {expires_at} and with at most {wakes_per_hour} wakes an hour. \
         A notice will wake this conversation, so do not poll."
    ))
}

async fn unwatch(client: &Client, conversation: &Conversation, input: UnwatchInput) -> Result<String> {
    let is_chosen = |watch: &Watch| {
        let is_named = |pattern: &&str| watch.types.iter().chain([&watch.id]).any(|name| stands_for(pattern, name));
        input.id.as_ref().is_none_or(|id| *id == watch.id)
            && input.name.as_ref().is_none_or(|name| type_list(name).iter().any(is_named))
            && input.arguments.as_ref().is_none_or(|arguments| *arguments == watch.arguments)
    };
    let ended = conversation.end_watches(client, is_chosen).await?;
    if ended.is_empty() {
        bail!("this conversation has no such watch; watches lists those that it has");
    }
    Ok(format!("Ended {}.", ended.join(", ")))
}

async fn watches(connection: &Connection, client: &Client, conversation: &Conversation) -> Result<String> {
    let describe = async |watch: Watch| {
        let taken = conversation.listener(client, &watch.id).take(&mut Batch::default(), 1).await;
        let status = match taken {
            Err(error) => format!("not working: {}", connection.advice(&error)),
            Ok(_) if watch.expires_at <= Moment::now() => "expired".into(),
            Ok(_) if watch.may_wake_at() > Moment::now() => format!("at its cap until {}", watch.may_wake_at()),
            Ok(_) => "watching".into(),
        };
        json!({
            "id": watch.id,
            "types": watch.types,
            "arguments": watch.arguments,
            "status": status,
            "expires_at": watch.expires_at.to_string(),
            "wakes_per_hour": watch.wakes_per_hour,
        })
    };
    let watches = futures_util::future::join_all(conversation.read()?.watches.into_iter().map(describe)).await;
    Ok(json!({ "watches": watches }).to_string())
}
