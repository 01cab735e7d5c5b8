//! Makes every form safe to send twice. Each page has a token of its own, and what a form did is kept under that.

use std::time::Duration;

use actix_web::http::StatusCode;
use actix_web::web::Data;
use rookery_actors::model::error::Chain;
use rookery_actors::model::subscription::{Pause, Switch};
use rookery_actors::model::time::Moment;
use rookery_actors::router::remove_where;
use rookery_actors::store::Record;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::session::Session;
use super::{HOME, Visit};
use crate::admin::actions::Redelivery;
use crate::context::App;
use crate::keys::Key;
use crate::secrets::{Sealer, random_token};
use crate::web::page::Form;
use crate::web::problem::Problem;

/// How often, and how many times, a form looks whether its twin has finished.
const PATIENCE: (Duration, usize) = (Duration::from_millis(50), 200);
/// These only set a state. Sent again from an old page, they have to set it again.
const REPEATABLE: [&str; 3] = ["pause", "resume", "save"];

/// What a form has done.
#[derive(Serialize, Deserialize)]
pub struct Done {
    what: String,
    count: usize,
    /// The page that follows, if it is not the one with the form.
    to: Option<String>,
    pub key: Option<String>,
}

impl Done {
    pub fn new(what: &str, count: usize) -> Self {
        Self { what: what.into(), count, to: None, key: None }
    }

    pub fn leading_to(self, address: String) -> Self {
        Self { to: Some(address), ..self }
    }

    pub fn with_key(key: String) -> Self {
        Self { key: Some(key), ..Self::new("", 1) }
    }

    /// For something that is gone, and whose own page cannot be returned to.
    pub fn removal(v: &Visit, what: &str, id: &str) -> Self {
        let (list, done) = (format!("{HOME}/{}", v.section()), Self::new(what, 1));
        if v.form.get("back").starts_with(&format!("{list}/{id}")) { done.leading_to(list) } else { done }
    }

    pub fn address(&self, back: &str) -> String {
        let page = self.to.as_deref().unwrap_or(back);
        format!("{page}{}done={}&count={}", if page.contains('?') { '&' } else { '?' }, self.what, self.count)
    }
}

/// Something that has happened in a session, kept until that would have ended.
#[derive(Clone, Serialize, Deserialize)]
pub struct Receipt {
    pub id: String,
    pub expires_at: Moment,
    /// A `Done` that only the same form opens, since it can hold a key.
    pub sealed: Option<String>,
}

impl Record for Receipt {
    const KIND: &str = "receipt";

    fn id(&self) -> &str {
        &self.id
    }
}

pub fn new_token(session: &Session) -> String {
    format!("{}.{}", session.csrf, &random_token()[..32])
}

pub fn check_token(session: &Session, form: &Form) -> Result<(), Problem> {
    let csrf = form.get("csrf").split('.').next().unwrap_or_default();
    match csrf.as_bytes().ct_eq(session.csrf.as_bytes()).into() {
        true => Ok(()),
        false => {
            Err(Problem::forbidden("This form is not from your session, so nothing was done. Load its page again."))
        }
    }
}

/// Does the work, unless the same form of the same page has done it.
pub async fn once(v: &Visit<'_>, work: impl Future<Output = Result<Done, Problem>>) -> Result<Done, Problem> {
    if v.steps.last().is_some_and(|action| REPEATABLE.contains(&action.as_str())) {
        return work.await;
    }
    let sealer = Sealer::new(Sha256::digest(serde_json::json!([v.path, v.form]).to_string()).into());
    let (directory, id) = (v.app.router.directory(), sealer.check_value());
    let begun = Receipt { id: id.clone(), expires_at: v.session.expires_at, sealed: None };
    for _ in 0..PATIENCE.1 {
        let mut earlier = None;
        let begin = |old: Option<Receipt>| {
            earlier.clone_from(&old);
            old.or(Some(begun.clone()))
        };
        directory.update(&id, begin).await?;
        let Some(earlier) = earlier else {
            let outcome = work.await;
            let sealed = outcome.as_ref().ok().map(|done| sealer.ticket("done", done));
            // If this fails, a repeat is refused, and the outcome still has to be shown.
            let _ = directory
                .update(&id, |_| sealed.is_some().then(|| Receipt { sealed: sealed.clone(), ..begun.clone() }))
                .await;
            return outcome;
        };
        match earlier.sealed.and_then(|sealed| sealer.redeem("done", &sealed)) {
            Some(Done { key: Some(key), .. }) if Key::of_any_kind(directory, &key).await?.is_none() => {
                return Err(Problem::new(
                    StatusCode::CONFLICT,
                    "This form made a key that has been deleted since. Send it again for a new one.",
                ));
            }
            Some(done) => return Ok(done),
            None => tokio::time::sleep(PATIENCE.0).await,
        }
    }
    Err(Problem::new(
        StatusCode::CONFLICT,
        "This form was sent before, and its outcome is not known. Look whether it worked.",
    ))
}

/// Removes the receipts of sessions that are over, for as long as the router runs.
pub async fn sweep(app: Data<App>) {
    loop {
        let is_over = |_, receipt: &Receipt| receipt.expires_at < Moment::now();
        if let Err(error) = remove_where(app.router.directory(), is_over).await {
            tracing::debug!(error = %Chain(&error), "old receipts stay until the next sweep");
        }
        tokio::time::sleep(Duration::from_secs(3600)).await;
    }
}

/// The page may be older than another operator's resuming, and what waits then is no backlog.
pub fn switch(action: &str, pause: &Pause) -> Result<Switch, Problem> {
    match action {
        "pause" => Ok(Switch::Pause),
        "resume" => Ok(Switch::Resume),
        _ if pause.is_on => Ok(Switch::SkipBacklog),
        _ => Err(Problem::new(StatusCode::CONFLICT, "It is no longer paused, so nothing was skipped.")),
    }
}

pub fn redelivery(v: &Visit) -> Redelivery {
    Redelivery { event_id: v.form.given("eventId"), since: v.form.given("since") }
}
