//! What a subscription's machine asks for, and what it is told in return.

use std::time::Duration;

use crate::callback::Class;
use crate::model::count::Count;
use crate::model::cursor::Position;
use crate::model::failure::Failure;
use crate::model::progress::Attempt;
use crate::model::time::Moment;

/// What the machine wants done next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// Get an attempt of this class admitted, and then `start` it.
    Attempt(Class),
    /// Find up to so many of the oldest events that may match.
    FindOldest(Search, usize),
    /// Find the newest event that matches.
    FindNewest(Search),
    /// Count events that left retention before their turn.
    CountExpired(Count),
    /// Ask again at this time, or when anything else has happened.
    Wait(Moment),
}

/// The stretch of the log to search.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Search {
    pub after: Position,
    pub through: Position,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Order {
    pub attempt: Attempt,
    pub watermark: Position,
    /// The event is given up if it was accepted before this.
    pub stale_before: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    Delivered,
    /// 410 or 413.
    Declined,
    Failed {
        failure: Failure,
        retry_after: Option<Duration>,
    },
    /// The event does not match after all.
    Skipped,
    /// The event cannot be sent, ever.
    Lost,
    /// Nothing was sent, and nothing counts.
    Postponed,
}

/// The result of `FindOldest`.
#[derive(Debug)]
pub struct Found {
    pub positions: Vec<Position>,
    /// The search is complete up to here.
    pub through: Position,
    /// The last position of the range that had left retention, if any had.
    pub trimmed: Option<Position>,
}
