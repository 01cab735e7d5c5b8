//! One router on a PostgreSQL server that is set up badly, goes silent or returns damaged rows.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::support::postgres::Server;
use crate::support::*;

fn rig_on(url: &str) -> Rig {
    let mut rig = Rig::prepare(&format!("{SHIPPED}{NOTE_TYPE}"), &[]);
    rig.process.use_postgres(url);
    rig.started()
}

fn readiness(rig: &Rig) -> u16 {
    rig.admin("GET", "/readyz", Value::Null).status
}

/// Passes connections on, and can swallow all traffic on them without closing any.
#[derive(Default)]
struct Pooler {
    is_silent: AtomicBool,
    /// Connections from before the latest silence stay silent for ever.
    silences: AtomicU32,
}

impl Pooler {
    /// Returns it with the database's URL through it.
    fn start(url: &str) -> (Arc<Self>, String) {
        let (pooler, listener) = (Arc::<Self>::default(), TcpListener::bind("127.0.0.1:0").unwrap());
        let database = url.split(['@', '/']).nth(3).unwrap().to_owned();
        let url = url.replace(&database, &listener.local_addr().unwrap().to_string());
        let shared = pooler.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = TcpStream::connect(&database).unwrap();
                shared.pass(client.try_clone().unwrap(), server.try_clone().unwrap());
                shared.pass(server, client);
            }
        });
        (pooler, url)
    }

    fn pass(self: &Arc<Self>, mut from: TcpStream, mut to: TcpStream) {
        let (pooler, silences) = (self.clone(), self.silences.load(SeqCst));
        std::thread::spawn(move || {
            let mut buffer = [0; 8192];
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                if !pooler.is_silent.load(SeqCst) && pooler.silences.load(SeqCst) == silences {
                    let _ = to.write_all(&buffer[..length]);
                }
            }
        });
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn after_a_silent_pooler_one_missed_deadline_frees_every_connection() {
    let database = Server::start(&[]);
    let (pooler, url) = Pooler::start(&database.url("postgres"));
    let rig = rig_on(&url);
    rig.agent().subscribe(&rig.notes("/a"));
    // Fills the pool.
    std::thread::scope(|threads| (0..24).for_each(|_| _ = threads.spawn(|| rig.subscriptions())));

    pooler.is_silent.store(true, SeqCst);
    rig.admin("GET", "/readyz", Value::Null).refused(503, "no answer within");
    rig.ingest(&[], json!({ "name": NOTE, "data": {} }).to_string()).expect(503);
    pooler.silences.fetch_add(1, SeqCst);
    pooler.is_silent.store(false, SeqCst);

    until("readiness", || (readiness(&rig) == 200).then_some(()));
    // None of these may meet a connection that is still silent.
    (0..24).for_each(|number| rig.note(&format!("after-{number}")));
    rig.hook.wait("/a", 24);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_router_that_may_not_write_events_is_not_ready() {
    let database = Server::start(&[]);
    database.sql("postgres", "CREATE ROLE router LOGIN; GRANT CREATE ON DATABASE postgres TO router");
    let rig = rig_on(&database.url("postgres").replace("rookery@", "router@"));
    assert_eq!(readiness(&rig), 200);
    database.sql("postgres", "REVOKE INSERT ON rookery.events FROM router");
    assert_eq!(readiness(&rig), 503);
    database.sql("postgres", "GRANT INSERT ON rookery.events TO router");
    assert_eq!(readiness(&rig), 200);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_publication_of_all_tables_does_no_harm() {
    let database = Server::start(&[]);
    database.sql("postgres", "CREATE PUBLICATION everything FOR ALL TABLES");
    let mut rig = rig_on(&database.url("postgres"));
    rig.agent().subscribe(&rig.notes("/a"));
    rig.note("e");
    rig.hook.wait("/a", 1);
    rig.checkpoint();
    until("the history", || (database.sql("postgres", "SELECT count(*) FROM rookery.history") == "1").then_some(()));
    database.sql("postgres", "SET search_path = rookery; SELECT trim_log(2, 0); SELECT trim_history(0)");
    assert_eq!(database.sql("postgres", "SELECT count(*) FROM rookery.history"), "0");
    rig.restart(Signal::TERM);
    assert!(!rig.process.log().contains("replica identity"), "{}", rig.process.log());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn damaged_rows_are_never_used() {
    let database = Server::start(&[]);
    let mut rig = rig_on(&database.url("postgres"));
    let (agent, other) = (rig.agent().in_final(), rig.agent());
    let cursor = agent.cursor(NOTE);
    ["flipped", "whole", "removed", "last"].into_iter().for_each(|id| rig.note(id));
    let id = other.subscribe(&rig.notes("/other"));
    rig.process.stop(Signal::TERM);
    let change = |statement: &str| database.sql("postgres", &format!("SET search_path = rookery; {statement}"));
    let flip = |column| {
        format!("{column} = set_byte({column}, length({column}) - 3, get_byte({column}, length({column}) - 3) # 1)")
    };
    change(&format!("UPDATE events SET {} WHERE last_position = 1", flip("packed")));
    change("DELETE FROM events WHERE last_position = 3");
    change(&format!("UPDATE subscriptions SET {}", flip("sealed")));

    let refusal = rig.process.try_start().unwrap_err();
    assert!(refusal.contains(&format!("{id} is damaged")), "{refusal}");
    change(&refusal[refusal.rfind("DELETE FROM").unwrap()..]);
    rig.start_again();
    agent.subscribe(&with(&rig.notes("/a"), "/cursor", cursor));
    until("the gap", || rig.hook.posts("/a").iter().any(|post| post.json["type"] == "gap").then_some(()));
    rig.settle();
    assert_eq!([rig.counted("delivered"), rig.counted("damaged")], [2, 2]);

    change(&format!("UPDATE documents SET {} WHERE id = '{}'", flip("body"), other.id));
    assert_eq!(other.send("events/list", &json!({}), &[]).status, 503);
    rig.process.wait_for_log(&format!(r#""{}" is damaged"#, other.id));
}
