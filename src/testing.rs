//! Shared pieces of this crate's unit tests.

#[allow(dead_code, reason = "the black-box tests use the rest")]
#[path = "../tests/black_box/support/postgres.rs"]
pub mod postgres;

use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use proptest::test_runner::{Config, RngSeed};
use rookery_actors::model::catalog::EventType;
use rookery_actors::model::dialect::Dialect;
use rookery_actors::model::event::{Event, EventId, Submission};
use rookery_actors::model::secret::SigningSecret;
use rookery_actors::model::subscription::{Status, Subscription, SubscriptionId};
use rookery_actors::model::time::Moment;
use rookery_actors::model::url::CallbackUrl;
use serde_json::{Value, json};

use crate::config::Storage;

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(8750), failure_persistence: None, ..Config::default() }
}

pub const NAME: &str = "note";

pub fn event_type() -> Arc<EventType> {
    let definition = json!({ "name": NAME, "scope": "s", "filters": { "topic": {} } });
    EventType::new(serde_json::from_value(definition).unwrap()).unwrap().into()
}

/// An event in the workspace `w`. An empty id is none.
pub fn event(id: &str, data: &Value) -> Event {
    static KIND: LazyLock<Arc<EventType>> = LazyLock::new(event_type);
    let id = (!id.is_empty()).then(|| EventId::given(id));
    Event::new(&KIND, Submission { workspace: "w", id, timestamp: None, data: &data.to_string() }).unwrap()
}

/// A subscription of the login `l` to every event of that workspace.
pub fn subscription(number: u8, url: &str) -> Subscription {
    Subscription {
        id: SubscriptionId([number; 16]),
        generation: rand::random(),
        revision: rand::random(),
        login: "l".into(),
        workspace: "w".into(),
        organization: "o".into(),
        client: None,
        name: NAME.into(),
        arguments: "{}".into(),
        url: CallbackUrl::parse(url, true).unwrap(),
        dialect: Dialect::Draft,
        secret: SigningSecret::parse(&format!("whsec_{}", "A".repeat(32))).unwrap(),
        old_secret: None,
        created_at: Moment(1),
        lease_end: Moment::now() + Duration::from_secs(3600),
        start: 0,
        status: Status::Active,
        pause: Default::default(),
        schema_version: 0,
    }
}

pub fn storage(dir: &Path) -> Storage {
    Storage {
        dir: dir.into(),
        min_free: bytesize::ByteSize(0),
        cache: bytesize::ByteSize::kib(256),
        ..Storage::default()
    }
}
