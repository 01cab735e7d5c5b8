//! The event log in PostgreSQL, as one node reads it.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::RwLock;
use rookery_actors::model::cursor::{Epochs, Position};
use rookery_actors::model::event::Event;
use rookery_actors::model::history::Entry;
use rookery_actors::model::key::Key;
use rookery_actors::model::time::Moment;
use rookery_actors::store::{Appended, Bounds, EventLog, Order, StoreError, StoreResult};
use rookery_actors::supervisor::Supervisor;
use tokio::sync::{mpsc, watch};
use tokio_postgres::Row;

use super::bigint;
use super::database::{Database, LONG_WORK_TIMEOUT};
use super::signals::Signals;
use crate::config::Storage;
use crate::store::batch::{Append, Waiting};
use crate::store::codec::{HistoryPage, HistoryRow, pack_history, unpack_events};
use crate::store::damage::Damage;
use crate::store::recent::Recent;
use crate::store::stamp::Stamper;
use crate::store::{ROW_POSITIONS, SEGMENTS_PER_RETENTION, first_positions, upgrade};

/// The first `$2` blocks that end after the position `$1`, but no more once they have 1 MiB.
pub const BLOCKS: &str = "
    SELECT packed, last_position FROM (
        SELECT *, sum(length(packed)) OVER (ORDER BY last_position) - length(packed) AS bytes_before
        FROM (SELECT packed, last_position FROM events WHERE last_position > $1 ORDER BY last_position LIMIT $2) AS next
    ) AS summed WHERE bytes_before < 1048576 ORDER BY last_position";
pub const RECORD: &str = "
    WITH added AS (
        INSERT INTO history SELECT *, sha256(packed)
        FROM unnest($1::bool[], $2::int8[], $3::int8[], $4::bytea[]) AS added (is_failure, first, last, packed)
        RETURNING length(packed) AS bytes
    ) UPDATE store SET history_bytes = history_bytes + (SELECT coalesce(sum(bytes), 0) FROM added)";
const BLOCKS_AT_ONCE: i64 = 32;
/// A node that is further behind does not fill its memory with the events between.
const FOLLOWED_EVENTS: u64 = 20_000;
const POLL_EVERY: Duration = Duration::from_millis(500);
const TABLE: &str = "the table rookery.events";
const WENT_BACK: &str = "the database has gone back to an earlier state";

/// The row of the table `log`.
pub struct Head {
    pub bounds: Bounds,
    pub epochs: Epochs,
    pub bytes: u64,
}

impl Head {
    pub fn of(row: &Row) -> StoreResult<Self> {
        let number = |column| row.get::<_, i64>(column) as u64;
        Ok(Self {
            bounds: Bounds { trimmed: number("trimmed"), head: number("head") },
            epochs: postcard::from_bytes(row.get("epochs")).map_err(StoreError::failed)?,
            bytes: number("written") - number("dropped"),
        })
    }

    async fn read(database: &Database) -> StoreResult<Self> {
        let rows = database.query("SELECT * FROM log", &[]).await?;
        Self::of(rows.first().ok_or_else(|| StoreError::failed("the table `log` is empty"))?)
    }
}

pub struct PostgresLog {
    database: Database,
    pub(super) settings: Storage,
    pub(super) recent: Recent,
    pub(in crate::store) damage: Damage,
    pub(super) stamper: Stamper,
    bounds: watch::Sender<Bounds>,
    epochs: RwLock<Arc<Epochs>>,
    /// Held to move the head, so that `recent` gets events in order.
    following: tokio::sync::Mutex<()>,
    waiting: Waiting,
    /// Bounded by the bytes that `waiting` lets in.
    appends: mpsc::UnboundedSender<Append>,
    /// Set if the database lacks events that this node has seen, as after a restore.
    went_back: AtomicBool,
    supervisor: Supervisor,
}

impl PostgresLog {
    pub async fn open(
        database: Database,
        settings: &Storage,
        supervisor: &Supervisor,
    ) -> StoreResult<(Arc<Self>, mpsc::UnboundedReceiver<Append>)> {
        let (Head { bounds, epochs, .. }, (appends, queue)) = (Head::read(&database).await?, mpsc::unbounded_channel());
        let log = Self {
            database,
            settings: settings.clone(),
            recent: Recent::new(settings.cache.0 as usize),
            damage: Damage::new(),
            stamper: Stamper::new(Moment::now()),
            bounds: watch::Sender::new(bounds),
            epochs: RwLock::new(epochs.into()),
            following: Default::default(),
            waiting: Waiting::default(),
            appends,
            went_back: false.into(),
            supervisor: supervisor.clone(),
        };
        Ok((log.into(), queue))
    }

    pub async fn follow(self: Arc<Self>, signals: Arc<Signals>) {
        loop {
            signals.log.wait(POLL_EVERY).await;
            let _ = self.bounds().await;
        }
    }

    /// Runs `read`, and checks that the log that it found continues the one that this node knew before.
    pub(super) async fn continued(&self, read: impl Future<Output = StoreResult<Head>>) -> StoreResult<Head> {
        let known = self.bounds.borrow().head;
        let known = self.epochs().cursor(known);
        let head = read.await?;
        if !head.epochs.contain(known, head.bounds.head) {
            self.went_back.store(true, SeqCst);
            self.supervisor.fail(WENT_BACK);
        }
        if self.went_back.load(SeqCst) {
            return Err(StoreError::failed(WENT_BACK));
        }
        Ok(head)
    }

    /// Makes `head` known on this node. `own` are the events that end it, if this node has appended them.
    pub(super) async fn advance(&self, Head { bounds, epochs, .. }: Head, own: &[Arc<Event>]) -> StoreResult<()> {
        let _following = self.following.lock().await;
        let mut known = self.bounds.borrow().head.max(bounds.trimmed);
        let others_end = bounds.head - own.len() as u64;
        while known < others_end && others_end - known <= FOLLOWED_EVENTS {
            let events = self.read_stored(known, (others_end - known) as usize, others_end).await?;
            known = events.last().map_or(others_end, |event| event.position);
            self.recent.push(&events);
        }
        self.recent.push(&own[own.partition_point(|event| event.position <= known)..]);
        if epochs.0.len() > self.epochs.read().0.len() {
            *self.epochs.write() = epochs.into();
        }
        self.bounds.send_if_modified(|known| {
            let now = Bounds { trimmed: known.trimmed.max(bounds.trimmed), head: known.head.max(bounds.head) };
            std::mem::replace(known, now) != now
        });
        Ok(())
    }

    async fn read_stored(&self, after: Position, limit: usize, head: Position) -> StoreResult<Vec<Arc<Event>>> {
        let events = self.read_blocks(after + 1, BLOCKS_AT_ONCE.min(bigint(limit)), head).await?;
        Ok(events.into_iter().filter(|event| event.position > after).take(limit).map(Arc::new).collect())
    }

    /// The events of the block that holds `position` and of the next ones, with a stand-in for each that is damaged.
    /// The log reaches at least to `head`.
    async fn read_blocks(&self, position: Position, blocks: i64, head: Position) -> StoreResult<Vec<Event>> {
        let mut events = events_in(&self.database.query(BLOCKS, &[&bigint(position - 1), &blocks]).await?);
        if !events.iter().any(|event| event.position == position) {
            // Another node may have trimmed it since this one last heard.
            let first = self.continued(Head::read(&self.database)).await?.bounds.trimmed + 1;
            if first > position {
                events.retain(|event| event.position >= first);
                return Ok(if events.is_empty() { events } else { self.damage.fill_in(events, first..=head, TABLE) });
            }
        }
        Ok(self.damage.fill_in(events, position..=head, TABLE))
    }

    fn trimmed(&self) -> Position {
        self.bounds.borrow().trimmed
    }
}

/// The events that can be read from rows of `BLOCKS`. Blocks of format 1 stay as they are until they leave retention.
pub fn events_in(blocks: &[Row]) -> Vec<Event> {
    let unpack = |block: &Row| {
        let events: Vec<_> = unpack_events(block.get(0)).collect();
        let ends_right = |events: &Vec<Event>| events.last().map(|last| bigint(last.position)) == Some(block.get(1));
        if events.is_empty() {
            upgrade::events_of_format_1(block.get(0)).filter(ends_right).unwrap_or(events)
        } else {
            events
        }
    };
    blocks.iter().flat_map(unpack).collect()
}

pub fn positions_in(rows: &[Row]) -> Vec<Position> {
    rows.iter().map(|row| row.get::<_, i64>(0) as Position).collect()
}

/// The parameters of `RECORD`.
pub type HistoryColumns = (Vec<bool>, Vec<i64>, Vec<i64>, Vec<Vec<u8>>);

pub fn history_columns(entries: Vec<Entry>) -> StoreResult<HistoryColumns> {
    let columns = |row: HistoryRow| (!row.is_success, bigint(row.first), bigint(row.last), row.packed);
    Ok(pack_history(entries).map_err(StoreError::failed)?.into_iter().map(columns).collect())
}

#[async_trait]
impl EventLog for PostgresLog {
    async fn append(&self, events: Vec<Event>) -> StoreResult<Vec<Appended>> {
        self.waiting.append(events, |append| drop(self.appends.send(append))).await
    }

    fn watch(&self) -> &watch::Sender<Bounds> {
        &self.bounds
    }

    async fn bounds(&self) -> StoreResult<Bounds> {
        let head = self.continued(Head::read(&self.database)).await?;
        self.advance(head, &[]).await?;
        Ok(*self.bounds.borrow())
    }

    fn epochs(&self) -> Arc<Epochs> {
        self.epochs.read().clone()
    }

    async fn read(&self, after: Position, limit: usize) -> StoreResult<Vec<Arc<Event>>> {
        let Bounds { trimmed, head } = *self.bounds.borrow();
        let after = after.max(trimmed);
        let limit = limit.min(head.saturating_sub(after) as usize);
        match self.recent.read(after, limit) {
            None => self.read_stored(after, limit, head).await,
            Some(events) => Ok(events),
        }
    }

    async fn get(&self, position: Position) -> StoreResult<Option<Arc<Event>>> {
        if position <= self.trimmed() {
            return Ok(None);
        }
        if let Some(event) = self.recent.get(position) {
            return Ok(Some(event));
        }
        let known = self.bounds.borrow().head;
        let head = if position > known { self.bounds().await?.head } else { known };
        if position > head {
            return Ok(None);
        }
        Ok(self.recent.keep(Box::pin(self.read_blocks(position, 1, head)).await?, position))
    }

    async fn search(
        &self,
        keys: &[Key],
        range: RangeInclusive<Position>,
        order: Order,
        limit: usize,
    ) -> StoreResult<Vec<Position>> {
        // The row that holds the range's end can be filed under a later position.
        let sql = format!(
            "SELECT found FROM unnest($1::int8[]) AS wanted, LATERAL (
                SELECT found FROM (
                    SELECT positions FROM postings WHERE index_key = wanted AND last_position BETWEEN $2 AND coalesce(
                        (SELECT min(last_position) FROM postings WHERE index_key = wanted AND last_position >= $3), $3
                    ) ORDER BY last_position {} LIMIT $4
                ) AS nearest, unnest(positions) AS found WHERE found BETWEEN $2 AND $3 LIMIT $4
            ) AS of_one_key",
            if order == Order::OldestFirst { "ASC" } else { "DESC" }
        );
        let keys: Vec<_> = keys.iter().map(|key| key.cast_signed()).collect();
        let (first, last) = (bigint((*range.start()).max(self.trimmed() + 1)), bigint(*range.end()));
        // Positions ascend within a row, so going backwards the last row is needed whole.
        let enough = bigint(limit.saturating_add(if order == Order::OldestFirst { 1 } else { ROW_POSITIONS }));
        let rows = self.database.query(&sql, &[&keys, &first, &last, &enough]).await?;
        Ok(first_positions(positions_in(&rows), order, limit))
    }

    async fn search_ids(&self, keys: RangeInclusive<Key>, limit: usize) -> StoreResult<Vec<Position>> {
        let sql = "SELECT found FROM postings, unnest(positions) AS found
                   WHERE index_key BETWEEN $1 AND $2 AND found > $3 LIMIT $4";
        let (first, last) = (keys.start().cast_signed(), keys.end().cast_signed());
        let rows = self.database.query(sql, &[&first, &last, &bigint(self.trimmed()), &bigint(limit)]).await?;
        Ok(first_positions(positions_in(&rows), Order::NewestFirst, limit))
    }

    async fn trim(&self, through: Position) -> StoreResult<()> {
        let age = (self.settings.retention / SEGMENTS_PER_RETENTION).as_secs_f64();
        let database = self.database.with_deadline(LONG_WORK_TIMEOUT);
        database.query("SELECT trim_log($1, $2)", &[&bigint(through), &age]).await?;
        database.query("SELECT trim_history($1)", &[&bigint(self.settings.history_size.0)]).await?;
        self.bounds().await.map(drop)
    }

    async fn record(&self, entries: Vec<Entry>) -> StoreResult<()> {
        let (failures, firsts, lasts, packed) = history_columns(entries)?;
        self.database.query(RECORD, &[&failures, &firsts, &lasts, &packed]).await.map(drop)
    }

    async fn history(
        &self,
        range: RangeInclusive<Position>,
        only_failures: bool,
    ) -> StoreResult<(Vec<Entry>, Position)> {
        let sql = "SELECT first_position, last_position, packed, checksum = sha256(packed) FROM history
                   WHERE is_failure = $1 AND last_position >= $2 ORDER BY last_position FETCH FIRST 16 ROWS WITH TIES";
        let mut page = HistoryPage { entries: Vec::new(), range };
        'kinds: for is_failure in [true, false].into_iter().take(if only_failures { 1 } else { 2 }) {
            let mut from = bigint(*page.range.start());
            loop {
                let rows = self.database.query(sql, &[&is_failure, &from]).await?;
                for row in &rows {
                    let (first, last): (i64, i64) = (row.get(0), row.get(1));
                    if !row.get::<_, bool>(3) {
                        tracing::warn!(first, last, "a row of rookery.history is damaged, and is left out");
                    } else if !page.add(first as Position, last as Position, row.get(2)).map_err(StoreError::failed)? {
                        continue 'kinds;
                    }
                    from = last + 1;
                }
                if rows.is_empty() {
                    break;
                }
            }
        }
        Ok(page.finish())
    }

    async fn health(&self) -> StoreResult<()> {
        self.append(Vec::new()).await.map(drop)
    }
}
