//! Requests of Rookery's own: which revision the upstream speaks, and the calls of a source.

use std::sync::Arc;
use std::time::Instant;

use anyhow::anyhow;
use async_trait::async_trait;
use rookery_actors::callback::Dialer;
use rookery_actors::model::json::excerpt;
use rookery_actors::model::login::Login;
use serde_json::{Value, json};

use super::caller::Caller;
use super::http::Outgoing;
use super::{KNOWN_FOR, Profile, Transport, Upstream, own_request};
use crate::mcp::handshake::server_info;
use crate::mcp::rpc::{CAPABILITIES_KEY, CLIENT_KEY, Fault, STATELESS, VERSION_KEY};
use crate::sources::fetched::Tools;

impl Caller {
    /// Returns the result of a request on the revision that the upstream speaks.
    pub async fn ask(&self, method: &str, params: Value) -> Result<String, Fault> {
        if self.profile().await?.is_stateless {
            return self.ask_stateless(method, params).await;
        }
        self.send_bridged(None, method, &own_request(method, &params)).await?.result().await
    }

    async fn ask_stateless(&self, method: &str, mut params: Value) -> Result<String, Fault> {
        params["_meta"] = json!({ VERSION_KEY: STATELESS, CAPABILITIES_KEY: {}, CLIENT_KEY: server_info() });
        let outgoing = Outgoing::message(method, own_request(method, &params));
        let outgoing = outgoing.with_header("mcp-protocol-version", STATELESS).with_header("mcp-method", method);
        let named =
            params["name"].as_str().into_iter().fold(outgoing, |outgoing, name| outgoing.with_header("mcp-name", name));
        self.send(named).await?.result().await
    }

    pub async fn profile(&self) -> Result<Arc<Profile>, Fault> {
        let known = self.upstream.profiles.get(&*self.login_id);
        if let Some((_, profile)) = known.as_ref().filter(|(learnt, _)| learnt.elapsed() < KNOWN_FOR) {
            return Ok(profile.clone());
        }
        // An upstream that is only slow keeps what was known of it.
        let learnt = self.patiently(self.learn_profile()).await.map(Arc::new);
        let profile = learnt.or_else(|fault| known.map(|(_, profile)| profile).ok_or(fault))?;
        self.upstream.profiles.insert(self.login_id.to_string(), (Instant::now(), profile.clone()));
        Ok(profile)
    }

    async fn learn_profile(&self) -> Result<Profile, Fault> {
        if matches!(self.transport, Transport::Http(_))
            && let Ok(result) = self.ask_stateless("server/discover", json!({})).await
            && let Ok(description) = serde_json::from_str::<Value>(&result)
            && description["supportedVersions"].as_array().is_some_and(|versions| versions.contains(&STATELESS.into()))
        {
            return Ok(Profile { is_stateless: true, description });
        }
        Ok(Profile { is_stateless: false, description: self.session().await?.description.clone() })
    }
}

pub struct ForSources(pub Arc<Upstream>);

#[async_trait(?Send)]
impl Tools for ForSources {
    async fn call(&self, dialer: &Dialer, login: &Login, params: Value) -> anyhow::Result<String> {
        let caller = Caller::new(&self.0, &self.0.transport(dialer), Some(login));
        caller.ask("tools/call", params).await.map_err(|fault| {
            anyhow!("the call failed: {}", excerpt(fault.error["message"].as_str().unwrap_or_default()))
        })
    }
}
