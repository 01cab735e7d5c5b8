//! The embedded state store: tables in memory, and one thread that commits changes to sled in groups.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use parking_lot::{Mutex, RwLock};
use rookery_actors::model::cursor::Position;
use rookery_actors::model::error::Chain;
use rookery_actors::model::subscription::{Partitions, Subscription, SubscriptionId};
use rookery_actors::model::time::Moment;
use rookery_actors::store::{
    Checkpoint, Document, DocumentWrite, Saved, StateStore, StoreError, StoreResult, SubscriptionWrite, Written,
};
use rookery_actors::supervisor::Supervisor;
use tokio::sync::oneshot;

use super::damaged::{fatal_if_damaged, noticing_damage};
use super::state_file::{Changes, FOLDER, StateFile, db_path};
use super::tables::Tables;
use crate::secrets::Sealer;
use crate::store::rate_limit::RateLimits;

const QUEUE: usize = 4096;

/// All of the state at one moment.
pub struct Dump {
    pub saved: Vec<Saved>,
    /// Each with its kind and id.
    pub documents: Vec<(String, String, Arc<Document>)>,
    pub routed: Position,
}

/// A group of writes: made in memory first, so that each sees those before it, and undone if the commit fails.
struct Group<'a> {
    tables: &'a RwLock<Tables>,
    changes: Changes,
    undo: Vec<Undo>,
}

type Undo = Box<dyn FnOnce(&mut Tables)>;
type Answer = Box<dyn FnOnce(StoreResult<()>)>;
type Read = Box<dyn FnOnce(StoreResult<(&StateFile, &Tables)>) + Send>;

enum Job {
    Write(Box<dyn FnOnce(&mut Group) -> Answer + Send>),
    Read(Read),
}

pub struct EmbeddedState {
    tables: Arc<RwLock<Tables>>,
    jobs: flume::Sender<Job>,
    rate_limits: Mutex<RateLimits>,
    /// The furthest position that it named when it was opened.
    pub(super) reach: Position,
}

struct Writer {
    dir: PathBuf,
    sealer: Sealer,
    supervisor: Supervisor,
    /// `None` after an error, since sled then refuses everything until it is opened again.
    file: Option<StateFile>,
    tables: Arc<RwLock<Tables>>,
}

impl Writer {
    fn run(mut self, queue: flume::Receiver<Job>) {
        loop {
            let first = match if self.file.is_some() {
                queue.recv().map_err(Into::into)
            } else {
                queue.recv_timeout(Duration::from_secs(1))
            } {
                Err(flume::RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            let is_open = self.reopen();
            let mut group = Group { tables: &self.tables, changes: Changes::default(), undo: Vec::new() };
            let (mut answers, mut reads) = (Vec::new(), Vec::new());
            for job in first.into_iter().chain(queue.drain()) {
                match job {
                    Job::Write(write) => answers.push(write(&mut group)),
                    Job::Read(read) => reads.push(read),
                }
            }
            let outcome = match &mut self.file {
                Some(file) if !group.changes.is_empty() => {
                    let written = noticing_damage(&db_path(&self.dir), || file.write(&group.changes));
                    fatal_if_damaged(written, &self.supervisor).map_err(StoreError::failed)
                }
                _ => is_open,
            };
            if let Err(error) = &outcome {
                group.undo.into_iter().rev().for_each(|undo| undo(&mut self.tables.write()));
                if self.file.take().is_some() {
                    tracing::error!(error = %Chain(error), "the state store cannot be written, and is opened again");
                }
            }
            if let (Ok(()), Some(routed)) = (&outcome, group.changes.routed) {
                self.tables.write().routed = routed;
            }
            answers.into_iter().for_each(|answer| answer(outcome.clone()));
            let tables = self.tables.read();
            reads.into_iter().for_each(|read| {
                read(
                    self.file
                        .as_ref()
                        .map(|file| (file, &*tables))
                        .ok_or_else(|| StoreError::failed("the state store is not open")),
                )
            });
        }
    }

    fn reopen(&mut self) -> StoreResult<()> {
        if self.file.is_none() {
            // To open a damaged file is to cut it off, before a salvage has seen it.
            self.supervisor.failure().map_or(Ok(()), |reason| Err(StoreError::failed(reason)))?;
            let opened = fatal_if_damaged(StateFile::open(&self.dir, &self.sealer), &self.supervisor);
            let file = opened.map_err(StoreError::failed)?;
            // The write that failed may be on the disk all the same.
            *self.tables.write() = file.load().map_err(StoreError::failed)?;
            self.file = Some(file);
        }
        Ok(())
    }
}

impl Group<'_> {
    fn subscription(&mut self, write: SubscriptionWrite) -> Written {
        let mut tables = self.tables.write();
        let old = tables.subscriptions.items.get(&write.id).cloned();
        if old.as_ref().map(|old| old.revision) != write.old {
            return Written::Conflict;
        }
        let SubscriptionWrite { id, new, limit, .. } = write;
        let adds_one = |new: &Arc<Subscription>| new.takes_room() && !old.as_ref().is_some_and(|old| old.takes_room());
        if new.as_ref().is_some_and(|new| adds_one(new) && tables.room_taken(&new.organization) >= limit) {
            return Written::NoRoom;
        }
        if old.as_ref().map(|old| old.generation) != new.as_ref().map(|new| new.generation) {
            self.changes.set_progress(id, new.as_ref().and_then(|new| new.first_progress()).as_ref());
        }
        self.changes.subscriptions.insert(id, new.clone());
        tables.set_subscription(id, new);
        self.undo.push(Box::new(move |tables| drop(tables.set_subscription(id, old))));
        Written::Done
    }

    fn document(&mut self, DocumentWrite { kind, id, old, new, .. }: DocumentWrite) -> bool {
        let (mut tables, new) = (self.tables.write(), new.map(Arc::new));
        if tables.document(kind, &id) != old.as_ref() {
            return false;
        }
        self.changes.documents.insert((kind.into(), id.clone()), new.clone());
        tables.set_document(kind, &id, new);
        self.undo.push(Box::new(move |tables| drop(tables.set_document(kind, &id, old))));
        true
    }

    fn checkpoint(&mut self, checkpoint: &Checkpoint) {
        let tables = self.tables.read();
        for row in checkpoint.rows.iter().filter(|row| {
            tables.subscriptions.items.get(&row.id).is_some_and(|record| record.generation == row.generation)
        }) {
            self.changes.set_progress(row.id, row.progress.as_ref());
        }
        self.changes.routed = self.changes.routed.max(Some(checkpoint.routed.max(tables.routed)));
    }
}

impl EmbeddedState {
    pub fn open(dir: &Path, sealer: &Sealer, supervisor: &Supervisor) -> Result<Self> {
        let file = StateFile::open(dir, sealer)?;
        let (tables, reach) = (Arc::new(RwLock::new(file.load()?)), file.reach);
        let writer = Writer {
            dir: dir.into(),
            sealer: sealer.clone(),
            supervisor: supervisor.clone(),
            file: Some(file),
            tables: tables.clone(),
        };
        let (jobs, queue) = flume::bounded(QUEUE);
        supervisor.thread("state-writer", move || writer.run(queue))?;
        Ok(Self { tables, jobs, rate_limits: Mutex::default(), reach })
    }

    pub async fn dump(&self) -> StoreResult<Dump> {
        self.read(|file, tables| {
            let of_kind = |(kind, documents): (&String, &super::tables::Tagged<String, Document>)| {
                documents
                    .items
                    .iter()
                    .map(|(id, document)| (kind.clone(), id.clone(), document.clone()))
                    .collect::<Vec<_>>()
            };
            let saved = with_progress(tables.subscriptions.items.values(), file.progress(None)?, tables);
            Ok(Dump { saved, documents: tables.documents.iter().flat_map(of_kind).collect(), routed: tables.routed })
        })
        .await
    }

    /// Makes a new store in the data folder `dir` that holds the dump.
    pub fn restore(dump: Dump, dir: &Path, sealer: &Sealer) -> Result<()> {
        std::fs::create_dir(dir.join(FOLDER))?;
        let mut file = StateFile::open(dir, sealer)?;
        for chunk in dump.saved.chunks(10_000) {
            let mut changes = Changes::default();
            for Saved { subscription, progress, .. } in chunk {
                changes.subscriptions.insert(subscription.id, Some(subscription.clone()));
                changes.set_progress(subscription.id, progress.as_ref());
            }
            file.write(&changes)?;
        }
        let documents = dump.documents.into_iter().map(|(kind, id, document)| ((kind, id), Some(document))).collect();
        file.write(&Changes { documents, routed: Some(dump.routed), ..Changes::default() })
    }

    async fn write<T: Send + 'static>(&self, change: impl FnOnce(&mut Group) -> T + Send + 'static) -> StoreResult<T> {
        self.ask(|reply| {
            Job::Write(Box::new(|group| {
                let result = change(group);
                Box::new(|outcome| drop(reply.send(outcome.map(|()| result))))
            }))
        })
        .await
    }

    /// Reads between two commits, when the file and the tables agree.
    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&StateFile, &Tables) -> Result<T> + Send + 'static,
    ) -> StoreResult<T> {
        self.ask(|reply| {
            Job::Read(Box::new(|open| {
                drop(reply.send(open.and_then(|(file, tables)| read(file, tables).map_err(StoreError::failed))))
            }))
        })
        .await
    }

    async fn ask<T>(&self, job: impl FnOnce(oneshot::Sender<StoreResult<T>>) -> Job) -> StoreResult<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.jobs.send_async(job(reply)).await;
        answer.await.map_err(|_| StoreError::failed("the state store is closed"))?
    }
}

fn with_progress<'a>(
    records: impl Iterator<Item = &'a Arc<Subscription>>,
    mut progress: HashMap<SubscriptionId, rookery_actors::model::progress::Progress>,
    tables: &Tables,
) -> Vec<Saved> {
    records
        .map(|record| Saved {
            subscription: record.clone(),
            progress: progress.remove(&record.id),
            routed: tables.routed,
        })
        .collect()
}

#[async_trait]
impl StateStore for EmbeddedState {
    async fn subscription(&self, id: SubscriptionId) -> StoreResult<Option<Arc<Subscription>>> {
        Ok(self.tables.read().subscriptions.items.get(&id).cloned())
    }

    async fn subscriptions(
        &self,
        tags: &[String],
        after: Option<SubscriptionId>,
        limit: usize,
    ) -> StoreResult<Vec<Arc<Subscription>>> {
        Ok(self.tables.read().subscriptions.list(tags, after, limit))
    }

    async fn room_taken(&self, organization: &str) -> StoreResult<u64> {
        Ok(self.tables.read().room_taken(organization))
    }

    async fn write_subscription(&self, write: SubscriptionWrite) -> StoreResult<Written> {
        self.write(|group| group.subscription(write)).await
    }

    async fn checkpoint(&self, checkpoint: Checkpoint) -> StoreResult<()> {
        self.write(move |group| group.checkpoint(&checkpoint)).await
    }

    async fn routed(&self) -> StoreResult<Position> {
        Ok(self.tables.read().routed)
    }

    async fn saved(&self, id: SubscriptionId) -> StoreResult<Option<Saved>> {
        self.read(move |file, tables| {
            Ok(with_progress(tables.subscriptions.items.get(&id).into_iter(), file.progress(Some(id))?, tables).pop())
        })
        .await
    }

    async fn saved_in(&self, partitions: Partitions) -> StoreResult<Vec<Saved>> {
        self.read(move |file, tables| {
            Ok(with_progress(
                tables.subscriptions.items.values().filter(|record| partitions.contain(record.id)),
                file.progress(None)?,
                tables,
            ))
        })
        .await
    }

    async fn document(&self, kind: &'static str, id: &str) -> StoreResult<Option<Arc<Document>>> {
        Ok(self.tables.read().document(kind, id).cloned())
    }

    async fn documents(
        &self,
        kind: &'static str,
        tags: &[String],
        after: &str,
        limit: usize,
    ) -> StoreResult<Vec<Arc<Document>>> {
        Ok(self
            .tables
            .read()
            .documents
            .get(kind)
            .map(|documents| documents.list(tags, Some(after.into()), limit))
            .unwrap_or_default())
    }

    async fn write_document(&self, write: DocumentWrite) -> StoreResult<bool> {
        self.write(|group| group.document(write)).await
    }

    async fn take_token(&self, key: &str, per_minute: u64, now: Moment) -> StoreResult<Result<(), Duration>> {
        Ok(self.rate_limits.lock().take(key, per_minute, now))
    }

    async fn health(&self) -> StoreResult<()> {
        // The writer answers with its error while it cannot open the store again.
        self.write(|_| ()).await
    }
}
