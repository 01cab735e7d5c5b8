//! The MCP endpoint: stateless Streamable HTTP, and the choice of who answers each method.

mod events;
mod handshake;
mod params;
mod rpc;
mod sse;
mod tools;

use actix_web::http::header::{self, HeaderValue};
use actix_web::http::{Method, StatusCode};
use actix_web::web::{self, Data, Payload, ServiceConfig};
use actix_web::{HttpRequest, HttpResponse, ResponseError};
use rookery_actors::login::Login;
use rookery_actors::refusal::Refusal;
use serde_json::Value;

use self::rpc::{Call, Fault};
pub use self::tools::OWN_TOOLS;
use crate::app::App;
use crate::http::problem::Problem;
use crate::http::{self, JSON, body};
use crate::keys::{Key, KeyKind, bearer};

const REQUEST_BYTES: usize = 4 * 1024 * 1024;
const BATCH_CALLS: usize = 100;

pub fn routes(routes: &mut ServiceConfig, _: &App) {
    routes.service(web::resource("/mcp").to(endpoint));
}

/// What a method answers with.
enum Answer {
    /// The text of the result object.
    Result(String),
    Stream(HttpResponse),
}

impl From<Value> for Answer {
    fn from(result: Value) -> Self {
        Self::Result(result.to_string())
    }
}

async fn endpoint(app: Data<App>, request: HttpRequest, payload: Payload) -> HttpResponse {
    let origin = request.headers().get(header::ORIGIN);
    if origin.is_some_and(|origin| !app.origins.iter().any(|allowed| allowed == origin)) {
        return refuse(&Problem::forbidden(
            "This Origin is not allowed; the operator can add it to server.allowed_origins.",
        ));
    }
    let mut response = match *request.method() {
        Method::POST => post(&app, &request, payload).await.unwrap_or_else(|problem| refuse(&problem)),
        Method::OPTIONS => {
            let asked = request
                .headers()
                .get(header::ACCESS_CONTROL_REQUEST_HEADERS)
                .cloned()
                .unwrap_or(HeaderValue::from_static(""));
            HttpResponse::NoContent()
                .insert_header((header::ACCESS_CONTROL_ALLOW_METHODS, "POST"))
                .insert_header((header::ACCESS_CONTROL_ALLOW_HEADERS, asked))
                .finish()
        }
        _ => {
            let mut response = refuse(&Problem::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "This is an MCP endpoint without sessions; POST a JSON-RPC request to it.",
            ));
            response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("POST"));
            response
        }
    };
    if let Some(origin) = origin {
        let headers = response.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        headers.insert(
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
            HeaderValue::from_static("WWW-Authenticate, Mcp-Session-Id"),
        );
        headers.insert(header::VARY, HeaderValue::from_static("Origin"));
    }
    response
}

/// A refusal of the HTTP request itself, in the form that MCP clients show.
fn refuse(problem: &Problem) -> HttpResponse {
    let fault = Fault::new(problem.status_code(), if problem.status >= 500 { -32603 } else { -32600 }, &problem.detail);
    let mut response = problem.error_response().set_body(fault.message(&Value::Null));
    response.headers_mut().insert(header::CONTENT_TYPE, JSON);
    response.map_into_boxed_body()
}

fn json(status: StatusCode, body: String) -> HttpResponse {
    HttpResponse::build(status).content_type(JSON).body(body)
}

async fn post(app: &Data<App>, request: &HttpRequest, payload: Payload) -> Result<HttpResponse, Problem> {
    let directory = app.router.directory();
    let login = match Key::find(directory, KeyKind::Login, bearer(request)).await? {
        Some(key) => Login::in_force(directory, &key.id).await?,
        None => None,
    };
    let login = login.ok_or_else(|| Problem::unauthorized("Send a login key as `Authorization: Bearer KEY`."))?;
    let body = app.bodies.read(request, payload, REQUEST_BYTES).await?;
    let (parsed, _) = app.bodies.parse(body, |bytes| Ok(serde_json::from_str::<Value>(&body::text(bytes)?))).await?;
    let malformed =
        |code, message: &str| Ok(json(StatusCode::BAD_REQUEST, Fault::malformed(code, message).message(&Value::Null)));
    match parsed {
        Err(error) => malformed(-32700, &format!("The body is not JSON: {error}.")),
        Ok(Value::Array(messages)) => {
            if http::header(request, "mcp-protocol-version").is_some_and(|version| version != "2025-03-26")
                || !(1..=BATCH_CALLS).contains(&messages.len())
            {
                return malformed(
                    -32600,
                    &format!("Only 2025-03-26 has batches, of 1 to {BATCH_CALLS} calls; send each call by itself."),
                );
            }
            let mut answers = Vec::new();
            for message in messages {
                let response = respond(app, request, &login, message, true).await;
                answers.extend(
                    actix_web::body::to_bytes(response.into_body())
                        .await
                        .ok()
                        .filter(|body| !body.is_empty())
                        .map(|body| String::from_utf8_lossy(&body).into_owned()),
                );
            }
            Ok(if answers.is_empty() {
                HttpResponse::Accepted().finish()
            } else {
                json(StatusCode::OK, format!("[{}]", answers.join(",")))
            })
        }
        Ok(message) => Ok(respond(app, request, &login, message, false).await),
    }
}

async fn respond(
    app: &Data<App>,
    request: &HttpRequest,
    login: &Login,
    message: Value,
    is_batched: bool,
) -> HttpResponse {
    let fail = |id: &Value, fault: Fault| json(fault.status, fault.message(id));
    let call = match Call::new(message, request, app.config.mcp.dialect) {
        Ok(call) if call.id.is_null() => return HttpResponse::Accepted().finish(),
        Ok(call) => call,
        Err((id, fault)) => return fail(&id, fault),
    };
    let answer = match (call.method.as_str(), call.is_stateless) {
        ("events/stream", _) if is_batched => {
            Err(Refusal::Invalid("A stream cannot be part of a batch; send it by itself.".into()))
        }
        ("initialize", false) => handshake::initialize(app, login, &call).await.map(Answer::from),
        ("server/discover", _) => Ok(handshake::discover(&call).into()),
        ("ping", false) => Ok(Answer::Result("{}".into())),
        ("events/list", _) => events::list(app, login, &call).map(Answer::from),
        ("events/subscribe", _) => events::subscribe(app, login, &call).await.map(Answer::from),
        ("events/unsubscribe", _) => events::unsubscribe(app, login, &call).await.map(Answer::from),
        ("events/poll", _) => events::poll(app, login, &call).await.map(Answer::Result),
        ("events/stream", _) => sse::stream(app, login, &call).await.map(Answer::Stream),
        ("subscriptions/listen", true) => sse::listen(app, login, &call).map(Answer::Stream),
        ("tools/list", _) => Ok(call.cacheable(serde_json::json!({ "tools": tools::list(app, login) }), true).into()),
        ("tools/call", _) => tools::call(app, login, &call).await.map(Answer::Result),
        _ => return fail(&call.id, call.unknown_method()),
    };
    match answer {
        Ok(Answer::Result(result)) => json(StatusCode::OK, call.answer(&result)),
        Ok(Answer::Stream(response)) => response,
        Err(refusal) => fail(&call.id, call.refuse(&refusal)),
    }
}
