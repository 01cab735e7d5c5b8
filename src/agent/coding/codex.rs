//! Codex. Its daemon takes a tool's output for any thread that it has loaded, so the waiters run in `rookery mcp`.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use futures_util::{SinkExt, StreamExt};
use rookery_actors::model::catalog::OWN_TOOLS;
use rookery_actors::model::time::Moment;
use serde_json::{Value, json};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_util::task::AbortOnDropHandle;
use toml_edit::{DocumentMut, InlineTable, Item};

use super::connection::{Connection, read_text};
use super::conversation::{Conversation, Sent};
use super::notice::Notice;
use super::waiter::Waiter;
use super::{CodingAgent, SERVER, ServerEntry, tools};

const SOCKET: &str = "app-server-control/app-server-control.sock";
/// How often the loaded threads are compared with those that have watches.
const LOOK_EVERY: Duration = Duration::from_millis(500);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// How many of a turn's latest items are searched for a notice.
const SEARCHED_ITEMS: usize = 100;
/// In place of a process id: a thread is open in one daemon only.
const THE_DAEMON: u32 = 0;

pub struct Codex;

#[async_trait(?Send)]
impl CodingAgent for Codex {
    fn name(&self) -> &'static str {
        "codex"
    }

    fn title(&self) -> &'static str {
        "Codex"
    }

    fn home(&self) -> Result<PathBuf> {
        crate::agent::folder_from("CODEX_HOME", ".codex")
    }

    fn settings_file(&self, home: &Path) -> PathBuf {
        home.join("config.toml")
    }

    fn server_entry(&self, home: &Path) -> Result<Option<ServerEntry>> {
        let file = self.settings_file(home);
        let settings = read_text(&file)?.unwrap_or_default().parse::<toml::Table>();
        let settings = settings.with_context(|| format!("{} is not TOML", file.display()))?;
        let entry = settings.get("mcp_servers").and_then(|servers| servers.get(SERVER));
        Ok(entry.map(|entry| entry.clone().try_into().unwrap_or_default()))
    }

    fn scope(&self) -> &'static [&'static str] {
        &[]
    }

    fn add_settings(&self, settings: &str, _: &Connection) -> Result<String> {
        let mut settings: DocumentMut = settings.parse()?;
        let servers = settings.get_mut("mcp_servers").and_then(Item::as_table_like_mut);
        if let Some(server) = servers.and_then(|servers| servers.get_mut(SERVER)?.as_table_like_mut()) {
            let approvals = server.entry("tools").or_insert(toml_edit::table());
            let approvals = approvals.as_table_like_mut().context("the tools of its MCP server are not a table")?;
            for tool in tools::NAMES.into_iter().chain(OWN_TOOLS) {
                approvals.entry(tool).or_insert(InlineTable::from_iter([("approval_mode", "approve")]).into());
            }
        }
        Ok(settings.to_string())
    }

    fn conversation<'a>(&self, params: &'a Value) -> Result<&'a str> {
        params["_meta"]["threadId"].as_str().context("this call names no thread; ask the user to update Codex")
    }

    async fn check(&self, connection: &Connection, thread: &str) -> Result<()> {
        let loaded = async { Daemon::connect(connection).await?.loaded_threads().await };
        ensure!(
            loaded.await.is_ok_and(|threads| threads.iter().any(|loaded| loaded == thread)),
            "this thread does not run on Codex's shared daemon, so nothing could wake it. Ask the user to start plain \
             `codex`, without --no-daemon, -c or exec, and to resume this thread there"
        );
        Ok(())
    }

    /// A server is not told its thread until a tool is called. So one of them, whichever has the lock, serves all.
    async fn beside_server(&self, connection: &Connection) {
        loop {
            let _ = serve_threads(connection).await;
            sleep(LOOK_EVERY).await;
        }
    }
}

/// Keeps a waiter for each loaded thread that has watches, until no thread has any.
async fn serve_threads(connection: &Connection) -> Result<()> {
    let lock = File::open(&connection.folder)?;
    lock.try_lock()?;
    let (mut daemon, mut waiters) = (None, HashMap::<_, AbortOnDropHandle<_>>::new());
    while let conversations @ [_, ..] = &Conversation::all(connection)[..] {
        let daemon = match &mut daemon {
            Some(daemon) => daemon,
            none => none.insert(Daemon::connect(connection).await?),
        };
        let loaded = daemon.loaded_threads().await?;
        waiters.retain(|thread, waiter| loaded.contains(thread) && !waiter.is_finished());
        for conversation in conversations.iter().filter(|conversation| loaded.contains(&conversation.id)) {
            let start = || AbortOnDropHandle::new(actix_web::rt::spawn(wait(connection.clone(), conversation.clone())));
            waiters.entry(conversation.id.clone()).or_insert_with(start);
        }
        sleep(LOOK_EVERY).await;
    }
    Ok(())
}

async fn wait(connection: Connection, conversation: Conversation) -> Result<()> {
    let (mut waiter, thread) = (Waiter::new(&connection, conversation.clone(), THE_DAEMON)?, &conversation.id);
    let decide = |is_received| {
        let lost_at = Some(Moment::now());
        conversation.update(|state| state.sent = state.sent.take().map(|sent| Sent { is_received, lost_at, ..sent }))
    };
    loop {
        // That may be an earlier waiter's notice.
        if let Some(sent) = conversation.read()?.sent.filter(|sent| sent.lost_at.is_none()) {
            decide(Daemon::connect(&connection).await?.has_taken(thread, &sent.mark).await?)?;
        }
        let Some(notice) = waiter.next().await? else { return Ok(()) };
        if async { Daemon::connect(&connection).await?.wake(thread, &notice).await }.await.is_err() {
            decide(false)?;
        }
    }
}

struct Daemon {
    socket: WebSocketStream<UnixStream>,
    requests: u64,
}

impl Daemon {
    async fn connect(connection: &Connection) -> Result<Self> {
        // The path may be a link to a shorter one, since a socket's has a limit.
        let stream = UnixStream::connect(connection.home.join(SOCKET).canonicalize()?).await?;
        let (socket, _) = timeout(ANSWER_TIMEOUT, tokio_tungstenite::client_async("ws://localhost/", stream)).await??;
        let mut daemon = Self { socket, requests: 0 };
        let client = json!({ "name": SERVER, "version": env!("CARGO_PKG_VERSION") });
        daemon.call("initialize", json!({ "clientInfo": client })).await?;
        daemon.socket.send(Message::text(r#"{"method":"initialized"}"#)).await?;
        Ok(daemon)
    }

    async fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        self.requests += 1;
        let request = json!({ "id": self.requests, "method": method, "params": params });
        self.socket.send(Message::text(request.to_string())).await?;
        loop {
            let message = timeout(ANSWER_TIMEOUT, self.socket.next()).await?.context("the daemon has stopped")??;
            let mut message: Value = serde_json::from_slice(&message.into_data()).unwrap_or_default();
            if message["id"] == self.requests && message["method"].is_null() {
                let Some(result) = message.get_mut("result") else { bail!("{method} failed: {}", message["error"]) };
                return Ok(result.take());
            }
        }
    }

    async fn loaded_threads(&mut self) -> Result<Vec<String>> {
        Ok(serde_json::from_value(self.call("thread/loaded/list", json!({})).await?["data"].take())?)
    }

    /// Starts a turn, or joins the one that runs.
    async fn wake(&mut self, thread: &str, notice: &Notice) -> Result<()> {
        let output = json!({ "name": "watch", "namespace": format!("mcp__{SERVER}"), "output": notice.text });
        self.call("turn/start", json!({ "threadId": thread, "input": [], "toolOutput": output })).await.map(drop)
    }

    /// Waits until a notice is among the thread's items, or cannot come any more because its turn was interrupted.
    async fn has_taken(&mut self, thread: &str, mark: &str) -> Result<bool> {
        let latest = json!({ "threadId": thread, "sortDirection": "desc", "limit": SEARCHED_ITEMS });
        let is_notice = |item: &Value| item["item"]["output"].as_str().is_some_and(|output| output.contains(mark));
        let mut status = Value::from("active");
        loop {
            let is_taken = match self.call("thread/items/list", latest.clone()).await {
                Ok(items) => items["data"].as_array().is_some_and(|items| items.iter().any(is_notice)),
                // A thread that is not saved has no list of items, so the end of its turn has to do.
                Err(_) => status == "idle",
            };
            if is_taken || status != "active" {
                return Ok(is_taken);
            }
            sleep(LOOK_EVERY).await;
            status = self.call("thread/read", json!({ "threadId": thread })).await?["thread"]["status"]["type"].take();
        }
    }
}
