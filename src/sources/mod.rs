//! Everything that makes events. A source appends to the log, and knows nothing of who reads it.

mod batch;
mod cloud_events;
mod draft;
pub mod fetched;
mod ingest;
mod parse;
mod status;
mod webhook;

use std::collections::HashMap;
use std::sync::Arc;

use actix_web::web::ServiceConfig;
use anyhow::Result;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use rookery_actors::metrics::Counters;
use rookery_actors::router::{Router, Topic};
use tokio::sync::watch;
use utoipa::OpenApi;

use self::fetched::{Maker, Source, Upstreams};
pub use self::ingest::take;
pub use self::parse::{Access, timestamp};
pub use self::webhook::Provider;
use crate::config::Config;
use crate::context::App;
use crate::web::problem::Problem;

type BySource = Family<[(&'static str, String); 1], Counter>;

pub fn routes(routes: &mut ServiceConfig) {
    ingest::routes(routes);
    webhook::routes(routes);
}

pub fn openapi() -> utoipa::openapi::OpenApi {
    ingest::Api::openapi().merge_from(webhook::Api::openapi())
}

/// The sources of one configuration, with their secrets.
pub struct Sources {
    pub providers: HashMap<String, Arc<Provider>>,
    pub fetched: Vec<Arc<Source>>,
}

impl Sources {
    pub fn new(config: &Config, upstreams: &Upstreams) -> Result<Self> {
        let provider =
            |source: &_| Provider::new(source).map(|provider| (provider.source.name.clone(), provider.into()));
        Ok(Self {
            providers: config.sources.iter().map(provider).collect::<Result<_>>()?,
            fetched: Maker::new(config, upstreams).all()?,
        })
    }
}

pub struct State {
    pub in_force: watch::Sender<Sources>,
    refused_ingests: Counters,
    ignored_events: BySource,
}

impl State {
    /// Starts the fetched sources, on a thread of their own.
    pub fn start(sources: Sources, router: &Router, metrics: &mut Registry) -> Result<Self> {
        let state = Self {
            in_force: watch::Sender::new(sources),
            refused_ingests: Counters::default(),
            ignored_events: BySource::default(),
        };
        let counts = fetched::Counts::default();
        metrics.register(
            "refused_ingests",
            "Ingest requests that were refused, by reason",
            state.refused_ingests.clone(),
        );
        for (name, help, family) in [
            ("ignored_events", "Well-signed events of a type outside the catalog, by source", &state.ignored_events),
            ("fetched_events", "Events that a fetched source has made", &counts.events),
            (
                "refused_items",
                "Items that a fetched source has refused, and other warnings of its looks",
                &counts.refused,
            ),
        ] {
            metrics.register(name, help, family.clone());
        }
        metrics.register_collector(Box::new(status::Gauges(router.sources.clone())));
        let looking = (router.clone(), state.in_force.subscribe());
        router.supervisor().thread("sources", move || {
            actix_web::rt::System::new().block_on(fetched::run(looking.0, looking.1, counts));
        })?;
        Ok(state)
    }

    /// Tells the operator of a refusal.
    fn refused(&self, app: &App, workspace: Option<&str>, who: &str, problem: Problem) -> Problem {
        let reason = match problem.status {
            401 | 403 => "not_allowed",
            413 => "too_large",
            429 | 503 => "unavailable",
            _ => "invalid",
        };
        self.refused_ingests.get_or_create(&[("reason", reason)]).inc();
        let (event, detail) = (problem.event.as_deref(), format!("{}: {}", problem.status, problem.detail));
        let workspace = event.and_then(|event| event.workspace.as_deref()).or(workspace);
        app.router.notices.add_with(Topic::RefusedIngest, workspace, (who, event.cloned()), &detail, || None);
        problem
    }
}
