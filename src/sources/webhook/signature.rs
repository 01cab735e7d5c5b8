//! Whether a request comes from the provider, and is recent.

use std::time::Duration;

use actix_web::http::header::HeaderMap;
use anyhow::Context;
use aws_lc_rs::hmac;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1, ED25519, ParsedPublicKey};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rookery_actors::model::json::excerpt;
use rookery_actors::model::secret::decode_secret;
use rookery_actors::model::time::Moment;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::Request;
use super::form::Form;
use crate::config::secret_from;
use crate::config::source::{Algorithm, Covered, Encoding, KeyForm, Names, Part, Place, Webhook};
use crate::web::problem::Problem;

/// What Standard Webhooks, Stripe and Slack allow.
const TOLERANCE: Duration = Duration::from_secs(300);
/// As seconds this is the year 5138, and as milliseconds 1973.
const MILLISECONDS_FROM: u64 = 100_000_000_000;
/// The signatures in one header that are tried with a public key. Each try reads the whole body.
const PUBLIC_TRIES: usize = 4;

pub enum Key {
    Mac(Box<hmac::Key>),
    Public(ParsedPublicKey),
    Token(Token),
}

/// A secret that is compared by its hash, so that the time taken tells nothing of it, not even its length.
pub struct Token([u8; 32]);

impl Token {
    pub fn new(secret: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(secret).into())
    }

    pub fn equals(&self, given: &str) -> bool {
        self.0.ct_eq(&Self::new(given).0).into()
    }
}

impl Key {
    pub fn from_variable(source: &Webhook, variable: &str) -> anyhow::Result<Self> {
        let owner = format!("the source {:?}", source.name);
        let form = match source.key {
            KeyForm::Text => "text",
            KeyForm::Whsec => "whsec_ followed by base64",
            KeyForm::Hex => "hex",
            KeyForm::Base64 => "base64",
        };
        let wanted = match source.algorithm {
            Algorithm::Ed25519 => format!("the provider's public Ed25519 key, as {form},"),
            Algorithm::EcdsaP256 => format!("the provider's public P-256 key, as {form},"),
            _ => form.into(),
        };
        Self::new(source, &secret_from(variable, &owner)?)
            .with_context(|| format!("{owner} needs {wanted} in {variable}"))
    }

    fn new(source: &Webhook, secret: &str) -> Option<Self> {
        let key = match source.key {
            KeyForm::Text => secret.into(),
            KeyForm::Whsec => decode_secret(secret)?,
            KeyForm::Hex => hex::decode(secret.trim()).ok()?,
            KeyForm::Base64 => {
                let inside_pem = secret.split("-----").nth(2).unwrap_or(secret);
                BASE64_STANDARD.decode(inside_pem.split_whitespace().collect::<String>()).ok()?
            }
        };
        Some(match source.algorithm {
            _ if key.is_empty() => return None,
            Algorithm::HmacSha256 => Self::Mac(hmac::Key::new(hmac::HMAC_SHA256, &key).into()),
            Algorithm::HmacSha1 => Self::Mac(hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, &key).into()),
            Algorithm::Ed25519 => Self::Public(ParsedPublicKey::new(&ED25519, key).ok()?),
            Algorithm::EcdsaP256 => Self::Public(ParsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, key).ok()?),
            Algorithm::Token => Self::Token(Token::new(key)),
        })
    }

    fn has_signed(&self, parts: &[&[u8]], signatures: &[Vec<u8>]) -> bool {
        match self {
            Self::Mac(key) => {
                let mut mac = hmac::Context::with_key(key);
                parts.iter().for_each(|part| mac.update(part));
                let expected = mac.sign();
                signatures.iter().any(|given| given.ct_eq(expected.as_ref()).into())
            }
            Self::Public(key) => {
                let text = parts.concat();
                signatures.iter().take(PUBLIC_TRIES).any(|given| key.verify_sig(&text, given).is_ok())
            }
            Self::Token(_) => false,
        }
    }
}

fn header<'a>(headers: &'a HeaderMap, names: &Names) -> Option<&'a str> {
    names.all().iter().find_map(|name| headers.get(name.as_str())?.to_str().ok())
}

pub fn epoch_time(text: &str) -> Option<Moment> {
    text.parse().ok().map(|number: u64| Moment(if number < MILLISECONDS_FROM { number * 1000 } else { number }))
}

pub struct Verifier<'a> {
    pub source: &'a Webhook,
    pub keys: &'a [Key],
}

impl Verifier<'_> {
    /// Returns the signature's header. Without one, or with a wrong token, the body need not be read.
    pub fn admit<'h>(&self, headers: &'h HeaderMap) -> Result<&'h str, Problem> {
        let source = self.source;
        let name = &source.header.all()[0];
        let given = header(headers, &source.header).ok_or_else(|| {
            Problem::unauthorized(format!(
                "The request has no {name} header; set the webhook's secret at the provider."
            ))
        })?;
        let token = given.strip_prefix(&source.signature_prefix);
        let is_right = |key: &Key| matches!((key, token), (Key::Token(secret), Some(token)) if secret.equals(token));
        if source.algorithm == Algorithm::Token && !self.keys.iter().any(is_right) {
            let cause = "the provider and the router must have the same secret";
            return Err(Problem::unauthorized(format!("The token in {name} does not match; {cause}.")));
        }
        Ok(given)
    }

    /// Returns the form if that is what was signed. Nothing else of the body may then be read.
    pub fn verify<'b>(&self, request: &'b Request, body: &'b [u8]) -> Result<Option<Form<'b>>, Problem> {
        let (source, headers) = (self.source, &request.headers);
        let items = self.admit(headers)?.split(source.separator.unwrap_or(' ')).map(str::trim);
        if source.algorithm == Algorithm::Token {
            return Ok(None);
        }
        let decode = |item: &str| match (item.strip_prefix(&source.signature_prefix)?, source.encoding) {
            (text, Encoding::Hex) => hex::decode(text).ok(),
            (text, Encoding::Base64) => BASE64_STANDARD.decode(text).ok(),
        };
        let signatures: Vec<_> = items.clone().filter_map(decode).collect();
        let in_items = || items.clone().find_map(|item| item.strip_prefix(source.timestamp_prefix.as_ref()?));
        let time = header(headers, &source.timestamp_header).or_else(in_items).unwrap_or_default();
        let form = self.signed_form(request, body)?;

        let is_signed_for = |url: &String| {
            let mut parts = Vec::<&[u8]>::new();
            for part in &source.signed.0 {
                match part {
                    Covered::Text(text) => parts.push(text.as_bytes()),
                    Covered::Body => parts.push(body),
                    // The fields of a GET are in the URL.
                    Covered::Form if request.is_get => {}
                    Covered::Form => parts.extend(
                        form.iter()
                            .flat_map(|form| &form.0)
                            .flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]),
                    ),
                    Covered::Url => parts.push(url.as_bytes()),
                    Covered::Timestamp => parts.push(time.as_bytes()),
                    Covered::Id => parts.push(self.id(headers)),
                }
            }
            self.keys.iter().any(|key| key.has_signed(&parts, &signatures))
        };
        let urls = if source.signs(&Covered::Url) { request.spellings() } else { vec![String::new()] };
        if !urls.iter().any(is_signed_for) {
            let about_url = if source.signs(&Covered::Url) {
                format!(" The provider must also call {}; see server.public_url.", excerpt(request.address()))
            } else {
                String::new()
            };
            return Err(Problem::unauthorized(format!(
                "The signature does not match; the provider and the router must have the same secret, and nothing between them may change the body.{about_url}"
            )));
        }
        if source.signs(&Covered::Timestamp) {
            self.require_fresh(Some(time), request.at)?;
        }
        Ok(form)
    }

    fn id<'h>(&self, headers: &'h HeaderMap) -> &'h [u8] {
        let value = |place: &Place| match place {
            Place::Template(parts) => parts.iter().find_map(|part| match part {
                Part::Header(name) => headers.get(name),
                _ => None,
            }),
            Place::Field(_) => None,
        };
        self.source.defaults.id_header.all.iter().find_map(value).map_or(&[], |value| value.as_bytes())
    }

    fn signed_form<'b>(&self, request: &'b Request, body: &'b [u8]) -> Result<Option<Form<'b>>, Problem> {
        if !self.source.signs(&Covered::Form) {
            return Ok(None);
        }
        let query = Form::new(request.query().as_bytes())?;
        match self.source.body_hash_parameter.as_ref().and_then(|name| Some((name, query.get(name)?))) {
            _ if request.is_get => Ok(Some(query.canonical())),
            None => Ok(Some(Form::new(body)?.canonical())),
            Some((_, hash)) if hash.eq_ignore_ascii_case(&hex::encode(Sha256::digest(body))) => Ok(None),
            Some((name, _)) => Err(Problem::unauthorized(format!("The body does not match {name} in the URL."))),
        }
    }

    pub fn require_fresh(&self, time: Option<&str>, now: Moment) -> Result<(), Problem> {
        let ahead = self.source.tolerance.unwrap_or(TOLERANCE);
        let behind = self.source.tolerance.unwrap_or(TOLERANCE.saturating_add(self.source.retries_for));
        let time = time.and_then(epoch_time);
        if time.is_some_and(|time| time.since(now) <= ahead && now.since(time) <= behind) {
            return Ok(());
        }
        Err(Problem::unauthorized(format!(
            "The signed timestamp is not within {} of now; check the router's clock.",
            humantime::format_duration(if time > Some(now) { ahead } else { behind })
        )))
    }
}

#[cfg(test)]
mod tests {
    use actix_web::http::header::HeaderName;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn no_change_to_a_signed_request_passes(at in 0usize..200, byte in b'!'..b'~') {
            let settings = r#"{"header": "s", "separator": ",", "signature_prefix": "v1=", "timestamp_prefix": "t=", "signed": "{timestamp}.{body}"}"#;
            let source = serde_json::from_str(settings).unwrap();
            let keys = ["old", "new"].map(|secret| Key::new(&source, secret).unwrap());
            let verifies = |text: &[u8]| {
                let (signature, body) = text.split_at(text.len() - 7);
                let headers = [(HeaderName::from_static("s"), signature.try_into().unwrap())].into_iter().collect();
                let request = Request { headers, url: String::new(), is_get: false, at: Moment(1_800_000_000_000) };
                Verifier { source: &source, keys: &keys }.verify(&request, body).is_ok()
            };
            let mac = rookery_actors::model::secret::hmac(b"new", [b"1800000000.{\"a\":1}"]);
            let good = format!("t=1800000000,v1={}{{\"a\":1}}", hex::encode(mac)).into_bytes();
            let mut changed = good.clone();
            changed[at % good.len()] = byte;
            prop_assert!(verifies(&good));
            prop_assert!(!verifies(&changed) || changed.eq_ignore_ascii_case(&good));
        }
    }
}
