//! The authorization address: the page on which a person pastes a login key and chooses scopes.

use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::web::{Data, Payload};
use actix_web::{HttpRequest, HttpResponse, get, post};
use askama::Template;
use rookery_actors::model::scope::WEBHOOK_SCOPE;
use rookery_actors::model::time::Moment;
use serde::{Deserialize, Serialize};
use url::Url;

use super::sessions::Code;
use super::{check_typed_key, clients, known_scopes, login_of_key, metadata, scopes};
use crate::context::App;
use crate::keys::KeyKind;
use crate::web::page;
use crate::web::page::Form;
use crate::web::problem::Problem;

const COOKIE: &str = "rookery_consent";
const PAGE_LIFETIME: Duration = Duration::from_secs(30 * 60);
const CODE_LIFETIME: Duration = Duration::from_secs(5 * 60);

/// A checked request. It travels sealed in the form, so asking for the page stores nothing.
#[derive(Serialize, Deserialize)]
struct Asked {
    /// The code to give out, but for the login and the choice of scopes.
    code: Code,
    state: String,
    /// The cookie of the browser that was shown the page.
    browser: String,
}

#[derive(Template)]
#[template(path = "consent.html")]
struct Consent<'a> {
    client: &'a str,
    /// Where the client's metadata document is, which vouches for its name.
    publisher: Option<String>,
    destination: String,
    is_local: bool,
    /// Each with its meaning, and whether it is chosen.
    scopes: Vec<(&'a str, String, bool)>,
    ticket: &'a str,
    error: &'a str,
}

fn meaning(app: &App, scope: &str) -> String {
    let catalog = app.router.catalog();
    let names: Vec<_> =
        catalog.all_types().iter().filter(|kind| kind.scope == scope).map(|kind| kind.name.as_str()).collect();
    match (scope, &names[..]) {
        (WEBHOOK_SCOPE, _) => "Have events sent to it while you are away".into(),
        (_, []) => "Use this server's tools".into(),
        _ => format!("Read {}", rookery_actors::model::json::shorten(&names.join(", "), 200)),
    }
}

fn show(
    app: &App,
    asked: &Asked,
    ticket: &str,
    chosen: &[String],
    status: StatusCode,
    error: &str,
) -> Result<HttpResponse, Problem> {
    let (code, url) = (&asked.code, redirect_of(asked)?);
    let consent = Consent {
        client: &code.client.name,
        publisher: Url::parse(&code.client_id).ok().and_then(|url| url.host_str().map(Into::into)),
        destination: if url.origin().is_tuple() {
            url.authority().into()
        } else {
            format!("{}://{}", url.scheme(), url.authority())
        },
        is_local: url.scheme() != "https",
        scopes: code.scopes.iter().map(|scope| (scope.as_str(), meaning(app, scope), chosen.contains(scope))).collect(),
        ticket,
        error,
    };
    Ok(page::render(status, &consent, true))
}

fn redirect_of(asked: &Asked) -> Result<Url, Problem> {
    Url::parse(&asked.code.redirect_uri).map_err(|_| Problem::bad_request("The redirect URI is not a URL."))
}

fn send_back(app: &App, mut url: Url, state: &str, outcome: &[(&str, &str)]) -> HttpResponse {
    url.query_pairs_mut()
        .extend_pairs(outcome)
        .extend_pairs(Some(("state", state)).filter(|_| !state.is_empty()))
        .append_pair("iss", &app.public_url);
    page::see_other(url.as_str())
}

#[get("/oauth/authorize")]
pub async fn ask(app: Data<App>, request: HttpRequest) -> HttpResponse {
    try_ask(&app, &request).await.unwrap_or_else(|problem| page::problem(&problem, None))
}

async fn try_ask(app: &App, request: &HttpRequest) -> Result<HttpResponse, Problem> {
    let query = Form::new(request.query_string().as_bytes());
    let application = clients::find(app, request, query.get("client_id")).await?;
    let redirect = application
        .redirect(query.get("redirect_uri"))
        .ok_or_else(|| Problem::bad_request("The redirect URI is not one that this client has registered."))?;
    let refuse = |error, description| {
        Ok(send_back(
            app,
            redirect.clone(),
            query.get("state"),
            &[("error", error), ("error_description", description)],
        ))
    };
    if query.get("response_type") != "code" {
        return refuse("unsupported_response_type", "The only response_type is code.");
    }
    let challenge = query.get("code_challenge").trim_end_matches('=');
    if query.get("code_challenge_method") != "S256" || challenge.len() != 43 {
        return refuse("invalid_request", "PKCE is required: send code_challenge, with code_challenge_method S256.");
    }
    let Some(resource) = metadata::resource_path(app, &query) else {
        return refuse(
            "invalid_target",
            "The resource is not an MCP endpoint of this server; its address must begin with the router's public_url.",
        );
    };
    // Clients add scopes such as openid by habit. One that names none of ours is offered them all.
    let words = || query.all("scope").flat_map(str::split_whitespace);
    let is_named = |scope: &str| words().any(|word| word == scope || word.split(',').any(|part| part == scope));
    let named: Vec<_> = known_scopes(app).into_iter().filter(|scope| is_named(scope)).collect();
    let code = Code {
        session: String::new(),
        parent: String::new(),
        client_id: application.id,
        secret_hash: application.secret_hash,
        client: application.client,
        redirect_uri: redirect.into(),
        challenge: challenge.into(),
        resource,
        scopes: if named.is_empty() { scopes(app) } else { named },
        expires_at: Moment::now() + PAGE_LIFETIME,
    };
    let browser = page::cookie(request, COOKIE)
        .filter(|cookie| cookie.len() == 64)
        .map_or_else(crate::secrets::random_token, Into::into);
    let asked = Asked { code, state: query.get("state").into(), browser };
    let response = show(app, &asked, &app.sealer.ticket("consent", &asked), &asked.code.scopes, StatusCode::OK, "")?;
    Ok(page::set_cookie(&app.public_url, request, response, "/oauth", COOKIE, &asked.browser))
}

#[post("/oauth/authorize")]
pub async fn decide(app: Data<App>, request: HttpRequest, payload: Payload) -> HttpResponse {
    try_decide(&app, &request, payload).await.unwrap_or_else(|problem| page::problem(&problem, None))
}

async fn try_decide(app: &App, request: &HttpRequest, payload: Payload) -> Result<HttpResponse, Problem> {
    let form = Form::read(&app.open_bodies, request, payload).await?;
    let is_genuine = |asked: &Asked| {
        page::cookie(request, COOKIE) == Some(&asked.browser)
            && Moment::now() < asked.code.expires_at
            && !page::is_cross_site(&app.public_url, request)
    };
    let asked = app.sealer.redeem("consent", form.get("ticket")).filter(is_genuine);
    let asked = asked.ok_or_else(|| {
        Problem::forbidden(
            "This form has expired, or was not opened in this browser. Start the sign-in again from the client.",
        )
    })?;
    if !form.get("deny").is_empty() {
        return Ok(send_back(app, redirect_of(&asked)?, &asked.state, &[("error", "access_denied")]));
    }
    let chosen: Vec<_> =
        asked.code.scopes.iter().filter(|scope| form.all("scope").any(|chosen| chosen == *scope)).cloned().collect();
    let again = |status, error| show(app, &asked, form.get("ticket"), &chosen, status, error);
    let key = form.get("key").trim();
    let Some(parent) = check_typed_key(app, request, login_of_key(app, key)).await? else {
        let error = match KeyKind::Login.has_form_of(key) {
            true => "This key has been revoked, or is not from this server. Ask the operator for a new one.",
            false => "That is not a login key, or not all of one. It begins with rk_lgn_ and has 95 characters.",
        };
        return again(StatusCode::UNAUTHORIZED, error);
    };
    let scopes: Vec<_> = chosen.iter().filter(|scope| parent.holds(scope)).cloned().collect();
    // Where a client asks for more than webhooks, those alone are of no use to it.
    let reads = |scopes: &[String]| scopes.iter().any(|scope| scope != WEBHOOK_SCOPE);
    if scopes.is_empty() || (reads(&asked.code.scopes) && !reads(&scopes)) {
        return again(
            StatusCode::UNPROCESSABLE_ENTITY,
            "This key has none of the chosen scopes that read events. Choose others, or ask the operator to add them.",
        );
    }
    let redirect = redirect_of(&asked)?;
    let code = Code {
        session: crate::keys::new_id("ses"),
        parent: parent.id,
        scopes,
        expires_at: Moment::now() + CODE_LIFETIME,
        ..asked.code
    };
    Ok(send_back(app, redirect, &asked.state, &[("code", &app.sealer.ticket("code", &code))]))
}
