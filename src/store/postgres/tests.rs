//! These need PostgreSQL's programs, and start a server of their own.

use std::sync::Arc;

use rookery_actors::model::error::Chain;
use rookery_actors::store::{Checkpoint, EventLog, StateStore};
use serde_json::json;

use super::leases::CatalogSummary;
use super::*;
use crate::store::contract;
use crate::testing::postgres::Server;
use crate::testing::{event, storage};

async fn open(server: &Server) -> Result<Postgres> {
    Postgres::open(&server.url("postgres"), &storage("unused".as_ref()), Sealer::new([1; 32]), &Default::default())
        .await
}

async fn open_as_owner(server: &Server) -> Postgres {
    let store = open(server).await.unwrap();
    store.leases.join("here", &CatalogSummary::default()).await.unwrap();
    assert_eq!(store.leases.claim(Partitions::COUNT).await.unwrap(), Partitions::ALL);
    store
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_storage_contract_holds() {
    let (server, mut open) = (Server::start(&[]), None::<Postgres>);
    contract::check(async || {
        if let Some(store) = open.take() {
            store.leases.leave().await.unwrap();
        }
        let store = open.insert(open_as_owner(&server).await);
        (store.log.clone() as _, store.state.clone() as _)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_node_whose_lease_has_lapsed_has_its_checkpoint_refused() {
    let server = Server::start(&[]);
    let checkpoint = |routed| Checkpoint { partitions: Partitions::ALL, routed, rows: Arc::default() };
    let frozen = open_as_owner(&server).await;
    frozen.state.checkpoint(checkpoint(1)).await.unwrap();
    server.sql("postgres", "DELETE FROM rookery.nodes");
    let successor = open_as_owner(&server).await;
    let refusal = Chain(&frozen.state.checkpoint(checkpoint(2)).await.unwrap_err()).to_string();
    assert!(refusal.contains("this node has lost its lease"), "{refusal}");
    assert_eq!((frozen.leases.renew().await.unwrap(), successor.state.routed().await.unwrap()), (false, 1));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn nodes_that_append_together_leave_no_gap_and_store_each_id_once() {
    let server = Server::start(&[]);
    let nodes = futures_util::future::try_join_all((0..3).map(|_| open(&server))).await.unwrap();
    let append_all = async |store: &Postgres| {
        let mut stored = 0;
        for id in 0..100 {
            let appended = store.log.append([id.to_string(), String::new()].map(|id| event(&id, &json!({}))).into());
            stored += appended.await.unwrap().iter().filter(|appended| appended.position.is_some()).count();
        }
        stored
    };
    assert_eq!(futures_util::future::join_all(nodes.iter().map(append_all)).await.iter().sum::<usize>(), 400);
    for store in &nodes {
        assert_eq!(store.log.bounds().await.unwrap().head, 400);
        for after in 0..400 {
            assert_eq!(store.log.read(after, 1).await.unwrap()[0].position, after + 1);
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn retention_drops_partitions_of_the_table() {
    let server = Server::start(&[]);
    let settings = Storage { retention: std::time::Duration::ZERO, ..storage("unused".as_ref()) };
    let log =
        &Postgres::open(&server.url("postgres"), &settings, Sealer::new([1; 32]), &Default::default()).await.unwrap();
    let tables = || server.sql("postgres", "SELECT tablename FROM pg_tables WHERE tablename ~ '^events_' ORDER BY 1");
    for _ in 0..3 {
        log.log.append(vec![event("", &json!({})); 2]).await.unwrap();
        log.log.trim(0).await.unwrap();
    }
    assert_eq!(tables(), "events_0\nevents_2\nevents_4\nevents_6");
    log.log.trim(3).await.unwrap();
    assert_eq!(tables(), "events_2\nevents_4\nevents_6");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_newer_format_is_refused() {
    let server = Server::start(&[]);
    open(&server).await.unwrap();
    server.sql("postgres", "UPDATE rookery.store SET format_version = format_version + 1");
    assert!(
        open(&server)
            .await
            .err()
            .unwrap()
            .to_string()
            .contains(&format!("the database has format version {}", crate::store::FORMAT + 1))
    );
}
