//! What is left of a login's `wakes_per_hour` for one webhook or listener: a token bucket that fills in an hour.

use serde::{Deserialize, Serialize};

use crate::model::time::Moment;

/// In microseconds, so that the time for one token is exact enough at any rate.
const HOUR: u64 = 3_600_000_000;
pub const MOST_WAKES_PER_HOUR: u32 = 1_000_000;

/// When the bucket is full again. So it is one number, and stays right when the rate changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Budget(u64);

fn token(per_hour: u32) -> u64 {
    HOUR / u64::from(per_hour.max(1))
}

fn micros(now: Moment) -> u64 {
    now.0.saturating_mul(1000)
}

impl Budget {
    /// The time until it is full.
    fn debt(self, now: Moment) -> u64 {
        self.0.saturating_sub(micros(now))
    }

    pub fn is_full(self, now: Moment) -> bool {
        self.debt(now) == 0
    }

    pub fn left(self, per_hour: u32, now: Moment) -> u64 {
        match self.debt(now) {
            // No bucket is that empty, unless the clock has been set back.
            debt if debt > 2 * HOUR => 1,
            debt => (HOUR.saturating_sub(debt) / token(per_hour)).min(per_hour.into()),
        }
    }

    /// From when an empty one has a token.
    pub fn next_at(self, per_hour: u32) -> Moment {
        Moment((self.0 + token(per_hour)).saturating_sub(HOUR).div_ceil(1000))
    }

    pub fn spend(&mut self, wakes: u64, per_hour: u32, now: Moment) {
        self.0 = micros(now) + self.debt(now).saturating_add(wakes.saturating_mul(token(per_hour))).min(HOUR);
    }

    pub fn refund(&mut self, per_hour: u32) {
        self.0 = self.0.saturating_sub(token(per_hour));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_may_come_at_once_and_then_one_for_each_share_of_the_hour() {
        for per_hour in [1, 7, 60, MOST_WAKES_PER_HOUR] {
            let (mut budget, now) = (Budget::default(), Moment(1_000_000_000));
            assert_eq!(budget.left(per_hour, now), u64::from(per_hour));
            budget.spend(per_hour.into(), per_hour, now);
            let next = budget.next_at(per_hour);
            assert!(next.0.abs_diff(now.0 + 3_600_000 / u64::from(per_hour)) <= 1);
            assert_eq!([now, Moment(next.0 - 1), next].map(|at| budget.left(per_hour, at)), [0, 0, 1]);
            assert_eq!(budget.left(per_hour, Moment(1)), 1);
        }
    }
}
