//! Carries requests that have no session to an upstream that only has `initialize`, in one session for each login.

use std::sync::Arc;

use actix_web::http::Method;
use rookery_actors::model::json;
use serde_json::{Value, json};

use super::http::Outgoing;
use super::{Caller, Reply, Transport, own_request};
use crate::mcp::handshake::server_info;
use crate::mcp::rpc::{Fault, VERSIONS};

pub const CANCELLED: &str = "notifications/cancelled";
pub const INITIALIZED: &str = r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#;

pub struct Session {
    /// `None` for an upstream without sessions.
    pub id: Option<String>,
    pub version: String,
    pub description: Value,
}

impl Session {
    /// From the result of `initialize`.
    pub fn new(id: Option<String>, result: &str) -> Self {
        let mut description: Value = serde_json::from_str(result).unwrap_or_default();
        // Changes and tasks are told of on a stream of the session, which a bridged client does not have.
        if let Some(capabilities) = description.get_mut("capabilities").and_then(Value::as_object_mut) {
            capabilities.retain(|name, _| !["tasks", "logging"].contains(&name.as_str()));
            capabilities
                .values_mut()
                .filter_map(Value::as_object_mut)
                .for_each(|flags| flags.retain(|flag, _| !["listChanged", "subscribe"].contains(&flag.as_str())));
        }
        Self { id, version: description["protocolVersion"].as_str().unwrap_or(VERSIONS[1]).into(), description }
    }
}

pub fn initialize_request() -> String {
    own_request(
        "initialize",
        &json!({ "protocolVersion": VERSIONS[1], "capabilities": {}, "clientInfo": server_info() }),
    )
}

/// The answer to a request of the upstream's. The bridge declares no capabilities, and its client has no way to answer.
pub fn declined(request: &str) -> Value {
    let request: Value = serde_json::from_str(request).unwrap_or_default();
    let (key, value) = if request["method"] == "ping" {
        ("result", json!({}))
    } else {
        ("error", json!({ "code": -32601, "message": "This client takes no requests." }))
    };
    json!({ "jsonrpc": "2.0", "id": request["id"], key: value })
}

pub fn cancellation(id: &str) -> Outgoing {
    Outgoing::message(
        CANCELLED,
        json!({ "jsonrpc": "2.0", "method": CANCELLED, "params": { "requestId": id } }).to_string(),
    )
}

/// A client's request with nothing that the older revisions lack, or that the bridge cannot serve.
/// Strict servers leave a request with an unknown member unanswered.
fn older_request(id: &str, method: &str, text: &str) -> String {
    let message = json!({ "jsonrpc": "2.0", "id": id, "method": method }).to_string();
    let Some(params) = json::member(text, "params").filter(|params| *params != "null") else { return message };
    let mut params = json::without_members(params, |key| key == "task");
    if let Some(meta) = json::member(&params, "_meta") {
        let meta = json::without_members(meta, |key| key.starts_with("io.modelcontextprotocol/"));
        params = json::with_member(&params, "_meta", &meta);
    }
    json::with_member(&message, "params", &params)
}

/// Sends messages within a session.
#[derive(Clone)]
pub struct Channel(Caller, Arc<Session>);

impl Channel {
    async fn send(&self, mut outgoing: Outgoing) -> Result<Reply, Fault> {
        if let Some(id) = &self.1.id {
            outgoing = outgoing.with_header("mcp-session-id", id);
        }
        self.0.send(outgoing.with_header("mcp-protocol-version", &self.1.version)).await
    }

    fn send_later(&self, outgoing: Outgoing) {
        let channel = self.clone();
        actix_web::rt::spawn(async move { channel.0.patiently(channel.send(outgoing)).await.map(drop) });
    }

    /// Many say that they have forgotten a session with 400, and not with 404. Both can also be what a call that has
    /// run comes to, so a ping has to meet the same.
    async fn is_forgotten(&self, reply: &Reply) -> bool {
        let is_refusal = |reply: &Reply| matches!(reply.status.as_u16(), 400 | 404);
        let ping = async {
            let reply = self.send(Outgoing::message("ping", own_request("ping", &json!({})))).await?;
            // One that only lacks the method has looked the session up.
            Ok(is_refusal(&reply) && reply.result().await.is_err_and(|fault| fault.error["code"] != -32601))
        };
        self.1.id.is_some() && is_refusal(reply) && self.0.patiently(ping).await.unwrap_or(false)
    }
}

/// A bridged request that has no answer yet. Its client cancels by closing the connection, which drops this.
pub struct Pending {
    channel: Channel,
    id: Option<String>,
    ends_session: bool,
}

impl Pending {
    pub fn answered(&mut self) {
        self.id = None;
    }

    pub fn is_open(&self) -> bool {
        self.id.is_some()
    }

    pub fn decline(&self, request: &str) {
        self.channel.send_later(Outgoing::message("", declined(request).to_string()));
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if self.ends_session {
            self.channel.send_later(Outgoing::bodiless(Method::DELETE));
        } else if let Some(id) = self.id.take() {
            self.channel.send_later(cancellation(&id));
        }
    }
}

impl Caller {
    pub(super) async fn session(&self) -> Result<Arc<Session>, Fault> {
        let session = async {
            match &self.transport {
                Transport::Stdio(program) => Ok(program.pipe().await?.session()),
                Transport::Http(_) => {
                    self.upstream.sessions.get_or_insert_async(&*self.login_id, self.open_session()).await
                }
            }
        };
        self.patiently(session).await
    }

    async fn open_session(&self) -> Result<Arc<Session>, Fault> {
        let reply = self.send(Outgoing::message("initialize", initialize_request())).await?;
        let session = Arc::new(Session::new(reply.session.clone(), &reply.result().await?));
        let channel = Channel(self.clone(), session.clone());
        channel.send(Outgoing::message("notifications/initialized", INITIALIZED)).await?;
        Ok(session)
    }

    /// Several clients share the session and would choose the same ids, so a request has `id`, or else a random one.
    pub(super) async fn send_bridged(&self, id: Option<String>, method: &str, text: &str) -> Result<Reply, Fault> {
        let id = id.unwrap_or_else(crate::secrets::random_token);
        let message = older_request(&id, method, text);
        let mut may_renew = true;
        loop {
            let shared = self.session().await?;
            // Strangers must not see each other's state, so each of their requests has a session of its own.
            let ends_session = self.login_id.is_empty() && shared.id.is_some();
            let session = if ends_session { self.patiently(self.open_session()).await? } else { shared };
            let channel = Channel(self.clone(), session);
            let mut pending = Pending { channel: channel.clone(), id: Some(id.clone()), ends_session };
            let reply =
                channel.send(Outgoing::message(method, message.clone())).await.inspect_err(|_| pending.answered())?;
            // The upstream has forgotten the session, and so has not run the request.
            if std::mem::take(&mut may_renew) && channel.is_forgotten(&reply).await {
                self.upstream.sessions.remove_if(&*self.login_id, |stored| Arc::ptr_eq(stored, &channel.1));
                pending.answered();
            } else {
                return Ok(reply.bridged(pending));
            }
        }
    }
}

/// Adds to an older result what the stateless revision requires of one for this method.
pub fn completion(method: &str) -> impl Fn(&str) -> Option<String> + use<> {
    let hints = [("ttlMs", "0"), ("cacheScope", r#""private""#)]
        .into_iter()
        .filter(|_| method.ends_with("/list") || method == "resources/read");
    let members: Vec<_> = hints.chain([("resultType", r#""complete""#)]).collect();
    move |result| {
        Some(members.iter().fold(result.to_owned(), |result, (key, value)| json::with_member(&result, key, value)))
    }
}
