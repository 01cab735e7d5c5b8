//! What `rookery connect` keeps for one agent, in a private folder: the router, the key, and what to undo.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Agent, agent_named};
use crate::agent::client::{Client, Refused, Unreachable};
use crate::files;

const FILE: &str = "connection.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct Connection {
    #[serde(skip)]
    pub folder: PathBuf,
    pub agent: String,
    /// The folder of the agent's settings.
    pub home: PathBuf,
    pub url: String,
    /// Certificates to trust beside the system's.
    pub trusted: Vec<PathBuf>,
    pub key: String,
    /// `None` where the key was given.
    pub made: Option<MadeLogin>,
    /// The router's tools, for when it is away as the agent starts.
    pub tools: Vec<Value>,
    pub edit: Option<Edit>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MadeLogin {
    pub id: String,
    pub workspace: String,
    /// Empty for those of every type.
    pub scopes: Vec<String>,
}

/// The agent's settings file before and after it was set up.
#[derive(Clone, Serialize, Deserialize)]
pub struct Edit {
    pub before: Option<String>,
    pub after: Option<String>,
}

/// A file's text, or `None` where there is no file.
pub fn read_text(file: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(file) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        text => text.map(Some).with_context(|| format!("cannot read {}", file.display())),
    }
}

pub fn read_json<T: DeserializeOwned>(file: &Path) -> Result<Option<T>> {
    let parse = |text: String| serde_json::from_str(&text).with_context(|| format!("{} is damaged", file.display()));
    read_text(file)?.map(parse).transpose()
}

impl Connection {
    pub fn load(folder: &Path) -> Result<Option<Self>> {
        Ok(read_json(&folder.join(FILE))?.map(|connection| Self { folder: folder.into(), ..connection }))
    }

    pub fn save(&self) -> Result<()> {
        files::private_folder(&self.conversations())?;
        files::write_private(&self.folder.join(FILE), &serde_json::to_string_pretty(self)?)
    }

    /// Removes only what `save` has made, since the agent's settings may have named any folder.
    pub fn remove(&self) -> Result<()> {
        std::fs::remove_file(self.folder.join(FILE))?;
        std::fs::remove_dir_all(self.conversations())?;
        let _ = std::fs::remove_dir(&self.folder);
        Ok(())
    }

    pub fn conversations(&self) -> PathBuf {
        self.folder.join("conversations")
    }

    pub fn agent(&self) -> Result<Agent> {
        agent_named(&self.agent)
    }

    pub fn client(&self) -> Result<Client> {
        Client::new(&self.url, &self.key, self.trusted.clone())
    }

    /// An error as the agent is told it, with what its user can do.
    pub fn advice(&self, error: &anyhow::Error) -> String {
        let connect = format!("`rookery connect {}`", self.agent);
        match (error.downcast_ref(), Refused::status_of(error)) {
            (Some(Unreachable(cause)), _) => {
                format!(
                    "{cause}. Ask the user to start it with `rookery serve`, or if it has moved to run {connect} again."
                )
            }
            (_, Some(401 | 403)) => {
                format!("{error:#} Running {connect} again renews this login and its scopes; ask the user.")
            }
            _ => format!("{error:#}"),
        }
    }

    /// The words that run a command of this program on this connection.
    pub fn command(&self, command: &str) -> Result<Vec<String>> {
        let text = |path: &Path| path.to_str().map(String::from).with_context(|| format!("{path:?} is not UTF-8"));
        Ok(vec![text(&std::env::current_exe()?)?, command.into(), super::CONNECTION_OPTION.into(), text(&self.folder)?])
    }
}
