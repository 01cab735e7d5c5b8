//! The MCP server that an endpoint stands in front of.

mod bridge;
mod caller;
mod http;
mod link;
mod own;
mod reply;
mod stdio;

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix_web::http::header::HeaderName;
use quick_cache::sync::Cache;
use rookery_actors::callback::Dialer;
use rookery_actors::model::json;
use rookery_actors::model::url::CallbackUrl;
use serde_json::{Value, json};

use self::bridge::Session;
pub use self::caller::Transport;
use self::caller::{Caller, log_trouble, unavailable};
use self::http::{Address, Connections};
pub use self::link::Link;
pub use self::own::ForSources;
pub use self::reply::Reply;
pub use self::stdio::Program;
use crate::config::{Endpoint, secret_from};

pub const SESSION_HEADER: HeaderName = HeaderName::from_static("mcp-session-id");
/// How long what was learnt of the upstream is believed.
const KNOWN_FOR: Duration = Duration::from_secs(30);
/// The logins for which something is kept.
const LOGINS: usize = 10_000;

enum Server {
    Http(Address),
    Stdio(Arc<Program>),
}

pub struct Upstream {
    server: Server,
    /// How long events wait for the upstream's part of a handshake. Calls that are its own have no deadline.
    patience: Duration,
    /// All by login, since the upstream may tell each something else.
    profiles: Cache<String, (Instant, Arc<Profile>)>,
    sessions: Cache<String, Arc<Session>>,
    tool_names: Cache<String, (Instant, Arc<[String]>)>,
}

pub struct Profile {
    is_stateless: bool,
    /// Its answer to a handshake, less what cannot be bridged.
    pub description: Value,
}

impl Upstream {
    pub fn new(endpoint: &Endpoint) -> anyhow::Result<Option<Self>> {
        let server = match (&endpoint.upstream, endpoint.command.as_deref()) {
            (Some(url), _) => {
                let key = |variable: &String| secret_from(variable, &format!("the upstream of {}", endpoint.path));
                let key = endpoint.upstream_key_env.as_ref().map(key).transpose()?;
                Server::Http(Address {
                    url: CallbackUrl::parse(url, true).map_err(anyhow::Error::msg)?,
                    authorization: key.map(|key| format!("Bearer {key}").try_into()).transpose()?,
                })
            }
            (_, Some([name, arguments @ ..])) => Server::Stdio(Program::new(endpoint, name, arguments)?.into()),
            _ => return Ok(None),
        };
        Ok(Some(Self {
            server,
            patience: endpoint.upstream_timeout,
            profiles: Cache::new(LOGINS),
            sessions: Cache::new(LOGINS),
            tool_names: Cache::new(LOGINS),
        }))
    }

    pub fn program(&self) -> Option<&Arc<Program>> {
        if let Server::Stdio(program) = &self.server { Some(program) } else { None }
    }

    /// For one worker thread.
    pub fn transport(&self, dialer: &Dialer) -> Transport {
        match &self.server {
            Server::Http(address) => Transport::Http(Rc::new(Connections::new(address, dialer))),
            Server::Stdio(program) => Transport::Stdio(program.clone()),
        }
    }
}

/// The cursor of a list's next page. Some servers end a list with an empty one.
pub fn next_cursor(page: &str) -> Option<String> {
    serde_json::from_str(json::member(page, "nextCursor")?).ok().filter(|cursor: &String| !cursor.is_empty())
}

fn own_request(method: &str, params: &Value) -> String {
    json!({ "jsonrpc": "2.0", "id": 0, "method": method, "params": params }).to_string()
}
