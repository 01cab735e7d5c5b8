//! The Webhooks list, and one subscription's page with its actions.

use askama::Template;
use rookery_actors::reader::SEARCHED_PAGES;
use rookery_actors::store::Bounds;

use super::logos::initials;
use super::{Outcome, ROWS, Visit, done, show as render};
use crate::admin::actions::{Redelivery, TestEvent};
use crate::admin::debug::ActorView;
use crate::admin::events::{Delivery, EventView};
use crate::admin::recent::EndedView;
use crate::admin::subscriptions::SubscriptionFilter;
use crate::admin::{actions, debug, events, pauses, recent, subscriptions};
use crate::web::problem::Problem;

const RECENT_EVENTS: usize = 20;

impl ActorView {
    /// The status, with what the actor knows of its callback.
    fn health(&self) -> &'static str {
        match (self.subscription.status, self.paced, self.last_error) {
            _ if self.subscription.health == "paused" => "paused",
            ("active", true, _) => "down",
            ("active", _, Some(_)) => "failing",
            ("active", ..) if self.throttled_until.is_some() => "throttled",
            (status, ..) => status,
        }
    }

    fn client(&self) -> &str {
        self.subscription.client.as_deref().unwrap_or("Unnamed client")
    }

    fn initials(&self) -> String {
        initials(self.subscription.client.as_deref().unwrap_or_default())
    }

    fn filters(&self) -> Vec<String> {
        self.subscription
            .arguments
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, value)| rookery_actors::model::json::shorten(&format!("{name} = {value}"), 200).into_owned())
            .collect()
    }

    fn host(&self) -> &str {
        self.subscription.url.split('/').nth(2).unwrap_or_default()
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
    let filter = SubscriptionFilter {
        workspace: v.query.given("workspace"),
        login: v.query.given("login"),
        name: v.query.given("name"),
        search: v.query.given("search"),
        health: v.query.given("health"),
    };
    let page = subscriptions::records(v.app, &v.operator, &filter, &v.paging()).await?;
    let has_logos = page.data.iter().map(|record| record.client.as_ref().is_some_and(|client| client.logo.is_some()));
    let rows = debug::views(v.app, &page.data, 0)
        .await?
        .into_iter()
        .zip(has_logos)
        .filter_map(|(actor, has_logo)| Some((actor?, has_logo)))
        .collect();
    render(&List { v, rows, next_cursor: page.next_cursor })
}

#[derive(Template)]
#[template(path = "dashboard/ended.html")]
struct EndedList<'a> {
    v: &'a Visit<'a>,
    rows: Vec<EndedView>,
}

pub(super) async fn ended(v: &Visit<'_>) -> Outcome {
    render(&EndedList {
        v,
        rows: recent::ended(v.app, v.operator.workspace(), None, 4 * ROWS).await?.into_iter().map(Into::into).collect(),
    })
}

#[derive(Template)]
#[template(path = "dashboard/webhook.html")]
struct One<'a> {
    v: &'a Visit<'a>,
    actor: ActorView,
    deliveries: Vec<(EventView, Delivery)>,
    is_cut_short: bool,
}

pub(super) async fn show(v: &Visit<'_>, id: &str) -> Outcome {
    let (app, reader) = (v.app, v.app.router.reader());
    let actor = match debug::one(app, &v.operator, id).await {
        Err(problem) if problem.status == 404 => {
            let ended = recent::ended(
                app,
                v.operator.workspace(),
                Some(id.parse().map_err(|_| subscriptions::missing(id))?),
                1,
            )
            .await?;
            return if ended.is_empty() {
                Err(problem)
            } else {
                render(&EndedList { v, rows: ended.into_iter().map(Into::into).collect() })
            };
        }
        actor => actor?,
    };
    let (mut deliveries, mut is_cut_short) = (Vec::new(), false);
    if let Ok((record, selector)) = actions::active(app, &v.operator, id).await {
        app.router.commands.gather_history().await;
        let Bounds { trimmed, head } = reader.log.bounds().await?;
        let first = record.start.max(trimmed) + 1;
        let page = reader.latest(&[selector], first..=head, RECENT_EVENTS, SEARCHED_PAGES).await?;
        is_cut_short = page.events.len() < RECENT_EVENTS && page.through > first;
        for event in page.events {
            let mut entries = reader.log.history(event.position..=event.position, false).await?.0;
            entries.retain(|entry| entry.subscription == record.id);
            deliveries.push((event.as_ref().into(), events::delivery(app, record.id, &event, &entries).await?));
        }
    }
    render(&One { v, actor, deliveries, is_cut_short })
}

pub(super) async fn act(v: &Visit<'_>, id: &str, action: &str) -> Outcome {
    let (app, operator) = (v.app, &v.operator);
    let queued = match action {
        "delete" => return subscriptions::remove(app, operator, id).await.and_then(|()| done("webhooks", action, 1)),
        "pause" | "resume" | "skip" => {
            pauses::webhook(app, operator, id, super::switch(action)).await?;
            return done(&format!("webhooks/{id}"), action, 1);
        }
        "retry" => actions::retry(app, operator, id).await?,
        "redeliver" => {
            actions::send_again(
                app,
                operator,
                id,
                Redelivery { event_id: v.form.given("eventId"), since: v.form.given("since") },
            )
            .await?
        }
        "test" => actions::test(app, operator, id, TestEvent::default()).await?,
        _ => return Err(Problem::not_found("A subscription has no such action.")),
    };
    done(
        &queued.event_id.map_or_else(|| format!("webhooks/{id}"), |event| format!("events/{event}")),
        action,
        queued.count,
    )
}
