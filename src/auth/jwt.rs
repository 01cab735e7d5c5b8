//! Logins from an external issuer's JSON Web Tokens.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use awc::http::Method;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use parking_lot::Mutex;
use rookery_actors::model::login::{Client, Login};
use rookery_actors::model::time::Moment;
use rookery_actors::model::url::CallbackUrl;
use rookery_actors::store::Record;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::{ANY_WORKSPACE, DEFAULT_WORKSPACE, Jwt, check_tenant};
use crate::context::App;
use crate::keys::{KeyKind, derived_id};
use crate::web::problem::Problem;

/// How long keys are trusted without asking again, which is also how long a withdrawn key still works.
const KEYS_KEPT: Duration = Duration::from_secs(300);
/// The least time between two downloads, so that made-up key ids cannot flood the issuer.
const KEYS_REST: Duration = Duration::from_secs(1);
const KEYS_TIMEOUT: Duration = Duration::from_secs(5);
/// How far the issuer's clock may be off.
const LEEWAY: Duration = Duration::from_secs(5);
/// The value of `only_claim` for somebody who may see the whole workspace.
const NO_PINS: &str = "*";

/// Refuses a subject's tokens that were issued until `at`, in one workspace or all.
#[derive(Clone, Serialize, Deserialize)]
pub struct Revocation {
    id: String,
    at: Moment,
}

impl Record for Revocation {
    const KIND: &str = "revocation";

    fn id(&self) -> &str {
        &self.id
    }
}

impl Revocation {
    pub fn now(subject: &str, workspace: Option<&str>) -> Self {
        Self { id: derived_id("rvk", &[subject, workspace.unwrap_or(ANY_WORKSPACE)]), at: Moment::now() }
    }
}

type Keys = Arc<[(Jwk, DecodingKey)]>;

#[derive(Default)]
pub struct IssuerKeys {
    /// The keys last downloaded, with the time of the last try.
    known: Mutex<Option<(Instant, Keys)>>,
    downloading: tokio::sync::Mutex<()>,
}

impl IssuerKeys {
    async fn get(&self, app: &App, settings: &Jwt, id: Option<&String>) -> Keys {
        let (asked, known) = (Instant::now(), self.known.lock().clone());
        let has_it = |keys: &Keys| keys.iter().any(|(jwk, _)| id.is_none() || jwk.common.key_id.as_ref() == id);
        if let Some((_, keys)) = known.filter(|(tried, keys)| tried.elapsed() < KEYS_KEPT && has_it(keys)) {
            return keys;
        }
        let _downloading = self.downloading.lock().await;
        let (tried, keys) = self.known.lock().clone().unzip();
        if let Some((tried, keys)) = tried.zip(keys.clone()) {
            if tried > asked {
                return keys;
            }
            tokio::time::sleep(KEYS_REST.saturating_sub(tried.elapsed())).await;
        }
        let downloaded = tokio::time::timeout(KEYS_TIMEOUT, download(app, &settings.jwks_url))
            .await
            .map_err(Into::into)
            .and_then(|keys| keys);
        let keys = downloaded
            .inspect_err(|error| {
                tracing::warn!(
                    url = settings.jwks_url,
                    error = format!("{error:#}"),
                    "the issuer's keys cannot be fetched"
                )
            })
            .ok()
            .or(keys)
            .unwrap_or_default();
        self.known.lock().insert((Instant::now(), keys)).1.clone()
    }
}

async fn download(app: &App, url: &str) -> anyhow::Result<Keys> {
    let url = CallbackUrl::parse(url, true).map_err(|fault| anyhow!("the URL {fault}"))?;
    let client = app.router.callbacks().dialer.unguarded().client(&url);
    let mut response = client.request(Method::GET, url.target()).send().await.map_err(|error| anyhow!("{error}"))?;
    ensure!(response.status().is_success(), "the answer had status {}", response.status());
    let set: Value = serde_json::from_slice(&response.body().await?)?;
    // A key of a kind that is not understood must not spoil the others.
    let usable = |key: &Value| {
        let jwk = Jwk::deserialize(key).ok().filter(|jwk| {
            jwk.common.public_key_use.as_ref().is_none_or(|purpose| *purpose == PublicKeyUse::Signature)
        })?;
        DecodingKey::from_jwk(&jwk).ok().map(|key| (jwk, key))
    };
    Ok(set["keys"]
        .as_array()
        .ok_or_else(|| anyhow!("the answer is not a JWK set"))?
        .iter()
        .filter_map(usable)
        .collect())
}

fn refuse(why: impl std::fmt::Display) -> Problem {
    Problem::unauthorized(format!("The token is refused: {why}."))
}

async fn verify(app: &App, issuer_keys: &IssuerKeys, settings: &Jwt, token: &str) -> Result<Value, Problem> {
    let header = jsonwebtoken::decode_header(token).map_err(|_| refuse("it is not a signed JWT"))?;
    if matches!(header.alg, Algorithm::HS256 | Algorithm::HS384 | Algorithm::HS512) {
        return Err(refuse("only asymmetric algorithms are accepted"));
    }
    let mut validation = Validation::new(header.alg);
    validation.set_issuer(&[&settings.issuer]);
    validation.set_audience(&[&settings.audience]);
    validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
    (validation.leeway, validation.validate_nbf) = (LEEWAY.as_secs(), true);

    let keys = issuer_keys.get(app, settings, header.kid.as_ref()).await;
    if keys.is_empty() {
        return Err(Problem::unavailable("The issuer's keys cannot be fetched; the router's log has the cause."));
    }
    let mut outcome = Err(refuse("the issuer has no such key"));
    for (_, key) in keys.iter().filter(|(jwk, _)| header.kid.is_none() || jwk.common.key_id == header.kid) {
        outcome = outcome.or_else(|_| {
            jsonwebtoken::decode::<Value>(token, key, &validation).map(|token| token.claims).map_err(refuse)
        });
    }
    outcome
}

/// A claim by its name, or by a JSON pointer where it is nested.
fn claim<'a>(claims: &'a Value, name: &str) -> Result<&'a Value, Problem> {
    claims
        .get(name)
        .or_else(|| claims.pointer(name))
        .filter(|value| !value.is_null())
        .ok_or_else(|| refuse(format!("it lacks the claim {name}")))
}

fn text_claim(claims: &Value, name: &str) -> Result<String, Problem> {
    let value = claim(claims, name)?;
    let text = value.as_str().map(String::from).or_else(|| value.as_i64().map(|number| number.to_string()));
    text.filter(|text| check_tenant(name, text).is_ok())
        .ok_or_else(|| refuse(format!("the claim {name} is not a short string")))
}

fn login_from(app: &App, settings: &Jwt, claims: &Value) -> Result<Login, Problem> {
    let subject = text_claim(claims, "sub")?;
    let workspace =
        settings.workspace_claim.as_ref().map_or(Ok(DEFAULT_WORKSPACE.into()), |name| text_claim(claims, name))?;
    let client = ["client_id", "azp", "cid", "appid"].iter().find_map(|name| claims[name].as_str());
    let issued_at = claim(claims, "iat")?.as_f64().map(|seconds| Moment((seconds * 1000.0) as u64));
    let issued_at = issued_at
        .filter(|issued_at| *issued_at <= Moment::now() + 12 * LEEWAY)
        .ok_or_else(|| refuse("its iat is not a time in the past"))?;

    let words = |value: &'_ Value| value.as_array().map_or(vec![value.clone()], Clone::clone);
    let lists: Vec<_> = ["scope", "scp"].iter().flat_map(|name| words(&claims[name])).collect();
    let mut scopes: Vec<_> = lists
        .iter()
        .filter_map(Value::as_str)
        .flat_map(str::split_whitespace)
        .filter(|scope| rookery_actors::model::scope::is_scope(scope))
        .map(String::from)
        .collect();
    if !settings.default_scopes.is_empty() && !super::known_scopes(app).iter().any(|ours| scopes.contains(ours)) {
        scopes.extend_from_slice(&settings.default_scopes);
    }
    let only =
        match settings.only_claim.as_ref().map(|name| claim(claims, name).map(|pins| (name, pins))).transpose()? {
            None => BTreeMap::new(),
            Some((_, pins)) if pins == NO_PINS => BTreeMap::new(),
            // An issuer writes this for somebody who has nothing yet. A pin without values matches nothing.
            Some((name, Value::Object(pins))) if pins.is_empty() => BTreeMap::from([(name.clone(), Vec::new())]),
            Some((_, Value::Object(pins))) => {
                pins.iter().map(|(filter, values)| (filter.clone(), words(values))).collect()
            }
            Some((name, _)) => {
                return Err(refuse(format!(
                    "the claim {name} is neither an object of filters and their values nor \"{NO_PINS}\""
                )));
            }
        };
    Ok(Login {
        id: derived_id(KeyKind::Login.prefix(), &[&settings.issuer, &subject, client.unwrap_or_default(), &workspace]),
        name: subject.clone(),
        organization: workspace.clone(),
        workspace,
        scopes,
        only,
        created_at: Moment::now(),
        subject: Some(subject),
        issued_at,
        client: client.map(|client| Client::new(client, None)),
        ..Login::default()
    })
}

/// The login as this token has it. If the token is the latest seen, the stored login follows it, and so does delivery.
pub async fn login_of(app: &App, issuer_keys: &IssuerKeys, settings: &Jwt, token: &str) -> Result<Login, Problem> {
    let (mut own, directory) =
        (login_from(app, settings, &verify(app, issuer_keys, settings, token).await?)?, app.router.directory());
    let stored = directory.get::<Login>(&own.id).await?;
    own.revoked_at = stored.as_ref().and_then(|stored| stored.revoked_at);
    if app.salvaged_at.is_some_and(|at| own.issued_at <= at) {
        return Err(refuse("it was issued before the router's data was salvaged; sign in again"));
    }
    for workspace in [None, Some(&*own.workspace)] {
        let revocation = directory.get::<Revocation>(&Revocation::now(&own.name, workspace).id).await?;
        own.revoked_at = own.revoked_at.max(revocation.map(|revocation| revocation.at));
    }
    if own.is_revoked() {
        return Err(refuse("it was issued before its login was revoked; sign in again"));
    }
    let latest = own.clone();
    let follow = move |stored: Option<Login>| match stored {
        Some(stored) if stored.issued_at > latest.issued_at => Some(stored),
        Some(stored) => Some(Login {
            scopes: latest.scopes.clone(),
            only: latest.only.clone(),
            issued_at: latest.issued_at,
            ..stored
        }),
        None => Some(latest.clone()),
    };
    let access = |login: &Option<Login>| {
        login.as_ref().map(|login| (login.scopes.clone(), login.only.clone(), login.is_revoked()))
    };
    let next = follow(stored.clone());
    if access(&next) != access(&stored) {
        app.router.logins.change(&own.id, follow).await?;
    } else if next != stored {
        directory.update(&own.id, follow).await?;
    }
    let Login { client, dialect, acts_as, wakes_per_hour, .. } = next.unwrap_or_default();
    Ok(Login { client, dialect, acts_as, wakes_per_hour, ..own })
}
