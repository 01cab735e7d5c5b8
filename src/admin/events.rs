//! Stored events, and the trace of each: whom it matched, and every attempt.

use std::sync::Arc;

use actix_web::web::{Data, Json, Path, Payload, Query};
use actix_web::{HttpRequest, HttpResponse, get, post};
use rookery_actors::model::catalog::is_own_type;
use rookery_actors::model::cursor::Position;
use rookery_actors::model::event::{Event, EventId};
use rookery_actors::model::history::Verdict;
use rookery_actors::model::json::excerpt;
use rookery_actors::store::Order;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use super::deliveries::{self, DELIVERIES, Delivery};
use super::derivations::{self, Derived};
use super::explain::{Explanation, explain};
use super::handovers::{self, Handover};
use super::keys::InWorkspace;
use super::{Operator, Page, Paging};
use crate::config::{ANY_WORKSPACE, DEFAULT_WORKSPACE, check_tenant};
use crate::context::App;
use crate::sources::Access;
use crate::web::problem::Problem;

/// How many events one page looks at where no index narrows them, and how many bytes of them.
const SCANNED: usize = 50_000;
const SCANNED_BYTES: usize = 256 * 1024 * 1024;
/// How many events with one id are listed.
const NAMESAKES: usize = 200;

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct EventFilter {
    pub workspace: Option<String>,
    /// An event type. A list has Rookery's own events only if it names their type.
    pub name: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct About {
    /// A subscription's id, or a listener's id or name, to have explained why it did or did not get the event.
    pub subscription: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct EventView {
    #[serde(rename = "eventId")]
    pub event_id: String,
    pub workspace: String,
    pub name: String,
    pub timestamp: String,
    pub accepted_at: String,
    /// `accepted`, `too_large`, `test` or `damaged`.
    pub status: &'static str,
    pub bytes: usize,
}

impl From<&Event> for EventView {
    fn from(event: &Event) -> Self {
        Self {
            event_id: event.id.to_string(),
            workspace: event.workspace.clone(),
            name: event.name.clone(),
            timestamp: event.timestamp.clone(),
            accepted_at: event.accepted_at.to_string(),
            status: if event.is_damaged() {
                "damaged"
            } else if event.is_too_large() {
                "too_large"
            } else if event.is_test {
                "test"
            } else {
                "accepted"
            },
            bytes: event.data.len(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Trace {
    #[serde(flatten)]
    pub event: EventView,
    /// The source's own text.
    #[schema(value_type = Object)]
    pub data: Box<RawValue>,
    /// At most 1,000, those in trouble first.
    pub deliveries: Vec<Delivery>,
    pub delivery_count: usize,
    /// False if `deliveries` may lack some, and `delivery_count` is then a lower bound.
    #[serde(rename = "deliveries_complete")]
    pub is_complete: bool,
    /// At most 1,000, those in trouble first.
    pub listeners: Vec<Handover>,
    /// False if `listeners` may lack some.
    pub listeners_complete: bool,
    /// For a view or a digest: the events that it is made of.
    pub origins: Vec<EventView>,
    /// One for each type that is derived from this event's.
    pub derived: Vec<Derived>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub explanation: Option<Explanation>,
}

impl EventFilter {
    fn name(&self) -> Option<&str> {
        self.name.as_deref().filter(|name| !name.is_empty())
    }

    async fn names(&self, app: &App) -> Result<Vec<String>, Problem> {
        Ok(if let Some(name) = self.name() { vec![name.into()] } else { app.router.every_type().await? })
    }
}

pub async fn list(
    app: &App,
    operator: &Operator,
    filter: &EventFilter,
    paging: &Paging,
) -> Result<Page<EventView>, Problem> {
    let (log, workspace) = (&app.router.reader().log, operator.narrow(filter.workspace.as_deref())?);
    let bounds = log.bounds().await?;
    let range = bounds.trimmed + 1
        ..=paging.cursor::<Position>()?.map_or(bounds.head, |last| last.saturating_sub(1).min(bounds.head));
    let positions: Vec<_> = match workspace {
        Some(workspace) => {
            let mut names = filter.names(app).await?;
            names.retain(|name| filter.name().is_some() || !is_own_type(name));
            let keys: Vec<_> = names.iter().map(|name| rookery_actors::model::key::of_type(workspace, name)).collect();
            log.search(&keys, range, Order::NewestFirst, paging.limit() + 1).await?
        }
        None => range.rev().take(SCANNED + 1).collect(),
    };
    let (mut data, mut bytes) = (Vec::new(), 0);
    for (read, position) in (0..).zip(positions) {
        if data.len() == paging.limit() || read == SCANNED || bytes >= SCANNED_BYTES {
            return Ok(Page { data, next_cursor: Some((position + 1).to_string()) });
        }
        let is_wanted = |event: &Arc<Event>| {
            workspace.is_none_or(|workspace| workspace == event.workspace)
                && filter.name().map_or(!is_own_type(&event.name), |name| name == event.name)
        };
        let event = log.get(position).await?.inspect(|event| bytes += event.data.len());
        data.extend(event.filter(is_wanted).as_deref().map(EventView::from));
    }
    Ok(Page { data, next_cursor: None })
}

/// Every event with this id that the operator may see and the filter allows.
pub async fn candidates(
    app: &App,
    operator: &Operator,
    id: &str,
    filter: &EventFilter,
) -> Result<Vec<Arc<Event>>, Problem> {
    let (reader, id) = (app.router.reader(), EventId::given(id));
    if let Some(workspace) = operator.narrow(filter.workspace.as_deref())? {
        let names = filter.names(app).await?;
        return Ok(reader.find(&id, workspace, &names.iter().map(String::as_str).collect::<Vec<_>>()).await?);
    }
    let too_many = || Problem::unprocessable(format!("More than {NAMESAKES} events have this id; give `workspace`."));
    let mut events = reader.find_anywhere(&id, NAMESAKES).await?.ok_or_else(too_many)?;
    events.retain(|event| filter.name().is_none_or(|name| name == event.name));
    Ok(events)
}

pub fn missing(app: &App, id: &str) -> Problem {
    let retention = humantime::format_duration(app.config.storage.retention);
    Problem::not_found(format!(
        "There is no event {}. It may be older than {retention}, or have been refused at ingest; recent refusals are listed with their reasons.",
        excerpt(id)
    ))
}

pub async fn find(app: &App, operator: &Operator, id: &str, filter: &EventFilter) -> Result<Arc<Event>, Problem> {
    match &candidates(app, operator, id, filter).await?[..] {
        [event] => Ok(event.clone()),
        [] => Err(missing(app, id)),
        several => {
            let places: Vec<_> = several
                .iter()
                .take(5)
                .map(|event| format!("{} in {}", event.name, excerpt(&event.workspace)))
                .collect();
            Err(Problem::new(
                actix_web::http::StatusCode::CONFLICT,
                format!("Several events have this id, such as {}; give `workspace` and `name`.", places.join(" and ")),
            ))
        }
    }
}

pub async fn trace(
    app: &App,
    operator: &Operator,
    event: &Event,
    subscription: Option<&str>,
) -> Result<Trace, Problem> {
    let (history, is_complete) = deliveries::history(app, event).await?;
    let mut ordered: Vec<_> = history.iter().collect();
    ordered.sort_by_key(|(_, entries)| entries.last().is_some_and(|entry| entry.verdict == Verdict::Delivered));
    let listed = ordered.into_iter().take(DELIVERIES);
    let deliveries = super::views(listed, |(id, entries)| deliveries::of(app, *id, event, entries)).await?;
    let explanation = match subscription.map(str::trim).filter(|id| !id.is_empty()) {
        Some(id) => Some(explain(app, operator, event, id, &history).await?),
        None => None,
    };
    let (listeners, listeners_complete) = handovers::all(app, event, DELIVERIES).await?;
    let data = RawValue::from_string(event.data.clone()).map_err(rookery_actors::store::StoreError::failed)?;
    Ok(Trace {
        event: event.into(),
        data,
        deliveries,
        delivery_count: history.len(),
        is_complete,
        listeners,
        listeners_complete,
        origins: derivations::origins(app, event).await?,
        derived: derivations::derived(app, event).await?,
        explanation,
    })
}

/// List recent events, newest first
#[utoipa::path(tag = "events", params(EventFilter, Paging), responses((status = 200, body = Page<EventView>)))]
#[get("/api/events")]
pub async fn list_events(
    app: Data<App>,
    operator: Operator,
    filter: Query<EventFilter>,
    paging: Query<Paging>,
) -> Result<Json<Page<EventView>>, Problem> {
    list(&app, &operator, &filter, &paging).await.map(Json)
}

/// Store events as `/ingest` does, with an operator's key
#[utoipa::path(tag = "events", params(InWorkspace), request_body = Object, responses((status = 202, body = Object)))]
#[post("/api/events")]
pub async fn emit_events(
    app: Data<App>,
    operator: Operator,
    place: Query<InWorkspace>,
    request: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, Problem> {
    let access = match operator.narrow(place.workspace.as_deref())? {
        None => Access::All { default: Some(DEFAULT_WORKSPACE) },
        Some(ANY_WORKSPACE) => Access::All { default: None },
        Some(workspace) => {
            check_tenant("workspace", workspace).map_err(Problem::unprocessable)?;
            Access::Only(workspace.into())
        }
    };
    crate::sources::take(&app, &request, body, access).await
}

/// Show an event with its deliveries and their attempts
#[utoipa::path(tag = "events", params(EventFilter, About), responses((status = 200, body = Trace)))]
#[get("/api/events/{event_id}")]
pub async fn show_event(
    app: Data<App>,
    operator: Operator,
    event_id: Path<String>,
    filter: Query<EventFilter>,
    about: Query<About>,
) -> Result<Json<Trace>, Problem> {
    trace(&app, &operator, &*find(&app, &operator, &event_id, &filter).await?, about.subscription.as_deref())
        .await
        .map(Json)
}
