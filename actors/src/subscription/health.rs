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
/// This many failures in a row are not about payloads. Each is a retry to keep, in memory and in every checkpoint.
const ENDLESS_STREAK: u32 = 10_000;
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
        refusing: Refusing,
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

/// The latest stretch of refused first tries in which no pause was as long as the pace.
#[derive(Clone, Copy, Debug, Default)]
pub struct Refusing {
    first: Moment,
    latest: Moment,
}

impl Refusing {
    fn extended(self, failure: Failure, at: Circumstances) -> Self {
        if !at.is_first_try || !failure.may_be_refusal() {
            return self;
        }
        let goes_on = (self.latest..self.latest + at.policy.pace).contains(&at.now);
        Self { first: if goes_on { self.first } else { at.now }, latest: at.now }
    }

    fn lasted(self) -> Duration {
        self.latest.since(self.first)
    }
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
    /// After a restart, a callback that was away gets a probe at once. One that refused events has its while anew.
    pub fn resume(streak: Option<Streak>, retries: usize) -> Self {
        match streak {
            None => Self::Untried,
            Some(streak) if !streak.may_be_refusal() && is_worth_sparing(&streak, retries) => {
                Self::Down { streak, probe: Probe::at(Moment(0)) }
            }
            Some(streak) if streak.is_timeout() => Self::Silent { streak },
            Some(streak) => {
                Self::Failing { window: FIRST_WINDOW, answered_at: Moment(0), streak, refusing: Refusing::default() }
            }
        }
    }

    pub fn delivered(&mut self, at: Circumstances) {
        *self = Self::Healthy { window: self.wider_window(at), answered_at: at.now };
    }

    /// 410 and 413 show that the callback is there, but not that it works.
    pub fn declined(&mut self, now: Moment) {
        let window = self.window();
        *self = match self.streak() {
            Some(streak) => Self::Failing { window, answered_at: now, streak, refusing: self.refusing() },
            None => Self::Healthy { window, answered_at: now },
        };
    }

    pub fn failed(&mut self, failure: Failure, at: Circumstances) {
        let Circumstances { now, policy, .. } = at;
        let was_refusing = self.streak().is_some_and(|streak| streak.may_be_refusal());
        let streak = self.streak().unwrap_or_default().extended(failure, now);
        if let Self::Down { streak: old, probe } = self {
            *old = streak;
            if failure.may_be_refusal() {
                probe.refused(at.is_first_try);
            }
            if failure.may_be_refusal() && !was_refusing {
                // The callback is back, and may take the events that it missed.
                probe.start_over();
            }
            return;
        }
        let refusing = self.refusing().extended(failure, at);
        // Refusals may be about their payloads alone, so they have to go on for a while, and for new payloads.
        let is_outage = !failure.may_be_refusal() || (at.is_first_try && refusing.lasted() >= policy.pace);
        let has_worked_lately = at.last_delivery_at.is_some_and(|last| (last..last + policy.pace).contains(&now));
        let is_endless = at.is_first_try && streak.failures >= ENDLESS_STREAK;
        *self = if (is_endless || (is_outage && !has_worked_lately)) && is_worth_sparing(&streak, at.retries) {
            Self::Down { streak, probe: Probe::at(now + policy.pace.saturating_sub(streak.lasted)) }
        } else if failure == Failure::Timeout {
            Self::Silent { streak }
        } else {
            let window = match failure.may_be_refusal() {
                true => self.wider_window(at),
                false if streak.failures >= LONG_STREAK => 1,
                false => self.window(),
            };
            Self::Failing { window, answered_at: now, streak, refusing }
        };
    }

    fn refusing(&self) -> Refusing {
        if let Self::Failing { refusing, .. } = self { *refusing } else { Refusing::default() }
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

fn is_worth_sparing(streak: &Streak, retries: usize) -> bool {
    streak.failures >= LONG_STREAK && retries >= DOWN_RETRIES
}
