//! The stretches of delivery that are over: whose each was, what it took, and why it ended.
//! One record is written for each, and kept for as long as its events are.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::background::change_all;
use crate::model::cursor::Position;
use crate::model::error::Chain;
use crate::model::event::Event;
use crate::model::listener::FormerListener;
use crate::model::login::FormerLogin;
use crate::model::progress::{Kind, Progress};
use crate::model::subscription::{Status, SubscriptionId, tag};
use crate::model::time::Moment;
use crate::shared::Shared;
use crate::store::{Directory, Record, Saved, StoreResult};

/// Bounds what clients that subscribe and unsubscribe without end can make the router store.
const KEPT: usize = 200_000;
const READ_AT_ONCE: usize = 1000;

/// The end of one generation of a subscription.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ending {
    /// Sorts the newest first.
    pub key: String,
    pub id: SubscriptionId,
    pub workspace: String,
    pub login: String,
    pub client: Option<String>,
    pub name: String,
    pub arguments: String,
    /// Of its callback. The rest of that address can be a secret.
    pub origin: String,
    /// It took the events after `start` and through `end`, and had settled those through `settled`.
    pub start: Position,
    pub settled: Position,
    pub end: Position,
    pub at: Moment,
    /// False where the subscription stayed: it was suspended, or its backlog was skipped.
    pub is_final: bool,
    /// A word for programs, then a sentence for people.
    pub reason: (String, String),
}

impl Record for Ending {
    const KIND: &str = "ending";

    fn id(&self) -> &str {
        &self.key
    }

    fn tags(&self) -> Vec<String> {
        let own = [tag::workspace(&self.workspace), tag::name(&self.name), Self::tag_of(self.id)];
        own.into_iter().chain(self.is_final.then(|| Self::FINAL.into())).collect()
    }
}

impl Ending {
    pub const FINAL: &str = "final";
    pub const SKIPPED: &str = "skipped";

    pub fn tag_of(id: SubscriptionId) -> String {
        format!("subscription:{id}")
    }

    /// Whether the event came while it took events, whatever its filters say.
    pub fn spans(&self, event: &Event) -> bool {
        (self.start + 1..=self.end).contains(&event.position) && event.accepted_at <= self.at
    }
}

/// `saved` is the generation as it was last stored. The change itself is made, so a failure here is only logged.
pub async fn note(shared: &Shared, saved: &Saved, is_final: bool, reason: &str, detail: String) {
    let record = &saved.subscription;
    tracing::debug!(subscription = %record.id, reason, "delivery ended");
    let Progress { waiting, retries, .. } = Progress::resume(saved.progress.clone(), record.start, saved.routed);
    let retried = retries.iter().filter(|attempt| attempt.kind == Kind::Event).map(|attempt| attempt.position - 1);
    let store = async {
        let (head, at) = (shared.reader.log.bounds().await?.head, Moment::now().min(record.lease_end));
        let ending = Ending {
            key: format!("{:016x}{:016x}", !at.0, record.generation),
            id: record.id,
            workspace: record.workspace.to_string(),
            login: record.login.to_string(),
            client: record.client.as_ref().map(|client| client.name.clone()),
            name: record.name.to_string(),
            arguments: record.arguments.to_string(),
            origin: record.url.origin().into(),
            start: record.start,
            settled: retried.fold(waiting.after.unwrap_or(waiting.through), Position::min),
            end: if record.status == Status::Active { head } else { record.start },
            at,
            is_final,
            reason: (reason.into(), detail),
        };
        shared.directory.put(&ending).await
    };
    if let Err(error) = store.await {
        tracing::warn!(subscription = %record.id, reason, error = %Chain(&error), "why it ended could not be stored");
    }
}

pub async fn note_lapse(shared: &Shared, saved: &Saved) {
    let detail = format!("Its lease ended at {} without a renewal.", saved.subscription.lease_end);
    note(shared, saved, true, "lease_ended", detail).await;
}

pub fn sweep_period(shared: &Shared) -> Duration {
    (shared.settings.retention / 10).clamp(Duration::from_secs(1), Duration::from_secs(600))
}

/// A subscription can outlast its login by a lease, and so the login's name is kept that much longer.
pub async fn sweep(shared: &Shared) -> StoreResult<()> {
    let (directory, settings, now) = (&shared.directory, &shared.settings, Moment::now());
    remove_where(directory, |index, ending: &Ending| index >= KEPT || now.since(ending.at) > settings.retention)
        .await?;
    remove_where(directory, |index, former: &FormerListener| {
        index >= KEPT / 10 || now.since(former.at) > settings.retention
    })
    .await?;
    let longer = settings.retention.saturating_add(settings.longest_lease);
    remove_where(directory, |_, login: &FormerLogin| now.since(login.at) > longer).await
}

/// `is_over` gets each record with how many came before it.
pub async fn remove_where<R: Record>(directory: &Directory, is_over: impl Fn(usize, &R) -> bool) -> StoreResult<()> {
    let (mut after, mut seen) = (String::new(), 0);
    while let records @ [.., last] = &directory.list::<R>(&[], &after, READ_AT_ONCE).await?[..] {
        let over = (seen..).zip(records).filter(|(index, record)| is_over(*index, record));
        change_all(over.map(|(_, record)| directory.remove::<R>(record.id()))).await?;
        (after, seen) = (last.id().into(), seen + records.len());
        tokio::task::yield_now().await;
    }
    Ok(())
}
