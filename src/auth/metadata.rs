//! How a client finds out where to sign in (RFC 9728 and RFC 8414).

use actix_web::http::header::{self, HeaderValue};
use actix_web::web::{Data, Path};
use actix_web::{HttpResponse, get, routes};
use serde_json::{Value, json};

use super::scopes;
use crate::context::App;
use crate::web::problem::Problem;

const RESOURCE_METADATA: &str = "/.well-known/oauth-protected-resource";

/// The `WWW-Authenticate` of a 401 from the endpoint at `path`.
pub fn challenge(app: &App, path: &str, had_token: bool) -> HeaderValue {
    let metadata =
        format!(r#"resource_metadata="{}{RESOURCE_METADATA}{}""#, app.public_url, path.trim_end_matches('/'));
    let parameters: Vec<_> = had_token
        .then_some(r#"error="invalid_token""#)
        .into_iter()
        .chain(app.config.auth.signs_in().then_some(&*metadata))
        .collect();
    format!("Bearer {}", parameters.join(", ")).trim().try_into().unwrap_or(HeaderValue::from_static("Bearer"))
}

/// The path that a `resource` parameter names: an endpoint's, or the empty one for all of them.
pub fn resource_path(app: &App, resource: &str) -> Option<String> {
    if resource.is_empty() {
        return Some(String::new());
    }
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
    Ok(public(&json!({
        "resource": format!("{}{}", app.public_url, endpoint.trim_end_matches('/')),
        "resource_name": "Rookery",
        "authorization_servers": [app.config.auth.jwt.as_ref().map_or(&app.public_url, |jwt| &jwt.issuer)],
        "scopes_supported": scopes(&app),
        "bearer_methods_supported": ["header"],
    })))
}

#[routes]
#[get("/.well-known/oauth-authorization-server")]
#[get("/.well-known/openid-configuration")]
pub async fn authorization_server(app: Data<App>) -> HttpResponse {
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
        "token_endpoint_auth_methods_supported": ["none"],
        "revocation_endpoint_auth_methods_supported": ["none"],
        "client_id_metadata_document_supported": true,
        "authorization_response_iss_parameter_supported": true,
    }))
}
