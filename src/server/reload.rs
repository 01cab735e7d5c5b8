//! Reads the configuration again while the router runs.

use actix_web::web::Data;
use anyhow::Result;
use async_trait::async_trait;
use rookery_actors::router::Router;

use crate::admin::Reload;
use crate::config::{self, Origin};
use crate::sources::fetched::Upstreams;
use crate::sources::{self, Sources};

pub struct Reloader {
    pub origin: Origin,
    pub router: Router,
    pub sources: Data<sources::State>,
    pub upstreams: Upstreams,
}

#[async_trait(?Send)]
impl Reload for Reloader {
    async fn reload(&self) -> Result<bool> {
        let (origin, upstreams) = (self.origin.clone(), self.upstreams.clone());
        let read = move || {
            let config = config::load(&origin)?;
            Sources::new(&config, &upstreams).map(|sources| (config.catalog, sources))
        };
        let (catalog, sources) = tokio::task::spawn_blocking(read).await??;
        let is_changed = self.router.reload(catalog).await?;
        self.sources.in_force.send_replace(sources);
        tracing::info!(is_changed, types = self.router.catalog().types().len(), "the catalog was reloaded");
        Ok(is_changed)
    }
}
