//! A webhook subscription as it is stored.

mod id;

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::id::{Partitions, SubscriptionId};
use crate::model::budget::Budget;
use crate::model::count::Count;
use crate::model::cursor::Position;
use crate::model::dialect::Dialect;
use crate::model::login::Client;
use crate::model::progress::{Attempt, Kind, Misses, Progress, Waiting};
use crate::model::secret::SigningSecret;
use crate::model::time::Moment;
use crate::model::url::CallbackUrl;

/// The order of these fields is part of the storage format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subscription {
    pub id: SubscriptionId,
    /// Drawn anew whenever delivery starts afresh. Progress and results of another generation are ignored.
    pub generation: u64,
    /// Drawn anew at every write.
    pub revision: u64,
    pub login: Box<str>,
    pub workspace: Box<str>,
    pub organization: Box<str>,
    pub client: Option<Box<Client>>,
    pub name: Box<str>,
    /// Canonical JSON.
    pub arguments: Box<str>,
    pub url: CallbackUrl,
    pub dialect: Dialect,
    pub secret: SigningSecret,
    /// The secret before this one, and until when it signs too.
    pub old_secret: Option<(SigningSecret, Moment)>,
    pub created_at: Moment,
    pub lease_end: Moment,
    /// It takes only events after this position.
    pub start: Position,
    pub status: Status,
    /// That of its type when it was made. It is stored after the rest, since format 1 lacks it.
    #[serde(skip)]
    pub schema_version: u32,
    /// Likewise.
    #[serde(skip)]
    pub pause: Pause,
}

/// What an operator has done to a webhook's or a listener's delivery.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub is_on: bool,
    /// The latest stretches of the log whose unsettled events were skipped.
    skipped: Box<[RangeInclusive<Position>]>,
    /// What a webhook had left at the latest skip, with which its new generation begins.
    pub budget: Budget,
    /// Likewise its callback's health, also at a suspension.
    pub misses: Option<Misses>,
}

impl Pause {
    const REMEMBERED: usize = 16;

    pub fn skip(&mut self, range: RangeInclusive<Position>) {
        self.skipped = [range].into_iter().chain(self.skipped.iter().cloned()).take(Self::REMEMBERED).collect();
    }

    pub fn has_skipped(&self, position: Position) -> bool {
        self.skipped.iter().any(|range| range.contains(&position))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Switch {
    Pause,
    Resume,
    /// Resumes with the events from now on.
    SkipBacklog,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Active,
    Suspended,
    /// It has ended, and stays only until this `terminated` body is sent.
    Terminating(Box<str>),
}

/// The labels by which subscriptions are listed.
pub mod tag {
    pub fn workspace(workspace: &str) -> String {
        format!("workspace:{workspace}")
    }

    pub fn login(login: &str) -> String {
        format!("login:{login}")
    }

    pub fn name(name: &str) -> String {
        format!("name:{name}")
    }

    pub fn callback(login: &str, url: &super::CallbackUrl) -> String {
        format!("callback:{}", hex::encode(super::SubscriptionId::derive(login, url, "", "").0))
    }
}

impl Subscription {
    pub fn tags(&self) -> [String; 4] {
        [
            tag::workspace(&self.workspace),
            tag::login(&self.login),
            tag::name(&self.name),
            tag::callback(&self.login, &self.url),
        ]
    }

    pub fn takes_room(&self) -> bool {
        !matches!(self.status, Status::Terminating(_))
    }

    /// Whether it exists, as far as clients and operators are concerned.
    pub fn is_live(&self, now: Moment) -> bool {
        self.takes_room() && now < self.lease_end
    }

    /// The secrets that sign at `now`, newest first, each with its end.
    pub fn secrets(&self, now: Moment) -> impl Iterator<Item = (&SigningSecret, Option<Moment>)> {
        let old = self.old_secret.as_ref().filter(|(_, end)| now < *end).map(|(secret, end)| (secret, Some(*end)));
        [(&self.secret, None)].into_iter().chain(old)
    }

    /// What a new generation has unsettled before its first checkpoint.
    pub fn first_progress(&self) -> Option<Progress> {
        match self.status {
            Status::Active => {
                let waiting = Waiting { after: Some(self.start), count: Count::at_least(0), ..Waiting::default() };
                Some(Progress { waiting, budget: self.pause.budget, misses: self.pause.misses, ..Progress::default() })
            }
            Status::Suspended => None,
            Status::Terminating(_) => {
                Some(Progress { retries: vec![Attempt::first(Kind::Terminated, 0)], ..Progress::default() })
            }
        }
    }

    /// This subscription in a new generation, which forgets all that was pending. `last` is what the old one stored.
    pub(crate) fn restarted(&self, status: Status, start: Position, last: Option<&Progress>) -> Arc<Self> {
        let mut new = Self { generation: rand::random(), revision: rand::random(), status, start, ..self.clone() };
        if self.status == Status::Active {
            new.pause.misses = last.and_then(|last| last.misses);
        }
        Arc::new(new)
    }
}
