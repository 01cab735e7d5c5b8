//! The pages of logins. Their forms offer only the scopes and pins that exist.

use std::collections::BTreeMap;
use std::sync::Arc;

use askama::Template;
use rookery_actors::model::catalog::{EventType, Filter};
use rookery_actors::model::dialect::Dialect;
use rookery_actors::model::json::shorten;
use rookery_actors::model::login::Login;
use rookery_actors::model::selector::Selector;
use serde_json::{Value, json};

use super::{Done, HOME, Outcome, Visit};
use crate::admin::logins::{LoginChange, LoginFilter, LoginView, NO_PARENT, NewLogin, Pins};
use crate::admin::subscriptions::SubscriptionFilter;
use crate::admin::{Page, Paging, logins, subscriptions};
use crate::web::problem::Problem;

/// A login with its OAuth grants.
struct Family {
    login: LoginView,
    grants: Page<LoginView>,
}

impl Family {
    /// What ends with it.
    fn warning(&self) -> String {
        let names: Vec<_> =
            self.grants.data.iter().map(|grant| grant.client.as_deref().unwrap_or(&grant.name)).collect();
        let grants = if names.is_empty() {
            String::new()
        } else {
            format!(" So do its OAuth grants, to {}.", shorten(&names.join(", "), 300))
        };
        format!("Its sign-in, webhooks and listeners end, and what waits for them is dropped.{grants}")
    }
}

async fn family(v: &Visit<'_>, login: LoginView) -> Result<Family, Problem> {
    let filter = LoginFilter { parent: Some(login.id.clone()), ..LoginFilter::default() };
    Ok(Family { grants: logins::list(v.app, v.operator(), &filter, &Paging::default()).await?, login })
}

#[derive(Template)]
#[template(path = "dashboard/logins.html")]
struct List<'a> {
    v: &'a Visit<'a>,
    page: Page<Family>,
}

pub(super) async fn list(v: &Visit<'_>) -> Outcome {
    let [workspace, subject, search] = ["workspace", "subject", "search"].map(|key| v.query.given(key));
    // A search finds grants too.
    let filter = LoginFilter { workspace, subject, parent: search.is_none().then(|| NO_PARENT.into()), search };
    let mut page = logins::list(v.app, v.operator(), &filter, &v.paging()).await?;
    let ids: Vec<_> = page.data.iter().map(|login| Some(login.id.clone())).collect();
    page.data.retain(|login| !ids.contains(&login.parent));
    v.render(&List { v, page: page.try_map(|login| family(v, login)).await? })
}

/// The form's fields, for a login as it is stored.
struct Fields {
    login: Login,
    scopes: Vec<String>,
    /// Each filter that can be pinned, with its values, one on each line.
    pins: BTreeMap<String, String>,
}

impl Fields {
    fn new(v: &Visit, login: Login, parent: Option<&Login>) -> Self {
        let mut scopes = parent.map_or_else(|| crate::auth::known_scopes(v.app), |parent| parent.scopes.clone());
        // What it has stays on offer, or saving would take it away unasked.
        let others = login.scopes.iter().filter(|scope| parent.is_none() && !scopes.contains(scope));
        scopes.extend(Vec::from_iter(others.cloned()));
        let catalog = v.app.router.catalog();
        let readable = catalog.all_types().iter().filter(|kind| login.holds(&kind.scope));
        let filters = readable.flat_map(|kind| kind.filters()).filter(|filter| filter.op.is_indexed());
        let mut pins: BTreeMap<_, _> = filters.map(|filter| (filter.name.clone(), String::new())).collect();
        let line = |value: &Value| match value.as_str() {
            Some(text)
                if text == text.trim()
                    && !text.is_empty()
                    && !text.contains('\n')
                    && serde_json::from_str::<Value>(text).is_err() =>
            {
                text.into()
            }
            _ => value.to_string(),
        };
        let lines = |values: &[Value]| {
            if values.is_empty() { NO_VALUE.into() } else { values.iter().map(line).collect::<Vec<_>>().join("\n") }
        };
        pins.extend(login.only.iter().map(|(name, values)| (name.clone(), lines(values))));
        Self { login, scopes, pins }
    }

    fn dialect(&self) -> &'static str {
        self.login.dialect.map_or("", Dialect::name)
    }

    fn wakes(&self) -> String {
        self.login.wakes_per_hour.map(|wakes| wakes.to_string()).unwrap_or_default()
    }
}

/// How a pin without values is written, since an empty field is no pin.
const NO_VALUE: &str = "[]";

#[derive(Template)]
#[template(path = "dashboard/new_login.html")]
struct New<'a> {
    v: &'a Visit<'a>,
    fields: Fields,
}

pub(super) fn compose(v: &Visit<'_>) -> Outcome {
    v.render(&New { v, fields: Fields::new(v, Login::default(), None) })
}

#[derive(Template)]
#[template(path = "dashboard/login.html")]
struct One<'a> {
    v: &'a Visit<'a>,
    family: Family,
    parent: Option<Login>,
    fields: Fields,
    /// The status of each of its first webhooks, and whether those are all.
    webhooks: (Vec<&'static str>, bool),
}

impl One<'_> {
    fn suspended(&self) -> usize {
        self.webhooks.0.iter().filter(|status| **status == "suspended").count()
    }
}

async fn fields_of(v: &Visit<'_>, login: &Login) -> Result<(Fields, Option<Login>), Problem> {
    let directory = v.app.router.directory();
    let parent = if let Some(parent) = &login.parent { directory.login(parent).await? } else { None };
    Ok((Fields::new(v, directory.get(&login.id).await?.unwrap_or_default(), parent.as_ref()), parent))
}

pub(super) async fn show(v: &Visit<'_>, id: &str) -> Outcome {
    let login = logins::find(v.app, v.operator(), id).await?;
    let (fields, parent) = fields_of(v, &login).await?;
    let filter = SubscriptionFilter { login: Some(id.into()), ..SubscriptionFilter::default() };
    let records = subscriptions::records(v.app, v.operator(), &filter, &Paging::default()).await?;
    let statuses = crate::admin::views(&records.data, |record| subscriptions::status(v.app, record)).await?;
    let family = family(v, LoginView::of(v.app, login)).await?;
    v.render(&One { v, family, parent, fields, webhooks: (statuses, records.next_cursor.is_none()) })
}

fn scopes(v: &Visit, offered: &Fields) -> Result<Vec<String>, Problem> {
    let chosen: Vec<String> = v.form.all("scope").map(Into::into).collect();
    if let Some(scope) = chosen.iter().find(|scope| !offered.scopes.contains(scope)) {
        return Err(Problem::unprocessable(format!("The scope {scope} is no longer on offer. Choose again.")));
    } else if chosen.iter().all(|scope| scope == rookery_actors::model::scope::WEBHOOK_SCOPE) {
        return Err(Problem::unprocessable(
            "Choose at least one scope that reads events, or the login would get none.",
        ));
    }
    Ok(chosen)
}

/// A line is text, unless it is in quotes or the filter takes it only as a number or a truth value.
fn pin_value(types: &[&Arc<EventType>], name: &str, line: &str) -> Result<Value, Problem> {
    let (text, parsed) = (Value::from(line), serde_json::from_str::<Value>(line).ok());
    let readings = Vec::from_iter(parsed.clone().filter(Value::is_string).into_iter().chain([text]).chain(parsed));
    let with_filter = |kind: &&'_ Arc<EventType>| {
        kind.filters().iter().find(|filter| filter.name == name).map(|filter: &Filter| filter.op)
    };
    let Some((kind, op)) = types.iter().find_map(|kind| Some((kind, with_filter(kind)?))) else {
        return Ok(serde_json::from_str(line).unwrap_or(line.into()));
    };
    let fits = |value: &Value| {
        Selector::condition(kind, &json!({ name: if op.takes_list() { json!([value]) } else { value.clone() } }))
            .is_ok()
    };
    let wrong = || Problem::unprocessable(format!("No event of {} can have “{line}” as its {name}.", kind.name));
    readings.into_iter().find(fits).ok_or_else(wrong)
}

fn pins(v: &Visit, offered: &Fields) -> Result<Pins, Problem> {
    let (catalog, mut pins) = (v.app.router.catalog(), Pins::new());
    let types: Vec<_> = catalog.all_types().iter().filter(|kind| offered.login.holds(&kind.scope)).collect();
    for (name, shown) in &offered.pins {
        let typed = v.form.get(&format!("pin.{name}")).replace('\r', "");
        let lines = typed.lines().map(str::trim).filter(|line| !line.is_empty() && *line != NO_VALUE);
        let values = match offered.login.only.get(name).filter(|_| typed == *shown) {
            Some(unchanged) => unchanged.clone(),
            None => lines.map(|line| pin_value(&types, name, line)).collect::<Result<_, _>>()?,
        };
        pins.extend((!typed.trim().is_empty()).then(|| (name.clone(), values)));
    }
    Ok(pins)
}

fn dialect(v: &Visit) -> Option<Dialect> {
    [Dialect::Draft, Dialect::Final].into_iter().find(|dialect| dialect.name() == v.form.get("dialect"))
}

fn acts_as(v: &Visit) -> Vec<String> {
    v.form.get("acts_as").split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into).collect()
}

fn wakes_per_hour(v: &Visit) -> Result<Option<u32>, Problem> {
    let wakes = v.form.given("wakes_per_hour").map(|wakes| wakes.parse()).transpose();
    wakes.map_err(|_| Problem::unprocessable("Give the wakes for each hour as a whole number, or none for no limit."))
}

pub(super) async fn create(v: &Visit<'_>) -> Result<Done, Problem> {
    let new = NewLogin {
        name: v.form.get("name").trim().into(),
        scopes: scopes(v, &Fields::new(v, Login::default(), None))?,
        workspace: v.form.given("workspace"),
        organization: None,
        only: None,
        dialect: dialect(v),
        acts_as: Some(acts_as(v)),
        wakes_per_hour: wakes_per_hour(v)?,
    };
    let made = logins::create(v.app, v.operator(), new).await?;
    Ok(Done::with_key(made.key).leading_to(format!("{HOME}/logins/{}", made.id)))
}

pub(super) async fn save(v: &Visit<'_>, id: &str) -> Result<Done, Problem> {
    let login = logins::find(v.app, v.operator(), id).await?;
    let (offered, _) = fields_of(v, &login).await?;
    let change = LoginChange {
        scopes: login.subject.is_none().then(|| scopes(v, &offered)).transpose()?,
        only: (login.subject.is_none() && login.parent.is_none()).then(|| pins(v, &offered)).transpose()?,
        dialect: Some(dialect(v)),
        // A name can have a comma.
        acts_as: (v.form.get("acts_as") != offered.login.acts_as.join(", ")).then(|| acts_as(v)),
        wakes_per_hour: Some(wakes_per_hour(v)?),
    };
    logins::change(v.app, v.operator(), id, change).await.map(|_| Done::new("save", 1))
}

pub(super) async fn revoke(v: &Visit<'_>, id: &str) -> Result<Done, Problem> {
    logins::revoke(v.app, v.operator(), id).await.map(|()| Done::removal(v, "revoke", id))
}
