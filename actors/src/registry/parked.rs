//! Counts the matches of subscriptions that are stuck: their callback hangs or is down, and they have a backlog.
//!
//! They will find these events in the log, so all that routing owes them is a count at each checkpoint.

use rustc_hash::FxHashMap;

use super::index::{Index, Slot};
use crate::model::count::Count;
use crate::model::cursor::Position;
use crate::model::event::Event;

/// Filter checks between two checkpoints, after which counting stops, so that no number of stuck subscriptions slows
/// the others. They take up to 3 ms, since their data is cold.
const CHECKS: usize = 10_000;

struct Matches {
    count: u64,
    /// Where routing was when the count began.
    after: Position,
}

#[derive(Default)]
pub struct Parked {
    pub index: Index,
    matches: FxHashMap<Slot, Matches>,
    checks: usize,
}

impl Parked {
    pub fn insert(&mut self, slot: Slot, routed: Position) {
        self.matches.insert(slot, Matches { count: 0, after: routed });
    }

    /// Says whether it was parked.
    pub fn remove(&mut self, slot: Slot) -> bool {
        self.matches.remove(&slot).is_some()
    }

    pub fn count(&mut self, event: &Event, is_match: impl Fn(Slot) -> bool) {
        if self.checks >= CHECKS {
            return;
        }
        let mut checks: usize = 0;
        self.index.visit(event, |slot| {
            checks += 1;
            if let Some(matches) = self.matches.get_mut(&slot)
                && is_match(slot)
            {
                matches.count += 1;
            }
        });
        // An event's first check is free, since it costs less than the delivery that it stands for.
        self.checks += checks.saturating_sub(1);
    }

    /// Takes a subscription's count and the position after which it began. `None` only if nothing can have matched.
    pub fn take(&mut self, slot: Slot, routed: Position) -> Option<(Count, Position)> {
        let matches = self.matches.get_mut(&slot)?;
        let count = Count { value: std::mem::take(&mut matches.count), is_exact: self.checks < CHECKS };
        let after = std::mem::replace(&mut matches.after, routed);
        (count != Count::exact(0)).then_some((count, after))
    }

    pub fn slots(&self) -> Vec<Slot> {
        self.matches.keys().copied().collect()
    }

    /// Every count has to be taken before this.
    pub fn count_again(&mut self) {
        self.checks = 0;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use serde_json::json;

    use super::*;
    use crate::model::event::Submission;
    use crate::model::selector::Selector;
    use crate::testing::event_type;

    /// Parks subscriptions, of which the even ones match, and returns the checks made and the counts of the first two.
    fn round(subscriptions: Slot, data: &str, events: u64) -> (usize, [Option<Count>; 2]) {
        let kind = event_type(json!({ "name": "t", "scope": "s", "filters": { "a": { "op": "any_of" } } }));
        let selector = Selector::new("w", &kind, &json!({ "a": ["x", "y"] })).unwrap();
        let submission = Submission { workspace: "w", id: None, timestamp: None, data };
        let (mut event, mut parked) = (Event::new(&kind, submission).unwrap(), Parked::default());
        for slot in 0..subscriptions {
            parked.index.insert(&selector, slot);
            parked.insert(slot, 0);
        }
        let checks = Cell::new(0);
        for position in 1..=events {
            event.position = position;
            parked.count(&event, |slot| {
                checks.set(checks.get() + 1);
                slot % 2 == 0
            });
        }
        let counts = [0, 1].map(|slot| parked.take(slot, events).map(|(count, _)| count));
        parked.count_again();
        assert_eq!(parked.take(0, events), None, "a count is told once");
        (checks.get(), counts)
    }

    #[test]
    fn a_light_round_is_counted_exactly_though_two_keys_find_each_event() {
        assert_eq!(round(100, r#"{"a":["x","y"]}"#, 50).1, [Some(Count::exact(50)), None]);
    }

    #[test]
    fn one_stuck_match_for_each_event_is_counted_exactly_at_any_rate() {
        assert_eq!(round(1, r#"{"a":"x"}"#, 30_000).1[0], Some(Count::exact(30_000)));
    }

    #[test]
    fn a_heavy_round_has_a_bounded_cost_and_everybody_is_told_that_the_count_is_incomplete() {
        assert_eq!(round(101, r#"{"a":"x"}"#, 30_000), (10_100, [100, 0].map(Count::at_least).map(Some)));
    }
}
