//! Gathers a digest's events into groups, and closes each when it is due. It is handed the time and does no I/O.
//!
//! Nothing here is stored but `floor`. The digests in the log name their events, so after a crash the groups are made
//! again from the events after `floor` that no digest has.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use crate::model::catalog::Digest;
use crate::model::cursor::Position;
use crate::model::time::Moment;

/// Some 200 MiB. Beyond this the oldest group closes early.
const MOST_OPEN: usize = 1_000_000;

/// A hash of a workspace and the values of `by`.
pub type GroupKey = u128;

struct Open {
    key: GroupKey,
    positions: Vec<Position>,
    began_at: Moment,
    due_at: Moment,
}

pub struct Groups {
    rule: Digest,
    /// By their first position, as are the next two.
    open: BTreeMap<Position, Open>,
    by_key: HashMap<GroupKey, Position>,
    by_time: BTreeSet<(Moment, Position)>,
    closed: Vec<(GroupKey, Vec<Position>)>,
    /// The positions ahead that digests already have, in order.
    covered: VecDeque<Position>,
}

impl Groups {
    pub fn new(rule: Digest, mut covered: Vec<Position>) -> Self {
        covered.sort_unstable();
        let (open, by_key, by_time, closed) = Default::default();
        Self { rule, open, by_key, by_time, closed, covered: covered.into() }
    }

    /// Takes events in the order of the log. `at` is when this one came, so a backlog is cut as it would have been.
    pub fn add(&mut self, key: GroupKey, position: Position, at: Moment) {
        self.covered.drain(..self.covered.partition_point(|covered| *covered < position));
        if self.covered.front() == Some(&position) {
            return;
        }
        self.close_due(at);
        let first = *self.by_key.entry(key).or_insert(position);
        let group = self.open.entry(first).or_insert(Open { key, positions: Vec::new(), began_at: at, due_at: at });
        self.by_time.remove(&(group.due_at, first));
        group.positions.push(position);
        group.due_at = (at + self.rule.quiet).min(group.began_at + self.rule.longest);
        self.by_time.insert((group.due_at, first));
        if group.positions.len() >= self.rule.most {
            self.close(first);
        } else if let Some(oldest) = self.open.keys().next().filter(|_| self.open.len() > MOST_OPEN) {
            self.close(*oldest);
        }
    }

    pub fn close_due(&mut self, now: Moment) {
        while let Some(&(_, first)) = self.by_time.first().filter(|(due_at, _)| *due_at <= now) {
            self.close(first);
        }
    }

    fn close(&mut self, first: Position) {
        let Some(Open { key, positions, due_at, .. }) = self.open.remove(&first) else { return };
        self.by_key.remove(&key);
        self.by_time.remove(&(due_at, first));
        self.closed.push((key, positions));
    }

    /// Closed groups to store, of each key only the oldest. The next may be stored once that is, and was no repeat.
    ///
    /// So every digest begins at the first event of its key that no digest has. Two routers that both believe a type
    /// theirs then make digests of the same id, and the log takes one.
    pub fn take_closed(&mut self) -> Vec<Vec<Position>> {
        let mut keys = HashSet::new();
        self.closed.extract_if(.., |(key, _)| keys.insert(*key)).map(|(_, positions)| positions).collect()
    }

    pub fn next_due(&self) -> Moment {
        self.by_time.first().map_or(Moment::NEVER, |(due_at, _)| *due_at)
    }

    /// Every event up to this is in a group that was taken, if the log is read up to `read`.
    pub fn floor(&self, read: Position) -> Position {
        let firsts = self.open.keys().next().into_iter().chain(self.closed.iter().map(|(_, positions)| &positions[0]));
        firsts.map(|first| first - 1).fold(read, Position::min)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::btree_map::Entry;
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

    fn rule(most: usize) -> Digest {
        Digest { by: Vec::new(), quiet: Duration::from_millis(10), longest: Duration::from_millis(35), most }
    }

    /// What outlasts a crash.
    #[derive(Default)]
    struct Store {
        events: Vec<(GroupKey, Moment)>,
        /// By their first position, which their id is made of.
        digests: BTreeMap<Position, Vec<Position>>,
        floor: Position,
    }

    /// The driver, in steps between any two of which it may stall or crash.
    struct Router {
        groups: Groups,
        read: Position,
        unstored: Vec<Vec<Position>>,
    }

    impl Router {
        fn start(store: &Store, most: usize) -> Self {
            let covered = store.digests.values().flatten().copied().collect();
            Self { groups: Groups::new(rule(most), covered), read: store.floor, unstored: Vec::new() }
        }

        fn step(&mut self, store: &mut Store, now: Moment, most: usize) {
            if self.unstored.is_empty() {
                self.unstored = self.groups.take_closed();
            }
            if let Some(digest) = self.unstored.pop() {
                match store.digests.entry(digest[0]) {
                    Entry::Vacant(place) => drop(place.insert(digest)),
                    Entry::Occupied(_) => *self = Self::start(store, most),
                }
                return;
            }
            store.floor = store.floor.max(self.groups.floor(self.read));
            match store.events.get(self.read as usize) {
                Some(&(key, at)) => {
                    self.read += 1;
                    self.groups.add(key, self.read, at);
                }
                None => self.groups.close_due(now),
            }
        }
    }

    #[derive(Clone, Debug)]
    enum Happening {
        /// Its stamp may lag, as that of another node does.
        Event {
            key: GroupKey,
            lag: u64,
        },
        Time(u64),
        Steps {
            router: usize,
            count: usize,
        },
        Crash {
            router: usize,
        },
    }

    fn happening() -> impl Strategy<Value = Happening> {
        prop_oneof![
            6 => (0..3_u128, 0..8_u64).prop_map(|(key, lag)| Happening::Event { key, lag }),
            3 => (0..14_u64).prop_map(Happening::Time),
            6 => (0..2_usize, 1..9_usize).prop_map(|(router, count)| Happening::Steps { router, count }),
            1 => (0..2_usize).prop_map(|router| Happening::Crash { router }),
        ]
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(600))]

        #[test]
        fn each_event_is_in_one_digest_through_crashes_and_with_two_routers_at_once(
            happenings in proptest::collection::vec(happening(), 0..150),
            most in 1..7_usize,
        ) {
            let (mut store, mut now) = (Store::default(), Moment(100));
            let mut routers = [Router::start(&store, most), Router::start(&store, most)];
            for happening in happenings {
                match happening {
                    Happening::Event { key, lag } => store.events.push((key, Moment(now.0 - lag))),
                    Happening::Time(passed) => now.0 += passed,
                    Happening::Steps { router, count } => (0..count).for_each(|_| routers[router].step(&mut store, now, most)),
                    Happening::Crash { router } => routers[router] = Router::start(&store, most),
                }
            }
            (0..1000).for_each(|_| routers[0].step(&mut store, Moment(now.0 + 10), most));

            let mut all: Vec<_> = store.digests.values().flatten().copied().collect();
            all.sort_unstable();
            prop_assert_eq!(all, (1..=store.events.len() as u64).collect::<Vec<_>>());
            prop_assert_eq!(store.floor, store.events.len() as u64);
            for digest in store.digests.values() {
                let event = |position: &Position| store.events[*position as usize - 1];
                prop_assert!(digest.len() <= most && digest.is_sorted());
                prop_assert!(digest.iter().all(|position| event(position).0 == event(&digest[0]).0));
            }
        }

        #[test]
        fn a_group_closes_just_when_quiet_or_longest_has_passed_or_most_have_come(
            gaps in proptest::collection::vec(0..13_u64, 1..60),
            most in 1..12_usize,
        ) {
            let (mut groups, mut now) = (Groups::new(rule(most), Vec::new()), 0);
            let mut expected = Vec::<(u64, Vec<Position>)>::new();
            for (position, gap) in (1..).zip(gaps) {
                now += gap;
                groups.add(0, position, Moment(now));
                match expected.last_mut() {
                    Some((began, group)) if gap < 10 && now < *began + 35 && group.len() < most => group.push(position),
                    _ => expected.push((now, vec![position])),
                }
            }
            let (began, last) = expected.last().unwrap();
            let due = if last.len() < most { Moment((now + 10).min(began + 35)) } else { Moment::NEVER };
            prop_assert_eq!(groups.next_due(), due);
            groups.close_due(due);
            let closed: Vec<_> = std::iter::from_fn(|| groups.take_closed().pop()).collect();
            prop_assert_eq!(closed, expected.into_iter().map(|(_, group)| group).collect::<Vec<_>>());
        }
    }
}
