//! Finds rows by the text that they show.

use std::collections::HashSet;

use rookery_actors::model::login::{FormerLogin, Login};
use rookery_actors::model::subscription::tag;
use rookery_actors::store::Record;
use serde_json::Value;

use super::{Page, Paging};
use crate::context::App;
use crate::web::problem::Problem;

/// How many records one page of a search looks at, and how many of them at once.
pub const SEARCHED: (usize, usize) = (20_000, 1000);

/// Arguments as people read them.
pub fn filters(arguments: &Value) -> Vec<String> {
    arguments.as_object().into_iter().flatten().map(|(name, value)| format!("{name} = {value}")).collect()
}

/// The text to look for, if one is given.
pub fn wanted(text: Option<&str>) -> Option<String> {
    text.map(|text| text.trim().to_lowercase()).filter(|text| !text.is_empty())
}

pub fn mentions(texts: &[&str], wanted: &str) -> bool {
    texts.iter().any(|text| text.to_lowercase().contains(wanted))
}

/// A search among subscriptions.
pub struct Search {
    pub text: String,
    /// The logins whose name has the text.
    logins: HashSet<String>,
}

impl Search {
    pub async fn new(app: &App, workspace: Option<&str>, text: Option<&str>) -> Result<Option<Self>, Problem> {
        let Some(text) = wanted(text) else { return Ok(None) };
        let (directory, tags) = (app.router.directory(), Vec::from_iter(workspace.map(tag::workspace)));
        let present =
            directory.list::<Login>(&tags, "", SEARCHED.0).await?.into_iter().map(|login| (login.id, login.name));
        let former =
            directory.list::<FormerLogin>(&[], "", SEARCHED.0).await?.into_iter().map(|login| (login.id, login.name));
        let logins = present.chain(former).filter(|(_, name)| mentions(&[name], &text)).map(|(id, _)| id).collect();
        Ok(Some(Self { text, logins }))
    }

    pub fn finds(&self, texts: &[&str], login: &str, arguments: &str) -> bool {
        let shows_it = || {
            filters(&serde_json::from_str(arguments).unwrap_or_default())
                .iter()
                .any(|filter| mentions(&[filter], &self.text))
        };
        self.logins.contains(login)
            || mentions(texts, &self.text)
            || mentions(&[login, arguments], &self.text)
            || self.text.contains('=') && shows_it()
    }
}

/// A page of the directory's records that are wanted. It can be short, and still have a next.
pub async fn records<R: Record>(
    app: &App,
    tags: &[String],
    paging: &Paging,
    is_wanted: impl Fn(&R) -> bool,
) -> Result<Page<R>, Problem> {
    let (mut found, mut after, mut step) = (Vec::new(), paging.cursor.clone(), paging.limit() + 1);
    for _ in 0..=SEARCHED.0 / SEARCHED.1 {
        let records = app.router.directory().list::<R>(tags, after.as_deref().unwrap_or_default(), step).await?;
        after = records.get(step - 1).map(|last| last.id().into());
        found.extend(records.into_iter().filter(&is_wanted));
        if after.is_none() || found.len() > paging.limit() {
            break;
        }
        step = SEARCHED.1;
        tokio::task::yield_now().await;
    }
    let page = paging.page(found, |record| record.id().into(), Some);
    Ok(Page { next_cursor: page.next_cursor.or(after), data: page.data })
}
