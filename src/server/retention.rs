//! Keeps a start without the configuration from cutting the log down to the default retention.

use std::time::Duration;

use humantime::format_duration;
use rookery_actors::store::{Directory, Record, StoreResult};
use serde::{Deserialize, Serialize};

use crate::config::{Origin, Storage};

/// The retention that was last chosen.
#[derive(Clone, Serialize, Deserialize)]
struct Retention(Duration);

impl Record for Retention {
    const KIND: &str = "retention";

    fn id(&self) -> &str {
        "all"
    }
}

pub async fn in_force(directory: &Directory, origin: &Origin, configured: Duration) -> StoreResult<Duration> {
    let is_chosen = origin.path().is_some() || configured != Storage::default().retention;
    if is_chosen {
        return directory.put(&Retention(configured)).await.map(|()| configured);
    }
    let Some(Retention(earlier)) = directory.get("all").await?.filter(|Retention(earlier)| *earlier > configured)
    else {
        return Ok(configured);
    };
    tracing::warn!("there is no configuration file, so events are kept for {} as before", format_duration(earlier));
    Ok(earlier)
}
