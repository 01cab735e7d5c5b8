//! The history of attempts, in a file of its own and under a size cap.

use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use redb::{ReadableDatabase, ReadableTable, TableDefinition, TableError, WriteTransaction};
use rookery_actors::model::cursor::Position;
use rookery_actors::model::history::Entry;

use super::expendable::Expendable;
use crate::store::codec::{HistoryPage, HistoryRow, pack_history};

/// Under (last position, a serial number): the first position, and the packed entries.
type Rows = TableDefinition<'static, (Position, u64), (Position, &'static [u8])>;
const SUCCESSES: Rows = TableDefinition::new("successes");
const OTHERS: Rows = TableDefinition::new("others");
/// The bytes held, and the last serial number.
const TOTALS: TableDefinition<(), (u64, u64)> = TableDefinition::new("totals");
const AFRESH: &str = "the history of attempts starts afresh";
const CACHE: usize = 2 * 1024 * 1024;
const ROW_OVERHEAD: u64 = 32;
const TRIMMED_AT_ONCE: usize = 10_000;

pub struct History {
    file: Expendable,
    most_bytes: u64,
}

impl History {
    pub fn new(path: &Path, most_bytes: u64) -> Self {
        Self { file: Expendable::new(path, CACHE), most_bytes }
    }

    /// Adds entries, and drops those of events up to `trimmed` and whatever is beyond the cap, old successes first.
    pub fn write(&self, entries: Vec<Entry>, trimmed: Position) -> Result<()> {
        let rows = pack_history(entries)?;
        self.file.with_or_afresh(AFRESH, |database| {
            let write = database.begin_write()?;
            if self.change(&write, &rows, trimmed)? {
                write.commit()?
            } else {
                write.abort()?
            }
            Ok(())
        })
    }

    fn change(&self, write: &WriteTransaction, rows: &[HistoryRow], trimmed: Position) -> Result<bool> {
        let mut totals = write.open_table(TOTALS)?;
        let before = totals.get(())?.map_or((0, 0), |totals| totals.value());
        let (mut bytes, mut serial) = before;
        let mut tables = [write.open_table(SUCCESSES)?, write.open_table(OTHERS)?];
        for row in rows {
            (bytes, serial) = (bytes + row.packed.len() as u64 + ROW_OVERHEAD, serial + 1);
            tables[usize::from(!row.is_success)].insert((row.last, serial), (row.first, row.packed.as_slice()))?;
        }
        for table in &mut tables {
            for dropped in 0.. {
                let is_trimmed =
                    dropped < TRIMMED_AT_ONCE && table.first()?.is_some_and(|(key, _)| key.value().0 <= trimmed);
                let Some((_, row)) = (if is_trimmed || bytes > self.most_bytes { table.pop_first()? } else { None })
                else {
                    break;
                };
                bytes -= row.value().1.len() as u64 + ROW_OVERHEAD;
            }
        }
        totals.insert((), (bytes, serial))?;
        Ok((bytes, serial) != before)
    }

    pub fn read(&self, range: RangeInclusive<Position>, only_failures: bool) -> Result<(Vec<Entry>, Position)> {
        self.file.with_or_afresh(AFRESH, |database| {
            let (read, mut page) = (database.begin_read()?, HistoryPage { entries: Vec::new(), range: range.clone() });
            for rows in [OTHERS, SUCCESSES].into_iter().take(if only_failures { 1 } else { 2 }) {
                let rows = match read.open_table(rows) {
                    Err(TableError::TableDoesNotExist(_)) => break,
                    opened => opened?,
                };
                for row in rows.range((*page.range.start(), 0)..)? {
                    let (key, row) = row?;
                    if !page.add(row.value().0, key.value().0, row.value().1)? {
                        break;
                    }
                }
            }
            Ok(page.finish())
        })
    }

    pub fn close(&self) {
        self.file.close();
    }
}
