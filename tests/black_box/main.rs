//! Tests of the real binary, over real sockets and TLS. A name that begins like `s4_` is about that rule of `docs/protocol.md`.

mod admin;
mod callbacks;
mod catalog;
mod configuration;
mod delivery;
mod dialects;
mod ingest;
mod limits;
mod process;
mod push;
mod reload;
mod replay;
mod subscriptions;
mod support;
mod tools;
mod transport;
