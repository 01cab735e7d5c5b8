//! Shares out sockets and body memory, so that callbacks that hang cannot take them all.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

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

#[derive(Default)]
pub struct Socket {
    /// One from the share of the attempt's own standing, and one from that of each better one.
    shares: [Option<OwnedSemaphorePermit>; 3],
    window: Option<OwnedSemaphorePermit>,
    ramp: Option<Arc<Ramp>>,
}

impl Socket {
    /// Ends an attempt that did not time out.
    pub fn hand_on(self) {
        self.ramp.inspect(|ramp| ramp.give(1));
    }
}

pub struct Sockets {
    /// For each standing: all, three quarters and a quarter of the sockets.
    shares: [(Arc<Semaphore>, usize); 3],
    /// The further sockets of callbacks that answer. Being half of all, they are the same whether or not others hang.
    windows: Arc<Semaphore>,
    window_ramp: Arc<Ramp>,
    unproven_ramp: Arc<Ramp>,
    bodies: Arc<Semaphore>,
}

impl Sockets {
    pub fn new(most: usize, threads: usize) -> Self {
        Self {
            shares: [most, most * 3 / 4, most / 4].map(|size| (Arc::new(Semaphore::new(size.max(1))), size)),
            windows: Semaphore::new(most / 2).into(),
            window_ramp: Ramp::new(threads).into(),
            unproven_ramp: Ramp::new(threads).into(),
            bodies: Semaphore::new(BODY_BUDGET).into(),
        }
    }

    /// Waits for the socket of a subscription that has none.
    pub async fn first(&self, standing: Standing) -> Socket {
        let mut socket = Socket::default();
        for share in (0..=standing as usize).rev() {
            socket.shares[share] = self.shares[share].0.clone().acquire_owned().await.ok();
        }
        if standing != Standing::Proven {
            // Boxed, so that the many attempts that wait above are small.
            Box::pin(self.unproven_ramp.start()).await;
            socket.ramp = Some(self.unproven_ramp.clone());
        }
        socket
    }

    /// One more for a subscription that has `held`, if that leaves enough for first sockets. Nobody waits for these,
    /// so no event of a healthy callback queues behind those that hang. The more a subscription holds, the sooner it
    /// is refused, which evens out the windows of busy ones.
    pub fn spare(&self, standing: Standing, held: usize) -> Option<Socket> {
        let take = |share: &Arc<Semaphore>, reserve| {
            (share.available_permits() >= reserve + held).then(|| share.clone().try_acquire_owned().ok())?
        };
        let mut socket = Socket::default();
        let ramp = if standing == Standing::Proven {
            let (all, size) = &self.shares[0];
            (socket.window, socket.shares[0]) = (Some(take(&self.windows, 0)?), Some(take(all, size / 8)?));
            &self.window_ramp
        } else {
            for ((share, size), permit) in self.shares.iter().zip(&mut socket.shares).rev() {
                *permit = Some(take(share, size / 2)?);
            }
            &self.unproven_ramp
        };
        ramp.try_start().then(|| Socket { ramp: Some(ramp.clone()), ..socket })
    }

    /// Room to keep an event of `bytes` in memory, if there is some now.
    pub fn room(&self, standing: Standing, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let bodies = (standing != Standing::Doubtful).then(|| self.bodies.clone())?;
        bodies.try_acquire_many_owned(bytes.try_into().ok()?).ok()
    }
}
