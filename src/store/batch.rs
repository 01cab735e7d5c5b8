//! Group commit: the bounded queue of appends, and the placing of a gathered batch in the log.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rookery_actors::model::cursor::{Epochs, Position};
use rookery_actors::model::event::{Envelope, Event};
use rookery_actors::model::key::Key;
use rookery_actors::model::time::Moment;
use rookery_actors::store::{Appended, Bounds, StoreError, StoreResult};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tokio::sync::oneshot;

/// Events that may wait for the writer. One request larger than this is let in when nothing else waits.
const WAITING_BYTES: usize = 64 * 1024 * 1024;
/// Requests up to this size have more room, so that one large request does not shut them out.
const SMALL_BYTES: usize = 64 * 1024;
const WAITING_BYTES_WITH_SMALL: usize = 4 * WAITING_BYTES;

/// Counts the bytes that wait for the writer.
#[derive(Default)]
pub struct Waiting(Arc<AtomicUsize>);

pub struct Append {
    events: Vec<Event>,
    reply: oneshot::Sender<StoreResult<Vec<Appended>>>,
    _share: Share,
}

struct Share(Arc<AtomicUsize>, usize);

impl Drop for Share {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Waiting {
    /// Hands the events to `send` if there is room, and waits for the writer's answer.
    pub async fn append(&self, events: Vec<Event>, send: impl FnOnce(Append)) -> StoreResult<Vec<Appended>> {
        let bytes = events.iter().map(Event::weight).sum();
        let (before, share) = (self.0.fetch_add(bytes, Relaxed), Share(self.0.clone(), bytes));
        let most = if bytes <= SMALL_BYTES { WAITING_BYTES_WITH_SMALL } else { WAITING_BYTES };
        if before > 0 && before + bytes > most {
            return Err(StoreError::Busy);
        }
        let (reply, answer) = oneshot::channel();
        send(Append { events, reply, _share: share });
        answer.await.map_err(|_| StoreError::failed("the event log is closed"))?
    }
}

/// Appends that are committed together.
pub struct Batch {
    appends: Vec<Append>,
    answers: Vec<Vec<Appended>>,
}

impl Batch {
    pub fn new(appends: Vec<Append>) -> Self {
        Self { appends, answers: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.appends.iter().all(|append| append.events.is_empty())
    }

    /// The events that the log might already have.
    pub fn with_source_ids(&self) -> impl Iterator<Item = (Key, &Event)> {
        self.appends.iter().flat_map(|append| &append.events).filter_map(|event| Some((event.id_key()?, event)))
    }

    /// Where those would be whose ids the log itself has made.
    pub fn made_positions(&self, Bounds { trimmed, head }: Bounds) -> impl Iterator<Item = Position> {
        let positions = self.with_source_ids().filter_map(|(_, event)| Some(event.id.place()?.position));
        positions.filter(move |position| (trimmed + 1..=head).contains(position))
    }

    /// Places the events after `head`, but for repeats of each other and of the stored events in `known`.
    pub fn place(&mut self, known: &[Envelope], head: Position, epochs: &Epochs, now: Moment) -> Vec<Arc<Event>> {
        let stored: HashSet<_> = known.iter().map(|event| (&event.id, &event.workspace, &event.name)).collect();
        let (mut placed, mut seen) = (Vec::new(), FxHashMap::<Key, SmallVec<[Arc<Event>; 1]>>::default());
        let mut place = |mut event: Event| {
            let twins = event.id_key().map(|key| seen.entry(key).or_default());
            let identity = (&event.id, &event.workspace, &event.name);
            let is_twin = |twin: &Arc<Event>| identity == (&twin.id, &twin.workspace, &twin.name);
            if twins.as_ref().is_some_and(|twins| stored.contains(&identity) || twins.iter().any(is_twin)) {
                return Appended { id: event.id, position: None };
            }
            event.place(epochs.cursor(head + 1 + placed.len() as u64), now);
            let (appended, event) =
                (Appended { id: event.id.clone(), position: Some(event.position) }, Arc::new(event));
            twins.into_iter().for_each(|twins| twins.push(event.clone()));
            placed.push(event);
            appended
        };
        self.answers =
            self.appends.iter_mut().map(|append| append.events.drain(..).map(&mut place).collect()).collect();
        placed
    }

    pub fn answer(self, outcome: StoreResult<()>) {
        let mut answers = self.answers.into_iter();
        for append in self.appends {
            let _ = append.reply.send(outcome.clone().map(|()| answers.next().unwrap_or_default()));
        }
    }
}
