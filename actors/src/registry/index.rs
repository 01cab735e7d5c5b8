//! Finds the selectors that match an event, at the cost of the matches.

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::model::event::Event;
use crate::model::key::Key;
use crate::model::selector::Selector;

/// Where the owner of a selector is kept.
pub type Slot = u32;

/// The keys under which one selector was entered.
pub type Keys = SmallVec<[Key; 2]>;

enum Bucket {
    One(Slot),
    Many(Box<FxHashSet<Slot>>),
}

impl Bucket {
    fn slots(&self) -> impl Iterator<Item = Slot> {
        let (one, many) = match self {
            Self::One(slot) => (Some(*slot), None),
            Self::Many(slots) => (None, Some(slots.iter().copied())),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }
}

#[derive(Default)]
pub struct Index(FxHashMap<Key, Bucket>);

impl Index {
    /// Enters the selector under that one of its filters which the fewest others share.
    pub fn insert(&mut self, selector: &Selector, slot: Slot) -> Keys {
        let crowd = |key| match self.0.get(key) {
            None => 0,
            Some(Bucket::One(_)) => 1,
            Some(Bucket::Many(slots)) => slots.len(),
        };
        let sets = selector.key_sets();
        let keys: Keys = sets
            .iter()
            .min_by_key(|keys| keys.iter().map(crowd).sum::<usize>())
            .into_iter()
            .flatten()
            .copied()
            .collect();
        for key in &keys {
            match self.0.entry(*key).or_insert(Bucket::One(slot)) {
                Bucket::Many(slots) => drop(slots.insert(slot)),
                Bucket::One(other) if *other == slot => {}
                bucket @ &mut Bucket::One(other) => {
                    *bucket = Bucket::Many(Box::new([other, slot].into_iter().collect()))
                }
            }
        }
        keys
    }

    pub fn remove(&mut self, keys: &[Key], slot: Slot) {
        for key in keys {
            let Entry::Occupied(mut bucket) = self.0.entry(*key) else { continue };
            let is_empty = match bucket.get_mut() {
                Bucket::One(only) => *only == slot,
                Bucket::Many(slots) => slots.remove(&slot) && slots.is_empty(),
            };
            if is_empty {
                bucket.remove();
            }
        }
    }

    /// Visits every slot that may match, once.
    pub fn visit(&self, event: &Event, visit: impl FnMut(Slot)) {
        let buckets: SmallVec<[&Bucket; 4]> = match event.is_damaged() {
            _ if self.0.is_empty() => return,
            true => self.0.values().collect(),
            false => event.keys().filter_map(|key| self.0.get(&key)).collect(),
        };
        let slots = buckets.iter().flat_map(|bucket| bucket.slots());
        if buckets.len() > 1 {
            let mut seen = FxHashSet::default();
            slots.filter(|slot| seen.insert(*slot)).for_each(visit);
        } else {
            slots.for_each(visit);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::sample::select;
    use serde_json::{Value, json};

    use super::*;
    use crate::model::catalog::{Catalog, EventType};
    use crate::model::event::Submission;
    use crate::testing::{event_type, seeded};

    fn arguments() -> impl Strategy<Value = Value> {
        let filter = prop_oneof![
            (select(vec!["a", "b"]), 0..3).prop_map(|(name, value)| (name, json!(value))),
            (select(vec!["any", "none"]), proptest::collection::vec(0..3, 1..3))
                .prop_map(|(name, values)| (name, json!(values))),
            (0..3).prop_map(|value| ("min", json!(value))),
        ];
        proptest::collection::vec(filter, 0..3)
            .prop_map(|filters| json!(filters.into_iter().collect::<BTreeMap<_, _>>()))
    }

    /// The matching rule, written out directly.
    fn matches(arguments: &Value, data: &Value) -> bool {
        let numbers = |value: &Value| {
            value
                .as_array()
                .map_or(vec![value], |items| items.iter().collect())
                .into_iter()
                .filter_map(Value::as_f64)
                .collect::<Vec<_>>()
        };
        arguments.as_object().unwrap().iter().all(|(name, given)| {
            let value = &data[if name == "a" { "a" } else { "b" }];
            let (found, given) = (numbers(value), numbers(given));
            match name.as_str() {
                "none" => !value.is_null() && !found.iter().any(|number| given.contains(number)),
                "min" => found.iter().any(|number| *number >= given[0]),
                _ => found.iter().any(|number| given.contains(number)),
            }
        })
    }

    proptest! {
        #![proptest_config(seeded(128))]

        #[test]
        fn the_index_finds_what_a_plain_scan_finds(
            subscriptions in proptest::collection::vec((select(vec!["w", "v"]), arguments(), any::<bool>()), 1..30),
            events in proptest::collection::vec((proptest::array::uniform2(select(vec![json!(null), json!(0), json!(1.0), json!("1"), json!([]), json!([1, 2]), json!([10, "2", -1, 0.5])])), any::<bool>()), 1..20),
        ) {
            let filter = |op| json!({ "field": "/b", "op": op, "schema": {} });
            let filters = json!({ "a": { "schema": {} }, "b": filter("equals"), "any": filter("any_of"), "none": filter("none_of"), "min": filter("min") });
            let older = event_type(json!({ "name": "t", "scope": "s", "filters": { "a": {} } }));
            let newer = event_type(json!({ "name": "t", "scope": "s", "filters": filters }));
            let mut layouts = BTreeMap::new();
            let [_, catalog] = [&older, &newer].map(|kind| {
                let mut catalog = Catalog::new(vec![EventType::clone(kind)]);
                catalog.share_layouts(&mut layouts);
                catalog
            });

            let mut index = Index::default();
            let selectors: Vec<_> = subscriptions.iter().map(|(workspace, arguments, _)| Selector::new(workspace, &catalog.types()[0], arguments).unwrap()).collect();
            let keys: Vec<_> = selectors.iter().zip(0..).map(|(selector, slot)| index.insert(selector, slot)).collect();
            (0..).zip(&subscriptions).filter(|(_, (.., is_removed))| *is_removed).for_each(|(slot, _)| index.remove(&keys[slot as usize], slot));

            for ([a, b], is_older) in events {
                let data = json!({ "a": a, "b": b });
                let submission = Submission { workspace: "w", id: None, timestamp: None, data: &data.to_string() };
                let event = Event::new(if is_older { &older } else { &newer }, submission).unwrap();
                let mut found = Vec::new();
                index.visit(&event, |slot| found.extend(selectors[slot as usize].matches(&event).then_some(slot)));
                found.sort_unstable();
                let scanned = (0..).zip(&subscriptions).filter(|(_, (workspace, arguments, is_removed))| *workspace == "w" && !is_removed && matches(arguments, &data));
                prop_assert_eq!(found, scanned.map(|(slot, _)| slot).collect::<Vec<_>>());
            }
        }
    }
}
