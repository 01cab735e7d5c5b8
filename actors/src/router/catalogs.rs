//! The catalog in force, and the layouts and scopes that its types have had.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::model::catalog::{Catalog, Layout};
use crate::store::{Directory, Record, StoreResult};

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

/// The name of every type that a catalog has had.
pub async fn every_type(directory: &Directory) -> StoreResult<Vec<String>> {
    Ok(directory.get::<Layouts>("all").await?.unwrap_or_default().0.into_keys().collect())
}

/// Stores the catalog's layouts and scopes before any event or subscription can have them, and learns the earlier ones.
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
    Ok(Arc::new(catalog))
}
