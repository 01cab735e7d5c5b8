//! The settings and their defaults. `docs/configuration.md` describes them for users.

mod auth;
mod check;
mod database;
mod endpoint;
mod load;
pub mod source;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use ipnet::IpNet;
use rookery_actors::callback::{AddressGuard, Dialer};
use rookery_actors::model::catalog::Catalog;
use rookery_actors::model::dialect::DialectSetting;
use rookery_actors::model::settings::RetryPolicy;
use serde::Deserialize;
use serde::de::IgnoredAny;

pub use self::auth::{Auth, Jwt, is_loopback};
pub use self::check::origin_of;
pub use self::database::DatabaseUrl;
pub use self::endpoint::Endpoint;
pub use self::load::{BUILT_IN, DEFAULT_FILE, Origin, load, load_text, read_text};

pub const DEFAULT_WORKSPACE: &str = "default";
/// Stands for all workspaces where one would be named.
pub const ANY_WORKSPACE: &str = "*";

const fn minutes(count: u64) -> Duration {
    Duration::from_secs(60 * count)
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: Server,
    pub storage: Storage,
    /// False if `storage.retention` is only the default.
    #[serde(skip)]
    pub gives_retention: bool,
    pub mcp: Mcp,
    pub leases: Leases,
    pub callbacks: Callbacks,
    pub limits: Limits,
    pub auth: Auth,
    // The tables of a list are read one by one, so that a mistake in one hides none in another.
    events: Vec<IgnoredAny>,
    #[serde(rename = "sources")]
    source_tables: Vec<IgnoredAny>,
    #[serde(skip)]
    pub catalog: Catalog,
    #[serde(skip)]
    pub sources: Vec<source::Webhook>,
    #[serde(skip)]
    pub fetched: Vec<source::Fetched>,
    #[serde(skip)]
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    pub listen: String,
    pub public_url: Option<String>,
    pub allowed_origins: Vec<String>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            listen: "127.0.0.1:8750".into(),
            public_url: None,
            allowed_origins: Vec::new(),
            tls_cert: None,
            tls_key: None,
        }
    }
}

impl Server {
    /// The URL at which this machine reaches a listener on `address`.
    pub fn local_url(&self, mut address: SocketAddr) -> String {
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() {
                std::net::Ipv4Addr::LOCALHOST.into()
            } else {
                std::net::Ipv6Addr::LOCALHOST.into()
            });
        }
        format!("{}://{address}", if self.tls_cert.is_some() { "https" } else { "http" })
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Storage {
    pub dir: PathBuf,
    pub postgres: Option<String>,
    #[serde(with = "humantime_serde")]
    pub retention: Duration,
    pub min_free: ByteSize,
    pub max_size: Option<ByteSize>,
    pub cache: ByteSize,
    pub history_size: ByteSize,
}

impl Default for Storage {
    fn default() -> Self {
        Self {
            dir: "data".into(),
            postgres: None,
            retention: minutes(24 * 60),
            min_free: ByteSize::mib(512),
            max_size: None,
            // The newest events stay in memory for about half a second at full speed.
            cache: ByteSize::mib(64),
            // An attempt takes some 32 bytes, so this is a day of 90 a second.
            history_size: ByteSize::mib(256),
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mcp {
    pub dialect: DialectSetting,
    endpoints: Vec<IgnoredAny>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Leases {
    #[serde(with = "humantime_serde")]
    pub min: Duration,
    #[serde(with = "humantime_serde")]
    pub max: Duration,
}

impl Default for Leases {
    /// The Events specification recommends grants from a few minutes to a day.
    fn default() -> Self {
        Self { min: minutes(5), max: minutes(24 * 60) }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Callbacks {
    #[serde(with = "humantime_serde")]
    pub verify_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    pub retry_delays: Vec<humantime_serde::Serde<Duration>>,
    #[serde(with = "humantime_serde")]
    pub pace: Duration,
    #[serde(with = "humantime_serde")]
    pub old_secret_signs_for: Duration,
    pub allow_networks: Vec<IpNet>,
    pub allow_http: bool,
    pub ca_file: Option<PathBuf>,
}

impl Default for Callbacks {
    fn default() -> Self {
        Self {
            verify_timeout: Duration::from_secs(4),
            timeout: Duration::from_secs(10),
            retry_delays: [5, 30, 120, 600, 2400, 3600, 7200, 14400]
                .map(|seconds| Duration::from_secs(seconds).into())
                .into(),
            pace: Duration::from_secs(10),
            old_secret_signs_for: minutes(5),
            allow_networks: Vec::new(),
            allow_http: false,
            ca_file: None,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub subscriptions_per_organization: u64,
    pub verifications_per_minute: u64,
    pub streams_per_login: u64,
    pub ingest_bytes: usize,
    pub ingest_events: usize,
    /// By default, what the descriptor limit leaves.
    pub connections: Option<usize>,
    pub callback_connections: Option<usize>,
    #[serde(with = "humantime_serde")]
    pub body_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub idle_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            subscriptions_per_organization: 10_000,
            verifications_per_minute: 120,
            streams_per_login: 1_000,
            // GitHub's largest webhook.
            ingest_bytes: 25 * 1024 * 1024,
            // A full request of events of 130 bytes.
            ingest_events: 200_000,
            connections: None,
            callback_connections: None,
            body_timeout: Duration::from_secs(10),
            // Longer than load balancers keep an idle connection, so that it is they who close it.
            idle_timeout: Duration::from_secs(75),
        }
    }
}

impl Config {
    /// The first endpoint that serves events.
    pub fn mcp_path(&self) -> &str {
        self.endpoints
            .iter()
            .find(|endpoint| endpoint.events)
            .or(self.endpoints.first())
            .map_or("/mcp", |endpoint| &endpoint.path)
    }
}

impl Callbacks {
    pub fn dialer(&self) -> anyhow::Result<Dialer> {
        self.dialer_trusting(None)
    }

    /// It trusts the certificates in `file` too.
    pub fn dialer_trusting(&self, file: Option<&std::path::Path>) -> anyhow::Result<Dialer> {
        let guard = AddressGuard { allow_networks: self.allow_networks.clone(), allow_http: self.allow_http };
        Ok(Dialer::new(guard, crate::tls::client(self.ca_file.as_deref().into_iter().chain(file))?))
    }

    pub fn retries(&self) -> RetryPolicy {
        RetryPolicy { delays: self.retry_delays.iter().map(|delay| **delay).collect(), pace: self.pace }
    }
}

/// The value of an environment variable that holds a secret of `owner`.
pub fn secret_from(variable: &str, owner: &str) -> anyhow::Result<String> {
    let secret =
        std::env::var(variable).ok().map(|secret| secret.trim().to_owned()).filter(|secret| !secret.is_empty());
    secret.ok_or_else(|| {
        anyhow::anyhow!("{owner} needs its secret in the environment variable {variable}, which is not set")
    })
}

/// Whether `name` can be that of a workspace or an organization.
pub fn check_tenant(what: &str, name: &str) -> Result<(), String> {
    if name == ANY_WORKSPACE || !(1..=200).contains(&name.len()) || name.contains(char::is_control) {
        return Err(format!("`{what}` must be 1 to 200 bytes without control characters, and not \"*\""));
    }
    Ok(())
}
