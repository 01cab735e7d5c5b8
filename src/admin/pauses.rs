//! Pauses and resumes webhooks and listeners.

use actix_web::web::{Data, Json, Path, Payload};
use actix_web::{HttpRequest, post};
use rookery_actors::model::subscription::Switch;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Operator, listeners, subscriptions};
use crate::context::App;
use crate::web::problem::Problem;

#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Resumption {
    /// Drop what waits, and go on with the events from now on. By default the backlog is delivered.
    pub skip_backlog: bool,
}

impl From<Resumption> for Switch {
    fn from(resumption: Resumption) -> Self {
        if resumption.skip_backlog { Self::SkipBacklog } else { Self::Resume }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Switched {
    id: String,
    paused: bool,
}

pub async fn webhook(app: &App, operator: &Operator, id: &str, switch: Switch) -> Result<Switched, Problem> {
    let found = subscriptions::find(app, operator, id).await?.id;
    let switched = Switched { id: found.to_string(), paused: switch == Switch::Pause };
    app.router.subscriptions.switch(found, switch).await?.then_some(switched).ok_or_else(|| subscriptions::missing(id))
}

pub async fn listener(app: &App, operator: &Operator, which: &str, switch: Switch) -> Result<Switched, Problem> {
    let id = listeners::find(app, operator, which).await?.id;
    app.router.listeners.switch(&id, switch).await?;
    Ok(Switched { id, paused: switch == Switch::Pause })
}

/// Pause a webhook. Its events wait in the log
#[utoipa::path(tag = "subscriptions", responses((status = 200, body = Switched)))]
#[post("/api/subscriptions/{id}/pause")]
pub async fn pause_webhook(app: Data<App>, operator: Operator, id: Path<String>) -> Result<Json<Switched>, Problem> {
    webhook(&app, &operator, &id, Switch::Pause).await.map(Json)
}

/// Resume a webhook, with its backlog or without
#[utoipa::path(tag = "subscriptions", request_body = Resumption, responses((status = 200, body = Switched)))]
#[post("/api/subscriptions/{id}/resume")]
pub async fn resume_webhook(
    app: Data<App>,
    operator: Operator,
    id: Path<String>,
    request: HttpRequest,
    body: Payload,
) -> Result<Json<Switched>, Problem> {
    let resumption: Resumption = app.bodies.json(&request, body).await?;
    webhook(&app, &operator, &id, resumption.into()).await.map(Json)
}

/// Pause a listener. Its events wait in the log
#[utoipa::path(tag = "listeners", responses((status = 200, body = Switched)))]
#[post("/api/listeners/{id}/pause")]
pub async fn pause_listener(app: Data<App>, operator: Operator, id: Path<String>) -> Result<Json<Switched>, Problem> {
    listener(&app, &operator, &id, Switch::Pause).await.map(Json)
}

/// Resume a listener, with its backlog or without
#[utoipa::path(tag = "listeners", request_body = Resumption, responses((status = 200, body = Switched)))]
#[post("/api/listeners/{id}/resume")]
pub async fn resume_listener(
    app: Data<App>,
    operator: Operator,
    id: Path<String>,
    request: HttpRequest,
    body: Payload,
) -> Result<Json<Switched>, Problem> {
    let resumption: Resumption = app.bodies.json(&request, body).await?;
    listener(&app, &operator, &id, resumption.into()).await.map(Json)
}
