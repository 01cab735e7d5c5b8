//! Derived types: what a view or a digest has from its origin, and how its events are made.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::model::catalog::{Definition, Digest, EventType, FilterDefinition, Mistake, Term};
use crate::model::event::{Derivation, Event, EventId};
use crate::model::json;
use crate::model::limits::{ARGUMENT_BYTES, BODY_BYTES};
use crate::model::selector::Selector;
use crate::model::time::Moment;

/// The ids of so many, at their longest, still fit a webhook.
pub const MOST_EVENTS: usize = 1000;
const OMITTED: &str = "payloads_omitted";
/// What a digest's payload may have, with room for the rest of any webhook.
const DELIVERED_BYTES: usize = BODY_BYTES - 1024;
/// Up to this size, a digest that is delivered without payloads is stored with them, for `events_get`.
const STORED_BYTES: usize = 4 * 1024 * 1024;

/// Makes a type of each definition, in their order. A type whose origin has mistakes gets none of its own.
pub fn resolve(definitions: &[Definition]) -> Vec<Result<EventType, Vec<Mistake>>> {
    let by_name: HashMap<_, _> = definitions.iter().map(|definition| (&definition.name, definition)).collect();
    let make = |definition: &Definition| {
        let mut chain = vec![definition];
        while let Some(from) = &chain[chain.len() - 1].from {
            let own = |is_own: bool, message| if is_own { vec![("from", message)] } else { Vec::new() };
            let origin =
                by_name.get(from).ok_or_else(|| own(chain.len() == 1, format!("there is no type {from:?}")))?;
            if let Some(index) = chain.iter().position(|link| link.name == *from) {
                let names: Vec<_> = chain.iter().map(|link| link.name.as_str()).chain([from.as_str()]).collect();
                return Err(own(
                    index == 0,
                    format!("these types derive from each other in a circle: {}", names.join(", ")),
                ));
            }
            chain.push(origin);
        }
        let mut kind = None;
        for (index, link) in chain.into_iter().enumerate().rev() {
            let made = kind.map_or_else(|| original(link), |origin| derive(link, &Arc::new(origin)));
            kind = Some(made.map_err(|mistakes| if index == 0 { mistakes } else { Vec::new() })?);
        }
        kind.ok_or_else(Vec::new)
    };
    definitions.iter().map(make).collect()
}

fn original(definition: &Definition) -> Result<EventType, Vec<Mistake>> {
    let given = [("where", definition.condition.is_some()), ("digest", definition.digest.is_some())];
    match given.into_iter().find(|(_, is_given)| *is_given) {
        Some((key, _)) => Err(vec![(key, "this needs `from`, the type whose events it takes".into())]),
        None => EventType::new(definition.clone()),
    }
}

fn derive(own: &Definition, origin: &Arc<EventType>) -> Result<EventType, Vec<Mistake>> {
    let inherited = [
        ("filters", !own.filters.is_empty()),
        ("payload_schema", own.payload_schema.is_some()),
        ("actor", own.actor.is_some()),
        ("keep", own.keep.is_some()),
        ("truncate", own.truncate.is_some()),
    ];
    let has_from_origin =
        |(key, _)| (key, format!("a derived type has this from its origin; give it to {}", origin.name));
    let mut mistakes: Vec<_> = inherited.into_iter().filter(|(_, is_given)| *is_given).map(has_from_origin).collect();
    mistakes.extend(condition(own, origin).err().map(|message| ("where", message)));
    mistakes.extend(own.digest.iter().flat_map(|digest| check(digest, origin)).map(|message| ("digest", message)));
    if !mistakes.is_empty() {
        return Err(mistakes);
    }
    let theirs = origin.definition.clone();
    let own = Definition { actor: theirs.actor, replay: own.replay.or(theirs.replay), ..own.clone() };
    EventType::new(match &own.digest {
        None => {
            let Definition { filters, payload_schema, keep, truncate, .. } = theirs;
            Definition { filters, payload_schema, keep, truncate, ..own }
        }
        Some(digest) => {
            let filter =
                |name: &String| (name.clone(), FilterDefinition { field: None, ..theirs.filters[name].clone() });
            let (filters, payload_schema) = (digest.by.iter().map(filter).collect(), Some(schema(digest, origin)));
            Definition { filters, payload_schema, ..own }
        }
    })
}

/// The selector of a derived type's `where`, for any workspace.
pub fn condition(own: &Definition, origin: &Arc<EventType>) -> Result<Selector, String> {
    Selector::condition(origin, own.condition.as_ref().unwrap_or(&json!({}))).map_err(|refusal| refusal.to_string())
}

fn check(digest: &Digest, origin: &EventType) -> Vec<String> {
    let mut mistakes = Vec::new();
    for (index, name) in digest.by.iter().enumerate() {
        let filter = origin.definition.filters.get(name);
        if filter.is_some_and(|filter| filter.op.reads_text()) {
            mistakes
                .push(format!("`by` cannot take {name:?}, which reads text; add a filter without `op` for that field"));
        } else if filter.is_none() {
            mistakes.push(format!("`by` takes filters of {}, and {name:?} is none", origin.name));
        } else if ["count", "events", OMITTED].contains(&name.as_str()) || digest.by[..index].contains(name) {
            mistakes.push(format!("a digest's payload has {name:?} already, so `by` cannot"));
        }
    }
    if !(1..=MOST_EVENTS).contains(&digest.most) {
        mistakes.push(format!("`most` must be 1 to {MOST_EVENTS}"));
    }
    if digest.quiet.is_zero() || digest.longest.is_zero() {
        mistakes.push("`quiet` and `longest` must be longer than zero".into());
    }
    mistakes
}

fn schema(digest: &Digest, origin: &EventType) -> Value {
    // A reference would point elsewhere from within this schema.
    let data = Some(&origin.descriptor["payloadSchema"]).filter(|schema| !schema.to_string().contains("\"$"));
    let member = json!({
        "eventId": { "type": "string" },
        "timestamp": { "type": "string" },
        "data": data.cloned().unwrap_or(json!({ "type": "object" })),
    });
    let mut properties = json!({
        "count": { "type": "integer" },
        "events": { "type": "array", "description": "Oldest first.", "items": { "type": "object", "properties": member } },
        OMITTED: { "type": "boolean", "description": "True if the events have no data, since that would be too large. events_get may have it." },
    });
    for name in &digest.by {
        properties[name] = json!({ "description": "What these events have in common." });
    }
    json!({ "type": "object", "required": ["count", "events"], "properties": properties })
}

/// The members of a digest's payload that its events have in common, as an open JSON object.
/// A field with several values gives a list, and one that is missing, empty or too long gives null.
pub fn common_values(digest: &Digest, origin: &EventType, event: &Event) -> String {
    let (mut object, room) = (String::from("{"), 4 * ARGUMENT_BYTES / digest.by.len().max(4));
    for filter in digest.by.iter().filter_map(|name| origin.filters().iter().find(|filter| filter.name == *name)) {
        let value = match event.values(&filter.field).as_deref().map(|terms| &terms[..]) {
            None | Some([]) => None,
            // A value that is itself a list must not be read back as several.
            Some([one]) if !one.starts_with('[') => Some(one.to_string()),
            Some(several) => Some(format!("[{}]", several.join(","))),
        };
        json::push(
            &mut object,
            Some(&filter.name),
            value.as_deref().filter(|value| value.len() <= room).unwrap_or("null"),
        );
    }
    object
}

/// It depends on the first origin alone. So whoever makes a digest that begins there again makes a repeat.
fn id_of(kind: &EventType, first: &Event) -> EventId {
    EventId::hashed(&json!([kind.name, first.position, first.id]).to_string())
}

pub fn view(kind: &EventType, origin: &EventType, event: &Event) -> Event {
    let derivation = Derivation {
        id: id_of(kind, event),
        workspace: event.workspace.clone(),
        timestamp: event.timestamp.clone(),
        data: event.data.clone(),
        delivered: Some(event.agent_data()).filter(|data| *data != event.data).map(Into::into),
        origins: vec![event.position],
        actors: event.actors(origin).map(|actors| actors.to_vec()),
    };
    Event::derived(kind, derivation)
}

/// A digest, as its events are added to it.
pub struct Draft<'a> {
    origin: &'a EventType,
    first: Arc<Event>,
    /// The open JSON lists of its events, with their payloads as long as those can be stored, and without.
    whole: Option<String>,
    bare: String,
    origins: Vec<u64>,
    /// `None` once an event has none.
    actors: Option<Vec<Term>>,
}

impl<'a> Draft<'a> {
    /// `first` has to be added too.
    pub fn new(origin: &'a EventType, first: Arc<Event>) -> Self {
        Self { origin, first, whole: Some("[".into()), bare: "[".into(), origins: Vec::new(), actors: Some(Vec::new()) }
    }

    pub fn add(&mut self, event: &Event) {
        let mut entry = format!(r#"{{"eventId":"{}","timestamp":"{}"}}"#, event.id, event.timestamp);
        json::push(&mut self.bare, None, &entry);
        self.whole.take_if(|whole| whole.len() + event.agent_data().len() > STORED_BYTES);
        if let Some(whole) = &mut self.whole {
            entry.pop();
            json::push(whole, None, &entry);
            whole.extend([r#","data":"#, event.agent_data(), "}"]);
        }
        self.origins.push(event.position);
        match (&mut self.actors, event.actors(self.origin)) {
            (Some(all), Some(own)) => all.extend(own.iter().cloned()),
            (all, _) => *all = None,
        }
    }

    pub fn finish(self, kind: &EventType, digest: &Digest) -> Event {
        let mut head = common_values(digest, self.origin, &self.first);
        json::push(&mut head, Some("count"), &self.origins.len().to_string());
        let bare = || format!(r#"{head},"{OMITTED}":true,"events":{}]}}"#, self.bare);
        let whole = self.whole.map(|events| format!(r#"{head},"events":{events}]}}"#));
        // Within a digest, payloads can be nested more deeply than JSON may be.
        let mut room = usize::MAX;
        let (data, delivered) = match whole.filter(|whole| kind.shape.parse(whole, &mut room).is_ok()) {
            Some(whole) if whole.len() <= DELIVERED_BYTES => (whole, None),
            Some(whole) => (whole, Some(bare())),
            None => (bare(), None),
        };
        let (id, workspace, timestamp) =
            (id_of(kind, &self.first), self.first.workspace.clone(), Moment::now().to_string());
        Event::derived(
            kind,
            Derivation { id, workspace, timestamp, data, delivered, origins: self.origins, actors: self.actors },
        )
    }
}
