//! The subscriptions on this router that are not simply healthy, so that operators find them without asking every actor.

use dashmap::DashMap;
use serde::{Deserialize, Serialize};

use crate::model::subscription::SubscriptionId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trouble {
    Paused,
    /// Its latest attempt has failed.
    Failing,
    /// Events wait for its login's `wakes_per_hour`.
    Throttled,
}

impl Trouble {
    pub const ALL: [Self; 3] = [Self::Paused, Self::Failing, Self::Throttled];

    pub fn name(self) -> &'static str {
        ["paused", "failing", "throttled"][self as usize]
    }
}

/// Each with the incarnation of the actor that has said so, since an actor may end after its successor has begun.
#[derive(Default)]
pub struct Troubles(DashMap<SubscriptionId, (u64, Trouble), rustc_hash::FxBuildHasher>);

impl Troubles {
    pub fn set(&self, id: SubscriptionId, incarnation: u64, trouble: Option<Trouble>) {
        match trouble {
            Some(trouble) => drop(self.0.insert(id, (incarnation, trouble))),
            None => drop(self.0.remove_if(&id, |_, (own, _)| *own == incarnation)),
        }
    }

    pub fn of(&self, ids: &[SubscriptionId]) -> Vec<(SubscriptionId, Trouble)> {
        ids.iter().filter_map(|id| Some((*id, self.0.get(id)?.1))).collect()
    }

    /// The first `limit` with this trouble, in the order of their ids.
    pub fn first(&self, trouble: Trouble, after: Option<SubscriptionId>, limit: usize) -> Vec<SubscriptionId> {
        let found = self.0.iter().filter(|entry| entry.1 == trouble && Some(*entry.key()) > after);
        let mut ids: Vec<_> = found.map(|entry| *entry.key()).collect();
        ids.sort_unstable();
        ids.truncate(limit);
        ids
    }
}
