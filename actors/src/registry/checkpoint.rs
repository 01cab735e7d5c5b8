//! Gathers the actors' rows into checkpoints.

use std::ops::Add;
use std::sync::Arc;

use actix::Addr;
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::mpsc;

use super::{Ask, Collect, Collection, Registry};
use crate::model::count::Count;
use crate::model::cursor::Position;
use crate::model::progress::{Kind, Progress};
use crate::model::subscription::{Partitions, SubscriptionId};
use crate::shared::Shared;
use crate::store::{Checkpoint, Row, StoreResult};

const RETRIES_PER_SLICE: usize = 10_000;

/// What has been collected and not yet stored. An actor reports a change once, so nothing here may be forgotten.
#[derive(Default)]
pub struct Ledger {
    unwritten: FxHashMap<SubscriptionId, Row>,
    /// Actors that were asked and did not answer. No checkpoint is safe until they have.
    pub missing: Vec<SubscriptionId>,
    stored: (Position, Partitions),
}

impl Ledger {
    /// The checkpoint to store after a collection, if one is safe and has any news.
    pub fn collected(
        &mut self,
        collection: Collection,
        answers: Vec<(SubscriptionId, Option<Row>)>,
    ) -> Option<Checkpoint> {
        let Collection { routed, partitions, mut asked } = collection;
        if answers.len() == asked.len() {
            asked.clear();
        } else {
            let answered: FxHashSet<_> = answers.iter().map(|(id, _)| *id).collect();
            asked.retain(|id| !answered.contains(id));
        }
        self.missing = asked;
        self.unwritten.extend(answers.into_iter().filter_map(|(id, row)| Some((id, row?))));
        if !self.missing.is_empty()
            || partitions.is_empty()
            || (self.unwritten.is_empty() && self.stored == (routed, partitions))
        {
            return None;
        }
        // Rows of a partition that is still being adopted wait until checkpoints speak for it.
        let rows = self.unwritten.extract_if(|id, _| partitions.contain(*id)).map(|(_, row)| row).collect();
        Some(Checkpoint { partitions, routed, rows: Arc::new(rows) })
    }

    pub fn written(&mut self, checkpoint: Checkpoint, is_stored: bool) {
        if is_stored {
            self.stored = (checkpoint.routed, checkpoint.partitions);
            self.unwritten.shrink_to_fit();
        } else {
            self.unwritten.extend(Arc::unwrap_or_clone(checkpoint.rows).into_iter().map(|row| (row.id, row)));
        }
    }
}

#[derive(Default)]
pub struct Checkpointer {
    ledger: Ledger,
    backlog: FxHashMap<SubscriptionId, Backlog>,
}

/// What a subscription's latest row names.
struct Backlog {
    waiting: Count,
    retries: usize,
    oldest: Position,
}

impl Checkpointer {
    /// In a wide outage the rows are large, so they are stored in slices, and only the last moves the routed position.
    /// A row that is newer than that position loses nothing in a crash.
    pub async fn run(&mut self, shared: &Shared, registry: &Addr<Registry>) -> StoreResult<()> {
        let again = std::mem::take(&mut self.ledger.missing);
        let Collection { routed, partitions, mut asked } = registry.send(Collect { again }).await?;
        // Neighbours in the store are written together.
        asked.sort_unstable();
        loop {
            let mut retries = 0;
            let fits = |id: &&SubscriptionId| {
                let is_room = retries < RETRIES_PER_SLICE;
                retries += self.backlog.get(id).map_or(0, |backlog| backlog.retries);
                is_room
            };
            let slice = asked.split_off(asked.len() - asked.iter().rev().take_while(fits).count());
            let (rows, mut replies) = mpsc::unbounded_channel();
            registry.do_send(Ask { ids: slice.clone(), rows });
            let mut answers = Vec::with_capacity(slice.len());
            while replies.recv_many(&mut answers, 4096).await > 0 {}
            answers
                .iter()
                .filter_map(|(_, row)| row.as_ref())
                .for_each(|row| self.tally(row.id, row.progress.as_ref()));

            let collection = Collection { routed: if asked.is_empty() { routed } else { 0 }, partitions, asked: slice };
            let mut result = Ok(());
            if let Some(checkpoint) = self.ledger.collected(collection, answers) {
                tracing::debug!(rows = checkpoint.rows.len(), is_slice = !asked.is_empty(), "checkpoint");
                result = shared.state.checkpoint(checkpoint.clone()).await;
                self.ledger.written(checkpoint, result.is_ok());
            }
            if asked.is_empty() || result.is_err() || !self.ledger.missing.is_empty() {
                self.ledger.missing.extend(asked);
                return result;
            }
        }
    }

    /// Forgets the rows of partitions that another router takes over.
    pub fn release(&mut self, partitions: Partitions) {
        self.ledger.unwritten.retain(|id, _| !partitions.contain(*id));
    }

    pub fn tally(&mut self, id: SubscriptionId, progress: Option<&Progress>) {
        let Some(progress) = progress else {
            self.backlog.remove(&id);
            return;
        };
        let retried =
            progress.retries.iter().filter(|attempt| attempt.kind == Kind::Event).map(|attempt| attempt.position);
        let oldest = retried.chain(progress.waiting.after.map(|position| position + 1)).min().unwrap_or(Position::MAX);
        self.backlog
            .insert(id, Backlog { waiting: progress.waiting.deliverable(), retries: progress.retries.len(), oldest });
    }

    /// How many deliveries the running subscriptions have unsettled, and the position of the oldest.
    pub fn backlog(&mut self, actors: &super::Actors) -> (Count, Option<Position>) {
        self.backlog.retain(|id, _| actors.slot(*id).is_some());
        let count = self
            .backlog
            .values()
            .map(|backlog| backlog.waiting + Count::exact(backlog.retries as u64))
            .fold(Count::exact(0), Count::add);
        (count, self.backlog.values().map(|backlog| backlog.oldest).min())
    }
}
