//! `[[sources]]`. A `kind` is one that Rookery fetches, or a provider's preset in `providers.toml`.

mod fetched;
mod place;
mod rule;
mod schedule;
mod webhook;

use serde_json::{Value, json};

pub use self::fetched::{Address, Fetched, Kind, List, Mailbox};
pub use self::place::{Names, Part, Place, Places, Pointer};
pub use self::rule::{Answer, Conditions, Map, Mapped, Rule};
pub use self::schedule::Schedule;
pub use self::webhook::{Algorithm, Covered, Encoding, KeyForm, Webhook};
use super::Config;
use super::load::{Mistakes, tables};

pub fn is_fetched(kind: &str) -> bool {
    fetched::KINDS.iter().any(|(fetched, ..)| *fetched == kind)
}

/// Adds the sources to a `config` that has its catalog and endpoints.
pub(super) fn read_all(tree: &Value, folder: &std::path::Path, config: &mut Config, mistakes: &mut Mistakes) {
    let presets = json!(include_str!("providers.toml").parse::<toml::Table>().expect("the table of providers is TOML"));
    let mut names = std::collections::HashSet::new();
    for (path, table) in tables(tree, "sources") {
        let at = |key| format!("{path}.{key}");
        let [name, kind] = ["name", "kind"].map(|key| table[key].as_str().unwrap_or_default());
        mistakes.require(
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte)),
            &at("name"),
            "give a name of letters, digits, - and _, since it goes into paths and ids",
        );
        mistakes.require(names.insert(name), &at("name"), "an earlier source has this name too");
        if let Some((preset, table)) = presets[kind].as_object().zip(table.as_object()) {
            config.sources.extend(Webhook::read(preset, table, &path, mistakes));
        } else if is_fetched(kind) {
            let source = Fetched::read(table, &path, folder, config, mistakes);
            config.fetched.extend(source);
        } else {
            let known = presets
                .as_object()
                .into_iter()
                .flatten()
                .map(|(kind, _)| kind.as_str())
                .chain(fetched::KINDS.map(|(kind, ..)| kind));
            mistakes.add(&at("kind"), format!("give one of {}", known.collect::<Vec<_>>().join(", ")));
        }
    }
}
