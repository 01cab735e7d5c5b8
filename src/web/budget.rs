//! The memory that request bodies may hold together. Uploads that drag on cannot keep it from the others.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

/// A body up to this size may displace any upload that holds more than itself.
const SMALL_BYTES: usize = 1024 * 1024;
/// How long a body waits for the upload that it displaces to let go.
const HANDOVER: Duration = Duration::from_secs(1);

pub struct Budget {
    bytes: Arc<Semaphore>,
    /// Bodies that have had to wait for their sender and are not complete, oldest first.
    uploads: Mutex<BTreeMap<u64, Arc<Progress>>>,
    numbers: AtomicU64,
    /// An upload of this age may be displaced by any body.
    patience: Duration,
}

struct Progress {
    began: Instant,
    bytes: AtomicUsize,
    displaced: Notify,
}

/// One of the budget's uploads, until this is dropped.
pub struct Upload<'a> {
    budget: &'a Budget,
    number: u64,
    progress: Arc<Progress>,
}

impl Budget {
    pub fn new(bytes: usize, patience: Duration) -> Self {
        Self { bytes: Semaphore::new(bytes).into(), uploads: Mutex::default(), numbers: 0.into(), patience }
    }

    pub fn begin_upload(&self) -> Upload<'_> {
        let progress = Arc::new(Progress { began: Instant::now(), bytes: 0.into(), displaced: Notify::new() });
        let number = self.numbers.fetch_add(1, Relaxed);
        self.uploads.lock().insert(number, progress.clone());
        Upload { budget: self, number, progress }
    }

    /// Room for one more chunk of a body that is going to have `size` bytes.
    pub async fn take(&self, chunk: usize, size: usize, own: Option<&Upload<'_>>) -> Option<OwnedSemaphorePermit> {
        if let Ok(permit) = self.bytes.clone().try_acquire_many_owned(chunk as u32) {
            return Some(permit);
        }
        let must_yield = |(number, other): &(&u64, &Arc<Progress>)| {
            let held = other.bytes.load(Relaxed);
            own.is_none_or(|own| **number < own.number)
                && held > 0
                && (other.began.elapsed() > self.patience || (size <= SMALL_BYTES && held > size))
        };
        let mut freed = 0;
        while freed < chunk {
            let mut uploads = self.uploads.lock();
            let number = *uploads.iter().find(must_yield)?.0;
            let displaced = uploads.remove(&number)?;
            displaced.displaced.notify_one();
            freed += displaced.bytes.load(Relaxed);
        }
        timeout(HANDOVER, self.bytes.clone().acquire_many_owned(chunk as u32)).await.ok()?.ok()
    }
}

impl Upload<'_> {
    pub fn began(&self) -> Instant {
        self.progress.began
    }

    /// Returns if another body needs the `bytes` that this one holds.
    pub async fn displaced(&self, bytes: usize) {
        self.progress.bytes.store(bytes, Relaxed);
        self.progress.displaced.notified().await;
    }
}

impl Drop for Upload<'_> {
    fn drop(&mut self) {
        self.budget.uploads.lock().remove(&self.number);
    }
}
