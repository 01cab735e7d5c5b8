//! Makes the events of derived types. Each type follows the log, on the router that owns its partition.

mod follower;
mod groups;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use self::follower::Follower;
use super::background::change_all;
use super::catalogs::Catalogs;
use crate::model::catalog::{Catalog, EventType};
use crate::model::cursor::Position;
use crate::shared::Shared;
use crate::store::{Directory, EventLog, Record, StoreResult};

/// How soon a router notices that it has got a type's partition.
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// How far a derived type has come.
#[derive(Clone, Serialize, Deserialize)]
pub struct Place {
    name: String,
    /// Every origin event up to here is in an event of the type, or does not pass its `where`.
    pub floor: Position,
}

impl Record for Place {
    const KIND: &str = "derived";

    fn id(&self) -> &str {
        &self.name
    }
}

fn derived_types(catalog: &Catalog) -> impl Iterator<Item = (&Arc<EventType>, &Arc<EventType>)> {
    catalog.types().iter().filter_map(|kind| Some((kind, catalog.get(kind.definition.from.as_ref()?).ok()?)))
}

/// Gives each new derived type its place, before the catalog is in force, so that it misses no event from then on.
pub(super) async fn place_new(directory: &Directory, log: &dyn EventLog, catalog: &Catalog) -> StoreResult<()> {
    let head = log.bounds().await?.head;
    let place = async |name: &String| {
        let new = Place { name: name.clone(), floor: head };
        directory.update(name, |old| old.or(Some(new.clone()))).await
    };
    change_all(derived_types(catalog).map(|(kind, _)| place(&kind.name))).await
}

/// Keeps a follower for each derived type of this router. One whose type or origin has changed begins anew.
pub(super) async fn run(shared: Arc<Shared>, catalogs: Arc<Catalogs>) {
    let mut changes = catalogs.for_sources.subscribe();
    let mut running = HashMap::<String, (Follower, AbortOnDropHandle<()>)>::new();
    loop {
        let catalog = changes.borrow_and_update().clone();
        let mut earlier = std::mem::take(&mut running);
        for (kind, origin) in derived_types(&catalog) {
            let follower = Follower { shared: shared.clone(), kind: kind.clone(), origin: origin.clone() };
            if !shared.ownership.holds(follower.id()) {
                continue;
            }
            let task = match earlier.remove(&kind.name).filter(|(old, _)| old.has_rules_of(&follower)) {
                // It has panicked, and the supervisor ends the process when this returns.
                Some((_, task)) if task.is_finished() => return,
                Some((_, task)) => task,
                None => AbortOnDropHandle::new(actix_rt::spawn(follower.clone().run())),
            };
            running.insert(kind.name.clone(), (follower, task));
        }
        drop(earlier);
        let _ = tokio::time::timeout(LOOK_EVERY, changes.changed()).await;
    }
}
