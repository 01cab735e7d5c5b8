//! Events that are made of others, and the links between the two.

use super::{Event, EventId, Fit, fields_of};
use crate::model::catalog::{ACTORS, EventType, ORIGINS, Term, Terms};
use crate::model::cursor::Position;
use crate::model::key::{self, Key};
use crate::model::time::Moment;

pub struct Derivation {
    pub id: EventId,
    pub workspace: String,
    pub timestamp: String,
    pub data: String,
    /// What agents get, if that is less than `data`.
    pub delivered: Option<String>,
    pub origins: Vec<Position>,
    pub actors: Option<Vec<Term>>,
}

impl Event {
    pub fn derived(kind: &EventType, derivation: Derivation) -> Self {
        let Derivation { id, workspace, timestamp, data, delivered, origins, mut actors } = derivation;
        let mut room = usize::MAX;
        let mut fields = fields_of(kind, &kind.shape.parse(&data, &mut room).unwrap_or_default());
        for (pointer, terms) in &mut fields {
            match pointer.as_str() {
                ORIGINS => *terms = Some(Terms::new(origins.iter().map(|origin| origin.to_string().into()).collect())),
                ACTORS => *terms = actors.take().map(Terms::new),
                _ => {}
            }
        }
        let event = Self {
            position: 0,
            accepted_at: Moment(0),
            id,
            has_source_id: true,
            is_test: false,
            workspace,
            name: kind.name.clone(),
            timestamp,
            data,
            kept: delivered,
            fit: Fit::Whole,
            fields,
            serial: Default::default(),
        };
        event.fitted(kind)
    }

    /// The positions of the events that it is made of, in no order.
    pub fn origins(&self) -> impl Iterator<Item = Position> {
        let terms = self.fields.iter().find(|(pointer, _)| pointer == ORIGINS).and_then(|(_, terms)| terms.as_deref());
        terms.unwrap_or_default().iter().filter_map(|term| term.parse().ok())
    }

    /// The key of the event of a derived type that has this one among its origins.
    pub fn key_in(&self, derived: &EventType) -> Key {
        key::of_value(key::of_type(&self.workspace, &derived.name), ORIGINS, &self.position.to_string())
    }
}
