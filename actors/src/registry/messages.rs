//! The registry's mail, and what it does with each kind.

use std::sync::Arc;
use std::time::Duration;

use actix::{ActorFutureExt, AsyncContext, Context, Handler, Message, MessageResponse, MessageResult, WrapFuture};
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, OwnedSemaphorePermit, mpsc, oneshot};

use super::Registry;
use super::index::Slot;
use crate::model::cursor::Position;
use crate::model::event::Event;
use crate::model::selector::Selector;
use crate::model::subscription::{Partitions, Subscription, SubscriptionId};
use crate::store::{Row, Saved};
use crate::subscription::{Died, Launch, Live, Mail};

/// How far routing has come.
#[derive(MessageResponse)]
pub struct Advance {
    pub routed: Position,
    /// What the slow lane whose turn it is has next.
    pub lane: Vec<Position>,
    /// Whether it can go no further before the lanes have.
    pub is_blocked: bool,
}

/// Routes a stretch of the log, or a first part of it.
#[derive(Message)]
#[rtype(Advance)]
pub struct Route {
    pub after: Position,
    pub events: Vec<Arc<Event>>,
    pub permit: OwnedSemaphorePermit,
}

impl Handler<Route> for Registry {
    type Result = Advance;

    fn handle(&mut self, Route { after, events, permit }: Route, _: &mut Context<Self>) -> Advance {
        self.routed = after;
        self.route(&events, permit)
    }
}

/// Routes what `Advance::lane` has named up to `through`, or a first part of it.
#[derive(Message)]
#[rtype(Advance)]
pub struct RouteLane {
    pub events: Vec<Arc<Event>>,
    pub through: Position,
    pub permit: OwnedSemaphorePermit,
}

impl Handler<RouteLane> for Registry {
    type Result = Advance;

    fn handle(&mut self, RouteLane { events, through, permit }: RouteLane, _: &mut Context<Self>) -> Advance {
        self.route_lane(&events, through, permit)
    }
}

/// Makes a subscription's actor agree with its record. Answers false if its partition does not run here.
#[derive(Message)]
#[rtype(bool)]
pub struct Apply {
    pub id: SubscriptionId,
    pub live: Option<Arc<Live>>,
    /// Answered once an actor of an earlier generation can start no attempt, and dropped if there is none.
    pub stopped: oneshot::Sender<Saved>,
}

impl Handler<Apply> for Registry {
    type Result = bool;

    fn handle(&mut self, Apply { id, live, stopped }: Apply, _: &mut Context<Self>) -> bool {
        if !self.partitions.contain(id) {
            return false;
        }
        match (self.actors.slot(id), live) {
            (Some(slot), Some(live))
                if self.members[slot as usize].live.record.generation == live.record.generation =>
            {
                self.update(slot, live)
            }
            (_, live) => {
                self.remove(id, Some(stopped));
                if let Some(live) = live {
                    let saved = self.lanes.routed_in(&live.record.workspace, self.routed);
                    self.launch(Launch { progress: live.record.first_progress(), saved, live }, 0);
                }
            }
        }
        true
    }
}

/// Starts stored subscriptions. Checkpoints speak for `complete` from then on.
#[derive(Message)]
#[rtype("()")]
pub struct Adopt {
    pub launches: Vec<Launch>,
    pub complete: Partitions,
}

impl Handler<Adopt> for Registry {
    type Result = ();

    fn handle(&mut self, Adopt { launches, complete }: Adopt, _: &mut Context<Self>) {
        for launch in launches {
            self.remove(launch.live.record.id, None);
            self.launch(launch, 0);
        }
        self.partitions.0 |= complete.0;
    }
}

/// Stops the actors of these partitions and leaves their stored state alone.
#[derive(Message)]
#[rtype("()")]
pub struct Release(pub Partitions);

impl Handler<Release> for Registry {
    type Result = ();

    fn handle(&mut self, Release(partitions): Release, _: &mut Context<Self>) {
        self.partitions = self.partitions.without(partitions);
        let ids: Vec<_> =
            self.members.iter().map(|(_, member)| member.live.record.id).filter(|id| partitions.contain(*id)).collect();
        for id in ids {
            self.remove(id, None);
        }
    }
}

/// Lists the actors whose row may have changed, with `again` among them.
#[derive(Message)]
#[rtype(Collection)]
pub struct Collect {
    pub again: Vec<SubscriptionId>,
}

pub struct Collection {
    pub routed: Position,
    pub partitions: Partitions,
    pub asked: Vec<SubscriptionId>,
}

impl Handler<Collect> for Registry {
    type Result = MessageResult<Collect>;

    fn handle(&mut self, Collect { again }: Collect, _: &mut Context<Self>) -> Self::Result {
        self.visit_parked();
        let changed = std::mem::take(&mut *self.shared.changed.lock());
        for id in changed.into_iter().chain(again) {
            if let Some(slot) = self.actors.slot(id) {
                self.watch(slot);
            }
        }
        let mut asked = Vec::with_capacity(self.watched.len());
        for slot in std::mem::take(&mut self.watched) {
            if let Some(member) = self.members.get_mut(slot as usize).filter(|member| member.is_watched) {
                member.is_watched = false;
                asked.push(member.live.record.id);
            }
        }
        MessageResult(Collection {
            routed: self.lanes.routed_everywhere(self.routed),
            partitions: self.partitions,
            asked,
        })
    }
}

/// Asks these actors for their rows. One that has ended meanwhile has none.
#[derive(Message)]
#[rtype("()")]
pub struct Ask {
    pub ids: Vec<SubscriptionId>,
    pub rows: mpsc::UnboundedSender<(SubscriptionId, Option<Row>)>,
}

impl Handler<Ask> for Registry {
    type Result = ();

    fn handle(&mut self, Ask { ids, rows }: Ask, _: &mut Context<Self>) {
        for id in ids {
            if self.actors.send(id, Mail::Snapshot(rows.clone())).is_none() {
                let _ = rows.send((id, None));
            }
        }
    }
}

impl Handler<Died> for Registry {
    type Result = ();

    /// The dead actor stays a member until its successor starts, so a checkpoint that needs its row waits.
    fn handle(&mut self, Died { id, incarnation }: Died, context: &mut Context<Self>) {
        tracing::error!(subscription = %id, "an actor panicked, and is rebuilt from its last checkpoint");
        let state = self.shared.state.clone();
        let load = async move {
            loop {
                match state.saved(id).await {
                    Ok(saved) => return saved,
                    Err(_) => tokio::time::sleep(Duration::from_millis(500)).await,
                }
            }
        };
        context.spawn(load.into_actor(self).map(move |saved, registry, _| {
            let member = registry.actors.slot(id).map(|slot| &registry.members[slot as usize]);
            let Some(live) =
                member.filter(|member| member.incarnation == incarnation).map(|member| member.live.clone())
            else {
                return;
            };
            let restarts = registry.remove(id, None) + 1;
            registry.shared.metrics.restarts.inc();
            // If the store has moved on to another generation, whoever wrote that is about to apply it.
            if let Some(saved) = saved.filter(|saved| saved.subscription.generation == live.record.generation) {
                registry.launch(Launch { live, progress: saved.progress, saved: saved.routed }, restarts);
            }
        }));
    }
}

/// Has `wake` notified whenever a matching event is routed, until `Unwatch`.
#[derive(Message)]
#[rtype("()")]
pub struct Watch {
    pub selector: Selector,
    pub wake: Arc<Notify>,
    pub reply: oneshot::Sender<Watching>,
}

/// Ends the watch when dropped.
pub struct Watching(Slot, actix::Addr<Registry>);

#[derive(Message)]
#[rtype("()")]
struct Unwatch(Slot);

impl Drop for Watching {
    fn drop(&mut self) {
        self.1.do_send(Unwatch(self.0));
    }
}

impl Handler<Watch> for Registry {
    type Result = ();

    fn handle(&mut self, Watch { selector, wake, reply }: Watch, context: &mut Context<Self>) {
        let slot = self.streams.vacant_key() as Slot;
        let keys = self.stream_index.insert(&selector, slot);
        self.streams.insert((selector, keys, wake));
        let _ = reply.send(Watching(slot, context.address()));
    }
}

impl Handler<Unwatch> for Registry {
    type Result = ();

    fn handle(&mut self, Unwatch(slot): Unwatch, _: &mut Context<Self>) {
        let (_, keys, _) = self.streams.remove(slot as usize);
        self.stream_index.remove(&keys, slot);
    }
}

/// Up to `limit` subscriptions that this event was or will be routed to.
#[derive(Message)]
#[rtype("Vec<SubscriptionId>")]
pub struct Matching {
    pub event: Arc<Event>,
    pub limit: usize,
}

impl Handler<Matching> for Registry {
    type Result = Vec<SubscriptionId>;

    fn handle(&mut self, Matching { event, limit }: Matching, _: &mut Context<Self>) -> Self::Result {
        let mut ids = std::collections::BTreeSet::new();
        for index in [&self.index, &self.parked.index] {
            index.visit(&event, |slot| {
                let member = &self.members[slot as usize];
                if ids.len() < limit && member.live.record.start < event.position && member.matches(&event) {
                    ids.insert(member.live.record.id);
                }
            });
        }
        ids.into_iter().collect()
    }
}

#[derive(Message)]
#[rtype(Routing)]
pub struct GetRouting;

pub struct Routing {
    /// How far the log has been routed.
    pub routed: Position,
    /// The partitions whose subscriptions run here.
    pub partitions: Partitions,
}

impl Handler<GetRouting> for Registry {
    type Result = MessageResult<GetRouting>;

    fn handle(&mut self, _: GetRouting, _: &mut Context<Self>) -> Self::Result {
        MessageResult(Routing { routed: self.lanes.routed_everywhere(self.routed), partitions: self.partitions })
    }
}

/// Answers with the revision of the record that each actor runs on.
#[derive(Message)]
#[rtype("FxHashMap<SubscriptionId, u64>")]
pub struct Revisions;

impl Handler<Revisions> for Registry {
    type Result = MessageResult<Revisions>;

    fn handle(&mut self, _: Revisions, _: &mut Context<Self>) -> Self::Result {
        MessageResult(
            self.members.iter().map(|(_, member)| (member.live.record.id, member.live.record.revision)).collect(),
        )
    }
}

#[derive(Message)]
#[rtype("Vec<Arc<Subscription>>")]
pub struct ListHeld;

impl Handler<ListHeld> for Registry {
    type Result = Vec<Arc<Subscription>>;

    fn handle(&mut self, _: ListHeld, _: &mut Context<Self>) -> Self::Result {
        self.held.iter().map(|slot| self.members[*slot as usize].live.record.clone()).collect()
    }
}

/// Has every actor set its timer again.
#[derive(Message)]
#[rtype("()")]
pub struct ClockStepped;

impl Handler<ClockStepped> for Registry {
    type Result = ();

    fn handle(&mut self, _: ClockStepped, _: &mut Context<Self>) {
        self.members.iter().for_each(|(_, member)| member.address.do_send(Mail::Wake));
    }
}
