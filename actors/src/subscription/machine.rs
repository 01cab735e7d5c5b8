//! Decides what one subscription sends, and when. It is handed the time, does no I/O, and holds positions only.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::retries::Retries;
use super::step::{Found, Order, Outcome, Step};
use crate::callback::Standing;
use crate::model::cursor::Position;
use crate::model::failure::Failure;
use crate::model::limits::RETRIES;
use crate::model::progress::{Attempt, Extra, Kind, Progress};
use crate::model::settings::RetryPolicy;
use crate::model::time::Moment;

/// Positions kept in memory. Beyond them the subscription is behind, and reads from the log.
const QUEUE: usize = 256;
/// First tries in flight at once; retries have a window of the same size, so that they hold back no new event.
const FIRST_WINDOW: u8 = 4;
/// At 100 ms for each answer, this is 640 deliveries a second.
const WIDEST_WINDOW: u8 = 64;
/// A callback is plainly down after this many failures in a row, with this many retries waiting.
const DOWN_FAILURES: u32 = 10;
const DOWN_RETRIES: usize = 100;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// For this long an answer vouches for further attempts beside those in flight.
const VOUCHES_FOR: Duration = Duration::from_millis(250);
/// A spare socket that was refused is asked for again after as long as the latest attempt is old, within these bounds.
const ASK_AGAIN: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(5));
/// The wait after a fault that is not the callback's.
const REST: Duration = Duration::from_millis(500);

/// The state of delivery, for renewals and operators.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub watermark: Position,
    pub last_delivery_at: Option<Moment>,
    pub last_error: Option<Failure>,
    pub failed_since: Option<Moment>,
    pub is_paced: bool,
    pub window: u8,
    pub in_flight: usize,
    pub waiting: u64,
    pub retrying: usize,
    /// The retries that are due first.
    pub retries: Vec<Attempt>,
}

#[derive(Debug, Default)]
pub struct Machine {
    pub lease_end: Moment,
    pub reports_gaps: bool,
    /// Every matching event up to here is settled, or is accounted for below.
    seen: Position,
    queue: VecDeque<Position>,
    /// Matching events after this position are only in the log; `spilled` is about how many.
    behind: Option<Position>,
    spilled: u64,
    /// Whether a search has met the end of retention since the subscription fell behind.
    has_met_trim: bool,
    is_searching: bool,
    /// Whether the latest `step` was refused a further socket.
    is_crowded_out: bool,
    in_flight: Vec<Attempt>,
    retries: Retries,
    lost: Option<(Position, Position)>,
    window: u8,
    failures_in_a_row: u32,
    /// `None` until the first attempt has ended.
    timed_out: Option<bool>,
    answered_at: Moment,
    /// A range, so that a clock that steps back ends the rest and does not lengthen it.
    resting: std::ops::Range<Moment>,
    paced_at: Moment,
    is_retry_turn: bool,
    last_delivery_at: Option<Moment>,
    last_error: Option<(Failure, Moment)>,
}

impl Machine {
    /// Carries on from `progress`, which was stored when routing was at `saved`. Routing is now at `routed`.
    pub fn resume(start: Position, progress: Option<Progress>, saved: Position, routed: Position) -> Self {
        let Progress { waiting_from, waiting, retries, lost, failures_in_a_row } = progress.unwrap_or_default();
        let from = waiting_from.unwrap_or(saved).max(start);
        let behind = (from < routed).then_some(from);
        let spilled = behind.map_or(0, |_| waiting);
        let mut machine = Self {
            seen: routed.max(from),
            behind,
            spilled,
            lost,
            failures_in_a_row,
            window: FIRST_WINDOW,
            ..Self::default()
        };
        retries.into_iter().for_each(|attempt| machine.retries.push(attempt));
        machine
    }

    /// Takes the positions that matched since the last call. Routing is complete up to `through`.
    pub fn routed(&mut self, positions: &[Position], through: Position) {
        for &position in positions.iter().filter(|position| **position > self.seen) {
            if self.behind.is_none() && self.queue.len() < QUEUE {
                self.queue.push_back(position);
            } else {
                self.behind.get_or_insert(position - 1);
                self.spilled += 1;
            }
        }
        self.seen = self.seen.max(through);
    }

    /// Takes word that about `count` events up to `through` have matched, without their positions.
    pub fn passed(&mut self, count: u64, through: Position) {
        if through > self.seen {
            self.behind.get_or_insert(self.seen);
            self.spilled += count;
            self.seen = through;
        }
    }

    /// Takes the result of a `Search`, and returns how many events were found to have left retention.
    pub fn searched(&mut self, found: Option<Found>, now: Moment) -> u64 {
        self.is_searching = false;
        let Some(Found { positions, through, trimmed }) = found else {
            self.rest(now, REST);
            return 0;
        };
        if let Some(last) = trimmed {
            self.has_met_trim = true;
            self.lose(last);
        }
        self.spilled = self.spilled.saturating_sub(positions.len() as u64);
        self.queue.extend(positions);
        self.behind = (through < self.seen).then_some(through);
        if self.behind.is_some() {
            return 0;
        }
        // Otherwise what is left of the count is the error of an estimate.
        let unfound = std::mem::take(&mut self.spilled);
        if std::mem::take(&mut self.has_met_trim) { unfound } else { 0 }
    }

    pub fn rest(&mut self, now: Moment, duration: Duration) {
        self.resting = now..now + duration;
    }

    /// Returns how many of the events there was room for.
    pub fn redeliver(&mut self, positions: &[Position], round: u32) -> usize {
        let taken = positions.iter().take(RETRIES.saturating_sub(self.retries.len()));
        taken
            .map(|position| self.retries.push(Attempt { round, ..Attempt::first(Kind::Redelivery, *position) }))
            .count()
    }

    /// Gives every waiting retry an extra attempt now, and returns how many there are.
    pub fn retry_now(&mut self) -> usize {
        self.retries.change_each(|attempt| attempt.extra = Extra::Now);
        self.paced_at = Moment(0);
        self.retries.len()
    }

    /// An attempt beside others starts only if `spare`, told how many those are, has a socket for it at once.
    pub fn step(
        &mut self,
        now: Moment,
        policy: &RetryPolicy,
        spare: impl FnOnce(Standing, usize) -> bool,
    ) -> Option<Step> {
        self.is_crowded_out = false;
        // After the clock steps back, this would otherwise lie far ahead.
        self.paced_at = self.paced_at.min(now);
        if now >= self.lease_end || self.resting.contains(&now) {
            return None;
        }
        if let Some(after) = self.behind.filter(|_| !self.is_searching && self.queue.len() <= QUEUE / 4) {
            self.is_searching = true;
            return Some(Step::Search { after, through: self.seen, limit: QUEUE - self.queue.len() });
        }
        self.report_gap();
        let has_retry = self.may_retry() && self.retries.next_start().is_some_and(|start| start <= now);
        let has_fresh = self.may_start_fresh();
        let is_paced = self.is_paced();
        if !(has_retry || has_fresh) || (is_paced && now < self.paced_at + policy.pace) {
            return None;
        }
        let standing = self.standing(now);
        self.is_crowded_out = !self.in_flight.is_empty() && !spare(standing, self.in_flight.len());
        if self.is_crowded_out {
            return None;
        }
        let attempt = if has_retry && (self.is_retry_turn || !has_fresh) {
            self.retries.pop()?
        } else {
            Attempt::first(Kind::Event, self.queue.pop_front()?)
        };
        self.paced_at = now;
        self.in_flight.push(attempt);
        let stale_before = if is_paced && attempt.is_fresh() { now - policy.span() } else { Moment(0) };
        Some(Step::Send(Order { attempt, standing, watermark: self.watermark(), stale_before }))
    }

    /// When `step` has to be asked again if nothing else happens.
    pub fn deadline(&self, now: Moment, policy: &RetryPolicy) -> Moment {
        let fresh = self.may_start_fresh().then_some(now);
        let next = fresh.or(self.retries.next_start().filter(|_| self.may_retry())).unwrap_or(Moment::NEVER);
        let next =
            if self.is_crowded_out { now + now.since(self.paced_at).clamp(ASK_AGAIN.0, ASK_AGAIN.1) } else { next };
        let next = if self.is_paced() { next.max(self.paced_at + policy.pace) } else { next };
        if now >= self.lease_end {
            Moment::NEVER
        } else {
            self.lease_end.min(if self.resting.contains(&now) { self.resting.end } else { next })
        }
    }

    /// Takes the outcome of a `Send`, and says whether the message will be tried again. `jitter` is from 0 to 1.
    pub fn finish(
        &mut self,
        attempt: Attempt,
        outcome: Outcome,
        now: Moment,
        jitter: f64,
        policy: &RetryPolicy,
    ) -> bool {
        let was_full = self.flying(attempt.is_fresh()) >= usize::from(self.window);
        let Some(index) = self.in_flight.iter().position(|flying| *flying == attempt) else { return false };
        self.in_flight.swap_remove(index);
        if matches!(outcome, Outcome::Skipped | Outcome::Lost | Outcome::Postponed) {
            // The callback heard nothing, so the turn is not used up.
            self.paced_at = Moment(0);
        } else {
            let timed_out = outcome.is_timeout();
            self.window = if timed_out {
                1
            } else {
                (self.window + u8::from(was_full && outcome == Outcome::Delivered)).min(WIDEST_WINDOW)
            };
            (self.timed_out, self.answered_at, self.is_retry_turn) = (Some(timed_out), now, attempt.is_fresh());
        }
        match outcome {
            Outcome::Delivered => self.delivered(now),
            Outcome::Declined | Outcome::Skipped => {}
            Outcome::Lost => self.give_up(attempt),
            Outcome::Postponed => {
                self.rest(now, REST);
                self.retries.push(attempt);
                return true;
            }
            Outcome::Failed { failure, retry_after } => {
                self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
                self.last_error = Some((failure, self.last_error.map_or(now, |(_, since)| since)));
                let not_before = now + retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER);
                if attempt.extra == Extra::Now {
                    self.retries.push(Attempt { extra: Extra::Used, due: attempt.due.max(not_before), ..attempt });
                    return true;
                }
                if let Some(delay) = policy.delays.get(usize::from(attempt.failures)) {
                    let due = (now + delay.mul_f64(1.0 + jitter / 10.0)).max(not_before);
                    self.retries.push(Attempt { failures: attempt.failures + 1, due, ..attempt });
                    return true;
                }
                self.give_up(attempt);
            }
        }
        false
    }

    /// Everything at or before this position was acknowledged or given up.
    pub fn watermark(&self) -> Position {
        let flying =
            self.in_flight.iter().filter(|attempt| attempt.kind == Kind::Event).map(|attempt| attempt.position);
        let first_unsettled = flying.chain(self.retries.floor()).chain(self.queue.front().copied()).min();
        first_unsettled.map_or(self.seen, |position| position - 1).min(self.behind.unwrap_or(self.seen))
    }

    /// Whether it has a backlog, and a callback that hangs or is down.
    pub fn is_stuck(&self, now: Moment) -> bool {
        let is_silent = !self.in_flight.is_empty() && now >= self.answered_at.max(self.paced_at) + VOUCHES_FOR;
        let has_backlog = self.behind.is_some() || self.queue.len() > QUEUE / 4;
        has_backlog && (is_silent || self.timed_out == Some(true) || self.failures_in_a_row >= DOWN_FAILURES)
    }

    pub fn is_settled(&self) -> bool {
        self.queue.is_empty()
            && self.behind.is_none()
            && self.in_flight.is_empty()
            && self.retries.len() == 0
            && self.lost.is_none()
    }

    /// What a checkpoint has to store. Also gives back the memory of a subscription that has gone quiet.
    pub fn progress(&mut self) -> Option<Progress> {
        if self.queue.is_empty() && self.in_flight.is_empty() {
            (self.queue, self.in_flight) = Default::default();
        } else if self.failures_in_a_row >= DOWN_FAILURES {
            self.queue.shrink_to_fit();
        }
        if self.is_settled() {
            return None;
        }
        self.retries.find_floor();
        Some(Progress {
            waiting_from: self.queue.front().map(|position| position - 1).or(self.behind),
            waiting: self.waiting(),
            retries: self.in_flight.iter().chain(self.retries.iter()).copied().collect(),
            lost: self.lost,
            failures_in_a_row: self.failures_in_a_row,
        })
    }

    /// Lists up to `retries` of the waiting retries.
    pub fn report(&self, retries: usize) -> Report {
        let mut first: Vec<_> = self.retries.iter().take(if retries > 0 { usize::MAX } else { 0 }).copied().collect();
        first.sort_unstable_by_key(Attempt::starts_at);
        first.truncate(retries);
        Report {
            watermark: self.watermark(),
            last_delivery_at: self.last_delivery_at,
            last_error: self.last_error.map(|(failure, _)| failure),
            failed_since: self.last_error.map(|(_, since)| since),
            is_paced: self.is_paced(),
            window: self.window,
            in_flight: self.in_flight.len(),
            waiting: self.waiting(),
            retrying: self.retries.len(),
            retries: first,
        }
    }

    fn waiting(&self) -> u64 {
        self.queue.len() as u64 + self.spilled
    }

    fn is_paced(&self) -> bool {
        self.failures_in_a_row >= DOWN_FAILURES && self.retries.len() + self.flying(false) >= DOWN_RETRIES
    }

    fn flying(&self, fresh: bool) -> usize {
        self.in_flight.iter().filter(|attempt| attempt.is_fresh() == fresh).count()
    }

    fn may_start_fresh(&self) -> bool {
        !self.queue.is_empty() && self.retries.len() < RETRIES && self.flying(true) < self.room()
    }

    fn may_retry(&self) -> bool {
        self.retries.len() > 0 && self.flying(false) < self.room()
    }

    /// A callback that only fails is tried one at a time, since attempts that wait for their turn take memory.
    fn room(&self) -> usize {
        if self.failures_in_a_row >= DOWN_FAILURES { 1 } else { self.window.into() }
    }

    fn standing(&self, now: Moment) -> Standing {
        match (self.timed_out, self.in_flight.is_empty()) {
            (None, true) => Standing::Unknown,
            (Some(false), is_alone) if is_alone || now < self.answered_at + VOUCHES_FOR => Standing::Proven,
            _ => Standing::Doubtful,
        }
    }

    fn delivered(&mut self, now: Moment) {
        if self.failures_in_a_row >= DOWN_FAILURES {
            self.retries.change_each(|attempt| {
                if attempt.extra == Extra::Unused && attempt.due > now {
                    attempt.extra = Extra::Now;
                }
            });
        }
        (self.failures_in_a_row, self.last_error, self.last_delivery_at) = (0, None, Some(now));
    }

    fn give_up(&mut self, attempt: Attempt) {
        if attempt.kind == Kind::Event {
            self.lose(attempt.position);
        }
    }

    fn lose(&mut self, position: Position) {
        let (first, last) = self.lost.unwrap_or((position, position));
        self.lost = self.reports_gaps.then_some((first.min(position), last.max(position)));
    }

    /// Queues one `gap` for all the losses that the watermark has passed.
    fn report_gap(&mut self) {
        let Some((first, last)) = self.lost else { return };
        let watermark = self.watermark();
        let is_busy = || self.in_flight.iter().chain(self.retries.iter()).any(|attempt| attempt.kind == Kind::Gap);
        if !self.reports_gaps {
            self.lost = None;
        } else if watermark >= first && !is_busy() {
            self.lost = (watermark < last).then_some((last, last));
            self.retries.push(Attempt::first(Kind::Gap, watermark));
        }
    }
}

#[cfg(test)]
#[path = "machine_tests.rs"]
mod tests;
