//! Keeps the actors of this router in line with the stored records, the logins and the catalog.
//!
//! Every change goes the same way: write to the store, then refresh. A crash between the two is harmless,
//! because adopting a subscription judges it exactly as a refresh does.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::iter;
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::oneshot;

use super::{CHANGES_AT_ONCE, Reply, Router};
use crate::model::catalog::Catalog;
use crate::model::cursor::Position;
use crate::model::login::Login;
use crate::model::refusal::Refusal;
use crate::model::selector::Selector;
use crate::model::subscription::{Partitions, Status, Subscription, SubscriptionId};
use crate::model::time::Moment;
use crate::registry::{Adopt, Apply, Release, Revisions};
use crate::store::{Saved, StoreError, StoreResult, SubscriptionWrite, Written};
use crate::subscription::{Launch, Live};

/// How many ended subscriptions each router remembers.
const ENDED: usize = 5_000;
const ADOPTED_AT_ONCE: usize = 2_000;

/// A subscription that has ended, and why.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ended {
    pub id: SubscriptionId,
    pub workspace: String,
    pub login: String,
    pub name: String,
    pub arguments: String,
    pub start: Position,
    pub at: Moment,
    /// A word for programs, then a sentence for people.
    pub reason: (String, String),
}

/// What has to happen to a stored subscription.
enum Judgement {
    Run(Option<Selector>),
    Restart(Status, Option<Refusal>),
    Remove(Option<Refusal>),
}

fn judge(record: &Subscription, login: Option<&Login>, catalog: &Catalog, now: Moment) -> Judgement {
    if now >= record.lease_end {
        return Judgement::Remove(None);
    }
    if !record.takes_room() {
        return Judgement::Run(None);
    }
    match (reselect(catalog, login, &record.name, &record.arguments), &record.status) {
        (Ok(selector), Status::Active) => Judgement::Run(Some(selector)),
        (Ok(_), _) => Judgement::Restart(Status::Active, None),
        (Err(refusal), _) if record.dialect.sends_control_bodies() => {
            let body = format!(r#"{{"type":"terminated","error":{}}}"#, json!(record.dialect.error(&refusal)));
            Judgement::Restart(Status::Terminating(body.into()), Some(refusal))
        }
        (Err(refusal @ (Refusal::UnknownEvent(_) | Refusal::SchemaChanged)), _) => Judgement::Remove(Some(refusal)),
        (Err(_), Status::Suspended) => Judgement::Run(None),
        (Err(_), _) => Judgement::Restart(Status::Suspended, None),
    }
}

/// The selector for arguments that were once accepted, or why they no longer are.
pub(super) fn reselect(
    catalog: &Catalog,
    login: Option<&Login>,
    name: &str,
    arguments: &str,
) -> Result<Selector, Refusal> {
    let kind = catalog.get(name)?;
    let selector = login.ok_or(Refusal::Revoked)?.select(kind, &serde_json::from_str(arguments).unwrap_or_default());
    selector.map_err(|refusal| if matches!(refusal, Refusal::Invalid(_)) { Refusal::SchemaChanged } else { refusal })
}

impl Router {
    /// `finished` is a generation that has sent its `terminated` body.
    pub(super) async fn refresh_here(&self, id: SubscriptionId, finished: Option<u64>) -> StoreResult<Reply> {
        let _refreshing = self.0.refreshing.lock(id).await;
        if !self.0.shared.ownership.holds(id) {
            return Ok(Reply::NotHere);
        }
        let live = self.settle(id, finished).await?;
        let (stopped, has_stopped) = oneshot::channel();
        if !self.0.registry.send(Apply { id, live, stopped }).await.map_err(StoreError::failed)? {
            return Ok(Reply::NotHere);
        }
        let _ = has_stopped.await;
        Ok(self.inspect_here(id, 0).await)
    }

    /// Rewrites the stored record until it is as it should be, and returns what is to run.
    async fn settle(&self, id: SubscriptionId, finished: Option<u64>) -> StoreResult<Option<Arc<Live>>> {
        while let Some(record) = self.state().subscription(id).await? {
            let login = self.directory().login(&record.login).await?;
            let judgement = if finished == Some(record.generation) {
                Judgement::Remove(None)
            } else {
                judge(&record, login.as_ref(), &self.0.selecting.load(), Moment::now())
            };
            let (new, cause) = match judgement {
                Judgement::Run(selector) => return Ok(Some(Live::new(record, selector))),
                Judgement::Restart(status, cause) => {
                    (Some(record.restarted(status, self.reader().log.bounds().await?.head)), cause)
                }
                Judgement::Remove(cause) => (None, cause),
            };
            let has_ended = record.takes_room() && !new.as_ref().is_some_and(|new| new.takes_room());
            let write = SubscriptionWrite { id, old: Some(record.revision), new, limit: u64::MAX };
            if self.state().write_subscription(write).await? == Written::Done && has_ended {
                let reason = match &cause {
                    None => "lease_ended",
                    Some(Refusal::UnknownEvent(_)) => "type_removed",
                    Some(Refusal::SchemaChanged) => "filters_changed",
                    Some(Refusal::Revoked) => "login_revoked",
                    Some(_) => "access_lost",
                };
                let lapsed = || format!("Its lease ended at {} without a renewal.", record.lease_end);
                self.note_end(&record, reason, cause.map_or_else(lapsed, |cause| cause.to_string()));
            }
        }
        Ok(None)
    }

    pub(super) fn note_end(&self, record: &Subscription, reason: &str, detail: String) {
        tracing::debug!(subscription = %record.id, reason, "subscription ended");
        let Subscription { id, workspace, login, name, arguments, start, lease_end, .. } = record.clone();
        let at = Moment::now().min(lease_end);
        let mut ended = self.0.ended.lock();
        if ended.len() >= ENDED {
            ended.pop_front();
        }
        ended.push_back(Ended {
            id,
            workspace: workspace.into(),
            login: login.into(),
            name: name.into(),
            arguments: arguments.into(),
            start,
            at,
            reason: (reason.into(), detail),
        });
    }

    /// Starts the stored subscriptions of `partitions` where their checkpoints left them.
    pub async fn adopt(&self, partitions: Partitions) -> StoreResult<()> {
        if self.0.peers.is_some() {
            // While it was out of touch, this router may have missed another's layouts.
            self.put_in_force(None).await?;
        }
        let (_reloading, stored) = (self.0.reloading.lock().await, self.state().saved_in(partitions).await?);
        // A row may name events that this router has yet to route, and they would be sent twice.
        let furthest = stored.iter().map(|saved| saved.routed).max().unwrap_or(0);
        while self.whereabouts().await?.0 < furthest {
            self.reader().log.bounds().await?;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let (catalog, mut logins) = (self.0.selecting.load_full(), HashMap::new());
        let mut stored = stored.into_iter().peekable();
        while stored.peek().is_some() {
            let (mut launches, mut unsettled, now) = (Vec::new(), Vec::new(), Moment::now());
            for Saved { subscription: record, progress, routed } in stored.by_ref().take(ADOPTED_AT_ONCE) {
                match judge(&record, self.login_of(&record, &mut logins).await?, &catalog, now) {
                    Judgement::Run(selector) => {
                        launches.push(Launch { live: Live::new(record, selector), progress, saved: routed })
                    }
                    _ => unsettled.push(record.id),
                }
            }
            let resettle = async |id| {
                let (live, saved) = (self.settle(id, None).await?, self.state().saved(id).await?);
                StoreResult::Ok(live.zip(saved).map(|(live, saved)| Launch {
                    live,
                    progress: saved.progress,
                    saved: saved.routed,
                }))
            };
            let resettled: Vec<_> =
                iter(unsettled).map(resettle).buffer_unordered(CHANGES_AT_ONCE).try_collect().await?;
            launches.extend(resettled.into_iter().flatten());
            self.0
                .registry
                .send(Adopt { launches, complete: Partitions::default() })
                .await
                .map_err(StoreError::failed)?;
        }
        self.0.registry.send(Adopt { launches: Vec::new(), complete: partitions }).await.map_err(StoreError::failed)
    }

    /// Refreshes what runs here and no longer agrees with the store, as when a router died between the two steps.
    pub async fn reconcile(&self) -> StoreResult<()> {
        self.0.streams.recheck(None);
        let mut running = self.0.registry.send(Revisions).await.map_err(StoreError::failed)?;
        let (catalog, mut logins, mut stale) = (self.0.selecting.load_full(), HashMap::new(), Vec::new());
        for Saved { subscription: record, .. } in self.state().saved_in(self.whereabouts().await?.1).await? {
            let login = self.login_of(&record, &mut logins).await?;
            // A pin is part of the selector, and can change while the record does not.
            let is_current = running.remove(&record.id) == Some(record.revision)
                && login.is_none_or(|login| login.only.is_empty())
                && matches!(judge(&record, login, &catalog, Moment::now()), Judgement::Run(_));
            stale.extend((!is_current).then_some(record.id));
        }
        let refreshes = iter(stale.into_iter().chain(running.into_keys())).map(|id| self.refresh_here(id, None));
        refreshes.buffer_unordered(CHANGES_AT_ONCE).try_for_each(async |_| Ok(())).await
    }

    async fn login_of<'a>(
        &self,
        record: &Subscription,
        known: &'a mut HashMap<Box<str>, Option<Login>>,
    ) -> StoreResult<Option<&'a Login>> {
        if !known.contains_key(&record.login) {
            known.insert(record.login.clone(), self.directory().login(&record.login).await?);
        }
        Ok(known[&record.login].as_ref())
    }

    /// Begins no more attempts for `partitions`, waits up to `grace` for those in flight, and checkpoints.
    /// Returns the partitions that still had some in flight.
    pub async fn wind_down(&self, partitions: Partitions, grace: Duration) -> StoreResult<Partitions> {
        let busy = self.0.shared.ownership.end(partitions, grace).await;
        let _ = self.write_history().await;
        self.checkpoint().await.map(|()| busy)
    }

    /// Stops the actors of partitions that are no longer this router's.
    pub async fn release(&self, partitions: Partitions) -> StoreResult<()> {
        self.0.shared.ownership.end(partitions, Duration::ZERO).await;
        let mut checkpointer = self.0.checkpointer.lock().await;
        checkpointer.release(partitions);
        self.0.registry.send(Release(partitions)).await.map_err(StoreError::failed)
    }
}
