//! Source keys and operator keys.

use actix_web::web::{Data, Json, Path, Payload, Query};
use actix_web::{HttpRequest, HttpResponse, delete, get, post};
use rookery_actors::model::json::excerpt;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Operator, Page, Paging, check_name};
use crate::config::{ANY_WORKSPACE, check_tenant};
use crate::context::App;
use crate::keys::{Key, KeyKind};
use crate::web::problem::Problem;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    pub name: String,
    /// `default` unless given. A source key for `*` takes events for any workspace.
    pub workspace: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Created {
    pub id: String,
    /// Shown only here.
    pub key: String,
    /// For a login: what is likely a mistake.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub struct KeyView {
    pub id: String,
    pub name: String,
    pub workspace: String,
    pub created_at: String,
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct InWorkspace {
    pub workspace: Option<String>,
}

fn require_rights(operator: &Operator, kind: KeyKind) -> Result<(), Problem> {
    if kind == KeyKind::Operator { operator.require_admin() } else { Ok(()) }
}

pub async fn create(app: &App, operator: &Operator, kind: KeyKind, new: NewKey) -> Result<Created, Problem> {
    require_rights(operator, kind)?;
    check_name(&new.name)?;
    let workspace = operator.place(new.workspace.as_deref())?;
    if (kind, workspace) != (KeyKind::Source, ANY_WORKSPACE) {
        check_tenant("workspace", workspace).map_err(Problem::unprocessable)?;
    }
    let (record, key) = Key::new(kind, &new.name, workspace);
    app.router.directory().put(&record).await?;
    Ok(Created { id: record.id, key, warnings: Vec::new() })
}

pub async fn list(
    app: &App,
    operator: &Operator,
    kind: KeyKind,
    workspace: Option<&str>,
    paging: &Paging,
) -> Result<Page<KeyView>, Problem> {
    require_rights(operator, kind)?;
    let tags: Vec<_> = operator
        .narrow(workspace)?
        .map(|workspace| format!("workspace:{workspace}"))
        .into_iter()
        .chain([kind.tag()])
        .collect();
    let keys =
        app.router.directory().list(&tags, paging.cursor.as_deref().unwrap_or_default(), paging.limit() + 1).await?;
    let view = |Key { id, name, workspace, created_at, .. }| {
        Some(KeyView { id, name, workspace, created_at: created_at.to_string() })
    };
    Ok(paging.page(keys, |key: &Key| key.id.clone(), view))
}

pub async fn remove(app: &App, operator: &Operator, kind: KeyKind, id: &str) -> Result<HttpResponse, Problem> {
    require_rights(operator, kind)?;
    let key = app.router.directory().get::<Key>(id).await?.filter(|key| key.is(kind) && operator.sees(&key.workspace));
    key.ok_or_else(|| {
        Problem::not_found(format!("There is no such key with the id {}; the list shows the ids.", excerpt(id)))
    })?;
    app.router.directory().remove::<Key>(id).await?;
    Ok(HttpResponse::NoContent().finish())
}

/// Make a key with which a source can send events
#[utoipa::path(tag = "keys", request_body = NewKey, responses((status = 201, body = Created)))]
#[post("/api/source-keys")]
pub async fn create_source_key(
    app: Data<App>,
    operator: Operator,
    request: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, Problem> {
    Ok(HttpResponse::Created()
        .json(create(&app, &operator, KeyKind::Source, app.bodies.json(&request, body).await?).await?))
}

/// List source keys
#[utoipa::path(tag = "keys", params(InWorkspace, Paging), responses((status = 200, body = Page<KeyView>)))]
#[get("/api/source-keys")]
pub async fn list_source_keys(
    app: Data<App>,
    operator: Operator,
    filter: Query<InWorkspace>,
    paging: Query<Paging>,
) -> Result<Json<Page<KeyView>>, Problem> {
    list(&app, &operator, KeyKind::Source, filter.workspace.as_deref(), &paging).await.map(Json)
}

/// Delete a source key
#[utoipa::path(tag = "keys", responses((status = 204)))]
#[delete("/api/source-keys/{id}")]
pub async fn delete_source_key(app: Data<App>, operator: Operator, id: Path<String>) -> Result<HttpResponse, Problem> {
    remove(&app, &operator, KeyKind::Source, &id).await
}

/// Make a key that works like the admin key, in one workspace only
#[utoipa::path(tag = "keys", request_body = NewKey, responses((status = 201, body = Created)))]
#[post("/api/operator-keys")]
pub async fn create_operator_key(
    app: Data<App>,
    operator: Operator,
    request: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, Problem> {
    Ok(HttpResponse::Created()
        .json(create(&app, &operator, KeyKind::Operator, app.bodies.json(&request, body).await?).await?))
}

/// List operator keys
#[utoipa::path(tag = "keys", params(InWorkspace, Paging), responses((status = 200, body = Page<KeyView>)))]
#[get("/api/operator-keys")]
pub async fn list_operator_keys(
    app: Data<App>,
    operator: Operator,
    filter: Query<InWorkspace>,
    paging: Query<Paging>,
) -> Result<Json<Page<KeyView>>, Problem> {
    list(&app, &operator, KeyKind::Operator, filter.workspace.as_deref(), &paging).await.map(Json)
}

/// Delete an operator key
#[utoipa::path(tag = "keys", responses((status = 204)))]
#[delete("/api/operator-keys/{id}")]
pub async fn delete_operator_key(
    app: Data<App>,
    operator: Operator,
    id: Path<String>,
) -> Result<HttpResponse, Problem> {
    remove(&app, &operator, KeyKind::Operator, &id).await
}
