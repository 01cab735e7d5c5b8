//! Finds positions by key. The newest entries are in memory, and are written in bulk behind the log's head.
//!
//! The file can be removed at any time that the router is stopped: the next start builds it from the log.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::RwLock;
use redb::{Database, ReadableDatabase, ReadableTable, ReadableTableMetadata, TableDefinition};
use rookery_actors::model::cursor::{Cursor, Epochs, Position};
use rookery_actors::model::event::Event;
use rookery_actors::model::key::Key;
use rookery_actors::store::Order;
use rookery_actors::supervisor::Supervisor;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::damaged::fatal_if_damaged;
use super::expendable::Expendable;
use crate::store::ROW_POSITIONS;

/// Under (key, last position): how far before that last each earlier position lies, oldest first.
const POSTINGS: TableDefinition<(Key, Position), &[u8]> = TableDefinition::new("postings");
/// The epoch and position up to which the file is complete.
const THROUGH: TableDefinition<(), (u64, Position)> = TableDefinition::new("through");
/// A table in memory is written once it is this large. That also bounds what a restart has to read again.
const TABLE_ENTRIES: usize = 200_000;
const TABLE_EVENT_BYTES: usize = 256 * 1024 * 1024;
const SWEPT_AT_ONCE: u64 = 20_000;

#[derive(Default)]
struct Table {
    positions: FxHashMap<Key, SmallVec<[Position; 2]>>,
    entries: usize,
    event_bytes: usize,
    through: Position,
}

#[derive(Default)]
struct Memory {
    /// The file is complete up to here.
    stored: Position,
    full: VecDeque<Arc<Table>>,
    open: Table,
}

impl Memory {
    fn tables(&self) -> impl Iterator<Item = &Table> {
        self.full.iter().map(Arc::as_ref).chain([&self.open])
    }
}

pub struct Index {
    file: Expendable,
    supervisor: Supervisor,
    memory: RwLock<Memory>,
}

/// A pass over the file that drops entries of trimmed events, a slice at a time.
#[derive(Default)]
pub struct Sweep {
    /// What was trimmed when the latest pass began.
    trimmed: Position,
    next_key: Option<Key>,
}

impl Index {
    /// Returns it with the position up to which it is complete.
    pub fn open(
        path: &Path,
        cache: usize,
        epochs: &Epochs,
        head: Position,
        supervisor: &Supervisor,
    ) -> Result<(Self, Position)> {
        let file = Expendable::new(path, cache);
        let stored = file.with_or_afresh("it is built again from the log", |database| {
            let write = database.begin_write()?;
            let through = write
                .open_table(THROUGH)?
                .get(())?
                .map(|row| row.value())
                .map(|(epoch, position)| Cursor { epoch, position });
            let through = through.filter(|through| epochs.contain(*through, head));
            if through.is_none() {
                write.delete_table(POSTINGS)?;
                write.open_table(THROUGH)?.remove(())?;
            }
            write.open_table(POSTINGS)?;
            commit(write)?;
            Ok(through.map_or(0, |through| through.position))
        })?;
        let memory = RwLock::new(Memory { stored, ..Memory::default() });
        Ok((Self { file, supervisor: supervisor.clone(), memory }, stored))
    }

    /// No search can be trusted once the file is damaged, and only a start can build it again.
    fn with_file<T>(&self, work: impl FnOnce(&Database) -> Result<T>) -> Result<T> {
        fatal_if_damaged(self.file.with(work), &self.supervisor)
    }

    /// Enters the next events of the log, and returns how many tables wait to be written.
    pub fn add<'a>(&self, events: impl Iterator<Item = &'a Event>) -> usize {
        let memory = &mut *self.memory.write();
        for event in events {
            let open = &mut memory.open;
            for key in event.keys().chain(event.id_key()) {
                open.positions.entry(key).or_default().push(event.position);
                open.entries += 1;
            }
            open.event_bytes += event.data.len();
            open.through = event.position;
            if open.entries >= TABLE_ENTRIES || open.event_bytes >= TABLE_EVENT_BYTES {
                memory.full.push_back(Arc::new(std::mem::take(open)));
            }
        }
        memory.full.len()
    }

    pub fn unwritten_tables(&self) -> usize {
        self.memory.read().full.len()
    }

    /// Writes the oldest full table, and returns whether there was one.
    pub fn write(&self, epochs: &Epochs) -> Result<bool> {
        let Some(table) = self.memory.read().full.front().cloned() else { return Ok(false) };
        let mut sorted: Vec<_> = table.positions.iter().map(|(key, positions)| (*key, positions)).collect();
        sorted.sort_unstable_by_key(|(key, _)| *key);
        self.with_file(|database| {
            let write = database.begin_write()?;
            let (mut postings, mut packed) = (write.open_table(POSTINGS)?, Vec::new());
            for (key, row) in
                sorted.iter().flat_map(|(key, positions)| positions.chunks(ROW_POSITIONS).map(move |row| (*key, row)))
            {
                let Some((last, earlier)) = row.split_last() else { continue };
                packed.clear();
                packed =
                    earlier.iter().try_fold(packed, |packed, position| postcard::to_io(&(last - position), packed))?;
                postings.insert((key, *last), packed.as_slice())?;
            }
            drop(postings);
            write.open_table(THROUGH)?.insert((), (epochs.cursor(0).epoch, table.through))?;
            commit(write)
        })?;
        let mut memory = self.memory.write();
        memory.stored = table.through;
        memory.full.pop_front();
        Ok(true)
    }

    /// Does a slice of sweeping once a third of the file is stale, and returns whether there was any to do.
    pub fn sweep(&self, sweep: &mut Sweep, trimmed: Position) -> Result<bool> {
        let stored = self.memory.read().stored;
        let stale = trimmed.min(stored).saturating_sub(sweep.trimmed);
        if sweep.next_key.is_none() && stale > stored.saturating_sub(trimmed) / 2 {
            *sweep = Sweep { trimmed: trimmed.min(stored), next_key: Some(0) };
        }
        let Some(first) = sweep.next_key else { return Ok(false) };
        sweep.next_key = self.with_file(|database| {
            let write = database.begin_write()?;
            let mut postings = write.open_table(POSTINGS)?;
            // Keys are hashes, so equal slices of them hold about equally many rows.
            let last = first.saturating_add(Key::MAX / (postings.len()? / SWEPT_AT_ONCE + 1));
            postings.retain_in((first, 0)..=(last, Position::MAX), |(_, position), _| position > trimmed)?;
            drop(postings);
            commit(write)?;
            Ok(last.checked_add(1))
        })?;
        Ok(true)
    }

    /// Searches the tables in memory, and returns with the result the part of `range` that only the file has.
    pub fn search_memory(
        &self,
        keys: &[Key],
        range: &RangeInclusive<Position>,
        order: Order,
        limit: usize,
    ) -> (Vec<Position>, RangeInclusive<Position>) {
        let (memory, mut found) = (self.memory.read(), Vec::new());
        for positions in memory.tables().flat_map(|table| keys.iter().filter_map(|key| table.positions.get(key))) {
            let from = &positions[positions.partition_point(|position| position < range.start())..];
            let within = &from[..from.partition_point(|position| position <= range.end())];
            let count = within.len().min(limit);
            found.extend_from_slice(if order == Order::OldestFirst {
                &within[..count]
            } else {
                &within[within.len() - count..]
            });
        }
        (found, *range.start()..=memory.stored.min(*range.end()))
    }

    /// Up to `limit` positions for each key, in no order.
    pub fn search_file(
        &self,
        keys: &[Key],
        range: RangeInclusive<Position>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<Position>> {
        self.with_file(|database| {
            let (postings, mut found) = (database.begin_read()?.open_table(POSTINGS)?, Vec::new());
            for &key in keys {
                // The row that holds the range's end can be filed under a later position.
                let end = postings
                    .range((key, *range.end())..=(key, Position::MAX))?
                    .next()
                    .transpose()?
                    .map_or(*range.end(), |(row, _)| row.value().1);
                let (mut rows, enough) = (postings.range((key, *range.start())..=(key, end))?, found.len() + limit);
                while found.len() < enough
                    && let Some(row) = if order == Order::OldestFirst { rows.next() } else { rows.next_back() }
                {
                    let (row, packed) = row?;
                    found.extend(unpack(row.value().1, packed.value()).filter(|position| range.contains(position)));
                }
            }
            Ok(found)
        })
    }

    /// For each range of keys, up to `limit` positions after `trimmed`.
    pub fn search_ranges(
        &self,
        ranges: impl Iterator<Item = RangeInclusive<Key>>,
        trimmed: Position,
        limit: usize,
    ) -> Result<Vec<Position>> {
        let (ranges, mut found): (Vec<_>, Vec<Position>) = (ranges.collect(), Vec::new());
        let memory = self.memory.read();
        for (keys, table) in ranges.iter().flat_map(|keys| memory.tables().map(move |table| (keys, table))) {
            let is_kept = |position: &&Position| **position > trimmed;
            if keys.start() == keys.end() {
                found.extend(table.positions.get(keys.start()).into_iter().flatten().filter(is_kept).take(limit));
            } else {
                found.extend(
                    table
                        .positions
                        .iter()
                        .filter(|(key, _)| keys.contains(key))
                        .flat_map(|(_, positions)| positions)
                        .filter(is_kept)
                        .take(limit),
                );
            }
        }
        let is_file_stale = memory.stored <= trimmed;
        drop(memory);
        if !ranges.is_empty() && !is_file_stale {
            self.with_file(|database| {
                let postings = database.begin_read()?.open_table(POSTINGS)?;
                for keys in &ranges {
                    let (mut rows, enough) = (
                        postings.range((*keys.start(), 0)..=(*keys.end(), Position::MAX))?,
                        found.len().saturating_add(limit),
                    );
                    while found.len() < enough
                        && let Some((row, packed)) = rows.next().transpose()?
                    {
                        found.extend(unpack(row.value().1, packed.value()).filter(|position| *position > trimmed));
                    }
                }
                Ok(())
            })?;
        }
        found.sort_unstable();
        found.dedup();
        Ok(found)
    }

    pub fn close(&self) {
        self.file.close();
    }
}

/// Commits are few, so each can afford to spare the next start a repair of the whole file.
fn commit(mut write: redb::WriteTransaction) -> Result<()> {
    write.set_quick_repair(true);
    Ok(write.commit()?)
}

fn unpack(last: Position, mut packed: &[u8]) -> impl Iterator<Item = Position> {
    let earlier = std::iter::from_fn(move || {
        let (distance, rest) = postcard::take_from_bytes::<u64>(packed).ok()?;
        packed = rest;
        Some(last - distance)
    });
    earlier.chain([last])
}
