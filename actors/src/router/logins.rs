//! Puts changes to logins in force.

use std::sync::Arc;

use super::background::{Retrier, change_all, detached};
use super::commands::{Command, Commands};
use super::listeners::Listeners;
use crate::model::login::{FormerLogin, Login};
use crate::model::subscription::tag;
use crate::model::time::Moment;
use crate::shared::Shared;
use crate::store::StoreResult;

pub struct Logins {
    pub(super) shared: Arc<Shared>,
    pub(super) commands: Arc<Commands>,
    pub(super) listeners: Arc<Listeners>,
    pub(super) retrier: Retrier,
}

impl Logins {
    /// Changes, makes or removes a login, and returns once its subscriptions, streams and listeners, and those of its grants, obey.
    pub async fn change(
        self: &Arc<Self>,
        id: &str,
        mut change: impl FnMut(Option<Login>) -> Option<Login> + 'static,
    ) -> StoreResult<Option<Login>> {
        let (logins, id) = (self.clone(), id.to_owned());
        detached(async move {
            let changed = async {
                let mut before = None;
                let change = |old: Option<Login>| {
                    before.clone_from(&old);
                    change(old)
                };
                let login = logins.shared.directory.update(&id, change).await?;
                if let (Some(before), None) = (before, &login) {
                    logins.remember(before).await?;
                }
                logins.enforce(&id).await.map(|()| login)
            };
            let outcome = changed.await;
            if outcome.is_err() {
                logins.retrier.clone().retry(async move || logins.enforce(&id).await);
            }
            outcome
        })
        .await
    }

    async fn remember(&self, Login { id, name, .. }: Login) -> StoreResult<()> {
        self.shared.directory.put(&FormerLogin { id, name, at: Moment::now() }).await
    }

    async fn enforce(&self, id: &str) -> StoreResult<()> {
        let Shared { directory, state, .. } = &*self.shared;
        let grants = directory.all::<Login>(&[format!("parent:{id}")]).await?;
        for id in grants.iter().map(|grant| grant.id.as_str()).chain([id]) {
            self.commands.ask_all(Command::Recheck { login: id.into() }).await?;
            let subscriptions = state.subscriptions(&[tag::login(id)], None, usize::MAX).await?;
            change_all(subscriptions.into_iter().map(|record| self.commands.refresh(record.id, None))).await?;
            if directory.login(id).await?.is_none() {
                self.listeners.remove_all_of(id).await?;
            }
        }
        if !grants.is_empty() && directory.get::<Login>(id).await?.is_none() {
            for grant in grants {
                self.remember(grant.clone()).await?;
                directory.remove::<Login>(&grant.id).await?;
            }
        }
        Ok(())
    }
}
