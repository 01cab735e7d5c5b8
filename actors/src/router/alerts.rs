//! Stores the events that tell of Rookery's own troubles.

use std::time::Duration;

use tokio::sync::mpsc;

use super::catalogs::Catalogs;
use crate::failure_log::FailureLog;
use crate::model::alert::Alert;
use crate::model::event::{Event, Submission};
use crate::shared::Shared;
use crate::store::{StoreError, StoreResult};

const STORED_AT_ONCE: usize = 500;
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The log drops an alert whose id it has, so one that is raised twice is one event.
pub async fn store(shared: &Shared, catalogs: &Catalogs, alerts: &[Alert]) -> StoreResult<()> {
    let (catalog, mut events) = (catalogs.for_sources.borrow().clone(), Vec::new());
    for alert in alerts {
        let mut data = alert.data.clone();
        if let Some(login) = alert.data["login"].as_str()
            && let Some(name) = shared.directory.login_name(login).await?
        {
            data["login_name"] = name.into();
        }
        let (workspace, data) = (&alert.workspace, &data.to_string());
        let submission = Submission { workspace, id: Some(alert.id.clone()), timestamp: None, data };
        let kind = catalog.get(alert.name()).map_err(StoreError::failed)?;
        events.push(Event::new(kind, submission).map_err(StoreError::failed)?);
    }
    shared.reader.log.append(events).await.map(drop)
}

/// Stores the alerts of actors and listeners, in their order, for as long as the router runs.
pub async fn store_raised(shared: &Shared, catalogs: &Catalogs, mut raised: mpsc::UnboundedReceiver<Alert>) {
    let (mut alerts, mut failure_log) = (Vec::new(), FailureLog::new("storing alerts"));
    while !alerts.is_empty() || raised.recv_many(&mut alerts, STORED_AT_ONCE).await > 0 {
        let outcome = store(shared, catalogs, &alerts).await;
        failure_log.note(&outcome);
        match outcome {
            Ok(()) => alerts.clear(),
            Err(_) => tokio::time::sleep(RETRY_AFTER).await,
        }
    }
}
