//! `rookery listen`: its options, and the listener that they stand for.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use rookery_actors::model::json;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::Target;
use super::client::{Client, Refused};
use super::hold::Hold;
use super::listener::Listener;
use super::runner::{Burst, Runner, STOP_TIMEOUT};
use super::shell::Shell;
use crate::keys::{derived_id, new_id};
use crate::terminal::{self, warn};

/// Longer than events are likely to be kept.
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 86_400);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  rookery listen order.placed shop=utrecht
  rookery listen order.placed,order.paid --name orders --exec './wake-agent.sh'
  rookery listen 'github.*' --name triage --batch --exec './triage.sh'")]
pub struct Listen {
    /// One event type, several with commas, or a pattern such as 'github.*'
    types: String,
    /// Filters: a JSON object, or key=text and key:=json
    filters: Vec<String>,
    /// Have the router keep the place under this name [default with --exec: made from the types, filters and command]
    #[arg(long)]
    name: Option<String>,
    /// Run this shell command for each event, with the event on standard input. The place moves after exit 0
    #[arg(long, value_name = "CMD")]
    exec: Option<String>,
    /// The pauses between the runs for an event. After the last run fails, the event is given up. `none` runs it once
    #[arg(long, value_name = "LIST", default_value = "5s,30s,5m", value_parser = delays, requires = "exec")]
    retry_delays: std::vec::Vec<Duration>,
    /// End a run that takes longer, and count it as failed
    #[arg(long, value_parser = time_limit, requires = "exec")]
    timeout: Option<Duration>,
    /// One run for all the events that have gathered, one to a line
    #[arg(long, requires = "exec")]
    batch: bool,
    /// A batch runs once no event has come for this long
    #[arg(long, default_value = "2s", value_parser = duration, requires = "batch")]
    quiet: Duration,
    /// Or else this long after its first event
    #[arg(long, default_value = "1m", value_parser = duration, requires = "batch")]
    longest: Duration,
    /// Exit after this many events, with 1 if any was given up
    #[arg(long)]
    count: Option<usize>,
    /// Take over the place that release 0.1 saved in this file. Without --name, the path names the listener
    #[arg(long, value_name = "FILE")]
    cursor_file: Option<PathBuf>,
    /// [default: default]
    #[arg(long, short)]
    workspace: Option<String>,
    /// Listen as the login with this key, and not with the admin key
    #[arg(long, env = "ROOKERY_LOGIN_KEY", hide_env_values = true, conflicts_with = "workspace")]
    key: Option<String>,
}

fn duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if duration > LONGEST_WAIT { Err("that is over a year".into()) } else { Ok(duration) }
}

fn time_limit(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|limit| !limit.is_zero()).ok_or("leave it out for no limit".into())
}

fn delays(text: &str) -> Result<Vec<Duration>, String> {
    if matches!(text.trim(), "" | "none") { Ok(Vec::new()) } else { text.split(',').map(duration).collect() }
}

/// The names and patterns in a list with commas.
pub fn type_list(text: &str) -> Vec<&str> {
    text.split(',').map(str::trim).filter(|name| !name.is_empty()).collect()
}

impl Listen {
    pub async fn run(self, target: &Target) -> Result<()> {
        let arguments: Value = serde_json::from_str(&terminal::object(&self.filters)?)?;
        let (stop, client) = (stop_on_signal()?, Client::connect_with(target, self.key.as_deref())?);
        let name = self.lasting_name(&arguments)?;
        let saved = self.saved_place(&client, &arguments)?;
        let terms = json!({
            "types": type_list(&self.types),
            "arguments": arguments,
            "temporary": name.is_none(),
            "cursor": saved.as_ref().map(|(_, cursor)| cursor),
        });
        let listener = Listener {
            client,
            name: name.clone().unwrap_or_else(|| new_id("run")),
            workspace: self.workspace.clone(),
            holder: new_id("run"),
            wants_payloads: true,
        };
        let opening = Hold::open(listener.clone(), terms, Default::default(), warn);
        let (hold, opened) = match stop.run_until_cancelled(opening).await {
            None => return Ok(()),
            Some(Err(error)) if Refused::status_of(&error) == Some(404) => {
                return Err(error.context("this router has no listeners; upgrade it"));
            }
            Some(opened) => opened?,
        };
        warn(&format!("Listening for {}.", opened.types.join(", ")));
        if let Some(name) = &name {
            let start = if opened.is_new && saved.is_none() { ", from now on" } else { "" };
            warn(&format!("The router keeps the place as the listener {name}{start}."));
        }
        if opened.truncated {
            warn("Some events since the saved place are no longer stored.");
        }
        if let Some((file, _)) = saved {
            std::fs::remove_file(&file).with_context(|| format!("cannot remove {}", file.display()))?;
        }

        let runner = Runner {
            hold,
            shell: self.exec.as_deref().map(|command| Shell { command, timeout: self.timeout, stop: &stop }),
            retry_delays: &self.retry_delays,
            burst: self.batch.then_some(Burst { quiet: self.quiet, longest: self.longest }),
            stop: &stop,
        };
        let outcome = runner.run(self.count).await;
        if name.is_none() {
            let _ = tokio::time::timeout(STOP_TIMEOUT, listener.remove()).await;
        }
        outcome
    }

    /// `None` where the place is only for this run.
    fn lasting_name(&self, arguments: &Value) -> Result<Option<String>> {
        let derived = |parts: &[&str]| derived_id("listen", parts)[..19].to_owned();
        Ok(match (&self.name, &self.cursor_file, &self.exec) {
            (Some(name), ..) => {
                anyhow::ensure!(name.contains(char::is_alphanumeric), "--name needs a letter or a digit");
                Some(name.clone())
            }
            (None, Some(file), _) => Some(derived(&[&std::path::absolute(file)?.to_string_lossy()])),
            (None, None, Some(exec)) => Some(derived(&[&self.types, &json::canonical(arguments), exec])),
            (None, None, None) => None,
        })
    }

    /// The file in which release 0.1 saved the place of this command, and its cursor.
    fn saved_place(&self, client: &Client, arguments: &Value) -> Result<Option<(PathBuf, String)>> {
        let who = self.key.as_deref().or(self.workspace.as_deref()).unwrap_or(crate::config::DEFAULT_WORKSPACE);
        let by_default = || {
            let parts = [client.url.as_str(), who, &self.types, &json::canonical(arguments), self.exec.as_ref()?];
            Some(super::state_folder().ok()?.join(derived_id("listen", &parts)))
        };
        let Some(file) = self.cursor_file.clone().or_else(by_default).filter(|file| file.exists()) else {
            return Ok(None);
        };
        let text = std::fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
        let cursor = text.trim_start_matches('\u{feff}').trim();
        cursor.parse::<rookery_actors::model::cursor::Cursor>().ok().with_context(|| {
            format!("{} holds no saved place; remove it, or name another --cursor-file", file.display())
        })?;
        Ok(Some((file, cursor.into())))
    }
}

fn stop_on_signal() -> Result<CancellationToken> {
    // The command is in a group of its own, so a terminal that closes does not end it. Under `nohup` that is no stop.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let hangup = ignored.is_some_and(|mask| mask & 1 == 0).then(SignalKind::hangup);
    let stop = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup) {
        let (mut signal, stop) = (signal(kind)?, stop.clone());
        actix_web::rt::spawn(async move { signal.recv().await.map(|()| stop.cancel()) });
    }
    Ok(stop)
}
