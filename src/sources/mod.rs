//! Everything that makes events. A source appends to the log, and knows nothing of who reads it.

mod batch;
mod cloud_events;
mod draft;
mod ingest;
mod parse;
mod webhook;

use std::collections::HashMap;
use std::sync::Arc;

use actix_web::web::ServiceConfig;
use anyhow::Result;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use rookery_actors::metrics::Counters;
use rookery_actors::router::Topic;
use utoipa::OpenApi;

pub use self::ingest::take;
pub use self::parse::{Access, timestamp};
pub use self::webhook::Provider;
use crate::config::source::Webhook;
use crate::context::App;
use crate::web::problem::Problem;

pub fn routes(routes: &mut ServiceConfig) {
    ingest::routes(routes);
    webhook::routes(routes);
}

pub fn openapi() -> utoipa::openapi::OpenApi {
    ingest::Api::openapi().merge_from(webhook::Api::openapi())
}

#[derive(Default)]
pub struct State {
    providers: HashMap<String, Arc<Provider>>,
    refused_ingests: Counters,
    ignored_events: Family<[(&'static str, String); 1], Counter>,
}

impl State {
    pub fn new(sources: &[Webhook], metrics: &mut Registry) -> Result<Self> {
        let mut state = Self::default();
        for source in sources {
            state.providers.insert(source.name.clone(), Provider::new(source)?.into());
        }
        metrics.register(
            "refused_ingests",
            "Ingest requests that were refused, by reason",
            state.refused_ingests.clone(),
        );
        metrics.register(
            "ignored_events",
            "Well-signed events of a type outside the catalog, by source",
            state.ignored_events.clone(),
        );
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
        app.router.notices.add(
            Topic::RefusedIngest,
            workspace,
            who,
            &format!("{}: {}", problem.status, problem.detail),
        );
        problem
    }
}
