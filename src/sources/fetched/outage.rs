//! Raises one alert when a source begins to fail and one when it works again, across restarts and nodes.

use rookery_actors::model::alert::{Alert, Topic};
use rookery_actors::model::time::Moment;
use rookery_actors::router::Router;
use rookery_actors::store::{Record, StoreResult};
use serde::{Deserialize, Serialize};

use crate::config::source::Fetched;

#[derive(Serialize, Deserialize)]
struct Outage {
    source: String,
    since: Moment,
}

impl Record for Outage {
    const KIND: &str = "source_outage";

    fn id(&self) -> &str {
        &self.source
    }
}

/// Doing this twice for one state changes nothing.
pub async fn tell(router: &Router, source: &Fetched, is_failing: bool) -> StoreResult<()> {
    let (directory, name) = (router.directory(), &source.name);
    let alert = |topic, since| router.alert(Alert::of_source(topic, &source.workspace, name, since));
    if is_failing {
        let begin = |old: Option<Outage>| old.or(Some(Outage { source: name.clone(), since: Moment::now() }));
        // The log drops a repeat only within retention.
        let is_recent = |outage: &Outage| Moment::now().since(outage.since) < router.settings().retention;
        if let Some(Outage { since, .. }) = directory.update(name, begin).await?.filter(is_recent) {
            alert(Topic::SourceFailing, since).await?;
        }
    } else if let Some(Outage { since, .. }) = directory.get(name).await? {
        alert(Topic::SourceRecovered, since).await?;
        directory.remove::<Outage>(name).await?;
    }
    Ok(())
}
