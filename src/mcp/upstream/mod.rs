//! The MCP server that an endpoint stands in front of, and the way to it for one request.

mod bridge;
mod reply;

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix_web::http::header::{self, HeaderName, HeaderValue};
use actix_web::http::{Method, StatusCode};
use actix_web::{HttpRequest, HttpResponse};
use futures_util::StreamExt;
use futures_util::stream::LocalBoxStream;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use quick_cache::sync::Cache;
use rookery_actors::callback::HttpClient;
use rookery_actors::model::json;
use rookery_actors::model::login::Login;
use rookery_actors::model::refusal::Refusal;
use rookery_actors::model::url::CallbackUrl;
use serde_json::{Map, Value, json};

use self::bridge::Session;
pub use self::reply::Reply;
use super::handshake::server_info;
use super::rpc::{CAPABILITIES_KEY, CLIENT_KEY, Call, Fault, STATELESS, VERSION_KEY};
use crate::config::{ANY_WORKSPACE, Endpoint, secret_from};
use crate::context::App;
use crate::web;
use crate::web::JSON;

pub const SESSION_HEADER: HeaderName = HeaderName::from_static("mcp-session-id");
/// How long what was learnt of the upstream is believed.
const KNOWN_FOR: Duration = Duration::from_secs(30);
/// How long events wait for the upstream's part of a handshake. Calls that are its own have no deadline.
const PATIENCE: Duration = Duration::from_secs(3);
/// The logins for which something is kept.
const LOGINS: usize = 10_000;
const TOOL_PAGES: usize = 100;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

pub struct Upstream {
    pub url: CallbackUrl,
    authorization: Option<HeaderValue>,
    /// All by login, since the upstream may tell each something else.
    profiles: Cache<String, (Instant, Arc<Profile>)>,
    sessions: Cache<String, Arc<Session>>,
    tool_names: Cache<String, (Instant, Arc<[String]>)>,
}

pub struct Profile {
    is_stateless: bool,
    /// Its answer to a handshake, less what cannot be bridged.
    pub description: Value,
}

impl Upstream {
    pub fn new(endpoint: &Endpoint) -> anyhow::Result<Option<Self>> {
        let Some(url) = &endpoint.upstream else { return Ok(None) };
        let key = endpoint
            .upstream_key_env
            .as_ref()
            .map(|variable| secret_from(variable, &format!("the upstream of {}", endpoint.path)))
            .transpose()?;
        Ok(Some(Self {
            url: CallbackUrl::parse(url, true).map_err(anyhow::Error::msg)?,
            authorization: key.map(|key| format!("Bearer {key}").try_into()).transpose()?,
            profiles: Cache::new(LOGINS),
            sessions: Cache::new(LOGINS),
            tool_names: Cache::new(LOGINS),
        }))
    }
}

/// The client gets the kind of trouble; addresses and the upstream's own words are for the operator.
fn unavailable(trouble: &str) -> Fault {
    let mut fault = Fault::new(
        StatusCode::OK,
        -32603,
        format!("The upstream server behind this endpoint {trouble}. Try again later, or tell the operator."),
    );
    fault.error["data"] = json!({ "reason": "upstream_unavailable" });
    fault
}

async fn patiently<T>(work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| Err(unavailable("does not answer")))
}

/// Sends requests in the name of one login. It can outlive the client's request, to cancel it.
#[derive(Clone)]
struct Caller {
    upstream: Arc<Upstream>,
    client: Rc<HttpClient>,
    identity: Rc<[(&'static str, String)]>,
}

impl Caller {
    fn request(&self, method: Method) -> awc::ClientRequest {
        let request = self.client.request(method, self.upstream.url.target());
        let request = request
            .insert_header((header::CONTENT_TYPE, JSON))
            .insert_header((header::ACCEPT, HeaderValue::from_static("application/json, text/event-stream")));
        let request =
            self.identity.iter().fold(request, |request, (name, value)| request.insert_header((*name, value.as_str())));
        self.upstream
            .authorization
            .iter()
            .fold(request, |request, key| request.insert_header((header::AUTHORIZATION, key.clone())))
    }

    async fn send(&self, request: awc::ClientRequest, body: String) -> Result<Reply, Fault> {
        let url = &self.upstream.url;
        let response = request.send_body(body).await.map_err(|error| {
            tracing::debug!(%url, %error, "the upstream cannot be reached");
            // It may come back as another version of itself.
            self.upstream.profiles.clear();
            unavailable("cannot be reached")
        })?;
        match response.status().as_u16() {
            401 | 403 => Err(unavailable("refuses Rookery's key; see upstream_key_env")),
            status @ (300..=399 | 502..=504) => Err(unavailable(&format!("answered with status {status}"))),
            _ => Ok(Reply::new(response)),
        }
    }
}

pub struct Link<'a> {
    app: &'a App,
    endpoint: &'a Endpoint,
    request: &'a HttpRequest,
    /// `None` on an endpoint that is open to all.
    login: Option<&'a Login>,
    caller: Caller,
}

impl<'a> Link<'a> {
    pub fn new(
        app: &'a App,
        endpoint: &'a Endpoint,
        upstream: &Arc<Upstream>,
        client: &Rc<HttpClient>,
        request: &'a HttpRequest,
        login: Option<&'a Login>,
    ) -> Result<Self, Refusal> {
        let mut identity = Vec::new();
        if let Some(login) = login {
            if endpoint.workspace != ANY_WORKSPACE && endpoint.workspace != login.workspace {
                return Err(Refusal::OtherWorkspace);
            }
            login.require(endpoint.upstream_scopes.iter().map(String::as_str))?;
            let escape = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
            // A header loses the spaces at its ends, which would make two workspaces one.
            identity.extend([
                ("rookery-login", login.id.clone()),
                ("rookery-workspace", escape(&login.workspace).replace(' ', "%20")),
                ("rookery-scopes", login.scopes.join(" ")),
            ]);
            identity
                .extend(login.subject.as_ref().map(|subject| ("rookery-subject", escape(subject).replace(' ', "%20"))));
            identity.extend((!login.only.is_empty()).then(|| ("rookery-only", escape(&json!(login.only).to_string()))));
        }
        let caller = Caller { upstream: upstream.clone(), client: client.clone(), identity: identity.into() };
        Ok(Self { app, endpoint, request, login, caller })
    }

    fn login_id(&self) -> &str {
        self.login.map_or("", |login| &login.id)
    }

    fn session_purpose(&self) -> String {
        format!("session {} {}", self.endpoint.path, self.login_id())
    }

    /// The client's request with the headers that are MCP's own, and its session as the upstream knows it.
    fn copy(&self) -> Result<awc::ClientRequest, Fault> {
        let is_passed = |name: &str| {
            name.starts_with("mcp-")
                || matches!(name, "accept-language" | "last-event-id" | "traceparent" | "tracestate")
        };
        let passed =
            self.request.headers().iter().filter(|(name, _)| is_passed(name.as_str()) && **name != SESSION_HEADER);
        let request = passed.fold(self.caller.request(self.request.method().clone()), |request, (name, value)| {
            request.append_header((name.clone(), value.clone()))
        });
        let Some(ticket) = web::header(self.request, SESSION_HEADER.as_str()) else { return Ok(request) };
        Ok(request.insert_header((
            SESSION_HEADER,
            self.app.sealer.redeem::<String>(&self.session_purpose(), ticket).ok_or_else(Fault::unknown_session)?,
        )))
    }

    /// A stream that this opens counts against the login's limit, and ends with the login or the router.
    pub async fn pass_bodiless(&self) -> Result<HttpResponse, Fault> {
        let (router, mut slot) = (&self.app.router, None);
        if let Some(login) = self.login.filter(|_| self.request.method() == Method::GET) {
            let taken = router.streams.reserve(login, None, String::new()).await;
            slot =
                Some(taken.map_err(|refusal| Fault::new(StatusCode::TOO_MANY_REQUESTS, -32603, refusal.to_string()))?);
        }
        let closing = router.closing().clone();
        let revoked = slot.as_ref().map(|slot| slot.revoked());
        let end = async move {
            match slot {
                Some(slot) => drop(closing.run_until_cancelled(slot.revoked()).await),
                None => closing.cancelled().await,
            }
        };
        let response = self.caller.send(self.copy()?, String::new()).await?.until(end).relay().await?;
        Ok(match revoked {
            Some(revoked) => super::sse::cut_off(response, revoked),
            None => response,
        })
    }

    /// Returns the upstream's result, and its session id sealed so that only this login can use it.
    pub async fn initialize(&self, text: &str) -> Result<(Value, Option<HeaderValue>), Fault> {
        patiently(async {
            let reply = self.caller.send(self.caller.request(Method::POST), text.into()).await?;
            let ticket =
                reply.session().and_then(|id| self.app.sealer.ticket(&self.session_purpose(), &id).try_into().ok());
            Ok((serde_json::from_str(&reply.result().await?).unwrap_or_default(), ticket))
        })
        .await
    }

    /// Passes on a request: as it is where the upstream can take that, else through this login's bridge.
    pub async fn send(&self, call: &Call, text: &str) -> Result<Reply, Fault> {
        let is_direct = match call.is_stateless {
            true => self.profile().await?.is_stateless,
            false => {
                self.request.headers().contains_key(SESSION_HEADER) || patiently(self.session()).await?.id.is_none()
            }
        };
        if is_direct {
            return self.caller.send(self.copy()?, text.into()).await;
        }
        let reply = self.send_bridged(text).await?.answering(&call.id);
        Ok(if call.is_stateless { reply.change_result(bridge::completion(&call.method)) } else { reply })
    }

    /// Passes on a notification or a response. Nobody waits for what becomes of it.
    pub async fn notify(&self, call: &Call, text: &str) {
        let send = async {
            // Bridged requests have other ids, and are cancelled by closing their connection.
            if self.request.headers().contains_key(SESSION_HEADER)
                || (!call.is_stateless && self.session().await?.id.is_none())
                || (call.is_stateless && self.profile().await?.is_stateless)
            {
                self.caller.send(self.copy()?, text.into()).await?;
            }
            Ok(())
        };
        let _ = patiently(send).await;
    }

    /// A request of Rookery's own on the stateless revision.
    async fn ask_stateless(&self, method: &str, mut params: Value) -> Result<String, Fault> {
        params["_meta"] = json!({ VERSION_KEY: STATELESS, CAPABILITIES_KEY: {}, CLIENT_KEY: server_info() });
        let request = self
            .caller
            .request(Method::POST)
            .insert_header(("mcp-protocol-version", STATELESS))
            .insert_header(("mcp-method", method));
        self.caller.send(request, own_request(method, &params)).await?.result().await
    }

    pub async fn profile(&self) -> Result<Arc<Profile>, Fault> {
        let known = self.caller.upstream.profiles.get(self.login_id());
        if let Some((_, profile)) = known.as_ref().filter(|(learnt, _)| learnt.elapsed() < KNOWN_FOR) {
            return Ok(profile.clone());
        }
        let learn = async {
            let discovered = self
                .ask_stateless("server/discover", json!({}))
                .await
                .ok()
                .and_then(|result| serde_json::from_str::<Value>(&result).ok());
            Ok(
                match discovered.filter(|result| {
                    result["supportedVersions"].as_array().is_some_and(|versions| versions.contains(&STATELESS.into()))
                }) {
                    Some(description) => Profile { is_stateless: true, description },
                    None => Profile { is_stateless: false, description: self.session().await?.description.clone() },
                },
            )
        };
        // An upstream that is only slow keeps what was known of it.
        let profile =
            patiently(learn).await.map(Arc::new).or_else(|fault| known.map(|(_, profile)| profile).ok_or(fault))?;
        self.caller.upstream.profiles.insert(self.login_id().into(), (Instant::now(), profile.clone()));
        Ok(profile)
    }

    /// Remembers the names in a complete list of the upstream's tools.
    pub fn note_tools(&self, tools: &[impl AsRef<str>]) -> Arc<[String]> {
        let names: Arc<[_]> =
            tools.iter().filter_map(|tool| serde_json::from_str(json::member(tool.as_ref(), "name")?).ok()).collect();
        self.caller.upstream.tool_names.insert(self.login_id().into(), (Instant::now(), names.clone()));
        names
    }

    /// The names of the upstream's tools, or while it is away the last that were known.
    pub async fn tool_names(&self) -> Arc<[String]> {
        let known = self.caller.upstream.tool_names.get(self.login_id());
        if let Some((_, names)) = known.as_ref().filter(|(learnt, _)| learnt.elapsed() < KNOWN_FOR) {
            return names.clone();
        }
        let walk = async {
            let (mut tools, mut params) = (Vec::new(), json!({}));
            for _ in 0..TOOL_PAGES {
                let page = match self.profile().await?.is_stateless {
                    true => self.ask_stateless("tools/list", params).await?,
                    false => self.send_bridged(&own_request("tools/list", &params)).await?.result().await?,
                };
                tools
                    .extend(json::member(&page, "tools").and_then(json::items).into_iter().flatten().map(String::from));
                let Some(cursor) =
                    json::member(&page, "nextCursor").and_then(|cursor| serde_json::from_str::<String>(cursor).ok())
                else {
                    break;
                };
                params = json!({ "cursor": cursor });
            }
            Ok(tools)
        };
        patiently(walk)
            .await
            .map_or_else(|_| known.map(|(_, names)| names).unwrap_or_default(), |tools| self.note_tools(&tools))
    }

    /// Opens `subscriptions/listen` at an upstream that has it, and returns what that agreed to, and its notifications.
    pub async fn listen(
        &self,
        call: &Call,
        text: &str,
    ) -> Option<(Map<String, Value>, LocalBoxStream<'static, String>)> {
        let open = async {
            let is_possible = self.profile().await?.is_stateless;
            let mut messages =
                if is_possible { self.send(call, text).await?.messages().await? } else { return Ok(None) };
            let first: Value = serde_json::from_str(&messages.next().await.unwrap_or_default()).unwrap_or_default();
            let notifications = messages.filter(|message| std::future::ready(json::member(message, "id").is_none()));
            let agreed = first["params"]["notifications"].as_object().filter(|agreed| !agreed.is_empty());
            Ok(agreed.map(|agreed| (agreed.clone(), notifications.boxed_local())))
        };
        patiently(open).await.ok().flatten()
    }
}

fn own_request(method: &str, params: &Value) -> String {
    json!({ "jsonrpc": "2.0", "id": 0, "method": method, "params": params }).to_string()
}
