//! The router's recurring work: checkpoints, history, retention, and subscriptions that are over.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;

use super::{CHANGES_AT_ONCE, Command, Router};
use crate::model::subscription::SubscriptionId;
use crate::model::time::Moment;
use crate::registry::ClockStepped;
use crate::store::StoreResult;
use crate::trouble::Trouble;

/// A crash repeats at most the deliveries of this time, and of one write.
const CHECKPOINT_EVERY: Duration = Duration::from_millis(750);
/// The wall clock has stepped if it parts from the monotonic one by more than this.
const CLOCK_STEP: Duration = Duration::from_secs(2);

impl Router {
    pub(super) async fn keep_up(self, mut overs: mpsc::UnboundedReceiver<(SubscriptionId, Option<u64>)>) {
        let _alive = self.0.failed.clone().drop_guard();
        // An actor that is still there a second later says so again, so a failure here needs no retry.
        let reap = async |(id, finished)| drop(self.refresh_here(id, finished).await);
        let mut clocks = (Instant::now(), Moment::now());
        let watch_clock = async || {
            let (monotonic, wall) = std::mem::replace(&mut clocks, (Instant::now(), Moment::now()));
            if Duration::from_millis(clocks.1.0.abs_diff((wall + (clocks.0 - monotonic)).0)) > CLOCK_STEP {
                tracing::warn!(now = %clocks.1, "the clock has stepped");
                self.0.registry.do_send(ClockStepped);
            }
            Ok(())
        };
        tokio::join!(
            futures_util::stream::poll_fn(|task| overs.poll_recv(task)).for_each_concurrent(CHANGES_AT_ONCE, reap),
            every(CHECKPOINT_EVERY, "writing checkpoints", async || self.checkpoint().await),
            every(Duration::from_millis(900), "writing the history", async || self.write_history().await),
            every(Duration::from_secs(1), "retention", async || self.trim().await),
            every(Duration::from_secs(1), "measuring the backlog", async || self.measure_backlog().await),
            every(Duration::from_secs(1), "watching the clock", watch_clock),
        );
    }

    pub async fn checkpoint(&self) -> StoreResult<()> {
        let router = self.clone();
        super::detached(
            async move { router.0.checkpointer.lock().await.run(&router.0.shared, &router.0.registry).await },
        )
        .await
    }

    /// Has every router write the attempts that have gathered, so that a read of the history sees them.
    pub async fn gather_history(&self) {
        let _ = self.ask_all(Command::WriteHistory).await;
    }

    pub(super) async fn write_history(&self) -> StoreResult<()> {
        let _writing = self.0.writing_history.lock().await;
        let entries = std::mem::take(&mut *self.0.shared.journal.lock());
        let count = entries.len() as u64;
        if count == 0 {
            return Ok(());
        }
        self.reader().log.record(entries).await.inspect_err(|_| _ = self.metrics().history_dropped.inc_by(count))
    }

    /// Nothing is trimmed before it has been routed, so every event that a subscription loses is counted.
    async fn trim(&self) -> StoreResult<()> {
        let log = &self.reader().log;
        let expired = self.reader().last_before(Moment::now() - self.settings().retention, log.bounds().await?).await?;
        log.trim(expired.min(self.state().routed().await?)).await
    }

    async fn measure_backlog(&self) -> StoreResult<()> {
        let (count, oldest) = self.0.checkpointer.lock().await.backlog(&self.0.actors);
        let (log, metrics) = (&self.reader().log, self.metrics());
        let trimmed = log.watch().borrow().trimmed;
        let oldest = if let Some(position) = oldest { log.get(position.max(trimmed + 1)).await? } else { None };
        metrics.backlog.set(count as i64);
        metrics.backlog_age.set(oldest.map_or(0, |event| Moment::now().since(event.accepted_at).as_secs() as i64));
        Ok(())
    }
}

async fn every(period: Duration, job: &'static str, mut run: impl AsyncFnMut() -> StoreResult<()>) {
    let (mut ticks, mut trouble) = (tokio::time::interval(period), Trouble::new(job));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        trouble.note(&run().await);
    }
}
