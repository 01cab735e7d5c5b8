//! A subscription's id, and the partition that it falls in.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::model::url::CallbackUrl;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SubscriptionId(pub [u8; 16]);

impl SubscriptionId {
    /// `arguments` is canonical JSON.
    pub fn derive(login: &str, url: &CallbackUrl, name: &str, arguments: &str) -> Self {
        let parts = [login, url.as_str(), name, arguments];
        let digest = parts
            .iter()
            .fold(Sha256::new(), |hash, part| hash.chain_update((part.len() as u64).to_be_bytes()).chain_update(part))
            .finalize();
        Self(std::array::from_fn(|index| digest[index]))
    }

    pub fn partition(self) -> usize {
        usize::from(self.0[0]) * Partitions::COUNT / 256
    }
}

impl fmt::Display for SubscriptionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = *b"sub_0123456789abcdef0123456789abcdef";
        hex::encode_to_slice(self.0, &mut text[4..]).map_err(|_| fmt::Error)?;
        f.write_str(str::from_utf8(&text).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for SubscriptionId {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text.strip_prefix("sub_").unwrap_or_default()).map(Self)
    }
}

/// A set of partitions. One router runs the subscriptions of each; alone, it has them all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Partitions(pub u64);

impl Partitions {
    pub const COUNT: usize = 64;
    pub const ALL: Self = Self(u64::MAX);

    pub fn contain(self, id: SubscriptionId) -> bool {
        self.0 >> id.partition() & 1 == 1
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..Self::COUNT).filter(move |partition| self.0 >> partition & 1 == 1)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl FromIterator<usize> for Partitions {
    fn from_iter<I: IntoIterator<Item = usize>>(partitions: I) -> Self {
        Self(partitions.into_iter().fold(0, |set, partition| set | 1 << partition))
    }
}
