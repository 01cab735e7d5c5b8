//! What an operator can make a subscription send: its retries now, events again, or a test.

use std::collections::BTreeMap;
use std::sync::Arc;

use actix_web::http::StatusCode;
use actix_web::web::{Data, Path, Payload};
use actix_web::{HttpRequest, HttpResponse, post};
use rookery_actors::model::cursor::Position;
use rookery_actors::model::event::{Event, EventId, Submission};
use rookery_actors::model::history::Verdict;
use rookery_actors::model::limits::RETRIES;
use rookery_actors::model::selector::Selector;
use rookery_actors::model::subscription::Subscription;
use rookery_actors::model::time::Moment;
use rookery_actors::router::{Command, Reply};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::events::{self, EventFilter};
use super::{Operator, sample, subscriptions};
use crate::context::App;
use crate::web::problem::Problem;

/// Give one of the two.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Redelivery {
    #[serde(rename = "eventId")]
    pub event_id: Option<String>,
    /// Every event given up or declined since this time: RFC 3339, or a duration back from now such as `2h`.
    pub since: Option<String>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TestEvent {
    /// By default, one made from the type's schema and the subscription's filters, or else the latest that matched.
    #[schema(value_type = Option<Object>)]
    pub data: Option<Box<RawValue>>,
}

#[derive(Serialize, ToSchema)]
pub struct Queued {
    pub count: usize,
    /// Of a test event.
    #[serde(rename = "eventId", skip_serializing_if = "Option::is_none")]
    pub event_id: Option<String>,
}

/// The subscription's terms, if it may be sent anything.
pub async fn active(app: &App, operator: &Operator, id: &str) -> Result<(Arc<Subscription>, Selector), Problem> {
    let record = subscriptions::find(app, operator, id).await?;
    let selector = Selector::stored(&app.router.catalog(), &record.workspace, &record.name, &record.arguments);
    let why = match (subscriptions::status(app, &record).await?, selector) {
        ("active", Some(selector)) => {
            let selector = app.router.directory().with_rules_of(&record.login, selector).await?;
            return Ok((record, selector));
        }
        ("suspended", _) => "The subscription is suspended; give its login the read scope again first.".into(),
        _ => format!("The subscription is held. {}", subscriptions::HELD),
    };
    Err(Problem::new(StatusCode::CONFLICT, why))
}

async fn order(app: &App, record: &Subscription, command: Command) -> Result<Queued, Problem> {
    match app.router.commands.ask(record.id, command).await? {
        Reply::Count(count) => Ok(Queued { count, event_id: None }),
        _ => Err(subscriptions::missing(&record.id.to_string())),
    }
}

pub async fn retry(app: &App, operator: &Operator, id: &str) -> Result<Queued, Problem> {
    let (record, _) = active(app, operator, id).await?;
    order(app, &record, Command::RetryNow(record.id)).await
}

pub async fn send_again(app: &App, operator: &Operator, id: &str, what: Redelivery) -> Result<Queued, Problem> {
    let (record, selector) = active(app, operator, id).await?;
    let positions = match (what.event_id, what.since) {
        (Some(event_id), None) => {
            let filter =
                EventFilter { workspace: Some(record.workspace.to_string()), name: Some(record.name.to_string()) };
            let event = events::find(app, operator, &event_id, &filter).await?;
            if !selector.covers(&event) && !event.is_test {
                return Err(Problem::unprocessable(
                    "The event does not pass this subscription's filters, so its login may not be meant to see it.",
                ));
            } else if event.is_damaged() {
                return Err(Problem::unprocessable(
                    "The event's stored copy is damaged; have its source send it again.",
                ));
            } else if event.is_too_large() {
                return Err(Problem::unprocessable(
                    "The event is too large for a webhook; an agent can read it with events_get.",
                ));
            }
            vec![event.position]
        }
        (None, Some(since)) => given_up_since(app, &record, moment(&since)?).await?,
        _ => return Err(Problem::unprocessable("Give either `eventId` or `since`.")),
    };
    order(app, &record, Command::Redeliver(record.id, positions)).await
}

pub fn moment(text: &str) -> Result<Moment, Problem> {
    let ago = humantime::parse_duration(text).ok().map(|ago| Moment::now() - ago);
    let time =
        ago.or_else(|| crate::sources::timestamp(text).ok().map(|time| Moment(time.as_millisecond().max(0) as u64)));
    time.ok_or_else(|| {
        Problem::unprocessable("`since` must be a time such as 2027-01-31T09:30:00Z, or a duration such as 2h.")
    })
}

/// The events that were given up or declined since then, and have not been delivered again.
async fn given_up_since(app: &App, record: &Subscription, since: Moment) -> Result<Vec<Position>, Problem> {
    app.router.commands.gather_history().await;
    let log = &app.router.reader().log;
    let (bounds, mut positions) = (log.bounds().await?, BTreeMap::new());
    let mut after = bounds.trimmed;
    while after < bounds.head && positions.len() < RETRIES {
        let (entries, through) = log.history(after + 1..=bounds.head, true).await?;
        for entry in entries.iter().filter(|entry| entry.subscription == record.id && entry.at >= since) {
            match entry.verdict {
                Verdict::GivenUp | Verdict::Stale | Verdict::Declined => {
                    positions.insert(entry.position, entry.is_redelivery)
                }
                _ => positions.remove(&entry.position),
            };
        }
        after = through;
    }
    let mut real = Vec::new();
    for (position, may_be_test) in positions {
        let is_test = may_be_test && log.get(position).await?.is_some_and(|event| event.is_test);
        real.extend((!is_test).then_some(position));
    }
    Ok(real)
}

pub async fn test(app: &App, operator: &Operator, id: &str, what: TestEvent) -> Result<Queued, Problem> {
    let (record, selector) = active(app, operator, id).await?;
    if record.pause.is_on {
        return Err(Problem::new(StatusCode::CONFLICT, "The subscription is paused; resume it first."));
    }
    let data = match what.data {
        Some(data) => data.get().into(),
        None => sample::payload(app, &selector).await?,
    };
    let submission = Submission {
        workspace: &record.workspace,
        id: Some(EventId::given(&crate::keys::new_id("test"))),
        timestamp: None,
        data: &data,
    };
    let mut event = Event::new(&selector.kind, submission).map_err(|error| {
        Problem::unprocessable(format!("No test event was made, because {error}. Give a payload that fits."))
    })?;
    if event.is_too_large() {
        return Err(Problem::unprocessable("No test event was made, because its payload is too large for a webhook."));
    }
    event.is_test = true;
    let appended = app.router.reader().log.append(vec![event]).await?;
    let queued = order(
        app,
        &record,
        Command::Redeliver(record.id, appended.iter().filter_map(|appended| appended.position).collect()),
    )
    .await?;
    Ok(Queued { event_id: appended.first().map(|appended| appended.id.to_string()), ..queued })
}

/// Give each waiting retry an extra attempt now
#[utoipa::path(tag = "subscriptions", responses((status = 202, body = Queued)))]
#[post("/api/subscriptions/{id}/retry")]
pub async fn retry_now(app: Data<App>, operator: Operator, id: Path<String>) -> Result<HttpResponse, Problem> {
    Ok(HttpResponse::Accepted().json(retry(&app, &operator, &id).await?))
}

/// Send one event again, or all that were given up since a time
#[utoipa::path(tag = "subscriptions", request_body = Redelivery, responses((status = 202, body = Queued)))]
#[post("/api/subscriptions/{id}/redeliver")]
pub async fn redeliver(
    app: Data<App>,
    operator: Operator,
    id: Path<String>,
    request: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, Problem> {
    Ok(HttpResponse::Accepted().json(send_again(&app, &operator, &id, app.bodies.json(&request, body).await?).await?))
}

/// Send a test event to this subscription alone
#[utoipa::path(tag = "subscriptions", request_body = TestEvent, responses((status = 202, body = Queued)))]
#[post("/api/subscriptions/{id}/test")]
pub async fn send_test(
    app: Data<App>,
    operator: Operator,
    id: Path<String>,
    request: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, Problem> {
    Ok(HttpResponse::Accepted().json(test(&app, &operator, &id, app.bodies.json(&request, body).await?).await?))
}
