//! Shares out sockets and body memory, so that callbacks that hang cannot take them all.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use super::ramp::Ramp;

/// The large events that attempts keep in memory while they send them.
const BODY_BUDGET: usize = 24 * 1024 * 1024;

/// How a subscription's callback has behaved of late.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It answers.
    Proven,
    /// It has not been tried.
    Unknown,
    /// It timed out, or has an attempt out and has not answered just now.
    Doubtful,
}

/// The shares: all sockets, three quarters for callbacks that are not proven, and a quarter for the doubtful.
const ALL: usize = Standing::Proven as usize;
const DOUBTFUL: usize = Standing::Doubtful as usize;
/// The further sockets of callbacks that answer. Being half of all, they are the same whether or not others hang.
const WINDOWS: usize = 3;

/// Kept small, since in a wide outage thousands of attempts wait with one.
pub struct Socket {
    sockets: Arc<Sockets>,
    /// Of which shares it has a permit.
    permits: [bool; 4],
    is_ramped: bool,
}

impl Socket {
    /// Ends an attempt that did not time out.
    pub fn hand_on(self) {
        if self.is_ramped {
            self.ramp().give(1);
        }
    }

    fn ramp(&self) -> &Ramp {
        if self.permits[WINDOWS] { &self.sockets.window_ramp } else { &self.sockets.unproven_ramp }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let held = self.sockets.shares.iter().zip(self.permits).filter(|(_, has_permit)| *has_permit);
        held.for_each(|((share, _), _)| share.add_permits(1));
    }
}

pub struct Sockets {
    /// Each with its size.
    shares: [(Semaphore, usize); 4],
    window_ramp: Ramp,
    unproven_ramp: Ramp,
    bodies: Arc<Semaphore>,
}

impl Sockets {
    pub fn new(most: usize, threads: usize) -> Arc<Self> {
        Arc::new(Self {
            shares: [most, most * 3 / 4, most / 4, most / 2].map(|size| (Semaphore::new(size.max(1)), size)),
            window_ramp: Ramp::new(threads),
            unproven_ramp: Ramp::new(threads),
            bodies: Semaphore::new(BODY_BUDGET).into(),
        })
    }

    /// Waits for the socket of a subscription that has none: a permit of its standing, and of each better one.
    pub async fn first(self: &Arc<Self>, standing: Standing) -> Socket {
        let mut socket = Socket { sockets: self.clone(), permits: [false; 4], is_ramped: standing != Standing::Proven };
        for share in (ALL..=standing as usize).rev() {
            socket.permits[share] = self.shares[share].0.acquire().await.map(SemaphorePermit::forget).is_ok();
        }
        if socket.is_ramped {
            // Boxed, so that the many attempts that wait above are small.
            Box::pin(socket.ramp().start()).await;
        }
        socket
    }

    /// One more for a subscription that has `held`, if that leaves enough for first sockets. Nobody waits for these,
    /// so no event of a healthy callback queues behind those that hang. The more a subscription holds, the sooner it
    /// is refused, which evens out the windows of busy ones.
    pub fn spare(self: &Arc<Self>, standing: Standing, held: usize) -> Option<Socket> {
        let mut socket = Socket { sockets: self.clone(), permits: [false; 4], is_ramped: true };
        let mut take = |index: usize, eighths_to_leave: usize| {
            let (share, size) = &self.shares[index];
            socket.permits[index] =
                share.available_permits() >= size * eighths_to_leave / 8 + held && share.forget_permits(1) == 1;
            socket.permits[index]
        };
        let has_permits = if standing == Standing::Proven {
            take(WINDOWS, 0) && take(ALL, 1)
        } else {
            (ALL..=DOUBTFUL).rev().all(|share| take(share, 4))
        };
        (has_permits && socket.ramp().try_start()).then_some(socket)
    }

    /// Room to keep an event of `bytes` in memory, if there is some now.
    pub fn room(&self, standing: Standing, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let bodies = (standing != Standing::Doubtful).then(|| self.bodies.clone())?;
        bodies.try_acquire_many_owned(bytes.try_into().ok()?).ok()
    }
}
