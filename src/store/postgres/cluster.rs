//! Keeps one node in its cluster: renews its lease, and takes and hands over partitions.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use rookery_actors::failure_log::FailureLog;
use rookery_actors::model::error::Chain;
use rookery_actors::model::subscription::Partitions;
use rookery_actors::router::{Command, Router};
use rookery_actors::store::StoreResult;
use tokio::sync::Mutex;

use super::Postgres;
use super::database::Database;
use super::leases::{CatalogSummary, LEASE, Leases, Member, share};
use super::signals::Signals;

const BEAT: Duration = Duration::from_secs(1);
/// A node stops beginning attempts this long before the database lets its lease lapse.
const MARGIN: Duration = Duration::from_secs(1);
/// After the database was away, the others get this long to renew before they are taken for dead.
const STEADY: Duration = Duration::from_secs(3);
const LAYOUT_TRIES: u32 = 5;

pub struct Node {
    router: Router,
    database: Database,
    leases: Arc<Leases>,
    signals: Arc<Signals>,
    listen: String,
    /// The partitions for which renewals extend the router's ownership.
    granted: Cell<Partitions>,
    owned_until: Cell<Instant>,
    /// When a renewal last failed.
    failed_at: Cell<Option<Instant>>,
    /// Whether some node may have stored a change without having it put in force here.
    must_reconcile: Cell<bool>,
    is_leaving: Cell<bool>,
    members: RefCell<Vec<Member>>,
    balancing: Mutex<()>,
    nodes: Gauge,
    partitions: Gauge,
    other_catalogs: Gauge,
}

impl Node {
    /// Returns once this node runs its share of the subscriptions, or the others are slow to hand it over.
    pub async fn join(
        store: &Postgres,
        router: Router,
        listen: String,
        metrics: &mut Registry,
    ) -> StoreResult<Rc<Self>> {
        let mut gauge = |name, help| {
            let gauge = Gauge::default();
            metrics.register(name, help, gauge.clone());
            gauge
        };
        let node = Rc::new(Self {
            router: router.clone(),
            database: store.database.clone(),
            leases: store.leases.clone(),
            signals: store.signals.clone(),
            listen,
            granted: Cell::default(),
            owned_until: Instant::now().into(),
            failed_at: None.into(),
            must_reconcile: false.into(),
            is_leaving: false.into(),
            members: RefCell::default(),
            balancing: Mutex::default(),
            nodes: gauge("cluster_nodes", "Nodes in the cluster"),
            partitions: gauge("cluster_partitions", "Partitions that run on this node, of 64"),
            other_catalogs: gauge("cluster_other_catalogs", "Nodes whose catalog differs from this node's"),
        });
        let supervisor = router.supervisor();
        actix_web::rt::spawn(
            supervisor.task("mail", store.mailbox.clone().serve(router.clone(), store.signals.clone())),
        );
        actix_web::rt::spawn(supervisor.task("lease", node.clone().keep_lease()));
        let began = Instant::now();
        while !node.balance().await? && began.elapsed() < STEADY {
            node.signals.nodes.wait(Duration::from_millis(100)).await;
        }
        actix_web::rt::spawn(supervisor.task("balancing", node.clone().keep_balance()));
        // A node that is busy taking partitions answers late, which is no reason for this one to fail.
        for tries_left in (0..LAYOUT_TRIES).rev() {
            match router.commands.ask_all(Command::LearnLayouts).await {
                Ok(_) => break,
                Err(error) if tries_left == 0 => return Err(error),
                Err(error) => {
                    tracing::warn!(error = %Chain(&error), "the other nodes are asked again to learn this catalog")
                }
            }
        }
        Ok(node)
    }

    /// Hands every partition over, each as soon as its attempts in flight have ended.
    pub async fn leave(&self) -> StoreResult<()> {
        self.is_leaving.set(true);
        self.database.end_back_off();
        let _balancing = self.balancing.lock().await;
        self.leases.announce(&CatalogSummary::of(&self.router.catalog()), true).await?;
        self.hand_over(self.router.owner.routing().await?.partitions).await
    }

    /// Ends the membership, once no request here waits for another node's reply.
    pub async fn sign_off(&self) -> StoreResult<()> {
        self.leases.leave().await
    }

    async fn keep_lease(self: Rc<Self>) {
        loop {
            tokio::time::sleep(BEAT).await;
            if self.renew().await.is_err() {
                self.failed_at.set(Some(Instant::now()));
                self.must_reconcile.set(true);
            }
        }
    }

    async fn renew(&self) -> StoreResult<()> {
        let asked = Instant::now();
        if self.leases.renew().await? {
            self.owned_until.set(self.owned_until.get().max(asked + LEASE - MARGIN));
            self.router.owner.grant(self.granted.get(), Some(self.owned_until.get()));
        }
        Ok(())
    }

    async fn keep_balance(self: Rc<Self>) {
        let mut failure_log = FailureLog::new("keeping in touch with the cluster");
        loop {
            self.signals.nodes.wait(BEAT / 2).await;
            let mut outcome = self.balance().await.map(drop);
            if outcome.is_ok() && self.must_reconcile.take() {
                outcome = self.router.owner.reconcile().await.inspect_err(|_| self.must_reconcile.set(true));
            }
            failure_log.note(&outcome);
        }
    }

    /// Moves what runs here toward this node's share, and returns whether it has that.
    async fn balance(&self) -> StoreResult<bool> {
        let _balancing = self.balancing.lock().await;
        if self.is_leaving.get() {
            return Ok(true);
        }
        if self.failed_at.get().is_none_or(|at| at.elapsed() > STEADY) {
            for node in self.leases.evict().await? {
                tracing::warn!(node, "a node's lease has lapsed, and its partitions go to the others");
            }
        }
        let share = share(&self.members().await?, self.leases.node);
        let own = self.leases.claim(share).await?;
        let running = self.router.owner.routing().await?.partitions;
        self.stop(running.without(own)).await?;
        let (kept, taken): (Partitions, _) = (own.iter().take(share).collect(), own.without(running));
        let taken = taken.without(own.without(kept));
        // Granted first, so that the actors need not wait for it. This also resumes a hand-over that was called off.
        self.granted.set(kept);
        self.router.owner.grant(kept, Some(self.owned_until.get()));
        if !taken.is_empty() {
            if let Err(error) = self.router.owner.adopt(taken).await {
                self.stop(taken).await?;
                return Err(error);
            }
            tracing::info!(count = taken.iter().count(), "this node has taken partitions");
        }
        self.partitions.set(kept.iter().count() as i64);
        self.hand_over(own.without(kept)).await?;
        Ok(kept.iter().count() == share)
    }

    /// The members, with this node among them under its present catalog.
    async fn members(&self) -> StoreResult<Vec<Member>> {
        let (catalog, mut members) = (CatalogSummary::of(&self.router.catalog()), self.leases.members().await?);
        match members.iter().find(|member| member.id == self.leases.node) {
            Some(own) if own.catalog == catalog => {}
            Some(_) => {
                self.leases.announce(&catalog, false).await?;
                members = self.leases.members().await?;
            }
            None => {
                if !self.members.borrow().is_empty() {
                    tracing::warn!("this node's lease has lapsed; it drops its partitions and joins again");
                    self.must_reconcile.set(true);
                }
                self.stop(Partitions::ALL).await?;
                self.leases.join(&self.listen, &catalog).await?;
                self.renew().await?;
                members = self.leases.members().await?;
            }
        }
        let before = self.members.replace(members.clone());
        let is_gone = |old: &Member| !old.is_leaving && members.iter().all(|member| member.id != old.id);
        self.must_reconcile.set(self.must_reconcile.get() || before.iter().any(is_gone));
        let others: Vec<_> =
            members.iter().filter(|member| member.catalog != catalog).map(|member| &member.address).collect();
        if self.other_catalogs.set(others.len() as i64) != others.len() as i64 && !others.is_empty() {
            tracing::warn!(nodes = ?others, "these nodes have another catalog than this one; give all the same configuration");
        }
        self.nodes.set(members.len() as i64);
        Ok(members)
    }

    async fn stop(&self, partitions: Partitions) -> StoreResult<()> {
        self.granted.set(self.granted.get().without(partitions));
        if partitions.is_empty() { Ok(()) } else { self.router.owner.release(partitions).await }
    }

    async fn hand_over(&self, mut partitions: Partitions) -> StoreResult<()> {
        self.granted.set(self.granted.get().without(partitions));
        let deadline = Instant::now() + self.router.settings().timeout;
        while !partitions.is_empty() {
            let busy = self.router.owner.wind_down(partitions, Duration::from_millis(100)).await?;
            let busy = if Instant::now() < deadline { busy } else { Partitions::default() };
            self.stop(partitions.without(busy)).await?;
            self.leases.give_up(partitions.without(busy)).await?;
            partitions = busy;
        }
        Ok(())
    }
}
