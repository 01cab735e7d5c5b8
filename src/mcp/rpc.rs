//! JSON-RPC messages, and the checks that MCP's revisions make on their envelope.

use actix_web::HttpRequest;
use actix_web::http::StatusCode;
use actix_web::http::header::HeaderValue;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rookery_actors::model::dialect::{Dialect, DialectSetting};
use rookery_actors::model::json::excerpt;
use rookery_actors::model::refusal::Refusal;
use serde_json::{Value, json};

use crate::web::header;

/// The revision without `initialize`, where each request describes itself.
pub const STATELESS: &str = "2026-07-28";
/// Newest first.
pub const VERSIONS: [&str; 4] = [STATELESS, "2025-11-25", "2025-06-18", "2025-03-26"];

/// A stream repeats its id in every message.
const ID_BYTES: usize = 1024;

pub const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
pub const CAPABILITIES_KEY: &str = "io.modelcontextprotocol/clientCapabilities";
pub const CLIENT_KEY: &str = "io.modelcontextprotocol/clientInfo";
pub const SERVER_KEY: &str = "io.modelcontextprotocol/serverInfo";

/// A JSON-RPC error object, with the HTTP status that carries it.
#[derive(Debug)]
pub struct Fault {
    pub status: StatusCode,
    pub error: Value,
    /// For `WWW-Authenticate`.
    pub challenge: Option<HeaderValue>,
}

impl Fault {
    pub fn new(status: StatusCode, code: i32, message: impl Into<String>) -> Self {
        Self::of(status, json!({ "code": code, "message": message.into() }))
    }

    pub fn of(status: StatusCode, error: Value) -> Self {
        Self { status, error, challenge: None }
    }

    pub fn malformed(code: i32, message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    /// Makes a client of the `initialize` revisions begin a new session.
    pub fn unknown_session() -> Self {
        Self::new(StatusCode::NOT_FOUND, -32001, "This login has no such session here; initialize again.")
    }

    pub fn message(&self, id: &Value) -> String {
        format!(r#"{{"jsonrpc":"2.0","id":{id},"error":{}}}"#, self.error)
    }
}

pub struct Call {
    /// Null for a notification or a response.
    pub id: Value,
    /// Empty for a response.
    pub method: String,
    pub params: Value,
    pub is_stateless: bool,
    pub dialect: Dialect,
}

impl Call {
    /// The error comes with the id to answer to.
    pub fn new(
        mut message: Value,
        request: &HttpRequest,
        setting: DialectSetting,
        of_login: Option<Dialect>,
    ) -> Result<Self, (Value, Fault)> {
        let invalid = |id, message: &str| Err((id, Fault::malformed(-32600, message)));
        if message["jsonrpc"] != "2.0" {
            return invalid(Value::Null, r#"Send a JSON-RPC object with "jsonrpc": "2.0"."#);
        }
        let is_response =
            message.get("method").is_none() && (message.get("result").is_some() || message.get("error").is_some());
        let id = match message.get("id") {
            Some(id) if !is_response && !id.is_string() && !id.is_number() => {
                return invalid(Value::Null, "`id` must be a string or a number.");
            }
            Some(Value::String(id)) if !is_response && id.len() > ID_BYTES => {
                return invalid(Value::Null, &format!("`id` is longer than {ID_BYTES} bytes."));
            }
            id => id.filter(|_| !is_response).cloned().unwrap_or_default(),
        };
        let method = match message["method"].take() {
            Value::String(method) if !method.is_empty() => method,
            _ if is_response => String::new(),
            _ => return invalid(id, "`method` must be a string."),
        };
        let params = message["params"].take();
        if !params.is_null() && !params.is_object() {
            return Err((id, Fault::malformed(-32602, "`params` must be an object.")));
        }
        let mut call = Self {
            id,
            method,
            dialect: setting.of(&params["_meta"][CAPABILITIES_KEY], of_login),
            params,
            is_stateless: false,
        };
        match call.check_revision(request) {
            Ok(()) => Ok(call),
            Err(fault) => Err((call.id, fault)),
        }
    }

    fn check_revision(&mut self, request: &HttpRequest) -> Result<(), Fault> {
        let meta = &self.params["_meta"];
        // `initialize` is what agrees on a version, so a header before it binds nobody.
        let in_header = version_header(request).filter(|version| self.method != "initialize" || *version == STATELESS);
        let in_body = meta[VERSION_KEY].as_str();
        if let Some(version) = in_body.filter(|version| in_header.is_some() || !VERSIONS[1..].contains(version)) {
            require_header("MCP-Protocol-Version", in_header, version)?;
        }
        if let Some(version) = in_header.filter(|version| !VERSIONS.contains(version)) {
            let mut fault = Fault::malformed(
                -32022,
                format!(
                    "The protocol version {} is not supported; use one of {}.",
                    excerpt(version),
                    VERSIONS.join(", ")
                ),
            );
            fault.error["data"] = json!({ "supported": VERSIONS, "requested": version });
            return Err(fault);
        }
        self.is_stateless = in_header == Some(STATELESS);
        if !self.is_stateless || self.id.is_null() {
            return Ok(());
        }
        if in_body.is_none() || !meta[CAPABILITIES_KEY].is_object() {
            return Err(Fault::malformed(
                -32602,
                format!("On {STATELESS}, params._meta must have {VERSION_KEY} and {CAPABILITIES_KEY}."),
            ));
        }
        require_header("Mcp-Method", header(request, "mcp-method"), &self.method)?;
        let (field, is_optional) = match self.method.as_str() {
            "tools/call" | "prompts/get" => ("name", false),
            "resources/read" => ("uri", false),
            // Several clients leave it off these.
            "events/subscribe" | "events/unsubscribe" | "events/poll" | "events/stream" => ("name", true),
            _ => return Ok(()),
        };
        let given =
            request.headers().get("mcp-name").map(|name| name.to_str().ok().and_then(decode_name).unwrap_or_default());
        match self.params[field].as_str() {
            Some(name) if given.is_some() || !is_optional => require_header("Mcp-Name", given.as_deref(), name),
            _ => Ok(()),
        }
    }

    pub fn refuse(&self, refusal: &Refusal) -> Fault {
        Fault::of(StatusCode::OK, self.dialect.error(refusal))
    }

    pub fn unknown_method(&self) -> Fault {
        let status = if self.is_stateless { StatusCode::NOT_FOUND } else { StatusCode::OK };
        Fault::new(status, -32601, format!("This endpoint has no method {}.", excerpt(&self.method)))
    }

    /// The response with `result`, which is the text of a JSON object.
    pub fn answer(&self, result: &str) -> String {
        let members = &result[1..];
        let marker = match (self.is_stateless, members) {
            (false, _) => "",
            (true, "}") => r#""resultType":"complete""#,
            (true, _) => r#""resultType":"complete","#,
        };
        [r#"{"jsonrpc":"2.0","id":"#, &self.id.to_string(), r#","result":{"#, marker, members, "}"].concat()
    }

    /// Adds the caching hints that the stateless revision wants on lists.
    pub fn cacheable(&self, mut result: Value, is_private: bool) -> Value {
        if self.is_stateless {
            // Scopes and the catalog can change at any time.
            result["ttlMs"] = 0.into();
            result["cacheScope"] = if is_private { "private" } else { "public" }.into();
        }
        result
    }
}

/// A client that has the header among its settings, and adds its own, sends both in one list.
pub fn version_header(request: &HttpRequest) -> Option<&str> {
    header(request, "mcp-protocol-version")?.split(',').next().map(str::trim).filter(|version| !version.is_empty())
}

fn require_header(name: &str, given: Option<&str>, expected: &str) -> Result<(), Fault> {
    if given == Some(expected) {
        return Ok(());
    }
    let given = given.map_or("missing".into(), excerpt);
    Err(Fault::malformed(
        -32020,
        format!("The header {name} is {given}, and must be {} as in the body.", excerpt(expected)),
    ))
}

fn decode_name(header: &str) -> Option<String> {
    match header.strip_prefix("=?base64?").and_then(|rest| rest.strip_suffix("?=")) {
        Some(encoded) => String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok(),
        None => Some(header.into()),
    }
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(400))]

        #[test]
        fn any_envelope_gets_a_well_formed_answer(
            values in proptest::array::uniform4(select(vec![json!(null), json!(7), json!("2.0"), json!("events/poll"), json!([]), json!({ "_meta": 1, "name": "é" })])),
            version in select(vec!["", STATELESS, "2025-06-18", "1999"]),
        ) {
            let message = json!({ "jsonrpc": values[0], "id": values[1], "method": values[2], "params": values[3] });
            let request = TestRequest::default().insert_header(("mcp-protocol-version", version)).to_http_request();
            for message in [message, values[0].clone()] {
                let answer = Call::new(message, &request, DialectSetting::Auto, None).map_or_else(|(id, fault)| fault.message(&id), |call| call.answer("{}"));
                let answer: Value = serde_json::from_str(&answer).unwrap();
                prop_assert!(answer["result"].is_object() != answer["error"]["code"].is_i64());
            }
        }

        #[test]
        fn any_name_survives_its_base64_form(name in ".{0,20}") {
            prop_assert_eq!(decode_name(&format!("=?base64?{}?=", BASE64_STANDARD.encode(&name))), Some(name));
        }
    }
}
