//! Signing in to the dashboard. The cookie holds the key sealed, so a session ends when its key does.

use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse};
use askama::Template;
use rookery_actors::model::time::Moment;
use serde::{Deserialize, Serialize};

use super::forms::Receipt;
use super::visit::own_address;
use super::{HOME, Outcome};
use crate::admin::Operator;
use crate::auth::check_typed_key;
use crate::context::App;
use crate::keys::hash_of;
use crate::web::page;
use crate::web::page::Form;
use crate::web::problem::Problem;

const COOKIE: &str = "rookery_session";
const LIFETIME: Duration = Duration::from_secs(12 * 3600);

pub struct Session {
    pub operator: Operator,
    /// Its forms must carry this.
    pub csrf: String,
    pub expires_at: Moment,
}

#[derive(Serialize, Deserialize)]
struct Cookie {
    key: String,
    csrf: String,
    expires_at: Moment,
}

#[derive(Template)]
#[template(path = "dashboard/sign_in.html")]
struct SignIn<'a> {
    next: &'a str,
    error: &'a str,
}

pub fn form(next: &str, error: &str) -> HttpResponse {
    page::render(
        if error.is_empty() { StatusCode::OK } else { StatusCode::UNAUTHORIZED },
        &SignIn { next, error },
        false,
    )
}

pub async fn find(app: &App, request: &HttpRequest) -> Result<Option<Session>, Problem> {
    let cookie = page::cookie(request, COOKIE).and_then(|cookie| app.sealer.redeem::<Cookie>(COOKIE, cookie));
    let Some(Cookie { key, csrf, expires_at }) = cookie.filter(|cookie| Moment::now() < cookie.expires_at) else {
        return Ok(None);
    };
    let is_signed_out = app.router.directory().get::<Receipt>(&hash_of(&csrf)).await?.is_some();
    Ok(Operator::find(app, &key).await?.filter(|_| !is_signed_out).map(|operator| Session {
        operator,
        csrf,
        expires_at,
    }))
}

pub async fn sign_in(app: &App, request: &HttpRequest, posted: &Form) -> Outcome {
    let next = own_address(posted.get("next"));
    let key = posted.get("key").trim();
    if check_typed_key(app, request, async { Ok(Operator::find(app, key).await?) }).await?.is_none() {
        return Ok(form(next, "That is neither the admin key nor an operator key."));
    }
    let session =
        Cookie { key: key.into(), csrf: crate::secrets::random_token(), expires_at: Moment::now() + LIFETIME };
    Ok(page::set_cookie(
        &app.public_url,
        request,
        page::see_other(next),
        HOME,
        COOKIE,
        &app.sealer.ticket(COOKIE, &session),
    ))
}

/// A copy of the cookie is of no use afterwards.
pub async fn sign_out(app: &App, request: &HttpRequest, session: &Session) -> Outcome {
    app.router
        .directory()
        .put(&Receipt { id: hash_of(&session.csrf), expires_at: session.expires_at, sealed: None })
        .await?;
    Ok(page::set_cookie(&app.public_url, request, page::see_other(HOME), HOME, COOKIE, ""))
}
