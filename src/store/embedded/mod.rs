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
mod state;
mod state_file;
mod tables;
#[cfg(test)]
mod tests;
mod threads;
mod writer;

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use rookery_actors::supervisor::Supervisor;

pub use self::log::EmbeddedLog;
pub use self::state::EmbeddedState;
use crate::config::Storage;
use crate::files::{private_folder, sync_folder, write_private};
use crate::secrets;
use crate::secrets::Sealer;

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
        let lock = File::create(dir.join("lock")).with_context(|| format!("cannot write in {}", dir.display()))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "the data folder {} is in use by another Rookery process; stop that one, or set another storage.dir",
                dir.display()
            ),
            locked => locked?,
        }
        if dir.join(UNFINISHED).exists() {
            bail!("{} is a backup that was not finished; use another one", dir.display());
        }
        let sealer = match Sealer::find(dir)? {
            Some(sealer) => sealer,
            None if dir.join("state").exists() => {
                bail!(
                    "{} holds encrypted state, but its secret key is missing; give it in {} or in {}",
                    dir.display(),
                    secrets::SECRET_VARIABLE,
                    secrets::SECRET_FILE
                )
            }
            None => Sealer::make(dir)?,
        };
        let (state, log) = std::thread::scope(|threads| {
            let log = threads.spawn(|| EmbeddedLog::open(dir, settings, supervisor));
            (
                EmbeddedState::open(&dir.join("state"), &sealer, supervisor),
                log.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            )
        });
        let context = || format!("cannot open the data folder {}", dir.display());
        let (state, log) = (state.with_context(context)?, log.with_context(context)?);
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
            EmbeddedState::restore(dump, &dir.join("state"), &sealer)?;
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
