//! What a subscription has unsettled, in the form in which checkpoints store it.

use serde::{Deserialize, Serialize};

use crate::model::cursor::Position;
use crate::model::time::Moment;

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
