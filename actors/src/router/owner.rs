//! Keeps the actors of this router in line with the stored records, the logins and the catalog.
//!
//! Every change goes the same way: write to the store, then refresh. A crash between the two is harmless,
//! because adopting a subscription judges it exactly as a refresh does.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::Addr;
use futures_util::stream::iter;
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::{Mutex, oneshot};

use super::background::{CHANGES_AT_ONCE, change_all, detached};
use super::catalogs::{Catalogs, with_history};
use super::drops::{Drops, Unsettled};
use super::judge::{Judgement, Occasion, judge};
use super::locks::Locks;
use super::open_streams::OpenStreams;
use super::recorder::Recorder;
use super::{derive, endings};
use crate::model::catalog::Catalog;
use crate::model::login::Login;
use crate::model::refusal::Refusal;
use crate::model::subscription::{Partitions, Subscription, SubscriptionId, tag};
use crate::model::time::Moment;
use crate::registry::{Apply, GetRouting, ListHeld, Registry, Revisions, Routing};
use crate::shared::Shared;
use crate::store::{Saved, StoreResult, SubscriptionWrite, Written};
use crate::subscription::{Launch, Live};

const ADOPTED_AT_ONCE: usize = 2_000;

/// How many subscriptions of each event type are held.
pub type Held = BTreeMap<String, usize>;

fn count_by_type(records: &[Arc<Subscription>]) -> Held {
    let mut held = Held::new();
    records.iter().for_each(|record| *held.entry(record.name.to_string()).or_default() += 1);
    held
}

fn reason(cause: &Refusal) -> &'static str {
    match cause {
        Refusal::UnknownEvent(_) => "type_removed",
        Refusal::SchemaChanged => "filters_changed",
        Refusal::PayloadChanged => "payload_changed",
        Refusal::Revoked => "login_revoked",
        _ => "access_lost",
    }
}

pub struct Owner {
    pub(super) shared: Arc<Shared>,
    pub(super) registry: Addr<Registry>,
    pub(super) catalogs: Arc<Catalogs>,
    pub(super) open_streams: Arc<OpenStreams>,
    pub(super) recorder: Arc<Recorder>,
    pub(super) drops: Arc<Drops>,
    pub(super) is_in_cluster: bool,
    pub(super) reloading: Mutex<()>,
    /// One refresh at a time for each id, so that an actor never gets an older record after a newer one.
    pub(super) refreshing: Locks,
}

impl Owner {
    pub async fn routing(&self) -> StoreResult<Routing> {
        Ok(self.registry.send(GetRouting).await?)
    }

    /// Lets this router begin attempts for `partitions` until then, or with `None` for ever.
    pub fn grant(&self, partitions: Partitions, until: Option<Instant>) {
        if self.shared.ownership.has_lapsed() {
            self.open_streams.recheck(None);
        }
        self.shared.ownership.grant(partitions, until);
    }

    /// Holds the subscriptions that a new catalog does not allow, lets go those that it allows again, and says
    /// whether it differs from the old one.
    /// Without a catalog, the present one is put in force again with the layouts that are stored now.
    pub(super) async fn put_in_force(self: &Arc<Self>, catalog: Option<Catalog>) -> StoreResult<bool> {
        let owner = self.clone();
        detached(async move {
            let Self { shared, catalogs, .. } = &*owner;
            let _reloading = owner.reloading.lock().await;
            let old = catalogs.for_sources.borrow().clone();
            let new = with_history(&shared.directory, catalog.unwrap_or_else(|| Catalog::clone(&old))).await?;
            derive::place_new(&shared.directory, &*shared.reader.log, &new).await?;
            let is_same = |name: &String| match (old.get(name), new.get(name)) {
                (Ok(old), Ok(new)) => old.definition == new.definition && old.layouts == new.layouts,
                _ => false,
            };
            let names = old.types().iter().chain(new.types()).map(|kind| &kind.name);
            let changed: BTreeSet<_> = names.filter(|name| !is_same(name)).collect();
            catalogs.for_selectors.store(new.clone());
            let partitions = owner.routing().await?.partitions;
            for name in &changed {
                let subscriptions = shared.state.subscriptions(&[tag::name(name)], None, usize::MAX).await?;
                let own = subscriptions.into_iter().filter(|record| partitions.contain(record.id));
                change_all(own.map(|record| owner.refresh(record.id, Occasion::Routine))).await?;
            }
            owner.open_streams.recheck(None);
            let is_changed = !changed.is_empty();
            if is_changed {
                owner.warn_of_held().await?;
            }
            Ok(catalogs.for_sources.send_if_modified(|catalog| {
                *catalog = new.clone();
                is_changed
            }))
        })
        .await
    }

    /// Returns false if the subscription's partition does not run here.
    pub(super) async fn refresh(&self, id: SubscriptionId, occasion: Occasion) -> StoreResult<bool> {
        let _refreshing = self.refreshing.lock(id).await;
        if !self.shared.ownership.holds(id) {
            return Ok(false);
        }
        let (live, ended) = self.settle(id, occasion).await?;
        let (stopped, has_stopped) = oneshot::channel();
        if !self.registry.send(Apply { id, live, stopped }).await? {
            return Ok(false);
        }
        // An actor knows more than its last checkpoint.
        self.drops.count(has_stopped.await.map_or(ended, Unsettled::of));
        Ok(true)
    }

    /// Rewrites the stored record until it is as it should be, and returns what is to run.
    /// If that ended a generation, what its last checkpoint left unsettled comes with it.
    async fn settle(
        &self,
        id: SubscriptionId,
        occasion: Occasion,
    ) -> StoreResult<(Option<Arc<Live>>, Option<Box<Unsettled>>)> {
        let mut ended = None;
        while let Some(record) = self.shared.state.subscription(id).await? {
            let login = self.shared.directory.login(&record.login).await?;
            let catalog = self.catalogs.for_selectors.load_full();
            let judgement = judge(&record, login.as_ref(), &catalog, occasion, Moment::now());
            let (restart, cause) = match judgement {
                Judgement::Run(selector) => return Ok((Some(Live::new(record, selector)), ended)),
                Judgement::Restart(status, cause) => {
                    (Some((status, self.shared.reader.log.bounds().await?.head)), cause)
                }
                Judgement::Remove(cause) => (None, cause),
            };
            let saved = self.shared.state.saved(id).await?;
            let last = saved.as_ref().and_then(|saved| saved.progress.as_ref());
            let new = restart.map(|(status, start)| record.restarted(status, start, last));
            let has_ended = record.takes_room() && !new.as_ref().is_some_and(|new| new.takes_room());
            let write = SubscriptionWrite { id, old: Some(record.revision), new, limit: u64::MAX };
            if self.shared.state.write_subscription(write).await? != Written::Done {
                continue;
            }
            if let Some(saved) = saved.as_ref().filter(|_| has_ended || cause.is_some()) {
                match cause {
                    Some(cause) => {
                        endings::note(&self.shared, saved, has_ended, reason(&cause), cause.to_string()).await
                    }
                    None => endings::note_lapse(&self.shared, saved).await,
                }
            }
            ended = ended.or(saved.and_then(Unsettled::of));
        }
        Ok((None, ended))
    }

    /// Starts the stored subscriptions of `partitions` where their checkpoints left them.
    pub async fn adopt(self: &Arc<Self>, partitions: Partitions) -> StoreResult<()> {
        if self.is_in_cluster {
            // While it was out of touch, this router may have missed another's layouts.
            self.put_in_force(None).await?;
        }
        let stored = self.shared.state.saved_in(partitions).await?;
        // A row may name events that this router has yet to route, and they would be sent twice.
        let counted = stored.iter().filter_map(|saved| Some(saved.progress.as_ref()?.waiting.through));
        let furthest = stored.iter().map(|saved| saved.routed).chain(counted).max().unwrap_or(0);
        while self.routing().await?.routed < furthest {
            self.shared.reader.log.bounds().await?;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        // Only now, since that wait is long on a router that is behind, and other routers wait for its reloads.
        let _reloading = self.reloading.lock().await;
        let (catalog, mut logins) = (self.catalogs.for_selectors.load_full(), HashMap::new());
        let mut stored = stored.into_iter().peekable();
        while stored.peek().is_some() {
            let (mut launches, mut unsettled, now) = (Vec::new(), Vec::new(), Moment::now());
            for Saved { subscription: record, progress, routed } in stored.by_ref().take(ADOPTED_AT_ONCE) {
                match judge(&record, self.login_of(&record, &mut logins).await?, &catalog, Occasion::Routine, now) {
                    Judgement::Run(selector) => {
                        launches.push(Launch { live: Live::new(record, selector), progress, saved: routed })
                    }
                    _ => unsettled.push(record.id),
                }
            }
            let resettle = async |id| {
                let (live, ended) = self.settle(id, Occasion::Routine).await?;
                self.drops.count(ended);
                let saved = self.shared.state.saved(id).await?;
                StoreResult::Ok(live.zip(saved).map(|(live, saved)| Launch {
                    live,
                    progress: saved.progress,
                    saved: saved.routed,
                }))
            };
            let resettled: Vec<_> =
                iter(unsettled).map(resettle).buffer_unordered(CHANGES_AT_ONCE).try_collect().await?;
            launches.extend(resettled.into_iter().flatten());
            self.recorder.adopt(launches, Partitions::default()).await?;
        }
        self.warn_of_held().await?;
        // If this fails, so does its next run in a second, which logs that.
        let _ = self.recorder.measure_backlog().await;
        self.recorder.adopt(Vec::new(), partitions).await
    }

    /// The subscriptions that are held here.
    pub(super) async fn held(&self, workspace: Option<&str>) -> StoreResult<Held> {
        let mut records = self.registry.send(ListHeld).await?;
        records.retain(|record| workspace.is_none_or(|workspace| *workspace == *record.workspace));
        Ok(count_by_type(&records))
    }

    /// Ends them, and says which they were.
    pub(super) async fn end_held(&self) -> StoreResult<Held> {
        let _reloading = self.reloading.lock().await;
        let records = self.registry.send(ListHeld).await?;
        change_all(records.iter().map(|record| self.refresh(record.id, Occasion::EndHeld))).await?;
        Ok(count_by_type(&records))
    }

    async fn warn_of_held(&self) -> StoreResult<()> {
        for (name, subscriptions) in self.held(None).await? {
            tracing::warn!(
                name,
                subscriptions,
                "subscriptions are held, because their event type is missing or has other filters or another scope; \
                 put it back and reload, or end them with `rookery subscriptions end-held`"
            );
        }
        Ok(())
    }

    /// Refreshes what runs here and no longer agrees with the store, as when a router died between the two steps.
    pub async fn reconcile(&self) -> StoreResult<()> {
        self.open_streams.recheck(None);
        let mut running = self.registry.send(Revisions).await?;
        let (catalog, mut logins, mut stale) = (self.catalogs.for_selectors.load_full(), HashMap::new(), Vec::new());
        for Saved { subscription: record, .. } in self.shared.state.saved_in(self.routing().await?.partitions).await? {
            let login = self.login_of(&record, &mut logins).await?;
            let is_current = running.remove(&record.id) == Some(record.revision)
                && login.is_none_or(|login| !login.shapes_selectors())
                && matches!(judge(&record, login, &catalog, Occasion::Routine, Moment::now()), Judgement::Run(_));
            stale.extend((!is_current).then_some(record.id));
        }
        change_all(stale.into_iter().chain(running.into_keys()).map(|id| self.refresh(id, Occasion::Routine))).await
    }

    async fn login_of<'a>(
        &self,
        record: &Subscription,
        known: &'a mut HashMap<Box<str>, Option<Login>>,
    ) -> StoreResult<Option<&'a Login>> {
        if !known.contains_key(&record.login) {
            known.insert(record.login.clone(), self.shared.directory.login(&record.login).await?);
        }
        Ok(known[&record.login].as_ref())
    }

    /// Begins no more attempts for `partitions`, waits up to `grace` for those in flight, and checkpoints.
    /// Returns the partitions that still had some in flight.
    pub async fn wind_down(&self, partitions: Partitions, grace: Duration) -> StoreResult<Partitions> {
        let busy = self.shared.ownership.end(partitions, grace).await;
        let _ = self.recorder.write_history().await;
        self.recorder.checkpoint().await.map(|()| busy)
    }

    /// Stops the actors of partitions that are no longer this router's.
    pub async fn release(&self, partitions: Partitions) -> StoreResult<()> {
        self.shared.ownership.end(partitions, Duration::ZERO).await;
        self.recorder.release(partitions).await
    }
}
