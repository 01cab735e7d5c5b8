//! What a source knows, and given what it has found, what is new. No I/O and no clock.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rookery_actors::model::time::Moment;
use rookery_actors::store::Record;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::Item;

/// The ids that a source remembers. Stored, each takes about 25 bytes.
pub const MOST_IDS: usize = 100_000;
/// The items of one look. It is fewer, so that no item is forgotten while it is still there.
pub const MOST_ITEMS: usize = MOST_IDS / 2;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Memory {
    pub name: String,
    /// Counts its writes, so that a router which has lost the source cannot undo another's.
    pub revision: u64,
    /// A hash of the keys under which the first look was made, once it has been.
    identity: Option<u64>,
    pub place: Value,
    pub last_event: Option<Moment>,
    looks: u64,
    seen: Seen,
}

impl Record for Memory {
    const KIND: &str = "source";

    fn id(&self) -> &str {
        &self.name
    }
}

/// By the hash of an item's id.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
struct Seen(FxHashMap<u64, Entry>);

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Entry {
    version: u64,
    changes: u32,
    /// The last look that found it.
    look: u64,
}

impl From<Seen> for String {
    fn from(seen: Seen) -> Self {
        BASE64_STANDARD.encode(postcard::to_stdvec(&seen.0).expect("a map of numbers can be written"))
    }
}

impl TryFrom<String> for Seen {
    type Error = anyhow::Error;

    fn try_from(text: String) -> anyhow::Result<Self> {
        Ok(Self(postcard::from_bytes(&BASE64_STANDARD.decode(text)?)?))
    }
}

/// Strangers choose ids, and must not be able to make one that hides another.
pub fn hash(text: &str) -> u64 {
    if text.is_empty() { 0 } else { u64::from_le_bytes(*Sha256::digest(text).first_chunk().expect("it has 32 bytes")) }
}

impl Memory {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Forgets all, unless the last look was made under these keys.
    pub fn expect(&mut self, identity: u64) {
        if self.identity != Some(identity) {
            self.identity = None;
            self.place = Value::Null;
            self.seen = Seen::default();
        }
    }

    pub fn has_looked(&self) -> bool {
        self.identity.is_some()
    }

    /// Whether this version of the item has been seen.
    pub fn knows(&self, item: &Item) -> bool {
        self.seen.0.get(&hash(&item.id)).is_some_and(|seen| seen.version == hash(&item.version))
    }

    /// Takes in one look, and returns whether that has to be stored. `accept` gets each item that is news, with how often it
    /// has changed. One that it refuses stays unknown, so that it comes again.
    pub fn learn(
        &mut self,
        identity: u64,
        (items, place): (&[Item], Value),
        remembers: usize,
        mut accept: impl FnMut(&Item, u32) -> bool,
    ) -> bool {
        let is_first = self.identity.replace(identity).is_none();
        let mut is_changed = is_first || self.place != place;
        self.place = place;
        self.looks += 1;
        let mut met = FxHashSet::default();
        // Of an item that is there twice, the later one is the newer.
        let mut once: Vec<_> =
            items.iter().rev().map(|item| (hash(&item.id), item)).filter(|(id, _)| met.insert(*id)).collect();
        while let Some((id, item)) = once.pop() {
            let version = hash(&item.version);
            let old = self.seen.0.get_mut(&id).map(|old| {
                old.look = self.looks;
                *old
            });
            let changes = old.map_or(0, |old| old.changes.wrapping_add(1));
            if old.is_none_or(|old| old.version != version)
                && (is_first || item.payload.is_none() || accept(item, changes))
            {
                self.seen.0.insert(id, Entry { version, changes, look: self.looks });
                is_changed = true;
            }
        }
        self.forget_beyond(remembers);
        is_changed
    }

    /// Those go first that have been gone the longest.
    fn forget_beyond(&mut self, most: usize) {
        let excess = self.seen.0.len().saturating_sub(most);
        if excess > 0 {
            let mut ages: Vec<_> = self.seen.0.iter().map(|(id, entry)| (entry.look, *id)).collect();
            ages.select_nth_unstable(excess - 1);
            ages[..excess].iter().for_each(|(_, id)| _ = self.seen.0.remove(id));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, HashMap, HashSet};

    use proptest::prelude::*;

    use super::*;

    fn items(list: impl IntoIterator<Item = (u8, u8)>) -> Vec<Item> {
        let item = |(id, version): (u8, u8)| Item {
            id: id.to_string(),
            version: version.to_string(),
            payload: Some("{}".into()),
            timestamp: None,
        };
        list.into_iter().map(item).collect()
    }

    fn news(memory: &mut Memory, identity: u64, found: &[Item], remembers: usize) -> Vec<(String, String, u32)> {
        let mut news = Vec::new();
        memory.expect(identity);
        memory.learn(identity, (found, Value::Null), remembers, |item, changes| {
            news.push((item.id.clone(), item.version.clone(), changes));
            true
        });
        news
    }

    #[test]
    fn what_is_still_there_is_forgotten_last_and_other_keys_make_a_silent_look() {
        let mut memory = Memory::default();
        let mut count =
            |identity, ids: &[u8]| news(&mut memory, identity, &items(ids.iter().map(|id| (*id, 0))), 3).len();
        assert_eq!([count(1, &[1, 2]), count(1, &[1, 3]), count(1, &[]), count(1, &[1, 4, 4])], [0, 1, 0, 1]);
        assert_eq!([count(1, &[1, 3, 4]), count(1, &[2]), count(2, &[7, 8]), count(2, &[7, 1])], [0, 1, 0, 1]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        /// A crash comes after the events are stored and before the memory is, and the look is then made again.
        #[test]
        fn each_change_is_one_event_through_crashes(
            looks in proptest::collection::vec((proptest::collection::btree_map(0u8..6, 0u8..3, 0..5), any::<bool>()), 1..12),
        ) {
            let (mut stored, mut log) = (serde_json::to_string(&Memory::default()).unwrap(), HashSet::new());
            let (mut latest, mut expected) = (HashMap::new(), 0);
            for (index, (list, crashes)) in looks.into_iter().enumerate() {
                let changed = |(id, version): &(&u8, &u8)| latest.insert(**id, **version) != Some(**version);
                expected += BTreeMap::iter(&list).filter(changed).count() * usize::from(index > 0);
                for is_kept in [!crashes, true] {
                    let mut memory = serde_json::from_str(&stored).unwrap();
                    log.extend(news(&mut memory, 1, &items(list.clone()), MOST_IDS));
                    if is_kept {
                        stored = serde_json::to_string(&memory).unwrap();
                    }
                }
                prop_assert_eq!(log.len(), expected);
            }
        }
    }
}
