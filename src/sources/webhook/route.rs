//! `/ingest/{source}`: where a provider sends its webhooks.

use std::sync::Arc;

use actix_web::http::{Method, StatusCode, header};
use actix_web::web::{Data, Path, Payload, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse, get, post};
use rookery_actors::model::json::{self, excerpt};
use rookery_actors::model::time::Moment;
use rookery_actors::router::Topic;

use super::read::{Ignored, Taken};
use super::{Provider, Request};
use crate::config::source::Covered;
use crate::context::App;
use crate::sources::batch::{Batch, store};
use crate::sources::{State, draft};
use crate::web::JSON;
use crate::web::problem::Problem;

#[derive(utoipa::OpenApi)]
#[openapi(paths(ingest_from_provider, answer_provider))]
pub struct Api;

pub fn routes(routes: &mut ServiceConfig) {
    routes.service(ingest_from_provider).service(answer_provider);
}

/// Take a provider's own webhook, as configured under `[[sources]]`
#[utoipa::path(
    tag = "ingest",
    security(()),
    request_body = Object,
    responses((
        status = 200,
        description = "The events are on disk, and `ignored` names a type that the catalog lacks. A source with an `answer` gives that.",
        body = Object,
    )),
)]
#[post("/ingest/{source}")]
async fn ingest_from_provider(
    app: Data<App>,
    state: Data<State>,
    source: Path<String>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, Problem> {
    serve(&app, &state, &source, &request, payload).await
}

/// Answer a provider's handshake, or take a webhook whose fields are in its signed URL
#[utoipa::path(tag = "ingest", security(()), responses((status = 200, description = "What the provider asks for.")))]
#[get("/ingest/{source}")]
async fn answer_provider(
    app: Data<App>,
    state: Data<State>,
    source: Path<String>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, Problem> {
    serve(&app, &state, &source, &request, payload).await
}

async fn serve(
    app: &App,
    state: &State,
    name: &str,
    request: &HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, Problem> {
    let Some(provider) = state.in_force.borrow().providers.get(name).cloned() else {
        let problem = Problem::not_found(format!("There is no source {}; add it under [[sources]].", excerpt(name)));
        return Err(state.refused(app, None, "an unknown source", problem));
    };
    let visit = Visit { app, state, provider: &provider };
    let outcome = visit.answer(request, payload).await;
    // Anybody's browser can send a GET, and that is no failure of the source.
    if outcome.is_ok() || request.method() == Method::POST {
        app.router.sources.update(name, |status| {
            status.last_look = Some(Moment::now());
            status.failures = if outcome.is_ok() { 0 } else { status.failures.saturating_add(1) };
            outcome.as_ref().err().into_iter().for_each(|problem| status.note_error(&problem.detail));
        });
    }
    outcome.map_err(|problem| state.refused(app, provider.workspace(), &visit.who(), problem))
}

struct Visit<'a> {
    app: &'a App,
    state: &'a State,
    provider: &'a Arc<Provider>,
}

impl Visit<'_> {
    fn who(&self) -> String {
        format!("source {}", self.provider.source.name)
    }

    async fn answer(&self, http: &HttpRequest, payload: Payload) -> Result<HttpResponse, Problem> {
        let (app, source) = (self.app, &self.provider.source);
        let query = http.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
        let request = Request {
            headers: http.headers().clone(),
            url: format!("{}{}{query}", app.public_url, http.path()),
            is_get: http.method() != Method::POST,
            at: Moment::now(),
        };
        if request.is_get {
            if let Some(echo) = self.provider.shake_hands(&request)? {
                let as_text = (header::X_CONTENT_TYPE_OPTIONS, "nosniff");
                return Ok(HttpResponse::Ok()
                    .content_type("text/plain; charset=utf-8")
                    .insert_header(as_text)
                    .body(echo));
            } else if !source.signs(&Covered::Url) || !source.signs(&Covered::Form) {
                return Err(Problem::new(StatusCode::METHOD_NOT_ALLOWED, "This source takes only POST."));
            }
        }
        self.provider.verifier().admit(&request.headers)?;
        let body = app.open_bodies.read(http, payload, app.config.limits.ingest_bytes).await?;
        let (provider, batch) = (self.provider.clone(), Batch::new(app));
        let (taken, _guard) = app.open_bodies.parse(body, move |bytes| provider.take(&request, bytes, batch)).await?;
        self.report(&taken);

        let has_events = !taken.events.is_empty();
        let stored = store(app, taken.events).await?;
        if has_events {
            app.router.sources.update(&source.name, |status| status.last_event = Some(Moment::now()));
        }
        Ok(match (taken.answer, taken.ignored.first()) {
            (Some(answer), _) => HttpResponse::build(StatusCode::from_u16(answer.status).unwrap_or_default())
                .content_type(answer.content_type)
                .body(answer.body),
            // Some providers count every status but 200 as a failure.
            (None, None) => HttpResponse::Ok().content_type(JSON).body(stored),
            (None, Some(ignored)) => HttpResponse::Ok().content_type(JSON).body(json::with_member(
                &stored,
                "ignored",
                &json::quote(&ignored.name),
            )),
        })
    }

    /// Tells the operator of what has made no event.
    fn report(&self, taken: &Taken) {
        let (notices, name) = (&self.app.router.notices, &self.provider.source.name);
        let count = taken.ignored_count + u64::from(taken.is_unread);
        if count > 0 {
            self.state.ignored_events.get_or_create(&[("source", name.clone())]).inc_by(count);
        }
        if taken.is_unread {
            let detail = "A well-signed request held nothing that the source's rules take.";
            notices.add(Topic::IgnoredType, self.provider.workspace(), &self.who(), detail);
        }
        for Ignored { name: kind, workspace, sample } in &taken.ignored {
            let workspace = workspace.as_deref();
            if self.app.router.catalog().get(kind).is_ok() {
                let detail = format!("{} is derived or one of Rookery's own, so only Rookery makes it.", excerpt(kind));
                notices.add(Topic::IgnoredType, workspace, &self.who(), &detail);
            } else {
                let detail =
                    format!("{} is not in the catalog; `rookery events draft` writes its block.", excerpt(kind));
                notices.add_with(Topic::IgnoredType, workspace, (&self.who(), None), &detail, || {
                    draft::of(kind, name, sample)
                });
            }
        }
    }
}
