//! A node's one writer of the log, which commits whatever has gathered while it holds the lock on the head.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use deadpool_postgres::Object;
use rookery_actors::failure_log::FailureLog;
use rookery_actors::model::cursor::Position;
use rookery_actors::model::event::{Envelope, Event};
use rookery_actors::model::key::Key;
use rookery_actors::model::time::Moment;
use rookery_actors::store::{StoreError, StoreResult};
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;

use super::bigint;
use super::database::{Database, keep_if_sound, query};
use super::log::{BLOCKS, Head, PostgresLog, events_in, positions_in};
use crate::store::batch::{Append, Batch};
use crate::store::codec::{BLOCK_BYTES, first_envelope, pack_events};
use crate::store::{ROW_POSITIONS, require_within};

const LOCK: &str = "SELECT *, incarnation = incarnation() AS is_same_incarnation FROM log FOR UPDATE";
const KNOWN_IDS: &str =
    "SELECT found FROM postings, unnest(positions) AS found WHERE index_key = ANY($1) AND found > $2";
/// The first `$2` bytes of the first block that ends after the position `$1`, and whether that is all of it.
const BLOCK_START: &str = "SELECT substr(packed, 1, $2), last_position, length(packed) <= $2 FROM events
                           WHERE last_position > $1 ORDER BY last_position LIMIT 1";
const INSERT: &str = "
    WITH moved AS (
        UPDATE log SET head = $1, accepted_at = $2, written = written + $3 WHERE $1::int8 IS NOT NULL RETURNING segment
    ), blocks AS (
        INSERT INTO events SELECT segment, block.* FROM moved, unnest($4::int8[], $5::bytea[]) AS block
    ) INSERT INTO postings SELECT segment, key, last, positions::int8[]
      FROM moved, unnest($6::int8[], $7::int8[], $8::text[]) AS posting (key, last, positions)";

/// A trial without events cannot tell that a disk is full, so it repeats the latest failure for this long.
const FAILURE_HOLDS: Duration = Duration::from_secs(5);

pub async fn run(log: Arc<PostgresLog>, database: Database, node: i64, mut queue: mpsc::UnboundedReceiver<Append>) {
    let (mut appends, mut failure_log) = (Vec::new(), FailureLog::new("writing the event log"));
    let mut failure: Option<(Instant, StoreError)> = None;
    while queue.recv_many(&mut appends, usize::MAX).await > 0 {
        let mut batch = Batch::new(std::mem::take(&mut appends));
        let is_trial = batch.is_empty();
        let outcome = match &failure {
            Some((at, error)) if is_trial && at.elapsed() < FAILURE_HOLDS => Err(error.clone()),
            _ => append(&log, &database, node, &mut batch).await,
        };
        if !is_trial && matches!(outcome, Ok(()) | Err(StoreError::Failed(_))) {
            failure_log.note(&outcome);
            failure = outcome.clone().err().map(|error| (Instant::now(), error));
        }
        batch.answer(outcome);
    }
}

async fn append(log: &PostgresLog, database: &Database, node: i64, batch: &mut Batch) -> StoreResult<()> {
    let connection = database.lend().await?;
    let committed = database.in_time(commit(log, &connection, node, batch)).await;
    let (head, events) = keep_if_sound(connection, committed)??;
    // The events are stored. If this node cannot read those before them just now, its next poll does.
    let _ = log.advance(head, &events).await;
    Ok(())
}

/// The inner error is a refusal, after which the connection is sound.
async fn commit(
    log: &PostgresLog,
    connection: &Object,
    node: i64,
    batch: &mut Batch,
) -> Result<StoreResult<(Head, Vec<Arc<Event>>)>> {
    let (mut floor, mut is_same_incarnation) = (Moment(0), true);
    let lock = async {
        let (begun, rows) = tokio::join!(biased; connection.batch_execute("BEGIN"), query(connection, LOCK, &[]));
        let row = begun.map_err(Into::into).and(rows).and_then(|mut rows| rows.pop().context("the log has no head"));
        let row = row.map_err(StoreError::failed)?;
        floor = Moment(row.get::<_, i64>("accepted_at") as u64);
        is_same_incarnation = row.get("is_same_incarnation");
        Head::of(&row)
    };
    let mut head = log.continued(lock).await?;
    if let Err(full) = require_within(log.settings.max_size, head.bytes) {
        connection.batch_execute("ROLLBACK").await?;
        return Ok(Err(full));
    }
    if batch.is_empty() {
        // A trial: it shows that this role may write, and changes nothing.
        Rows::default().insert(connection).await?;
        connection.batch_execute("ROLLBACK").await?;
        return Ok(Ok((head, Vec::new())));
    }
    if !is_same_incarnation {
        head.epochs.begin(head.bounds.head);
        let begin = "UPDATE log SET epochs = $1, incarnation = incarnation()";
        query(connection, begin, &[&postcard::to_stdvec(&head.epochs)?]).await?;
    }

    let keys: Vec<_> = batch.with_source_ids().map(|(key, _)| key.cast_signed()).collect();
    let mut positions: Vec<_> = batch.made_positions(head.bounds).collect();
    if !keys.is_empty() {
        positions.extend(positions_in(&query(connection, KNOWN_IDS, &[&keys, &bigint(head.bounds.trimmed)]).await?));
    }
    positions.sort_unstable();
    positions.dedup();
    let known = envelopes(log, connection, &positions).await?;

    let events = batch.place(&known, head.bounds.head, &head.epochs, log.stamper.stamp(Moment::now(), &mut floor));
    head.bounds.head += events.len() as u64;
    // Prepared beforehand, the insert is sent ahead of the commit without waiting for an answer between.
    connection.prepare_cached(INSERT).await?;
    let finish = format!("NOTIFY rookery_log, '{node}'; COMMIT");
    let rows = Rows::of(&events, floor)?;
    let (inserted, finished) = tokio::join!(biased; rows.insert(connection), connection.batch_execute(&finish));
    inserted?;
    finished?;
    Ok(Ok((head, events)))
}

/// Reads no large payload. A damaged event has none, so that its source can send it again.
async fn envelopes(log: &PostgresLog, connection: &Object, positions: &[Position]) -> Result<Vec<Envelope>> {
    let (mut envelopes, mut through) = (Vec::new(), 0);
    for &position in positions {
        if position <= through {
            continue;
        } else if let Some(event) = log.recent.get(position) {
            envelopes.push(event.envelope());
            continue;
        }
        let after = bigint(position - 1);
        let Some(start) = query(connection, BLOCK_START, &[&after, &(BLOCK_BYTES as i32)]).await?.pop() else { break };
        through = start.get::<_, i64>(1) as Position;
        let is_whole = start.get::<_, bool>(2);
        let events = match first_envelope(start.get(0)) {
            Some(envelope) if !is_whole => {
                envelopes.push(envelope);
                continue;
            }
            // Only a block of format 1 has no envelope of its own.
            None if !is_whole => events_in(&query(connection, BLOCKS, &[&after, &1_i64]).await?),
            _ => events_in(&[start]),
        };
        let is_wanted = |event: &&Event| !event.is_damaged() && positions.binary_search(&event.position).is_ok();
        envelopes.extend(events.iter().filter(is_wanted).map(Event::envelope));
    }
    envelopes.retain(|envelope| !log.damage.is_known(envelope.position));
    Ok(envelopes)
}

/// Consecutive events as they are stored.
#[derive(Default)]
pub struct Rows {
    /// Of the stamps. Its column is `accepted_at`.
    floor: i64,
    /// The last position of each, and its bytes.
    blocks: (Vec<i64>, Vec<Vec<u8>>),
    /// The key of each, its last position, and all of its positions as an array literal.
    postings: (Vec<i64>, Vec<i64>, Vec<String>),
}

impl Rows {
    pub fn of(events: &[Arc<Event>], floor: Moment) -> Result<Self> {
        let (mut rows, mut index) =
            (Self { floor: bigint(floor.0), ..Self::default() }, FxHashMap::<Key, Vec<i64>>::default());
        pack_events(events, |events, block| {
            rows.blocks.extend(events.last().map(|last| (bigint(last.position), block.to_vec())));
            Ok(())
        })?;
        for event in events {
            event
                .keys()
                .chain(event.id_key())
                .for_each(|key| index.entry(key).or_default().push(bigint(event.position)));
        }
        for (key, positions) in &index {
            rows.postings.extend(positions.chunks(ROW_POSITIONS).map(|row| {
                let list: Vec<_> = row.iter().map(i64::to_string).collect();
                (key.cast_signed(), row[row.len() - 1], format!("{{{}}}", list.join(",")))
            }));
        }
        Ok(rows)
    }

    /// Adds the events to the open segment and moves the head behind them. The caller holds the head's lock.
    pub async fn insert(&self, connection: &Object) -> Result<()> {
        let Self { floor, blocks: (ends, blocks), postings: (keys, lasts, positions) } = self;
        let bytes = bigint(blocks.iter().map(Vec::len).sum::<usize>());
        query(connection, INSERT, &[&ends.last(), floor, &bytes, ends, blocks, keys, lasts, positions]).await.map(drop)
    }
}
