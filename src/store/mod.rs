//! The storage back ends, and what they share.

mod batch;
mod codec;
#[cfg(test)]
mod contract;
pub mod embedded;
#[cfg(test)]
mod faults;
mod recent;
mod turns;

use std::path::Path;

use anyhow::{Result, bail};
use rookery_actors::cursor::Position;
use rookery_actors::store::Order;

/// The version of everything stored. A change to a stored form raises it and brings a migration.
const FORMAT: u64 = 1;

fn require_format(store: &str, found: u64) -> Result<()> {
    if found != FORMAT {
        bail!(
            "the {store} has format version {found}, and this Rookery reads version {FORMAT}; run the release that wrote it, or a later one"
        );
    }
    Ok(())
}

/// Makes new names in a folder durable.
pub fn sync_folder(folder: &Path) -> std::io::Result<()> {
    std::fs::File::open(folder)?.sync_all()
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
