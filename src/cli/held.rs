//! What the commands say of subscriptions that a catalog does not allow.

use std::time::Duration;

use anyhow::{Context, Result};
use awc::http::Method;
use rookery_actors::model::catalog::{Catalog, Outline};
use rookery_actors::model::selector::Selector;
use rookery_actors::router::Held;
use serde::Deserialize;
use serde_json::Value;

use crate::agent::{Client, Target};
use crate::terminal::printable;

const TIMEOUT: Duration = Duration::from_secs(3);

/// Such as "3 (a: 2, b: 1)".
pub fn describe(held: &Held) -> String {
    let types: Vec<_> = held.iter().map(|(name, count)| format!("{}: {count}", printable(name))).collect();
    let total: usize = held.values().sum();
    if total == 0 { "0".into() } else { format!("{total} ({})", types.join(", ")) }
}

/// The counts in a router's answer.
pub fn of(counts: &Value) -> Held {
    Held::deserialize(counts).unwrap_or_default()
}

/// What `catalog` would do to the subscriptions of the running router, in a line for each effect.
pub async fn foresee(target: &Target, catalog: &Catalog) -> Result<Vec<String>> {
    let client = Client::connect(target)?;
    let running = tokio::time::timeout(TIMEOUT, client.catalog()).await.context("the router does not answer")??;
    let has_other_scope = |name: &str| {
        let old = running.iter().find(|kind| kind["name"] == name);
        old.zip(catalog.get(name).ok()).is_some_and(|(old, new)| old["scope"] != new.scope)
    };
    let is_broken = |old: &&Value| {
        let new = catalog.get(old["name"].as_str().unwrap_or_default());
        new.is_ok_and(|new| {
            Outline::of(&old["payloadSchema"]).is_broken_by(&Outline::of(&new.descriptor["payloadSchema"]))
        })
    };
    let broken: Vec<_> = running.iter().filter(is_broken).map(|kind| &kind["name"]).collect();
    let (mut held, mut rescoped) = (Held::new(), Held::new());
    let mut cursor = Some(String::new());
    while let Some(after) = cursor {
        let page = client.text(Method::GET, &format!("/api/subscriptions?limit=1000&cursor={after}"), "").await?;
        let page: Value = serde_json::from_str(&page)?;
        for row in page["data"].as_array().into_iter().flatten().filter(|row| row["status"] != "suspended") {
            let name = row["name"].as_str().unwrap_or_default();
            // One that is held now may have been made with the very schema that this catalog brings back.
            let has_other_payloads = row["status"] == "active" && broken.contains(&&row["name"]);
            if has_other_payloads || Selector::stored(catalog, "", name, &row["arguments"].to_string()).is_none() {
                *held.entry(name.into()).or_default() += 1;
            } else if has_other_scope(name) {
                *rescoped.entry(name.into()).or_default() += 1;
            }
        }
        cursor = page["next_cursor"].as_str().map(Into::into);
    }
    let effects = [
        ("Subscriptions that it would hold, and that `rookery subscriptions end-held` would then end", held),
        ("Subscriptions that it would hold unless their login has the type's new scope", rescoped),
    ];
    let effects = effects.into_iter().filter(|(_, counts)| !counts.is_empty());
    Ok(effects.map(|(effect, counts)| format!("{effect}: {}.", describe(&counts))).collect())
}
