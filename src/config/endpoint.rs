//! `[[mcp.endpoints]]`: where MCP is served, and which server stands behind it.

use rookery_actors::model::url::CallbackUrl;
use serde::Deserialize;
use serde_json::Value;

use super::load::{Mistakes, read, tables};
use super::{ANY_WORKSPACE, DEFAULT_WORKSPACE, check_tenant};

/// The first steps of the paths that Rookery's other routes have.
const RESERVED: [&str; 11] = [
    "api",
    "assets",
    "dashboard",
    "debug",
    "healthz",
    "ingest",
    "metrics",
    "oauth",
    "openapi.json",
    "readyz",
    ".well-known",
];

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Endpoint {
    pub path: String,
    pub upstream: Option<String>,
    pub upstream_key_env: Option<String>,
    /// What a login must hold to reach the upstream.
    pub upstream_scopes: Vec<String>,
    pub workspace: String,
    pub events: bool,
    pub login: bool,
}

impl Default for Endpoint {
    fn default() -> Self {
        Self {
            path: "/mcp".into(),
            upstream: None,
            upstream_key_env: None,
            upstream_scopes: Vec::new(),
            workspace: DEFAULT_WORKSPACE.into(),
            events: true,
            login: true,
        }
    }
}

impl Endpoint {
    /// Its path as requests have it once their spare slashes are dropped.
    pub fn route(&self) -> String {
        format!("/{}", self.path.split('/').filter(|step| !step.is_empty()).collect::<Vec<_>>().join("/"))
    }
}

pub fn read_all(tree: &Value, mistakes: &mut Mistakes) -> Vec<Endpoint> {
    let mut endpoints = Vec::<Endpoint>::new();
    for (path, table) in tables(tree, "mcp.endpoints") {
        let Some(endpoint) = read::<Endpoint>(table.clone(), &path, mistakes) else { continue };
        let at = |key| format!("{path}.{key}");
        let is_plain = endpoint.path.starts_with('/')
            && endpoint.path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_.~".contains(&byte));
        mistakes.require(is_plain, &at("path"), "give a path of letters, digits and /-_.~ that starts with a slash");
        mistakes.require(
            endpoint.path.split('/').nth(1).is_none_or(|step| !RESERVED.contains(&step)),
            &at("path"),
            "Rookery's own routes are there; choose another",
        );
        mistakes.require(
            endpoints.iter().all(|other| other.route() != endpoint.route()),
            &at("path"),
            "an earlier endpoint has this path too",
        );
        mistakes.require(
            endpoint.login || !endpoint.events,
            &at("login"),
            "events need a login; set events = false for an endpoint that is open to all",
        );
        mistakes.require(
            endpoint.login || endpoint.upstream_scopes.is_empty(),
            &at("upstream_scopes"),
            "only a login has scopes; remove these, or login = false",
        );
        mistakes.require(
            endpoint.upstream_scopes.iter().all(|scope| rookery_actors::model::scope::is_scope(scope)),
            &at("upstream_scopes"),
            "give each scope as a string of its own",
        );
        mistakes.require(
            endpoint.events || endpoint.upstream.is_some(),
            &at("events"),
            "without events and without an upstream there is nothing to serve",
        );
        if let Some(upstream) = &endpoint.upstream {
            mistakes.check(&at("upstream"), CallbackUrl::parse(upstream, true));
        }
        if endpoint.workspace != ANY_WORKSPACE {
            mistakes.check(&at("workspace"), check_tenant("workspace", &endpoint.workspace));
        }
        endpoints.push(endpoint);
    }
    if endpoints.is_empty() { vec![Endpoint::default()] } else { endpoints }
}
