//! The commands that are plain clients of the admin API.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use awc::http::Method;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::held;
use crate::agent::{Client, target};
use crate::terminal::{self, cell, fields, json_line, say, table};

#[derive(Args, Default)]
pub struct Listing {
    /// Only this workspace
    #[arg(long, short)]
    workspace: Option<String>,
    /// Rows to show [default: 100]
    #[arg(long)]
    limit: Option<String>,
    /// Go on from where the page before ended
    #[arg(long)]
    cursor: Option<String>,
}

#[derive(Args)]
pub struct Searching {
    #[command(flatten)]
    pub listing: Listing,
    /// Only those that mention this text
    #[arg(long)]
    pub search: Option<String>,
}

#[derive(Subcommand)]
pub enum Logins {
    /// List logins
    List {
        #[command(flatten)]
        listing: Listing,
        /// Only those of this subject of the external issuer
        #[arg(long)]
        subject: Option<String>,
        /// Only those that mention this text
        #[arg(long)]
        search: Option<String>,
    },
    /// Make a login, and print its key
    Create {
        name: String,
        /// Such as sms:read,webhooks:write [default: every read scope of the catalog, and webhooks:write]
        #[arg(long, short, alias = "scope", value_delimiter = ',')]
        scopes: Vec<String>,
        /// [default: default]
        #[arg(long, short)]
        workspace: Option<String>,
        /// The workspaces that share one subscription limit [default: the workspace]
        #[arg(long)]
        organization: Option<String>,
        /// Pin it to a filter's value, as in mailbox_id=mbx_1 or for a number n:=1; repeat it for more
        #[arg(long, value_name = "FILTER=VALUE")]
        only: Vec<String>,
        /// For a client that does not say which dialect it speaks
        #[arg(long, value_parser = ["draft", "final"])]
        dialect: Option<String>,
        /// Events whose actor is one of these do not wake it
        #[arg(long, value_name = "NAMES", value_delimiter = ',')]
        acts_as: Vec<String>,
        /// For each of its webhooks and listeners. That many may come at once, and the rest wait
        #[arg(long, value_name = "N")]
        wakes_per_hour: Option<u32>,
    },
    /// Change a login's scopes, pins, dialect, or what wakes it
    #[command(alias = "update", group = clap::ArgGroup::new("changes").required(true).multiple(true))]
    Change {
        id: String,
        /// Replace its scopes
        #[arg(long, short, alias = "scope", value_delimiter = ',', group = "changes")]
        scopes: Option<Vec<String>>,
        /// Replace its pins, as in mailbox_id=mbx_1 or for a number n:=1; repeat it for more
        #[arg(long, value_name = "FILTER=VALUE", group = "changes")]
        only: Vec<String>,
        /// Remove its pins
        #[arg(long, conflicts_with = "only", group = "changes")]
        no_pins: bool,
        /// For a client that does not say which dialect it speaks; auto removes it
        #[arg(long, value_parser = ["draft", "final", "auto"], group = "changes")]
        dialect: Option<String>,
        /// Events whose actor is one of these do not wake it; '' removes them
        #[arg(long, value_name = "NAMES", value_delimiter = ',', group = "changes")]
        acts_as: Option<Vec<String>>,
        /// For each of its webhooks and listeners
        #[arg(long, value_name = "N", group = "changes")]
        wakes_per_hour: Option<u32>,
        /// Remove its limit on wakes
        #[arg(long, conflicts_with = "wakes_per_hour", group = "changes")]
        no_budget: bool,
    },
    /// Replace a login's scopes
    Scopes {
        id: String,
        #[arg(value_delimiter = ',', required = true)]
        scopes: Vec<String>,
    },
    /// Revoke a login, or every login of a subject
    #[command(alias = "delete")]
    Revoke {
        #[arg(required_unless_present = "subject", conflicts_with = "subject")]
        id: Option<String>,
        /// A subject of the external issuer
        #[arg(long)]
        subject: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum Keys {
    /// List the keys
    List(Listing),
    /// Make a key, and print it
    Create {
        name: String,
        /// Its workspace; a source key can have * for any [default: default]
        #[arg(long, short)]
        workspace: Option<String>,
    },
    /// Delete a key
    Delete { id: String },
}

#[derive(Subcommand)]
pub enum Subscriptions {
    /// List subscriptions
    List {
        #[command(flatten)]
        listing: Listing,
        /// Only those of the login with this id
        #[arg(long)]
        login: Option<String>,
        /// Only those to this event type
        #[arg(long)]
        name: Option<String>,
        /// Only those that mention this text
        #[arg(long)]
        search: Option<String>,
        /// Only those of this health
        #[arg(long, value_parser = crate::admin::subscriptions::HEALTHS)]
        health: Option<String>,
    },
    /// Show what a subscription's actor is doing
    Show { id: String },
    /// List those that have ended within the retention time, and why
    Ended(Searching),
    /// Give its waiting retries an extra attempt now
    Retry { id: String },
    /// Send it one event again, or all that were given up since a time
    Redeliver(Redelivery),
    #[command(flatten)]
    Pausing(Pausing),
    /// Send it a test event
    Test {
        id: String,
        /// The payload: a JSON object, or key=text and key:=json [default: made from the schema]
        data: Vec<String>,
    },
    /// End it without telling its client
    Delete { id: String },
    /// End all that are held because the catalog in force does not allow them
    EndHeld,
}

#[derive(Subcommand)]
pub enum Pausing {
    /// Stop its delivery; its events wait in the log
    Pause { id: String },
    /// Have it go on, with its backlog
    Resume {
        id: String,
        /// Drop what waits, and go on with the events from now on
        #[arg(long)]
        skip_backlog: bool,
    },
}

#[derive(Args)]
pub struct Redelivery {
    id: String,
    #[arg(required_unless_present = "since", conflicts_with = "since")]
    event_id: Option<String>,
    /// A time such as 2027-01-31T09:30:00Z, or a duration such as 2h
    #[arg(long)]
    since: Option<String>,
}

pub struct Admin {
    pub client: Client,
    pub json: bool,
}

impl Admin {
    /// Prints the answer as it came, or else what `describe` makes of it and of its text.
    pub async fn ask(
        &self,
        method: Method,
        target: &str,
        body: &Value,
        describe: impl FnOnce(&Value, &str) -> String,
    ) -> Result<()> {
        let text =
            self.client.text(method, target, if body.is_null() { String::new() } else { body.to_string() }).await?;
        let text = if text.is_empty() { "{}" } else { &text };
        say(if self.json {
            json_line(text)
        } else {
            describe(&serde_json::from_str(text).context("the answer is not JSON; is that a Rookery router?")?, text)
        })
    }

    pub async fn act(&self, target: &str, body: &Value, describe: impl FnOnce(&Value) -> String) -> Result<()> {
        self.ask(Method::POST, target, body, |answer, _| describe(answer)).await
    }

    pub async fn delete(&self, target: &str, done: &str) -> Result<()> {
        self.ask(Method::DELETE, target, &Value::Null, |_, _| done.into()).await
    }

    pub async fn list(
        &self,
        path: &str,
        listing: &Listing,
        more: &[(&str, &Option<String>)],
        columns: &[&str],
    ) -> Result<()> {
        self.list_as(path, listing, more, |rows| table(rows, columns)).await
    }

    pub async fn list_as(
        &self,
        path: &str,
        listing: &Listing,
        more: &[(&str, &Option<String>)],
        show: impl FnOnce(&[Value]) -> String,
    ) -> Result<()> {
        let query =
            [&[("workspace", &listing.workspace), ("limit", &listing.limit), ("cursor", &listing.cursor)], more]
                .concat();
        let describe = |page: &Value, _: &str| {
            let none = if page["next_cursor"].is_null() { "There are none." } else { "None so far." };
            let rows = page["data"].as_array().filter(|rows| !rows.is_empty()).map_or(none.into(), |rows| show(rows));
            page["next_cursor"]
                .as_str()
                .map_or(rows.clone(), |cursor| format!("{rows}\nFor more, add --cursor {cursor}"))
        };
        self.ask(Method::GET, &target(path, &[], &query), &Value::Null, describe).await
    }

    /// Only the key goes to standard output, so that a script can take it.
    async fn create(&self, path: &str, body: &Value) -> Result<()> {
        self.act(path, body, |made| {
            warn(made);
            eprintln!("Made {}. Its key is shown only now:", cell(&made["id"]));
            cell(&made["key"])
        })
        .await
    }

    pub async fn pause(&self, path: &str, command: Pausing) -> Result<()> {
        let (id, action, body, done) = match command {
            Pausing::Pause { id } => (id, "pause", json!({}), "Paused."),
            Pausing::Resume { id, skip_backlog } => (id, "resume", json!({ "skip_backlog": skip_backlog }), "Resumed."),
        };
        self.act(&target(path, &[&id, action], &[]), &body, |_| done.into()).await
    }

    pub async fn redeliver(&self, path: &str, Redelivery { id, event_id, since }: Redelivery) -> Result<()> {
        let describe = |queued: &Value| format!("Events to be sent again: {}.", queued["count"]);
        self.act(&target(path, &[&id, "redeliver"], &[]), &json!({ "eventId": event_id, "since": since }), describe)
            .await
    }

    pub async fn logins(&self, command: Option<Logins>) -> Result<()> {
        const PATH: &str = "/api/logins";
        match command.unwrap_or(Logins::List { listing: Listing::default(), subject: None, search: None }) {
            Logins::List { listing, subject, search } => {
                self.list(
                    PATH,
                    &listing,
                    &[("subject", &subject), ("search", &search)],
                    &["id", "name", "workspace", "client", "dialect", "only", "acts_as", "wakes_per_hour", "scopes"],
                )
                .await
            }
            Logins::Create { name, mut scopes, workspace, organization, only, dialect, acts_as, wakes_per_hour } => {
                if scopes.is_empty() {
                    scopes = self
                        .client
                        .catalog()
                        .await?
                        .iter()
                        .map(|kind| cell(&kind["scope"]))
                        .chain([rookery_actors::model::scope::WEBHOOK_SCOPE.into()])
                        .collect();
                }
                let login = json!({
                    "name": name,
                    "scopes": scopes,
                    "workspace": workspace,
                    "organization": organization,
                    "only": pins(only)?,
                    "dialect": dialect,
                    "acts_as": names(acts_as),
                    "wakes_per_hour": wakes_per_hour,
                });
                self.create(PATH, &login).await
            }
            Logins::Change { id, scopes, only, no_pins, dialect, acts_as, wakes_per_hour, no_budget } => {
                let only = (no_pins || !only.is_empty()).then(|| pins(only)).transpose()?;
                let mut change = json!({ "scopes": scopes, "only": only, "acts_as": acts_as.map(names) });
                if no_budget || wakes_per_hour.is_some() {
                    change["wakes_per_hour"] = json!(wakes_per_hour);
                }
                if let Some(dialect) = dialect {
                    change["dialect"] = json!(Some(dialect).filter(|dialect| dialect != "auto"));
                }
                let describe = |login: &Value, _: &str| {
                    warn(login);
                    fields(login, &["id", "name", "scopes", "only", "dialect", "acts_as", "wakes_per_hour"])
                };
                self.ask(Method::PATCH, &target(PATH, &[&id], &[]), &change, describe).await
            }
            Logins::Scopes { id, scopes } => {
                self.ask(Method::PATCH, &target(PATH, &[&id], &[]), &json!({ "scopes": scopes }), |login, _| {
                    warn(login);
                    fields(login, &["id", "name", "scopes"])
                })
                .await
            }
            Logins::Revoke { id, subject } => {
                let done = if subject.is_some() {
                    "Tokens issued to this subject until now are refused. `rookery logins list --subject` shows whether it had logins."
                } else {
                    "Revoked."
                };
                self.delete(&target(PATH, &[&id.unwrap_or_default()], &[("subject", &subject)]), done).await
            }
        }
    }

    pub async fn keys(&self, path: &str, command: Option<Keys>) -> Result<()> {
        match command.unwrap_or(Keys::List(Listing::default())) {
            Keys::List(listing) => self.list(path, &listing, &[], &["id", "name", "workspace", "created_at"]).await,
            Keys::Create { name, workspace } => {
                self.create(path, &json!({ "name": name, "workspace": workspace })).await
            }
            Keys::Delete { id } => self.delete(&target(path, &[&id], &[]), "Deleted.").await,
        }
    }

    pub async fn subscriptions(&self, command: Option<Subscriptions>) -> Result<()> {
        const PATH: &str = "/api/subscriptions";
        match command.unwrap_or(Subscriptions::List {
            listing: Listing::default(),
            login: None,
            name: None,
            search: None,
            health: None,
        }) {
            Subscriptions::List { listing, login, name, search, health } => {
                let columns = ["id", "client", "workspace", "name", "arguments", "status", "health", "refresh_before"];
                self.list(
                    PATH,
                    &listing,
                    &[("login", &login), ("name", &name), ("search", &search), ("health", &health)],
                    &columns,
                )
                .await
            }
            Subscriptions::Show { id } => {
                self.ask(Method::GET, &target("/debug/actors", &[&id], &[]), &Value::Null, |actor, _| {
                    describe_actor(actor)
                })
                .await
            }
            Subscriptions::Ended(Searching { listing, search }) => {
                let columns = ["id", "client", "login_name", "name", "ended_at", "reason", "detail"];
                self.list("/api/ended-subscriptions", &listing, &[("search", &search)], &columns).await
            }
            Subscriptions::Retry { id } => {
                self.act(&target(PATH, &[&id, "retry"], &[]), &json!({}), |queued| {
                    format!("Retries brought forward: {}.", queued["count"])
                })
                .await
            }
            Subscriptions::Redeliver(what) => self.redeliver(PATH, what).await,
            Subscriptions::Pausing(command) => self.pause(PATH, command).await,
            Subscriptions::Test { id, data } => {
                let data = if data.is_empty() { Value::Null } else { serde_json::from_str(&terminal::object(&data)?)? };
                self.act(&target(PATH, &[&id, "test"], &[]), &json!({ "data": data }), |queued| {
                    format!("Sent. To see the attempt: rookery events show {}", cell(&queued["eventId"]))
                })
                .await
            }
            Subscriptions::EndHeld => {
                let describe =
                    |answer: &Value| format!("Subscriptions ended: {}.", held::describe(&held::of(&answer["ended"])));
                self.act("/api/catalog/end-held", &json!({}), describe).await
            }
            Subscriptions::Delete { id } => self.delete(&target(PATH, &[&id], &[]), "Deleted.").await,
        }
    }
}

fn warn(login: &Value) {
    login["warnings"].as_array().into_iter().flatten().for_each(|warning| eprintln!("warning: {}", cell(warning)));
}

fn describe_actor(actor: &Value) -> String {
    let names = [
        "id",
        "client",
        "workspace",
        "login",
        "login_name",
        "name",
        "arguments",
        "url",
        "status",
        "detail",
        "health",
        "throttled_until",
        "refresh_before",
        "dialect",
        "in_flight",
        "waiting",
        "retrying",
        "last_delivery_at",
        "last_error_detail",
    ];
    let retries = actor["retries"].as_array().filter(|retries| !retries.is_empty());
    let mut shown = actor.clone();
    if actor["waiting_exact"] == false {
        shown["waiting"] = format!("at least {}", actor["waiting"]).into();
    }
    fields(&shown, &names)
        + &retries
            .map(|retries| format!("\n\n{}", table(retries, &["eventId", "attempt", "due_at"])))
            .unwrap_or_default()
}

fn names(words: Vec<String>) -> Vec<String> {
    words.iter().map(|word| word.trim()).filter(|name| !name.is_empty()).map(Into::into).collect()
}

/// From words of the form `filter=text` and `filter:=json`.
fn pins(words: Vec<String>) -> Result<BTreeMap<String, Vec<Value>>> {
    let mut pins = BTreeMap::<_, Vec<_>>::new();
    for word in words {
        let pin: BTreeMap<String, Value> = serde_json::from_str(&terminal::object(&[word])?)?;
        pin.into_iter().for_each(|(filter, value)| pins.entry(filter).or_default().push(value));
    }
    Ok(pins)
}
