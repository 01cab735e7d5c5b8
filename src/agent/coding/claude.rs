//! Claude Code. A hook that runs in the background and exits with 2 starts a turn, so the waiter is such a hook.

use std::io::Write;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use jsonc_parser::cst::{CstArray, CstInputValue, CstObject, CstRootNode};
use jsonc_parser::json as input;
use rookery_actors::model::catalog::OWN_TOOLS;
use rookery_actors::model::time::Moment;
use serde_json::{Value, json};

use super::connection::{Connection, read_json};
use super::conversation::{Conversation, State};
use super::tools::{self, CONVERSATION_KEY};
use super::waiter::Waiter;
use super::{CONNECTION_OPTION, CodingAgent, SERVER};
use crate::terminal::say;

const HOME_VARIABLE: &str = "CLAUDE_CONFIG_DIR";
/// In seconds, and longer than any watch lasts.
const WAITER_TIMEOUT: u32 = 365 * 86_400;
/// A notice that is still queued when a turn ends starts the next turn at once. One that has not done so by now is lost.
const RECEIVED_WITHIN: Duration = Duration::from_secs(5);
const WAKE: i32 = 2;

/// Each hook's event, the tools that it is for, and whether it goes on as the waiter.
const HOOKS: [(&str, Option<&str>, bool); 6] = [
    ("SessionStart", None, true),
    // A notice comes through this one too, as Claude takes it. That is its receipt.
    ("UserPromptSubmit", None, true),
    ("PreToolUse", Some("mcp__rookery__watch|mcp__rookery__unwatch|mcp__rookery__watches"), false),
    ("PostToolUse", Some("mcp__rookery__watch"), true),
    ("Stop", None, true),
    ("SessionEnd", None, false),
];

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

    fn server_entry(&self, _home: &Path) -> Result<Option<String>> {
        let state = read_json::<Value>(&crate::agent::folder_from(HOME_VARIABLE, "")?.join(".claude.json"))?;
        Ok(state.and_then(|state| state["mcpServers"].get(SERVER).map(Value::to_string)))
    }

    fn scope(&self) -> &'static [&'static str] {
        &["--scope", "user"]
    }

    fn add_settings(&self, settings: &str, connection: &Connection) -> Result<String> {
        let words = connection.command("hook")?;
        let command = format!("exec {}", shlex::try_join(words.iter().map(String::as_str))?);
        let root = CstRootNode::parse(settings, &Default::default())?;
        let top = root.object_value_or_create().context("it is not a JSON object")?;
        for (event, matcher, waits) in HOOKS {
            let mut hook = vec![("type", input!("command")), ("command", command.as_str().into())];
            if waits {
                hook.extend([("asyncRewake", true.into()), ("timeout", WAITER_TIMEOUT.into())]);
                hook.extend([("rewakeSummary", "Rookery".into()), ("rewakeMessage", "From a watch:".into())]);
            }
            let matcher = matcher.map(|matcher| ("matcher", matcher.into()));
            list(&top, "hooks", event)?
                .append(object(matcher.into_iter().chain([("hooks", input!([(object(hook))]))])));
        }
        let allowed = list(&top, "permissions", "allow")?;
        for rule in rules() {
            if !allowed.elements().iter().any(|old| old.to_serde_value().is_some_and(|old| old == rule)) {
                allowed.append(rule.into());
            }
        }
        Ok(root.to_string())
    }

    fn remove_settings(&self, settings: &str, before: &str) -> Result<String> {
        let before = CstRootNode::parse(before, &Default::default())?.to_serde_value().unwrap_or_default();
        let root = CstRootNode::parse(settings, &Default::default())?;
        let Some(top) = root.object_value() else { return Ok(settings.into()) };
        let is_own_hook = |hook: &Value| {
            hook["command"].as_str().is_some_and(|command| command.contains(&format!(" hook {CONNECTION_OPTION} ")))
        };
        for (event, ..) in HOOKS {
            remove_from(&top, ["hooks", event], &before, |group| {
                group["hooks"].as_array().is_some_and(|hooks| !hooks.is_empty() && hooks.iter().all(is_own_hook))
            });
        }
        let was_allowed =
            |rule: &Value| before["permissions"]["allow"].as_array().is_some_and(|old| old.contains(rule));
        remove_from(&top, ["permissions", "allow"], &before, |rule| {
            rules().any(|own| *rule == own) && !was_allowed(rule)
        });
        Ok(root.to_string())
    }

    fn conversation<'a>(&self, params: &'a Value) -> Result<&'a str> {
        params["arguments"][CONVERSATION_KEY].as_str().context(
            "Rookery's hooks did not run, so nothing could wake this conversation. Ask the user to run \
             `rookery connect claude` and start Claude Code again, without --bare or the setting disableAllHooks",
        )
    }

    async fn hook(&self, connection: &Connection) -> Result<()> {
        let parent = parent_id();
        let mut call: Value = serde_json::from_slice(&read_input()?).context("the hook's input is not JSON")?;
        let conversation = Conversation::new(connection, call["session_id"].as_str().unwrap_or_default())?;
        if call["hook_event_name"] == "PreToolUse" {
            let mut input = call["tool_input"].as_object_mut().map(std::mem::take).unwrap_or_default();
            input.insert(CONVERSATION_KEY.into(), conversation.id.into());
            return say(json!({ "hookSpecificOutput": { "hookEventName": "PreToolUse", "updatedInput": input } }));
        } else if !conversation.has_watches() || conversation.update(|state| note(state, &call))? {
            return Ok(());
        }
        // After SIGKILL, Claude Code cannot end its hooks.
        let orphaned = async {
            while parent_id() == parent {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        };
        let mut waiter = Waiter::new(connection, conversation)?;
        let notice = tokio::select! {
            notice = waiter.next() => notice?,
            () = orphaned => None,
        };
        let Some(notice) = notice else { return Ok(()) };
        std::io::stderr().write_all(notice.text.as_bytes())?;
        std::process::exit(WAKE)
    }
}

fn read_input() -> Result<Vec<u8>> {
    let mut input = Vec::new();
    std::io::Read::read_to_end(&mut std::io::stdin(), &mut input)?;
    Ok(input)
}

/// Notes what a hook's call says of the conversation and its latest notice. Returns whether the conversation is closed.
fn note(state: &mut State, call: &Value) -> bool {
    let event = call["hook_event_name"].as_str().unwrap_or_default();
    match event {
        // Hooks outlive `/clear`, and would wake the next conversation.
        "SessionEnd" => (state.is_closed, state.waiter) = (true, None),
        "SessionStart" | "UserPromptSubmit" => state.is_closed = false,
        _ => {}
    }
    if let Some(sent) = &mut state.sent {
        match event {
            "SessionStart" if call["source"] != "compact" => sent.lost_at = Some(Moment::now()),
            "UserPromptSubmit" => {
                sent.is_received |= call["prompt"].as_str().is_some_and(|prompt| prompt.contains(&sent.mark));
                sent.lost_at = None;
            }
            "Stop" => sent.lost_at = Some(Moment::now() + RECEIVED_WITHIN),
            _ => {}
        }
    }
    state.is_closed
}

fn rules() -> impl Iterator<Item = String> {
    tools::NAMES.into_iter().chain(OWN_TOOLS).map(|tool| format!("mcp__{SERVER}__{tool}"))
}

fn object<'a>(members: impl IntoIterator<Item = (&'a str, CstInputValue)>) -> CstInputValue {
    CstInputValue::Object(members.into_iter().map(|(key, value)| (key.into(), value)).collect())
}

fn list(top: &CstObject, outer: &str, inner: &str) -> Result<CstArray> {
    let list = top.object_value_or_create(outer).and_then(|outer| outer.array_value_or_create(inner));
    list.with_context(|| format!("{outer}.{inner} is not a list"))
}

/// Removes items of a list, and then the list and the object around it if they are empty and were not there `before`.
fn remove_from(top: &CstObject, [outer, inner]: [&str; 2], before: &Value, is_own: impl Fn(&Value) -> bool) {
    let Some(object) = top.object_value(outer) else { return };
    let Some(list) = object.array_value(inner) else { return };
    let own = list.elements().into_iter().filter(|item| item.to_serde_value().is_some_and(|item| is_own(&item)));
    own.for_each(|item| item.remove());
    if list.elements().is_empty() && before[outer].get(inner).is_none() {
        object.get(inner).into_iter().for_each(|member| member.remove());
    }
    if object.properties().is_empty() && before.get(outer).is_none() {
        top.get(outer).into_iter().for_each(|member| member.remove());
    }
}
