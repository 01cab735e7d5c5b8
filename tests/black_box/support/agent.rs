//! An MCP client that spells out its requests.

use serde_json::{Value, json};

use super::http::{self, Events, Reply};
use super::signing::secret;

pub const STATELESS: &str = "2026-07-28";

#[derive(Clone)]
pub struct Agent {
    pub id: String,
    pub key: String,
    pub url: String,
    pub version: &'static str,
    pub is_final: bool,
}

pub fn subscription(name: &str, arguments: Value, url: &str) -> Value {
    json!({ "name": name, "arguments": arguments, "delivery": { "mode": "webhook", "url": url, "secret": secret(1) } })
}

/// `value` with the member at `pointer` set.
pub fn with(value: &Value, pointer: &str, member: impl Into<Value>) -> Value {
    let mut value = value.clone();
    *pointer.split('/').skip(1).fold(&mut value, |value, key| &mut value[key]) = member.into();
    value
}

impl Agent {
    pub fn in_final(&self) -> Self {
        Self { is_final: true, ..self.clone() }
    }

    pub fn on(&self, version: &'static str) -> Self {
        Self { version, ..self.clone() }
    }

    /// `changes` replace headers, or with an empty value remove them.
    pub fn open(&self, method: &str, params: &Value, changes: &[(&str, &str)]) -> ureq::http::Response<ureq::Body> {
        let (mut params, bearer) = (params.clone(), format!("Bearer {}", self.key));
        let name = params["name"].as_str().or(params["uri"].as_str()).unwrap_or_default().to_owned();
        let mut headers = vec![
            ("authorization", &*bearer),
            ("content-type", "application/json"),
            ("accept", "application/json, text/event-stream"),
            ("mcp-protocol-version", self.version),
        ];
        if self.version == STATELESS {
            headers.extend([("mcp-method", method), ("mcp-name", &name)]);
            let extensions = if self.is_final {
                json!({ "extensions": { "io.modelcontextprotocol/events": {} } })
            } else {
                json!({})
            };
            params["_meta"]["io.modelcontextprotocol/protocolVersion"] = self.version.into();
            params["_meta"]["io.modelcontextprotocol/clientCapabilities"] = extensions;
        }
        headers.retain(|(name, _)| changes.iter().all(|(changed, _)| changed != name));
        headers.extend(changes);
        headers.retain(|(_, value)| !value.is_empty());
        http::open(
            "POST",
            &self.url,
            &headers,
            json!({ "jsonrpc": "2.0", "id": 7, "method": method, "params": params }).to_string().as_bytes(),
        )
        .unwrap()
    }

    pub fn send(&self, method: &str, params: &Value, changes: &[(&str, &str)]) -> Reply {
        http::read(self.open(method, params, changes)).unwrap()
    }

    #[track_caller]
    pub fn call(&self, method: &str, params: &Value) -> Value {
        let mut answer = self.send(method, params, &[]).expect(200);
        assert!(answer["result"].is_object() && answer["id"] == 7, "{answer}");
        answer["result"].take()
    }

    /// Requires an error with this code, and returns it.
    #[track_caller]
    pub fn fails(&self, method: &str, params: &Value, code: i32) -> Value {
        let mut answer = self.send(method, params, &[]).json;
        assert_eq!(answer["error"]["code"], code, "{answer}");
        answer["error"].take()
    }

    /// Returns the subscription's id.
    #[track_caller]
    pub fn subscribe(&self, params: &Value) -> String {
        self.call("events/subscribe", params)["id"].as_str().unwrap().into()
    }

    /// The cursor of this moment.
    pub fn cursor(&self, name: &str) -> Value {
        self.call("events/poll", &json!({ "name": name }))["cursor"].take()
    }

    pub fn tool(&self, name: &str, arguments: Value) -> Value {
        self.call("tools/call", &json!({ "name": name, "arguments": arguments }))
    }

    pub fn stream(&self, method: &str, params: &Value) -> Events {
        Events::new(self.open(method, params, &[]))
    }
}
