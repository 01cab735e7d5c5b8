//! The real router on real stores, with a log that makes actors panic.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use actix_web::web::{self, Json};
use actix_web::{HttpRequest, HttpServer};
use async_trait::async_trait;
use rookery_actors::callback::{AddressGuard, Dialer};
use rookery_actors::catalog::{Catalog, EventType};
use rookery_actors::cursor::{Epochs, Position};
use rookery_actors::event::Event;
use rookery_actors::history::Entry;
use rookery_actors::key::Key;
use rookery_actors::login::Login;
use rookery_actors::metrics::Metrics;
use rookery_actors::router::{Parts, Router};
use rookery_actors::store::*;
use rookery_actors::subscription::{Partitions, Subscription, SubscriptionId};
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

use super::embedded::Embedded;
use crate::testing::{event, event_type, storage, subscription};

/// Panics in whoever reads the event with the id `poison`, a number of times.
struct Poisoned(Arc<dyn EventLog>, AtomicU32);

#[async_trait]
impl EventLog for Poisoned {
    async fn get(&self, position: Position) -> StoreResult<Option<Arc<Event>>> {
        let event = self.0.get(position).await?;
        let is_poison = event.as_ref().is_some_and(|event| event.id.as_str() == "poison");
        assert!(
            !is_poison || self.1.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_err(),
            "a planned panic"
        );
        Ok(event)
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
        self.0.read(after, limit).await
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

#[actix_web::test]
async fn an_actor_that_panics_is_rebuilt_and_loses_nothing_and_the_others_do_not_notice() {
    let (sender, mut received) = mpsc::unbounded_channel();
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
    let store = Embedded::open(&storage(dir.path())).unwrap();
    let router = Router::start(Parts {
        settings: crate::app::settings(&Default::default(), 64),
        catalog: Catalog::new(vec![EventType::clone(&event_type())]),
        log: Arc::new(Poisoned(store.log.clone(), 3.into())),
        state: store.state.clone(),
        dialer: Dialer::new(AddressGuard::open(), crate::tls::client([]).unwrap()),
        metrics: Metrics::new(&mut Default::default()),
        peers: None,
    });
    let router = router.await.unwrap();
    router
        .directory()
        .put(&Login { id: "l".into(), workspace: "w".into(), scopes: vec!["s".into()], ..Login::default() })
        .await
        .unwrap();
    for (number, arguments) in [(1, "{}"), (2, r#"{"topic":"a"}"#)] {
        let record =
            Subscription { arguments: arguments.into(), ..subscription(number, &format!("http://{address}/{number}")) };
        store
            .state
            .write_subscription(SubscriptionWrite { id: record.id, old: None, new: Some(record.into()), limit: 9 })
            .await
            .unwrap();
    }
    router.grant(Partitions::ALL, None);
    router.adopt(Partitions::ALL).await.unwrap();
    router.checkpoint().await.unwrap();

    let ids: Vec<_> =
        (0..400).map(|number| if number == 200 { "poison".into() } else { format!("e{number}") }).collect();
    router
        .publish(ids.iter().map(|id| event(id, &json!({ "topic": if id == "poison" { "b" } else { "a" } }))).collect())
        .await
        .unwrap();
    let (mut first, mut second) = (std::collections::HashSet::new(), Vec::new());
    while first.len() < 400 || second.len() < 399 {
        match tokio::time::timeout(Duration::from_secs(60), received.recv()).await.unwrap().unwrap() {
            (path, id) if path == "/1" => _ = first.insert(id),
            (_, id) => second.push(id),
        }
        if second.len() % 40 == 0 {
            router.checkpoint().await.unwrap();
        }
    }
    let restarts = async |number| router.inspect(SubscriptionId([number; 16]), 0).await.unwrap().unwrap().restarts;
    assert_eq!((restarts(1).await, restarts(2).await), (3, 0));
    assert_eq!(second.iter().collect::<std::collections::HashSet<_>>().len(), second.len());
}
