//! `POST /ingest` and `POST /ingest/{source}`: takes events from sources, whole or not at all.

use std::fmt::Write;

use actix_web::web::{Data, Path, Payload, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse, post};
use rookery_actors::model::event::Event;
use rookery_actors::model::json::excerpt;
use rookery_actors::model::time::Moment;
use rookery_actors::router::Topic;

use super::State;
use super::parse::{self, Intake};
use super::provider::Taken;
use crate::config::DEFAULT_WORKSPACE;
use crate::context::App;
use crate::keys::{Key, KeyKind};
use crate::web::problem::Problem;
use crate::web::{JSON, bearer, body};

#[derive(utoipa::OpenApi)]
#[openapi(paths(ingest, ingest_from_provider))]
pub struct Api;

pub fn routes(routes: &mut ServiceConfig) {
    routes.service(ingest).service(ingest_from_provider);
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
    let Some(key) = Key::find(app.router.directory(), KeyKind::Source, bearer(&request)).await? else {
        let problem =
            Problem::unauthorized("Send a source key as `Authorization: Bearer KEY`; POST /api/source-keys makes one.");
        return Err(refused(&app, &state, None, "an unknown key", problem));
    };
    take(&app, &request, payload, &key.workspace)
        .await
        .map_err(|problem| refused(&app, &state, Some(&key.workspace), &format!("source key {}", key.name), problem))
}

/// Stores the events of a request whose sender may write to `workspace`.
pub async fn take(
    app: &App,
    request: &HttpRequest,
    payload: Payload,
    workspace: &str,
) -> Result<HttpResponse, Problem> {
    let body = app.bodies.read(request, payload, app.config.limits.ingest_bytes).await?;
    let intake =
        Intake { catalog: app.router.catalog(), workspace: workspace.into(), most: app.config.limits.ingest_events };
    let attributes = parse::binary_cloud_event(request.headers());
    let parse = move |bytes: &[u8]| match (attributes, body::text(bytes)?) {
        (Some(attributes), text) => intake.parse_binary(&attributes, &text),
        (None, text) => intake.parse(&text),
    };
    let (events, _guard) = app.bodies.parse(body, parse).await?;
    Ok(HttpResponse::Accepted().content_type(JSON).body(store(app, events).await?))
}

/// Take a provider's own webhook, as configured under `[[sources]]`
#[utoipa::path(
    tag = "ingest",
    security(()),
    request_body = Object,
    responses((status = 200, description = "The event is on disk, or `ignored` names a type that the catalog lacks.", body = Object)),
)]
#[post("/ingest/{source}")]
async fn ingest_from_provider(
    app: Data<App>,
    state: Data<State>,
    source: Path<String>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, Problem> {
    let Some(provider) = state.providers.get(&*source) else {
        return Err(refused(
            &app,
            &state,
            None,
            "an unknown source",
            Problem::not_found(format!("There is no source {}; add it under [[sources]].", excerpt(&source))),
        ));
    };
    let workspace = provider
        .source
        .workspace_field
        .all()
        .is_empty()
        .then(|| provider.source.workspace.as_deref().unwrap_or(DEFAULT_WORKSPACE));
    let who = || format!("source {source}");
    let take = async {
        provider.signature_items(request.headers()).map(drop)?;
        let body = app.open_bodies.read(&request, payload, app.config.limits.ingest_bytes).await?;
        let (provider, headers, catalog) = (provider.clone(), request.headers().clone(), app.router.catalog());
        let (taken, _guard) =
            app.open_bodies.parse(body, move |bytes| provider.take(&headers, bytes, &catalog, Moment::now())).await?;
        match taken {
            Taken::Event(event) => store(&app, vec![*event]).await,
            Taken::Echo(answer) => Ok(answer),
            Taken::Ignored(name) => {
                state.ignored_events.get_or_create(&[("source", source.clone())]).inc();
                app.router.notices.add(
                    Topic::IgnoredType,
                    workspace,
                    &who(),
                    &format!("{} is not in the catalog; add it under [[events]] to offer it.", excerpt(&name)),
                );
                Ok(serde_json::json!({ "events": [], "ignored": name }).to_string())
            }
        }
    };
    // Linear counts every status but 200 as a failure.
    take.await
        .map(|answer| HttpResponse::Ok().content_type(JSON).body(answer))
        .map_err(|problem| refused(&app, &state, workspace, &who(), problem))
}

/// Returns the answer's body.
async fn store(app: &App, events: Vec<Event>) -> Result<String, Problem> {
    let stored = app.router.publish(events).await?;
    let mut answer = String::with_capacity(16 + 80 * stored.len());
    answer.push_str(r#"{"events":["#);
    for (index, (id, acceptance)) in stored.iter().enumerate() {
        let _ = write!(
            answer,
            r#"{}{{"eventId":"{id}","status":"{}"}}"#,
            if index == 0 { "" } else { "," },
            acceptance.name()
        );
    }
    answer.push_str("]}");
    Ok(answer)
}

/// Tells the operator of a refusal.
fn refused(app: &App, state: &State, workspace: Option<&str>, who: &str, problem: Problem) -> Problem {
    let reason = match problem.status {
        401 | 403 => "not_allowed",
        413 => "too_large",
        429 | 503 => "unavailable",
        _ => "invalid",
    };
    state.refused_ingests.get_or_create(&[("reason", reason)]).inc();
    app.router.notices.add(Topic::RefusedIngest, workspace, who, &format!("{}: {}", problem.status, problem.detail));
    problem
}
