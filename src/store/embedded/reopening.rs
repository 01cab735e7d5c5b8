//! A database handle that is opened anew after an error, because redb refuses everything once it has had one.

use anyhow::Result;
use parking_lot::{RwLock, RwLockWriteGuard};

pub struct Reopening<T> {
    handle: RwLock<Option<T>>,
    open: Box<dyn Fn() -> Result<T> + Send + Sync>,
}

impl<T> Reopening<T> {
    pub fn new(open: impl Fn() -> Result<T> + Send + Sync + 'static) -> Self {
        Self { handle: RwLock::new(None), open: Box::new(open) }
    }

    pub fn with<R>(&self, work: impl FnOnce(&T) -> Result<R>) -> Result<R> {
        let mut guard = self.handle.read();
        if guard.is_none() {
            drop(guard);
            let mut slot = self.handle.write();
            if slot.is_none() {
                *slot = Some((self.open)()?);
            }
            guard = RwLockWriteGuard::downgrade(slot);
        }
        let result = work(guard.as_ref().expect("it was opened above"));
        drop(guard);
        result.inspect_err(|_| self.close())
    }

    pub fn close(&self) {
        *self.handle.write() = None;
    }
}

/// Opens a file whose contents can be done without, and starts it afresh if it is damaged.
pub fn open_expendable(path: &std::path::Path, cache: usize) -> Result<redb::Database> {
    use redb::DatabaseError::Storage;
    use redb::StorageError;
    let open = || redb::Builder::new().set_cache_size(cache).create(path);
    match open() {
        Err(Storage(error))
            if matches!(&error, StorageError::Corrupted(_))
                || matches!(&error, StorageError::Io(io) if io.kind() == std::io::ErrorKind::InvalidData) =>
        {
            tracing::warn!(file = %path.display(), %error, "the file is damaged, and is started afresh");
            std::fs::remove_file(path)?;
            Ok(open()?)
        }
        opened => Ok(opened?),
    }
}
