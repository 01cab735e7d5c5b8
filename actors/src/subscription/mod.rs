//! The subscription actor: the machine that decides what to send, and the driver that sends it.

mod actor;
mod attempt;
mod backlog;
mod health;
mod herald;
mod machine;
#[cfg(test)]
mod machine_tests;
mod probe;
mod retries;
#[cfg(test)]
mod simulation;
mod step;

pub(crate) use self::actor::{Died, Launch, Live, Mail, SubscriptionActor};
pub use self::machine::Report;
