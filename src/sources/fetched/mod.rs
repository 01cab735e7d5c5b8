//! Sources that Rookery looks at by itself. Each is a task, on the router that owns its partition.
//!
//! A kind is a `Fetcher`, which says what is there. `memory` decides what of that is new, and `driver` stores it.

mod driver;
mod feed;
mod html;
mod imap;
mod list;
mod memory;
mod outage;
mod timer;
mod tool;
mod web;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use async_trait::async_trait;
use rookery_actors::callback::Dialer;
use rookery_actors::model::catalog::EventType;
use rookery_actors::model::event::{Event, EventId, Submission};
use rookery_actors::model::subscription::SubscriptionId;
use rookery_actors::model::time::Moment;
use serde_json::{Value, json};

pub use self::driver::{Counts, run};
use self::memory::Memory;
pub use self::tool::{Tools, Upstreams};
use crate::config::Config;
use crate::config::source::{Fetched, Kind};

/// What one answer may have, after decompression.
const ANSWER_BYTES: usize = 16 * 1024 * 1024;
/// How often a wait compares with the wall clock, which goes on while the machine sleeps.
const CHECK_CLOCK_EVERY: Duration = Duration::from_secs(10);

/// One thing that a look has found.
#[derive(Clone, Debug, Default)]
struct Item {
    id: String,
    version: String,
    /// A JSON object. An item without one is only remembered.
    payload: Option<String>,
    timestamp: Option<jiff::Timestamp>,
}

#[derive(Default)]
struct Found {
    /// Oldest first.
    items: Vec<Item>,
    /// Where the next look begins, for a kind that goes by that.
    place: Value,
    /// What the operator is to be told, though the look has worked.
    warnings: Vec<String>,
}

/// The other side has asked not to be asked again for this long.
#[derive(Debug, thiserror::Error)]
#[error("it asks for a pause of {}", humantime::format_duration(*.0))]
struct RetryAfter(Duration);

#[async_trait(?Send)]
trait Fetcher {
    async fn look(&mut self, memory: &Memory) -> Result<Found>;

    /// Some of what is there, for somebody who tries the source out.
    async fn sample(&mut self) -> Result<Found> {
        self.look(&Memory::default()).await
    }

    /// The time from a look that has worked to the next.
    fn pause(&self) -> Duration;

    /// The wait after a first failure is twice this.
    fn back_off_from(&self) -> Duration {
        self.pause()
    }

    /// How many ids it has to remember.
    fn remembers(&self) -> usize {
        memory::MOST_IDS
    }

    /// Returns after `pause`, or sooner if the other side tells of something new.
    async fn wait(&mut self) {
        sleep(self.pause()).await;
    }
}

/// Ends as soon as either clock says so, since the wall clock can step back and the other stops while the machine sleeps.
async fn sleep(pause: Duration) {
    let (began, due) = (Instant::now(), Moment::now() + pause);
    while let left = pause.saturating_sub(began.elapsed()).min(due.since(Moment::now()))
        && !left.is_zero()
    {
        tokio::time::sleep(left.min(CHECK_CLOCK_EVERY)).await;
    }
}

/// A source with all that it needs from outside the configuration.
pub struct Source {
    pub config: Fetched,
    /// A hash of the keys that decide what its items are.
    identity: u64,
    secret: Option<String>,
    dialer: Dialer,
    tools: Option<Arc<dyn Tools>>,
}

/// Makes sources. Those with the same `ca_file` share their certificates.
pub struct Maker<'a> {
    config: &'a Config,
    upstreams: &'a Upstreams,
    dialers: HashMap<Option<PathBuf>, Dialer>,
}

impl<'a> Maker<'a> {
    pub fn new(config: &'a Config, upstreams: &'a Upstreams) -> Self {
        Self { config, upstreams, dialers: HashMap::new() }
    }

    pub fn all(mut self) -> Result<Vec<Arc<Source>>> {
        self.config.fetched.iter().map(|source| self.make(source).map(Arc::new)).collect()
    }

    pub fn make(&mut self, config: &Fetched) -> Result<Source> {
        let owner = format!("the source {:?}", config.name);
        let dialer = match self.dialers.get(&config.ca_file) {
            Some(dialer) => dialer.clone(),
            None => self.config.callbacks.dialer_trusting(config.ca_file.as_deref())?,
        };
        self.dialers.insert(config.ca_file.clone(), dialer.clone());
        let tools = match &config.kind {
            Kind::Tool { endpoint, .. } => Some(
                self.upstreams
                    .get(endpoint)
                    .with_context(|| format!("{owner} needs a restart, since {endpoint} is new"))?,
            ),
            _ => None,
        };
        Ok(Source {
            config: config.clone(),
            identity: memory::hash(&config.identity().to_string()),
            secret: config.secret()?,
            dialer,
            tools: tools.cloned(),
        })
    }
}

impl Source {
    /// It has the partition that a subscription with this id would have.
    fn partition(&self) -> SubscriptionId {
        SubscriptionId(xxhash_rust::xxh3::xxh3_128(self.config.name.as_bytes()).to_be_bytes())
    }

    fn fetcher(&self) -> Box<dyn Fetcher + '_> {
        match &self.config.kind {
            Kind::Timer { schedule, data } => Box::new(timer::Timer::new(schedule, data)),
            Kind::Feed { every, address } => {
                Box::new(feed::Feed { every: *every, site: web::Site::new(self, address) })
            }
            Kind::Http { every, address, list, pages } => {
                Box::new(list::Pages { every: *every, site: web::Site::new(self, address), list, most: *pages })
            }
            Kind::Tool { every, tool, arguments, list, .. } => {
                Box::new(tool::Tool { source: self, every: *every, name: tool, arguments, list })
            }
            Kind::Imap(mailbox) => Box::new(imap::Imap::new(self, mailbox)),
        }
    }

    /// `changes` tells apart the events of an item that returns to an earlier version. The error is a clause.
    fn event(&self, kind: &EventType, item: &Item, changes: u32) -> Result<Event, String> {
        let Fetched { name, workspace, .. } = &self.config;
        let hash = EventId::hashed(&json!([self.identity, changes, item.id, item.version]).to_string());
        let id = EventId::given(&format!("{name}_{}", &hash.as_str()[4..]));
        let data = item.payload.as_deref().unwrap_or("{}");
        Event::new(kind, Submission { workspace, id: Some(id), timestamp: item.timestamp, data }).map_err(|cause| {
            format!("The item {} was refused, because {cause}.", rookery_actors::model::json::excerpt(&item.id))
        })
    }

    /// Looks once and stores nothing. Returns the events of what is there, and what is wrong with the rest.
    pub async fn try_out(&self, kind: &EventType) -> Result<(Vec<Event>, Vec<String>)> {
        let Found { items, mut warnings, .. } = self.fetcher().sample().await?;
        let events = items.iter().filter_map(|item| self.event(kind, item, 0).map_err(|why| warnings.push(why)).ok());
        Ok((events.collect(), warnings))
    }
}
