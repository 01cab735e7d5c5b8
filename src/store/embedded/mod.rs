//! The default back end: everything in one folder, with events in redb and state in sled.

mod carving;
mod damaged;
mod expendable;
mod head_mark;
mod history;
mod index;
mod log;
mod recovery;
mod reopening;
mod segment_file;
mod segments;
mod start;
mod state;
mod state_file;
mod state_mark;
mod state_salvage;
mod tables;
#[cfg(test)]
mod tests;
mod threads;
mod verify;
mod writer;

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use rookery_actors::supervisor::Supervisor;

use self::damaged::Damaged;
pub use self::log::EmbeddedLog;
pub use self::state::EmbeddedState;
pub use self::verify::{Report, verify};
use crate::config::Storage;
use crate::files::{private_folder, sync_folder, write_private};
use crate::secrets;
use crate::secrets::Sealer;

const LOCK: &str = "lock";
const EVENTS: &str = "events";
const INDEX: &str = "index.redb";
const HISTORY: &str = "history.redb";
/// Present in a backup until it is whole.
const UNFINISHED: &str = "unfinished-backup";

pub struct Embedded {
    pub log: Arc<EmbeddedLog>,
    pub state: Arc<EmbeddedState>,
    pub sealer: Sealer,
    dir: PathBuf,
    _lock: File,
}

impl Embedded {
    pub fn open(settings: &Storage, supervisor: &Supervisor) -> Result<Self> {
        let dir = &settings.dir;
        private_folder(dir)?;
        let lock = lock(dir)?;
        if dir.join(UNFINISHED).exists() {
            bail!("{} is a backup that was not finished; use another one", dir.display());
        }
        let is_new = !dir.join(state_file::FOLDER).exists() && Sealer::find(dir)?.is_none();
        let sealer = if is_new { Sealer::make(dir)? } else { sealer_of(dir)? };
        let (state, log) = start::open_stores(settings, &sealer, supervisor).map_err(|error| match error.downcast::<Damaged>() {
            Ok(damage) => anyhow!(
                "{damage}. Restore a backup, or run `rookery verify --salvage`, which keeps what it can and says what is lost"
            ),
            Err(error) => error.context(format!("cannot open the data folder {}", dir.display())),
        })?;
        sync_folder(dir)?;
        Ok(Self { log: log.into(), state: state.into(), sealer, dir: dir.clone(), _lock: lock })
    }

    /// Fills the empty folder `dir` with a data folder that has everything answered before this call.
    pub async fn back_up(&self, dir: &Path) -> Result<()> {
        private_folder(dir)?;
        if std::fs::read_dir(dir)?.next().is_some() {
            bail!("{} is not empty; name a new folder", dir.display());
        }
        File::create_new(dir.join(UNFINISHED))?;
        // The state is taken first, so that it names no position that the copy of the log lacks.
        let dump = self.state.dump().await?;
        self.log.copy(dir).await?;
        let (from, dir, sealer) = (self.dir.clone(), dir.to_owned(), self.sealer.clone());
        let finish = move || {
            EmbeddedState::restore(dump, &dir, &sealer)?;
            for name in [secrets::ADMIN_FILE, secrets::SECRET_FILE].into_iter().filter(|name| from.join(name).exists())
            {
                write_private(&dir.join(name), std::fs::read_to_string(from.join(name))?.trim())?;
            }
            std::fs::remove_file(dir.join(UNFINISHED))?;
            Ok(sync_folder(&dir)?)
        };
        tokio::task::spawn_blocking(finish).await?
    }
}

fn lock(dir: &Path) -> Result<File> {
    let lock = File::create(dir.join(LOCK)).with_context(|| format!("cannot write in {}", dir.display()))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => bail!(
            "the data folder {} is in use by another Rookery process; stop that one, or set another storage.dir",
            dir.display()
        ),
        locked => Ok(locked.map(|()| lock)?),
    }
}

fn sealer_of(dir: &Path) -> Result<Sealer> {
    Sealer::find(dir)?.with_context(|| {
        format!(
            "{} holds encrypted state, but its secret key is missing; give it in {} or in {}",
            dir.display(),
            secrets::SECRET_VARIABLE,
            secrets::SECRET_FILE
        )
    })
}
