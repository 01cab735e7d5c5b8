//! Reads all of a stopped router's data folder, says what is damaged, and on request salvages the rest.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use redb::{Builder, DatabaseError, ReadTransaction, ReadableDatabase, ReadableTable};
use rookery_actors::model::cursor::{Epochs, Position};
use rookery_actors::model::event::Event;
use rookery_actors::model::time::Moment;
use serde::Serialize;

use super::carving::{Carving, Stretch};
use super::damaged::{Damaged, noticing_damage, split};
use super::head_mark::{Extent, HeadMark};
use super::segment_file::{self, BLOCKS, path_of, plain_opener};
use super::state_salvage::{Kept, Lost, Remains, finish_replacement, has_replacement};
use super::{EVENTS, HISTORY, INDEX, LOCK, UNFINISHED, lock, recovery, sealer_of, state_file, state_mark};
use crate::files::{private_folder, private_scratch};
use crate::secrets;
use crate::secrets::Sealer;
use crate::store::codec;

/// How many ids one line lists.
const NAMED: usize = 20;
const CACHE: usize = 16 * 1024 * 1024;

#[derive(Default, Serialize)]
pub struct Report {
    /// Those that are whole.
    pub events: u64,
    /// Those that an earlier salvage or start has given up, and that only keep their place.
    pub lost_earlier: u64,
    pub subscriptions: usize,
    /// False for a state of format 1, in which nothing can show that the latest changes are lost.
    pub is_state_checked: bool,
    pub findings: Vec<Finding>,
    /// Where a salvage has put the damaged files.
    pub set_aside: Option<PathBuf>,
}

#[derive(Serialize)]
pub struct Finding {
    pub file: PathBuf,
    pub damage: String,
    /// What a salvage costs, in sentences.
    pub losses: Vec<String>,
}

struct Verification<'a> {
    dir: &'a Path,
    salvages: bool,
    report: Report,
}

/// Nothing in the folder changes, unless `salvages`.
pub fn verify(dir: &Path, salvages: bool) -> Result<Report> {
    let is_data = [EVENTS, state_file::FOLDER, state_mark::NAME].iter().any(|name| dir.join(name).exists());
    ensure!(is_data, "{} is not a data folder or a backup", dir.display());
    ensure!(!dir.join(UNFINISHED).exists(), "{} is a backup that was not finished; use another one", dir.display());
    let _lock = (salvages || dir.join(LOCK).exists()).then(|| lock(dir)).transpose()?;
    let sealer = sealer_of(dir)?;
    secrets::find_admin_key(dir)?;

    ensure!(salvages || !has_replacement(dir), "a repair was cut short; start Rookery, or run this with --salvage");
    finish_replacement(dir)?;
    let mut verification = Verification { dir, salvages, report: Report::default() };
    let reach = verification.state(&sealer)?;
    verification.log(reach)?;
    verification.expendable(INDEX, "Nothing: it is built again from the log.")?;
    verification.expendable(HISTORY, "The history of attempts, which starts afresh.")?;
    Ok(verification.report)
}

impl Verification<'_> {
    /// Returns the position that the log has to reach.
    fn state(&mut self, sealer: &Sealer) -> Result<Position> {
        let mut remains = Remains::of(self.dir, sealer)?;
        self.report.subscriptions = remains.subscriptions();
        self.report.is_state_checked = !matches!(remains.kept, Kept::Unvouched);
        let reach = remains.reach(sealer)?;
        let Some(damage) = remains.damage.take() else { return Ok(reach) };
        self.note(damage, losses_of_state(&remains.kept));
        if self.salvages {
            for file in [state_file::db_path(self.dir), self.dir.join(state_mark::NAME)] {
                self.set_aside(&file)?;
            }
            remains.replace(self.dir, sealer)?;
        }
        Ok(reach)
    }

    fn log(&mut self, reach: Position) -> Result<()> {
        let dir = self.dir.join(EVENTS);
        let extent = HeadMark::read(&dir);
        let head = extent.map_or(0, |extent| extent.head).max(reach);
        let stretches = recovery::stretches(&dir, head)?;
        if let Some(damage) = recovery::missing_files(&dir, &stretches, extent, head) {
            self.note(damage, vec!["Those events. Any that were undelivered count as `expired`.".into()]);
            if self.salvages {
                let first = stretches.first().map_or(head + 1, |oldest| oldest.first);
                if stretches.is_empty() {
                    std::fs::create_dir_all(&dir)?;
                    segment_file::begin(&dir, first, &Epochs::default(), &plain_opener())?;
                }
                let floor = extent.map(|extent| extent.floor).unwrap_or_default();
                HeadMark::write(&dir, Extent { first, head, floor })?.set_first(first)?;
            }
        }
        for stretch in stretches {
            let path = path_of(&dir, stretch.first);
            match read_whole(&path, |read| count_events(read, &path, stretch))? {
                Ok((all, lost)) => {
                    self.report.events += all - lost;
                    self.report.lost_earlier += lost;
                }
                Err(damage) => self.segment(&dir, stretch, damage)?,
            }
        }
        Ok(())
    }

    fn segment(&mut self, dir: &Path, stretch: Stretch, damage: Damaged) -> Result<()> {
        let bytes = std::fs::read(&damage.file)?;
        let carving = Carving::of(&bytes, stretch);
        let ids: Vec<_> = carving.without_payload().map(|envelope| envelope.id.to_string()).collect();
        self.report.events += carving.events() - carving.missing() - ids.len() as u64;
        let mut losses = Vec::new();
        if !ids.is_empty() {
            losses.push(format!("The payloads of these events: {}.", list(&ids)));
        }
        if carving.missing() > 0 {
            losses.push(format!("{} of its {} events, with their ids.", carving.missing(), carving.events()));
        }
        if carving.epochs.is_none() && !stretch.is_sealed {
            losses.push("The validity of cursors: a client that brings one is told `truncated`.".into());
        }
        if self.salvages {
            self.set_aside(&damage.file)?;
            carving.rewrite(dir, &carving.epochs.clone().unwrap_or_default(), &plain_opener())?;
        }
        self.note(damage, losses);
        Ok(())
    }

    fn expendable(&mut self, name: &str, loss: &str) -> Result<()> {
        let path = self.dir.join(name);
        // One that a crash has left empty is begun again, like one that is missing.
        if path.metadata().is_ok_and(|file| file.len() > 0)
            && let Err(damage) = read_whole(&path, |_| Ok(()))?
        {
            self.note(damage, vec![loss.into()]);
            if self.salvages {
                std::fs::remove_file(path)?;
            }
        }
        Ok(())
    }

    fn note(&mut self, Damaged { file, how }: Damaged, losses: Vec<String>) {
        self.report.findings.push(Finding { file, damage: how, losses });
    }

    /// Keeps a copy of a file that is about to be replaced.
    fn set_aside(&mut self, file: &Path) -> Result<()> {
        let Some(name) = file.file_name().filter(|_| file.exists()) else { return Ok(()) };
        let folder = self.report.set_aside.get_or_insert_with(|| self.dir.join(format!("damaged-{}", Moment::now().0)));
        private_folder(folder)?;
        std::fs::copy(file, folder.join(name))?;
        Ok(File::open(folder.join(name))?.sync_all()?)
    }
}

/// How many events a sound file has, and how many of those only keep the place of a lost one.
fn count_events(read: &ReadTransaction, path: &Path, stretch: Stretch) -> Result<(u64, u64)> {
    let (_, last) = recovery::inspect(read, path, stretch)?;
    let mut lost = 0;
    for row in read.open_table(BLOCKS)?.iter()? {
        lost += codec::unpack_events(row?.1.value()).filter(Event::is_damaged).count() as u64;
    }
    Ok((last + 1 - stretch.first, lost))
}

/// Has redb verify every page. A file that was not closed needs a repair for that, which a copy gets.
fn read_whole<T>(path: &Path, look: impl FnOnce(&ReadTransaction) -> Result<T>) -> Result<Result<T, Damaged>> {
    let mut builder = Builder::new();
    builder.set_cache_size(CACHE).set_check_integrity_on_open(true);
    let read = noticing_damage(path, || match builder.open_read_only(path) {
        Err(DatabaseError::RepairAborted) => {
            let scratch = private_scratch()?;
            std::fs::copy(path, scratch.path().join("copy"))?;
            look(&builder.open(scratch.path().join("copy"))?.begin_read()?)
        }
        opened => look(&opened?.begin_read()?),
    });
    split(read).with_context(|| format!("cannot read {}", path.display()))
}

fn losses_of_state(kept: &Kept) -> Vec<String> {
    const TOKENS: &str = "An external issuer's tokens from before now are refused.";
    let Lost { subscriptions, documents, doubtful } = match kept {
        Kept::All => return Vec::new(),
        Kept::Nothing => return vec![format!("Every subscription, login and key. {TOKENS}")],
        Kept::Unvouched => {
            return vec![format!("Perhaps its latest changes. Check that revoked keys are still gone. {TOKENS}")];
        }
        Kept::Some(lost) => lost,
    };
    let losses = [
        (
            *subscriptions > 0,
            format!("Subscriptions: at least {subscriptions}. Each is back when its client renews it."),
        ),
        (
            *documents > 0,
            format!("Logins, keys and other records: at least {documents}. Make those keys again. {TOKENS}"),
        ),
        (!doubtful.is_empty(), format!("Among those may be {}.", list(doubtful))),
        (true, "The latest progress of deliveries, so events are sent again.".into()),
    ];
    losses.into_iter().filter_map(|(is_lost, loss)| is_lost.then_some(loss)).collect()
}

fn list(names: &[String]) -> String {
    match names.split_at_checked(NAMED) {
        Some((first, more @ [_, ..])) => format!("{} and {} more", first.join(", "), more.len()),
        _ => names.join(", "),
    }
}
