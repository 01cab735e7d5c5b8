//! Tests of the real binary, over real sockets and TLS. A name that begins like `s4_` is about that rule of `docs/protocol.md`.

mod admin;
mod callbacks;
mod catalog;
mod cluster;
mod commands;
mod configuration;
mod dashboard;
mod delivery;
mod dialects;
mod fairness;
mod ingest;
mod jwt;
mod limits;
mod oauth;
mod pins;
mod process;
mod push;
mod reload;
mod replay;
mod sources;
mod subscriptions;
mod support;
mod tools;
mod trace;
mod transport;
mod upstream;
