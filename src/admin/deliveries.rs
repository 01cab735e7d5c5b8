//! What became of an event at the webhooks that it matched, also at those that are gone.

use std::collections::BTreeMap;
use std::sync::Arc;

use rookery_actors::model::catalog::EventType;
use rookery_actors::model::cursor::Position;
use rookery_actors::model::event::Event;
use rookery_actors::model::failure::Failure;
use rookery_actors::model::history::{Entry, Verdict};
use rookery_actors::model::selector::Selector;
use rookery_actors::model::subscription::{Status, Subscription, SubscriptionId};
use rookery_actors::model::time::Moment;
use rookery_actors::reader::SEARCHED_PAGES;
use rookery_actors::router::{Command, Ending, Reply};
use rookery_actors::store::Bounds;
use serde::Serialize;
use utoipa::ToSchema;

use super::events::EventView;
use super::explain::selector_if_own;
use super::{past, subscriptions};
use crate::context::App;
use crate::web::problem::Problem;

/// How many of an event's deliveries a trace lists.
pub const DELIVERIES: usize = 1000;

pub type History = BTreeMap<SubscriptionId, Vec<Entry>>;

#[derive(Serialize, ToSchema)]
pub struct Delivery {
    pub subscription: String,
    pub client: Option<String>,
    pub login_name: Option<String>,
    /// `delivered`, `pending`, `retrying`, `given_up`, `declined`, `too_large`, `expired`, `stale`, `dropped`,
    /// `damaged`, `skipped`, `own_event`, or `settled` where the history no longer says how it ended.
    pub status: &'static str,
    /// Why it was dropped.
    pub detail: Option<String>,
    pub attempts: Vec<AttemptView>,
    /// What it was dropped by.
    #[serde(skip)]
    pub ending: Option<Box<Ending>>,
    /// An attempt is still to come, if only of a redelivery.
    #[serde(skip)]
    pub is_open: bool,
    #[serde(skip)]
    pub can_redeliver: bool,
}

#[derive(Serialize, ToSchema)]
pub struct AttemptView {
    pub at: String,
    /// The HTTP status, if there was an answer.
    pub status: Option<u16>,
    pub duration_ms: u32,
    /// The class of the failure.
    pub error: Option<&'static str>,
    pub detail: Option<String>,
    pub redelivery: bool,
}

fn attempt(entry: &Entry) -> Option<AttemptView> {
    let answer = entry.answer?;
    let failure =
        answer.map_or_else(Some, |status| (entry.verdict != Verdict::Delivered).then_some(Failure::Status(status)));
    Some(AttemptView {
        at: entry.at.to_string(),
        status: answer.ok(),
        duration_ms: entry.took_ms,
        error: failure.map(Failure::reason),
        detail: failure.map(|failure| failure.to_string()),
        redelivery: entry.is_redelivery,
    })
}

/// The event's history for each subscription that has some, or that it matched, and whether none can be missing.
pub async fn history(app: &App, event: &Event) -> Result<(History, bool), Problem> {
    app.router.commands.gather_history().await;
    let mut history = History::new();
    for entry in app.router.reader().log.history(event.position..=event.position, false).await?.0 {
        history.entry(entry.subscription).or_default().push(entry);
    }
    let then = app.router.type_of(event).await?;
    let (mut ids, is_complete) = past::matching(app, (event, then.as_ref())).await?;
    let earlier = then.filter(|then| app.router.catalog().get(&then.name).is_ok_and(|now| !Arc::ptr_eq(now, then)));
    for reply in app.router.commands.ask_all(Command::Matching(event.position, DELIVERIES)).await? {
        let Reply::Ids(matching) = reply else { continue };
        for id in matching {
            if !was_passed_over(app, id, event, earlier.as_ref()).await? {
                ids.push(id);
            }
        }
    }
    ids.into_iter().for_each(|id| _ = history.entry(id).or_default());
    let is_complete = is_complete && history.len() < DELIVERIES;
    Ok((history, is_complete))
}

/// Whether a subscription that matches the event today has left it behind under `earlier` filters that it did not pass.
async fn was_passed_over(
    app: &App,
    id: SubscriptionId,
    event: &Event,
    earlier: Option<&Arc<EventType>>,
) -> Result<bool, Problem> {
    let Some(kind) = earlier else { return Ok(false) };
    let Some(record) = app.router.state().subscription(id).await? else { return Ok(false) };
    let missed =
        Selector::stored_for(kind, &record.workspace, &record.arguments).is_some_and(|then| !then.covers(event));
    Ok(missed && watermark(app, id).await? >= event.position)
}

async fn watermark(app: &App, id: SubscriptionId) -> Result<Position, Problem> {
    Ok(app.router.commands.inspect(id, 0).await?.map_or(0, |actor| actor.report.watermark))
}

/// `entries` are those of one subscription and event, oldest first.
pub async fn of(app: &App, id: SubscriptionId, event: &Event, entries: &[Entry]) -> Result<Delivery, Problem> {
    let record = app.router.state().subscription(id).await?.filter(|record| record.is_live(Moment::now()));
    let is_unsettled = entries.last().is_none_or(|entry| entry.verdict.is_open());
    let endings = if is_unsettled || record.is_none() { past::of(app, id).await? } else { Vec::new() };
    let owner =
        record.as_ref().map(|record| (record.client.as_ref().map(|client| client.name.clone()), &*record.login));
    let (client, login) = owner.or(endings.first().map(|last| (last.client.clone(), &*last.login))).unwrap_or_default();
    let (status, ending) = match entries.last().filter(|_| !is_unsettled) {
        Some(last) => (last.verdict.name(), None),
        None => unsettled(app, record.as_deref(), &endings, event, entries).await?,
    };
    let is_open = matches!(status, "pending" | "retrying");
    let is_sendable = !is_open && !event.is_damaged() && !event.is_too_large();
    let was_delivered = entries.iter().any(|entry| entry.verdict == Verdict::Delivered);
    let ending = ending.filter(|_| !was_delivered);
    Ok(Delivery {
        subscription: id.to_string(),
        client,
        login_name: app.router.directory().login_name(login).await?,
        status: if was_delivered { Verdict::Delivered.name() } else { status },
        detail: ending.map(|ending| ending.reason.1.clone()),
        attempts: entries.iter().filter_map(attempt).collect(),
        ending: ending.cloned().map(Box::new),
        is_open,
        can_redeliver: match &record {
            Some(record) if is_sendable => subscriptions::status(app, record).await? == "active",
            _ => false,
        },
    })
}

/// The status where the history has no last word, and what has dropped the event.
async fn unsettled<'a>(
    app: &App,
    record: Option<&Subscription>,
    endings: &'a [Ending],
    event: &Event,
    entries: &[Entry],
) -> Result<(&'static str, Option<&'a Ending>), Problem> {
    let open = if entries.last().is_some_and(|last| last.verdict == Verdict::Failed) { "retrying" } else { "pending" };
    let dropped = |ending: Option<&'a Ending>| match ending {
        Some(ending) if ending.reason.0 == Ending::SKIPPED => (Ending::SKIPPED, Some(ending)),
        ending => (Verdict::Dropped.name(), ending),
    };
    let active = record.filter(|record| record.status == Status::Active);
    if let Some(redelivery) = entries.last().filter(|last| last.is_redelivery) {
        let ending = endings.iter().rfind(|ending| ending.at >= redelivery.at);
        return Ok(if active.is_some() && ending.is_none() { (open, None) } else { dropped(ending) });
    }
    // The history can lack a success that was dropped to make room, or lost in a crash.
    let Some(record) = active.filter(|record| record.start < event.position) else {
        return Ok(match endings.iter().find(|ending| ending.spans(event)) {
            Some(ending) if event.position <= ending.settled => ("settled", None),
            ending => dropped(ending),
        });
    };
    Ok(match watermark(app, record.id).await? < event.position {
        true => (open, None),
        false if selector_if_own(app, record, event).await?.is_some() => ("own_event", None),
        false => ("settled", None),
    })
}

/// Up to `most` of a subscription's latest deliveries, through all its generations, and whether the search was cut short.
pub async fn latest(
    app: &App,
    (id, selector): (SubscriptionId, Selector),
    record: Option<&Subscription>,
    endings: &[Ending],
    most: usize,
) -> Result<(Vec<(EventView, Delivery)>, bool), Problem> {
    let reader = app.router.reader();
    app.router.commands.gather_history().await;
    let Bounds { trimmed, head } = reader.log.bounds().await?;
    let present =
        record.filter(|record| record.status == Status::Active).map(|record| (record.start, head, Moment::NEVER));
    let (mut deliveries, mut below, selectors) = (Vec::new(), head, [selector]);
    for (start, end, until) in
        present.into_iter().chain(endings.iter().map(|ending| (ending.start, ending.end, ending.at)))
    {
        let (first, last) = (start.max(trimmed) + 1, end.min(below));
        if first > last || deliveries.len() == most {
            continue;
        }
        let page = reader.latest(&selectors, first..=last, most - deliveries.len(), SEARCHED_PAGES).await?;
        for event in page.events.iter().filter(|event| event.accepted_at <= until) {
            let mut entries = reader.log.history(event.position..=event.position, false).await?.0;
            entries.retain(|entry| entry.subscription == id);
            deliveries.push((event.as_ref().into(), of(app, id, event, &entries).await?));
        }
        if deliveries.len() < most && page.through > first {
            return Ok((deliveries, true));
        }
        below = first - 1;
    }
    Ok((deliveries, false))
}
