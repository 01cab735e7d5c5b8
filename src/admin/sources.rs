//! `/api/sources`: each source of the configuration, and how it is doing.

use std::collections::HashMap;

use actix_web::get;
use actix_web::web::{Data, Json, Query};
use rookery_actors::model::time::Moment;
use rookery_actors::router::{Command, Reply, SourceStatus};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Operator, Page, Paging};
use crate::context::App;
use crate::sources;
use crate::web::problem::Problem;

pub const HEALTHS: [&str; 3] = ["healthy", "failing", "waiting"];

#[derive(Serialize, ToSchema)]
pub struct SourceView {
    pub name: String,
    pub kind: String,
    /// Null where each request names its own.
    pub workspace: Option<String>,
    /// The type that it feeds. Null for a source that takes webhooks.
    pub event: Option<String>,
    /// `healthy`, `failing`, or `waiting` until its first look or request since the router started.
    pub health: &'static str,
    /// For a source that takes webhooks, its last request.
    pub last_look_at: Option<String>,
    pub last_event_at: Option<String>,
    /// It stays after the source has recovered.
    pub last_error: Option<String>,
    pub last_error_at: Option<String>,
    pub next_look_at: Option<String>,
    /// The looks or requests that have failed in a row.
    pub failures: u32,
}

/// What the configuration says of a source.
struct Named {
    name: String,
    kind: String,
    workspace: Option<String>,
    event: Option<String>,
}

fn view(Named { name, kind, workspace, event }: Named, status: SourceStatus) -> SourceView {
    let text = |time: Option<Moment>| time.map(|time| time.to_string());
    let (error_at, last_error) = status.last_error.unzip();
    SourceView {
        name,
        kind,
        workspace,
        event,
        health: match (status.last_look, status.failures) {
            (None, _) => "waiting",
            (_, 0) => "healthy",
            _ => "failing",
        },
        last_look_at: text(status.last_look),
        last_event_at: text(status.last_event),
        last_error,
        last_error_at: text(error_at),
        next_look_at: text(status.next_look),
        failures: status.failures,
    }
}

fn configured(state: &sources::State) -> Vec<Named> {
    let sources = state.in_force.borrow();
    let pushed = sources.providers.values().map(|provider| Named {
        name: provider.source.name.clone(),
        kind: provider.source.kind.clone(),
        workspace: provider.workspace().map(Into::into),
        event: None,
    });
    let fetched = sources.fetched.iter().map(|source| &source.config).map(|source| Named {
        name: source.name.clone(),
        kind: source.kind_name().into(),
        workspace: Some(source.workspace.clone()),
        event: Some(source.event.clone()),
    });
    pushed.chain(fetched).collect()
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SourceFilter {
    pub workspace: Option<String>,
    /// `healthy`, `failing` or `waiting`.
    pub health: Option<String>,
}

/// By name.
pub async fn all(app: &App, state: &sources::State, workspace: Option<&str>) -> Result<Vec<SourceView>, Problem> {
    let mut all = configured(state);
    all.retain(|source| workspace.is_none() || source.workspace.as_deref() == workspace);
    all.sort_by(|a, b| a.name.cmp(&b.name));
    let mut statuses = HashMap::<String, SourceStatus>::new();
    if !all.is_empty() {
        for reply in app.router.commands.ask_all(Command::Sources).await? {
            let Reply::Sources(known) = reply else { continue };
            known.into_iter().for_each(|(name, status)| statuses.entry(name).or_default().merge(status));
        }
    }
    let with_status = |source: Named| {
        let status = statuses.remove(&source.name).unwrap_or_default();
        view(source, status)
    };
    Ok(all.into_iter().map(with_status).collect())
}

pub async fn list(
    app: &App,
    state: &sources::State,
    operator: &Operator,
    filter: &SourceFilter,
    paging: &Paging,
) -> Result<Page<SourceView>, Problem> {
    let (health, after) =
        (filter.health.as_deref().filter(|health| !health.is_empty()), paging.cursor::<String>()?.unwrap_or_default());
    if health.is_some_and(|health| !HEALTHS.contains(&health)) {
        return Err(Problem::bad_request(format!("`health` is one of {}.", HEALTHS.join(", "))));
    }
    let mut all = all(app, state, operator.narrow(filter.workspace.as_deref())?).await?;
    all.retain(|source| source.name > after && health.is_none_or(|health| health == source.health));
    Ok(paging.page(all, |source| source.name.clone(), Some))
}

/// List the sources of the configuration, with each one's last look, event and error
#[utoipa::path(tag = "ingest", params(SourceFilter, Paging), responses((status = 200, body = Page<SourceView>)))]
#[get("/api/sources")]
pub async fn list_sources(
    app: Data<App>,
    state: Data<sources::State>,
    operator: Operator,
    filter: Query<SourceFilter>,
    paging: Query<Paging>,
) -> Result<Json<Page<SourceView>>, Problem> {
    list(&app, &state, &operator, &filter, &paging).await.map(Json)
}
