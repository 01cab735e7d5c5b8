//! Stores what the actors have done: their checkpoints, and the history of their attempts.

use std::sync::Arc;

use actix::Addr;
use tokio::sync::Mutex;

use super::background::detached;
use crate::model::subscription::Partitions;
use crate::model::time::Moment;
use crate::registry::checkpoint::Checkpointer;
use crate::registry::{Actors, Adopt, Registry, Release};
use crate::shared::Shared;
use crate::store::StoreResult;
use crate::subscription::Launch;

pub struct Recorder {
    shared: Arc<Shared>,
    registry: Addr<Registry>,
    actors: Actors,
    checkpointer: Mutex<Checkpointer>,
    writing_history: Mutex<()>,
}

impl Recorder {
    pub(super) fn new(shared: Arc<Shared>, registry: Addr<Registry>, actors: Actors) -> Self {
        Self { shared, registry, actors, checkpointer: Mutex::default(), writing_history: Mutex::default() }
    }

    pub async fn checkpoint(self: &Arc<Self>) -> StoreResult<()> {
        let recorder = self.clone();
        detached(async move { recorder.checkpointer.lock().await.run(&recorder.shared, &recorder.registry).await })
            .await
    }

    /// Starts actors, whose backlog counts from then on. Checkpoints speak for `complete` afterwards.
    pub(super) async fn adopt(&self, launches: Vec<Launch>, complete: Partitions) -> StoreResult<()> {
        let mut checkpointer = self.checkpointer.lock().await;
        launches.iter().for_each(|launch| checkpointer.tally(launch.live.record.id, launch.progress.as_ref()));
        Ok(self.registry.send(Adopt { launches, complete }).await?)
    }

    /// Stops the actors of these partitions between two checkpoints, and forgets their rows.
    pub(super) async fn release(&self, partitions: Partitions) -> StoreResult<()> {
        let mut checkpointer = self.checkpointer.lock().await;
        checkpointer.release(partitions);
        Ok(self.registry.send(Release(partitions)).await?)
    }

    pub(super) async fn write_history(&self) -> StoreResult<()> {
        let _writing = self.writing_history.lock().await;
        let entries = std::mem::take(&mut *self.shared.journal.lock());
        let count = entries.len() as u64;
        if count == 0 {
            return Ok(());
        }
        self.shared
            .reader
            .log
            .record(entries)
            .await
            .inspect_err(|_| _ = self.shared.metrics.history_dropped.inc_by(count))
    }

    pub(super) async fn measure_backlog(&self) -> StoreResult<()> {
        let (count, oldest) = self.checkpointer.lock().await.backlog(&self.actors);
        let (log, metrics) = (&self.shared.reader.log, &self.shared.metrics);
        let trimmed = log.watch().borrow().trimmed;
        let oldest = if let Some(position) = oldest { log.get(position.max(trimmed + 1)).await? } else { None };
        metrics.set_backlog(count);
        metrics.backlog_age.set(oldest.map_or(0, |event| Moment::now().since(event.accepted_at).as_secs() as i64));
        Ok(())
    }
}
