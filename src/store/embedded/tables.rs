//! The embedded state as it is in memory, where every read is served from.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::ops::Bound;
use std::sync::{Arc, LazyLock};

use rookery_actors::model::cursor::Position;
use rookery_actors::model::subscription::{Subscription, SubscriptionId};
use rookery_actors::store::Document;

/// Keyed anew in each process, so that nobody can choose names whose tags collide.
fn hash(tag: &str) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(tag)
}

pub trait Tags {
    fn tag_hashes(&self) -> Vec<u64>;
}

impl Tags for Subscription {
    fn tag_hashes(&self) -> Vec<u64> {
        self.tags().iter().map(|tag| hash(tag)).collect()
    }
}

impl Tags for Document {
    fn tag_hashes(&self) -> Vec<u64> {
        self.tags.iter().map(|tag| hash(tag)).collect()
    }
}

/// Values in the order of their ids, which can also be listed by tags.
pub struct Tagged<K, V> {
    pub items: BTreeMap<K, Arc<V>>,
    tagged: BTreeSet<(u64, K)>,
}

impl<K, V> Default for Tagged<K, V> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), tagged: BTreeSet::new() }
    }
}

impl<K: Ord + Clone + Default, V: Tags> Tagged<K, V> {
    pub fn new(items: Vec<(K, Arc<V>)>) -> Self {
        let tagged =
            items.iter().flat_map(|(id, value)| value.tag_hashes().into_iter().map(|tag| (tag, id.clone()))).collect();
        Self { items: items.into_iter().collect(), tagged }
    }

    fn set(&mut self, id: K, new: Option<Arc<V>>) -> Option<Arc<V>> {
        let tags = new.iter().flat_map(|new| new.tag_hashes()).collect::<Vec<_>>();
        let old = match new {
            Some(new) => self.items.insert(id.clone(), new),
            None => self.items.remove(&id),
        };
        let old_tags = old.iter().flat_map(|old| old.tag_hashes()).collect::<Vec<_>>();
        if old_tags != tags {
            old_tags.into_iter().for_each(|tag| _ = self.tagged.remove(&(tag, id.clone())));
            self.tagged.extend(tags.into_iter().map(|tag| (tag, id.clone())));
        }
        old
    }

    pub fn list(&self, tags: &[String], after: Option<K>, limit: usize) -> Vec<Arc<V>> {
        let mut from = after.map_or(Bound::Included(K::default()), Bound::Excluded);
        if tags.is_empty() {
            return self.items.range((from, Bound::Unbounded)).take(limit).map(|(_, value)| value.clone()).collect();
        }
        // Each tag in turn skips ahead to its next id, until all stop at the same one.
        let (mut found, mut agreed) = (Vec::new(), 0);
        for tag in tags.iter().map(|tag| hash(tag)).collect::<Vec<_>>().into_iter().cycle() {
            let next = self.tagged.range((from.clone().map(|id| (tag, id)), Bound::Unbounded)).next();
            let Some((_, id)) = next.filter(|(next, _)| *next == tag && found.len() < limit) else { break };
            agreed = if from.as_ref() == Bound::Included(id) { agreed + 1 } else { 1 };
            from = Bound::Included(id.clone());
            if agreed == tags.len() {
                found.extend(self.items.get(id).cloned());
                from = Bound::Excluded(id.clone());
            }
        }
        found
    }
}

#[derive(Default)]
pub struct Tables {
    pub subscriptions: Tagged<SubscriptionId, Subscription>,
    room_taken: HashMap<Box<str>, u64>,
    pub documents: HashMap<String, Tagged<String, Document>>,
    pub routed: Position,
}

impl Tables {
    pub fn new(subscriptions: Vec<(SubscriptionId, Arc<Subscription>)>) -> Self {
        let mut tables = Self::default();
        subscriptions.iter().for_each(|(_, record)| tables.count(Some(record), 1));
        Self { subscriptions: Tagged::new(subscriptions), ..tables }
    }

    pub fn room_taken(&self, organization: &str) -> u64 {
        self.room_taken.get(organization).copied().unwrap_or(0)
    }

    pub fn set_subscription(
        &mut self,
        id: SubscriptionId,
        new: Option<Arc<Subscription>>,
    ) -> Option<Arc<Subscription>> {
        self.count(new.as_deref(), 1);
        let old = self.subscriptions.set(id, new);
        self.count(old.as_deref(), -1);
        old
    }

    pub fn document(&self, kind: &str, id: &str) -> Option<&Arc<Document>> {
        self.documents.get(kind)?.items.get(id)
    }

    pub fn set_document(&mut self, kind: &str, id: &str, new: Option<Arc<Document>>) -> Option<Arc<Document>> {
        self.documents.entry(kind.into()).or_default().set(id.into(), new)
    }

    fn count(&mut self, record: Option<&Subscription>, change: i64) {
        let Some(organization) = record.filter(|record| record.takes_room()).map(|record| &record.organization) else {
            return;
        };
        match self.room_taken(organization).saturating_add_signed(change) {
            0 => self.room_taken.remove(organization),
            taken => self.room_taken.insert(organization.clone(), taken),
        };
    }
}
