//! The state store in PostgreSQL.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_trait::async_trait;
use deadpool_postgres::Object;
use futures_util::TryFutureExt;
use quick_cache::sync::Cache;
use rookery_actors::model::cursor::Position;
use rookery_actors::model::progress::Progress;
use rookery_actors::model::subscription::{Partitions, Subscription, SubscriptionId};
use rookery_actors::model::time::Moment;
use rookery_actors::store::{
    Checkpoint, Document, DocumentWrite, Saved, StateStore, StoreError, StoreResult, SubscriptionWrite, Written,
};
use tokio_postgres::Row;

use super::bigint;
use super::database::{Database, LONG_WORK_TIMEOUT, Params, keep_if_sound, query};
use super::leases::Leases;
use crate::secrets::Sealer;
use crate::store::{codec, rate_limit, record};

/// How long a node trusts its copy of a fixed document. A removal waits this out, and is then in force everywhere.
const FIXED_FOR: Duration = Duration::from_millis(200);
const FIXED_DOCUMENTS: usize = 10_000;
const SAVED: &str =
    "SELECT id, sealed, progress, routed FROM subscriptions JOIN partitions ON number = partition_number";
const DOCUMENTS: &str =
    "SELECT tags, body, checksum = document_checksum(kind, id, tags, body), kind, id FROM documents";
pub const INSERT_DOCUMENT: &str = "INSERT INTO documents VALUES ($1, $2, $3, $4, document_checksum($1, $2, $3, $4))
                                   ON CONFLICT DO NOTHING RETURNING 1";

type Copies = Cache<(&'static str, String), (Instant, Arc<Document>)>;

pub struct PostgresState {
    database: Database,
    sealer: Sealer,
    leases: Arc<Leases>,
    fixed: Copies,
}

pub fn bytes_of(texts: &[String]) -> Vec<&[u8]> {
    texts.iter().map(String::as_bytes).collect()
}

fn pack(progress: Option<&Progress>) -> Result<Option<Vec<u8>>> {
    progress.map(record::pack).transpose()
}

/// Logs too, since a request that meets the row is told only that storage has failed.
fn damaged(what: impl Display, rows: impl Display, id: &[u8]) -> StoreError {
    let message = format!(
        "{what} is damaged; restore its row from a backup, or else repeat any revocation that it held after \
         DELETE FROM rookery.{rows} id = '\\x{}'",
        hex::encode(id)
    );
    tracing::error!("{message}");
    StoreError::failed(message)
}

/// Takes a row of `DOCUMENTS`.
fn document_in(row: &Row) -> StoreResult<Arc<Document>> {
    if !row.get::<_, bool>(2) {
        let (kind, id): (&str, &[u8]) = (row.get(3), row.get(4));
        let (what, kind) = (format!("the {kind} {:?}", String::from_utf8_lossy(id)), kind.replace('\'', "''"));
        return Err(damaged(what, format_args!("documents WHERE kind = '{kind}' AND"), id));
    }
    let text = |bytes| String::from_utf8(bytes).map_err(StoreError::failed);
    let tags = row.get::<_, Vec<Vec<u8>>>(0).into_iter().map(text).collect::<StoreResult<_>>()?;
    Ok(Arc::new(Document { tags, body: text(row.get(1))? }))
}

/// `progress` is stored if the write begins a generation.
pub async fn write_subscription(
    connection: &Object,
    sealer: &Sealer,
    SubscriptionWrite { id, old, new, limit }: &SubscriptionWrite,
    progress: Option<&Progress>,
) -> Result<Written> {
    let new = new.as_deref();
    let tags = new.map(Subscription::tags);
    let params: Params = &[
        &id.0.as_slice(),
        &(id.partition() as i16),
        &old.map(u64::cast_signed),
        &bigint(*limit),
        &new.filter(|new| new.takes_room()).map(|new| new.organization.as_bytes()),
        &new.map(|new| new.revision.cast_signed()),
        &new.map(|new| new.generation.cast_signed()),
        &tags.as_ref().map(|tags| bytes_of(tags)),
        &new.map(|new| codec::seal_subscription(sealer, new)).transpose()?,
        &pack(progress)?,
    ];
    let rows = query(connection, "SELECT write_subscription($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)", params).await?;
    Ok(match rows[0].get(0) {
        "done" => Written::Done,
        "no_room" => Written::NoRoom,
        _ => Written::Conflict,
    })
}

impl PostgresState {
    pub fn new(database: Database, sealer: Sealer, leases: Arc<Leases>) -> Self {
        Self { database, sealer, leases, fixed: Cache::new(FIXED_DOCUMENTS) }
    }

    fn record_in(&self, row: &Row) -> StoreResult<Arc<Subscription>> {
        let id = SubscriptionId(row.get::<_, &[u8]>(0).try_into().map_err(StoreError::failed)?);
        codec::open_subscription(&self.sealer, id, row.get(1))
            .map(Arc::new)
            .map_err(|_| damaged(id, "subscriptions WHERE", &id.0))
    }

    fn saved_of(&self, row: &Row) -> StoreResult<Saved> {
        let (subscription, routed) = (self.record_in(row)?, row.get::<_, i64>(3) as Position);
        Ok(match row.get::<_, Option<&[u8]>>(2).map(record::unpack) {
            Some(None) => {
                tracing::warn!(subscription = %subscription.id, "its stored progress is damaged, so it gets its events again");
                Saved { progress: subscription.first_progress(), subscription, routed: 0 }
            }
            progress => Saved { subscription, progress: progress.flatten(), routed },
        })
    }

    /// The best plan for a list depends on how common its tags are, so none is kept.
    async fn list(&self, sql: &str, params: Params<'_>) -> StoreResult<Vec<Row>> {
        let connection = self.database.lend().await?;
        let rows =
            self.database.with_deadline(LONG_WORK_TIMEOUT).in_time(connection.query(sql, params).err_into()).await;
        keep_if_sound(connection, rows)
    }
}

#[async_trait]
impl StateStore for PostgresState {
    async fn subscription(&self, id: SubscriptionId) -> StoreResult<Option<Arc<Subscription>>> {
        let rows = self.database.query("SELECT id, sealed FROM subscriptions WHERE id = $1", &[&&id.0[..]]).await?;
        rows.first().map(|row| self.record_in(row)).transpose()
    }

    async fn subscriptions(
        &self,
        tags: &[String],
        after: Option<SubscriptionId>,
        limit: usize,
    ) -> StoreResult<Vec<Arc<Subscription>>> {
        let sql = "SELECT id, sealed FROM subscriptions WHERE (cardinality($1::bytea[]) = 0 OR tags @> $1) AND id > $2
                   ORDER BY id LIMIT $3";
        let after = after.as_ref().map_or(&[][..], |id| &id.0);
        self.list(sql, &[&bytes_of(tags), &after, &bigint(limit)])
            .await?
            .iter()
            .map(|row| self.record_in(row))
            .collect()
    }

    async fn room_taken(&self, organization: &str) -> StoreResult<u64> {
        let sql = "SELECT taken FROM room WHERE organization = $1";
        Ok(self.database.value::<i64>(sql, &[&organization.as_bytes()]).await?.unwrap_or(0) as u64)
    }

    async fn write_subscription(&self, write: SubscriptionWrite) -> StoreResult<Written> {
        let (connection, first) =
            (self.database.lend().await?, write.new.as_ref().and_then(|new| new.first_progress()));
        let written =
            self.database.in_time(write_subscription(&connection, &self.sealer, &write, first.as_ref())).await;
        keep_if_sound(connection, written)
    }

    async fn checkpoint(&self, Checkpoint { partitions, routed, rows }: Checkpoint) -> StoreResult<()> {
        let (numbers, fences) = self.leases.fences(partitions);
        let columns =
            rows.iter().map(|row| Ok((&row.id.0[..], row.generation.cast_signed(), pack(row.progress.as_ref())?)));
        let (ids, generations, progress): (Vec<_>, Vec<_>, Vec<_>) =
            columns.collect::<Result<_>>().map_err(StoreError::failed)?;
        let params: Params = &[&self.leases.node, &numbers, &fences, &bigint(routed), &ids, &generations, &progress];
        self.database.query("SELECT store_checkpoint($1, $2, $3, $4, $5, $6, $7)", params).await.map(drop)
    }

    async fn routed(&self) -> StoreResult<Position> {
        Ok(self.database.value::<i64>("SELECT min(routed) FROM partitions", &[]).await?.unwrap_or(0) as Position)
    }

    async fn saved(&self, id: SubscriptionId) -> StoreResult<Option<Saved>> {
        let rows = self.database.query(&format!("{SAVED} WHERE id = $1"), &[&&id.0[..]]).await?;
        rows.first().map(|row| self.saved_of(row)).transpose()
    }

    async fn saved_in(&self, partitions: Partitions) -> StoreResult<Vec<Saved>> {
        let (sql, mut saved) = (format!("{SAVED} WHERE number = $1"), Vec::new());
        for number in partitions.iter() {
            for row in self.database.query(&sql, &[&(number as i16)]).await? {
                saved.push(self.saved_of(&row)?);
            }
        }
        Ok(saved)
    }

    async fn document(&self, kind: &'static str, id: &str) -> StoreResult<Option<Arc<Document>>> {
        let sql = format!("{DOCUMENTS} WHERE kind = $1 AND id = $2");
        self.database.query(&sql, &[&kind, &id.as_bytes()]).await?.first().map(document_in).transpose()
    }

    async fn fixed_document(&self, kind: &'static str, id: &str) -> StoreResult<Option<Arc<Document>>> {
        let (key, asked) = ((kind, id.to_owned()), Instant::now());
        if let Some((_, document)) = self.fixed.get(&key).filter(|(read, _)| asked < *read + FIXED_FOR) {
            return Ok(Some(document));
        }
        let document = self.document(kind, id).await?;
        document.iter().for_each(|document| self.fixed.insert(key.clone(), (asked, document.clone())));
        Ok(document)
    }

    async fn documents(
        &self,
        kind: &'static str,
        tags: &[String],
        after: &str,
        limit: usize,
    ) -> StoreResult<Vec<Arc<Document>>> {
        let sql = format!(
            "{DOCUMENTS} WHERE kind = $1 AND (cardinality($2::bytea[]) = 0 OR tags @> $2) AND id > $3 ORDER BY id LIMIT $4"
        );
        let rows = self.list(&sql, &[&kind, &bytes_of(tags), &after.as_bytes(), &bigint(limit)]).await?;
        rows.iter().map(document_in).collect()
    }

    async fn write_document(&self, DocumentWrite { kind, id, old, new, is_fixed }: DocumentWrite) -> StoreResult<bool> {
        let (database, key) = (&self.database, id.as_bytes());
        let old = old.as_ref().map(|old| old.body.as_bytes());
        let rows = match (old, new.as_ref().map(|new| (bytes_of(&new.tags), new.body.as_bytes()))) {
            (None, None) => return Ok(self.document(kind, &id).await?.is_none()),
            (None, Some((tags, body))) => database.query(INSERT_DOCUMENT, &[&kind, &key, &tags, &body]).await?,
            (Some(old), Some((tags, body))) => {
                let sql = "UPDATE documents SET tags = $4, body = $5, checksum = document_checksum(kind, id, $4, $5)
                           WHERE kind = $1 AND id = $2 AND body = $3 RETURNING 1";
                database.query(sql, &[&kind, &key, &old, &tags, &body]).await?
            }
            (Some(old), None) => {
                let sql = "DELETE FROM documents WHERE kind = $1 AND id = $2 AND body = $3 RETURNING 1";
                database.query(sql, &[&kind, &key, &old]).await?
            }
        };
        if is_fixed && old.is_some() {
            tokio::time::sleep(FIXED_FOR).await;
        }
        Ok(!rows.is_empty())
    }

    async fn take_token(&self, key: &str, per_minute: u64, now: Moment) -> StoreResult<Result<(), Duration>> {
        let take = "INSERT INTO rate_limits VALUES ($1, $3)
             ON CONFLICT (id) DO UPDATE SET full_at = $3 WHERE rate_limits.full_at = $2
                    RETURNING 1";
        let key = key.as_bytes();
        loop {
            let full_at: i64 =
                self.database.value("SELECT full_at FROM rate_limits WHERE id = $1", &[&key]).await?.unwrap_or(0);
            match rate_limit::take(full_at as u64, per_minute, now) {
                Ok(next) if self.database.query(take, &[&key, &full_at, &bigint(next)]).await?.is_empty() => {}
                outcome => return Ok(outcome.map(drop)),
            }
        }
    }

    async fn health(&self) -> StoreResult<()> {
        match self.database.value("SELECT current_setting('transaction_read_only')::bool", &[]).await? {
            Some(true) => Err(StoreError::failed("the database is read-only")),
            _ => Ok(()),
        }
    }
}
