//! Keeps listeners. They have no actor: a listener is a stored record, so any router of a cluster serves any of them.
//!
//! A client holds its listener through one open request, which tells it when to look. It takes and settles events
//! with others.

mod hold;
mod holds;
mod records;
mod take;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::hold::{Claim, Hold, Opened, Signal, Terms};
pub(super) use self::holds::Holds;
pub use self::records::tag;
pub use self::take::{Settlement, Taken};
use super::background::change_all;
use super::commands::{Command, Reply};
use super::endings::remove_where;
use super::streams::Streams;
use crate::model::cursor::Position;
use crate::model::listener::{FormerListener, Listener, SetAside, operators};
use crate::model::login::Login;
use crate::model::refusal::Refusal;
use crate::model::selector::Selector;
use crate::model::subscription::Switch;
use crate::model::time::Moment;
use crate::store::{Directory, StoreError, StoreResult};

/// How long a temporary listener waits for its client to come back.
const TEMPORARY_LIFETIME: Duration = Duration::from_secs(3600);
/// How often in its lifetime a listener that is held is marked as used.
const TOUCHES: u32 = 8;
const SWEPT_AT_ONCE: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum ListenerError {
    #[error("The listener has ended: it was deleted, or went unused for the retention time.")]
    Gone,
    #[error("Another client holds this listener.")]
    HeldByOther,
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl From<StoreError> for ListenerError {
    fn from(error: StoreError) -> Self {
        Self::Refused(error.into())
    }
}

pub struct Listeners {
    pub(super) streams: Arc<Streams>,
    pub(super) holds: Arc<Holds>,
    pub(super) started: Instant,
}

impl Listeners {
    fn directory(&self) -> &Directory {
        &self.streams.shared.directory
    }

    async fn get(&self, id: &str) -> Result<Listener, ListenerError> {
        self.directory().get(id).await?.ok_or(ListenerError::Gone)
    }

    /// Its selectors under its login and the catalog as they are now, or why it has to wait.
    pub async fn selectors(&self, listener: &Listener) -> Result<Vec<Selector>, Refusal> {
        let catalog = self.streams.catalogs.for_selectors.load_full();
        let owner = match &listener.login {
            Some(login) => self.directory().login(login).await?.ok_or(Refusal::Revoked)?,
            None => operators(&listener.workspace, &catalog),
        };
        listener.selectors(&catalog, &owner)
    }

    /// Those of these listeners that a client holds, on any router.
    pub async fn held(&self, ids: Vec<String>) -> StoreResult<Vec<String>> {
        let replies = self.streams.commands.ask_all(Command::HeldListeners(ids)).await?;
        Ok(replies.into_iter().flat_map(|reply| if let Reply::Listeners(ids) = reply { ids } else { vec![] }).collect())
    }

    /// Has the listener's client take these events again, ahead of its others. They lie behind its place.
    pub async fn redeliver(&self, id: &str, positions: &[Position]) -> StoreResult<()> {
        let queue = async |position: &Position| {
            let new = SetAside::new(id, *position);
            let queued = |old: Option<SetAside>| Some(SetAside { is_queued: true, ..old.unwrap_or(new.clone()) });
            self.directory().update(&new.id, queued).await
        };
        change_all(positions.iter().map(queue)).await?;
        self.nudge(id).await
    }

    pub async fn switch(&self, id: &str, switch: Switch) -> StoreResult<()> {
        let head = self.streams.shared.reader.log.bounds().await?.head;
        let change = |mut listener: Listener| {
            listener.pause.is_on = switch == Switch::Pause;
            if switch == Switch::SkipBacklog && listener.place < head {
                listener.pause.skip(listener.place + 1..=head);
                listener.place = head;
                listener.failure = None;
            }
            listener
        };
        self.directory().update(id, |old| old.map(change)).await?;
        self.nudge(id).await
    }

    /// `reason` is a sentence for the traces of its events.
    pub async fn remove(&self, id: &str, reason: &str) -> StoreResult<()> {
        /// With the longest reasons, about 200 KiB.
        const KEPT_GIVEN_UP: usize = 200;
        let removed = self.directory().remove::<Listener>(id).await?;
        let set_aside: Vec<SetAside> = self.directory().all(&[tag::listener(id)]).await?;
        if let Some(mut listener) = removed {
            self.nudge(id).await?;
            let (end, at) = (self.streams.shared.reader.log.bounds().await?.head, Moment::now());
            let (older, kept) = set_aside.split_at(set_aside.len().saturating_sub(KEPT_GIVEN_UP));
            // Of the events before those nothing is kept, or a trace would take them for delivered.
            let known_after = older.last().map_or(0, |last| last.position);
            listener.interests.iter_mut().for_each(|interest| interest.since = interest.since.max(known_after));
            let key = format!("{:016x}{id}", !at.0);
            let former = FormerListener { key, listener, set_aside: kept.into(), end, at, reason: reason.into() };
            if !former.listener.is_temporary {
                self.directory().put(&former).await?;
            }
        }
        self.forget(set_aside).await
    }

    pub(super) async fn remove_all_of(&self, login: &str) -> StoreResult<()> {
        let listeners = self.directory().all::<Listener>(&[tag::owner(login)]).await?;
        change_all(listeners.iter().map(|listener| self.remove(&listener.id, "Its login was revoked."))).await
    }

    async fn forget(&self, events: Vec<SetAside>) -> StoreResult<()> {
        change_all(events.iter().map(|event| self.directory().remove::<SetAside>(&event.id))).await
    }

    async fn nudge(&self, id: &str) -> StoreResult<()> {
        self.streams.commands.ask_all(Command::Nudge { listener: id.into() }).await.map(drop)
    }

    /// How long a listener lasts unused.
    fn lifetime(&self, is_temporary: bool) -> Duration {
        let retention = self.streams.shared.settings.retention;
        if is_temporary { retention.min(TEMPORARY_LIFETIME) } else { retention }
    }

    pub(super) fn sweep_period(&self) -> Duration {
        (self.lifetime(true) / TOUCHES).max(Duration::from_secs(1))
    }

    /// Ends the listeners that went unused, and forgets the events set aside that have left the log.
    pub(super) async fn sweep(&self) -> StoreResult<()> {
        // Clients get the time to come back to a router that was away.
        if self.started.elapsed() < self.sweep_period() {
            return Ok(());
        }
        let mut after = String::new();
        while let listeners @ [.., last] = &self.directory().list::<Listener>(&[], &after, SWEPT_AT_ONCE).await?[..] {
            let is_unused = |listener: &&Listener| {
                let lifetime = self.lifetime(listener.is_temporary);
                Moment::now().since(listener.used_at) > lifetime.saturating_add(lifetime / TOUCHES)
            };
            let unused: Vec<_> = listeners.iter().filter(is_unused).map(|listener| listener.id.clone()).collect();
            if !unused.is_empty() {
                let held = self.held(unused.clone()).await?;
                let end = |id| {
                    tracing::info!(listener = id, "a listener ends, because it has gone unused");
                    self.remove(id, "It went unused for the retention time.")
                };
                change_all(unused.iter().filter(|id| !held.contains(id)).map(String::as_str).map(end)).await?;
            }
            after = last.id.clone();
        }
        let trimmed = self.streams.shared.reader.log.bounds().await?.trimmed;
        remove_where(self.directory(), |_, event: &SetAside| event.position <= trimmed).await
    }

    /// The selectors of one request, whose token may reach less far than the stored login.
    fn selectors_for(&self, listener: &Listener, owner: &Login) -> Result<Vec<Selector>, Refusal> {
        listener.selectors(&self.streams.catalogs.for_selectors.load(), owner)
    }
}
