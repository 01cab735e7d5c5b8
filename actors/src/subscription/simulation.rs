//! Machines, checkpoints and retries together, under random faults, refusals, retention, panics and restarts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::machine::Machine;
use super::step::{Found, Order, Outcome, Search, Step};
use crate::model::count::Count;
use crate::model::cursor::Position;
use crate::model::failure::Failure;
use crate::model::progress::{Kind, Progress, Waiting};
use crate::model::settings::RetryPolicy;
use crate::model::subscription::{Partitions, SubscriptionId};
use crate::model::time::Moment;
use crate::registry::Collection;
use crate::registry::checkpoint::Ledger;
use crate::store::Row;

const SUBSCRIPTIONS: usize = 4;
/// Its lease ends early.
const SHORT_LIVED: usize = 3;
/// It subscribes late, with a cursor from the beginning, and meets an outage at once.
const REPLAYING: usize = 2;
/// The index cannot tell its matches from some other events.
const UNINDEXED: usize = 1;

struct Event {
    matches: [bool; SUBSCRIPTIONS],
    accepted_at: Moment,
    is_too_large: bool,
    /// Whether a picky callback refuses it.
    is_odd: bool,
}

enum Work {
    Send(Order),
    Search(Step),
}

#[derive(Default)]
struct Actor {
    /// `None` after a panic.
    machine: Option<Machine>,
    pending: Vec<Work>,
    is_watched: bool,
    has_row: bool,
    /// While it is parked, the position after which it has not been told of matches.
    parked_after: Option<Position>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Callback {
    #[default]
    Works,
    Flaky,
    Picky,
    Away,
}

/// What is true of one subscription, whatever the router remembers.
#[derive(Default)]
struct Truth {
    exists: bool,
    lease_end: Moment,
    callback: Callback,
    unsettled: BTreeSet<Position>,
    attempts: BTreeMap<Position, usize>,
    given_up: BTreeSet<Position>,
    /// The first failure since the last 2xx, and the longest time from such a one to a later failure.
    failing_since: Option<Moment>,
    longest_outage: Duration,
    /// The furthest cursor in a `gap` that was delivered, or tried to the end.
    gap_reported: Position,
}

struct World<'a> {
    random: StdRng,
    policy: RetryPolicy,
    now: Moment,
    log: Vec<Event>,
    trimmed: Position,
    routed: Position,
    actors: [Actor; SUBSCRIPTIONS],
    ledger: Ledger,
    stored_routed: Position,
    stored_rows: [Option<Progress>; SUBSCRIPTIONS],
    truth: [Truth; SUBSCRIPTIONS],
    /// The rarer things that have happened, to show that the runs get to them.
    met: &'a mut BTreeSet<&'static str>,
}

fn id(index: usize) -> SubscriptionId {
    SubscriptionId([index as u8; 16])
}

impl World<'_> {
    fn event(&self, position: Position) -> &Event {
        &self.log[position as usize - 1]
    }

    fn matching(&self, index: usize, after: Position, through: Position) -> impl DoubleEndedIterator<Item = Position> {
        (after + 1..=through).filter(move |position| self.event(*position).matches[index])
    }

    fn existing(&self) -> Vec<usize> {
        (0..SUBSCRIPTIONS).filter(|index| self.truth[*index].exists).collect()
    }

    fn subscribe(&mut self, index: usize) {
        let waiting = Waiting { after: Some(self.trimmed), count: Count::at_least(0), ..Waiting::default() };
        self.stored_rows[index] = Some(Progress { waiting, ..Progress::default() });
        self.truth[index] = Truth {
            exists: true,
            lease_end: if index == SHORT_LIVED { self.now + Duration::from_secs(100) } else { Moment::NEVER },
            callback: if index == REPLAYING { Callback::Away } else { Callback::Works },
            unsettled: self.matching(index, self.trimmed, self.log.len() as u64).collect(),
            ..Truth::default()
        };
        self.rebuild(index);
    }

    fn rebuild(&mut self, index: usize) {
        let progress = Progress::resume(self.stored_rows[index].clone(), 0, self.stored_routed);
        // A crash can make the router forget the last success, and so join two outages.
        if let Some(error) = progress.streak.and_then(|streak| streak.error) {
            self.truth[index].failing_since = Some(error.failing_since);
        }
        let mut machine = Machine::resume(progress, self.routed);
        machine.lease_end = self.truth[index].lease_end;
        machine.reports_gaps = true;
        self.actors[index] = Actor { machine: Some(machine), is_watched: true, has_row: true, ..Actor::default() };
    }

    fn crash(&mut self) {
        self.routed = self.stored_routed;
        self.ledger = Ledger::default();
        self.existing().into_iter().for_each(|index| self.rebuild(index));
    }

    fn publish(&mut self, count: usize) {
        let are_all_odd = self.random.random_bool(0.3);
        for _ in 0..count {
            let matches = std::array::from_fn(|_| self.random.random_bool(0.6));
            let is_too_large = self.random.random_bool(0.01);
            let is_odd = are_all_odd || self.random.random_bool(0.1);
            self.log.push(Event { matches, accepted_at: self.now, is_too_large, is_odd });
            for index in self.existing().into_iter().filter(|index| matches[*index]) {
                self.truth[index].unsettled.insert(self.log.len() as u64);
            }
        }
    }

    /// Retention passes only what a checkpoint has passed.
    fn trim(&mut self) {
        self.trimmed = self.random.random_range(self.trimmed..=self.stored_routed);
    }

    fn route(&mut self) {
        let through = self.random.random_range(self.routed..=self.log.len() as u64);
        for index in self.existing() {
            let positions: Vec<_> = self.matching(index, self.routed, through).collect();
            let actor = &mut self.actors[index];
            if actor.parked_after.is_none() && !positions.is_empty() {
                actor.is_watched = true;
                actor.machine.iter_mut().for_each(|machine| machine.backlog.routed(&positions, through));
                // The registry may act on word that is out of date, so any actor can find itself parked.
                actor.parked_after = self.random.random_bool(0.1).then_some(through);
            }
        }
        self.routed = through;
    }

    /// Starts what the machine wants, and ends some of what is under way.
    fn work(&mut self, index: usize) {
        let Some(mut machine) = self.actors[index].machine.take() else { return };
        for _ in 0..self.random.random_range(1..100) {
            self.start(index, &mut machine);
            let actor = &mut self.actors[index];
            if actor.pending.is_empty() {
                break;
            }
            actor.is_watched = true;
            match actor.pending.swap_remove(self.random.random_range(0..actor.pending.len())) {
                Work::Send(order) => self.answer(index, &mut machine, order),
                Work::Search(step) => self.search(index, &mut machine, step),
            }
        }
        self.check_count(index, &machine);
        self.actors[index].machine = Some(machine);
    }

    fn start(&mut self, index: usize, machine: &mut Machine) {
        loop {
            let work = match machine.next(self.now, &self.policy) {
                Step::Wait(deadline) => return assert!(deadline > self.now, "the actor would spin"),
                Step::Attempt(_) if self.random.random_bool(0.05) => return,
                Step::Attempt(_) => {
                    let order = machine.start(self.now, &self.policy).unwrap();
                    let truth = &self.truth[index];
                    assert!(self.now < truth.lease_end, "sent after the end");
                    let first = truth.unsettled.range(self.trimmed + 1..).next();
                    assert!(first.is_none_or(|first| *first > order.watermark), "a cursor passed an unsettled event");
                    Work::Send(order)
                }
                Step::CountExpired(count) => {
                    assert!(count.value <= self.matching(index, 0, self.trimmed).count() as u64, "too many expired");
                    self.met.insert("expired events counted");
                    continue;
                }
                search => Work::Search(search),
            };
            self.actors[index].pending.push(work);
        }
    }

    fn search(&mut self, index: usize, machine: &mut Machine, step: Step) {
        let works = self.random.random_bool(0.9);
        match step {
            Step::FindOldest(Search { after, through }, limit) => {
                let trimmed = self.trimmed.min(through);
                let may_match = |position: &Position| {
                    self.event(*position).matches[index] || (index == UNINDEXED && position.is_multiple_of(7))
                };
                let positions: Vec<_> = (after.max(trimmed) + 1..=through).filter(may_match).take(limit).collect();
                let through = positions.last().copied().filter(|_| positions.len() == limit).unwrap_or(through);
                let found = Found { positions, through, trimmed: (trimmed > after).then_some(trimmed) };
                machine.found_oldest(works.then_some(found), self.now);
            }
            Step::FindNewest(search) if works => {
                let found = self.matching(index, search.after.max(self.trimmed), search.through).next_back();
                machine.found_newest(search, found, found.map_or(search.after, |position| position - 1));
            }
            Step::FindNewest(search) => machine.found_newest(search, None, search.through),
            _ => unreachable!(),
        }
    }

    /// A count is never too high, and is right where it says so, but for an event that was taken and does not match.
    /// That is noticed when its attempt ends, unless it has left retention by then.
    fn check_count(&mut self, index: usize, machine: &Machine) {
        let report = machine.report(usize::MAX, self.now);
        let waiting = report.waiting;
        let untried = self.matching(index, waiting.after.unwrap_or(waiting.through), waiting.through);
        let untried = untried.filter(|position| !waiting.probed.contains(position)).count() as u64;
        let flying = self.actors[index].pending.iter().filter_map(|work| match work {
            Work::Send(order) => Some(order.attempt),
            Work::Search(_) => None,
        });
        let mut unsettled = flying.chain(report.retries).filter(|attempt| attempt.kind == Kind::Event);
        let has_mismatch = unsettled.any(|attempt| !self.event(attempt.position).matches[index]);
        let count = waiting.deliverable();
        assert!(count.value <= untried, "{count} is more than {untried}");
        assert!(
            !count.is_exact || count.value == untried || has_mismatch || index == UNINDEXED && self.trimmed > 0,
            "{count} is not {untried}"
        );
        self.met.insert(if count.is_exact { "an exact count" } else { "a lower bound" });
        self.met.extend((!waiting.probed.is_empty()).then_some("a probe of the newest event"));
    }

    fn outcome(&mut self, index: usize, Order { attempt, stale_before, .. }: Order) -> Outcome {
        let mut is_odd = false;
        if attempt.kind == Kind::Event {
            let event = &self.log[attempt.position as usize - 1];
            if attempt.position <= self.trimmed {
                return Outcome::Lost;
            } else if !event.matches[index] {
                return Outcome::Skipped;
            } else if event.accepted_at < stale_before {
                let has_been_down = self.truth[index].longest_outage >= self.policy.span();
                assert!(has_been_down, "an event went stale in a short outage");
                self.met.insert("a stale event");
                return Outcome::Lost;
            } else if event.is_too_large {
                return Outcome::Lost;
            }
            is_odd = event.is_odd;
        }
        let failure = match (self.truth[index].callback, self.random.random_range(0..100)) {
            (_, 0) => return Outcome::Postponed,
            (Callback::Away, 1..20) | (Callback::Flaky, 1..10) => Failure::Timeout,
            (Callback::Away, _) => Failure::Refused,
            (_, 99) => return Outcome::Declined,
            (Callback::Flaky, 10..30) => Failure::Status(500),
            (Callback::Picky, _) if is_odd => Failure::Status(400),
            _ => return Outcome::Delivered,
        };
        Outcome::Failed { failure, retry_after: None }
    }

    fn answer(&mut self, index: usize, machine: &mut Machine, order: Order) {
        let (attempt, outcome) = (order.attempt, self.outcome(index, order));
        let goes_on = machine.finish(attempt, outcome, self.now, self.random.random(), &self.policy);
        let truth = &mut self.truth[index];
        match outcome {
            Outcome::Delivered => truth.failing_since = None,
            Outcome::Failed { .. } => {
                let outage = self.now.since(*truth.failing_since.get_or_insert(self.now));
                truth.longest_outage = truth.longest_outage.max(outage);
            }
            _ => {}
        }
        if index == REPLAYING && machine.report(0, self.now).is_down && attempt.kind == Kind::Event {
            let age = self.now.since(self.log[attempt.position as usize - 1].accepted_at);
            self.met.extend((age > self.policy.span()).then_some("an old replay in an outage"));
        }
        if attempt.kind == Kind::Gap {
            truth.gap_reported = truth.gap_reported.max(if goes_on { 0 } else { attempt.position });
            return;
        }
        let attempts = truth.attempts.entry(attempt.position).or_default();
        *attempts += usize::from(outcome != Outcome::Postponed);
        match outcome {
            _ if goes_on => return,
            Outcome::Failed { .. } | Outcome::Lost if truth.unsettled.contains(&attempt.position) => {
                assert!(outcome == Outcome::Lost || *attempts > self.policy.delays.len(), "given up early");
                truth.given_up.insert(attempt.position);
            }
            Outcome::Failed { .. } | Outcome::Lost => {}
            _ => drop(truth.given_up.remove(&attempt.position)),
        }
        truth.unsettled.remove(&attempt.position);
    }

    fn visit_parked(&mut self, index: usize) {
        let Some(after) = self.actors[index].parked_after else { return };
        let matches = self.matching(index, after, self.routed).count() as u64;
        let count = match self.random.random_bool(0.3) {
            true => Count::at_least(self.random.random_range(0..=matches)),
            false => Count::exact(matches),
        };
        let actor = &mut self.actors[index];
        if count != Count::exact(0) {
            actor.machine.iter_mut().for_each(|machine| machine.backlog.passed(count, after, self.routed));
            actor.is_watched = true;
        }
        actor.parked_after = self.random.random_bool(0.7).then_some(self.routed);
    }

    fn checkpoint(&mut self) {
        let (mut asked, mut answers) = (Vec::new(), Vec::new());
        self.existing().into_iter().for_each(|index| self.visit_parked(index));
        let (routed, partitions) = (self.routed, Partitions::ALL);
        let is_asked: [bool; SUBSCRIPTIONS] = std::array::from_fn(|index| {
            std::mem::take(&mut self.actors[index].is_watched) || self.ledger.missing.contains(&id(index))
        });
        // Routing goes on meanwhile, so a row can be newer than the checkpoint's position.
        if self.random.random_bool(0.3) {
            self.route();
        }
        for (index, actor) in self.actors.iter_mut().enumerate().filter(|(index, _)| is_asked[*index]) {
            asked.push(id(index));
            let Some(progress) = actor.machine.as_mut().map(Machine::progress) else { continue };
            let had_row = std::mem::replace(&mut actor.has_row, progress.is_some());
            let row = (had_row || actor.has_row).then_some(Row { id: id(index), generation: 0, progress });
            answers.push((id(index), row));
        }
        let Some(checkpoint) = self.ledger.collected(Collection { routed, partitions, asked }, answers) else { return };
        let is_stored = self.random.random_bool(0.8);
        if is_stored {
            self.stored_routed = checkpoint.routed;
            for row in checkpoint.rows.iter() {
                let stored = serde_json::to_string(&row.progress).unwrap();
                self.stored_rows[usize::from(row.id.0[0])] = serde_json::from_str(&stored).unwrap();
            }
        }
        self.ledger.written(checkpoint, is_stored);
        for (truth, row) in self.truth.iter().zip(&self.stored_rows) {
            let Progress { waiting, retries, .. } = Progress::resume(row.clone(), 0, self.stored_routed);
            let retried = retries.iter().filter(|attempt| attempt.kind == Kind::Event).map(|attempt| attempt.position);
            let retried: BTreeSet<_> = retried.collect();
            let tried = truth.unsettled.range(..=waiting.after.unwrap_or(waiting.through));
            let probed = waiting.probed.iter().filter(|position| truth.unsettled.contains(position));
            assert!(
                tried.chain(probed).all(|position| *position <= self.trimmed || retried.contains(position)),
                "a checkpoint forgot an unsettled event"
            );
        }
    }

    fn disturb(&mut self) {
        let existing = self.existing();
        let index = existing[self.random.random_range(0..existing.len())];
        match self.random.random_range(0..200) {
            0..2 => self.crash(),
            2..5 => self.actors[index].machine = None,
            5..17 if self.actors[index].machine.is_none() => self.rebuild(index),
            17..20 => self.publish(600),
            20 => self.trim(),
            21..26 => {
                let callbacks = [Callback::Works, Callback::Flaky, Callback::Picky, Callback::Away];
                self.truth[index].callback = callbacks[self.random.random_range(0..callbacks.len())];
            }
            26..45 => self.publish(5),
            45..75 => self.route(),
            75..100 => self.checkpoint(),
            100..125 => self.now = self.now + Duration::from_millis(self.random.random_range(0..3000)),
            _ => self.work(index),
        }
    }

    /// Once the faults stop, everything has to settle.
    fn calm_down(&mut self) {
        self.crash();
        self.truth.iter_mut().for_each(|truth| truth.callback = Callback::Works);
        let is_settled = |actor: &Actor| actor.parked_after.is_none() && actor.machine.as_ref().unwrap().is_settled();
        for _ in 0..20_000 {
            if self.routed == self.log.len() as u64 && self.actors[..SHORT_LIVED].iter().all(is_settled) {
                return;
            }
            self.route();
            self.checkpoint();
            (0..SUBSCRIPTIONS).for_each(|index| self.work(index));
            self.now = self.now + Duration::from_secs(1);
        }
        panic!("it never settled");
    }
}

fn simulate(seed: u64, met: &mut BTreeSet<&'static str>) {
    println!("seed {seed}");
    let mut world = World {
        random: StdRng::seed_from_u64(seed),
        policy: RetryPolicy { delays: [1, 5, 20].map(Duration::from_secs).into(), pace: Duration::from_secs(2) },
        now: Moment(1_000_000),
        log: Vec::new(),
        trimmed: 0,
        routed: 0,
        actors: Default::default(),
        ledger: Ledger::default(),
        stored_routed: 0,
        stored_rows: Default::default(),
        truth: Default::default(),
        met,
    };
    (0..SUBSCRIPTIONS).filter(|index| *index != REPLAYING).for_each(|index| world.subscribe(index));
    (0..300).for_each(|_| world.disturb());
    world.subscribe(REPLAYING);
    (0..500).for_each(|_| world.disturb());
    world.calm_down();
    for truth in &world.truth[..SHORT_LIVED] {
        assert_eq!(truth.unsettled.range(world.trimmed + 1..).next(), None, "an accepted event was lost");
        let last_loss = truth.given_up.last().max(truth.unsettled.last());
        assert!(last_loss.is_none_or(|last| *last <= truth.gap_reported), "no gap reported a loss");
    }
}

#[test]
fn nothing_is_lost_unreported_or_sent_after_the_end_and_no_cursor_checkpoint_or_count_says_too_much() {
    let mut met = BTreeSet::new();
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(60, |seeds| seeds.parse().unwrap());
    (0..seeds).for_each(|seed| simulate(seed, &mut met));
    let rare = ["a stale event", "a probe of the newest event", "an old replay in an outage", "expired events counted"];
    assert_eq!(met, rare.into_iter().chain(["an exact count", "a lower bound"]).collect());
}
