//! Counts the events that a subscription had not delivered when it ended or was suspended.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::catalogs::Catalogs;
use crate::model::count::Count;
use crate::model::cursor::Position;
use crate::model::history::Verdict;
use crate::model::progress::{Progress, Waiting};
use crate::model::selector::Selector;
use crate::model::subscription::Status;
use crate::model::time::Moment;
use crate::shared::Shared;
use crate::store::{Bounds, Saved};

/// Generations that are remembered as counted. An end is reported by the actor, and soon after by whoever stored it.
const REMEMBERED: usize = 2_048;
/// Counts that may wait to read the log. Past that, what is known without it is counted.
const QUEUED: usize = 10_000;

/// What a generation of a subscription left unsettled.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unsettled {
    generation: u64,
    login: Box<str>,
    workspace: Box<str>,
    name: Box<str>,
    arguments: Box<str>,
    lease_end: Moment,
    waiting: Waiting,
    retries: u64,
}

impl Unsettled {
    /// `None` for one that took no events.
    pub fn of(saved: Saved) -> Option<Box<Self>> {
        let record = &saved.subscription;
        let progress = Progress::resume(saved.progress, record.start, saved.routed);
        (record.status == Status::Active).then(|| {
            Box::new(Self {
                generation: record.generation,
                login: record.login.clone(),
                workspace: record.workspace.clone(),
                name: record.name.clone(),
                arguments: record.arguments.clone(),
                lease_end: record.lease_end,
                retries: progress.retries.iter().filter(|attempt| attempt.kind.is_event()).count() as u64,
                waiting: progress.waiting,
            })
        })
    }
}

pub struct Drops {
    shared: Arc<Shared>,
    catalogs: Arc<Catalogs>,
    counted: Mutex<VecDeque<u64>>,
    queued: Arc<Semaphore>,
    /// One at a time reads the log, so that deliveries keep their speed.
    reading: tokio::sync::Mutex<()>,
}

impl Drops {
    pub fn new(shared: Arc<Shared>, catalogs: Arc<Catalogs>) -> Self {
        let queued = Semaphore::new(QUEUED).into();
        Self { shared, catalogs, counted: Mutex::default(), queued, reading: Default::default() }
    }

    /// Counts each generation once: at once if that is possible, and otherwise from the log in the background.
    pub fn count(self: &Arc<Self>, unsettled: Option<Box<Unsettled>>) {
        let Some(unsettled) = unsettled.filter(|unsettled| self.is_new(unsettled.generation)) else { return };
        let Shared { metrics, reader, .. } = &*self.shared;
        metrics.count_drops(Verdict::Dropped, Count::exact(unsettled.retries));
        let (known, head) = (unsettled.waiting.count, reader.log.watch().borrow().head);
        if unsettled.waiting.uncounted_after(known) >= head {
            let is_exact = known.is_exact || !unsettled.waiting.has_expired;
            return metrics.count_drops(Verdict::Dropped, Count { is_exact, ..known });
        }
        let Unsettled { workspace, name, arguments, .. } = &*unsettled;
        let selector = Selector::stored(&self.catalogs.for_sources.borrow(), workspace, name, arguments);
        let (Some(selector), Ok(place)) = (selector, self.queued.clone().try_acquire_owned()) else {
            return metrics.count_drops(Verdict::Dropped, Count::at_least(known.value));
        };
        let drops = self.clone();
        actix_rt::spawn(async move {
            let _held = (place, drops.reading.lock().await);
            let count = drops.count_in_log(selector, &unsettled, head).await;
            drops.shared.metrics.count_drops(Verdict::Dropped, count.unwrap_or(Count::at_least(known.value)));
        });
    }

    fn is_new(&self, generation: u64) -> bool {
        let mut counted = self.counted.lock();
        let is_new = !counted.contains(&generation);
        if is_new {
            counted.truncate(REMEMBERED - 1);
            counted.push_front(generation);
        }
        is_new
    }

    /// `None` if the log cannot be read.
    async fn count_in_log(&self, selector: Selector, unsettled: &Unsettled, head: Position) -> Option<Count> {
        let selector = &self.shared.directory.with_rules_of(&unsettled.login, selector).await.ok()?;
        let (reader, waiting) = (&self.shared.reader, &unsettled.waiting);
        let after = waiting.uncounted_after(waiting.count);
        let through = match unsettled.lease_end {
            end if end < Moment::now() => reader.last_before(end, Bounds { trimmed: after, head }).await.ok()?,
            _ => head,
        };
        let mut count = reader.count_waiting(selector, waiting, waiting.count, through).await.ok()?;
        let has_lost_some =
            reader.log.watch().borrow().trimmed > after || (waiting.has_expired && !waiting.count.is_exact);
        count.is_exact &= !has_lost_some;
        Some(count)
    }
}
