//! Requests to a running router.

use std::net::ToSocketAddrs;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use awc::http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rookery_actors::callback::{AddressGuard, Dialer, HttpClient};
use rookery_actors::model::url::CallbackUrl;
use serde_json::Value;

use crate::config::Origin;
use crate::{config, secrets, tls};

const ANSWER_BYTES: usize = 1 << 30;

/// How the user has named a router, if at all.
pub struct Target {
    pub config: Option<PathBuf>,
    pub url: Option<String>,
}

#[derive(Clone)]
pub struct Client {
    pub url: CallbackUrl,
    /// Certificates that it trusts beside the system's.
    pub trusted: Vec<PathBuf>,
    http: std::rc::Rc<HttpClient>,
    key: String,
}

impl Client {
    pub fn new(url: &str, key: &str, trusted: Vec<PathBuf>) -> Result<Self> {
        let url = CallbackUrl::parse(url, true).map_err(|fault| anyhow!("the router's address {url:?} {fault}"))?;
        let tls = tls::client(trusted.iter().map(AsRef::as_ref))?;
        Ok(Self { http: Dialer::new(AddressGuard::open(), tls).client(&url).into(), url, trusted, key: key.into() })
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { key: key.into(), ..self.clone() }
    }

    /// A client with the admin key, for the router that the options or else the configuration name.
    pub fn connect(target: &Target) -> Result<Self> {
        Self::connect_with(target, None)
    }

    pub fn connect_with(target: &Target, key: Option<&str>) -> Result<Self> {
        let config = match config::load(&Origin { file: target.config.clone(), ..Origin::default() }) {
            // A file that happens to lie here does not matter to somebody who has named a router.
            Err(_) if target.url.is_some() && target.config.is_none() => config::Config::default(),
            loaded => loaded?,
        };
        let server = &config.server;
        let url = match (&target.url, &server.public_url, &server.tls_cert) {
            (Some(url), ..) | (None, Some(url), Some(_)) => url.clone(),
            _ => server.local_url(server.listen.to_socket_addrs()?.next().context("server.listen has no address")?),
        };
        let file = config.storage.dir.join(secrets::ADMIN_FILE);
        let hint = || {
            format!(
                "there is no admin key in {} or {}; start the router first, or name its --config",
                secrets::ADMIN_VARIABLE,
                file.display()
            )
        };
        let key =
            key.map_or_else(|| secrets::find_admin_key(&config.storage.dir)?.with_context(hint), |key| Ok(key.into()))?;
        Self::new(&url, &key, server.tls_cert.iter().chain(&config.callbacks.ca_file).cloned().collect())
    }

    pub fn request(&self, method: Method, target: &str) -> awc::ClientRequest {
        self.http.request(method, &[self.url.target().trim_end_matches('/'), target].concat()).bearer_auth(&self.key)
    }

    /// Sends a request, and turns an error status into an error with the router's own explanation.
    pub async fn send(
        &self,
        request: awc::ClientRequest,
        body: impl Into<bytes::Bytes>,
    ) -> Result<awc::ClientResponse> {
        let unreachable = |error| Unreachable(format!("cannot reach the router at {} ({error})", self.url.origin()));
        let mut response = request.send_body(body.into()).await.map_err(unreachable)?;
        if !response.status().is_success() {
            let problem: Value = serde_json::from_slice(&response.body().await.unwrap_or_default()).unwrap_or_default();
            let detail = problem["detail"].as_str().or(problem["error"]["message"].as_str());
            bail!(Refused {
                status: response.status().as_u16(),
                index: problem["index"].as_u64().map(|index| index as usize),
                detail: detail.unwrap_or("It does not look like a Rookery router.").into()
            });
        }
        Ok(response)
    }

    pub async fn text(&self, method: Method, target: &str, body: impl Into<bytes::Bytes>) -> Result<String> {
        let mut response = self.send(self.request(method, target).content_type(crate::web::JSON), body).await?;
        Ok(String::from_utf8(response.body().limit(ANSWER_BYTES).await?.into())?)
    }

    pub async fn catalog(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(
            serde_json::from_str::<Value>(&self.text(Method::GET, "/api/catalog", "").await?)?["data"].take(),
        )?)
    }

    pub async fn post(&self, target: &str, body: &Value) -> Result<Value> {
        Ok(serde_json::from_str(&self.text(Method::POST, target, body.to_string()).await?)?)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}; start it with `rookery serve`, or name it with --url")]
pub struct Unreachable(pub String);

#[derive(Clone, Debug, thiserror::Error)]
#[error("the router answered {status}: {detail}")]
pub struct Refused {
    pub status: u16,
    pub detail: String,
    /// Which event of the request it is about.
    pub index: Option<usize>,
}

impl Refused {
    /// `None` if the router did not answer.
    pub fn status_of(error: &anyhow::Error) -> Option<u16> {
        error.downcast_ref::<Self>().map(|refused| refused.status)
    }
}

/// A path with those of the steps that are not empty, and a query of the values that are given.
pub fn target(path: &str, steps: &[&str], query: &[(&str, &Option<String>)]) -> String {
    let steps = steps.iter().filter(|step| !step.is_empty());
    let steps: String = steps.map(|step| format!("/{}", utf8_percent_encode(step, NON_ALPHANUMERIC))).collect();
    let pairs = query.iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
    format!("{path}{steps}?{}", url::form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish())
}
