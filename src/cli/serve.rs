//! `rookery serve`: logging, the greeting, and signals.

use std::io::{IsTerminal, Write};

use anyhow::{Result, bail};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::config::Origin;
use crate::server::Running;
use crate::{config, secrets, server};

const SIGXFSZ: i32 = 25;

pub fn start_logging(default: &str) {
    let filter = EnvFilter::try_from_env("ROOKERY_LOG").unwrap_or_else(|_| default.into());
    let logger = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .log_internal_errors(false);
    if std::env::var("ROOKERY_LOG_FORMAT").is_ok_and(|format| format == "json") {
        logger.json().init()
    } else {
        logger.init()
    }
}

/// Listening starts before the router does, so that no signal finds the process unprepared.
pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hang_up: Signal,
}

impl Signals {
    pub fn listen() -> Result<Self> {
        // A limit on file size then makes writes fail, as a full disk does, and does not kill the process.
        drop(signal(SignalKind::from_raw(SIGXFSZ))?);
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hang_up: signal(SignalKind::hangup())?,
        })
    }

    /// Reloads on SIGHUP, until SIGTERM or SIGINT stops the router.
    pub async fn obey(mut self, running: Running) -> Result<()> {
        loop {
            tokio::select! {
                _ = self.terminate.recv() => break,
                _ = self.interrupt.recv() => break,
                cause = running.app.router.supervisor().failed() => bail!("{cause}; start Rookery again, and it carries on from its last checkpoint"),
                _ = self.hang_up.recv() => if let Err(error) = running.reload().await {
                    tracing::error!("the old catalog stays in force, because {error:#}");
                },
            }
        }
        tracing::info!("stopping");
        running.stop().await
    }
}

pub async fn serve(origin: Origin) -> Result<()> {
    start_logging("warn,rookery=info,rookery_actors=info,actix_http=off");
    let signals = Signals::listen()?;
    let running = server::start(config::load(&origin)?, origin, None).await?;
    let app = &running.app;
    tracing::info!(
        url = running.local_url,
        types = app.router.catalog().types().len(),
        subscriptions = app.router.metrics().subscriptions.get(),
        "ready"
    );
    let _ = writeln!(std::io::stdout(), "{}", greeting(&running).await);
    signals.obey(running).await
}

async fn greeting(running: &Running) -> String {
    let Running { app, local_url, .. } = running;
    let mut text = format!(
        "Rookery is listening on {local_url}\n  MCP endpoint  {}\n  Ingest        {}/ingest\n  Dashboard     {1}/dashboard",
        app.mcp_url(),
        app.public_url
    );
    if app
        .router
        .directory()
        .list::<rookery_actors::model::login::Login>(&[], "", 1)
        .await
        .is_ok_and(|logins| logins.is_empty())
    {
        let file = app.config.storage.dir.join(secrets::ADMIN_FILE);
        let place = if file.exists() && std::env::var_os(secrets::ADMIN_VARIABLE).is_none() {
            file.display().to_string()
        } else {
            secrets::ADMIN_VARIABLE.into()
        };
        let name = app.router.catalog().types().first().map_or("TYPE".into(), |kind| kind.name.clone());
        text += &format!(
            "\n\nThe admin key is in {place}. Next, in another terminal:\n  \
             rookery logins create my-agent       # a key for an MCP client\n  \
             rookery source-keys create my-app    # a key for posting to /ingest\n  \
             rookery listen {name} &\n  rookery emit {name}"
        );
    }
    text
}
