//! Reads the log for the registry, which does no I/O, as fast as the actors take their mail.

use std::sync::Arc;
use std::time::Duration;

use actix::Addr;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Advance, Registry, Route, RouteLane};
use crate::failure_log::FailureLog;
use crate::model::cursor::Position;
use crate::shared::Shared;
use crate::store::{EventLog, StoreResult};

/// Routed batches that may be in mailboxes, and the most events in each. With the work in each, they bound the mail.
const BATCHES: usize = 4;
const BATCH_EVENTS: usize = 1024;
const LANE_BYTES: usize = 1024 * 1024;
/// While both have work, a slow lane gets one step in so many.
const STEPS_PER_LANE_TURN: u64 = 8;
const BACK_OFF: Duration = Duration::from_millis(500);

pub async fn follow(shared: Arc<Shared>, registry: Addr<Registry>, routed: Position) {
    let (log, batches) = (&*shared.reader.log, Arc::new(Semaphore::new(BATCHES)));
    let (mut bounds, mut failure_log) = (log.watch().subscribe(), FailureLog::new("reading the log for routing"));
    let mut advance = Advance { routed, lane: Vec::new(), is_blocked: false };
    for step in 0.. {
        let has_lane = !advance.lane.is_empty();
        let Ok(head) =
            bounds.wait_for(|bounds| has_lane || bounds.head > advance.routed).await.map(|bounds| bounds.head)
        else {
            return;
        };
        let Ok(permit) = batches.clone().acquire_owned().await else { return };
        let outcome = if has_lane && (head <= advance.routed || advance.is_blocked || step % STEPS_PER_LANE_TURN == 0) {
            route_lane(log, &registry, &advance.lane, permit).await
        } else {
            route_next(log, &registry, advance.routed, permit).await
        };
        failure_log.note(&outcome);
        *shared.routing_error.lock() = outcome.as_ref().err().cloned();
        match outcome {
            Ok(Some(further)) => advance = further,
            _ => tokio::time::sleep(BACK_OFF).await,
        }
    }
}

async fn route_next(
    log: &dyn EventLog,
    registry: &Addr<Registry>,
    routed: Position,
    permit: OwnedSemaphorePermit,
) -> StoreResult<Option<Advance>> {
    // Only a router without partitions can be behind what was trimmed.
    let after = routed.max(log.watch().borrow().trimmed);
    let events = log.read(after, BATCH_EVENTS).await?;
    if events.is_empty() && after == routed {
        return Ok(None);
    }
    Ok(Some(registry.send(Route { after, events, permit }).await?))
}

async fn route_lane(
    log: &dyn EventLog,
    registry: &Addr<Registry>,
    positions: &[Position],
    permit: OwnedSemaphorePermit,
) -> StoreResult<Option<Advance>> {
    let (mut events, mut bytes, mut through) = (Vec::new(), 0, 0);
    for &position in positions {
        events.extend(log.get(position).await?.inspect(|event| bytes += event.data.len()));
        through = position;
        if bytes >= LANE_BYTES {
            break;
        }
    }
    Ok(Some(registry.send(RouteLane { events, through, permit }).await?))
}
