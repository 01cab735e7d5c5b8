//! Runs the fetched sources of this router. Each appends its events first, and then stores what it knows.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rookery_actors::model::catalog::EventType;
use rookery_actors::model::event::Event;
use rookery_actors::model::subscription::Partitions;
use rookery_actors::model::time::Moment;
use rookery_actors::router::{Router, Topic};
use rookery_actors::store::StoreError;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::memory::{Memory, hash};
use super::{Fetcher, Found, RetryAfter, Source, sleep};
use crate::sources::{BySource, Sources};

/// How soon a router notices that it has got or lost a source's partition.
const CHECK_OWNER_EVERY: Duration = Duration::from_millis(250);
/// A source whose `every` is longer backs off to that.
const LONGEST_BACK_OFF: Duration = Duration::from_secs(600);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);
const APPEND_AT_ONCE: usize = 1000;
/// The warnings of one look that the operator is shown.
const WARNINGS: usize = 20;

#[derive(Clone, Default)]
pub struct Counts {
    pub events: BySource,
    pub refused: BySource,
}

/// Keeps a task for each source of this router. One whose table or type has changed begins anew.
pub async fn run(router: Router, mut sources: watch::Receiver<Sources>, counts: Counts) {
    let mut running = HashMap::<String, (Driver, AbortOnDropHandle<()>)>::new();
    let (mut catalogs, mut partitions) = (router.catalog_changes(), Partitions::default());
    loop {
        // It has panicked, and the supervisor ends the process when this returns.
        if running.values().any(|(_, task)| task.is_finished()) {
            return;
        }
        let held = router.ownership().held();
        let is_reloaded = sources.has_changed().unwrap_or(false) || catalogs.has_changed().unwrap_or(false);
        // A router that stops lets its sources finish what they are storing.
        if (is_reloaded || held != partitions) && !router.closing().is_cancelled() {
            partitions = held;
            let (catalog, mut earlier) = (catalogs.borrow_and_update().clone(), std::mem::take(&mut running));
            for source in sources.borrow_and_update().fetched.iter() {
                let is_own = held.contain(source.partition());
                let Some(kind) = catalog.get(&source.config.event).ok().filter(|_| is_own) else { continue };
                let driver = Driver {
                    router: router.clone(),
                    source: source.clone(),
                    kind: kind.clone(),
                    counts: counts.clone(),
                };
                let task = match earlier.remove(&source.config.name).filter(|(old, _)| old.has_rules_of(&driver)) {
                    Some((_, task)) => task,
                    None => AbortOnDropHandle::new(actix_web::rt::spawn(driver.clone().run())),
                };
                running.insert(source.config.name.clone(), (driver, task));
            }
            earlier.into_keys().for_each(|name| router.sources.remove(&name));
        }
        tokio::time::sleep(CHECK_OWNER_EVERY).await;
    }
}

#[derive(Clone)]
struct Driver {
    router: Router,
    source: Arc<Source>,
    kind: Arc<EventType>,
    counts: Counts,
}

/// What a source keeps between looks for as long as it agrees with the store.
struct Progress<'a> {
    fetcher: Box<dyn Fetcher + 'a>,
    memory: Option<Memory>,
    /// The hashes of the last look's warnings, since a refused item is met again by every look.
    warned: HashSet<u64>,
}

impl Driver {
    fn has_rules_of(&self, other: &Self) -> bool {
        let (own, others) = (&self.source.config, &other.source.config);
        own.table == others.table && own.workspace == others.workspace && self.kind.definition == other.kind.definition
    }

    async fn run(self) {
        let (name, statuses) = (&self.source.config.name, &self.router.sources);
        let mut progress = Progress { fetcher: self.source.fetcher(), memory: None, warned: HashSet::new() };
        let (mut failures, mut told) = (0u32, None);
        loop {
            // Boxed, so that an idle source does not hold the room that a look needs.
            let error = Box::pin(self.look(&mut progress)).await.err();
            if self.router.closing().is_cancelled() {
                return std::future::pending().await;
            }
            match (&error, failures) {
                (Some(error), 0) => tracing::warn!(source = name, error = ?format!("{error:#}"), "a source fails"),
                (None, 1..) => tracing::info!(source = name, "a source works again"),
                _ => {}
            }
            failures = if error.is_some() { failures.saturating_add(1) } else { 0 };
            let pause = match &error {
                Some(error) => back_off(progress.fetcher.back_off_from(), failures, error.downcast_ref()),
                None => progress.fetcher.pause(),
            };
            statuses.update(name, |status| {
                status.last_look = Some(Moment::now());
                status.next_look = Some(Moment::now() + pause);
                status.failures = failures;
                error.iter().for_each(|error| status.note_error(&format!("{error:#}")));
            });
            let is_failing = error.is_some();
            if told != Some(is_failing) && self.router.ownership().holds(self.source.partition()) {
                told = Box::pin(super::outage::tell(&self.router, &self.source.config, is_failing))
                    .await
                    .ok()
                    .map(|()| is_failing);
            }
            match error {
                Some(_) => sleep(pause).await,
                None => progress.fetcher.wait().await,
            }
        }
    }

    async fn look<'a>(&'a self, progress: &mut Progress<'a>) -> Result<()> {
        let identity = self.source.identity;
        let mut memory = match progress.memory.take() {
            Some(memory) => memory,
            None => self.recall(identity).await?,
        };
        ensure!(self.router.ownership().holds(self.source.partition()), "this node's lease has lapsed");
        let Found { items, place, mut warnings } = match progress.fetcher.look(&memory).await {
            Ok(found) => found,
            Err(error) => {
                progress.memory = Some(memory);
                return Err(error);
            }
        };
        let mut events = Vec::new();
        let is_changed = memory.learn(identity, (&items, place), progress.fetcher.remembers(), |item, changes| {
            self.source
                .event(&self.kind, item, changes)
                .map(|event| events.push(event))
                .map_err(|why| warnings.push(why))
                .is_ok()
        });
        drop(items);
        self.warn(&warnings, &mut progress.warned);
        if is_changed && let Err(error) = self.store(events, &mut memory).await {
            // The fetcher would take what it has found for known.
            progress.fetcher = self.source.fetcher();
            return Err(error);
        }
        progress.memory = Some(memory);
        Ok(())
    }

    async fn recall(&self, identity: u64) -> Result<Memory> {
        let name = &self.source.config.name;
        let mut memory = self.router.directory().get(name).await?.unwrap_or_else(|| Memory::new(name));
        memory.expect(identity);
        self.router.sources.update(name, |status| status.last_event = memory.last_event);
        Ok(memory)
    }

    fn warn(&self, warnings: &[String], warned: &mut HashSet<u64>) {
        let config = &self.source.config;
        let earlier = std::mem::replace(warned, warnings.iter().map(|warning| hash(warning)).collect());
        let new: Vec<_> = warnings.iter().filter(|warning| !earlier.contains(&hash(warning))).collect();
        for warning in new.iter().take(WARNINGS) {
            self.router.notices.add(
                Topic::RefusedIngest,
                Some(&config.workspace),
                &format!("source {}", config.name),
                warning,
            );
            self.router.sources.update(&config.name, |status| status.note_error(warning));
        }
        if !new.is_empty() {
            self.counts.refused.get_or_create(&[("source", config.name.clone())]).inc_by(new.len() as u64);
        }
    }

    async fn store(&self, events: Vec<Event>, memory: &mut Memory) -> Result<()> {
        let name = &self.source.config.name;
        // A router that hands the partition over waits for this.
        let _flight = self.router.ownership().enter(self.source.partition()).context("this node's lease has lapsed")?;
        for events in events.chunks(APPEND_AT_ONCE) {
            while let Err(error) = self.router.publish(events.into()).await {
                ensure!(matches!(error, StoreError::Busy), error);
                tokio::time::sleep(Duration::from_millis(25)).await;
            }
            memory.last_event = Some(Moment::now());
            self.router.sources.update(name, |status| status.last_event = memory.last_event);
            self.counts.events.get_or_create(&[("source", name.clone())]).inc_by(events.len() as u64);
        }
        let (read, mut is_stored) = (memory.revision, false);
        memory.revision += 1;
        let replace = |old: Option<Memory>| {
            is_stored = old.as_ref().map_or(0, |old| old.revision) == read;
            if is_stored { Some(memory.clone()) } else { old }
        };
        self.router.directory().update(name, replace).await?;
        ensure!(is_stored, "another node has looked meanwhile");
        Ok(())
    }
}

fn back_off(from: Duration, failures: u32, asked: Option<&RetryAfter>) -> Duration {
    let own = from.saturating_mul(2u32.saturating_pow(failures)).min(LONGEST_BACK_OFF.max(from));
    own.max(asked.map_or(Duration::ZERO, |RetryAfter(pause)| LONGEST_RETRY_AFTER.min(*pause)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_to_its_limit_and_is_never_shorter_than_was_asked() {
        let pause = |every, failures, asked: Option<u64>| {
            back_off(
                Duration::from_secs(every),
                failures,
                asked.map(|asked| RetryAfter(Duration::from_secs(asked))).as_ref(),
            )
            .as_secs()
        };
        assert_eq!([1, 2, 4, 99].map(|failures| pause(60, failures, None)), [120, 240, 600, 600]);
        assert_eq!([pause(3600, 5, None), pause(1, 1, Some(90)), pause(1, 1, Some(u64::MAX))], [3600, 90, 86_400]);
    }
}
