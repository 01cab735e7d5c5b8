//! The token and revocation addresses, and OAuth's form of errors.

use actix_web::http::{StatusCode, header};
use actix_web::web::{Data, Payload};
use actix_web::{HttpMessage, HttpRequest, HttpResponse, ResponseError, options, post};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use percent_encoding::percent_decode_str;
use rookery_actors::model::time::Moment;
use rookery_actors::store::StoreError;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::metadata::resource_path;
use super::sessions::{self, ACCESS_PREFIX, Code, REFRESH_PREFIX, Session};
use crate::context::App;
use crate::keys::is_hash_of;
use crate::web::credential;
use crate::web::page::{Form, with_retry_after};
use crate::web::problem::Problem;

#[derive(Debug, thiserror::Error)]
#[error("{description}")]
pub struct OAuthError {
    status: StatusCode,
    error: &'static str,
    description: String,
}

impl OAuthError {
    pub fn new(error: &'static str, description: &str) -> Self {
        Self { status: StatusCode::BAD_REQUEST, error, description: description.into() }
    }
}

impl From<Problem> for OAuthError {
    fn from(problem: Problem) -> Self {
        let error = if matches!(problem.status, 429 | 503) { "temporarily_unavailable" } else { "invalid_request" };
        Self { status: problem.status_code(), error, description: problem.detail }
    }
}

impl From<StoreError> for OAuthError {
    fn from(error: StoreError) -> Self {
        Problem::from(error).into()
    }
}

impl ResponseError for OAuthError {
    fn error_response(&self) -> HttpResponse {
        let mut response = answer(self.status, &json!({ "error": self.error, "error_description": self.description }));
        if self.status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(header::WWW_AUTHENTICATE, header::HeaderValue::from_static(r#"Basic realm="Rookery""#));
        }
        with_retry_after(response)
    }
}

/// These addresses take no cookie, so any page may call them.
pub fn answer(status: StatusCode, body: &Value) -> HttpResponse {
    HttpResponse::build(status)
        .insert_header((header::CACHE_CONTROL, "no-store"))
        .insert_header((header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"))
        .json(body)
}

#[options("/{area:oauth|\\.well-known}/{rest:.*}")]
pub async fn preflight() -> HttpResponse {
    HttpResponse::NoContent()
        .insert_header((header::ACCESS_CONTROL_ALLOW_ORIGIN, "*"))
        // The wildcard does not cover `Authorization`.
        .insert_header((header::ACCESS_CONTROL_ALLOW_HEADERS, "*, Authorization"))
        .finish()
}

fn require(holds: bool, error: &'static str, description: &str) -> Result<(), OAuthError> {
    if holds { Ok(()) } else { Err(OAuthError::new(error, description)) }
}

/// The fields of a request to the token or revocation address. Some clients send them as JSON.
async fn fields(app: &App, request: &HttpRequest, payload: Payload) -> Result<Form, Problem> {
    if !request.content_type().eq_ignore_ascii_case("application/json") {
        return Form::read(&app.open_bodies, request, payload).await;
    }
    let members: Map<String, Value> = app.open_bodies.json(request, payload).await?;
    let repeated = members.iter().flat_map(|(name, value)| {
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        values.iter().filter_map(move |value| Some((name.clone(), value.as_str()?.into())))
    });
    Ok(repeated.collect())
}

/// The client's id and secret. Either can be in `Authorization: Basic`, whatever the client has registered.
fn credentials(request: &HttpRequest, form: &Form) -> (Vec<String>, String) {
    let basic = || {
        let pair = String::from_utf8(BASE64_STANDARD.decode(credential(request, "basic")).ok()?).ok()?;
        // An id can be a URL, and not every client escapes its colons.
        let (id, secret) = pair.rsplit_once(':')?;
        Some([id, secret].map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned()))
    };
    let [id, secret] = basic().unwrap_or_default();
    let ids = form.all("client_id").map(String::from).chain(Some(id).filter(|id| !id.is_empty()));
    (ids.collect(), form.given("client_secret").unwrap_or(secret))
}

/// A client without a secret need not give its id, which proves nothing.
fn require_client(request: &HttpRequest, form: &Form, id: &str, secret_hash: Option<&str>) -> Result<(), OAuthError> {
    let (ids, secret) = credentials(request, form);
    require(
        ids.iter().all(|given| given == id),
        "invalid_grant",
        "client_id is not that of the client that signed in.",
    )?;
    if secret_hash.is_some_and(|hash| !is_hash_of(hash, &secret)) {
        let error =
            OAuthError::new("invalid_client", "client_secret is missing, or is not the one that was registered.");
        return Err(OAuthError { status: StatusCode::UNAUTHORIZED, ..error });
    }
    Ok(())
}

fn require_resource(app: &App, form: &Form, resource: &str) -> Result<(), OAuthError> {
    let is_within =
        resource_path(app, form).is_some_and(|asked| asked.is_empty() || resource.is_empty() || asked == resource);
    require(is_within, "invalid_target", "resource is not the one that was authorized.")
}

#[post("/oauth/token")]
pub async fn exchange(app: Data<App>, request: HttpRequest, payload: Payload) -> Result<HttpResponse, OAuthError> {
    let form = fields(&app, &request, payload).await?;
    let spent = || OAuthError::new("invalid_grant", "It is wrong, expired, revoked or already used; sign in again.");
    let tokens = match form.get("grant_type") {
        "authorization_code" => {
            let code = app
                .sealer
                .redeem::<Code>("code", form.get("code"))
                .filter(|code| Moment::now() < code.expires_at)
                .ok_or_else(spent)?;
            require_client(&request, &form, &code.client_id, code.secret_hash.as_deref())?;
            require_resource(&app, &form, &code.resource)?;
            let is_same_uri = form
                .all("redirect_uri")
                .all(|uri| url::Url::parse(uri).is_ok_and(|uri| uri.as_str() == code.redirect_uri));
            require(is_same_uri, "invalid_grant", "redirect_uri is not the one of the authorization request.")?;
            let challenge = BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(form.get("code_verifier")));
            require(challenge == code.challenge, "invalid_grant", "code_verifier does not match the code_challenge.")?;
            Session::begin(&app, code).await?
        }
        "refresh_token" => {
            let (token, session) =
                sessions::open(&app, REFRESH_PREFIX, form.get("refresh_token")).await?.ok_or_else(spent)?;
            require_client(&request, &form, &session.client_id, session.secret_hash.as_deref())?;
            require_resource(&app, &form, &session.resource)?;
            Session::refresh(&app, &token).await?
        }
        _ => {
            return Err(OAuthError::new(
                "unsupported_grant_type",
                "Send a form with the grant_type authorization_code or refresh_token.",
            ));
        }
    };
    Ok(answer(StatusCode::OK, &tokens.ok_or_else(spent)?))
}

/// RFC 7009. An unknown token is no error.
#[post("/oauth/revoke")]
pub async fn revoke(app: Data<App>, request: HttpRequest, payload: Payload) -> Result<HttpResponse, OAuthError> {
    let form = fields(&app, &request, payload).await?;
    require(!form.get("token").is_empty(), "invalid_request", "Send a form with the token to revoke.")?;
    if let Some((_, session)) = sessions::open(&app, REFRESH_PREFIX, form.get("token")).await? {
        session.sign_out(&app).await?;
    } else if let Some((token, _)) = sessions::open(&app, ACCESS_PREFIX, form.get("token")).await? {
        Session::revoke_access(&app, &token).await?;
    }
    Ok(answer(StatusCode::OK, &json!({})))
}
