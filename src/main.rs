//! Rookery, an MCP Events router.

mod admin;
mod app;
mod auth;
mod cli;
mod config;
mod dashboard;
mod http;
mod ingest;
mod keys;
mod mcp;
mod secrets;
mod store;
#[cfg(test)]
mod testing;
mod tls;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    cli::main()
}
