//! Several routers on one PostgreSQL server. Each test starts a server of its own.

use std::collections::HashSet;
use std::process::Command;

use crate::process::under_load;
use crate::support::postgres::Server;
use crate::support::*;
use crate::{alerts, derived, fetched, past};

/// The rig's router is the first node.
struct Cluster {
    rig: Rig,
    others: Vec<Process>,
    database: Server,
}

impl Cluster {
    fn start(nodes: usize, settings: &[(&str, &str)]) -> Self {
        Self::with_config(&format!("{SHIPPED}{NOTE_TYPE}"), nodes, settings)
    }

    fn with_config(config: &str, nodes: usize, settings: &[(&str, &str)]) -> Self {
        let (database, mut rig) = (Server::start(&[]), Rig::prepare(config, settings));
        rig.process.use_postgres(&database.url("postgres"));
        let mut cluster =
            Self { others: (1..nodes).map(|_| rig.process.twin()).collect(), rig: rig.started(), database };
        cluster.others.iter_mut().for_each(Process::start);
        cluster.wait_for_balance(nodes);
        cluster
    }

    fn node(&mut self, index: usize) -> &mut Process {
        if index == 0 { &mut self.rig.process } else { &mut self.others[index - 1] }
    }

    fn urls(&self, path: &str) -> Vec<String> {
        [&self.rig.process].into_iter().chain(&self.others).map(|node| format!("{}{path}", node.url)).collect()
    }

    /// The same agent, calling each node.
    fn everywhere(&self, agent: &Agent) -> Vec<Agent> {
        self.urls("/mcp").into_iter().map(|url| Agent { url, ..agent.clone() }).collect()
    }

    fn wait_for_balance(&self, nodes: usize) {
        let sql = "SELECT count(*) FROM rookery.partitions WHERE node IS NOT NULL GROUP BY node";
        until("the partitions to be shared", || {
            let shares: Vec<usize> =
                self.database.sql("postgres", sql).lines().map(|line| line.parse().unwrap()).collect();
            (shares.len() == nodes
                && shares.iter().sum::<usize>() == 64
                && shares.iter().all(|share| *share >= 64 / nodes))
            .then_some(())
        });
    }

    /// Enough subscriptions that each node owns some.
    fn subscribe_many(&self, agent: &Agent) -> Vec<String> {
        let paths: Vec<_> = (0..24).map(|index| format!("/{index}")).collect();
        for (path, agent) in paths.iter().zip(self.everywhere(agent).iter().cycle()) {
            agent.subscribe(&self.rig.notes(path));
        }
        paths
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_whole_suite_passes_on_postgres() {
    let database = Server::start(&[]);
    database.set("max_connections = 1000");
    database.crash();
    database.resume();
    let mut suite = Command::new(std::env::current_exe().unwrap());
    let output = suite.args(["--skip", "embedded_"]).env(ON_POSTGRES, database.url("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    assert!(database.sql("postgres", "SELECT count(*) FROM pg_database").parse::<usize>().unwrap() > 100);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn every_accepted_event_arrives_through_a_kill_a_freeze_a_database_crash_and_a_roll() {
    let mut cluster = Cluster::start(3, &[]);
    let paths = cluster.subscribe_many(&cluster.rig.agent());
    let accepted = under_load(&cluster.urls("/ingest"), &cluster.rig.source.clone(), |wait_for_more| {
        wait_for_more(50);
        cluster.node(1).stop(Signal::KILL);
        cluster.wait_for_balance(2);
        cluster.node(1).start_again();
        cluster.wait_for_balance(3);

        cluster.node(2).signal(Signal::STOP);
        cluster.wait_for_balance(2);
        wait_for_more(50);
        cluster.node(2).signal(Signal::CONT);
        cluster.wait_for_balance(3);

        cluster.database.crash();
        cluster.rig.ingest(&[], json!({ "name": NOTE, "data": {} }).to_string()).expect(503);
        cluster.rig.admin("GET", "/readyz", Value::Null).expect(503);
        cluster.database.resume();
        // Each node finds the database again after a back-off of its own.
        for url in cluster.urls("/readyz") {
            until("readiness", || (http::send("GET", &url, &[], "").status == 200).then_some(()));
        }
        wait_for_more(50);

        for index in 0..3 {
            assert!(cluster.node(index).stop(Signal::TERM).success(), "{}", cluster.node(index).log());
            assert_eq!(cluster.database.sql("postgres", "SELECT count(*) FROM rookery.nodes"), "2");
            cluster.node(index).start_again();
            wait_for_more(50);
        }
    });
    paths.iter().for_each(|path| cluster.rig.hook.wait_for_all(path, &accepted));
    cluster.node(2).wait_for_log("this node's lease has lapsed");
    let repeats = paths.iter().flat_map(|path| cluster.rig.hook.posts(path)).filter(|post| post.repeat > 0).count();
    eprintln!("{} events were accepted for 24 subscriptions, and {repeats} deliveries were repeats", accepted.len());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_change_on_any_node_is_in_force_on_the_owner_when_it_is_answered() {
    let cluster = Cluster::start(3, &[]);
    let (rig, agent, revoked) = (&cluster.rig, cluster.rig.agent(), cluster.rig.agent());
    let (paths, agents) = (cluster.subscribe_many(&agent), cluster.everywhere(&agent));
    let doomed: Vec<_> = (0..12).map(|index| format!("/revoked{index}")).collect();
    doomed.iter().for_each(|path| drop(revoked.subscribe(&rig.notes(path))));
    let mut stream = cluster.everywhere(&revoked)[2].stream("events/stream", &json!({ "name": NOTE }));
    let (ended, rotated) = paths.split_at(12);
    for path in ended {
        agents[1].call("events/unsubscribe", &rig.notes(path));
    }
    for path in rotated {
        agents[2].subscribe(&with(&rig.notes(path), "/delivery/secret", secret(2)));
    }
    rig.revoke(&revoked);
    assert!(cluster.everywhere(&revoked).iter().all(|agent| agent.send("events/list", &json!({}), &[]).status == 401));
    rig.note("after");
    assert!(rotated.iter().all(|path| rig.hook.wait(path, 1)[0].signers().contains(&2)));
    rig.checkpoint();
    assert!(ended.iter().chain(&doomed).all(|path| rig.hook.posts(path).is_empty()));
    assert!(stream.0.all(|frame| !frame.contains("after")));

    for url in cluster.urls("") {
        let get = |path: &str| http::call("GET", &format!("{url}{path}"), ADMIN_KEY, &Value::Null).expect(200);
        let actors = get("/debug/actors")["data"].take();
        assert!(
            actors.as_array().unwrap().iter().map(|actor| actor["in_flight"].as_u64()).eq([Some(0); 24]),
            "{actors}"
        );
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn cursors_streams_limits_and_repeats_hold_across_nodes() {
    let cluster =
        Cluster::start(2, &[("LIMITS__SUBSCRIPTIONS_PER_ORGANIZATION", "1"), ("LIMITS__STREAMS_PER_LOGIN", "1")]);
    let (rig, agents) = (&cluster.rig, cluster.everywhere(&cluster.rig.agent()));
    let (cursor, mut stream) = (agents[0].cursor(NOTE), agents[1].stream("events/stream", &json!({ "name": NOTE })));
    stream.0.next().unwrap();
    rig.note("only-once");
    let again = json!({ "name": NOTE, "eventId": "only-once", "data": {} });
    assert_eq!(
        http::call("POST", &cluster.urls("/ingest")[1], &rig.source, &again).expect(202)["events"][0]["status"],
        "duplicate"
    );
    let polled = agents[1].call("events/poll", &json!({ "name": NOTE, "cursor": cursor }));
    assert_eq!(column(&polled["events"], "eventId"), ["only-once"]);
    assert!(stream.0.any(|frame| frame.contains("only-once")));

    assert_eq!(agents[0].fails("events/stream", &json!({ "name": NOTE }), -32013)["data"]["limit"], "streams");
    agents[0].subscribe(&rig.notes("/a"));
    assert!(agents[1].send("events/subscribe", &rig.notes("/b"), &[]).json["error"]["data"]["max"] == 1);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_change_that_a_node_stored_before_it_died_is_put_in_force() {
    let mut cluster = Cluster::start(2, &[]);
    let agent = cluster.rig.agent();
    cluster.subscribe_many(&agent);
    cluster.node(1).stop(Signal::KILL);
    cluster.database.sql("postgres", "DELETE FROM rookery.documents WHERE kind = 'login'; UPDATE rookery.nodes SET expires = now() WHERE joined = (SELECT max(joined) FROM rookery.nodes)");
    until("every subscription to be suspended", || {
        let list = cluster.rig.get("/api/subscriptions")["data"].take();
        let states: HashSet<_> = column(&list, "status").into_iter().collect();
        (states == ["suspended".into()].into()).then_some(())
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_node_with_another_key_is_refused_and_one_with_a_poorer_catalog_says_so_and_ends_nothing() {
    let cluster = Cluster::start(1, &[]);
    let paths = cluster.subscribe_many(&cluster.rig.agent());
    for (key, words) in
        [(format!("{}=", "E".repeat(43)), "encrypted with another key"), (" ".into(), "secret key is missing")]
    {
        let mut stranger = cluster.rig.process.twin();
        stranger.set("SECRET_KEY", &key);
        assert!(stranger.try_start().unwrap_err().contains(words));
    }
    let mut poorer = Process::new(SHIPPED, &[]);
    poorer.use_postgres(&cluster.database.url("postgres"));
    poorer.start();
    for node in [&poorer, &cluster.rig.process] {
        node.wait_for_log("another catalog");
    }
    cluster.rig.note("e1");
    paths.iter().for_each(|path| drop(cluster.rig.hook.wait(path, 1)));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_type_that_one_node_has_gained_can_be_subscribed_to_at_once() {
    let cluster = Cluster::start(2, &[]);
    let (rig, agent) = (&cluster.rig, cluster.rig.login(json!({ "scopes": ["s", "webhooks:write"] })));
    let config = format!("{SHIPPED}{NOTE_TYPE}[[events]]\nname = \"new\"\nscope = \"s\"\n");
    std::fs::write(rig.process.path("config.toml"), config).unwrap();
    rig.admin("POST", "/api/catalog/reload", json!({})).expect(200);
    let paths: Vec<_> = (0..12).map(|index| format!("/{index}")).collect();
    paths.iter().for_each(|path| drop(agent.subscribe(&subscription("new", json!({}), &rig.hook.url(path)))));
    rig.emit("new", "e1", json!({}));
    paths.iter().for_each(|path| drop(rig.hook.wait(path, 1)));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn one_confirmation_ends_the_held_subscriptions_of_every_node() {
    let cluster = Cluster::start(2, &[]);
    let paths = cluster.subscribe_many(&cluster.rig.agent().in_final());
    std::fs::write(cluster.rig.process.path("config.toml"), SHIPPED).unwrap();
    let reload = |url: &String| http::call("POST", url, ADMIN_KEY, &json!({})).expect(200)["held"].take();
    let urls = cluster.urls("/api/catalog/reload");
    urls.iter().for_each(|url| drop(reload(url)));
    cluster.wait_for_balance(2);
    until("all to be held", || (reload(&urls[0]) == json!({ NOTE: 24 })).then_some(()));
    // A partition that is just then between two nodes is missed.
    until("all to end", || {
        cluster.rig.admin("POST", "/api/catalog/end-held", json!({})).expect(200);
        cluster.rig.subscriptions().is_empty().then_some(())
    });
    paths.iter().for_each(|path| assert_eq!(cluster.rig.hook.wait(path, 1)[0].json["type"], "terminated"));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_node_that_was_frozen_through_a_revocation_pushes_nothing_more() {
    let cluster = Cluster::start(2, &[]);
    let agent = cluster.rig.agent();
    let mut stream = cluster.everywhere(&agent)[1].stream("events/stream", &json!({ "name": NOTE }));
    cluster.rig.note("before");
    assert!(stream.0.any(|frame| frame.contains("before")));
    cluster.others[0].signal(Signal::STOP);
    cluster.rig.revoke(&agent);
    cluster.rig.note("after");
    cluster.others[0].signal(Signal::CONT);
    assert!(stream.0.all(|frame| !frame.contains(r#""after""#)));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_databases_certificate_is_checked() {
    let (database, certificate) = (Server::start(&[]), signing::certificate());
    database.write("server.crt", &certificate.pem);
    database.write("server.key", &certificate.key_pem);
    database.write("pg_hba.conf", "hostssl all all 127.0.0.1/32 trust");
    database.set("ssl = on");
    database.crash();
    database.resume();
    let mut node = Process::new(SHIPPED, &[]);
    node.use_postgres(&format!("{}?sslmode=verify-full", database.url("postgres")));
    assert!(node.try_start().unwrap_err().contains("certificate"));
    std::fs::write(node.path("root.pem"), &certificate.pem).unwrap();
    node.use_postgres(&format!("{}?sslmode=verify-full&sslrootcert=root.pem", database.url("postgres")));
    node.start();
    http::call("GET", &format!("{}/readyz", node.url), "", &Value::Null).expect(200);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn migrate_keeps_subscriptions_retries_logins_and_cursors() {
    let (database, mut rig) = (Server::start(&[]), Rig::new(&[("CALLBACKS__RETRY_DELAYS", "10ms,1h")]));
    let agent = rig.agent();
    rig.hook.on("/failing", |_| status(500));
    let (failing, cursor) = (agent.subscribe(&rig.notes("/failing")), agent.cursor(NOTE));
    agent.subscribe(&rig.notes("/healthy"));
    rig.note("e1");
    rig.hook.wait("/failing", 2);
    let retries = rig.actor_when(&failing, "retrying", 1)["retries"].take();
    let trace = rig.get("/api/events/e1");
    rig.process.set("STORAGE__POSTGRES", &database.url("postgres"));
    assert!(matches!(rig.process.run(&["migrate"]), (1, said) if said.contains("in use by another")));
    rig.process.stop(Signal::TERM);
    assert!(matches!(rig.process.run(&["migrate"]), (0, said) if said.contains("1 events and 2 subscriptions")));
    assert!(matches!(rig.process.run(&["migrate"]), (1, said) if said.contains("already has")));

    rig.process.set("SECRET_KEY", &std::fs::read_to_string(rig.process.path("data/secret.key")).unwrap());
    std::fs::remove_dir_all(rig.process.path("data")).unwrap();
    rig.start_again();
    assert_eq!((&rig.actor(&failing)["retries"], rig.get("/api/events/e1")), (&retries, trace));
    assert_eq!([rig.emit(NOTE, "e1", json!({})), rig.emit(NOTE, "e2", json!({}))], ["duplicate", "accepted"]);
    rig.hook.wait("/healthy", 2);
    let polled = agent.call("events/poll", &json!({ "name": NOTE, "cursor": cursor }));
    assert_eq!([column(&polled["events"], "eventId"), rig.hook.ids("/healthy")], [["e1", "e2"]; 2]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_node_exits_if_the_database_loses_events_that_it_has_seen() {
    let mut cluster = Cluster::start(1, &[]);
    cluster.rig.note("e1");
    cluster.database.sql("postgres", "UPDATE rookery.log SET head = 0");
    cluster.rig.process.wait_for_log("gone back to an earlier state; start Rookery again");
    assert_eq!(cluster.node(0).stop(Signal::TERM).code(), Some(1));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_backlog_is_counted_once_whether_or_not_its_node_is_alive_when_it_ends() {
    let mut cluster = Cluster::start(2, &[("CALLBACKS__TIMEOUT", "10m")]);
    let paths = cluster.subscribe_many(&cluster.rig.agent());
    paths.iter().for_each(|path| cluster.rig.hook.on(path, |_| hang()));
    cluster.rig.many(300, &json!({}));
    cluster.rig.checkpoint();
    let ids = cluster.rig.subscriptions();
    let delete = |rig: &Rig, ids: &[String]| {
        std::thread::scope(|threads| {
            for id in ids {
                threads
                    .spawn(move || rig.admin("DELETE", &format!("/api/subscriptions/{id}"), Value::Null).expect(204));
            }
        })
    };
    let dropped = |url: &String| {
        http::call("GET", url, ADMIN_KEY, &Value::Null).json["registry"]["deliveries"]["dropped"].as_u64().unwrap()
    };
    // Ids are in the order of their partitions, so each half has some on either node.
    let [first, second] = [0, 1].map(|half| ids.iter().skip(half).step_by(2).cloned().collect::<Vec<_>>());
    delete(&cluster.rig, &first);
    let urls = cluster.urls("/debug/actors?workspace=none");
    until("the first half", || (urls.iter().map(dropped).sum::<u64>() == 12 * 300).then_some(()));

    let before = dropped(&urls[0]);
    cluster.node(1).stop(Signal::KILL);
    delete(&cluster.rig, &second);
    until("the second half", || (dropped(&urls[0]) == before + 12 * 300).then_some(()));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_listener_has_one_holder_and_one_place_on_every_node() {
    let mut cluster = Cluster::start(2, &[]);
    let arguments = [NOTE, "--name", "n"];
    let first = Listening::start(&cluster.others[0], &arguments);
    let mut second = Listening::spawn(&cluster.rig.process, &arguments);
    second.wait_to_say("Another client holds");
    cluster.rig.note("e1");
    assert_eq!(first.printed(1), ["e1"]);
    assert_eq!(cluster.rig.listener_when("n", "waiting", 0)["status"], "listening");
    cluster.rig.admin("POST", "/api/listeners/n/redeliver", json!({ "eventId": "e1" })).expect(202);
    assert_eq!(first.printed(2), ["e1", "e1"]);
    cluster.rig.listener_when("n", "waiting", 0);

    cluster.node(1).stop(Signal::KILL);
    cluster.rig.note("e2");
    assert_eq!(second.printed(1), ["e2"]);
    cluster.node(1).start();
    http::call("DELETE", &cluster.urls("/api/listeners/n")[1], ADMIN_KEY, &Value::Null).expect(204);
    assert_eq!(second.exit(), Some(1));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn each_event_is_in_one_digest_through_hand_overs() {
    let digest = "from = 'note.added'\ndigest = { quiet = '200ms', longest = '700ms', most = 40 }";
    let config = format!("{NOTE_TYPE}[[events]]\nname = '{}'\nscope = 'bursts:read'\n{digest}", derived::BURST);
    let mut cluster = Cluster::with_config(&config, 2, &[]);
    let agent = derived::reader(&cluster.rig);
    let cursor = agent.cursor(derived::BURST);
    let accepted = under_load(&cluster.urls("/ingest"), &cluster.rig.source.clone(), |wait_for_more| {
        // Each node owns the type at some time, and each leaves in both ways.
        for (index, signal) in [(0, Signal::TERM), (1, Signal::KILL), (0, Signal::KILL), (1, Signal::TERM)] {
            wait_for_more(300);
            cluster.node(index).stop(signal);
            wait_for_more(100);
            cluster.node(index).start_again();
            cluster.wait_for_balance(2);
        }
    });
    // A request that a kill cut off may have been stored too.
    let all = until("every event", || {
        let all = derived::digested(&agent, &cursor, accepted.len()).concat();
        let distinct: HashSet<_> = all.iter().collect();
        assert_eq!(distinct.len(), all.len());
        accepted.iter().all(|id| distinct.contains(id)).then_some(all.len())
    });
    assert!(all >= 1600);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn one_node_looks_at_a_source_and_each_item_is_one_event_through_hand_overs() {
    let api = fetched::Api::start();
    let mut cluster = Cluster::with_config(&api.source("every = '100ms'"), 2, &[]);
    let looks =
        |url: &String| http::call("GET", url, ADMIN_KEY, &Value::Null).text.contains("source_next_look_seconds{");
    let mut ids = Vec::new();
    for signal in [Signal::TERM, Signal::KILL] {
        let owner = until("one owner", || match cluster.urls("/metrics").iter().map(looks).collect::<Vec<_>>()[..] {
            [first, second] if first != second => Some(usize::from(second)),
            _ => None,
        });
        for url in cluster.urls("/api/sources") {
            until("its status", || {
                (http::call("GET", &url, ADMIN_KEY, &Value::Null).json["data"][0]["health"] == "healthy").then_some(())
            });
        }
        let mut add_item = || {
            ids.insert(0, ids.len());
            api.list(&ids);
        };
        add_item();
        cluster.node(owner).stop(signal);
        add_item();
        api.wait_for_look();
        cluster.node(owner).start_again();
        cluster.wait_for_balance(2);
    }
    assert_eq!(fetched::values(&cluster.rig, "id", 4), ["0", "1", "2", "3"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn every_node_knows_what_fails_and_what_has_ended_and_an_outage_is_told_once() {
    let mut cluster = Cluster::start(2, &[QUICK_RETRIES]);
    let agent = cluster.rig.login(json!({ "name": "a" }));
    let paths = cluster.subscribe_many(&agent);
    paths.iter().for_each(|path| cluster.rig.hook.on(path, |_| status(410)));
    cluster.rig.many(3, &json!({}));
    alerts::alerts(&cluster.rig, "rookery.callback.down", paths.len());
    let (rig, other) = (&cluster.rig, &cluster.others[0].url);
    let there = |method, path: &str| http::call(method, &format!("{other}{path}"), ADMIN_KEY, &json!({}));
    assert_eq!(there("GET", "/api/attention").expect(200)["data"][0]["count"], paths.len());
    let gone = &rig.subscriptions()[0];
    there("POST", &format!("/api/subscriptions/{gone}/pause")).expect(200);
    rig.note("waiting");
    there("DELETE", &format!("/api/subscriptions/{gone}")).expect(204);

    cluster.node(1).stop(Signal::TERM);
    cluster.wait_for_balance(1);
    let rig = &cluster.rig;
    until("the hand-over", || (rig.get("/api/attention")["data"][0]["count"] == paths.len() - 1).then_some(()));
    assert!(past::outcomes(&rig.get("/api/events/waiting")).contains(&"a dropped".into()));
    paths.iter().for_each(|path| rig.hook.on(path, |_| status(200)));
    rig.note("taken");
    alerts::alerts(rig, "rookery.callback.recovered", paths.len() - 1);
    assert_eq!(alerts::alerts(rig, "rookery.callback.down", 0).len(), paths.len());
}
