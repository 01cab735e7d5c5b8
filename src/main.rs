//! Rookery, an MCP Events router.

mod admin;
mod agent;
mod auth;
mod cli;
mod config;
mod context;
mod dashboard;
mod files;
mod keys;
mod mcp;
mod own;
mod secrets;
mod server;
mod sources;
mod store;
mod terminal;
#[cfg(test)]
mod testing;
mod tls;
mod web;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
