//! Keeps a listener held, through restarts of the router and while its events are being worked on.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::client::Refused;
use super::listener::{Batch, Connection, Listener, Opened, is_final};

const HELD_BY_OTHER: u16 = 409;
const FAILURES_UNTOLD: u32 = 3;
const WAITING: &str = "Events wait in the router until this is mended";

/// Tells a person of trouble, and of its end.
pub type Tell = fn(&str);

pub struct Hold {
    pub listener: Listener,
    state: Rc<State>,
    tell: Tell,
    /// Of requests in a row.
    failures: Cell<u32>,
    /// Until the budget allows more.
    timer: Cell<Option<AbortOnDropHandle<()>>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct State {
    is_held: Cell<bool>,
    may_have_events: Cell<bool>,
    /// The status of the latest answer to a request for the hold, if that was refused.
    refused_with: Cell<Option<u16>>,
    /// Why it is over for good.
    end: RefCell<Option<Refused>>,
    changed: Rc<Notify>,
}

impl State {
    fn look_again(&self) {
        self.may_have_events.set(true);
        self.changed.notify_one();
    }
}

/// The time is spread, so that the clients of a router that has restarted do not all come at once.
pub async fn wait_to_retry() {
    tokio::time::sleep(Duration::from_millis(rand::random_range(250..1000))).await;
}

impl Hold {
    /// Makes or changes the listener, waiting for as long as another client holds it.
    pub async fn open(listener: Listener, mut terms: Value, changed: Rc<Notify>, tell: Tell) -> Result<(Self, Opened)> {
        let mut refusals = 0;
        loop {
            match listener.connect(terms.clone()).await {
                Ok((connection, opened)) => return Ok((Self::keep(listener, Some(connection), changed, tell), opened)),
                Err(error) if Refused::status_of(&error) == Some(HELD_BY_OTHER) => {
                    refusals += 1;
                    // The first may come of two that have started at once, of which neither has made the listener.
                    if refusals == 2 {
                        tell(&format!("Another client holds the listener {}; waiting for it to stop.", listener.name));
                        terms["standby"] = true.into();
                    }
                }
                Err(error) if refusals == 0 || is_final(&error) => return Err(error),
                Err(_) => {}
            }
            wait_to_retry().await;
        }
    }

    /// Holds a listener that exists. `changed` is notified whenever `look` may have something new.
    pub fn keep(listener: Listener, connection: Option<Connection>, changed: Rc<Notify>, tell: Tell) -> Self {
        let state = Rc::new(State { changed, ..State::default() });
        let task = actix_web::rt::spawn(stay_connected(listener.clone(), connection, state.clone(), tell));
        Self { listener, state, tell, failures: 0.into(), timer: None.into(), _task: AbortOnDropHandle::new(task) }
    }

    /// Adds the events that have come to `batch`, without waiting for any. An error is final.
    pub async fn look(&self, batch: &mut Batch, limit: usize) -> Result<()> {
        if !self.is_held()? || batch.is_full(limit) || !self.state.may_have_events.take() {
            return Ok(());
        }
        match self.listener.take(batch, limit).await {
            Err(error) if is_final(&error) => return Err(error),
            Err(error) => {
                self.back_off(&error).await;
                self.look_again();
            }
            Ok(retry_after) => {
                self.failures.set(0);
                let state = self.state.clone();
                let later = |delay| async move {
                    tokio::time::sleep(delay).await;
                    state.look_again();
                };
                self.timer.set(retry_after.map(|delay| AbortOnDropHandle::new(actix_web::rt::spawn(later(delay)))));
            }
        }
        Ok(())
    }

    /// Waits before a request is made again, and tells of a failure that lasts although the listener is held.
    pub async fn back_off(&self, error: &anyhow::Error) {
        self.failures.set(self.failures.get() + u32::from(self.state.is_held.get()));
        if self.failures.get() == FAILURES_UNTOLD {
            self.failures.set(FAILURES_UNTOLD + 1);
            (self.tell)(&format!("{WAITING}: {error:#}"));
        }
        wait_to_retry().await;
    }

    /// Whether its login or the catalog does not allow it just now.
    pub fn is_suspended(&self) -> bool {
        !self.state.is_held.get() && matches!(self.state.refused_with.get(), Some(403 | 422))
    }

    /// For when a batch is settled or dropped.
    pub fn look_again(&self) {
        self.state.look_again();
    }

    /// An error is final.
    pub fn is_held(&self) -> Result<bool> {
        self.state.end.borrow().clone().map_or(Ok(self.state.is_held.get()), |refused| Err(refused.into()))
    }

    /// Whether a batch that has waited is still next. It may have been paused or skipped, or handled by another client.
    pub async fn is_next(&self, batch: &Batch) -> bool {
        let (mut next, first) = (Batch::default(), |batch: &Batch| {
            batch.events.first().map(|event| (event.name.clone(), event.id.clone()))
        });
        let listener = Listener { wants_payloads: false, ..self.listener.clone() };
        listener.take(&mut next, 1).await.is_ok() && first(&next) == first(batch)
    }

    pub async fn changed(&self) {
        self.state.changed.notified().await;
    }
}

async fn stay_connected(listener: Listener, mut connection: Option<Connection>, state: Rc<State>, tell: Tell) {
    let (mut is_standby, mut trouble) = (false, None);
    loop {
        if let Some(mut connection) = connection.take() {
            state.is_held.set(true);
            while connection.next().await.is_some() {
                state.look_again();
            }
            state.is_held.set(false);
            wait_to_retry().await;
        }
        let error = match listener.connect(json!({ "standby": is_standby })).await {
            Ok((new, _)) => {
                if trouble.take().is_some() {
                    tell("Listening again.");
                }
                is_standby = false;
                state.refused_with.set(None);
                connection = Some(new);
                continue;
            }
            Err(error) => error,
        };
        let status = Refused::status_of(&error);
        state.refused_with.set(status);
        if is_final(&error) {
            state.end.replace(error.downcast().ok());
            return state.changed.notify_one();
        } else if status == Some(HELD_BY_OTHER) {
            is_standby = true;
        }
        if trouble.replace(status) != Some(status) {
            tell(&format!("{WAITING}: {error:#}"));
        }
        wait_to_retry().await;
    }
}
