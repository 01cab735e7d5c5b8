//! Reads what is left of a damaged state store, and keeps only the records that its mark vouches for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use rookery_actors::model::cursor::Position;
use rookery_actors::model::subscription::SubscriptionId;
use rookery_actors::model::time::Moment;
use rookery_actors::store::{Document, Record};

use super::damaged::{Damaged, noticing_damage, split};
use super::state_file::{
    FOLDER, PROGRESS, ROUTED_KEY, StateFile, Survey, db_path, document_key, framed, open_sled, require_present,
};
use super::state_mark::{self, DOCUMENT, Marked, SUBSCRIPTION, bucket_of, hash_of, is_of_subscriptions};
use crate::files::{private_folder, private_scratch, sync_folder};
use crate::secrets::Sealer;
use crate::store::{Salvage, record};

/// The most choices among one bucket's copies that are tried. One in 2³² fits its digest by chance.
const CHOICES: usize = 16 * 1024;
/// A new store is made under the first name, and gets the second once it is whole.
const DRAFT: &str = "state.draft";
const REPLACEMENT: &str = "state.next";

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
    pub kept: Kept,
    rows: Rows,
}

/// How much of the state the remains are.
#[derive(Default)]
pub enum Kept {
    #[default]
    All,
    /// All that sled has, which for want of a mark may lack the latest changes.
    Unvouched,
    /// The records that the mark vouches for, with an earlier checkpoint or none.
    Some(Lost),
    /// The store cannot be read, and there is no mark to tell good records from outdated ones.
    Nothing,
}

#[derive(Default)]
pub struct Lost {
    /// At least so many of each.
    pub subscriptions: usize,
    pub documents: usize,
    /// Records that share a bucket with a lost one, so that nothing shows their copies to be the latest.
    pub doubtful: Vec<String>,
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

    /// Whether its rows are those of one commit, as far as can be told.
    fn is_coherent(&self) -> bool {
        self.survey.is_consistent() || (self.survey.is_of_format_1() && self.damage.is_none())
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
        let is_whole = require_present(dir).and_then(|()| first.survey.require_whole(&marked, dir));
        let is_first_coherent = first.is_coherent();
        let Some(damage) = first.damage.take().or(split(is_whole)?.err()) else {
            let kept = if first.survey.is_of_format_1() { Kept::Unvouched } else { Kept::All };
            return Ok(Self { damage: None, kept, rows: first.rows });
        };
        // sled's other files only speed up its start, and the damage may be in them.
        let second = Reading::of(dir, sealer, |name| name == "db")?;
        let coherent = if second.is_coherent() { Some(second) } else { is_first_coherent.then_some(first) };
        let (kept, rows) = match (coherent, marked.commits) {
            (None, None) => (Kept::Nothing, Rows::new()),
            (Some(reading), None) => (Kept::Unvouched, reading.rows),
            (Some(reading), _) if reading.survey.require_whole(&marked, dir).is_ok() => (Kept::All, reading.rows),
            (earlier, _) => Self::carve(dir, &marked, earlier.map(|reading| reading.rows).unwrap_or_default())?,
        };
        Ok(Self { damage: Some(damage), kept, rows })
    }

    /// sled's file has old and new copies of records. For each bucket, this finds those that give the mark's digest.
    /// `earlier` are the rows of some earlier commit.
    fn carve(dir: &Path, marked: &Marked, earlier: Rows) -> Result<(Kept, Rows)> {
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
        let (mut rows, mut lost) = (Rows::new(), Lost::default());
        for (bucket, (copies, digest)) in buckets.into_iter().zip(&marked.buckets).enumerate() {
            let copies: Vec<_> = copies.into_iter().collect();
            let choices = copies.iter().fold(1, |choices: usize, (_, values)| choices.saturating_mul(values.len() + 1));
            if let Some(chosen) = (choices <= CHOICES).then(|| choose(&copies, *digest)).flatten() {
                rows.extend(chosen);
                continue;
            }
            lost.doubtful.extend(copies.iter().filter_map(|(key, _)| name_of(key)));
            lost.subscriptions += usize::from(is_of_subscriptions(bucket));
            lost.documents += usize::from(!is_of_subscriptions(bucket));
        }

        // Progress and the routed position are right only together, as one commit left them.
        let is_kept = |key: &Vec<u8>| match key.strip_prefix(PROGRESS).and_then(<[u8]>::first_chunk::<16>) {
            Some(id) => rows.contains_key(&[SUBSCRIPTION, id].concat()),
            None => key == ROUTED_KEY,
        };
        let checkpoint: Vec<_> = earlier.into_iter().filter(|(key, _)| is_kept(key)).collect();
        rows.extend(checkpoint);
        Ok((Kept::Some(lost), rows))
    }

    pub fn subscriptions(&self) -> usize {
        self.rows.keys().filter(|key| key.starts_with(SUBSCRIPTION)).count()
    }

    /// The position that the log has to reach.
    pub fn reach(&self, sealer: &Sealer) -> Result<Position> {
        Ok(survey_of(&self.rows, sealer)?.reach)
    }

    /// Puts a sound store of these rows in place of the one in `dir`.
    pub fn replace(mut self, dir: &Path, sealer: &Sealer) -> Result<()> {
        if !matches!(self.kept, Kept::All | Kept::Some(Lost { documents: 0, .. })) {
            let (record, key) = (Salvage(Moment::now()), document_key(Salvage::KIND, Salvage::ID));
            let document = Document { tags: Vec::new(), body: serde_json::to_string(&record)? };
            self.rows.insert(key.clone(), framed(&key, &postcard::to_stdvec(&document)?)?);
        }
        let draft = dir.join(DRAFT);
        let _ = std::fs::remove_dir_all(&draft);
        private_folder(&draft)?;
        StateFile::create(&draft, &self.rows, sealer)?;
        std::fs::rename(draft, dir.join(REPLACEMENT))?;
        finish_replacement(dir)
    }
}

pub fn has_replacement(dir: &Path) -> bool {
    dir.join(REPLACEMENT).exists()
}

/// Moves a whole replacement into its place, if there is one. After a crash, this can be done again.
pub fn finish_replacement(dir: &Path) -> Result<()> {
    if !has_replacement(dir) {
        return Ok(());
    }
    sync_folder(dir)?;
    let replacement = dir.join(REPLACEMENT);
    if replacement.join(FOLDER).exists() && dir.join(FOLDER).exists() {
        std::fs::remove_dir_all(dir.join(FOLDER))?;
    }
    for name in [FOLDER, state_mark::NAME].into_iter().filter(|name| replacement.join(name).exists()) {
        std::fs::rename(replacement.join(name), dir.join(name))?;
    }
    std::fs::remove_dir(replacement)?;
    Ok(sync_folder(dir)?)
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
