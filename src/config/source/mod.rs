//! `[[sources]]`. Each has a `kind`, which for a provider's webhooks is a preset in `providers.toml`.

mod place;
mod rule;
mod webhook;

use serde_json::{Value, json};

pub use self::place::{Names, Part, Place, Places, Pointer};
pub use self::rule::{Answer, Conditions, Map, Mapped, Rule};
pub use self::webhook::{Algorithm, Covered, Encoding, KeyForm, Webhook};
use super::load::{Mistakes, tables};

pub fn read_all(tree: &Value, mistakes: &mut Mistakes) -> Vec<Webhook> {
    let kinds = json!(include_str!("providers.toml").parse::<toml::Table>().expect("the table of providers is TOML"));
    let (mut sources, mut names) = (Vec::new(), Vec::new());
    for (path, table) in tables(tree, "sources") {
        let at = |key| format!("{path}.{key}");
        let Some((preset, table)) =
            table["kind"].as_str().and_then(|kind| kinds[kind].as_object()).zip(table.as_object())
        else {
            let known: Vec<_> = kinds.as_object().into_iter().flatten().map(|(kind, _)| kind.as_str()).collect();
            mistakes.add(&at("kind"), format!("give one of {}", known.join(", ")));
            continue;
        };
        let name = table.get("name").and_then(Value::as_str).unwrap_or_default();
        mistakes.require(
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)),
            &at("name"),
            "give a name of letters, digits, - and _; it becomes the path /ingest/NAME",
        );
        mistakes.require(!names.contains(&name), &at("name"), "an earlier source has this name too");
        names.push(name);
        sources.extend(Webhook::read(preset, table, &path, mistakes));
    }
    sources
}
