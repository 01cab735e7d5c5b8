//! Makes, renews and ends webhook subscriptions.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::background::{Retrier, detached};
use super::commands::{Command, Commands, Inspection, Reply};
use super::drops::Unsettled;
use super::endings::{self, Ending};
use super::judge::is_held;
use super::locks::Locks;
use super::owner::Held;
use crate::model::catalog::Catalog;
use crate::model::cursor::Cursor;
use crate::model::dialect::Dialect;
use crate::model::json;
use crate::model::login::{Client, Login};
use crate::model::refusal::Refusal;
use crate::model::secret::SigningSecret;
use crate::model::selector::Selector;
use crate::model::subscription::{Status, Subscription, SubscriptionId, Switch, tag};
use crate::model::time::Moment;
use crate::model::url::CallbackUrl;
use crate::reader::Resume;
use crate::shared::Shared;
use crate::store::{Record, Saved, StoreResult, SubscriptionWrite, Written};
use crate::subscription::Report;
use crate::troubles::{Trouble, Wanted};

/// With its login, this is all that tells one subscription from another.
pub struct Identity {
    pub name: String,
    pub arguments: Value,
    pub url: CallbackUrl,
}

impl Identity {
    fn id(&self, login: &Login) -> SubscriptionId {
        SubscriptionId::derive(&login.id, &self.url, &self.name, &json::canonical(&self.arguments))
    }
}

/// A request whose type, scopes and parameters have been checked.
pub struct SubscribeRequest {
    pub login: Login,
    pub client: Option<Client>,
    pub identity: Identity,
    pub selector: Selector,
    pub secret: SigningSecret,
    pub dialect: Dialect,
    pub ttl: Option<Duration>,
    pub resume: Resume,
}

pub struct Subscribed {
    pub id: SubscriptionId,
    pub lease_end: Moment,
    pub cursor: Option<Cursor>,
    pub truncated: bool,
    /// The state of delivery, if this was a renewal.
    pub renewal: Option<Report>,
}

/// Marks a login's callback at which an operator has deleted a subscription since the last challenge.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Unverified {
    callback: String,
    nonce: u64,
}

impl Record for Unverified {
    const KIND: &str = "doubt";

    fn id(&self) -> &str {
        &self.callback
    }
}

pub struct Subscriptions {
    pub(super) shared: Arc<Shared>,
    pub(super) commands: Arc<Commands>,
    pub(super) retrier: Retrier,
    /// One subscribe at a time for each id, so that identical calls share a challenge.
    pub(super) subscribing: Locks,
}

impl Subscriptions {
    pub async fn subscribe(self: &Arc<Self>, request: SubscribeRequest) -> Result<Subscribed, Refusal> {
        let this = self.clone();
        detached(async move {
            let id = request.identity.id(&request.login);
            let _subscribing = this.subscribing.lock(id).await;
            let mut is_verified = false;
            loop {
                if let Some(subscribed) = this.try_subscribe(id, &request, &mut is_verified).await? {
                    return Ok(subscribed);
                }
            }
        })
        .await
    }

    /// Returns `None` if another write came between.
    async fn try_subscribe(
        &self,
        id: SubscriptionId,
        request: &SubscribeRequest,
        is_verified: &mut bool,
    ) -> Result<Option<Subscribed>, Refusal> {
        let (SubscribeRequest { login, identity, selector, secret, dialect, .. }, settings) =
            (request, &self.shared.settings);
        let limit = settings.subscriptions_per_organization;
        let no_room = Refusal::Exhausted { limit: "subscriptions", max: limit };
        let stored = self.shared.state.subscription(id).await?;
        let live = stored.as_ref().filter(|record| record.is_live(Moment::now()));
        if !stored.as_ref().is_some_and(|record| record.takes_room())
            && self.shared.state.room_taken(&login.organization).await? >= limit
        {
            return Err(no_room);
        }
        if !*is_verified && live.is_none_or(|record| record.secret != *secret) {
            self.verify(id, request, live.is_none()).await?;
            *is_verified = true;
        }

        let now = Moment::now();
        let lease_end =
            now + request.ttl.unwrap_or(settings.longest_lease).clamp(settings.shortest_lease, settings.longest_lease);
        let client = request.client.clone().map(Box::new);
        let (record, truncated) = match live {
            Some(live) => {
                // One that is suspended has no backlog to keep, and begins again with the present schema.
                let is_active = live.status == Status::Active;
                let schema_version = if is_active { live.schema_version } else { selector.kind.schema_version };
                selector.kind.require_schema(schema_version)?;
                let rotated =
                    (live.secret != *secret).then(|| (live.secret.clone(), now + settings.old_secret_signs_for));
                let old_secret = rotated.or_else(|| live.old_secret.clone().filter(|(_, end)| now < *end));
                let (revision, client) = (rand::random(), client.or_else(|| live.client.clone()));
                (
                    Subscription {
                        revision,
                        client,
                        dialect: *dialect,
                        secret: secret.clone(),
                        old_secret,
                        lease_end,
                        schema_version,
                        ..Subscription::clone(live)
                    },
                    false,
                )
            }
            None => {
                let start = self.shared.reader.start(selector, request.resume).await?;
                let record = Subscription {
                    id,
                    generation: rand::random(),
                    revision: rand::random(),
                    login: login.id.as_str().into(),
                    workspace: login.workspace.as_str().into(),
                    organization: login.organization.as_str().into(),
                    client,
                    name: identity.name.as_str().into(),
                    arguments: json::canonical(&identity.arguments).into(),
                    url: identity.url.clone(),
                    dialect: *dialect,
                    secret: secret.clone(),
                    old_secret: None,
                    created_at: now,
                    lease_end,
                    start: start.position,
                    status: Status::Active,
                    schema_version: selector.kind.schema_version,
                    pause: Default::default(),
                };
                (record, start.truncated)
            }
        };
        let start = record.start;
        let write = SubscriptionWrite {
            id,
            old: stored.as_ref().map(|record| record.revision),
            new: Some(Arc::new(record)),
            limit,
        };
        let lapsed = if stored.is_some() && live.is_none() { self.shared.state.saved(id).await? } else { None };
        match self.write(write).await? {
            Written::Done => {}
            Written::Conflict => return Ok(None),
            Written::NoRoom => return Err(no_room),
        }
        if let Some(lapsed) = lapsed.as_ref().filter(|lapsed| lapsed.subscription.takes_room()) {
            endings::note_lapse(&self.shared, lapsed).await;
        }
        let report = self.refresh(id, lapsed.and_then(Unsettled::of)).await?.map(|inspection| inspection.report);
        let renewal = live.map(|_| report.unwrap_or(Report { watermark: start, ..Report::default() }));
        let cursor = selector
            .kind
            .replay
            .then(|| self.shared.reader.log.epochs().cursor(renewal.as_ref().map_or(start, |report| report.watermark)));
        Ok(Some(Subscribed { id, lease_end, cursor, truncated, renewal }))
    }

    async fn write(&self, write: SubscriptionWrite) -> StoreResult<Written> {
        let id = write.id;
        self.shared.state.write_subscription(write).await.inspect_err(|_| self.refresh_later(id, None))
    }

    async fn refresh(&self, id: SubscriptionId, ended: Option<Box<Unsettled>>) -> StoreResult<Option<Inspection>> {
        self.commands.refresh(id, ended.clone()).await.inspect_err(|_| self.refresh_later(id, ended))
    }

    fn refresh_later(&self, id: SubscriptionId, ended: Option<Box<Unsettled>>) {
        let commands = self.commands.clone();
        self.retrier.retry(async move || commands.refresh(id, ended.clone()).await.map(drop));
    }

    /// Challenges the callback, unless the dialect lets a live subscription at the same URL vouch for it.
    async fn verify(&self, id: SubscriptionId, request: &SubscribeRequest, is_new: bool) -> Result<(), Refusal> {
        let (SubscribeRequest { login, identity: Identity { url, .. }, selector, .. }, settings) =
            (request, &self.shared.settings);
        let callback = tag::callback(&login.id, url);
        let unverified = self.shared.directory.get::<Unverified>(&callback).await?;
        if is_new && unverified.is_none() && request.dialect.trusts_verified_urls() {
            let others = self.shared.state.subscriptions(std::slice::from_ref(&callback), None, 16).await?;
            if others.iter().any(|other| other.is_live(Moment::now())) {
                return Ok(());
            }
        }
        let max = settings.verifications_per_minute;
        let token = self.shared.state.take_token(&format!("verify:{}", login.id), max, Moment::now()).await?;
        token.map_err(|retry_after| Refusal::TooManyChallenges { max, retry_after })?;
        self.shared
            .callbacks
            .challenge(url, id, &request.secret, settings.verify_timeout)
            .await
            .map_err(Refusal::Callback)?;
        // The callback may have taken seconds, in which the login could have been revoked.
        self.shared.directory.login(&login.id).await?.ok_or(Refusal::Revoked)?.view(&selector.kind)?;
        if unverified.is_some() {
            self.shared
                .directory
                .update(&callback, |stored: Option<Unverified>| {
                    stored.filter(|stored| Some(stored) != unverified.as_ref())
                })
                .await?;
        }
        Ok(())
    }

    /// Returns whether there was such a subscription.
    pub async fn unsubscribe(self: &Arc<Self>, login: &Login, identity: &Identity) -> StoreResult<bool> {
        self.end(identity.id(login), false).await
    }

    /// Ends a subscription for an operator, and returns whether there was one.
    pub async fn delete(self: &Arc<Self>, id: SubscriptionId) -> StoreResult<bool> {
        self.end(id, true).await
    }

    /// Pauses or resumes a subscription for an operator, and returns whether there was one.
    pub async fn switch(self: &Arc<Self>, id: SubscriptionId, switch: Switch) -> StoreResult<bool> {
        let this = self.clone();
        detached(async move {
            let is_live = |saved: &Saved| saved.subscription.is_live(Moment::now());
            while let Some(saved) = this.shared.state.saved(id).await?.filter(is_live) {
                let old = saved.subscription.clone();
                let mut new = Subscription { revision: rand::random(), ..Subscription::clone(&old) };
                new.pause.is_on = switch == Switch::Pause;
                if switch == Switch::SkipBacklog {
                    new.generation = rand::random();
                    new.start = this.shared.reader.log.bounds().await?.head;
                    new.pause.skip(old.start + 1..=new.start);
                    new.pause.budget = saved.progress.as_ref().map(|progress| progress.budget).unwrap_or_default();
                    new.pause.misses = saved.progress.as_ref().and_then(|progress| progress.misses);
                }
                let write = SubscriptionWrite { id, old: Some(old.revision), new: Some(new.into()), limit: u64::MAX };
                if this.write(write).await? == Written::Done {
                    let dropped = Some(saved).filter(|_| switch == Switch::SkipBacklog);
                    if let Some(saved) = &dropped {
                        let detail = "An operator skipped its backlog.".into();
                        endings::note(&this.shared, saved, false, Ending::SKIPPED, detail).await;
                    }
                    return this.refresh(id, dropped.and_then(Unsettled::of)).await.map(|_| true);
                }
            }
            Ok(false)
        })
        .await
    }

    /// Those of these subscriptions that are not healthy.
    pub async fn troubles(&self, ids: Vec<SubscriptionId>) -> StoreResult<HashMap<SubscriptionId, Trouble>> {
        let replies = self.commands.ask_all(Command::Troubles(ids)).await?.into_iter();
        Ok(replies.flat_map(|reply| if let Reply::Troubles(found) = reply { found } else { vec![] }).collect())
    }

    pub async fn troubled(&self, wanted: Wanted) -> StoreResult<Vec<SubscriptionId>> {
        let limit = wanted.limit;
        let replies = self.commands.ask_all(Command::Troubled(wanted)).await?.into_iter();
        let ids: BTreeSet<_> =
            replies.flat_map(|reply| if let Reply::Ids(ids) = reply { ids } else { vec![] }).collect();
        Ok(ids.into_iter().take(limit).collect())
    }

    /// The subscriptions that the catalog does not allow, and that wait for it to change or for `end_held`.
    pub async fn held(&self, workspace: Option<&str>) -> StoreResult<Held> {
        Ok(add_up(self.commands.ask_all(Command::Held(workspace.map(Into::into))).await?))
    }

    pub async fn end_held(&self) -> StoreResult<Held> {
        let commands = self.commands.clone();
        detached(async move { Ok(add_up(commands.ask_all(Command::EndHeld).await?)) }).await
    }

    pub async fn is_held(&self, record: &Subscription, catalog: &Catalog) -> StoreResult<bool> {
        if record.status != Status::Active {
            return Ok(false);
        }
        // Mostly the login need not be read.
        let Ok(kind) = catalog.get(&record.name) else { return Ok(true) };
        let login =
            if kind.earlier_scopes.is_empty() { None } else { self.shared.directory.login(&record.login).await? };
        Ok(is_held(record, &login.unwrap_or_default(), catalog))
    }

    async fn end(self: &Arc<Self>, id: SubscriptionId, by_operator: bool) -> StoreResult<bool> {
        let this = self.clone();
        detached(async move {
            let is_live = |saved: &Saved| saved.subscription.is_live(Moment::now());
            while let Some(saved) = this.shared.state.saved(id).await?.filter(is_live) {
                let record = saved.subscription.clone();
                if by_operator {
                    this.shared
                        .directory
                        .put(&Unverified { callback: tag::callback(&record.login, &record.url), nonce: rand::random() })
                        .await?;
                }
                let write = SubscriptionWrite { id, old: Some(record.revision), new: None, limit: 0 };
                if this.write(write).await? == Written::Done {
                    let (reason, detail) = if by_operator {
                        ("deleted", "An operator deleted it.")
                    } else {
                        ("unsubscribed", "Its client unsubscribed.")
                    };
                    let noted = endings::note(&this.shared, &saved, true, reason, detail.into());
                    return tokio::join!(this.refresh(id, Unsettled::of(saved.clone())), noted).0.map(|_| true);
                }
            }
            // An earlier call may have failed after its write.
            this.commands.refresh(id, None).await?;
            Ok(false)
        })
        .await
    }
}

fn add_up(replies: Vec<Reply>) -> Held {
    let mut all = Held::new();
    for reply in replies {
        if let Reply::Held(held) = reply {
            held.into_iter().for_each(|(name, count)| *all.entry(name).or_default() += count);
        }
    }
    all
}
