//! Wakes a node's tasks on the database's notifications. Each also polls, so a lost notification costs only time.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::TryFutureExt;
use tokio::sync::Notify;

use super::database::{Address, WORK_TIMEOUT};

#[derive(Default)]
pub struct Signal(Notify);

impl Signal {
    pub fn raise(&self) {
        self.0.notify_one();
    }

    pub async fn wait(&self, at_most: Duration) {
        let _ = tokio::time::timeout(at_most, self.0.notified()).await;
    }
}

#[derive(Default)]
pub struct Signals {
    /// Another node has appended.
    pub log: Signal,
    /// A node has joined, or given up partitions.
    pub nodes: Signal,
    /// There is mail for this node.
    pub mail: Signal,
}

impl Signals {
    pub async fn listen(self: Arc<Self>, address: Address, node: i64) {
        loop {
            let _ = self.listen_once(&address, &node.to_string()).await;
            tokio::time::sleep(Duration::from_millis(rand::random_range(500..1500))).await;
        }
    }

    /// Returns when its connection has closed.
    async fn listen_once(&self, address: &Address, own: &str) -> Result<()> {
        let mut session = address.connect().await?;
        let listen = session.client.batch_execute("LISTEN rookery_log; LISTEN rookery_nodes; LISTEN rookery_mail");
        address.within(WORK_TIMEOUT, listen.err_into()).await?;
        while let Some(notification) = session.notifications.recv().await {
            match (notification.channel(), notification.payload() == own) {
                ("rookery_log", false) => self.log.raise(),
                ("rookery_nodes", _) => self.nodes.raise(),
                ("rookery_mail", true) => self.mail.raise(),
                _ => {}
            }
        }
        Ok(())
    }
}
