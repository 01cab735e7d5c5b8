//! Requests to an upstream that speaks Streamable HTTP.

use std::time::Duration;

use actix_web::http::Method;
use actix_web::http::header::{self, HeaderMap, HeaderName, HeaderValue};
use actix_web::web::Bytes;
use rookery_actors::callback::{Dialer, HttpClient};
use rookery_actors::model::error::Chain;
use rookery_actors::model::url::CallbackUrl;
use url::Url;

use super::{Reply, unavailable};
use crate::mcp::rpc::Fault;
use crate::web::JSON;

/// Servers close idle connections after as little as 2 s, and a call that meets such a close cannot be repeated.
const KEEP_ALIVE: Duration = Duration::from_millis(1500);
const REDIRECTS: usize = 3;

#[derive(Clone)]
pub struct Address {
    pub url: CallbackUrl,
    pub authorization: Option<HeaderValue>,
}

pub struct Outgoing {
    pub method: Method,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// Whether it has no effect, so that it may be sent again when it is not known to have arrived.
    pub is_harmless: bool,
}

impl Outgoing {
    /// The JSON-RPC message `text`, whose method is `name`.
    pub fn message(name: &str, text: impl Into<Bytes>) -> Self {
        let is_harmless = matches!(name, "initialize" | "server/discover" | "ping")
            || name.ends_with("/list")
            || name.starts_with("notifications/");
        Self { method: Method::POST, headers: HeaderMap::new(), body: text.into(), is_harmless }
    }

    pub fn bodiless(method: Method) -> Self {
        Self { method, headers: HeaderMap::new(), body: Bytes::new(), is_harmless: true }
    }

    /// A value that no header can hold is left out.
    pub fn with_header(mut self, name: &'static str, value: &str) -> Self {
        if let Ok(value) = value.try_into() {
            self.headers.insert(HeaderName::from_static(name), value);
        }
        self
    }
}

/// One worker thread's connections to the upstream.
pub struct Connections {
    address: Address,
    client: HttpClient,
}

impl Connections {
    pub fn new(address: &Address, dialer: &Dialer) -> Self {
        Self { address: address.clone(), client: dialer.unguarded().client_keeping(&address.url, KEEP_ALIVE) }
    }

    pub async fn send(&self, outgoing: &Outgoing) -> Result<Reply, Fault> {
        let mut url = self.address.url.clone();
        for _ in 0..=REDIRECTS {
            let sent = self.client.exchange(outgoing.is_harmless, |client| self.request(client, &url, outgoing));
            let response = sent.await.map_err(|error| {
                super::log_trouble(url.origin(), Chain(&error));
                unavailable("cannot be reached, or broke off")
            })?;
            // Only these two say that nothing was done, and that the same request belongs elsewhere.
            if !matches!(response.status().as_u16(), 307 | 308) {
                return Ok(Reply::of(response));
            }
            let location = response.headers().get(header::LOCATION).and_then(|location| location.to_str().ok());
            url = location.and_then(|location| within_origin(&url, location)).ok_or_else(|| {
                super::log_trouble(url.origin(), format_args!("it redirects to {location:?}, which is another origin"));
                unavailable("redirects to another origin")
            })?;
        }
        Err(unavailable("redirects in a circle"))
    }

    fn request(&self, client: &HttpClient, url: &CallbackUrl, outgoing: &Outgoing) -> awc::SendClientRequest {
        let mut request = client
            .request(outgoing.method.clone(), url.target())
            .insert_header((header::CONTENT_TYPE, JSON))
            .insert_header((header::ACCEPT, HeaderValue::from_static("application/json, text/event-stream")));
        let key = self.address.authorization.iter().map(|key| (&header::AUTHORIZATION, key));
        outgoing
            .headers
            .iter()
            .chain(key)
            .for_each(|(name, value)| request.headers_mut().append(name.clone(), value.clone()));
        request.send_body(outgoing.body.clone())
    }
}

/// The key and the login's identity go to no other host. A server behind a proxy often takes itself for plain HTTP,
/// and is still reached as before.
fn within_origin(from: &CallbackUrl, location: &str) -> Option<CallbackUrl> {
    let from = Url::parse(from.as_str()).ok()?;
    let mut to = from.join(location).ok()?;
    if to.scheme() == "http" {
        to.set_scheme(from.scheme()).ok()?;
    }
    CallbackUrl::parse(to.as_str(), true).ok().filter(|_| to.origin() == from.origin())
}
