//! The plain commands by which a request reaches a subscription's actor, on this router or another.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::{Ended, Notice, Router};
use crate::model::cursor::Position;
use crate::model::subscription::SubscriptionId;
use crate::registry::Matching;
use crate::store::{StoreError, StoreResult};
use crate::subscription::{Mail, Report};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Brings the actor in line with the stored record, the login and the catalog.
    Refresh(SubscriptionId),
    /// Asks for the actor's state, with up to this many of its retries.
    Inspect(SubscriptionId, usize),
    RetryNow(SubscriptionId),
    Redeliver(SubscriptionId, Vec<Position>),
    /// To every router: this login's streams have to check their access.
    Recheck {
        login: String,
    },
    /// To every router: how many streams this login has open.
    Streams {
        login: String,
    },
    /// To every router: up to this many subscriptions that the event at this position was routed to.
    Matching(Position, usize),
    /// To every router: up to `limit` subscriptions that have lately ended, or just the one.
    Ended {
        id: Option<SubscriptionId>,
        workspace: Option<String>,
        limit: usize,
    },
    /// To every router: what it has lately refused or ignored.
    Notices,
    /// To every router: the attempts that have gathered go to the history now.
    WriteHistory,
    /// To every router: events may now have a layout that is not in its own catalog.
    LearnLayouts,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The subscription's partition does not run on the router that was asked.
    NotHere,
    /// There is no such actor, or nothing to say.
    Nothing,
    Actor(Inspection),
    Count(usize),
    Ids(Vec<SubscriptionId>),
    Ended(Vec<Ended>),
    Notices(Vec<Notice>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inspection {
    pub report: Report,
    pub restarts: u32,
}

/// The other routers of a cluster.
#[async_trait]
pub trait Peers: Send + Sync {
    /// Has the owner of the subscription carry out the command, waiting for one if there is none just now.
    async fn ask_owner(&self, id: SubscriptionId, command: &Command) -> StoreResult<Reply>;

    /// Has every other running router carry out the command.
    async fn ask_others(&self, command: &Command) -> StoreResult<Vec<Reply>>;
}

impl Router {
    /// Carries out a command on this router.
    pub async fn execute(&self, command: &Command) -> StoreResult<Reply> {
        Ok(match *command {
            Command::Refresh(id) => self.refresh_here(id, None).await?,
            Command::Inspect(id, retries) => self.inspect_here(id, retries).await,
            Command::RetryNow(id) => {
                self.mail(id, Mail::RetryNow).await.map_or_else(|| self.absent(id), |(count, _)| Reply::Count(count))
            }
            Command::Redeliver(id, ref positions) => {
                let Some((count, _)) = self.mail(id, |reply| Mail::Redeliver(positions.as_slice().into(), reply)).await
                else {
                    return Ok(self.absent(id));
                };
                self.checkpoint().await?;
                Reply::Count(count)
            }
            Command::Recheck { ref login } => {
                self.0.streams.recheck(Some(login));
                Reply::Nothing
            }
            Command::Matching(position, limit) => match self.reader().log.get(position).await? {
                Some(event) => {
                    Reply::Ids(self.0.registry.send(Matching { event, limit }).await.map_err(StoreError::failed)?)
                }
                None => Reply::Nothing,
            },
            Command::WriteHistory => self.write_history().await.map(|()| Reply::Nothing)?,
            Command::LearnLayouts => self.put_in_force(None).await.map(|_| Reply::Nothing)?,
            Command::Streams { ref login } => Reply::Count(self.0.streams.count(login)),
            Command::Notices => Reply::Notices(self.0.notices.list()),
            Command::Ended { id, ref workspace, limit } => {
                let is_wanted = |ended: &&Ended| {
                    id.is_none_or(|id| id == ended.id)
                        && workspace.as_ref().is_none_or(|workspace| *workspace == ended.workspace)
                };
                Reply::Ended(self.0.ended.lock().iter().rev().filter(is_wanted).take(limit).cloned().collect())
            }
        })
    }

    /// Has the subscription's owner carry out a command.
    pub async fn ask(&self, id: SubscriptionId, command: Command) -> StoreResult<Reply> {
        let Some(peers) = &self.0.peers else { return self.execute(&command).await };
        match if self.0.shared.ownership.holds(id) { self.execute(&command).await? } else { Reply::NotHere } {
            Reply::NotHere => peers.ask_owner(id, &command).await,
            reply => Ok(reply),
        }
    }

    pub async fn ask_all(&self, command: Command) -> StoreResult<Vec<Reply>> {
        let mut replies = vec![self.execute(&command).await?];
        if let Some(peers) = &self.0.peers {
            replies.extend(peers.ask_others(&command).await?);
        }
        Ok(replies)
    }

    pub async fn inspect(&self, id: SubscriptionId, retries: usize) -> StoreResult<Option<Inspection>> {
        Ok(self.ask(id, Command::Inspect(id, retries)).await?.into_inspection())
    }

    pub(super) async fn refresh(&self, id: SubscriptionId) -> StoreResult<Option<Inspection>> {
        Ok(self.ask(id, Command::Refresh(id)).await?.into_inspection())
    }

    pub(super) async fn inspect_here(&self, id: SubscriptionId, retries: usize) -> Reply {
        let answer = self.mail(id, |reply| Mail::Inspect { retries, reply }).await;
        answer.map_or_else(|| self.absent(id), |(report, restarts)| Reply::Actor(Inspection { report, restarts }))
    }

    fn absent(&self, id: SubscriptionId) -> Reply {
        if self.0.shared.ownership.holds(id) { Reply::Nothing } else { Reply::NotHere }
    }

    async fn mail<T>(&self, id: SubscriptionId, mail: impl FnOnce(oneshot::Sender<T>) -> Mail) -> Option<(T, u32)> {
        let (reply, answer) = oneshot::channel();
        let restarts = self.0.actors.send(id, mail(reply))?;
        Some((answer.await.ok()?, restarts))
    }
}

impl Reply {
    fn into_inspection(self) -> Option<Inspection> {
        if let Self::Actor(inspection) = self { Some(inspection) } else { None }
    }
}
