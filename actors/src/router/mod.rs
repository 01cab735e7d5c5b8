//! The router: the interface through which handlers reach events and subscriptions, in one part for each job.

mod alerts;
mod background;
mod catalogs;
mod commands;
pub mod derive;
mod drops;
mod endings;
mod judge;
pub mod listeners;
mod locks;
mod logins;
mod maintenance;
mod notices;
mod open_streams;
mod owner;
mod publish;
mod recorder;
mod retention;
mod sources;
mod streams;
mod subscriptions;

use std::sync::Arc;

use actix::Arbiter;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use self::background::Retrier;
use self::catalogs::{Catalogs, with_history};
pub use self::commands::{Command, Commands, Inspection, Peers, Reply};
use self::drops::Drops;
pub use self::endings::{Ending, remove_where};
use self::listeners::{Holds, Listeners};
pub use self::logins::Logins;
use self::maintenance::Maintenance;
pub use self::notices::{Draft, Notice, Notices, RefusedEvent, Topic};
use self::open_streams::OpenStreams;
pub use self::open_streams::StreamInfo;
pub use self::owner::{Held, Owner};
pub use self::publish::Acceptance;
pub use self::recorder::Recorder;
pub use self::sources::{SourceStatus, SourceStatuses};
pub use self::streams::{Frame, Stream, StreamSlot, Streams};
pub use self::subscriptions::{Identity, SubscribeRequest, Subscribed, Subscriptions};
use crate::callback::{Callbacks, Dialer};
use crate::metrics::Metrics;
use crate::model::alert::Alert;
use crate::model::catalog::{Catalog, EventType};
use crate::model::event::{Event, EventId};
use crate::model::settings::Settings;
use crate::ownership::Ownership;
use crate::reader::Reader;
pub use crate::registry::Routing;
use crate::registry::{Actors, Registry};
use crate::shared::Shared;
use crate::store::{Directory, EventLog, StateStore, StoreError, StoreResult};
use crate::supervisor::Supervisor;

pub struct Parts {
    pub settings: Settings,
    pub catalog: Catalog,
    pub log: Arc<dyn EventLog>,
    pub state: Arc<dyn StateStore>,
    pub dialer: Dialer,
    pub metrics: Metrics,
    pub supervisor: Supervisor,
    /// The other routers, in a cluster.
    pub peers: Option<Arc<dyn Peers>>,
}

#[derive(Clone)]
pub struct Router {
    /// Makes, renews and ends webhook subscriptions.
    pub subscriptions: Arc<Subscriptions>,
    /// Changes logins, and has their subscriptions and streams obey.
    pub logins: Arc<Logins>,
    /// Opens push streams.
    pub streams: Arc<Streams>,
    /// Keeps places in the log for clients that take their events.
    pub listeners: Arc<Listeners>,
    /// Reaches actors and other routers.
    pub commands: Arc<Commands>,
    /// Runs the subscriptions of this router's partitions.
    pub owner: Arc<Owner>,
    /// Stores checkpoints and history.
    pub recorder: Arc<Recorder>,
    /// Remembers refusals for operators.
    pub notices: Arc<Notices>,
    /// Remembers how each source is doing.
    pub sources: Arc<SourceStatuses>,
    shared: Arc<Shared>,
    catalogs: Arc<Catalogs>,
}

impl Router {
    /// Starts the registry and one arbiter for each core. No subscription runs until `Owner::adopt`.
    pub async fn start(parts: Parts) -> StoreResult<Self> {
        let Parts { settings, catalog, log, state, dialer, metrics, supervisor, peers } = parts;
        let directory = Directory(state.clone());
        catalogs::recover_layouts(&directory, &*log).await?;
        derive::place_new(&directory, &*log, &catalog).await?;
        let catalogs = Arc::new(Catalogs::new(with_history(&directory, catalog).await?));
        let routed = state.routed().await?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let arbiters: Vec<_> = (0..cores).map(|_| Arbiter::new().handle()).collect();
        for arbiter in &arbiters {
            arbiter.spawn(supervisor.task("arbiter", std::future::pending::<()>()));
        }
        let (over, overs) = mpsc::unbounded_channel();
        let (alerts, raised) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            callbacks: Callbacks::new(dialer, settings.sockets, cores),
            reader: Reader { log },
            ownership: Ownership::new(),
            changed: Default::default(),
            journal: Default::default(),
            troubles: Default::default(),
            routing_error: Default::default(),
            supervisor: supervisor.clone(),
            settings,
            state,
            directory,
            metrics,
            over,
            alerts,
        });
        let actors = Actors::default();
        let registry = Registry::start(shared.clone(), arbiters.clone(), actors.clone(), routed);

        let notices = Arc::<Notices>::default();
        let sources = Arc::<SourceStatuses>::default();
        let open_streams = Arc::<OpenStreams>::default();
        let holds = Arc::<Holds>::default();
        let retrier = Retrier::new();
        let recorder = Arc::new(Recorder::new(shared.clone(), registry.clone(), actors.clone()));
        let owner = Arc::new(Owner {
            shared: shared.clone(),
            registry: registry.clone(),
            catalogs: catalogs.clone(),
            open_streams: open_streams.clone(),
            recorder: recorder.clone(),
            drops: Drops::new(shared.clone(), catalogs.clone()).into(),
            is_in_cluster: peers.is_some(),
            reloading: Default::default(),
            refreshing: Default::default(),
        });
        let commands = Arc::new(Commands {
            shared: shared.clone(),
            registry: registry.clone(),
            owner: owner.clone(),
            recorder: recorder.clone(),
            open_streams: open_streams.clone(),
            notices: notices.clone(),
            sources: sources.clone(),
            holds: holds.clone(),
            actors,
            peers,
        });
        let subscriptions = Arc::new(Subscriptions {
            shared: shared.clone(),
            commands: commands.clone(),
            retrier: retrier.clone(),
            subscribing: Default::default(),
        });
        let streams = Arc::new(Streams {
            shared: shared.clone(),
            registry: registry.clone(),
            catalogs: catalogs.clone(),
            commands: commands.clone(),
            open: open_streams,
            closing: CancellationToken::new(),
        });
        let listeners = Arc::new(Listeners { streams: streams.clone(), holds, started: std::time::Instant::now() });
        let logins = Arc::new(Logins {
            shared: shared.clone(),
            commands: commands.clone(),
            listeners: listeners.clone(),
            retrier,
        });
        let maintenance = Maintenance {
            shared: shared.clone(),
            owner: owner.clone(),
            recorder: recorder.clone(),
            listeners: listeners.clone(),
            registry,
        };
        let deriving = (supervisor.clone(), shared.clone(), catalogs.clone());
        arbiters[cores - 1].spawn_fn(move || {
            let (supervisor, shared, catalogs) = deriving;
            actix_rt::spawn(supervisor.task("derived types", derive::run(shared, catalogs)));
        });
        arbiters[0]
            .spawn_fn(move || drop(actix_rt::spawn(supervisor.task("maintenance", maintenance.run(overs, raised)))));
        Ok(Self {
            subscriptions,
            logins,
            streams,
            listeners,
            commands,
            owner,
            recorder,
            notices,
            sources,
            shared,
            catalogs,
        })
    }

    /// Stores events durably. Routing follows the log, so it does not depend on the caller staying.
    pub async fn publish(&self, events: Vec<Event>) -> StoreResult<Vec<(EventId, Acceptance)>> {
        publish::publish(&self.shared, events).await
    }

    /// Stores the event that tells of a change in Rookery's own health.
    pub async fn alert(&self, alert: Alert) -> StoreResult<()> {
        alerts::store(&self.shared, &self.catalogs, &[alert]).await
    }

    /// Puts a new catalog in force, holds the subscriptions that it does not allow, and says whether anything changed.
    pub async fn reload(&self, catalog: Catalog) -> StoreResult<bool> {
        if let Some(peers) = &self.commands.peers {
            with_history(self.directory(), catalog.clone()).await?;
            peers.ask_others(&Command::LearnLayouts).await?;
        }
        self.owner.put_in_force(Some(catalog)).await
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalogs.for_sources.borrow().clone()
    }

    /// The names of the types that stored events can have.
    pub async fn every_type(&self) -> StoreResult<Vec<String>> {
        catalogs::every_type(self.directory()).await
    }

    /// The event's type with the filters that it had when the event came.
    pub async fn type_of(&self, event: &Event) -> StoreResult<Option<Arc<EventType>>> {
        catalogs::type_at(self.directory(), &self.catalog(), &event.name, event.accepted_at).await
    }

    /// Signals each change of the catalog.
    pub fn catalog_changes(&self) -> watch::Receiver<Arc<Catalog>> {
        self.catalogs.for_sources.subscribe()
    }

    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    pub fn reader(&self) -> &Reader {
        &self.shared.reader
    }

    pub fn state(&self) -> &dyn StateStore {
        &*self.shared.state
    }

    pub fn directory(&self) -> &Directory {
        &self.shared.directory
    }

    pub fn ownership(&self) -> &Ownership {
        &self.shared.ownership
    }

    pub fn callbacks(&self) -> &Callbacks {
        &self.shared.callbacks
    }

    pub fn metrics(&self) -> &Metrics {
        &self.shared.metrics
    }

    /// Cancel this to end every stream, ahead of a shutdown.
    pub fn closing(&self) -> &CancellationToken {
        &self.streams.closing
    }

    pub fn supervisor(&self) -> &Supervisor {
        &self.shared.supervisor
    }

    /// Why an event could not be taken or routed now, if it could not. It waits for as long as they would.
    pub async fn health(&self) -> StoreResult<()> {
        let Shared { supervisor, routing_error, ownership, reader, state, .. } = &*self.shared;
        supervisor.failure().map_or(Ok(()), |reason| Err(StoreError::failed(reason)))?;
        tokio::try_join!(reader.log.health(), state.health(), self.owner.routing())?;
        if ownership.has_lapsed() {
            return Err(StoreError::failed("this node's lease has lapsed"));
        }
        routing_error.lock().clone().map_or(Ok(()), Err)
    }
}
