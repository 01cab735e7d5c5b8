//! How a client finds out where to sign in (RFC 9728 and RFC 8414).

use std::collections::BTreeSet;

use actix_web::http::header::{self, HeaderValue};
use actix_web::web::{Data, Path};
use actix_web::{HttpResponse, get, routes};
use rookery_actors::model::login::Login;
use serde_json::{Value, json};

use super::clients::SECRET_METHODS;
use super::scopes;
use crate::config::Jwt;
use crate::context::App;
use crate::web::page::Form;
use crate::web::problem::Problem;

const RESOURCE_METADATA: &str = "/.well-known/oauth-protected-resource";
/// Proxies refuse an answer whose headers pass 4 KiB. A client that is told no scopes reads them in the metadata.
const CHALLENGE_SCOPE_BYTES: usize = 3000;

/// The scopes that clients are told to ask for.
pub fn advertised_scopes(app: &App) -> Vec<String> {
    match &app.config.auth.jwt {
        Some(Jwt { advertised_scopes: Some(advertised), .. }) => advertised.clone(),
        // The issuer knows none of ours, and may refuse a sign-in that names one.
        Some(jwt) if !jwt.default_scopes.is_empty() => Vec::new(),
        _ => scopes(app),
    }
}

/// The `WWW-Authenticate` of a 401 from the endpoint at `path`.
pub fn challenge(app: &App, path: &str, had_token: bool) -> HeaderValue {
    bearer_challenge(app, path, had_token.then_some("invalid_token"), &advertised_scopes(app))
}

/// The `WWW-Authenticate` of a 403 that has a client sign in again for more scopes, if that could give it them.
/// It also names those that the token has, since some clients ask for exactly what it names.
pub async fn scope_challenge(app: &App, path: &str, login: &Login, missing: &[String]) -> Option<HeaderValue> {
    let (mut advertised, ours) = (advertised_scopes(app), scopes(app));
    let can_gain = match &login.parent {
        Some(parent) => {
            let parent = app.router.directory().login(parent).await.ok()??;
            missing.iter().any(|scope| parent.holds(scope))
        }
        None => login.subject.is_some(),
    };
    if !can_gain || !missing.iter().all(|scope| advertised.contains(scope)) {
        return None;
    }
    advertised.retain(|scope| login.holds(scope) || missing.contains(scope) || !ours.contains(scope));
    Some(bearer_challenge(app, path, Some("insufficient_scope"), &advertised))
}

fn bearer_challenge(app: &App, path: &str, error: Option<&str>, scopes: &[String]) -> HeaderValue {
    let mut parameters = Vec::from_iter(error.map(|error| format!(r#"error="{error}""#)));
    if app.config.auth.signs_in() {
        let path = path.trim_end_matches('/');
        parameters.push(format!(r#"resource_metadata="{}{RESOURCE_METADATA}{path}""#, app.public_url));
        let scopes = Some(scopes.join(" ")).filter(|scopes| (1..=CHALLENGE_SCOPE_BYTES).contains(&scopes.len()));
        parameters.extend(scopes.map(|scopes| format!(r#"scope="{scopes}""#)));
    }
    format!("Bearer {}", parameters.join(", ")).trim().try_into().unwrap_or(HeaderValue::from_static("Bearer"))
}

/// The path that a request's `resource` parameters name: one endpoint's, or the empty one for all of them.
pub fn resource_path(app: &App, form: &Form) -> Option<String> {
    let mut paths = form.all("resource").map(|resource| path_of(app, resource)).collect::<Option<BTreeSet<_>>>()?;
    paths.remove("");
    (paths.len() < 2).then(|| paths.pop_first().unwrap_or_default())
}

fn path_of(app: &App, resource: &str) -> Option<String> {
    let url = url::Url::parse(resource)
        .ok()
        .filter(|url| url.origin().ascii_serialization() == app.public_url && url.fragment().is_none())?;
    let path = url.path().trim_end_matches('/');
    (path.is_empty() || app.config.endpoints.iter().any(|endpoint| endpoint.path.trim_end_matches('/') == path))
        .then(|| path.into())
}

fn public(document: &Value) -> HttpResponse {
    HttpResponse::Ok().insert_header((header::ACCESS_CONTROL_ALLOW_ORIGIN, "*")).json(document)
}

#[get("/.well-known/oauth-protected-resource{path:.*}")]
pub async fn protected_resource(app: Data<App>, path: Path<String>) -> Result<HttpResponse, Problem> {
    let (path, mut paths) = (
        path.trim_end_matches('/'),
        app.config.endpoints.iter().filter(|endpoint| endpoint.login).map(|endpoint| endpoint.path.as_str()),
    );
    let endpoint = paths
        .clone()
        .find(|endpoint| endpoint.trim_end_matches('/') == path)
        .or_else(|| paths.next().filter(|_| path.is_empty()));
    let endpoint = endpoint.ok_or_else(|| Problem::not_found("No endpoint at this path needs a login."))?;
    let mut document = json!({
        "resource": format!("{}{}", app.public_url, endpoint.trim_end_matches('/')),
        "resource_name": "Rookery",
        "authorization_servers": [app.config.auth.jwt.as_ref().map_or(&app.public_url, |jwt| &jwt.issuer)],
        "bearer_methods_supported": ["header"],
    });
    if let scopes @ [_, ..] = &advertised_scopes(&app)[..] {
        document["scopes_supported"] = json!(scopes);
    }
    Ok(public(&document))
}

#[routes]
#[get("/.well-known/oauth-authorization-server")]
#[get("/.well-known/openid-configuration")]
pub async fn authorization_server(app: Data<App>) -> HttpResponse {
    let methods = Vec::from_iter(["none"].into_iter().chain(SECRET_METHODS));
    let route = |name| format!("{}/oauth/{name}", app.public_url);
    public(&json!({
        "issuer": app.public_url,
        "authorization_endpoint": route("authorize"),
        "token_endpoint": route("token"),
        "registration_endpoint": route("register"),
        "revocation_endpoint": route("revoke"),
        "scopes_supported": scopes(&app),
        "response_types_supported": ["code"],
        "response_modes_supported": ["query"],
        "grant_types_supported": ["authorization_code", "refresh_token"],
        "code_challenge_methods_supported": ["S256"],
        "token_endpoint_auth_methods_supported": methods,
        "revocation_endpoint_auth_methods_supported": methods,
        "client_id_metadata_document_supported": true,
        "authorization_response_iss_parameter_supported": true,
    }))
}
