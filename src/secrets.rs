//! The router's own two keys, and encryption with the secret one.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use chacha20poly1305::aead::{Aead, Payload};
use chacha20poly1305::{KeyInit, XChaCha20Poly1305};
use rookery_actors::model::secret::hmac;

use crate::files::write_private;

pub const ADMIN_FILE: &str = "admin.key";
pub const SECRET_FILE: &str = "secret.key";
pub const ADMIN_VARIABLE: &str = "ROOKERY_ADMIN_KEY";
pub const SECRET_VARIABLE: &str = "ROOKERY_SECRET_KEY";
const ADMIN_PREFIX: &str = "rk_admin_";

/// 256 random bits that are safe in URLs, headers and shells.
pub fn random_token() -> String {
    hex::encode(rand::random::<[u8; 32]>())
}

/// A key from its environment variable, else from its file.
fn find(variable: &str, file: &Path) -> Result<Option<String>> {
    let text = match std::env::var(variable).ok().filter(|key| !key.trim().is_empty()) {
        Some(key) => key,
        None => match std::fs::read_to_string(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.with_context(|| format!("cannot read {}", file.display()))?,
        },
    };
    if text.trim().is_empty() {
        bail!("{} is empty; put the key in it, or remove it", file.display());
    }
    Ok(Some(text.trim().into()))
}

pub fn find_admin_key(dir: &Path) -> Result<Option<String>> {
    let file = dir.join(ADMIN_FILE);
    let key = find(ADMIN_VARIABLE, &file)?;
    // A file that Rookery wrote ends with a line break. What is left of one that was cut short can be guessed.
    if let Some(key) = key.as_ref().filter(|key| std::fs::read(&file).is_ok_and(|bytes| bytes == key.as_bytes())) {
        let is_short_token = |token: &str| token.len() < 64 && token.bytes().all(|byte| byte.is_ascii_hexdigit());
        if ADMIN_PREFIX.starts_with(key) || key.strip_prefix(ADMIN_PREFIX).is_some_and(is_short_token) {
            bail!("{} is cut short; put the whole key in it, or remove it to get a new one", file.display());
        }
    }
    Ok(key)
}

pub fn make_admin_key(dir: &Path) -> Result<String> {
    let key = format!("{ADMIN_PREFIX}{}", random_token());
    write_private(&dir.join(ADMIN_FILE), &key)?;
    Ok(key)
}

/// Encrypts and authenticates with the secret key.
#[derive(Clone)]
pub struct Sealer {
    key: [u8; 32],
    cipher: XChaCha20Poly1305,
}

impl Sealer {
    pub fn new(key: [u8; 32]) -> Self {
        Self { key, cipher: XChaCha20Poly1305::new(&hmac(&key, [b"seal"]).into()) }
    }

    pub fn find(dir: &Path) -> Result<Option<Self>> {
        let Some(text) = find(SECRET_VARIABLE, &dir.join(SECRET_FILE))? else { return Ok(None) };
        let key = BASE64_STANDARD.decode(text).ok().and_then(|key| key.try_into().ok());
        let hint = "must be the base64 of 32 bytes, as `openssl rand -base64 32` prints";
        Ok(Some(Self::new(
            key.with_context(|| format!("the secret key ({SECRET_VARIABLE}, else {SECRET_FILE}) {hint}"))?,
        )))
    }

    pub fn make(dir: &Path) -> Result<Self> {
        let key: [u8; 32] = rand::random();
        write_private(&dir.join(SECRET_FILE), &BASE64_STANDARD.encode(key))?;
        Ok(Self::new(key))
    }

    /// `purpose` is not stored, and has to be the same to open the result.
    pub fn seal(&self, purpose: &[u8], plain: &[u8]) -> Vec<u8> {
        let nonce: [u8; 24] = rand::random();
        let sealed = self.cipher.encrypt(&nonce.into(), Payload { msg: plain, aad: purpose });
        [&nonce[..], &sealed.expect("only 256 GiB are too much to encrypt")].concat()
    }

    pub fn open(&self, purpose: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, sealed) = sealed.split_first_chunk::<24>()?;
        self.cipher.decrypt(&(*nonce).into(), Payload { msg: sealed, aad: purpose }).ok()
    }

    /// A value that a client can hold and hand back, but neither read nor change.
    pub fn ticket(&self, purpose: &str, value: &impl serde::Serialize) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(self.seal(purpose.as_bytes(), &serde_json::to_vec(value).unwrap_or_default()))
    }

    pub fn redeem<T: serde::de::DeserializeOwned>(&self, purpose: &str, ticket: &str) -> Option<T> {
        serde_json::from_slice(&self.open(purpose.as_bytes(), &BASE64_URL_SAFE_NO_PAD.decode(ticket).ok()?)?).ok()
    }

    /// Stored with the data, to tell at once that a key is not the one that sealed it.
    pub fn check_value(&self) -> String {
        hex::encode(hmac(&self.key, [b"check"]))
    }

    pub fn require_same(&self, stored_check_value: &[u8]) -> Result<()> {
        if stored_check_value != self.check_value().as_bytes() {
            bail!(
                "the stored signing secrets were encrypted with another key; give that key in {SECRET_VARIABLE} or in {SECRET_FILE}"
            );
        }
        Ok(())
    }
}
