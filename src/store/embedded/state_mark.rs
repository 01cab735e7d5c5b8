//! A summary of the state that is kept outside sled, which drops whatever follows a damaged spot without a word.
//!
//! The mark has the number of commits, at both its ends, and between them digests of the records in many small buckets.
//! It is written after each commit, so a crash can leave it behind the store, but never ahead. If the store is behind
//! the mark, the buckets tell which of its records are still the latest.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::store::record;

pub const NAME: &str = "state.mark";
/// What the keys of subscriptions and of documents begin with. Each kind has buckets of its own.
pub const SUBSCRIPTION: &[u8] = b"s";
pub const DOCUMENT: &[u8] = b"d";
const BUCKETS_OF_A_KIND: usize = 32 * 1024;
const BUCKETS_AT: usize = 4096;
const COMMITS_AT: [usize; 2] = [0, BUCKETS_AT + 2 * BUCKETS_OF_A_KIND * size_of::<u32>()];

/// The exclusive-or of the hashes of rows, so that adding a row and removing it are the same step.
pub struct Digests {
    pub of_all: u64,
    pub buckets: Vec<u32>,
}

pub fn hash_of(key: &[u8], value: &[u8]) -> u64 {
    xxh3_64_with_seed(value, xxh3_64(key))
}

pub fn bucket_of(key: &[u8]) -> Option<usize> {
    let kind = [SUBSCRIPTION, DOCUMENT].iter().position(|prefix| key.starts_with(prefix))?;
    Some(kind * BUCKETS_OF_A_KIND + xxh3_64(key) as usize % BUCKETS_OF_A_KIND)
}

pub fn is_of_subscriptions(bucket: usize) -> bool {
    bucket < BUCKETS_OF_A_KIND
}

impl Digests {
    pub fn new() -> Self {
        Self { of_all: 0, buckets: vec![0; 2 * BUCKETS_OF_A_KIND] }
    }

    pub fn toggle(&mut self, key: &[u8], value: &[u8]) {
        let hash = hash_of(key, value);
        self.of_all ^= hash;
        if let Some(bucket) = bucket_of(key) {
            self.buckets[bucket] ^= hash as u32;
        }
    }
}

/// What a mark says. One that is missing says nothing.
pub struct Marked {
    pub commits: Option<u64>,
    pub buckets: Vec<u32>,
}

impl Marked {
    pub fn read(dir: &Path) -> Result<Self> {
        let path = dir.join(NAME);
        let bytes = if path.exists() { std::fs::read(path)? } else { Vec::new() };
        let commits = COMMITS_AT.iter().filter_map(|at| record::unpack(bytes.get(*at..)?)).max();
        let stored = bytes.get(BUCKETS_AT..).unwrap_or_default().as_chunks().0.iter().copied().map(u32::from_le_bytes);
        Ok(Self { commits, buckets: stored.chain(std::iter::repeat(0)).take(2 * BUCKETS_OF_A_KIND).collect() })
    }
}

pub struct Mark(File);

impl Mark {
    /// It is written in place, which works on a full disk too.
    pub fn renew(dir: &Path, commits: u64, digests: &Digests) -> Result<Self> {
        let mark = Self(File::options().write(true).create(true).truncate(false).open(dir.join(NAME))?);
        let buckets: Vec<_> = digests.buckets.iter().flat_map(|digest| digest.to_le_bytes()).collect();
        mark.0.write_all_at(&buckets, BUCKETS_AT as u64)?;
        mark.set_commits(commits)?;
        mark.0.sync_all()?;
        Ok(mark)
    }

    /// Only changes to documents wait for the disk: those are what a revoked key depends on, and they are few.
    pub fn update<'a>(&self, commits: u64, digests: &Digests, keys: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        let mut has_documents = false;
        for (key, bucket) in keys.filter_map(|key| Some((key, bucket_of(key)?))) {
            let at = BUCKETS_AT + bucket * size_of::<u32>();
            self.0.write_all_at(&digests.buckets[bucket].to_le_bytes(), at as u64)?;
            has_documents |= key.starts_with(DOCUMENT);
        }
        self.set_commits(commits)?;
        if has_documents {
            self.0.sync_data()?;
        }
        Ok(())
    }

    fn set_commits(&self, commits: u64) -> Result<()> {
        let packed = record::pack(&commits)?;
        Ok(COMMITS_AT.iter().try_for_each(|at| self.0.write_all_at(&packed, *at as u64))?)
    }
}
