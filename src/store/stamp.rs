//! The times at which events are accepted. Retention goes by them, so a clock that is wrong for a while must
//! neither make later events look younger than they are, nor earlier ones older.

use std::time::{Duration, Instant};

use rookery_actors::model::time::Moment;

/// A clock that was set to the wrong time zone is ahead by less than this.
const MOST_AHEAD: Duration = Duration::from_secs(15 * 3600);

/// Times do not go back from the `latest`, unless a `second_opinion` agrees that the latest is still to come.
pub fn stamp(now: Moment, latest: Moment, second_opinion: Moment) -> Moment {
    now.max(latest.min(second_opinion))
}

/// A second opinion: the time at the start, and the monotonic clock since.
pub struct SteadyClock(Moment, Instant);

impl SteadyClock {
    /// If the log's `latest` event is far ahead of `now`, it is rather the clock that has not been set.
    pub fn start(now: Moment, latest: Moment) -> Self {
        let is_unset = latest > now + MOST_AHEAD && latest != Moment::NEVER;
        Self(if is_unset { latest } else { now }, Instant::now())
    }

    pub fn now(&self) -> Moment {
        self.0 + self.1.elapsed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_was_ahead_is_forgotten_and_one_that_is_behind_is_not_followed() {
        let hour = |hours: u64| Moment(hours * 3_600_000);
        let after_start = |start, now, latest| {
            stamp(hour(now), hour(latest), SteadyClock::start(hour(start), hour(latest)).now()).0 / hour(1).0
        };
        assert_eq!(after_start(100, 100, 105), 100, "it was ahead");
        assert_eq!(after_start(100, 95, 100), 100, "it has stepped back");
        assert_eq!(after_start(0, 0, 100), 100, "it was not set at the start");
        assert_eq!(after_start(100, 105, 100), 105, "it has stepped forward");
    }
}
