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
use redb::{Builder, Database, DatabaseError, ReadOnlyDatabase, ReadableDatabase, ReadableTable, TableDefinition};
use rookery_actors::model::cursor::{Epochs, Position};
use rookery_actors::model::event::Event;

use super::reopening::Reopening;
use crate::files::sync_folder;
use crate::store::{FORMAT, codec, require_format};

/// Blocks of events, each under the position of its last.
const BLOCKS: TableDefinition<Position, &[u8]> = TableDefinition::new("blocks");
const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");
/// The operating system caches the files, and `Recent` the events.
const WRITER_CACHE: usize = 4 * 1024 * 1024;
const READER_CACHE: usize = 256 * 1024;

/// Opens or makes a file for writing. Tests put a disk that loses power behind this.
pub type Opener = Arc<dyn Fn(&Builder, &Path) -> Result<Database, DatabaseError> + Send + Sync>;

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
}

impl Segments {
    /// Returns them with the log's head, and its epochs with a new one begun.
    pub fn open(dir: &Path, opener: Opener) -> Result<(Self, Position, Epochs)> {
        std::fs::create_dir_all(dir)?;
        let segments = Self { dir: dir.into(), opener, all: RwLock::default(), sealed_bytes: 0.into() };
        let mut firsts = Vec::new();
        for entry in std::fs::read_dir(dir)? {
            firsts.extend(
                entry?.file_name().to_str().and_then(|name| name.strip_suffix(".redb")?.parse::<Position>().ok()),
            );
        }
        firsts.sort_unstable();
        if firsts.is_empty() {
            create(dir, 1, &Epochs::default(), &segments.opener)?;
            firsts.push(1);
        }
        firsts.into_iter().for_each(|first| segments.add(first));

        let (first, last) = segments.last();
        let (head, epochs) = last.writing(|database| {
            let read = database.begin_read()?;
            let meta = read.open_table(META)?;
            let value = |key| anyhow::Ok(meta.get(key)?.context("the event log lacks its header")?.value().to_vec());
            require_format("event log", postcard::from_bytes(&value("format")?)?)?;
            let head = read.open_table(BLOCKS)?.last()?.map_or(first - 1, |(position, _)| position.value());
            let mut epochs: Epochs = postcard::from_bytes(&value("epochs")?)?;
            epochs.begin(head);
            write_header(database, &epochs)?;
            Ok((head, epochs))
        })?;
        Ok((segments, head, epochs))
    }

    /// The first position of the oldest file, and of the one being written.
    pub fn firsts(&self) -> (Position, Position) {
        (self.all.read().keys().next().copied().unwrap_or(1), self.last().0)
    }

    /// The disk space of the file being written, and of all.
    pub fn bytes(&self) -> (u64, u64) {
        let open = disk_bytes(&self.last().1.path);
        (open, open + self.sealed_bytes.load(SeqCst))
    }

    /// Commits events that follow `head`. After a failure, which may have stored them all the same, `is_unsure` clears those.
    pub fn write(&self, head: Position, events: &[Arc<Event>], is_unsure: bool) -> Result<()> {
        self.last().1.writing(|database| {
            let write = database.begin_write()?;
            let mut blocks = write.open_table(BLOCKS)?;
            if is_unsure {
                blocks.retain_in(head + 1.., |_, _| false)?;
            }
            codec::pack_events(events, |events, block| {
                Ok(blocks.insert(events[events.len() - 1].position, block).map(drop)?)
            })?;
            drop(blocks);
            Ok(write.commit()?)
        })
    }

    /// Seals the file being written, unless it is empty, and begins the next after `head`.
    pub fn roll(&self, head: Position, epochs: &Epochs) -> Result<()> {
        if self.last().0 <= head {
            create(&self.dir, head + 1, epochs, &self.opener)?;
            self.add(head + 1);
        }
        Ok(())
    }

    /// The events of the block that holds `position`, and of those after it until about `bytes` are read.
    pub fn read(&self, position: Position, bytes: usize) -> Result<Vec<Event>> {
        let Some(segment) = self.all.read().range(..=position).next_back().map(|(_, segment)| segment.clone()) else {
            return Ok(Vec::new());
        };
        segment.was_read.store(true, SeqCst);
        segment.file.with(|handle| {
            let read = match handle {
                Handle::Open(database) => database.begin_read()?,
                Handle::Sealed(database) => database.begin_read()?,
            };
            let (blocks, mut events, mut taken) = (read.open_table(BLOCKS)?, Vec::new(), 0);
            for row in blocks.range(position..)? {
                let (_, block) = row?;
                events.extend(codec::unpack_events(block.value())?);
                taken += block.value().len();
                if taken >= bytes {
                    break;
                }
            }
            Ok(events)
        })
    }

    /// Removes the files that hold nothing after `through`, and closes those that nobody reads.
    pub fn trim(&self, through: Position) -> Result<()> {
        let all: Vec<_> = self.all.read().iter().map(|(first, segment)| (*first, segment.clone())).collect();
        for ((first, segment), (next, _)) in all.iter().zip(&all[1..]) {
            if next - 1 <= through {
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
        for (first, mut file) in pinned {
            let mut copy = File::create_new(path_of(dir, first))?;
            std::io::copy(&mut file, &mut copy)?;
            copy.sync_all()?;
        }
        create(dir, head + 1, epochs, &self.opener)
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
                    opener(Builder::new().set_cache_size(WRITER_CACHE), &path).map(Handle::Open)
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
    fn writing<R>(&self, work: impl FnOnce(&Database) -> Result<R>) -> Result<R> {
        self.file.with(|handle| match handle {
            Handle::Open(database) => work(database),
            Handle::Sealed(_) => bail!("{} is sealed", self.path.display()),
        })
    }
}

fn path_of(dir: &Path, first: Position) -> PathBuf {
    dir.join(format!("{first:020}.redb"))
}

fn disk_bytes(path: &Path) -> u64 {
    std::fs::metadata(path).map_or(0, |metadata| metadata.blocks() * 512)
}

/// Makes an empty file that gets its name only once it is whole.
fn create(dir: &Path, first: Position, epochs: &Epochs, opener: &Opener) -> Result<()> {
    let (draft, path) = (dir.join("next.tmp"), path_of(dir, first));
    File::create(&draft)?;
    write_header(&opener(&Builder::new(), &draft)?, epochs)?;
    std::fs::rename(&draft, &path)?;
    // A file that the log does not know of would hide later events of the one before it.
    Ok(sync_folder(dir).inspect_err(|_| drop(std::fs::remove_file(&path)))?)
}

fn write_header(database: &Database, epochs: &Epochs) -> Result<()> {
    let write = database.begin_write()?;
    write.open_table(BLOCKS)?;
    let mut meta = write.open_table(META)?;
    meta.insert("format", postcard::to_stdvec(&FORMAT)?.as_slice())?;
    meta.insert("epochs", postcard::to_stdvec(epochs)?.as_slice())?;
    drop(meta);
    Ok(write.commit()?)
}

fn open_sealed(path: &Path) -> Result<ReadOnlyDatabase, DatabaseError> {
    let open = || Builder::new().set_cache_size(READER_CACHE).open_read_only(path);
    match open() {
        // The process died while sealing it.
        Err(DatabaseError::RepairAborted) => {
            Builder::new().set_cache_size(WRITER_CACHE).open(path)?.close().and_then(|()| open())
        }
        opened => opened,
    }
}
