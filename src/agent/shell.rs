//! One run of the command of `rookery listen --exec`.

use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::AsyncWriteExt;
use tokio::process::Child;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

/// Once listening is to stop, a run gets this long to finish by itself.
const FINISH_WITHIN: Duration = Duration::from_secs(2);
/// From SIGTERM to SIGKILL.
const EXIT_WITHIN: Duration = Duration::from_secs(5);

pub struct Shell<'a> {
    pub command: &'a str,
    pub timeout: Option<Duration>,
    pub stop: &'a CancellationToken,
}

impl Shell<'_> {
    /// The error says why the run does not count.
    pub async fn run(&self, input: &str) -> Result<(), String> {
        let mut shell = tokio::process::Command::new("sh");
        // An agent acts on text from outside, and must not find the keys that this process was given.
        for variable in [crate::secrets::ADMIN_VARIABLE, crate::secrets::SECRET_VARIABLE] {
            shell.env_remove(variable);
        }
        // In a group of its own, so that it can be ended with all that it has started.
        let spawned = shell.args(["-c", self.command]).stdin(Stdio::piped()).process_group(0).spawn();
        let mut child = spawned.map_err(|error| format!("sh cannot be run ({error})"))?;
        let stdin = child.stdin.take();
        let feed = async {
            // A command need not read its input.
            if let Some(mut stdin) = stdin {
                let _ = stdin.write_all(input.as_bytes()).await;
            }
            std::future::pending().await
        };
        let stopped = async {
            self.stop.cancelled().await;
            sleep(FINISH_WITHIN).await;
        };
        let limit = self.timeout.unwrap_or(Duration::MAX);
        let reason = tokio::select! {
            status = child.wait() => return match status {
                Ok(status) if status.success() => Ok(()),
                Ok(status) => Err(format!("the command failed ({status})")),
                Err(error) => Err(format!("the command was lost ({error})")),
            },
            never = feed => return never,
            () = stopped => "the command was stopped".into(),
            () = sleep(limit) => format!("the command took over {}", humantime::format_duration(limit)),
        };
        end(child).await;
        Err(reason)
    }
}

async fn end(mut child: Child) {
    let Some(group) = child.id().map(|id| Pid::from_raw(id.cast_signed())) else { return };
    let _ = killpg(group, Signal::SIGTERM);
    let all_gone = async {
        let _ = child.wait().await;
        while killpg(group, None).is_ok() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    if timeout(EXIT_WITHIN, all_gone).await.is_err() {
        let _ = killpg(group, Signal::SIGKILL);
    }
}
