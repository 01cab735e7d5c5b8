//! Decides what one subscription sends, and when. It is handed the time, does no I/O, and holds positions only.

use std::collections::HashSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::backlog::Backlog;
use super::health::{Circumstances, Health, SILENCE};
use super::probe::Oldest;
use super::retries::Retries;
use super::step::{Found, Order, Outcome, Search, Step};
use crate::model::budget::Budget;
use crate::model::cursor::Position;
use crate::model::limits::RETRIES;
use crate::model::progress::{Attempt, Extra, Kind, LastError, Misses, Progress, Waiting};
use crate::model::settings::RetryPolicy;
use crate::model::time::Moment;
use crate::troubles::Trouble;

const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// The wait after a fault that is not the callback's.
const BACK_OFF: Duration = Duration::from_millis(500);
/// A probe's two attempts.
const PROBES_IN_FLIGHT: usize = 2;

/// The state of delivery, for renewals and operators.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub watermark: Position,
    pub last_delivery_at: Option<Moment>,
    pub error: Option<LastError>,
    pub is_down: bool,
    /// Its latest attempt was answered with 410 or 413.
    pub is_declining: bool,
    pub window: u8,
    pub in_flight: usize,
    pub waiting: Waiting,
    pub retrying: usize,
    /// The retries that are due first.
    pub retries: Vec<Attempt>,
    /// Until when events wait for its budget, or for ever if it is paused.
    pub throttled_until: Option<Moment>,
    pub trouble: Option<Trouble>,
}

/// Where the next attempt comes from.
enum Choice {
    Retry,
    Oldest,
    Newest(Position),
}

#[derive(Debug, Default)]
pub struct Machine {
    pub lease_end: Moment,
    pub reports_gaps: bool,
    pub is_paused: bool,
    pub is_suspended: bool,
    pub wakes_per_hour: Option<u32>,
    /// Only an event's first try spends of it.
    budget: Budget,
    pub backlog: Backlog,
    health: Health,
    misses: Option<Misses>,
    in_flight: Vec<Attempt>,
    retries: Retries,
    lost: Option<(Position, Position)>,
    /// A range, so that a clock that steps back ends the back-off and does not lengthen it.
    backing_off: std::ops::Range<Moment>,
    /// First tries and retries alternate when both are ready.
    is_retry_next: bool,
    /// Since when it has wanted or had attempts, of which none has ended.
    stalled_since: Option<Moment>,
    last_delivery_at: Option<Moment>,
}

impl Machine {
    /// Carries on from a checkpoint. Routing is now at `routed`.
    pub fn resume(progress: Progress, routed: Position) -> Self {
        let Progress { waiting, retries, lost, streak, budget, misses } = progress;
        let mut machine = Self {
            backlog: Backlog::resume(waiting, routed),
            health: Health::resume(streak, retries.len()),
            lost,
            budget,
            misses,
            ..Self::default()
        };
        retries.into_iter().for_each(|attempt| machine.retries.push(attempt));
        machine
    }

    pub fn next(&mut self, now: Moment, policy: &RetryPolicy) -> Step {
        if self.budget.is_full(now) {
            self.budget = Budget::default();
        }
        if let Some(count) = self.backlog.close_count(self.flying(true) > 0) {
            return Step::CountExpired(count);
        }
        if now >= self.lease_end {
            return Step::Wait(Moment::NEVER);
        }
        if self.backlog.is_held() || self.is_paused {
            return Step::Wait(self.lease_end);
        }
        if self.backing_off.contains(&now) {
            return Step::Wait(self.backing_off.end.min(self.lease_end));
        }
        if let Some((search, limit)) = self.backlog.next_search() {
            return Step::FindOldest(search, limit);
        }
        if let Health::Down { probe, .. } = &mut self.health {
            probe.advance(now, policy.pace, &self.backlog);
            if let Some(search) = probe.next_search(&self.backlog) {
                return Step::FindNewest(search);
            }
        }
        self.report_gap();
        let has_choice = self.choose(now).is_some();
        let has_work = has_choice || !self.in_flight.is_empty();
        self.stalled_since = has_work.then(|| self.stalled_since.unwrap_or(now));
        if has_choice {
            Step::Attempt(self.health.class(self.in_flight.is_empty(), now))
        } else {
            Step::Wait(self.deadline(now))
        }
    }

    fn choose(&self, now: Moment) -> Option<Choice> {
        let has_budget = self.budget_returns_at(now).is_none();
        let mut may_be_fresh = has_budget && self.retries.len() < RETRIES;
        if let Health::Down { probe, .. } = &self.health {
            if self.in_flight.len() >= PROBES_IN_FLIGHT {
                return None;
            } else if let Some(position) = probe.newest().filter(|_| has_budget) {
                return Some(Choice::Newest(position));
            } else if probe.oldest == Oldest::Done {
                return None;
            }
            may_be_fresh &= probe.oldest == Oldest::RetryOrEvent;
        }
        let window = usize::from(self.health.window());
        let has_retry = self.retries.next_start().is_some_and(|start| start <= now) && self.flying(false) < window;
        let has_fresh = may_be_fresh && self.backlog.has_next() && self.flying(true) < window;
        // A callback that is down gets its retries first, so that they do not pile up.
        if has_retry && (self.is_retry_next || !has_fresh || self.health.is_down()) {
            Some(Choice::Retry)
        } else {
            has_fresh.then_some(Choice::Oldest)
        }
    }

    fn deadline(&self, now: Moment) -> Moment {
        let probe = match &self.health {
            Health::Down { probe, .. } if !self.is_settled() => Some(probe.due_at),
            _ => None,
        };
        let retry = self.retries.next_start().filter(|start| *start > now);
        probe.into_iter().chain(retry).chain(self.throttled_until(now)).fold(self.lease_end, Moment::min)
    }

    /// `None` unless the budget is used up.
    fn budget_returns_at(&self, now: Moment) -> Option<Moment> {
        let per_hour = self.wakes_per_hour?;
        (self.budget.left(per_hour, now) == 0).then(|| self.budget.next_at(per_hour))
    }

    fn throttled_until(&self, now: Moment) -> Option<Moment> {
        self.budget_returns_at(now).filter(|_| self.backlog.has_next())
    }

    /// For a first try that has woken nobody, and that no retry follows.
    fn refund(&mut self) {
        self.wakes_per_hour.into_iter().for_each(|per_hour| self.budget.refund(per_hour));
    }

    pub fn trouble(&self, now: Moment) -> Option<Trouble> {
        if self.is_suspended {
            Some(Trouble::Suspended)
        } else if self.is_paused {
            Some(Trouble::Paused)
        } else if self.backlog.is_held() {
            Some(Trouble::Held)
        } else if self.is_failing() {
            Some(Trouble::Failing)
        } else {
            self.throttled_until(now).map(|_| Trouble::Throttled)
        }
    }

    fn is_failing(&self) -> bool {
        self.misses.is_some() || self.health.streak().is_some()
    }

    pub fn misses(&self) -> Option<Misses> {
        self.misses
    }

    /// Begins the attempt that `next` has just asked for.
    pub fn start(&mut self, now: Moment, policy: &RetryPolicy) -> Option<Order> {
        let choice = self.choose(now)?;
        if let (Some(per_hour), Choice::Oldest | Choice::Newest(_)) = (self.wakes_per_hour, &choice) {
            self.budget.spend(1, per_hour, now);
        }
        let attempt = match choice {
            Choice::Retry => self.retries.pop()?,
            Choice::Oldest => Attempt::first(Kind::Event, self.backlog.take_oldest()?),
            Choice::Newest(position) => {
                self.backlog.take_for_probe(position);
                Attempt::first(Kind::Event, position)
            }
        };
        match (&mut self.health, choice) {
            (Health::Down { probe, .. }, Choice::Newest(_)) => probe.sent_newest(),
            (Health::Down { probe, .. }, _) => probe.oldest = Oldest::Done,
            _ => {}
        }
        self.in_flight.push(attempt);
        let stale_before = if attempt.is_fresh() { self.health.stale_before(now, policy) } else { Moment(0) };
        Some(Order { attempt, watermark: self.watermark(), stale_before })
    }

    /// Takes the result of `FindOldest`. `None` is a search that failed.
    pub fn found_oldest(&mut self, found: Option<Found>, now: Moment) {
        self.backlog.searched(found.as_ref());
        match found {
            None => self.back_off(now, BACK_OFF),
            Some(Found { trimmed: Some(last), .. }) => self.lose(last),
            Some(_) => {}
        }
    }

    /// Takes the result of `FindNewest`, which went down to just after `reach`.
    pub fn found_newest(&mut self, search: Search, found: Option<Position>, reach: Position) {
        if let Health::Down { probe, .. } = &mut self.health {
            probe.searched(search, found, reach);
        }
    }

    /// Takes the outcome of an attempt, and says whether the message will be tried again. `jitter` is from 0 to 1.
    pub fn finish(
        &mut self,
        attempt: Attempt,
        outcome: Outcome,
        now: Moment,
        jitter: f64,
        policy: &RetryPolicy,
    ) -> bool {
        let was_window_full = self.flying(attempt.is_fresh()) >= usize::from(self.health.window());
        let Some(index) = self.in_flight.iter().position(|flying| *flying == attempt) else { return false };
        self.in_flight.swap_remove(index);
        self.stalled_since = None;
        let goes_on = self.settle(attempt, outcome, now, jitter, policy);

        let is_first_try = attempt.is_fresh();
        let (retries, last_delivery_at) = (self.retries.len(), self.last_delivery_at);
        let circumstances = Circumstances { now, policy, is_first_try, was_window_full, retries, last_delivery_at };
        match outcome {
            Outcome::Delivered => {
                if self.health.has_long_streak() {
                    self.retries.bring_forward(|attempt| attempt.extra == Extra::Unused && attempt.due > now);
                }
                self.health.delivered(circumstances);
                self.last_delivery_at = Some(now);
            }
            Outcome::Declined => self.health.declined(now),
            Outcome::Failed { failure, .. } => self.health.failed(failure, circumstances),
            // The callback heard nothing, so its health is as it was, and a probe is not used up.
            Outcome::Skipped | Outcome::Lost | Outcome::Postponed => {
                if let Health::Down { probe, .. } = &mut self.health {
                    probe.oldest = Oldest::RetryOrEvent;
                }
                return goes_on;
            }
        }
        self.misses =
            (outcome != Outcome::Delivered).then(|| Misses::add(self.misses, outcome == Outcome::Declined, now));
        self.is_retry_next = is_first_try;
        goes_on
    }

    /// Decides what becomes of the message, and says whether it will be tried again.
    fn settle(&mut self, attempt: Attempt, outcome: Outcome, now: Moment, jitter: f64, policy: &RetryPolicy) -> bool {
        let retry = match outcome {
            Outcome::Delivered | Outcome::Declined => return false,
            Outcome::Skipped => {
                self.backlog.mismatched();
                self.refund();
                return false;
            }
            Outcome::Lost if attempt.is_fresh() => {
                self.refund();
                None
            }
            Outcome::Lost => None,
            Outcome::Postponed => {
                self.back_off(now, BACK_OFF);
                Some(attempt)
            }
            Outcome::Failed { .. } if attempt.is_fresh() && self.backlog.put_back(attempt.position) => {
                self.refund();
                return true;
            }
            Outcome::Failed { retry_after, .. } => {
                let not_before = now + retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER);
                if attempt.extra == Extra::Now {
                    Some(Attempt { extra: Extra::Used, due: attempt.due.max(not_before), ..attempt })
                } else {
                    policy.delays.get(usize::from(attempt.failures)).map(|delay| {
                        let due = (now + delay.mul_f64(1.0 + jitter / 10.0)).max(not_before);
                        Attempt { failures: attempt.failures + 1, due, ..attempt }
                    })
                }
            }
        };
        match retry {
            Some(retry) => self.retries.push(retry),
            None if attempt.kind == Kind::Event => self.lose(attempt.position),
            None => {}
        }
        retry.is_some()
    }

    pub fn back_off(&mut self, now: Moment, duration: Duration) {
        self.backing_off = now..now + duration;
    }

    /// Returns the events that it has queued: those that there was room for, and that are not queued again already.
    pub fn redeliver(&mut self, positions: &[Position], round: u32) -> Vec<Position> {
        let again = self.in_flight.iter().chain(self.retries.iter()).filter(|attempt| attempt.kind == Kind::Redelivery);
        let queued: HashSet<_> = again.map(|attempt| attempt.position).collect();
        let new = positions.iter().copied().filter(|position| !queued.contains(position));
        let taken: Vec<_> = new.take(RETRIES.saturating_sub(self.retries.len())).collect();
        for position in &taken {
            self.retries.push(Attempt { round, ..Attempt::first(Kind::Redelivery, *position) });
        }
        taken
    }

    /// Gives every waiting retry an extra attempt now, and returns how many there are.
    pub fn retry_now(&mut self) -> usize {
        self.retries.bring_forward(|_| true);
        if let Health::Down { probe, .. } = &mut self.health {
            probe.due_at = Moment(0);
        }
        self.retries.len()
    }

    /// Everything at or before this position was acknowledged or given up.
    pub fn watermark(&self) -> Position {
        let flying =
            self.in_flight.iter().filter(|attempt| attempt.kind == Kind::Event).map(|attempt| attempt.position);
        let tried_through = self.backlog.tried_through().unwrap_or(self.backlog.seen());
        flying.chain(self.retries.floor()).map(|position| position - 1).fold(tried_through, Position::min)
    }

    /// Whether it has a long backlog and is getting nowhere with it.
    pub fn is_stuck(&self, now: Moment) -> bool {
        let is_stalled = self.stalled_since.is_some_and(|since| now >= since + SILENCE);
        self.backlog.is_long() && (is_stalled || self.health.is_unwell())
    }

    pub fn is_settled(&self) -> bool {
        self.backlog.is_settled() && self.in_flight.is_empty() && self.retries.len() == 0 && self.lost.is_none()
    }

    /// What a checkpoint has to store. Also gives back the memory of a subscription that has gone quiet.
    pub fn progress(&mut self) -> Option<Progress> {
        if self.in_flight.is_empty() || self.health.is_unwell() {
            self.backlog.shrink_to_fit();
            self.in_flight.shrink_to_fit();
        }
        if self.is_settled() && self.budget == Budget::default() && !self.is_failing() {
            return None;
        }
        self.retries.find_floor();
        Some(Progress {
            waiting: self.backlog.waiting(),
            retries: self.in_flight.iter().chain(self.retries.iter()).copied().collect(),
            lost: self.lost,
            streak: self.health.streak(),
            budget: self.budget,
            misses: self.misses,
        })
    }

    /// Lists up to `retries` of the waiting retries.
    pub fn report(&self, retries: usize, now: Moment) -> Report {
        let mut first: Vec<_> = self.retries.iter().take(if retries > 0 { usize::MAX } else { 0 }).copied().collect();
        first.sort_unstable_by_key(Attempt::starts_at);
        first.truncate(retries);
        Report {
            watermark: self.watermark(),
            last_delivery_at: self.last_delivery_at,
            error: self.health.streak().and_then(|streak| streak.error),
            is_down: self.health.is_down(),
            is_declining: self.misses.is_some_and(|misses| misses.is_declined),
            window: self.health.window(),
            in_flight: self.in_flight.len(),
            waiting: self.backlog.waiting(),
            retrying: self.retries.len(),
            retries: first,
            throttled_until: self.is_paused.then_some(Moment::NEVER).or(self.throttled_until(now)),
            trouble: self.trouble(now),
        }
    }

    /// How many first tries are in flight, or how many others.
    fn flying(&self, fresh: bool) -> usize {
        self.in_flight.iter().filter(|attempt| attempt.is_fresh() == fresh).count()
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
