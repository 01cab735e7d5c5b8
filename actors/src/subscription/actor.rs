//! The subscription actor: a thin driver that feeds its machine and carries out what that decides.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context as Task, Poll};
use std::time::Duration;

use actix::{Actor, ActorContext, ActorFuture, AsyncContext, Context, Handler, Message, Recipient};
use futures_util::FutureExt;
use smallvec::SmallVec;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, Sleep};

use super::attempt::{self, Done, Sender};
use super::herald::Herald;
use super::machine::{Machine, Report};
use super::step::Step;
use crate::callback::Permit;
use crate::model::count::Count;
use crate::model::cursor::Position;
use crate::model::history::{Entry, Verdict};
use crate::model::progress::{Kind, Progress};
use crate::model::selector::Selector;
use crate::model::subscription::{Status, Subscription, SubscriptionId};
use crate::model::time::Moment;
use crate::shared::Shared;
use crate::store::{Row, Saved};
use crate::troubles::Trouble;

/// Far beyond any lease that needs precision, and within what a timer takes.
const LONGEST_SLEEP: Duration = Duration::from_secs(30 * 24 * 3600);
/// Results taken before other actors on the thread get a turn.
const RESULTS_PER_TURN: usize = 128;

/// A subscription, with its arguments applied to the catalog if it is active.
#[derive(Debug)]
pub struct Live {
    pub record: Arc<Subscription>,
    pub selector: Option<Selector>,
    /// Set by the actor while it has no use for the positions of further matches.
    pub is_stuck: AtomicBool,
}

impl Live {
    pub fn new(record: Arc<Subscription>, selector: Option<Selector>) -> Arc<Self> {
        Arc::new(Self { record, selector, is_stuck: false.into() })
    }

    /// Whether it is active, but waits for a catalog that allows it.
    pub fn is_held(&self) -> bool {
        self.selector.is_none() && self.record.status == Status::Active
    }
}

pub struct Launch {
    pub live: Arc<Live>,
    pub progress: Option<Progress>,
    /// Where routing was when `progress` was stored.
    pub saved: Position,
}

#[derive(Message)]
#[rtype("()")]
pub enum Mail {
    /// The permit bounds how many routed batches are in mailboxes.
    Routed {
        positions: SmallVec<[Position; 2]>,
        through: Position,
        _permit: Arc<OwnedSemaphorePermit>,
    },
    /// What an actor that was stuck gets in place of `Routed`.
    Passed {
        count: Count,
        after: Position,
        through: Position,
    },
    /// A new record of the same generation.
    Update {
        live: Arc<Live>,
        routed: Position,
    },
    /// Asks for the row of a checkpoint. `None` means that the stored one still holds.
    Snapshot(mpsc::UnboundedSender<(SubscriptionId, Option<Row>)>),
    Inspect {
        retries: usize,
        reply: oneshot::Sender<Report>,
    },
    RetryNow(oneshot::Sender<usize>),
    Redeliver(Box<[Position]>, oneshot::Sender<usize>),
    /// The clock has stepped, so the timer is wrong.
    Wake,
    /// The reply comes once no attempt can start, and says what is unsettled.
    Stop {
        routed: Position,
        reply: Option<oneshot::Sender<Saved>>,
    },
}

/// Tells the registry of an actor that panicked.
#[derive(Message)]
#[rtype("()")]
pub struct Died {
    pub id: SubscriptionId,
    pub incarnation: u64,
}

pub struct SubscriptionActor {
    sender: Rc<Sender>,
    machine: Machine,
    /// Attempts and searches, each a task on the actor's thread. Dropping them stops them.
    /// As tasks, the sends of many actors follow one another closely, which saves a fifth of the time when many match.
    work: Option<JoinSet<Done>>,
    /// Its place in admission's queue. The attempt is chosen only once that is admitted.
    queued: Option<Permit>,
    timer: Pin<Box<Sleep>>,
    timer_at: Moment,
    /// Whether the next checkpoint is going to ask for a row.
    is_watched: bool,
    has_row: bool,
    is_over: bool,
    herald: Herald,
    /// Taken when the actor is told to stop, so it is still here only after a panic.
    guard: Option<(Arc<Recipient<Died>>, u64)>,
}

impl SubscriptionActor {
    /// The registry has the new actor's row collected at the next checkpoint if `is_watched`.
    pub fn new(
        shared: Arc<Shared>,
        launch: Launch,
        routed: Position,
        back_off: Duration,
        is_watched: bool,
        guard: (Arc<Recipient<Died>>, u64),
    ) -> Self {
        let Launch { live, progress, saved } = launch;
        let start = if live.record.status == Status::Active { live.record.start } else { routed };
        let mut machine = Machine::resume(Progress::resume(progress, start, saved), routed);
        machine.back_off(Moment::now(), back_off);
        let mut actor = Self {
            sender: Rc::new(Sender { shared, live: RefCell::new(live.clone()) }),
            machine,
            work: None,
            queued: None,
            timer: Box::pin(tokio::time::sleep(LONGEST_SLEEP)),
            timer_at: Moment::NEVER,
            is_watched,
            has_row: is_watched,
            is_over: false,
            herald: Herald::default(),
            guard: Some(guard),
        };
        actor.herald.resume(&actor.sender.shared, &live.record, actor.machine.misses());
        actor.update(live);
        actor
    }

    fn id(&self) -> SubscriptionId {
        self.sender.live.borrow().record.id
    }

    fn update(&mut self, live: Arc<Live>) {
        self.machine.lease_end = live.record.lease_end;
        self.machine.reports_gaps = live.record.dialect.sends_control_bodies()
            && live.selector.as_ref().map_or(live.is_held(), |selector| selector.kind.replay);
        self.machine.is_paused = live.record.pause.is_on && live.record.status == Status::Active;
        self.machine.is_suspended = live.record.status == Status::Suspended;
        self.machine.wakes_per_hour = live.selector.as_ref().and_then(Selector::wakes_per_hour);
        self.machine.backlog.set_held(live.is_held());
        self.is_over = false;
        self.sender.live.replace(live);
    }

    fn tell_trouble(&mut self, trouble: Option<Trouble>) {
        if let Some((_, incarnation)) = self.guard {
            self.herald.tell_trouble(&self.sender.shared, &self.sender.live.borrow().record, incarnation, trouble);
        }
    }

    fn changed(&mut self) {
        if !std::mem::replace(&mut self.is_watched, true) {
            self.sender.shared.changed.lock().push(self.id());
        }
    }

    /// The history has them from now on, so that a trace shows them before their first attempt has ended.
    fn redeliver(&mut self, positions: &[Position]) -> usize {
        let (queued, subscription, at) = (self.machine.redeliver(positions, rand::random()), self.id(), Moment::now());
        let entry = Entry {
            position: 0,
            subscription,
            at,
            took_ms: 0,
            verdict: Verdict::Queued,
            answer: None,
            is_redelivery: true,
        };
        queued.iter().for_each(|&position| self.sender.shared.record(Entry { position, ..entry }));
        self.changed();
        queued.len()
    }

    fn snapshot(&mut self) -> Option<Row> {
        self.take_finished();
        self.is_watched = false;
        let progress = self.machine.progress();
        if self.work.as_ref().is_some_and(JoinSet::is_empty) {
            self.work = None;
        }
        let record = &self.sender.live.borrow().record;
        let had_row = std::mem::replace(&mut self.has_row, progress.is_some());
        (had_row || self.has_row).then_some(Row { id: record.id, generation: record.generation, progress })
    }

    /// Takes the results that are in, so that what is stored or counted next does not lack them.
    fn take_finished(&mut self) {
        while let Some(done) = self.work.as_mut().and_then(JoinSet::try_join_next) {
            self.take(done, Moment::now());
        }
    }

    fn take(&mut self, done: Result<Done, JoinError>, now: Moment) {
        let done = match done.map_err(JoinError::try_into_panic) {
            Ok(done) => done,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The thread is ending.
            Err(Err(_)) => return,
        };
        let shared = &self.sender.shared;
        match done {
            Done::FoundOldest(found) => self.machine.found_oldest(found, now),
            Done::FoundNewest { search, found, reach } => self.machine.found_newest(search, found, reach),
            Done::Tried { attempt, outcome, entry } => {
                let goes_on = self.machine.finish(attempt, outcome, now, rand::random(), &shared.settings.retries);
                let record = &self.sender.live.borrow().record;
                self.herald.tell_outage(shared, record, self.machine.misses());
                if let Some(mut entry) = entry {
                    if entry.verdict == Verdict::Failed && !goes_on {
                        entry.verdict = Verdict::GivenUp;
                    }
                    if attempt.kind == Kind::Event && !goes_on && entry.verdict != Verdict::Delivered {
                        self.herald.tell_given_up(shared, record, self.machine.misses(), now);
                    }
                    shared.note(attempt.kind, entry);
                }
            }
        }
        self.changed();
    }

    /// Runs until there is nothing more to do at once.
    fn drive(&mut self, task: &mut Task<'_>) {
        for _ in 0..RESULTS_PER_TURN {
            let now = Moment::now();
            let deadline = self.start_work(now, task);
            match self.work.as_mut().map(|work| work.poll_join_next(task)) {
                Some(Poll::Ready(Some(done))) => self.take(done, now),
                _ if self.wait(now, deadline, task).is_pending() => return,
                _ => {}
            }
        }
        task.waker().wake_by_ref();
    }

    /// Starts all that the machine wants and admission allows, and returns when the machine has to be asked again.
    fn start_work(&mut self, now: Moment, task: &mut Task<'_>) -> Moment {
        loop {
            let Shared { settings, callbacks, metrics, .. } = &*self.sender.shared;
            let sender = self.sender.clone();
            match self.machine.next(now, &settings.retries) {
                Step::Attempt(class) => {
                    let queued = self.queued.take().filter(|permit| permit.class() == class);
                    let mut permit = queued.unwrap_or_else(|| callbacks.admission.request(class));
                    if permit.poll_unpin(task).is_pending() {
                        self.queued = Some(permit);
                        return self.machine.lease_end;
                    }
                    let order = self.machine.start(now, &settings.retries).expect("the machine has just asked for it");
                    self.spawn(attempt::send(sender, order, class, permit));
                }
                Step::FindOldest(search, limit) => self.spawn(attempt::find_oldest(sender, search, limit)),
                Step::FindNewest(search) => self.spawn(attempt::find_newest(sender, search)),
                Step::CountExpired(count) => {
                    metrics.count_drops(Verdict::Expired, count);
                    if count.value > 0 {
                        self.herald.tell_given_up(
                            &sender.shared,
                            &sender.live.borrow().record,
                            self.machine.misses(),
                            now,
                        );
                    }
                    self.changed();
                }
                Step::Wait(deadline) => {
                    self.queued = None;
                    return deadline;
                }
            }
        }
    }

    fn spawn(&mut self, work: impl Future<Output = Done> + 'static) {
        self.work.get_or_insert_default().spawn_local(work);
    }

    fn wait(&mut self, now: Moment, deadline: Moment, task: &mut Task<'_>) -> Poll<()> {
        self.tell_trouble(self.machine.trouble(now));
        let (shared, live) = (&self.sender.shared, self.sender.live.borrow());
        live.is_stuck.store(self.machine.is_stuck(now), Relaxed);
        let has_said_all = matches!(live.record.status, Status::Terminating(_)) && self.machine.is_settled();
        if (has_said_all || now >= live.record.lease_end) && !std::mem::replace(&mut self.is_over, true) {
            // The state stays until the store agrees, since a renewal may be on its way.
            let _ = shared.over.send((live.record.id, has_said_all.then_some(live.record.generation)));
        }
        let deadline = if self.is_over { now + Duration::from_secs(1) } else { deadline };
        if deadline != self.timer_at {
            self.timer_at = deadline;
            self.timer.as_mut().reset(Instant::now() + deadline.since(now).min(LONGEST_SLEEP));
        }
        std::task::ready!(self.timer.as_mut().poll(task));
        self.timer_at = Moment(0);
        self.is_over = false;
        Poll::Ready(())
    }
}

/// The one future of each actor, which runs after each batch of mail and each wake-up.
struct Drive;

impl ActorFuture<SubscriptionActor> for Drive {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        actor: &mut SubscriptionActor,
        _: &mut Context<SubscriptionActor>,
        task: &mut Task<'_>,
    ) -> Poll<()> {
        if actor.guard.is_some() {
            actor.drive(task);
        }
        Poll::Pending
    }
}

impl Actor for SubscriptionActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.spawn(Drive);
    }
}

impl Handler<Mail> for SubscriptionActor {
    type Result = ();

    fn handle(&mut self, mail: Mail, context: &mut Context<Self>) {
        match mail {
            Mail::Routed { positions, through, .. } => {
                self.is_watched = true;
                self.machine.backlog.routed(&positions, through);
            }
            Mail::Passed { count, after, through } => {
                self.is_watched = true;
                self.machine.backlog.passed(count, after, through);
            }
            Mail::Update { live, routed } => {
                self.machine.backlog.advance(routed);
                self.update(live);
                self.tell_trouble(self.machine.trouble(Moment::now()));
            }
            Mail::Snapshot(reply) => drop(reply.send((self.id(), self.snapshot()))),
            Mail::Inspect { retries, reply } => drop(reply.send(self.machine.report(retries, Moment::now()))),
            Mail::RetryNow(reply) => drop(reply.send(self.machine.retry_now())),
            Mail::Redeliver(positions, reply) => drop(reply.send(self.redeliver(&positions))),
            Mail::Wake => self.timer_at = Moment(0),
            Mail::Stop { routed, reply } => {
                self.take_finished();
                self.tell_trouble(None);
                self.guard = None;
                self.work = None;
                self.queued = None;
                if let Some(reply) = reply {
                    let subscription = self.sender.live.borrow().record.clone();
                    let _ = reply.send(Saved { subscription, progress: self.machine.progress(), routed });
                }
                context.stop();
            }
        }
    }
}

impl Drop for SubscriptionActor {
    fn drop(&mut self) {
        self.tell_trouble(None);
        if let Some((registry, incarnation)) = self.guard.take() {
            registry.do_send(Died { id: self.id(), incarnation });
        }
    }
}
