//! What the routers remember of recent trouble: ended subscriptions, and refused requests.

use actix_web::get;
use actix_web::web::{Data, Json, Query};
use rookery_actors::model::subscription::SubscriptionId;
use rookery_actors::router::{Command, Draft, Ended, Notice, Reply, Topic};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::keys::InWorkspace;
use super::{Operator, Page, Paging};
use crate::context::App;
use crate::web::problem::Problem;

#[derive(Serialize, ToSchema)]
pub struct EndedView {
    pub id: String,
    pub workspace: String,
    pub login: String,
    pub name: String,
    #[schema(value_type = Object)]
    pub arguments: Value,
    pub ended_at: String,
    /// `unsubscribed`, `deleted`, `lease_ended`, `login_revoked`, `access_lost`, `type_removed`, `filters_changed`
    /// or `payload_changed`.
    pub reason: String,
    pub detail: String,
}

impl From<Ended> for EndedView {
    fn from(Ended { id, workspace, login, name, arguments, at, reason: (reason, detail), .. }: Ended) -> Self {
        Self {
            id: id.to_string(),
            workspace,
            login,
            name,
            arguments: serde_json::from_str(&arguments).unwrap_or_default(),
            ended_at: at.to_string(),
            reason,
            detail,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct RefusalView {
    /// `refused_ingest`, `failed_subscribe` or `ignored_type`.
    #[schema(value_type = String)]
    pub kind: Topic,
    pub workspace: Option<String>,
    pub who: String,
    pub detail: String,
    /// The latest time of the `count` that were alike.
    pub at: String,
    pub count: u64,
    /// For a type that the catalog still lacks: its `name`, and the `block` of TOML that would offer it.
    #[schema(value_type = Option<Object>)]
    pub draft: Option<Draft>,
}

/// Newest first.
pub async fn ended(
    app: &App,
    workspace: Option<&str>,
    id: Option<SubscriptionId>,
    limit: usize,
) -> Result<Vec<Ended>, Problem> {
    let replies =
        app.router.commands.ask_all(Command::Ended { id, workspace: workspace.map(Into::into), limit }).await?;
    let mut all: Vec<_> = replies
        .into_iter()
        .flat_map(|reply| if let Reply::Ended(ended) = reply { ended } else { Vec::new() })
        .collect();
    all.sort_by_key(|ended| std::cmp::Reverse(ended.at));
    all.truncate(limit);
    Ok(all)
}

/// Newest first.
pub async fn refusals(app: &App, workspace: Option<&str>) -> Result<Vec<RefusalView>, Problem> {
    let replies = app.router.commands.ask_all(Command::Notices).await?;
    let mut all: Vec<_> = replies
        .into_iter()
        .flat_map(|reply| if let Reply::Notices(notices) = reply { notices } else { Vec::new() })
        .collect();
    all.retain(|notice| workspace.is_none() || notice.workspace.as_deref() == workspace);
    all.sort_by_key(|notice| std::cmp::Reverse(notice.at));
    Ok(all
        .into_iter()
        .map(|Notice { topic, workspace, who, detail, at, count, draft }| RefusalView {
            kind: topic,
            workspace,
            who,
            detail,
            at: at.to_string(),
            count,
            draft: draft.filter(|draft| app.router.catalog().get(&draft.name).is_err()),
        })
        .collect())
}

/// These lists are short and in memory, so a page's cursor is simply its place.
fn page<T>(rows: impl IntoIterator<Item = T>, paging: &Paging) -> Result<Page<T>, Problem> {
    let rows = rows.into_iter().zip(1usize..).skip(paging.cursor()?.unwrap_or(0)).take(paging.limit() + 1).collect();
    Ok(paging.page(rows, |(_, place)| place.to_string(), |(row, _)| Some(row)))
}

/// List the subscriptions that have ended lately, and why
#[utoipa::path(tag = "subscriptions", params(InWorkspace, Paging), responses((status = 200, body = Page<EndedView>)))]
#[get("/api/ended-subscriptions")]
pub async fn list_ended(
    app: Data<App>,
    operator: Operator,
    filter: Query<InWorkspace>,
    paging: Query<Paging>,
) -> Result<Json<Page<EndedView>>, Problem> {
    let wanted = paging.cursor::<usize>()?.unwrap_or(0).saturating_add(paging.limit() + 1);
    page(
        ended(&app, operator.narrow(filter.workspace.as_deref())?, None, wanted).await?.into_iter().map(Into::into),
        &paging,
    )
    .map(Json)
}

/// List recently refused ingests, failed subscribes and ignored types, with reasons
#[utoipa::path(tag = "events", params(InWorkspace, Paging), responses((status = 200, body = Page<RefusalView>)))]
#[get("/api/refusals")]
pub async fn list_refusals(
    app: Data<App>,
    operator: Operator,
    filter: Query<InWorkspace>,
    paging: Query<Paging>,
) -> Result<Json<Page<RefusalView>>, Problem> {
    page(refusals(&app, operator.narrow(filter.workspace.as_deref())?).await?, &paging).map(Json)
}
