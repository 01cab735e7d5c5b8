//! The open request by which one client holds a listener, and learns when there are events to take.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::holds::Holder;
use super::{ListenerError, Listeners, TOUCHES, tag};
use crate::model::cursor::Cursor;
use crate::model::json::canonical;
use crate::model::listener::{Interest, Listener, login_id};
use crate::model::login::Login;
use crate::model::refusal::Refusal;
use crate::model::time::Moment;
use crate::reader::Resume;
use crate::registry::Watching;
use crate::router::{Command, Reply, StreamSlot};
use crate::store::Record;

/// After a start, the client that held a listener gets this long to come back, ahead of those that wait for it.
const HEAD_START: Duration = Duration::from_secs(3);

pub struct Claim {
    pub name: String,
    pub client: String,
    /// Whether this client has been told that another holds the listener.
    pub is_standby: bool,
    /// Makes the listener, or changes it. Without them it has to exist.
    pub terms: Option<Terms>,
}

pub struct Terms {
    /// Names and patterns.
    pub types: Vec<String>,
    pub arguments: Value,
    pub is_temporary: bool,
    /// Where a new listener begins, if its types have replay.
    pub cursor: Option<Cursor>,
}

pub struct Opened {
    pub listener: Listener,
    pub is_new: bool,
    /// Whether events after the given cursor were skipped.
    pub truncated: bool,
}

pub enum Signal {
    /// There may be events to take.
    Look,
    Heartbeat,
}

pub struct Hold {
    listeners: Arc<Listeners>,
    id: String,
    holder: Arc<Holder>,
    slot: StreamSlot,
    watching: Vec<Watching>,
    touch_at: Instant,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.listeners.holds.remove(&self.id, self.holder.number);
    }
}

impl Listeners {
    /// The hold is entered before the other routers are asked, so that two which ask at once cannot both get it.
    pub async fn hold(self: &Arc<Self>, owner: &Login, claim: Claim) -> Result<(Hold, Opened), ListenerError> {
        let Claim { name, client, is_standby, terms } = claim;
        if is_standby && self.started.elapsed() < HEAD_START {
            return Err(ListenerError::HeldByOther);
        }
        let (id, catalog) = (Listener::id_of(owner, &name), self.streams.catalogs.for_selectors.load_full());
        let old = self.directory().get::<Listener>(&id).await?;
        let interests = match (&terms, &old) {
            (Some(terms), _) => Interest::resolve(&catalog, owner, &terms.types, &terms.arguments)?,
            (None, Some(old)) => self.selectors_for(old, owner).map(|_| old.interests.clone())?,
            (None, None) => return Err(ListenerError::Gone),
        };
        let types: Vec<_> = interests.iter().map(|interest| interest.name.as_str()).collect();
        let slot = self.streams.reserve(owner, Some(&types.join(",")), canonical(&interests[0].arguments)).await?;
        let (number, stream) = (rand::random(), slot.info.clone());
        let holder = Arc::new(Holder { number, client: client.clone(), stream, replaced: Default::default() });
        self.holds.add(&id, holder.clone());
        let hold = Hold {
            listeners: self.clone(),
            id: id.clone(),
            holder,
            slot,
            watching: Vec::new(),
            touch_at: Instant::now(),
        };
        let others = self.streams.commands.ask_all(Command::Claim { listener: id, client, number }).await?;
        if others.iter().any(|reply| matches!(reply, Reply::Count(1..))) {
            return Err(ListenerError::HeldByOther);
        }
        let opened = match (old, terms) {
            (None, Some(terms)) => self.create(owner, name, interests, &terms).await?,
            _ => Opened { listener: self.change(&hold.id, interests).await?, is_new: false, truncated: false },
        };
        Ok((hold, opened))
    }

    async fn create(
        &self,
        owner: &Login,
        name: String,
        interests: Vec<Interest>,
        terms: &Terms,
    ) -> Result<Opened, Refusal> {
        let shared = &self.streams.shared;
        let max = shared.settings.streams_per_login;
        if shared.state.documents(Listener::KIND, &[tag::owner(&owner.id)], "", max as usize).await?.len() as u64 >= max
        {
            return Err(Refusal::Exhausted { limit: "listeners", max });
        }
        let mut listener = Listener {
            id: Listener::id_of(owner, &name),
            name,
            workspace: owner.workspace.clone(),
            login: login_id(owner),
            interests,
            is_temporary: terms.is_temporary,
            start: 0,
            place: 0,
            created_at: Moment::now(),
            used_at: Moment::now(),
            failure: None,
        };
        let selectors = self.selectors_for(&listener, owner)?;
        let strictest = selectors.iter().find(|selector| !selector.kind.replay).unwrap_or(&selectors[0]);
        let start = shared.reader.start(strictest, Resume { cursor: terms.cursor, max_age: None }).await?;
        listener.start = start.position;
        listener.place = start.position;
        self.directory().put(&listener).await?;
        Ok(Opened { listener, is_new: true, truncated: start.truncated })
    }

    /// A listener keeps its place when its interests change.
    async fn change(&self, id: &str, interests: Vec<Interest>) -> Result<Listener, ListenerError> {
        let change = |old: Listener| match old.interests == interests {
            true => old,
            false => Listener { interests: interests.clone(), start: old.place, failure: None, ..old },
        };
        self.directory().update(id, |old| old.map(change)).await?.ok_or(ListenerError::Gone)
    }
}

impl Hold {
    /// `None` ends the request. The client then connects again, and is told why if it may not.
    pub async fn next(&mut self, heartbeat: Duration) -> Option<Signal> {
        let (streams, info) = (&self.listeners.streams, &self.slot.info);
        let signal = tokio::select! {
            () = info.wake.notified() => Signal::Look,
            () = tokio::time::sleep_until(self.touch_at.min(Instant::now() + heartbeat)) => Signal::Heartbeat,
            () = self.holder.replaced.cancelled() => return None,
            () = streams.closing.cancelled() => return None,
        };
        // The other routers no longer ask one whose lease has lapsed, and would let a second client in.
        if streams.shared.ownership.has_lapsed() {
            return None;
        }
        let must_recheck = info.must_recheck.swap(false, SeqCst);
        if must_recheck || self.touch_at <= Instant::now() {
            Box::pin(self.recheck()).await.ok()?;
        }
        Some(if must_recheck { Signal::Look } else { signal })
    }

    async fn recheck(&mut self) -> Result<(), ListenerError> {
        let (listeners, info) = (&self.listeners, &self.slot.info);
        let listener = listeners.get(&self.id).await?;
        let selectors = listeners.selectors(&listener).await?;
        let mut watching = Vec::with_capacity(selectors.len());
        for selector in &selectors {
            watching.push(listeners.streams.watch(selector, info).await?);
        }
        self.watching = watching;
        info.position.store(listener.place, SeqCst);

        let period = listeners.lifetime(listener.is_temporary) / TOUCHES;
        let mut wait = period.saturating_sub(Moment::now().since(listener.used_at));
        if wait.is_zero() {
            listeners.touch(&listener, &selectors).await?;
            wait = period;
        }
        self.touch_at = Instant::now() + wait;
        Ok(())
    }
}
