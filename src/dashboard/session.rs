//! Signing in to the dashboard. The cookie holds the key sealed, so a session ends when its key does.

use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::{HttpRequest, HttpResponse};
use askama::Template;
use rookery_actors::model::time::Moment;
use serde::{Deserialize, Serialize};

use super::{HOME, Outcome};
use crate::admin::Operator;
use crate::auth::check_typed_key;
use crate::context::App;
use crate::web::page;
use crate::web::page::Form;
use crate::web::problem::Problem;

const COOKIE: &str = "rookery_session";
const LIFETIME: Duration = Duration::from_secs(12 * 3600);

#[derive(Serialize, Deserialize)]
struct Session {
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

/// The operator, and the token that their forms must carry.
pub async fn find(app: &App, request: &HttpRequest) -> Result<Option<(Operator, String)>, Problem> {
    let session = page::cookie(request, COOKIE).and_then(|cookie| app.sealer.redeem::<Session>(COOKIE, cookie));
    let Some(Session { key, csrf, .. }) = session.filter(|session| Moment::now() < session.expires_at) else {
        return Ok(None);
    };
    Ok(Operator::find(app, &key).await?.map(|operator| (operator, csrf)))
}

pub async fn sign_in(app: &App, request: &HttpRequest, posted: &Form) -> Outcome {
    let next = Some(posted.get("next"))
        .filter(|next| next.starts_with(HOME) && next.bytes().all(|byte| byte.is_ascii_graphic()))
        .unwrap_or(HOME);
    let key = posted.get("key").trim();
    if check_typed_key(app, request, async { Ok(Operator::find(app, key).await?) }).await?.is_none() {
        return Ok(form(next, "That is neither the admin key nor an operator key."));
    }
    let session =
        Session { key: key.into(), csrf: crate::secrets::random_token(), expires_at: Moment::now() + LIFETIME };
    Ok(page::set_cookie(
        &app.public_url,
        request,
        page::see_other(next),
        HOME,
        COOKIE,
        &app.sealer.ticket(COOKIE, &session),
    ))
}

pub fn sign_out(app: &App, request: &HttpRequest) -> HttpResponse {
    page::set_cookie(&app.public_url, request, page::see_other(HOME), HOME, COOKIE, "")
}
