//! Tells a damaged file from a disk that refuses for now, which is worth another try.

use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use anyhow::Result;
use redb::{CommitError, DatabaseError, StorageError, TableError, TransactionError};
use rookery_actors::supervisor::Supervisor;

#[derive(Debug, thiserror::Error)]
#[error("{} is damaged: {how}", file.display())]
pub struct Damaged {
    pub file: PathBuf,
    pub how: String,
}

pub fn damaged(file: &Path, how: impl Into<String>) -> anyhow::Error {
    Damaged { file: file.into(), how: how.into() }.into()
}

/// Runs work on a database, and turns every sign of damage into `Damaged`. Both databases can panic on bad bytes.
pub fn noticing_damage<T>(file: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Err(_) => Err(damaged(file, "its structure cannot be followed")),
        Ok(Err(error)) => Err(signs_of_damage(&error).map_or(error, |how| damaged(file, how))),
        Ok(outcome) => outcome,
    }
}

/// For a file that only a start can mend.
pub fn fatal_if_damaged<T>(outcome: Result<T>, supervisor: &Supervisor) -> Result<T> {
    if let Some(damage) = outcome.as_ref().err().and_then(|error| error.downcast_ref::<Damaged>()) {
        supervisor.fail(damage.to_string());
    }
    outcome
}

/// Separates damage, the inner error, from other failures.
pub fn split<T>(outcome: Result<T>) -> Result<Result<T, Damaged>> {
    outcome.map(Ok).or_else(|error| error.downcast().map(Err))
}

fn signs_of_damage(error: &anyhow::Error) -> Option<String> {
    let is_bad_data = |io: &std::io::Error| matches!(io.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof);
    if let Some(error) = error.downcast_ref::<sled::Error>() {
        let is_passing = matches!(error, sled::Error::Io(io) if !is_bad_data(io));
        return (!is_passing).then(|| "sled cannot read it, or the settings or the snapshot beside it".into());
    }
    let is_damage = match storage_error(error) {
        Some(StorageError::Io(io)) => is_bad_data(io),
        Some(other) => matches!(other, StorageError::Corrupted(_)),
        // A table is missing or of another type, or the header names another version.
        None => error.is::<TableError>() || matches!(error.downcast_ref(), Some(DatabaseError::UpgradeRequired(_))),
    };
    is_damage.then(|| error.root_cause().to_string())
}

/// Each kind of call in redb wraps this in an error of its own.
fn storage_error(error: &anyhow::Error) -> Option<&StorageError> {
    if let Some(DatabaseError::Storage(inner)) = error.downcast_ref() {
        Some(inner)
    } else if let Some(TableError::Storage(inner)) = error.downcast_ref() {
        Some(inner)
    } else if let Some(TransactionError::Storage(inner)) = error.downcast_ref() {
        Some(inner)
    } else if let Some(CommitError::Storage(inner)) = error.downcast_ref() {
        Some(inner)
    } else {
        error.downcast_ref()
    }
}
