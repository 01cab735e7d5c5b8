//! The subscriptions that have lately ended on this router, and why.

use std::collections::VecDeque;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::model::cursor::Position;
use crate::model::subscription::{Subscription, SubscriptionId};
use crate::model::time::Moment;

/// How many ended subscriptions each router remembers.
const ENDED: usize = 5_000;

/// A subscription that has ended, and why.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ended {
    pub id: SubscriptionId,
    pub workspace: String,
    pub login: String,
    pub name: String,
    pub arguments: String,
    pub start: Position,
    pub at: Moment,
    /// A word for programs, then a sentence for people.
    pub reason: (String, String),
}

#[derive(Default)]
pub struct Endings(Mutex<VecDeque<Ended>>);

impl Endings {
    pub fn add(&self, record: &Subscription, reason: &str, detail: String) {
        tracing::debug!(subscription = %record.id, reason, "subscription ended");
        let Subscription { id, workspace, login, name, arguments, start, lease_end, .. } = record.clone();
        let at = Moment::now().min(lease_end);
        let mut ended = self.0.lock();
        if ended.len() >= ENDED {
            ended.pop_front();
        }
        ended.push_back(Ended {
            id,
            workspace: workspace.into(),
            login: login.into(),
            name: name.into(),
            arguments: arguments.into(),
            start,
            at,
            reason: (reason.into(), detail),
        });
    }

    /// Up to `limit` of them, newest first.
    pub fn list(&self, id: Option<SubscriptionId>, workspace: Option<&str>, limit: usize) -> Vec<Ended> {
        let is_wanted = |ended: &&Ended| {
            id.is_none_or(|id| id == ended.id) && workspace.is_none_or(|workspace| workspace == ended.workspace)
        };
        self.0.lock().iter().rev().filter(is_wanted).take(limit).cloned().collect()
    }
}
