//! What a subscription has unsettled, in the form in which checkpoints store it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::budget::Budget;
use crate::model::count::Count;
use crate::model::cursor::Position;
use crate::model::failure::Failure;
use crate::model::time::Moment;

/// The order of fields and variants in this file is part of the storage format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub waiting: Waiting,
    /// Attempts in flight are among these.
    pub retries: Vec<Attempt>,
    /// The first and last position of the events given up that no `gap` has reported.
    pub lost: Option<(Position, Position)>,
    pub streak: Option<Streak>,
    pub budget: Budget,
    pub misses: Option<Misses>,
}

impl Progress {
    /// What a subscription that takes events after `start` has unsettled, if `row` was stored with routing at `routed`.
    pub fn resume(row: Option<Self>, start: Position, routed: Position) -> Self {
        let mut progress = row.unwrap_or_default();
        progress.waiting.after = progress.waiting.after.map(|after| after.max(start));
        progress.waiting.through = progress.waiting.through.max(routed).max(start);
        progress
    }
}

/// The matching events that have not been tried.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Waiting {
    /// They are the matches after this position, or with `None` those after `through`.
    pub after: Option<Position>,
    /// How far `count` goes.
    pub through: Position,
    pub count: Count,
    /// Whether `count` includes events that have left retention.
    pub has_expired: bool,
    /// Those after `after` that a probe has taken ahead of their turn.
    pub probed: Vec<Position>,
}

impl Waiting {
    /// How many of them can still be sent.
    pub fn deliverable(&self) -> Count {
        if self.has_expired { Count::at_least(0) } else { self.count }
    }

    /// From where the log has to be read to make `known` exact.
    pub fn uncounted_after(&self, known: Count) -> Position {
        self.after.filter(|_| !known.is_exact).unwrap_or(self.through)
    }
}

/// The attempts since a callback's last 2xx, the declined ones too. They tell operators of its health.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Misses {
    pub since: Moment,
    pub count: u32,
    /// The latest was answered with 410 or 413.
    pub is_declined: bool,
}

impl Misses {
    /// Fewer than this may be a hiccup, which is worth no alert.
    const OUTAGE: u32 = 3;

    pub fn add(earlier: Option<Self>, is_declined: bool, now: Moment) -> Self {
        let (since, count) = earlier.map_or((now, 0), |earlier| (earlier.since, earlier.count));
        Self { since, count: count.saturating_add(1), is_declined }
    }

    /// When the outage began, if this is one.
    pub fn outage(self) -> Option<Moment> {
        (self.count >= Self::OUTAGE).then_some(self.since)
    }
}

/// The failures since a callback's last 2xx.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Streak {
    pub failures: u32,
    /// From the first failure to the latest, without the time in which no router was watching.
    pub lasted: Duration,
    /// `None` in what format 1 stored.
    pub error: Option<LastError>,
    #[serde(skip)]
    pub watched_at: Option<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastError {
    pub latest: Failure,
    pub failing_since: Moment,
}

impl Streak {
    pub fn extended(self, latest: Failure, now: Moment) -> Self {
        Self {
            failures: self.failures.saturating_add(1),
            lasted: self.lasted + now.since(self.watched_at.unwrap_or(now)),
            error: Some(LastError { latest, failing_since: self.error.map_or(now, |error| error.failing_since) }),
            watched_at: Some(now),
        }
    }

    pub fn may_be_refusal(&self) -> bool {
        self.error.is_some_and(|error| error.latest.may_be_refusal())
    }

    pub fn is_timeout(&self) -> bool {
        self.error.is_some_and(|error| error.latest == Failure::Timeout)
    }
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

impl Kind {
    /// Whether the message carries an event, and not a notice about the subscription.
    pub fn is_event(self) -> bool {
        matches!(self, Self::Event | Self::Redelivery)
    }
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
