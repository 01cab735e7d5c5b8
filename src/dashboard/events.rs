//! The list of events, and each one's trace.

use askama::Template;

use super::{Outcome, Visit, show as render};
use crate::admin::events::{EventFilter, EventView, Trace};
use crate::admin::{Page, events};

/// How much of a payload a page shows.
const PAYLOAD_CHARS: usize = 100_000;

fn filter(v: &Visit) -> EventFilter {
    EventFilter { workspace: v.query.given("workspace"), name: v.query.given("name") }
}

#[derive(Template)]
#[template(path = "dashboard/events.html")]
struct List<'a> {
    v: &'a Visit<'a>,
    page: Page<EventView>,
}

pub(super) async fn list(v: &Visit<'_>) -> Outcome {
    match v.query.given("search") {
        Some(id) => with_id(v, &id).await,
        None => render(&List { v, page: events::list(v.app, &v.operator, &filter(v), &v.paging()).await? }),
    }
}

async fn with_id(v: &Visit<'_>, id: &str) -> Outcome {
    let data = events::candidates(v.app, &v.operator, id, &filter(v))
        .await?
        .iter()
        .map(|event| event.as_ref().into())
        .collect();
    render(&List { v, page: Page { data, next_cursor: None } })
}

#[derive(Template)]
#[template(path = "dashboard/event.html")]
struct One<'a> {
    v: &'a Visit<'a>,
    trace: &'a Trace,
    payload: &'a str,
}

pub(super) async fn show(v: &Visit<'_>, id: &str) -> Outcome {
    let event = match events::find(v.app, &v.operator, id, &filter(v)).await {
        Err(problem) if problem.status == 409 => return with_id(v, id).await,
        event => event?,
    };
    let trace = events::trace(v.app, &v.operator, &event, Some(v.query.get("subscription"))).await?;
    render(&One { v, trace: &trace, payload: &rookery_actors::model::json::shorten(&event.data, PAYLOAD_CHARS) })
}
