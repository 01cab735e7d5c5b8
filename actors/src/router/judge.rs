//! Decides what becomes of a stored subscription under its login and the catalog.

use serde_json::json;

use crate::model::catalog::Catalog;
use crate::model::login::Login;
use crate::model::refusal::Refusal;
use crate::model::selector::Selector;
use crate::model::subscription::{Status, Subscription};
use crate::model::time::Moment;

/// What has to happen to a stored subscription.
pub enum Judgement {
    Run(Option<Selector>),
    Restart(Status, Option<Refusal>),
    Remove(Option<Refusal>),
}

pub fn judge(record: &Subscription, login: Option<&Login>, catalog: &Catalog, now: Moment) -> Judgement {
    if now >= record.lease_end {
        return Judgement::Remove(None);
    }
    if !record.takes_room() {
        return Judgement::Run(None);
    }
    match (reselect(catalog, login, &record.name, &record.arguments), &record.status) {
        (Ok(selector), Status::Active) => Judgement::Run(Some(selector)),
        (Ok(_), _) => Judgement::Restart(Status::Active, None),
        (Err(refusal), _) if record.dialect.sends_control_bodies() => {
            let body = format!(r#"{{"type":"terminated","error":{}}}"#, json!(record.dialect.error(&refusal)));
            Judgement::Restart(Status::Terminating(body.into()), Some(refusal))
        }
        (Err(refusal @ (Refusal::UnknownEvent(_) | Refusal::SchemaChanged)), _) => Judgement::Remove(Some(refusal)),
        (Err(_), Status::Suspended) => Judgement::Run(None),
        (Err(_), _) => Judgement::Restart(Status::Suspended, None),
    }
}

/// The selector for arguments that were once accepted, or why they no longer are.
pub fn reselect(catalog: &Catalog, login: Option<&Login>, name: &str, arguments: &str) -> Result<Selector, Refusal> {
    let kind = catalog.get(name)?;
    let selector = login.ok_or(Refusal::Revoked)?.select(kind, &serde_json::from_str(arguments).unwrap_or_default());
    selector.map_err(|refusal| if matches!(refusal, Refusal::Invalid(_)) { Refusal::SchemaChanged } else { refusal })
}
