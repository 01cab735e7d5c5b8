//! The command line.

mod client;
mod demo;
mod serve;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use self::client::Client;
use crate::config::Origin;

/// An MCP Events router: sources push events in, and agents get them by signed webhook, poll or push.
#[derive(Parser)]
#[command(
    version,
    after_help = "With no command, Rookery serves. `rookery demo` shows the whole job in a few seconds."
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    common: Common,
    /// The address that clients use, such as https://events.example.com
    #[arg(long, value_name = "URL", hide = true)]
    public_url: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Common options")]
struct Common {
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

#[derive(Subcommand)]
enum Command {
    /// Run the router
    Serve {
        /// The address that clients use, such as https://events.example.com
        #[arg(long, value_name = "URL")]
        public_url: Option<String>,
    },
    /// Show the whole job in one process: subscribe, challenge, event and delivery
    Demo,
    /// Write a consistent copy of a running router's data folder
    Backup {
        /// A new folder, on the router's machine
        dir: PathBuf,
    },
}

pub fn main() -> ExitCode {
    match actix_web::rt::System::new().block_on(run(Cli::parse())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(Cli { command, common, public_url }: Cli) -> Result<()> {
    let origin = Origin { file: common.config.clone(), public_url, ..Origin::default() };
    match command.unwrap_or(Command::Serve { public_url: None }) {
        Command::Serve { public_url } => {
            serve::serve(Origin { public_url: public_url.or(origin.public_url), ..origin }).await
        }
        Command::Demo => demo::demo().await,
        Command::Backup { dir } => {
            let dir = std::path::absolute(dir)?;
            Client::connect(&common)?.post("/api/backups", &serde_json::json!({ "dir": dir })).await?;
            println!(
                "The backup is in {}. To restore it, start Rookery with that folder as storage.dir.",
                dir.display()
            );
            Ok(())
        }
    }
}
