//! Connections to PostgreSQL: sessions, pools, deadlines and reconnection.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use deadpool_postgres::{Connect, Manager, ManagerConfig, Object, Pool};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rookery_actors::store::{StoreError, StoreResult};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio_postgres::types::ToSql;
use tokio_postgres::{AsyncMessage, Client, Config, Notification, Row};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use crate::config::DatabaseUrl;

/// The longest wait for a connection, with its handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// The deadline of ordinary work, and of work that grows with the data, such as a long list.
pub const WORK_TIMEOUT: Duration = Duration::from_secs(10);
pub const LONG_WORK_TIMEOUT: Duration = Duration::from_secs(120);
const NO_ANSWER: &str = "the database did not answer in time";
const LONGEST_BACK_OFF: Duration = Duration::from_secs(2);

/// Every query has an index, and a plan made while a table was empty must not scan it once it is large.
/// The timeout frees the log's lock from a node that froze while it held it.
const SESSION: &str = "
    SET search_path = rookery; SET enable_seqscan = off; SET jit = off;
    SET default_transaction_isolation = 'read committed'; SET idle_in_transaction_session_timeout = '5s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

pub type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

/// What it takes to connect.
#[derive(Clone)]
pub struct Address {
    config: Config,
    tls: MakeRustlsConnect,
    /// Closes every connection that was made from this address or a copy of it.
    close_all: watch::Sender<()>,
}

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        let DatabaseUrl { mut config, tls } = DatabaseUrl::parse(url)?;
        config.connect_timeout(CONNECT_TIMEOUT);
        config.keepalives_idle(Duration::from_secs(10)).tcp_user_timeout(Duration::from_secs(10));
        Ok(Self { config, tls: MakeRustlsConnect::new(tls), close_all: Default::default() })
    }

    /// The name under which a node's connections show in `pg_stat_activity`.
    pub fn for_node(mut self, node: i64) -> Self {
        self.config.application_name(format!("rookery-{node}"));
        self
    }

    /// A connection of its own.
    pub async fn connect(&self) -> Result<Session> {
        Ok(tokio::time::timeout(CONNECT_TIMEOUT, self.begin_session()).await.context(NO_ANSWER)??)
    }

    async fn begin_session(&self) -> Result<Session, tokio_postgres::Error> {
        let mut closing = self.close_all.subscribe();
        let (client, mut connection) = self.config.connect(self.tls.clone()).await?;
        let (notify, notifications) = mpsc::unbounded_channel();
        let drive = async move {
            while let Some(Ok(message)) = std::future::poll_fn(|task| connection.poll_message(task)).await {
                if let AsyncMessage::Notification(notification) = message {
                    let _ = notify.send(notification);
                }
            }
        };
        let driver = AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::select! {
                () = drive => {}
                Ok(()) = closing.changed() => {}
            }
        }));
        client.batch_execute(SESSION).await?;
        Ok(Session { client, notifications, driver })
    }

    /// Whatever has silenced one connection, such as a pooler or a firewall, has mostly silenced the others too.
    /// So when work misses its deadline they are all closed, and need not each run into their own.
    pub async fn within<T>(&self, deadline: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::time::timeout(deadline, work).await;
        outcome.inspect_err(|_| self.close_all.send_replace(())).context(NO_ANSWER)?
    }
}

/// A connection, which closes when this is dropped.
pub struct Session {
    pub client: Client,
    pub notifications: mpsc::UnboundedReceiver<Notification>,
    driver: AbortOnDropHandle<()>,
}

/// Connections live on the runtime that opened the store, since the one that asks for a connection may end first.
struct Connector(Address, Handle);

impl Connect for Connector {
    fn connect(&self, _: &Config) -> BoxFuture<'_, Result<(Client, JoinHandle<()>), tokio_postgres::Error>> {
        let address = self.0.clone();
        let connecting = AbortOnDropHandle::new(self.1.spawn(async move { address.begin_session().await }));
        Box::pin(async {
            let Ok(connected) = connecting.await else { return std::future::pending().await };
            connected.map(|session| (session.client, session.driver.detach()))
        })
    }
}

struct Outage {
    error: StoreError,
    back_off: Duration,
    until: Instant,
}

#[derive(Clone)]
pub struct Database {
    pool: Pool,
    address: Arc<Address>,
    deadline: Duration,
    outage: Arc<Mutex<Option<Outage>>>,
}

impl Database {
    pub fn new(address: &Address, connections: usize) -> Result<Self> {
        let connector = Connector(address.clone(), Handle::current());
        let manager = Manager::from_connect(address.config.clone(), connector, ManagerConfig::default());
        let pool = Pool::builder(manager).max_size(connections).build()?;
        Ok(Self { pool, address: address.clone().into(), deadline: WORK_TIMEOUT, outage: Arc::default() })
    }

    /// The same pool, with another deadline for each piece of work.
    pub fn with_deadline(&self, deadline: Duration) -> Self {
        Self { deadline, ..self.clone() }
    }

    pub async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.address.within(self.deadline, work).await
    }

    pub async fn lend(&self) -> StoreResult<Object> {
        if let Some(outage) = &*self.outage.lock()
            && Instant::now() < outage.until
            && self.pool.status().available == 0
        {
            return Err(outage.error.clone());
        }
        let connection = tokio::time::timeout(CONNECT_TIMEOUT, self.pool.get()).await;
        let mut outage = self.outage.lock();
        let cause =
            match connection.map_err(|_| StoreError::failed("no connection to the database came free in time"))? {
                Ok(connection) => {
                    *outage = None;
                    return Ok(connection);
                }
                Err(deadpool_postgres::PoolError::Backend(error)) => anyhow!(error),
                Err(error) => anyhow!(error),
            };
        let error = StoreError::failed(cause.context("the database cannot be reached"));
        let back_off =
            outage.as_ref().map_or(Duration::from_millis(50), |outage| LONGEST_BACK_OFF.min(2 * outage.back_off));
        let until = Instant::now() + back_off.mul_f64(rand::random_range(0.5..1.0));
        *outage = Some(Outage { error: error.clone(), back_off, until });
        Err(error)
    }

    /// For work that will not be tried again, and so should not fail for an outage that may be over.
    pub fn end_back_off(&self) {
        *self.outage.lock() = None;
    }

    pub async fn query(&self, sql: &str, params: Params<'_>) -> StoreResult<Vec<Row>> {
        let connection = self.lend().await?;
        let rows = self.in_time(query(&connection, sql, params)).await;
        keep_if_sound(connection, rows)
    }

    /// The first column of the first row.
    pub async fn value<T>(&self, sql: &str, params: Params<'_>) -> StoreResult<Option<T>>
    where
        T: tokio_postgres::types::FromSqlOwned,
    {
        self.query(sql, params).await?.first().map(|row| row.try_get(0)).transpose().map_err(StoreError::failed)
    }
}

pub async fn query(connection: &Object, sql: &str, params: Params<'_>) -> Result<Vec<Row>> {
    Ok(connection.query(&connection.prepare_cached(sql).await?, params).await?)
}

/// Closes a connection on which work has failed, which also ends any transaction that is open on it.
pub fn keep_if_sound<T>(connection: Object, outcome: Result<T>) -> StoreResult<T> {
    outcome.map_err(|error| {
        drop(Object::take(connection));
        StoreError::failed(error)
    })
}
