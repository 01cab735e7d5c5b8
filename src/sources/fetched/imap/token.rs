//! An OAuth token from the operator's command.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::AsyncReadExt;
use tokio::process::Command;

use crate::secrets::{ADMIN_VARIABLE, SECRET_VARIABLE};

const TOKEN_BYTES: u64 = 64 * 1024;

/// What it says on standard error goes to the router's log, and not to the operators of a workspace.
pub async fn from_command(words: &[String], folder: &Path, limit: Duration) -> Result<String> {
    let run = async {
        let mut command =
            Command::new(which::which_in(&words[0], std::env::var_os("PATH"), std::path::absolute(folder)?)?);
        command.args(&words[1..]).current_dir(folder).env_remove(ADMIN_VARIABLE).env_remove(SECRET_VARIABLE);
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut token = String::new();
        child.stdout.take().context("it has no output")?.take(TOKEN_BYTES).read_to_string(&mut token).await?;
        let status = child.wait().await?;
        ensure!(status.success(), "it failed ({status})");
        ensure!(token.split_whitespace().count() == 1, "it must print the token and nothing else");
        Ok(token.trim().to_owned())
    };
    let late = || format!("it took over {}", humantime::format_duration(limit));
    tokio::time::timeout(limit, run).await.ok().with_context(late).flatten().context("token_command")
}
