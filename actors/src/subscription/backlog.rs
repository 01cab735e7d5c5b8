//! The matching events that a subscription has not tried: the first few in memory, the rest in the log, and their count.

use std::collections::VecDeque;

use super::step::{Found, Search};
use crate::model::count::Count;
use crate::model::cursor::Position;
use crate::model::progress::Waiting;

/// Positions kept in memory. Beyond them the subscription is behind, and reads from the log.
pub const QUEUE: usize = 256;

#[derive(Debug, Default)]
pub struct Backlog {
    /// Every matching event up to here has been tried, or is accounted for below.
    seen: Position,
    /// In order. Those that a search found may turn out not to match.
    queue: VecDeque<Position>,
    /// Matching events after this position are only in the log.
    behind: Option<Position>,
    is_searching: bool,
    /// While it is held, routing tells it of no match, so it stays behind.
    is_held: bool,
    /// Events that probes have taken ahead of their turn.
    probed: Vec<Position>,
    count: Count,
    /// Whether `count` includes events that have left retention.
    has_expired: bool,
}

impl Backlog {
    /// Carries on from what a checkpoint stored. Routing is now at `routed`.
    pub fn resume(waiting: Waiting, routed: Position) -> Self {
        let Waiting { after, through, mut count, has_expired, probed } = waiting;
        let after = after.unwrap_or(through);
        let seen = routed.max(through).max(after);
        count.is_exact &= seen == through;
        Self { seen, behind: (after < seen).then_some(after), probed, count, has_expired, ..Self::default() }
    }

    /// Takes the positions that matched since the last call. Routing is complete up to `through`.
    pub fn routed(&mut self, positions: &[Position], through: Position) {
        for &position in positions.iter().filter(|position| **position > self.seen) {
            if self.behind.is_none() && self.queue.len() < QUEUE {
                self.queue.push_back(position);
            } else {
                self.behind.get_or_insert(position - 1);
            }
            self.count.value += 1;
        }
        self.advance(through);
    }

    /// Takes word that routing has told it all that it is going to, up to `through`.
    pub fn advance(&mut self, through: Position) {
        self.seen = self.seen.max(through);
    }

    pub fn set_held(&mut self, is_held: bool) {
        self.is_held = is_held;
        if is_held {
            self.behind.get_or_insert(self.seen);
            self.count.is_exact = false;
        }
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    /// Takes word that `count` events after `after` and up to `through` have matched, without their positions.
    pub fn passed(&mut self, count: Count, after: Position, through: Position) {
        if through > self.seen {
            self.behind.get_or_insert(self.seen);
            // Routing may have counted events that are counted here already, or are from before the subscription.
            self.count = self.count + if after < self.seen { Count::at_least(0) } else { count };
            self.seen = through;
        }
    }

    /// The search that refills the queue, if it is time for one, and how many positions it may find.
    pub fn next_search(&mut self) -> Option<(Search, usize)> {
        let after = self.behind.filter(|_| !self.is_searching && self.queue.len() <= QUEUE / 4)?;
        self.is_searching = true;
        Some((Search { after, through: self.seen }, QUEUE - self.queue.len()))
    }

    /// `None` is a search that failed.
    pub fn searched(&mut self, found: Option<&Found>) {
        self.is_searching = false;
        let Some(Found { positions, through, trimmed }) = found else { return };
        self.has_expired |= trimmed.is_some();
        self.queue.extend(positions.iter().filter(|position| !self.probed.contains(position)));
        self.behind = (*through < self.seen || self.is_held).then_some(*through);
        self.forget_passed_probes();
    }

    pub fn has_next(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn take_oldest(&mut self) -> Option<Position> {
        let position = self.queue.pop_front()?;
        self.count.value = self.count.value.saturating_sub(1);
        self.forget_passed_probes();
        Some(position)
    }

    /// Takes an untried event ahead of its turn.
    pub fn take_for_probe(&mut self, position: Position) {
        self.queue.retain(|queued| *queued != position);
        self.count.value = self.count.value.saturating_sub(1);
        self.probed.push(position);
    }

    /// Returns an event that a probe took, so that a long outage adds nothing to keep. Fails if the queue has
    /// moved past it since.
    pub fn put_back(&mut self, position: Position) -> bool {
        let Some(index) = self.probed.iter().position(|probed| *probed == position) else { return false };
        self.probed.swap_remove(index);
        self.count.value += 1;
        if self.behind.is_none_or(|behind| position <= behind) {
            self.queue.insert(self.queue.partition_point(|queued| *queued < position), position);
        }
        true
    }

    fn forget_passed_probes(&mut self) {
        let tried_through = self.tried_through().unwrap_or(self.seen);
        self.probed.retain(|position| *position > tried_through);
    }

    /// An event that was taken did not match, so it was wrong to count it off.
    pub fn mismatched(&mut self) {
        self.count.is_exact = false;
    }

    /// Once nothing waits, the count is exact again. Returns what was left of it, if events had left retention.
    /// That is known only when no first try is in flight, since one may yet turn out not to match.
    pub fn close_count(&mut self, has_first_tries: bool) -> Option<Count> {
        if self.tried_through().is_some() || (self.has_expired && has_first_tries) {
            return None;
        }
        if !has_first_tries {
            self.probed.clear();
        }
        let left = std::mem::take(&mut self.count);
        std::mem::take(&mut self.has_expired).then_some(left)
    }

    pub fn seen(&self) -> Position {
        self.seen
    }

    /// The position before the first event that may be untried. `None` if there is no such event.
    pub fn tried_through(&self) -> Option<Position> {
        self.queue.front().map(|position| position - 1).or(self.behind)
    }

    /// For an event that matches.
    pub fn is_untried(&self, position: Position) -> bool {
        self.tried_through().is_some_and(|tried| position > tried) && !self.probed.contains(&position)
    }

    pub fn is_long(&self) -> bool {
        self.behind.is_some() || self.queue.len() > QUEUE / 4
    }

    pub fn is_settled(&self) -> bool {
        self.tried_through().is_none() && !self.has_expired
    }

    pub fn waiting(&self) -> Waiting {
        Waiting {
            after: self.tried_through(),
            through: self.seen,
            count: self.count,
            has_expired: self.has_expired,
            probed: self.probed.clone(),
        }
    }

    pub fn shrink_to_fit(&mut self) {
        self.queue.shrink_to_fit();
        self.probed.shrink_to_fit();
    }
}
