//! What the registry, the subscription actors and the router all hold.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::callback::Callbacks;
use crate::metrics::Metrics;
use crate::model::alert::Alert;
use crate::model::history::Entry;
use crate::model::progress::Kind;
use crate::model::settings::Settings;
use crate::model::subscription::SubscriptionId;
use crate::ownership::Ownership;
use crate::reader::Reader;
use crate::store::{Directory, StateStore, StoreError};
use crate::supervisor::Supervisor;
use crate::troubles::Troubles;

/// History entries that may wait to be written: some seconds at full speed.
const JOURNAL: usize = 400_000;

pub struct Shared {
    pub settings: Settings,
    pub reader: Reader,
    pub state: Arc<dyn StateStore>,
    pub directory: Directory,
    pub callbacks: Callbacks,
    pub metrics: Metrics,
    pub ownership: Ownership,
    pub supervisor: Supervisor,
    pub troubles: Troubles,
    /// Why routing waits, while it does.
    pub routing_error: Mutex<Option<StoreError>>,
    /// Actors whose row has changed though nothing was routed to them. Each is here at most once.
    pub changed: Mutex<Vec<SubscriptionId>>,
    /// Actors whose lease is over, or that have sent the `terminated` body of this generation.
    pub over: mpsc::UnboundedSender<(SubscriptionId, Option<u64>)>,
    pub journal: Mutex<Vec<Entry>>,
    /// Each stands for a change of state, so few wait here.
    pub alerts: mpsc::UnboundedSender<Alert>,
}

impl Shared {
    pub fn note(&self, kind: Kind, entry: Entry) {
        tracing::debug!(subscription = %entry.subscription, position = entry.position, ?kind, outcome = entry.verdict.name(), answer = ?entry.answer, "attempt");
        if kind.is_event() {
            self.metrics.count(entry.verdict);
            self.record(entry);
        }
    }

    pub fn record(&self, entry: Entry) {
        let mut journal = self.journal.lock();
        if journal.len() < JOURNAL {
            journal.push(entry);
        } else {
            self.metrics.history_dropped.inc();
        }
    }

    pub fn alert(&self, alert: Alert) {
        let _ = self.alerts.send(alert);
    }
}
