//! What CloudEvents adds to ingest: attributes in headers, and the handshake by which a sender checks the address.

use std::borrow::Cow;
use std::collections::BTreeMap;

use actix_web::http::header::{ALLOW, HeaderMap, HeaderValue};
use actix_web::{HttpRequest, HttpResponse};
use percent_encoding::percent_decode;

use crate::web::problem::Problem;

const ATTRIBUTES: [&str; 7] = ["specversion", "id", "source", "subject", "type", "time", "workspace"];

/// The attributes of a CloudEvent in binary mode, as the JSON of its structured form.
pub fn binary_attributes(headers: &HeaderMap) -> Result<Option<String>, Problem> {
    let is_structured =
        |kind: &HeaderValue| kind.as_bytes().to_ascii_lowercase().starts_with(b"application/cloudevents");
    if !headers.contains_key("ce-specversion") || headers.get("content-type").is_some_and(is_structured) {
        return Ok(None);
    }
    let mut attributes = BTreeMap::new();
    for name in ATTRIBUTES {
        let Some(value) = headers.get(format!("ce-{name}")) else { continue };
        let text = percent_decode(&unquoted(value.as_bytes())).decode_utf8().map(Cow::into_owned);
        attributes.insert(name, text.map_err(|_| Problem::bad_request(format!("The header ce-{name} is not UTF-8.")))?);
    }
    Ok(serde_json::to_string(&attributes).ok())
}

/// A header's value without the quotes and backslashes of an HTTP quoted string.
fn unquoted(value: &[u8]) -> Vec<u8> {
    let [b'"', inner @ .., b'"'] = value else { return value.into() };
    let mut bytes = inner.iter().copied();
    std::iter::from_fn(|| bytes.next().map(|byte| if byte == b'\\' { bytes.next().unwrap_or(byte) } else { byte }))
        .collect()
}

/// Consents to deliveries from anywhere, since each of them still needs its key or signature.
pub fn consent(request: &HttpRequest) -> HttpResponse {
    let mut answer = HttpResponse::Ok();
    if let Some(origin) = request.headers().get("webhook-request-origin") {
        answer.insert_header(("webhook-allowed-origin", origin.clone())).insert_header(("webhook-allowed-rate", "*"));
    }
    answer.insert_header((ALLOW, "OPTIONS, POST")).finish()
}
