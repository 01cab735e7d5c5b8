//! An event as two stored parts, so that it can be named without its payload: when that is damaged, or large.

use serde::{Deserialize, Serialize};

use super::{Event, EventId, Fields, Fit};
use crate::model::cursor::Position;
use crate::model::time::Moment;

/// The order of these fields is part of the storage format.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Envelope {
    pub position: Position,
    pub accepted_at: Moment,
    pub id: EventId,
    has_source_id: bool,
    is_test: bool,
    pub workspace: String,
    pub name: String,
    timestamp: String,
}

#[derive(Deserialize)]
pub struct Payload(String, Option<String>, Fit, Fields);

impl Event {
    /// What is read back as an `Envelope`, and as a `Payload`.
    pub fn stored_parts(&self) -> (impl Serialize, impl Serialize) {
        let Self { position, accepted_at, id, has_source_id, is_test, workspace, name, timestamp, .. } = self;
        let envelope = (position, accepted_at, id, has_source_id, is_test, workspace, name, timestamp);
        (envelope, (&self.data, &self.kept, &self.fit, &self.fields))
    }

    /// Without its payload, the event is a damaged one.
    pub fn from_stored(envelope: Envelope, payload: Option<Payload>) -> Self {
        let Envelope { position, accepted_at, id, has_source_id, is_test, workspace, name, timestamp } = envelope;
        let Payload(data, kept, fit, fields) =
            payload.unwrap_or_else(|| Payload("null".into(), None, Fit::Damaged, Vec::new()));
        let serial = Default::default();
        Self {
            position,
            accepted_at,
            id,
            has_source_id,
            is_test,
            workspace,
            name,
            timestamp,
            data,
            kept,
            fit,
            fields,
            serial,
        }
    }

    /// Stands for an event of which nothing can be read. It has no id, workspace or name.
    pub fn unreadable(position: Position, accepted_at: Moment) -> Self {
        Self::from_stored(Envelope { position, accepted_at, ..Envelope::default() }, None)
    }

    pub fn envelope(&self) -> Envelope {
        Envelope {
            position: self.position,
            accepted_at: self.accepted_at,
            id: self.id.clone(),
            has_source_id: self.has_source_id,
            is_test: self.is_test,
            workspace: self.workspace.clone(),
            name: self.name.clone(),
            timestamp: self.timestamp.clone(),
        }
    }
}
