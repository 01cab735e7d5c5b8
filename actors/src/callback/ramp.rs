//! Limits how fast the number of unanswered attempts grows.
//!
//! Each of them takes a connection, and a thousand TLS handshakes at once would stall every other delivery for a third
//! of a second. An attempt that ends in time hands its start on, so callbacks that answer are not slowed.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::turns::are_dials_waiting;

/// The starts that are saved up, enough for one subscription's widest window.
const SAVED: usize = 64;
/// One more start for each thread comes in this time. A handshake takes about a quarter of it.
const TICK: Duration = Duration::from_millis(1);

pub struct Ramp {
    starts: Semaphore,
    threads: usize,
    filled_at: Mutex<Instant>,
    /// Held by the one waiter that keeps time for all.
    timekeeper: tokio::sync::Mutex<()>,
}

impl Ramp {
    pub fn new(threads: usize) -> Self {
        Self { starts: Semaphore::new(SAVED), threads, filled_at: Instant::now().into(), timekeeper: ().into() }
    }

    pub async fn start(&self) {
        let keep_time = async {
            let _timekeeper = self.timekeeper.lock().await;
            loop {
                self.fill();
                tokio::time::sleep(TICK).await;
            }
        };
        tokio::select! {
            biased;
            Ok(start) = self.starts.acquire() => start.forget(),
            () = keep_time => {}
        }
    }

    /// Fails while others wait.
    pub fn try_start(&self) -> bool {
        if self.starts.available_permits() == 0 {
            self.fill();
        }
        self.starts.forget_permits(1) == 1
    }

    pub fn give(&self, starts: usize) {
        self.starts.add_permits(starts.min(SAVED.saturating_sub(self.starts.available_permits())));
    }

    fn fill(&self) {
        let mut filled_at = self.filled_at.lock();
        let ticks = (filled_at.elapsed().as_micros() / TICK.as_micros()).min(SAVED as u128) as usize;
        if ticks > 0 {
            *filled_at = Instant::now();
            // On a machine that cannot keep this pace, more would only bury the dials of healthy callbacks.
            self.give(if are_dials_waiting() { 0 } else { ticks * self.threads });
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;
    use crate::callback::turns::dial_in_turn;

    async fn time_for(starts: usize, ramp: &Ramp, is_answered: bool) -> u128 {
        let began = Instant::now();
        for _ in 0..starts {
            ramp.start().await;
            ramp.give(is_answered.into());
        }
        began.elapsed().as_millis()
    }

    #[tokio::test(start_paused = true)]
    async fn only_attempts_that_get_no_answer_are_spread_out() {
        let ramp = Ramp::new(2);
        assert_eq!(time_for(1000, &ramp, true).await, 0);
        assert_eq!(time_for(SAVED + 1000, &ramp, false).await, 500);
        assert!(!ramp.try_start());
        tokio::time::sleep(Duration::from_secs(60)).await;
        assert_eq!((0..1000).filter(|_| ramp.try_start()).count(), SAVED);
    }

    #[tokio::test(start_paused = true)]
    async fn time_gives_no_starts_while_dials_wait() {
        let ramp = Ramp::new(1);
        while ramp.try_start() {}
        let mut crowd = Box::pin(join_all((0..10).map(|_| dial_in_turn(std::future::pending::<()>()))));
        assert!(futures_util::poll!(&mut crowd).is_pending());
        tokio::time::sleep(TICK).await;
        assert!(!ramp.try_start());
        drop(crowd);
        tokio::time::sleep(TICK).await;
        assert!(ramp.try_start());
    }
}
