//! Holds the listeners of one conversation, and makes a notice whenever one is due.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use rookery_actors::model::listener::Outcome;
use rookery_actors::model::time::Moment;
use tokio::sync::Notify;

use super::connection::Connection;
use super::conversation::{Conversation, Sent, SentPart, State, WaiterId, Watch};
use super::notice::{End, Notice, Part, due_at};
use crate::agent::Client;
use crate::agent::hold::{Hold, wait_to_retry};
use crate::agent::listener::{BATCH_EVENTS, Batch, is_final};

/// How often the conversation's file is read for changes. Events do not wait for this.
const TICK: Duration = Duration::from_millis(250);

pub struct Waiter {
    connection: Connection,
    conversation: Conversation,
    client: Client,
    id: WaiterId,
    /// By watch.
    gathered: HashMap<String, Gathered>,
    changed: Rc<Notify>,
    /// When the news that no notice has told yet began, and when its latest came.
    news: Option<(Moment, Moment)>,
}

struct Gathered {
    hold: Hold,
    batch: Batch,
    end: Option<End>,
    /// Whether the agent is still to be told that the watch is suspended.
    is_newly_suspended: bool,
}

impl Gathered {
    fn has_news(&self) -> bool {
        !self.batch.is_empty() || self.end.is_some() || self.is_newly_suspended
    }

    /// Returns whether there is anything new.
    async fn look(&mut self, watch: &Watch, now: Moment) -> bool {
        let before = (self.batch.events.len(), self.batch.truncated, self.end, self.is_newly_suspended);
        self.is_newly_suspended = self.hold.is_suspended() && !watch.is_suspended && watch.may_wake_at() <= now;
        match self.end {
            // It was renewed meanwhile.
            Some(End::Expired) if now < watch.expires_at => self.end = None,
            Some(_) => {}
            None if now >= watch.expires_at => {
                let taken = self.hold.listener.take(&mut self.batch, BATCH_EVENTS).await;
                self.batch.truncated |= match taken {
                    Ok(budget_returns_in) => budget_returns_in.is_some() || self.batch.is_full(BATCH_EVENTS),
                    Err(error) => !is_final(&error),
                };
                self.end = Some(End::Expired);
            }
            None => {
                let limit = if watch.may_wake_at() <= now { BATCH_EVENTS } else { 0 };
                self.end = self.hold.look(&mut self.batch, limit).await.err().map(|_| End::Removed);
            }
        }
        before != (self.batch.events.len(), self.batch.truncated, self.end, self.is_newly_suspended)
    }
}

impl Waiter {
    /// Takes the place of the earlier waiter of the agent's process, which then stops. Those of others stand by.
    pub fn new(connection: &Connection, conversation: Conversation, agent: u32) -> Result<Self> {
        let id = WaiterId { agent, own: std::process::id() };
        conversation.update(|state| {
            state.waiters.retain(|waiter| waiter.agent != agent && waiter.runs());
            state.waiters.extend((state.left_by != Some(agent)).then_some(id));
        })?;
        let (client, connection) = (connection.client()?, connection.clone());
        Ok(Self { connection, conversation, client, id, gathered: HashMap::new(), changed: Rc::default(), news: None })
    }

    /// `None` once there is no watch, or this waiter is replaced. The events of a notice come again unless its `Sent`
    /// is marked as received.
    pub async fn next(&mut self) -> Result<Option<Notice>> {
        loop {
            let state = self.conversation.read()?;
            if !state.waiters.contains(&self.id) {
                return Ok(None);
            } else if state.active_waiter() != Some(self.id) {
                self.gathered.clear();
                tokio::time::sleep(TICK).await;
                continue;
            }
            self.follow_connection()?;
            self.hold_all(&state);
            match &state.sent {
                Some(sent) if sent.is_received || sent.lost_at.is_some_and(|at| at <= Moment::now()) => {
                    self.finish(sent).await?;
                    continue;
                }
                Some(_) => {}
                None if self.gather(&state).await => {
                    if let Some(notice) = self.make_notice()? {
                        return Ok(Some(notice));
                    }
                }
                None => {}
            }
            let _ = tokio::time::timeout(TICK, self.changed.notified()).await;
        }
    }

    /// `rookery connect` may have run again, with another address or key.
    fn follow_connection(&mut self) -> Result<()> {
        let is_other = |new: &Connection| (&new.url, &new.key) != (&self.connection.url, &self.connection.key);
        if let Some(new) = Connection::load(&self.connection.folder)?.filter(is_other) {
            self.client = new.client()?;
            self.connection = new;
            self.gathered.clear();
        }
        Ok(())
    }

    fn hold_all(&mut self, state: &State) {
        self.gathered.retain(|id, _| state.watches.iter().any(|watch| watch.id == *id));
        for watch in &state.watches {
            self.gathered.entry(watch.id.clone()).or_insert_with(|| {
                let listener = self.conversation.listener(&self.client, &watch.id);
                let hold = Hold::keep(listener, None, self.changed.clone(), |_| {});
                Gathered { hold, batch: Batch::default(), end: None, is_newly_suspended: false }
            });
        }
    }

    /// Returns whether a notice is due.
    async fn gather(&mut self, state: &State) -> bool {
        for watch in &state.watches {
            let now = Moment::now();
            if let Some(gathered) = self.gathered.get_mut(&watch.id)
                && gathered.look(watch, now).await
            {
                self.news = Some((self.news.map_or(now, |(first, _)| first), now));
            }
        }
        self.news.is_some_and(|(first, latest)| due_at(state.woken_at, first, latest) <= Moment::now())
    }

    /// This happens under the file's lock, so neither a waiter that was replaced nor a watch that has ended can wake.
    fn make_notice(&mut self) -> Result<Option<Notice>> {
        let now = Moment::now();
        self.news = None;
        self.conversation.update(|state| {
            let (mut parts, is_active) = (Vec::new(), state.active_waiter() == Some(self.id));
            for watch in state.watches.iter_mut().filter(|_| is_active) {
                if let Some(gathered) = self.gathered.get_mut(&watch.id).filter(|gathered| gathered.has_news()) {
                    watch.count_wake(now);
                    watch.is_suspended = std::mem::take(&mut gathered.is_newly_suspended);
                    let (batch, end) = (std::mem::take(&mut gathered.batch), gathered.end.take());
                    parts.push(Part { watch: watch.clone(), batch, end });
                }
            }
            if parts.is_empty() {
                return None;
            }
            let notice = Notice::new(&parts, now);
            let sent = |Part { watch, batch, end }| SentPart {
                watch: watch.id,
                receipt: batch.receipt,
                ends: end.map(|_| watch.expires_at),
            };
            let parts = parts.into_iter().map(sent).collect();
            state.sent = Some(Sent { mark: notice.mark.clone(), is_received: false, lost_at: None, parts });
            state.woken_at = now;
            Some(notice)
        })
    }

    /// Settles the events of a notice that was received, or has those of a lost one taken again.
    async fn finish(&mut self, sent: &Sent) -> Result<()> {
        if sent.is_received {
            for part in &sent.parts {
                let listener = self.conversation.listener(&self.client, &part.watch);
                let settled = listener.settle(&part.receipt, Outcome::Delivered, "").await;
                if part.ends.is_none() && settled.is_err_and(|error| !is_final(&error)) {
                    wait_to_retry().await;
                    return Ok(());
                }
            }
            let is_over = |watch: &Watch| {
                sent.parts.iter().any(|part| part.watch == watch.id && part.ends == Some(watch.expires_at))
            };
            self.conversation.end_watches(&self.client, is_over).await?;
        }
        for part in &sent.parts {
            if part.ends.is_some() {
                self.gathered.remove(&part.watch);
            }
        }
        self.gathered.values().for_each(|gathered| gathered.hold.look_again());
        self.conversation.update(|state| _ = state.sent.take_if(|stored| stored == sent))
    }
}
