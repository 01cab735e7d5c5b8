//! The log's head, noted outside redb, which falls back to an earlier commit without a word if the latest is damaged.
//!
//! It is written after each commit and never synced. So it can be behind the log or missing, but never ahead.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use rookery_actors::model::cursor::Position;

use crate::store::record;

const NAME: &str = "head";

pub struct HeadMark(File);

impl HeadMark {
    pub fn read(dir: &Path) -> Position {
        std::fs::read(dir.join(NAME)).ok().and_then(|bytes| record::unpack(&bytes)).unwrap_or(0)
    }

    pub fn open(dir: &Path) -> Result<Self> {
        Ok(Self(File::options().write(true).create(true).truncate(false).open(dir.join(NAME))?))
    }

    /// The commit stands whether or not this works.
    pub fn set(&self, head: Position) {
        let _ = record::pack(&head).map(|bytes| self.0.write_all_at(&bytes, 0));
    }
}
