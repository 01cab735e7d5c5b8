//! The back end of a cluster: the log, the state and the coordination of nodes, all in PostgreSQL.

mod appender;
mod cluster;
mod database;
mod leases;
mod log;
mod mail;
mod migrate;
mod signals;
mod state;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rookery_actors::model::cursor::Epochs;
use rookery_actors::model::subscription::Partitions;
use rookery_actors::supervisor::Supervisor;
use tokio_postgres::Transaction;

pub use self::cluster::Node;
use self::database::{Address, Database, LONG_WORK_TIMEOUT};
use self::leases::{Leases, RENEWAL_TIMEOUT};
use self::log::PostgresLog;
use self::mail::Mailbox;
pub use self::migrate::migrate;
use self::signals::Signals;
use self::state::PostgresState;
use super::{FORMAT, record, require_format, upgrade};
use crate::config::Storage;
use crate::secrets::Sealer;

/// The script at index N takes the schema from format version N to the next.
const MIGRATIONS: [&str; FORMAT as usize] = [include_str!("migrations/1.sql"), include_str!("migrations/2.sql")];
/// For reads and state. The log's appender, the lease and the notifications each have one more.
const CONNECTIONS: usize = 12;

pub struct Postgres {
    pub log: Arc<PostgresLog>,
    pub state: Arc<PostgresState>,
    pub mailbox: Arc<Mailbox>,
    pub sealer: Sealer,
    database: Database,
    leases: Arc<Leases>,
    signals: Arc<Signals>,
    _tasks: tokio::task::JoinSet<()>,
}

impl Postgres {
    pub async fn open(url: &str, settings: &Storage, sealer: Sealer, supervisor: &Supervisor) -> Result<Self> {
        let node = rand::random_range(1..1 << 53);
        let address = Address::parse(url)?.for_node(node);
        prepare(&address, &sealer).await?;
        let (database, signals) = (Database::new(&address, CONNECTIONS)?, Arc::new(Signals::default()));
        let renewals = Database::new(&address, 1)?.with_deadline(RENEWAL_TIMEOUT);
        let leases = Arc::new(Leases::new(node, database.clone(), renewals));
        let (log, appends) = PostgresLog::open(database.clone(), settings, supervisor).await?;
        let mut tasks = tokio::task::JoinSet::new();
        tasks.spawn(
            supervisor.task("log-writer", appender::run(log.clone(), Database::new(&address, 1)?, node, appends)),
        );
        tasks.spawn(supervisor.task("log-follower", log.clone().follow(signals.clone())));
        tasks.spawn(supervisor.task("notifications", signals.clone().listen(address, node)));
        Ok(Self {
            state: Arc::new(PostgresState::new(database.clone(), sealer.clone(), leases.clone())),
            mailbox: Arc::new(Mailbox::new(database.clone(), node)),
            database,
            log,
            sealer,
            leases,
            signals,
            _tasks: tasks,
        })
    }
}

/// Makes the schema or brings it up to date, and checks that its secrets are sealed with this key.
async fn prepare(address: &Address, sealer: &Sealer) -> Result<()> {
    let mut session = address.connect().await.context("cannot reach the database of storage.postgres")?;
    address.within(LONG_WORK_TIMEOUT, async { set_up(session.client.transaction().await?, sealer).await }).await
}

async fn set_up(setup: Transaction<'_>, sealer: &Sealer) -> Result<()> {
    if setup.query_one("SELECT current_setting('data_checksums') = 'off'", &[]).await?.get(0) {
        tracing::warn!("PostgreSQL runs without data checksums, so damage to its indexes would go unnoticed");
    }
    // Nodes that start together take turns.
    setup.batch_execute("SELECT pg_advisory_xact_lock(hashtext('rookery'))").await?;
    let exists = "SELECT EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = ('rookery', 'store'))";
    let mut found = 0;
    if setup.query_one(exists, &[]).await?.get(0) {
        let store = setup.query_one("SELECT format_version, key_check FROM store", &[]).await?;
        found = store.get::<_, i64>(0) as u64;
        sealer.require_same(store.get::<_, &str>(1).as_bytes())?;
    } else {
        let schema = "DO $$ BEGIN IF to_regnamespace('rookery') IS NULL THEN CREATE SCHEMA rookery; END IF; END $$";
        setup.batch_execute(schema).await.context("cannot create the schema `rookery`")?;
    }
    if (1..FORMAT).contains(&found) {
        setup.batch_execute("LOCK nodes").await?;
        let running = setup.query("SELECT address FROM nodes WHERE expires > now()", &[]).await?;
        let running: Vec<&str> = running.iter().map(|node| node.get(0)).collect();
        ensure!(
            running.is_empty(),
            "the database has format version {found} and is in use by nodes of that release ({}); stop them all, and \
             then start this one. A node that was killed counts as running for 10 s",
            running.join(", ")
        );
    }
    for script in MIGRATIONS.iter().skip(found as usize) {
        setup.batch_execute(script).await.context("cannot bring the database's schema up to date")?;
    }
    if found == 1 {
        upgrade_progress(&setup).await.context("cannot bring the database's subscriptions up to date")?;
    }
    require_format("database", found.max(FORMAT))?;
    if found == 0 {
        let mut epochs = Epochs::default();
        epochs.begin(0);
        setup.execute("INSERT INTO store VALUES (0, $1)", &[&sealer.check_value()]).await?;
        let log = "INSERT INTO log (epochs, incarnation) VALUES ($1, incarnation())";
        setup.execute(log, &[&postcard::to_stdvec(&epochs)?]).await?;
        let partitions = "INSERT INTO partitions SELECT generate_series(0, $1 - 1)";
        setup.execute(partitions, &[&(Partitions::COUNT as i32)]).await?;
        setup.batch_execute("SELECT begin_segment(0, 0)").await?;
    }
    setup.execute("UPDATE store SET format_version = $1 WHERE format_version < $1", &[&(FORMAT as i64)]).await?;
    Ok(setup.commit().await?)
}

async fn upgrade_progress(setup: &Transaction<'_>) -> Result<()> {
    let rows = setup.query("SELECT id, progress FROM subscriptions WHERE progress IS NOT NULL", &[]).await?;
    let ids: Vec<&[u8]> = rows.iter().map(|row| row.get(0)).collect();
    let upgraded = rows.iter().map(|row| record::pack(&upgrade::progress_of_format_1(row.get(1))?));
    let update = "UPDATE subscriptions SET progress = upgraded.progress
                  FROM unnest($1::bytea[], $2::bytea[]) AS upgraded (id, progress) WHERE subscriptions.id = upgraded.id";
    setup.execute(update, &[&ids, &upgraded.collect::<Result<Vec<_>>>()?]).await?;
    Ok(())
}

/// A count or position as a `bigint`. "No limit" stays the largest number.
fn bigint(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
