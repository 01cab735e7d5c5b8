//! Lets events leave the log when their time is over.

use std::collections::VecDeque;
use std::time::Instant;

use crate::model::cursor::Position;
use crate::model::time::Moment;
use crate::shared::Shared;
use crate::store::StoreResult;

/// How many heads are remembered over one retention time.
const SAMPLES: u32 = 1000;

/// Earlier heads of the log, oldest first, with when they were seen. They tell an event's age whatever its stamp says,
/// which is in the future after a start with a clock that was ahead.
#[derive(Default)]
pub struct Retention(VecDeque<(Instant, Position)>);

impl Retention {
    /// Nothing is trimmed before it has been routed, so every event that a subscription loses is counted.
    pub async fn trim(&mut self, shared: &Shared) -> StoreResult<()> {
        let (log, retention) = (&shared.reader.log, shared.settings.retention);
        let bounds = log.bounds().await?;
        if self.0.back().is_none_or(|(seen, _)| seen.elapsed() >= retention / SAMPLES) {
            self.0.push_back((Instant::now(), bounds.head));
        }
        let old = self.0.partition_point(|(seen, _)| seen.elapsed() >= retention);
        let by_watching = self.0.drain(..old).next_back().map_or(0, |(_, head)| head);
        let by_stamps = shared.reader.last_before(Moment::now() - retention, bounds).await?;
        log.trim(by_stamps.max(by_watching).min(shared.state.routed().await?)).await
    }
}
