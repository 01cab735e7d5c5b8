//! The embedded state as it is in sled: its keys, and writes that really reach the disk.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use rookery_actors::model::cursor::Position;
use rookery_actors::model::progress::Progress;
use rookery_actors::model::subscription::{Subscription, SubscriptionId};
use rookery_actors::store::Document;

use super::tables::Tables;
use crate::files::sync_folder;
use crate::secrets::Sealer;
use crate::store::{FORMAT, codec, require_format, upgrade};

const SUBSCRIPTION: &[u8] = b"s";
const PROGRESS: &[u8] = b"p";
const DOCUMENT: &[u8] = b"d";
const FORMAT_KEY: &[u8] = b"m/format";
const CHECK_KEY: &[u8] = b"m/check";
const ROUTED_KEY: &[u8] = b"m/routed";

/// sled moves a page above a quarter of a segment, which is some 17 values, to a file that it never syncs.
/// Progress is split into chunks, and the other values are bounded, so that no page gets there.
const SEGMENT_BYTES: usize = 4 * 1024 * 1024;
const CHUNK_BYTES: usize = 16 * 1024;
/// Reads are served from `Tables`. A write copies a page for each key and frees the copies only at its end,
/// which is why checkpoints come in slices.
const CACHE: u64 = 2 * 1024 * 1024;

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

pub struct StateFile {
    db: sled::Db,
    file: File,
    sealer: Sealer,
}

impl StateFile {
    pub fn open(dir: &Path, sealer: &Sealer) -> Result<Self> {
        let db = sled::Config::new().path(dir).cache_capacity(CACHE).segment_size(SEGMENT_BYTES).open()?;
        let opened = Self { db, file: File::open(dir.join("db"))?, sealer: sealer.clone() };
        if let Some(format) = opened.db.get(FORMAT_KEY)? {
            let format = postcard::from_bytes(&format)?;
            require_format("state store", format)?;
            sealer.require_same(&opened.db.get(CHECK_KEY)?.unwrap_or_default())?;
            if format == 1 {
                opened.upgrade().context("cannot bring the state store up to date")?;
            }
        } else {
            let mut batch = sled::Batch::default();
            batch.insert(FORMAT_KEY, postcard::to_stdvec(&FORMAT)?);
            batch.insert(CHECK_KEY, sealer.check_value().as_bytes());
            opened.commit(batch)?;
        }
        // sled's settings and the snapshot that it makes at each start.
        for entry in std::fs::read_dir(dir)? {
            File::open(entry?.path())?.sync_all()?;
        }
        sync_folder(dir)?;
        Ok(opened)
    }

    /// One atomic write, so that a crash leaves either format.
    fn upgrade(&self) -> Result<()> {
        let mut changes = Changes::default();
        for (id, bytes) in self.progress_bytes(None)? {
            changes.set_progress(id, Some(&upgrade::progress_of_format_1(&bytes)?));
        }
        let mut batch = self.batch(&changes)?;
        batch.insert(FORMAT_KEY, postcard::to_stdvec(&FORMAT)?);
        self.commit(batch)
    }

    pub fn load(&self) -> Result<Tables> {
        let subscription = |row: sled::Result<(sled::IVec, sled::IVec)>| {
            let (key, sealed) = row?;
            let id = id_in(&key)?;
            Ok((id, Arc::new(codec::open_subscription(&self.sealer, id, &sealed)?)))
        };
        let mut tables = Tables::new(self.db.scan_prefix(SUBSCRIPTION).map(subscription).collect::<Result<_>>()?);
        for row in self.db.scan_prefix(DOCUMENT) {
            let (key, document) = row?;
            let (kind, id) = str::from_utf8(&key[1..])?.split_once('/').context("a document has no kind")?;
            tables.set_document(kind, id, Some(postcard::from_bytes(&document)?));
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

    pub fn write(&self, changes: &Changes) -> Result<()> {
        self.commit(self.batch(changes)?)
    }

    fn batch(&self, changes: &Changes) -> Result<sled::Batch> {
        let mut batch = sled::Batch::default();
        let mut set = |key: Vec<u8>, value: Option<Vec<u8>>| match value {
            Some(value) => batch.insert(key, value),
            None => batch.remove(key),
        };
        for (id, record) in &changes.subscriptions {
            set(
                [SUBSCRIPTION, &id.0].concat(),
                record.as_ref().map(|record| codec::seal_subscription(&self.sealer, record)).transpose()?,
            );
        }
        for (id, progress) in &changes.progress {
            let key = |chunk: u16| [PROGRESS, &id.0, &chunk.to_be_bytes()].concat();
            let mut chunks = progress.iter().flat_map(|bytes| bytes.chunks(CHUNK_BYTES));
            for number in 0.. {
                match chunks.next() {
                    None if !self.db.contains_key(key(number))? => break,
                    chunk => set(key(number), chunk.map(Vec::from)),
                }
            }
        }
        for ((kind, id), document) in &changes.documents {
            set(
                [DOCUMENT, kind.as_bytes(), b"/", id.as_bytes()].concat(),
                document.as_ref().map(postcard::to_stdvec).transpose()?,
            );
        }
        if let Some(routed) = changes.routed {
            set(ROUTED_KEY.into(), Some(postcard::to_stdvec(&routed)?));
        }
        Ok(batch)
    }

    fn commit(&self, batch: sled::Batch) -> Result<()> {
        self.db.apply_batch(batch)?;
        self.db.flush()?;
        // On Linux, sled's flush only starts the write-back.
        Ok(self.file.sync_data()?)
    }
}

fn id_in(key: &[u8]) -> Result<SubscriptionId> {
    Ok(SubscriptionId(*key[1..].first_chunk().context("a key is too short")?))
}
