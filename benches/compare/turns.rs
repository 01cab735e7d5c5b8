//! Compares two loads by running them in turns, so that the machine's drift falls on both alike.

use std::time::Duration;

use rustix::process::Signal;

use crate::load::{Shape, Speed};
use crate::report::{WARM_UP, duration};
use crate::system::{Kind, System};

const TURN: Duration = Duration::from_secs(1);

/// Starts a system for each shape, and compares them.
pub async fn side_by_side(first: (Kind, Shape), second: (Kind, Shape)) -> [Speed; 2] {
    let systems = [System::subscribed(first.0, first.1).await, System::subscribed(second.0, second.1).await];
    shapes_in_turns(duration(), (&systems[0], first.1), (&systems[1], second.1)).await
}

pub async fn shapes_in_turns(time: Duration, first: (&System, Shape), second: (&System, Shape)) -> [Speed; 2] {
    in_turns(
        time,
        (first.0, async |time| first.1.run(first.0, time).await),
        (second.0, async |time| second.1.run(second.0, time).await),
    )
    .await
}

/// Warms each load up, and runs it for `time` in all. The system whose turn it is not is suspended, so that work which
/// it has put off falls into its own next turn.
pub async fn in_turns(
    time: Duration,
    first: (&System, impl AsyncFn(Duration) -> Speed),
    second: (&System, impl AsyncFn(Duration) -> Speed),
) -> [Speed; 2] {
    let round = async |time| [without(second.0, first.1(time)).await, without(first.0, second.1(time)).await];
    round(WARM_UP).await;
    let mut sums = [Speed::default(); 2];
    for _ in 0..time.as_secs() / TURN.as_secs() {
        sums.iter_mut().zip(round(TURN).await).for_each(|(sum, turn)| *sum += turn);
    }
    sums
}

async fn without(other: &System, load: impl Future<Output = Speed>) -> Speed {
    other.signal(Signal::STOP);
    let speed = load.await;
    other.signal(Signal::CONT);
    speed
}
