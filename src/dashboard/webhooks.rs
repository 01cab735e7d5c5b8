//! The Webhooks list, and one subscription's page with its actions.

use askama::Template;
use rookery_actors::model::selector::Selector;
use rookery_actors::router::Ending;

use super::logos::initials;
use super::payload::{self, Compose};
use super::{Done, HOME, Outcome, Visit, forms};
use crate::admin::actions::TestEvent;
use crate::admin::debug::ActorView;
use crate::admin::deliveries::{self, Delivery};
use crate::admin::events::EventView;
use crate::admin::past::{EndedFilter, EndedView};
use crate::admin::subscriptions::{SubscriptionFilter, SubscriptionView};
use crate::admin::{Page, actions, debug, past, pauses, sample, subscriptions};
use crate::web::problem::Problem;

const RECENT_EVENTS: usize = 20;

impl ActorView {
    /// The status, with what the actor knows of its callback.
    fn health(&self) -> &'static str {
        match (self.subscription.status, self.subscription.health) {
            ("active", "failing") if self.declining => "declining",
            ("active", "failing") if self.paced => "down",
            ("active", "healthy") => "active",
            ("active", health) => health,
            (status, _) => status,
        }
    }

    fn initials(&self) -> String {
        initials(self.subscription.client.as_deref().or(self.subscription.login_name.as_deref()).unwrap_or_default())
    }

    fn host(&self) -> &str {
        self.subscription.url.split('/').nth(2).unwrap_or_default()
    }

    fn is_paused(&self) -> bool {
        self.subscription.health == "paused"
    }

    fn is_sending(&self) -> bool {
        self.subscription.status == "active" && !self.is_paused()
    }
}

#[derive(Template)]
#[template(path = "dashboard/webhooks.html")]
struct List<'a> {
    v: &'a Visit<'a>,
    /// Each with whether its client has a logo.
    rows: Vec<(ActorView, bool)>,
    next_cursor: Option<String>,
}

pub(super) async fn list(v: &Visit<'_>) -> Outcome {
    let [workspace, login, name, search, health] =
        ["workspace", "login", "name", "search", "health"].map(|key| v.query.given(key));
    let filter = SubscriptionFilter { workspace, login, name, search, health };
    let page = subscriptions::records(v.app, v.operator(), &filter, &v.paging()).await?;
    let has_logos = page.data.iter().map(|record| record.client.as_ref().is_some_and(|client| client.logo.is_some()));
    let rows = debug::views(v.app, &page.data, 0)
        .await?
        .into_iter()
        .zip(has_logos)
        .filter_map(|(actor, has_logo)| Some((actor?, has_logo)))
        .collect();
    v.render(&List { v, rows, next_cursor: page.next_cursor })
}

#[derive(Template)]
#[template(path = "dashboard/ended.html")]
struct EndedList<'a> {
    v: &'a Visit<'a>,
    page: Page<EndedView>,
}

pub(super) async fn ended(v: &Visit<'_>) -> Outcome {
    let filter = EndedFilter { workspace: v.query.given("workspace"), search: v.query.given("search") };
    v.render(&EndedList { v, page: past::ended(v.app, v.operator(), &filter, &v.paging()).await? })
}

/// A webhook that is there, or one that has ended.
#[derive(Template)]
#[template(path = "dashboard/webhook.html")]
struct One<'a> {
    v: &'a Visit<'a>,
    id: &'a str,
    actor: Option<ActorView>,
    gone: Option<EndedView>,
    endings: Vec<Ending>,
    deliveries: Vec<(EventView, Delivery)>,
    /// There may be deliveries that were not found.
    is_cut_short: bool,
}

impl One<'_> {
    fn is_busy(&self) -> bool {
        let has_work = |actor: &ActorView| actor.in_flight + actor.retrying > 0 || actor.waiting > 0;
        self.actor.as_ref().is_some_and(|actor| actor.is_sending() && has_work(actor))
    }
}

pub(super) async fn show(v: &Visit<'_>, text: &str) -> Outcome {
    let (app, id) = (v.app, text.parse().map_err(|_| subscriptions::missing(text))?);
    let mut endings = past::of(app, id).await?;
    endings.retain(|ending| v.operator().sees(&ending.workspace));
    let mut page = One { v, id: text, actor: None, gone: None, endings, deliveries: Vec::new(), is_cut_short: true };
    let catalog = app.router.catalog();
    let (record, login, selector) = match subscriptions::find(app, v.operator(), text).await {
        Ok(record) => {
            page.actor = Some(debug::one(app, v.operator(), text).await?);
            let selector = Selector::stored(&catalog, &record.workspace, &record.name, &record.arguments);
            (Some(record.clone()), record.login.to_string(), selector)
        }
        Err(problem) => {
            let last = page.endings.first().filter(|_| problem.status == 404).ok_or(problem)?;
            page.gone = Some(past::view(app, last.clone()).await?);
            (None, last.login.clone(), Selector::stored(&catalog, &last.workspace, &last.name, &last.arguments))
        }
    };
    if let Some(selector) = selector {
        let selector = app.router.directory().with_rules_of(&login, selector).await?;
        (page.deliveries, page.is_cut_short) =
            deliveries::latest(app, (id, selector), record.as_deref(), &page.endings, RECENT_EVENTS).await?;
    }
    v.render(&page)
}

pub(super) async fn compose(v: &Visit<'_>, id: &str) -> Outcome {
    let (record, selector) = actions::active(v.app, v.operator(), id).await?;
    let (view, sample) = (SubscriptionView::of(v.app, &record, None).await?, sample::payload(v.app, &selector).await?);
    let webhook = Some(v.title(&view.client, &view.login_name));
    v.render(&Compose { v, name: &view.name, webhook, payload: payload::editable(sample) })
}

pub(super) async fn act(v: &Visit<'_>, id: &str, action: &str) -> Result<Done, Problem> {
    let (app, operator) = (v.app, v.operator());
    let count = match action {
        "delete" => subscriptions::remove(app, operator, id).await.map(|()| 1)?,
        "pause" | "resume" | "skip" => {
            let switch = forms::switch(action, &subscriptions::find(app, operator, id).await?.pause)?;
            pauses::webhook(app, operator, id, switch).await.map(|_| 1)?
        }
        "retry" => actions::retry(app, operator, id).await?.count,
        "redeliver" => actions::send_again(app, operator, id, forms::redelivery(v)).await?.count,
        "test" => {
            let queued = actions::test(app, operator, id, TestEvent { data: Some(payload::typed(v)?) }).await?;
            return Ok(
                Done::new(action, 1).leading_to(format!("{HOME}/events/{}", queued.event_id.unwrap_or_default()))
            );
        }
        _ => return Err(Problem::not_found("A subscription has no such action.")),
    };
    Ok(Done::new(action, count))
}
