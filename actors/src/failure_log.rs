//! Logs when a recurring job begins and ceases to fail, and not each failure in between.

use std::error::Error;

use crate::model::error::Chain;

pub struct FailureLog {
    job: &'static str,
    is_failing: bool,
}

impl FailureLog {
    pub fn new(job: &'static str) -> Self {
        Self { job, is_failing: false }
    }

    /// Takes the outcome of one run.
    pub fn note<T>(&mut self, outcome: &Result<T, impl Error + 'static>) {
        match (outcome, std::mem::replace(&mut self.is_failing, outcome.is_err())) {
            (Err(error), false) => tracing::error!(error = %Chain(error), "{} fails", self.job),
            (Ok(_), true) => tracing::info!("{} works again", self.job),
            _ => {}
        }
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing
    }
}
