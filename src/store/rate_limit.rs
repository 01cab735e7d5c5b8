//! Rate limits by the generic cell rate algorithm: a minute's tokens may come at once, and then come back one by one.

use std::collections::HashMap;
use std::time::Duration;

use rookery_actors::model::time::Moment;

const MINUTE_US: u64 = 60_000_000;

/// From the microsecond at which all of a key's tokens are back: that time after one more token, or the wait for one.
pub fn take(full_at_us: u64, per_minute: u64, now: Moment) -> Result<u64, Duration> {
    let now_us = now.0 * 1000;
    // A time more than a minute ahead means that the clock has stepped back.
    let full_at_us = if full_at_us > now_us + MINUTE_US { now_us } else { full_at_us.max(now_us) };
    let next = full_at_us + MINUTE_US / per_minute.max(1);
    match next.saturating_sub(now_us + MINUTE_US) {
        0 => Ok(next),
        wait_us => Err(Duration::from_millis(wait_us.div_ceil(1000))),
    }
}

#[derive(Default)]
pub struct RateLimits(HashMap<String, u64>);

impl RateLimits {
    pub fn take(&mut self, key: &str, per_minute: u64, now: Moment) -> Result<(), Duration> {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, full_at_us| *full_at_us > now.0 * 1000);
            self.0.reserve(self.0.len());
        }
        let full_at_us = self.0.entry(key.into()).or_default();
        *full_at_us = take(*full_at_us, per_minute, now)?;
        Ok(())
    }
}
