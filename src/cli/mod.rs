//! The command line.

mod attention;
mod demo;
mod emit;
mod events;
mod held;
mod listeners;
mod manage;
mod serve;
mod setup;
mod sources;
mod starters;
mod verify;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, CommandFactory, Parser, Subcommand};
use serde_json::json;

use crate::agent::{Client, Listen, Target, coding};
use crate::config::Origin;
use crate::terminal::{self, say};

const AFTER_HELP: &str = "With no command, Rookery serves. `rookery demo` shows the whole job in a few seconds.

Commands that talk to a router use the admin key: ROOKERY_ADMIN_KEY, or else admin.key in the data folder.
Exit codes: 0 for success, 1 for a failure, 2 for wrong usage.";

/// An MCP Events router: sources push events in, and agents get them by signed webhook, poll or push.
#[derive(Parser)]
#[command(name = "rookery", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    common: Common,
    #[arg(long, hide = true)]
    public_url: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// The configuration [default: config.toml, or the built-in copy where there is none]
    #[arg(long, short, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The router to talk to [default: the configured address]
    #[arg(long, global = true, env = "ROOKERY_URL")]
    url: Option<String>,
    /// Print JSON for scripts, not tables
    #[arg(long, global = true)]
    json: bool,
}

impl Common {
    fn target(&self) -> Target {
        Target { config: self.config.clone(), url: self.url.clone() }
    }
}

#[derive(Subcommand)]
enum Command {
    /// Run the router
    Serve {
        /// The address that clients use, such as https://events.example.com
        #[arg(long, value_name = "URL")]
        public_url: Option<String>,
    },
    /// Show the whole job in one process: subscribe, challenge, event and delivery
    Demo {
        /// Then stay up with sample traffic, some of it failing, to explore the dashboard
        #[arg(long)]
        keep: bool,
    },
    /// Write a starter configuration
    Init {
        /// Start from this kind of source and its event types, not from the samples
        #[arg(long, value_name = "KIND", value_parser = starters::kinds())]
        source: Vec<String>,
    },
    /// Add sources and their most useful event types to the configuration
    Add {
        #[arg(required = true, value_name = "KIND", value_parser = starters::kinds())]
        kinds: Vec<String>,
    },
    /// Check a configuration: list every mistake with its line, and the subscriptions that it would hold
    Check,
    /// List what is failing, behind, throttled, paused, missing or refused, and what to do about it
    Attention {
        /// Only this workspace
        #[arg(long, short)]
        workspace: Option<String>,
    },
    /// List, make and revoke the logins of MCP clients
    Logins(Group<manage::Logins>),
    /// List the sources of the configuration, or try one out
    Sources(Group<sources::Sources>),
    /// List, make and delete the keys with which sources send events
    SourceKeys(Group<manage::Keys>),
    /// List, make and delete keys that manage one workspace
    OperatorKeys(Group<manage::Keys>),
    /// List, inspect, test and delete webhook subscriptions
    Subscriptions(Group<manage::Subscriptions>),
    /// List, inspect and delete listeners, and redeliver what they gave up
    Listeners(Group<listeners::Listeners>),
    /// List events, trace one, or explain why it did not arrive
    Events(Group<events::Events>),
    /// Send events, from arguments, a file or standard input
    Emit(emit::Emit),
    /// Print events as they come, or run a command for them
    Listen(Listen),
    /// Set a coding agent up to be woken by events
    Connect(coding::Connect),
    /// Undo `connect`, and revoke its login
    Disconnect(coding::Disconnect),
    /// The stdio MCP server that a connected agent starts
    Mcp(coding::Mcp),
    #[command(hide = true)]
    Hook(coding::Hook),
    /// Have a running router read its event types and sources again
    Reload,
    /// Write a consistent copy of a running router's data folder
    Backup {
        /// A new folder, on the router's machine
        dir: PathBuf,
    },
    /// Check a stopped router's data folder or a backup for damage, and salvage the rest
    Verify(verify::Verify),
    /// Copy a stopped router's data folder into the empty database of storage.postgres
    Migrate,
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// A group of commands that lists when none is named.
#[derive(Args)]
struct Group<T: Subcommand> {
    #[command(subcommand)]
    command: Option<T>,
}

pub fn main() -> ExitCode {
    match actix_web::rt::System::new().block_on(run(Cli::parse())) {
        Ok(()) => ExitCode::SUCCESS,
        // As in `rookery events | head`.
        Err(error) if error.is::<terminal::Closed>() => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!(
                "error: {}",
                format!("{error:#}").lines().map(terminal::printable).collect::<Vec<_>>().join("\n")
            );
            ExitCode::FAILURE
        }
    }
}

async fn run(Cli { command, common, public_url }: Cli) -> Result<()> {
    let origin = Origin { file: common.config.clone(), public_url, ..Origin::default() };
    let admin = || Client::connect(&common.target()).map(|client| manage::Admin { client, json: common.json });
    match command.unwrap_or(Command::Serve { public_url: None }) {
        Command::Serve { public_url } => {
            serve::serve(Origin { public_url: public_url.or(origin.public_url), ..origin }).await
        }
        Command::Demo { keep } => demo::demo(keep).await,
        Command::Init { source } => starters::init(&origin, &source),
        Command::Add { kinds } => starters::add(&origin, &kinds),
        Command::Check => setup::check(&origin, &common.target()).await,
        Command::Attention { workspace } => admin()?.attention(&workspace).await,
        Command::Logins(group) => admin()?.logins(group.command).await,
        Command::Sources(group) => {
            match group.command.unwrap_or(sources::Sources::List { listing: Default::default(), health: None }) {
                sources::Sources::List { listing, health } => admin()?.sources(&listing, &health).await,
                sources::Sources::Test { name } => sources::test(&origin, &name).await,
            }
        }
        Command::SourceKeys(group) => admin()?.keys("/api/source-keys", group.command).await,
        Command::OperatorKeys(group) => admin()?.keys("/api/operator-keys", group.command).await,
        Command::Subscriptions(group) => admin()?.subscriptions(group.command).await,
        Command::Listeners(group) => admin()?.listeners(group.command).await,
        Command::Events(group) => admin()?.events(group.command).await,
        Command::Emit(emit) => emit.run(&common).await,
        Command::Listen(listen) => listen.run(&common.target()).await,
        Command::Connect(connect) => connect.run(&common.target()).await,
        Command::Disconnect(disconnect) => disconnect.run().await,
        Command::Mcp(mcp) => mcp.run(&common.target()).await,
        Command::Hook(hook) => hook.run().await,
        Command::Reload => {
            admin()?
                .act("/api/catalog/reload", &json!({}), |answer| {
                    let mut text = format!("The catalog is in force, with {} types.", answer["types"]);
                    let held = held::of(&answer["held"]);
                    if !held.is_empty() {
                        text += &format!(
                            "\nSubscriptions that it does not allow, and that are held: {}.\n\
                             Put their types back and reload, or end them with `rookery subscriptions end-held`.",
                            held::describe(&held)
                        );
                    }
                    text
                })
                .await
        }
        Command::Backup { dir } => {
            let report = |answer: &serde_json::Value| {
                format!(
                    "The backup is in {}. To restore it, start Rookery with that folder as storage.dir.",
                    answer["dir"]
                )
            };
            admin()?.act("/api/backups", &json!({ "dir": std::path::absolute(dir)? }), report).await
        }
        Command::Verify(verify) => verify.run(&origin, common.json),
        Command::Migrate => setup::migrate(&origin).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rookery", &mut script);
            say(String::from_utf8(script)?)
        }
    }
}
