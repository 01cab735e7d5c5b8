//! Event ids, which are always safe in a header and in JSON.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::model::cursor::Cursor;

const PREFIX: &str = "evt_";

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EventId(String);

impl EventId {
    pub(super) const MADE_LENGTH: usize = PREFIX.len() + Cursor::LENGTH;

    /// The source's own id where it is safe, else a stable mapping of it.
    pub fn given(text: &str) -> Self {
        let is_safe = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'));
        if is_safe && (1..=128).contains(&text.len()) { Self(text.into()) } else { Self::hashed(text) }
    }

    pub fn hashed(text: &str) -> Self {
        Self(format!("{PREFIX}{}", hex::encode(&Sha256::digest(text)[..20])))
    }

    /// An id for an event that came without one. It names its place, so it needs no index.
    pub fn made(place: Cursor) -> Self {
        Self(format!("{PREFIX}{place}"))
    }

    /// Where the event is, if this has the form of a made id.
    pub fn place(&self) -> Option<Cursor> {
        self.0.strip_prefix(PREFIX)?.parse().ok()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn any_id_becomes_a_safe_one_that_maps_to_itself(text in ".{1,200}") {
            let id = EventId::given(&text);
            prop_assert!(id.0.len() <= 128 && id.0.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte)));
            prop_assert_eq!(EventId::given(id.as_str()), id.clone());
            prop_assert_ne!(EventId::given(&format!("{text}.")), id);
        }
    }
}
