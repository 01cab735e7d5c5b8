//! Finds the events in a damaged file of the log by their own checksums, and makes a sound file of them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rookery_actors::model::cursor::{Epochs, Position};
use rookery_actors::model::event::{Envelope, Event};
use rookery_actors::model::time::Moment;

use super::segment_file::{self, Opener};
use crate::files::sync_folder;
use crate::store::record::{self, Record};

const WRITTEN_AT_ONCE: usize = 1024;

/// The events that one file has to hold.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub first: Position,
    /// The file that is being written may hold more.
    pub last: Position,
    pub is_sealed: bool,
}

pub struct Carving<'a> {
    stretch: Stretch,
    found: BTreeMap<Position, (Envelope, Record<'a>)>,
    pub epochs: Option<Epochs>,
}

impl<'a> Carving<'a> {
    pub fn of(bytes: &'a [u8], mut stretch: Stretch) -> Self {
        let most = if stretch.is_sealed { stretch.last } else { Position::MAX };
        let mut copies: Vec<(Envelope, _)> =
            record::scan(record::EVENT, bytes).filter_map(|record| Some((record.head()?, record))).collect();
        copies.retain(|(envelope, _)| (stretch.first..=most).contains(&envelope.position));
        // Free pages hold older copies, and commits that failed, whose positions later events took. The last one counts.
        copies.sort_by_key(|(envelope, record)| (envelope.accepted_at, record.is_whole()));
        let mut found = BTreeMap::new();
        found.extend(copies.into_iter().map(|copy| (copy.0.position, copy)));
        stretch.last = found.last_key_value().map_or(0, |(last, _)| *last).max(stretch.last);
        Self { stretch, found, epochs: segment_file::epochs_in(bytes) }
    }

    pub fn events(&self) -> u64 {
        self.stretch.last + 1 - self.stretch.first
    }

    /// How many events have left no trace.
    pub fn missing(&self) -> u64 {
        self.events() - self.found.len() as u64
    }

    pub fn without_payload(&self) -> impl Iterator<Item = &Envelope> {
        self.found.values().filter(|(_, record)| !record.is_whole()).map(|(envelope, _)| envelope)
    }

    /// Replaces the file. A missing event gets a stand-in, which leaves retention with the next one that was found.
    pub fn rewrite(&self, dir: &Path, epochs: &Epochs, opener: &Opener) -> Result<()> {
        let event = |position| match self.found.range(position..).next() {
            Some((next, (envelope, record))) if *next == position => {
                Event::from_stored(envelope.clone(), record.body())
            }
            next => Event::unreadable(position, next.map_or_else(Moment::now, |(_, (next, _))| next.accepted_at)),
        };
        let Stretch { first, last, .. } = self.stretch;
        segment_file::make(&segment_file::path_of(dir, first), epochs, opener, |write| {
            (first..=last).step_by(WRITTEN_AT_ONCE).try_for_each(|from| {
                let events: Vec<_> = (from..=last).take(WRITTEN_AT_ONCE).map(event).map(Arc::new).collect();
                segment_file::write_events(write, &events)
            })
        })?;
        Ok(sync_folder(dir)?)
    }
}
