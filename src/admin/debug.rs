//! `/debug/actors`: the registry, and each actor's state as it reports it.

use std::sync::atomic::Ordering::Relaxed;

use actix_web::get;
use actix_web::web::{Data, Json, Path, Query};
use futures_util::{StreamExt, TryStreamExt, stream};
use rookery_actors::model::count::Count;
use rookery_actors::model::dialect::Dialect;
use rookery_actors::model::history::Verdict;
use rookery_actors::model::selector::Selector;
use rookery_actors::model::subscription::Subscription;
use rookery_actors::model::time::Moment;
use rookery_actors::router::{Inspection, Routing};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::listeners::{self, ListenerFilter, ListenerView};
use super::sources::{self, SourceFilter, SourceView};
use super::subscriptions::{self, SubscriptionFilter, SubscriptionView};
use super::{Operator, Page, Paging};
use crate::context::App;
use crate::web::problem::Problem;

/// How many of its retries an actor lists: when asked alone, and in a page of actors.
const RETRIES_SHOWN: (usize, usize) = (200, 3);

#[derive(Serialize, ToSchema)]
pub struct ActorView {
    #[serde(flatten)]
    pub subscription: SubscriptionView,
    #[schema(value_type = String)]
    pub dialect: Dialect,
    pub secrets: Vec<SecretView>,
    pub in_flight: usize,
    /// Events that have not been tried yet.
    pub waiting: u64,
    /// False if `waiting` is only a lower bound. Asking for one actor counts its backlog in the log.
    pub waiting_exact: bool,
    /// How many messages await a retry; `retries` has those that are due first.
    pub retrying: usize,
    pub retries: Vec<RetryView>,
    /// How many first attempts may be in flight.
    pub window: u8,
    /// Whether the callback counts as down.
    pub paced: bool,
    /// Whether its latest attempt was answered with 410 or 413.
    pub declining: bool,
    /// The class of the latest failure, unless a success has followed.
    pub last_error: Option<&'static str>,
    pub last_error_detail: Option<String>,
    pub last_delivery_at: Option<String>,
    pub restarts: u32,
    /// When its login's `wakes_per_hour` allows the next event, if one waits for that.
    pub throttled_until: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct SecretView {
    pub fingerprint: String,
    pub expires_at: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct RetryView {
    /// Null for a `gap` body, and for an event that has left retention.
    #[serde(rename = "eventId")]
    pub event_id: Option<String>,
    /// How many attempts have failed.
    pub attempt: u8,
    pub due_at: String,
}

#[derive(Serialize, ToSchema)]
pub struct Actors {
    #[schema(value_type = Object)]
    registry: Value,
    /// The open push streams and holds of the router that answers, up to `limit`.
    #[schema(value_type = Vec<Object>)]
    streams: Vec<Value>,
    /// The first `limit`; `/api/listeners` has the rest.
    listeners: Vec<ListenerView>,
    /// The first `limit`; `/api/sources` has the rest.
    sources: Vec<SourceView>,
    data: Vec<ActorView>,
    next_cursor: Option<String>,
}

async fn view(app: &App, record: &Subscription, inspection: Inspection, waiting: Count) -> Result<ActorView, Problem> {
    let Inspection { report, restarts } = inspection;
    let (now, mut retries) = (Moment::now(), Vec::new());
    for attempt in &report.retries {
        let event = if attempt.kind.is_event() { app.router.reader().log.get(attempt.position).await? } else { None };
        let due_at = if attempt.starts_at() == Moment(0) { now } else { attempt.due };
        retries.push(RetryView {
            event_id: event.map(|event| event.id.to_string()),
            attempt: attempt.failures,
            due_at: due_at.to_string(),
        });
    }
    Ok(ActorView {
        subscription: SubscriptionView::of(app, record, report.trouble).await?,
        dialect: record.dialect,
        secrets: record
            .secrets(now)
            .map(|(secret, end)| SecretView {
                fingerprint: secret.fingerprint(),
                expires_at: end.map(|end| end.to_string()),
            })
            .collect(),
        in_flight: report.in_flight,
        waiting: waiting.value,
        waiting_exact: waiting.is_exact,
        retrying: report.retrying,
        retries,
        window: report.window,
        paced: report.is_down,
        declining: report.is_declining,
        last_error: report.error.map(|error| error.latest.reason()),
        last_error_detail: report.error.map(|error| error.latest.to_string()),
        last_delivery_at: report.last_delivery_at.map(|at| at.to_string()),
        restarts,
        throttled_until: report.throttled_until.filter(|at| *at != Moment::NEVER).map(|at| at.to_string()),
    })
}

/// `None` is for an actor that has ended meanwhile.
pub async fn views(
    app: &App,
    records: &[std::sync::Arc<Subscription>],
    retries: usize,
) -> Result<Vec<Option<ActorView>>, Problem> {
    let inspect = async |record: &std::sync::Arc<Subscription>| {
        let Some(inspection) = app.router.commands.inspect(record.id, retries).await? else { return Ok(None) };
        let waiting = inspection.report.waiting.deliverable();
        view(app, record, inspection, waiting).await.map(Some)
    };
    stream::iter(records).map(inspect).buffered(100).try_collect().await
}

pub async fn one(app: &App, operator: &Operator, id: &str) -> Result<ActorView, Problem> {
    let record = subscriptions::find(app, operator, id).await?;
    let inspection = app.router.commands.inspect(record.id, RETRIES_SHOWN.0).await?;
    let inspection = inspection.ok_or_else(|| subscriptions::missing(id))?;
    let waiting = &inspection.report.waiting;
    let count = match Selector::stored(&app.router.catalog(), &record.workspace, &record.name, &record.arguments) {
        Some(selector) => {
            let selector = app.router.directory().with_rules_of(&record.login, selector).await?;
            app.router.reader().count_waiting(&selector, waiting, waiting.deliverable(), waiting.through).await?
        }
        None => waiting.deliverable(),
    };
    view(app, &record, inspection, count).await
}

async fn registry(app: &App) -> Result<Value, Problem> {
    let (Routing { routed, partitions }, bounds, metrics) =
        (app.router.owner.routing().await?, app.router.reader().log.bounds().await?, app.router.metrics());
    let outcomes: serde_json::Map<_, _> =
        Verdict::ALL.iter().map(|verdict| (verdict.name().into(), metrics.counted(*verdict).into())).collect();
    Ok(json!({
        "subscriptions": metrics.subscriptions.get(),
        "streams": metrics.streams.get(),
        "partitions": partitions.iter().count(),
        "head": bounds.head,
        "routed": routed,
        "checkpointed": app.router.state().routed().await?,
        "trimmed": bounds.trimmed,
        "backlog": metrics.backlog().value,
        "backlog_exact": metrics.backlog().is_exact,
        "restarts": metrics.restarts.get(),
        "deliveries": outcomes,
        "deliveries_exact": metrics.are_drops_exact(),
    }))
}

/// The registry's state, the open streams, listeners, sources, and a page of actors
#[utoipa::path(tag = "debug", params(SubscriptionFilter, Paging), responses((status = 200, body = Actors)))]
#[get("/debug/actors")]
pub async fn list_actors(
    app: Data<App>,
    state: Data<crate::sources::State>,
    operator: Operator,
    filter: Query<SubscriptionFilter>,
    paging: Query<Paging>,
) -> Result<Json<Actors>, Problem> {
    let Page { data, next_cursor } = subscriptions::records(&app, &operator, &filter, &paging).await?;
    let streams = app.router.streams.list(operator.narrow(filter.workspace.as_deref())?, paging.limit());
    let streams = streams.iter().map(|info| {
        let arguments: Value = serde_json::from_str(&info.arguments).unwrap_or_default();
        json!({ "login": info.login, "workspace": info.workspace, "name": info.name, "arguments": arguments, "opened_at": info.opened_at.to_string(), "position": info.position.load(Relaxed) })
    });
    let registry = if operator.require_admin().is_ok() { registry(&app).await? } else { json!({}) };
    let (workspace, login, name) = (filter.workspace.clone(), filter.login.clone(), filter.name.clone());
    let in_workspace = SourceFilter { workspace: workspace.clone(), health: None };
    let first_page = Paging { limit: paging.limit, cursor: None };
    let listeners =
        listeners::list(&app, &operator, &ListenerFilter { workspace, login, name, health: None }, &first_page).await?;
    Ok(Json(Actors {
        listeners: listeners.data,
        sources: sources::list(&app, &state, &operator, &in_workspace, &first_page).await?.data,
        registry,
        streams: streams.collect(),
        data: views(&app, &data, RETRIES_SHOWN.1).await?.into_iter().flatten().collect(),
        next_cursor,
    }))
}

/// Ask one subscription's actor for its state
#[utoipa::path(tag = "debug", responses((status = 200, body = ActorView)))]
#[get("/debug/actors/{id}")]
pub async fn show_actor(app: Data<App>, operator: Operator, id: Path<String>) -> Result<Json<ActorView>, Problem> {
    one(&app, &operator, &id).await.map(Json)
}
