//! How each source is doing on this router, kept for operators.

use std::collections::HashMap;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::model::json::shorten;
use crate::model::time::Moment;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SourceStatus {
    /// For a source that takes webhooks, its last request.
    pub last_look: Option<Moment>,
    pub last_event: Option<Moment>,
    pub last_error: Option<(Moment, String)>,
    pub next_look: Option<Moment>,
    /// The looks that have failed since the last that did not.
    pub failures: u32,
}

impl SourceStatus {
    pub fn note_error(&mut self, error: &str) {
        self.last_error = Some((Moment::now(), shorten(error, 600).into()));
    }

    /// Takes in what another router knows of the same source.
    pub fn merge(&mut self, other: Self) {
        if other.last_look > self.last_look {
            self.failures = other.failures;
        }
        self.last_look = self.last_look.max(other.last_look);
        self.last_event = self.last_event.max(other.last_event);
        self.last_error = self.last_error.take().max(other.last_error);
        self.next_look = self.next_look.max(other.next_look);
    }
}

#[derive(Debug, Default)]
pub struct SourceStatuses(Mutex<HashMap<String, SourceStatus>>);

impl SourceStatuses {
    pub fn update(&self, name: &str, change: impl FnOnce(&mut SourceStatus)) {
        let mut all = self.0.lock();
        match all.get_mut(name) {
            Some(status) => change(status),
            None => change(all.entry(name.into()).or_default()),
        }
    }

    pub fn remove(&self, name: &str) {
        self.0.lock().remove(name);
    }

    pub fn all(&self) -> HashMap<String, SourceStatus> {
        self.0.lock().clone()
    }
}
