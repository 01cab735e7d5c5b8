//! The router: the one interface through which handlers reach events and subscriptions.

mod command;
mod locks;
mod notices;
mod owner;
mod stream;
mod subscribe;
mod upkeep;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{Addr, Arbiter};
use arc_swap::ArcSwap;
use futures_util::stream::iter;
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

pub use self::command::{Command, Inspection, Peers, Reply};
use self::locks::Locks;
pub use self::notices::{Notice, Topic};
pub use self::owner::Ended;
pub use self::stream::{Frame, Seat, Stream, StreamInfo};
pub use self::subscribe::{Identity, SubscribeRequest, Subscribed};
use crate::callback::{Callbacks, Dialer};
use crate::metrics::Metrics;
use crate::model::catalog::{Catalog, Layout};
use crate::model::cursor::Position;
use crate::model::event::{Event, EventId};
use crate::model::login::Login;
use crate::model::settings::Settings;
use crate::model::subscription::{Partitions, tag};
use crate::ownership::Ownership;
use crate::reader::Reader;
use crate::registry::checkpoint::Checkpointer;
use crate::registry::{Actors, Registry, Whereabouts};
use crate::shared::Shared;
use crate::store::{Directory, EventLog, Record, StateStore, StoreError, StoreResult};

/// Changes to subscriptions that are under way at once when many are due, so that they share writes.
const CHANGES_AT_ONCE: usize = 256;
const INSISTED_CHANGES: usize = 10_000;

pub struct Parts {
    pub settings: Settings,
    pub catalog: Catalog,
    pub log: Arc<dyn EventLog>,
    pub state: Arc<dyn StateStore>,
    pub dialer: Dialer,
    pub metrics: Metrics,
    /// The other routers, in a cluster.
    pub peers: Option<Arc<dyn Peers>>,
}

#[derive(Clone)]
pub struct Router(Arc<Inner>);

struct Inner {
    shared: Arc<Shared>,
    directory: Directory,
    registry: Addr<Registry>,
    actors: Actors,
    peers: Option<Arc<dyn Peers>>,
    /// Selectors learn of a new catalog before ingest does, so that none misses an event of a new layout.
    selecting: ArcSwap<Catalog>,
    catalog: watch::Sender<Arc<Catalog>>,
    reloading: tokio::sync::Mutex<()>,
    checkpointer: tokio::sync::Mutex<Checkpointer>,
    writing_history: tokio::sync::Mutex<()>,
    /// One subscribe at a time for each id, so that identical calls share a challenge.
    subscribing: Locks,
    /// One refresh at a time for each id, so that an actor never gets an older record after a newer one.
    refreshing: Locks,
    insisting: Arc<tokio::sync::Semaphore>,
    streams: stream::Streams,
    ended: Mutex<VecDeque<Ended>>,
    notices: notices::Notices,
    closing: CancellationToken,
    failed: CancellationToken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acceptance {
    Accepted,
    Duplicate,
    TooLarge,
}

impl Acceptance {
    pub fn name(self) -> &'static str {
        ["accepted", "duplicate", "too_large"][self as usize]
    }
}

/// The field layouts that the types of stored events have had.
#[derive(Default, Serialize, Deserialize)]
struct Layouts(BTreeMap<String, Vec<Layout>>);

impl Record for Layouts {
    const KIND: &str = "layouts";

    fn id(&self) -> &str {
        "all"
    }
}

impl Router {
    /// Starts the registry and one arbiter for each core. No subscription runs until `adopt`.
    pub async fn start(parts: Parts) -> StoreResult<Self> {
        let Parts { settings, catalog, log, state, dialer, metrics, peers } = parts;
        let directory = Directory(state.clone());
        let catalog = with_layouts(&directory, catalog).await?;
        let routed = state.routed().await?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let arbiters: Vec<_> = (0..cores).map(|_| Arbiter::new().handle()).collect();
        let (over, overs) = mpsc::unbounded_channel();
        let callbacks = Callbacks::new(dialer, settings.sockets, cores);
        let (reader, ownership) = (Reader { log }, Ownership::new());
        let shared = Arc::new(Shared {
            settings,
            reader,
            state,
            callbacks,
            metrics,
            ownership,
            changed: Mutex::default(),
            over,
            journal: Mutex::default(),
        });
        let (actors, failed) = (Actors::default(), CancellationToken::new());
        let router = Self(Arc::new(Inner {
            registry: Registry::start(shared.clone(), arbiters.clone(), actors.clone(), routed, failed.clone()),
            shared,
            directory,
            actors,
            peers,
            selecting: ArcSwap::new(catalog.clone()),
            catalog: watch::Sender::new(catalog),
            reloading: Default::default(),
            checkpointer: Default::default(),
            writing_history: Default::default(),
            subscribing: Locks::default(),
            refreshing: Locks::default(),
            insisting: tokio::sync::Semaphore::new(INSISTED_CHANGES).into(),
            streams: Default::default(),
            ended: Mutex::default(),
            notices: Default::default(),
            closing: CancellationToken::new(),
            failed,
        }));
        let keeper = router.clone();
        arbiters[0].spawn_fn(move || drop(actix_rt::spawn(keeper.keep_up(overs))));
        Ok(router)
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.0.catalog.borrow().clone()
    }

    /// Signals each change of the catalog.
    pub fn catalog_changes(&self) -> watch::Receiver<Arc<Catalog>> {
        self.0.catalog.subscribe()
    }

    pub fn settings(&self) -> &Settings {
        &self.0.shared.settings
    }

    pub fn reader(&self) -> &Reader {
        &self.0.shared.reader
    }

    pub fn state(&self) -> &dyn StateStore {
        &*self.0.shared.state
    }

    pub fn directory(&self) -> &Directory {
        &self.0.directory
    }

    pub fn callbacks(&self) -> &Callbacks {
        &self.0.shared.callbacks
    }

    pub fn metrics(&self) -> &Metrics {
        &self.0.shared.metrics
    }

    /// Cancel this to end every stream, ahead of a shutdown.
    pub fn closing(&self) -> &CancellationToken {
        &self.0.closing
    }

    /// Returns if routing or the upkeep has panicked. The process should then exit, and start again from its stores.
    pub async fn failed(&self) {
        self.0.failed.cancelled().await;
    }

    /// How far the log has been routed, and the partitions whose subscriptions run here.
    pub async fn whereabouts(&self) -> StoreResult<(Position, Partitions)> {
        self.0.registry.send(Whereabouts).await.map_err(StoreError::failed)
    }

    /// Stores events durably. Routing follows the log, so it does not depend on the caller staying.
    pub async fn publish(&self, events: Vec<Event>) -> StoreResult<Vec<(EventId, Acceptance)>> {
        let too_large: Vec<_> = events.iter().map(Event::is_too_large).collect();
        let (appended, metrics) = (self.reader().log.append(events).await?, self.metrics());
        let judge = |(appended, is_too_large): (crate::store::Appended, bool)| {
            let (acceptance, counter) = match appended.position {
                None => (Acceptance::Duplicate, &metrics.duplicates),
                Some(_) if is_too_large => (Acceptance::TooLarge, &metrics.too_large),
                Some(_) => (Acceptance::Accepted, &metrics.accepted),
            };
            counter.inc();
            (appended.id, acceptance)
        };
        Ok(appended.into_iter().zip(too_large).map(judge).collect())
    }

    /// Changes, makes or removes a login, and returns once its subscriptions and streams, and those of its grants, obey.
    pub async fn change_login(
        &self,
        id: &str,
        change: impl FnMut(Option<Login>) -> Option<Login> + 'static,
    ) -> StoreResult<Option<Login>> {
        let (router, id) = (self.clone(), id.to_owned());
        detached(async move {
            let changed = async {
                let login = router.directory().update(&id, change).await?;
                router.enforce_login(&id).await.map(|()| login)
            };
            let outcome = changed.await;
            if outcome.is_err() {
                router.insist(async move |router| router.enforce_login(&id).await);
            }
            outcome
        })
        .await
    }

    async fn enforce_login(&self, id: &str) -> StoreResult<()> {
        let directory = self.directory();
        let grants = directory.all::<Login>(&[format!("parent:{id}")]).await?;
        for id in grants.iter().map(|grant| grant.id.as_str()).chain([id]) {
            self.ask_all(Command::Recheck { login: id.into() }).await?;
            let subscriptions = self.state().subscriptions(&[tag::login(id)], None, usize::MAX).await?;
            let refreshes = iter(subscriptions).map(|record| self.refresh(record.id));
            refreshes.buffer_unordered(CHANGES_AT_ONCE).try_for_each(async |_| Ok(())).await?;
        }
        if !grants.is_empty() && directory.get::<Login>(id).await?.is_none() {
            for grant in grants {
                directory.remove::<Login>(&grant.id).await?;
            }
        }
        Ok(())
    }

    /// A change that failed may be in the store all the same, so what puts it in force is repeated until it works.
    /// Past a bound on such repeats, the caller's own retry has to do.
    fn insist(&self, enforce: impl AsyncFn(&Self) -> StoreResult<()> + 'static) {
        let (router, Ok(permit)) = (self.clone(), self.0.insisting.clone().try_acquire_owned()) else { return };
        actix_rt::spawn(async move {
            let _permit = permit;
            while enforce(&router).await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
    }

    /// Puts a new catalog in force, ends what it no longer allows, and says whether anything changed.
    pub async fn reload(&self, catalog: Catalog) -> StoreResult<bool> {
        if let Some(peers) = &self.0.peers {
            with_layouts(self.directory(), catalog.clone()).await?;
            peers.ask_others(&Command::LearnLayouts).await?;
        }
        self.put_in_force(Some(catalog)).await
    }

    /// Without a catalog, the present one is put in force again with the layouts that are stored now.
    async fn put_in_force(&self, catalog: Option<Catalog>) -> StoreResult<bool> {
        let router = self.clone();
        detached(async move {
            let _reloading = router.0.reloading.lock().await;
            let old = router.catalog();
            let new = with_layouts(router.directory(), catalog.unwrap_or_else(|| Catalog::clone(&old))).await?;
            let is_kept = |kind: &Arc<crate::model::catalog::EventType>| {
                new.get(&kind.name).is_ok_and(|now| now.definition == kind.definition && now.layouts == kind.layouts)
            };
            router.0.selecting.store(new.clone());
            let (_, partitions) = router.whereabouts().await?;
            for kind in old.types().iter().filter(|kind| !is_kept(kind)) {
                let subscriptions = router.state().subscriptions(&[tag::name(&kind.name)], None, usize::MAX).await?;
                let own = subscriptions.into_iter().filter(|record| partitions.contain(record.id));
                iter(own)
                    .map(|record| router.refresh_here(record.id, None))
                    .buffer_unordered(CHANGES_AT_ONCE)
                    .try_for_each(async |_| Ok(()))
                    .await?;
            }
            router.0.streams.recheck(None);
            let is_changed = old.types().len() != new.types().len() || !old.types().iter().all(is_kept);
            Ok(router.0.catalog.send_if_modified(|catalog| {
                *catalog = new.clone();
                is_changed
            }))
        })
        .await
    }

    /// Lets this router begin attempts for `partitions` until then, or with `None` for ever.
    pub fn grant(&self, partitions: Partitions, until: Option<Instant>) {
        if self.0.shared.ownership.has_lapsed() {
            self.0.streams.recheck(None);
        }
        self.0.shared.ownership.grant(partitions, until);
    }
}

/// Stores the catalog's layouts before any event can have them.
async fn with_layouts(directory: &Directory, mut catalog: Catalog) -> StoreResult<Arc<Catalog>> {
    let share = |known: Option<Layouts>| {
        let mut known = known.unwrap_or_default();
        catalog.share_layouts(&mut known.0);
        Some(known)
    };
    directory.update("all", share).await?;
    Ok(Arc::new(catalog))
}

/// Runs a change to its end even if the request that wanted it is dropped, so that store and actors never disagree.
async fn detached<T: 'static, E: From<StoreError> + 'static>(
    change: impl Future<Output = Result<T, E>> + 'static,
) -> Result<T, E> {
    actix_rt::spawn(change).await.map_err(StoreError::failed)?
}
