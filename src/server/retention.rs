//! Keeps a missing file or line from cutting the log down to the default retention.

use std::time::Duration;

use humantime::format_duration;
use rookery_actors::store::{Directory, Record, StoreResult};
use serde::{Deserialize, Serialize};

use crate::config::Config;

/// The retention that was last chosen.
#[derive(Clone, Serialize, Deserialize)]
struct Retention(Duration);

impl Record for Retention {
    const KIND: &str = "retention";

    fn id(&self) -> &str {
        "all"
    }
}

pub async fn in_force(directory: &Directory, config: &Config) -> StoreResult<Duration> {
    let configured = config.storage.retention;
    if let Some(Retention(earlier)) = directory.get("all").await?.filter(|Retention(earlier)| *earlier > configured) {
        let before = format_duration(earlier);
        if !config.gives_retention {
            tracing::warn!("storage.retention is not set, so events are kept for {before} as before");
            return Ok(earlier);
        }
        tracing::warn!(
            "storage.retention was {before}; events that are older than the new one leave, even undelivered"
        );
    }
    directory.put(&Retention(configured)).await.map(|()| configured)
}
