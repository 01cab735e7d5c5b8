//! A node's row and its partitions in the database, and the rule by which nodes share them out.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;
use rookery_actors::model::catalog::Catalog;
use rookery_actors::model::subscription::Partitions;
use rookery_actors::store::StoreResult;
use sha2::{Digest, Sha256};

use super::bigint;
use super::database::Database;
use crate::store::FORMAT;

/// With a second for the others to notice, a dead node's partitions run elsewhere after 11 s.
pub const LEASE: Duration = Duration::from_secs(10);
/// A renewal goes out every second, so it is the first to notice a silence. This leaves time for another.
pub const RENEWAL_TIMEOUT: Duration = Duration::from_secs(4);

/// What a node tells the others about its catalog.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CatalogSummary {
    pub hash: String,
    pub vocabulary: BTreeSet<String>,
}

impl CatalogSummary {
    pub fn of(catalog: &Catalog) -> Self {
        let mut types: Vec<_> = catalog.types().iter().map(|kind| format!("{:?}", kind.definition)).collect();
        types.sort();
        Self { hash: hex::encode(&Sha256::digest(types.concat())[..8]), vocabulary: vocabulary(catalog).collect() }
    }
}

/// The names of a catalog's types and filters.
pub fn vocabulary(catalog: &Catalog) -> impl Iterator<Item = String> {
    catalog.types().iter().flat_map(|kind| {
        kind.definition.filters.keys().map(|filter| format!("{}/{filter}", kind.name)).chain([kind.name.clone()])
    })
}

#[derive(Clone, Debug, Default)]
pub struct Member {
    pub id: i64,
    pub address: String,
    pub catalog: CatalogSummary,
    pub is_leaving: bool,
}

/// How many partitions `node` should have, among members in the order of their joining.
///
/// An owner ends subscriptions that its catalog does not allow. So the oldest node's catalog rules until a
/// node brings one with all of its types and filters and more, and nodes with any other own nothing.
pub fn share(members: &[Member], node: i64) -> usize {
    let staying = members.iter().filter(|member| !member.is_leaving);
    let vocabularies = staying.clone().map(|member| &member.catalog.vocabulary);
    let ruling = vocabularies.reduce(|ruling, later| if later.is_superset(ruling) { later } else { ruling });
    let owners: Vec<_> = staying.filter(|member| Some(&member.catalog.vocabulary) == ruling).collect();
    let rank = owners.iter().position(|member| member.id == node);
    rank.map_or(0, |rank| Partitions::COUNT / owners.len() + usize::from(rank < Partitions::COUNT % owners.len()))
}

pub struct Leases {
    pub node: i64,
    database: Database,
    /// A connection that no load can keep from a renewal.
    reserved: Database,
    fences: Mutex<[i64; Partitions::COUNT]>,
}

impl Leases {
    pub fn new(node: i64, database: Database, reserved: Database) -> Self {
        Self { node, database, reserved, fences: Mutex::new([-1; Partitions::COUNT]) }
    }

    /// The number of each partition, and the fence under which this node took it.
    pub fn fences(&self, partitions: Partitions) -> (Vec<i16>, Vec<i64>) {
        let fences = self.fences.lock();
        partitions.iter().map(|number| (number as i16, fences[number])).unzip()
    }

    /// A node that had this node's address and has no connection left was its earlier run, and need not be waited for.
    pub async fn join(&self, listen: &str, catalog: &CatalogSummary) -> StoreResult<()> {
        let sql = "
            WITH own AS (SELECT $2::text || ' via ' || coalesce(host(inet_client_addr()), 'a local socket') AS address),
            earlier AS (
                DELETE FROM nodes WHERE address = (SELECT address FROM own) AND is_steady()
                AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'rookery-' || id)
            ) INSERT INTO nodes (id, address, expires, catalog_hash, vocabulary, format_version)
            SELECT $1, address, now() + make_interval(secs => $3), $4, $5, $6 FROM own
            ON CONFLICT DO NOTHING RETURNING pg_notify('rookery_nodes', '')";
        let vocabulary: Vec<_> = catalog.vocabulary.iter().collect();
        let params: super::database::Params =
            &[&self.node, &listen, &LEASE.as_secs_f64(), &catalog.hash, &vocabulary, &bigint(FORMAT)];
        self.database.query(sql, params).await.map(drop)
    }

    /// Returns false if the others have taken this node for dead.
    pub async fn renew(&self) -> StoreResult<bool> {
        let sql = "UPDATE nodes SET expires = now() + make_interval(secs => $2) WHERE id = $1 RETURNING 1";
        Ok(!self.reserved.query(sql, &[&self.node, &LEASE.as_secs_f64()]).await?.is_empty())
    }

    pub async fn announce(&self, catalog: &CatalogSummary, is_leaving: bool) -> StoreResult<()> {
        let sql = "UPDATE nodes SET catalog_hash = $2, vocabulary = $3, is_leaving = $4 WHERE id = $1
                   RETURNING pg_notify('rookery_nodes', '')";
        let vocabulary: Vec<_> = catalog.vocabulary.iter().collect();
        self.database.query(sql, &[&self.node, &catalog.hash, &vocabulary, &is_leaving]).await.map(drop)
    }

    pub async fn leave(&self) -> StoreResult<()> {
        let sql = "DELETE FROM nodes WHERE id = $1 RETURNING pg_notify('rookery_nodes', '')";
        self.database.query(sql, &[&self.node]).await.map(drop)
    }

    /// Removes the nodes whose lease has lapsed and returns their addresses. Their connections are ended, since
    /// those of a frozen node may hold locks.
    pub async fn evict(&self) -> StoreResult<Vec<String>> {
        let end =
            "SELECT pg_terminate_backend(pid) FROM nodes JOIN pg_stat_activity ON application_name = 'rookery-' || id
                   WHERE expires < now() AND id <> $1 AND is_steady() AND usename = current_user";
        let remove = "DELETE FROM nodes WHERE expires < now() AND id <> $1 AND is_steady()
                      RETURNING address, pg_notify('rookery_nodes', '')";
        let sweep = "WITH unread AS (DELETE FROM mail WHERE recipient NOT IN (SELECT id FROM nodes))
                     DELETE FROM rate_limits WHERE full_at < (extract(epoch FROM now()) - 60) * 1000000";
        self.database.query(end, &[&self.node]).await?;
        let removed = self.database.query(remove, &[&self.node]).await?;
        self.database.query(sweep, &[]).await?;
        Ok(removed.iter().map(|row| row.get(0)).collect())
    }

    pub async fn members(&self) -> StoreResult<Vec<Member>> {
        let sql = "SELECT id, address, catalog_hash, vocabulary, is_leaving FROM nodes ORDER BY joined, id";
        let member = |row: &tokio_postgres::Row| Member {
            id: row.get(0),
            address: row.get(1),
            catalog: CatalogSummary {
                hash: row.get(2),
                vocabulary: row.get::<_, Vec<String>>(3).into_iter().collect(),
            },
            is_leaving: row.get(4),
        };
        Ok(self.database.query(sql, &[]).await?.iter().map(member).collect())
    }

    /// Takes free partitions until this node has `share` of them, and returns all that it has.
    pub async fn claim(&self, share: usize) -> StoreResult<Partitions> {
        let sql = "
            WITH own AS (SELECT number, fence FROM partitions WHERE node = $1), taken AS (
                UPDATE partitions SET node = $1, fence = fence + 1 WHERE number = ANY(ARRAY(
                    SELECT number FROM partitions WHERE node IS NULL ORDER BY number
                    LIMIT greatest(0, $2 - (SELECT count(*) FROM own)) FOR UPDATE SKIP LOCKED
                )) RETURNING number, fence
            ) SELECT * FROM own UNION ALL SELECT * FROM taken";
        let rows = self.database.query(sql, &[&self.node, &bigint(share)]).await?;
        let mut fences = self.fences.lock();
        let note = |row: &tokio_postgres::Row| {
            let number = row.get::<_, i16>(0) as usize;
            fences[number] = row.get(1);
            number
        };
        Ok(rows.iter().map(note).collect())
    }

    pub async fn give_up(&self, partitions: Partitions) -> StoreResult<()> {
        let sql = "UPDATE partitions SET node = NULL WHERE node = $1 AND number = ANY($2)
                   RETURNING pg_notify('rookery_nodes', '')";
        self.database.query(sql, &[&self.node, &self.fences(partitions).0]).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(catalogs: &[&str]) -> Vec<usize> {
        let member = |(id, words): (usize, &&str)| Member {
            id: id as i64,
            catalog: CatalogSummary {
                vocabulary: words.chars().map(String::from).collect(),
                ..CatalogSummary::default()
            },
            is_leaving: words.is_empty(),
            ..Member::default()
        };
        let members: Vec<_> = catalogs.iter().enumerate().map(member).collect();
        members.iter().map(|member| share(&members, member.id)).collect()
    }

    #[test]
    fn partitions_go_to_the_nodes_whose_catalog_ends_no_subscription() {
        assert_eq!(shares(&["ab", "ab", "ab"]), [22, 21, 21]);
        assert_eq!(shares(&["", "ab", "ab"]), [0, 32, 32]);
        assert_eq!(shares(&["ab", "ab", "abc"]), [0, 0, 64]);
        assert_eq!(shares(&["ab", "a", "xyz", "ab"]), [32, 0, 0, 32]);
        assert_eq!(shares(&[""]), [0]);
    }
}
