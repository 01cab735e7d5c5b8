//! Keeps the place of events that cannot be read, and tells the operator of each once.

use std::fmt::Display;
use std::ops::RangeInclusive;

use prometheus_client::metrics::counter::Counter;
use quick_cache::sync::Cache;
use rookery_actors::model::cursor::Position;
use rookery_actors::model::event::Event;
use rookery_actors::model::time::Moment;

/// The most unreadable events that one read stands in for.
const STAND_INS: usize = 1024;
const REMEMBERED: usize = 100_000;

pub struct Damage {
    pub found: Counter,
    reported: Cache<Position, ()>,
}

impl Damage {
    pub fn new() -> Self {
        Self { found: Counter::default(), reported: Cache::new(REMEMBERED) }
    }

    pub fn is_known(&self, position: Position) -> bool {
        self.reported.contains_key(&position)
    }

    /// Makes consecutive events of those that were `read` from `place`, with a stand-in for each that is missing.
    /// `held` is what the log has, from the first position that was wanted. The result always includes that one.
    pub fn fill_in(&self, read: Vec<Event>, held: RangeInclusive<Position>, place: impl Display) -> Vec<Event> {
        let (wanted, stand_in) = (*held.start(), |position| Event::unreadable(position, Moment::NEVER));
        // The first block may begin before the wanted event.
        let (mut events, later): (Vec<_>, Vec<_>) =
            read.into_iter().filter(|event| event.position <= *held.end()).partition(|event| event.position < wanted);
        if later.is_empty() && !held.is_empty() {
            events.push(stand_in(wanted));
        }
        let mut next = wanted;
        for event in later {
            // A damaged tree can lead to the same block twice.
            let Some(missing) = event.position.checked_sub(next) else { continue };
            events.extend((next..event.position).take(STAND_INS).map(stand_in));
            if missing > STAND_INS as u64 {
                break;
            }
            next = event.position + 1;
            events.push(event);
        }
        self.report(&events, place);
        events
    }

    fn report(&self, events: &[Event], place: impl Display) {
        let new: Vec<_> = events.iter().filter(|event| event.is_damaged() && !self.is_known(event.position)).collect();
        let Some(first) = new.first() else { return };
        new.iter().for_each(|event| self.reported.insert(event.position, ()));
        self.found.inc_by(new.len() as u64);
        tracing::error!(
            %place,
            count = new.len(),
            first_position = first.position,
            first_id = %first.id,
            "stored events are damaged; they are never sent, and count as `damaged`"
        );
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::event;

    #[test]
    fn what_is_missing_gets_a_stand_in_and_is_counted_once() {
        let damage = Damage::new();
        let fill_in = |read: &[Position], held| {
            let at = |position: &Position| {
                let mut event = event("", &json!({}));
                event.position = *position;
                event
            };
            let events = damage.fill_in(read.iter().map(at).collect(), held, "a file");
            events.iter().map(|event| (event.position, event.is_damaged())).collect::<Vec<_>>()
        };
        assert_eq!(fill_in(&[1, 2, 3], 2..=2), [(1, false), (2, false)]);
        assert_eq!(fill_in(&[3, 5], 2..=9), [(2, true), (3, false), (4, true), (5, false)]);
        assert_eq!(fill_in(&[1], 2..=9), [(1, false), (2, true)]);
        assert_eq!(damage.found.get(), 2);
        assert_eq!(fill_in(&[5000], 1..=5000).last(), Some(&(1024, true)));
    }
}
