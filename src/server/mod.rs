//! Puts a running router together, and takes it apart again.

mod listener;
mod reload;
mod retention;
mod routes;

use std::net::TcpListener;
use std::rc::Rc;
use std::sync::Arc;

use actix_web::dev::ServerHandle;
use actix_web::web::Data;
use anyhow::{Context, Result, bail};
use prometheus_client::registry::Registry;
use rookery_actors::metrics::Metrics;
use rookery_actors::model::settings::Settings;
use rookery_actors::model::subscription::Partitions;
use rookery_actors::router::{Parts, Router};
use rookery_actors::store::Directory;
use rookery_actors::supervisor::Supervisor;
use sha2::{Digest, Sha256};
use url::Url;

use self::listener::REFUSED_CONNECTIONS;
use self::reload::Reloader;
use self::routes::Interfaces;
use crate::config::{Config, Endpoint, Origin, origin_of};
use crate::context::App;
use crate::mcp::{Program, Site};
use crate::store::postgres::Node;
use crate::store::{Salvage, Store};
use crate::web::answers::Answers;
use crate::web::body::Bodies;
use crate::{admin, auth, dashboard, own, secrets, sources};

/// Descriptors kept for the stores, DNS and the like.
const SPARE_DESCRIPTORS: usize = 256;
/// Enough for 1,000 callbacks that hang beside 10,000 deliveries a second that take 100 ms.
const CALLBACK_CONNECTIONS: usize = 4096;

pub struct Running {
    pub app: Data<App>,
    pub local_url: String,
    admin: Data<admin::State>,
    server: ServerHandle,
    node: Option<Rc<Node>>,
    programs: Vec<Arc<Program>>,
}

/// `admin_key` takes the place of the environment's and the file's.
pub async fn start(mut config: Config, origin: Origin, admin_key: Option<String>) -> Result<Running> {
    let descriptors = rlimit::increase_nofile_limit(1 << 20).unwrap_or(1024) as usize;
    let sockets = config.limits.callback_connections.unwrap_or(CALLBACK_CONNECTIONS.min(descriptors / 5));
    // As many connections to callbacks may be idle as in use.
    let connections = config
        .limits
        .connections
        .unwrap_or(descriptors.saturating_sub(2 * sockets + SPARE_DESCRIPTORS + REFUSED_CONNECTIONS).max(64));

    let mut metrics = Registry::with_prefix("rookery");
    let own_endpoint = Endpoint { path: own::MCP_PATH.into(), ..Endpoint::default() };
    let sites: Vec<_> = config
        .endpoints
        .iter()
        .chain([&own_endpoint])
        .map(|endpoint| Site::new(endpoint).map(Arc::new))
        .collect::<Result<_>>()?;
    let upstreams = crate::mcp::upstreams(&sites);
    let sources = sources::Sources::new(&config, &upstreams)?;
    let supervisor = Supervisor::default();
    let store = Store::open(&config.storage, &supervisor).await?;
    store.register(&mut metrics);
    let (log, state, sealer) = store.parts();
    config.storage.retention = retention::in_force(&Directory(state.clone()), &config).await?;
    let listen = &config.server.listen;
    let listener = listener::bind(listen).with_context(|| {
        format!("cannot listen on {listen}; stop what uses that address, or set another server.listen")
    })?;
    let known_key = admin_key.map_or_else(|| secrets::find_admin_key(&config.storage.dir), |key| Ok(Some(key)))?;
    if known_key.is_none() && store.cluster().is_some() {
        bail!("the admin key is missing; give every node the same one in {}", secrets::ADMIN_VARIABLE);
    }
    let admin_key = known_key.map_or_else(|| secrets::make_admin_key(&config.storage.dir), Ok)?;

    let router = Router::start(Parts {
        settings: settings(&config, sockets),
        catalog: config.catalog.clone(),
        log,
        state,
        dialer: config.callbacks.dialer()?,
        metrics: Metrics::new(&mut metrics),
        supervisor: supervisor.clone(),
        peers: store.cluster().map(|store| store.mailbox.clone() as _),
    })
    .await?;
    let node = match store.cluster() {
        Some(store) => Some(Node::join(store, router.clone(), listener.local_addr()?.to_string(), &mut metrics).await?),
        None => {
            router.owner.grant(Partitions::ALL, None);
            router.owner.adopt(Partitions::ALL).await?;
            None
        }
    };

    let local_url = config.server.local_url(listener.local_addr()?);
    let public_url =
        Url::parse(config.server.public_url.as_ref().unwrap_or(&local_url))?.origin().ascii_serialization();
    let sources = Data::new(sources::State::start(sources, &router, &mut metrics)?);
    let reloader = Box::new(Reloader { origin, router: router.clone(), sources: sources.clone(), upstreams });
    let admin = Data::new(admin::State { store, metrics, reloader });
    let app = Data::new(App {
        origins: origins(&config, &public_url, &local_url, &listener)?,
        bodies: Bodies::new(&config.limits),
        open_bodies: Bodies::open(&config.limits),
        admin_key_hash: Sha256::digest(admin_key).into(),
        answers: Answers::default(),
        sealer,
        salvaged_at: router.directory().get(Salvage::ID).await?.map(|Salvage(at)| at),
        config,
        router,
        public_url,
    });
    let programs: Vec<_> = sites.iter().filter_map(|site| site.program()).collect();
    for program in &programs {
        actix_web::rt::spawn(supervisor.task("upstream program", program.clone().keep()));
    }
    let interfaces = Interfaces {
        app: app.clone(),
        sources,
        sites,
        admin: admin.clone(),
        auth: Data::default(),
        dashboard: Data::default(),
    };
    actix_web::rt::spawn(supervisor.task("sign-in sweep", auth::sweep(app.clone())));
    actix_web::rt::spawn(supervisor.task("form sweep", dashboard::sweep(app.clone())));
    actix_web::rt::spawn(supervisor.task("charts", dashboard::sample(app.clone(), interfaces.dashboard.clone())));
    let server = listener::serve(interfaces, listener, connections)?;
    let handle = server.handle();
    actix_web::rt::spawn(supervisor.task("listener", server));
    Ok(Running { app, local_url, admin, server: handle, node, programs })
}

impl Running {
    pub async fn reload(&self) -> Result<bool> {
        self.admin.reloader.reload().await
    }

    /// Takes no more requests, lets attempts in flight end within their timeout, and checkpoints.
    pub async fn stop(self) -> Result<()> {
        let App { router, config, .. } = &**self.app;
        router.closing().cancel();
        let checkpointed = if let Some(node) = &self.node {
            let ((), left) = tokio::join!(self.server.stop(true), node.leave());
            left.and(node.sign_off().await)
        } else {
            let _ =
                tokio::join!(self.server.stop(true), router.owner.wind_down(Partitions::ALL, config.callbacks.timeout));
            router.recorder.checkpoint().await
        };
        futures_util::future::join_all(self.programs.iter().map(|program| program.stop())).await;
        if let Store::Embedded(store) = &self.admin.store {
            store.log.close().await;
        }
        checkpointed.context("the last checkpoint failed, so some deliveries will be repeated")
    }
}

pub fn settings(config: &Config, sockets: usize) -> Settings {
    let Config { storage, mcp, leases, callbacks, limits, .. } = config;
    Settings {
        dialect: mcp.dialect,
        retention: storage.retention,
        shortest_lease: leases.min,
        longest_lease: leases.max,
        verify_timeout: callbacks.verify_timeout,
        timeout: callbacks.timeout,
        retries: callbacks.retries(),
        old_secret_signs_for: callbacks.old_secret_signs_for,
        subscriptions_per_organization: limits.subscriptions_per_organization,
        verifications_per_minute: limits.verifications_per_minute,
        streams_per_login: limits.streams_per_login,
        sockets,
    }
}

fn origins(config: &Config, public_url: &str, local_url: &str, listener: &TcpListener) -> Result<Vec<String>> {
    let mut urls = [public_url, local_url]
        .into_iter()
        .chain(config.server.allowed_origins.iter().map(String::as_str))
        .map(Url::parse)
        .collect::<Result<Vec<_>, _>>()?;
    let address = listener.local_addr()?.ip();
    if address.is_loopback() || address.is_unspecified() {
        let mut by_name = urls[1].clone();
        by_name.set_host(Some("localhost"))?;
        urls.push(by_name);
    }
    Ok(urls.iter().filter_map(|url| origin_of(url.as_str())).collect())
}
