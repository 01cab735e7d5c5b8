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
