//! Counts the matches of subscriptions that are stuck: their callback hangs or is down, and they have a backlog.
//!
//! They will find these events in the log, so all that routing owes them is a count at each checkpoint.

use rustc_hash::FxHashMap;

use super::index::{Index, Slot};
use crate::model::cursor::Position;
use crate::model::event::Event;

/// Counts are exact up to this many filter checks in a round, which take up to 3 ms since their data is cold. From there
/// on, the share of events that are looked at halves with every `HALVING_CHECKS`, so that no number of stuck
/// subscriptions slows the others.
const EXACT_CHECKS: u64 = 10_000;
const HALVING_CHECKS: u64 = 5_000;

#[derive(Default)]
pub struct Parked {
    pub index: Index,
    /// The matches of each in this round, and the position of the latest.
    counts: FxHashMap<Slot, (u64, Position)>,
    /// An event's first check is free, since it costs less than the delivery that it stands for.
    checks: u64,
}

impl Parked {
    pub fn insert(&mut self, slot: Slot) {
        self.counts.insert(slot, (0, 0));
    }

    /// Says whether it was parked.
    pub fn remove(&mut self, slot: Slot) -> bool {
        self.counts.remove(&slot).is_some()
    }

    /// `is_drawn(n)` has to be true once in `n` times.
    pub fn count(&mut self, event: &Event, matches: impl Fn(Slot) -> bool, is_drawn: impl FnOnce(u64) -> bool) {
        let weight = self.checks.checked_sub(EXACT_CHECKS).map_or(1, |over| 2 << (over / HALVING_CHECKS).min(24));
        if weight > 1 && !is_drawn(weight) {
            return;
        }
        let mut cost = 0;
        self.index.visit(event, |slot| {
            self.checks += std::mem::replace(&mut cost, 1);
            if matches(slot)
                && let Some((count, latest)) = self.counts.get_mut(&slot)
                && std::mem::replace(latest, event.position) != event.position
            {
                *count += weight;
            }
        });
    }

    /// Takes a subscription's count. It is `None` only if nothing can have matched.
    pub fn take(&mut self, slot: Slot) -> Option<u64> {
        let count = std::mem::take(&mut self.counts.get_mut(&slot)?.0);
        (count > 0 || self.checks >= EXACT_CHECKS).then_some(count)
    }

    /// Takes every count, and begins a new round.
    pub fn end_round(&mut self) -> Vec<(Slot, Option<u64>)> {
        let slots: Vec<_> = self.counts.keys().copied().collect();
        let counts = slots.into_iter().map(|slot| (slot, self.take(slot))).collect();
        self.checks = 0;
        counts
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};
    use serde_json::json;

    use super::*;
    use crate::model::event::Submission;
    use crate::model::selector::Selector;
    use crate::testing::event_type;

    /// Parks subscriptions, of which the even ones match, and returns the checks made and the counts of the first two.
    fn round(subscriptions: Slot, data: &str, events: u64) -> (u64, [Option<u64>; 2]) {
        let kind = event_type(json!({ "name": "t", "scope": "s", "filters": { "a": { "op": "any_of" } } }));
        let selector = Selector::new("w", &kind, &json!({ "a": ["x", "y"] })).unwrap();
        let submission = Submission { workspace: "w", id: None, timestamp: None, data };
        let (mut event, mut parked) = (Event::new(&kind, submission).unwrap(), Parked::default());
        for slot in 0..subscriptions {
            parked.index.insert(&selector, slot);
            parked.insert(slot);
        }
        let (checks, mut random) = (Cell::new(0), StdRng::seed_from_u64(1));
        for position in 1..=events {
            event.position = position;
            let matches = |slot| {
                checks.set(checks.get() + 1);
                slot % 2 == 0
            };
            parked.count(&event, matches, |weight| random.random_range(0..weight) == 0);
        }
        let counts: FxHashMap<_, _> = parked.end_round().into_iter().collect();
        assert!(parked.end_round().iter().all(|(_, count)| count.is_none()), "a count is told once");
        (checks.get(), [0, 1].map(|slot| counts.get(&slot).copied().flatten()))
    }

    #[test]
    fn a_light_round_is_counted_exactly_though_two_keys_find_each_event() {
        assert_eq!(round(100, r#"{"a":["x","y"]}"#, 50).1, [Some(50), None]);
    }

    #[test]
    fn one_stuck_match_for_each_event_is_counted_exactly_at_any_rate() {
        assert_eq!(round(1, r#"{"a":"x"}"#, 3 * EXACT_CHECKS).1[0], Some(3 * EXACT_CHECKS));
    }

    #[test]
    fn a_heavy_round_is_estimated_at_a_bounded_cost_and_nobody_is_told_that_nothing_matched() {
        let (checks, [matched, unmatched]) = round(100, r#"{"a":"x"}"#, 30_000);
        assert!(checks < 6 * EXACT_CHECKS, "{checks}");
        assert_eq!(unmatched, Some(0));
        assert!(matched.is_some_and(|count| (24_000..36_000).contains(&count)), "{matched:?}");
    }
}
