//! The table of routes, and the state of each interface.

use std::sync::Arc;

use actix_web::http::{StatusCode, header};
use actix_web::web::{self, Data, QueryConfig, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse, get};
use rookery_actors::model::json::excerpt;

use crate::context::App;
use crate::web::problem::Problem;
use crate::{admin, auth, dashboard, mcp, own, sources};

#[derive(Clone)]
pub struct Interfaces {
    pub app: Data<App>,
    pub sources: Data<sources::State>,
    pub sites: Vec<Arc<mcp::Site>>,
    pub admin: Data<admin::State>,
    pub auth: Data<auth::State>,
    pub dashboard: Data<dashboard::State>,
}

impl Interfaces {
    /// Runs once on each worker thread.
    pub fn configure(&self, routes: &mut ServiceConfig) {
        let bad_query = |error, _: &_| Problem::bad_request(format!("The query is wrong: {error}.")).into();
        routes
            .app_data(self.app.clone())
            .app_data(self.sources.clone())
            .app_data(self.admin.clone())
            .app_data(self.auth.clone())
            .app_data(self.dashboard.clone())
            .app_data(QueryConfig::default().error_handler(bad_query));
        sources::routes(routes);
        mcp::routes(routes, &self.app, &self.sites);
        own::routes(routes);
        admin::routes(routes);
        auth::routes(routes, &self.app);
        dashboard::routes(routes);
        routes.service(asset).default_service(web::to(unrouted));
    }
}

#[get("/assets/{name}")]
async fn asset(name: web::Path<String>) -> Result<HttpResponse, Problem> {
    let (kind, text) = match name.as_str() {
        "style.css" => ("text/css; charset=utf-8", include_str!("../../assets/style.css")),
        "icon.svg" => ("image/svg+xml", include_str!("../../assets/icon.svg")),
        _ => return Err(Problem::not_found("There is no such file.")),
    };
    Ok(HttpResponse::Ok().content_type(kind).insert_header((header::CACHE_CONTROL, "max-age=300")).body(text))
}

async fn unrouted(request: HttpRequest) -> Result<&'static str, Problem> {
    let path = excerpt(request.path());
    // Every such address takes a preflight, and only a 404 has a client try the next.
    let is_probe = request.path().starts_with("/.well-known/");
    Err(match !is_probe && request.resource_map().has_resource(request.path()) {
        true => Problem::new(
            StatusCode::METHOD_NOT_ALLOWED,
            format!("{path} does not take {}; /openapi.json lists the routes.", request.method()),
        ),
        false => Problem::not_found(format!("There is no route {path}; /openapi.json lists the routes.")),
    })
}
