//! The attempts that wait for their time, soonest first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::model::cursor::Position;
use crate::model::progress::{Attempt, Extra, Kind};
use crate::model::time::Moment;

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

    /// Gives the chosen ones an extra attempt now.
    pub fn bring_forward(&mut self, is_chosen: impl Fn(&Attempt) -> bool) {
        let mut entries = std::mem::take(&mut self.heap).into_vec();
        for Reverse(ByStart(attempt)) in &mut entries {
            if is_chosen(attempt) {
                attempt.extra = Extra::Now;
            }
        }
        self.heap = entries.into();
    }
}
