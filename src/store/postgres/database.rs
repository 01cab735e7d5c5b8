//! Connections to PostgreSQL: the URL, TLS, pools and reconnection.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use deadpool_postgres::{Connect, Manager, ManagerConfig, Object, Pool};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rookery_actors::store::{StoreError, StoreResult};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::types::ToSql;
use tokio_postgres::{AsyncMessage, Client, Config, Notification, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

/// The longest wait for a connection, and for the work on one.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
const WORK_TIMEOUT: Duration = Duration::from_secs(30);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(2);

/// Every query has an index, and a plan made while a table was empty must not scan it once it is large.
/// The timeout frees the log's lock from a node that froze while it held it.
const SESSION: &str = "
    SET search_path = rookery; SET enable_seqscan = off; SET jit = off;
    SET default_transaction_isolation = 'read committed'; SET idle_in_transaction_session_timeout = '5s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

pub type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

/// Where the database is, and how its certificate is checked.
#[derive(Clone)]
pub struct Address {
    config: Config,
    tls: MakeRustlsConnect,
}

impl Address {
    /// No error repeats the URL, which may hold a password.
    pub fn parse(url: &str) -> Result<Self> {
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        if !base.starts_with("postgres://") && !base.starts_with("postgresql://") {
            bail!("give a URL such as \"postgres://user:password@host/database\"");
        }
        let (mut others, mut mode, mut roots) = (Vec::new(), None, None);
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            match pair.split_once('=') {
                Some(("sslmode", value)) => mode = Some(value),
                Some(("sslrootcert", "system")) => {}
                Some(("sslrootcert", file)) => roots = Some(percent_encoding::percent_decode_str(file).decode_utf8()?),
                _ => others.push(pair),
            }
        }
        let mut config: Config = format!("{base}?{}", others.join("&")).trim_end_matches('?').parse()?;
        let is_local = |host: &Host| match host {
            Host::Tcp(name) => name == "localhost" || name.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()),
            Host::Unix(_) => true,
        };
        let mode = match mode {
            Some("disable") => SslMode::Disable,
            None if roots.is_none() && config.get_hosts().iter().all(is_local) => SslMode::Disable,
            None | Some("require" | "verify-ca" | "verify-full") => SslMode::Require,
            Some(other) => bail!("sslmode is {other:?}; give \"verify-full\" or \"disable\""),
        };
        config.ssl_mode(mode).connect_timeout(CONNECT_TIMEOUT).keepalives_idle(Duration::from_secs(10));
        config.tcp_user_timeout(Duration::from_secs(10));
        let mut tls = crate::tls::client(roots.as_deref().map(Path::new))?;
        tls.alpn_protocols = vec![b"postgresql".into()];
        Ok(Self { config, tls: MakeRustlsConnect::new(tls) })
    }

    /// The name under which a node's connections show in `pg_stat_activity`.
    pub fn for_node(mut self, node: i64) -> Self {
        self.config.application_name(format!("rookery-{node}"));
        self
    }

    /// A connection of its own, with the notifications that reach it.
    pub async fn connect(
        &self,
    ) -> Result<(Client, JoinHandle<()>, mpsc::UnboundedReceiver<Notification>), tokio_postgres::Error> {
        let (client, mut connection) = self.config.connect(self.tls.clone()).await?;
        let (notify, notifications) = mpsc::unbounded_channel();
        let driver = tokio::spawn(async move {
            while let Some(Ok(message)) = std::future::poll_fn(|task| connection.poll_message(task)).await {
                if let AsyncMessage::Notification(notification) = message {
                    let _ = notify.send(notification);
                }
            }
        });
        client.batch_execute(SESSION).await?;
        Ok((client, driver, notifications))
    }
}

/// Connections live on the runtime that opened the store, since the one that asks for a connection may end first.
struct Connector(Address, Handle);

impl Connect for Connector {
    fn connect(&self, _: &Config) -> BoxFuture<'_, Result<(Client, JoinHandle<()>), tokio_postgres::Error>> {
        let address = self.0.clone();
        let connecting = self.1.spawn(async move { address.connect().await });
        Box::pin(async {
            let Ok(connected) = connecting.await else { return std::future::pending().await };
            connected.map(|(client, driver, _)| (client, driver))
        })
    }
}

struct Outage {
    cause: String,
    back_off: Duration,
    until: Instant,
}

#[derive(Clone)]
pub struct Database {
    pool: Pool,
    outage: Arc<Mutex<Option<Outage>>>,
}

impl Database {
    pub fn new(address: &Address, connections: usize) -> Result<Self> {
        let connector = Connector(address.clone(), Handle::current());
        let manager = Manager::from_connect(address.config.clone(), connector, ManagerConfig::default());
        Ok(Self { pool: Pool::builder(manager).max_size(connections).build()?, outage: Arc::default() })
    }

    pub async fn lend(&self) -> StoreResult<Object> {
        if let Some(outage) = &*self.outage.lock()
            && Instant::now() < outage.until
            && self.pool.status().available == 0
        {
            return Err(StoreError::failed(&outage.cause));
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
        let cause = format!("the database cannot be reached: {cause:#}");
        let back_off =
            outage.as_ref().map_or(Duration::from_millis(50), |outage| LONGEST_BACK_OFF.min(2 * outage.back_off));
        let until = Instant::now() + back_off.mul_f64(rand::random_range(0.5..1.0));
        *outage = Some(Outage { cause: cause.clone(), back_off, until });
        Err(StoreError::failed(cause))
    }

    pub async fn query(&self, sql: &str, params: Params<'_>) -> StoreResult<Vec<Row>> {
        let connection = self.lend().await?;
        let rows = in_time(query(&connection, sql, params)).await;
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

pub async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(WORK_TIMEOUT, work).await.context("the database did not answer in time")?
}

/// Closes a connection on which work has failed, which also ends any transaction that is open on it.
pub fn keep_if_sound<T>(connection: Object, outcome: Result<T>) -> StoreResult<T> {
    outcome.map_err(|error| {
        drop(Object::take(connection));
        StoreError::failed(error)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_is_required_beyond_this_machine_unless_the_url_says_otherwise() {
        for (url, expected) in [
            ("postgres://u:p@db.example.com/d", SslMode::Require),
            ("postgres://u@localhost,db.example.com/d?target_session_attrs=read-write", SslMode::Require),
            ("postgres://u@db.example.com/d?sslmode=disable", SslMode::Disable),
            ("postgresql://u@127.0.0.1:5433/d", SslMode::Disable),
            ("postgresql://u@127.0.0.1/d?sslmode=verify-full&sslrootcert=system", SslMode::Require),
        ] {
            assert_eq!(Address::parse(url).unwrap().config.get_ssl_mode(), expected, "{url}");
        }
        for url in ["mysql://u:hunter2@h/d", "postgres://u:hunter2@h/d?sslmode=prefer", "postgres://u:hunter2@h:x/d"] {
            assert!(!format!("{:#}", Address::parse(url).err().unwrap()).contains("hunter2"));
        }
    }
}
