//! The routing core of Rookery. It knows no web framework and no database.
//!
//! [`router::Router`] is the way in; [`store`] is what it needs from its host.

pub mod callback;
pub mod catalog;
pub mod cursor;
pub mod dialect;
pub mod directory;
pub mod event;
pub mod history;
pub mod json;
pub mod key;
pub mod limits;
pub mod login;
pub mod metrics;
pub mod reader;
pub mod refusal;
mod registry;
pub mod router;
mod shared;
pub mod store;
pub mod subscription;
#[cfg(test)]
mod testing;
pub mod time;
pub mod trouble;
