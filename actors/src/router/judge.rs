//! Decides what becomes of a stored subscription under its login and the catalog.

use serde_json::json;

use crate::model::catalog::{Catalog, EventType};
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

/// Why a subscription is looked at.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Routine,
    /// This generation has sent its `terminated` body.
    Finished(u64),
    /// An operator has confirmed that it is to end if it is held.
    EndHeld,
}

pub fn judge(
    record: &Subscription,
    login: Option<&Login>,
    catalog: &Catalog,
    occasion: Occasion,
    now: Moment,
) -> Judgement {
    if now >= record.lease_end || occasion == Occasion::Finished(record.generation) {
        return Judgement::Remove(None);
    }
    if !record.takes_room() {
        return Judgement::Run(None);
    }
    match (reselect(catalog, login, &record.name, &record.arguments, record.schema_version), &record.status) {
        (Ok(selector), Status::Active) => Judgement::Run(Some(selector)),
        (Ok(_), _) => Judgement::Restart(Status::Active, None),
        (Err(_), Status::Suspended) => Judgement::Run(None),
        (Err(_), _) if occasion != Occasion::EndHeld && login.is_some_and(|login| is_held(record, login, catalog)) => {
            Judgement::Run(None)
        }
        (Err(refusal), _) if record.dialect.sends_control_bodies() => {
            let body = format!(r#"{{"type":"terminated","error":{}}}"#, json!(record.dialect.error(&refusal)));
            Judgement::Restart(Status::Terminating(body.into()), Some(refusal))
        }
        (Err(refusal @ (Refusal::UnknownEvent(_) | Refusal::SchemaChanged | Refusal::PayloadChanged)), _) => {
            Judgement::Remove(Some(refusal))
        }
        (Err(refusal), _) => Judgement::Restart(Status::Suspended, Some(refusal)),
    }
}

/// Whether it is the catalog that stands in a subscription's way, and not its login: the type is gone, no longer takes
/// the arguments, or has other payloads or another scope. That may be a mistake in a file, so the subscription is
/// kept with its backlog.
pub fn is_held(record: &Subscription, login: &Login, catalog: &Catalog) -> bool {
    let has_earlier_scope =
        |kind: &EventType| !login.holds(&kind.scope) && kind.earlier_scopes.iter().any(|scope| login.holds(scope));
    Selector::stored(catalog, &record.workspace, &record.name, &record.arguments).is_none_or(
        |Selector { kind, .. }| has_earlier_scope(&kind) || kind.require_schema(record.schema_version).is_err(),
    )
}

/// The selector for arguments that were once accepted, or why they no longer are.
pub fn reselect(
    catalog: &Catalog,
    login: Option<&Login>,
    name: &str,
    arguments: &str,
    schema_version: u32,
) -> Result<Selector, Refusal> {
    let login = login.ok_or(Refusal::Revoked)?;
    let kind = catalog.get(name)?;
    let selector = login.select(kind, &serde_json::from_str(arguments).unwrap_or_default());
    let selector = selector
        .map_err(|refusal| if matches!(refusal, Refusal::Invalid(_)) { Refusal::SchemaChanged } else { refusal })?;
    kind.require_schema(schema_version).map(|()| selector)
}
