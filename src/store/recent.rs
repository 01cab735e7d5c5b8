//! Events in memory: the end of the log, and older ones that were read lately.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::RwLock;
use quick_cache::sync::Cache;
use rookery_actors::model::cursor::Position;
use rookery_actors::model::event::Event;

#[derive(Clone)]
struct ByWeight;

impl quick_cache::Weighter<Position, Arc<Event>> for ByWeight {
    fn weight(&self, _: &Position, event: &Arc<Event>) -> u64 {
        event.weight() as u64
    }
}

#[derive(Default)]
struct Tail {
    /// Consecutive events.
    events: VecDeque<Arc<Event>>,
    bytes: usize,
}

impl Tail {
    fn index(&self, position: Position) -> Option<usize> {
        usize::try_from(position.checked_sub(self.events.front()?.position)?)
            .ok()
            .filter(|index| *index < self.events.len())
    }
}

pub struct Recent {
    tail: RwLock<Tail>,
    tail_bytes: usize,
    older: Cache<Position, Arc<Event>, ByWeight>,
}

impl Recent {
    pub fn new(bytes: usize) -> Self {
        // The allocator rounds sizes up, and keeps freed pages for a while.
        let bytes = bytes * 4 / 5;
        let older_bytes = bytes * 2 / 5;
        Self {
            tail: RwLock::default(),
            tail_bytes: bytes - older_bytes,
            older: Cache::with_weighter(older_bytes / 2048, older_bytes as u64, ByWeight),
        }
    }

    /// Takes consecutive events that are the end of the log.
    pub fn push(&self, events: &[Arc<Event>]) {
        let mut tail = self.tail.write();
        if tail.events.back().zip(events.first()).is_some_and(|(last, next)| last.position + 1 != next.position) {
            *tail = Tail::default();
        }
        for event in events {
            tail.bytes += event.weight();
            tail.events.push_back(event.clone());
            while tail.bytes > self.tail_bytes
                && let Some(oldest) = tail.events.pop_front()
            {
                tail.bytes -= oldest.weight();
            }
        }
    }

    pub fn get(&self, position: Position) -> Option<Arc<Event>> {
        let tail = self.tail.read();
        tail.index(position).map(|index| tail.events[index].clone()).or_else(|| self.older.get(&position))
    }

    /// Up to `limit` events after `after`, if they are in memory.
    pub fn read(&self, after: Position, limit: usize) -> Option<Vec<Arc<Event>>> {
        let tail = self.tail.read();
        Some(tail.events.range(tail.index(after + 1)?..).take(limit).cloned().collect())
    }

    /// Keeps a block that was read for the sake of one event, since its neighbours tend to be wanted next, and returns that event.
    pub fn keep(&self, block: Vec<Event>, wanted: Position) -> Option<Arc<Event>> {
        let mut found = None;
        for event in block.into_iter().map(Arc::new) {
            if event.position == wanted {
                found = Some(event.clone());
            }
            self.older.insert(event.position, event);
        }
        found
    }
}
