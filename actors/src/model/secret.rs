//! Signing secrets and Standard Webhooks signatures.

use std::fmt;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// HMAC-SHA256 of the parts, one after the other.
pub fn hmac(key: &[u8], parts: impl IntoIterator<Item: AsRef<[u8]>>) -> [u8; 32] {
    let mut mac = Hmac::<Sha256>::new_from_slice(key).expect("HMAC takes a key of any length");
    parts.into_iter().for_each(|part| mac.update(part.as_ref()));
    mac.finalize().into_bytes().into()
}

/// The key in a `whsec_` secret, of whatever length.
pub fn decode_secret(text: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD_NO_PAD.decode(text.strip_prefix("whsec_")?.trim_end_matches('=')).ok()
}

/// A store must encrypt what it serializes of this.
#[derive(Clone, Serialize, Deserialize)]
pub struct SigningSecret(Box<[u8]>);

impl SigningSecret {
    pub fn parse(text: &str) -> Option<Self> {
        decode_secret(text).filter(|key| (24..=64).contains(&key.len())).map(|key| Self(key.into()))
    }

    /// Adds this secret's signature to the value of a `webhook-signature` header.
    pub fn sign(&self, id: &str, timestamp: &str, body: &[&[u8]], header: &mut String) {
        header.push_str(if header.is_empty() { "v1," } else { " v1," });
        let before = [id, ".", timestamp, "."].map(str::as_bytes);
        BASE64_STANDARD.encode_string(hmac(&self.0, before.iter().chain(body)), header);
    }

    /// Tells secrets apart without giving them away.
    pub fn fingerprint(&self) -> String {
        hex::encode(&Sha256::digest(&self.0)[..6])
    }
}

impl PartialEq for SigningSecret {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl fmt::Debug for SigningSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SigningSecret({})", self.fingerprint())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_known_answer_of_standard_webhooks_holds() {
        let mut header = String::new();
        let secret = SigningSecret::parse("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw").unwrap();
        let body = [r#"{"test": "#, "2432232314}"].map(str::as_bytes);
        secret.sign("msg_p5jXN8AQM9LWM0D4loKWxJek", "1614265330", &body, &mut header);
        assert_eq!(header, "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn a_secret_has_24_to_64_bytes(key in proptest::collection::vec(any::<u8>(), 0..80)) {
            let parsed = SigningSecret::parse(&format!("whsec_{}", BASE64_STANDARD.encode(&key)));
            prop_assert_eq!(parsed.map(|secret| secret.0.to_vec()), (24..=64).contains(&key.len()).then_some(key));
        }
    }
}
