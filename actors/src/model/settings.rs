//! What the operator has set for the routing core.

use std::time::Duration;

use crate::model::dialect::DialectSetting;

#[derive(Clone, Debug)]
pub struct Settings {
    pub dialect: DialectSetting,
    pub retention: Duration,
    pub shortest_lease: Duration,
    pub longest_lease: Duration,
    pub verify_timeout: Duration,
    pub timeout: Duration,
    pub retries: RetryPolicy,
    pub old_secret_signs_for: Duration,
    pub subscriptions_per_organization: u64,
    pub verifications_per_minute: u64,
    pub streams_per_login: u64,
    pub sockets: usize,
}

#[derive(Clone, Debug)]
pub struct RetryPolicy {
    pub delays: Vec<Duration>,
    /// How long a callback may go without a 2xx before it counts as down, and then the time between its probes.
    pub pace: Duration,
}

impl RetryPolicy {
    pub fn span(&self) -> Duration {
        self.delays.iter().fold(Duration::ZERO, |sum, delay| sum.saturating_add(*delay))
    }
}
