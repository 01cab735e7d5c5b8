//! Logins: made, listed, narrowed and revoked by operators.

use std::collections::BTreeMap;

use actix_web::web::{Data, Json, Path, Payload, Query};
use actix_web::{HttpRequest, HttpResponse, delete, get, patch, post};
use rookery_actors::model::budget::MOST_WAKES_PER_HOUR;
use rookery_actors::model::dialect::Dialect;
use rookery_actors::model::json::excerpt;
use rookery_actors::model::login::Login;
use rookery_actors::model::scope::is_scope;
use rookery_actors::model::time::Moment;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::keys::Created;
use super::{Operator, Page, Paging, check_name, search, warnings};
use crate::config::check_tenant;
use crate::context::App;
use crate::keys::{Key, KeyKind};
use crate::web::problem::Problem;

const MOST_ACTORS: usize = 100;
pub const NO_PARENT: &str = "none";

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewLogin {
    pub name: String,
    /// The read scopes of event types, and `webhooks:write` to subscribe with a webhook.
    pub scopes: Vec<String>,
    /// `default` unless given.
    pub workspace: Option<String>,
    /// The workspaces that share one subscription limit; the workspace itself unless given.
    pub organization: Option<String>,
    /// Filters that the login must give, each with the values that it may give.
    #[schema(value_type = Option<Object>)]
    pub only: Option<Pins>,
    /// `draft` or `final`, for a client that does not say which it speaks.
    #[schema(value_type = Option<String>)]
    pub dialect: Option<Dialect>,
    /// An event whose actor is one of these does not wake the login.
    pub acts_as: Option<Vec<String>>,
    /// For each of its webhooks and listeners. That many may come at once, and the rest wait.
    pub wakes_per_hour: Option<u32>,
}

pub type Pins = BTreeMap<String, Vec<Value>>;

/// What is given replaces what the login has, and the rest stays.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LoginChange {
    pub scopes: Option<Vec<String>>,
    /// `{}` removes the pins.
    #[schema(value_type = Option<Object>)]
    pub only: Option<Pins>,
    /// `draft` or `final`. `null` removes it.
    #[serde(deserialize_with = "given")]
    #[schema(value_type = Option<String>)]
    pub dialect: Option<Option<Dialect>>,
    /// `[]` removes them.
    pub acts_as: Option<Vec<String>>,
    /// `null` removes the limit.
    #[serde(deserialize_with = "given")]
    #[schema(value_type = Option<u32>)]
    pub wakes_per_hour: Option<Option<u32>>,
}

/// Tells `null` from a member that is absent.
fn given<'de, D: Deserializer<'de>, T: Deserialize<'de>>(member: D) -> Result<Option<Option<T>>, D::Error> {
    Option::deserialize(member).map(Some)
}

#[derive(Serialize, ToSchema)]
pub struct LoginView {
    pub id: String,
    pub name: String,
    pub workspace: String,
    pub organization: String,
    pub scopes: Vec<String>,
    #[schema(value_type = Object)]
    pub only: Pins,
    pub dialect: Option<&'static str>,
    pub acts_as: Vec<String>,
    pub wakes_per_hour: Option<u32>,
    /// For an OAuth grant: the login whose key made it.
    pub parent: Option<String>,
    /// For a login from an external issuer.
    pub subject: Option<String>,
    pub client: Option<String>,
    pub created_at: String,
    /// What is likely a mistake, such as a scope or a pin that no type has.
    pub warnings: Vec<String>,
}

impl LoginView {
    pub fn of(app: &App, login: Login) -> Self {
        let warnings = warnings::of(app, &login);
        let Login {
            id,
            name,
            workspace,
            organization,
            scopes,
            only,
            dialect,
            acts_as,
            wakes_per_hour,
            parent,
            subject,
            client,
            created_at,
            ..
        } = login;
        Self {
            id,
            name,
            workspace,
            organization,
            scopes,
            only,
            dialect: dialect.map(Dialect::name),
            acts_as,
            wakes_per_hour,
            parent,
            subject,
            client: client.map(|client| client.name),
            created_at: created_at.to_string(),
            warnings,
        }
    }
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LoginFilter {
    pub workspace: Option<String>,
    pub subject: Option<String>,
    /// Text to find in the name, id, client, subject or workspace. A page can then be short, and still have a next.
    pub search: Option<String>,
    /// A login's id, for its OAuth grants. `none` leaves all grants out.
    pub parent: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SubjectFilter {
    workspace: Option<String>,
    subject: Option<String>,
}

fn checked_scopes(mut scopes: Vec<String>) -> Result<Vec<String>, Problem> {
    if let Some(scope) = scopes.iter().find(|scope| !is_scope(scope)) {
        return Err(Problem::unprocessable(format!(
            "{} is not a scope; give each as a string of its own, without spaces.",
            excerpt(scope)
        )));
    }
    let mut seen = std::collections::HashSet::new();
    scopes.retain(|scope| seen.insert(scope.clone()));
    Ok(scopes)
}

fn check_wake_rules(acts_as: Option<&[String]>, wakes_per_hour: Option<u32>) -> Result<(), Problem> {
    let is_name = |name: &String| (1..=200).contains(&name.len());
    if acts_as.is_some_and(|names| names.len() > MOST_ACTORS || !names.iter().all(is_name)) {
        return Err(Problem::unprocessable(format!(
            "A login acts as up to {MOST_ACTORS} names of 1 to 200 bytes (acts_as)."
        )));
    } else if wakes_per_hour.is_some_and(|wakes| !(1..=MOST_WAKES_PER_HOUR).contains(&wakes)) {
        return Err(Problem::unprocessable(format!(
            "Give 1 to {MOST_WAKES_PER_HOUR} wakes an hour (wakes_per_hour), or none for no limit. To stop a webhook or listener, pause it."
        )));
    }
    Ok(())
}

pub async fn create(app: &App, operator: &Operator, new: NewLogin) -> Result<Created, Problem> {
    check_name(&new.name)?;
    check_wake_rules(new.acts_as.as_deref(), new.wakes_per_hour)?;
    let workspace = operator.place(new.workspace.as_deref())?;
    let organization = new.organization.as_deref().unwrap_or(workspace);
    if organization != workspace {
        operator.require_admin()?;
    }
    check_tenant("workspace", workspace)
        .and(check_tenant("organization", organization))
        .map_err(Problem::unprocessable)?;
    let (scopes, only) = (checked_scopes(new.scopes)?, new.only.unwrap_or_default());
    let (record, key) = Key::new(KeyKind::Login, &new.name, workspace);
    let (id, created_at) = (record.id.clone(), record.created_at);
    let login = Login {
        id,
        name: new.name,
        workspace: workspace.into(),
        organization: organization.into(),
        scopes,
        only,
        dialect: new.dialect,
        acts_as: new.acts_as.unwrap_or_default(),
        wakes_per_hour: new.wakes_per_hour,
        created_at,
        ..Login::default()
    };
    let directory = app.router.directory();
    tokio::try_join!(directory.put(&record), directory.put(&login))?;
    Ok(Created { warnings: warnings::of(app, &login), id: login.id, key })
}

pub async fn list(
    app: &App,
    operator: &Operator,
    filter: &LoginFilter,
    paging: &Paging,
) -> Result<Page<LoginView>, Problem> {
    let tags = [
        ("workspace", operator.narrow(filter.workspace.as_deref())?),
        ("subject", filter.subject.as_deref().filter(|subject| !subject.is_empty())),
        ("parent", filter.parent.as_deref().filter(|parent| !["", NO_PARENT].contains(parent))),
    ];
    let tags: Vec<_> = tags.into_iter().filter_map(|(name, value)| Some(format!("{name}:{}", value?))).collect();
    let directory = app.router.directory();
    let text = search::wanted(filter.search.as_deref()).unwrap_or_default();
    let is_wanted = |Login { id, name, workspace, subject, client, parent, .. }: &Login| {
        let client = client.as_ref().map_or("", |client| &client.name);
        (parent.is_none() || filter.parent.as_deref() != Some(NO_PARENT))
            && search::mentions(&[name, id, client, subject.as_deref().unwrap_or_default(), workspace], &text)
    };
    let Page { data: logins, next_cursor } = search::records(app, &tags, paging, is_wanted).await?;
    let mut data = Vec::new();
    for login in logins {
        data.extend(directory.effective(login).await?.map(|login| LoginView::of(app, login)));
    }
    Ok(Page { data, next_cursor })
}

pub async fn find(app: &App, operator: &Operator, id: &str) -> Result<Login, Problem> {
    let login = app.router.directory().login(id).await?.filter(|login| operator.sees(&login.workspace));
    login.ok_or_else(|| {
        Problem::not_found(format!(
            "There is no login with the id {}; it may have been revoked. The list of logins shows the ids.",
            excerpt(id)
        ))
    })
}

pub async fn change(app: &App, operator: &Operator, id: &str, change: LoginChange) -> Result<LoginView, Problem> {
    let (LoginChange { scopes, only, dialect, acts_as, wakes_per_hour }, login) =
        (change, find(app, operator, id).await?);
    check_wake_rules(acts_as.as_deref(), wakes_per_hour.flatten())?;
    let scopes = scopes.map(checked_scopes).transpose()?;
    if login.subject.is_some() && (scopes.is_some() || only.is_some()) {
        return Err(Problem::unprocessable(
            "This login has the scopes and pins of its latest token; change them at the issuer, or revoke it.",
        ));
    } else if let Some(parent) = login.parent.filter(|_| only.is_some()) {
        return Err(Problem::unprocessable(format!(
            "A grant has the pins of its key's login; change those of {parent}."
        )));
    }
    let asked = scopes.clone().unwrap_or_default();
    let apply = move |mut login: Login| {
        acts_as.iter().for_each(|names| login.set_acts_as(names.clone(), Moment::now()));
        Login {
            scopes: scopes.clone().unwrap_or(login.scopes),
            only: only.clone().unwrap_or(login.only),
            dialect: dialect.unwrap_or(login.dialect),
            wakes_per_hour: wakes_per_hour.unwrap_or(login.wakes_per_hour),
            ..login
        }
    };
    app.router.logins.change(id, move |login| login.map(&apply)).await?;
    let login = find(app, operator, id).await?;
    let beyond = warnings::beyond_parent(&login, &asked);
    let mut view = LoginView::of(app, login);
    view.warnings.splice(..0, beyond);
    Ok(view)
}

pub async fn revoke(app: &App, operator: &Operator, id: &str) -> Result<(), Problem> {
    let found = find(app, operator, id).await;
    // For the admin this runs even if the login is gone, which finishes a revocation that failed halfway.
    if found.is_ok() || operator.require_admin().is_ok() {
        end(app, id).await?;
    }
    found.map(drop)
}

pub async fn end(app: &App, id: &str) -> Result<(), Problem> {
    // An external issuer's tokens would bring a removed login back, so that one stays, marked.
    let revoke = |login: Login| Login {
        revoked_at: login.revoked_at.filter(|_| login.is_revoked()).or(Some(Moment::now().max(login.issued_at))),
        ..login
    };
    app.router.logins.change(id, move |login| login.filter(|login| login.subject.is_some()).map(revoke)).await?;
    app.router.directory().update(id, |key: Option<Key>| key.filter(|key| !key.is(KeyKind::Login))).await?;
    Ok(())
}

/// Make a login and its key
#[utoipa::path(tag = "logins", request_body = NewLogin, responses((status = 201, body = Created)))]
#[post("/api/logins")]
pub async fn create_login(
    app: Data<App>,
    operator: Operator,
    request: HttpRequest,
    body: Payload,
) -> Result<HttpResponse, Problem> {
    Ok(HttpResponse::Created().json(create(&app, &operator, app.bodies.json(&request, body).await?).await?))
}

/// List logins
#[utoipa::path(tag = "logins", params(LoginFilter, Paging), responses((status = 200, body = Page<LoginView>)))]
#[get("/api/logins")]
pub async fn list_logins(
    app: Data<App>,
    operator: Operator,
    filter: Query<LoginFilter>,
    paging: Query<Paging>,
) -> Result<Json<Page<LoginView>>, Problem> {
    list(&app, &operator, &filter, &paging).await.map(Json)
}

/// Change a login's scopes, pins, dialect, `acts_as` or `wakes_per_hour`; its subscriptions obey before this returns
#[utoipa::path(tag = "logins", request_body = LoginChange, responses((status = 200, body = LoginView)))]
#[patch("/api/logins/{id}")]
pub async fn change_login(
    app: Data<App>,
    operator: Operator,
    id: Path<String>,
    request: HttpRequest,
    body: Payload,
) -> Result<Json<LoginView>, Problem> {
    change(&app, &operator, &id, app.bodies.json(&request, body).await?).await.map(Json)
}

/// Revoke a login and the OAuth grants made with its key
#[utoipa::path(tag = "logins", responses((status = 204)))]
#[delete("/api/logins/{id}")]
pub async fn revoke_login(app: Data<App>, operator: Operator, id: Path<String>) -> Result<HttpResponse, Problem> {
    revoke(&app, &operator, &id).await?;
    Ok(HttpResponse::NoContent().finish())
}

/// Revoke every login of an external issuer's subject, and refuse all its tokens issued until now
#[utoipa::path(tag = "logins", params(SubjectFilter), responses((status = 204)))]
#[delete("/api/logins")]
pub async fn revoke_subject(
    app: Data<App>,
    operator: Operator,
    filter: Query<SubjectFilter>,
) -> Result<HttpResponse, Problem> {
    let subject = filter.subject.as_deref().filter(|subject| !subject.is_empty());
    let subject = subject
        .ok_or_else(|| Problem::bad_request("Name a `subject` in the query, or one login as /api/logins/ID."))?;
    let (workspace, directory) = (operator.narrow(filter.workspace.as_deref())?, app.router.directory());
    directory.put(&crate::auth::Revocation::now(subject, workspace)).await?;
    for login in directory.all::<Login>(&[format!("subject:{subject}")]).await? {
        if workspace.is_none_or(|workspace| workspace == login.workspace) {
            end(&app, &login.id).await?;
        }
    }
    Ok(HttpResponse::NoContent().finish())
}
