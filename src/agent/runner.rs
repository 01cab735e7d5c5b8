//! Hands a listener's events to a command or to standard output, with retries, for as long as it runs.

use std::time::Duration;

use anyhow::{Result, ensure};
use rookery_actors::model::listener::Outcome;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::hold::Hold;
use super::listener::{BATCH_EVENTS, Batch, is_final};
use super::shell::Shell;
use crate::own::listeners::PAGE_EVENTS;
use crate::terminal::{json_line, say, warn};

/// How long a stop waits for the router to hear of what was done.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// When a burst is over.
#[derive(Clone, Copy)]
pub struct Burst {
    pub quiet: Duration,
    pub longest: Duration,
}

pub struct Runner<'a> {
    pub hold: Hold,
    /// Without one, events are printed.
    pub shell: Option<Shell<'a>>,
    pub retry_delays: &'a [Duration],
    pub burst: Option<Burst>,
    pub stop: &'a CancellationToken,
}

impl Runner<'_> {
    pub async fn run(&self, count: Option<usize>) -> Result<()> {
        let most = match (&self.shell, self.burst) {
            (None, _) => PAGE_EVENTS,
            (Some(_), None) => 1,
            (Some(_), Some(_)) => BATCH_EVENTS,
        };
        let (mut left, mut given_up) = (count.unwrap_or(usize::MAX), 0);
        while left > 0 {
            let Some(batch) = self.stop.run_until_cancelled(self.gather(most.min(left))).await.transpose()? else {
                return Ok(());
            };
            if batch.truncated {
                warn("Some events may be missing here: they left retention while they waited, or are damaged.");
            }
            if let Some(outcome) = self.hand_over(&batch).await? {
                left -= batch.events.len();
                given_up += if outcome == Outcome::GivenUp { batch.events.len() } else { 0 };
            }
            self.hold.look_again();
        }
        ensure!(given_up == 0, "{given_up} of the events were given up");
        Ok(())
    }

    async fn gather(&self, limit: usize) -> Result<Batch> {
        let mut batch = Batch::default();
        // When the first event came, and the latest.
        let mut times = None::<(Instant, Instant)>;
        loop {
            let before = batch.events.len();
            self.hold.look(&mut batch, limit).await?;
            let now = Instant::now();
            if batch.events.len() > before {
                times = Some((times.map_or(now, |(first, _)| first), now));
            }
            let due = match times.zip(self.burst).filter(|_| !batch.is_full(limit)) {
                Some(((first, latest), burst)) => (latest + burst.quiet).min(first + burst.longest),
                None => now,
            };
            if due <= now && !batch.is_empty() && self.hold.is_held()? {
                if self.burst.is_none() || batch.events.is_empty() || self.hold.is_next(&batch).await {
                    return Ok(batch);
                }
                batch = Batch::default();
                times = None;
                self.hold.look_again();
            }
            tokio::select! {
                () = self.hold.changed() => {}
                () = sleep_until(due), if due > now => {}
            }
        }
    }

    /// `None` if the events stay with the router, because listening is to stop or they are no longer next.
    async fn hand_over(&self, batch: &Batch) -> Result<Option<Outcome>> {
        let lines: String = batch.events.iter().map(|event| json_line(&event.text) + "\n").collect();
        let Some(shell) = self.shell.as_ref().filter(|_| !lines.is_empty()) else {
            lines.strip_suffix('\n').map(say).transpose()?;
            return self.settle(batch, Outcome::Delivered, "").await;
        };
        let what = match &batch.events[..] {
            [event] => format!("the event {}", event.id),
            events => format!("the {} events from {} on", events.len(), events[0].id),
        };
        let mut delays = self.retry_delays.iter();
        loop {
            let Err(reason) = shell.run(&lines).await else { return self.settle(batch, Outcome::Delivered, "").await };
            if self.stop.is_cancelled() {
                return Ok(None);
            }
            let Some(delay) = delays.next() else {
                warn(&format!("Gave up {what}: {reason}. `rookery listeners redeliver` tries again."));
                return self.settle(batch, Outcome::GivenUp, &reason).await;
            };
            warn(&format!("Trying {what} again in {}: {reason}.", humantime::format_duration(*delay)));
            // This is only for operators to see, so it may be lost.
            let report = timeout(STOP_TIMEOUT, self.hold.listener.settle(&batch.receipt, Outcome::Failed, &reason));
            let wait = async {
                let _ = tokio::join!(report, self.wait_for_hold(*delay));
                self.hold.is_held()?;
                anyhow::Ok(self.hold.is_next(batch).await)
            };
            if self.stop.run_until_cancelled(wait).await.transpose()? != Some(true) {
                return Ok(None);
            }
        }
    }

    /// Returns once `delay` has passed and the listener is held, or when it has ended.
    async fn wait_for_hold(&self, delay: Duration) {
        let due = Instant::now() + delay;
        loop {
            let is_due = due <= Instant::now();
            if self.hold.is_held().map_or(true, |is_held| is_held && is_due) {
                return;
            }
            tokio::select! {
                () = self.hold.changed() => {}
                () = sleep_until(due), if !is_due => {}
            }
        }
    }

    async fn settle(&self, batch: &Batch, outcome: Outcome, reason: &str) -> Result<Option<Outcome>> {
        let retried = async {
            loop {
                match self.hold.listener.settle(&batch.receipt, outcome, reason).await {
                    Err(error) if !is_final(&error) => self.hold.back_off(&error).await,
                    settled => return settled.map(|()| Some(outcome)),
                }
            }
        };
        let stopped = async {
            self.stop.cancelled().await;
            sleep(STOP_TIMEOUT).await;
        };
        tokio::select! {
            settled = retried => settled,
            () = stopped => Ok(None),
        }
    }
}
