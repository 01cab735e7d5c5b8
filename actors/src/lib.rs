//! The routing core of Rookery. It knows no web framework and no database.
//!
//! [`router::Router`] is the way in; [`store`] is what it needs from its host.

pub mod callback;
pub mod failure_log;
pub mod metrics;
pub mod model;
pub mod ownership;
pub mod reader;
mod registry;
pub mod router;
mod shared;
pub mod store;
pub mod subscription;
pub mod supervisor;
#[cfg(test)]
mod testing;
pub mod troubles;
