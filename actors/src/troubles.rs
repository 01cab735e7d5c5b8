//! The subscriptions on this router that are not simply healthy, so that operators find them without asking every actor.

use dashmap::DashMap;
use serde::{Deserialize, Serialize};

use crate::model::subscription::{Subscription, SubscriptionId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trouble {
    Paused,
    /// Its latest attempt has failed, or was declined.
    Failing,
    /// Events wait for its login's `wakes_per_hour`.
    Throttled,
    /// Its login does not allow it.
    Suspended,
    /// The catalog does not allow it.
    Held,
}

impl Trouble {
    pub const ALL: [Self; 5] = [Self::Paused, Self::Failing, Self::Throttled, Self::Suspended, Self::Held];

    pub fn name(self) -> &'static str {
        ["paused", "failing", "throttled", "suspended", "held"][self as usize]
    }
}

struct Told {
    /// That of the actor that has said so, since an actor may end after its successor has begun.
    incarnation: u64,
    workspace: Box<str>,
    trouble: Trouble,
}

#[derive(Default)]
pub struct Troubles(DashMap<SubscriptionId, Told, rustc_hash::FxBuildHasher>);

/// Which troubled subscriptions are asked for: the first `limit`, in the order of their ids.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wanted {
    pub trouble: Trouble,
    pub workspace: Option<String>,
    pub after: Option<SubscriptionId>,
    pub limit: usize,
}

impl Troubles {
    pub fn set(&self, record: &Subscription, incarnation: u64, trouble: Option<Trouble>) {
        match trouble {
            Some(trouble) => {
                drop(self.0.insert(record.id, Told { incarnation, workspace: record.workspace.clone(), trouble }))
            }
            None => drop(self.0.remove_if(&record.id, |_, told| told.incarnation == incarnation)),
        }
    }

    pub fn of(&self, ids: &[SubscriptionId]) -> Vec<(SubscriptionId, Trouble)> {
        ids.iter().filter_map(|id| Some((*id, self.0.get(id)?.trouble))).collect()
    }

    pub fn first(&self, Wanted { trouble, workspace, after, limit }: &Wanted) -> Vec<SubscriptionId> {
        let is_wanted =
            |told: &Told| told.trouble == *trouble && workspace.as_ref().is_none_or(|own| **own == *told.workspace);
        let found = self.0.iter().filter(|entry| is_wanted(entry) && Some(*entry.key()) > *after);
        let mut ids: Vec<_> = found.map(|entry| *entry.key()).collect();
        ids.sort_unstable();
        ids.truncate(*limit);
        ids
    }
}
