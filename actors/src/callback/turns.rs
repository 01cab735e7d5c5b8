//! Keeps a thread from beginning more attempts or handshakes at once than it can get on with.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};

/// Work gives up its turn after this long, so a slow callback soon makes way.
const YOUNG_FOR: Duration = Duration::from_millis(2);
/// That is some 25,000 a second to slow callbacks.
const YOUNG_ATTEMPTS: usize = 64;
/// That is some 1,500 a second to slow hosts.
const YOUNG_DIALS: usize = 4;

thread_local! {
    static ATTEMPTS: Arc<Semaphore> = Arc::new(Semaphore::new(YOUNG_ATTEMPTS));
    static DIALS: RefCell<Dials> = RefCell::default();
}

/// Runs an attempt once few others have only just begun.
///
/// When it is the router that is the limit, every window would otherwise fill, and thousands of connections with cold
/// buffers would do the work that a few dozen warm ones do in half the time.
pub async fn attempt_in_turn<F: Future>(attempt: impl FnOnce() -> F) -> F::Output {
    let turn = ATTEMPTS.with(Arc::clone).acquire_owned().await;
    // Boxed only now, so that an attempt that waits is small.
    while_young(turn, Box::pin(attempt())).await
}

/// Dials once few others have only just begun. The newest and the oldest that wait go in turn, so that one connection
/// does not wait for a thousand that were wanted a moment earlier, and none waits for ever.
pub async fn dial_in_turn<F: Future>(dial: F) -> F::Output {
    let (sender, turn) = oneshot::channel();
    DIALS.with_borrow_mut(|dials| dials.waiting.push_back(sender));
    hand_out_dials();
    while_young(turn.await, Box::pin(dial)).await
}

pub fn are_dials_waiting() -> bool {
    DIALS.with_borrow(|dials| dials.young == YOUNG_DIALS && !dials.waiting.is_empty())
}

async fn while_young<F: Future + Unpin>(turn: impl Sized, mut work: F) -> F::Output {
    if let Ok(outcome) = tokio::time::timeout(YOUNG_FOR, &mut work).await {
        return outcome;
    }
    drop(turn);
    work.await
}

#[derive(Default)]
struct Dials {
    young: usize,
    waiting: VecDeque<oneshot::Sender<DialTurn>>,
    is_newest_next: bool,
}

struct DialTurn;

impl Drop for DialTurn {
    fn drop(&mut self) {
        // A thread that is ending may have dropped its queue already.
        if DIALS.try_with(|dials| dials.borrow_mut().young -= 1).is_ok() {
            hand_out_dials();
        }
    }
}

fn hand_out_dials() {
    let next = DIALS.with_borrow_mut(|dials| {
        while dials.young < YOUNG_DIALS {
            let next = if dials.is_newest_next { dials.waiting.pop_back() } else { dials.waiting.pop_front() }?;
            if !next.is_closed() {
                (dials.young, dials.is_newest_next) = (dials.young + 1, !dials.is_newest_next);
                return Some(next);
            }
        }
        None
    });
    next.map(|next| next.send(DialTurn));
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use futures_util::FutureExt;
    use futures_util::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_late_dial_passes_a_crowd_that_hangs_and_the_crowd_still_gets_its_turns() {
        let (began, begun) = (Instant::now(), std::cell::Cell::new(0));
        // These are given up, some with a turn and some while they wait.
        assert!(join_all((0..10).map(|_| dial_in_turn(pending::<()>()))).now_or_never().is_none());
        let hang = async |_| {
            dial_in_turn(async {
                begun.set(begun.get() + 1);
                sleep(Duration::from_secs(10)).await;
            })
            .await
        };
        let late = async {
            sleep(Duration::from_millis(9)).await;
            dial_in_turn(async { began.elapsed() }).await
        };
        let (_, waited) = tokio::join!(join_all((0..1000).map(hang)), late);
        assert_eq!((waited.as_millis(), begun.get()), (10, 1000));
    }
}
