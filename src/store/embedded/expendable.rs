//! A redb file that can be made again, and of which every page is checked whenever it is read.
//!
//! redb verifies its own checksums only when asked to at the opening. From then on, each page has one in memory.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use redb::backends::FileBackend;
use redb::{BackendError, Builder, Database, StorageBackend};
use xxhash_rust::xxh3::xxh3_64;

use super::damaged::{Damaged, noticing_damage, split};
use super::reopening::Reopening;

const PAGE_BYTES: usize = 4096;

/// By the number of the page. Zero stands for a page that has not been seen.
type Checksums = Arc<Mutex<Vec<u32>>>;

pub struct Expendable {
    path: PathBuf,
    checksums: Checksums,
    file: Reopening<Database>,
}

impl Expendable {
    /// The file is opened at its first use.
    pub fn new(path: &Path, cache: usize) -> Self {
        let checksums = Checksums::default();
        let open = {
            let (path, checksums) = (path.to_owned(), checksums.clone());
            move || {
                let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
                let is_unseen = checksums.lock().is_empty();
                let backend = Checked { file: FileBackend::new(file), checksums: checksums.clone() };
                let opened = Builder::new()
                    .set_cache_size(cache)
                    .set_check_integrity_on_open(is_unseen)
                    .create_with_backend(backend);
                // A check that was cut short has to begin again.
                Ok(opened.inspect_err(|_| checksums.lock().retain(|_| !is_unseen))?)
            }
        };
        Self { path: path.into(), checksums, file: Reopening::new(open) }
    }

    pub fn with<T>(&self, work: impl FnOnce(&Database) -> Result<T>) -> Result<T> {
        noticing_damage(&self.path, || self.file.with(work))
    }

    /// Does the work on an empty file if this one is damaged. `outlook` tells the operator what that means.
    pub fn with_or_afresh<T>(&self, outlook: &str, work: impl Fn(&Database) -> Result<T>) -> Result<T> {
        let Damaged { file, how } = match split(self.with(&work))? {
            Ok(done) => return Ok(done),
            Err(damaged) => damaged,
        };
        tracing::warn!(file = %file.display(), how, "the file is damaged; {outlook}");
        self.close();
        std::fs::remove_file(&self.path)?;
        self.checksums.lock().clear();
        self.with(work)
    }

    pub fn close(&self) {
        let _ = noticing_damage(&self.path, || {
            self.file.close();
            Ok(())
        });
    }
}

#[derive(Debug)]
struct Checked {
    file: FileBackend,
    checksums: Checksums,
}

impl Checked {
    /// Notes the checksum of each whole page, and returns whether all were as noted before.
    fn note(&self, offset: u64, bytes: &[u8], replaces: bool) -> bool {
        let first = offset as usize / PAGE_BYTES;
        let found: Vec<_> = bytes.chunks_exact(PAGE_BYTES).map(|page| xxh3_64(page) as u32 | 1).collect();
        let mut checksums = self.checksums.lock();
        let length = checksums.len().max(first + found.len());
        checksums.resize(length, 0);
        checksums[first..].iter_mut().zip(found).all(|(noted, found)| {
            if replaces || *noted == 0 {
                *noted = found;
            }
            *noted == found
        })
    }
}

impl StorageBackend for Checked {
    fn len(&self) -> Result<u64, BackendError> {
        self.file.len()
    }

    /// The header, at the offset 0, is the only thing that is not read and written in pages.
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.file.read(offset, out)?;
        if offset > 0 && !self.note(offset, out, false) {
            return Err(io::Error::new(ErrorKind::InvalidData, "a page has changed since it was written").into());
        }
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.checksums.lock().truncate(length as usize / PAGE_BYTES);
        self.file.set_len(length)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.file.sync_data()
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.note(offset, data, true);
        self.file.write(offset, data)
    }
}
