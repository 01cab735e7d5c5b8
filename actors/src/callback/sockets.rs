//! Shares out sockets and body memory, so that callbacks that hang cannot take them all.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

/// Attempts that one thread has begun within the last `YOUNG_FOR`. That is some 25,000 a second to slow callbacks.
const YOUNG_ATTEMPTS: usize = 64;
const YOUNG_FOR: Duration = Duration::from_millis(2);

/// Bodies up to this size are covered by the socket itself.
const SMALL_BODY: usize = 16 * 1024;
/// The larger bodies in flight, for each standing.
const BODY_BUDGET: usize = 24 * 1024 * 1024;

/// How a subscription's callback has behaved of late.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It answers.
    Proven,
    /// It has not been tried.
    Unknown,
    /// It timed out, or keeps an earlier attempt waiting.
    Doubtful,
}

pub struct Sockets {
    /// An attempt needs a permit of its own standing and of each better one.
    sockets: [Semaphore; 3],
    bodies: [Semaphore; 3],
}

impl Sockets {
    pub fn new(most: usize) -> Self {
        Self {
            sockets: [most, most * 3 / 4, most / 4].map(|share| Semaphore::new(share.max(1))),
            bodies: [BODY_BUDGET; 3].map(Semaphore::new),
        }
    }

    pub async fn socket(&self, standing: Standing) -> [Option<SemaphorePermit<'_>>; 3] {
        let mut permits = [None, None, None];
        for share in (0..=standing as usize).rev() {
            permits[share] = self.sockets[share].acquire().await.ok();
        }
        permits
    }

    /// Room for a body of `bytes`, if there is some now.
    pub fn try_body(&self, standing: Standing, bytes: usize) -> Option<SemaphorePermit<'_>> {
        self.bodies[standing as usize].try_acquire_many(weight(bytes)).ok()
    }

    pub async fn body(&self, standing: Standing, bytes: usize) -> Option<SemaphorePermit<'_>> {
        self.bodies[standing as usize].acquire_many(weight(bytes)).await.ok()
    }
}

/// Runs an attempt once few others on this thread have only just begun.
///
/// When it is the router that is the limit, every window would otherwise fill, and thousands of connections with cold
/// buffers would do the work that a few dozen warm ones do in half the time. A slow callback soon makes way.
pub async fn in_turn<F: Future>(attempt: impl FnOnce() -> F) -> F::Output {
    thread_local! {
        static YOUNG: Arc<Semaphore> = Arc::new(Semaphore::new(YOUNG_ATTEMPTS));
    }
    let turn = YOUNG.with(Arc::clone).acquire_owned().await;
    // Boxed only now, so that an attempt that waits is small.
    let mut attempt = Box::pin(attempt());
    if let Ok(outcome) = tokio::time::timeout(YOUNG_FOR, &mut attempt).await {
        return outcome;
    }
    drop(turn);
    attempt.await
}

fn weight(bytes: usize) -> u32 {
    bytes.saturating_sub(SMALL_BODY).min(BODY_BUDGET) as u32
}
