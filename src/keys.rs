//! Bearer keys of logins, sources and operators. Only their hashes are stored.

use rookery_actors::model::time::Moment;
use rookery_actors::store::{Directory, Record, StoreResult};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    Login,
    Source,
    Operator,
}

impl KeyKind {
    pub fn prefix(self) -> &'static str {
        match self {
            Self::Login => "lgn",
            Self::Source => "src",
            Self::Operator => "opr",
        }
    }

    /// Whether the text is a whole key of this kind, be it in force or not.
    pub fn has_form_of(self, text: &str) -> bool {
        let parts: Vec<_> = text.split('_').collect();
        matches!(parts[..], ["rk", kind, id, secret] if kind == self.prefix() && (id.len(), secret.len()) == (23, 64))
    }

    pub fn tag(self) -> String {
        format!("kind:{}", self.prefix())
    }
}

/// A key reads `rk_<id>_<secret>`. A login's key has the login's id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Key {
    pub id: String,
    pub name: String,
    pub workspace: String,
    pub created_at: Moment,
    hash: String,
}

impl Record for Key {
    const KIND: &str = "key";
    const IS_FIXED: bool = true;

    fn id(&self) -> &str {
        &self.id
    }

    fn tags(&self) -> Vec<String> {
        vec![format!("kind:{}", self.id.split('_').next().unwrap_or_default()), format!("workspace:{}", self.workspace)]
    }
}

impl Key {
    /// Returns the record to store, and the key to show once.
    pub fn new(kind: KeyKind, name: &str, workspace: &str) -> (Self, String) {
        let (id, created_at) = (new_id(kind.prefix()), Moment::now());
        let text = format!("rk_{id}_{}", crate::secrets::random_token());
        (Self { id, name: name.into(), workspace: workspace.into(), created_at, hash: hash_of(&text) }, text)
    }

    pub fn is(&self, kind: KeyKind) -> bool {
        self.id.starts_with(kind.prefix())
    }

    pub async fn find(directory: &Directory, kind: KeyKind, text: &str) -> StoreResult<Option<Self>> {
        Ok(Self::of_any_kind(directory, text).await?.filter(|key| key.is(kind)))
    }

    pub async fn of_any_kind(directory: &Directory, text: &str) -> StoreResult<Option<Self>> {
        let Some((id, _)) = text.strip_prefix("rk_").and_then(|rest| rest.rsplit_once('_')) else { return Ok(None) };
        Ok(directory.get::<Self>(id).await?.filter(|key| is_hash_of(&key.hash, text)))
    }
}

/// The time comes first, so that lists are in the order of creation.
pub fn new_id(prefix: &str) -> String {
    format!("{prefix}_{:011x}{}", Moment::now().0, hex::encode(rand::random::<[u8; 6]>()))
}

/// What is stored in place of a key or a client's secret.
pub fn hash_of(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

pub fn is_hash_of(hash: &str, secret: &str) -> bool {
    hex::decode(hash).is_ok_and(|hash| hash.ct_eq(&Sha256::digest(secret)).into())
}

/// The same id whenever the parts are the same.
pub fn derived_id(prefix: &str, parts: &[&str]) -> String {
    format!("{prefix}_{}", hex::encode(&Sha256::digest(serde_json::json!(parts).to_string())[..16]))
}
