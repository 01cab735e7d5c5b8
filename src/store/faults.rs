//! The real router on real stores, with a log whose reads panic or fail.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use actix_web::web::{self, Json};
use actix_web::{HttpRequest, HttpServer};
use async_trait::async_trait;
use rookery_actors::callback::{AddressGuard, Dialer};
use rookery_actors::metrics::Metrics;
use rookery_actors::model::catalog::{Catalog, EventType};
use rookery_actors::model::cursor::{Epochs, Position};
use rookery_actors::model::event::Event;
use rookery_actors::model::history::Entry;
use rookery_actors::model::key::Key;
use rookery_actors::model::login::Login;
use rookery_actors::model::subscription::{Partitions, Subscription, SubscriptionId};
use rookery_actors::router::{Parts, Router};
use rookery_actors::store::*;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use super::embedded::Embedded;
use crate::testing::{event, event_type, storage, subscription};

const PATIENCE: Duration = Duration::from_secs(60);

/// Runs `fault` on each event that is read. It is told whether that is for routing.
struct Faulty<F>(Arc<dyn EventLog>, F);

trait Fault: Fn(&Event, bool) -> StoreResult<()> + Send + Sync + 'static {}
impl<F: Fn(&Event, bool) -> StoreResult<()> + Send + Sync + 'static> Fault for F {}

#[async_trait]
impl<F: Fault> EventLog for Faulty<F> {
    async fn get(&self, position: Position) -> StoreResult<Option<Arc<Event>>> {
        let event = self.0.get(position).await?;
        event.iter().try_for_each(|event| self.1(event, false)).map(|()| event)
    }
    async fn append(&self, events: Vec<Event>) -> StoreResult<Vec<Appended>> {
        self.0.append(events).await
    }
    fn watch(&self) -> &watch::Sender<Bounds> {
        self.0.watch()
    }
    async fn bounds(&self) -> StoreResult<Bounds> {
        self.0.bounds().await
    }
    fn epochs(&self) -> Arc<Epochs> {
        self.0.epochs()
    }
    async fn read(&self, after: Position, limit: usize) -> StoreResult<Vec<Arc<Event>>> {
        let events = self.0.read(after, limit).await?;
        events.iter().try_for_each(|event| self.1(event, true)).map(|()| events)
    }
    async fn search(
        &self,
        keys: &[Key],
        range: RangeInclusive<Position>,
        order: Order,
        limit: usize,
    ) -> StoreResult<Vec<Position>> {
        self.0.search(keys, range, order, limit).await
    }
    async fn search_ids(&self, keys: RangeInclusive<Key>, limit: usize) -> StoreResult<Vec<Position>> {
        self.0.search_ids(keys, limit).await
    }
    async fn trim(&self, through: Position) -> StoreResult<()> {
        self.0.trim(through).await
    }
    async fn record(&self, entries: Vec<Entry>) -> StoreResult<()> {
        self.0.record(entries).await
    }
    async fn history(
        &self,
        range: RangeInclusive<Position>,
        only_failures: bool,
    ) -> StoreResult<(Vec<Entry>, Position)> {
        self.0.history(range, only_failures).await
    }
    async fn health(&self) -> StoreResult<()> {
        self.0.health().await
    }
}

/// Subscription 1 takes every event, and 2 those with the topic `a`.
struct Rig {
    store: Embedded,
    /// The path and event id of each delivery.
    received: mpsc::UnboundedReceiver<(String, String)>,
    _dir: tempfile::TempDir,
}

impl Rig {
    async fn new() -> Self {
        let (sender, received) = mpsc::unbounded_channel();
        let receive = move |request: HttpRequest, body: Json<Value>| {
            let _ = sender.send((request.path().to_owned(), body["eventId"].as_str().unwrap().to_owned()));
            std::future::ready("")
        };
        let receiver = HttpServer::new(move || actix_web::App::new().default_service(web::to(receive.clone())))
            .workers(1)
            .disable_signals()
            .bind("127.0.0.1:0")
            .unwrap();
        let address = receiver.addrs()[0];
        actix_web::rt::spawn(receiver.run());

        let dir = tempfile::tempdir().unwrap();
        let store = Embedded::open(&storage(dir.path()), &Default::default()).unwrap();
        for (number, arguments) in [(1, "{}"), (2, r#"{"topic":"a"}"#)] {
            let record = Subscription {
                arguments: arguments.into(),
                ..subscription(number, &format!("http://{address}/{number}"))
            };
            let write = SubscriptionWrite { id: record.id, old: None, new: Some(record.into()), limit: 9 };
            store.state.write_subscription(write).await.unwrap();
        }
        Self { store, received, _dir: dir }
    }

    /// With no retries, so that an attempt which counts as failed loses its event.
    async fn router(&self, fault: impl Fault) -> Router {
        let mut settings = crate::server::settings(&Default::default(), 64);
        settings.retries.delays.clear();
        let router = Router::start(Parts {
            settings,
            catalog: Catalog::new(vec![EventType::clone(&event_type())]),
            log: Arc::new(Faulty(self.store.log.clone(), fault)),
            state: self.store.state.clone(),
            dialer: Dialer::new(AddressGuard::open(), crate::tls::client([]).unwrap()),
            metrics: Metrics::new(&mut Default::default()),
            supervisor: Default::default(),
            peers: None,
        });
        let router = router.await.unwrap();
        let login = Login { id: "l".into(), workspace: "w".into(), scopes: vec!["s".into()], ..Login::default() };
        router.directory().put(&login).await.unwrap();
        router.owner.grant(Partitions::ALL, None);
        router.owner.adopt(Partitions::ALL).await.unwrap();
        router.recorder.checkpoint().await.unwrap();
        router
    }

    async fn next(&mut self) -> (String, String) {
        timeout(PATIENCE, self.received.recv()).await.unwrap().unwrap()
    }
}

#[actix_web::test]
async fn an_actor_that_panics_is_rebuilt_and_loses_nothing_and_the_others_do_not_notice() {
    let (mut rig, panics) = (Rig::new().await, AtomicU32::new(0));
    let router = rig.router(move |event: &Event, is_routing: bool| {
        assert!(is_routing || event.id.as_str() != "poison" || panics.fetch_add(1, SeqCst) >= 3, "a planned panic");
        Ok(())
    });
    let router = router.await;
    let ids: Vec<_> =
        (0..400).map(|number| if number == 200 { "poison".into() } else { format!("e{number}") }).collect();
    router
        .publish(ids.iter().map(|id| event(id, &json!({ "topic": if id == "poison" { "b" } else { "a" } }))).collect())
        .await
        .unwrap();
    let (mut first, mut second) = (HashSet::new(), Vec::new());
    while first.len() < 400 || second.len() < 399 {
        match rig.next().await {
            (path, id) if path == "/1" => _ = first.insert(id),
            (_, id) => second.push(id),
        }
        if second.len() % 40 == 0 {
            router.recorder.checkpoint().await.unwrap();
        }
    }
    let restarts =
        async |number| router.commands.inspect(SubscriptionId([number; 16]), 0).await.unwrap().unwrap().restarts;
    assert_eq!((restarts(1).await, restarts(2).await), (3, 0));
    assert_eq!(second.iter().collect::<HashSet<_>>().len(), second.len());
}

#[actix_web::test]
async fn a_panic_in_routing_is_reported_and_the_next_start_loses_nothing() {
    let mut rig = Rig::new().await;
    let router = rig.router(|_: &Event, _| panic!("a planned panic")).await;
    router.publish(vec![event("e", &json!({}))]).await.unwrap();
    assert_eq!(timeout(PATIENCE, router.supervisor().failed()).await.unwrap(), "`routing` has stopped");
    assert!(router.health().await.is_err());
    router.recorder.checkpoint().await.unwrap();
    rig.router(|_: &Event, _| Ok(())).await;
    assert_eq!(rig.next().await, ("/1".into(), "e".into()));
}

#[actix_web::test]
async fn a_read_that_fails_in_the_middle_of_a_large_body_costs_no_attempt() {
    let (mut rig, reads) = (Rig::new().await, Arc::new(AtomicU32::new(0)));
    let counted = reads.clone();
    // A new subscription's second attempt is doubtful, so it reads once to sign and once for each piece.
    let router = rig.router(move |event: &Event, is_routing: bool| {
        let fails = !is_routing && event.id.as_str() == "large" && counted.fetch_add(1, SeqCst) == 2;
        if fails { Err(StoreError::failed("a planned failure")) } else { Ok(()) }
    });
    let events = vec![event("small", &json!({})), event("large", &json!({ "text": "x".repeat(200_000) }))];
    router.await.publish(events).await.unwrap();
    assert_eq!([rig.next().await.1, rig.next().await.1], ["small", "large"]);
    assert!(reads.load(SeqCst) > 3);
}

#[actix_web::test]
async fn a_router_is_not_ready_while_routing_cannot_read_the_log() {
    let (mut rig, is_broken) = (Rig::new().await, Arc::new(AtomicBool::new(true)));
    let seen = is_broken.clone();
    let fail =
        move |_: &Event, _| if seen.load(SeqCst) { Err(StoreError::failed("a planned failure")) } else { Ok(()) };
    let router = rig.router(fail).await;
    router.health().await.unwrap();
    router.publish(vec![event("e", &json!({}))]).await.unwrap();
    timeout(PATIENCE, async { while router.health().await.is_ok() {} }).await.unwrap();
    is_broken.store(false, SeqCst);
    assert_eq!(rig.next().await.1, "e");
    router.health().await.unwrap();
}
