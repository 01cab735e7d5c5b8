//! Sends messages to an upstream in the name of one login, and tells its denials from its outages.

use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;

use actix_web::http::StatusCode;
use futures_util::FutureExt;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use rookery_actors::model::login::Login;
use serde_json::json;

use super::http::{Connections, Outgoing};
use super::{Program, Reply, Upstream};
use crate::mcp::rpc::Fault;
use crate::web::problem::Seldom;

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Clone)]
pub enum Transport {
    Http(Rc<Connections>),
    Stdio(Arc<Program>),
}

/// It can outlive the client's request, to cancel it.
#[derive(Clone)]
pub struct Caller {
    pub upstream: Arc<Upstream>,
    pub transport: Transport,
    /// Empty for a stranger.
    pub login_id: Rc<str>,
    identity: Rc<[(&'static str, String)]>,
}

impl Caller {
    pub fn new(upstream: &Arc<Upstream>, transport: &Transport, login: Option<&Login>) -> Self {
        let identity = login.map(identity).unwrap_or_default();
        Self {
            upstream: upstream.clone(),
            transport: transport.clone(),
            login_id: login.map_or("", |login| &login.id).into(),
            identity: identity.into(),
        }
    }

    /// `work` is boxed, since these nest, and each level would otherwise double the size of a request's future.
    pub fn patiently<T>(&self, work: impl Future<Output = Result<T, Fault>>) -> impl Future<Output = Result<T, Fault>> {
        let late = |_| Err(unavailable("does not answer within upstream_timeout"));
        tokio::time::timeout(self.upstream.patience, Box::pin(work)).map(move |outcome| outcome.unwrap_or_else(late))
    }

    pub async fn send(&self, outgoing: Outgoing) -> Result<Reply, Fault> {
        let connections = match &self.transport {
            Transport::Http(connections) => connections,
            Transport::Stdio(program) => {
                return self.patiently(program.pipe()).await?.send(&String::from_utf8_lossy(&outgoing.body)).await;
            }
        };
        let outgoing = self.identity.iter().fold(outgoing, |outgoing, (name, value)| outgoing.with_header(name, value));
        // One that is away may come back as another version of itself.
        let reply = Box::pin(connections.send(&outgoing)).await.inspect_err(|_| self.upstream.profiles.clear())?;
        match reply.status.as_u16() {
            401 => Err(unavailable("refuses Rookery's key; see upstream_key_env")),
            403 => Err(self.denial(reply).await),
            status @ (300..=399 | 502..=504) => Err(unavailable(&format!("answered with status {status}"))),
            _ => Ok(reply),
        }
    }

    /// It goes to the client with the status 200, since a 403 would be taken for a refusal of the client's own token.
    async fn denial(&self, reply: Reply) -> Fault {
        match self.patiently(reply.result()).await {
            Err(theirs) if theirs.status == StatusCode::FORBIDDEN => Fault::of(StatusCode::OK, theirs.error),
            _ => fault("upstream_denied", "denies this request, or Rookery's key. Asking again will not help."),
        }
    }
}

fn identity(login: &Login) -> Vec<(&'static str, String)> {
    let escape = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
    // A header loses the spaces at its ends, which would make two workspaces one.
    let escape_name = |name: &str| escape(name).replace(' ', "%20");
    let mut identity = vec![
        ("rookery-login", login.id.clone()),
        ("rookery-workspace", escape_name(&login.workspace)),
        ("rookery-scopes", login.scopes.join(" ")),
    ];
    identity.extend(login.subject.as_ref().map(|subject| ("rookery-subject", escape_name(subject))));
    identity.extend((!login.only.is_empty()).then(|| ("rookery-only", escape(&json!(login.only).to_string()))));
    identity
}

/// The client gets the kind of trouble; addresses and the upstream's own words are for the operator.
pub fn unavailable(trouble: &str) -> Fault {
    fault("upstream_unavailable", &format!("{trouble}. Try again later, or tell the operator."))
}

fn fault(reason: &str, trouble: &str) -> Fault {
    let message = format!("The upstream server behind this endpoint {trouble}");
    Fault::of(StatusCode::OK, json!({ "code": -32603, "message": message, "data": { "reason": reason } }))
}

pub fn log_trouble(upstream: &str, trouble: impl Display) {
    static SELDOM: Seldom = Seldom::new();
    if SELDOM.is_due() {
        tracing::warn!(upstream, "the upstream cannot be used: {trouble}");
    }
}
