//! `rookery events`.

use anyhow::Result;
use awc::http::Method;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::manage::{Admin, Listing};
use crate::agent::target;
use crate::terminal::{cell, fields, json_line, table};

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
    Refused(Listing),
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
            Events::Refused(listing) => {
                self.list("/api/refusals", &listing, &[], &["at", "count", "kind", "who", "detail"]).await
            }
        }
    }
}

fn describe_trace(trace: &Value, text: &str) -> String {
    let mut rows = Vec::new();
    for delivery in trace["deliveries"].as_array().into_iter().flatten() {
        let attempts =
            delivery["attempts"].as_array().filter(|attempts| !attempts.is_empty()).cloned().unwrap_or(vec![json!({})]);
        for mut row in attempts {
            (row["subscription"], row["delivery"]) = (delivery["subscription"].clone(), delivery["status"].clone());
            rows.push(row);
        }
    }
    let mut tables = Vec::new();
    if !rows.is_empty() {
        tables.push(table(&rows, &["subscription", "delivery", "at", "status", "duration_ms", "detail"]));
    }
    if let Some(listeners) = trace["listeners"].as_array().filter(|listeners| !listeners.is_empty()) {
        tables.push(table(listeners, &["listener", "name", "status", "detail"]));
    }
    if tables.is_empty() {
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
