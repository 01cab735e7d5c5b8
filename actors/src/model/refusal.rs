//! Why a client's request is refused or its subscription ended.

use std::time::Duration;

use crate::model::error::StoreError;
use crate::model::failure::CallbackError;
use crate::model::json::excerpt;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    #[error("There is no event type {}; events/list shows the ones on offer.", excerpt(.0))]
    UnknownEvent(String),
    #[error("There is no such subscription; give the name, arguments and delivery.url that made it.")]
    UnknownSubscription,
    #[error("This login lacks the scope {}; sign in again with it, or ask the operator to add it.", .0.join(" and "))]
    MissingScopes(Vec<String>),
    #[error("{0}")]
    Pinned(String),
    #[error("The server behind this endpoint belongs to another workspace than this login's.")]
    OtherWorkspace,
    #[error("This login has been revoked; sign in again.")]
    Revoked,
    #[error("{0}")]
    Invalid(String),
    #[error("The limit of {max} {limit} is reached; end one first, or ask the operator to raise it.")]
    Exhausted { limit: &'static str, max: u64 },
    #[error("This login may have {max} callbacks verified in a minute; try again in {} ms.", retry_after.as_millis())]
    TooManyChallenges { max: u64, retry_after: Duration },
    #[error("The delivery mode {} is not offered here; see `delivery` in events/list, and use the method of that mode.", excerpt(.0))]
    UnsupportedMode(String),
    #[error("The filters of this event type have changed; read events/list and subscribe again.")]
    SchemaChanged,
    #[error("A field of this event type's payload is gone or has another type; read events/list and subscribe again.")]
    PayloadChanged,
    #[error("The callback was not verified: {}", .0.failure.advice())]
    Callback(#[source] CallbackError),
    #[error("The router cannot use its storage just now, and nothing was changed; try again shortly.")]
    Store(#[from] StoreError),
}
