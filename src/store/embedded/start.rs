//! Opens the state and the log of a data folder, mends what costs nothing, and requires that the two agree.

use std::fs::File;
use std::path::Path;

use anyhow::Result;
use rookery_actors::store::EventLog;
use rookery_actors::supervisor::Supervisor;

use super::damaged::{Damaged, damaged};
use super::state_file::db_path;
use super::state_salvage::{Kept, Remains, finish_replacement};
use super::{EVENTS, EmbeddedLog, EmbeddedState, segment_file};
use crate::config::Storage;
use crate::secrets::Sealer;

pub fn open_stores(
    settings: &Storage,
    sealer: &Sealer,
    supervisor: &Supervisor,
) -> Result<(EmbeddedState, EmbeddedLog)> {
    let (dir, events) = (&settings.dir, settings.dir.join(EVENTS));
    let (state, log) = if segment_file::list(&events)?.is_empty() {
        // No new log is begun before it is clear that there was none.
        let state = open_state(dir, sealer, supervisor)?;
        if state.reach > 0 {
            return Err(damaged(&events, "its files are gone"));
        }
        (state, EmbeddedLog::open(dir, settings, supervisor)?)
    } else {
        std::thread::scope(|threads| {
            let log = threads.spawn(|| EmbeddedLog::open(dir, settings, supervisor));
            let state = open_state(dir, sealer, supervisor);
            let log = log.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            anyhow::Ok((state?, log?))
        })?
    };
    let (reach, head) = (state.reach, log.watch().borrow().head);
    if reach > head {
        return Err(damaged(&events, format!("it ends at event {head}, and once had {reach}")));
    }
    Ok((state, log))
}

/// Damage that costs nothing, such as to sled's settings or its snapshot, is mended without asking.
fn open_state(dir: &Path, sealer: &Sealer, supervisor: &Supervisor) -> Result<EmbeddedState> {
    finish_replacement(dir)?;
    let damage = match open_without_harm(dir, sealer, supervisor) {
        Err(error) if error.is::<Damaged>() => error,
        outcome => return outcome,
    };
    let remains = Remains::of(dir, sealer)?;
    if !matches!(remains.kept, Kept::All) {
        return Err(damage);
    }
    remains.replace(dir, sealer)?;
    tracing::warn!("{damage}; the state was made again, and nothing is lost");
    EmbeddedState::open(dir, sealer, supervisor)
}

/// sled cuts its file off at the damage, and with it what a salvage could find. So a damaged file is put back as it
/// was found, unless a full disk had no room for the copy.
fn open_without_harm(dir: &Path, sealer: &Sealer, supervisor: &Supervisor) -> Result<EmbeddedState> {
    let as_found = dir.join("state.as-found");
    let is_copied = std::fs::copy(db_path(dir), &as_found).is_ok();
    let opened = EmbeddedState::open(dir, sealer, supervisor);
    if is_copied && opened.as_ref().is_err_and(anyhow::Error::is::<Damaged>) {
        File::open(&as_found)?.sync_all()?;
        std::fs::rename(&as_found, db_path(dir))?;
    }
    let _ = std::fs::remove_file(&as_found);
    opened
}
