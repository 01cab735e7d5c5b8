//! How storage fails.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub enum StoreError {
    #[error("the event log is not keeping up")]
    Busy,
    #[error("{0}")]
    Full(String),
    #[error("storage failed: {0}")]
    Failed(String),
}

impl StoreError {
    pub fn failed(cause: impl Display) -> Self {
        Self::Failed(format!("{cause:#}"))
    }
}

pub type StoreResult<T> = Result<T, StoreError>;
