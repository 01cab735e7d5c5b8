//! `[auth]`: the built-in authorization server, or an external issuer in its place.

use std::time::Duration;

use serde::Deserialize;
use url::Host;

use super::check::web_url;
use super::load::Mistakes;
use super::minutes;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Auth {
    oauth: bool,
    #[serde(with = "humantime_serde")]
    pub access_token_lifetime: Duration,
    #[serde(with = "humantime_serde")]
    pub refresh_token_lifetime: Duration,
    pub jwt: Option<Jwt>,
}

impl Default for Auth {
    fn default() -> Self {
        Self {
            oauth: true,
            access_token_lifetime: minutes(60),
            refresh_token_lifetime: minutes(90 * 24 * 60),
            jwt: None,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Jwt {
    pub issuer: String,
    pub audience: String,
    pub jwks_url: String,
    pub workspace_claim: Option<String>,
    pub only_claim: Option<String>,
    #[serde(default)]
    pub default_scopes: Vec<String>,
    pub advertised_scopes: Option<Vec<String>>,
}

impl Auth {
    pub fn is_built_in(&self) -> bool {
        self.oauth && self.jwt.is_none()
    }

    /// Whether clients can sign in by OAuth, here or elsewhere.
    pub fn signs_in(&self) -> bool {
        self.oauth || self.jwt.is_some()
    }

    pub(super) fn check(&self, mistakes: &mut Mistakes) {
        for (path, lifetime) in [
            ("auth.access_token_lifetime", self.access_token_lifetime),
            ("auth.refresh_token_lifetime", self.refresh_token_lifetime),
        ] {
            mistakes.require(lifetime >= Duration::from_secs(1), path, "give at least \"1s\"");
        }
        let Some(jwt) = &self.jwt else { return };
        let is_safe = web_url(&jwt.jwks_url).is_some_and(|url| url.scheme() == "https" || is_loopback(&url));
        mistakes.require(
            is_safe,
            "auth.jwt.jwks_url",
            "give an https:// URL, since whoever can change the keys can sign in as anybody",
        );
        mistakes.require(
            !jwt.issuer.is_empty() && !jwt.audience.is_empty(),
            "auth.jwt",
            "`issuer` and `audience` must not be empty",
        );
        for (path, scopes) in [
            ("auth.jwt.default_scopes", &jwt.default_scopes[..]),
            ("auth.jwt.advertised_scopes", jwt.advertised_scopes.as_deref().unwrap_or_default()),
        ] {
            let are_scopes = scopes.iter().all(|scope| rookery_actors::model::scope::is_scope(scope));
            mistakes.require(are_scopes, path, "give each scope as a string of its own");
        }
    }
}

pub fn is_loopback(url: &url::Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}
