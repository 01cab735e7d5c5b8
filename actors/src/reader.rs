//! Reads the log by selector. Webhooks that are behind, poll, push, listeners and tools all catch up through this.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use crate::model::count::Count;
use crate::model::cursor::{Cursor, Position};
use crate::model::event::{Event, EventId};
use crate::model::key;
use crate::model::progress::Waiting;
use crate::model::selector::Selector;
use crate::model::time::Moment;
use crate::store::{Bounds, EventLog, Order, StoreError, StoreResult};

/// The most events that one page reads, and about how many bytes of them.
const PAGE_READS: usize = 2_000;
pub(crate) const PAGE_BYTES: usize = 4 * 1024 * 1024;
/// The pages that one count or search may read: 50,000 small events.
pub const SEARCHED_PAGES: usize = 25;
/// How many events that share the key of an id are looked at.
const COLLISIONS: usize = 8;

#[derive(Clone)]
pub struct Reader {
    pub log: Arc<dyn EventLog>,
}

/// Where a client wants to begin.
#[derive(Clone, Copy, Debug, Default)]
pub struct Resume {
    pub cursor: Option<Cursor>,
    pub max_age: Option<Duration>,
}

pub struct Start {
    pub position: Position,
    /// Whether events after the client's cursor were skipped.
    pub truncated: bool,
    pub head: Position,
}

pub struct Page {
    pub events: Vec<Arc<Event>>,
    /// Events that may have matched, and can no longer be read.
    pub damaged: Vec<Position>,
    /// The last position that was searched, which newest first is the lowest. The page has every match until there.
    pub through: Position,
}

impl Page {
    /// Drops what lies beyond `through`, and draws that in to the last event for which there is room.
    fn keep_first(&mut self, order: Order, limit: usize) {
        let rank = |position: Position| if order == Order::OldestFirst { position } else { Position::MAX - position };
        self.events.sort_by_key(|event| rank(event.position));
        let mut bytes = 0;
        for (count, event) in (1..).zip(&self.events) {
            bytes += event.data.len();
            if count >= limit || bytes >= PAGE_BYTES {
                self.through = std::cmp::min_by_key(self.through, event.position, |position| rank(*position));
                break;
            }
        }
        self.events.retain(|event| rank(event.position) <= rank(self.through));
        self.damaged.retain(|position| rank(*position) <= rank(self.through));
    }
}

impl Reader {
    /// The first positions in `range` that may match, and how far that list is complete.
    pub(crate) async fn candidates(
        &self,
        selector: &Selector,
        range: RangeInclusive<Position>,
        order: Order,
        limit: usize,
    ) -> StoreResult<(Vec<Position>, Position)> {
        let far_end = if order == Order::OldestFirst { *range.end() } else { *range.start() };
        let mut best: Option<(Vec<Position>, Position)> = None;
        // The rarest filter gets furthest with `limit` positions, so it leaves the least to read.
        for mut keys in selector.key_sets() {
            keys.push(key::DAMAGED);
            let positions = self.log.search(&keys, range.clone(), order, limit).await?;
            let through = positions.last().copied().filter(|_| positions.len() >= limit).unwrap_or(far_end);
            if best.as_ref().is_none_or(|(most, reach)| {
                (through.abs_diff(far_end), positions.len()) < (reach.abs_diff(far_end), most.len())
            }) {
                best = Some((positions, through));
            }
        }
        Ok(best.unwrap_or((Vec::new(), far_end)))
    }

    /// Up to `limit` matching events of `range`. The work is bounded, so a page can end early, even empty.
    pub async fn page(
        &self,
        selector: &Selector,
        mut range: RangeInclusive<Position>,
        order: Order,
        limit: usize,
        bytes: usize,
    ) -> StoreResult<Page> {
        let (mut events, mut damaged) = (Vec::new(), Vec::new());
        let (mut reads, mut read_bytes, mut kept_bytes) = (0, 0, 0);
        loop {
            // One more than is wanted, to learn whether the page reaches the end of the range.
            let (positions, reach) =
                self.candidates(selector, range.clone(), order, (limit + 1).max(reads).min(PAGE_READS)).await?;
            for position in positions {
                if events.len() >= limit
                    || reads >= PAGE_READS
                    || kept_bytes >= bytes.min(PAGE_BYTES)
                    || read_bytes >= 4 * PAGE_BYTES
                {
                    return Ok(Page {
                        events,
                        damaged,
                        through: if order == Order::OldestFirst { position - 1 } else { position + 1 },
                    });
                }
                reads += 1;
                let Some(event) = self.log.get(position).await? else { continue };
                read_bytes += event.data.len();
                if !selector.matches(&event) {
                    continue;
                } else if event.is_damaged() {
                    damaged.push(position);
                } else {
                    kept_bytes += event.data.len();
                    events.push(event);
                }
            }
            range = if order == Order::OldestFirst {
                reach + 1..=*range.end()
            } else {
                *range.start()..=reach.saturating_sub(1)
            };
            if range.is_empty() || reach == 0 {
                return Ok(Page { events, damaged, through: reach });
            }
        }
    }

    /// Counts the events that wait for a subscription, up to the position `through`, where `known` leaves that open.
    /// The work is bounded, so the count may still be a lower bound.
    pub async fn count_waiting(
        &self,
        selector: &Selector,
        waiting: &Waiting,
        known: Count,
        through: Position,
    ) -> StoreResult<Count> {
        let mut after = waiting.uncounted_after(known);
        let mut count = if known.is_exact { known.value } else { 0 };
        for _ in 0..SEARCHED_PAGES {
            if after >= through || (!known.is_exact && known.value >= (SEARCHED_PAGES * PAGE_READS) as u64) {
                break;
            }
            let page = self.page(selector, after + 1..=through, Order::OldestFirst, PAGE_READS, PAGE_BYTES).await?;
            count += page.events.iter().filter(|event| !waiting.probed.contains(&event.position)).count() as u64;
            count += page.damaged.len() as u64;
            after = page.through;
            tokio::task::yield_now().await;
        }
        Ok(Count { value: count.max(known.value), is_exact: after >= through })
    }

    /// Up to `limit` of the latest events in `range` that match any selector, newest first, within the bytes of one page.
    /// It reads `pages` in all, and at least one for each selector.
    pub async fn latest(
        &self,
        selectors: &[Selector],
        range: RangeInclusive<Position>,
        limit: usize,
        mut pages: usize,
    ) -> StoreResult<Page> {
        let mut found = Page { events: Vec::new(), damaged: Vec::new(), through: *range.start() };
        for selector in selectors {
            let mut last = *range.end();
            while found.through <= last {
                let page = self.page(selector, found.through..=last, Order::NewestFirst, limit, PAGE_BYTES).await?;
                last = page.through - 1;
                pages = pages.saturating_sub(1);
                found.events.extend(page.events);
                found.damaged.extend(page.damaged);
                if pages == 0 {
                    found.through = page.through;
                }
                found.keep_first(Order::NewestFirst, limit);
                tokio::task::yield_now().await;
            }
        }
        Ok(found)
    }

    /// Up to `limit` of the first events in `range` that match any selector, within the bytes of one page.
    /// It reads one page for each selector.
    pub async fn earliest(
        &self,
        selectors: &[Selector],
        range: RangeInclusive<Position>,
        limit: usize,
    ) -> StoreResult<Page> {
        let mut found = Page { events: Vec::new(), damaged: Vec::new(), through: *range.end() };
        for selector in selectors {
            let rest = *range.start()..=found.through;
            let page = self.page(selector, rest, Order::OldestFirst, limit, PAGE_BYTES).await?;
            found.events.extend(page.events);
            found.damaged.extend(page.damaged);
            found.through = page.through;
            found.keep_first(Order::OldestFirst, limit);
        }
        Ok(found)
    }

    /// After the cursor, as far as the log still has that, and else at the head.
    pub async fn start_at(&self, cursor: Option<Cursor>) -> StoreResult<Start> {
        let Bounds { trimmed, head } = self.log.bounds().await?;
        Ok(match cursor {
            Some(cursor) if self.log.epochs().contain(cursor, head) => {
                Start { position: cursor.position.max(trimmed), truncated: trimmed > cursor.position, head }
            }
            foreign => Start { position: head, truncated: foreign.is_some(), head },
        })
    }

    pub async fn start(&self, selector: &Selector, resume: Resume) -> StoreResult<Start> {
        let Start { position: kept, mut truncated, head } =
            self.start_at(resume.cursor.filter(|_| selector.kind.replay)).await?;
        let position = match resume.max_age {
            Some(age) => self.last_before(Moment::now() - age, Bounds { trimmed: kept, head }).await?,
            None => kept,
        };
        if !truncated && position > kept {
            let skipped = self.page(selector, kept + 1..=position, Order::OldestFirst, 1, PAGE_BYTES).await?;
            truncated = !skipped.events.is_empty() || skipped.through < position;
        }
        Ok(Start { position, truncated, head })
    }

    /// The position of the last event within `bounds` that was accepted before `time`, or their beginning.
    /// An event that a wrong clock has stamped too late counts as no younger than those after it.
    pub async fn last_before(&self, time: Moment, bounds: Bounds) -> StoreResult<Position> {
        let is_old = async |position| {
            Ok::<_, StoreError>(self.log.get(position).await?.is_none_or(|event| event.accepted_at < time))
        };
        let Bounds { trimmed, head } = bounds;
        let (mut low, mut high) = (trimmed, head);
        // Growing steps look past such events, and mostly meet the same ones as the last time, which are in memory.
        let steps = std::iter::successors(Some(1), |step| Some(step * 4)).map(|step| trimmed + step);
        for probe in steps.take_while(|probe| *probe < head).chain((trimmed < head).then_some(head)) {
            (low, high) = if is_old(probe).await? { (probe, head) } else { (low, high.min(probe - 1)) };
        }
        while low < high {
            let probe = (low + high).div_ceil(2);
            (low, high) = if is_old(probe).await? { (probe, high) } else { (low, probe - 1) };
        }
        Ok(low)
    }

    /// The events with this id in one workspace that have one of these types.
    pub async fn find(&self, id: &EventId, workspace: &str, names: &[&str]) -> StoreResult<Vec<Arc<Event>>> {
        let mut positions = Vec::new();
        for name in names {
            let key = key::of_id(key::of_type(workspace, name), id.as_str());
            positions.extend(self.log.search_ids(key..=key, COLLISIONS).await?);
        }
        self.load_with_id(id, positions, |event| event.workspace == workspace && names.contains(&&*event.name)).await
    }

    /// The events with this id in any workspace. `None` if there are more than `most`.
    pub async fn find_anywhere(&self, id: &EventId, most: usize) -> StoreResult<Option<Vec<Arc<Event>>>> {
        match self.log.search_ids(key::of_id_anywhere(id.as_str()), most + 1).await? {
            positions if positions.len() > most => Ok(None),
            positions => self.load_with_id(id, positions, |_| true).await.map(Some),
        }
    }

    /// An event that was sent again because it was damaged stands for the damaged one.
    async fn load_with_id(
        &self,
        id: &EventId,
        mut positions: Vec<Position>,
        is_wanted: impl Fn(&Event) -> bool,
    ) -> StoreResult<Vec<Arc<Event>>> {
        positions.extend(id.place().map(|place| place.position));
        positions.sort_unstable();
        positions.dedup();
        let mut events = Vec::<Arc<Event>>::new();
        for position in positions.into_iter().rev() {
            let is_new = |event: &Event| {
                events.iter().all(|newer| (&newer.workspace, &newer.name) != (&event.workspace, &event.name))
            };
            let event =
                self.log.get(position).await?.filter(|event| event.id == *id && is_wanted(event) && is_new(event));
            events.extend(event);
        }
        Ok(events)
    }
}
