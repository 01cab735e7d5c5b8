//! Routes about the router as a whole: catalog, backup, metrics, health and the API's description.

use std::path::PathBuf;
use std::time::Duration;

use actix_web::web::{Data, Json, Payload};
use actix_web::{HttpRequest, HttpResponse, get, post};
use rookery_actors::store::StoreError;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::{OpenApi, ToSchema};

use super::{Operator, Page, State};
use crate::context::App;
use crate::web::problem::Problem;

const READY_WITHIN: Duration = Duration::from_secs(2);

/// List the event types, each as in `events/list` and with its `scope`
#[utoipa::path(tag = "system", responses((status = 200, body = Object)))]
#[get("/api/catalog")]
pub async fn show_catalog(app: Data<App>, _operator: Operator) -> Json<Page<Value>> {
    let describe = |kind: &std::sync::Arc<rookery_actors::model::catalog::EventType>| {
        let mut descriptor = kind.descriptor.clone();
        descriptor["scope"] = kind.scope.as_str().into();
        kind.definition.from.iter().for_each(|origin| descriptor["from"] = origin.as_str().into());
        descriptor
    };
    Json(Page { data: app.router.catalog().types().iter().map(describe).collect(), next_cursor: None })
}

/// Read the configuration file again and put its event types and sources in force
#[utoipa::path(tag = "system", responses((status = 200, description = "`changed` says whether the catalog differs from before, and `held` how many subscriptions of each type it does not allow.", body = Object)))]
#[post("/api/catalog/reload")]
pub async fn reload_catalog(app: Data<App>, state: Data<State>, operator: Operator) -> Result<Json<Value>, Problem> {
    operator.require_admin()?;
    let changed = state.reloader.reload().await.map_err(|error| match error.downcast::<StoreError>() {
        Ok(error) => error.into(),
        Err(error) => Problem::unprocessable(format!("The old catalog stays in force, because {error:#}")),
    })?;
    let held = app.router.subscriptions.held(None).await?;
    Ok(Json(json!({ "changed": changed, "types": app.router.catalog().types().len(), "held": held })))
}

/// End the subscriptions that are held because the catalog in force does not allow them
#[utoipa::path(tag = "system", responses((status = 200, description = "`ended` says how many of each type those were.", body = Object)))]
#[post("/api/catalog/end-held")]
pub async fn end_held(app: Data<App>, operator: Operator) -> Result<Json<Value>, Problem> {
    operator.require_admin()?;
    Ok(Json(json!({ "ended": app.router.subscriptions.end_held().await? })))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Backup {
    /// The absolute path of a new or empty folder on the router's machine.
    #[schema(value_type = String)]
    dir: PathBuf,
}

/// Write a consistent copy of the data folder
#[utoipa::path(tag = "system", request_body = Backup, responses((status = 201, body = Object)))]
#[post("/api/backups")]
pub async fn back_up(
    app: Data<App>,
    state: Data<State>,
    operator: Operator,
    request: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, Problem> {
    operator.require_admin()?;
    let Backup { dir } = app.bodies.json(&request, body).await?;
    if !dir.is_absolute() {
        return Err(Problem::unprocessable("`dir` must be an absolute path on the router's machine."));
    }
    let crate::store::Store::Embedded(store) = &state.store else {
        return Err(Problem::unprocessable("This router's data is in PostgreSQL; back it up with pg_dump."));
    };
    app.router.recorder.checkpoint().await?;
    store.back_up(&dir).await.map_err(|error| Problem::unprocessable(format!("No backup was made: {error:#}.")))?;
    Ok(HttpResponse::Created().json(json!({ "dir": dir })))
}

/// Metrics for Prometheus
#[utoipa::path(tag = "system", responses((status = 200, body = String)))]
#[get("/metrics")]
pub async fn metrics(state: Data<State>, operator: Operator, request: HttpRequest) -> Result<HttpResponse, Problem> {
    operator.require_admin()?;
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &state.metrics).map_err(StoreError::failed)?;
    // Both formats can read this text.
    let is_open = crate::web::header(&request, "accept").is_some_and(|accept| accept.contains("openmetrics"));
    let format = if is_open {
        "application/openmetrics-text; version=1.0.0; charset=utf-8"
    } else {
        "text/plain; version=0.0.4; charset=utf-8"
    };
    Ok(HttpResponse::Ok().content_type(format).body(text))
}

/// Whether the process answers
#[utoipa::path(tag = "system", security(()), responses((status = 200, body = Object)))]
#[get("/healthz")]
pub async fn healthz() -> Json<Value> {
    Json(json!({ "status": "ok" }))
}

/// Whether events can be taken and routed
#[utoipa::path(tag = "system", security(()), responses((status = 200, body = Object)))]
#[get("/readyz")]
pub async fn readyz(app: Data<App>) -> Result<Json<Value>, Problem> {
    if app.router.closing().is_cancelled() {
        return Err(Problem::unavailable("The router is stopping."));
    }
    match tokio::time::timeout(READY_WITHIN, app.router.health()).await {
        Ok(Ok(())) => Ok(Json(json!({ "status": "ready" }))),
        Ok(Err(error)) => Err(Problem::unavailable(Problem::from(error).detail)),
        Err(_) => Err(Problem::unavailable(format!("The stores or routing gave no answer within {READY_WITHIN:?}."))),
    }
}

/// This description
#[utoipa::path(tag = "system", security(()), responses((status = 200, body = Object)))]
#[get("/openapi.json")]
pub async fn openapi() -> Json<Value> {
    let mut api = super::Api::openapi().merge_from(crate::sources::openapi());
    api.info = utoipa::openapi::Info::new("Rookery", env!("CARGO_PKG_VERSION"));
    api.security = Some(vec![SecurityRequirement::new("admin", [""; 0])]);
    let schemes = ["admin", "source"].map(|name| (name, SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer))));
    api.components.get_or_insert_default().add_security_schemes_from_iter(schemes);
    let mut api = json!(api);
    let problem = json!({ "description": "An error.", "content": { "application/problem+json": { "schema": { "$ref": "#/components/schemas/Problem" } } } });
    for path in api["paths"].as_object_mut().into_iter().flat_map(|paths| paths.values_mut()) {
        path.as_object_mut()
            .into_iter()
            .flat_map(|path| path.values_mut())
            .for_each(|operation| operation["responses"]["default"] = problem.clone());
    }
    Json(api)
}
