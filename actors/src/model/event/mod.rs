//! An event: checked once at ingest, then stored and shared as it is.

mod derived;
mod id;
mod stored;
mod texts;
mod truncate;
mod webhook;

use std::borrow::Cow;
use std::fmt::Write;

use serde::{Deserialize, Serialize};

pub use self::derived::Derivation;
pub use self::id::EventId;
pub use self::stored::{Envelope, Payload};
use self::texts::Serial;
pub use self::webhook::WebhookBody;
use crate::model::catalog::{EventType, Field, Term, Terms};
use crate::model::cursor::{Cursor, Position};
use crate::model::key::Key;
use crate::model::limits::{BODY_BYTES, READ_VALUES};
use crate::model::shape::Unread;
use crate::model::time::Moment;
use crate::model::{json, key};

/// Format 1 stored these fields as one value, in this order.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Event {
    pub position: Position,
    pub accepted_at: Moment,
    pub id: EventId,
    pub has_source_id: bool,
    pub is_test: bool,
    pub workspace: String,
    pub name: String,
    pub timestamp: String,
    /// The source's own JSON text, whole.
    pub data: String,
    kept: Option<String>,
    fit: Fit,
    fields: Fields,
    #[serde(skip)]
    serial: Serial,
}

/// The values of the fields that filters read, so that matching parses nothing.
type Fields = Vec<(String, Option<Terms>)>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Fit {
    Whole,
    Cut(String),
    TooLarge,
    /// The stored payload failed its checksum, and is gone.
    Damaged,
}

/// What a source says about one event.
pub struct Submission<'a> {
    pub workspace: &'a str,
    pub id: Option<EventId>,
    pub timestamp: Option<jiff::Timestamp>,
    pub data: &'a str,
}

#[derive(Debug, thiserror::Error)]
pub enum BadPayload {
    #[error("its data is not usable JSON: {0}")]
    Json(serde_json::Error),
    #[error("its type's filters and payload_schema would read more than {READ_VALUES} values of its data")]
    TooManyValues,
    #[error("its data must be a JSON object")]
    NotAnObject,
    #[error("its data does not fit the type's payload_schema at {pointer:?}: {complaint}")]
    Schema { pointer: String, complaint: String },
}

impl Event {
    pub fn new(kind: &EventType, submission: Submission) -> Result<Self, BadPayload> {
        let Submission { workspace, id, timestamp, data } = submission;
        let mut room = READ_VALUES;
        let payload = kind.shape.parse(data, &mut room).map_err(|unread| match unread {
            Unread::Json(error) => BadPayload::Json(error),
            Unread::TooMany => BadPayload::TooManyValues,
        })?;
        if !payload.is_object() {
            return Err(BadPayload::NotAnObject);
        }
        if let Some(schema) = kind.payload.as_ref().filter(|schema| !schema.is_valid(&payload))
            && let Err(error) = schema.validate(&payload)
        {
            let complaint = json::shorten(&error.masked().to_string(), 300).into_owned();
            return Err(BadPayload::Schema {
                pointer: json::shorten(error.instance_path().as_str(), 300).into_owned(),
                complaint,
            });
        }
        let event = Self {
            position: 0,
            accepted_at: Moment(0),
            has_source_id: id.is_some(),
            id: id.unwrap_or_default(),
            is_test: false,
            workspace: workspace.into(),
            name: kind.name.clone(),
            timestamp: timestamp.map_or_else(|| Moment::now().to_string(), |timestamp| timestamp.to_string()),
            data: data.into(),
            kept: kind.keep.as_ref().and_then(|keep| keep.apply(data)),
            fit: Fit::Whole,
            fields: fields_of(kind, &payload),
            serial: Serial::default(),
        };
        Ok(event.fitted(kind))
    }

    fn fitted(mut self, kind: &EventType) -> Self {
        let room = BODY_BYTES - self.envelope_bytes(kind.replay);
        if self.agent_data().len() > room {
            let cut = kind.definition.truncate.as_ref().and_then(|rule| truncate::cut(self.agent_data(), rule, room));
            self.fit = cut.map_or(Fit::TooLarge, Fit::Cut);
        }
        self
    }

    /// Gives the event its place in the log, and an id if it came without one.
    pub fn place(&mut self, place: Cursor, accepted_at: Moment) {
        self.position = place.position;
        self.accepted_at = accepted_at;
        if !self.has_source_id {
            self.id = EventId::made(place);
        }
    }

    /// The payload that agents get by poll and push: the type's `keep` fields, or all of it.
    pub fn agent_data(&self) -> &str {
        self.kept.as_ref().unwrap_or(&self.data)
    }

    pub fn is_too_large(&self) -> bool {
        self.fit == Fit::TooLarge
    }

    pub fn is_damaged(&self) -> bool {
        self.fit == Fit::Damaged
    }

    /// Writes the event as a JSON object around `data`, up to but without the closing brace.
    pub fn write_open(&self, out: &mut String, data: &str) {
        out.extend(self.open_parts(data));
    }

    fn open_parts<'a>(&'a self, data: &'a str) -> [&'a str; 8] {
        [
            r#"{"eventId":""#,
            self.id.as_str(),
            r#"","name":""#,
            &self.name,
            r#"","timestamp":""#,
            &self.timestamp,
            r#"","data":"#,
            data,
        ]
    }

    fn envelope_bytes(&self, has_cursor: bool) -> usize {
        let id = if self.has_source_id { self.id.as_str().len() } else { EventId::MADE_LENGTH };
        let cursor = if has_cursor { Cursor::LENGTH + 2 } else { "null".len() };
        r#"{"eventId":"","name":"","timestamp":"","data":,"cursor":}"#.len()
            + id
            + self.name.len()
            + self.timestamp.len()
            + cursor
    }

    /// The payload's values at `field`, or `None` where it is missing or null.
    pub fn values(&self, field: &Field) -> Option<Cow<'_, Terms>> {
        match self.fields.iter().find(|(pointer, _)| *pointer == field.pointer) {
            Some((_, terms)) => terms.as_ref().map(Cow::Borrowed),
            // The filter is younger than the event.
            None => field.values_in(&self.data).map(Cow::Owned),
        }
    }

    /// Who has caused it, or for a digest all who have. `None` where that is not known.
    pub fn actors(&self, kind: &EventType) -> Option<Cow<'_, Terms>> {
        self.values(kind.actor.as_ref()?).filter(|actors| !actors.is_empty())
    }

    /// The keys by which selectors find this event.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        let type_key = key::of_type(&self.workspace, &self.name);
        let layout_key = key::of_layout(type_key, self.layout());
        let value_keys = self.fields.iter().flat_map(move |(pointer, terms)| {
            terms.as_deref().unwrap_or_default().iter().map(move |term| key::of_value(type_key, pointer, term))
        });
        [type_key, if self.is_damaged() { key::DAMAGED } else { layout_key }].into_iter().chain(value_keys)
    }

    /// The key by which a repeat of this event is found.
    pub fn id_key(&self) -> Option<Key> {
        self.has_source_id.then(|| key::of_id(key::of_type(&self.workspace, &self.name), self.id.as_str()))
    }

    /// How many values its filters have read beyond one in each field.
    pub fn listed_values(&self) -> usize {
        self.terms().map(|terms| terms.len().saturating_sub(1)).sum()
    }

    /// The fields that its type's filters read when it was accepted.
    pub fn layout(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|(pointer, _)| pointer.as_str())
    }

    fn terms(&self) -> impl Iterator<Item = &[Term]> {
        self.fields.iter().filter_map(|(_, terms)| terms.as_deref())
    }

    /// About how much memory the event holds.
    pub fn weight(&self) -> usize {
        let cut = if let Fit::Cut(data) = &self.fit { data.len() } else { 0 };
        let terms: usize = self.terms().flatten().map(|term| term.len() + 24).sum();
        448 + self.data.len() + self.kept.as_ref().map_or(0, String::len) + cut + terms
    }
}

fn fields_of(kind: &EventType, payload: &serde_json::Value) -> Fields {
    let values = |field: &Field| field.pointer.starts_with('/').then(|| field.values(payload)).flatten();
    kind.fields.iter().map(|field| (field.pointer.clone(), values(field))).collect()
}

/// Writes the member `cursor`, after a comma.
pub fn write_cursor(out: &mut String, cursor: Option<Cursor>) {
    match cursor {
        Some(cursor) => drop(write!(out, r#","cursor":"{cursor}""#)),
        None => out.push_str(r#","cursor":null"#),
    }
}
