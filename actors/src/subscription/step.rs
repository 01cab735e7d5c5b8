//! What a subscription's machine asks for, and what it is told in return.

use std::time::Duration;

use crate::callback::Standing;
use crate::model::cursor::Position;
use crate::model::failure::Failure;
use crate::model::progress::Attempt;
use crate::model::time::Moment;

/// What the machine wants done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Send(Order),
    /// Find up to `limit` positions after `after` that may match.
    Search {
        after: Position,
        through: Position,
        limit: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Order {
    pub attempt: Attempt,
    pub standing: Standing,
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

impl Outcome {
    pub fn is_timeout(self) -> bool {
        matches!(self, Self::Failed { failure: Failure::Timeout, .. })
    }
}

#[derive(Debug)]
pub struct Found {
    pub positions: Vec<Position>,
    /// The search is complete up to here.
    pub through: Position,
    /// The last position of the range that had left retention, if any had.
    pub trimmed: Option<Position>,
}
