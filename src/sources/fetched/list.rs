//! A list in a JSON answer, and the kind `http`, which reads one page after another.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_trait::async_trait;
use rookery_actors::model::json::{self, excerpt};

use super::memory::{MOST_ITEMS, Memory, hash};
use super::web::Site;
use super::{ANSWER_BYTES, Fetcher, Found, Item};
use crate::config::source::List;
use crate::sources::parse::unquote;

/// The pages of one look together.
const LOOK_BYTES: usize = 4 * ANSWER_BYTES;

/// One text for each value, however the server spells it this time. The id 7 is the id "7".
fn text_at(item: &str, pointer: &str) -> Option<String> {
    match json::pointed(item, pointer)? {
        "null" => None,
        value if value.starts_with(['{', '[']) => Some(json::canonical(&serde_json::from_str(value).ok()?)),
        value => Some(unquote(value).unwrap_or(value.into()).into()),
    }
}

/// Adds the items of one answer to `found`, in the answer's order.
pub fn read(list: &List, answer: &str, found: &mut Found) -> Result<()> {
    let answer = serde_json::from_str::<&serde_json::value::RawValue>(answer).context("the answer is not JSON")?.get();
    let value = json::pointed(answer, &list.items).or(list.is_optional.then_some("null"));
    let value = value
        .with_context(|| format!("the answer has nothing at {:?}; see `items` and `items_optional`", list.items))?;
    let (before, mut total) = (found.items.len(), 0);
    let mut take = |item: &str| {
        total += 1;
        let id = text_at(item, &list.id).filter(|id| !id.is_empty());
        if let Some(id) = id.filter(|_| found.items.len() <= MOST_ITEMS) {
            let version = list.version.as_ref().and_then(|pointer| text_at(item, pointer)).unwrap_or_default();
            let payload = if item.starts_with('{') { item.into() } else { json::with_member("{}", "value", item) };
            found.items.push(Item { id, version, payload: Some(payload), timestamp: None });
        }
    };
    match value.as_bytes()[0] {
        b'[' => drop(json::each_item(value, take)),
        b'{' => take(value),
        // Some languages write an empty list so.
        b'n' => {
            let error = ["error", "errors"].into_iter().find_map(|key| json::member(answer, key));
            if let Some(error) = error.filter(|error| !["null", "[]", "false", "\"\""].contains(error)) {
                bail!("the answer has no list, but the error {}", excerpt(error));
            }
        }
        _ => bail!("the answer has {} at {:?}, and no list; see `items`", excerpt(value), list.items),
    }
    ensure!(found.items.len() <= MOST_ITEMS, "there are more than {MOST_ITEMS} items; ask for fewer");
    let without_id = total - (found.items.len() - before);
    // An error in the shape of an item must not pass for the first look.
    ensure!(without_id < total || total == 0, "no item of the answer has an id at {:?}; see `items` and `id`", list.id);
    if without_id > 0 {
        found.warnings.push(format!("Items were refused, because they have no id at {:?}: {without_id}.", list.id));
    }
    Ok(())
}

/// Most lists begin with their newest item. One that has known items only before its new ones does not.
/// Of an item that is there twice, the first in the answer counts.
pub fn oldest_first(items: &mut Vec<Item>, memory: &Memory) {
    let mut met = HashSet::new();
    items.retain(|item| met.insert(hash(&item.id)));
    let knows = |item: Option<&Item>| item.is_some_and(|item| memory.knows(item));
    if !knows(items.first()) || knows(items.last()) {
        items.reverse();
    }
}

pub struct Pages<'a> {
    pub every: Duration,
    pub site: Site<'a>,
    pub list: &'a List,
    pub most: usize,
}

#[async_trait(?Send)]
impl Fetcher for Pages<'_> {
    /// A first look knows no item, so it reads on to the limit. An old item that later moves up is then not taken for new.
    async fn look(&mut self, memory: &Memory) -> Result<Found> {
        let (visit, mut found) = (self.site.visit("application/json"), Found::default());
        let Some(mut page) = visit.first().await? else { return Ok(found) };
        let (first_headers, mut bytes) = (page.headers.clone(), 0);
        for number in 1.. {
            let before = found.items.len();
            if !page.has_no_content {
                read(self.list, &encoding_rs::UTF_8.decode(&page.body).0, &mut found)?;
            }
            let on_page = &found.items[before..];
            // A known item above new ones may be pinned there.
            if on_page.last().is_none_or(|item| memory.knows(item)) || page.next().is_none() {
                break;
            }
            bytes += page.body.len();
            if number >= self.most || bytes >= LOOK_BYTES || found.items.len() + on_page.len() > MOST_ITEMS {
                let warning =
                    format!("{number} pages had no known item, so new ones after those may have been missed.");
                found.warnings.extend(memory.has_looked().then_some(warning));
                break;
            }
            page = match visit.after(&page).await.with_context(|| format!("page {}", number + 1)) {
                Ok(next) => next,
                // A list that is longer than its server's quota would otherwise never have its first look.
                Err(error) if !memory.has_looked() => {
                    found.warnings.push(format!("The first look has ended early, at {error:#}."));
                    break;
                }
                Err(error) => return Err(error),
            };
        }
        drop(visit);
        self.site.has_read(&first_headers);
        oldest_first(&mut found.items, memory);
        Ok(found)
    }

    async fn sample(&mut self) -> Result<Found> {
        self.most = 1;
        self.look(&Memory::default()).await
    }

    fn pause(&self) -> Duration {
        self.every
    }
}
