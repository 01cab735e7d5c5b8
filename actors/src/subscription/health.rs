//! A callback's health, and all that follows from it: how many attempts it gets, and in which class.

use std::time::Duration;

use super::probe::Probe;
use crate::callback::Class;
use crate::model::failure::Failure;
use crate::model::progress::Streak;
use crate::model::settings::RetryPolicy;
use crate::model::time::Moment;

/// First tries in flight at once. Retries have a window of the same size, so that they hold back no new event.
const FIRST_WINDOW: u8 = 4;
/// At 100 ms for each answer, this is 640 deliveries a second.
const WIDEST_WINDOW: u8 = 64;
/// Fewer failures in a row than this may be chance.
const LONG_STREAK: u32 = 10;
/// With fewer retries waiting than this, their own delays spare a callback enough.
const DOWN_RETRIES: usize = 100;
/// A callback that has attempts and has answered none for this long may be hanging.
pub const SILENCE: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub enum Health {
    #[default]
    Untried,
    Healthy {
        window: u8,
        answered_at: Moment,
    },
    /// It has had a failure since its last 2xx, and its latest attempt did not time out.
    Failing {
        window: u8,
        answered_at: Moment,
        streak: Streak,
    },
    /// Its latest attempt timed out.
    Silent {
        streak: Streak,
    },
    /// It has given no 2xx for a while, and gets only probes.
    Down {
        streak: Streak,
        probe: Probe,
    },
}

/// What the machine knows when an attempt ends, besides the answer.
#[derive(Clone, Copy)]
pub struct Circumstances<'a> {
    pub now: Moment,
    pub policy: &'a RetryPolicy,
    pub is_first_try: bool,
    pub was_window_full: bool,
    pub retries: usize,
    pub last_delivery_at: Option<Moment>,
}

impl Health {
    /// After a restart, a callback that is down gets its next probe at once.
    pub fn resume(streak: Option<Streak>, retries: usize, policy: &RetryPolicy) -> Self {
        match streak {
            None => Self::Untried,
            Some(streak) if is_outage(&streak, retries, policy) => Self::Down { streak, probe: Probe::at(Moment(0)) },
            Some(streak) if streak.is_timeout() => Self::Silent { streak },
            Some(streak) => Self::Failing { window: FIRST_WINDOW, answered_at: Moment(0), streak },
        }
    }

    pub fn delivered(&mut self, at: Circumstances) {
        *self = Self::Healthy { window: self.wider_window(at), answered_at: at.now };
    }

    /// 410 and 413 show that the callback is there, but not that it works.
    pub fn declined(&mut self, now: Moment) {
        let window = self.window();
        *self = match self.streak() {
            Some(streak) => Self::Failing { window, answered_at: now, streak },
            None => Self::Healthy { window, answered_at: now },
        };
    }

    pub fn failed(&mut self, failure: Failure, at: Circumstances) {
        let Circumstances { now, policy, .. } = at;
        let streak = self.streak().unwrap_or_default().extended(failure, now);
        // A payload that is refused once more says nothing new about the callback.
        let is_evidence = at.is_first_try || !failure.may_be_refusal();
        let has_worked_lately = at.last_delivery_at.is_some_and(|last| (last..last + policy.pace).contains(&now));
        *self = match std::mem::take(self) {
            Self::Down { probe, .. } => Self::Down { streak, probe },
            _ if is_evidence && !has_worked_lately && is_outage(&streak, at.retries, policy) => {
                Self::Down { streak, probe: Probe::at(now + policy.pace.saturating_sub(streak.lasted)) }
            }
            _ if failure == Failure::Timeout => Self::Silent { streak },
            before => {
                let window = match failure.may_be_refusal() {
                    true => before.wider_window(at),
                    false if streak.failures >= LONG_STREAK => 1,
                    false => before.window(),
                };
                Self::Failing { window, answered_at: now, streak }
            }
        };
    }

    pub fn window(&self) -> u8 {
        match self {
            Self::Untried => FIRST_WINDOW,
            Self::Healthy { window, .. } | Self::Failing { window, .. } => *window,
            Self::Silent { .. } | Self::Down { .. } => 1,
        }
    }

    fn wider_window(&self, at: Circumstances) -> u8 {
        (self.window() + u8::from(at.was_window_full)).min(WIDEST_WINDOW)
    }

    /// The class of the next attempt. `is_alone` says that no other is in flight.
    pub fn class(&self, is_alone: bool, now: Moment) -> Class {
        match self {
            Self::Untried if is_alone => Class::Untried,
            Self::Healthy { answered_at, .. } | Self::Failing { answered_at, .. } => {
                if !is_alone && now >= *answered_at + SILENCE {
                    Class::Silent
                } else if self.has_long_streak() {
                    Class::Failing
                } else if is_alone {
                    Class::Healthy
                } else {
                    Class::Busy
                }
            }
            Self::Down { streak, .. } if !streak.is_timeout() => Class::Failing,
            Self::Untried | Self::Silent { .. } | Self::Down { .. } => Class::Silent,
        }
    }

    pub fn streak(&self) -> Option<Streak> {
        match self {
            Self::Untried | Self::Healthy { .. } => None,
            Self::Failing { streak, .. } | Self::Silent { streak } | Self::Down { streak, .. } => Some(*streak),
        }
    }

    pub fn has_long_streak(&self) -> bool {
        self.streak().is_some_and(|streak| streak.failures >= LONG_STREAK)
    }

    pub fn is_down(&self) -> bool {
        matches!(self, Self::Down { .. })
    }

    pub fn is_unwell(&self) -> bool {
        matches!(self, Self::Silent { .. }) || self.has_long_streak()
    }

    /// Events accepted before this are given up untried, once the callback has been down for as long as retries take.
    pub fn stale_before(&self, now: Moment, policy: &RetryPolicy) -> Moment {
        match self {
            Self::Down { streak, .. } if streak.lasted >= policy.span() => now - policy.span(),
            _ => Moment(0),
        }
    }
}

/// Refusals may be about their payloads alone, so they count as an outage only once they have gone on for a while.
fn is_outage(streak: &Streak, retries: usize, policy: &RetryPolicy) -> bool {
    let may_be_refusal = streak.error.is_some_and(|error| error.latest.may_be_refusal());
    streak.failures >= LONG_STREAK && retries >= DOWN_RETRIES && (!may_be_refusal || streak.lasted >= policy.pace)
}
