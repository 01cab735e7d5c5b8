//! Decides which attempts and new connections may start. It is handed the time, and does no I/O.
//!
//! Each class has a queue, a share of the sockets and a pace.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

/// A pace is how many may start in one tick. One that also ends in its tick is not counted.
pub const TICK_MS: u64 = 2;

/// What asks to start. Attempts are in the order of what they may expect of their callback, from the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A new connection, for an attempt that has its socket already.
    Dial,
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

/// A class, and a number that rises with each request.
pub type Ticket = (Class, u64);

struct Queue<Waiter> {
    /// The sockets that this class and the worse ones may hold together.
    share: usize,
    pace: usize,
    waiting: BTreeMap<u64, Waiter>,
    admitted: usize,
    /// Those of the admitted that started in this tick.
    young: FxHashSet<u64>,
    is_newest_next: bool,
}

pub struct Queues<Waiter> {
    /// In the order of `Class`.
    queues: [Queue<Waiter>; 6],
    tickets: u64,
    tick: u64,
}

impl<Waiter> Queues<Waiter> {
    pub fn new(sockets: usize, threads: usize) -> Self {
        let queue = |sixteenths: usize, pace: usize| Queue {
            share: (sockets.saturating_mul(sixteenths) / 16).max(1),
            pace: pace * threads,
            waiting: BTreeMap::new(),
            admitted: 0,
            young: FxHashSet::default(),
            is_newest_next: false,
        };
        // At a quarter of a millisecond for a TLS handshake, this pace takes half a core.
        let dial = queue(0, 4);
        // 1,000 attempts a second take little from the others.
        let [silent, failing] = [2, 3].map(|share| queue(share, 2));
        // 32,000 a second to slow callbacks. When the router is the limit, few connections do the work and stay warm.
        let [busy, untried, healthy] = [9, 12, 16].map(|share| queue(share, 64));
        Self { queues: [dial, silent, failing, busy, untried, healthy], tickets: 0, tick: 0 }
    }

    pub fn enter(&mut self, class: Class, waiter: Waiter) -> Ticket {
        self.tickets += 1;
        self.queues[class as usize].waiting.insert(self.tickets, waiter);
        (class, self.tickets)
    }

    /// `None` once the ticket has been admitted.
    pub fn waiter(&mut self, (class, number): Ticket) -> Option<&mut Waiter> {
        self.queues[class as usize].waiting.get_mut(&number)
    }

    /// Gives up a ticket, whether or not it was admitted.
    pub fn leave(&mut self, (class, number): Ticket) {
        let queue = &mut self.queues[class as usize];
        if queue.waiting.remove(&number).is_none() {
            queue.admitted -= 1;
            queue.young.remove(&number);
        }
    }

    /// Admits one that may start now. The worst class is served first, since the shares leave it the least.
    pub fn admit(&mut self, now_ms: u64) -> Option<Waiter> {
        if now_ms / TICK_MS > self.tick {
            self.tick = now_ms / TICK_MS;
            self.queues.iter_mut().for_each(|queue| queue.young.clear());
        }
        let class = (0..self.queues.len()).find(|class| self.may_start(*class))?;
        let queue = &mut self.queues[class];
        // The newest and the oldest go in turn, so that a latecomer passes a crowd and nobody waits for ever.
        let (number, waiter) = if queue.is_newest_next { queue.waiting.pop_last() } else { queue.waiting.pop_first() }?;
        queue.is_newest_next = !queue.is_newest_next;
        queue.admitted += 1;
        queue.young.insert(number);
        Some(waiter)
    }

    /// When `admit` has to be asked again if nobody enters or leaves.
    pub fn deadline_ms(&self) -> Option<u64> {
        let is_paced = self.queues.iter().any(|queue| queue.young.len() >= queue.pace && !queue.waiting.is_empty());
        is_paced.then_some((self.tick + 1) * TICK_MS)
    }

    fn may_start(&self, class: usize) -> bool {
        let (queue, dials) = (&self.queues[class], &self.queues[Class::Dial as usize]);
        if queue.waiting.is_empty() || queue.young.len() >= queue.pace {
            return false;
        }
        // While new connections wait, more attempts would only bury those of healthy callbacks. One keeps a class going.
        let yields = class != Class::Healthy as usize && queue.admitted > 0 && !dials.waiting.is_empty();
        let held =
            |class| self.queues[Class::Silent as usize..=class].iter().map(|queue| queue.admitted).sum::<usize>();
        let has_socket = || (class..self.queues.len()).all(|class| held(class) < self.queues[class].share);
        class == Class::Dial as usize || (!yields && has_socket())
    }
}
