//! `rookery init` and `rookery add`, which put starters into the configuration.
//!
//! A starter is a file of `examples/sources`. Each of its paragraphs is one table, and the comment above its first
//! says what to do at the provider.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use clap::builder::PossibleValuesParser;
use serde_json::{Value, json};
use toml_edit::DocumentMut;

use crate::config::{self, Config, Origin};
use crate::terminal::say;

macro_rules! starters {
    ($($kind:literal),* $(,)?) => {
        &[$(($kind, include_str!(concat!("../../examples/sources/", $kind, ".toml")))),*]
    };
}

const STARTERS: &[(&str, &str)] = starters![
    "discord",
    "feed",
    "github",
    "github-poll",
    "gitlab",
    "hmac",
    "http",
    "imap",
    "jira",
    "linear",
    "meta",
    "pagerduty",
    "sendgrid",
    "sentry",
    "shopify",
    "slack",
    "standard-webhooks",
    "stripe",
    "telegram",
    "timer",
    "tool",
    "twilio",
];

const SETTINGS: &str = r#"# Rookery's configuration. docs/configuration.md describes every setting, and `rookery check` validates this file.

[server]
listen = "127.0.0.1:8750"
# public_url = "https://events.example.com"   # the address that providers and MCP clients reach
"#;

pub fn kinds() -> PossibleValuesParser {
    STARTERS.iter().map(|(kind, _)| kind).into()
}

fn file_of(origin: &Origin) -> &Path {
    origin.file.as_deref().unwrap_or(Path::new(config::DEFAULT_FILE))
}

fn serve_command(origin: &Origin) -> String {
    origin.file.as_ref().map_or("rookery".into(), |file| format!("rookery --config {}", file.display()))
}

pub fn init(origin: &Origin, kinds: &[String]) -> Result<()> {
    let file = file_of(origin);
    let mut text = String::from(if kinds.is_empty() { config::BUILT_IN } else { SETTINGS });
    let report = extend(origin, &mut text, kinds)?;
    create(file, &text)?;
    let next = if kinds.is_empty() { "Put your event types in it, then run" } else { "Then run" };
    say(format_args!("Wrote {}.\n{report}\n{next}: {}", file.display(), serve_command(origin)))
}

pub fn add(origin: &Origin, kinds: &[String]) -> Result<()> {
    let file = file_of(origin);
    // Without a file, the built-in configuration is in force, and its types may have subscriptions.
    let before = file.exists().then(|| config::read_text(file)).transpose()?;
    let mut text = before.clone().unwrap_or_else(|| built_in_beside(kinds));
    let report = extend(origin, &mut text, kinds)?;
    let outcome = match before {
        Some(before) if before == text => return say(format_args!("{} is unchanged.\n{report}", file.display())),
        Some(_) => crate::files::rewrite(file, &text).map(|()| "Changed"),
        None => create(file, &text).map(|()| "Wrote"),
    };
    say(format_args!(
        "{} {}.\n{report}\nThen start the router, or restart it: {}",
        outcome?,
        file.display(),
        serve_command(origin)
    ))
}

fn chosen(kinds: &[String]) -> impl Iterator<Item = &'static str> {
    STARTERS.iter().filter(|(kind, _)| kinds.iter().any(|chosen| chosen == kind)).map(|(_, starter)| *starter)
}

/// The built-in configuration without the samples that these starters have in the same shape, with more to choose by.
fn built_in_beside(kinds: &[String]) -> String {
    const START: &str = "[[events]]\n";
    let richer: Vec<_> =
        chosen(kinds).flat_map(|starter| starter.split(START)).filter(|kind| kind.contains("payload_schema")).collect();
    let is_replaced = |sample: &&str| richer.iter().any(|kind| kind.lines().next() == sample.lines().next());
    config::BUILT_IN.split(START).filter(|sample| !is_replaced(sample)).collect::<Vec<_>>().join(START)
}

fn create(file: &Path, text: &str) -> Result<()> {
    let hint = || {
        format!(
            "cannot make {}; if it exists, extend it with `rookery add`, move it away or name another file with --config",
            file.display()
        )
    };
    Ok(std::fs::File::create_new(file).with_context(hint)?.write_all(text.as_bytes())?)
}

/// Adds to `text` what it lacks of these starters, and returns what the user has to know.
fn extend(origin: &Origin, text: &mut String, kinds: &[String]) -> Result<String> {
    let origin = Origin { file: Some(file_of(origin).into()), ..origin.clone() };
    config::load_text(&origin, text).context("nothing was added")?;
    let mut report = String::new();
    for starter in chosen(kinds) {
        let added = merge(text, starter, |text| config::load_text(&origin, text).is_ok())?;
        let config =
            config::load_text(&origin, text).context("nothing was added, since the starter does not fit this file")?;
        report += &describe(&config, starter, &added);
    }
    Ok(report)
}

#[derive(Default)]
struct Merged {
    /// The names in the file, whether they were added or there already.
    sources: Vec<String>,
    new_types: Vec<String>,
    /// Each is followed by the lines of the starter that it lacks.
    old_types: Vec<String>,
    /// Derived types whose origin the file defines in another way.
    left_out: Vec<String>,
}

fn merge(text: &mut String, starter: &str, is_valid: impl Fn(&str) -> bool) -> Result<Merged> {
    let (file, mut merged) = (json!(text.parse::<toml::Table>()?), Merged::default());
    let tables = |list: &str| list.split('.').fold(&file, |table, key| &table[key]).as_array().into_iter().flatten();
    let text_of = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    // A source that is there already may put another prefix before its types.
    let (mut prefix, mut own_prefix) = (String::new(), String::new());
    for paragraph in starter.trim_end().split("\n\n") {
        let mut paragraph = paragraph.to_owned();
        if prefix != own_prefix {
            for key in ["name", "from"] {
                paragraph = paragraph.replace(&format!("\n{key} = \"{prefix}"), &format!("\n{key} = \"{own_prefix}"));
            }
        }
        let block = json!(paragraph.parse::<toml::Table>()?);
        let (source, kind, endpoint) = (&block["sources"][0], &block["events"][0], &block["mcp"]["endpoints"][0]);
        // One provider is one source, and there can be many feeds.
        let is_same = |other: &&Value| {
            other["kind"] == source["kind"]
                && (other["name"] == source["name"] || !config::source::is_fetched(&text_of(&source["kind"])))
        };
        if !endpoint.is_null() {
            let is_default = endpoint["upstream"].is_null();
            if !tables("mcp.endpoints").any(|own| is_default || own["path"] == endpoint["path"]) {
                append(text, "mcp.endpoints", &paragraph)?;
            }
        } else if source.is_null() {
            let mut extended = text.clone();
            append(&mut extended, "events", &paragraph)?;
            if let Some(own) = tables("events").find(|own| own["name"] == kind["name"]) {
                merged.old_types.push(text_of(&kind["name"]));
                merged.old_types.extend(lacking(own, &paragraph).map(|line| format!("  could also have: {line}")));
            } else if kind["from"].is_null() || is_valid(&extended) {
                merged.new_types.push(text_of(&kind["name"]));
                *text = extended;
            } else {
                merged.left_out.push(format!(
                    "{}, since your {} lacks its filters",
                    text_of(&kind["name"]),
                    text_of(&kind["from"])
                ));
            }
        } else if let Some(same) = tables("sources").find(is_same) {
            (prefix, own_prefix) = (text_of(&source["prefix"]), text_of(&same["prefix"]));
            merged.sources.push(text_of(&same["name"]));
        } else if tables("sources").any(|other| other["name"] == source["name"]) {
            bail!("nothing was added, since a source of another kind is named {}; rename that first", source["name"]);
        } else {
            merged.sources.push(text_of(&source["name"]));
            append(text, "sources", &paragraph)?;
        }
    }
    Ok(merged)
}

/// The starter's lines with an actor or a filter that the user's type lacks.
fn lacking<'a>(own: &Value, paragraph: &'a str) -> impl Iterator<Item = &'a str> {
    paragraph.lines().filter(move |line| {
        let key = line.split(' ').next().unwrap_or_default();
        (key == "actor" || key.starts_with("filters."))
            && key.split('.').fold(own, |table, step| &table[step]).is_null()
    })
}

/// Adds a table to the list `key`, and leaves the rest of the text as it is.
fn append(text: &mut String, key: &str, paragraph: &str) -> Result<()> {
    let line_end = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let mut document: DocumentMut = text.parse()?;
    // TOML allows no `[[key]]` after `key = […]`.
    if let Some(list) = key
        .split('.')
        .try_fold(document.as_item_mut(), |table, key| table.as_table_like_mut()?.get_mut(key))
        .and_then(|list| list.as_array_mut())
    {
        let block: DocumentMut = paragraph.parse()?;
        list.extend(
            key.split('.')
                .fold(block.as_item(), |table, key| &table[key])
                .as_array_of_tables()
                .into_iter()
                .flatten()
                .map(|table| table.clone().into_inline_table()),
        );
        *text = document.to_string().replace("\r\n", "\n").replace('\n', line_end);
    } else {
        let gap = if text.is_empty() || text.ends_with('\n') { "\n" } else { "\n\n" };
        *text += &format!("{gap}{paragraph}\n").replace('\n', line_end);
    }
    Ok(())
}

fn describe(config: &Config, starter: &str, merged: &Merged) -> String {
    let mut lines = Vec::new();
    let mut list = |label: &str, items: &[String]| {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        lines.extend(labels.zip(items).map(|(label, item)| format!("  {label:15}{item}")));
    };
    let base = config.server.public_url.as_deref().unwrap_or("https://YOUR-PUBLIC-ADDRESS").trim_end_matches('/');
    for source in config.sources.iter().filter(|source| merged.sources.contains(&source.name)) {
        list("URL", &[format!("{base}/ingest/{}", source.name)]);
        list("Secret", &[format!("export {}=…", source.secret_env.all()[0])]);
        list(
            "Verify token",
            source.verify_token_env.as_ref().map(|variable| format!("export {variable}=…")).as_slice(),
        );
    }
    let fetched: Vec<_> = config.fetched.iter().filter(|source| merged.sources.contains(&source.name)).collect();
    let variable = fetched.iter().find_map(|source| source.secret_env.as_ref());
    list("Secret", variable.map(|variable| format!("export {variable}=…")).as_slice());
    list("Try it", &Vec::from_iter(fetched.iter().map(|source| format!("rookery sources test {}", source.name))));
    list("New types", &merged.new_types);
    list("Already there", &merged.old_types);
    list("Left out", &merged.left_out);
    let steps = starter.lines().map_while(|line| line.strip_prefix("# ")).map(|step| format!("  {step}"));
    format!("\n{}\n{}\n\n{}\n", merged.sources.join(", "), lines.join("\n"), steps.collect::<Vec<_>>().join("\n"))
}
