//! The extent of the log, noted outside its files: one of them can go missing, and redb falls back to an earlier
//! commit without a word if the latest is damaged.
//!
//! It is written after each commit, and before a file is removed. So it can claim too little or be missing, but it
//! never claims too much.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use parking_lot::Mutex;
use rookery_actors::model::cursor::Position;
use rookery_actors::model::time::Moment;
use serde::{Deserialize, Serialize};

use crate::store::record;

const NAME: &str = "head";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Extent {
    /// Where the oldest file begins.
    pub first: Position,
    pub head: Position,
    /// See `stamp`.
    pub floor: Moment,
}

pub struct HeadMark {
    file: File,
    extent: Mutex<Extent>,
}

impl HeadMark {
    pub fn read(dir: &Path) -> Option<Extent> {
        record::unpack(&std::fs::read(dir.join(NAME)).ok()?)
    }

    pub fn write(dir: &Path, extent: Extent) -> Result<Self> {
        let file = File::options().write(true).create(true).truncate(false).open(dir.join(NAME))?;
        let mark = Self { file, extent: extent.into() };
        mark.set_head(extent.head, extent.floor);
        Ok(mark)
    }

    pub fn extent(&self) -> Extent {
        *self.extent.lock()
    }

    /// The commit stands whether or not this works.
    pub fn set_head(&self, head: Position, floor: Moment) {
        let _ = self.set(Extent { head, floor, ..self.extent() });
    }

    pub fn set_first(&self, first: Position) -> Result<()> {
        self.set(Extent { first, ..self.extent() })?;
        Ok(self.file.sync_data()?)
    }

    fn set(&self, extent: Extent) -> Result<()> {
        *self.extent.lock() = extent;
        Ok(self.file.write_all_at(&record::pack(&extent)?, 0)?)
    }
}
