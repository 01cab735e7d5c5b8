//! Reads the configuration again while the router runs.

use anyhow::Result;
use async_trait::async_trait;
use rookery_actors::router::Router;

use crate::admin::Reload;
use crate::config::{self, Origin};

pub struct Reloader {
    pub origin: Origin,
    pub router: Router,
}

#[async_trait(?Send)]
impl Reload for Reloader {
    async fn reload(&self) -> Result<bool> {
        let origin = self.origin.clone();
        let config = tokio::task::spawn_blocking(move || config::load(&origin)).await??;
        let is_changed = self.router.reload(config.catalog).await?;
        tracing::info!(is_changed, types = self.router.catalog().types().len(), "the catalog was reloaded");
        Ok(is_changed)
    }
}
