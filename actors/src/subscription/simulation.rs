//! Machines, checkpoints and retries together, under random faults, panics and restarts.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::machine::Machine;
use super::step::{Found, Order, Outcome, Step};
use crate::model::cursor::Position;
use crate::model::failure::Failure;
use crate::model::progress::{Kind, Progress};
use crate::model::settings::RetryPolicy;
use crate::model::subscription::{Partitions, SubscriptionId};
use crate::model::time::Moment;
use crate::registry::Collection;
use crate::registry::checkpoint::Ledger;
use crate::store::Row;

const SUBSCRIPTIONS: usize = 3;

#[derive(Default)]
struct Actor {
    /// `None` after a panic.
    machine: Option<Machine>,
    pending: Vec<Step>,
    is_watched: bool,
    has_row: bool,
    /// While it is parked, the matches that it has not been told of.
    passed: Option<u64>,
}

/// What is true of one subscription, whatever the router remembers.
#[derive(Default)]
struct Truth {
    lease_end: Moment,
    failure_rate: f64,
    unsettled: BTreeSet<Position>,
    attempts: BTreeMap<Position, usize>,
    given_up: BTreeSet<Position>,
    /// The furthest cursor in a `gap` that was delivered, or tried to the end.
    gap_reported: Position,
}

struct World {
    random: StdRng,
    policy: RetryPolicy,
    now: Moment,
    /// Which subscriptions each event matches.
    log: Vec<[bool; SUBSCRIPTIONS]>,
    routed: Position,
    actors: [Actor; SUBSCRIPTIONS],
    ledger: Ledger,
    stored_routed: Position,
    stored_rows: [Option<Progress>; SUBSCRIPTIONS],
    truth: [Truth; SUBSCRIPTIONS],
}

fn id(index: usize) -> SubscriptionId {
    SubscriptionId([index as u8; 16])
}

impl World {
    fn matching(&self, index: usize, after: Position, through: Position) -> impl Iterator<Item = Position> {
        (after + 1..=through).filter(move |position| self.log[*position as usize - 1][index])
    }

    fn rebuild(&mut self, index: usize) {
        let mut machine = Machine::resume(0, self.stored_rows[index].clone(), self.stored_routed, self.routed);
        (machine.lease_end, machine.reports_gaps) = (self.truth[index].lease_end, true);
        self.actors[index] = Actor { machine: Some(machine), is_watched: true, has_row: true, ..Actor::default() };
    }

    fn crash(&mut self) {
        (self.routed, self.ledger) = (self.stored_routed, Ledger::default());
        (0..SUBSCRIPTIONS).for_each(|index| self.rebuild(index));
    }

    fn publish(&mut self, count: usize) {
        for _ in 0..count {
            let matches = std::array::from_fn(|_| self.random.random_bool(0.6));
            self.log.push(matches);
            (0..SUBSCRIPTIONS)
                .filter(|index| matches[*index])
                .for_each(|index| _ = self.truth[index].unsettled.insert(self.log.len() as u64));
        }
    }

    fn route(&mut self) {
        let through = self.random.random_range(self.routed..=self.log.len() as u64);
        for index in 0..SUBSCRIPTIONS {
            let positions: Vec<_> = self.matching(index, self.routed, through).collect();
            let actor = &mut self.actors[index];
            if let Some(passed) = &mut actor.passed {
                *passed += positions.len() as u64;
                continue;
            }
            actor.is_watched |= !positions.is_empty();
            actor.machine.iter_mut().for_each(|machine| machine.routed(&positions, through));
            // The registry may act on word that is out of date, so any actor can find itself parked.
            actor.passed = self.random.random_bool(0.1).then_some(0);
        }
        self.routed = through;
    }

    /// Starts what the machine wants, and ends some of what is under way.
    fn work(&mut self, index: usize) {
        let Some(mut machine) = self.actors[index].machine.take() else { return };
        for _ in 0..self.random.random_range(1..60) {
            while let Some(step) = machine.step(self.now, &self.policy, |_, _| self.random.random_bool(0.9)) {
                assert!(self.now < self.truth[index].lease_end, "sent after the end");
                if let Step::Send(Order { watermark, .. }) = step {
                    assert!(
                        self.truth[index].unsettled.first().is_none_or(|first| *first > watermark),
                        "a cursor passed an unsettled event"
                    );
                }
                self.actors[index].pending.push(step);
            }
            let actor = &mut self.actors[index];
            if actor.pending.is_empty() {
                break;
            }
            actor.is_watched = true;
            match actor.pending.swap_remove(self.random.random_range(0..actor.pending.len())) {
                Step::Search { after, through, limit } => {
                    let positions: Vec<_> = self.matching(index, after, through).take(limit).collect();
                    let through = positions.last().copied().filter(|_| positions.len() == limit).unwrap_or(through);
                    machine.searched(
                        self.random.random_bool(0.9).then_some(Found { positions, through, trimmed: None }),
                        self.now,
                    );
                }
                Step::Send(order) => self.answer(index, &mut machine, order),
            }
        }
        self.actors[index].machine = Some(machine);
    }

    fn answer(&mut self, index: usize, machine: &mut Machine, Order { attempt, .. }: Order) {
        let truth = &mut self.truth[index];
        let failure = if self.random.random_bool(0.2) { Failure::Timeout } else { Failure::Status(500) };
        let outcome = match self.random.random_range(0..50) {
            0 => Outcome::Postponed,
            1 => Outcome::Declined,
            _ if self.random.random_bool(truth.failure_rate) => Outcome::Failed { failure, retry_after: None },
            _ => Outcome::Delivered,
        };
        let goes_on = machine.finish(attempt, outcome, self.now, self.random.random(), &self.policy);
        if attempt.kind == Kind::Gap {
            truth.gap_reported = truth.gap_reported.max(if goes_on { 0 } else { attempt.position });
            return;
        }
        assert!(
            self.log[attempt.position as usize - 1][index],
            "an event went to a subscription that it does not match"
        );
        let attempts = truth.attempts.entry(attempt.position).or_default();
        *attempts += usize::from(outcome != Outcome::Postponed);
        match outcome {
            _ if goes_on => return,
            Outcome::Failed { .. } if truth.unsettled.contains(&attempt.position) => {
                assert!(*attempts > self.policy.delays.len(), "given up early");
                truth.given_up.insert(attempt.position);
            }
            Outcome::Failed { .. } => {}
            _ => drop(truth.given_up.remove(&attempt.position)),
        }
        truth.unsettled.remove(&attempt.position);
    }

    fn checkpoint(&mut self) {
        let (mut asked, mut answers) = (Vec::new(), Vec::new());
        for (index, actor) in self.actors.iter_mut().enumerate() {
            if let Some(count @ 1..) = actor.passed {
                let estimate = self.random.random_range(0..2 * count);
                actor.machine.iter_mut().for_each(|machine| machine.passed(estimate, self.routed));
                actor.is_watched = true;
            }
            actor.passed = actor.passed.filter(|_| self.random.random_bool(0.7)).map(|_| 0);
            if std::mem::take(&mut actor.is_watched) || self.ledger.missing.contains(&id(index)) {
                asked.push(id(index));
                let Some(progress) = actor.machine.as_mut().map(Machine::progress) else { continue };
                let had_row = std::mem::replace(&mut actor.has_row, progress.is_some());
                answers.push((
                    id(index),
                    (had_row || actor.has_row).then_some(Row { id: id(index), generation: 0, progress }),
                ));
            }
        }
        let Some(checkpoint) =
            self.ledger.collected(Collection { routed: self.routed, partitions: Partitions::ALL, asked }, answers)
        else {
            return;
        };
        let is_stored = self.random.random_bool(0.8);
        if is_stored {
            self.stored_routed = checkpoint.routed;
            checkpoint.rows.iter().for_each(|row| self.stored_rows[usize::from(row.id.0[0])] = row.progress.clone());
        }
        self.ledger.written(checkpoint, is_stored);
        for (truth, row) in self.truth.iter().zip(&self.stored_rows) {
            let row = row.clone().unwrap_or_default();
            let retried: BTreeSet<_> = row
                .retries
                .iter()
                .filter(|attempt| attempt.kind == Kind::Event)
                .map(|attempt| attempt.position)
                .collect();
            let settled_up_to = row.waiting_from.unwrap_or(self.stored_routed);
            assert!(
                truth.unsettled.range(..=settled_up_to).all(|position| retried.contains(position)),
                "a checkpoint forgot an unsettled event"
            );
        }
    }
}

fn simulate(seed: u64) {
    let policy = RetryPolicy { delays: [1, 5, 20].map(Duration::from_secs).into(), pace: Duration::from_secs(2) };
    let truth =
        [Moment::NEVER, Moment::NEVER, Moment(1_100_000)].map(|lease_end| Truth { lease_end, ..Truth::default() });
    let (actors, ledger, stored_rows) = Default::default();
    let random = StdRng::seed_from_u64(seed);
    let mut world = World {
        random,
        policy,
        now: Moment(1_000_000),
        log: Vec::new(),
        routed: 0,
        actors,
        ledger,
        stored_routed: 0,
        stored_rows,
        truth,
    };
    world.crash();
    for _ in 0..600 {
        let index = world.random.random_range(0..SUBSCRIPTIONS);
        match world.random.random_range(0..100) {
            0 => world.crash(),
            1..3 => world.actors[index].machine = None,
            3..9 if world.actors[index].machine.is_none() => world.rebuild(index),
            9 => world.publish(600),
            10..14 => world.truth[index].failure_rate = [0.0, 0.3, 1.0][world.random.random_range(0..3)],
            14..25 => world.publish(5),
            25..40 => world.route(),
            40..55 => world.checkpoint(),
            55..70 => world.now = world.now + Duration::from_millis(world.random.random_range(0..3000)),
            _ => world.work(index),
        }
    }

    // Once the faults stop, everything has to settle.
    world.crash();
    world.truth.iter_mut().for_each(|truth| truth.failure_rate = 0.0);
    let is_done = |world: &World| {
        world.routed == world.log.len() as u64
            && world.actors[..2]
                .iter()
                .all(|actor| actor.passed.is_none() && actor.machine.as_ref().is_some_and(Machine::is_settled))
    };
    for _ in 0..20_000 {
        if is_done(&world) {
            break;
        }
        world.route();
        world.checkpoint();
        (0..SUBSCRIPTIONS).for_each(|index| world.work(index));
        world.now = world.now + Duration::from_secs(1);
    }
    for truth in &world.truth[..2] {
        assert_eq!(truth.unsettled, BTreeSet::new(), "seed {seed}: accepted events were lost");
        assert!(
            truth.given_up.last().is_none_or(|last| *last <= truth.gap_reported),
            "seed {seed}: no gap reported a loss"
        );
    }
}

#[test]
fn nothing_is_lost_nothing_is_sent_after_the_end_and_no_cursor_or_checkpoint_passes_an_unsettled_event() {
    (0..60).for_each(simulate);
}
