//! An MCP endpoint: Streamable HTTP, and who is let in.

mod dispatch;
mod events;
mod handshake;
mod messages;
mod params;
mod rpc;
mod sse;
mod suggest;
mod tools;
mod upstream;

use std::sync::Arc;

use actix_web::http::header::{self, HeaderValue};
use actix_web::http::{Method, StatusCode};
use actix_web::web::{self, Data, Payload, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse, ResponseError};
use rookery_actors::model::json;
use serde_json::Value;

use self::dispatch::Exchange;
use self::messages::{Message, Messages};
use self::rpc::Fault;
pub use self::upstream::Program;
use self::upstream::{ForSources, Transport, Upstream};
use crate::auth;
use crate::config::Endpoint;
use crate::context::App;
use crate::sources::fetched::Upstreams;
use crate::web::answers::Room;
use crate::web::problem::Problem;
use crate::web::{JSON, bearer, body, stall};

/// The official SDKs' own limit.
const REQUEST_BYTES: usize = 4 * 1024 * 1024;
/// Once the answers of a batch have reached this, its further calls are refused.
const BATCH_ANSWER_BYTES: usize = 8 * 1024 * 1024;
/// Hosted clients may send these as their `Origin`. Where a token is needed, a page gains nothing by having one.
const HOSTED_CLIENTS: [&str; 4] =
    ["https://claude.ai", "https://claude.com", "https://chatgpt.com", "https://chat.openai.com"];

/// An endpoint, with what is known of its upstream.
pub struct Site {
    endpoint: Endpoint,
    upstream: Option<Arc<Upstream>>,
}

impl Site {
    pub fn new(endpoint: &Endpoint) -> anyhow::Result<Self> {
        Ok(Self { upstream: Upstream::new(endpoint)?.map(Arc::new), endpoint: endpoint.clone() })
    }

    pub fn program(&self) -> Option<Arc<Program>> {
        self.upstream.as_ref()?.program().cloned()
    }
}

/// The upstreams of these sites, as sources call them.
pub fn upstreams(sites: &[Arc<Site>]) -> Upstreams {
    let tools =
        |site: &Arc<Site>| Some((site.endpoint.path.clone(), Arc::new(ForSources(site.upstream.clone()?)) as _));
    sites.iter().filter_map(tools).collect()
}

/// A site on one worker thread, which has its own connections to the upstream.
struct WorkerSite {
    site: Arc<Site>,
    transport: Option<Transport>,
}

pub fn routes(routes: &mut ServiceConfig, app: &App, sites: &[Arc<Site>]) {
    for site in sites {
        let transport = site.upstream.as_ref().map(|upstream| upstream.transport(&app.router.callbacks().dialer));
        routes.service(
            web::resource(site.endpoint.route())
                .app_data(Data::new(WorkerSite { site: site.clone(), transport }))
                .to(endpoint),
        );
    }
}

async fn endpoint(app: Data<App>, worker: Data<WorkerSite>, request: HttpRequest, payload: Payload) -> HttpResponse {
    let origin = request.headers().get(header::ORIGIN);
    let hosted = HOSTED_CLIENTS.into_iter().filter(|_| worker.site.endpoint.login);
    let mut allowed = app.origins.iter().map(String::as_str).chain(hosted);
    if origin.is_some_and(|origin| !allowed.any(|allowed| allowed == origin)) {
        return refuse(&Problem::forbidden(
            "This Origin is not allowed; the operator can add it to server.allowed_origins.",
        ));
    }
    let mut response = serve(&app, &worker, &request, payload).await.unwrap_or_else(|problem| refuse(&problem));
    let (status, headers) = (response.status(), response.headers_mut());
    match status {
        StatusCode::UNAUTHORIZED => drop(headers.insert(
            header::WWW_AUTHENTICATE,
            auth::challenge(&app, &worker.site.endpoint.path, !bearer(&request).is_empty()),
        )),
        StatusCode::METHOD_NOT_ALLOWED => drop(headers.insert(header::ALLOW, HeaderValue::from_static("POST"))),
        _ => {}
    }
    if let Some(origin) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        headers.insert(
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
            HeaderValue::from_static("WWW-Authenticate, Mcp-Session-Id"),
        );
        headers.insert(header::VARY, HeaderValue::from_static("Origin"));
    }
    stall::watch(&request, response, app.config.limits.idle_timeout)
}

/// A refusal of the HTTP request itself, in the form that MCP clients show.
fn refuse(problem: &Problem) -> HttpResponse {
    let fault = Fault::new(problem.status_code(), if problem.status >= 500 { -32603 } else { -32600 }, &problem.detail);
    let mut response = problem.error_response().set_body(fault.message(&Value::Null));
    response.headers_mut().insert(header::CONTENT_TYPE, JSON);
    response.map_into_boxed_body()
}

fn json_response(status: StatusCode, body: String) -> HttpResponse {
    HttpResponse::build(status).content_type(JSON).body(body)
}

async fn serve(
    app: &Data<App>,
    worker: &WorkerSite,
    request: &HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, Problem> {
    let (endpoint, method) = (&worker.site.endpoint, request.method());
    let is_in_session = matches!(worker.transport, Some(Transport::Http(_)))
        && request.headers().contains_key(upstream::SESSION_HEADER);
    if method == Method::OPTIONS {
        let asked = request
            .headers()
            .get(header::ACCESS_CONTROL_REQUEST_HEADERS)
            .cloned()
            .unwrap_or(HeaderValue::from_static(""));
        return Ok(HttpResponse::NoContent()
            .insert_header((header::ACCESS_CONTROL_ALLOW_METHODS, "POST, GET, DELETE"))
            .insert_header((header::ACCESS_CONTROL_ALLOW_HEADERS, asked))
            .finish());
    }
    // A client that probes with GET has to learn where to sign in.
    let login = if endpoint.login { Some(auth::authenticate(app, request, &endpoint.path).await?) } else { None };
    if method != Method::POST && !(is_in_session && [Method::GET, Method::DELETE].contains(method)) {
        return Err(Problem::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "This is an MCP endpoint; POST a JSON-RPC request to it.",
        ));
    }
    let exchange = Exchange::new(app, worker, request, login.as_ref());
    if method != Method::POST {
        return Ok(exchange.pass_bodiless().await);
    }

    let bodies = if endpoint.login { &app.bodies } else { &app.open_bodies };
    let parse = |bytes: &[u8]| body::text(bytes).map(|text| (messages::parse(&text), text.into_owned()));
    let ((parsed, text), _) = bodies.parse(bodies.read(request, payload, REQUEST_BYTES).await?, parse).await?;
    let malformed = |fault: Fault| json_response(fault.status, fault.message(&Value::Null));
    let has_batches = rpc::version_header(request).is_none_or(|version| version == "2025-03-26");
    Ok(match parsed {
        Err(fault) => malformed(fault),
        Ok(Messages::One(message)) => exchange.respond(message, &text, false).await,
        Ok(Messages::Batch(messages)) if has_batches => respond_to_batch(&exchange, messages, &text).await,
        Ok(Messages::Batch(_)) => malformed(messages::no_batch()),
    })
}

async fn respond_to_batch(exchange: &Exchange<'_>, messages: Vec<Message>, body: &str) -> HttpResponse {
    let (mut answers, mut room) = (String::from("["), Room::default());
    for message in messages {
        let mut response = if answers.len() < BATCH_ANSWER_BYTES {
            exchange.respond(message, body, true).await
        } else {
            let reason =
                format!("The batch's answers have reached {BATCH_ANSWER_BYTES} bytes; send this call by itself.");
            exchange.decline(message, body, reason).await
        };
        room.0.extend(response.extensions_mut().remove::<Room>().into_iter().flat_map(|room| room.0));
        let answer = actix_web::body::to_bytes(response.into_body()).await.unwrap_or_default();
        if !answer.is_empty() {
            json::push(&mut answers, None, &String::from_utf8_lossy(&answer));
        }
        tokio::task::yield_now().await;
    }
    if answers == "[" {
        return HttpResponse::Accepted().finish();
    }
    let mut response = json_response(StatusCode::OK, answers + "]");
    response.extensions_mut().insert(room);
    response
}
