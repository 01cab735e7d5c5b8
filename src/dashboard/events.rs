//! The list of events, and each one's trace.

use askama::Template;
use rookery_actors::model::json::shorten;

use super::{Outcome, ROWS, Visit, payload};
use crate::admin::deliveries::Delivery;
use crate::admin::events::{EventFilter, EventView, Trace};
use crate::admin::listeners::ListenerFilter;
use crate::admin::past::EndedFilter;
use crate::admin::refusals::{RefusalFilter, RefusalView};
use crate::admin::subscriptions::SubscriptionFilter;
use crate::admin::{Page, Paging, events, listeners, past, refusals, search, subscriptions};
use crate::web::problem::Problem;

/// A payload with more lines or bytes than this is folded.
const UNFOLDED: (usize, usize) = (12, 800);

fn filter(v: &Visit) -> EventFilter {
    EventFilter { workspace: v.query.given("workspace"), name: v.query.given("name") }
}

#[derive(Template)]
#[template(path = "dashboard/events.html")]
struct List<'a> {
    v: &'a Visit<'a>,
    page: Page<EventView>,
    /// Those of the id that was searched for.
    refusals: Vec<RefusalView>,
}

pub(super) async fn list(v: &Visit<'_>) -> Outcome {
    match v.query.given("search") {
        Some(id) => with_id(v, &id).await,
        None => {
            let page = events::list(v.app, v.operator(), &filter(v), &v.paging()).await?;
            v.render(&List { v, page, refusals: Vec::new() })
        }
    }
}

async fn with_id(v: &Visit<'_>, id: &str) -> Outcome {
    let stored = events::candidates(v.app, v.operator(), id, &filter(v)).await?;
    let filter = RefusalFilter { workspace: v.query.given("workspace"), search: Some(id.into()) };
    let mut refusals = refusals::list(v.app, v.operator(), &filter, &Paging::default()).await?.data;
    refusals.retain(|refusal| refusal.event_id.as_deref() == Some(id));
    let data = stored.iter().map(|event| event.as_ref().into()).collect();
    v.render(&List { v, page: Page { data, next_cursor: None }, refusals })
}

#[derive(Template)]
#[template(path = "dashboard/event.html")]
struct One<'a> {
    v: &'a Visit<'a>,
    trace: &'a Trace,
    payload: String,
    deliveries: Page<&'a Delivery>,
    /// What can be explained: the id and the name of each.
    choices: Vec<(String, String)>,
}

impl One<'_> {
    fn is_folded(&self) -> bool {
        self.payload.lines().count() > UNFOLDED.0 || self.payload.len() > UNFOLDED.1
    }

    fn is_busy(&self) -> bool {
        let is_open = self.trace.deliveries.iter().any(|delivery| delivery.is_open)
            || self.trace.listeners.iter().any(|handover| matches!(handover.status, "pending" | "retrying"))
            || self.trace.derived.iter().any(|derived| derived.status == "pending");
        is_open && self.trace.explanation.is_none()
    }
}

pub(super) async fn show(v: &Visit<'_>, id: &str) -> Outcome {
    let event = match events::find(v.app, v.operator(), id, &filter(v)).await {
        Err(problem) if problem.status == 409 => return with_id(v, id).await,
        event => event?,
    };
    let trace = &events::trace(v.app, v.operator(), &event, Some(v.query.get("subscription"))).await?;
    let text = search::wanted(Some(v.query.get("search"))).unwrap_or_default();
    let is_wanted = |delivery: &&Delivery| {
        let [client, login] = [&delivery.client, &delivery.login_name].map(|name| name.as_deref().unwrap_or_default());
        search::mentions(&[client, login, &delivery.subscription, &delivery.status.replace('_', " ")], &text)
    };
    let deliveries = v.paging().by_place(trace.deliveries.iter().filter(is_wanted))?;
    v.render(&One {
        v,
        trace,
        payload: payload::formatted(&event.data),
        deliveries,
        choices: choices(v, &trace.event).await?,
    })
}

/// The first webhooks of the event's type and of its workspace, its listeners, and the webhooks that ended last.
async fn choices(v: &Visit<'_>, event: &EventView) -> Result<Vec<(String, String)>, Problem> {
    let (app, operator, workspace) = (v.app, v.operator(), Some(event.workspace.clone()));
    let (first, search) = (Paging { limit: ROWS.try_into().ok(), cursor: None }, v.query.given("search"));
    let label = |title: &str, name: &str, arguments| {
        [vec![format!("{title} on {name}")], v.filters(arguments)].concat().join(", ")
    };
    let mut webhooks = Vec::new();
    for name in [Some(event.name.clone()), None] {
        let filter =
            SubscriptionFilter { workspace: workspace.clone(), name, search: search.clone(), ..Default::default() };
        let mut records = subscriptions::records(app, operator, &filter, &first).await?.data;
        records.retain(|record| filter.name.is_some() || *record.name != event.name);
        webhooks.extend(
            crate::admin::views(&records, |record| subscriptions::SubscriptionView::of(app, record, None)).await?,
        );
    }
    let filter = ListenerFilter { workspace: workspace.clone(), ..Default::default() };
    let listeners = listeners::list(app, operator, &filter, &first).await?.data;
    let ended = past::ended(app, operator, &EndedFilter { workspace, search }, &first).await?.data;
    let mut all = Vec::new();
    for one in &webhooks {
        let name = label(v.title(&one.client, &one.login_name), &one.name, &one.arguments);
        all.push((one.id.clone(), format!("{name}, at {}", shorten(&one.url, 60))));
    }
    all.extend(listeners.into_iter().map(|one| (one.id, format!("The listener {}", one.name))));
    for one in &ended {
        if all.iter().all(|(id, _)| *id != one.id) {
            all.push((
                one.id.clone(),
                label(v.title(&one.client, &one.login_name), &one.name, &one.arguments) + " (ended)",
            ));
        }
    }
    Ok(all)
}
