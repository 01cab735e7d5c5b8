//! What the core needs from storage: an event log and a state store.
//!
//! Every write here is on disk when it returns, unless its description says otherwise.

mod directory;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub use self::directory::{Directory, Record};
use crate::model::cursor::{Epochs, Position};
pub use crate::model::error::{StoreError, StoreResult};
use crate::model::event::{Event, EventId};
use crate::model::history::Entry;
use crate::model::key::Key;
use crate::model::progress::Progress;
use crate::model::subscription::{Partitions, Subscription, SubscriptionId};
use crate::model::time::Moment;

/// The log holds the events after `trimmed`, up to `head`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bounds {
    pub trimmed: Position,
    pub head: Position,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Appended {
    pub id: EventId,
    /// `None` for a repeat of an event that the log already has.
    pub position: Option<Position>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    OldestFirst,
    NewestFirst,
}

#[async_trait]
pub trait EventLog: Send + Sync {
    /// Stores all of `events` or none, leaving out repeats of a (workspace, name, id) that it holds.
    async fn append(&self, events: Vec<Event>) -> StoreResult<Vec<Appended>>;

    /// The bounds as this process knows them, and their changes.
    fn watch(&self) -> &watch::Sender<Bounds>;

    /// The bounds, including every append that has returned anywhere.
    async fn bounds(&self) -> StoreResult<Bounds>;

    /// The epochs of every position that this process knows.
    fn epochs(&self) -> Arc<Epochs>;

    /// The next events held after `after`, as many as are cheap to read and at most `limit`.
    async fn read(&self, after: Position, limit: usize) -> StoreResult<Vec<Arc<Event>>>;

    /// The event at `position`, unless it has left retention.
    async fn get(&self, position: Position) -> StoreResult<Option<Arc<Event>>>;

    /// The first `limit` positions in `range` of events that have one of `keys`.
    async fn search(
        &self,
        keys: &[Key],
        range: RangeInclusive<Position>,
        order: Order,
        limit: usize,
    ) -> StoreResult<Vec<Position>>;

    /// The positions of up to `limit` events that have an id key in `keys`.
    async fn search_ids(&self, keys: RangeInclusive<Key>, limit: usize) -> StoreResult<Vec<Position>>;

    /// Forgets the events up to `through` that a checkpoint has passed, with their history, and frees their space.
    async fn trim(&self, through: Position) -> StoreResult<()>;

    /// Adds to the history of attempts, without waiting for the disk.
    async fn record(&self, entries: Vec<Entry>) -> StoreResult<()>;

    /// The history of the events in `range`, or only their failures and redeliveries. It may stop at
    /// an earlier event to bound its work, and returns the last position that it covered.
    async fn history(
        &self,
        range: RangeInclusive<Position>,
        only_failures: bool,
    ) -> StoreResult<(Vec<Entry>, Position)>;

    /// Why an append would be refused now, if it would. It waits for the writer as an append does.
    async fn health(&self) -> StoreResult<()>;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Document {
    pub tags: Vec<String>,
    pub body: String,
}

/// Replaces a document, if it still is `old`.
#[derive(Debug)]
pub struct DocumentWrite {
    pub kind: &'static str,
    pub id: String,
    pub old: Option<Arc<Document>>,
    pub new: Option<Document>,
    /// Whether it is read with `fixed_document`.
    pub is_fixed: bool,
}

/// Replaces a subscription, if it still has the revision `old`. A new generation is stored with its first progress.
#[derive(Debug)]
pub struct SubscriptionWrite {
    pub id: SubscriptionId,
    pub old: Option<u64>,
    pub new: Option<Arc<Subscription>>,
    /// How many subscriptions the organization may have, if this adds one.
    pub limit: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Written {
    Done,
    Conflict,
    NoRoom,
}

/// What one subscription has unsettled. It is ignored unless `generation` is the stored one.
#[derive(Clone, Debug)]
pub struct Row {
    pub id: SubscriptionId,
    pub generation: u64,
    pub progress: Option<Progress>,
}

/// Says that in `partitions`, everything up to `routed` is settled but for what stored rows and `rows` name.
/// A `routed` below the stored one leaves that as it is.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub partitions: Partitions,
    pub routed: Position,
    pub rows: Arc<Vec<Row>>,
}

/// A subscription as of its latest checkpoint.
#[derive(Clone, Debug)]
pub struct Saved {
    pub subscription: Arc<Subscription>,
    pub progress: Option<Progress>,
    pub routed: Position,
}

#[async_trait]
pub trait StateStore: Send + Sync {
    async fn subscription(&self, id: SubscriptionId) -> StoreResult<Option<Arc<Subscription>>>;

    /// Up to `limit` subscriptions that have all of `tags`, in the order of their ids.
    async fn subscriptions(
        &self,
        tags: &[String],
        after: Option<SubscriptionId>,
        limit: usize,
    ) -> StoreResult<Vec<Arc<Subscription>>>;

    /// How many subscriptions take up room in an organization.
    async fn room_taken(&self, organization: &str) -> StoreResult<u64>;

    async fn write_subscription(&self, write: SubscriptionWrite) -> StoreResult<Written>;

    /// Stores all of the checkpoint or none of it.
    async fn checkpoint(&self, checkpoint: Checkpoint) -> StoreResult<()>;

    /// The position up to which every partition has been routed and checkpointed.
    async fn routed(&self) -> StoreResult<Position>;

    async fn saved(&self, id: SubscriptionId) -> StoreResult<Option<Saved>>;

    async fn saved_in(&self, partitions: Partitions) -> StoreResult<Vec<Saved>>;

    async fn document(&self, kind: &'static str, id: &str) -> StoreResult<Option<Arc<Document>>>;

    /// Reads a document that is only ever made and removed, which a store may cache.
    async fn fixed_document(&self, kind: &'static str, id: &str) -> StoreResult<Option<Arc<Document>>> {
        self.document(kind, id).await
    }

    /// Up to `limit` documents that have all of `tags`, in the order of their ids.
    async fn documents(
        &self,
        kind: &'static str,
        tags: &[String],
        after: &str,
        limit: usize,
    ) -> StoreResult<Vec<Arc<Document>>>;

    /// Returns false if the document was not `old`.
    async fn write_document(&self, write: DocumentWrite) -> StoreResult<bool>;

    /// A rate limit: spends one of the `per_minute` tokens that `key` has, or says how long to wait. Need not survive a restart.
    async fn take_token(&self, key: &str, per_minute: u64, now: Moment) -> StoreResult<Result<(), Duration>>;

    /// Why a write would fail now, if it would.
    async fn health(&self) -> StoreResult<()>;
}
