//! `rookery listeners`.

use anyhow::Result;
use awc::http::Method;
use clap::Subcommand;
use serde_json::Value;

use super::manage::{Admin, Listing, Pausing, Redelivery};
use crate::agent::target;
use crate::terminal::{fields, table};

const PATH: &str = "/api/listeners";

#[derive(Subcommand)]
pub enum Listeners {
    /// List listeners
    List {
        #[command(flatten)]
        listing: Listing,
        /// Only those of the login with this id
        #[arg(long)]
        login: Option<String>,
        /// Only those to this event type
        #[arg(long)]
        name: Option<String>,
        /// Only those of this health
        #[arg(long, value_parser = crate::admin::listeners::HEALTHS)]
        health: Option<String>,
    },
    /// Show one, by its id or name, with the events that it has given up
    Show { id: String },
    /// Have it take one event again, or all that were given up since a time
    Redeliver(Redelivery),
    #[command(flatten)]
    Pausing(Pausing),
    /// End it, and with it its client
    Delete { id: String },
}

impl Admin {
    pub async fn listeners(&self, command: Option<Listeners>) -> Result<()> {
        match command.unwrap_or(Listeners::List { listing: Listing::default(), login: None, name: None, health: None })
        {
            Listeners::List { listing, login, name, health } => {
                let columns = ["id", "name", "workspace", "types", "status", "health", "waiting", "given_up"];
                let show = |rows: &[Value]| table(&rows.iter().map(readable).collect::<Vec<_>>(), &columns);
                self.list_as(PATH, &listing, &[("login", &login), ("name", &name), ("health", &health)], show).await
            }
            Listeners::Show { id } => {
                self.ask(Method::GET, &target(PATH, &[&id], &[]), &Value::Null, |listener, _| describe(listener)).await
            }
            Listeners::Redeliver(what) => self.redeliver(PATH, what).await,
            Listeners::Pausing(command) => self.pause(PATH, command).await,
            Listeners::Delete { id } => self.delete(&target(PATH, &[&id], &[]), "Deleted.").await,
        }
    }
}

fn readable(listener: &Value) -> Value {
    let mut shown = listener.clone();
    shown["arguments"] = listener["types"][0]["arguments"].clone();
    shown["types"] = listener["types"].as_array().into_iter().flatten().map(|kind| kind["name"].clone()).collect();
    for count in ["waiting", "given_up"] {
        if listener[format!("{count}_exact")] == false {
            shown[count] = format!("at least {}", listener[count]).into();
        }
    }
    shown
}

fn describe(listener: &Value) -> String {
    let names = ["id", "name", "workspace", "login", "types", "arguments", "status", "detail", "waiting", "given_up"];
    let mut text = fields(&readable(listener), &names);
    if let Some(events) = listener["given_up_events"].as_array().filter(|events| !events.is_empty()) {
        text += &format!("\n\n{}", table(events, &["eventId", "name", "given_up_at", "reason"]));
    }
    text
}
