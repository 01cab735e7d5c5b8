//! Everything in which the draft and the final Events extension differ.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::model::refusal::Refusal;
use crate::model::time::millis;
use crate::model::url::CallbackUrl;

pub const EXTENSION: &str = "io.modelcontextprotocol/events";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    Draft,
    Final,
}

/// The operator's choice of dialect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DialectSetting {
    #[default]
    Auto,
    Draft,
    Final,
}

impl DialectSetting {
    /// The dialect of a request with these client capabilities, from a login that may have one of its own.
    pub fn of(self, capabilities: &Value, of_login: Option<Dialect>) -> Dialect {
        let is_declared = !capabilities["extensions"][EXTENSION].is_null();
        match (self, of_login) {
            (_, Some(dialect)) if !is_declared => dialect,
            (Self::Auto, _) if is_declared => Dialect::Final,
            (Self::Auto | Self::Draft, _) => Dialect::Draft,
            (Self::Final, _) => Dialect::Final,
        }
    }

    /// Whether `webhook-id` is the event's id rather than an id of the message.
    pub fn sends_event_id(self, dialect: Dialect, url: &CallbackUrl) -> bool {
        // TanStack AI declares the extension, but its receiver insists on the draft's rule.
        dialect == Dialect::Draft || (self != Self::Final && url.has_parameter("mcp_event_subscription"))
    }
}

impl Dialect {
    pub fn name(self) -> &'static str {
        if self == Self::Final { "final" } else { "draft" }
    }

    pub fn sends_control_bodies(self) -> bool {
        self == Self::Final
    }

    pub fn trusts_verified_urls(self) -> bool {
        self == Self::Final
    }

    pub fn refuses_idle_unsubscribe(self) -> bool {
        self == Self::Final
    }

    /// The JSON-RPC error object for a refusal.
    pub fn error(self, refusal: &Refusal) -> Value {
        let (first, challenges) = match self {
            Self::Draft => (-32011, "rate"),
            Self::Final => (-32023, "verification"),
        };
        let [not_found, forbidden, exhausted, unsupported, callback] = [0, 1, 2, 3, 4].map(|offset| first - offset);
        let (code, data) = match refusal {
            Refusal::UnknownEvent(_) => (not_found, json!({ "kind": "event" })),
            Refusal::UnknownSubscription => (not_found, json!({ "kind": "subscription" })),
            Refusal::MissingScopes(scopes) => (forbidden, json!({ "required": scopes.join(" ") })),
            Refusal::Pinned(_) => (forbidden, json!({ "reason": "pinned" })),
            Refusal::OtherWorkspace => (forbidden, json!({ "reason": "workspace" })),
            Refusal::Revoked => (forbidden, json!({ "reason": "revoked" })),
            Refusal::Exhausted { limit, max } => (exhausted, json!({ "limit": limit, "max": max })),
            Refusal::TooManyChallenges { max, retry_after } => {
                (exhausted, json!({ "limit": challenges, "max": max, "retryAfterMs": millis(*retry_after) }))
            }
            Refusal::UnsupportedMode(mode) => (unsupported, json!({ "feature": "deliveryMode", "value": mode })),
            Refusal::SchemaChanged => (unsupported, json!({ "feature": "inputSchema", "reason": "schema_changed" })),
            Refusal::PayloadChanged => (unsupported, json!({ "feature": "payloadSchema", "reason": "schema_changed" })),
            Refusal::Callback(error) => (callback, json!({ "reason": error.failure.reason() })),
            Refusal::Invalid(_) => return json!({ "code": -32602, "message": refusal.to_string() }),
            Refusal::Store(_) => return json!({ "code": -32603, "message": refusal.to_string() }),
        };
        json!({ "code": code, "message": refusal.to_string(), "data": data })
    }
}
