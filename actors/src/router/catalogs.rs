//! The catalog in force, and the layouts, scopes, outlines and filters that its types have had.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::background::change_all;
use crate::model::catalog::{Catalog, Definition, EventType, Layout, Outline};
use crate::model::time::Moment;
use crate::store::{Bounds, Directory, EventLog, Record, StoreResult};

/// Selectors learn of a new catalog before sources do, so that none misses an event of a new layout.
pub struct Catalogs {
    pub for_selectors: ArcSwap<Catalog>,
    pub for_sources: watch::Sender<Arc<Catalog>>,
}

impl Catalogs {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { for_selectors: ArcSwap::new(catalog.clone()), for_sources: watch::Sender::new(catalog) }
    }
}

/// The field layouts that the types of stored events have had.
#[derive(Default, Serialize, Deserialize)]
struct Layouts(BTreeMap<String, Vec<Layout>>);

impl Record for Layouts {
    const KIND: &str = "layouts";

    fn id(&self) -> &str {
        "all"
    }
}

/// The scopes that types have had.
#[derive(Default, Serialize, Deserialize)]
struct Scopes(BTreeMap<String, BTreeSet<String>>);

impl Record for Scopes {
    const KIND: &str = "scopes";

    fn id(&self) -> &str {
        "all"
    }
}

/// An outline that a type's payloads have had. The id is the type's name and the version.
#[derive(Clone, Serialize, Deserialize)]
struct Version {
    id: String,
    outline: Outline,
}

impl Record for Version {
    const KIND: &str = "outline";

    fn id(&self) -> &str {
        &self.id
    }
}

/// What has decided which of a type's events match, newest first: each a definition, with when it came into force.
#[derive(Serialize, Deserialize)]
struct Filters {
    name: String,
    eras: Vec<(Moment, Value)>,
}

impl Record for Filters {
    const KIND: &str = "filters";

    fn id(&self) -> &str {
        &self.name
    }
}

fn filters_of(EventType { definition, .. }: &EventType) -> Value {
    let Definition { name, filters, actor, from, .. } = definition;
    json!({ "name": name, "scope": "past", "filters": filters, "actor": actor, "from": from })
}

async fn share_filters(directory: &Directory, kind: &EventType) -> StoreResult<()> {
    const ERAS: usize = 32;
    let own = filters_of(kind);
    let add = |known: Option<Filters>| {
        let mut eras = known.map(|known| known.eras).unwrap_or_default();
        if eras.first().is_none_or(|(_, latest)| *latest != own) {
            eras.truncate(ERAS - 1);
            eras.insert(0, (Moment::now(), own.clone()));
        }
        Some(Filters { name: kind.name.clone(), eras })
    };
    directory.update(&kind.name, add).await.map(drop)
}

/// The type with the filters that it had at an earlier time, also if it is gone.
pub async fn type_at(
    directory: &Directory,
    catalog: &Catalog,
    name: &str,
    time: Moment,
) -> StoreResult<Option<Arc<EventType>>> {
    let eras = directory.get::<Filters>(name).await?.map(|known| known.eras).unwrap_or_default();
    let (present, then) = (catalog.get(name).ok(), eras.iter().find(|(since, _)| *since <= time).or(eras.last()));
    Ok(match then.filter(|(_, then)| present.is_none_or(|present| filters_of(present) != *then)) {
        Some((_, then)) => Definition::deserialize(then).ok().and_then(|then| EventType::new(then).ok()).map(Arc::new),
        None => present.cloned(),
    })
}

/// Reads the type's versions in their order, and stores its own as the next unless it is among them.
async fn share_outline(directory: &Directory, kind: &mut EventType) -> StoreResult<()> {
    let (own, mut known) = (kind.outline.clone(), Vec::new());
    loop {
        let id = format!("{}/{}", kind.name, known.len());
        let next = (!known.contains(&own)).then(|| Version { id: id.clone(), outline: own.clone() });
        let Some(stored) = directory.update(&id, |stored| stored.or(next.clone())).await? else { break };
        known.push(stored.outline);
    }
    kind.learn_versions(&known);
    Ok(())
}

/// Finds the layouts in the log if their record is gone, as after a salvage. Newer filters would miss older events.
pub async fn recover_layouts(directory: &Directory, log: &dyn EventLog) -> StoreResult<()> {
    let Bounds { trimmed: mut after, head } = log.bounds().await?;
    if after == head || directory.get::<Layouts>("all").await?.is_some() {
        return Ok(());
    }
    let mut found = BTreeSet::<(String, Layout)>::new();
    while after < head {
        let events = log.read(after, usize::MAX).await?;
        let whole = events.iter().filter(|event| !event.is_damaged());
        found.extend(whole.map(|event| (event.name.clone(), event.layout().map(Into::into).collect())));
        after = events.last().map_or(head, |last| last.position);
    }
    let add = |known: Option<Layouts>| {
        let mut known = known.unwrap_or_default();
        found.iter().for_each(|(name, layout)| known.0.entry(name.clone()).or_default().push(layout.clone()));
        Some(known)
    };
    directory.update("all", add).await.map(drop)
}

/// The name of every type that a catalog has had.
pub async fn every_type(directory: &Directory) -> StoreResult<Vec<String>> {
    Ok(directory.get::<Layouts>("all").await?.unwrap_or_default().0.into_keys().collect())
}

/// Stores the catalog's layouts, scopes, outlines and filters before any event or subscription can have them, and learns the earlier ones.
pub async fn with_history(directory: &Directory, mut catalog: Catalog) -> StoreResult<Arc<Catalog>> {
    let share = |known: Option<Layouts>| {
        let mut known = known.unwrap_or_default();
        catalog.share_layouts(&mut known.0);
        Some(known)
    };
    directory.update("all", share).await?;
    let share = |known: Option<Scopes>| {
        let mut known = known.unwrap_or_default();
        catalog.share_scopes(&mut known.0);
        Some(known)
    };
    directory.update("all", share).await?;
    change_all(catalog.types_mut().map(|kind| share_outline(directory, kind))).await?;
    change_all(catalog.types().iter().map(|kind| share_filters(directory, kind))).await?;
    Ok(Arc::new(catalog))
}
