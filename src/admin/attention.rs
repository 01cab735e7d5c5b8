//! `/api/attention`: what is wrong just now, and what to do about it.

use std::collections::BTreeSet;
use std::time::Duration;

use actix_web::get;
use actix_web::web::{Data, Json, Query};
use rookery_actors::model::time::Moment;
use rookery_actors::router::listeners::tag;
use rookery_actors::router::{Notice, Topic};
use rookery_actors::troubles::{Trouble, Wanted};
use serde::Serialize;
use utoipa::ToSchema;

use super::keys::InWorkspace;
use super::{Operator, Page, listeners, refusals, sources};
use crate::context::App;
use crate::web::problem::Problem;

const NAMED: usize = 5;
const COUNTED: usize = 10_000;
const REFUSED_WITHIN: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Webhooks,
    Listeners,
    Sources,
    Types,
    Events,
}

/// The things of one kind that are in one state.
#[derive(Serialize, ToSchema)]
pub struct Concern {
    pub subject: Subject,
    /// A `health` of the subject's list, or `missing` or `refused`.
    pub state: &'static str,
    pub count: usize,
    /// False if `count` is only a lower bound.
    pub count_exact: bool,
    /// The first five.
    pub things: Vec<Thing>,
    pub remedy: &'static str,
}

#[derive(Serialize, ToSchema)]
pub struct Thing {
    /// For held webhooks their type, and for refused events their sender.
    pub id: String,
    pub name: String,
}

impl Concern {
    fn new(subject: Subject, state: &'static str, things: impl IntoIterator<Item = (String, String)>) -> Self {
        let mut things: Vec<_> = things.into_iter().map(|(id, name)| Thing { id, name }).collect();
        let count = things.len();
        things.truncate(NAMED);
        Self { subject, state, count, count_exact: true, things, remedy: remedy(subject, state) }
    }
}

fn remedy(subject: Subject, state: &str) -> &'static str {
    match (subject, state) {
        (Subject::Webhooks, "failing") => "Mend the callback, then retry now and redeliver what was given up.",
        (Subject::Listeners, "failing") => "Mend its command or its login, then redeliver what was given up.",
        (Subject::Sources, _) => "Its last error says what to mend.",
        (_, "suspended") => {
            "It gets no events. Give its login the scope or pin back, or delete it if the login was revoked."
        }
        (_, "behind") => "Start its client again, or delete it if nobody needs it.",
        (_, "throttled") => "Its events wait. Raise its login's wakes per hour, or have it ask for fewer.",
        (_, "paused") => "Its events wait. Resume it before they leave retention.",
        (_, "held") => "Put their type back as it was and reload, or end them with `rookery subscriptions end-held`.",
        (_, "missing") => {
            "A source sends these. To take them, add their drafted blocks to the configuration and reload."
        }
        _ => {
            "They were refused in the last hour, and are not stored. Mend the sender or the type, and send them again."
        }
    }
}

async fn webhooks(app: &App, workspace: Option<&str>, trouble: Trouble) -> Result<Concern, Problem> {
    let wanted = Wanted { trouble, workspace: workspace.map(Into::into), after: None, limit: COUNTED };
    let (ids, mut things) = (app.router.subscriptions.troubled(wanted).await?, Vec::new());
    for id in ids.iter().take(NAMED) {
        let Some(record) = app.router.state().subscription(*id).await? else { continue };
        let client = record.client.as_ref().map(|client| client.name.clone());
        let owner = client.or(app.router.directory().login_name(&record.login).await?).unwrap_or_default();
        things.push((id.to_string(), format!("{owner} on {}", record.name)));
    }
    Ok(Concern {
        count: ids.len(),
        count_exact: ids.len() < COUNTED,
        ..Concern::new(Subject::Webhooks, trouble.name(), things)
    })
}

async fn listeners(app: &App, workspace: Option<&str>) -> Result<Vec<Concern>, Problem> {
    let tags: Vec<_> = workspace.map(tag::workspace).into_iter().chain([tag::lasting()]).collect();
    let Page { data, next_cursor } = listeners::examined(app, &tags, "").await?;
    let concern = |state: &&'static str| {
        let found =
            data.iter().filter(|(_, health)| health == state).map(|(one, _)| (one.id.clone(), one.name.clone()));
        Concern { count_exact: next_cursor.is_none(), ..Concern::new(Subject::Listeners, state, found) }
    };
    Ok(listeners::HEALTHS[1..].iter().map(concern).collect())
}

fn of_notices(app: &App, notices: &[Notice]) -> [Concern; 2] {
    let named = |names: BTreeSet<&String>| Vec::from_iter(names.into_iter().map(|name| (name.clone(), name.clone())));
    let drafted = notices.iter().filter_map(|notice| Some(&notice.draft.as_ref()?.name));
    let missing = named(drafted.filter(|name| app.router.catalog().get(name).is_err()).collect());
    // Anybody can send a request without a key or a signature, and that is nobody's event.
    let is_refusal = |notice: &&Notice| {
        notice.topic == Topic::RefusedIngest
            && notice.workspace.is_some()
            && !notice.detail.starts_with("401:")
            && Moment::now().since(notice.at) < REFUSED_WITHIN
    };
    let refused = notices.iter().filter(is_refusal);
    let count = refused.clone().map(|notice| notice.count as usize).sum();
    let senders = named(refused.map(|notice| &notice.who).collect());
    [
        Concern::new(Subject::Types, "missing", missing),
        Concern { count, count_exact: false, ..Concern::new(Subject::Events, "refused", senders) },
    ]
}

/// The worst first.
pub async fn concerns(
    app: &App,
    state: &crate::sources::State,
    workspace: Option<&str>,
) -> Result<Vec<Concern>, Problem> {
    let (mut all, of_listeners, sources, held, notices) = tokio::try_join!(
        super::views([Trouble::Failing, Trouble::Suspended, Trouble::Throttled, Trouble::Paused], |trouble| webhooks(
            app, workspace, trouble
        )),
        listeners(app, workspace),
        sources::all(app, state, workspace),
        async { Ok(app.router.subscriptions.held(workspace).await?) },
        refusals::notices(app, workspace),
    )?;
    let failing = sources.into_iter().filter(|source| source.health == "failing");
    all.push(Concern::new(Subject::Sources, "failing", failing.map(|source| (source.name.clone(), source.name))));
    let held_types = held.keys().map(|name| (name.clone(), name.clone()));
    all.push(Concern { count: held.values().sum(), ..Concern::new(Subject::Webhooks, "held", held_types) });
    all.extend(of_listeners.into_iter().chain(of_notices(app, &notices)));
    all.retain(|concern| concern.count > 0);
    let order = ["failing", "suspended", "held", "behind", "refused", "missing", "throttled", "paused"];
    all.sort_by_key(|concern| order.iter().position(|state| *state == concern.state));
    Ok(all)
}

/// List what needs attention, the worst first
#[utoipa::path(tag = "system", params(InWorkspace), responses((status = 200, body = Page<Concern>)))]
#[get("/api/attention")]
pub async fn list_concerns(
    app: Data<App>,
    state: Data<crate::sources::State>,
    operator: Operator,
    filter: Query<InWorkspace>,
) -> Result<Json<Page<Concern>>, Problem> {
    Ok(Json(Page {
        data: concerns(&app, &state, operator.narrow(filter.workspace.as_deref())?).await?,
        next_cursor: None,
    }))
}
