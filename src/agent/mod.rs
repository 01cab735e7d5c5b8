//! The client side, which knows a router only over HTTP.

mod client;
pub mod coding;
mod hold;
mod listen;
mod listener;
mod runner;
mod shell;

use std::path::PathBuf;

use anyhow::{Context, Result};

pub use self::client::{Client, Refused, Target, target};
pub use self::listen::Listen;

/// Where the client side keeps this user's files.
fn state_folder() -> Result<PathBuf> {
    Ok(folder_from("XDG_STATE_HOME", ".local/state")?.join("rookery"))
}

/// The folder that a variable names, or else one in the home folder.
fn folder_from(variable: &str, in_home: &str) -> Result<PathBuf> {
    let named = std::env::var_os(variable).filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let folder = named.or_else(|| Some(std::env::home_dir()?.join(in_home)));
    Ok(std::path::absolute(folder.with_context(|| format!("there is no home folder; set {variable}"))?)?)
}
