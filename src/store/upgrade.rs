//! Turns what earlier formats stored into today's form, for both back ends.

use anyhow::{Context, Result};
use rookery_actors::model::count::Count;
use rookery_actors::model::cursor::Position;
use rookery_actors::model::event::Event;
use rookery_actors::model::progress::{Attempt, Progress, Streak, Waiting};
use serde::Deserialize;

#[derive(Deserialize)]
struct Format1Progress {
    waiting_from: Option<Position>,
    /// An estimate, which may be too high.
    _waiting: u64,
    retries: Vec<Attempt>,
    lost: Option<(Position, Position)>,
    failures_in_a_row: u32,
}

pub fn progress_of_format_1(bytes: &[u8]) -> Result<Progress> {
    let old: Format1Progress = postcard::from_bytes(bytes).context("a subscription's stored progress is damaged")?;
    let count = Count { value: 0, is_exact: old.waiting_from.is_none() };
    Ok(Progress {
        waiting: Waiting { after: old.waiting_from, count, ..Waiting::default() },
        retries: old.retries,
        lost: old.lost,
        streak: (old.failures_in_a_row > 0).then(|| Streak { failures: old.failures_in_a_row, ..Streak::default() }),
        ..Progress::default()
    })
}

/// A block of events without checksums. `None` if it is no such block.
pub fn events_of_format_1(mut block: &[u8]) -> Option<Vec<Event>> {
    let mut events = Vec::<Event>::new();
    while !block.is_empty() {
        let (event, rest) = postcard::take_from_bytes(block).ok()?;
        events.push(event);
        block = rest;
    }
    events.is_sorted_by(|a, b| a.position.checked_add(1) == Some(b.position)).then_some(events)
}
