//! Wakes a node's tasks on the database's notifications. Each also polls, so a lost notification costs only time.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::database::Address;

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
        let own = node.to_string();
        loop {
            if let Ok((client, _, mut notifications)) = address.connect().await
                && client.batch_execute("LISTEN rookery_log; LISTEN rookery_nodes; LISTEN rookery_mail").await.is_ok()
            {
                while let Some(notification) = notifications.recv().await {
                    match (notification.channel(), notification.payload() == own) {
                        ("rookery_log", false) => self.log.raise(),
                        ("rookery_nodes", _) => self.nodes.raise(),
                        ("rookery_mail", true) => self.mail.raise(),
                        _ => {}
                    }
                }
            }
            tokio::time::sleep(Duration::from_millis(rand::random_range(500..1500))).await;
        }
    }
}
