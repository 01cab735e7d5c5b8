//! Listeners as operators see them: listed, inspected, sent events again and deleted.

use actix_web::http::StatusCode;
use actix_web::web::{Data, Json, Path, Payload, Query};
use actix_web::{HttpRequest, HttpResponse, delete, get, post};
use rookery_actors::model::count::Count;
use rookery_actors::model::cursor::Position;
use rookery_actors::model::json::excerpt;
use rookery_actors::model::listener::{Failure, Interest, Listener, SetAside};
use rookery_actors::model::login::Login;
use rookery_actors::model::refusal::Refusal;
use rookery_actors::model::selector::Selector;
use rookery_actors::model::time::Moment;
use rookery_actors::router::listeners::tag;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::actions::{Queued, Redelivery, moment};
use super::events::{self, EventFilter, EventView};
use super::{Operator, Page, Paging};
use crate::context::App;
use crate::web::problem::Problem;

/// How far a listener's events are counted: when asked alone, and in a page of listeners.
const COUNTED: (usize, usize) = (10_000, 100);
const GIVEN_UP_SHOWN: usize = 200;
/// A listener is behind once an event has waited this long.
const BEHIND_AFTER: std::time::Duration = std::time::Duration::from_secs(60);
/// How many listeners one page looks at for their health.
const EXAMINED: usize = 2000;
pub const HEALTHS: [&str; 5] = ["healthy", "failing", "behind", "throttled", "paused"];

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ListenerFilter {
    pub workspace: Option<String>,
    /// A login's id.
    pub login: Option<String>,
    /// An event type.
    pub name: Option<String>,
    /// `healthy`, `failing`, `behind`, `throttled` or `paused`. A page can then be short, and still have a next.
    pub health: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct ListenerView {
    pub id: String,
    pub name: String,
    pub workspace: String,
    /// Null for one that an operator's key has made.
    pub login: Option<String>,
    pub login_name: Option<String>,
    pub types: Vec<TypeView>,
    /// `listening`, `retrying`, `paused`, `throttled` by its login's `wakes_per_hour`, `away` while no client holds it, or `suspended` while its login or the catalog
    /// does not allow one of its types.
    pub status: &'static str,
    /// `healthy`; `failing` while it is retrying or suspended, or has events that it gave up; `behind` once an event
    /// has waited for a minute; `throttled`; or `paused`.
    pub health: &'static str,
    /// Why it is retrying, throttled or suspended.
    pub detail: Option<String>,
    /// Events that are still to be handed over.
    pub waiting: u64,
    /// False if `waiting` is only a lower bound.
    pub waiting_exact: bool,
    /// Stored events that its client has given up.
    pub given_up: usize,
    pub given_up_exact: bool,
    pub created_at: String,
    pub used_at: String,
}

#[derive(Serialize, ToSchema)]
pub struct TypeView {
    pub name: String,
    #[schema(value_type = Object)]
    pub arguments: serde_json::Value,
}

#[derive(Serialize, ToSchema)]
pub struct ListenerDetails {
    #[serde(flatten)]
    pub listener: ListenerView,
    /// The first 200.
    pub given_up_events: Vec<GivenUp>,
}

#[derive(Serialize, ToSchema)]
pub struct GivenUp {
    #[serde(flatten)]
    pub event: EventView,
    pub given_up_at: String,
    pub reason: String,
}

/// The outer error is the store's, and the inner one says why the listener is suspended.
pub async fn selectors(app: &App, listener: &Listener) -> Result<Result<Vec<Selector>, Refusal>, Problem> {
    match app.router.listeners.selectors(listener).await {
        Err(Refusal::Store(error)) => Err(error.into()),
        selectors => Ok(selectors),
    }
}

pub fn throttled(until: Moment) -> String {
    format!("Its login's wakes_per_hour is used up, and allows the next event at {until}.")
}

/// Those that are queued again count as waiting.
fn given_up(event: &SetAside) -> Option<(Position, &Failure)> {
    event.given_up.as_ref().filter(|_| !event.is_queued).map(|failure| (event.position, failure))
}

async fn health(app: &App, listener: &Listener) -> Result<&'static str, Problem> {
    if listener.pause.is_on {
        return Ok("paused");
    }
    let set_aside = app.router.directory().list(&[tag::listener(&listener.id)], "", COUNTED.1).await?;
    let has_failed = listener.failure.is_some() || set_aside.iter().any(|event| given_up(event).is_some());
    let Some(selectors) = selectors(app, listener).await?.ok().filter(|_| !has_failed) else { return Ok("failing") };
    Ok(
        match (
            app.router.listeners.next_event(listener, &selectors).await?,
            listener.wakes_left(&selectors, Moment::now()),
        ) {
            (Some(_), Some((0, _))) => "throttled",
            (Some(next), _) if Moment::now().since(next.accepted_at) > BEHIND_AFTER => "behind",
            _ => "healthy",
        },
    )
}

/// The listeners with these tags from after the id `after`, each with its health, and the cursor for the rest.
pub async fn examined(app: &App, tags: &[String], after: &str) -> Result<Page<(Listener, &'static str)>, Problem> {
    let data: Vec<Listener> = app.router.directory().list(tags, after, EXAMINED).await?;
    let page = Page { next_cursor: data.get(EXAMINED - 1).map(|last| last.id.clone()), data };
    page.try_map(async |listener| health(app, &listener).await.map(|health| (listener, health))).await
}

async fn view(app: &App, listener: Listener, is_held: bool, most: usize) -> Result<ListenerView, Problem> {
    let directory = app.router.directory();
    let selectors = selectors(app, &listener).await?;
    let (ahead, wakes_left) = match &selectors {
        Ok(selectors) => (
            app.router.listeners.waiting(&listener, selectors, most).await?,
            listener.wakes_left(selectors, Moment::now()),
        ),
        Err(_) => (Count::at_least(0), None),
    };
    let (status, detail) = match (selectors, &listener.failure, wakes_left) {
        _ if listener.pause.is_on => ("paused", None),
        (Err(refusal), ..) => ("suspended", Some(refusal.to_string())),
        _ if !is_held => ("away", None),
        (_, Some((_, failure)), _) => ("retrying", Some(failure.reason.clone())),
        (.., Some((0, next_at))) if ahead.value > 0 => ("throttled", Some(throttled(next_at))),
        _ => ("listening", None),
    };
    let set_aside = directory.list::<SetAside>(&[tag::listener(&listener.id)], "", most).await?;
    let queued = directory.list::<SetAside>(&[tag::queued(&listener.id)], "", most).await?.len();
    let login = match &listener.login {
        Some(id) => directory.get::<Login>(id).await?,
        None => None,
    };
    Ok(ListenerView {
        health: health(app, &listener).await?,
        id: listener.id,
        name: listener.name,
        workspace: listener.workspace,
        login: listener.login,
        login_name: login.map(|login| login.name),
        types: listener
            .interests
            .into_iter()
            .map(|Interest { name, arguments, .. }| TypeView { name, arguments })
            .collect(),
        status,
        detail,
        waiting: ahead.value + queued as u64,
        waiting_exact: ahead.is_exact && queued < most,
        given_up: set_aside.iter().filter_map(given_up).count(),
        given_up_exact: set_aside.len() < most,
        created_at: listener.created_at.to_string(),
        used_at: listener.used_at.to_string(),
    })
}

pub async fn list(
    app: &App,
    operator: &Operator,
    filter: &ListenerFilter,
    paging: &Paging,
) -> Result<Page<ListenerView>, Problem> {
    let mut tags = vec![tag::lasting()];
    tags.extend(operator.narrow(filter.workspace.as_deref())?.map(tag::workspace));
    tags.extend(filter.login.as_deref().filter(|login| !login.is_empty()).map(tag::owner));
    tags.extend(filter.name.as_deref().filter(|name| !name.is_empty()).map(tag::event_type));
    let after = paging.cursor.as_deref().unwrap_or_default();
    let (listeners, rest) = match filter.health.as_deref().filter(|health| !health.is_empty()) {
        None => (app.router.directory().list(&tags, after, paging.limit() + 1).await?, None),
        Some(wanted) if HEALTHS.contains(&wanted) => {
            let Page { data, next_cursor } = examined(app, &tags, after).await?;
            (
                data.into_iter().filter(|(_, health)| *health == wanted).map(|(listener, _)| listener).collect(),
                next_cursor,
            )
        }
        Some(_) => return Err(Problem::bad_request(format!("`health` is one of {}.", HEALTHS.join(", ")))),
    };
    let Page { data, next_cursor } = paging.page(listeners, |listener: &Listener| listener.id.clone(), Some);
    let next_cursor = next_cursor.or(rest);
    if data.is_empty() {
        return Ok(Page { data: Vec::new(), next_cursor });
    }
    let held = app.router.listeners.held(data.iter().map(|listener| listener.id.clone()).collect()).await?;
    let views = super::views(data, |listener| {
        let is_held = held.contains(&listener.id);
        view(app, listener, is_held, COUNTED.1)
    });
    Ok(Page { data: views.await?, next_cursor })
}

/// By its id, or by its name where no other has that.
pub async fn find(app: &App, operator: &Operator, which: &str) -> Result<Listener, Problem> {
    let directory = app.router.directory();
    if let Some(listener) = directory.get::<Listener>(which).await?.filter(|found| operator.sees(&found.workspace)) {
        return Ok(listener);
    }
    let tags: Vec<_> = [tag::name(which)].into_iter().chain(operator.workspace().map(tag::workspace)).collect();
    let mut named = directory.list::<Listener>(&tags, "", 2).await?;
    match (named.pop(), named.pop()) {
        (Some(listener), None) => Ok(listener),
        (None, _) => Err(Problem::not_found(format!(
            "There is no listener {}; `rookery listeners` shows those that there are.",
            excerpt(which)
        ))),
        _ => Err(Problem::new(StatusCode::CONFLICT, "Several listeners have this name; give the id.")),
    }
}

pub async fn one(app: &App, operator: &Operator, which: &str) -> Result<ListenerDetails, Problem> {
    let listener = find(app, operator, which).await?;
    let is_held = !app.router.listeners.held(vec![listener.id.clone()]).await?.is_empty();
    let set_aside = app.router.directory().list(&[tag::listener(&listener.id)], "", GIVEN_UP_SHOWN).await?;
    let mut given_up_events = Vec::new();
    for (position, failure) in set_aside.iter().filter_map(given_up) {
        given_up_events.extend(app.router.reader().log.get(position).await?.map(|event| GivenUp {
            event: event.as_ref().into(),
            given_up_at: failure.at.to_string(),
            reason: failure.reason.clone(),
        }));
    }
    Ok(ListenerDetails { listener: view(app, listener, is_held, COUNTED.0).await?, given_up_events })
}

pub async fn send_again(app: &App, operator: &Operator, which: &str, what: Redelivery) -> Result<Queued, Problem> {
    let listener = find(app, operator, which).await?;
    let suspended = |refusal| Problem::new(StatusCode::CONFLICT, format!("The listener is suspended. {refusal}"));
    let selectors = selectors(app, &listener).await?.map_err(suspended)?;
    let positions = match (what.event_id, what.since) {
        (Some(event_id), None) => {
            let filter = EventFilter { workspace: Some(listener.workspace.clone()), name: None };
            let mut events = events::candidates(app, operator, &event_id, &filter).await?;
            if events.is_empty() {
                return Err(events::missing(app, &event_id));
            }
            events.retain(|event| {
                !event.is_damaged() && selectors.iter().any(|selector| selector.covers(event) && !event.is_test)
            });
            if events.is_empty() {
                return Err(Problem::unprocessable("The event is damaged, or is not one that this listener is for."));
            }
            events.retain(|event| event.position <= listener.place);
            if events.is_empty() {
                return Err(Problem::new(StatusCode::CONFLICT, "The listener has not finished with this event yet."));
            }
            events.iter().map(|event| event.position).collect()
        }
        (None, Some(since)) => {
            let (since, mut positions) = (moment(&since)?, Vec::new());
            let set_aside = app.router.directory().all(&[tag::listener(&listener.id)]).await?;
            for (position, _) in set_aside.iter().filter_map(given_up).filter(|(_, failure)| failure.at >= since) {
                positions.extend(app.router.listeners.event_for(&selectors, position).await?.map(|_| position));
            }
            positions
        }
        _ => return Err(Problem::unprocessable("Give either `eventId` or `since`.")),
    };
    app.router.listeners.redeliver(&listener.id, &positions).await?;
    Ok(Queued { count: positions.len(), event_id: None })
}

pub async fn remove(app: &App, operator: &Operator, which: &str) -> Result<(), Problem> {
    Ok(app.router.listeners.remove(&find(app, operator, which).await?.id, "An operator deleted it.").await?)
}

/// List listeners
#[utoipa::path(tag = "listeners", params(ListenerFilter, Paging), responses((status = 200, body = Page<ListenerView>)))]
#[get("/api/listeners")]
pub async fn list_listeners(
    app: Data<App>,
    operator: Operator,
    filter: Query<ListenerFilter>,
    paging: Query<Paging>,
) -> Result<Json<Page<ListenerView>>, Problem> {
    list(&app, &operator, &filter, &paging).await.map(Json)
}

/// Show a listener, by its id or name, with the events that it has given up
#[utoipa::path(tag = "listeners", responses((status = 200, body = ListenerDetails)))]
#[get("/api/listeners/{id}")]
pub async fn show_listener(
    app: Data<App>,
    operator: Operator,
    id: Path<String>,
) -> Result<Json<ListenerDetails>, Problem> {
    one(&app, &operator, &id).await.map(Json)
}

/// Have a listener take one event again, or all that were given up since a time
#[utoipa::path(tag = "listeners", request_body = Redelivery, responses((status = 202, body = Queued)))]
#[post("/api/listeners/{id}/redeliver")]
pub async fn redeliver_to_listener(
    app: Data<App>,
    operator: Operator,
    id: Path<String>,
    request: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, Problem> {
    let what = app.bodies.json(&request, body).await?;
    Ok(HttpResponse::Accepted().json(send_again(&app, &operator, &id, what).await?))
}

/// Delete a listener, which ends its client
#[utoipa::path(tag = "listeners", responses((status = 204)))]
#[delete("/api/listeners/{id}")]
pub async fn delete_listener(app: Data<App>, operator: Operator, id: Path<String>) -> Result<HttpResponse, Problem> {
    remove(&app, &operator, &id).await?;
    Ok(HttpResponse::NoContent().finish())
}
