//! `POST /ingest`: takes events from sources, whole or not at all.

mod parse;

use std::fmt::Write;

use actix_web::web::{Data, Payload, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse, post};
use rookery_actors::event::Event;
use rookery_actors::router::Topic;

use self::parse::Intake;
use crate::app::App;
use crate::http::body;
use crate::http::problem::Problem;
use crate::keys::{Key, KeyKind, bearer};

#[derive(utoipa::OpenApi)]
#[openapi(paths(ingest))]
pub struct Api;

pub fn routes(routes: &mut ServiceConfig) {
    routes.service(ingest);
}

/// Store events and route them to subscribers
#[utoipa::path(
    tag = "ingest",
    security(("source" = [])),
    request_body(
        description = "One event, an array of events, or one event on each line. gzip is accepted.",
        content((parse::EventForm = "application/json"), (String = "application/x-ndjson")),
    ),
    responses((status = 202, description = "The events are on disk. `events` has each one's `eventId` and `status`, in request order.", body = Object)),
)]
#[post("/ingest")]
async fn ingest(app: Data<App>, request: HttpRequest, payload: Payload) -> Result<HttpResponse, Problem> {
    let Some(key) = Key::find(app.router.directory(), KeyKind::Source, bearer(&request)).await? else {
        let problem =
            Problem::unauthorized("Send a source key as `Authorization: Bearer KEY`; POST /api/source-keys makes one.");
        return Err(refused(&app, None, "an unknown key", problem));
    };
    let take = async {
        let body = app.bodies.read(&request, payload, app.config.limits.ingest_bytes).await?;
        let intake = Intake {
            catalog: app.router.catalog(),
            workspace: key.workspace.clone(),
            most: app.config.limits.ingest_events,
        };
        let (events, _guard) = app.bodies.parse(body, move |bytes| intake.parse(&body::text(bytes)?)).await?;
        store(&app, events).await
    };
    take.await.map_err(|problem| refused(&app, Some(&key.workspace), &format!("source key {}", key.name), problem))
}

async fn store(app: &App, events: Vec<Event>) -> Result<HttpResponse, Problem> {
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
    Ok(HttpResponse::Accepted().content_type(crate::http::JSON).body(answer))
}

/// Tells the operator of a refusal.
fn refused(app: &App, workspace: Option<&str>, who: &str, problem: Problem) -> Problem {
    let reason = match problem.status {
        401 | 403 => "not_allowed",
        413 => "too_large",
        429 | 503 => "unavailable",
        _ => "invalid",
    };
    app.refused_ingests.get_or_create(&[("reason", reason)]).inc();
    app.router.notice(Topic::RefusedIngest, workspace, who, &format!("{}: {}", problem.status, problem.detail));
    problem
}
