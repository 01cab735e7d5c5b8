//! The probe of a callback that is down: once in each pace, its newest event, and a retry or its oldest event.
//!
//! The old ones alone would never show that a callback refuses only those. A probe whose attempts are refused goes on
//! for a bounded number more, backwards through the backlog, since the next payload may be one that the callback takes.

use std::time::Duration;

use super::backlog::Backlog;
use super::step::Search;
use crate::model::cursor::Position;
use crate::model::time::Moment;

/// The further attempts that refusals earn one probe: about three a second, at the default pace.
const MORE_AFTER_REFUSALS: u8 = 32;

/// What a probe still wants from the old end.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Oldest {
    RetryOrEvent,
    Retry,
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Newest {
    Wanted,
    Searching,
    Found(Position),
    Done,
}

#[derive(Debug)]
pub struct Probe {
    pub due_at: Moment,
    pub oldest: Oldest,
    newest: Newest,
    more: u8,
    /// The stretch of the log that probes have been through, from after the first position up to the second.
    covered: (Position, Position),
}

impl Probe {
    pub fn at(due_at: Moment) -> Self {
        Self { due_at, oldest: Oldest::Done, newest: Newest::Done, more: 0, covered: (0, 0) }
    }

    /// Begins the next probe if its time has come.
    pub fn advance(&mut self, now: Moment, pace: Duration, backlog: &Backlog) {
        if now >= self.due_at {
            self.due_at = Moment::NEVER;
            self.oldest = Oldest::RetryOrEvent;
            self.more = MORE_AFTER_REFUSALS;
            self.want_newest();
            if backlog.tried_through().is_some_and(|tried_through| self.covered.0 <= tried_through) {
                self.start_over();
            }
        }
        // This also keeps a clock that steps back from putting the probe far ahead.
        self.due_at = self.due_at.min(now + pace);
    }

    /// Has the next search begin at the newest event again.
    pub fn start_over(&mut self) {
        self.covered = (0, 0);
    }

    pub fn refused(&mut self, was_first_try: bool) {
        let Some(more) = self.more.checked_sub(1) else { return };
        self.more = more;
        if was_first_try {
            self.want_newest();
        } else if self.oldest == Oldest::Done {
            self.oldest = Oldest::Retry;
        }
    }

    fn want_newest(&mut self) {
        if self.newest == Newest::Done {
            self.newest = Newest::Wanted;
        }
    }

    pub fn next_search(&mut self, backlog: &Backlog) -> Option<Search> {
        if self.newest().is_some_and(|position| !backlog.is_untried(position)) {
            self.newest = Newest::Wanted;
        }
        let tried_through = backlog.tried_through().filter(|_| self.newest == Newest::Wanted)?;
        let (after, through) = match self.covered {
            (_, top) if top < backlog.seen() => (top.max(tried_through), backlog.seen()),
            (bottom, _) => (tried_through, bottom),
        };
        (after < through).then(|| {
            self.newest = Newest::Searching;
            Search { after, through }
        })
    }

    /// Takes the result of a search, which went down to just after `reach`.
    pub fn searched(&mut self, search: Search, found: Option<Position>, reach: Position) {
        let (bottom, top) = self.covered;
        let adjoins = reach <= top && bottom <= search.through;
        self.covered = if adjoins { (bottom.min(reach), top.max(search.through)) } else { (reach, search.through) };
        self.newest = match found {
            Some(position) => Newest::Found(position),
            None if reach <= search.after => Newest::Wanted,
            // The search came to its bound on work, or failed. The next probe goes on from there.
            None => Newest::Done,
        };
    }

    pub fn newest(&self) -> Option<Position> {
        if let Newest::Found(position) = self.newest { Some(position) } else { None }
    }

    pub fn sent_newest(&mut self) {
        self.newest = Newest::Done;
    }
}
