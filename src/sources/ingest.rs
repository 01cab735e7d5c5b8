//! `POST /ingest`: takes events from programs that have a source key.

use actix_web::http::header::{CACHE_CONTROL, HeaderValue};
use actix_web::web::{Data, Payload, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse, options, post};

use super::batch::{Batch, store};
use super::parse::{self, Access, Intake};
use super::{State, cloud_events};
use crate::context::App;
use crate::keys::{Key, KeyKind};
use crate::web::problem::Problem;
use crate::web::{JSON, bearer, body};

#[derive(utoipa::OpenApi)]
#[openapi(paths(ingest, consent))]
pub struct Api;

pub fn routes(routes: &mut ServiceConfig) {
    routes.service(ingest).service(consent);
}

/// Store events and route them to subscribers
#[utoipa::path(
    tag = "ingest",
    security(("source" = [])),
    request_body(
        description = "One event, an array of events, one event on each line, or CloudEvents 1.0. gzip is accepted.",
        content((parse::EventForm = "application/json"), (String = "application/x-ndjson")),
    ),
    responses((status = 202, description = "The events are on disk. `events` has each one's `eventId` and `status`, in request order.", body = Object)),
)]
#[post("/ingest")]
async fn ingest(
    app: Data<App>,
    state: Data<State>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, Problem> {
    // CloudEvents senders that cannot set a header put the key here.
    let in_query =
        url::form_urlencoded::parse(request.query_string().as_bytes()).find(|(name, _)| name == "access_token");
    let given = in_query.as_ref().filter(|_| bearer(&request).is_empty()).map_or(bearer(&request), |(_, key)| key);
    let Some(key) = Key::find(app.router.directory(), KeyKind::Source, given).await? else {
        let problem =
            Problem::unauthorized("Send a source key as `Authorization: Bearer KEY`; POST /api/source-keys makes one.");
        return Err(state.refused(&app, None, "an unknown key", problem));
    };
    let mut answer = take(&app, &request, payload, Access::of_key(&key.workspace))
        .await
        .map_err(|problem| state.refused(&app, Some(&key.workspace), &format!("source key {}", key.name), problem))?;
    if in_query.is_some() {
        answer.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("private"));
    }
    Ok(answer)
}

/// Consent to a CloudEvents sender's deliveries
#[utoipa::path(tag = "ingest", security(()), responses((status = 200, description = "`WebHook-Allowed-Origin` repeats `WebHook-Request-Origin`.")))]
#[options("/ingest")]
async fn consent(request: HttpRequest) -> HttpResponse {
    cloud_events::consent(&request)
}

/// Stores the events of a request whose sender is known.
pub async fn take(app: &App, request: &HttpRequest, payload: Payload, access: Access) -> Result<HttpResponse, Problem> {
    let attributes = cloud_events::binary_attributes(request.headers())?;
    let body = app.bodies.read(request, payload, app.config.limits.ingest_bytes).await?;
    let intake = Intake::new(Batch::new(app), access);
    let parse = move |bytes: &[u8]| match (attributes, body::text(bytes)?) {
        (Some(attributes), text) => intake.parse_binary(&attributes, &text),
        (None, text) => intake.parse(&text),
    };
    let (events, _guard) = app.bodies.parse(body, parse).await?;
    Ok(HttpResponse::Accepted().content_type(JSON).body(store(app, events).await?))
}
