//! Commands between nodes. They travel through the database, so nodes need no way to reach each other.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;
use rookery_actors::model::catalog::Catalog;
use rookery_actors::model::subscription::SubscriptionId;
use rookery_actors::router::{Command, Peers, Reply, Router};
use rookery_actors::store::{StoreError, StoreResult};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};

use super::database::Database;
use super::leases::{LEASE, vocabulary};
use super::signals::Signals;

/// Long enough for a dead node's lease to lapse and its partitions to be taken.
const REPLY_TIMEOUT: Duration = LEASE.saturating_mul(2);
const POLL_EVERY: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
enum Message {
    Ask { from: i64, ticket: u64, command: Command },
    Answer { ticket: u64, reply: StoreResult<Reply> },
}

pub struct Mailbox {
    database: Database,
    node: i64,
    catalog: OnceLock<watch::Receiver<Arc<Catalog>>>,
    awaited: Mutex<FxHashMap<u64, oneshot::Sender<StoreResult<Reply>>>>,
}

impl Mailbox {
    pub fn new(database: Database, node: i64) -> Self {
        Self { database, node, catalog: OnceLock::new(), awaited: Mutex::default() }
    }

    /// Carries out the commands that come for this node, and passes on the replies to its own.
    pub(super) async fn serve(self: Arc<Self>, router: Router, signals: Arc<Signals>) {
        self.catalog.get_or_init(|| router.catalog_changes());
        loop {
            signals.mail.wait(POLL_EVERY).await;
            self.awaited.lock().retain(|_, asker| !asker.is_closed());
            let take = "DELETE FROM mail WHERE recipient = $1 RETURNING body";
            for row in self.database.query(take, &[&self.node]).await.unwrap_or_default() {
                match serde_json::from_str(row.get(0)) {
                    Ok(Message::Ask { from, ticket, command }) => {
                        let (mailbox, router) = (self.clone(), router.clone());
                        actix_web::rt::spawn(async move {
                            mailbox
                                .send(from, &Message::Answer { ticket, reply: router.commands.execute(&command).await })
                                .await
                        });
                    }
                    Ok(Message::Answer { ticket, reply }) => {
                        if let Some(asker) = self.awaited.lock().remove(&ticket) {
                            let _ = asker.send(reply);
                        }
                    }
                    Err(error) => tracing::warn!(%error, "another node sent a command that this release cannot read"),
                }
            }
        }
    }

    async fn send(&self, to: i64, message: &Message) -> StoreResult<()> {
        let sql = "INSERT INTO mail VALUES ($1, $2) RETURNING pg_notify('rookery_mail', recipient::text)";
        self.database.query(sql, &[&to, &serde_json::to_string(message).map_err(StoreError::failed)?]).await.map(drop)
    }

    /// Returns `None` if the node has left or its lease has lapsed.
    async fn ask(&self, node: i64, command: &Command, began: Instant) -> StoreResult<Option<Reply>> {
        let (ticket, (reply, mut answer)) = (rand::random(), oneshot::channel());
        self.awaited.lock().insert(ticket, reply);
        self.send(node, &Message::Ask { from: self.node, ticket, command: command.clone() }).await?;
        loop {
            if let Ok(reply) = tokio::time::timeout(Duration::from_millis(250), &mut answer).await {
                return reply.map_err(StoreError::failed)?.map(Some);
            }
            if self.database.query("SELECT FROM nodes WHERE id = $1", &[&node]).await?.is_empty() {
                return Ok(None);
            }
            require_time_left(began)?;
        }
    }
}

fn require_time_left(began: Instant) -> StoreResult<()> {
    if began.elapsed() < REPLY_TIMEOUT {
        Ok(())
    } else {
        Err(StoreError::failed("another node did not answer in time"))
    }
}

#[async_trait]
impl Peers for Mailbox {
    async fn ask_owner(&self, id: SubscriptionId, command: &Command) -> StoreResult<Reply> {
        // An owner whose catalog is poorer than this node's is about to hand over, and would hold a new subscription.
        let sql = "SELECT node, vocabulary <@ $2 AND NOT vocabulary @> $2 FROM partitions JOIN nodes ON id = node
                   WHERE number = $1";
        let own: Vec<_> = self.catalog.get().map(|catalog| vocabulary(&catalog.borrow()).collect()).unwrap_or_default();
        let (is_refresh, began) = (matches!(command, Command::Refresh(..)), Instant::now());
        loop {
            match self.database.query(sql, &[&(id.partition() as i16), &own]).await?.pop() {
                Some(owner) if is_refresh && owner.get(1) => {}
                Some(owner) => match self.ask(owner.get(0), command, began).await? {
                    None | Some(Reply::NotHere) => {}
                    Some(reply) => return Ok(reply),
                },
                // Whoever takes the partition reads the store afresh.
                None if is_refresh => return Ok(Reply::NotHere),
                None => {}
            }
            require_time_left(began)?;
            tokio::time::sleep((began.elapsed() / 4).clamp(Duration::from_millis(10), POLL_EVERY)).await;
        }
    }

    async fn ask_others(&self, command: &Command) -> StoreResult<Vec<Reply>> {
        let (others, began) =
            (self.database.query("SELECT id FROM nodes WHERE id <> $1", &[&self.node]).await?, Instant::now());
        let replies = others.iter().map(|row| self.ask(row.get(0), command, began));
        Ok(futures_util::future::try_join_all(replies).await?.into_iter().flatten().collect())
    }
}
