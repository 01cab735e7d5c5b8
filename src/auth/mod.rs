//! Who is behind an MCP request: a login key, a token of the built-in OAuth server, or one of an external issuer.

mod clients;
mod consent;
mod jwt;
mod metadata;
mod sessions;
mod throttle;
mod token;

use std::time::Duration;

use actix_web::HttpRequest;
use actix_web::web::{Data, ServiceConfig};
use rookery_actors::model::error::Chain;
use rookery_actors::model::login::Login;
use rookery_actors::model::scope::{HEALTH_SCOPE, WEBHOOK_SCOPE};

pub use self::jwt::Revocation;
pub use self::metadata::{advertised_scopes, challenge, scope_challenge};
pub use self::throttle::check_typed_key;
use crate::context::App;
use crate::keys::{Key, KeyKind};
use crate::web::problem::Problem;
use crate::web::{bearer, state};

#[derive(Default)]
pub struct State {
    wrong_keys: throttle::WrongKeys,
    documents: clients::Documents,
    issuer_keys: jwt::IssuerKeys,
}

pub fn routes(routes: &mut ServiceConfig, app: &App) {
    if app.config.auth.signs_in() {
        routes.service((metadata::protected_resource, token::preflight));
    }
    if app.config.auth.is_built_in() {
        routes.service((
            metadata::authorization_server,
            clients::register,
            consent::ask,
            consent::decide,
            token::exchange,
            token::revoke,
        ));
    }
}

/// Every scope that means something here.
pub fn known_scopes(app: &App) -> Vec<String> {
    [scopes(app), vec![HEALTH_SCOPE.into()]].concat()
}

/// Those that a client is offered without naming them.
pub fn scopes(app: &App) -> Vec<String> {
    let (catalog, mut seen) = (app.router.catalog(), std::collections::HashSet::new());
    let of_upstreams = app.config.endpoints.iter().flat_map(|endpoint| &endpoint.upstream_scopes).map(String::as_str);
    catalog
        .types()
        .iter()
        .map(|kind| kind.scope.as_str())
        .chain([WEBHOOK_SCOPE])
        .chain(of_upstreams)
        .filter(|scope| seen.insert(*scope))
        .map(String::from)
        .collect()
}

pub async fn login_of_key(app: &App, key: &str) -> Result<Option<Login>, Problem> {
    let directory = app.router.directory();
    let Some(key) = Key::find(directory, KeyKind::Login, key).await? else { return Ok(None) };
    Ok(directory.login(&key.id).await?)
}

/// The login of a request to the endpoint at `path`, with no more scopes than its token has.
pub async fn authenticate(app: &App, request: &HttpRequest, path: &str) -> Result<Login, Problem> {
    let (token, auth) = (bearer(request), &app.config.auth);
    let login = match &auth.jwt {
        None if auth.is_built_in() && token.starts_with(sessions::ACCESS_PREFIX) => {
            sessions::login_of(app, token, path).await?
        }
        Some(settings) if token.contains('.') => {
            Some(jwt::login_of(app, &state::<State>(request).issuer_keys, settings, token).await?)
        }
        _ => login_of_key(app, token).await?,
    };
    login.ok_or_else(|| {
        Problem::unauthorized(match token {
            "" => "Sign in, or send a login key as `Authorization: Bearer KEY`.",
            _ => "The token is wrong, expired or revoked; sign in again, or send a login key.",
        })
    })
}

/// Removes what has expired, for as long as the router runs.
pub async fn sweep(app: Data<App>) {
    loop {
        if let Err(error) = sessions::sweep(app.router.directory()).await {
            tracing::debug!(error = %Chain(&error), "expired sessions stay until the next sweep");
        }
        tokio::time::sleep(Duration::from_secs(3600)).await;
    }
}
