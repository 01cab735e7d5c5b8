//! `rookery sources`.

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use serde_json::Value;

use super::manage::{Admin, Listing};
use crate::config::source::Kind;
use crate::config::{self, Origin};
use crate::mcp::{self, Site};
use crate::sources::fetched::Maker;
use crate::terminal::{cell, json_line, say, table, warn};

#[derive(Subcommand)]
pub enum Sources {
    /// List a running router's sources, with each one's last look, last event, last error and next look
    List {
        #[command(flatten)]
        listing: Listing,
        /// Only those of this health
        #[arg(long, value_parser = crate::admin::sources::HEALTHS)]
        health: Option<String>,
    },
    /// Look once, from the configuration and with no router, and print what is there as events; nothing is stored
    Test { name: String },
}

impl Admin {
    pub async fn sources(&self, listing: &Listing, health: &Option<String>) -> Result<()> {
        self.list_as("/api/sources", listing, &[("health", health)], describe).await
    }
}

fn describe(rows: &[Value]) -> String {
    let mut text = table(rows, &["name", "kind", "health", "last_look_at", "last_event_at", "next_look_at"]);
    let errors = rows.iter().filter(|row| !row["last_error"].is_null());
    let lines: Vec<_> =
        errors.map(|row| ["name", "last_error_at", "last_error"].map(|key| cell(&row[key])).join("  ")).collect();
    text.extend((!lines.is_empty()).then(|| format!("\n\nLast errors:\n{}", lines.join("\n"))));
    text
}

pub async fn test(origin: &Origin, name: &str) -> Result<()> {
    // For what an upstream's program says of its own trouble.
    super::serve::start_logging("warn,rookery=info");
    let config = config::load(origin)?;
    let Some(source) = config.fetched.iter().find(|source| source.name == name) else {
        if config.sources.iter().any(|source| source.name == name) {
            bail!("{name} takes webhooks, so there is nothing to look at; have the provider send one");
        }
        bail!("the configuration has no source {name:?}; `rookery add` adds one");
    };
    let is_used = |path: &str| matches!(&source.kind, Kind::Tool { endpoint, .. } if endpoint == path);
    let sites = config
        .endpoints
        .iter()
        .filter(|endpoint| is_used(&endpoint.path))
        .map(|endpoint| Site::new(endpoint).map(Into::into));
    let sites: Vec<_> = sites.collect::<Result<_>>()?;
    let source = Maker::new(&config, &mcp::upstreams(&sites)).make(source)?;

    let program = sites.first().and_then(|site| site.program());
    program.iter().for_each(|program| drop(actix_web::rt::spawn(program.clone().keep())));
    let outcome = source.try_out(config.catalog.get(&source.config.event)?).await;
    if let Some(program) = program {
        program.stop().await;
    }
    let (events, warnings) = outcome.with_context(|| format!("the look at {name} failed"))?;
    for event in &events {
        let mut line = String::new();
        event.write_open(&mut line, event.agent_data());
        say(json_line(&(line + "}")))?;
    }
    warnings.iter().for_each(|warning| warn(warning));
    anyhow::ensure!(warnings.is_empty() || !events.is_empty(), "nothing that was found would become an event");
    warn(&format!(
        "Found: {}. Nothing was stored. A router makes events only of what comes after its first look.",
        events.len()
    ));
    Ok(())
}
