//! Providers' signatures, made as their documentation says.

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::hmac;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair};
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;

pub fn twilio_signature(token: &str, url: &str, fields: &[(&str, &str)]) -> String {
    let mut fields = fields.to_vec();
    fields.sort();
    let text: String = [url].into_iter().chain(fields.into_iter().flat_map(<[&str; 2]>::from)).collect();
    BASE64.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, token.as_bytes()), text.as_bytes()))
}

pub struct SendGrid(EcdsaKeyPair);

impl SendGrid {
    pub fn new() -> Self {
        Self(EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING).unwrap())
    }

    pub fn verification_key(&self) -> String {
        BASE64.encode(self.0.public_key().as_der().unwrap().as_ref())
    }

    pub fn headers(&self, time: i64, body: &[u8]) -> Vec<(&'static str, String)> {
        let text = [time.to_string().as_bytes(), body].concat();
        let signature = self.0.sign(&aws_lc_rs::rand::SystemRandom::new(), &text).unwrap();
        vec![
            ("x-twilio-email-event-webhook-signature", BASE64.encode(signature)),
            ("x-twilio-email-event-webhook-timestamp", time.to_string()),
        ]
    }
}
