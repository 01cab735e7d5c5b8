//! The stored forms of subscriptions, events and history.

use anyhow::{Context, Result};
use rookery_actors::model::cursor::Position;
use rookery_actors::model::event::{Envelope, Event};
use rookery_actors::model::history::{Entry, Verdict};
use rookery_actors::model::subscription::{Subscription, SubscriptionId};

use super::record;
use crate::secrets::Sealer;

/// With redb's overhead this fills a page of 16 KiB, which is also all that reading one event costs.
pub const BLOCK_BYTES: usize = 16_300;
/// A row of history covers fewer positions than this, which bounds the rows to look at for one event.
pub const HISTORY_SPAN: Position = 512;
const HISTORY_ENTRIES: usize = 440;

/// The whole record is encrypted, since a callback's URL can be a credential too.
pub fn seal_subscription(sealer: &Sealer, record: &Subscription) -> Result<Vec<u8>> {
    Ok(sealer.seal(&record.id.0, &postcard::to_stdvec(&(record, record.schema_version, &record.pause))?))
}

pub fn open_subscription(sealer: &Sealer, id: SubscriptionId, sealed: &[u8]) -> Result<Subscription> {
    let bytes = sealer.open(&id.0, sealed).with_context(|| format!("the stored record of {id} is damaged"))?;
    let (record, rest) = postcard::take_from_bytes(&bytes)?;
    let (schema_version, pause) = if rest.is_empty() { Default::default() } else { postcard::from_bytes(rest)? };
    Ok(Subscription { schema_version, pause, ..record })
}

/// Packs consecutive events into blocks, and hands over each with the events in it.
pub fn pack_events<E: AsRef<Event>>(events: &[E], mut take: impl FnMut(&[E], &[u8]) -> Result<()>) -> Result<()> {
    let (mut block, mut first) = (Vec::with_capacity(2 * BLOCK_BYTES), 0);
    for (index, event) in events.iter().enumerate() {
        let start = block.len();
        let (envelope, payload) = event.as_ref().stored_parts();
        record::write(&mut block, record::EVENT, &envelope, &payload)?;
        if block.len() > BLOCK_BYTES && start > 0 {
            take(&events[first..index], &block[..start])?;
            block.drain(..start);
            first = index;
        }
    }
    if block.is_empty() { Ok(()) } else { take(&events[first..], &block) }
}

/// The events of a block whose envelopes are whole.
pub fn unpack_events(block: &[u8]) -> impl Iterator<Item = Event> {
    record::scan(record::EVENT, block).filter_map(|record| Some(Event::from_stored(record.head()?, record.body())))
}

/// The envelope with which a block begins. The rest of the block may be cut off.
pub fn first_envelope(block: &[u8]) -> Option<Envelope> {
    record::scan(record::EVENT, block).next()?.head()
}

pub struct HistoryRow {
    pub is_success: bool,
    pub first: Position,
    pub last: Position,
    pub packed: Vec<u8>,
}

/// Packs successes apart from the rest, so that they can be dropped first and failures found quickly.
/// A redelivery stays with the failures, since it makes one good.
pub fn pack_history(mut entries: Vec<Entry>) -> Result<Vec<HistoryRow>> {
    let group =
        |entry: &Entry| (entry.verdict == Verdict::Delivered && !entry.is_redelivery, entry.position / HISTORY_SPAN);
    entries.sort_unstable_by_key(|entry| (group(entry), entry.position));
    let rows = entries.chunk_by(|a, b| group(a) == group(b)).flat_map(|entries| entries.chunks(HISTORY_ENTRIES));
    let pack = |row: &[Entry]| {
        Ok(HistoryRow {
            is_success: group(&row[0]).0,
            first: row[0].position,
            last: row[row.len() - 1].position,
            packed: postcard::to_stdvec(row)?,
        })
    };
    rows.map(pack).collect()
}

/// Gathers history from rows that come in the order of their last position, up to a bounded amount.
pub struct HistoryPage {
    pub entries: Vec<Entry>,
    pub range: std::ops::RangeInclusive<Position>,
}

impl HistoryPage {
    const ENTRIES: usize = 50_000;

    /// Returns false once no later row can matter.
    pub fn add(&mut self, first: Position, last: Position, packed: &[u8]) -> Result<bool> {
        if first <= *self.range.end() {
            self.entries.extend(
                postcard::from_bytes::<Vec<Entry>>(packed)?
                    .into_iter()
                    .filter(|entry| self.range.contains(&entry.position)),
            );
        }
        if self.entries.len() > Self::ENTRIES {
            self.range = *self.range.start()..=last.min(*self.range.end());
        }
        Ok(last / HISTORY_SPAN <= self.range.end() / HISTORY_SPAN)
    }

    pub fn finish(mut self) -> (Vec<Entry>, Position) {
        self.entries.retain(|entry| self.range.contains(&entry.position));
        self.entries.sort_by_key(|entry| (entry.position, entry.at));
        (self.entries, *self.range.end())
    }
}
