//! The times at which events are accepted. Retention takes an old event for proof that all before it are old too.
//!
//! So no event is stamped earlier than a floor, which is the latest time that the monotonic clock has agreed with.
//! A clock that steps back is held at the floor, and one that steps ahead for a while does not raise it.

use std::time::Instant;

use rookery_actors::model::time::Moment;

pub struct Stamper {
    began: (Moment, Instant),
}

impl Stamper {
    pub fn new(now: Moment) -> Self {
        Self { began: (now, Instant::now()) }
    }

    /// Returns the stamp, and raises the floor.
    pub fn stamp(&self, now: Moment, floor: &mut Moment) -> Moment {
        *floor = now.min(self.began.0 + self.began.1.elapsed()).max(*floor);
        now.max(*floor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_ahead_is_forgotten_and_a_step_back_is_not_followed() {
        let hour = |hours: u64| Moment(hours * 3_600_000);
        let (stamper, mut floor) = (Stamper::new(hour(100)), hour(99));
        let stamps = [100, 105, 100, 95].map(|now| stamper.stamp(hour(now), &mut floor).0 / hour(1).0);
        assert_eq!(stamps, [100, 105, 100, 100]);
        assert!(Stamper::new(hour(91)).stamp(hour(91), &mut floor) >= hour(100));
    }
}
