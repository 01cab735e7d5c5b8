//! What the routers remember of requests that they have refused or ignored.

use actix_web::get;
use actix_web::web::{Data, Json, Query};
use rookery_actors::router::{Command, Draft, Notice, Reply, Topic};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Operator, Page, Paging, search};
use crate::context::App;
use crate::web::problem::Problem;

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct RefusalFilter {
    pub workspace: Option<String>,
    /// Text to find in the event's id or type, the sender, the workspace or the reason.
    pub search: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct RefusalView {
    /// `refused_ingest`, `failed_subscribe` or `ignored_type`.
    #[schema(value_type = String)]
    pub kind: Topic,
    pub workspace: Option<String>,
    pub who: String,
    /// The id and type that a refused event gave.
    #[serde(rename = "eventId")]
    pub event_id: Option<String>,
    pub name: Option<String>,
    pub detail: String,
    /// The latest time of the `count` that were alike.
    pub at: String,
    pub count: u64,
    /// For a type that the catalog still lacks: its `name`, and the `block` of TOML that would offer it.
    #[schema(value_type = Option<Object>)]
    pub draft: Option<Draft>,
}

fn view(app: &App, Notice { topic, workspace, who, detail, at, count, draft, event }: Notice) -> RefusalView {
    let event = event.unwrap_or_default();
    RefusalView {
        kind: topic,
        workspace,
        who,
        event_id: event.id,
        name: event.name,
        detail,
        at: at.to_string(),
        count,
        draft: draft.filter(|draft| app.router.catalog().get(&draft.name).is_err()),
    }
}

/// Newest first.
pub async fn notices(app: &App, workspace: Option<&str>) -> Result<Vec<Notice>, Problem> {
    let replies = app.router.commands.ask_all(Command::Notices).await?;
    let mut all: Vec<_> = replies
        .into_iter()
        .flat_map(|reply| if let Reply::Notices(notices) = reply { notices } else { Vec::new() })
        .collect();
    all.retain(|notice| workspace.is_none() || notice.workspace.as_deref() == workspace);
    all.sort_by_key(|notice| std::cmp::Reverse(notice.at));
    Ok(all)
}

pub async fn list(
    app: &App,
    operator: &Operator,
    filter: &RefusalFilter,
    paging: &Paging,
) -> Result<Page<RefusalView>, Problem> {
    let text = search::wanted(filter.search.as_deref()).unwrap_or_default();
    let is_wanted = |row: &RefusalView| {
        let [id, name, workspace] =
            [&row.event_id, &row.name, &row.workspace].map(|text| text.as_deref().unwrap_or_default());
        search::mentions(&[id, name, workspace, &row.who, &row.detail], &text)
    };
    let all = notices(app, operator.narrow(filter.workspace.as_deref())?).await?;
    paging.by_place(all.into_iter().map(|notice| view(app, notice)).filter(is_wanted))
}

/// List recently refused ingests, failed subscribes and ignored types, with reasons
#[utoipa::path(tag = "events", params(RefusalFilter, Paging), responses((status = 200, body = Page<RefusalView>)))]
#[get("/api/refusals")]
pub async fn list_refusals(
    app: Data<App>,
    operator: Operator,
    filter: Query<RefusalFilter>,
    paging: Query<Paging>,
) -> Result<Json<Page<RefusalView>>, Problem> {
    list(&app, &operator, &filter, &paging).await.map(Json)
}
