//! Gives a listener's client its events, and moves the place as that says what became of them.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::{ListenerError, Listeners, tag};
use crate::model::alert::Alert;
use crate::model::catalog::is_own_type;
use crate::model::count::Count;
use crate::model::cursor::{Cursor, Position};
use crate::model::event::Event;
use crate::model::listener::{Failure, Listener, Outcome, SetAside};
use crate::model::login::Login;
use crate::model::selector::Selector;
use crate::model::time::Moment;
use crate::reader::{PAGE_BYTES, Page};
use crate::router::background::change_all;
use crate::store::StoreResult;

/// How many events one page of a count reads.
const COUNTED_AT_ONCE: usize = 100;

pub struct Taken {
    pub events: Vec<Arc<Event>>,
    /// The last position that was searched.
    pub through: Position,
    pub has_more: bool,
    /// Whether events on the way have left retention or are damaged.
    pub truncated: bool,
    /// When to ask again, if the budget holds events back.
    pub retry_at: Option<Moment>,
}

pub struct Settlement {
    pub outcome: Outcome,
    pub events: Vec<Cursor>,
    pub through: Option<Cursor>,
    pub reason: String,
}

impl Listeners {
    /// Up to `limit` events, oldest first, so that those which are queued again come first. It moves nothing.
    /// `after` is the `through` of the page before.
    pub async fn take(
        &self,
        owner: &Login,
        name: &str,
        after: Option<Cursor>,
        mut limit: usize,
    ) -> Result<Taken, ListenerError> {
        let reader = &self.streams.shared.reader;
        let listener = self.get(&Listener::id_of(owner, name)).await?;
        let selectors = self.selectors_for(&listener, owner)?;
        let head = reader.log.bounds().await?.head;
        let after = after.filter(|after| reader.log.epochs().contain(*after, head)).map_or(0, |after| after.position);
        let nothing =
            |retry_at| Taken { events: Vec::new(), through: after, has_more: false, truncated: false, retry_at };
        if listener.pause.is_on {
            return Ok(nothing(None));
        } else if let Some(queued) = self.take_queued(&listener, &selectors, after, limit).await? {
            return Ok(queued);
        }
        let after = after.max(listener.place);
        if let Some((left, next_at)) = listener.wakes_left(&selectors, Moment::now()) {
            let unsettled = self.count(&listener, &selectors, after, usize::MAX).await?.value;
            limit = limit.min(left.saturating_sub(unsettled) as usize);
            if left == 0 && self.next_event(&listener, &selectors).await?.is_some_and(|next| !is_own_type(&next.name)) {
                self.streams.shared.alert(Alert::throttled(&owner.workspace, &owner.id, Moment::now()));
            }
            if limit == 0 {
                return Ok(nothing((left == 0).then_some(next_at)));
            }
        }
        let page = self.page(&listener, &selectors, after + 1..=head, limit).await?;
        let is_overtaken = reader.log.watch().borrow().trimmed.min(head) > after;
        Ok(Taken {
            truncated: is_overtaken || !page.damaged.is_empty(),
            has_more: page.through < head,
            through: page.through,
            events: page.events,
            retry_at: None,
        })
    }

    async fn page(
        &self,
        listener: &Listener,
        selectors: &[Selector],
        range: RangeInclusive<Position>,
        limit: usize,
    ) -> StoreResult<Page> {
        let mut page = self.streams.shared.reader.earliest(selectors, range, limit).await?;
        page.events.retain(|event| !listener.is_too_late_for(event));
        Ok(page)
    }

    async fn take_queued(
        &self,
        listener: &Listener,
        selectors: &[Selector],
        after: Position,
        limit: usize,
    ) -> StoreResult<Option<Taken>> {
        let (tags, after) = ([tag::queued(&listener.id)], SetAside::new(&listener.id, after).id);
        let (mut events, mut through, mut bytes) = (Vec::new(), None, 0);
        for queued in self.directory().list::<SetAside>(&tags, &after, limit).await? {
            through = Some(queued.position);
            match self.event_for(selectors, queued.position).await? {
                Some(event) => {
                    bytes += event.data.len();
                    events.push(event);
                }
                None => {
                    let unqueue =
                        |old: SetAside| old.given_up.is_some().then_some(SetAside { is_queued: false, ..old });
                    self.directory().update(&queued.id, |old| old.and_then(unqueue)).await?;
                }
            }
            if bytes >= PAGE_BYTES {
                break;
            }
        }
        Ok(through.map(|through| Taken { events, through, has_more: true, truncated: false, retry_at: None }))
    }

    /// The event at a position, if it can still be read and one of the selectors wants it.
    pub async fn event_for(&self, selectors: &[Selector], position: Position) -> StoreResult<Option<Arc<Event>>> {
        let event = self.streams.shared.reader.log.get(position).await?;
        Ok(event.filter(|event| {
            !event.is_damaged() && !event.is_test && selectors.iter().any(|selector| selector.covers(event))
        }))
    }

    /// Events are set aside before the place passes them, so a crash between the two only repeats them.
    pub async fn settle(&self, owner: &Login, name: &str, settlement: Settlement) -> Result<(), ListenerError> {
        let (Settlement { outcome, events, through, reason }, shared) = (settlement, &self.streams.shared);
        let listener = self.get(&Listener::id_of(owner, name)).await?;
        let head = shared.reader.log.bounds().await?.head;
        // After a backup is restored, a client may still speak of positions that are now other events'.
        let known = |cursor: Cursor| shared.reader.log.epochs().contain(cursor, head).then_some(cursor.position);
        let positions: Vec<_> = events.into_iter().filter_map(known).collect();
        let last = positions.iter().copied().chain(through.and_then(known)).max().unwrap_or(0);
        let tried = positions.first().copied().unwrap_or(last)..=positions.last().copied().unwrap_or(last);
        let failure = Failure { at: Moment::now(), reason };
        match outcome {
            Outcome::Delivered => {
                let again = positions.iter().filter(|position| **position <= listener.place);
                self.forget(again.map(|position| SetAside::new(&listener.id, *position)).collect()).await?;
            }
            Outcome::Failed => {}
            Outcome::GivenUp => {
                let selectors = self.selectors_for(&listener, owner)?;
                let give_up = async |position: &Position| {
                    let Some(event) = self.event_for(&selectors, *position).await? else { return Ok(()) };
                    if !is_own_type(&event.name) {
                        shared.alert(Alert::given_up_by(&listener, &event.name, failure.at));
                    }
                    let event = SetAside { given_up: Some(failure.clone()), ..SetAside::new(&listener.id, *position) };
                    self.directory().put(&event).await.inspect(|()| _ = shared.metrics.listener_give_ups.inc())
                };
                change_all(positions.iter().map(give_up)).await?;
            }
        }
        let mut wakes = 0;
        if owner.wakes_per_hour.is_some() && outcome != Outcome::Failed {
            // A listener that has just been suspended still settles what it took.
            let selectors = self.selectors_for(&listener, owner).unwrap_or_default();
            wakes = self.count(&listener, &selectors, last, usize::MAX).await?.value;
        }
        let settle = |mut old: Listener| {
            if let Some(per_hour) = owner.wakes_per_hour.filter(|_| old.place < last) {
                old.budget.spend(wakes, per_hour, failure.at);
            }
            match outcome {
                Outcome::Failed => {
                    Listener { failure: Some((tried.clone(), failure.clone())), used_at: failure.at, ..old }
                }
                _ => Listener { place: old.place.max(last), failure: None, used_at: failure.at, ..old },
            }
        };
        self.directory().update(&listener.id, |old| old.map(settle)).await?.ok_or(ListenerError::Gone).map(drop)
    }

    /// Marks a listener as used, and moves its place up to its next event, so that retention does not pass it while
    /// it is idle. A place that has been passed stays, for its client to be told.
    pub(super) async fn touch(&self, listener: &Listener, selectors: &[Selector]) -> StoreResult<()> {
        let reader = &self.streams.shared.reader;
        let (mut place, head) = (listener.place, reader.log.bounds().await?.head);
        while place < head {
            let page = self.page(listener, selectors, place + 1..=head, 1).await?;
            let next = page.events.iter().map(|event| event.position).chain(page.damaged).min();
            if reader.log.watch().borrow().trimmed > place {
                break;
            }
            place = next.map_or(page.through, |next| next - 1);
            if next.is_some() {
                break;
            }
            tokio::task::yield_now().await;
        }
        let touch = |old: Listener| {
            let place = if old.interests == listener.interests { old.place.max(place) } else { old.place };
            Listener { place, used_at: Moment::now(), ..old }
        };
        self.directory().update(&listener.id, |old| old.map(touch)).await.map(drop)
    }

    /// The oldest event that waits for it, if a short search finds one.
    pub async fn next_event(&self, listener: &Listener, selectors: &[Selector]) -> StoreResult<Option<Arc<Event>>> {
        let bounds = *self.streams.shared.reader.log.watch().borrow();
        match listener.place.max(bounds.trimmed) {
            after if after >= bounds.head => Ok(None),
            after => Ok(self.page(listener, selectors, after + 1..=bounds.head, 1).await?.events.pop()),
        }
    }

    /// How many events lie ahead of its place. From `most` on, or after a long search, that is a lower bound.
    pub async fn waiting(&self, listener: &Listener, selectors: &[Selector], most: usize) -> StoreResult<Count> {
        self.count(listener, selectors, self.streams.shared.reader.log.bounds().await?.head, most).await
    }

    /// The same, up to the position `through`.
    async fn count(
        &self,
        listener: &Listener,
        selectors: &[Selector],
        through: Position,
        most: usize,
    ) -> StoreResult<Count> {
        let trimmed = self.streams.shared.reader.log.watch().borrow().trimmed;
        let (mut after, mut count) = (listener.place.max(trimmed), 0);
        for _ in 0..most.div_ceil(COUNTED_AT_ONCE) {
            if after >= through {
                break;
            }
            let page = self.page(listener, selectors, after + 1..=through, COUNTED_AT_ONCE).await?;
            count += page.events.len() as u64;
            after = page.through;
            tokio::task::yield_now().await;
        }
        Ok(Count { value: count, is_exact: after >= through })
    }
}
