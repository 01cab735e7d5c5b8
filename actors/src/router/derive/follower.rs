//! Follows the log for one derived type, and appends its events. It stores its place only after them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use super::Place;
use super::groups::Groups;
use crate::failure_log::FailureLog;
use crate::model::catalog::{Digest, EventType};
use crate::model::cursor::Position;
use crate::model::derived::{self, Draft};
use crate::model::event::Event;
use crate::model::subscription::SubscriptionId;
use crate::model::time::Moment;
use crate::reader::PAGE_BYTES;
use crate::router::maintenance::CLOCK_STEP;
use crate::shared::Shared;
use crate::store::{Bounds, StoreError, StoreResult};

const READ_AT_ONCE: usize = 1024;
const STORE_PLACE_EVERY: Duration = Duration::from_secs(1);
const BACK_OFF: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Follower {
    pub shared: Arc<Shared>,
    pub kind: Arc<EventType>,
    pub origin: Arc<EventType>,
}

impl Follower {
    /// It has the partition that a subscription with this id would have.
    pub fn id(&self) -> SubscriptionId {
        SubscriptionId(xxh3_128_with_seed(self.kind.name.as_bytes(), 0).to_be_bytes())
    }

    pub fn has_rules_of(&self, other: &Self) -> bool {
        self.kind.definition == other.kind.definition && self.origin.definition == other.origin.definition
    }

    pub async fn run(self) {
        let mut failure_log = FailureLog::new("making the events of a derived type");
        loop {
            let outcome = self.follow(&mut failure_log).await;
            failure_log.note(&outcome);
            tokio::time::sleep(BACK_OFF).await;
        }
    }

    /// Returns when it has to begin again from what is stored.
    async fn follow(&self, failure_log: &mut FailureLog) -> StoreResult<()> {
        let (log, definition) = (&self.shared.reader.log, &self.kind.definition);
        let condition = derived::condition(definition, &self.origin).map_err(StoreError::failed)?;
        let place = self.shared.directory.get::<Place>(&self.kind.name).await?;
        let mut read = place.ok_or_else(|| StoreError::failed("a derived type has no stored place"))?.floor;
        let covered = self.covered_after(read).await?;
        // A view that was a digest until now passes over what that has.
        let (mut digests, passed_over) = match &definition.digest {
            Some(rule) => (Some((rule, Groups::new(rule.clone(), covered))), HashSet::new()),
            None => (None, HashSet::from_iter(covered)),
        };
        let (mut bounds, mut stored, mut now) = (log.watch().subscribe(), (read, Instant::now()), Moment::now());
        loop {
            // A clock that steps back would hold the open groups for that much longer, so they are made again.
            if std::mem::replace(&mut now, Moment::now()).since(now) > CLOCK_STEP {
                return Ok(());
            }
            let Bounds { trimmed, head } = *bounds.borrow();
            if trimmed > read {
                tracing::warn!(
                    name = self.kind.name,
                    "events have left retention before this derived type has read them"
                );
                read = trimmed;
            }
            let events = if read < head { log.read(read, READ_AT_ONCE).await? } else { Vec::new() };
            read = events.last().map_or(read, |last| last.position);
            let taken =
                events.iter().filter(|event| condition.takes_anywhere(event) && !passed_over.contains(&event.position));
            let (floor, due_at) = match &mut digests {
                None => {
                    self.append(taken.map(|event| derived::view(&self.kind, &self.origin, event)).collect()).await?;
                    (read, Moment::NEVER)
                }
                Some((rule, groups)) => {
                    for event in taken {
                        let values = derived::common_values(rule, &self.origin, event);
                        let key = xxh3_128_with_seed(values.as_bytes(), xxh3_64(event.workspace.as_bytes()));
                        groups.add(key, event.position, event.accepted_at.min(now));
                    }
                    if read >= head {
                        groups.close_due(now);
                    }
                    if !self.store_closed(rule, groups).await? {
                        return Ok(());
                    }
                    (groups.floor(read), groups.next_due())
                }
            };
            if floor > stored.0 && stored.1.elapsed() >= STORE_PLACE_EVERY {
                let advance = |old: Place| Place { floor: old.floor.max(floor), ..old };
                self.shared.directory.update(&self.kind.name, |old| old.map(advance)).await?;
                stored = (floor, Instant::now());
            }
            failure_log.note(&StoreResult::Ok(()));
            let wait = due_at.since(Moment::now()).min(STORE_PLACE_EVERY);
            let _ = tokio::time::timeout(wait, bounds.wait_for(|bounds| bounds.head > read)).await;
            tokio::task::yield_now().await;
        }
    }

    /// The events after `floor` that this type's events have. Those come later in the log than what they have.
    async fn covered_after(&self, floor: Position) -> StoreResult<Vec<Position>> {
        let log = &self.shared.reader.log;
        let (bounds, mut covered) = (log.bounds().await?, Vec::new());
        let mut after = floor.max(bounds.trimmed);
        while after < bounds.head {
            let events = log.read(after, READ_AT_ONCE).await?;
            let own = events.iter().filter(|event| event.name == self.kind.name);
            covered.extend(own.flat_map(|event| event.origins()).filter(|origin| *origin > floor));
            after = events.last().map_or(bounds.head, |last| last.position);
            tokio::task::yield_now().await;
        }
        Ok(covered)
    }

    /// Returns false if a digest was a repeat. Another router has then made it, perhaps with other events.
    async fn store_closed(&self, rule: &Digest, groups: &mut Groups) -> StoreResult<bool> {
        while let closed @ [_, ..] = &groups.take_closed()[..] {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            for (index, positions) in closed.iter().enumerate() {
                batch.extend(self.digest(rule, positions).await?.inspect(|digest| bytes += digest.weight()));
                if bytes >= PAGE_BYTES || index + 1 == closed.len() {
                    bytes = 0;
                    if !self.append(std::mem::take(&mut batch)).await? {
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }

    /// `None` if none of the events can be read any more.
    async fn digest(&self, rule: &Digest, positions: &[Position]) -> StoreResult<Option<Event>> {
        let mut draft = None;
        for position in positions {
            if let Some(event) = self.shared.reader.log.get(*position).await?.filter(|event| !event.is_damaged()) {
                draft.get_or_insert_with(|| Draft::new(&self.origin, event.clone())).add(&event);
            }
        }
        Ok(draft.map(|draft| draft.finish(&self.kind, rule)))
    }

    /// Returns whether all of them were new.
    async fn append(&self, events: Vec<Event>) -> StoreResult<bool> {
        if events.is_empty() {
            return Ok(true);
        }
        let appended = loop {
            let Some(_flight) = self.shared.ownership.enter(self.id()) else {
                tokio::time::sleep(BACK_OFF).await;
                continue;
            };
            match self.shared.reader.log.append(events.clone()).await {
                // To begin again would cost more than to wait.
                Err(StoreError::Busy) => tokio::time::sleep(BACK_OFF / 10).await,
                appended => break appended?,
            }
        };
        let new = appended.iter().filter(|appended| appended.position.is_some()).count();
        self.shared.metrics.derived.inc_by(new as u64);
        Ok(new == appended.len())
    }
}
