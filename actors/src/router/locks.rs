//! A lock for each subscription id, which takes memory only while it is wanted.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::OwnedMutexGuard;

use crate::model::subscription::SubscriptionId;

/// A lock with the number of its holders and waiters.
type Counted = (Arc<tokio::sync::Mutex<()>>, usize);

#[derive(Default)]
pub struct Locks(Mutex<FxHashMap<SubscriptionId, Counted>>);

pub struct Guard<'a> {
    locks: &'a Locks,
    id: SubscriptionId,
    held: Option<OwnedMutexGuard<()>>,
}

impl Locks {
    pub async fn lock(&self, id: SubscriptionId) -> Guard<'_> {
        let lock = {
            let mut locks = self.0.lock();
            let (lock, users) = locks.entry(id).or_default();
            *users += 1;
            lock.clone()
        };
        let mut guard = Guard { locks: self, id, held: None };
        guard.held = Some(lock.lock_owned().await);
        guard
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        let mut locks = self.locks.0.lock();
        match locks.get_mut(&self.id) {
            Some((_, users)) if *users > 1 => *users -= 1,
            _ => drop(locks.remove(&self.id)),
        }
    }
}
