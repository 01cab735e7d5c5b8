//! `[[mcp.endpoints]]`: where MCP is served, and which server stands behind it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rookery_actors::model::url::CallbackUrl;
use serde::Deserialize;
use serde_json::Value;

use super::load::{Mistakes, read, tables};
use super::{ANY_WORKSPACE, DEFAULT_WORKSPACE, check_tenant};

/// The first steps of the paths that Rookery's other routes have.
const RESERVED: [&str; 12] = [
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
    "self",
    ".well-known",
];

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Endpoint {
    pub path: String,
    pub upstream: Option<String>,
    pub upstream_key_env: Option<String>,
    /// In place of `upstream`: a program that speaks MCP on its standard input and output, and its arguments.
    pub command: Option<Vec<String>>,
    /// The router's variables that the program gets.
    pub env: Vec<String>,
    /// Where the program runs: the configuration's folder.
    #[serde(skip)]
    pub folder: PathBuf,
    /// How long a handshake waits for the upstream's part.
    #[serde(with = "humantime_serde")]
    pub upstream_timeout: Duration,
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
            command: None,
            env: vec!["PATH".into(), "HOME".into()],
            folder: PathBuf::new(),
            upstream_timeout: Duration::from_secs(15),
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

pub fn read_all(tree: &Value, folder: &Path, mistakes: &mut Mistakes) -> Vec<Endpoint> {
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
            endpoint.events || endpoint.upstream.is_some() || endpoint.command.is_some(),
            &at("events"),
            "without events and without an upstream there is nothing to serve",
        );
        if let Some(upstream) = &endpoint.upstream {
            mistakes.check(&at("upstream"), CallbackUrl::parse(upstream, true));
        }
        mistakes.require(!endpoint.upstream_timeout.is_zero(), &at("upstream_timeout"), "give more than zero");
        match &endpoint.command {
            Some(command) => check_command(&endpoint, command, &path, mistakes),
            None => mistakes.require(table.get("env").is_none(), &at("env"), "only a `command` gets variables"),
        }
        if endpoint.workspace != ANY_WORKSPACE {
            mistakes.check(&at("workspace"), check_tenant("workspace", &endpoint.workspace));
        }
        endpoints.push(Endpoint { folder: Path::new(".").join(folder), ..endpoint });
    }
    if endpoints.is_empty() { vec![Endpoint::default()] } else { endpoints }
}

fn check_command(endpoint: &Endpoint, command: &[String], path: &str, mistakes: &mut Mistakes) {
    let is_name = |name: &String| !name.is_empty() && !name.contains(['=', '\0']);
    for (holds, key, advice) in [
        (!command.is_empty(), "command", r#"give the program and its arguments, as in ["npx", "-y", "some-server"]"#),
        (endpoint.upstream.is_none(), "command", "give either `upstream` or `command`"),
        (
            endpoint.upstream_key_env.is_none(),
            "upstream_key_env",
            "a `command` gets no key; name its variables in `env`",
        ),
        (endpoint.env.iter().all(is_name), "env", "give only the names of the router's own variables"),
        (endpoint.workspace != ANY_WORKSPACE, "workspace", "a `command` cannot tell workspaces apart; name one"),
    ] {
        mistakes.require(holds, &format!("{path}.{key}"), advice);
    }
}
