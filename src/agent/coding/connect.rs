//! `rookery connect` and `rookery disconnect`.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use awc::http::Method;
use serde_json::{Value, json};

use super::connection::{Connection, Edit, MadeLogin, read_text};
use super::conversation::Conversation;
use super::server::router_tools;
use super::{Agent, SERVER, agent_parser};
use crate::agent::listener::in_time;
use crate::agent::{Client, Refused, Target};
use crate::config::DEFAULT_WORKSPACE;
use crate::files;
use crate::terminal::{cell, say, warn};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  rookery connect claude
  ROOKERY_LOGIN_KEY=rk_… rookery connect codex --url https://events.example.com")]
pub struct Connect {
    #[arg(value_parser = agent_parser())]
    agent: Agent,
    /// What the login may read, such as builds:read [default: as last time, or every type of the catalog]
    #[arg(long, short, alias = "scope", value_delimiter = ',')]
    scopes: Vec<String>,
    /// [default: as last time, or default]
    #[arg(long, short)]
    workspace: Option<String>,
    /// Use the login with this key, and make none. Give it by the variable, which other users cannot see
    #[arg(long, env = "ROOKERY_LOGIN_KEY", hide_env_values = true, conflicts_with_all = ["scopes", "workspace"])]
    key: Option<String>,
}

#[derive(clap::Args)]
pub struct Disconnect {
    #[arg(value_parser = agent_parser())]
    agent: Agent,
}

impl Connect {
    pub async fn run(self, target: &Target) -> Result<()> {
        let (agent, home) = (self.agent, self.agent.home()?);
        let (folder, entry) = (folder_of(agent, &home)?, agent.server_entry(&home)?);
        require_program(agent)?;
        if entry.as_ref().is_some_and(|entry| entry.connection().is_none()) {
            bail!(
                "{} has another MCP server named {SERVER}; remove it with `{} mcp remove {SERVER}` first",
                agent.title(),
                agent.name()
            );
        }
        let (old, client) = (Connection::load(&folder)?, Client::connect_with(target, self.key.as_deref())?);
        let mut new = Connection {
            folder,
            agent: agent.name().into(),
            home,
            url: client.url.as_str().into(),
            trusted: client.trusted.iter().map(std::path::absolute).collect::<Result<_, _>>()?,
            key: self.key.clone().unwrap_or_default(),
            made: None,
            tools: Vec::new(),
            edit: old.as_ref().and_then(|old| old.edit.clone()),
        };
        // Settings that cannot be changed are found before anything is made.
        add_settings(&new)?;
        match (&self.key, &old) {
            (Some(key), Some(old)) if *key == old.key => new.made = old.made.clone(),
            (Some(_), _) => require_login_key(&client).await?,
            (None, _) => (new.key, new.made) = self.make_login(&client, old.as_ref()).await?,
        }
        new.tools = router_tools(&client.with_key(&new.key)).await?;
        if let Some(old) = old.filter(|old| old.key != new.key)
            && let Err(error) = leave_router(&old).await
        {
            warn(&format!("Of the earlier connection: {error:#}"));
        }
        new.save()?;
        let is_current = entry.map(|entry| [vec![entry.command], entry.args].concat()) == Some(new.command("mcp")?);
        if is_current && new.edit.as_ref().is_some_and(|edit| edit.after.is_some()) {
            // What the user has changed in Rookery's entries stays.
            write_settings(&agent.settings_file(&new.home), &add_settings(&new)?)?;
        } else {
            uninstall(agent, &new.home, new.edit.take().as_ref())?;
            install(&mut new)?;
        }
        say(format!(
            "{} is connected to the router at {}. Start `{}`, or start it again, and ask it to watch for an event.",
            agent.title(),
            new.url.trim_end_matches('/'),
            agent.name()
        ))
    }

    /// Keeps the login of an earlier run, if this router has it.
    async fn make_login(&self, admin: &Client, old: Option<&Connection>) -> Result<(String, Option<MadeLogin>)> {
        let earlier = old.and_then(|old| Some((&old.key, old.made.as_ref()?)));
        let workspace = self.workspace.as_deref().or(earlier.map(|(_, made)| made.workspace.as_str()));
        let chosen = earlier.filter(|_| self.scopes.is_empty()).map_or(&self.scopes, |(_, made)| &made.scopes).clone();
        let known: Vec<_> = admin.catalog().await?.iter().map(|kind| cell(&kind["scope"])).collect();
        if let Some(scope) = self.scopes.iter().find(|scope| !known.contains(scope)) {
            bail!("no event type has the scope {scope:?}; the catalog has {}", known.join(", "));
        }
        let scopes = if chosen.is_empty() { known } else { chosen.clone() };
        if let Some((key, made)) = earlier.filter(|(_, made)| workspace == Some(&made.workspace)) {
            let (path, change) = (format!("/api/logins/{}", made.id), json!({ "scopes": scopes }));
            match admin.text(Method::PATCH, &path, change.to_string()).await {
                Err(error) if Refused::status_of(&error) == Some(404) => {}
                changed => return changed.map(|_| (key.clone(), Some(MadeLogin { scopes: chosen, ..made.clone() }))),
            }
        }
        let login = json!({ "name": self.agent.title(), "scopes": scopes, "workspace": workspace });
        let made = admin.post("/api/logins", &login).await?;
        let key = cell(&made["key"]);
        let workspace = whoami(&admin.with_key(&key)).await?["workspace"].as_str().unwrap_or(DEFAULT_WORKSPACE).into();
        Ok((key, Some(MadeLogin { id: cell(&made["id"]), workspace, scopes: chosen })))
    }
}

impl Disconnect {
    pub async fn run(self) -> Result<()> {
        let (agent, home) = (self.agent, self.agent.home()?);
        let connection = Connection::load(&folder_of(agent, &home)?)?;
        uninstall(agent, &home, connection.as_ref().and_then(|connection| connection.edit.as_ref()))?;
        let Some(connection) = connection else { return say(format!("{} is not connected.", agent.title())) };
        let connection = Connection { edit: None, ..connection };
        connection.save()?;
        leave_router(&connection).await.context("the settings are restored; run this again once the router answers")?;
        connection.remove()?;
        let login =
            if connection.made.is_some() { "its login is revoked" } else { "the key that you gave stays valid" };
        say(format!("{} is disconnected, and {login}.", agent.title()))
    }
}

/// The folder that the agent's settings name, or else one for that folder of settings alone.
fn folder_of(agent: Agent, home: &Path) -> Result<PathBuf> {
    if let Some(folder) = agent.server_entry(home)?.and_then(|entry| entry.connection()) {
        return Ok(folder);
    }
    let name = crate::keys::derived_id(agent.name(), &[&home.components().collect::<PathBuf>().to_string_lossy()]);
    Ok(crate::agent::state_folder()?.join(&name[..agent.name().len() + 9]))
}

async fn whoami(client: &Client) -> Result<Value> {
    Ok(serde_json::from_str(&in_time(client.text(Method::GET, "/self", "")).await?)?)
}

/// An agent acts on text from outside, so it never gets an operator's key.
async fn require_login_key(client: &Client) -> Result<()> {
    let is_login = whoami(client).await?["login"].is_string();
    ensure!(is_login, "that is an operator's key; give a login's, which `rookery logins create NAME` prints");
    Ok(())
}

/// Ends every watch, and revokes the login if `connect` made it.
async fn leave_router(connection: &Connection) -> Result<()> {
    let client = connection.client()?;
    for conversation in Conversation::all(connection) {
        let _ = conversation.end_watches(&client, |_| true).await;
    }
    let Some(login) = &connection.made else { return Ok(()) };
    match in_time(client.text(Method::DELETE, "/self", "")).await {
        Err(error) if Refused::status_of(&error) == Some(401) => Ok(()),
        revoked => revoked.map(drop).with_context(|| format!("the login {} is not revoked", login.id)),
    }
}

fn require_program(agent: Agent) -> Result<()> {
    let hint = || format!("there is no `{}` on the PATH; install {} first", agent.name(), agent.title());
    which::which(agent.name()).ok().map(drop).with_context(hint)
}

/// Runs `mcp add` or `mcp remove` of the agent's own.
fn manage_server(agent: Agent, verb: &str, command: &[String]) -> Result<()> {
    let mut program = std::process::Command::new(agent.name());
    program.args(["mcp", verb]).args(agent.scope()).arg(SERVER).stdin(Stdio::null());
    if !command.is_empty() {
        program.arg("--").args(command);
    }
    for variable in [crate::secrets::ADMIN_VARIABLE, crate::secrets::SECRET_VARIABLE, "ROOKERY_LOGIN_KEY"] {
        program.env_remove(variable);
    }
    let output = program.output().with_context(|| format!("cannot run `{}`", agent.name()))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{} mcp {verb}` failed: {}", agent.name(), said.trim());
    Ok(())
}

/// The text that the settings file is to have.
fn add_settings(connection: &Connection) -> Result<String> {
    let agent = connection.agent()?;
    let file = agent.settings_file(&connection.home);
    let added = agent.add_settings(&read_text(&file)?.unwrap_or_default(), connection);
    added.with_context(|| format!("cannot add to {}", file.display()))
}

fn install(connection: &mut Connection) -> Result<()> {
    let agent = connection.agent()?;
    let file = agent.settings_file(&connection.home);
    let before = read_text(&file)?;
    // Saved first, so that `disconnect` can undo a run that fails halfway.
    connection.edit = Some(Edit { before: before.clone(), after: None });
    connection.save()?;
    files::private_folder(&connection.home)?;
    manage_server(agent, "add", &connection.command("mcp")?)?;
    let after = add_settings(connection)?;
    files::rewrite(&file, &after)?;
    connection.edit = Some(Edit { before, after: Some(after) });
    connection.save()
}

/// A settings file that has not changed since `install` gets its old bytes back. Any other keeps its changes.
fn uninstall(agent: Agent, home: &Path, edit: Option<&Edit>) -> Result<()> {
    let file = agent.settings_file(home);
    let found = read_text(&file)?;
    if agent.server_entry(home)?.is_some_and(|entry| entry.connection().is_some()) {
        match require_program(agent) {
            Ok(()) => manage_server(agent, "remove", &[])?,
            Err(_) => {
                warn(&format!("`{0}` is not installed. If it comes back, run `{0} mcp remove {SERVER}`.", agent.name()))
            }
        }
    }
    let Some(settings) = read_text(&file)? else { return Ok(()) };
    let restored = match edit {
        Some(Edit { before: None, after }) if *after == found => return Ok(std::fs::remove_file(&file)?),
        Some(Edit { before: Some(before), after }) if *after == found => Ok(before.clone()),
        Some(Edit { before, .. }) => agent.remove_settings(&settings, before.as_deref().unwrap_or_default()),
        None => agent.remove_settings(&settings, &settings),
    };
    let restored = restored.with_context(|| format!("cannot restore {}", file.display()))?;
    write_settings(&file, &restored)
}

fn write_settings(file: &Path, text: &str) -> Result<()> {
    if read_text(file)?.as_deref() == Some(text) { Ok(()) } else { files::rewrite(file, text) }
}
