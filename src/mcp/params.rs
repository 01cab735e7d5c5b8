//! The parameters that the `events/*` methods and the tools share.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rookery_actors::model::catalog::EventType;
use rookery_actors::model::refusal::Refusal;
use rookery_actors::model::url::CallbackUrl;
use rookery_actors::reader::Resume;
use serde_json::Value;

use crate::context::App;

pub fn string<'a>(params: &'a Value, path: &str) -> Result<&'a str, Refusal> {
    let value = path.split('.').fold(params, |value, key| &value[key]);
    value.as_str().ok_or_else(|| Refusal::Invalid(format!("`{path}` is required, as a string.")))
}

/// A number that may be absent or null. One below zero counts as zero, since every use clamps it.
pub fn number(params: &Value, key: &str) -> Result<Option<u64>, Refusal> {
    match &params[key] {
        Value::Null => Ok(None),
        value => value
            .as_f64()
            .map(|number| Some(number as u64))
            .ok_or_else(|| Refusal::Invalid(format!("`{key}` must be a number."))),
    }
}

pub fn duration(params: &Value, key: &str) -> Result<Option<Duration>, Refusal> {
    Ok(number(params, key)?.map(Duration::from_millis))
}

/// A limit on a list, of at least 1.
pub fn count(params: &Value, key: &str, default: u64, most: u64) -> Result<usize, Refusal> {
    match number(params, key)? {
        Some(0) => Err(Refusal::Invalid(format!("`{key}` must be at least 1."))),
        count => Ok(count.unwrap_or(default).min(most) as usize),
    }
}

pub fn event_type(app: &App, params: &Value) -> Result<Arc<EventType>, Refusal> {
    app.router.catalog().get(string(params, "name")?).cloned()
}

pub fn arguments(params: &Value) -> &Value {
    static NONE: LazyLock<Value> = LazyLock::new(|| Value::Object(Default::default()));
    params.get("arguments").filter(|arguments| !arguments.is_null()).unwrap_or(&NONE)
}

pub fn callback_url(params: &Value, allow_http: bool) -> Result<CallbackUrl, Refusal> {
    CallbackUrl::parse(string(params, "delivery.url")?, allow_http)
        .map_err(|fault| Refusal::Invalid(format!("`delivery.url` {fault}.")))
}

pub fn resume(params: &Value) -> Result<Resume, Refusal> {
    let malformed = || {
        Refusal::Invalid(
            "`cursor` is not one that this server gives out; pass it back unchanged, or null to start from now.".into(),
        )
    };
    let cursor = match &params["cursor"] {
        Value::Null => None,
        cursor => Some(cursor.as_str().and_then(|cursor| cursor.parse().ok()).ok_or_else(malformed)?),
    };
    Ok(Resume { cursor, max_age: duration(params, "maxAgeMs")? })
}
