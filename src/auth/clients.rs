//! OAuth clients: known by a metadata document at their id, or by dynamic registration (RFC 7591).

use std::time::{Duration, Instant};

use actix_web::http::StatusCode;
use actix_web::web::{Data, Payload};
use actix_web::{HttpRequest, HttpResponse, post};
use quick_cache::sync::Cache;
use rookery_actors::model::login::Client;
use rookery_actors::model::time::Moment;
use rookery_actors::model::url::CallbackUrl;
use rookery_actors::store::{Directory, Record, StoreResult};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use super::throttle;
use super::token::{OAuthError, answer};
use crate::config::is_loopback;
use crate::context::App;
use crate::web::problem::Problem;
use crate::web::state;

pub const SECRET_METHODS: [&str; 2] = ["client_secret_post", "client_secret_basic"];
const PER_MINUTE: u64 = 30;
/// Registered clients through which nobody has signed in yet. The oldest makes room for the next.
const UNUSED_CLIENTS: usize = 2000;
/// All of one client's redirect URIs, and each.
const URIS_BYTES: usize = 12 * 1024;
const URI_BYTES: usize = 1024;
const DOCUMENT_BYTES: usize = 16 * 1024;
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(5);
const DOCUMENT_KEPT: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
pub struct Application {
    pub id: String,
    pub client: Client,
    redirect_uris: Vec<String>,
    #[serde(default)]
    pub secret_hash: Option<String>,
    is_used: bool,
}

impl Record for Application {
    const KIND: &str = "client";

    fn id(&self) -> &str {
        &self.id
    }

    fn tags(&self) -> Vec<String> {
        if self.is_used { Vec::new() } else { vec!["unused".into()] }
    }
}

/// HTTPS, plain HTTP on this machine, or an application's own scheme; never one that a browser would run or read.
fn redirect_uri(text: &str) -> Option<Url> {
    let url = Url::parse(text)
        .ok()
        .filter(|url| text.len() <= URI_BYTES && url.fragment().is_none() && url.username().is_empty())?;
    match url.scheme() {
        "http" => is_loopback(&url).then_some(url),
        "javascript" | "vbscript" | "data" | "blob" | "file" | "about" | "ftp" | "ws" | "wss" => None,
        _ => Some(url),
    }
}

impl Application {
    /// A redirect URI that cannot be used is left out, since the client may never ask for it.
    fn new(id: String, metadata: &Value) -> Result<Self, String> {
        let given = &metadata["redirect_uris"];
        let given =
            given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice).iter().filter_map(Value::as_str);
        let redirect_uris: Vec<_> = given.filter(|uri| redirect_uri(uri).is_some()).map(String::from).collect();
        if !(1..=URIS_BYTES).contains(&redirect_uris.iter().map(String::len).sum::<usize>()) {
            return Err(format!(
                "`redirect_uris` needs a URI without a fragment that is HTTPS, loopback HTTP or an application's own scheme, and may have {URIS_BYTES} bytes of them."
            ));
        }
        let name = metadata["client_name"].as_str().filter(|name| !name.trim().is_empty());
        let client = Client::new(name.unwrap_or("An unnamed client"), metadata["logo_uri"].as_str());
        Ok(Self { id, client, redirect_uris, secret_hash: None, is_used: false })
    }

    /// The registered URI that a request names. A native application picks its loopback port each time (RFC 8252).
    pub fn redirect(&self, asked: &str) -> Option<Url> {
        let asked = if let ("", [only]) = (asked, &self.redirect_uris[..]) { only } else { asked };
        let portless = |text: &str| {
            redirect_uri(text)
                .filter(|url| url.scheme() == "http")
                .and_then(|mut url| url.set_port(None).ok().map(|()| url))
        };
        let is_it = |registered: &String| {
            registered == asked || portless(registered).is_some_and(|url| Some(url) == portless(asked))
        };
        self.redirect_uris.iter().any(is_it).then(|| redirect_uri(asked))?
    }

    /// From now on it no longer makes room for others.
    pub async fn mark_used(directory: &Directory, id: &str) -> StoreResult<()> {
        directory.update(id, |application: Option<Self>| Some(Self { is_used: true, ..application? })).await.map(drop)
    }
}

pub struct Documents(Cache<String, (Instant, Application)>);

impl Default for Documents {
    fn default() -> Self {
        Self(Cache::new(256))
    }
}

pub async fn find(app: &App, request: &HttpRequest, id: &str) -> Result<Application, Problem> {
    if !id.starts_with("https://") {
        let registered = if id.starts_with("cli_") && !id.contains(char::is_control) {
            app.router.directory().get(id).await?
        } else {
            None
        };
        return registered.ok_or_else(|| {
            Problem::bad_request(
                "This client is not registered here. Remove the connection in the client, and add it again.",
            )
        });
    }
    let documents = &state::<super::State>(request).documents.0;
    if let Some((_, application)) = documents.get(id).filter(|(fetched, _)| fetched.elapsed() < DOCUMENT_KEPT) {
        return Ok(application);
    }
    let bad = |fault: &str| Problem::bad_request(format!("The client's metadata document cannot be used: {fault}"));
    let url = CallbackUrl::parse(id, false)
        .ok()
        .filter(|url| url.as_str() == id && url.target() != "/" && id.len() <= URI_BYTES);
    let url = url.ok_or_else(|| bad("its address must be a plain HTTPS URL with a path."))?;
    throttle::spend(app, request, "client look-ups", PER_MINUTE).await?;
    // Why it failed would tell a stranger about the networks that the router can see.
    let fetched = app
        .router
        .callbacks()
        .fetch(&url, DOCUMENT_TIMEOUT, DOCUMENT_BYTES)
        .await
        .ok()
        .and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
    let metadata = fetched
        .ok_or_else(|| bad("it must be JSON of at most 16 KiB, served from a public address without a redirect."))?;
    if metadata["client_id"] != id {
        return Err(bad("its `client_id` is not its own address."));
    }
    let application = Application::new(id.into(), &metadata).map_err(|fault| bad(&fault))?;
    documents.insert(id.into(), (Instant::now(), application.clone()));
    Ok(application)
}

#[post("/oauth/register")]
pub async fn register(app: Data<App>, request: HttpRequest, payload: Payload) -> Result<HttpResponse, OAuthError> {
    throttle::spend(&app, &request, "registrations", PER_MINUTE).await?;
    let metadata: Value = app.open_bodies.json(&request, payload).await?;
    let mut application = Application::new(crate::keys::new_id("cli"), &metadata)
        .map_err(|fault| OAuthError::new("invalid_redirect_uri", &fault))?;
    // Some clients give up unless they get the method that they have asked for.
    let method = metadata["token_endpoint_auth_method"].as_str().filter(|method| SECRET_METHODS.contains(method));
    let secret = method.map(|_| crate::secrets::random_token());
    application.secret_hash = secret.as_deref().map(crate::keys::hash_of);
    let directory = app.router.directory();
    let unused = directory.all::<Application>(&["unused".into()]).await?;
    for oldest in &unused[..unused.len().saturating_sub(UNUSED_CLIENTS - 1)] {
        directory
            .update(&oldest.id, |application: Option<Application>| {
                application.filter(|application| application.is_used)
            })
            .await?;
    }
    directory.put(&application).await?;
    let mut registered = json!({
        "client_id": application.id,
        "client_id_issued_at": Moment::now().seconds(),
        "client_name": application.client.name,
        "redirect_uris": application.redirect_uris,
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": method.unwrap_or("none"),
    });
    if let Some(secret) = secret {
        registered["client_secret"] = secret.into();
        registered["client_secret_expires_at"] = 0.into();
    }
    Ok(answer(StatusCode::CREATED, &registered))
}
