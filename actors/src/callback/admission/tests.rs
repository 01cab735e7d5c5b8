//! The queues on a simulated clock, and their driver on real threads.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::Class::*;
use super::queues::TICK_MS;
use super::*;

struct Bench {
    queues: Queues<&'static str>,
    now: u64,
}

impl Bench {
    fn new(sockets: usize) -> Self {
        Self { queues: Queues::new(sockets, 1), now: 0 }
    }

    fn enter(&mut self, class: Class, name: &'static str, count: usize) -> Vec<Ticket> {
        (0..count).map(|_| self.queues.enter(class, name)).collect()
    }

    fn admit(&mut self) -> Vec<&'static str> {
        std::iter::from_fn(|| self.queues.admit(self.now)).collect()
    }

    /// Lets time pass for as long as that admits anybody.
    fn run(&mut self) -> Vec<&'static str> {
        let mut admitted = self.admit();
        while let Some(deadline) = self.queues.deadline_ms() {
            assert!(deadline > self.now, "the timer would spin");
            self.now = deadline;
            admitted.extend(self.admit());
        }
        admitted
    }
}

#[test]
fn however_many_hang_each_better_class_still_finds_sockets() {
    let mut bench = Bench::new(1600);
    for (class, sockets) in [(Silent, 200), (Failing, 100), (Busy, 600), (Untried, 300), (Healthy, 400)] {
        bench.enter(class, "", 2000);
        assert_eq!(bench.run().len(), sockets, "{class:?}");
    }
}

#[test]
fn a_better_class_may_use_idle_sockets_and_gives_them_back_as_its_attempts_end() {
    let mut bench = Bench::new(16);
    let busy = bench.enter(Busy, "busy", 9);
    assert_eq!(bench.run().len(), 9);
    bench.enter(Busy, "busy", 9);
    bench.enter(Silent, "silent", 9);
    assert_eq!(bench.run(), [""; 0]);
    busy.into_iter().take(3).for_each(|ticket| bench.queues.leave(ticket));
    assert_eq!(bench.run(), ["silent", "silent", "busy"]);
}

#[test]
fn only_attempts_that_outlast_their_tick_are_spread_out() {
    let mut bench = Bench::new(100_000);
    for _ in 0..1000 {
        let ticket = bench.queues.enter(Failing, "quick");
        assert_eq!(bench.admit(), ["quick"]);
        bench.queues.leave(ticket);
    }
    bench.enter(Failing, "slow", 1000);
    assert_eq!((bench.run().len(), bench.now), (1000, 1000 - TICK_MS));
}

#[test]
fn a_late_connection_passes_a_crowd_and_the_crowd_still_gets_through() {
    let mut bench = Bench::new(16);
    bench.enter(Dial, "crowd", 1000);
    assert_eq!(bench.admit().len(), 4);
    bench.enter(Dial, "late", 1);
    let admitted = bench.run();
    assert_eq!((&admitted[..2], admitted.len()), (&["crowd", "late"][..], 997));
}

#[test]
fn while_new_connections_wait_only_healthy_callbacks_get_more_than_one_attempt() {
    let mut bench = Bench::new(4096);
    let dials = bench.enter(Dial, "dial", 100);
    bench.admit();
    bench.enter(Untried, "untried", 3);
    bench.enter(Healthy, "healthy", 2);
    assert_eq!(bench.admit(), ["untried", "healthy", "healthy"]);
    dials.into_iter().for_each(|ticket| bench.queues.leave(ticket));
    assert_eq!(bench.admit(), ["untried"; 2]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn on_several_threads_everybody_is_admitted_and_no_share_is_exceeded_or_leaked() {
    let admission = Admission::new(16, 1);
    let timer = admission.clone();
    tokio::spawn(async move { timer.keep_time().await });
    let held = Arc::new([0, 0].map(AtomicUsize::new));
    let tasks = (0..200).map(|task| {
        let (admission, held) = (admission.clone(), held.clone());
        tokio::spawn(async move {
            for round in 0..20 {
                let class = [Silent, Failing, Busy, Untried, Healthy][(task + round) % 5];
                let _given_up = admission.request(class).now_or_never();
                let mut permit = admission.request(class);
                (&mut permit).await;
                let limits = [(&held[0], 16), (&held[1], 2)];
                let limits = &limits[..if class == Silent { 2 } else { 1 }];
                limits.iter().for_each(|(held, most)| assert!(held.fetch_add(1, SeqCst) < *most));
                tokio::task::yield_now().await;
                limits.iter().for_each(|(held, _)| _ = held.fetch_sub(1, SeqCst));
            }
        })
    });
    let patience = Duration::from_secs(60);
    tokio::time::timeout(patience, join_all(tasks)).await.unwrap().into_iter().for_each(Result::unwrap);

    // Nobody leaves now, so it takes the timer to get these past their pace.
    let classes = [(Healthy, 16), (Dial, 100)];
    let mut permits: Vec<_> = classes
        .into_iter()
        .flat_map(|(class, count)| vec![class; count])
        .map(|class| admission.request(class))
        .collect();
    tokio::time::timeout(patience, join_all(&mut permits)).await.unwrap();
    assert_eq!(admission.request(Healthy).now_or_never(), None);
}
