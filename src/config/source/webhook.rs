//! A source that takes a provider's webhooks: how they are signed, and the rules by which they are read.

use std::time::Duration;

use serde::Deserialize;
use serde_aux::serde_introspection::serde_introspect;
use serde_json::{Map, Value};

use super::place::{Names, Places, pieces};
use super::rule::Rule;
use crate::config::load::{Mistakes, read};

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Algorithm {
    #[default]
    HmacSha256,
    HmacSha1,
    Ed25519,
    /// With SHA-256, and the signature in DER.
    EcdsaP256,
    /// The header holds the secret itself.
    Token,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    Hex,
    Base64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KeyForm {
    /// The secret's text is the key.
    #[default]
    Text,
    /// The key is the base64 after `whsec_`.
    Whsec,
    Hex,
    /// With or without the lines of PEM around it.
    Base64,
}

/// A part of the text that is signed.
#[derive(Clone, Debug, PartialEq)]
pub enum Covered {
    Text(String),
    Body,
    /// A form's fields, sorted, with each name followed by its value.
    Form,
    Url,
    Timestamp,
    Id,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Signed(pub Vec<Covered>);

impl Default for Signed {
    fn default() -> Self {
        Self(vec![Covered::Body])
    }
}

impl TryFrom<String> for Signed {
    type Error = String;

    fn try_from(template: String) -> Result<Self, String> {
        let mut parts = Vec::new();
        for (text, name) in pieces(&template)? {
            parts.push(Covered::Text(text.into()));
            parts.push(match name {
                None => break,
                Some("body") => Covered::Body,
                Some("form") => Covered::Form,
                Some("url") => Covered::Url,
                Some("timestamp") => Covered::Timestamp,
                Some("id") => Covered::Id,
                Some(other) => {
                    return Err(format!(
                        "{{{other}}} is none of {{body}}, {{form}}, {{url}}, {{timestamp}} and {{id}}"
                    ));
                }
            });
        }
        match parts.iter().filter(|part| matches!(part, Covered::Body | Covered::Form)).count() {
            1 => Ok(Self(parts)),
            _ => Err("the signed text must hold {body}, once, or else {form}".into()),
        }
    }
}

/// The parameters of the GET by which a provider checks the address.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Handshake {
    /// Must equal the secret in `verify_token_env`.
    pub token: String,
    /// Is the answer.
    pub echo: String,
    /// Other parameters, with the values that they must have.
    #[serde(default)]
    pub when: std::collections::BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Webhook {
    pub name: String,
    pub kind: String,
    pub secret_env: Names,
    pub verify_token_env: Option<String>,
    pub handshake: Option<Handshake>,

    pub algorithm: Algorithm,
    pub header: Names,
    pub encoding: Encoding,
    pub key: KeyForm,
    pub signature_prefix: String,
    pub separator: Option<char>,
    pub signed: Signed,
    /// A parameter of the signed URL that has the SHA-256 of a body which is no form.
    pub body_hash_parameter: Option<String>,
    pub timestamp_header: Names,
    pub timestamp_prefix: Option<String>,
    pub timestamp_field: Places,
    #[serde(with = "humantime_serde")]
    pub tolerance: Option<Duration>,
    /// For how long the provider may send a request again with its first timestamp.
    #[serde(with = "humantime_serde")]
    pub retries_for: Duration,

    pub form: bool,
    pub form_field: Option<String>,
    /// The keys of a rule that stand in the source itself. Each of `rules` begins with them.
    #[serde(skip)]
    pub defaults: Rule,
    #[serde(skip)]
    pub rules: Vec<Rule>,
}

/// Puts `keys` over `base`. A map gains members, one way to give the type replaces the others, and any other value is replaced.
fn overlay(base: &mut Map<String, Value>, keys: &Map<String, Value>) {
    const TYPE_KEYS: [&str; 3] = ["type", "type_header", "type_field"];
    if TYPE_KEYS.iter().any(|key| keys.contains_key(*key)) {
        base.retain(|key, _| !TYPE_KEYS.contains(&key.as_str()));
    }
    for (key, value) in keys {
        match (base.get_mut(key), value) {
            (Some(Value::Object(map)), Value::Object(more)) if key == "map" => map.extend(more.clone()),
            _ => drop(base.insert(key.clone(), value.clone())),
        }
    }
}

impl Webhook {
    /// The keys of `table` count before those of its preset, and of the preset's rules.
    pub(super) fn read(
        preset: &Map<String, Value>,
        table: &Map<String, Value>,
        path: &str,
        mistakes: &mut Mistakes,
    ) -> Option<Self> {
        let (own_keys, rule_keys) = (serde_introspect::<Self>(), serde_introspect::<Rule>());
        let mut keys = preset.clone();
        overlay(&mut keys, table);
        let tables = keys.remove("rules");
        let mut overrides = table.clone();
        overrides.retain(|key, _| rule_keys.contains(&key.as_str()) && !table.contains_key("rules"));
        let (mut own, mut defaults) = (Map::new(), Map::new());
        for (key, value) in keys {
            if own_keys.contains(&key.as_str()) {
                own.insert(key, value);
            } else if rule_keys.contains(&key.as_str()) {
                defaults.insert(key, value);
            } else {
                let known = [own_keys, rule_keys, &["rules"]].concat().join("`, `");
                mistakes.add(&format!("{path}.{key}"), format!("unknown key `{key}`, expected one of `{known}`"));
            }
        }
        let before = mistakes.count();
        let (source, rule) = (read::<Self>(own.into(), path, mistakes), read(defaults.clone().into(), path, mistakes));
        let mut source = Self { defaults: rule?, ..source? };
        // A key that could not be read would be reported again as missing, and once for each rule.
        if mistakes.count() > before {
            return Some(source);
        }
        source.check(&|key| format!("{path}.{key}"), mistakes);

        let tables = tables.unwrap_or_else(|| serde_json::json!([{}]));
        let tables: Vec<Map<_, _>> = read(tables, &format!("{path}.rules"), mistakes)?;
        mistakes.require(!tables.is_empty(), &format!("{path}.rules"), "give at least one rule, or leave the key out");
        for (index, table) in tables.into_iter().enumerate() {
            let rule_path = format!("{path}.rules.{index}");
            let at = |key: &str| format!("{}.{key}", if table.contains_key(key) { &rule_path } else { path });
            let mut keys = defaults.clone();
            overlay(&mut keys, &table);
            overlay(&mut keys, &overrides);
            let rule = read::<Rule>(keys.into(), &rule_path, mistakes)?;
            rule.check(&at, mistakes);
            source.rules.push(rule);
        }
        Some(source)
    }

    pub fn signs(&self, part: &Covered) -> bool {
        self.signed.0.contains(part)
    }

    fn check(&self, at: &impl Fn(&str) -> String, mistakes: &mut Mistakes) {
        let message = "name the environment variable that holds the secret, or a list of two while it is rotated";
        mistakes.require((1..=2).contains(&self.secret_env.all().len()), &at("secret_env"), message);
        mistakes.require(!self.header.is_empty(), &at("header"), "name the header that holds the signature");
        mistakes.require(
            self.handshake.is_some() == self.verify_token_env.is_some(),
            &at("verify_token_env"),
            "a handshake goes together with verify_token_env, the variable that holds its token",
        );
        mistakes.require(
            !self.signs(&Covered::Id) || !self.defaults.id_header.is_empty(),
            &at("signed"),
            "{id} needs id_header",
        );
        let is_in_header = !self.timestamp_header.is_empty() || self.timestamp_prefix.is_some();
        mistakes.require(
            self.signs(&Covered::Timestamp) == is_in_header,
            &at("signed"),
            "{timestamp} in `signed` goes together with timestamp_header or timestamp_prefix, since a time that is not signed proves nothing",
        );
        mistakes.require(
            self.algorithm != Algorithm::Token || self.signed.0 == Signed::default().0,
            &at("signed"),
            "a token signs nothing; remove this key",
        );
        mistakes.require(
            self.body_hash_parameter.is_none() || self.signs(&Covered::Url) && self.signs(&Covered::Form),
            &at("body_hash_parameter"),
            "this needs {url} and {form} in `signed`",
        );
        let is_in_body = self.timestamp_field.all.iter().all(|place| place.height() == 0);
        mistakes.require(is_in_body, &at("timestamp_field"), "this is read from the whole body, so it has no `..`");
        let has_public_key = matches!(self.algorithm, Algorithm::Ed25519 | Algorithm::EcdsaP256);
        mistakes.require(
            !has_public_key || matches!(self.key, KeyForm::Hex | KeyForm::Base64),
            &at("key"),
            "say how the public key is written: \"hex\" or \"base64\"",
        );
    }
}
