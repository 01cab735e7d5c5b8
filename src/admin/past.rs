//! Delivery that is over: the subscriptions that have ended, and what they had matched.

use std::sync::Arc;

use actix_web::get;
use actix_web::web::{Data, Json, Query};
use rookery_actors::model::catalog::EventType;
use rookery_actors::model::event::Event;
use rookery_actors::model::selector::Selector;
use rookery_actors::model::subscription::{SubscriptionId, tag};
use rookery_actors::router::Ending;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::search::{self, SEARCHED, Search};
use super::{Operator, Page, Paging};
use crate::context::App;
use crate::web::problem::Problem;

/// How many of one subscription's endings are looked at.
const GENERATIONS: usize = 100;

/// An event, and its type as it was when the event came.
pub type Judged<'a> = (&'a Event, Option<&'a Arc<EventType>>);

#[derive(Serialize, ToSchema)]
pub struct EndedView {
    pub id: String,
    pub workspace: String,
    pub login: String,
    pub login_name: Option<String>,
    pub client: Option<String>,
    pub name: String,
    #[schema(value_type = Object)]
    pub arguments: Value,
    pub origin: String,
    pub ended_at: String,
    /// `unsubscribed`, `deleted`, `lease_ended`, `login_revoked`, `access_lost`, `type_removed`, `filters_changed`
    /// or `payload_changed`.
    pub reason: String,
    pub detail: String,
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct EndedFilter {
    pub workspace: Option<String>,
    /// As for subscriptions.
    pub search: Option<String>,
}

pub async fn view(app: &App, ending: Ending) -> Result<EndedView, Problem> {
    let Ending { id, workspace, login, client, name, arguments, origin, at, reason: (reason, detail), .. } = ending;
    Ok(EndedView {
        id: id.to_string(),
        workspace,
        login_name: app.router.directory().login_name(&login).await?,
        login,
        client,
        name,
        arguments: serde_json::from_str(&arguments).unwrap_or_default(),
        origin,
        ended_at: at.to_string(),
        reason,
        detail,
    })
}

/// Newest first.
pub async fn ended(
    app: &App,
    operator: &Operator,
    filter: &EndedFilter,
    paging: &Paging,
) -> Result<Page<EndedView>, Problem> {
    let workspace = operator.narrow(filter.workspace.as_deref())?;
    let tags: Vec<_> = workspace.map(tag::workspace).into_iter().chain([Ending::FINAL.into()]).collect();
    let search = Search::new(app, workspace, filter.search.as_deref()).await?;
    let is_wanted = |Ending { id, client, name, origin, workspace, login, arguments, reason, .. }: &Ending| {
        let texts = [
            &id.to_string(),
            client.as_deref().unwrap_or_default(),
            name,
            origin,
            workspace,
            &reason.0.replace('_', " "),
        ];
        search.as_ref().is_none_or(|search| search.finds(&texts, login, arguments))
    };
    let page = search::records(app, &tags, paging, is_wanted).await?;
    page.try_map(|ending| view(app, ending)).await
}

/// One subscription's endings, newest first.
pub async fn of(app: &App, id: SubscriptionId) -> Result<Vec<Ending>, Problem> {
    Ok(app.router.directory().list(&[Ending::tag_of(id)], "", GENERATIONS).await?)
}

/// The subscriptions that matched the event and have ended or begun anew since, and whether that is all of them.
pub async fn matching(app: &App, (event, kind): Judged<'_>) -> Result<(Vec<SubscriptionId>, bool), Problem> {
    let directory = app.router.directory();
    let tags = [tag::workspace(&event.workspace), tag::name(&event.name)];
    let (mut ids, mut after, mut is_complete) = (Vec::new(), String::new(), true);
    for _ in 0..SEARCHED.0 / SEARCHED.1 {
        let endings = directory.list::<Ending>(&tags, &after, SEARCHED.1).await?;
        for ending in endings.iter().filter(|ending| ending.spans(event) && !event.is_test) {
            let is_match = match kind.and_then(|kind| Selector::stored_for(kind, &ending.workspace, &ending.arguments))
            {
                Some(selector) if !selector.covers(event) => false,
                Some(selector) if event.actors(&selector.kind).is_none() => true,
                Some(selector) => {
                    !directory.with_rules_at(&ending.login, selector, event.accepted_at).await?.is_own(event)
                }
                None if ending.arguments == "{}" => true,
                // Its filters are younger than the event, or nothing says what they meant.
                None => {
                    is_complete = false;
                    false
                }
            };
            ids.extend(is_match.then_some(ending.id));
        }
        match endings.get(SEARCHED.1 - 1).filter(|last| last.at >= event.accepted_at) {
            Some(last) => after = last.key.clone(),
            None => return Ok((ids, is_complete)),
        }
    }
    Ok((ids, false))
}

/// List the subscriptions that have ended within the retention time, and why
#[utoipa::path(tag = "subscriptions", params(EndedFilter, Paging), responses((status = 200, body = Page<EndedView>)))]
#[get("/api/ended-subscriptions")]
pub async fn list_ended(
    app: Data<App>,
    operator: Operator,
    filter: Query<EndedFilter>,
    paging: Query<Paging>,
) -> Result<Json<Page<EndedView>>, Problem> {
    ended(&app, &operator, &filter, &paging).await.map(Json)
}
