//! What became of each attempt, kept for operators.

use serde::{Deserialize, Serialize};

use crate::model::cursor::Position;
use crate::model::failure::Failure;
use crate::model::subscription::SubscriptionId;
use crate::model::time::Moment;

/// The order of fields and variants here is part of the storage format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub position: Position,
    pub subscription: SubscriptionId,
    pub at: Moment,
    pub took_ms: u32,
    pub verdict: Verdict,
    /// The HTTP status, or why there was none. `None` where nothing was sent.
    pub answer: Option<Result<u16, Failure>>,
    pub is_redelivery: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Delivered,
    /// It will be tried again.
    Failed,
    GivenUp,
    /// The callback answered 410 or 413.
    Declined,
    TooLarge,
    /// It left retention first.
    Expired,
    /// It waited longer than all retries would have taken, for a callback that was down.
    Stale,
    /// The subscription ended or was suspended first.
    Dropped,
    /// Its stored copy failed its checksum.
    Damaged,
    /// An operator has asked for it to be sent.
    Queued,
}

impl Verdict {
    /// The outcomes, which are counted.
    pub const ALL: [Self; 9] = [
        Self::Delivered,
        Self::Failed,
        Self::GivenUp,
        Self::Declined,
        Self::TooLarge,
        Self::Expired,
        Self::Stale,
        Self::Dropped,
        Self::Damaged,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Delivered => "delivered",
            Self::Failed => "failed",
            Self::GivenUp => "given_up",
            Self::Declined => "declined",
            Self::TooLarge => "too_large",
            Self::Expired => "expired",
            Self::Stale => "stale",
            Self::Dropped => "dropped",
            Self::Damaged => "damaged",
            Self::Queued => "queued",
        }
    }

    /// Whether an attempt is still to come.
    pub fn is_open(self) -> bool {
        matches!(self, Self::Failed | Self::Queued)
    }
}
