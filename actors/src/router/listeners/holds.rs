//! The requests that hold listeners on this router.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::router::StreamInfo;

pub struct Holder {
    /// Tells this request from every other in the cluster.
    pub number: u64,
    /// What the client calls itself. It is the same when it connects again.
    pub client: String,
    pub stream: Arc<StreamInfo>,
    pub replaced: CancellationToken,
}

/// By listener. One has several holders only while a claim is being decided.
#[derive(Default)]
pub struct Holds(Mutex<HashMap<String, Vec<Arc<Holder>>>>);

impl Holds {
    pub(super) fn add(&self, listener: &str, holder: Arc<Holder>) {
        self.0.lock().entry(listener.into()).or_default().push(holder);
    }

    pub(super) fn remove(&self, listener: &str, number: u64) {
        let mut holds = self.0.lock();
        let Some(holders) = holds.get_mut(listener) else { return };
        holders.retain(|holder| holder.number != number);
        if holders.is_empty() {
            holds.remove(listener);
        }
    }

    /// Ends the client's requests other than `number`, whose connections may be dead, and counts those of other clients.
    pub fn claim(&self, listener: &str, client: &str, number: u64) -> usize {
        let holds = self.0.lock();
        let holders = holds.get(listener).into_iter().flatten().filter(|holder| holder.number != number);
        let (own, others): (Vec<_>, Vec<_>) = holders.partition(|holder| holder.client == client);
        own.iter().for_each(|holder| holder.replaced.cancel());
        others.len()
    }

    /// Has the listener's holder read its record again, and its client look for events.
    pub fn nudge(&self, listener: &str) {
        self.0.lock().get(listener).into_iter().flatten().for_each(|holder| holder.stream.recheck());
    }

    pub fn held(&self, listeners: &[String]) -> Vec<String> {
        let holds = self.0.lock();
        listeners.iter().filter(|id| holds.contains_key(*id)).cloned().collect()
    }
}
