//! An upstream that is a program: started when it is needed, rested after it has ended, and stopped with the router.

mod pipe;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::FutureExt;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::BufReader;
use tokio::process::{Child, ChildStderr, Command};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub use self::pipe::Pipe;
use self::pipe::read_line;
use super::unavailable;
use crate::config::Endpoint;
use crate::mcp::rpc::Fault;

/// The rest after an end doubles up to the longest, and begins anew once the program has run for that long.
const FIRST_REST: Duration = Duration::from_millis(250);
const LONGEST_REST: Duration = Duration::from_secs(30);
/// A request sits out a rest that is no longer than this.
const AWAITED_REST: Duration = Duration::from_secs(1);
/// How long the program has to exit once its input is closed, and again after SIGTERM.
const GRACE: Duration = Duration::from_secs(1);
const LOG_LINE_BYTES: u64 = 8 * 1024;

pub struct Program {
    /// The endpoint's path, which names the program in the log.
    endpoint: String,
    file: PathBuf,
    arguments: Vec<String>,
    variables: Vec<(String, OsString)>,
    folder: PathBuf,
    state: watch::Sender<State>,
    wanted: Notify,
    stopping: CancellationToken,
}

#[derive(Clone)]
enum State {
    /// It is not running, and is not started before this time.
    Resting(Instant),
    Running(Arc<Pipe>),
    Stopped,
}

/// The program with all that it has started, as `npx` does. They are killed when this is dropped.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = killpg(self.0, Signal::SIGKILL);
    }
}

impl Program {
    pub fn new(endpoint: &Endpoint, name: &str, arguments: &[String]) -> Result<Self> {
        let folder = std::path::absolute(&endpoint.folder)?;
        let file = which::which_in(name, std::env::var_os("PATH"), &folder).with_context(|| {
            format!(
                "the `command` of {} needs the program {name:?}, with each argument as a string of its own",
                endpoint.path
            )
        })?;
        for variable in endpoint.env.iter().filter(|name| std::env::var_os(name).is_none()) {
            tracing::warn!(endpoint = endpoint.path, variable, "a variable in `env` is not set");
        }
        Ok(Self {
            endpoint: endpoint.path.clone(),
            file,
            arguments: arguments.into(),
            variables: endpoint.env.iter().filter_map(|name| Some((name.clone(), std::env::var_os(name)?))).collect(),
            folder,
            state: watch::Sender::new(State::Resting(Instant::now())),
            wanted: Notify::new(),
            stopping: CancellationToken::new(),
        })
    }

    /// The way to the running program, which is started if need be.
    pub async fn pipe(&self) -> Result<Arc<Pipe>, Fault> {
        let mut changes = self.state.subscribe();
        if matches!(*changes.borrow_and_update(), State::Resting(until) if until <= Instant::now() + AWAITED_REST) {
            self.wanted.notify_one();
            let _ = changes.changed().await;
        }
        match &*changes.borrow() {
            State::Running(pipe) => Ok(pipe.clone()),
            _ => Err(unavailable("is not running")),
        }
    }

    /// Returns after `stop`.
    pub async fn keep(self: Arc<Self>) {
        let (mut rest, mut until) = (FIRST_REST, Instant::now());
        let needed = async |until| {
            self.wanted.notified().await;
            sleep_until(until).await;
        };
        while self.stopping.run_until_cancelled(needed(until)).await.is_some() {
            let began = Instant::now();
            if let Err(error) = self.run().await {
                tracing::warn!(endpoint = self.endpoint, "the upstream's program has ended: {error:#}");
            }
            rest = if began.elapsed() >= LONGEST_REST { FIRST_REST } else { rest };
            until = Instant::now() + rest;
            rest = LONGEST_REST.min(2 * rest);
            // Those who have waited for this start want no other.
            self.wanted.notified().now_or_never();
            self.state.send_replace(State::Resting(until));
        }
        self.state.send_replace(State::Stopped);
    }

    pub async fn stop(&self) {
        self.stopping.cancel();
        let _ = self.state.subscribe().wait_for(|state| matches!(state, State::Stopped)).await;
    }

    /// One life of the program. It is an error unless the router has ended it.
    async fn run(&self) -> Result<()> {
        let mut child = self.spawn().with_context(|| format!("cannot run {}", self.file.display()))?;
        let group = Group(Pid::from_raw(child.id().context("it has no process id")?.cast_signed()));
        let ((input, output), errors) =
            child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take()).context("it has no pipes")?;
        let logging = AbortOnDropHandle::new(tokio::spawn(log(self.endpoint.clone(), errors)));
        let on_ready = |pipe| {
            tracing::info!(endpoint = self.endpoint, "the upstream's program has started");
            self.state.send_replace(State::Running(pipe));
        };
        // What it has started may keep its pipes open. The pause is for its last answers.
        let exit = child.wait().then(|_| sleep(FIRST_REST));
        let trouble = tokio::select! {
            trouble = Pipe::serve(&self.endpoint, input, output, on_ready) => Some(trouble),
            () = exit => Some(anyhow!("it has exited")),
            () = self.stopping.cancelled() => None,
        };
        // From here on, requests wait for the next start. Nobody who waits for this one is told yet.
        self.state.send_if_modified(|state| {
            *state = State::Resting(Instant::now());
            false
        });

        if timeout(GRACE, child.wait()).await.is_err() {
            let _ = killpg(group.0, Signal::SIGTERM);
            let _ = timeout(GRACE, child.wait()).await;
        }
        drop(group);
        let status = child.wait().await?;
        let _ = timeout(GRACE, logging).await;
        trouble.map_or(Ok(()), |trouble| Err(trouble.context(status)))
    }

    fn spawn(&self) -> std::io::Result<Child> {
        let mut command = Command::new(&self.file);
        command.args(&self.arguments).env_clear().envs(self.variables.iter().cloned()).current_dir(&self.folder);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).spawn()
    }
}

async fn log(endpoint: String, errors: ChildStderr) {
    let mut errors = BufReader::new(errors);
    while let Ok(Some(line)) = read_line(&mut errors, LOG_LINE_BYTES).await {
        tracing::info!(endpoint, stderr = line.trim_end());
    }
}
