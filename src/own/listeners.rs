//! The routes by which a client holds a listener, takes its events and settles them.

use std::convert::Infallible;
use std::fmt::Write;
use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::web::{Bytes, Data, Path, Payload, Query, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse, delete, post};
use futures_util::{StreamExt, stream};
use rookery_actors::model::cursor::Cursor;
use rookery_actors::model::event::write_cursor;
use rookery_actors::model::json;
use rookery_actors::model::listener::{Listener, Outcome};
use rookery_actors::model::refusal::Refusal;
use rookery_actors::model::time::Moment;
use rookery_actors::router::listeners::{Claim, ListenerError, Opened, Settlement, Signal, Terms};
use serde::Deserialize;
use serde_json::{Value, json};

use super::owner;
use crate::admin::keys::InWorkspace;
use crate::admin::{Operator, check_name};
use crate::context::App;
use crate::web::answers::BUDGET_BYTES;
use crate::web::frames::{self, frame};
use crate::web::problem::Problem;
use crate::web::{JSON, bearer, stall};

/// A client takes three missed ones for a dead connection.
pub const HEARTBEAT: Duration = Duration::from_secs(10);
/// The events of one `take`. As many receipts fit in one `settle`.
pub const PAGE_EVENTS: usize = 1000;
const REASON_CHARS: usize = 300;

pub fn routes(routes: &mut ServiceConfig) {
    routes.service((hold, take, settle, remove));
}

impl From<ListenerError> for Problem {
    fn from(error: ListenerError) -> Self {
        let status = match error {
            ListenerError::Refused(Refusal::Store(error)) => return error.into(),
            ListenerError::Gone => StatusCode::GONE,
            ListenerError::HeldByOther => StatusCode::CONFLICT,
            ListenerError::Refused(Refusal::Invalid(_) | Refusal::UnknownEvent(_)) => StatusCode::UNPROCESSABLE_ENTITY,
            ListenerError::Refused(Refusal::Exhausted { .. }) => StatusCode::TOO_MANY_REQUESTS,
            ListenerError::Refused(_) => StatusCode::FORBIDDEN,
        };
        Self::new(status, error.to_string())
    }
}

fn receipt(text: &str) -> Result<Cursor, Problem> {
    text.parse().map_err(|_| Problem::unprocessable(format!("{} is not one that `take` gave.", json::excerpt(text))))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HoldRequest {
    client: String,
    #[serde(default)]
    standby: bool,
    types: Option<Vec<String>>,
    arguments: Option<Value>,
    #[serde(default)]
    temporary: bool,
    cursor: Option<String>,
}

#[post("/self/listeners/{name}/hold")]
async fn hold(
    app: Data<App>,
    request: HttpRequest,
    name: Path<String>,
    place: Query<InWorkspace>,
    body: Payload,
) -> Result<HttpResponse, Problem> {
    let owner = owner(&app, &request, &place).await?;
    let HoldRequest { client, standby, types, arguments, temporary, cursor } = app.bodies.json(&request, body).await?;
    check_name(&name)?;
    let (arguments, cursor) = (arguments.unwrap_or(json!({})), cursor.as_deref().map(receipt).transpose()?);
    let terms = types.map(|types| Terms { types, arguments, is_temporary: temporary, cursor });
    let claim = Claim { name: name.into_inner(), client: crate::keys::hash_of(&client), is_standby: standby, terms };
    let (hold, Opened { listener, is_new, truncated }) = Box::pin(app.router.listeners.hold(&owner, claim)).await?;
    let types: Vec<_> = listener.interests.iter().map(|interest| &interest.name).collect();
    let first = frame(&json!({ "id": listener.id, "types": types, "new": is_new, "truncated": truncated }).to_string());

    // The hold itself notices a change of its login, but knows of no operator's key.
    let operator_key = listener.login.is_none().then(|| bearer(&request).to_owned());
    let rest = stream::unfold((hold, app, operator_key), async |(mut hold, app, operator_key)| {
        let signal = hold.next(HEARTBEAT).await?;
        if let Some(key) = &operator_key {
            Box::pin(Operator::find(&app, key)).await.ok()??;
        }
        let frame = if let Signal::Look = signal { "data: {}\n\n" } else { ": keep-alive\n\n" };
        Some((Bytes::from_static(frame.as_bytes()), (hold, app, operator_key)))
    });
    Ok(frames::head().streaming(stream::iter([first.into()]).chain(rest).map(Ok::<_, Infallible>)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TakeRequest {
    limit: Option<std::num::NonZeroUsize>,
    after: Option<String>,
    payloads: Option<bool>,
}

#[post("/self/listeners/{name}/take")]
async fn take(
    app: Data<App>,
    request: HttpRequest,
    name: Path<String>,
    place: Query<InWorkspace>,
    body: Payload,
) -> Result<HttpResponse, Problem> {
    let owner = owner(&app, &request, &place).await?;
    let TakeRequest { limit, after, payloads } = app.bodies.json(&request, body).await?;
    let limit = limit.map_or(PAGE_EVENTS, usize::from).min(PAGE_EVENTS);
    let taken = app.router.listeners.take(&owner, &name, after.as_deref().map(receipt).transpose()?, limit).await?;

    let (epochs, catalog) = (app.router.reader().log.epochs(), app.router.catalog());
    let mut answer = String::from(r#"{"events":["#);
    for (index, event) in taken.events.iter().enumerate() {
        let (place, comma) = (epochs.cursor(event.position), if index == 0 { "" } else { "," });
        let _ = write!(answer, r#"{comma}{{"receipt":"{place}","event":"#);
        event.write_open(&mut answer, if payloads == Some(false) { "null" } else { event.agent_data() });
        write_cursor(&mut answer, catalog.get(&event.name).is_ok_and(|kind| kind.replay).then_some(place));
        answer.push_str("}}");
    }
    let (through, has_more, truncated) = (epochs.cursor(taken.through), taken.has_more, taken.truncated);
    let _ = write!(answer, r#"],"through":"{through}","has_more":{has_more},"truncated":{truncated}"#);
    let retry_after = taken.retry_at.map(|at| at.since(Moment::now()).as_millis() as u64 + 1);
    let _ = write!(answer, r#","retry_after_ms":{}}}"#, json!(retry_after));

    let unread = Refusal::Exhausted { limit: "bytes of unread answers", max: BUDGET_BYTES as u64 };
    let room = app.answers.try_take(&owner.id, answer.len()).ok_or(ListenerError::from(unread))?;
    let mut response = HttpResponse::Ok().content_type(JSON).body(answer);
    response.extensions_mut().insert(room);
    Ok(stall::watch(&request, response, app.config.limits.idle_timeout))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SettleRequest {
    outcome: Outcome,
    #[serde(default)]
    receipts: Vec<String>,
    through: Option<String>,
    #[serde(default)]
    reason: String,
}

#[post("/self/listeners/{name}/settle")]
async fn settle(
    app: Data<App>,
    request: HttpRequest,
    name: Path<String>,
    place: Query<InWorkspace>,
    body: Payload,
) -> Result<HttpResponse, Problem> {
    let owner = owner(&app, &request, &place).await?;
    let SettleRequest { outcome, receipts, through, reason } = app.bodies.json(&request, body).await?;
    let settlement = Settlement {
        outcome,
        events: receipts.iter().map(|text| receipt(text)).collect::<Result<_, _>>()?,
        through: through.as_deref().map(receipt).transpose()?,
        reason: json::shorten(&reason, REASON_CHARS).into(),
    };
    app.router.listeners.settle(&owner, &name, settlement).await?;
    Ok(HttpResponse::NoContent().finish())
}

#[delete("/self/listeners/{name}")]
async fn remove(
    app: Data<App>,
    request: HttpRequest,
    name: Path<String>,
    place: Query<InWorkspace>,
) -> Result<HttpResponse, Problem> {
    app.router
        .listeners
        .remove(&Listener::id_of(&owner(&app, &request, &place).await?, &name), "Its client ended it.")
        .await?;
    Ok(HttpResponse::NoContent().finish())
}
