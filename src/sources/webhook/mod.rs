//! A provider's own webhook: one verifier and one reader, driven by the source's settings.

mod form;
mod item;
mod read;
mod route;
mod signature;
mod tree;

use std::borrow::Cow;

use actix_web::http::header::HeaderMap;
use rookery_actors::model::time::Moment;

use self::form::Form;
use self::read::{Reader, Taken};
pub use self::route::{Api, routes};
use self::signature::{Key, Token, Verifier};
use super::batch::Batch;
use crate::config::source::Webhook;
use crate::config::{DEFAULT_WORKSPACE, secret_from};
use crate::web::body;
use crate::web::problem::Problem;

pub struct Provider {
    pub source: Webhook,
    keys: Vec<Key>,
    verify_token: Option<Token>,
}

/// All of a request but its body.
struct Request {
    headers: HeaderMap,
    /// The public one, with its query.
    url: String,
    is_get: bool,
    at: Moment,
}

impl Request {
    fn address(&self) -> &str {
        self.url.split_once('?').map_or(&self.url, |(address, _)| address)
    }

    fn query(&self) -> &str {
        self.url.split_once('?').map_or("", |(_, query)| query)
    }

    /// Providers sign the URL with its port or without, whichever way it was given to them.
    fn spellings(&self) -> Vec<String> {
        let Ok(url) = url::Url::parse(self.address()) else { return vec![self.url.clone()] };
        let (bare, rest) = (&url[..url::Position::AfterHost], &self.url[url[..url::Position::BeforePath].len()..]);
        vec![format!("{bare}{rest}"), format!("{bare}:{}{rest}", url.port_or_known_default().unwrap_or_default())]
    }
}

impl Provider {
    pub fn new(source: &Webhook) -> anyhow::Result<Self> {
        let keys = source.secret_env.all().iter().map(|variable| Key::from_variable(source, variable));
        let token = |variable| secret_from(variable, &format!("the source {:?}", source.name)).map(Token::new);
        Ok(Self {
            keys: keys.collect::<anyhow::Result<_>>()?,
            verify_token: source.verify_token_env.as_deref().map(token).transpose()?,
            source: source.clone(),
        })
    }

    /// `None` where it depends on the request.
    pub fn workspace(&self) -> Option<&str> {
        let rule = &self.source.defaults;
        rule.workspace_field.is_empty().then(|| rule.workspace.as_deref().unwrap_or(DEFAULT_WORKSPACE))
    }

    fn verifier(&self) -> Verifier<'_> {
        Verifier { source: &self.source, keys: &self.keys }
    }

    /// The answer to the provider's check of the address. `None` if it makes none.
    fn shake_hands(&self, request: &Request) -> Result<Option<String>, Problem> {
        let Some((handshake, token)) = self.source.handshake.as_ref().zip(self.verify_token.as_ref()) else {
            return Ok(None);
        };
        let query = Form::new(request.query().as_bytes())?;
        if !token.equals(query.get(&handshake.token).unwrap_or_default()) {
            return Err(Problem::forbidden(format!(
                "{} does not match; the provider must have the token that verify_token_env names.",
                handshake.token
            )));
        }
        if let Some((name, value)) = handshake.when.iter().find(|(name, value)| query.get(name) != Some(value)) {
            return Err(Problem::forbidden(format!("{name} must be {value}.")));
        }
        let missing = || Problem::bad_request(format!("The query has no {}.", handshake.echo));
        query.get(&handshake.echo).map(|echo| Some(echo.into())).ok_or_else(missing)
    }

    fn take(&self, request: &Request, bytes: &[u8], batch: Batch) -> Result<Taken, Problem> {
        let signed_form = self.verifier().verify(request, bytes)?;
        let text = self.json(bytes, signed_form)?;
        Reader { verifier: self.verifier(), request }.read(&text, batch)
    }

    /// The body as JSON. Its look decides, since senders' content types are often wrong.
    fn json<'a>(&self, bytes: &'a [u8], signed_form: Option<Form>) -> Result<Cow<'a, str>, Problem> {
        let source = &self.source;
        let form = match signed_form {
            Some(form) => form,
            None => match body::text(bytes)? {
                text if text.trim_start().starts_with(['{', '[']) => return Ok(text),
                _ if source.form || source.form_field.is_some() => Form::new(bytes)?,
                text => return Ok(text),
            },
        };
        Ok(match source.form_field.as_ref().and_then(|field| form.get(field)) {
            Some(json) => json.to_owned().into(),
            None if source.form || source.form_field.is_none() => form.to_json().into(),
            None => body::text(bytes)?,
        })
    }
}
