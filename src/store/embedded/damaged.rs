//! Tells a damaged file from a disk that refuses for now, which is worth another try.

use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use anyhow::Result;
use redb::{CommitError, DatabaseError, StorageError, TableError, TransactionError};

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
        Ok(Err(error)) if is_damage(&error) => Err(damaged(file, error.root_cause().to_string())),
        Ok(outcome) => outcome,
    }
}

/// Separates damage, the inner error, from other failures.
pub fn split<T>(outcome: Result<T>) -> Result<Result<T, Damaged>> {
    outcome.map(Ok).or_else(|error| error.downcast().map(Err))
}

fn is_damage(error: &anyhow::Error) -> bool {
    let is_bad_data = |io: &std::io::Error| matches!(io.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof);
    if let Some(error) = error.downcast_ref::<sled::Error>() {
        return if let sled::Error::Io(io) = error { is_bad_data(io) } else { true };
    }
    let of_storage = match (error.downcast_ref(), error.downcast_ref(), error.downcast_ref(), error.downcast_ref()) {
        (Some(DatabaseError::Storage(error)), ..)
        | (_, Some(TableError::Storage(error)), ..)
        | (_, _, Some(TransactionError::Storage(error)), _)
        | (.., Some(CommitError::Storage(error))) => Some(error),
        (Some(DatabaseError::UpgradeRequired(_)), ..) | (_, Some(_), ..) => return true,
        _ => error.downcast_ref(),
    };
    match of_storage {
        Some(StorageError::Io(io)) => is_bad_data(io),
        other => matches!(other, Some(StorageError::Corrupted(_))),
    }
}
