//! The registry actor: starts, finds and rebuilds subscription actors, and routes the log to them.
//!
//! It never waits on I/O. Its mail reaches each actor in order, which is what makes a checkpoint exact:
//! an actor that is asked for its row has seen everything routed before.

pub mod checkpoint;
mod follow;
mod index;
mod lanes;
mod messages;
mod parked;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use actix::{Actor, Addr, ArbiterHandle, AsyncContext, Context, MailboxError, Recipient};
use dashmap::DashMap;
use rustc_hash::FxHashSet;
use slab::Slab;
use smallvec::SmallVec;
use tokio::sync::{Notify, OwnedSemaphorePermit, oneshot};

use self::follow::follow;
use self::index::{Index, Keys, Slot};
use self::lanes::Lanes;
pub use self::messages::*;
use self::parked::Parked;
use crate::model::cursor::Position;
use crate::model::event::Event;
use crate::model::selector::Selector;
use crate::model::subscription::{Partitions, SubscriptionId};
use crate::shared::Shared;
use crate::store::{Saved, StoreError};
use crate::subscription::{Died, Launch, Live, Mail, SubscriptionActor};
use crate::supervisor::Watched;

/// The most work in one step of routing, counted in checks of a small event against a subscription: some 2 ms.
const STEP_WORK: usize = 50_000;
/// So many values in an event's filtered fields make each check cost one more.
const VALUES_PER_CHECK: usize = 16;
/// And so many bytes of its payload, for a filter that reads text.
const TEXT_BYTES_PER_CHECK: usize = 2048;

/// Lets other threads reach an actor without going through the registry's mailbox.
#[derive(Clone, Default)]
pub struct Actors(Arc<DashMap<SubscriptionId, Handle, rustc_hash::FxBuildHasher>>);

struct Handle {
    slot: Slot,
    restarts: u32,
    address: Addr<SubscriptionActor>,
}

impl Actors {
    /// Sends mail if there is such an actor, and returns how often it has been rebuilt.
    pub fn send(&self, id: SubscriptionId, mail: Mail) -> Option<u32> {
        let handle = self.0.get(&id)?;
        handle.address.do_send(mail);
        Some(handle.restarts)
    }

    fn slot(&self, id: SubscriptionId) -> Option<Slot> {
        self.0.get(&id).map(|handle| handle.slot)
    }
}

struct Member {
    address: Addr<SubscriptionActor>,
    live: Arc<Live>,
    /// In the index of the parked if it is one of them.
    keys: Keys,
    incarnation: u64,
    /// Its matches in the batch being routed.
    matched: SmallVec<[Position; 2]>,
    is_watched: bool,
}

impl Member {
    fn matches(&self, event: &Event) -> bool {
        self.live.selector.as_ref().is_some_and(|selector| selector.matches(event))
    }

    fn enter(&mut self, index: &mut Index, slot: Slot) {
        self.keys = self.live.selector.as_ref().map(|selector| index.insert(selector, slot)).unwrap_or_default();
    }
}

pub struct Registry {
    shared: Arc<Shared>,
    arbiters: Vec<ArbiterHandle>,
    actors: Actors,
    members: Slab<Member>,
    index: Index,
    parked: Parked,
    held: FxHashSet<Slot>,
    streams: Slab<(Selector, Keys, Arc<Notify>)>,
    stream_index: Index,
    lanes: Lanes,
    /// How far the log is routed, but for what waits in `lanes`.
    routed: Position,
    /// The partitions whose subscriptions are all running here.
    partitions: Partitions,
    /// Members whose row the next checkpoint has to ask for.
    watched: Vec<Slot>,
    incarnations: u64,
    died: Arc<Recipient<Died>>,
    _watched: Watched,
}

impl Actor for Registry {
    type Context = Context<Self>;
}

impl Registry {
    /// Starts the registry on the first arbiter, where it follows the log from `routed` on.
    pub fn start(shared: Arc<Shared>, arbiters: Vec<ArbiterHandle>, actors: Actors, routed: Position) -> Addr<Self> {
        Self::start_in_arbiter(&arbiters[0].clone(), move |context| {
            context.set_mailbox_capacity(0);
            actix_rt::spawn(shared.supervisor.task("routing", follow(shared.clone(), context.address(), routed)));
            Self {
                _watched: shared.supervisor.watch("registry"),
                shared,
                arbiters,
                actors,
                members: Slab::new(),
                index: Index::default(),
                parked: Parked::default(),
                held: FxHashSet::default(),
                streams: Slab::new(),
                stream_index: Index::default(),
                lanes: Lanes::default(),
                routed,
                partitions: Partitions::default(),
                watched: Vec::new(),
                incarnations: 0,
                died: Arc::new(context.address().recipient()),
            }
        })
    }

    /// The workspace whose event uses up a step's work gets a slow lane. Mostly that is the one that caused the work.
    fn route(&mut self, events: &[Arc<Event>], permit: OwnedSemaphorePermit) -> Advance {
        let (mut hit, mut work) = (Vec::new(), 0);
        let (mut is_blocked, mut costly) = (false, None);
        for event in events {
            is_blocked = self.lanes.block(event);
            if is_blocked {
                break;
            }
            self.routed = event.position;
            if !self.lanes.defer(event) {
                work += self.find_matches(event, &mut hit);
            }
            if work >= STEP_WORK {
                costly = Some(&event.workspace);
                break;
            }
        }
        self.send_matches(hit, permit);
        // A lane that is empty at its turn closes, so a new one opens only afterwards.
        let lane = self.lanes.next_turn();
        if let Some(workspace) = costly {
            self.lanes.open(workspace);
        }
        Advance { routed: self.routed, lane, is_blocked }
    }

    fn route_lane(&mut self, events: &[Arc<Event>], mut through: Position, permit: OwnedSemaphorePermit) -> Advance {
        let (mut hit, mut work) = (Vec::new(), 0);
        for event in events {
            work += self.find_matches(event, &mut hit);
            if work >= STEP_WORK {
                through = event.position;
                break;
            }
        }
        self.lanes.finish_turn(through);
        self.send_matches(hit, permit);
        Advance { routed: self.routed, lane: self.lanes.next_turn(), is_blocked: false }
    }

    /// Adds the members that have their first match of this step to `hit`, and returns the work done.
    fn find_matches(&mut self, event: &Event, hit: &mut Vec<Slot>) -> usize {
        let mut checks = 1;
        let cost =
            |selector: &Selector| 1 + if selector.reads_text() { event.data.len() / TEXT_BYTES_PER_CHECK } else { 0 };
        self.index.visit(event, |slot| {
            let member = &mut self.members[slot as usize];
            if member.matches(event) {
                hit.extend(member.matched.is_empty().then_some(slot));
                member.matched.push(event.position);
            }
            checks += member.live.selector.as_ref().map_or(1, cost);
        });
        self.parked.count(event, |slot| self.members[slot as usize].matches(event));
        self.stream_index.visit(event, |slot| {
            let (selector, _, wake) = &self.streams[slot as usize];
            if selector.matches(event) {
                wake.notify_one();
            }
            checks += cost(selector);
        });
        checks * (1 + event.listed_values() / VALUES_PER_CHECK)
    }

    fn send_matches(&mut self, hit: Vec<Slot>, permit: OwnedSemaphorePermit) {
        let permit = Arc::new(permit);
        for slot in hit {
            self.watch(slot);
            let through = self.routed_for(slot);
            let member = &mut self.members[slot as usize];
            let positions = std::mem::take(&mut member.matched);
            member.address.do_send(Mail::Routed { positions, through, _permit: permit.clone() });
            if member.live.is_stuck.load(Relaxed) {
                self.index.remove(&member.keys, slot);
                member.enter(&mut self.parked.index, slot);
                self.parked.insert(slot, through);
            }
        }
    }

    /// How far a member's workspace is routed.
    fn routed_for(&self, slot: Slot) -> Position {
        if self.lanes.is_empty() {
            return self.routed;
        }
        self.lanes.routed_in(&self.members[slot as usize].live.record.workspace, self.routed)
    }

    /// Tells each parked member what has passed it, and routes again to those that are no longer stuck.
    fn visit_parked(&mut self) {
        for slot in self.parked.slots() {
            self.tell_passed(slot);
            if !self.members[slot as usize].live.is_stuck.load(Relaxed) {
                self.withdraw(slot);
                self.members[slot as usize].enter(&mut self.index, slot);
            }
        }
        self.parked.count_again();
    }

    fn tell_passed(&mut self, slot: Slot) {
        let through = self.routed_for(slot);
        if let Some((count, after)) = self.parked.take(slot, through) {
            self.members[slot as usize].address.do_send(Mail::Passed { count, after, through });
            self.watch(slot);
        }
    }

    /// Takes a member out of the index that it is in. It has then heard of all that was routed.
    fn withdraw(&mut self, slot: Slot) {
        self.tell_passed(slot);
        let index = if self.parked.remove(slot) { &mut self.parked.index } else { &mut self.index };
        index.remove(&self.members[slot as usize].keys, slot);
    }

    fn watch(&mut self, slot: Slot) {
        if !std::mem::replace(&mut self.members[slot as usize].is_watched, true) {
            self.watched.push(slot);
        }
    }

    /// Starts an actor for a subscription that has none.
    fn launch(&mut self, launch: Launch, restarts: u32) {
        self.incarnations += 1;
        let (live, shared) = (launch.live.clone(), self.shared.clone());
        let routed = self.lanes.routed_in(&live.record.workspace, self.routed);
        let is_watched = restarts > 0 || launch.progress.is_some() || launch.saved < routed || live.is_held();
        // An actor that panics again and again waits longer each time, but answers checkpoints meanwhile.
        let back_off = Duration::from_millis(100) * restarts.saturating_sub(1).min(300);
        let guard = (self.died.clone(), self.incarnations);
        let arbiter = &self.arbiters[self.incarnations as usize % self.arbiters.len()];
        let address = SubscriptionActor::start_in_arbiter(arbiter, move |_| {
            SubscriptionActor::new(shared, launch, routed, back_off, is_watched, guard)
        });

        let slot = self.members.vacant_key() as Slot;
        self.actors.0.insert(live.record.id, Handle { slot, restarts, address: address.clone() });
        self.held.extend(live.is_held().then_some(slot));
        let (keys, matched) = Default::default();
        let mut member = Member { address, live, keys, incarnation: self.incarnations, matched, is_watched: false };
        member.enter(&mut self.index, slot);
        self.members.insert(member);
        self.shared.metrics.subscriptions.set(self.members.len() as i64);
        if is_watched {
            self.watch(slot);
        }
    }

    fn update(&mut self, slot: Slot, live: Arc<Live>) {
        self.withdraw(slot);
        if live.is_held() {
            // No checkpoint may pass it without its row, which says from where it has missed events.
            self.watch(slot);
            self.held.insert(slot);
        } else {
            self.held.remove(&slot);
        }
        let routed = self.routed_for(slot);
        let member = &mut self.members[slot as usize];
        member.live = live.clone();
        member.enter(&mut self.index, slot);
        member.address.do_send(Mail::Update { live, routed });
    }

    /// Stops a subscription's actor, and returns how often that had been rebuilt.
    fn remove(&mut self, id: SubscriptionId, reply: Option<oneshot::Sender<Saved>>) -> u32 {
        let Some((_, handle)) = self.actors.0.remove(&id) else { return 0 };
        self.withdraw(handle.slot);
        self.held.remove(&handle.slot);
        let routed = self.routed_for(handle.slot);
        self.members.remove(handle.slot as usize).address.do_send(Mail::Stop { routed, reply });
        self.shared.metrics.subscriptions.set(self.members.len() as i64);
        handle.restarts
    }
}

/// The registry is gone only after a panic, or while the process ends.
impl From<MailboxError> for StoreError {
    fn from(error: MailboxError) -> Self {
        Self::failed(error)
    }
}
