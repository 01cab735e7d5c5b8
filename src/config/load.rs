//! Reads the configuration file and the environment, and reports every mistake with its line.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rookery_actors::model::catalog::{Catalog, Definition, OWN_TOOLS};
use rookery_actors::model::derived;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use serde_path_to_error::Segment;
use toml::de::{DeTable, DeValue};

use super::{Config, check};

pub const DEFAULT_FILE: &str = "config.toml";
pub const BUILT_IN: &str = include_str!("../../config.toml");

/// Where a configuration comes from, so that it can be read again.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    pub file: Option<PathBuf>,
    pub public_url: Option<String>,
    pub ignores_environment: bool,
}

impl Origin {
    /// The file that is read, or `None` for the built-in copy.
    pub fn path(&self) -> Option<&Path> {
        self.file.as_deref().or(Some(Path::new(DEFAULT_FILE)).filter(|path| path.exists()))
    }
}

/// Mistakes, each with the dotted path of its key.
#[derive(Default)]
pub struct Mistakes(Vec<(String, String)>);

impl Mistakes {
    pub fn add(&mut self, path: &str, message: impl ToString) {
        self.0.push((path.into(), message.to_string()));
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn check<T>(&mut self, path: &str, result: Result<T, String>) {
        result.map(drop).unwrap_or_else(|message| self.add(path, message));
    }

    pub fn require(&mut self, holds: bool, path: &str, message: &str) {
        if !holds {
            self.add(path, message);
        }
    }
}

pub fn load(origin: &Origin) -> Result<Config> {
    load_text(origin, &origin.path().map_or(Ok(BUILT_IN.into()), read_text)?)
}

/// Reads `text` as if the origin's file held it.
pub fn load_text(origin: &Origin, text: &str) -> Result<Config> {
    let name = origin.path().map_or("the built-in configuration".into(), |path| path.display().to_string());
    let variables = std::env::vars_os()
        .filter(|_| !origin.ignores_environment)
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let flag =
        origin.public_url.iter().map(|url| ("--public-url".to_owned(), "server.public_url".to_owned(), url.clone()));
    let overrides: Vec<_> =
        variables.filter_map(|(name, value)| Some((name.clone(), setting_of(&name)?, value))).chain(flag).collect();
    parse(&name, text, origin.path().and_then(Path::parent).unwrap_or(Path::new("")), &overrides)
}

pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        bail!("{} is not UTF-8; save it in that encoding", path.display());
    }
    Ok(text.into_owned())
}

/// `ROOKERY_SERVER__LISTEN` is `server.listen`.
fn setting_of(variable: &str) -> Option<String> {
    variable
        .strip_prefix("ROOKERY_")
        .filter(|rest| rest.contains("__"))
        .map(|rest| rest.to_lowercase().replace("__", "."))
}

/// Each override is its own name, the setting's path, and a value.
fn parse(name: &str, text: &str, folder: &Path, overrides: &[(String, String, String)]) -> Result<Config> {
    let line_at =
        |offset: usize| text.as_bytes()[..offset.min(text.len())].iter().filter(|byte| **byte == b'\n').count() + 1;
    let (spans, errors) = DeTable::parse_recoverable(text);
    if !errors.is_empty() {
        let describe = |error: &toml::de::Error| {
            format!("{name}, line {}: {}", line_at(error.span().unwrap_or_default().start), error.message())
        };
        bail!(
            "the configuration is not valid TOML:\n  {}",
            errors.iter().map(describe).collect::<Vec<_>>().join("\n  ")
        );
    }
    let mut tree = json!(text.parse::<toml::Table>().with_context(|| format!("{name} is not valid TOML"))?);
    for (_, path, value) in overrides {
        apply(&mut tree, path, value);
    }

    let mut mistakes = Mistakes::default();
    let mut config: Config = read(tree.clone(), "", &mut mistakes).unwrap_or_default();
    config.catalog = catalog(&tree, folder, &mut mistakes);
    config.endpoints = super::endpoint::read_all(&tree, folder, &mut mistakes);
    super::source::read_all(&tree, folder, &mut config, &mut mistakes);
    config.gives_retention = !tree["storage"]["retention"].is_null();
    config.auth.check(&mut mistakes);
    let Config { server, storage, callbacks, .. } = &mut config;
    for path in [&mut server.tls_cert, &mut server.tls_key, &mut callbacks.ca_file]
        .into_iter()
        .flatten()
        .chain([&mut storage.dir])
    {
        *path = folder.join(&path);
    }
    check::check(&config, &mut mistakes);
    if mistakes.0.is_empty() {
        return Ok(config);
    }

    let spans = DeValue::Table(spans.into_inner());
    let place = |path: &str| match overrides
        .iter()
        .rfind(|(_, setting, _)| is_within(path, setting) || is_within(setting, path) && tree_lacks(&spans, path))
    {
        Some((source, ..)) => (0, source.clone()),
        None => {
            offset_of(&spans, path).map(line_at).map_or((0, name.into()), |line| (line, format!("{name}, line {line}")))
        }
    };
    let mut lines: Vec<_> = mistakes.0.iter().map(|(path, message)| (place(path), path, message)).collect();
    lines.sort();
    lines.dedup();
    let lines: Vec<_> = lines.iter().map(|((_, place), path, message)| format!("{place}: {path}: {message}")).collect();
    bail!(
        "the configuration has {} mistake{}:\n  {}",
        lines.len(),
        if lines.len() == 1 { "" } else { "s" },
        lines.join("\n  ")
    )
}

fn is_within(path: &str, outer: &str) -> bool {
    path.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn tree_lacks(spans: &DeValue, path: &str) -> bool {
    path.split('.').try_fold(spans, |value, step| Some(value.get(step)?.get_ref())).is_none()
}

/// Where the key is written, or else the nearest table around it.
fn offset_of(mut value: &DeValue, path: &str) -> Option<usize> {
    let mut offset = None;
    for step in path.split('.') {
        let Some(inner) = value.get(step).or_else(|| value.get(step.parse::<usize>().ok()?)) else { break };
        (offset, value) = (Some(inner.span().start), inner.get_ref());
    }
    offset
}

/// Sets a value from the environment, in the first of its readings that the setting takes: TOML, plain text, or a list.
fn apply(tree: &mut Value, path: &str, text: &str) {
    let set = |tree: &mut Value, value: &Value| {
        let place =
            path.split('.').try_fold(tree, |table, key| Some(table.as_object_mut()?.entry(key).or_insert(json!({}))));
        place.into_iter().for_each(|place| *place = value.clone());
    };
    let is_taken = |value: &&Value| {
        let mut alone = json!({});
        set(&mut alone, value);
        serde_path_to_error::deserialize::<_, Config>(alone)
            .err()
            .is_none_or(|error| !is_within(&steps(error.path()).join("."), path))
    };
    let list: Vec<_> = text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect();
    let readings: Vec<_> = text
        .parse::<toml::Value>()
        .ok()
        .map(|value| json!(value))
        .into_iter()
        .chain([json!(text), json!(list)])
        .collect();
    set(tree, readings.iter().find(is_taken).unwrap_or(&readings[0]));
}

fn steps(path: &serde_path_to_error::Path) -> Vec<String> {
    let step = |segment: &Segment| match segment {
        Segment::Seq { index } => Some(index.to_string()),
        Segment::Map { key } => Some(key.clone()),
        _ => None,
    };
    path.iter().map_while(step).collect()
}

/// Reads `tree`, which lies at `prefix`. After each mistake it drops the key at fault and tries again, to find the next.
pub fn read<T: DeserializeOwned>(mut tree: Value, prefix: &str, mistakes: &mut Mistakes) -> Option<T> {
    let mut dropped = Vec::new();
    loop {
        let error = match serde_path_to_error::deserialize(&tree) {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let (mut steps, message) = (steps(error.path()), error.inner().to_string());
        if !dropped.iter().any(|key| message == format!("missing field `{key}`")) {
            let path = [prefix, &steps.join(".")].join(".");
            mistakes.add(
                path.trim_matches('.'),
                message.replace("unknown field", "unknown key").replace("missing field", "missing key"),
            );
        }
        // Dropping one item of a list would renumber the others, so the whole list goes.
        dropped.push(loop {
            let key = steps.pop()?;
            let pointer: String = steps.iter().map(|step| rookery_actors::model::json::pointer_step(step)).collect();
            let parent = tree.pointer_mut(&pointer)?;
            if parent.as_object_mut().is_some_and(|table| table.remove(&key).is_some()) {
                break key;
            }
        });
    }
}

/// The tables of the list at `path`, each with its own path.
pub fn tables<'a>(tree: &'a Value, path: &'a str) -> impl Iterator<Item = (String, &'a Value)> {
    let list = path.split('.').fold(tree, |table, key| &table[key]).as_array();
    list.into_iter().flatten().enumerate().map(move |(index, table)| (format!("{path}.{index}"), table))
}

fn catalog(tree: &Value, folder: &Path, mistakes: &mut Mistakes) -> Catalog {
    let (mut definitions, mut paths, mut names) = (Vec::new(), Vec::new(), std::collections::HashSet::new());
    let mut tools: std::collections::HashSet<_> = OWN_TOOLS.map(String::from).into();
    for (path, table) in tables(tree, "events") {
        let Some(mut definition) = read::<Definition>(table.clone(), &path, mistakes) else { continue };
        mistakes.require(
            names.insert(definition.name.clone()),
            &format!("{path}.name"),
            &format!("{:?} is the name of an earlier event type too", definition.name),
        );
        let is_taken = rookery_actors::model::catalog::is_own_type(&definition.name);
        mistakes.require(!is_taken, &format!("{path}.name"), "that is one of Rookery's own types; choose another name");
        let is_taken = definition.scope == rookery_actors::model::scope::HEALTH_SCOPE;
        mistakes.require(
            !is_taken,
            &format!("{path}.scope"),
            "that is the scope of Rookery's own types; choose another",
        );
        if let Some(tool) = &definition.fetch_tool {
            mistakes.require(
                tools.insert(tool.name.clone()),
                &format!("{path}.fetch_tool"),
                &format!("{:?} is the name of another tool too", tool.name),
            );
        }
        if let Some(Value::String(file)) = &definition.payload_schema {
            let file = folder.join(file);
            let schema = read_text(&file).and_then(|text| {
                serde_json::from_str(&text).with_context(|| format!("{} is not JSON", file.display()))
            });
            definition.payload_schema =
                schema.map_err(|error| mistakes.add(&format!("{path}.payload_schema"), format!("{error:#}"))).ok();
        }
        definitions.push(definition);
        paths.push(path);
    }
    let mut types = Vec::new();
    for (made, path) in derived::resolve(&definitions).into_iter().zip(paths) {
        match made {
            Ok(kind) => types.push(kind),
            Err(found) => found.into_iter().for_each(|(key, message)| mistakes.add(&format!("{path}.{key}"), message)),
        }
    }
    Catalog::new(types)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn with_variables(variables: &[(&str, &str)]) -> Result<Config> {
        let overrides: Vec<_> = variables
            .iter()
            .map(|(name, value)| (name.to_string(), setting_of(name).unwrap(), value.to_string()))
            .collect();
        parse("test.toml", "", Path::new(""), &overrides)
    }

    #[test]
    fn a_variable_is_read_in_the_form_that_its_setting_takes() {
        let config = with_variables(&[
            ("ROOKERY_STORAGE__DIR", "2027"),
            ("ROOKERY_LIMITS__INGEST_BYTES", "1000"),
            ("ROOKERY_CALLBACKS__ALLOW_HTTP", "true"),
            ("ROOKERY_CALLBACKS__ALLOW_NETWORKS", "127.0.0.0/8, ::1/128"),
            ("ROOKERY_CALLBACKS__RETRY_DELAYS", r#"["250ms", "5m"]"#),
        ])
        .unwrap();
        assert_eq!(
            (config.storage.dir, config.limits.ingest_bytes, config.callbacks.allow_http),
            ("2027".into(), 1000, true)
        );
        assert_eq!(
            (config.callbacks.allow_networks.len(), config.callbacks.retries().span().as_millis()),
            (2, 300_250)
        );
    }

    #[test]
    fn a_mistake_in_a_variable_names_it() {
        let error =
            with_variables(&[("ROOKERY_LEASES__MIN", "soon"), ("ROOKERY_SERVR__LISTEN", "x")]).unwrap_err().to_string();
        assert!(
            error.contains("ROOKERY_LEASES__MIN: leases.min: ")
                && error.contains("ROOKERY_SERVR__LISTEN: servr: unknown key"),
            "{error}"
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(100))]

        #[test]
        fn a_damaged_file_is_read_or_refused_with_a_line(at in 0..BUILT_IN.len(), length in 0usize..30, text in "[a-z0-9\\[\\]{}=.\"\n ]{0,6}") {
            let mut damaged = BUILT_IN.to_owned();
            damaged.replace_range(at..(at + length).min(BUILT_IN.len()), &text);
            if let Err(error) = parse("test.toml", &damaged, Path::new(""), &[]) {
                prop_assert!(error.to_string().contains("test.toml, line "), "{error}");
            }
        }
    }
}
