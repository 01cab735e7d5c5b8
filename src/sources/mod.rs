//! Everything that makes events. A source appends to the log, and knows nothing of who reads it.

mod ingest;
mod parse;
mod provider;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use rookery_actors::metrics::Counters;

pub use self::ingest::{Api, routes, take};
pub use self::parse::timestamp;
pub use self::provider::Provider;
use crate::config::Source;

#[derive(Default)]
pub struct State {
    providers: HashMap<String, Arc<Provider>>,
    refused_ingests: Counters,
    ignored_events: Family<[(&'static str, String); 1], Counter>,
}

impl State {
    pub fn new(sources: &[Source], metrics: &mut Registry) -> Result<Self> {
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
            "Well-signed webhooks of a type outside the catalog, by source",
            state.ignored_events.clone(),
        );
        Ok(state)
    }
}
