//! The watches of one conversation, in a file that `rookery mcp` and the waiters share.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use rookery_actors::model::time::Moment;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::connection::{Connection, read_json};
use crate::agent::Client;
use crate::agent::listener::{Listener, Receipt};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Conversation {
    pub id: String,
    folder: PathBuf,
}

/// There is a file only while this has watches.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub watches: Vec<Watch>,
    /// One for each process of the agent that has the conversation open. The last that still runs may wake it.
    pub waiters: Vec<WaiterId>,
    /// The process that has left the conversation last, unless it has come back.
    pub left_by: Option<u32>,
    pub woken_at: Moment,
    /// The latest notice, until its events are settled.
    pub sent: Option<Sent>,
}

/// The ids of two processes: the agent's, and the waiter's own.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct WaiterId {
    pub agent: u32,
    pub own: u32,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Watch {
    /// Also the name of its listener.
    pub id: String,
    pub types: Vec<String>,
    pub arguments: Value,
    pub expires_at: Moment,
    pub wakes_per_hour: usize,
    /// Those of the last hour, oldest first.
    pub wakes: Vec<Moment>,
    /// Whether its latest notice said that it is suspended.
    pub is_suspended: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Sent {
    /// A word in the notice that no other text has.
    pub mark: String,
    pub is_received: bool,
    /// From then on it counts as lost, unless it is received.
    pub lost_at: Option<Moment>,
    pub parts: Vec<SentPart>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SentPart {
    pub watch: String,
    pub receipt: Receipt,
    /// Where the notice says that the watch is over: the expiry that it had, which a renewal changes.
    pub ends: Option<Moment>,
}

impl State {
    pub fn active_waiter(&self) -> Option<WaiterId> {
        self.waiters.iter().copied().rfind(WaiterId::runs)
    }
}

impl WaiterId {
    pub fn runs(&self) -> bool {
        kill(Pid::from_raw(self.own.cast_signed()), None).is_ok()
    }
}

impl Watch {
    /// From when its hourly cap allows a wake.
    pub fn may_wake_at(&self) -> Moment {
        self.wakes.len().checked_sub(self.wakes_per_hour).map_or(Moment(0), |index| self.wakes[index] + HOUR)
    }

    pub fn count_wake(&mut self, now: Moment) {
        self.wakes.retain(|wake| now.since(*wake) < HOUR);
        self.wakes.push(now);
    }
}

impl Conversation {
    pub fn new(connection: &Connection, id: &str) -> Result<Self> {
        let is_plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-'));
        ensure!(is_plain && (1..=128).contains(&id.len()), "{id:?} is not the id of a conversation");
        Ok(Self { id: id.into(), folder: connection.conversations() })
    }

    /// Those that have watches.
    pub fn all(connection: &Connection) -> Vec<Self> {
        let files = connection.conversations().read_dir().into_iter().flatten().flatten();
        files.filter_map(|file| Self::new(connection, file.file_name().to_str()?.strip_suffix(".json")?).ok()).collect()
    }

    fn file(&self) -> PathBuf {
        self.folder.join(format!("{}.json", self.id))
    }

    pub fn has_watches(&self) -> bool {
        self.file().exists()
    }

    pub fn read(&self) -> Result<State> {
        Ok(read_json(&self.file())?.unwrap_or_default())
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> Result<T> {
        let lock = File::open(&self.folder).context("this agent is disconnected; run `rookery connect` again")?;
        lock.lock()?;
        let old = self.read()?;
        let mut new = old.clone();
        let result = change(&mut new);
        if new.watches.is_empty() && !old.watches.is_empty() {
            std::fs::remove_file(self.file())?;
        } else if !new.watches.is_empty() && new != old {
            crate::files::write_private(&self.file(), &serde_json::to_string(&new)?)?;
        }
        Ok(result)
    }

    /// Ends the chosen watches and their listeners, and returns their ids.
    pub async fn end_watches(&self, client: &Client, is_chosen: impl Fn(&Watch) -> bool) -> Result<Vec<String>> {
        let ended: Vec<_> = self
            .update(|state| state.watches.extract_if(.., |watch| is_chosen(watch)).map(|watch| watch.id).collect())?;
        // A listener that cannot be removed now ends by going unused.
        futures_util::future::join_all(ended.iter().map(async |id| self.listener(client, id).remove().await)).await;
        Ok(ended)
    }

    pub fn listener(&self, client: &Client, watch: &str) -> Listener {
        let (name, holder) = (watch.into(), self.id.clone());
        Listener { client: client.clone(), name, workspace: None, holder, wants_payloads: false }
    }
}
