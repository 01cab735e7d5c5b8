//! Prints figures beside their goals.

use std::cell::RefCell;
use std::time::Duration;

use crate::load::{FIRST_ROW, Shape, Speed};
use crate::system::{Kind, System, release};
use crate::turns::side_by_side;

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
    missed: RefCell<Vec<String>>,
}

pub async fn speed(kind: Kind, shape: Shape) -> Speed {
    warm_speed(&System::subscribed(kind, shape).await, shape).await
}

pub async fn warm_speed(system: &System, shape: Shape) -> Speed {
    shape.run(system, WARM_UP).await;
    shape.run(system, duration()).await
}

impl Report {
    pub fn figure(&self, what: &str, value: f64, unit: &str, goal: Goal, detail: impl std::fmt::Display) {
        let (goal, is_met) = match goal {
            Goal::AtLeast(goal) => (format!("≥ {goal:.2}"), value >= goal),
            Goal::AtMost(goal) => (format!("≤ {goal:.2}"), value <= goal),
            Goal::None => (String::new(), true),
        };
        println!("  {what:<58} {value:>9.2}{unit:<13} {goal:<10} {:<6} {detail}", if is_met { "" } else { "MISSED" });
        self.missed.borrow_mut().extend((!is_met).then(|| what.to_owned()));
    }

    pub fn ratio(&self, what: &str, [own, other]: [Speed; 2], other_name: &str, goal: Goal) {
        let (ratio, unit) = (own.per_second() / other.per_second(), format!("× {other_name}"));
        self.figure(what, ratio, &unit, goal, format_args!("{own}; {other_name} {other}"));
    }

    pub async fn against_sdk(&self, what: &str, shape: Shape, goal: Goal) {
        self.ratio(what, side_by_side((Kind::Rookery, shape), (Kind::Sdk, shape)).await, "SDK", goal);
    }

    pub async fn against_release(&self, what: &str, shape: Shape, goal: Goal) {
        if release().is_some() {
            self.ratio(what, side_by_side((Kind::Rookery, shape), (Kind::Release, shape)).await, "release", goal);
        }
    }

    pub async fn against_first_row(&self, what: &str, shape: Shape, goal: Goal) {
        self.ratio(what, side_by_side((Kind::Rookery, shape), (Kind::Rookery, FIRST_ROW)).await, "first row", goal);
    }

    pub fn finish(self) {
        let missed = self.missed.into_inner();
        println!(
            "\nEvery delivery arrived with a good signature. Goals missed: {}",
            if missed.is_empty() { "none".into() } else { missed.join("; ") }
        );
    }
}
