//! The I/O that a subscription's machine asks for: one attempt, or one search of the log.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::actor::Live;
use super::step::{Found, Order, Outcome, Search};
use crate::callback::{Class, Head, Permit};
use crate::model::cursor::{Cursor, Position};
use crate::model::error::Chain;
use crate::model::event::Event;
use crate::model::failure::Failure;
use crate::model::history::{Entry, Verdict};
use crate::model::progress::{Attempt, Kind};
use crate::model::subscription::Status;
use crate::model::time::{Moment, millis};
use crate::shared::Shared;
use crate::store;
use crate::store::StoreError;

/// What an actor's attempts share. They read the record when they send, so a changed secret or lease counts at once.
pub struct Sender {
    pub shared: Arc<Shared>,
    pub live: RefCell<Arc<Live>>,
}

pub enum Done {
    Tried { attempt: Attempt, outcome: Outcome, entry: Option<Entry> },
    FoundOldest(Option<Found>),
    FoundNewest { search: Search, found: Option<Position>, reach: Position },
}

enum Message {
    Event(Arc<Event>, Option<Cursor>),
    Control(String),
}

/// Why nothing was sent.
enum Unsent {
    Skipped,
    Postponed,
    Lost(Verdict),
}

impl From<StoreError> for Unsent {
    fn from(error: StoreError) -> Self {
        tracing::debug!(error = %Chain(&error), "an event could not be read");
        Self::Postponed
    }
}

pub async fn find_oldest(sender: Rc<Sender>, Search { after, through }: Search, limit: usize) -> Done {
    let live = sender.live.borrow().clone();
    let Some(selector) = &live.selector else {
        return Done::FoundOldest((!live.is_held()).then(|| Found { positions: Vec::new(), through, trimmed: None }));
    };
    let found = sender.shared.reader.candidates(selector, after + 1..=through, store::Order::OldestFirst, limit).await;
    let trimmed = sender.shared.reader.log.watch().borrow().trimmed.min(through);
    Done::FoundOldest(found.ok().map(|(positions, through)| Found {
        positions,
        through: through.max(trimmed),
        trimmed: (trimmed > after).then_some(trimmed),
    }))
}

pub async fn find_newest(sender: Rc<Sender>, search: Search) -> Done {
    let live = sender.live.borrow().clone();
    let range = search.after + 1..=search.through;
    let page = match &live.selector {
        Some(selector) => {
            sender.shared.reader.page(selector, range, store::Order::NewestFirst, 1, usize::MAX).await.ok()
        }
        None => None,
    };
    let found = page.as_ref().and_then(|page| page.events.first()).map(|event| event.position);
    Done::FoundNewest { search, found, reach: page.map_or(search.through, |page| page.through - 1) }
}

pub async fn send(sender: Rc<Sender>, order: Order, class: Class, _permit: Permit) -> Done {
    let (outcome, entry) = match sender.send(order, class).await {
        Ok((outcome, entry)) => (outcome, Some(entry)),
        Err(Unsent::Skipped) => (Outcome::Skipped, None),
        Err(Unsent::Postponed) => (Outcome::Postponed, None),
        Err(Unsent::Lost(verdict)) => (Outcome::Lost, Some(sender.entry(order.attempt, verdict, Moment::now()))),
    };
    Done::Tried { attempt: order.attempt, outcome, entry }
}

impl Sender {
    async fn send(&self, order: Order, class: Class) -> Result<(Outcome, Entry), Unsent> {
        let (Shared { callbacks, settings, ownership, metrics, reader, .. }, attempt) = (&*self.shared, order.attempt);
        let message = self.load(order).await?;
        let (live, now) = (self.live.borrow().clone(), Moment::now());
        let record = &live.record;
        let _flight = ownership.enter(record.id).filter(|_| now < record.lease_end).ok_or(Unsent::Postponed)?;
        let id = match &message {
            Message::Event(event, _) if settings.dialect.sends_event_id(record.dialect, &record.url) => {
                event.id.to_string()
            }
            _ => message_id(record.generation, attempt),
        };
        let head = Head { subscription: record.id, id, secrets: record.secrets(now).map(|(secret, _)| secret), now };
        let (accepted_at, post) = match message {
            Message::Control(text) => (None, head.with_text(text)),
            Message::Event(event, cursor) => {
                let (accepted_at, room) = (event.accepted_at, |bytes| callbacks.room(class, bytes));
                let post = head.with_event(event, cursor, &reader.log, room);
                (Some(accepted_at), post.ok_or(Unsent::Lost(Verdict::TooLarge))?)
            }
        };
        let began = Instant::now();
        let answer = callbacks.deliver(&record.url, &post, began + settings.timeout).await;
        let took = began.elapsed();
        if post.is_held_up_by_log() {
            return Err(Unsent::Postponed);
        }

        let status = answer.as_ref().map(|answer| answer.status.as_u16()).map_err(|error| error.failure);
        let failed = |failure, retry_after| (Outcome::Failed { failure, retry_after }, Verdict::Failed);
        let (outcome, verdict) = match answer {
            Ok(answer) => match answer.status.as_u16() {
                200..300 => (Outcome::Delivered, Verdict::Delivered),
                410 | 413 => (Outcome::Declined, Verdict::Declined),
                status => failed(Failure::Status(status), answer.retry_after),
            },
            Err(error) => {
                tracing::debug!(subscription = %record.id, error = %Chain(&error), "the callback gave no answer");
                failed(error.failure, None)
            }
        };
        if let (Outcome::Delivered, Kind::Event, Some(accepted_at)) = (outcome, attempt.kind, accepted_at) {
            metrics.delivered_after(now.since(accepted_at) + took);
        }
        Ok((outcome, Entry { answer: Some(status), took_ms: millis(took) as u32, ..self.entry(attempt, verdict, now) }))
    }

    async fn load(&self, order: Order) -> Result<Message, Unsent> {
        let (Order { attempt, watermark, stale_before, .. }, log) = (order, &self.shared.reader.log);
        let live = self.live.borrow().clone();
        let selector = match (attempt.kind, &live.selector, &live.record.status) {
            _ if live.is_held() => return Err(Unsent::Postponed),
            (Kind::Event | Kind::Redelivery, Some(selector), _) => selector,
            (Kind::Gap, ..) if live.record.dialect.sends_control_bodies() => {
                let cursor = log.epochs().cursor(attempt.position);
                return Ok(Message::Control(format!(r#"{{"type":"gap","cursor":"{cursor}"}}"#)));
            }
            (Kind::Terminated, _, Status::Terminating(body)) => return Ok(Message::Control(body.to_string())),
            _ => return Err(Unsent::Skipped),
        };
        let event = log.get(attempt.position).await?.ok_or(Unsent::Lost(Verdict::Expired))?;
        if attempt.kind == Kind::Event && !selector.matches(&event) {
            return Err(Unsent::Skipped);
        }
        if event.is_damaged() {
            return Err(Unsent::Lost(Verdict::Damaged));
        }
        if event.accepted_at < stale_before {
            return Err(Unsent::Lost(Verdict::Stale));
        }
        Ok(Message::Event(event, selector.kind.replay.then(|| log.epochs().cursor(watermark))))
    }

    fn entry(&self, attempt: Attempt, verdict: Verdict, at: Moment) -> Entry {
        let subscription = self.live.borrow().record.id;
        Entry {
            position: attempt.position,
            subscription,
            at,
            took_ms: 0,
            verdict,
            answer: None,
            is_redelivery: attempt.kind == Kind::Redelivery,
        }
    }
}

/// The same for every try at one message, also after a restart, and different for any other message.
fn message_id(generation: u64, attempt: Attempt) -> String {
    let prefix = match attempt.kind {
        Kind::Event | Kind::Redelivery => "msg_",
        Kind::Gap => "msg_gap_",
        Kind::Terminated => "msg_terminated_",
    };
    let message = u128::from(attempt.position) << 64 | u128::from(attempt.round) << 8 | attempt.kind as u128;
    let mut digits = [0; 32];
    let _ = hex::encode_to_slice(xxh3_128_with_seed(&message.to_be_bytes(), generation).to_be_bytes(), &mut digits);
    [prefix, str::from_utf8(&digits).unwrap_or_default()].concat()
}
