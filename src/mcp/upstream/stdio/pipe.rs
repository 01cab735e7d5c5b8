//! The one session with a running program, which all logins share.
//!
//! A login gets the answers to its own requests, and their progress. Nothing else that the program says can be traced
//! to a request, so it reaches no client.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use actix_web::http::StatusCode;
use anyhow::{Context, Result, anyhow, bail};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use rookery_actors::model::json;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{ChildStdin, ChildStdout};
use tokio::sync::mpsc;

use crate::mcp::rpc::Fault;
use crate::mcp::upstream::bridge::{INITIALIZED, Session, declined, initialize_request};
use crate::mcp::upstream::reply::MESSAGE_BYTES;
use crate::mcp::upstream::{Reply, unavailable};
use crate::web::frames::one_line;

/// Long enough for `npx` to download a server. Clients wait less, and find it ready later.
const START_TIMEOUT: Duration = Duration::from_secs(300);
const QUEUED_LINES: usize = 16;
/// Progress that a client has not taken. More is dropped.
const QUEUED_PROGRESS: usize = 64;
/// These act on the session as a whole, or would show one login what another has done.
const SHARED_METHODS: [&str; 4] = ["tasks/", "logging/", "resources/subscribe", "resources/unsubscribe"];

pub struct Pipe {
    lines: mpsc::Sender<String>,
    /// By the text of the request's id, which the bridge has made unique. `None` once the program has ended.
    waiting: Mutex<Option<HashMap<String, Waiter>>>,
    session: OnceLock<Arc<Session>>,
}

struct Waiter {
    messages: mpsc::Sender<String>,
    /// The client's own progress token. The program gets the request's id for it, since clients choose the same ones.
    token: Option<String>,
}

/// A request's messages. Dropping this forgets the request.
struct Awaited {
    pipe: Arc<Pipe>,
    id: String,
    messages: mpsc::Receiver<String>,
}

/// Answers every open request when the program's life ends, for whatever reason.
struct Closing(Arc<Pipe>);

impl Pipe {
    /// Talks to the program until that fails, and returns why. `on_ready` is called after the handshake.
    pub async fn serve(
        endpoint: &str,
        input: ChildStdin,
        output: ChildStdout,
        on_ready: impl FnOnce(Arc<Self>),
    ) -> anyhow::Error {
        let (lines, queue) = mpsc::channel(QUEUED_LINES);
        let Closing(pipe) =
            &Closing(Arc::new(Self { lines, waiting: Some(HashMap::new()).into(), session: OnceLock::new() }));
        let start = async {
            tokio::time::timeout(START_TIMEOUT, pipe.shake_hands())
                .await
                .context("it did not answer `initialize`")??;
            on_ready(pipe.clone());
            std::future::pending::<Result<()>>().await
        };
        let outcome = tokio::try_join!(pipe.read(endpoint, output), write(input, queue), start);
        outcome.err().unwrap_or_else(|| anyhow!("its pipes are closed"))
    }

    async fn shake_hands(self: &Arc<Self>) -> Result<()> {
        let refused = |fault: Fault| anyhow!("{}", fault.error["message"]);
        let mut awaited = self.request("0", initialize_request()).await.map_err(refused)?;
        let answer = awaited.messages.recv().await.unwrap_or_default();
        let Some(result) = json::member(&answer, "result") else {
            bail!("it refuses `initialize`: {}", json::shorten(&answer, 1000));
        };
        self.session.get_or_init(|| Session::new(None, result).into());
        self.write(INITIALIZED).await.map_err(refused)
    }

    pub fn session(&self) -> Arc<Session> {
        self.session.get().expect("a pipe is handed out only after its handshake").clone()
    }

    pub async fn send(self: &Arc<Self>, message: &str) -> Result<Reply, Fault> {
        let (Some(id), Some(method)) = (json::member(message, "id"), json::member(message, "method")) else {
            // A cancelled request gets no answer.
            json::pointed(message, "/params/requestId").inspect(|id| drop(self.forget(id)));
            return self.write(message).await.map(|()| Reply::of_message(String::new()));
        };
        let method: String = serde_json::from_str(method).unwrap_or_default();
        if SHARED_METHODS.iter().any(|shared| method.starts_with(shared)) {
            let reason = format!("{} is not offered, since all logins share this server.", json::excerpt(&method));
            return Err(Fault::new(StatusCode::OK, -32601, reason));
        }
        let mut awaited = self.request(id, message.into()).await?;
        let first = awaited.messages.recv().await.ok_or_else(ended)?;
        if json::member(&first, "method").is_none() {
            return Ok(Reply::of_message(first));
        }
        let rest = stream::poll_fn(move |task| awaited.next(task));
        Ok(Reply::of_messages(stream::iter([first]).chain(rest)))
    }

    async fn request(self: &Arc<Self>, id: &str, mut message: String) -> Result<Awaited, Fault> {
        let token = replace(&mut message, "/params/_meta/progressToken", id);
        let (sender, messages) = mpsc::channel(QUEUED_PROGRESS + 1);
        self.waiting.lock().as_mut().ok_or_else(ended)?.insert(id.into(), Waiter { messages: sender, token });
        let awaited = Awaited { pipe: self.clone(), id: id.into(), messages };
        self.write(&message).await.map(|()| awaited)
    }

    async fn write(&self, message: &str) -> Result<(), Fault> {
        self.lines.send(format!("{}\n", one_line(message))).await.map_err(|_| ended())
    }

    async fn read(&self, endpoint: &str, output: ChildStdout) -> Result<()> {
        let mut output = BufReader::new(output);
        while let Some(line) = read_line(&mut output, MESSAGE_BYTES as u64).await? {
            if line.len() >= MESSAGE_BYTES {
                bail!("it wrote a message of more than {MESSAGE_BYTES} bytes");
            }
            match (json::member(&line, "id"), json::member(&line, "method")) {
                (Some(id), None) => self.answer(id, line.trim().into()),
                (Some(_), Some(_)) => drop(self.lines.try_send(format!("{}\n", declined(&line)))),
                (None, Some(method)) if method.contains("progress") => self.report_progress(line),
                (None, Some(method)) => tracing::debug!(endpoint, method, "a notification reaches no client"),
                (None, None) => tracing::info!(endpoint, stdout = &*json::shorten(line.trim_end(), 1000)),
            }
        }
        bail!("it has closed its output")
    }

    fn answer(&self, id: &str, message: String) {
        self.forget(id).map(|waiter| waiter.messages.try_send(message));
    }

    fn forget(&self, id: &str) -> Option<Waiter> {
        self.waiting.lock().as_mut()?.remove(id)
    }

    fn report_progress(&self, mut message: String) {
        const TOKEN: &str = "/params/progressToken";
        let waiting = self.waiting.lock();
        let waiter = json::pointed(&message, TOKEN).and_then(|id| waiting.as_ref()?.get(id));
        // The last place is for the answer.
        if let Some(Waiter { messages, token: Some(token) }) = waiter.filter(|waiter| waiter.messages.capacity() > 1) {
            replace(&mut message, TOKEN, token);
            let _ = messages.try_send(message);
        }
    }
}

impl Awaited {
    fn next(&mut self, task: &mut std::task::Context) -> std::task::Poll<Option<String>> {
        self.messages.poll_recv(task)
    }
}

impl Drop for Awaited {
    fn drop(&mut self) {
        self.pipe.forget(&self.id);
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        for (id, waiter) in self.0.waiting.lock().take().into_iter().flatten() {
            let _ = waiter.messages.try_send(ended().message(&serde_json::from_str(&id).unwrap_or_default()));
        }
    }
}

fn ended() -> Fault {
    unavailable("ended before it answered")
}

/// Puts `value` at a pointer where there is one, and returns what was there.
fn replace(message: &mut String, pointer: &str, value: &str) -> Option<String> {
    let span = json::span(message, json::pointed(message, pointer)?);
    let old = message[span.clone()].into();
    message.replace_range(span, value);
    Some(old)
}

async fn write(mut input: ChildStdin, mut queue: mpsc::Receiver<String>) -> Result<()> {
    while let Some(line) = queue.recv().await {
        input.write_all(line.as_bytes()).await.context("it has closed its input")?;
    }
    Ok(())
}

/// The next line, or the next `most` bytes of it.
pub async fn read_line(reader: &mut (impl AsyncBufRead + Unpin), most: u64) -> std::io::Result<Option<String>> {
    let mut line = Vec::new();
    let length = reader.take(most).read_until(b'\n', &mut line).await?;
    Ok((length > 0).then(|| String::from_utf8_lossy(&line).into_owned()))
}
