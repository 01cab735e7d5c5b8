//! The memory that large answers may hold until their clients have taken them. Each login has its own budget.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub const BUDGET_BYTES: usize = 64 * 1024 * 1024;
/// A smaller answer mostly fits in its socket's buffer at once, and is not counted. A hundred make a full batch.
pub const LARGE_BYTES: usize = 80 * 1024;

/// Among a response's extensions: held until its body is sent.
#[derive(Default)]
pub struct Room(pub Vec<OwnedSemaphorePermit>);

#[derive(Default)]
pub struct Answers(Mutex<HashMap<String, Weak<Semaphore>>>);

impl Answers {
    /// An answer that is larger than the budget takes all of it.
    pub fn try_take(&self, login: &str, bytes: usize) -> Option<Room> {
        if bytes < LARGE_BYTES {
            return Some(Room::default());
        }
        Some(Room(vec![self.budget(login).try_acquire_many_owned(bytes.min(BUDGET_BYTES) as u32).ok()?]))
    }

    pub async fn take(&self, login: &str, bytes: usize) -> Room {
        Room(self.budget(login).acquire_many_owned(bytes.min(BUDGET_BYTES) as u32).await.into_iter().collect())
    }

    fn budget(&self, login: &str) -> Arc<Semaphore> {
        let mut budgets = self.0.lock();
        budgets.get(login).and_then(Weak::upgrade).unwrap_or_else(|| {
            budgets.retain(|_, budget| budget.strong_count() > 0);
            let budget = Arc::new(Semaphore::new(BUDGET_BYTES));
            budgets.insert(login.into(), Arc::downgrade(&budget));
            budget
        })
    }
}
