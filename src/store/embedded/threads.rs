//! A fixed number of threads for work that blocks on the disk.

use anyhow::Result;
use rookery_actors::store::{StoreError, StoreResult};
use rookery_actors::supervisor::Supervisor;
use tokio::sync::oneshot;

type Work = Box<dyn FnOnce() + Send>;

/// Callers wait when the queue is full, so the reads in memory are bounded by the threads.
pub struct Threads(flume::Sender<Work>);

impl Threads {
    pub fn new(name: &'static str, count: usize, supervisor: &Supervisor) -> Result<Self> {
        let (sender, receiver) = flume::bounded::<Work>(1024);
        for _ in 0..count {
            let receiver = receiver.clone();
            supervisor.thread(name, move || receiver.iter().for_each(|work| work()))?;
        }
        Ok(Self(sender))
    }

    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> StoreResult<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send_async(Box::new(move || drop(reply.send(work())))).await;
        answer.await.map_err(|_| StoreError::failed("a storage thread panicked"))?.map_err(StoreError::failed)
    }
}
