//! `rookery listen`: an MCP client of `events/stream`, for people and for local agents.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use awc::http::Method;
use futures_util::StreamExt;
use rookery_actors::model::json;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::signal::unix::{SignalKind, signal};

use super::Target;
use super::client::{Client, Refused};
use crate::terminal::{self, cell, json_line, say};
use crate::web::frames::Splitter;

const HEARTBEAT: Duration = Duration::from_secs(10);
const FRAME_BYTES: usize = 1 << 30;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  rookery listen order.placed shop=utrecht
  rookery listen order.placed --exec './wake-agent.sh'")]
pub struct Listen {
    /// The event type
    name: String,
    /// Filters: a JSON object, or key=text and key:=json
    filters: Vec<String>,
    /// Run this shell command for each event, with the event on standard input. Where the type has cursors,
    /// the place is saved after exit 0; any other exit stops listening, and the next run of the same command begins with that event
    #[arg(long, value_name = "CMD")]
    exec: Option<String>,
    /// Where the place is saved [default with --exec: a file under ~/.local/state/rookery]
    #[arg(long, value_name = "FILE")]
    cursor_file: Option<PathBuf>,
    /// Exit after this many events
    #[arg(long)]
    count: Option<u64>,
    /// [default: default]
    #[arg(long, short)]
    workspace: Option<String>,
    /// Listen as the login with this key, and not with the admin key
    #[arg(long, env = "ROOKERY_LOGIN_KEY", hide_env_values = true, conflicts_with = "workspace")]
    key: Option<String>,
}

/// Where listening has come to.
struct Place {
    cursor: Option<String>,
    file: Option<PathBuf>,
    events: u64,
    has_connected: bool,
}

impl Place {
    fn advance(&mut self, cursor: &Value) -> Result<()> {
        let Some(cursor) = cursor.as_str().filter(|cursor| Some(*cursor) != self.cursor.as_deref()) else {
            return Ok(());
        };
        self.cursor = Some(cursor.into());
        self.file.as_ref().map_or(Ok(()), |file| crate::files::write_private(file, cursor))
    }
}

impl Listen {
    pub async fn run(self, target: &Target) -> Result<()> {
        let arguments: Value = serde_json::from_str(&terminal::object(&self.filters)?)?;
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let client = Client::connect_with(target, self.key.as_deref())?;
        // The admin key is no login, so it makes one for as long as this runs.
        let made = if self.key.is_none() { Some(self.make_login(&client).await?) } else { None };
        let agent = made.as_ref().map_or_else(|| client.clone(), |made| client.with_key(&cell(&made["key"])));
        let outcome = tokio::select! {
            outcome = self.follow(&agent, &arguments) => outcome,
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
        };
        if let Some(made) = made {
            let _ = client.text(Method::DELETE, &format!("/api/logins/{}", cell(&made["id"])), "").await;
        }
        outcome
    }

    async fn make_login(&self, admin: &Client) -> Result<Value> {
        let catalog = admin.catalog().await?;
        let unknown = || {
            format!(
                "there is no event type {:?}; the catalog has {}",
                self.name,
                catalog.iter().map(|kind| cell(&kind["name"])).collect::<Vec<_>>().join(", ")
            )
        };
        let kind = catalog.iter().find(|kind| kind["name"] == self.name).with_context(unknown)?;
        admin
            .post(
                "/api/logins",
                &json!({ "name": "rookery listen", "scopes": [kind["scope"]], "workspace": self.workspace }),
            )
            .await
    }

    fn cursor_file(&self, client: &Client, arguments: &Value) -> Result<Option<PathBuf>> {
        let Some(exec) = self.exec.as_ref().filter(|_| self.cursor_file.is_none()) else {
            return Ok(self.cursor_file.as_ref().map(std::path::absolute).transpose()?);
        };
        let state = std::env::var_os("XDG_STATE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".local/state")));
        let folder = state.context("there is no home folder to save the place in; give --cursor-file")?.join("rookery");
        std::fs::create_dir_all(&folder)?;
        let who = self.key.as_deref().or(self.workspace.as_deref()).unwrap_or(crate::config::DEFAULT_WORKSPACE);
        Ok(Some(folder.join(crate::keys::derived_id(
            "listen",
            &[client.url.as_str(), who, &self.name, &json::canonical(arguments), exec],
        ))))
    }

    async fn follow(&self, agent: &Client, arguments: &Value) -> Result<()> {
        let file = self.cursor_file(agent, arguments)?;
        let saved = file.as_ref().filter(|file| file.exists()).map(std::fs::read_to_string).transpose()?;
        let mut place =
            Place { cursor: saved.map(|cursor| cursor.trim().into()), file, events: 0, has_connected: false };
        loop {
            let params = json!({ "name": self.name, "arguments": arguments, "cursor": place.cursor, "heartbeatMs": HEARTBEAT.as_millis() });
            let request = json!({ "jsonrpc": "2.0", "id": 1, "method": "events/stream", "params": params }).to_string();
            match agent.send(agent.request(Method::POST, &agent.mcp_path), request).await {
                Ok(response) => self.read(response, &mut place).await?,
                Err(error)
                    if !place.has_connected
                        || error.downcast_ref::<Refused>().is_some_and(|refused| refused.status < 500) =>
                {
                    return Err(error);
                }
                Err(_) => {}
            }
            if self.is_done(&place) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(rand::random_range(500..1500))).await;
        }
    }

    fn is_done(&self, place: &Place) -> bool {
        self.count.is_some_and(|count| place.events >= count)
    }

    /// Returns when the stream ends or falls silent, or enough events have come.
    async fn read(&self, mut response: awc::ClientResponse, place: &mut Place) -> Result<()> {
        if response.headers().get("content-type").is_none_or(|kind| kind != "text/event-stream") {
            let answer: Value = serde_json::from_slice(&response.body().await?).unwrap_or_default();
            bail!("the router refused: {}", cell(&answer["error"]["message"]));
        }
        let mut splitter = Splitter::default();
        while let Ok(Some(Ok(bytes))) = tokio::time::timeout(3 * HEARTBEAT, response.next()).await {
            for message in splitter.push(&bytes, FRAME_BYTES).into_iter().flatten().filter_map(|frame| frame.data) {
                self.take(&message, place).await?;
                if self.is_done(place) {
                    return Ok(());
                }
            }
        }
        eprintln!(
            "The connection has ended; trying again.{}",
            if place.cursor.is_none() { " This type has no cursors, so events until then are missed." } else { "" }
        );
        Ok(())
    }

    async fn take(&self, message: &str, place: &mut Place) -> Result<()> {
        let parsed: Value = serde_json::from_str(message)?;
        let params = &parsed["params"];
        match parsed["method"].as_str().and_then(|method| method.strip_prefix("notifications/events/")) {
            Some("active") => {
                place.has_connected = true;
                eprintln!(
                    "Listening for {}.{}",
                    self.name,
                    if params["truncated"] == true {
                        " Some events since the saved place are no longer stored."
                    } else {
                        ""
                    }
                );
            }
            Some("event") => {
                self.hand_over(
                    &json::without_members(json::member(message, "params").unwrap_or_default(), |key| key == "_meta"),
                    &cell(&params["eventId"]),
                )
                .await?;
                place.events += 1;
            }
            Some("terminated") => bail!("the router ended the stream: {}", cell(&params["error"]["message"])),
            _ => {}
        }
        place.advance(&params["cursor"])
    }

    async fn hand_over(&self, event: &str, id: &str) -> Result<()> {
        let Some(command) = &self.exec else { return say(json_line(event)) };
        let mut shell = tokio::process::Command::new("sh");
        // An agent acts on text from outside, and must not find the keys that this process was given.
        for variable in [crate::secrets::ADMIN_VARIABLE, crate::secrets::SECRET_VARIABLE] {
            shell.env_remove(variable);
        }
        let mut child = shell.args(["-c", command]).stdin(Stdio::piped()).spawn().context("cannot run sh")?;
        if let Some(mut input) = child.stdin.take() {
            // A command need not read its input.
            let _ = input.write_all(format!("{event}\n").as_bytes()).await;
        }
        let status = child.wait().await?;
        ensure!(
            status.success(),
            "the command failed ({status}) on the event {id}; the saved place, where there is one, is still before it"
        );
        Ok(())
    }
}
