//! The plain commands by which a request reaches a subscription's actor, on this router or another.

use std::collections::HashMap;
use std::sync::Arc;

use actix::Addr;
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::drops::Unsettled;
use super::judge::Occasion;
use super::listeners::Holds;
use super::notices::{Notice, Notices};
use super::open_streams::OpenStreams;
use super::owner::{Held, Owner};
use super::recorder::Recorder;
use super::sources::{SourceStatus, SourceStatuses};
use crate::model::cursor::Position;
use crate::model::subscription::SubscriptionId;
use crate::registry::{Actors, Matching, Registry};
use crate::shared::Shared;
use crate::store::StoreResult;
use crate::subscription::{Mail, Report};
use crate::troubles::{Trouble, Wanted};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Brings the actor in line with the stored record, the login and the catalog.
    /// Whoever has ended a generation says what its last checkpoint left unsettled, in case no actor was running.
    Refresh(SubscriptionId, Option<Box<Unsettled>>),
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
    /// To every router: what it has lately refused or ignored.
    Notices,
    /// To every router: how its sources are doing.
    Sources,
    /// To every router: the attempts that have gathered go to the history now.
    WriteHistory,
    /// To every router: events may now have a layout that is not in its own catalog.
    LearnLayouts,
    /// To every router: the subscriptions that it holds for want of their type, in one workspace or all.
    Held(Option<String>),
    /// To every router: those end now.
    EndHeld,
    /// To every router: this client's request `number` wants the listener. The reply counts other clients that hold it.
    Claim {
        listener: String,
        client: String,
        number: u64,
    },
    /// To every router: the listener has ended, or has events to take again.
    Nudge {
        listener: String,
    },
    /// To every router: which of these listeners a client holds there.
    HeldListeners(Vec<String>),
    /// To every router: which of these subscriptions are not healthy.
    Troubles(Vec<SubscriptionId>),
    /// To every router: its subscriptions with one trouble.
    Troubled(Wanted),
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
    Notices(Vec<Notice>),
    Sources(HashMap<String, SourceStatus>),
    Held(Held),
    Listeners(Vec<String>),
    Troubles(Vec<(SubscriptionId, Trouble)>),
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
    /// A `Refresh` does not wait, and gets `NotHere`.
    async fn ask_owner(&self, id: SubscriptionId, command: &Command) -> StoreResult<Reply>;

    /// Has every other running router carry out the command.
    async fn ask_others(&self, command: &Command) -> StoreResult<Vec<Reply>>;
}

pub struct Commands {
    pub(super) shared: Arc<Shared>,
    pub(super) registry: Addr<Registry>,
    pub(super) actors: Actors,
    pub(super) peers: Option<Arc<dyn Peers>>,
    pub(super) owner: Arc<Owner>,
    pub(super) recorder: Arc<Recorder>,
    pub(super) open_streams: Arc<OpenStreams>,
    pub(super) holds: Arc<Holds>,
    pub(super) notices: Arc<Notices>,
    pub(super) sources: Arc<SourceStatuses>,
}

impl Commands {
    /// Carries out a command on this router.
    pub async fn execute(&self, command: &Command) -> StoreResult<Reply> {
        Ok(match *command {
            Command::Refresh(id, ref ended) => match self.owner.refresh(id, Occasion::Routine).await? {
                true => {
                    self.owner.drops.count(ended.clone());
                    self.inspect_here(id, 0).await
                }
                false => Reply::NotHere,
            },
            Command::Inspect(id, retries) => self.inspect_here(id, retries).await,
            Command::RetryNow(id) => {
                self.mail(id, Mail::RetryNow).await.map_or_else(|| self.absent(id), |(count, _)| Reply::Count(count))
            }
            Command::Redeliver(id, ref positions) => {
                let Some((count, _)) = self.mail(id, |reply| Mail::Redeliver(positions.as_slice().into(), reply)).await
                else {
                    return Ok(self.absent(id));
                };
                self.recorder.checkpoint().await?;
                Reply::Count(count)
            }
            Command::Recheck { ref login } => {
                self.open_streams.recheck(Some(login));
                Reply::Nothing
            }
            Command::Matching(position, limit) => match self.shared.reader.log.get(position).await? {
                Some(event) => Reply::Ids(self.registry.send(Matching { event, limit }).await?),
                None => Reply::Nothing,
            },
            Command::WriteHistory => self.recorder.write_history().await.map(|()| Reply::Nothing)?,
            Command::LearnLayouts => self.owner.put_in_force(None).await.map(|_| Reply::Nothing)?,
            Command::Streams { ref login } => Reply::Count(self.open_streams.count(login)),
            Command::Held(ref workspace) => Reply::Held(self.owner.held(workspace.as_deref()).await?),
            Command::EndHeld => Reply::Held(self.owner.end_held().await?),
            Command::Claim { ref listener, ref client, number } => {
                Reply::Count(self.holds.claim(listener, client, number))
            }
            Command::Nudge { ref listener } => {
                self.holds.nudge(listener);
                Reply::Nothing
            }
            Command::HeldListeners(ref listeners) => Reply::Listeners(self.holds.held(listeners)),
            Command::Troubles(ref ids) => Reply::Troubles(self.shared.troubles.of(ids)),
            Command::Troubled(ref wanted) => Reply::Ids(self.shared.troubles.first(wanted)),
            Command::Notices => Reply::Notices(self.notices.list()),
            Command::Sources => Reply::Sources(self.sources.all()),
        })
    }

    /// Has the subscription's owner carry out a command.
    pub async fn ask(&self, id: SubscriptionId, command: Command) -> StoreResult<Reply> {
        let Some(peers) = &self.peers else { return self.execute(&command).await };
        match if self.shared.ownership.holds(id) { self.execute(&command).await? } else { Reply::NotHere } {
            Reply::NotHere => peers.ask_owner(id, &command).await,
            reply => Ok(reply),
        }
    }

    pub async fn ask_all(&self, command: Command) -> StoreResult<Vec<Reply>> {
        let mut replies = vec![self.execute(&command).await?];
        if let Some(peers) = &self.peers {
            replies.extend(peers.ask_others(&command).await?);
        }
        Ok(replies)
    }

    /// Has every router write the attempts that have gathered, so that a read of the history sees them.
    pub async fn gather_history(&self) {
        let _ = self.ask_all(Command::WriteHistory).await;
    }

    pub async fn inspect(&self, id: SubscriptionId, retries: usize) -> StoreResult<Option<Inspection>> {
        Ok(self.ask(id, Command::Inspect(id, retries)).await?.into_inspection())
    }

    pub(super) async fn refresh(
        &self,
        id: SubscriptionId,
        ended: Option<Box<Unsettled>>,
    ) -> StoreResult<Option<Inspection>> {
        let reply = self.ask(id, Command::Refresh(id, ended.clone())).await?;
        if let Reply::NotHere = reply {
            self.owner.drops.count(ended);
        }
        Ok(reply.into_inspection())
    }

    async fn inspect_here(&self, id: SubscriptionId, retries: usize) -> Reply {
        let answer = self.mail(id, |reply| Mail::Inspect { retries, reply }).await;
        answer.map_or_else(|| self.absent(id), |(report, restarts)| Reply::Actor(Inspection { report, restarts }))
    }

    fn absent(&self, id: SubscriptionId) -> Reply {
        if self.shared.ownership.holds(id) { Reply::Nothing } else { Reply::NotHere }
    }

    async fn mail<T>(&self, id: SubscriptionId, mail: impl FnOnce(oneshot::Sender<T>) -> Mail) -> Option<(T, u32)> {
        let (reply, answer) = oneshot::channel();
        let restarts = self.actors.send(id, mail(reply))?;
        Some((answer.await.ok()?, restarts))
    }
}

impl Reply {
    fn into_inspection(self) -> Option<Inspection> {
        if let Self::Actor(inspection) = self { Some(inspection) } else { None }
    }
}
