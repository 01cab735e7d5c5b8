//! What a subscription has unsettled, in the form in which checkpoints store it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use serde::{Deserialize, Serialize};

use crate::cursor::Position;
use crate::time::Moment;

/// The order of fields and variants in this file is part of the storage format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// Matching events after this position have not been tried.
    pub waiting_from: Option<Position>,
    /// About how many those are.
    pub waiting: u64,
    /// Attempts in flight are among these.
    pub retries: Vec<Attempt>,
    /// The first and last position of the events given up that no `gap` has reported.
    pub lost: Option<(Position, Position)>,
    pub failures_in_a_row: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Event,
    /// An event that an operator sends again. It holds back no cursor.
    Redelivery,
    /// Its position is the cursor that it reports.
    Gap,
    Terminated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Extra {
    /// Brought forward. It neither counts nor moves `due`.
    Now,
    Unused,
    Used,
}

/// The next try at one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Attempt {
    pub position: Position,
    pub kind: Kind,
    /// Tells redeliveries of one event apart.
    pub round: u32,
    pub failures: u8,
    pub extra: Extra,
    pub due: Moment,
}

impl Attempt {
    pub fn first(kind: Kind, position: Position) -> Self {
        Self { position, kind, round: 0, failures: 0, extra: Extra::Unused, due: Moment(0) }
    }

    /// Whether this is an event's first try, taken from the queue.
    pub fn is_fresh(&self) -> bool {
        self.kind == Kind::Event && self.failures == 0
    }

    pub fn starts_at(&self) -> Moment {
        if self.extra == Extra::Now { Moment(0) } else { self.due }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ByStart(Attempt);

impl Ord for ByStart {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        (self.0.starts_at(), self.0).cmp(&(other.0.starts_at(), other.0))
    }
}

impl PartialOrd for ByStart {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

/// Attempts that wait for their time.
#[derive(Debug, Default)]
pub struct Retries {
    heap: BinaryHeap<Reverse<ByStart>>,
    /// No event here is earlier. In a long list it may lag, which only keeps a cursor further back.
    floor: Option<Position>,
}

impl Retries {
    /// Up to this length, finding the exact floor after every removal is cheap.
    const SHORT: usize = 128;

    pub fn len(&self) -> usize {
        self.heap.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Attempt> {
        self.heap.iter().map(|entry| &entry.0.0)
    }

    pub fn floor(&self) -> Option<Position> {
        self.floor
    }

    pub fn next_start(&self) -> Option<Moment> {
        self.heap.peek().map(|entry| entry.0.0.starts_at())
    }

    pub fn push(&mut self, attempt: Attempt) {
        if attempt.kind == Kind::Event {
            self.floor = Some(self.floor.map_or(attempt.position, |floor| floor.min(attempt.position)));
        }
        if self.heap.len() == self.heap.capacity() {
            // Doubling would waste half the memory of an outage that thousands of subscriptions share.
            self.heap.reserve_exact(self.heap.len() / 8 + 4);
        }
        self.heap.push(Reverse(ByStart(attempt)));
    }

    pub fn pop(&mut self) -> Option<Attempt> {
        let attempt = self.heap.pop()?.0.0;
        if self.heap.is_empty() {
            *self = Self::default();
        } else if self.heap.len() < Self::SHORT {
            self.find_floor();
        }
        Some(attempt)
    }

    pub fn find_floor(&mut self) {
        self.floor = self.iter().filter(|attempt| attempt.kind == Kind::Event).map(|attempt| attempt.position).min();
    }

    pub fn change_each(&mut self, change: impl Fn(&mut Attempt)) {
        let mut entries = std::mem::take(&mut self.heap).into_vec();
        entries.iter_mut().for_each(|entry| change(&mut entry.0.0));
        self.heap = entries.into();
    }
}
