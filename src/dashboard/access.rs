//! The pages of logins and keys.

use askama::Template;
use rookery_actors::model::dialect::Dialect;

use super::{Outcome, Visit, done, show};
use crate::admin::keys::{KeyView, NewKey};
use crate::admin::logins::{LoginChange, LoginFilter, LoginView, NewLogin};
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

impl LoginView {
    fn pins(&self) -> String {
        serde_json::json!(self.only).to_string()
    }
}

fn dialect(v: &Visit) -> Option<Dialect> {
    [Dialect::Draft, Dialect::Final].into_iter().find(|dialect| dialect.name() == v.form.get("dialect"))
}

fn acts_as(v: &Visit) -> Vec<String> {
    v.form.get("acts_as").split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into).collect()
}

fn wakes_per_hour(v: &Visit) -> Result<Option<u32>, Problem> {
    let wakes = v.form.given("wakes_per_hour").map(|wakes| wakes.trim().parse()).transpose();
    wakes.map_err(|_| Problem::unprocessable("Give the wakes for each hour as a whole number, or none for no limit."))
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
            dialect: dialect(v),
            acts_as: Some(acts_as(v)),
            wakes_per_hour: wakes_per_hour(v)?,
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
    let change = async |change| logins::change(v.app, &v.operator, id, change).await.map(drop);
    match action {
        "revoke" => logins::revoke(v.app, &v.operator, id).await?,
        "scopes" => {
            let scopes = v.form.get("scopes").split([' ', ',']).filter(|scope| !scope.is_empty()).map(Into::into);
            change(LoginChange { scopes: Some(scopes.collect()), ..LoginChange::default() }).await?
        }
        "pins" => {
            let wrong =
                |_| Problem::unprocessable(r#"Write the pins as in {"mailbox_id": ["mbx_1"]}, or {} for none."#);
            let only = serde_json::from_str(v.form.get("only")).map_err(wrong)?;
            change(LoginChange { only: Some(only), ..LoginChange::default() }).await?
        }
        "wakes" => {
            let (acts_as, wakes_per_hour) = (Some(acts_as(v)), Some(wakes_per_hour(v)?));
            change(LoginChange { acts_as, wakes_per_hour, ..LoginChange::default() }).await?
        }
        "dialect" => change(LoginChange { dialect: Some(dialect(v)), ..LoginChange::default() }).await?,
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
