//! What a callback needs: a certificate, and a check of signatures that shares no code with the product.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use rustls::pki_types::PrivateKeyDer;

pub fn secret(seed: u8) -> String {
    format!("whsec_{}", BASE64_STANDARD.encode([seed; 32]))
}

pub fn mac(key: &[u8], parts: &[&[u8]]) -> Vec<u8> {
    parts
        .iter()
        .fold(Hmac::<sha2::Sha256>::new_from_slice(key).unwrap(), |mac, part| mac.chain_update(part))
        .finalize()
        .into_bytes()
        .to_vec()
}

/// The Standard Webhooks signature made with `secret(seed)`.
pub fn signature(seed: u8, id: &[u8], timestamp: &[u8], body: &[u8]) -> String {
    format!("v1,{}", BASE64_STANDARD.encode(mac(&[seed; 32], &[id, b".", timestamp, b".", body])))
}

pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

pub struct Certificate {
    pub pem: String,
    pub key_pem: String,
    pub server: Arc<rustls::ServerConfig>,
}

pub fn certificate() -> Certificate {
    changed_certificate(|_| ())
}

pub fn changed_certificate(change: fn(&mut rcgen::CertificateParams)) -> Certificate {
    let mut params = rcgen::CertificateParams::new(["127.0.0.1", "::1", "localhost"].map(String::from)).unwrap();
    change(&mut params);
    let signing_key = rcgen::KeyPair::generate().unwrap();
    let made = rcgen::CertifiedKey { cert: params.self_signed(&signing_key).unwrap(), signing_key };
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    let server = rustls::ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![made.cert.der().clone()], key)
        .unwrap();
    Certificate { pem: made.cert.pem(), key_pem: made.signing_key.serialize_pem(), server: server.into() }
}
