//! `[[sources]]`: how a provider signs its webhooks, and where it puts type, id and payload.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::check_tenant;
use super::load::{Mistakes, read, tables};

/// One name or several, of which the first that is there counts.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Names {
    One(String),
    Many(Vec<String>),
    #[default]
    #[serde(skip)]
    None,
}

impl Names {
    pub fn all(&self) -> &[String] {
        match self {
            Self::One(name) => std::slice::from_ref(name),
            Self::Many(names) => names,
            Self::None => &[],
        }
    }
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
}

/// A provider's check of the address, answered with a value from its request.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Echo {
    #[serde(rename = "type")]
    pub kind: String,
    pub field: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Source {
    pub name: String,
    kind: String,
    pub secret_env: Names,
    pub workspace: Option<String>,
    pub workspace_field: Names,
    pub prefix: String,

    pub header: Names,
    pub encoding: Encoding,
    pub key: KeyForm,
    pub signature_prefix: String,
    pub separator: Option<char>,
    pub signed: Option<String>,
    pub timestamp_header: Names,
    pub timestamp_prefix: Option<String>,
    pub timestamp_field: Names,
    #[serde(with = "humantime_serde")]
    pub tolerance: Option<Duration>,

    pub type_header: Names,
    pub type_field: Names,
    pub action_field: Names,
    pub id_header: Names,
    pub id_field: Names,
    pub time_field: Names,
    pub data_field: Names,
    pub form_field: Option<String>,
    pub echo: Option<Echo>,
}

pub fn read_all(tree: &Value, mistakes: &mut Mistakes) -> Vec<Source> {
    let kinds = json!(include_str!("providers.toml").parse::<toml::Table>().expect("the table of providers is TOML"));
    let mut sources = Vec::<Source>::new();
    for (path, table) in tables(tree, "sources") {
        let at = |key| format!("{path}.{key}");
        let Some(mut keys) = table["kind"].as_str().and_then(|kind| kinds[kind].as_object()).cloned() else {
            let known: Vec<_> = kinds.as_object().into_iter().flatten().map(|(kind, _)| kind.as_str()).collect();
            mistakes.add(&at("kind"), format!("give one of {}", known.join(", ")));
            continue;
        };
        keys.extend(table.as_object().cloned().unwrap_or_default());
        let Some(source) = read::<Source>(keys.into(), &path, mistakes) else { continue };
        let is_plain = !source.name.is_empty()
            && source.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        mistakes.require(
            is_plain,
            &at("name"),
            "give a name of letters, digits, - and _; it becomes the path /ingest/NAME",
        );
        mistakes.require(
            sources.iter().all(|other| other.name != source.name),
            &at("name"),
            "an earlier source has this name too",
        );
        source.check(&at, mistakes);
        sources.push(source);
    }
    sources
}

impl Source {
    fn check(&self, at: &impl Fn(&'static str) -> String, mistakes: &mut Mistakes) {
        let has = |names: &Names| !names.all().is_empty();
        let message = "name the environment variable that holds the secret, or a list of two while it is rotated";
        mistakes.require((1..=2).contains(&self.secret_env.all().len()), &at("secret_env"), message);
        mistakes.require(has(&self.header), &at("header"), "name the header that holds the signature");
        mistakes.require(
            has(&self.type_header) || has(&self.type_field),
            &at("type_field"),
            "say where the event's type is, with type_header or type_field",
        );
        mistakes.require(
            self.workspace.is_none() || !has(&self.workspace_field),
            &at("workspace_field"),
            "give workspace or workspace_field, not both",
        );
        if let Some(workspace) = &self.workspace {
            mistakes.check(&at("workspace"), check_tenant("workspace", workspace));
        }
        let signed = self.signed.as_deref().unwrap_or("{body}");
        mistakes.require(
            signed.matches("{body}").count() == 1,
            &at("signed"),
            "the signed text must hold {body}, once",
        );
        mistakes.require(!signed.contains("{id}") || has(&self.id_header), &at("signed"), "{id} needs id_header");
        let is_in_header = has(&self.timestamp_header) || self.timestamp_prefix.is_some();
        let message = "{timestamp} in `signed` goes together with timestamp_header or timestamp_prefix, since a time that is not signed proves nothing";
        mistakes.require(signed.contains("{timestamp}") == is_in_header, &at("signed"), message);
        let fields = [
            ("workspace_field", &self.workspace_field),
            ("timestamp_field", &self.timestamp_field),
            ("type_field", &self.type_field),
            ("action_field", &self.action_field),
            ("id_field", &self.id_field),
            ("time_field", &self.time_field),
            ("data_field", &self.data_field),
        ];
        for (key, pointers) in fields {
            mistakes.require(
                pointers.all().iter().all(|pointer| pointer.starts_with('/')),
                &at(key),
                "give a JSON pointer, which starts with \"/\"",
            );
        }
    }
}
