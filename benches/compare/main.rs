//! `cargo bench [-- GROUP…]` runs Rookery beside the official SDK's server and prints ratios.
//! It needs Linux with two cores, Node 22, `npm ci`, PostgreSQL and Dovecot. `docs/performance.md` has the method.

mod cluster;
mod costly;
mod dashboard;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/black_box/support/dovecot.rs"]
mod dovecot;
mod edges;
mod faults;
mod fetched;
mod listeners;
mod load;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/black_box/support/postgres.rs"]
mod postgres;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/black_box/support/process.rs"]
mod process;
mod providers;
mod reading;
mod receiver;
mod report;
mod scale;
#[path = "../../tests/black_box/support/providers.rs"]
mod signatures;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/black_box/support/signing.rs"]
mod signing;
mod system;
mod throughput;
mod turns;
mod wakes;
mod wire;

use futures_util::future::LocalBoxFuture;

use self::report::Report;

type Group = (&'static str, for<'a> fn(&'a Report) -> LocalBoxFuture<'a, ()>);

macro_rules! groups {
    ($($module:ident::$name:ident),* $(,)?) => {
        &[$((stringify!($name), |report| Box::pin($module::$name(report)))),*]
    };
}

const GROUPS: &[Group] = groups![
    throughput::table,
    throughput::latency,
    throughput::forms,
    throughput::shapes,
    throughput::slow,
    throughput::subscribing,
    reading::streams,
    reading::replay,
    listeners::listeners,
    listeners::agents,
    wakes::wakes,
    providers::provider,
    fetched::fetched,
    edges::upstream,
    edges::stdio,
    cluster::postgres,
    faults::fairness,
    faults::outage,
    faults::outages,
    faults::repeats,
    costly::neighbours,
    dashboard::dashboard,
    scale::drain,
    scale::million,
    scale::soak,
];

fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let names: Vec<_> = GROUPS.iter().map(|(name, _)| *name).collect();
    assert!(chosen.iter().all(|name| names.contains(&name.as_str())), "the groups are {}", names.join(", "));
    rlimit::increase_nofile_limit(1 << 20).unwrap();
    let pinned = std::process::Command::new("taskset").args(["-cp", "1", &std::process::id().to_string()]).output();
    assert!(pinned.is_ok_and(|pinned| pinned.status.success()), "the benchmark needs `taskset` and two cores");

    let (runtime, report) =
        (tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(), Report::default());
    for (name, group) in
        GROUPS.iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|chosen| chosen == name))
    {
        println!("\n{name}");
        tokio::task::LocalSet::new().block_on(&runtime, group(&report));
    }
    report.finish();
}
