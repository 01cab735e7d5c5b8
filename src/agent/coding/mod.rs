//! Wakes coding agents that do not speak MCP Events. What is particular to one of them is in its own file.
//!
//! `connect` gives an agent the stdio server `rookery mcp`. Its tool `watch` makes a listener in the router and notes
//! it in the conversation's file. A waiter holds those listeners, and turns their events into notices.

mod claude;
mod claude_settings;
mod codex;
mod connect;
mod connection;
mod conversation;
mod notice;
mod server;
mod tools;
mod waiter;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use async_trait::async_trait;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::Value;

pub use self::connect::{Connect, Disconnect};
use self::connection::Connection;
pub use self::server::Mcp;

const AGENTS: [Agent; 2] = [&claude::Claude, &codex::Codex];
/// The name of the MCP server in an agent's settings.
const SERVER: &str = "rookery";
/// The option by which `rookery mcp` and the hooks find their connection, and by which they are known as Rookery's.
const CONNECTION_OPTION: &str = "--connection";

type Agent = &'static dyn CodingAgent;

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct ServerEntry {
    command: String,
    args: Vec<String>,
}

impl ServerEntry {
    /// `None` for a server that `connect` has not made.
    fn connection(&self) -> Option<PathBuf> {
        match &self.args[..] {
            [command, option, folder] if command == "mcp" && option == CONNECTION_OPTION => Some(folder.into()),
            _ => None,
        }
    }
}

#[async_trait(?Send)]
trait CodingAgent: Send + Sync {
    /// Its program, and its name in `rookery connect`.
    fn name(&self) -> &'static str;

    fn title(&self) -> &'static str;

    /// The folder of this user's settings.
    fn home(&self) -> Result<PathBuf>;

    /// The file that `add_settings` changes.
    fn settings_file(&self, home: &Path) -> PathBuf;

    /// The entry that its settings have for an MCP server named `SERVER`.
    fn server_entry(&self, home: &Path) -> Result<Option<ServerEntry>>;

    /// The words after `mcp add` and `mcp remove` that choose this user's settings.
    fn scope(&self) -> &'static [&'static str];

    /// `settings` with those of the hooks and of the approvals of Rookery's tools that it lacks.
    fn add_settings(&self, settings: &str, connection: &Connection) -> Result<String>;

    /// `settings` without what `add_settings` has added to `before`, and `mcp remove` leaves.
    fn remove_settings(&self, settings: &str, _before: &str) -> Result<String> {
        Ok(settings.into())
    }

    /// The conversation from which a `tools/call` with these parameters comes.
    fn conversation<'a>(&self, params: &'a Value) -> Result<&'a str>;

    /// Why the conversation could not be woken, if so.
    async fn check(&self, _connection: &Connection, _conversation: &str) -> Result<()> {
        Ok(())
    }

    /// Runs for as long as `rookery mcp` does.
    async fn beside_server(&self, _connection: &Connection) {}

    /// Answers one of the hooks that `add_settings` has set.
    async fn hook(&self, _connection: &Connection) -> Result<()> {
        Ok(())
    }
}

fn agent_named(name: &str) -> Result<Agent> {
    AGENTS.into_iter().find(|agent| agent.name() == name).with_context(|| format!("there is no agent {name:?}"))
}

fn agent_parser() -> impl TypedValueParser<Value = Agent> {
    PossibleValuesParser::new(AGENTS.map(|agent| agent.name())).try_map(|name| agent_named(&name))
}

#[derive(clap::Args)]
pub struct Hook {
    #[arg(long)]
    connection: PathBuf,
}

impl Hook {
    pub async fn run(self) -> Result<()> {
        // A conversation that was open at `disconnect` may still run its hooks.
        let Some(connection) = Connection::load(&self.connection)? else { return Ok(()) };
        connection.agent()?.hook(&connection).await
    }
}
