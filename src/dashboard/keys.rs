//! The pages of source keys and operator keys.

use askama::Template;

use super::{Done, Outcome, Visit};
use crate::admin::keys::{KeyView, NewKey};
use crate::admin::{Page, keys};
use crate::keys::KeyKind;
use crate::web::problem::Problem;

#[derive(Template)]
#[template(path = "dashboard/keys.html")]
struct Keys<'a> {
    v: &'a Visit<'a>,
    is_source: bool,
    page: Page<KeyView>,
}

pub(super) async fn list(v: &Visit<'_>, kind: KeyKind) -> Outcome {
    let page = keys::list(v.app, v.operator(), kind, None, &v.paging()).await?;
    v.render(&Keys { v, is_source: kind == KeyKind::Source, page })
}

pub(super) async fn create(v: &Visit<'_>, kind: KeyKind) -> Result<Done, Problem> {
    let new = NewKey { name: v.form.get("name").trim().into(), workspace: v.form.given("workspace") };
    Ok(Done::with_key(keys::create(v.app, v.operator(), kind, new).await?.key))
}

pub(super) async fn delete(v: &Visit<'_>, kind: KeyKind, id: &str) -> Result<Done, Problem> {
    keys::remove(v.app, v.operator(), kind, id).await.map(|_| Done::new("delete", 1))
}
