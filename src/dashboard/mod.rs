//! `/dashboard`: pages rendered on the server, and forms that call what the admin API calls.

mod access;
mod charts;
mod events;
mod listeners;
mod logos;
mod overview;
mod session;
mod webhooks;

use actix_web::http::{Method, StatusCode};
use actix_web::web::{self, Data, Payload, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse};
use askama::Template;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rookery_actors::model::subscription::Switch;

pub use self::charts::sample;
use crate::admin::{Operator, Paging};
use crate::context::App;
use crate::keys::KeyKind;
use crate::web::page;
use crate::web::page::Form;
use crate::web::problem::Problem;

const HOME: &str = "/dashboard";
const ROWS: usize = 50;
const SECTIONS: [(&str, &str); 9] = [
    ("", "Overview"),
    ("webhooks", "Webhooks"),
    ("listeners", "Listeners"),
    ("events", "Events"),
    ("sources", "Sources"),
    ("refusals", "Refusals"),
    ("catalog", "Catalog"),
    ("logins", "Logins"),
    ("source-keys", "Source keys"),
];

#[derive(Default)]
pub struct State {
    samples: charts::Samples,
    logos: logos::Logos,
}

pub fn routes(routes: &mut ServiceConfig) {
    routes.service(web::resource([HOME, "/dashboard/{rest:.*}"]).to(dashboard));
}

/// One request of an operator who is signed in.
struct Visit<'a> {
    app: &'a App,
    state: &'a State,
    operator: Operator,
    path: &'a str,
    section: &'a str,
    query: Form,
    /// Empty unless the request is a POST, whose token has then been checked.
    form: Form,
    csrf: String,
}

type Outcome = Result<HttpResponse, Problem>;

async fn dashboard(app: Data<App>, request: HttpRequest, payload: Payload) -> HttpResponse {
    serve(&app, &request, payload).await.unwrap_or_else(|problem| page::problem(&problem, Some(HOME)))
}

async fn serve(app: &App, request: &HttpRequest, payload: Payload) -> Outcome {
    let steps: Vec<_> = request
        .uri()
        .path()
        .split('/')
        .skip(2)
        .filter(|step| !step.is_empty())
        .map(|step| percent_decode_str(step).decode_utf8_lossy())
        .collect();
    let (steps, is_post): (Vec<_>, _) = (steps.iter().map(AsRef::as_ref).collect(), request.method() == Method::POST);
    let form = if is_post { Form::read(&app.open_bodies, request, payload).await? } else { Form::default() };
    if is_post && page::is_cross_site(&app.public_url, request) {
        return Err(Problem::forbidden("This form was sent from another site, so nothing was done."));
    } else if is_post && steps == ["sign-in"] {
        return session::sign_in(app, request, &form).await;
    }
    let Some((operator, csrf)) = session::find(app, request).await? else {
        return Ok(if is_post {
            session::form(HOME, "Your session has ended, so nothing was done.")
        } else {
            session::form(&request.uri().to_string(), "")
        });
    };
    if is_post && !bool::from(subtle::ConstantTimeEq::ct_eq(form.get("csrf").as_bytes(), csrf.as_bytes())) {
        return Err(Problem::forbidden(
            "This form is not from your session, so nothing was done. Load its page again.",
        ));
    }
    let visit = &Visit {
        app,
        state: crate::web::state(request),
        operator,
        path: request.uri().path(),
        section: steps.first().unwrap_or(&""),
        query: Form::new(request.query_string().as_bytes()),
        form,
        csrf,
    };
    match (is_post, &steps[..]) {
        (false, [] | ["sign-in"]) => overview::overview(visit).await,
        (false, ["refusals"]) => overview::refusals(visit).await,
        (false, ["sources"]) => overview::sources(visit, crate::web::state(request)).await,
        (false, ["catalog"]) => overview::catalog(visit),
        (false, ["webhooks"]) => webhooks::list(visit).await,
        (false, ["webhooks", "ended"]) => webhooks::ended(visit).await,
        (false, ["webhooks", id]) => webhooks::show(visit, id).await,
        (false, ["webhooks", id, "logo"]) => logos::logo(visit, id).await,
        (true, ["webhooks", id, action]) => webhooks::act(visit, id, action).await,
        (false, ["listeners"]) => listeners::list(visit).await,
        (false, ["listeners", id]) => listeners::show(visit, id).await,
        (true, ["listeners", id, action]) => listeners::act(visit, id, action).await,
        (false, ["events"]) => events::list(visit).await,
        (false, ["events", id]) => events::show(visit, id).await,
        (_, ["logins"]) => access::logins(visit, is_post).await,
        (true, ["logins", id, action]) => access::change_login(visit, id, action).await,
        (_, ["source-keys"]) => access::keys(visit, KeyKind::Source, is_post).await,
        (_, ["operator-keys"]) => access::keys(visit, KeyKind::Operator, is_post).await,
        (true, ["source-keys", id, "delete"]) => access::delete_key(visit, KeyKind::Source, id).await,
        (true, ["operator-keys", id, "delete"]) => access::delete_key(visit, KeyKind::Operator, id).await,
        (true, ["sign-out"]) => Ok(session::sign_out(app, request)),
        _ => Err(Problem::not_found("The dashboard has no such page.")),
    }
}

fn show(page: &impl Template) -> Outcome {
    Ok(page::render(StatusCode::OK, page, false))
}

/// Leads on to a page that then says what was done.
fn done(path: &str, what: &str, count: usize) -> Outcome {
    Ok(page::see_other(&format!("{HOME}/{path}?done={what}&count={count}")))
}

fn switch(action: &str) -> Switch {
    match action {
        "pause" => Switch::Pause,
        "skip" => Switch::SkipBacklog,
        _ => Switch::Resume,
    }
}

fn escape(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, const { &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.') })
}

impl Visit<'_> {
    fn paging(&self) -> Paging {
        Paging { limit: ROWS.try_into().ok(), cursor: self.query.given("cursor") }
    }

    /// This page with the same filters, further on.
    fn next(&self, cursor: &str) -> String {
        let filters = ["search", "workspace", "name", "login", "subject", "health"]
            .into_iter()
            .filter_map(|key| Some(format!("{key}={}&", escape(&self.query.given(key)?))));
        format!("{}?{}cursor={}", self.path, filters.collect::<String>(), escape(cursor))
    }

    fn is_filtered(&self) -> bool {
        ["search", "workspace", "name", "login", "subject", "health", "cursor"]
            .iter()
            .any(|key| self.query.given(key).is_some())
    }

    /// Only a word travels in the address, so that no link can make the page say something else.
    fn message(&self) -> Option<String> {
        let count: usize = self.query.get("count").parse().unwrap_or(0);
        Some(match self.query.get("done") {
            "delete" => "It is deleted.".into(),
            "revoke" => "The login is revoked, and delivery to it has stopped.".into(),
            "scopes" => "The scopes are saved and in force.".into(),
            "pins" => "The pins are saved and in force.".into(),
            "dialect" => "The dialect is saved. Each webhook takes it at its next renewal.".into(),
            "wakes" => "What wakes the login is saved and in force.".into(),
            "pause" => "It is paused, and its events wait.".into(),
            "resume" => "It goes on, with its backlog.".into(),
            "skip" => "It goes on with the events from now on.".into(),
            "test" => "A test event is on its way.".into(),
            "retry" => format!("Retries brought forward: {count}."),
            "redeliver" => format!("Events to be sent again: {count}."),
            _ => return None,
        })
    }

    fn sections(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        SECTIONS.into_iter().chain(self.operator.key.is_none().then_some(("operator-keys", "Operator keys")))
    }

    /// How far a time is from now, in its largest unit.
    fn relative(&self, time: &str) -> String {
        let seconds =
            time.parse::<jiff::Timestamp>().map_or(0, |time| time.duration_since(jiff::Timestamp::now()).as_secs());
        let (size, unit) = [(86_400, "d"), (3600, "h"), (60, "min")]
            .into_iter()
            .find(|(size, _)| seconds.abs() >= 2 * size)
            .unwrap_or((1, "s"));
        match seconds {
            0 => "now".into(),
            1.. => format!("in {} {unit}", seconds / size),
            _ => format!("{} {unit} ago", -seconds / size),
        }
    }

    fn tone(&self, status: &str) -> &'static str {
        match status {
            "active" | "healthy" | "listening" | "made" | "delivered" | "accepted" => "good",
            "failing" | "throttled" | "paused" | "retrying" | "suspended" | "held" | "declined" | "too_large" => "warn",
            "down" | "given_up" | "expired" | "stale" | "damaged" => "bad",
            _ => "soft",
        }
    }

    fn event_link(&self, event: &crate::admin::events::EventView) -> String {
        format!("{HOME}/events/{}?workspace={}&name={}", event.event_id, escape(&event.workspace), escape(&event.name))
    }
}
