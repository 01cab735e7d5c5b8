//! Carries requests that have no session to an upstream that only has `initialize`, in one session for each login.

use std::sync::Arc;

use actix_web::http::Method;
use rookery_actors::model::json;
use serde_json::{Value, json};

use super::{Caller, Link, Reply, SESSION_HEADER, own_request, patiently};
use crate::mcp::handshake::server_info;
use crate::mcp::rpc::{Fault, VERSIONS};

pub struct Session {
    /// `None` for an upstream without sessions.
    pub id: Option<String>,
    version: String,
    pub description: Value,
}

/// Sends messages within a session.
#[derive(Clone)]
pub struct Channel(Caller, Arc<Session>);

impl Channel {
    async fn send(&self, message: String) -> Result<Reply, Fault> {
        self.request(Method::POST, message).await
    }

    async fn request(&self, method: Method, message: String) -> Result<Reply, Fault> {
        let request = self.0.request(method).insert_header(("mcp-protocol-version", self.1.version.as_str()));
        self.0
            .send(
                self.1.id.iter().fold(request, |request, id| request.insert_header((SESSION_HEADER, id.as_str()))),
                message,
            )
            .await
    }

    fn send_later(&self, message: Value) {
        let channel = self.clone();
        actix_web::rt::spawn(async move { patiently(channel.send(message.to_string())).await.map(drop) });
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

    /// The bridge declares no capabilities, and its client has no way to answer a request.
    pub fn decline(&self, request: &str) {
        let request: Value = serde_json::from_str(request).unwrap_or_default();
        let (key, value) = if request["method"] == "ping" {
            ("result", json!({}))
        } else {
            ("error", json!({ "code": -32601, "message": "This client takes no requests." }))
        };
        self.channel.send_later(json!({ "jsonrpc": "2.0", "id": request["id"], key: value }));
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if self.ends_session {
            let channel = self.channel.clone();
            actix_web::rt::spawn(
                async move { patiently(channel.request(Method::DELETE, String::new())).await.map(drop) },
            );
        } else if let Some(id) = self.id.take() {
            self.channel.send_later(
                json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": id } }),
            );
        }
    }
}

impl Link<'_> {
    pub(super) async fn session(&self) -> Result<Arc<Session>, Fault> {
        self.caller.upstream.sessions.get_or_insert_async(self.login_id(), self.open_session()).await
    }

    async fn open_session(&self) -> Result<Arc<Session>, Fault> {
        let params = json!({ "protocolVersion": VERSIONS[1], "capabilities": {}, "clientInfo": server_info() });
        let reply = self.caller.send(self.caller.request(Method::POST), own_request("initialize", &params)).await?;
        let id = reply.session();
        let mut description: Value = serde_json::from_str(&reply.result().await?).unwrap_or_default();
        // Changes and tasks are told of on a stream of the session, which a stateless client does not have.
        if let Some(capabilities) = description.get_mut("capabilities").and_then(Value::as_object_mut) {
            capabilities.retain(|name, _| !["tasks", "logging"].contains(&name.as_str()));
            capabilities
                .values_mut()
                .filter_map(Value::as_object_mut)
                .for_each(|flags| flags.retain(|flag, _| !["listChanged", "subscribe"].contains(&flag.as_str())));
        }
        let session = Arc::new(Session {
            id,
            version: description["protocolVersion"].as_str().unwrap_or(VERSIONS[1]).into(),
            description,
        });
        Channel(self.caller.clone(), session.clone())
            .send(json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }).to_string())
            .await?;
        Ok(session)
    }

    pub(super) async fn send_bridged(&self, text: &str) -> Result<Reply, Fault> {
        // Several clients of one login share the session, and would choose the same ids.
        let id = hex::encode(rand::random::<[u8; 12]>());
        let mut message = json::with_member(text, "id", &json::quote(&id));
        if let Some((params, meta)) =
            json::member(&message, "params").and_then(|params| Some((params, json::member(params, "_meta")?)))
        {
            let meta = json::without_members(meta, |key| key.starts_with("io.modelcontextprotocol/"));
            message = json::with_member(&message, "params", &json::with_member(params, "_meta", &meta));
        }
        let mut may_renew = true;
        loop {
            let shared = patiently(self.session()).await?;
            // Strangers must not see each other's state, so each of their requests has a session of its own.
            let ends_session = self.login.is_none() && shared.id.is_some();
            let session = if ends_session { patiently(self.open_session()).await? } else { shared };
            let channel = Channel(self.caller.clone(), session);
            let mut pending = Pending { channel: channel.clone(), id: Some(id.clone()), ends_session };
            let reply = channel.send(message.clone()).await.inspect_err(|_| pending.answered())?;
            // The upstream has forgotten the session, and so has not run the request. Many say that with 400.
            if matches!(reply.status().as_u16(), 400 | 404) && std::mem::take(&mut may_renew) {
                self.caller.upstream.sessions.remove_if(self.login_id(), |stored| Arc::ptr_eq(stored, &channel.1));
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
