//! Claude Code. A hook that runs in the background and exits with 2 starts a turn, so the waiter is such a hook.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use rookery_actors::model::time::Moment;
use serde_json::{Value, json};

use super::connection::{Connection, read_json};
use super::conversation::{Conversation, State};
use super::tools::CONVERSATION_KEY;
use super::waiter::Waiter;
use super::{CodingAgent, SERVER, ServerEntry, claude_settings};
use crate::terminal::say;

const HOME_VARIABLE: &str = "CLAUDE_CONFIG_DIR";
/// From the end of a turn until a queued notice counts as lost. The user's own hooks may hold it up meanwhile.
const RECEIVED_WITHIN: Duration = Duration::from_secs(120);
const LOOK_EVERY: Duration = Duration::from_millis(250);
/// How much of a transcript's end is searched for a notice.
const SEARCHED_BYTES: u64 = 16 * 1024 * 1024;
const WAKE: i32 = 2;

pub struct Claude;

#[async_trait(?Send)]
impl CodingAgent for Claude {
    fn name(&self) -> &'static str {
        "claude"
    }

    fn title(&self) -> &'static str {
        "Claude Code"
    }

    fn home(&self) -> Result<PathBuf> {
        crate::agent::folder_from(HOME_VARIABLE, ".claude")
    }

    fn settings_file(&self, home: &Path) -> PathBuf {
        home.join("settings.json")
    }

    fn server_entry(&self, _home: &Path) -> Result<Option<ServerEntry>> {
        let state = read_json::<Value>(&crate::agent::folder_from(HOME_VARIABLE, "")?.join(".claude.json"))?;
        let entry = state.and_then(|state| state["mcpServers"].get(SERVER).cloned());
        Ok(entry.map(|entry| serde_json::from_value(entry).unwrap_or_default()))
    }

    fn scope(&self) -> &'static [&'static str] {
        &["--scope", "user"]
    }

    fn add_settings(&self, settings: &str, connection: &Connection) -> Result<String> {
        claude_settings::add(settings, connection)
    }

    fn remove_settings(&self, settings: &str, before: &str) -> Result<String> {
        claude_settings::remove(settings, before)
    }

    fn conversation<'a>(&self, params: &'a Value) -> Result<&'a str> {
        params["arguments"][CONVERSATION_KEY].as_str().context(
            "Rookery's hooks did not run, so nothing could wake this conversation. Ask the user to run \
             `rookery connect claude` and start Claude Code again, without --bare or the setting disableAllHooks",
        )
    }

    async fn hook(&self, connection: &Connection) -> Result<()> {
        let parent = parent_id();
        let mut call: Value =
            serde_json::from_reader(std::io::stdin().lock()).context("the hook's input is not JSON")?;
        let conversation = Conversation::new(connection, call["session_id"].as_str().unwrap_or_default())?;
        if call["hook_event_name"] == "PreToolUse" {
            let mut input = call["tool_input"].as_object_mut().map(std::mem::take).unwrap_or_default();
            input.insert(CONVERSATION_KEY.into(), conversation.id.into());
            return say(json!({ "hookSpecificOutput": { "hookEventName": "PreToolUse", "updatedInput": input } }));
        } else if !conversation.has_watches() {
            return Ok(());
        }
        let claude = std::env::var("CLAUDE_PID").ok().and_then(|id| id.parse().ok()).unwrap_or(parent);
        let mut transcript =
            Transcript { file: call["transcript_path"].as_str().unwrap_or_default().into(), read: None };
        transcript.look_for_notice(&conversation)?;
        conversation.update(|state| note(state, &call, claude, transcript.file.exists()))?;
        if call["hook_event_name"] == "SessionEnd" {
            return Ok(());
        }
        let beside = async {
            // After SIGKILL, Claude Code cannot end its hooks.
            while parent_id() == parent {
                tokio::time::sleep(LOOK_EVERY).await;
                transcript.look_for_notice(&conversation)?;
            }
            anyhow::Ok(None)
        };
        let mut waiter = Waiter::new(connection, conversation.clone(), claude)?;
        let notice = tokio::select! {
            notice = waiter.next() => notice?,
            none = beside => none?,
        };
        let Some(notice) = notice else { return Ok(()) };
        std::io::stderr().write_all(notice.text.as_bytes())?;
        std::process::exit(WAKE)
    }
}

/// Notes what a hook's call from the process `claude` says of the conversation and its latest notice.
fn note(state: &mut State, call: &Value, claude: u32, has_transcript: bool) {
    let event = call["hook_event_name"].as_str().unwrap_or_default();
    match event {
        // Hooks outlive `/clear`, and would wake the next conversation.
        "SessionEnd" => {
            state.waiters.retain(|waiter| waiter.agent != claude);
            state.left_by = Some(claude);
        }
        "SessionStart" | "UserPromptSubmit" => state.left_by = None,
        _ => {}
    }
    let Some(sent) = &mut state.sent else { return };
    let is_its_prompt = call["prompt"].as_str().is_some_and(|prompt| prompt.contains(&sent.mark));
    match event {
        "SessionStart" if call["source"] != "compact" => sent.lost_at = Some(Moment::now()),
        "UserPromptSubmit" if is_its_prompt && !has_transcript => sent.is_received = true,
        // A turn begins, during which the notice may stay queued.
        "UserPromptSubmit" if !is_its_prompt => sent.lost_at = None,
        "UserPromptSubmit" | "Stop" => sent.lost_at = Some(Moment::now() + RECEIVED_WITHIN),
        _ => {}
    }
}

/// Only this shows that a notice was taken, since another of the user's hooks may still block it.
struct Transcript {
    file: PathBuf,
    /// How far it has been searched.
    read: Option<u64>,
}

impl Transcript {
    fn look_for_notice(&mut self, conversation: &Conversation) -> Result<()> {
        let Some(sent) = conversation.read()?.sent.filter(|sent| !sent.is_received) else { return Ok(()) };
        if self.has(&sent.mark).unwrap_or(false) {
            conversation.update(|state| {
                state.sent.iter_mut().for_each(|stored| stored.is_received |= stored.mark == sent.mark);
            })?;
        }
        Ok(())
    }

    fn has(&mut self, mark: &str) -> std::io::Result<bool> {
        let mut file = File::open(&self.file)?;
        let read = self.read.get_or_insert(file.metadata()?.len().saturating_sub(SEARCHED_BYTES));
        file.seek(SeekFrom::Start(*read))?;
        let (mut file, mut line) = (BufReader::new(file), Vec::new());
        while file.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            let is_message = |entry: Value| entry["type"] != "queue-operation" && entry["type"] != "system";
            if memchr::memmem::find(&line, mark.as_bytes()).is_some()
                && serde_json::from_slice(&line).is_ok_and(is_message)
            {
                return Ok(true);
            }
            *read += line.len() as u64;
            line.clear();
        }
        Ok(false)
    }
}
