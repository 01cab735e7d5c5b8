//! Decides which attempts and new connections may start. It is handed the time, and does no I/O.
//!
//! Each class of attempt has a queue, a share of the sockets and a pace. New connections have a queue and a pace.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashSet;

/// A pace is how many may start in one tick. One that also ends in its tick is not counted.
pub const TICK: Duration = Duration::from_millis(2);
/// New connections in a tick, for each thread. At a quarter of a millisecond for a TLS handshake, this is half a core.
const DIAL_PACE: usize = 4;

/// What an attempt may expect of its callback, from the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// The callback timed out, or has not answered the attempts that it already has.
    Silent,
    /// It fails again and again, but without delay.
    Failing,
    /// It has other attempts, and is answering them.
    Busy,
    /// It has not been tried since the router started.
    Untried,
    /// It answered last time, and has no other attempt.
    Healthy,
}

impl Class {
    const ALL: [Self; 5] = [Self::Silent, Self::Failing, Self::Busy, Self::Untried, Self::Healthy];

    /// The sixteenths of all sockets that this class and the worse ones may hold together.
    fn share(self) -> usize {
        match self {
            Self::Silent => 2,
            Self::Failing => 3,
            Self::Busy => 9,
            Self::Untried => 12,
            Self::Healthy => 16,
        }
    }

    /// Attempts in a tick, for each thread.
    fn pace(self) -> usize {
        match self {
            // 1,000 a second, which takes little from the others.
            Self::Silent | Self::Failing => 2,
            // 32,000 a second to slow callbacks. When the router is the limit, a few dozen warm connections then do
            // the work, in half the time that thousands of cold ones would take.
            Self::Busy | Self::Untried | Self::Healthy => 64,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Attempt(Class),
    Dial,
}

/// A place in a queue, and once admitted the right to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub lane: Lane,
    number: u64,
}

struct Queue<Waiter> {
    waiting: BTreeMap<u64, Waiter>,
    admitted: usize,
    /// Those of the admitted that started in this tick.
    young: FxHashSet<u64>,
    pace: usize,
    is_newest_next: bool,
}

impl<Waiter> Queue<Waiter> {
    fn new(pace: usize) -> Self {
        Self { waiting: BTreeMap::new(), admitted: 0, young: FxHashSet::default(), pace, is_newest_next: false }
    }

    fn is_paced(&self) -> bool {
        self.young.len() >= self.pace
    }

    /// The newest and the oldest go in turn, so that a latecomer passes a crowd and nobody waits for ever.
    fn admit(&mut self) -> Option<Waiter> {
        if self.is_paced() {
            return None;
        }
        let (number, waiter) = if self.is_newest_next { self.waiting.pop_last() } else { self.waiting.pop_first() }?;
        self.is_newest_next = !self.is_newest_next;
        self.admitted += 1;
        self.young.insert(number);
        Some(waiter)
    }
}

pub struct Queues<Waiter> {
    attempts: [Queue<Waiter>; Class::ALL.len()],
    dials: Queue<Waiter>,
    sockets: usize,
    tickets: u64,
    tick_end: Duration,
}

impl<Waiter> Queues<Waiter> {
    pub fn new(sockets: usize, threads: usize) -> Self {
        Self {
            attempts: Class::ALL.map(|class| Queue::new(class.pace() * threads)),
            dials: Queue::new(DIAL_PACE * threads),
            sockets,
            tickets: 0,
            tick_end: Duration::ZERO,
        }
    }

    pub fn enter(&mut self, lane: Lane, waiter: Waiter) -> Ticket {
        self.tickets += 1;
        let number = self.tickets;
        self.queue(lane).waiting.insert(number, waiter);
        Ticket { lane, number }
    }

    /// `None` once the ticket has been admitted.
    pub fn waiter(&mut self, ticket: Ticket) -> Option<&mut Waiter> {
        self.queue(ticket.lane).waiting.get_mut(&ticket.number)
    }

    /// Gives up a ticket, whether or not it was admitted.
    pub fn leave(&mut self, ticket: Ticket) {
        let queue = self.queue(ticket.lane);
        if queue.waiting.remove(&ticket.number).is_none() {
            queue.admitted -= 1;
            queue.young.remove(&ticket.number);
        }
    }

    /// Admits one that may start at `now`, which is measured from any fixed moment.
    /// The worst class is served first, since the shares leave it the least.
    pub fn admit(&mut self, now: Duration) -> Option<Waiter> {
        if now >= self.tick_end {
            self.tick_end = now + TICK - Duration::from_nanos((now.as_nanos() % TICK.as_nanos()) as u64);
            self.attempts.iter_mut().chain([&mut self.dials]).for_each(|queue| queue.young.clear());
        }
        self.dials.admit().or_else(|| {
            let class = Class::ALL.into_iter().find(|class| self.may_start(*class))?;
            self.attempts[class as usize].admit()
        })
    }

    /// When `admit` has to be asked again if nobody enters or leaves.
    pub fn deadline(&self) -> Option<Duration> {
        let mut queues = self.attempts.iter().chain([&self.dials]);
        queues.any(|queue| queue.is_paced() && !queue.waiting.is_empty()).then_some(self.tick_end)
    }

    fn may_start(&self, class: Class) -> bool {
        let queue = &self.attempts[class as usize];
        if queue.waiting.is_empty() || queue.is_paced() {
            return false;
        }
        // While new connections wait, more attempts would only bury those of healthy callbacks. One keeps a class going.
        let yields_to_dials = class != Class::Healthy && queue.admitted > 0 && !self.dials.waiting.is_empty();
        !yields_to_dials && Class::ALL[class as usize..].iter().all(|class| self.has_socket(*class))
    }

    fn has_socket(&self, class: Class) -> bool {
        let held: usize = self.attempts[..=class as usize].iter().map(|queue| queue.admitted).sum();
        held < (self.sockets.saturating_mul(class.share()) / 16).max(1)
    }

    fn queue(&mut self, lane: Lane) -> &mut Queue<Waiter> {
        match lane {
            Lane::Attempt(class) => &mut self.attempts[class as usize],
            Lane::Dial => &mut self.dials,
        }
    }
}
