//! The way to an upstream for one client's request.

use std::sync::Arc;
use std::time::Instant;

use actix_web::http::header::HeaderValue;
use actix_web::http::{Method, StatusCode};
use actix_web::{HttpRequest, HttpResponse};
use futures_util::StreamExt;
use futures_util::stream::LocalBoxStream;
use rookery_actors::model::json;
use rookery_actors::model::login::Login;
use rookery_actors::model::refusal::Refusal;
use serde_json::{Map, Value, json};

use super::bridge::{self, Session};
use super::caller::Caller;
use super::http::Outgoing;
use super::{KNOWN_FOR, Profile, Reply, SESSION_HEADER, Transport, Upstream, next_cursor};
use crate::config::{ANY_WORKSPACE, Endpoint};
use crate::context::App;
use crate::mcp::rpc::{Call, Fault, version_header};
use crate::mcp::sse;
use crate::web;

const TOOL_PAGES: usize = 100;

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
        transport: &Transport,
        request: &'a HttpRequest,
        login: Option<&'a Login>,
    ) -> Result<Self, Refusal> {
        if let Some(login) = login {
            if endpoint.workspace != ANY_WORKSPACE && endpoint.workspace != login.workspace {
                return Err(Refusal::OtherWorkspace);
            }
            login.require(endpoint.upstream_scopes.iter().map(String::as_str))?;
        }
        let caller = Caller::new(upstream, transport, login);
        Ok(Self { app, endpoint, request, login, caller })
    }

    fn login_id(&self) -> &str {
        &self.caller.login_id
    }

    fn session_purpose(&self) -> String {
        format!("session {} {}", self.endpoint.path, self.login_id())
    }

    fn is_program(&self) -> bool {
        matches!(self.caller.transport, Transport::Stdio(_))
    }

    fn is_in_session(&self) -> bool {
        self.request.headers().contains_key(SESSION_HEADER)
    }

    /// The id that a program gets for a request in a client's session. That session only tells clients apart, so that
    /// a cancellation can name its request.
    fn program_id(&self, id: &Value) -> Option<String> {
        let session = web::header(self.request, SESSION_HEADER.as_str()).filter(|_| self.is_program())?;
        Some(crate::keys::derived_id("call", &[self.login_id(), session, &id.to_string()]))
    }

    /// Adds those of the client's headers that are MCP's own, and its session as the upstream knows it.
    /// `agreed` is the version of a handshake with an upstream that has no sessions.
    fn as_client(&self, mut outgoing: Outgoing, mut agreed: Option<String>) -> Result<Outgoing, Fault> {
        let is_passed = |name: &str| {
            name.starts_with("mcp-")
                || matches!(name, "accept-language" | "last-event-id" | "traceparent" | "tracestate")
        };
        let passed = self.request.headers().iter().filter(|(name, _)| is_passed(name.as_str()));
        passed.for_each(|(name, value)| outgoing.headers.append(name.clone(), value.clone()));
        if self.is_in_session() {
            let ticket = web::header(self.request, SESSION_HEADER.as_str()).unwrap_or_default();
            let session = self.app.sealer.redeem::<(String, _)>(&self.session_purpose(), ticket);
            let (id, version) = session.ok_or_else(Fault::unknown_session)?;
            (outgoing, agreed) = (outgoing.with_header("mcp-session-id", &id), version);
        }
        // The upstream may be older than any revision that its client could be offered. Versions are dates.
        Ok(match version_header(self.request).map(|own| agreed.as_deref().map_or(own, |agreed| agreed.min(own))) {
            Some(version) => outgoing.with_header("mcp-protocol-version", version),
            None => outgoing,
        })
    }

    /// The client's message as the upstream gets it, unless it has to cross the bridge.
    async fn unbridged(&self, call: &Call, text: &str) -> Result<Option<Outgoing>, Fault> {
        let agreed = match call.is_stateless {
            _ if self.is_program() => return Ok(None),
            true if !self.profile().await?.is_stateless => return Ok(None),
            false if !self.is_in_session() => match &*self.caller.session().await? {
                Session { id: Some(_), .. } => return Ok(None),
                Session { version, .. } => Some(version.clone()),
            },
            _ => None,
        };
        self.as_client(Outgoing::message(&call.method, text.to_owned()), agreed).map(Some)
    }

    /// A stream that this opens counts against the login's limit, and ends with the login or the router.
    pub async fn pass_bodiless(&self) -> Result<HttpResponse, Fault> {
        let outgoing = self.as_client(Outgoing::bodiless(self.request.method().clone()), None)?;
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
        let response = self.caller.send(outgoing).await?.until(end).relay().await?;
        Ok(match revoked {
            Some(revoked) => sse::cut_off(response, revoked),
            None => response,
        })
    }

    /// Returns the upstream's result, and its session id sealed so that only this login can use it.
    pub async fn initialize(&self, text: &str) -> Result<(Value, Option<HeaderValue>), Fault> {
        if self.is_program() {
            // Each client may have its own version, since the session is not theirs.
            let mut description = self.caller.session().await?.description.clone();
            description.as_object_mut().map(|members| members.remove("protocolVersion"));
            return Ok((description, crate::secrets::random_token().try_into().ok()));
        }
        let handshake = async {
            let reply = self.caller.send(Outgoing::message("initialize", text.to_owned())).await?;
            let id = reply.session.clone();
            let result: Value = serde_json::from_str(&reply.result().await?).unwrap_or_default();
            let seal = |id| self.app.sealer.ticket(&self.session_purpose(), &(id, result["protocolVersion"].as_str()));
            let ticket = id.and_then(|id| seal(id).try_into().ok());
            Ok((result, ticket))
        };
        self.caller.patiently(handshake).await
    }

    /// Passes on a request: as it is where the upstream can take that, else through the bridge.
    pub async fn send(&self, call: &Call, text: &str) -> Result<Reply, Fault> {
        if let Some(outgoing) = self.unbridged(call, text).await? {
            return self.caller.send(outgoing).await;
        }
        let reply = self.caller.send_bridged(self.program_id(&call.id), &call.method, text).await?.answering(&call.id);
        Ok(if call.is_stateless { reply.change_result(bridge::completion(&call.method)) } else { reply })
    }

    /// The result of a request that should not take long.
    pub async fn ask(&self, call: &Call, text: &str) -> Result<String, Fault> {
        self.caller.patiently(async { self.send(call, text).await?.result().await }).await
    }

    /// Passes on a notification or a response. Nobody waits for what becomes of it.
    pub async fn notify(&self, call: &Call, text: &str) {
        let outgoing = match self.program_id(&call.params["requestId"]) {
            Some(id) if call.method == bridge::CANCELLED => Some(bridge::cancellation(&id)),
            // Other bridged requests have random ids, and are cancelled by closing their connection.
            _ => self.unbridged(call, text).await.ok().flatten(),
        };
        if let Some(outgoing) = outgoing {
            let _ = self.caller.patiently(self.caller.send(outgoing)).await;
        }
    }

    pub async fn profile(&self) -> Result<Arc<Profile>, Fault> {
        self.caller.profile().await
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
                let page = self.caller.ask("tools/list", params).await?;
                tools
                    .extend(json::member(&page, "tools").and_then(json::items).into_iter().flatten().map(String::from));
                let Some(cursor) = next_cursor(&page) else { break };
                params = json!({ "cursor": cursor });
            }
            Ok(tools)
        };
        self.caller
            .patiently(walk)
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
        self.caller.patiently(open).await.ok().flatten()
    }
}
