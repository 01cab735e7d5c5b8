//! The state machine on a simulated clock.

use super::*;

const SECOND: Duration = Duration::from_secs(1);
const FAILED: Outcome = Outcome::Failed { failure: Failure::Status(500), retry_after: None };

struct Bench {
    machine: Machine,
    policy: RetryPolicy,
    now: Moment,
    head: Position,
    jitter: f64,
    sockets: usize,
    expired: u64,
}

impl Bench {
    fn new() -> Self {
        let delays = [5, 30, 120, 600, 2400, 3600, 7200, 14400].map(Duration::from_secs).into();
        let machine = Machine { lease_end: Moment::NEVER, reports_gaps: true, ..Machine::resume(0, None, 0, 0) };
        Self {
            machine,
            policy: RetryPolicy { delays, pace: 10 * SECOND },
            now: Moment(1_000_000_000),
            head: 0,
            jitter: 0.0,
            sockets: usize::MAX,
            expired: 0,
        }
    }

    fn publish(&mut self, count: u64) {
        let positions: Vec<_> = (self.head + 1..=self.head + count).collect();
        self.head += count;
        self.machine.routed(&positions, self.head);
    }

    /// The attempts that start now.
    fn start(&mut self) -> Vec<Order> {
        let mut orders = Vec::new();
        while let Some(step) = self.machine.step(self.now, &self.policy, |_, held| held < self.sockets) {
            match step {
                Step::Send(order) => orders.push(order),
                Step::Search { after, through, limit } => {
                    let through = through.min(after + limit as u64);
                    self.expired += self.machine.searched(
                        Some(Found { positions: (after + 1..=through).collect(), through, trimmed: None }),
                        self.now,
                    );
                }
            }
        }
        orders
    }

    fn finish(&mut self, order: Order, outcome: Outcome) -> bool {
        self.machine.finish(order.attempt, outcome, self.now, self.jitter, &self.policy)
    }

    /// Lets time pass with a callback that answers at once, and returns the second of each attempt.
    fn run(&mut self, duration: Duration, answer: impl Fn(Order) -> Outcome) -> Vec<(u64, Attempt)> {
        let (began, mut sent) = (self.now, Vec::new());
        loop {
            let orders = self.start();
            for order in &orders {
                sent.push((self.now.since(began).as_secs(), order.attempt));
                self.finish(*order, answer(*order));
            }
            if orders.is_empty() {
                let deadline = self.machine.deadline(self.now, &self.policy);
                assert!(deadline > self.now, "the actor would spin");
                self.now = deadline.min(began + duration);
                if deadline > self.now {
                    return sent;
                }
            }
        }
    }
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
    assert_eq!(
        bench.start().iter().map(|order| (order.attempt.position, order.standing)).collect::<Vec<_>>(),
        [(2, Standing::Doubtful)]
    );
}

#[test]
fn without_a_spare_socket_events_follow_one_another_at_the_standing_of_that_time() {
    let mut bench = Bench { sockets: 1, ..Bench::new() };
    bench.publish(3);
    for expected in [(1, Standing::Unknown), (2, Standing::Proven), (3, Standing::Proven)] {
        let [order] = bench.start()[..] else { panic!("one attempt at a time") };
        assert_eq!((order.attempt.position, order.standing), expected);
        bench.finish(order, Outcome::Delivered);
    }
}

#[test]
fn an_event_that_finds_no_spare_socket_asks_again_at_doubling_waits() {
    let mut bench = Bench { sockets: 1, ..Bench::new() };
    bench.publish(2);
    let began = bench.now;
    assert_eq!(bench.start().len(), 1);
    for millis in [10, 20, 40, 80] {
        bench.now = bench.machine.deadline(bench.now, &bench.policy);
        assert_eq!((bench.now.since(began).as_millis(), bench.start().len()), (millis, 0));
    }
    bench.sockets = 2;
    assert_eq!(bench.start().len(), 1);
}

#[test]
fn only_a_fresh_answer_vouches_for_a_further_attempt() {
    for (pause, expected) in [(SECOND / 10, Standing::Proven), (SECOND, Standing::Doubtful)] {
        let mut bench = Bench::new();
        bench.publish(1);
        bench.run(pause, |_| Outcome::Delivered);
        bench.publish(2);
        assert_eq!(bench.start().iter().map(|order| order.standing).collect::<Vec<_>>(), [Standing::Proven, expected]);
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
fn events_that_were_only_counted_all_arrive_and_a_wrong_count_is_no_loss() {
    for count in [0, 500, 900] {
        let mut bench = Bench::new();
        bench.publish(1);
        bench.machine.passed(count, 501);
        assert_eq!(bench.machine.watermark(), 0);
        let sent = events(&bench.run(SECOND, |_| Outcome::Delivered));
        assert_eq!(sent, (1..=501).map(|position| (0, position)).collect::<Vec<_>>());
        assert_eq!((bench.expired, bench.machine.report(0).waiting), (0, 0));
    }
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
fn a_callback_that_is_down_is_paced_until_one_success() {
    let mut bench = Bench::new();
    bench.publish(5000);
    let sent = events(&bench.run(45 * SECOND, |_| FAILED));
    assert_eq!(sent[100..], [(10, 1), (20, 101), (30, 2), (40, 102)]);

    let sent = events(&bench.run(6 * SECOND, |_| Outcome::Delivered));
    assert_eq!((sent.len(), sent[0].0, sent[4999].0), (5000, 5, 5));
    assert_eq!(bench.machine.watermark(), 5000);
}

#[test]
fn only_events_that_wait_for_a_callback_that_is_down_go_stale() {
    let mut bench = Bench::new();
    bench.publish(200);
    bench.run(15 * SECOND, |order| {
        assert_eq!(order.stale_before, Moment(0));
        FAILED
    });
    bench.now = bench.now + 5 * SECOND;
    for position in 101..=200 {
        let [order] = bench.start()[..] else { panic!("one attempt at a time") };
        assert_eq!((order.attempt.position, order.stale_before), (position, bench.now - 28355 * SECOND));
        bench.finish(order, Outcome::Lost);
    }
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
    bench.machine = Machine { lease_end: Moment::NEVER, ..Machine::resume(0, bench.machine.progress(), 1, 1) };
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
    bench.run(SECOND, |_| FAILED);
    bench.machine.rest(bench.now, SECOND);
    bench.now = Moment(0);
    assert_eq!(
        events(&bench.run(25 * SECOND, |_| FAILED)).iter().map(|(second, _)| *second).collect::<Vec<_>>(),
        [10, 20]
    );
}

#[test]
fn a_million_waiting_events_are_a_position_and_a_count() {
    let mut bench = Bench::new();
    bench.publish(1_000_000);
    assert!(bench.machine.queue.capacity() <= QUEUE);
    assert_eq!(
        bench.machine.progress(),
        Some(Progress { waiting_from: Some(0), waiting: 1_000_000, ..Progress::default() })
    );
}
