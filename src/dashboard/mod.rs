//! `/dashboard`: pages rendered on the server, and forms that call what the admin API calls.

mod catalog;
mod charts;
mod events;
mod forms;
mod keys;
mod listeners;
mod logins;
mod logos;
mod overview;
mod payload;
mod session;
mod visit;
mod webhooks;

use actix_web::http::Method;
use actix_web::web::{self, Data, Payload, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse};
use rookery_actors::store::StoreError;

pub use self::charts::sample;
use self::forms::Done;
pub use self::forms::sweep;
use self::visit::{Visit, escape};
use crate::context::App;
use crate::keys::KeyKind;
use crate::web::page;
use crate::web::page::Form;
use crate::web::problem::Problem;

const HOME: &str = "/dashboard";
const ROWS: usize = 50;

#[derive(Default)]
pub struct State {
    samples: charts::Samples,
    logos: logos::Logos,
}

pub fn routes(routes: &mut ServiceConfig) {
    routes.service(web::resource([HOME, "/dashboard/{rest:.*}"]).to(dashboard));
}

type Outcome = Result<HttpResponse, Problem>;

async fn dashboard(app: Data<App>, request: HttpRequest, payload: Payload) -> HttpResponse {
    let outcome =
        if request.method() == Method::POST { post(app, request, payload).await } else { get(&app, &request).await };
    outcome.unwrap_or_else(|problem| page::problem(&problem, Some(HOME)))
}

async fn get(app: &App, request: &HttpRequest) -> Outcome {
    let address = request.uri().path_and_query().map_or(HOME, |address| address.as_str());
    match session::find(app, request).await? {
        Some(session) => show(&Visit::new(app, request, session, address)).await,
        None => Ok(session::form(address, "")),
    }
}

async fn post(app: Data<App>, request: HttpRequest, payload: Payload) -> Outcome {
    let form = Form::read(&app.open_bodies, &request, payload).await?;
    if page::is_cross_site(&app.public_url, &request) {
        return Err(Problem::forbidden("This form was sent from another site, so nothing was done."));
    } else if request.path() == "/dashboard/sign-in" {
        return session::sign_in(&app, &request, &form).await;
    }
    // A double click drops the first request, and what that has begun has to be finished.
    let work = actix_web::rt::spawn(async move { submit(&app, &request, form).await });
    work.await.map_err(StoreError::failed)?
}

/// Carries a form out. One that has a mistake is shown again, on the page that it came from.
async fn submit(app: &App, request: &HttpRequest, form: Form) -> Outcome {
    let back = visit::own_address(form.get("back")).to_owned();
    let Some(session) = session::find(app, request).await? else {
        return Ok(session::form(&back, "Your session has ended, so nothing was done."));
    };
    forms::check_token(&session, &form)?;
    if request.path() == "/dashboard/sign-out" {
        return session::sign_out(app, request, &session).await;
    }
    let posted = Visit { form, ..Visit::new(app, request, session, request.path()) };
    match forms::once(&posted, act(&posted)).await {
        Ok(done) => {
            let address = done.address(&back);
            match done.key {
                None => Ok(page::see_other(&address)),
                new_key => show(&Visit { new_key, ..Visit::new(app, request, posted.session, &address) }).await,
            }
        }
        Err(problem) => {
            let list = format!("{HOME}/{}", posted.section());
            let again =
                Visit { form: posted.form, problem: Some(problem), ..Visit::new(app, request, posted.session, &back) };
            match show(&again).await {
                // What the page was about is gone.
                Err(_) => {
                    show(&Visit { problem: again.problem, ..Visit::new(app, request, again.session, &list) }).await
                }
                shown => shown,
            }
        }
    }
}

async fn show(v: &Visit<'_>) -> Outcome {
    match &v.steps()[..] {
        [] | ["sign-in"] => overview::overview(v).await,
        ["refusals"] => overview::refusals(v).await,
        ["sources"] => overview::sources(v).await,
        ["catalog"] => catalog::list(v),
        ["catalog", name] => catalog::compose(v, name).await,
        ["webhooks"] => webhooks::list(v).await,
        ["webhooks", "ended"] => webhooks::ended(v).await,
        ["webhooks", id] => webhooks::show(v, id).await,
        ["webhooks", id, "test"] => webhooks::compose(v, id).await,
        ["webhooks", id, "logo"] => logos::logo(v, id).await,
        ["listeners"] => listeners::list(v).await,
        ["listeners", id] => listeners::show(v, id).await,
        ["events"] => events::list(v).await,
        ["events", id] => events::show(v, id).await,
        ["logins"] => logins::list(v).await,
        ["logins", "new"] => logins::compose(v),
        ["logins", id] => logins::show(v, id).await,
        ["source-keys"] => keys::list(v, KeyKind::Source).await,
        ["operator-keys"] => keys::list(v, KeyKind::Operator).await,
        _ => Err(Problem::not_found("The dashboard has no such page.")),
    }
}

async fn act(v: &Visit<'_>) -> Result<Done, Problem> {
    match &v.steps()[..] {
        ["catalog", name] => catalog::send(v, name).await,
        ["webhooks", id, action] => webhooks::act(v, id, action).await,
        ["listeners", id, action] => listeners::act(v, id, action).await,
        ["logins"] => logins::create(v).await,
        ["logins", id, "save"] => logins::save(v, id).await,
        ["logins", id, "revoke"] => logins::revoke(v, id).await,
        ["source-keys"] => keys::create(v, KeyKind::Source).await,
        ["operator-keys"] => keys::create(v, KeyKind::Operator).await,
        ["source-keys", id, "delete"] => keys::delete(v, KeyKind::Source, id).await,
        ["operator-keys", id, "delete"] => keys::delete(v, KeyKind::Operator, id).await,
        _ => Err(Problem::not_found("The dashboard has no such form.")),
    }
}
