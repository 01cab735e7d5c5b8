//! Which partitions this router may deliver for, and for how long.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use crate::model::subscription::{Partitions, SubscriptionId};
use crate::model::time::millis;

/// Until when this router may begin attempts for each partition, and how many it has in flight there.
pub struct Ownership {
    origin: Instant,
    until_ms: [AtomicU64; Partitions::COUNT],
    flying: [AtomicUsize; Partitions::COUNT],
    /// Until when other routers wait for this one to hear of a change.
    lease_until_ms: AtomicU64,
}

pub struct Flight<'a>(&'a AtomicUsize);

impl Ownership {
    pub(crate) fn new() -> Self {
        Self {
            origin: Instant::now(),
            until_ms: std::array::from_fn(|_| 0.into()),
            flying: std::array::from_fn(|_| 0.into()),
            lease_until_ms: 0.into(),
        }
    }

    /// `None` is for ever.
    pub fn grant(&self, partitions: Partitions, until: Option<Instant>) {
        let until_ms = until.map_or(u64::MAX, |until| millis(until.saturating_duration_since(self.origin)));
        partitions.iter().for_each(|partition| self.until_ms[partition].store(until_ms, SeqCst));
        self.lease_until_ms.fetch_max(until_ms, SeqCst);
    }

    pub fn has_lapsed(&self) -> bool {
        millis(self.origin.elapsed()) >= self.lease_until_ms.load(SeqCst)
    }

    pub fn holds(&self, id: SubscriptionId) -> bool {
        self.holds_partition(id.partition())
    }

    pub fn held(&self) -> Partitions {
        (0..Partitions::COUNT).filter(|partition| self.holds_partition(*partition)).collect()
    }

    fn holds_partition(&self, partition: usize) -> bool {
        let until_ms = self.until_ms[partition].load(SeqCst);
        until_ms == u64::MAX || millis(self.origin.elapsed()) < until_ms
    }

    pub fn enter(&self, id: SubscriptionId) -> Option<Flight<'_>> {
        // Counted first, so that `end` either sees this attempt or is seen by it.
        let flying = &self.flying[id.partition()];
        flying.fetch_add(1, SeqCst);
        Some(Flight(flying)).filter(|_| self.holds(id))
    }

    /// Lets no attempt begin, waits up to `grace` for those in flight, and returns the partitions that still have some.
    pub async fn end(&self, partitions: Partitions, grace: Duration) -> Partitions {
        self.grant(partitions, Some(self.origin));
        let began = Instant::now();
        loop {
            let busy: Partitions = partitions.iter().filter(|number| self.flying[*number].load(SeqCst) > 0).collect();
            if busy.is_empty() || began.elapsed() >= grace {
                return busy;
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
