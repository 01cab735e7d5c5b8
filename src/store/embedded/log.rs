//! The embedded event log.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use parking_lot::Mutex;
use rookery_actors::model::cursor::{Epochs, Position};
use rookery_actors::model::event::{Envelope, Event};
use rookery_actors::model::history::Entry;
use rookery_actors::model::key::Key;
use rookery_actors::store::{Appended, Bounds, EventLog, Order, StoreError, StoreResult};
use rookery_actors::supervisor::Supervisor;
use tokio::sync::{oneshot, watch};

use super::history::History;
use super::index::Index;
use super::segment_file::{Opener, plain_opener};
use super::segments::Segments;
use super::threads::Threads;
use super::writer::{Job, Writer};
use super::{EVENTS, HISTORY, INDEX};
use crate::config::Storage;
use crate::store::batch::Waiting;
use crate::store::damage::Damage;
use crate::store::recent::Recent;

/// What one read of consecutive events takes from the disk.
const READ_BYTES: usize = 512 * 1024;
const READERS: usize = 4;

/// What the log's threads share.
pub struct Files {
    pub dir: PathBuf,
    pub settings: Storage,
    pub segments: Segments,
    pub index: Index,
    pub history: History,
    pub recent: Recent,
    pub bounds: watch::Sender<Bounds>,
    pub epochs: Arc<Epochs>,
    /// The error of the latest write, until one succeeds.
    pub write_error: Mutex<Option<StoreError>>,
}

impl Files {
    pub fn get(&self, position: Position) -> Result<Option<Arc<Event>>> {
        if !self.holds(position) {
            return Ok(None);
        }
        match self.recent.get(position) {
            None => Ok(self.recent.keep(self.read(position, 0)?, position)),
            found => Ok(found),
        }
    }

    fn read(&self, position: Position, bytes: usize) -> Result<Vec<Event>> {
        let head = self.bounds.borrow().head;
        self.segments.read(position, head, bytes)
    }

    /// Reads no large payload. A damaged event has none, so that its source can send it again.
    pub fn envelope(&self, position: Position) -> Result<Option<Envelope>> {
        let large = if self.recent.get(position).is_none() { self.segments.envelope_of_large(position)? } else { None };
        let envelope = if large.is_none() { self.get(position)?.map(|event| event.envelope()) } else { large };
        Ok(envelope.filter(|_| !self.segments.damage.is_known(position)))
    }

    pub fn require_free_space(&self) -> StoreResult<()> {
        let (free, min_free) = (fs4::available_space(&self.dir).map_err(StoreError::failed)?, self.settings.min_free);
        if free < min_free.0 {
            return Err(StoreError::Full(format!(
                "the disk has {} free, less than storage.min_free ({min_free})",
                bytesize::ByteSize(free)
            )));
        }
        Ok(())
    }

    pub fn require_room(&self) -> StoreResult<()> {
        crate::store::require_within(self.settings.max_size, self.segments.bytes().1)?;
        self.require_free_space()
    }

    fn holds(&self, position: Position) -> bool {
        let bounds = self.bounds.borrow();
        bounds.trimmed < position && position <= bounds.head
    }
}

pub struct EmbeddedLog {
    files: Arc<Files>,
    jobs: flume::Sender<Job>,
    waiting: Waiting,
    readers: Threads,
    history_thread: Threads,
}

impl EmbeddedLog {
    pub fn open(dir: &Path, settings: &Storage, supervisor: &Supervisor) -> Result<Self> {
        Self::open_with(dir, settings, supervisor, plain_opener())
    }

    pub fn open_with(dir: &Path, settings: &Storage, supervisor: &Supervisor, opener: Opener) -> Result<Self> {
        let cache = settings.cache.0 as usize;
        let (segments, head, epochs) = Segments::open(&dir.join(EVENTS), opener)?;
        let (index, indexed) = Index::open(&dir.join(INDEX), cache / 4, &epochs, head, supervisor)?;
        let trimmed = segments.firsts().0 - 1;
        let mut indexed = indexed.max(trimmed);
        while indexed < head {
            let events = segments.read(indexed + 1, head, READ_BYTES)?;
            index.add(events.iter().filter(|event| event.position > indexed));
            // On a full disk the tables stay in memory, and deliveries can still go on.
            while index.write(&epochs).unwrap_or(false) {}
            indexed = events
                .last()
                .ok_or_else(|| anyhow::anyhow!("the event log lacks the file with position {}", indexed + 1))?
                .position;
        }
        let files = Arc::new(Files {
            dir: dir.into(),
            settings: settings.clone(),
            segments,
            index,
            history: History::new(&dir.join(HISTORY), settings.history_size.0),
            recent: Recent::new(cache * 3 / 4),
            bounds: watch::Sender::new(Bounds { trimmed, head }),
            epochs: epochs.into(),
            write_error: Mutex::default(),
        });
        let jobs = Writer::start(files.clone(), supervisor)?;
        Ok(Self {
            files,
            jobs,
            waiting: Waiting::default(),
            readers: Threads::new("log-reader", READERS, supervisor)?,
            history_thread: Threads::new("history", 1, supervisor)?,
        })
    }

    pub(in crate::store) fn damage(&self) -> &Damage {
        &self.files.segments.damage
    }

    /// Copies every event that has been accepted so far into a new log under `dir`.
    pub async fn copy(&self, dir: &Path) -> StoreResult<()> {
        let ((pinned, head), files, dir) = (self.ask(Job::Pin).await?, self.files.clone(), dir.join(EVENTS));
        let copied = tokio::task::spawn_blocking(move || files.segments.copy(pinned, head, &files.epochs, &dir));
        copied.await.map_err(StoreError::failed)?.map_err(StoreError::failed)
    }

    /// Closes the files cleanly, which spares the next start their repair.
    pub async fn close(&self) {
        let _ = self.ask(Job::Close).await;
    }

    async fn ask<T>(&self, job: impl FnOnce(oneshot::Sender<Result<T>>) -> Job) -> StoreResult<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.jobs.send(job(reply));
        answer.await.map_err(|_| StoreError::failed("the event log is closed"))?.map_err(StoreError::failed)
    }

    async fn on<T: Send + 'static>(
        &self,
        threads: &Threads,
        work: impl FnOnce(&Files) -> Result<T> + Send + 'static,
    ) -> StoreResult<T> {
        let files = self.files.clone();
        threads.run(move || work(&files)).await
    }
}

#[async_trait]
impl EventLog for EmbeddedLog {
    async fn append(&self, events: Vec<Event>) -> StoreResult<Vec<Appended>> {
        self.waiting.append(events, |append| drop(self.jobs.send(Job::Append(append)))).await
    }

    fn watch(&self) -> &watch::Sender<Bounds> {
        &self.files.bounds
    }

    async fn bounds(&self) -> StoreResult<Bounds> {
        Ok(*self.files.bounds.borrow())
    }

    fn epochs(&self) -> Arc<Epochs> {
        self.files.epochs.clone()
    }

    async fn read(&self, after: Position, limit: usize) -> StoreResult<Vec<Arc<Event>>> {
        let Bounds { trimmed, head } = *self.files.bounds.borrow();
        let after = after.max(trimmed);
        let limit = limit.min(head.saturating_sub(after) as usize);
        match self.files.recent.read(after, limit) {
            Some(events) => Ok(events),
            None => {
                let events = self.on(&self.readers, move |files| files.read(after + 1, READ_BYTES)).await?;
                Ok(events.into_iter().filter(|event| event.position > after).take(limit).map(Arc::new).collect())
            }
        }
    }

    async fn get(&self, position: Position) -> StoreResult<Option<Arc<Event>>> {
        if !self.files.holds(position) {
            return Ok(None);
        }
        match self.files.recent.get(position) {
            None => Box::pin(self.on(&self.readers, move |files| files.get(position))).await,
            found => Ok(found),
        }
    }

    async fn search(
        &self,
        keys: &[Key],
        range: RangeInclusive<Position>,
        order: Order,
        limit: usize,
    ) -> StoreResult<Vec<Position>> {
        let range = (*range.start()).max(self.files.bounds.borrow().trimmed + 1)..=*range.end();
        let (mut found, in_file) = self.files.index.search_memory(keys, &range, order, limit);
        if !in_file.is_empty() {
            let keys = keys.to_vec();
            found.extend(
                self.on(&self.readers, move |files| files.index.search_file(&keys, in_file, order, limit)).await?,
            );
        }
        Ok(crate::store::first_positions(found, order, limit))
    }

    async fn search_ids(&self, keys: RangeInclusive<Key>, limit: usize) -> StoreResult<Vec<Position>> {
        let trimmed = self.files.bounds.borrow().trimmed;
        let found =
            self.on(&self.readers, move |files| files.index.search_ranges([keys].into_iter(), trimmed, limit)).await?;
        Ok(crate::store::first_positions(found, Order::NewestFirst, limit))
    }

    async fn trim(&self, through: Position) -> StoreResult<()> {
        let before = self.files.bounds.borrow().trimmed;
        self.ask(|reply| Job::Trim(through, reply)).await?;
        if through > before { self.record(Vec::new()).await } else { Ok(()) }
    }

    async fn record(&self, entries: Vec<Entry>) -> StoreResult<()> {
        if !entries.is_empty() {
            self.files.require_free_space()?;
        }
        let trimmed = self.files.bounds.borrow().trimmed;
        self.on(&self.history_thread, move |files| files.history.write(entries, trimmed)).await
    }

    async fn history(
        &self,
        range: RangeInclusive<Position>,
        only_failures: bool,
    ) -> StoreResult<(Vec<Entry>, Position)> {
        self.on(&self.history_thread, move |files| files.history.read(range, only_failures)).await
    }

    async fn health(&self) -> StoreResult<()> {
        self.append(Vec::new()).await?;
        self.files.write_error.lock().clone().map_or(Ok(()), Err)
    }
}
