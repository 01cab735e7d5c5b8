//! Prints figures beside their goals, and keeps the two that others are compared with.

use std::cell::RefCell;
use std::time::Duration;

use tokio::sync::OnceCell;

use crate::load::{FIRST_ROW, Shape, Speed};
use crate::system::{Kind, System};

pub const WARM_UP: Duration = Duration::from_secs(2);

/// How long each load runs: `BENCH_SECONDS`, or 10 s.
pub fn duration() -> Duration {
    Duration::from_secs(std::env::var("BENCH_SECONDS").map_or(10, |seconds| seconds.parse().unwrap()))
}

#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
    None,
}

#[derive(Default)]
pub struct Report {
    first_row: OnceCell<Speed>,
    missed: RefCell<Vec<String>>,
}

pub async fn speed(kind: Kind, shape: Shape) -> Speed {
    let mut system = System::start(kind).await;
    shape.subscribe(&mut system).await;
    warm_speed(&system, shape).await
}

pub async fn warm_speed(system: &System, shape: Shape) -> Speed {
    shape.run(system, WARM_UP).await;
    shape.run(system, duration()).await
}

impl std::fmt::Display for Speed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.0}/s ({:.1} µs of CPU each, load's core {:.0}%)", self.per_second, self.cpu_us, self.load * 100.0)
    }
}

impl Report {
    pub async fn first_row(&self) -> Speed {
        *self.first_row.get_or_init(|| speed(Kind::Rookery, FIRST_ROW)).await
    }

    pub fn figure(&self, what: &str, value: f64, unit: &str, goal: Goal, detail: impl std::fmt::Display) {
        let (goal, is_met) = match goal {
            Goal::AtLeast(goal) => (format!("≥ {goal:.2}"), value >= goal),
            Goal::AtMost(goal) => (format!("≤ {goal:.2}"), value <= goal),
            Goal::None => (String::new(), true),
        };
        println!("  {what:<56} {value:>9.2}{unit:<13} {goal:<10} {:<6} {detail}", if is_met { "" } else { "MISSED" });
        self.missed.borrow_mut().extend((!is_met).then(|| what.to_owned()));
    }

    pub fn against_sdk(&self, what: &str, own: Speed, sdk: Speed, goal: Goal) {
        self.figure(what, own.per_second / sdk.per_second, "× SDK", goal, format_args!("{own}; SDK {sdk}"));
    }

    pub async fn against_first_row(&self, what: &str, own: Speed, goal: Goal) {
        self.figure(what, own.per_second / self.first_row().await.per_second, "× first row", goal, own);
    }

    pub fn finish(self) {
        let missed = self.missed.into_inner();
        println!(
            "\nEvery delivery arrived with a good signature. Goals missed: {}",
            if missed.is_empty() { "none".into() } else { missed.join("; ") }
        );
    }
}
