//! The events of one request: checked one by one, within the limits, and stored whole or not at all.

use std::fmt::Write;
use std::sync::Arc;

use rookery_actors::model::catalog::{Catalog, EventType};
use rookery_actors::model::event::{BadPayload, Event, Submission};

use crate::config::Limits;
use crate::context::App;
use crate::web::problem::Problem;

/// Each is an entry of the index. That takes about as long to write as the most events of a request do.
const LISTED_VALUES: usize = 300_000;
/// How many times `limits.ingest_bytes` the payloads may have together. A map can copy one field into each of them.
const GROWTH: usize = 4;

pub struct Batch {
    pub catalog: Arc<Catalog>,
    pub events: Vec<Event>,
    most_events: usize,
    most_bytes: usize,
    listed_values: usize,
    bytes: usize,
}

fn excess(what: String) -> Problem {
    Problem::too_large(format!("The request has more than {what}; split it."))
}

impl Batch {
    pub fn new(app: &App) -> Self {
        Self::within(&app.config.limits, app.router.catalog())
    }

    pub fn within(limits: &Limits, catalog: Arc<Catalog>) -> Self {
        let (most_events, most_bytes) = (limits.ingest_events, GROWTH * limits.ingest_bytes);
        Self { catalog, events: Vec::new(), most_events, most_bytes, listed_values: 0, bytes: 0 }
    }

    pub fn require_room_for(&self, count: usize) -> Result<(), Problem> {
        if self.events.len() + count > self.most_events {
            return Err(excess(format!("{} events, which is limits.ingest_events", self.most_events)));
        }
        Ok(())
    }

    pub fn push(&mut self, event: Event) -> Result<(), Problem> {
        self.listed_values += event.listed_values();
        self.bytes += event.data.len();
        if self.listed_values > LISTED_VALUES {
            return Err(excess(format!("{LISTED_VALUES} values in lists that filters read")));
        } else if self.bytes > self.most_bytes {
            return Err(excess(format!("{} bytes of payloads", self.most_bytes)));
        }
        self.events.push(event);
        Ok(())
    }
}

/// The errors of `checked` and its like are clauses about one event. This makes them whole.
pub fn about_event(index: usize, problem: Problem) -> Problem {
    let detail = format!("The event at index {index} was refused, because {}. Nothing was stored.", problem.detail);
    Problem { index: Some(index), detail, ..problem }
}

pub fn checked(kind: &EventType, submission: Submission) -> Result<Event, Problem> {
    Event::new(kind, submission).map_err(|error| match &error {
        BadPayload::Json(_) => Problem::bad_request(error.to_string()),
        BadPayload::TooManyValues => Problem::too_large(error.to_string()),
        BadPayload::NotAnObject => Problem::unprocessable(error.to_string()),
        BadPayload::Schema { pointer, .. } => {
            Problem { pointer: Some(pointer.as_str().into()), ..Problem::unprocessable(error.to_string()) }
        }
    })
}

/// For a payload that Rookery has added members to. A type whose schema forbids those gets the `plain` one.
pub fn checked_or(kind: &EventType, submission: Submission, plain: Option<&str>) -> Result<Event, Problem> {
    let plain = plain.filter(|plain| plain.len() != submission.data.len());
    let fallback = plain.map(|data| Submission { data, id: submission.id.clone(), ..submission });
    // An error below the top is about a value, and stands.
    let retry = |problem: Problem| {
        fallback
            .filter(|_| problem.pointer.as_deref() == Some(""))
            .and_then(|plain| checked(kind, plain).ok())
            .ok_or(problem)
    };
    checked(kind, submission).or_else(retry)
}

/// Returns the answer's body.
pub async fn store(app: &App, events: Vec<Event>) -> Result<String, Problem> {
    let stored = if events.is_empty() { Vec::new() } else { app.router.publish(events).await? };
    let mut answer = String::with_capacity(16 + 80 * stored.len());
    answer.push_str(r#"{"events":["#);
    for (index, (id, acceptance)) in stored.iter().enumerate() {
        let comma = if index == 0 { "" } else { "," };
        let _ = write!(answer, r#"{comma}{{"eventId":"{id}","status":"{}"}}"#, acceptance.name());
    }
    answer.push_str("]}");
    Ok(answer)
}
