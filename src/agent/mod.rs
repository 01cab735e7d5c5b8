//! The client side, which knows a router only over HTTP.

mod client;
mod listen;

pub use self::client::{Client, Refused, Target};
pub use self::listen::Listen;
