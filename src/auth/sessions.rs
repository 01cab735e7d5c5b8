//! Grants and their sessions. Codes and tokens are sealed tickets; a session's record says which of them still count.

use std::time::Duration;

use rookery_actors::model::login::{Client, Login};
use rookery_actors::model::time::Moment;
use rookery_actors::store::{Directory, Record, StoreResult};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::clients::Application;
use crate::context::App;
use crate::keys::{KeyKind, derived_id};

pub const ACCESS_PREFIX: &str = "rk_access_";
pub const REFRESH_PREFIX: &str = "rk_refresh_";
/// Sign-ins of one key and client that stay valid side by side.
const SESSIONS_PER_GRANT: usize = 20;
/// An ended session is kept for longer than its code lives, so that the code cannot begin it again.
const ENDED_KEPT: Duration = Duration::from_secs(3600);
/// Clients refresh twice when two calls meet an expired token, and again when an answer is lost.
const REFRESH_GRACE: Duration = Duration::from_secs(120);
/// The most rounds whose refresh tokens are in their grace at once.
const ROUNDS_IN_GRACE: usize = 64;

#[derive(Serialize, Deserialize)]
pub struct Code {
    pub session: String,
    pub parent: String,
    pub client_id: String,
    #[serde(default)]
    pub secret_hash: Option<String>,
    pub client: Client,
    pub redirect_uri: String,
    pub challenge: String,
    /// The path of the endpoint that the tokens are for, or nothing for all.
    pub resource: String,
    pub scopes: Vec<String>,
    pub expires_at: Moment,
}

#[derive(Serialize, Deserialize)]
pub struct Token {
    pub session: String,
    pub round: u64,
    expires_at: Moment,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    pub id: String,
    login: String,
    /// A grant that is revoked and made again has the same id, but another time.
    login_created_at: Moment,
    pub client_id: String,
    /// Of a client that has registered with a secret.
    #[serde(default)]
    pub secret_hash: Option<String>,
    pub resource: String,
    pub scopes: Vec<String>,
    /// Each refresh begins a round. Only the latest one's refresh token counts, and for a while those before it.
    pub round: u64,
    /// When the rounds just before the latest ended, newest first.
    #[serde(default)]
    rounds_ended_at: Vec<Moment>,
    /// Access tokens of earlier rounds were revoked.
    pub first_round: u64,
    is_ended: bool,
    expires_at: Moment,
}

impl Record for Session {
    const KIND: &str = "session";

    fn id(&self) -> &str {
        &self.id
    }

    fn tags(&self) -> Vec<String> {
        if self.is_ended { Vec::new() } else { vec![format!("login:{}", self.login)] }
    }
}

impl Session {
    fn ended(self) -> Self {
        Self { is_ended: true, expires_at: Moment::now() + ENDED_KEPT, ..self }
    }

    async fn end(directory: &Directory, id: &str) -> StoreResult<()> {
        directory.update(id, |session: Option<Self>| session.map(Self::ended)).await.map(drop)
    }

    async fn all_of(directory: &Directory, login: &str) -> StoreResult<Vec<Self>> {
        directory.all(&[format!("login:{login}")]).await
    }

    /// The scopes that the sessions of a grant need between them.
    async fn scopes_in_use(directory: &Directory, login: &str, created_at: Moment) -> StoreResult<Option<Vec<String>>> {
        let mut sessions = Self::all_of(directory, login).await?;
        sessions.retain(|session| session.login_created_at == created_at && Moment::now() < session.expires_at);
        Ok((!sessions.is_empty()).then(|| sessions.into_iter().flat_map(|session| session.scopes).collect()))
    }

    /// The grant, with no more scopes than this session was given.
    async fn login(&self, directory: &Directory) -> StoreResult<Option<Login>> {
        let login = directory
            .login(&self.login)
            .await?
            .filter(|login| login.created_at == self.login_created_at && !self.is_ended);
        Ok(login.map(|login| Login {
            scopes: self.scopes.iter().filter(|scope| login.holds(scope)).cloned().collect(),
            ..login
        }))
    }

    /// The token response, unless the session or its grant has ended.
    async fn tokens(&self, app: &App) -> StoreResult<Option<Value>> {
        let lifetime = app.config.auth.access_token_lifetime;
        let token = |prefix: &str, expires_at| {
            [prefix, &app.sealer.ticket(prefix, &Token { session: self.id.clone(), round: self.round, expires_at })]
                .concat()
        };
        Ok(self.login(app.router.directory()).await?.map(|login| {
            json!({
                "access_token": token(ACCESS_PREFIX, Moment::now() + lifetime),
                "token_type": "Bearer",
                "expires_in": lifetime.as_secs(),
                "refresh_token": token(REFRESH_PREFIX, self.expires_at),
                "scope": login.scopes.join(" "),
            })
        }))
    }

    /// Begins the code's session. A code that comes twice has been stolen, so that ends the session.
    pub async fn begin(app: &App, code: Code) -> StoreResult<Option<Value>> {
        let directory = app.router.directory();
        let Some(parent) = directory.login(&code.parent).await? else { return Ok(None) };
        let (id, now) = (derived_id(KeyKind::Login.prefix(), &[&parent.id, &code.client_id]), Moment::now());
        let created_at = directory.get::<Login>(&id).await?.map_or(now, |grant| grant.created_at);
        let Code { session, client_id, secret_hash, client, resource, scopes, .. } = code;
        let expires_at = now + app.config.auth.refresh_token_lifetime;
        let new = Self {
            id: session,
            login: id.clone(),
            login_created_at: created_at,
            client_id,
            secret_hash,
            resource,
            scopes,
            round: 0,
            rounds_ended_at: Vec::new(),
            first_round: 0,
            is_ended: false,
            expires_at,
        };
        let stored =
            directory.update(&new.id, |used: Option<Self>| Some(used.map_or_else(|| new.clone(), Self::ended))).await?;
        if stored.is_none_or(|session| session.is_ended) {
            return Ok(None);
        }
        let Login { name, workspace, organization, .. } = parent;
        let (scopes, parent, client) = (new.scopes.clone(), Some(code.parent), Some(client));
        let grant = Login {
            id: id.clone(),
            name,
            workspace,
            organization,
            scopes,
            created_at,
            parent,
            client,
            ..Login::default()
        };
        // The grant keeps what its other sessions need, so that this sign-in does not cut them off.
        let in_use = Self::scopes_in_use(directory, &id, created_at).await?.unwrap_or_default();
        let renew = move |old: Option<Login>| {
            let (old, mut grant) = (old.unwrap_or_default(), grant.clone());
            let kept = old.scopes.into_iter().filter(|scope| in_use.contains(scope) && !grant.holds(scope));
            grant.scopes.extend(kept.collect::<Vec<_>>());
            Some(Login {
                dialect: old.dialect,
                acts_as: old.acts_as,
                acted_as: old.acted_as,
                wakes_per_hour: old.wakes_per_hour,
                ..grant
            })
        };
        app.router.logins.change(&id, renew).await?;
        Application::mark_used(directory, &new.client_id).await?;
        let mut sessions = Self::all_of(directory, &id).await?;
        sessions.sort_by_key(|session| std::cmp::Reverse(session.expires_at));
        for idle in sessions.iter().skip(SESSIONS_PER_GRANT) {
            Self::end(directory, &idle.id).await?;
        }
        new.tokens(app).await
    }

    /// The session after the refresh token of `round` has come.
    fn refreshed(mut self, round: u64, now: Moment, lifetime: Duration) -> Self {
        self.rounds_ended_at.retain(|ended_at| now < *ended_at + REFRESH_GRACE);
        let is_in_grace = |behind: &u64| !self.is_ended && *behind <= self.rounds_ended_at.len() as u64;
        let Some(behind) = self.round.checked_sub(round).filter(is_in_grace) else { return self.ended() };
        let is_access_revoked = self.first_round > self.round;
        if behind > 0 && !is_access_revoked {
            return self;
        }
        self.rounds_ended_at.insert(0, now);
        self.rounds_ended_at.truncate(ROUNDS_IN_GRACE);
        Self { round: self.round + 1, expires_at: now + lifetime, ..self }
    }

    /// Begins the next round. A refresh token that comes again gets tokens of the latest round within its grace.
    /// After that it has been stolen, which ends the session.
    pub async fn refresh(app: &App, token: &Token) -> StoreResult<Option<Value>> {
        let next =
            |session: Self| session.refreshed(token.round, Moment::now(), app.config.auth.refresh_token_lifetime);
        let Some(session) =
            app.router.directory().update(&token.session, |session: Option<Self>| session.map(next)).await?
        else {
            return Ok(None);
        };
        session.tokens(app).await
    }

    /// Revokes an access token and those before it.
    pub async fn revoke_access(app: &App, token: &Token) -> StoreResult<()> {
        let revoke = |session: Self| Self { first_round: session.first_round.max(token.round + 1), ..session };
        app.router.directory().update(&token.session, |session: Option<Self>| session.map(revoke)).await.map(drop)
    }

    /// Signs the client out. The grant loses the scopes that only this session had, and ends with its last.
    pub async fn sign_out(self, app: &App) -> StoreResult<()> {
        let directory = app.router.directory();
        let was_valid = self.login(directory).await?.is_some();
        Self::end(directory, &self.id).await?;
        if was_valid {
            let in_use = Self::scopes_in_use(directory, &self.login, self.login_created_at).await?;
            let narrow = move |grant: Option<Login>| {
                let (mut grant, in_use) = grant.zip(in_use.as_ref())?;
                grant.scopes.retain(|scope| in_use.contains(scope));
                Some(grant)
            };
            app.router.logins.change(&self.login, narrow).await?;
        }
        Ok(())
    }
}

/// Opens a token of the kind that `prefix` stands for, unless it has expired or its session is gone.
pub async fn open(app: &App, prefix: &str, text: &str) -> StoreResult<Option<(Token, Session)>> {
    let token = text.strip_prefix(prefix).and_then(|ticket| app.sealer.redeem::<Token>(prefix, ticket));
    let Some(token) = token.filter(|token| Moment::now() < token.expires_at) else { return Ok(None) };
    Ok(app.router.directory().get(&token.session).await?.map(|session| (token, session)))
}

/// The login behind an access token that is used at the endpoint `path`.
pub async fn login_of(app: &App, text: &str, path: &str) -> StoreResult<Option<Login>> {
    match open(app, ACCESS_PREFIX, text).await? {
        Some((token, session))
            if token.round >= session.first_round && ["", path.trim_end_matches('/')].contains(&&*session.resource) =>
        {
            session.login(app.router.directory()).await
        }
        _ => Ok(None),
    }
}

pub async fn sweep(directory: &Directory) -> StoreResult<()> {
    let mut after = String::new();
    loop {
        let sessions = directory.list::<Session>(&[], &after, 1000).await?;
        let is_kept = |session: &Session| Moment::now() < session.expires_at + ENDED_KEPT;
        for session in sessions.iter().filter(|session| !is_kept(session)) {
            directory.update(&session.id, |session: Option<Session>| session.filter(is_kept)).await?;
        }
        let Some(last) = sessions.last() else { return Ok(()) };
        after.clone_from(&last.id);
    }
}
