//! The router's recurring work: admission's timer, checkpoints, history, alerts, retention, and subscriptions and
//! listeners that are over.

use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::Addr;
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio::time::MissedTickBehavior;

use super::background::CHANGES_AT_ONCE;
use super::judge::Occasion;
use super::listeners::Listeners;
use super::owner::Owner;
use super::recorder::Recorder;
use super::retention::Retention;
use super::{alerts, endings};
use crate::failure_log::FailureLog;
use crate::model::alert::Alert;
use crate::model::subscription::SubscriptionId;
use crate::model::time::Moment;
use crate::registry::{ClockStepped, Registry};
use crate::shared::Shared;
use crate::store::StoreResult;

/// A crash repeats at most the deliveries of this time, and of one write.
const CHECKPOINT_EVERY: Duration = Duration::from_millis(750);
/// The wall clock has stepped if it parts from the monotonic one by more than this.
pub(super) const CLOCK_STEP: Duration = Duration::from_secs(2);

pub struct Maintenance {
    pub shared: Arc<Shared>,
    pub registry: Addr<Registry>,
    pub owner: Arc<Owner>,
    pub recorder: Arc<Recorder>,
    pub listeners: Arc<Listeners>,
}

impl Maintenance {
    pub async fn run(
        self,
        mut overs: mpsc::UnboundedReceiver<(SubscriptionId, Option<u64>)>,
        raised: mpsc::UnboundedReceiver<Alert>,
    ) {
        // An actor that is still there a second later says so again, so a failure here needs no retry.
        let reap = async |(id, finished): (_, Option<u64>)| {
            drop(self.owner.refresh(id, finished.map_or(Occasion::Routine, Occasion::Finished)).await)
        };
        let mut clocks = (Instant::now(), Moment::now());
        let watch_clock = async || {
            let (monotonic, wall) = std::mem::replace(&mut clocks, (Instant::now(), Moment::now()));
            if Duration::from_millis(clocks.1.0.abs_diff((wall + (clocks.0 - monotonic)).0)) > CLOCK_STEP {
                tracing::warn!(now = %clocks.1, "the clock has stepped");
                self.registry.do_send(ClockStepped);
            }
            Ok(())
        };
        let mut retention = Retention::default();
        tokio::join!(
            self.shared.callbacks.admission.keep_time(),
            futures_util::stream::poll_fn(|task| overs.poll_recv(task)).for_each_concurrent(CHANGES_AT_ONCE, reap),
            every(CHECKPOINT_EVERY, "writing checkpoints", async || self.recorder.checkpoint().await),
            every(Duration::from_millis(900), "writing the history", async || self.recorder.write_history().await),
            every(Duration::from_secs(1), "retention", async || retention.trim(&self.shared).await),
            every(Duration::from_secs(1), "measuring the backlog", async || self.recorder.measure_backlog().await),
            every(self.listeners.sweep_period(), "ending unused listeners", async || self.listeners.sweep().await),
            every(endings::sweep_period(&self.shared), "forgetting old endings", async || endings::sweep(&self.shared)
                .await),
            alerts::store_raised(&self.shared, &self.owner.catalogs, raised),
            every(Duration::from_secs(1), "watching the clock", watch_clock),
        );
    }
}

async fn every(period: Duration, job: &'static str, mut run: impl AsyncFnMut() -> StoreResult<()>) {
    let (mut ticks, mut failure_log) = (tokio::time::interval(period), FailureLog::new(job));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        failure_log.note(&run().await);
    }
}
