//! Decides who answers each message: Rookery, the upstream, or both together.

use actix_web::http::StatusCode;
use actix_web::http::header::WWW_AUTHENTICATE;
use actix_web::web::Data;
use actix_web::{HttpRequest, HttpResponse};
use rookery_actors::model::json;
use rookery_actors::model::login::Login;
use rookery_actors::model::refusal::Refusal;
use serde_json::{Value, json};

use super::messages::{Message, too_many_values};
use super::rpc::{Call, Fault};
use super::upstream::{Link, SESSION_HEADER, next_cursor};
use super::{WorkerSite, events, handshake, json_response, sse, suggest, tools};
use crate::auth;
use crate::context::App;
use crate::web::answers::BUDGET_BYTES;

/// One HTTP request, with all that is known of who sent it.
pub struct Exchange<'a> {
    app: &'a Data<App>,
    request: &'a HttpRequest,
    /// The login, where the endpoint serves events.
    reader: Option<&'a Login>,
    /// Where there is an upstream: the way to it, or why this login may not take it.
    link: Option<Result<Link<'a>, Refusal>>,
    login: Option<&'a Login>,
    path: &'a str,
}

impl<'a> Exchange<'a> {
    pub(super) fn new(
        app: &'a Data<App>,
        worker: &'a WorkerSite,
        request: &'a HttpRequest,
        login: Option<&'a Login>,
    ) -> Self {
        let site = &worker.site;
        let link = site
            .upstream
            .as_ref()
            .zip(worker.transport.as_ref())
            .map(|(upstream, transport)| Link::new(app, &site.endpoint, upstream, transport, request, login));
        Self { app, request, reader: login.filter(|_| site.endpoint.events), link, login, path: &site.endpoint.path }
    }

    fn open_link(&self) -> Option<&Link<'a>> {
        self.link.as_ref()?.as_ref().ok()
    }

    /// A GET or DELETE within one of the upstream's sessions.
    pub async fn pass_bodiless(&self) -> HttpResponse {
        let passed = match self.open_link() {
            Some(link) => link.pass_bodiless().await,
            None => Err(Fault::unknown_session()),
        };
        passed.unwrap_or_else(|fault| {
            json_response(
                if fault.status.is_success() { StatusCode::BAD_GATEWAY } else { fault.status },
                fault.message(&Value::Null),
            )
        })
    }

    /// Refuses a call without running it. A notification has no answer, and takes its course.
    pub async fn decline(&self, message: Message, body: &str, reason: String) -> HttpResponse {
        match message.value.get("method").and(message.value.get("id")) {
            Some(id) => json_response(StatusCode::OK, Fault::malformed(-32600, reason).message(id)),
            None => self.respond(message, body, true).await,
        }
    }

    pub async fn respond(&self, message: Message, body: &str, is_batched: bool) -> HttpResponse {
        let fail = |id: &Value, fault: Fault| {
            let mut response = json_response(fault.status, fault.message(id));
            fault.challenge.map(|challenge| response.headers_mut().insert(WWW_AUTHENTICATE, challenge));
            response
        };
        let (text, is_abridged) = (&body[message.span], message.is_abridged);
        let call = match Call::new(
            message.value,
            self.request,
            self.app.config.mcp.dialect,
            self.login.and_then(|login| login.dialect),
        ) {
            Ok(call) => call,
            Err((id, fault)) => return fail(&id, fault),
        };
        if call.id.is_null() {
            if let Some(link) = self.open_link() {
                link.notify(&call, text).await;
            }
            return HttpResponse::Accepted().finish();
        }
        let answer = match is_abridged {
            false => self.answer(&call, text, is_batched).await,
            true if self.is_only_passed(&call).await => self.pass(&call, text, is_batched).await,
            true => Err(Fault::new(StatusCode::OK, -32602, too_many_values())),
        };
        answer.unwrap_or_else(|fault| fail(&call.id, fault))
    }

    /// Whether `answer` would hand it to the upstream unread.
    async fn is_only_passed(&self, call: &Call) -> bool {
        let is_shared =
            matches!(&*call.method, "initialize" | "server/discover" | "ping" | "tools/list" | "subscriptions/listen");
        let is_own = call.method.starts_with("events/")
            || (call.method == "tools/call" && self.reader.is_some() && self.is_own_tool(call).await);
        self.link.is_some() && !is_shared && !is_own
    }

    async fn answer(&self, call: &Call, text: &str, is_batched: bool) -> Result<HttpResponse, Fault> {
        let app = self.app;
        let result = match (call.method.as_str(), self.reader, call.is_stateless) {
            ("initialize", _, false) => return self.initialize(call, text).await,
            ("server/discover", ..) => Ok(self.discover(call).await),
            ("ping", _, false) => Ok("{}".into()),
            ("initialize" | "ping", _, true) => return Err(call.unknown_method()),
            ("tools/list", Some(login), _) => Ok(self.list_tools(login, call, text).await?),
            ("tools/call", Some(login), _) if self.is_own_tool(call).await => {
                match tools::call(app, login, call, is_batched).await.map_err(|refusal| call.refuse(&refusal))? {
                    Ok(result) => Ok(result),
                    Err(refusal) => match self.step_up(call, &refusal).await {
                        Some(fault) => return Err(fault),
                        None => tools::failure(refusal),
                    },
                }
            }
            ("events/list", Some(login), _) => events::list(app, login, call).map(|result| result.to_string()),
            ("events/subscribe", Some(login), _) => {
                events::subscribe(app, login, call).await.map(|result| result.to_string())
            }
            ("events/unsubscribe", Some(login), _) => {
                events::unsubscribe(app, login, call).await.map(|result| result.to_string())
            }
            ("events/poll", Some(login), _) => events::poll(app, login, call).await,
            ("events/stream", Some(_), _) if is_batched => {
                Err(Refusal::Invalid("A stream cannot be part of a batch; send it by itself.".into()))
            }
            ("events/stream", Some(login), _) => {
                return sse::stream(app, login, call).await.map_err(|refusal| call.refuse(&refusal));
            }
            ("subscriptions/listen", Some(login), true) => {
                return sse::listen(app, login, call, text, self.open_link())
                    .await
                    .map_err(|refusal| call.refuse(&refusal));
            }
            (method, ..) if method.starts_with("events/") => return Err(call.unknown_method()),
            _ => return self.pass(call, text, is_batched).await,
        };
        let result = result.map_err(|refusal| call.refuse(&refusal))?;
        // Only calls that change nothing have large answers, so they can be made again.
        let Some(room) = app.answers.try_take(self.reader.map_or("", |login| &login.id), result.len()) else {
            let max = BUDGET_BYTES as u64;
            return Err(call.refuse(&Refusal::Exhausted { limit: "bytes of unread answers", max }));
        };
        let mut response = json_response(StatusCode::OK, call.answer(&result));
        response.extensions_mut().insert(room);
        Ok(response)
    }

    /// The 403 that has an OAuth client ask for the scopes that its token lacks.
    async fn step_up(&self, call: &Call, refusal: &Refusal) -> Option<Fault> {
        let Refusal::MissingScopes(missing) = refusal else { return None };
        let challenge = auth::scope_challenge(self.app, self.path, self.login?, missing).await?;
        Some(Fault { status: StatusCode::FORBIDDEN, challenge: Some(challenge), ..call.refuse(refusal) })
    }

    async fn pass(&self, call: &Call, text: &str, is_batched: bool) -> Result<HttpResponse, Fault> {
        let link = match self.link.as_ref().ok_or_else(|| call.unknown_method())? {
            Ok(link) => link,
            Err(refusal) => return Err(self.step_up(call, refusal).await.unwrap_or_else(|| call.refuse(refusal))),
        };
        let mut reply = link.send(call, text).await?;
        if let Some(addition) = self.reader.and_then(|login| suggest::after(self.app, login, call)) {
            reply = reply.change_result(addition);
        }
        if is_batched {
            Ok(json_response(StatusCode::OK, call.answer(&reply.result().await?)))
        } else {
            reply.relay().await
        }
    }

    async fn initialize(&self, call: &Call, text: &str) -> Result<HttpResponse, Fault> {
        if let Some(login) = self.reader {
            handshake::remember_client(self.app, login, call).await;
        }
        let (theirs, session) = match self.open_link() {
            Some(link) => self.optional(link.initialize(text).await)?.unzip(),
            None => (None, None),
        };
        let mut response = json_response(
            StatusCode::OK,
            call.answer(&handshake::initialize(call, theirs, self.reader.is_some()).to_string()),
        );
        if let Some(session) = session.flatten() {
            response.headers_mut().insert(SESSION_HEADER, session);
        }
        Ok(response)
    }

    /// Where there are events to serve, they go on without the upstream's part.
    fn optional<T>(&self, outcome: Result<T, Fault>) -> Result<Option<T>, Fault> {
        if self.reader.is_some() { Ok(outcome.ok()) } else { outcome.map(Some) }
    }

    async fn discover(&self, call: &Call) -> String {
        let theirs = match self.open_link() {
            Some(link) => link.profile().await.ok().map(|profile| profile.description.clone()),
            None => None,
        };
        call.cacheable(handshake::discover(theirs, self.reader.is_some()), self.login.is_some()).to_string()
    }

    /// The upstream's tools as it wrote them, and on its last page those of ours whose names it has left free.
    async fn list_tools(&self, login: &Login, call: &Call, text: &str) -> Result<String, Fault> {
        let mut ours = tools::list(self.app, login);
        let theirs = match self.open_link() {
            Some(link) => link.ask(call, text).await.map(|page| Some((link, page))),
            None => Ok(None),
        };
        let (link, page) = match theirs {
            Ok(Some(theirs)) => theirs,
            Err(fault) if fault.error["code"] != -32601 => return Err(fault),
            _ => return Ok(call.cacheable(json!({ "tools": ours }), true).to_string()),
        };
        let is_last = next_cursor(&page).is_none();
        let listed = json::member(&page, "tools").and_then(json::items).unwrap_or_default();
        let taken = match (is_last, call.params["cursor"].as_str().is_none_or(str::is_empty)) {
            (false, _) => return Ok(page),
            (true, true) => link.note_tools(&listed),
            (true, false) => link.tool_names().await,
        };
        ours.retain(|tool| !taken.iter().any(|name| tool["name"] == **name));
        let all: Vec<_> = listed.iter().map(|tool| tool.to_string()).chain(ours.iter().map(Value::to_string)).collect();
        let page = json::without_members(&page, |key| key == "nextCursor");
        let page = json::with_member(&page, "tools", &format!("[{}]", all.join(",")));
        Ok(if call.is_stateless { json::with_member(&page, "cacheScope", r#""private""#) } else { page })
    }

    async fn is_own_tool(&self, call: &Call) -> bool {
        let name = call.params["name"].as_str().unwrap_or_default();
        match (&self.link, tools::is_own(&self.app.router.catalog(), name)) {
            (Some(Ok(link)), true) => !link.tool_names().await.iter().any(|taken| taken == name),
            (link, is_own) => is_own || link.is_none(),
        }
    }
}
