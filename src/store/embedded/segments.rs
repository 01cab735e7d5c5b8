//! The files of the event log: one redb database for each stretch of positions.
//!
//! Only the last is written. So a crash leaves one small file to repair however long the log is,
//! and retention frees space by removing files, which works on a full disk too.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyhow::{Context, Result, bail};
use parking_lot::RwLock;
use redb::{Database, ReadOnlyDatabase, ReadTransaction, ReadableDatabase, ReadableTable};
use rookery_actors::model::cursor::{Epochs, Position};
use rookery_actors::model::event::{Envelope, Event};
use rookery_actors::model::time::Moment;

use super::damaged::{damaged, noticing_damage, split};
use super::head_mark::{Extent, HeadMark};
use super::recovery;
use super::reopening::Reopening;
use super::segment_file::{self, BLOCKS, ENVELOPES, META, Opener, for_writing, open_sealed, path_of};
use crate::store::damage::Damage;
use crate::store::{codec, record};

/// How far a read goes on in search of an event that is whole, when the one that it wants is not.
const SEARCHED_BYTES: usize = 1024 * 1024;

enum Handle {
    Open(Database),
    Sealed(ReadOnlyDatabase),
}

struct Segment {
    path: PathBuf,
    file: Reopening<Handle>,
    is_sealed: Arc<AtomicBool>,
    was_read: AtomicBool,
}

pub struct Segments {
    dir: PathBuf,
    opener: Opener,
    /// Each under its first position.
    all: RwLock<BTreeMap<Position, Arc<Segment>>>,
    sealed_bytes: AtomicU64,
    mark: HeadMark,
    pub damage: Damage,
}

impl Segments {
    /// Returns them with the log's head, and its epochs with a new one begun.
    pub fn open(dir: &Path, opener: Opener) -> Result<(Self, Position, Epochs)> {
        let firsts = recovery::prepare(dir, &opener)?;
        let (head, floor) = HeadMark::read(dir).map_or((0, Moment(0)), |extent| (extent.head, extent.floor));
        let mark = HeadMark::write(dir, Extent { first: firsts[0], head, floor })?;
        let (all, sealed_bytes) = Default::default();
        let segments = Self { dir: dir.into(), opener, all, sealed_bytes, mark, damage: Damage::new() };
        firsts.into_iter().for_each(|first| segments.add(first));

        let (first, last) = segments.last();
        let (head, epochs) = last.writing(|database| {
            let write = database.begin_write()?;
            let head = write.open_table(BLOCKS)?.last()?.map_or(first - 1, |(position, _)| position.value());
            let epochs = write.open_table(META)?.get("epochs")?.and_then(|row| segment_file::epochs_in(row.value()));
            let mut epochs = epochs.context("the event log lacks its epochs")?;
            epochs.begin(head);
            segment_file::write_header(&write, &epochs)?;
            write.commit()?;
            Ok((head, epochs))
        })?;
        segments.mark.set_head(head, floor);
        Ok((segments, head, epochs))
    }

    /// The first position of the oldest file, and of the one being written.
    pub fn firsts(&self) -> (Position, Position) {
        (self.all.read().keys().next().copied().unwrap_or(1), self.last().0)
    }

    /// The floor of the stamps as of the latest commit, or zero if that is not known.
    pub fn floor(&self) -> Moment {
        self.mark.extent().floor
    }

    /// Commits to a file that was removed would succeed, and be gone at the next start.
    pub fn require_open_file(&self) -> Result<()> {
        let path = &self.last().1.path;
        if path.try_exists()? { Ok(()) } else { Err(damaged(path, "it has been removed")) }
    }

    /// The disk space of the file being written, and of all.
    pub fn bytes(&self) -> (u64, u64) {
        let open = disk_bytes(&self.last().1.path);
        (open, open + self.sealed_bytes.load(SeqCst))
    }

    /// Commits events that follow `head`. After a failure, which may have stored them all the same, `is_unsure` clears those.
    pub fn write(&self, head: Position, events: &[Arc<Event>], is_unsure: bool, floor: Moment) -> Result<()> {
        self.last().1.writing(|database| {
            let write = database.begin_write()?;
            if is_unsure {
                for table in [BLOCKS, ENVELOPES] {
                    write.open_table(table)?.retain_in(head + 1.., |_, _| false)?;
                }
            }
            segment_file::write_events(&write, events)?;
            Ok(write.commit()?)
        })?;
        self.mark.set_head(head + events.len() as u64, floor);
        Ok(())
    }

    /// Seals the file being written, unless it is empty, and begins the next after `head`.
    pub fn roll(&self, head: Position, epochs: &Epochs) -> Result<()> {
        if self.last().0 <= head {
            segment_file::begin(&self.dir, head + 1, epochs, &self.opener)?;
            self.add(head + 1);
        }
        Ok(())
    }

    /// The events of the block that holds `position`, and of those after it until about `bytes` are read.
    /// They are consecutive, with a stand-in for each that is damaged. The log reaches at least to `head`.
    pub fn read(&self, position: Position, head: Position, bytes: usize) -> Result<Vec<Event>> {
        let Some(segment) = self.holding(position) else { return Ok(Vec::new()) };
        let mut events = Vec::<Event>::new();
        let read = segment.reading(|read| {
            let mut taken = 0;
            for row in read.open_table(BLOCKS)?.range(position..)? {
                let (_, block) = row?;
                events.extend(codec::unpack_events(block.value()));
                taken += block.value().len();
                let is_found = events.last().is_some_and(|last| last.position >= position);
                if taken >= if is_found { bytes } else { SEARCHED_BYTES } {
                    break;
                }
            }
            Ok(())
        });
        if read.is_err() && self.holding(position).is_none() {
            // Retention has just removed the file.
            return Ok(Vec::new());
        } else if read.is_ok() || segment.path.try_exists()? {
            // What was read before the damage is sound.
            let _ = split(read)?;
        }
        Ok(self.damage.fill_in(events, position..=head, segment.path.display()))
    }

    /// `None` unless the event is larger than a block.
    pub fn envelope_of_large(&self, position: Position) -> Result<Option<Envelope>> {
        let Some(segment) = self.holding(position).filter(|segment| segment.path.exists()) else { return Ok(None) };
        let row = |read: ReadTransaction| {
            Ok(read.open_table(ENVELOPES)?.get(position)?.and_then(|row| record::unpack(row.value())))
        };
        Ok(split(segment.reading(row))?.unwrap_or(None))
    }

    fn holding(&self, position: Position) -> Option<Arc<Segment>> {
        self.all.read().range(..=position).next_back().map(|(_, segment)| segment.clone())
    }

    /// Removes the files that hold nothing after `through`, and closes those that nobody reads.
    pub fn trim(&self, through: Position) -> Result<()> {
        let all: Vec<_> = self.all.read().iter().map(|(first, segment)| (*first, segment.clone())).collect();
        for ((first, segment), (next, _)) in all.iter().zip(&all[1..]) {
            if next - 1 <= through {
                self.mark.set_first(*next)?;
                self.all.write().remove(first);
                std::fs::remove_file(&segment.path)?;
                self.measure();
            } else if !segment.was_read.swap(false, SeqCst) {
                segment.file.close();
            }
        }
        Ok(())
    }

    /// Opens every sealed file, so that it can be copied even if retention removes it meanwhile.
    pub fn pin(&self) -> Result<Vec<(Position, File)>> {
        self.all.read().iter().rev().skip(1).map(|(first, segment)| Ok((*first, File::open(&segment.path)?))).collect()
    }

    /// Makes a log in `dir` from pinned files that end at `head`.
    pub fn copy(&self, pinned: Vec<(Position, File)>, head: Position, epochs: &Epochs, dir: &Path) -> Result<()> {
        std::fs::create_dir(dir)?;
        let first = pinned.iter().map(|(first, _)| *first).min().unwrap_or(head + 1);
        for (first, mut file) in pinned {
            let mut copy = File::create_new(path_of(dir, first))?;
            std::io::copy(&mut file, &mut copy)?;
            copy.sync_all()?;
        }
        HeadMark::write(dir, Extent { first, head, floor: self.floor() })?;
        segment_file::begin(dir, head + 1, epochs, &self.opener)
    }

    pub fn close(&self) {
        self.last().1.file.close();
    }

    fn last(&self) -> (Position, Arc<Segment>) {
        self.all
            .read()
            .last_key_value()
            .map(|(first, segment)| (*first, segment.clone()))
            .expect("the last file is never removed")
    }

    fn add(&self, first: Position) {
        let (path, is_sealed) = (path_of(&self.dir, first), Arc::new(AtomicBool::new(false)));
        let open = {
            let (path, is_sealed, opener) = (path.clone(), is_sealed.clone(), self.opener.clone());
            move || {
                let handle = if is_sealed.load(SeqCst) {
                    open_sealed(&path).map(Handle::Sealed)
                } else {
                    opener(&for_writing(), &path).map(Handle::Open)
                };
                handle.with_context(|| format!("cannot open {}", path.display()))
            }
        };
        let before = self.all.read().values().next_back().cloned();
        self.all
            .write()
            .insert(first, Arc::new(Segment { path, file: Reopening::new(open), is_sealed, was_read: false.into() }));
        if let Some(before) = before {
            before.is_sealed.store(true, SeqCst);
            before.file.close();
            self.sealed_bytes.fetch_add(disk_bytes(&before.path), SeqCst);
        }
    }

    fn measure(&self) {
        self.sealed_bytes
            .store(self.all.read().values().rev().skip(1).map(|segment| disk_bytes(&segment.path)).sum(), SeqCst);
    }
}

impl Segment {
    fn reading<R>(&self, work: impl FnOnce(ReadTransaction) -> Result<R>) -> Result<R> {
        self.was_read.store(true, SeqCst);
        self.using(|handle| match handle {
            Handle::Open(database) => work(database.begin_read()?),
            Handle::Sealed(database) => work(database.begin_read()?),
        })
    }

    fn writing<R>(&self, work: impl FnOnce(&Database) -> Result<R>) -> Result<R> {
        self.using(|handle| match handle {
            Handle::Open(database) => work(database),
            Handle::Sealed(_) => bail!("{} is sealed", self.path.display()),
        })
    }

    fn using<R>(&self, work: impl FnOnce(&Handle) -> Result<R>) -> Result<R> {
        noticing_damage(&self.path, || self.file.with(work))
    }
}

fn disk_bytes(path: &Path) -> u64 {
    std::fs::metadata(path).map_or(0, |metadata| metadata.blocks() * 512)
}
