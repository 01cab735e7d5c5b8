//! A node and its PostgreSQL server, both on the first core.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::load::{FIRST_ROW, Shape};
use crate::postgres::Server;
use crate::report::{Goal, Report, speed, warm_speed};
use crate::system::{Kind, ON_FIRST_CORE, System};
use crate::throughput::ALL_MATCH;

async fn node(database: &Server) -> System {
    let (url, key) = (database.url("postgres"), format!("{}=", "A".repeat(43)));
    System::with(Kind::Rookery, "", &[("STORAGE__POSTGRES", &url), ("SECRET_KEY", &key)]).await
}

pub async fn postgres(report: &Report) {
    let rows = [
        ("100 subscriptions, one match each", FIRST_ROW, Goal::AtLeast(2.0)),
        ("  with source ids", Shape { has_ids: true, ..FIRST_ROW }, Goal::None),
        ("100 subscriptions, all match", ALL_MATCH, Goal::AtLeast(6.0)),
    ];
    for (what, shape, goal) in rows {
        let database = Server::start(&ON_FIRST_CORE);
        let mut system = node(&database).await;
        shape.subscribe(&mut system).await;
        let written = || database.sql("postgres", "SELECT pg_current_wal_lsn() - '0/0'").parse::<f64>().unwrap();
        let (before, own) = (written(), warm_speed(&system, shape).await);
        let wal = (written() - before) / system.sent.get() as f64 / 1024.0;
        drop((system, database));
        // Not in turns, since the database would go on working in the other's.
        report.ratio(what, [own, speed(Kind::Sdk, Shape { has_ids: false, ..shape }).await], "SDK", goal);
        let rest = (1e6 / own.per_second() - own.cpu_us()) * shape.fan_out as f64;
        report.figure(
            "    the rest of the core, for each event",
            rest,
            " µs",
            Goal::None,
            format_args!("{wal:.1} KiB of WAL"),
        );
    }

    let database = Server::start(&ON_FIRST_CORE);
    let mut system = node(&database).await;
    let mut other = system.process.twin();
    other.start();
    let began = Instant::now();
    Shape { subscriptions: 2_000, ..FIRST_ROW }.subscribe(&mut system).await;
    report.figure("subscribes with two nodes", 2_000.0 / began.elapsed().as_secs_f64(), " a second", Goal::None, "");
    for (signal, name, goal) in [(Signal::KILL, "kill -9", Goal::AtMost(15.0)), (Signal::TERM, "SIGTERM", Goal::None)] {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let began = Instant::now();
        other.stop(signal);
        Shape { subscriptions: 2_000, ..FIRST_ROW }.fill(&system, 2_000).await;
        system.receiver.tally.wait_for(system.sent.get()).await;
        report.figure(
            &format!("all deliver again after one node's {name}"),
            began.elapsed().as_secs_f64(),
            " s",
            goal,
            "",
        );
        other.start();
    }
}
