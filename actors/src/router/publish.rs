//! Stores the events of sources.

use crate::model::event::{Event, EventId};
use crate::shared::Shared;
use crate::store::{Appended, StoreResult};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acceptance {
    Accepted,
    Duplicate,
    TooLarge,
}

impl Acceptance {
    pub fn name(self) -> &'static str {
        ["accepted", "duplicate", "too_large"][self as usize]
    }
}

pub async fn publish(shared: &Shared, events: Vec<Event>) -> StoreResult<Vec<(EventId, Acceptance)>> {
    let too_large: Vec<_> = events.iter().map(Event::is_too_large).collect();
    let appended = shared.reader.log.append(events).await?;
    let metrics = &shared.metrics;
    let judge = |(appended, is_too_large): (Appended, bool)| {
        let (acceptance, counter) = match appended.position {
            None => (Acceptance::Duplicate, &metrics.duplicates),
            Some(_) if is_too_large => (Acceptance::TooLarge, &metrics.too_large),
            Some(_) => (Acceptance::Accepted, &metrics.accepted),
        };
        counter.inc();
        (appended.id, acceptance)
    };
    Ok(appended.into_iter().zip(too_large).map(judge).collect())
}
