//! Admission control: the one decision whether an attempt, or a new connection, may start.
//!
//! All threads share one set of queues. This file gives them a lock, the time, and a way to wake who waits.

mod queues;
#[cfg(test)]
mod tests;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio::time::Instant;

pub use self::queues::Class;
use self::queues::{Queues, Ticket};
use crate::model::time::millis;

pub struct Admission {
    queues: Mutex<Queues<Waker>>,
    origin: Instant,
    has_deadline: Notify,
}

impl Admission {
    pub fn new(sockets: usize, threads: usize) -> Arc<Self> {
        let queues = Queues::new(sockets, threads).into();
        Arc::new(Self { queues, origin: Instant::now(), has_deadline: Notify::new() })
    }

    pub fn request(self: &Arc<Self>, class: Class) -> Permit {
        Permit { ticket: self.change(|queues| queues.enter(class, Waker::noop().clone())), admission: self.clone() }
    }

    /// Admits those that only wait for time to pass. It has to run for as long as permits are requested.
    pub async fn keep_time(&self) {
        loop {
            self.has_deadline.notified().await;
            let deadline = self.queues.lock().deadline_ms();
            if let Some(deadline) = deadline {
                tokio::time::sleep_until(self.origin + Duration::from_millis(deadline)).await;
                self.change(|_| ());
            }
        }
    }

    /// Makes a change, and admits all who may start after it.
    fn change<T>(&self, change: impl FnOnce(&mut Queues<Waker>) -> T) -> T {
        let now_ms = millis(self.origin.elapsed());
        let mut queues = self.queues.lock();
        let result = change(&mut queues);
        let admitted: SmallVec<[Waker; 2]> = std::iter::from_fn(|| queues.admit(now_ms)).collect();
        let has_deadline = queues.deadline_ms().is_some();
        drop(queues);
        admitted.into_iter().for_each(Waker::wake);
        if has_deadline {
            self.has_deadline.notify_one();
        }
        result
    }
}

/// Ready once it is admitted. Dropping it frees its place, in the queue or among the admitted.
pub struct Permit {
    admission: Arc<Admission>,
    ticket: Ticket,
}

impl Permit {
    pub fn class(&self) -> Class {
        self.ticket.0
    }
}

impl Future for Permit {
    type Output = ();

    fn poll(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<()> {
        let mut queues = self.admission.queues.lock();
        let Some(waker) = queues.waiter(self.ticket) else { return Poll::Ready(()) };
        waker.clone_from(task.waker());
        Poll::Pending
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.admission.change(|queues| queues.leave(self.ticket));
    }
}
