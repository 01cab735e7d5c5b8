//! The probe of a callback that is down: once in each pace, its newest event and one of the oldest.
//!
//! The oldest alone would never show that a callback refuses only those. If no event is newer than those that probes
//! have had, the newest before them is taken.

use std::time::Duration;

use super::backlog::Backlog;
use super::step::Search;
use crate::model::cursor::Position;
use crate::model::time::Moment;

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
    pub wants_oldest: bool,
    newest: Newest,
    /// The stretch of the log that probes have been through, from after the first position up to the second.
    covered: (Position, Position),
}

impl Probe {
    pub fn at(due_at: Moment) -> Self {
        Self { due_at, wants_oldest: false, newest: Newest::Done, covered: (0, 0) }
    }

    /// Begins the next probe if its time has come.
    pub fn advance(&mut self, now: Moment, pace: Duration) {
        if now >= self.due_at {
            self.due_at = Moment::NEVER;
            self.wants_oldest = true;
            if self.newest == Newest::Done {
                self.newest = Newest::Wanted;
            }
        }
        // This also keeps a clock that steps back from putting the probe far ahead.
        self.due_at = self.due_at.min(now + pace);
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
