//! Reads what is left of a damaged state store, and keeps only the records that its mark vouches for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use rookery_actors::model::cursor::Position;
use rookery_actors::model::subscription::SubscriptionId;

use super::damaged::{Damaged, noticing_damage, split};
use super::state_file::{FOLDER, PROGRESS, ROUTED_KEY, StateFile, Survey, WRITTEN_AT_ONCE, db_path, framed, open_sled};
use super::state_mark::{self, DOCUMENT, Marked, SUBSCRIPTION, bucket_of, hash_of, is_of_subscriptions};
use crate::files::{private_scratch, sync_folder};
use crate::secrets::Sealer;
use crate::store::record;

/// The most choices among one bucket's copies that are tried. One in 2³² fits its digest by chance.
const CHOICES: usize = 16 * 1024;

type Rows = BTreeMap<Vec<u8>, Vec<u8>>;
/// Each key of one bucket, with every value that it was seen to have.
type Copies = BTreeMap<Vec<u8>, BTreeSet<Vec<u8>>>;

/// The rows as sled reads them.
struct Reading {
    rows: Rows,
    survey: Survey,
    damage: Option<Damaged>,
}

#[derive(Default)]
pub struct Remains {
    pub damage: Option<Damaged>,
    rows: Rows,
    /// At least so many of each are not among the rows.
    pub lost_subscriptions: usize,
    pub lost_documents: usize,
    /// Records that share a bucket with a lost one, so that nothing shows their copies to be the latest.
    pub doubtful: Vec<String>,
    /// Whether deliveries go back to an earlier checkpoint, or to the beginning.
    pub repeats: bool,
    /// Whether the rows were taken on trust, for want of a mark.
    pub is_unvouched: bool,
}

impl Reading {
    /// It works on a copy, since sled cuts its file off at the damage. `is_wanted` chooses the files by name.
    fn of(dir: &Path, sealer: &Sealer, is_wanted: fn(&str) -> bool) -> Result<Self> {
        let (copy, folder, mut rows) = (private_scratch()?, dir.join(FOLDER), Rows::new());
        for entry in folder.exists().then(|| folder.read_dir()).transpose()?.into_iter().flatten() {
            let entry = entry?;
            if entry.file_type()?.is_file() && is_wanted(&entry.file_name().to_string_lossy()) {
                std::fs::copy(entry.path(), copy.path().join(entry.file_name()))?;
            }
        }
        let read = noticing_damage(&db_path(dir), || {
            for row in open_sled(copy.path())?.iter() {
                let (key, value) = row?;
                rows.insert(key.to_vec(), value.to_vec());
            }
            Ok(())
        });
        Ok(Self { damage: split(read)?.err(), survey: survey_of(&rows, sealer)?, rows })
    }
}

fn survey_of(rows: &Rows, sealer: &Sealer) -> Result<Survey> {
    let mut survey = Survey::new();
    rows.iter().try_for_each(|(key, value)| survey.add(key, value, sealer))?;
    Ok(survey)
}

impl Remains {
    /// `dir` is the data folder, in which nothing changes.
    pub fn of(dir: &Path, sealer: &Sealer) -> Result<Self> {
        let (marked, mut first) = (Marked::read(dir)?, Reading::of(dir, sealer, |_| true)?);
        let incomplete = split(first.survey.require_whole(&marked, dir))?.err();
        let Some(damage) = first.damage.take().or(incomplete) else {
            return Ok(Self { rows: first.rows, ..Self::default() });
        };
        // sled's other files only speed up its start, and the damage may be in them.
        let readings = [first, Reading::of(dir, sealer, |name| name == "db")?];
        let remains = match readings.into_iter().rfind(|reading| reading.survey.is_consistent()) {
            Some(Reading { rows, survey, .. })
                if marked.commits.is_none() || survey.require_whole(&marked, dir).is_ok() =>
            {
                Self { rows, is_unvouched: marked.commits.is_none(), ..Self::default() }
            }
            earlier => Self::carved(dir, &marked, earlier.map(|reading| reading.rows).unwrap_or_default())?,
        };
        Ok(Self { damage: Some(damage), ..remains })
    }

    /// sled's file has old and new copies of records. For each bucket, this finds those that give the mark's digest.
    /// `earlier` are the rows of some earlier commit.
    fn carved(dir: &Path, marked: &Marked, earlier: Rows) -> Result<Self> {
        let bytes = if db_path(dir).exists() { std::fs::read(db_path(dir))? } else { Vec::new() };
        let mut buckets = vec![Copies::new(); marked.buckets.len()];
        for record in record::scan(record::ROW, &bytes) {
            if let (Some(key), Some(value)) = (record.head::<Vec<u8>>(), record.body::<Vec<u8>>())
                && let Some(bucket) = bucket_of(&key)
            {
                let stored = framed(&key, &value)?;
                buckets[bucket].entry(key).or_default().insert(stored);
            }
        }
        let mut remains = Self { repeats: true, ..Self::default() };
        for (bucket, (copies, digest)) in buckets.into_iter().zip(&marked.buckets).enumerate() {
            let copies: Vec<_> = copies.into_iter().collect();
            let choices = copies.iter().fold(1, |choices: usize, (_, values)| choices.saturating_mul(values.len() + 1));
            if let Some(rows) = (choices <= CHOICES).then(|| choose(&copies, *digest)).flatten() {
                remains.rows.extend(rows);
                continue;
            }
            remains.doubtful.extend(copies.iter().filter_map(|(key, _)| name_of(key)));
            remains.lost_subscriptions += usize::from(is_of_subscriptions(bucket));
            remains.lost_documents += usize::from(!is_of_subscriptions(bucket));
        }

        // Progress and the routed position are right only together, as one commit left them.
        let is_kept = |key: &Vec<u8>| match key.strip_prefix(PROGRESS).and_then(<[u8]>::first_chunk::<16>) {
            Some(id) => remains.rows.contains_key(&[SUBSCRIPTION, id].concat()),
            None => key == ROUTED_KEY,
        };
        let checkpoint: Vec<_> = earlier.into_iter().filter(|(key, _)| is_kept(key)).collect();
        remains.rows.extend(checkpoint);
        Ok(remains)
    }

    pub fn is_whole(&self) -> bool {
        !self.repeats && !self.is_unvouched
    }

    pub fn subscriptions(&self) -> usize {
        self.rows.keys().filter(|key| key.starts_with(SUBSCRIPTION)).count()
    }

    /// The position that the log has to reach.
    pub fn reach(&self, sealer: &Sealer) -> Result<Position> {
        Ok(survey_of(&self.rows, sealer)?.reach)
    }

    /// Puts a sound store of these rows in place of the one in `dir`, which goes to the folder `aside`.
    pub fn replace(&self, dir: &Path, aside: &Path, sealer: &Sealer) -> Result<()> {
        let is_data = |key: &Vec<u8>| key == ROUTED_KEY || key.starts_with(PROGRESS) || bucket_of(key).is_some();
        let data = self.rows.iter().filter(|(key, _)| is_data(key));
        let rows: Vec<_> = data.map(|(key, value)| (key.clone(), Some(value.clone()))).collect();
        let draft = tempfile::tempdir_in(aside)?;
        let mut file = StateFile::open(draft.path(), sealer)?;
        rows.chunks(WRITTEN_AT_ONCE).try_for_each(|rows| file.commit(rows))?;
        drop(file);
        // A start is refused until both are in place, so a crash between does no harm.
        for name in [FOLDER, state_mark::NAME] {
            if dir.join(name).exists() {
                std::fs::rename(dir.join(name), aside.join(name))?;
            }
            std::fs::rename(draft.path().join(name), dir.join(name))?;
        }
        Ok(sync_folder(dir)?)
    }
}

/// At most one value for each key, such that their hashes give `digest`.
fn choose(copies: &[(Vec<u8>, BTreeSet<Vec<u8>>)], digest: u32) -> Option<Rows> {
    let Some(((key, values), others)) = copies.split_first() else { return (digest == 0).then(Rows::new) };
    let with = |value: &Vec<u8>| {
        let mut rows = choose(others, digest ^ hash_of(key, value) as u32)?;
        rows.insert(key.clone(), value.clone());
        Some(rows)
    };
    values.iter().find_map(with).or_else(|| choose(others, digest))
}

fn name_of(key: &[u8]) -> Option<String> {
    match key.strip_prefix(SUBSCRIPTION) {
        Some(id) => Some(SubscriptionId(id.try_into().ok()?).to_string()),
        None => key.strip_prefix(DOCUMENT).map(|name| String::from_utf8_lossy(name).into_owned()),
    }
}
