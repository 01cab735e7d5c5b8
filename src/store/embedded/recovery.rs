//! Checks the files of the log before it is opened, brings them up to date, and mends what can be mended without loss.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use redb::{ReadTransaction, ReadableDatabase, ReadableTable};
use rookery_actors::model::cursor::{Epochs, Position};

use super::carving::{Carving, Stretch};
use super::damaged::{Damaged, damaged, noticing_damage, split};
use super::head_mark::{Extent, HeadMark};
use super::segment_file::{self, BLOCKS, META, Opener, for_writing, open_sealed, path_of};
use crate::files::sync_folder;
use crate::store::{FORMAT, require_format, upgrade};

/// What each file has to hold, given that the log once reached `head`.
pub fn stretches(dir: &Path, head: Position) -> Result<Vec<Stretch>> {
    let firsts = segment_file::list(dir)?;
    let stretch = |(index, &first): (usize, &Position)| match firsts.get(index + 1) {
        Some(next) => Stretch { first, last: next - 1, is_sealed: true },
        None => Stretch { first, last: head.max(first - 1), is_sealed: false },
    };
    Ok(firsts.iter().enumerate().map(stretch).collect())
}

/// Notices that the oldest files are gone, or all of them. A later one shows by the file before it.
pub fn missing_files(dir: &Path, stretches: &[Stretch], extent: Option<Extent>, head: Position) -> Option<Damaged> {
    match (stretches.first(), extent) {
        (None, _) if head > 0 => Some(Damaged { file: dir.into(), how: "its files are gone".into() }),
        (Some(oldest), Some(Extent { first, .. })) if first < oldest.first => {
            let how = format!("it is gone, with the events from {first} to {}", oldest.first - 1);
            Some(Damaged { file: path_of(dir, first), how })
        }
        _ => None,
    }
}

/// Requires that a file ends no earlier than it has to, and returns its format and its last position.
pub fn inspect(read: &ReadTransaction, path: &Path, stretch: Stretch) -> Result<(u64, Position)> {
    let format = read.open_table(META)?.get("format")?.and_then(|format| postcard::from_bytes(format.value()).ok());
    let format = format.ok_or_else(|| damaged(path, "it lacks its header"))?;
    require_format("event log", format)?;
    let last = read.open_table(BLOCKS)?.last()?.map_or(stretch.first - 1, |(last, _)| last.value());
    if last < stretch.last {
        let how =
            format!("it ends at event {last}, so either it or a file after it has lost those up to {}", stretch.last);
        return Err(damaged(path, how));
    }
    Ok((format, last))
}

/// Returns the first position of each file.
pub fn prepare(dir: &Path, opener: &Opener) -> Result<Vec<Position>> {
    std::fs::create_dir_all(dir)?;
    let extent = HeadMark::read(dir);
    let head = extent.map_or(0, |extent| extent.head);
    let stretches = stretches(dir, head)?;
    if let Some(damage) = missing_files(dir, &stretches, extent, head) {
        return Err(damage.into());
    } else if stretches.is_empty() {
        segment_file::begin(dir, 1, &Epochs::default(), opener)?;
    }
    // The last comes first, so that an earlier release refuses a log whose upgrade was cut short.
    for &stretch in stretches.iter().rev() {
        let path = path_of(dir, stretch.first);
        let checked = noticing_damage(&path, || check(&path, stretch, opener));
        if let Err(damage) = split(checked).with_context(|| format!("cannot open {}", path.display()))? {
            mend(dir, stretch, damage, opener)?;
        }
    }
    segment_file::list(dir)
}

/// A sealed file is looked at only briefly, since each event is checked when it is read. The last is checked
/// throughout, since writing to a damaged tree would spread the damage.
fn check(path: &Path, stretch: Stretch, opener: &Opener) -> Result<()> {
    if stretch.is_sealed {
        let briefly = || inspect(&open_sealed(path)?.begin_read()?, path, stretch);
        // A damaged header can pass for any format, so all but the usual case gets the full check.
        if briefly().is_ok_and(|(format, _)| format == FORMAT) {
            return Ok(());
        }
    }
    let database = opener(for_writing().set_check_integrity_on_open(true), path)?;
    let read = database.begin_read()?;
    if inspect(&read, path, stretch)?.0 == 1 { upgrade_file(&read, path, opener) } else { Ok(()) }
}

/// Gives each event its checksums, while redb's own vouch for it.
fn upgrade_file(read: &ReadTransaction, path: &Path, opener: &Opener) -> Result<()> {
    tracing::info!(file = %path.display(), "bringing a file of the event log up to date");
    let meta = read.open_table(META)?;
    let epochs = meta.get("epochs")?.context("it lacks its epochs")?;
    segment_file::make(path, &postcard::from_bytes(epochs.value())?, opener, |write| {
        for row in read.open_table(BLOCKS)?.iter()? {
            let events = upgrade::events_of_format_1(row?.1.value()).context("a block of events cannot be read")?;
            segment_file::write_events(write, &events.into_iter().map(Arc::new).collect::<Vec<_>>())?;
        }
        Ok(())
    })?;
    Ok(path.parent().map_or(Ok(()), sync_folder)?)
}

/// Giving up whole events is for the operator to decide, who may have a better copy of the file.
fn mend(dir: &Path, stretch: Stretch, damage: Damaged, opener: &Opener) -> Result<()> {
    let bytes = std::fs::read(&damage.file)?;
    let carving = Carving::of(&bytes, stretch);
    let Some(epochs) = carving.epochs.as_ref().filter(|_| carving.missing() == 0) else { return Err(damage.into()) };
    carving.rewrite(dir, epochs, opener)?;
    let damaged_payloads = carving.without_payload().count();
    tracing::warn!(damaged_payloads, "{damage}; it was made again from the events in it");
    Ok(())
}
