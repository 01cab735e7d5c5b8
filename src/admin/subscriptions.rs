//! Subscriptions, as operators see and end them.

use std::sync::Arc;

use actix_web::web::{Data, Json, Path, Query};
use actix_web::{HttpResponse, delete, get};
use rookery_actors::model::json::excerpt;
use rookery_actors::model::login::Login;
use rookery_actors::model::refusal::Refusal;
use rookery_actors::model::subscription::{Status, Subscription, tag};
use rookery_actors::model::time::Moment;
use rookery_actors::troubles::{Trouble, Wanted};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::search::{SEARCHED, Search};
use super::{Operator, Page, Paging};
use crate::context::App;
use crate::web::problem::Problem;

const HEALTHY: &str = "healthy";
pub const HEALTHS: [&str; 6] = [HEALTHY, "failing", "throttled", "paused", "suspended", "held"];

#[derive(Serialize, ToSchema)]
pub struct SubscriptionView {
    pub id: String,
    pub workspace: String,
    /// The login's id.
    pub login: String,
    pub login_name: Option<String>,
    /// The name that the client gave itself.
    pub client: Option<String>,
    pub name: String,
    #[schema(value_type = Object)]
    pub arguments: Value,
    pub url: String,
    /// `active`; `held`, while the catalog does not allow it; or `suspended`, while its login does not.
    pub status: &'static str,
    /// Why it is held or suspended.
    pub detail: Option<String>,
    /// `healthy`, `failing` (also where its callback declines events), `throttled` by its login's `wakes_per_hour`,
    /// `paused`, `suspended` or `held`.
    pub health: &'static str,
    pub refresh_before: String,
    pub created_at: String,
}

impl SubscriptionView {
    pub async fn of(app: &App, record: &Subscription, trouble: Option<Trouble>) -> Result<Self, Problem> {
        let status = status(app, record).await?;
        Ok(Self {
            id: record.id.to_string(),
            workspace: record.workspace.to_string(),
            login: record.login.to_string(),
            login_name: app.router.directory().login_name(&record.login).await?,
            client: record.client.as_ref().map(|client| client.name.clone()),
            name: record.name.to_string(),
            arguments: serde_json::from_str(&record.arguments).unwrap_or_default(),
            url: record.url.to_string(),
            status,
            detail: match status {
                "held" => Some(HELD.into()),
                "suspended" => suspension(app, record).await?.map(|refusal| refusal.to_string()),
                _ => None,
            },
            health: match status {
                "suspended" => status,
                _ if record.pause.is_on => Trouble::Paused.name(),
                _ => trouble.map_or(HEALTHY, Trouble::name),
            },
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

async fn suspension(app: &App, record: &Subscription) -> Result<Option<Refusal>, Problem> {
    let Some(login) = app.router.directory().login(&record.login).await? else { return Ok(Some(Refusal::Revoked)) };
    let arguments = serde_json::from_str(&record.arguments).unwrap_or_default();
    Ok(app.router.catalog().get(&record.name).and_then(|kind| login.select(kind, &arguments)).err())
}

/// Why a subscription is held, and what to do about it.
pub const HELD: &str = "Its event type is missing from the catalog, or has other filters, payloads or another scope \
    than when it was made. It goes on with its backlog if that is put right before its lease ends.";

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SubscriptionFilter {
    pub workspace: Option<String>,
    /// A login's id, which stands for its OAuth grants too.
    pub login: Option<String>,
    /// An event type.
    pub name: Option<String>,
    /// Text to find in the id, client, type, arguments (also as in `shop = "lisbon"`), URL, login or workspace. A page can then be short, and still have a next.
    pub search: Option<String>,
    /// `healthy`, `failing`, `throttled`, `paused`, `suspended` or `held`. A page can then be short too.
    pub health: Option<String>,
}

/// A filter, made ready to be applied.
struct Choice {
    /// A subscription has all the tags of one of these.
    tags: Vec<Vec<String>>,
    search: Option<Search>,
}

impl Choice {
    async fn new(app: &App, workspace: Option<&str>, filter: &SubscriptionFilter) -> Result<Self, Problem> {
        let name = filter.name.as_deref().filter(|name| !name.is_empty());
        let common: Vec<_> = workspace.map(tag::workspace).into_iter().chain(name.map(tag::name)).collect();
        let tags = match filter.login.as_deref().filter(|login| !login.is_empty()) {
            None => vec![common],
            Some(login) => {
                let grants = app.router.directory().all::<Login>(&[format!("parent:{login}")]).await?;
                let logins = grants.iter().map(|grant| grant.id.as_str()).chain([login]);
                logins.map(|login| [&[tag::login(login)], &common[..]].concat()).collect()
            }
        };
        Ok(Self { tags, search: Search::new(app, workspace, filter.search.as_deref()).await? })
    }

    fn has_tags_of(&self, record: &Subscription) -> bool {
        let own = record.tags();
        self.tags.iter().any(|tags| tags.iter().all(|tag| own.contains(tag)))
    }

    fn takes(&self, record: &Subscription) -> bool {
        let finds = |search: &Search| {
            let client = record.client.as_ref().map_or("", |client| &client.name);
            let texts = [&record.id.to_string(), client, &record.name, record.url.as_str(), &record.workspace];
            search.finds(&texts, &record.login, &record.arguments)
        };
        record.is_live(Moment::now()) && self.search.as_ref().is_none_or(finds)
    }
}

pub async fn records(
    app: &App,
    operator: &Operator,
    filter: &SubscriptionFilter,
    paging: &Paging,
) -> Result<Page<Arc<Subscription>>, Problem> {
    let workspace = operator.narrow(filter.workspace.as_deref())?;
    let choice = Choice::new(app, workspace, filter).await?;
    let health = filter.health.as_deref().filter(|health| !health.is_empty());
    if let Some(health) = health.filter(|health| *health != HEALTHY) {
        let trouble = Trouble::ALL.into_iter().find(|trouble| trouble.name() == health);
        let trouble =
            trouble.ok_or_else(|| Problem::bad_request(format!("`health` is one of {}.", HEALTHS.join(", "))))?;
        let wanted =
            Wanted { trouble, workspace: workspace.map(Into::into), after: paging.cursor()?, limit: SEARCHED.0 };
        return in_trouble(app, wanted, paging, &choice).await;
    }
    let mut page = search(app, operator, &choice, paging).await?;
    if health.is_some() {
        let troubles = app.router.subscriptions.troubles(page.data.iter().map(|record| record.id).collect()).await?;
        page.data.retain(|record| !troubles.contains_key(&record.id));
    }
    Ok(page)
}

async fn in_trouble(
    app: &App,
    wanted: Wanted,
    paging: &Paging,
    choice: &Choice,
) -> Result<Page<Arc<Subscription>>, Problem> {
    let ids = app.router.subscriptions.troubled(wanted).await?;
    let mut data = Vec::new();
    for (index, id) in ids.iter().enumerate() {
        let record = app.router.state().subscription(*id).await?;
        data.extend(record.filter(|record| choice.has_tags_of(record) && choice.takes(record)));
        if (data.len() == paging.limit() && index + 1 < ids.len()) || index + 1 == SEARCHED.0 {
            return Ok(Page { data, next_cursor: Some(id.to_string()) });
        }
    }
    Ok(Page { data, next_cursor: None })
}

async fn search(
    app: &App,
    operator: &Operator,
    choice: &Choice,
    paging: &Paging,
) -> Result<Page<Arc<Subscription>>, Problem> {
    if let Some(search) = &choice.search
        && let Ok(record) = find(app, operator, &search.text).await
    {
        return Ok(Page { data: vec![record], next_cursor: None });
    }
    let step = if choice.search.is_some() { SEARCHED.1 } else { paging.limit() + 1 };
    let (mut found, mut after) = (Vec::new(), paging.cursor()?);
    for _ in 0..SEARCHED.0 / SEARCHED.1 {
        let mut records = Vec::new();
        for tags in &choice.tags {
            records.extend(app.router.state().subscriptions(tags, after, step).await?);
        }
        records.sort_by_key(|record| record.id);
        after = records.get(step - 1).map(|record| record.id);
        found.extend(records.into_iter().take(step).filter(|record| choice.takes(record)));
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
        "There is no subscription {}; it may have ended. The list of subscriptions has the live ones.",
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
    let views = super::views(&data, |record| SubscriptionView::of(&app, record, troubles.get(&record.id).copied()));
    Ok(Json(Page { data: views.await?, next_cursor }))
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
