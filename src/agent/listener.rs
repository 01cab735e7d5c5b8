//! The client of a listener, which `rookery listen` and the watches of coding agents share.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use awc::http::Method;
use futures_util::StreamExt;
use rookery_actors::model::json;
use rookery_actors::model::listener::Outcome;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::client::{Client, Refused, target};
use crate::own::listeners::{HEARTBEAT, PAGE_EVENTS};
use crate::web::frames::Splitter;

/// Longer than a cluster takes to give up on a node that does not answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const FRAME_BYTES: usize = 1 << 20;
pub const BATCH_EVENTS: usize = 10_000;
const BATCH_BYTES: usize = 64 * 1024 * 1024;

#[derive(Clone)]
pub struct Listener {
    pub client: Client,
    pub name: String,
    /// For an operator's key.
    pub workspace: Option<String>,
    /// What this client calls itself. It takes the hold from an earlier connection of the same name.
    pub holder: String,
    pub wants_payloads: bool,
}

#[derive(Deserialize)]
pub struct Opened {
    pub types: Vec<String>,
    #[serde(rename = "new")]
    pub is_new: bool,
    pub truncated: bool,
}

/// The open request that holds a listener.
pub struct Connection {
    response: awc::ClientResponse,
    splitter: Splitter,
    messages: Vec<String>,
}

pub struct Event {
    pub id: String,
    pub name: String,
    /// The whole event, as JSON.
    pub text: Box<str>,
}

/// Events that were taken, oldest first.
#[derive(Default)]
pub struct Batch {
    pub events: Vec<Event>,
    pub receipt: Receipt,
    /// Whether events among these have left retention or are damaged.
    pub truncated: bool,
    bytes: usize,
}

/// Names a batch to the router.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    events: Vec<String>,
    through: Option<String>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && !self.truncated
    }

    pub fn is_full(&self, limit: usize) -> bool {
        self.events.len() >= limit || self.bytes >= BATCH_BYTES
    }
}

/// Whether an error means that the listener is gone for good, or the key is.
pub fn is_final(error: &anyhow::Error) -> bool {
    matches!(Refused::status_of(error), Some(401 | 410))
}

pub async fn in_time<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(ANSWER_TIMEOUT, request).await.ok().context("the router does not answer")?
}

impl Listener {
    fn path(&self, action: &str) -> String {
        target("/self/listeners", &[&self.name, action], &[("workspace", &self.workspace)])
    }

    /// `request` has the terms, if it is to make or change the listener.
    pub async fn connect(&self, mut request: Value) -> Result<(Connection, Opened)> {
        request["client"] = self.holder.as_str().into();
        in_time(async {
            let response = self.client.send(self.client.request(Method::POST, &self.path("hold")), request.to_string());
            let mut connection =
                Connection { response: response.await?, splitter: Splitter::default(), messages: Vec::new() };
            let opened = connection.next().await.and_then(|first| serde_json::from_str(&first).ok());
            Ok((connection, opened.context("the answer is not a listener's; is that a Rookery router?")?))
        })
        .await
    }

    /// Adds to `batch` until it has `limit` events, or all that there are. Returns when to look again, if the
    /// login's budget is used up.
    pub async fn take(&self, batch: &mut Batch, limit: usize) -> Result<Option<Duration>> {
        #[derive(Deserialize)]
        struct Page {
            events: Vec<Item>,
            through: String,
            has_more: bool,
            truncated: bool,
            retry_after_ms: Option<u64>,
        }
        #[derive(Deserialize)]
        struct Item {
            receipt: String,
            event: Box<RawValue>,
        }
        let mut retry_after = None;
        while !batch.is_full(limit) {
            let room = limit - batch.events.len();
            let request = json!({ "limit": room, "after": batch.receipt.through, "payloads": self.wants_payloads });
            let answer = in_time(self.client.text(Method::POST, &self.path("take"), request.to_string())).await?;
            let page: Page = serde_json::from_str(&answer)?;
            ensure!(page.events.len() <= room, "the router sent more events than were asked for");
            for Item { receipt, event } in page.events {
                let member = |key| serde_json::from_str(json::member(event.get(), key).unwrap_or_default());
                batch.events.push(Event { id: member("eventId")?, name: member("name")?, text: event.into() });
                batch.receipt.events.push(receipt);
            }
            batch.bytes += answer.len();
            batch.truncated |= page.truncated;
            batch.receipt.through = Some(page.through);
            if !page.has_more {
                retry_after = page.retry_after_ms.map(Duration::from_millis);
                break;
            }
        }
        // The next look begins at the listener's place again, and so sees what is redelivered meanwhile.
        if batch.is_empty() {
            *batch = Batch::default();
        }
        Ok(retry_after)
    }

    pub async fn settle(&self, receipt: &Receipt, outcome: Outcome, reason: &str) -> Result<()> {
        let mut rest = receipt.events.as_slice();
        loop {
            let (receipts, later) = rest.split_at(rest.len().min(PAGE_EVENTS));
            let through = receipt.through.as_ref().filter(|_| later.is_empty());
            let request = json!({ "outcome": outcome, "receipts": receipts, "through": through, "reason": reason });
            in_time(self.client.text(Method::POST, &self.path("settle"), request.to_string())).await?;
            if later.is_empty() {
                return Ok(());
            }
            rest = later;
        }
    }

    pub async fn remove(&self) -> Result<()> {
        in_time(self.client.text(Method::DELETE, &self.path(""), "")).await.map(drop)
    }
}

impl Connection {
    /// Each message after the first means that there may be events. `None` once the request has ended or fallen silent.
    pub async fn next(&mut self) -> Option<String> {
        while self.messages.is_empty() {
            let bytes = tokio::time::timeout(3 * HEARTBEAT, self.response.next()).await.ok()??.ok()?;
            let frames = self.splitter.push(&bytes, FRAME_BYTES)?;
            self.messages.extend(frames.into_iter().rev().filter_map(|frame| frame.data));
        }
        self.messages.pop()
    }
}
