//! The state machine on a simulated clock.

use std::time::Duration;

use super::machine::Machine;
use super::step::{Found, Order, Outcome, Search, Step};
use crate::callback::Class;
use crate::model::count::Count;
use crate::model::cursor::Position;
use crate::model::failure::Failure;
use crate::model::progress::{Attempt, Kind, Progress, Waiting};
use crate::model::settings::RetryPolicy;
use crate::model::time::Moment;

const SECOND: Duration = Duration::from_secs(1);
const FAILED: Outcome = Outcome::Failed { failure: Failure::Status(500), retry_after: None };
const AWAY: Outcome = Outcome::Failed { failure: Failure::Status(503), retry_after: None };

struct Bench {
    machine: Machine,
    policy: RetryPolicy,
    now: Moment,
    head: Position,
    jitter: f64,
    sockets: usize,
    /// How long each answer takes in `run`.
    latency: Duration,
    flying: Vec<Order>,
    classes: Vec<Class>,
    deadline: Moment,
    trimmed: Position,
    expired: Count,
}

impl Bench {
    fn new() -> Self {
        let delays = [5, 30, 120, 600, 2400, 3600, 7200, 14400].map(Duration::from_secs).into();
        let mut bench = Self {
            machine: Machine::default(),
            policy: RetryPolicy { delays, pace: 10 * SECOND },
            now: Moment(1_000_000_000),
            head: 0,
            jitter: 0.0,
            sockets: usize::MAX,
            latency: Duration::ZERO,
            flying: Vec::new(),
            classes: Vec::new(),
            deadline: Moment::NEVER,
            trimmed: 0,
            expired: Count::exact(0),
        };
        bench.restart();
        bench
    }

    fn restart(&mut self) {
        let stored = serde_json::to_string(&self.machine.progress()).unwrap();
        let progress = Progress::resume(serde_json::from_str(&stored).unwrap(), 0, self.head);
        self.machine = Machine::resume(progress, self.head);
        self.machine.lease_end = Moment::NEVER;
        self.machine.reports_gaps = true;
    }

    fn publish(&mut self, count: u64) {
        let positions: Vec<_> = (self.head + 1..=self.head + count).collect();
        self.head += count;
        self.machine.backlog.routed(&positions, self.head);
    }

    /// The attempts that start now.
    fn start(&mut self) -> Vec<Order> {
        let mut orders = Vec::new();
        self.classes.clear();
        self.deadline = loop {
            match self.machine.next(self.now, &self.policy) {
                Step::Attempt(_) if self.flying.len() >= self.sockets => break Moment::NEVER,
                Step::Attempt(class) => {
                    orders.push(self.machine.start(self.now, &self.policy).unwrap());
                    self.flying.extend(orders.last());
                    self.classes.push(class);
                }
                Step::FindOldest(Search { after, through }, limit) => {
                    let first = after.max(self.trimmed);
                    let through = through.min(first + limit as u64);
                    let trimmed = (self.trimmed > after).then_some(self.trimmed);
                    let found = Found { positions: (first + 1..=through).collect(), through, trimmed };
                    self.machine.found_oldest(Some(found), self.now);
                }
                Step::FindNewest(search) => self.machine.found_newest(search, Some(search.through), search.through - 1),
                Step::CountExpired(count) => self.expired = self.expired + count,
                Step::Wait(deadline) => break deadline,
            }
        };
        orders
    }

    fn finish(&mut self, order: Order, outcome: Outcome) -> bool {
        self.flying.retain(|flying| *flying != order);
        self.machine.finish(order.attempt, outcome, self.now, self.jitter, &self.policy)
    }

    /// Lets time pass, and returns the second of each attempt.
    fn run(&mut self, duration: Duration, answer: impl Fn(Order) -> Outcome) -> Vec<(u64, Attempt)> {
        let (began, mut sent) = (self.now, Vec::new());
        while self.now <= began + duration {
            self.start();
            if self.flying.is_empty() {
                assert!(self.deadline > self.now, "the actor would spin");
                self.now = self.deadline.min(began + duration);
                if self.deadline > self.now {
                    break;
                }
                continue;
            }
            let second = self.now.since(began).as_secs();
            self.now = self.now + self.latency;
            for order in self.flying.clone() {
                sent.push((second, order.attempt));
                self.finish(order, answer(order));
                if !self.latency.is_zero() {
                    self.start();
                }
            }
        }
        sent
    }

    fn waiting(&self) -> Count {
        self.machine.report(0, self.now).waiting.deliverable()
    }
}

/// A callback that takes the events in `good`, and refuses all others for their payload.
fn only(good: std::ops::RangeInclusive<Position>) -> impl Fn(Order) -> Outcome {
    move |order| if good.contains(&order.attempt.position) { Outcome::Delivered } else { FAILED }
}

/// The seconds in which the events in `range` were sent.
fn seconds_of(sent: &[(u64, Attempt)], range: std::ops::RangeInclusive<Position>) -> Vec<u64> {
    events(sent).into_iter().filter(|(_, position)| range.contains(position)).map(|(second, _)| second).collect()
}

fn events(sent: &[(u64, Attempt)]) -> Vec<(u64, Position)> {
    sent.iter()
        .filter(|(_, attempt)| attempt.kind == Kind::Event)
        .map(|(second, attempt)| (*second, attempt.position))
        .collect()
}

#[test]
fn a_failing_event_gets_nine_attempts_over_eight_hours_and_then_a_gap() {
    let mut bench = Bench::new();
    bench.publish(1);
    let sent =
        bench.run(100_000 * SECOND, |order| if order.attempt.kind == Kind::Gap { Outcome::Delivered } else { FAILED });
    assert_eq!(events(&sent), [0, 5, 35, 155, 755, 3155, 6755, 13955, 28355].map(|second| (second, 1)));
    assert_eq!(sent[9..], [(28355, Attempt::first(Kind::Gap, 1))]);
    assert!(bench.machine.is_settled());
}

#[test]
fn a_gap_that_is_given_up_causes_no_other() {
    let mut bench = Bench::new();
    bench.publish(1);
    assert_eq!(bench.run(200_000 * SECOND, |_| FAILED).len(), 18);
    assert!(bench.machine.is_settled());
}

#[test]
fn a_gap_waits_for_the_watermark_and_covers_every_loss_behind_it() {
    let mut bench = Bench::new();
    bench.publish(4);
    let sent =
        bench.run(60 * SECOND, |order| match (order.attempt.kind, order.attempt.position, order.attempt.failures) {
            (Kind::Event, 1, 0) => FAILED,
            (Kind::Event, 2 | 3, _) => Outcome::Lost,
            (Kind::Event, 4, _) => Outcome::Declined,
            _ => Outcome::Delivered,
        });
    assert_eq!(sent[5..], [(5, Attempt::first(Kind::Gap, 4))]);
}

#[test]
fn jitter_adds_at_most_a_tenth() {
    let mut bench = Bench { jitter: 1.0, ..Bench::new() };
    bench.publish(1);
    assert_eq!(events(&bench.run(60 * SECOND, |_| FAILED)), [(0, 1), (5, 1), (38, 1)]);
}

#[test]
fn retry_after_lengthens_the_wait_to_at_most_an_hour() {
    for (asked, waited) in [(1, 5), (90, 90), (9_999_999_999, 3600), (u64::MAX, 3600)] {
        let mut bench = Bench::new();
        bench.publish(1);
        let busy = Outcome::Failed { failure: Failure::Status(429), retry_after: Some(Duration::from_secs(asked)) };
        assert_eq!(events(&bench.run(4000 * SECOND, |_| busy))[1], (waited, 1));
    }
}

#[test]
fn a_failing_event_holds_back_the_cursor_but_no_later_event() {
    let mut bench = Bench::new();
    bench.publish(1000);
    let sent = bench.run(SECOND, |order| if order.attempt.position == 7 { FAILED } else { Outcome::Delivered });
    assert_eq!(events(&sent), (1..=1000).map(|position| (0, position)).collect::<Vec<_>>());
    assert_eq!(bench.machine.watermark(), 6);
}

#[test]
fn a_retry_that_hangs_leaves_room_for_new_events() {
    let mut bench = Bench::new();
    bench.publish(1);
    bench.run(SECOND, |_| Outcome::Failed { failure: Failure::Timeout, retry_after: None });
    bench.now = bench.now + 5 * SECOND;
    assert_eq!(bench.start().len(), 1);
    bench.publish(2);
    assert_eq!(bench.start().iter().map(|order| order.attempt.position).collect::<Vec<_>>(), [2]);
    assert_eq!(bench.classes, [Class::Silent]);
}

#[test]
fn with_one_socket_events_follow_one_another_in_the_class_of_that_time() {
    let mut bench = Bench { sockets: 1, ..Bench::new() };
    bench.publish(3);
    for expected in [(1, Class::Untried), (2, Class::Healthy), (3, Class::Healthy)] {
        let [order] = bench.start()[..] else { panic!("one attempt at a time") };
        assert_eq!((order.attempt.position, bench.classes[0]), expected);
        bench.finish(order, Outcome::Delivered);
    }
}

#[test]
fn only_a_fresh_answer_vouches_for_a_further_attempt() {
    for (pause, expected) in [(SECOND / 10, Class::Busy), (SECOND, Class::Silent)] {
        let mut bench = Bench::new();
        bench.publish(1);
        bench.run(pause, |_| Outcome::Delivered);
        bench.publish(2);
        bench.start();
        assert_eq!(bench.classes, [Class::Healthy, expected]);
    }
}

#[test]
fn a_few_failures_leave_a_callback_among_the_healthy_and_ten_do_not() {
    for (failures, expected) in [(9, Class::Healthy), (10, Class::Failing)] {
        let mut bench = Bench::new();
        bench.publish(failures);
        bench.run(SECOND, |_| FAILED);
        bench.publish(1);
        bench.start();
        assert_eq!(bench.classes, [expected]);
    }
}

#[test]
fn a_burst_makes_a_subscription_stuck_only_while_its_callback_is_silent() {
    let mut bench = Bench::new();
    bench.publish(5000);
    let flying = bench.start();
    assert!(!bench.machine.is_stuck(bench.now));
    bench.now = bench.now + SECOND;
    assert!(bench.machine.is_stuck(bench.now));
    bench.finish(flying[0], Outcome::Delivered);
    assert!(!bench.machine.is_stuck(bench.now));
}

#[test]
fn events_that_were_only_counted_all_arrive_and_a_low_count_is_no_loss() {
    for count in [Count::at_least(0), Count::at_least(300), Count::exact(500)] {
        let mut bench = Bench::new();
        bench.publish(1);
        bench.machine.backlog.passed(count, 1, 501);
        assert_eq!((bench.machine.watermark(), bench.waiting()), (0, count + Count::exact(1)));
        let sent = events(&bench.run(SECOND, |_| Outcome::Delivered));
        assert_eq!(sent, (1..=501).map(|position| (0, position)).collect::<Vec<_>>());
        assert_eq!([bench.expired, bench.waiting()], [Count::exact(0); 2]);
    }
}

#[test]
fn events_that_leave_retention_are_counted_also_through_a_restart() {
    let mut bench = Bench::new();
    bench.publish(1000);
    bench.restart();
    bench.trimmed = 600;
    bench.run(SECOND, |_| AWAY);
    assert_eq!(bench.waiting(), Count::at_least(0));
    bench.restart();
    let sent = events(&bench.run(SECOND, |_| Outcome::Delivered));
    assert_eq!((sent.len(), bench.expired), (400, Count::exact(600)));
}

#[test]
fn the_window_grows_with_use_and_falls_to_one_on_a_timeout() {
    let mut bench = Bench::new();
    bench.publish(10_000);
    let mut flying = bench.start();
    assert_eq!(flying.len(), 4);
    for _ in 0..200 {
        bench.finish(flying.remove(0), Outcome::Delivered);
        flying.extend(bench.start());
    }
    assert_eq!(flying.len(), 64);
    for order in flying {
        bench.finish(order, Outcome::Failed { failure: Failure::Timeout, retry_after: None });
    }
    assert_eq!(bench.start().len(), 1);
}

#[test]
fn a_callback_that_is_down_gets_its_newest_and_an_old_event_in_each_pace_until_one_success() {
    let mut bench = Bench::new();
    bench.publish(5000);
    let sent = events(&bench.run(25 * SECOND, |_| AWAY));
    assert_eq!(sent[100..], [(10, 5000), (10, 1), (20, 4999), (20, 2)]);
    bench.publish(1);
    assert_eq!(events(&bench.run(10 * SECOND, |_| AWAY)), [(5, 5001), (5, 3)]);
    assert_eq!((bench.machine.report(0, bench.now).retrying, bench.waiting()), (100, Count::exact(4901)));

    let sent = events(&bench.run(6 * SECOND, |_| Outcome::Delivered));
    assert_eq!((sent.len(), sent[0].0, sent[5000].0), (5001, 5, 5));
    assert_eq!(bench.machine.watermark(), 5001);
}

#[test]
fn an_event_that_a_probe_delivered_is_not_sent_again_after_a_restart() {
    let mut bench = Bench::new();
    bench.publish(5000);
    bench.run(SECOND, |_| AWAY);
    bench.now = bench.now + 10 * SECOND;
    for order in bench.start() {
        bench.finish(order, Outcome::Delivered);
    }
    bench.restart();
    assert_eq!(bench.waiting(), Count::exact(4899));
    assert_eq!(seconds_of(&bench.run(SECOND, |_| Outcome::Delivered), 4999..=5000), [0]);
    assert!(bench.machine.is_settled());
}

#[test]
fn refused_payloads_hold_up_no_later_event() {
    for (refused, latency, latest) in [(200, 0, 0), (2000, 0, 0), (2000, 100, 3), (2000, 1000, 12)] {
        let mut bench = Bench { latency: Duration::from_millis(latency), ..Bench::new() };
        bench.publish(refused + 1);
        let good = refused + 1..=refused + 1;
        assert_eq!(seconds_of(&bench.run(100 * SECOND, only(good.clone())), good), [latest], "{refused}, {latency} ms");
    }
}

#[test]
fn retries_of_refused_payloads_do_not_make_a_callback_down() {
    let mut bench = Bench::new();
    bench.publish(2000);
    bench.run(1000 * SECOND, |_| FAILED);
    assert!(!bench.machine.report(0, bench.now).is_down);
    bench.publish(10);
    assert_eq!(seconds_of(&bench.run(SECOND, only(2001..=2010)), 2001..=2010), [0; 10]);
}

#[test]
fn a_callback_that_seems_down_for_its_refusals_gets_the_next_good_events_within_a_pace() {
    let mut bench = Bench::new();
    for _ in 0..30 {
        bench.publish(200);
        bench.run(SECOND, |_| FAILED);
    }
    assert!(bench.machine.report(0, bench.now).is_down);
    bench.publish(10);
    let seconds = seconds_of(&bench.run(10 * SECOND, only(6001..=6010)), 6001..=6010);
    assert_eq!(seconds.len(), 10);
}

#[test]
fn an_earlier_refusal_does_not_shorten_the_while_for_later_ones() {
    let mut bench = Bench::new();
    bench.publish(1);
    bench.run(100 * SECOND, |_| FAILED);
    bench.publish(4005);
    assert_eq!(seconds_of(&bench.run(SECOND, only(2002..=2006)), 2002..=2006), [0; 5]);
}

#[test]
fn a_flood_of_refusals_leaves_a_bounded_number_of_retries() {
    let mut bench = Bench::new();
    bench.publish(50_000);
    let sent = bench.run(10 * SECOND, only(50_000..=50_000));
    assert_eq!(seconds_of(&sent, 50_000..=50_000), [10]);
    assert!((10_000..10_064).contains(&sent.iter().filter(|(second, _)| *second < 10).count()));
}

#[test]
fn a_probe_goes_on_past_refusals_but_only_so_far() {
    let mut bench = Bench::new();
    bench.publish(1000);
    bench.run(5 * SECOND, |_| AWAY);
    let sent = bench.run(10 * SECOND, |_| FAILED);
    assert_eq!((sent.len(), bench.machine.report(0, bench.now).retrying), (34, 100));
    // Good events between bad ones.
    bench.publish(21);
    assert_eq!(seconds_of(&bench.run(10 * SECOND, only(1011..=1011)), 1011..=1011), [5]);
}

#[test]
fn an_event_that_met_an_outage_arrives_soon_after_it_though_refused_retries_are_overdue() {
    for outage in [AWAY, FAILED] {
        let mut bench = Bench::new();
        bench.publish(2000);
        bench.run(SECOND, |_| FAILED);
        bench.run(10 * SECOND, |_| AWAY);
        assert!(bench.machine.report(0, bench.now).is_down);
        bench.publish(1);
        assert!(!seconds_of(&bench.run(20 * SECOND, |_| outage), 2001..=2001).is_empty());
        assert_eq!(seconds_of(&bench.run(10 * SECOND, only(2001..=2001)), 2001..=2001).len(), 1);
    }
}

#[test]
fn events_go_stale_only_once_the_callback_was_seen_to_be_down_for_as_long_as_retries_take() {
    let mut bench = Bench::new();
    let never_stale = |order: Order| {
        assert_eq!(order.stale_before, Moment(0));
        AWAY
    };
    bench.publish(5000);
    bench.run(14_000 * SECOND, never_stale);
    // The time in which the router is stopped does not count.
    bench.restart();
    bench.now = bench.now + 100_000 * SECOND;
    bench.run(14_355 * SECOND, never_stale);
    bench.run(10 * SECOND, |_| AWAY);

    let stale = |order: Order| if order.stale_before > Moment(0) { Outcome::Lost } else { AWAY };
    assert!(bench.waiting().value > 3000);
    bench.run(20 * SECOND, stale);
    assert_eq!(bench.waiting(), Count::exact(0));
}

#[test]
fn a_success_after_ten_failures_brings_each_retry_forward_once_and_for_free() {
    let mut bench = Bench::new();
    let only_new = |order: Order| if order.attempt.position > 10 { Outcome::Delivered } else { FAILED };
    bench.publish(10);
    bench.run(SECOND, only_new);
    bench.publish(1);
    assert_eq!(bench.run(SECOND, only_new).len(), 11);
    bench.publish(1);
    assert_eq!(bench.run(SECOND, only_new).len(), 1);
    let rest = events(&bench.run(100_000 * SECOND, only_new));
    assert_eq!((rest.len(), rest[0].0), (80, 2));
}

#[test]
fn nothing_is_sent_once_the_lease_is_over() {
    let mut bench = Bench::new();
    bench.machine.lease_end = bench.now + 35 * SECOND;
    bench.publish(1);
    assert_eq!(events(&bench.run(1000 * SECOND, |_| FAILED)), [(0, 1), (5, 1)]);
}

#[test]
fn retries_keep_their_count_and_time_through_a_restart() {
    let mut bench = Bench::new();
    bench.publish(1);
    bench.run(10 * SECOND, |_| FAILED);
    bench.restart();
    let sent = events(&bench.run(100_000 * SECOND, |_| FAILED));
    assert_eq!((sent.len(), sent[0].0), (7, 25));
}

#[test]
fn a_clock_step_causes_only_what_the_new_time_implies() {
    let mut bench = Bench::new();
    bench.publish(1);
    bench.run(SECOND, |_| FAILED);
    bench.now = bench.now + 100_000 * SECOND;
    assert_eq!(events(&bench.run(40 * SECOND, |_| FAILED)), [(0, 1), (30, 1)]);

    bench.publish(200);
    bench.run(SECOND, |_| AWAY);
    bench.machine.back_off(bench.now, SECOND);
    bench.now = Moment(0);
    assert_eq!(seconds_of(&bench.run(25 * SECOND, |_| AWAY), 0..=bench.head), [10, 10, 20, 20]);
}

#[test]
fn a_million_waiting_events_are_a_position_and_a_count() {
    let mut bench = Bench::new();
    bench.publish(1_000_000);
    let waiting = Waiting { after: Some(0), through: 1_000_000, count: Count::exact(1_000_000), ..Waiting::default() };
    assert_eq!(bench.machine.progress(), Some(Progress { waiting, ..Progress::default() }));
    assert!(format!("{:?}", bench.machine).len() < 4000, "it holds few positions");
}
