//! Subscriptions, as operators see and end them.

use std::sync::Arc;

use actix_web::web::{Data, Json, Path, Query};
use actix_web::{HttpResponse, delete, get};
use futures_util::{StreamExt, TryStreamExt, stream};
use rookery_actors::model::json::excerpt;
use rookery_actors::model::subscription::{Status, Subscription, tag};
use rookery_actors::model::time::Moment;
use rookery_actors::troubles::Trouble;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::{Operator, Page, Paging};
use crate::context::App;
use crate::web::problem::Problem;

const HEALTHY: &str = "healthy";

#[derive(Serialize, ToSchema)]
pub struct SubscriptionView {
    pub id: String,
    pub workspace: String,
    /// The login's id.
    pub login: String,
    /// The name that the client gave itself.
    pub client: Option<String>,
    pub name: String,
    #[schema(value_type = Object)]
    pub arguments: Value,
    pub url: String,
    /// `active`; `held`, while the catalog does not allow it; or `suspended`, while its login does not.
    pub status: &'static str,
    /// `healthy`, `failing`, `throttled` by its login's `wakes_per_hour`, or `paused`.
    pub health: &'static str,
    pub refresh_before: String,
    pub created_at: String,
}

impl SubscriptionView {
    pub async fn of(app: &App, record: &Subscription, trouble: Option<Trouble>) -> Result<Self, Problem> {
        Ok(Self {
            id: record.id.to_string(),
            workspace: record.workspace.to_string(),
            login: record.login.to_string(),
            client: record.client.as_ref().map(|client| client.name.clone()),
            name: record.name.to_string(),
            arguments: serde_json::from_str(&record.arguments).unwrap_or_default(),
            url: record.url.to_string(),
            status: status(app, record).await?,
            health: record.pause.is_on.then_some(Trouble::Paused).or(trouble).map_or(HEALTHY, Trouble::name),
            refresh_before: record.lease_end.to_string(),
            created_at: record.created_at.to_string(),
        })
    }
}

pub async fn status(app: &App, record: &Subscription) -> Result<&'static str, Problem> {
    Ok(match record.status {
        _ if app.router.subscriptions.is_held(record, &app.router.catalog()).await? => "held",
        Status::Active => "active",
        _ => "suspended",
    })
}

/// Why a subscription is held, and what to do about it.
pub const HELD: &str = "Its event type is missing from the catalog, or has other filters, payloads or another scope \
    than when it was made. It goes on with its backlog if that is put right before its lease ends.";

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SubscriptionFilter {
    pub workspace: Option<String>,
    /// A login's id.
    pub login: Option<String>,
    /// An event type.
    pub name: Option<String>,
    /// Text to find in the id, client, type, arguments, URL, login or workspace. A page can then be short, and still have a next.
    pub search: Option<String>,
    /// `healthy`, `failing`, `throttled` or `paused`. A page can then be short too.
    pub health: Option<String>,
}

/// How many subscriptions one page of a search looks at, and how many of them at once.
const SEARCHED: (usize, usize) = (20_000, 1000);

fn mentions(record: &Subscription, text: &str) -> bool {
    let client = record.client.as_ref().map_or("", |client| &client.name);
    [
        &record.id.to_string(),
        client,
        &record.name,
        &record.arguments,
        record.url.as_str(),
        &record.login,
        &record.workspace,
    ]
    .iter()
    .any(|field| field.to_lowercase().contains(text))
}

pub async fn records(
    app: &App,
    operator: &Operator,
    filter: &SubscriptionFilter,
    paging: &Paging,
) -> Result<Page<Arc<Subscription>>, Problem> {
    let given =
        |value: &Option<String>, tag: fn(&str) -> String| value.as_deref().filter(|value| !value.is_empty()).map(tag);
    let tags = [
        operator.narrow(filter.workspace.as_deref())?.map(tag::workspace),
        given(&filter.login, tag::login),
        given(&filter.name, tag::name),
    ];
    let (tags, now): (Vec<_>, _) = (tags.into_iter().flatten().collect(), Moment::now());
    let (text, health) =
        (given(&filter.search, |text| text.trim().to_lowercase()), given(&filter.health, str::to_owned));
    if let Some(health) = health.as_ref().filter(|health| *health != HEALTHY) {
        let trouble = Trouble::ALL.into_iter().find(|trouble| trouble.name() == health);
        let trouble =
            trouble.ok_or_else(|| Problem::bad_request("`health` is healthy, failing, throttled or paused."))?;
        let is_wanted = |record: &Subscription| {
            let own = record.tags();
            tags.iter().all(|tag| own.contains(tag))
                && record.is_live(now)
                && text.as_ref().is_none_or(|text| mentions(record, text))
        };
        return in_trouble(app, trouble, paging, is_wanted).await;
    }
    let mut page = search(app, operator, &tags, text, paging).await?;
    if health.is_some() {
        let troubles = app.router.subscriptions.troubles(page.data.iter().map(|record| record.id).collect()).await?;
        page.data.retain(|record| !troubles.contains_key(&record.id));
    }
    Ok(page)
}

async fn in_trouble(
    app: &App,
    trouble: Trouble,
    paging: &Paging,
    is_wanted: impl Fn(&Subscription) -> bool,
) -> Result<Page<Arc<Subscription>>, Problem> {
    let ids = app.router.subscriptions.troubled(trouble, paging.cursor()?, SEARCHED.0).await?;
    let mut data = Vec::new();
    for (index, id) in ids.iter().enumerate() {
        data.extend(app.router.state().subscription(*id).await?.filter(|record| is_wanted(record)));
        if (data.len() == paging.limit() && index + 1 < ids.len()) || index + 1 == SEARCHED.0 {
            return Ok(Page { data, next_cursor: Some(id.to_string()) });
        }
    }
    Ok(Page { data, next_cursor: None })
}

async fn search(
    app: &App,
    operator: &Operator,
    tags: &[String],
    text: Option<String>,
    paging: &Paging,
) -> Result<Page<Arc<Subscription>>, Problem> {
    let now = Moment::now();
    let Some(text) = text else {
        let records = app.router.state().subscriptions(tags, paging.cursor()?, paging.limit() + 1).await?;
        return Ok(paging.page(
            records,
            |record| record.id.to_string(),
            |record| record.is_live(now).then_some(record),
        ));
    };
    if let Ok(record) = find(app, operator, &text).await {
        return Ok(Page { data: vec![record], next_cursor: None });
    }
    let (mut found, mut after) = (Vec::new(), paging.cursor()?);
    for _ in 0..SEARCHED.0 / SEARCHED.1 {
        let records = app.router.state().subscriptions(tags, after, SEARCHED.1).await?;
        after = records.get(SEARCHED.1 - 1).map(|record| record.id);
        found.extend(records.into_iter().filter(|record| record.is_live(now) && mentions(record, &text)));
        if after.is_none() || found.len() > paging.limit() {
            break;
        }
        tokio::task::yield_now().await;
    }
    let page = paging.page(found, |record| record.id.to_string(), Some);
    Ok(Page { next_cursor: page.next_cursor.or(after.map(|id| id.to_string())), data: page.data })
}

pub fn missing(id: &str) -> Problem {
    Problem::not_found(format!(
        "There is no subscription {}; it may have ended. GET /api/subscriptions lists the live ones.",
        excerpt(id)
    ))
}

pub async fn find(app: &App, operator: &Operator, id: &str) -> Result<Arc<Subscription>, Problem> {
    let record = app.router.state().subscription(id.parse().map_err(|_| missing(id))?).await?;
    record.filter(|record| record.is_live(Moment::now()) && operator.sees(&record.workspace)).ok_or_else(|| missing(id))
}

pub async fn remove(app: &App, operator: &Operator, id: &str) -> Result<(), Problem> {
    if app.router.subscriptions.delete(find(app, operator, id).await?.id).await? { Ok(()) } else { Err(missing(id)) }
}

/// List webhook subscriptions
#[utoipa::path(tag = "subscriptions", params(SubscriptionFilter, Paging), responses((status = 200, body = Page<SubscriptionView>)))]
#[get("/api/subscriptions")]
pub async fn list_subscriptions(
    app: Data<App>,
    operator: Operator,
    filter: Query<SubscriptionFilter>,
    paging: Query<Paging>,
) -> Result<Json<Page<SubscriptionView>>, Problem> {
    let Page { data, next_cursor } = records(&app, &operator, &filter, &paging).await?;
    let troubles = app.router.subscriptions.troubles(data.iter().map(|record| record.id).collect()).await?;
    let views =
        stream::iter(&data).then(|record| SubscriptionView::of(&app, record, troubles.get(&record.id).copied()));
    Ok(Json(Page { data: views.try_collect().await?, next_cursor }))
}

/// End a subscription without telling its client
#[utoipa::path(tag = "subscriptions", responses((status = 204)))]
#[delete("/api/subscriptions/{id}")]
pub async fn delete_subscription(
    app: Data<App>,
    operator: Operator,
    id: Path<String>,
) -> Result<HttpResponse, Problem> {
    remove(&app, &operator, &id).await?;
    Ok(HttpResponse::NoContent().finish())
}
