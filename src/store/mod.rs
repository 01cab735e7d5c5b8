//! The storage back ends, and what they share.

mod batch;
mod codec;
#[cfg(test)]
mod contract;
mod damage;
pub mod embedded;
#[cfg(test)]
mod faults;
pub mod postgres;
mod rate_limit;
mod recent;
mod record;
mod stamp;
mod upgrade;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use prometheus_client::registry::Registry;
use rookery_actors::model::cursor::Position;
use rookery_actors::model::time::Moment;
use rookery_actors::store::{EventLog, Order, Record, StateStore, StoreError, StoreResult};
use rookery_actors::supervisor::Supervisor;
use serde::{Deserialize, Serialize};

use self::embedded::Embedded;
use self::postgres::Postgres;
use crate::config::Storage;
use crate::secrets::{SECRET_VARIABLE, Sealer};

/// The version of everything stored. A change to a stored form raises it and brings a migration.
const FORMAT: u64 = 2;
/// A segment of the log is sealed after this share of the retention time, so that space is freed in small steps.
const SEGMENTS_PER_RETENTION: u32 = 12;
/// The most positions in one row of an index.
const ROW_POSITIONS: usize = 256;

/// When a salvage last may have lost records. Revocations of an issuer's tokens may be among them.
#[derive(Serialize, Deserialize)]
pub struct Salvage(pub Moment);

impl Salvage {
    pub const ID: &str = "latest";
}

impl Record for Salvage {
    const KIND: &str = "salvage";

    fn id(&self) -> &str {
        Self::ID
    }
}

pub enum Store {
    Embedded(Embedded),
    Postgres(Postgres),
}

impl Store {
    pub async fn open(settings: &Storage, supervisor: &Supervisor) -> Result<Self> {
        let Some(url) = &settings.postgres else { return Embedded::open(settings, supervisor).map(Self::Embedded) };
        let sealer = Sealer::find(&settings.dir)?.with_context(|| {
            format!(
                "the secret key is missing; give every node the same one in {SECRET_VARIABLE}, which `openssl rand -base64 32` can make"
            )
        })?;
        Postgres::open(url, settings, sealer, supervisor).await.map(Self::Postgres)
    }

    pub fn parts(&self) -> (Arc<dyn EventLog>, Arc<dyn StateStore>, Sealer) {
        match self {
            Self::Embedded(store) => (store.log.clone(), store.state.clone(), store.sealer.clone()),
            Self::Postgres(store) => (store.log.clone(), store.state.clone(), store.sealer.clone()),
        }
    }

    pub fn register(&self, metrics: &mut Registry) {
        let damage = match self {
            Self::Embedded(store) => store.log.damage(),
            Self::Postgres(store) => &store.log.damage,
        };
        metrics.register("damaged_events", "Stored events that were found damaged", damage.found.clone());
    }

    pub fn cluster(&self) -> Option<&Postgres> {
        if let Self::Postgres(store) = self { Some(store) } else { None }
    }
}

fn require_within(max_size: Option<ByteSize>, bytes: u64) -> StoreResult<()> {
    match max_size {
        Some(max_size) if bytes >= max_size.0 => Err(StoreError::Full(format!(
            "the event log has reached storage.max_size ({max_size}), and has room again as events leave retention"
        ))),
        _ => Ok(()),
    }
}

fn require_format(store: &str, found: u64) -> Result<()> {
    if found > FORMAT {
        bail!(
            "the {store} has format version {found}, and this Rookery reads up to version {FORMAT}; run the release that wrote it, or a later one"
        );
    }
    Ok(())
}

/// The first `limit` of the positions in that order, each once.
fn first_positions(mut positions: Vec<Position>, order: Order, limit: usize) -> Vec<Position> {
    positions.sort();
    positions.dedup();
    if order == Order::NewestFirst {
        positions.reverse();
    }
    positions.truncate(limit);
    positions
}
