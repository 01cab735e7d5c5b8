//! Work that goes on when the request that wanted it is gone.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::iter;
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::Semaphore;

use crate::store::{StoreError, StoreResult};

/// Changes to subscriptions that are under way at once when many are due, so that they share writes.
pub const CHANGES_AT_ONCE: usize = 256;
const RETRIED_CHANGES: usize = 10_000;

/// Runs a change to its end even if the request that wanted it is dropped, so that store and actors never disagree.
pub async fn detached<T: 'static, E: From<StoreError> + 'static>(
    change: impl Future<Output = Result<T, E>> + 'static,
) -> Result<T, E> {
    actix_rt::spawn(change).await.map_err(StoreError::failed)?
}

/// Runs many changes, `CHANGES_AT_ONCE` at a time, until one fails.
pub async fn change_all<T>(changes: impl Iterator<Item: Future<Output = StoreResult<T>>>) -> StoreResult<()> {
    iter(changes).buffer_unordered(CHANGES_AT_ONCE).try_for_each(async |_| Ok(())).await
}

/// A change that failed may be in the store all the same, so what puts it in force is retried until it works.
#[derive(Clone)]
pub struct Retrier(Arc<Semaphore>);

impl Retrier {
    pub fn new() -> Self {
        Self(Semaphore::new(RETRIED_CHANGES).into())
    }

    /// Past `RETRIED_CHANGES` at once, the caller's own retry has to do.
    pub fn retry(&self, enforce: impl AsyncFn() -> StoreResult<()> + 'static) {
        let Ok(permit) = self.0.clone().try_acquire_owned() else { return };
        actix_rt::spawn(async move {
            let _permit = permit;
            while enforce().await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
    }
}
