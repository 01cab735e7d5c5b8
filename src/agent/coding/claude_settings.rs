//! Adds Rookery's hooks and approvals to Claude Code's settings, and removes them, leaving the rest as it is written.

use anyhow::{Context, Result, ensure};
use jsonc_parser::cst::{CstArray, CstInputValue, CstObject, CstRootNode};
use rookery_actors::model::catalog::OWN_TOOLS;
use serde_json::Value;

use super::connection::Connection;
use super::{CONNECTION_OPTION, SERVER, tools};

/// In seconds, and longer than any watch lasts.
const WAITER_TIMEOUT: u32 = 365 * 86_400;

/// Each hook's event, the tools that it is for, and whether it goes on as the waiter.
const HOOKS: [(&str, Option<&str>, bool); 6] = [
    ("SessionStart", None, true),
    // A notice comes through this one too, as Claude takes it. So a waiter follows each that has woken it.
    ("UserPromptSubmit", None, true),
    ("PreToolUse", Some("mcp__rookery__watch|mcp__rookery__unwatch|mcp__rookery__watches"), false),
    ("PostToolUse", Some("mcp__rookery__watch"), true),
    ("Stop", None, true),
    ("SessionEnd", None, false),
];

pub fn add(settings: &str, connection: &Connection) -> Result<String> {
    let words = connection.command("hook")?;
    let command = format!("exec {}", shlex::try_join(words.iter().map(String::as_str))?);
    let root = CstRootNode::parse(settings, &Default::default())?;
    let top = root.object_value_or_create().context("it is not a JSON object")?;
    let strict = serde_json::from_str::<Value>(root.to_string().trim_start_matches('\u{feff}'));
    let old = strict.context("it is not plain JSON, so Claude Code ignores it")?;
    ensure!(old["disableAllHooks"] != true, "it has disableAllHooks, and only a hook can wake Claude Code");
    let has =
        |list: &Value, is_it: &dyn Fn(&Value) -> bool| list.as_array().is_some_and(|items| items.iter().any(is_it));
    for (event, matcher, waits) in HOOKS.into_iter().filter(|(event, ..)| !has(&old["hooks"][event], &is_own_group)) {
        let mut hook = vec![("type", "command".into()), ("command", command.as_str().into())];
        if waits {
            hook.extend([("asyncRewake", true.into()), ("timeout", WAITER_TIMEOUT.into())]);
            hook.extend([("rewakeSummary", "Rookery".into()), ("rewakeMessage", "From a watch:".into())]);
        }
        let (matcher, hooks) =
            (matcher.map(|matcher| ("matcher", matcher.into())), CstInputValue::Array(vec![object(hook)]));
        list(&top, "hooks", event)?.append(object(matcher.into_iter().chain([("hooks", hooks)])));
    }
    for rule in rules().filter(|rule| !has(&old["permissions"]["allow"], &|old| old == rule)) {
        list(&top, "permissions", "allow")?.append(rule.into());
    }
    Ok(root.to_string())
}

pub fn remove(settings: &str, before: &str) -> Result<String> {
    let before = CstRootNode::parse(before, &Default::default())?.to_serde_value().unwrap_or_default();
    let root = CstRootNode::parse(settings, &Default::default())?;
    let Some(top) = root.object_value() else { return Ok(settings.into()) };
    for (event, ..) in HOOKS {
        remove_from(&top, ["hooks", event], &before, is_own_group);
    }
    let was_allowed = |rule: &Value| before["permissions"]["allow"].as_array().is_some_and(|old| old.contains(rule));
    remove_from(&top, ["permissions", "allow"], &before, |rule| rules().any(|own| *rule == own) && !was_allowed(rule));
    Ok(root.to_string())
}

fn is_own_group(group: &Value) -> bool {
    let is_own = |hook: &Value| match &hook["command"].as_str().and_then(shlex::split).unwrap_or_default()[..] {
        [_, _, command, option, folder] => {
            command == "hook" && option == CONNECTION_OPTION && folder.contains("/rookery/claude_")
        }
        _ => false,
    };
    group["hooks"].as_array().is_some_and(|hooks| !hooks.is_empty() && hooks.iter().all(is_own))
}

fn rules() -> impl Iterator<Item = String> {
    tools::NAMES.into_iter().chain(OWN_TOOLS).map(|tool| format!("mcp__{SERVER}__{tool}"))
}

fn object<'a>(members: impl IntoIterator<Item = (&'a str, CstInputValue)>) -> CstInputValue {
    CstInputValue::Object(members.into_iter().map(|(key, value)| (key.into(), value)).collect())
}

fn list(top: &CstObject, outer: &str, inner: &str) -> Result<CstArray> {
    let list = top.object_value_or_create(outer).and_then(|outer| outer.array_value_or_create(inner));
    list.with_context(|| format!("{outer} must be an object, and {outer}.{inner} a list"))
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
