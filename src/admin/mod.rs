//! The operator's routes, and what they share: who is asking, and pages of lists.

pub mod actions;
pub mod attention;
pub mod debug;
pub mod deliveries;
mod derivations;
pub mod events;
mod explain;
mod handovers;
pub mod keys;
pub mod listeners;
pub mod logins;
pub mod past;
pub mod pauses;
pub mod refusals;
pub mod sample;
pub mod search;
pub mod sources;
pub mod subscriptions;
mod system;
mod warnings;

use actix_web::dev::Payload;
use actix_web::web::ServiceConfig;
use actix_web::{FromRequest, HttpRequest};
use async_trait::async_trait;
use futures_util::future::LocalBoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use prometheus_client::registry::Registry;
use rookery_actors::model::json::excerpt;
use rookery_actors::store::StoreResult;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use utoipa::{IntoParams, ToSchema};

use crate::config::DEFAULT_WORKSPACE;
use crate::context::App;
use crate::keys::{Key, KeyKind};
use crate::store::Store;
use crate::web::bearer;
use crate::web::problem::Problem;

pub struct State {
    pub store: Store,
    pub metrics: Registry,
    pub reloader: Box<dyn Reload>,
}

#[async_trait(?Send)]
pub trait Reload: Send + Sync {
    /// Reads the configuration again and puts its catalog and sources in force. Returns whether the catalog has changed.
    async fn reload(&self) -> anyhow::Result<bool>;
}

/// Lists each handler once, for the router and for `/openapi.json` alike.
macro_rules! handlers {
    ($($module:ident::$handler:ident),* $(,)?) => {
        #[derive(utoipa::OpenApi)]
        #[openapi(paths($($module::$handler),*), components(schemas(Problem)))]
        struct Api;

        pub fn routes(routes: &mut ServiceConfig) {
            $(routes.service($module::$handler);)*
        }
    };
}

handlers![
    logins::create_login,
    logins::list_logins,
    logins::change_login,
    logins::revoke_login,
    logins::revoke_subject,
    keys::create_source_key,
    keys::list_source_keys,
    keys::delete_source_key,
    keys::create_operator_key,
    keys::list_operator_keys,
    keys::delete_operator_key,
    subscriptions::list_subscriptions,
    past::list_ended,
    refusals::list_refusals,
    attention::list_concerns,
    subscriptions::delete_subscription,
    actions::retry_now,
    actions::redeliver,
    actions::send_test,
    listeners::list_listeners,
    listeners::show_listener,
    listeners::redeliver_to_listener,
    listeners::delete_listener,
    pauses::pause_webhook,
    pauses::resume_webhook,
    pauses::pause_listener,
    pauses::resume_listener,
    sources::list_sources,
    events::list_events,
    events::emit_events,
    events::show_event,
    debug::list_actors,
    debug::show_actor,
    system::show_catalog,
    system::reload_catalog,
    system::end_held,
    system::back_up,
    system::metrics,
    system::healthz,
    system::readyz,
    system::openapi,
];

/// Somebody with the admin key, or with an operator's key for one workspace.
#[derive(Clone, Debug)]
pub struct Operator {
    pub key: Option<Key>,
}

impl Operator {
    pub async fn find(app: &App, key: &str) -> StoreResult<Option<Self>> {
        if bool::from(Sha256::digest(key).ct_eq(&app.admin_key_hash)) {
            return Ok(Some(Self { key: None }));
        }
        Ok(Key::find(app.router.directory(), KeyKind::Operator, key).await?.map(|key| Self { key: Some(key) }))
    }

    /// The one workspace that this operator is limited to.
    pub fn workspace(&self) -> Option<&str> {
        self.key.as_ref().map(|key| key.workspace.as_str())
    }

    pub fn sees(&self, workspace: &str) -> bool {
        self.workspace().is_none_or(|own| own == workspace)
    }

    /// The workspace that a request is about: the one asked for, else the operator's own, else all.
    pub fn narrow<'a>(&'a self, asked: Option<&'a str>) -> Result<Option<&'a str>, Problem> {
        match (asked.filter(|asked| !asked.is_empty()), self.workspace()) {
            (Some(asked), Some(own)) if asked != own => {
                Err(Problem::forbidden(format!("This key is for the workspace {} only.", excerpt(own))))
            }
            (asked, own) => Ok(asked.or(own)),
        }
    }

    /// The workspace in which something new is made.
    pub fn place<'a>(&'a self, asked: Option<&'a str>) -> Result<&'a str, Problem> {
        Ok(self.narrow(asked)?.unwrap_or(DEFAULT_WORKSPACE))
    }

    pub fn require_admin(&self) -> Result<(), Problem> {
        if self.key.is_some() {
            Err(Problem::forbidden("This concerns all workspaces, so it needs the admin key."))
        } else {
            Ok(())
        }
    }
}

impl FromRequest for Operator {
    type Error = Problem;
    type Future = LocalBoxFuture<'static, Result<Self, Problem>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        let request = request.clone();
        Box::pin(async move {
            let app = crate::web::state(&request);
            let hint = "Send the admin key as `Authorization: Bearer KEY`. It is ROOKERY_ADMIN_KEY, or else admin.key in the data folder.";
            Self::find(app, bearer(&request)).await?.ok_or_else(|| Problem::unauthorized(hint))
        })
    }
}

#[derive(Clone, Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// Rows in a page: 100 by default, and at most 1,000.
    #[param(value_type = Option<usize>, minimum = 1)]
    pub limit: Option<std::num::NonZeroUsize>,
    /// The `next_cursor` of the page before.
    pub cursor: Option<String>,
}

impl Paging {
    pub fn limit(&self) -> usize {
        self.limit.map_or(100, usize::from).min(1000)
    }

    pub fn cursor<T: std::str::FromStr>(&self) -> Result<Option<T>, Problem> {
        let cursor = self.cursor.as_deref().filter(|cursor| !cursor.is_empty());
        cursor
            .map(|cursor| {
                cursor
                    .parse()
                    .map_err(|_| Problem::bad_request("`cursor` must be the `next_cursor` of the page before."))
            })
            .transpose()
    }

    /// For a list that is short and in memory, whose cursor is simply the place in it.
    pub fn by_place<T>(&self, rows: impl Iterator<Item = T>) -> Result<Page<T>, Problem> {
        let rows = rows.zip(1usize..).skip(self.cursor()?.unwrap_or(0)).take(self.limit() + 1).collect();
        Ok(self.page(rows, |(_, place)| place.to_string(), |(row, _)| Some(row)))
    }

    /// Makes a page from rows that were read with `limit() + 1`. `view` may leave some out.
    pub fn page<T, V>(
        &self,
        mut rows: Vec<T>,
        cursor_of: impl Fn(&T) -> String,
        view: impl FnMut(T) -> Option<V>,
    ) -> Page<V> {
        let has_more = rows.len() > self.limit();
        rows.truncate(self.limit());
        Page {
            next_cursor: rows.last().filter(|_| has_more).map(cursor_of),
            data: rows.into_iter().filter_map(view).collect(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Page<T> {
    pub data: Vec<T>,
    pub next_cursor: Option<String>,
}

impl<T> Page<T> {
    pub async fn try_map<V, F: Future<Output = Result<V, Problem>>>(
        self,
        view: impl FnMut(T) -> F,
    ) -> Result<Page<V>, Problem> {
        Ok(Page { data: views(self.data, view).await?, next_cursor: self.next_cursor })
    }
}

/// Each view may read the store, so several are made at once.
pub async fn views<T, V, F: Future<Output = Result<V, Problem>>>(
    rows: impl IntoIterator<Item = T>,
    view: impl FnMut(T) -> F,
) -> Result<Vec<V>, Problem> {
    stream::iter(rows).map(view).buffered(8).try_collect().await
}

pub fn check_name(name: &str) -> Result<(), Problem> {
    if name.trim().is_empty() || name.len() > 200 {
        Err(Problem::unprocessable("Give a name of 1 to 200 bytes."))
    } else {
        Ok(())
    }
}
