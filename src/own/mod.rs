//! `/self`: what a key has for itself, whatever the configured endpoints are. The client side works through this.

pub mod listeners;

use actix_web::web::{Data, Json, Query, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse, delete, get};
use rookery_actors::model::listener::{login_id, operators};
use rookery_actors::model::login::Login;
use serde_json::{Value, json};

use crate::admin::Operator;
use crate::admin::keys::InWorkspace;
use crate::config::check_tenant;
use crate::context::App;
use crate::web::bearer;
use crate::web::problem::Problem;

/// An MCP endpoint without an upstream, so that to approve its tools is to approve only Rookery's.
pub const MCP_PATH: &str = "/self/mcp";

pub fn routes(routes: &mut ServiceConfig) {
    routes.service((whoami, revoke));
    listeners::routes(routes);
}

/// Whose listeners a request is about: its login's, or with an operator's key those of a workspace's operators.
async fn owner(app: &App, request: &HttpRequest, place: &InWorkspace) -> Result<Login, Problem> {
    let Some(operator) = Operator::find(app, bearer(request)).await? else {
        return crate::auth::authenticate(app, request, app.config.mcp_path()).await;
    };
    let workspace = operator.place(place.workspace.as_deref())?;
    check_tenant("workspace", workspace).map_err(Problem::unprocessable)?;
    Ok(operators(workspace, &app.router.catalog()))
}

#[get("/self")]
async fn whoami(app: Data<App>, request: HttpRequest, place: Query<InWorkspace>) -> Result<Json<Value>, Problem> {
    let owner = owner(&app, &request, &place).await?;
    Ok(Json(json!({ "login": login_id(&owner), "workspace": owner.workspace })))
}

/// A login's key may revoke itself. A token may not, since its login can be more than its own.
#[delete("/self")]
async fn revoke(app: Data<App>, request: HttpRequest) -> Result<HttpResponse, Problem> {
    let login = crate::auth::login_of_key(&app, bearer(&request)).await?;
    let login = login.ok_or_else(|| Problem::unauthorized("Send the key of the login that is to be revoked."))?;
    crate::admin::logins::end(&app, &login.id).await?;
    Ok(HttpResponse::NoContent().finish())
}
