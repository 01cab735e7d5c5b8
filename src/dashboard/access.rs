//! The pages of logins and keys.

use askama::Template;

use super::{Outcome, Visit, done, show};
use crate::admin::keys::{KeyView, NewKey};
use crate::admin::logins::{LoginFilter, LoginView, NewLogin};
use crate::admin::{Page, keys, logins};
use crate::keys::KeyKind;
use crate::web::problem::Problem;

#[derive(Template)]
#[template(path = "dashboard/logins.html")]
struct Logins<'a> {
    v: &'a Visit<'a>,
    page: Page<LoginView>,
    scopes: Vec<String>,
    new_key: Option<String>,
}

pub(super) async fn logins(v: &Visit<'_>, is_post: bool) -> Outcome {
    let mut new_key = None;
    if is_post {
        let new = NewLogin {
            name: v.form.get("name").into(),
            scopes: v.form.all("scope").map(Into::into).collect(),
            workspace: v.form.given("workspace"),
            organization: None,
            only: None,
        };
        new_key = Some(logins::create(v.app, &v.operator, new).await?.key);
    }
    let filter = LoginFilter { workspace: v.query.given("workspace"), subject: v.query.given("subject") };
    show(&Logins {
        v,
        page: logins::list(v.app, &v.operator, &filter, &v.paging()).await?,
        scopes: crate::auth::scopes(v.app),
        new_key,
    })
}

pub(super) async fn change_login(v: &Visit<'_>, id: &str, action: &str) -> Outcome {
    match action {
        "revoke" => logins::revoke(v.app, &v.operator, id).await?,
        "scopes" => drop(
            logins::set_scopes(
                v.app,
                &v.operator,
                id,
                v.form.get("scopes").split([' ', ',']).filter(|scope| !scope.is_empty()).map(Into::into).collect(),
            )
            .await?,
        ),
        _ => return Err(Problem::not_found("A login has no such action.")),
    }
    done(v.section, action, 1)
}

#[derive(Template)]
#[template(path = "dashboard/keys.html")]
struct Keys<'a> {
    v: &'a Visit<'a>,
    is_source: bool,
    page: Page<KeyView>,
    new_key: Option<String>,
}

pub(super) async fn keys(v: &Visit<'_>, kind: KeyKind, is_post: bool) -> Outcome {
    let mut new_key = None;
    if is_post {
        new_key = Some(
            keys::create(
                v.app,
                &v.operator,
                kind,
                NewKey { name: v.form.get("name").into(), workspace: v.form.given("workspace") },
            )
            .await?
            .key,
        );
    }
    show(&Keys {
        v,
        is_source: kind == KeyKind::Source,
        page: keys::list(v.app, &v.operator, kind, None, &v.paging()).await?,
        new_key,
    })
}

pub(super) async fn delete_key(v: &Visit<'_>, kind: KeyKind, id: &str) -> Outcome {
    keys::remove(v.app, &v.operator, kind, id).await?;
    done(v.section, "delete", 1)
}
