//! Reads all of a stopped router's data folder, says what is damaged, and on request salvages the rest.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use redb::{Builder, DatabaseError, ReadTransaction, ReadableDatabase};
use rookery_actors::model::cursor::{Epochs, Position};
use rookery_actors::model::time::Moment;
use serde::Serialize;

use super::carving::{Carving, Stretch};
use super::damaged::{Damaged, noticing_damage, split};
use super::head_mark::HeadMark;
use super::segment_file::{self, path_of, plain_opener};
use super::state_salvage::Remains;
use super::{EVENTS, HISTORY, INDEX, LOCK, UNFINISHED, lock, recovery, sealer_of, state_file, state_mark};
use crate::files::{private_folder, private_scratch};
use crate::secrets;
use crate::secrets::Sealer;

/// How many ids one line lists.
const NAMED: usize = 20;
const CACHE: usize = 16 * 1024 * 1024;

#[derive(Default, Serialize)]
pub struct Report {
    /// Whole ones, after a salvage.
    pub events: u64,
    pub subscriptions: usize,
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
        let Some(damage) = remains.damage.take() else { return remains.reach(sealer) };
        self.note(damage, losses_of_state(&remains));
        if self.salvages {
            remains.replace(self.dir, &self.aside()?, sealer)?;
        }
        remains.reach(sealer)
    }

    fn log(&mut self, reach: Position) -> Result<()> {
        let dir = self.dir.join(EVENTS);
        let head = HeadMark::read(&dir).max(reach);
        let stretches = recovery::stretches(&dir, head)?;
        if stretches.is_empty() && head > 0 {
            let damage = Damaged { file: dir.clone(), how: "its files are gone".into() };
            self.note(damage, vec!["Every stored event. Those that were undelivered count as `expired`.".into()]);
            if self.salvages {
                std::fs::create_dir_all(&dir)?;
                segment_file::begin(&dir, head + 1, &Epochs::default(), &plain_opener())?;
            }
        }
        for stretch in stretches {
            let path = path_of(&dir, stretch.first);
            match read_whole(&path, |read| recovery::inspect(read, &path, stretch))? {
                Ok((_, last)) => self.report.events += last + 1 - stretch.first,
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
            let name = damage.file.file_name().context("a file of the log has no name")?;
            std::fs::copy(&damage.file, self.aside()?.join(name))?;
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

    fn aside(&mut self) -> Result<PathBuf> {
        let folder = self.report.set_aside.get_or_insert_with(|| self.dir.join(format!("damaged-{}", Moment::now().0)));
        private_folder(folder)?;
        Ok(folder.clone())
    }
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

fn losses_of_state(remains: &Remains) -> Vec<String> {
    let Remains {
        lost_subscriptions: subscriptions, lost_documents: documents, doubtful, repeats, is_unvouched, ..
    } = remains;
    let losses = [
        (
            *subscriptions > 0,
            format!("Subscriptions: at least {subscriptions}. Each is back when its client renews it."),
        ),
        (*documents > 0, format!("Logins, keys and other records: at least {documents}. Make them again.")),
        (!doubtful.is_empty(), format!("Among those may be {}.", list(doubtful))),
        (*repeats, "The latest progress of deliveries, so events are sent again.".into()),
        (*is_unvouched, "The proof that it has its latest changes. Check that revoked keys are still gone.".into()),
    ];
    losses.into_iter().filter_map(|(is_lost, loss)| is_lost.then_some(loss)).collect()
}

fn list(names: &[String]) -> String {
    match names.split_at_checked(NAMED) {
        Some((first, more @ [_, ..])) => format!("{} and {} more", first.join(", "), more.len()),
        _ => names.join(", "),
    }
}
