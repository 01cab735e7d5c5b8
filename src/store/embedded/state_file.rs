//! The embedded state as it is in sled: its keys, writes that really reach the disk, and the proof that it is whole.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use rookery_actors::model::cursor::Position;
use rookery_actors::model::progress::{Progress, Waiting};
use rookery_actors::model::subscription::{Subscription, SubscriptionId};
use rookery_actors::store::Document;

use super::damaged::{damaged, noticing_damage};
use super::head_mark::HeadMark;
use super::state_mark::{self, DOCUMENT, Digests, Mark, Marked, SUBSCRIPTION};
use super::tables::Tables;
use crate::files::sync_folder;
use crate::secrets::Sealer;
use crate::store::{FORMAT, codec, record, require_format, upgrade};

pub const FOLDER: &str = "state";
pub const PROGRESS: &[u8] = b"p";
const FORMAT_KEY: &[u8] = b"m/format";
const CHECK_KEY: &[u8] = b"m/check";
pub const ROUTED_KEY: &[u8] = b"m/routed";
const TALLY_KEY: &[u8] = b"m/tally";

/// sled moves a page above a quarter of a segment, which is some 17 values, to a file that it never syncs.
/// Progress is split into chunks, and the other values are bounded, so that no page gets there.
const SEGMENT_BYTES: usize = 4 * 1024 * 1024;
const CHUNK_BYTES: usize = 16 * 1024;
/// Reads are served from `Tables`. A write copies a page for each key and frees the copies only at its end,
/// which is why checkpoints come in slices.
const CACHE: u64 = 2 * 1024 * 1024;
const WRITTEN_AT_ONCE: usize = 10_000;

/// One atomic write. A later change to a thing replaces an earlier one.
#[derive(Default)]
pub struct Changes {
    pub subscriptions: HashMap<SubscriptionId, Option<Arc<Subscription>>>,
    pub progress: HashMap<SubscriptionId, Option<Vec<u8>>>,
    pub documents: HashMap<(String, String), Option<Arc<Document>>>,
    pub routed: Option<Position>,
}

impl Changes {
    pub fn set_progress(&mut self, id: SubscriptionId, progress: Option<&Progress>) {
        self.progress
            .insert(id, progress.map(|progress| postcard::to_stdvec(progress).expect("progress is plain data")));
    }

    pub fn is_empty(&self) -> bool {
        self.subscriptions.is_empty() && self.progress.is_empty() && self.documents.is_empty() && self.routed.is_none()
    }
}

/// Keys, each with its new value or none.
pub type Rows = Vec<(Vec<u8>, Option<Vec<u8>>)>;

/// What a pass over all rows has found.
pub struct Survey {
    pub digests: Digests,
    /// The number of commits and the digest of all other rows, as the latest commit stored them. Format 1 has none.
    tally: Option<(u64, u64)>,
    format: Option<u64>,
    /// The furthest position that the state names, which the log has to reach.
    pub reach: Position,
}

impl Survey {
    pub fn new() -> Self {
        Self { digests: Digests::new(), tally: None, format: None, reach: 0 }
    }

    /// Refuses a newer format and another secret key, neither of which is damage.
    pub fn add(&mut self, key: &[u8], value: &[u8], sealer: &Sealer) -> Result<()> {
        match key {
            TALLY_KEY => {
                self.tally = Some(postcard::from_bytes(value)?);
                return Ok(());
            }
            FORMAT_KEY => require_format("state store", *self.format.insert(postcard::from_bytes(value)?))?,
            CHECK_KEY => sealer.require_same(value)?,
            ROUTED_KEY => self.reach = self.reach.max(postcard::from_bytes(value)?),
            // The first chunk of progress begins with what waits.
            _ if key.starts_with(PROGRESS) && key.ends_with(&[0, 0]) && self.format != Some(1) => {
                let Waiting { after, through, .. } = postcard::from_bytes(value)?;
                self.reach = self.reach.max(through).max(after.unwrap_or(0));
            }
            _ => {}
        }
        self.digests.toggle(key, value);
        Ok(())
    }

    fn add_all(&mut self, db: &sled::Db, sealer: &Sealer) -> Result<()> {
        db.iter().try_for_each(|row| row.map_err(Into::into).and_then(|(key, value)| self.add(&key, &value, sealer)))
    }

    /// Nothing can show whether such a store has lost its latest changes.
    pub fn is_of_format_1(&self) -> bool {
        self.format == Some(1) && self.tally.is_none()
    }

    /// Whether the rows are exactly those of one commit, which need not be the latest.
    pub fn is_consistent(&self) -> bool {
        self.tally.is_some_and(|(_, digest)| digest == self.digests.of_all)
    }

    fn commits(&self) -> u64 {
        self.tally.map_or(0, |(commits, _)| commits)
    }

    /// Requires the rows of the latest commit. `dir` is the data folder.
    pub fn require_whole(&self, marked: &Marked, dir: &Path) -> Result<()> {
        let lost = marked.commits.unwrap_or(0).saturating_sub(self.commits());
        if lost > 0 {
            Err(damaged(&db_path(dir), format!("it has lost its latest changes ({lost})")))
        } else if self.tally.is_some() && !self.is_consistent() {
            Err(damaged(&db_path(dir), "some of its records are missing or out of date"))
        } else if self.tally.is_some() && marked.commits.is_none() {
            Err(damaged(&dir.join(state_mark::NAME), "it is missing or unreadable, so nothing vouches for the state"))
        } else {
            Ok(())
        }
    }
}

/// A subscription or a document is stored as a record with its key, so that a salvage can find it in a damaged file.
pub fn framed(key: &[u8], value: &[u8]) -> Result<Vec<u8>> {
    let mut stored = Vec::new();
    record::write(&mut stored, record::ROW, &key, &value)?;
    Ok(stored)
}

fn unframed(stored: &[u8]) -> Result<Vec<u8>> {
    record::scan(record::ROW, stored).next().and_then(|record| record.body()).context("a stored value is no record")
}

pub fn document_key(kind: &str, id: &str) -> Vec<u8> {
    [DOCUMENT, kind.as_bytes(), b"/", id.as_bytes()].concat()
}

pub fn db_path(dir: &Path) -> PathBuf {
    dir.join(FOLDER).join("db")
}

/// A log with events has had a state.
pub fn require_present(dir: &Path) -> Result<()> {
    let has_events = HeadMark::read(&dir.join(super::EVENTS)).is_some_and(|extent| extent.head > 0);
    if has_events && !dir.join(FOLDER).exists() { Err(damaged(&dir.join(FOLDER), "it is gone")) } else { Ok(()) }
}

pub fn open_sled(folder: &Path) -> Result<sled::Db> {
    // sled would take a snapshot that a crash has left half written for a damaged one.
    for entry in folder.read_dir().into_iter().flatten() {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "generating") {
            std::fs::remove_file(path)?;
        }
    }
    Ok(sled::Config::new().path(folder).cache_capacity(CACHE).segment_size(SEGMENT_BYTES).open()?)
}

pub struct StateFile {
    db: sled::Db,
    file: File,
    sealer: Sealer,
    mark: Mark,
    commits: u64,
    digests: Digests,
    /// As of the opening.
    pub reach: Position,
}

impl StateFile {
    /// `dir` is the data folder.
    pub fn open(dir: &Path, sealer: &Sealer) -> Result<Self> {
        require_present(dir)?;
        let mut survey = Survey::new();
        let db = noticing_damage(&db_path(dir), || {
            let db = open_sled(&dir.join(FOLDER))?;
            survey.add_all(&db, sealer).map(|()| db)
        })?;
        survey.require_whole(&Marked::read(dir)?, dir)?;
        Self::adopt(db, survey, dir, sealer)
    }

    /// Writes the mark of a store that is known to be whole, and brings it up to date.
    fn adopt(db: sled::Db, survey: Survey, dir: &Path, sealer: &Sealer) -> Result<Self> {
        let folder = dir.join(FOLDER);
        let file = File::open(db_path(dir))?;
        // After a crash, sled may have read commits that are not on the disk yet, and the mark must not pass them.
        // The others are its settings, and the snapshot that it makes at each start.
        for entry in std::fs::read_dir(&folder)? {
            File::open(entry?.path())?.sync_all()?;
        }
        sync_folder(&folder)?;
        let (commits, digests) = (survey.commits(), survey.digests);
        let mark = Mark::renew(dir, commits, &digests)?;
        sync_folder(dir)?;

        let mut opened = Self { db, file, sealer: sealer.clone(), mark, commits, digests, reach: survey.reach };
        if survey.format != Some(FORMAT) {
            opened.upgrade().context("cannot bring the state store up to date")?;
        } else if survey.tally.is_none() {
            opened.commit(&[])?;
        }
        Ok(opened)
    }

    /// Makes a store in the empty folder `dir` of rows that another one had. Without a format, they are of today's.
    pub fn create(dir: &Path, rows: &BTreeMap<Vec<u8>, Vec<u8>>, sealer: &Sealer) -> Result<()> {
        let db = open_sled(&dir.join(FOLDER))?;
        db.insert(FORMAT_KEY, postcard::to_stdvec(&FORMAT)?)?;
        db.insert(CHECK_KEY, sealer.check_value().as_bytes())?;
        let mut survey = Survey::new();
        for (key, value) in rows.iter().filter(|(key, _)| *key != TALLY_KEY) {
            db.insert(key, &**value)?;
        }
        db.flush()?;
        survey.add_all(&db, sealer)?;
        Self::adopt(db, survey, dir, sealer).map(drop)
    }

    /// From format 1 or from nothing. What can be done again after a crash comes first, and the rest is one write.
    fn upgrade(&mut self) -> Result<()> {
        let mut rows = Rows::new();
        for row in self.db.scan_prefix(SUBSCRIPTION).chain(self.db.scan_prefix(DOCUMENT)) {
            let (key, value) = row?;
            if unframed(&value).is_err() {
                rows.push((key.to_vec(), Some(framed(&key, &value)?)));
            }
        }
        rows.chunks(WRITTEN_AT_ONCE).try_for_each(|rows| self.commit(rows))?;

        let mut changes = Changes::default();
        for (id, bytes) in self.progress_bytes(None)? {
            changes.set_progress(id, Some(&upgrade::progress_of_format_1(&bytes)?));
        }
        let mut rows = self.rows(&changes)?;
        rows.push((FORMAT_KEY.into(), Some(postcard::to_stdvec(&FORMAT)?)));
        rows.push((CHECK_KEY.into(), Some(self.sealer.check_value().into())));
        self.commit(&rows)
    }

    pub fn load(&self) -> Result<Tables> {
        let subscription = |row: sled::Result<(sled::IVec, sled::IVec)>| {
            let (key, sealed) = row?;
            let id = id_in(&key)?;
            Ok((id, Arc::new(codec::open_subscription(&self.sealer, id, &unframed(&sealed)?)?)))
        };
        let mut tables = Tables::new(self.db.scan_prefix(SUBSCRIPTION).map(subscription).collect::<Result<_>>()?);
        for row in self.db.scan_prefix(DOCUMENT) {
            let (key, document) = row?;
            let (kind, id) = str::from_utf8(&key[1..])?.split_once('/').context("a document has no kind")?;
            tables.set_document(kind, id, Some(postcard::from_bytes(&unframed(&document)?)?));
        }
        tables.routed = self.db.get(ROUTED_KEY)?.map_or(Ok(0), |routed| postcard::from_bytes(&routed))?;
        Ok(tables)
    }

    /// The stored progress of one subscription, or of all.
    pub fn progress(&self, id: Option<SubscriptionId>) -> Result<HashMap<SubscriptionId, Progress>> {
        self.progress_bytes(id)?.into_iter().map(|(id, bytes)| Ok((id, postcard::from_bytes(&bytes)?))).collect()
    }

    fn progress_bytes(&self, id: Option<SubscriptionId>) -> Result<HashMap<SubscriptionId, Vec<u8>>> {
        let mut joined = HashMap::<_, Vec<u8>>::new();
        for row in self.db.scan_prefix([PROGRESS, id.as_ref().map_or(&[], |id| &id.0)].concat()) {
            let (key, chunk) = row?;
            joined.entry(id_in(&key)?).or_default().extend_from_slice(&chunk);
        }
        Ok(joined)
    }

    pub fn write(&mut self, changes: &Changes) -> Result<()> {
        self.commit(&self.rows(changes)?)
    }

    fn rows(&self, changes: &Changes) -> Result<Rows> {
        let mut rows = Rows::new();
        let subscriptions = changes.subscriptions.iter().map(|(id, record)| {
            let sealed = record.as_ref().map(|record| codec::seal_subscription(&self.sealer, record));
            ([SUBSCRIPTION, &id.0].concat(), sealed)
        });
        let documents = changes.documents.iter().map(|((kind, id), document)| {
            let packed = document.as_ref().map(|document| Ok(postcard::to_stdvec(document)?));
            (document_key(kind, id), packed)
        });
        for (key, value) in subscriptions.chain(documents) {
            let value = value.map(|value| framed(&key, &value?)).transpose()?;
            rows.push((key, value));
        }
        for (id, progress) in &changes.progress {
            let key = |chunk: u16| [PROGRESS, &id.0, &chunk.to_be_bytes()].concat();
            let mut chunks = progress.iter().flat_map(|bytes| bytes.chunks(CHUNK_BYTES));
            for number in 0.. {
                match chunks.next() {
                    None if !self.db.contains_key(key(number))? => break,
                    chunk => rows.push((key(number), chunk.map(Vec::from))),
                }
            }
        }
        if let Some(routed) = changes.routed {
            rows.push((ROUTED_KEY.into(), Some(postcard::to_stdvec(&routed)?)));
        }
        Ok(rows)
    }

    /// No key may be given twice. After an error the store has to be opened again.
    fn commit(&mut self, rows: &[(Vec<u8>, Option<Vec<u8>>)]) -> Result<()> {
        let mut batch = sled::Batch::default();
        for (key, new) in rows {
            let old = self.db.get(key)?;
            old.as_deref().into_iter().chain(new.as_deref()).for_each(|value| self.digests.toggle(key, value));
            match new {
                Some(new) => batch.insert(&**key, &**new),
                None => batch.remove(&**key),
            }
        }
        self.commits += 1;
        batch.insert(TALLY_KEY, postcard::to_stdvec(&(self.commits, self.digests.of_all))?);
        self.db.apply_batch(batch)?;
        self.db.flush()?;
        // On Linux, sled's flush only starts the write-back.
        self.file.sync_data()?;
        self.mark.update(self.commits, &self.digests, rows.iter().map(|(key, _)| &**key))
    }
}

fn id_in(key: &[u8]) -> Result<SubscriptionId> {
    Ok(SubscriptionId(*key[1..].first_chunk().context("a key is too short")?))
}
