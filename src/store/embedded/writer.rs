//! The log's one writer, which commits whatever has gathered, and the thread that writes the index behind it.

use std::fs::File;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use rookery_actors::failure_log::FailureLog;
use rookery_actors::model::cursor::Position;
use rookery_actors::model::error::Cause;
use rookery_actors::model::time::Moment;
use rookery_actors::store::{Bounds, StoreError, StoreResult};
use rookery_actors::supervisor::Supervisor;
use tokio::sync::oneshot;

use super::damaged::fatal_if_damaged;
use super::index::Sweep;
use super::log::Files;
use crate::store::SEGMENTS_PER_RETENTION;
use crate::store::batch::{Append, Batch};
use crate::store::stamp::Stamper;

/// A file is sealed at this size, which bounds the repair after a crash.
const SEGMENT_BYTES: usize = 128 * 1024 * 1024;
/// With this many tables of the index unwritten, appends wait for it.
const UNWRITTEN_TABLES: usize = 3;
const INDEX_PATIENCE: Duration = Duration::from_secs(10);

/// The log's files, and the position at which they end.
pub type Pinned = (Vec<(Position, File)>, Position);

pub enum Job {
    Append(Append),
    Trim(Position, oneshot::Sender<Result<()>>),
    Pin(oneshot::Sender<Result<Pinned>>),
    Close(oneshot::Sender<Result<()>>),
}

pub struct Writer {
    files: Arc<Files>,
    supervisor: Supervisor,
    indexer: (flume::Sender<()>, JoinHandle<()>),
    stamper: Stamper,
    floor: Moment,
    /// When the open file got its first event, and about how large it is.
    open_since: Option<Moment>,
    open_bytes: usize,
    /// While it is failing, the last commit may have left events beyond the head.
    failure_log: FailureLog,
}

impl Writer {
    pub fn start(files: Arc<Files>, supervisor: &Supervisor) -> Result<flume::Sender<Job>> {
        // Bounded by the bytes that `Waiting` lets in.
        let (jobs, queue) = flume::unbounded();
        let (wake, wakes) = flume::bounded(1);
        let indexed = files.clone();
        let indexer = supervisor.thread("log-index", move || keep_index(&indexed, &wakes))?;
        let time_of = |position| anyhow::Ok(files.get(position)?.map(|event| event.accepted_at));
        let head = files.bounds.borrow().head;
        let floor = match files.segments.floor() {
            Moment(0) => time_of(head)?.filter(|time| *time != Moment::NEVER).unwrap_or_default(),
            floor => floor,
        };
        let open_since = time_of(files.segments.firsts().1)?;
        let writer = Self {
            open_bytes: files.segments.bytes().0 as usize,
            files,
            supervisor: supervisor.clone(),
            indexer: (wake, indexer),
            stamper: Stamper::new(Moment::now()),
            floor,
            open_since,
            failure_log: FailureLog::new("writing the event log"),
        };
        supervisor.thread("log-writer", move || writer.run(queue))?;
        Ok(jobs)
    }

    fn run(mut self, queue: flume::Receiver<Job>) {
        let mut closed = None;
        while closed.is_none()
            && let Ok(first) = queue.recv()
        {
            // A commit costs as much as some ten requests. On a busy core, let those that are ready join this one.
            std::thread::yield_now();
            let mut appends = Vec::new();
            for job in [first].into_iter().chain(queue.drain()) {
                match job {
                    Job::Append(append) => appends.push(append),
                    Job::Trim(through, reply) => drop(reply.send(self.trim(through))),
                    Job::Pin(reply) => {
                        drop(reply.send(self.roll().and_then(|head| Ok((self.files.segments.pin()?, head)))))
                    }
                    Job::Close(reply) => closed = Some(reply),
                }
            }

            if !appends.is_empty() {
                let mut batch = Batch::new(appends);
                let outcome = self
                    .files
                    .require_room()
                    .and_then(|()| self.wait_for_index())
                    .and_then(|()| self.commit(&mut batch).map_err(StoreError::failed));
                batch.answer(outcome);
            }
        }
        let (wake, indexer) = self.indexer;
        drop((wake, queue));
        let _ = indexer.join();
        self.files.segments.close();
        self.files.index.close();
        self.files.history.close();
        closed.map(|reply| reply.send(Ok(())));
    }

    fn wait_for_index(&self) -> StoreResult<()> {
        let began = Instant::now();
        while self.files.index.unwritten_tables() >= UNWRITTEN_TABLES {
            if began.elapsed() > INDEX_PATIENCE {
                return Err(StoreError::Busy);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    fn commit(&mut self, batch: &mut Batch) -> Result<()> {
        if self.open_bytes >= SEGMENT_BYTES {
            self.roll()?;
        }
        let files = self.files.clone();
        let bounds @ Bounds { trimmed, head } = *files.bounds.borrow();
        let mut positions =
            files.index.search_ranges(batch.with_source_ids().map(|(key, _)| key..=key), trimmed, usize::MAX)?;
        positions.extend(batch.made_positions(bounds));
        positions.sort_unstable();
        positions.dedup();
        let known: Vec<_> =
            positions.into_iter().filter_map(|position| files.envelope(position).transpose()).collect::<Result<_>>()?;
        let now = Moment::now();
        let events = batch.place(&known, head, &files.epochs, self.stamper.stamp(now, &mut self.floor));
        if events.is_empty() {
            return Ok(());
        }
        self.write(&events)?;
        self.open_since.get_or_insert(now);
        self.open_bytes += events.iter().map(|event| event.weight()).sum::<usize>();
        if files.index.add(events.iter().map(Arc::as_ref)) > 0 {
            let _ = self.indexer.0.try_send(());
        }
        files.recent.push(&events);
        files.bounds.send_modify(|bounds| bounds.head += events.len() as u64);
        Ok(())
    }

    fn write(&mut self, events: &[Arc<rookery_actors::model::event::Event>]) -> Result<()> {
        let head = self.files.bounds.borrow().head;
        let result = self.files.segments.write(head, events, self.failure_log.is_failing(), self.floor);
        let result = fatal_if_damaged(result, &self.supervisor).map_err(Cause::new);
        self.failure_log.note(&result);
        *self.files.write_error.lock() = result.clone().err().map(StoreError::Failed);
        Ok(result?)
    }

    /// Seals the open file and returns the head.
    fn roll(&mut self) -> Result<Position> {
        if self.failure_log.is_failing() {
            self.write(&[])?;
        }
        let head = self.files.bounds.borrow().head;
        self.files.segments.roll(head, &self.files.epochs)?;
        (self.open_since, self.open_bytes) = (None, 0);
        Ok(head)
    }

    fn trim(&mut self, through: Position) -> Result<()> {
        self.files.bounds.send_if_modified(|bounds| {
            let through = through.clamp(bounds.trimmed, bounds.head);
            std::mem::replace(&mut bounds.trimmed, through) < through
        });
        let trimmed = self.files.bounds.borrow().trimmed;
        fatal_if_damaged(self.files.segments.require_open_file(), &self.supervisor)?;
        self.files.segments.trim(trimmed)?;
        self.open_since = self.open_since.map(|since| since.min(Moment::now()));
        let age = self.open_since.map(|since| Moment::now().since(since));
        if age.is_some_and(|age| age >= self.files.settings.retention / SEGMENTS_PER_RETENTION) {
            self.roll()?;
        } else if self.failure_log.is_failing() {
            // A load balancer sends nothing to a router that is not ready, so it has to find out by itself.
            self.write(&[])?;
        }
        Ok(())
    }
}

fn keep_index(files: &Files, wakes: &flume::Receiver<()>) {
    let (mut sweep, mut failure_log) = (Sweep::default(), FailureLog::new("writing the index"));
    while wakes.recv_timeout(Duration::from_secs(1)) != Err(flume::RecvTimeoutError::Disconnected) {
        let mut work = || {
            let mut is_busy = true;
            while is_busy && !wakes.is_disconnected() {
                let trimmed = files.bounds.borrow().trimmed;
                is_busy = files.index.write(&files.epochs)? | files.index.sweep(&mut sweep, trimmed)?;
            }
            anyhow::Ok(())
        };
        failure_log.note(&work().map_err(Cause::new));
    }
}
