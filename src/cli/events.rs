//! `rookery events`.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use awc::http::Method;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::manage::{Admin, Listing, Searching};
use crate::agent::target;
use crate::terminal::{cell, fields, json_line, printable, say, table};

#[derive(Args)]
pub struct Which {
    event_id: String,
    /// Needed where the id is not unique
    #[arg(long, short)]
    workspace: Option<String>,
    /// The event type; needed where the id is not unique
    #[arg(long)]
    name: Option<String>,
}

#[derive(Subcommand)]
pub enum Events {
    /// List recent events, newest first
    List {
        #[command(flatten)]
        listing: Listing,
        /// Only this event type
        #[arg(long)]
        name: Option<String>,
    },
    /// Show an event, whom it matched, and every attempt
    Show(Which),
    /// Say why a subscription or listener did or did not get an event
    Explain {
        #[command(flatten)]
        which: Which,
        /// A subscription's id, or a listener's id or name
        subscription: String,
    },
    /// List recently refused ingests and failed subscribes, with reasons
    Refused(Searching),
    /// Print an [[events]] block for a type that a source has sent and the catalog lacks
    Draft {
        /// The types [default: all that were lately ignored]
        names: Vec<String>,
    },
}

impl Admin {
    pub async fn events(&self, command: Option<Events>) -> Result<()> {
        const PATH: &str = "/api/events";
        let one = |which: &Which, subscription| {
            target(
                PATH,
                &[&which.event_id],
                &[("workspace", &which.workspace), ("name", &which.name), ("subscription", &subscription)],
            )
        };
        match command.unwrap_or(Events::List { listing: Listing::default(), name: None }) {
            Events::List { listing, name } => {
                self.list(
                    PATH,
                    &listing,
                    &[("name", &name)],
                    &["eventId", "workspace", "name", "accepted_at", "status", "bytes"],
                )
                .await
            }
            Events::Show(which) => self.ask(Method::GET, &one(&which, None), &Value::Null, describe_trace).await,
            Events::Explain { which, subscription } => {
                self.ask(Method::GET, &one(&which, Some(subscription)), &Value::Null, |trace, _| {
                    cell(&trace["explanation"]["detail"])
                })
                .await
            }
            Events::Refused(Searching { listing, search }) => {
                let columns = ["at", "count", "kind", "who", "eventId", "name", "detail"];
                self.list("/api/refusals", &listing, &[("search", &search)], &columns).await
            }
            Events::Draft { names } => self.draft(&names).await,
        }
    }

    async fn draft(&self, names: &[String]) -> Result<()> {
        let (mut blocks, mut cursor) = (BTreeMap::new(), None);
        loop {
            let address = target("/api/refusals", &[], &[("limit", &Some("1000".into())), ("cursor", &cursor)]);
            let page: Value = serde_json::from_str(&self.client.text(Method::GET, &address, String::new()).await?)?;
            for draft in page["data"].as_array().into_iter().flatten().map(|row| &row["draft"]) {
                if let Some((name, block)) = draft["name"].as_str().zip(draft["block"].as_str()) {
                    blocks.entry(name.to_owned()).or_insert(block.to_owned());
                }
            }
            cursor = page["next_cursor"].as_str().map(String::from);
            if cursor.is_none() {
                break;
            }
        }
        let hint = "have the provider send one, and see `rookery events refused`";
        if let Some(name) = names.iter().find(|name| !blocks.contains_key(*name)) {
            bail!(
                "{name:?} has no draft: it is in the catalog, cannot be a type's name, or has not come since the router started; {hint}"
            );
        }
        ensure!(!blocks.is_empty(), "no event of an unknown type has come since the router started; {hint}");
        blocks.retain(|name, _| names.is_empty() || names.contains(name));
        if self.json {
            return say(json_line(&json!(blocks).to_string()));
        }
        // The empty line first lets the output be appended to a file that does not end its last line.
        blocks.values().flat_map(|block| [""].into_iter().chain(block.lines())).map(printable).try_for_each(say)
    }
}

fn describe_trace(trace: &Value, text: &str) -> String {
    let mut rows = Vec::new();
    for delivery in trace["deliveries"].as_array().into_iter().flatten() {
        let attempts =
            delivery["attempts"].as_array().filter(|attempts| !attempts.is_empty()).cloned().unwrap_or(vec![json!({})]);
        for mut row in attempts {
            (row["subscription"], row["delivery"]) = (delivery["subscription"].clone(), delivery["status"].clone());
            row["client"] = delivery["client"].clone();
            if row["detail"].is_null() {
                row["detail"] = delivery["detail"].clone();
            }
            rows.push(row);
        }
    }
    let mut tables = Vec::new();
    if !rows.is_empty() {
        tables.push(table(&rows, &["subscription", "client", "delivery", "at", "status", "duration_ms", "detail"]));
    }
    if let Some(listeners) = trace["listeners"].as_array().filter(|listeners| !listeners.is_empty()) {
        tables.push(table(listeners, &["listener", "name", "status", "detail"]));
    }
    if trace["deliveries_complete"] == false {
        tables.push("More webhooks may have matched it than are known here.".into());
    } else if tables.is_empty() {
        tables.push(
            "No webhook or listener matched it. To learn why not: rookery events explain EVENT_ID SUBSCRIPTION".into(),
        );
    }
    if let Some(origins) = trace["origins"].as_array().filter(|origins| !origins.is_empty()) {
        tables.push(format!("It is made of:\n{}", table(origins, &["eventId", "name", "accepted_at"])));
    }
    if let Some(mut derived) = trace["derived"].as_array().filter(|derived| !derived.is_empty()).cloned() {
        derived.iter_mut().for_each(|row| row["eventId"] = row["event"]["eventId"].clone());
        tables.push(format!("In derived types:\n{}", table(&derived, &["name", "status", "eventId", "detail"])));
    }
    let deliveries = tables.join("\n\n");
    let data = json_line(rookery_actors::model::json::member(text, "data").unwrap_or_default());
    format!(
        "{}\n{:13}{data}\n\n{deliveries}",
        fields(trace, &["eventId", "workspace", "name", "timestamp", "accepted_at", "status"]),
        "data"
    )
}
