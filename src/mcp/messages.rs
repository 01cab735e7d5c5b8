//! The JSON-RPC messages of a request's body, parsed within a bound on memory.

use std::ops::Range;
use std::sync::LazyLock;

use rookery_actors::model::json;
use rookery_actors::model::shape::{Shape, Unread};
use serde_json::Value;

use super::rpc::Fault;

pub const BATCH_CALLS: usize = 100;
/// The values of one request that are parsed. The longest `arguments` have 4,000.
pub const VALUES: usize = 20_000;

/// All that is read of a message that goes to an upstream, which gets its text.
static ENVELOPE: LazyLock<Shape> = LazyLock::new(|| {
    let pointers =
        ["/jsonrpc", "/id", "/method", "/result/-", "/error/-", "/params/name", "/params/uri", "/params/_meta"];
    pointers.into_iter().fold(Shape::default(), Shape::with_pointer)
});

pub struct Message {
    pub value: Value,
    /// Whether it has too many values, so that `value` is only its envelope.
    pub is_abridged: bool,
    /// Where its text is in the body.
    pub span: Range<usize>,
}

pub enum Messages {
    One(Message),
    Batch(Vec<Message>),
}

pub fn no_batch() -> Fault {
    let rule = format!("Only 2025-03-26 has batches, of 1 to {BATCH_CALLS} calls; send each call by itself.");
    Fault::malformed(-32600, rule)
}

pub fn too_many_values() -> String {
    format!("The request has more than {VALUES} JSON values; send less.")
}

pub fn parse(body: &str) -> Result<Messages, Fault> {
    let (mut room, mut room_for_envelopes) = (VALUES, VALUES);
    let mut message = |text: &str| {
        let (parsed, is_abridged) = match Shape::whole().parse(text, &mut room) {
            Err(Unread::TooMany) => (ENVELOPE.parse(text, &mut room_for_envelopes), true),
            parsed => (parsed, false),
        };
        match parsed {
            Ok(value) => Ok(Message { value, is_abridged, span: json::span(body, text) }),
            Err(Unread::TooMany) => Err(Fault::malformed(-32600, too_many_values())),
            Err(Unread::Json(error)) => Err(Fault::malformed(-32700, format!("The body is not JSON: {error}."))),
        }
    };
    let mut texts = Vec::new();
    match json::each_item(body, |text| texts.extend((texts.len() <= BATCH_CALLS).then_some(text))) {
        None => message(body).map(Messages::One),
        Some(()) if !(1..=BATCH_CALLS).contains(&texts.len()) => Err(no_batch()),
        Some(()) => texts.into_iter().map(message).collect::<Result<_, _>>().map(Messages::Batch),
    }
}
