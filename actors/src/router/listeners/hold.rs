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
use crate::model::key;
use crate::model::listener::{Interest, Listener, login_id, stands_for};
use crate::model::login::Login;
use crate::model::refusal::Refusal;
use crate::model::time::Moment;
use crate::registry::Watching;
use crate::router::{Command, Reply, StreamSlot};
use crate::store::{Order, Record};

/// After a start, the client that held a listener gets this long to come back, ahead of those that wait for it.
const HEAD_START: Duration = Duration::from_secs(3);

pub struct Claim {
    pub name: String,
    pub client: String,
    /// Whether this client waits for another that holds the listener. It then makes none.
    pub is_standby: bool,
    /// Makes the listener, or changes it. Without them it has to exist.
    pub terms: Option<Terms>,
}

pub struct Terms {
    /// Names and patterns.
    pub types: Vec<String>,
    pub arguments: Value,
    pub is_temporary: bool,
    /// Where a new listener begins, for those of its types that have replay.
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
        let interests = match (&old, &terms) {
            (Some(old), _) => {
                let interests = self.interests_of(old, owner, terms.as_ref()).await;
                // A listener that is suspended is still in use while its client keeps asking.
                if interests.is_err() && self.touch_is_due_in(old).is_zero() {
                    self.directory()
                        .update(&id, |old| old.map(|old| Listener { used_at: Moment::now(), ..old }))
                        .await?;
                }
                interests?
            }
            (None, Some(terms)) if !is_standby => Interest::resolve(&catalog, owner, &terms.types, &terms.arguments)?,
            (None, _) => return Err(ListenerError::Gone),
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

    /// The interests that a listener is to have, or why it is suspended.
    async fn interests_of(
        &self,
        old: &Listener,
        owner: &Login,
        terms: Option<&Terms>,
    ) -> Result<Vec<Interest>, Refusal> {
        let Some(terms) = terms else { return self.selectors_for(old, owner).map(|_| old.interests.clone()) };
        let (catalog, log) = (self.streams.catalogs.for_selectors.load_full(), &self.streams.shared.reader.log);
        // A pattern leaves out a type that cannot be read just now, which must not cost the events that wait.
        for Interest { name, .. } in &old.interests {
            let Err(refusal) = catalog.get(name).and_then(|kind| owner.view(kind)) else { continue };
            let (keys, ahead) = ([key::of_type(&old.workspace, name)], old.place + 1..=log.bounds().await?.head);
            if terms.types.iter().any(|pattern| stands_for(pattern, name))
                && !log.search(&keys, ahead, Order::OldestFirst, 1).await?.is_empty()
            {
                return Err(Refusal::Invalid(format!(
                    "Events of {name} may wait for this listener. {refusal} To drop them, name its other types one by one."
                )));
            }
        }
        Interest::resolve(&catalog, owner, &terms.types, &terms.arguments)
    }

    fn touch_is_due_in(&self, listener: &Listener) -> Duration {
        (self.lifetime(listener.is_temporary) / TOUCHES).saturating_sub(Moment::now().since(listener.used_at))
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
        let catalog = self.streams.catalogs.for_selectors.load_full();
        let start = shared.reader.start_at(terms.cursor).await?;
        let listener = Listener {
            id: Listener::id_of(owner, &name),
            name,
            workspace: owner.workspace.clone(),
            login: login_id(owner),
            interests: Vec::new(),
            is_temporary: terms.is_temporary,
            changed_at: start.position,
            place: start.position,
            created_at: Moment::now(),
            used_at: Moment::now(),
            failure: None,
            pause: Default::default(),
            budget: Default::default(),
        };
        let listener = listener.with_interests(interests, &catalog, start.head);
        self.directory().put(&listener).await?;
        Ok(Opened { listener, is_new: true, truncated: start.truncated })
    }

    async fn change(&self, id: &str, interests: Vec<Interest>) -> Result<Listener, ListenerError> {
        let catalog = self.streams.catalogs.for_selectors.load_full();
        let head = self.streams.shared.reader.log.bounds().await?.head;
        let change = |old: Listener| old.with_interests(interests.clone(), &catalog, head);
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

        let mut wait = listeners.touch_is_due_in(&listener);
        if wait.is_zero() {
            listeners.touch(&listener, &selectors).await?;
            wait = listeners.lifetime(listener.is_temporary) / TOUCHES;
        }
        self.touch_at = Instant::now() + wait;
        Ok(())
    }
}
