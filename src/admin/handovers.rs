//! What became of an event at the listeners that it matches.

use rookery_actors::model::cursor::Position;
use rookery_actors::model::event::Event;
use rookery_actors::model::listener::{FormerListener, Listener, SetAside};
use rookery_actors::model::selector::Selector;
use rookery_actors::model::time::Moment;
use rookery_actors::router::listeners::tag;
use serde::Serialize;
use utoipa::ToSchema;

use super::past::Judged;
use crate::context::App;
use crate::web::problem::Problem;

/// How many listeners of the event's type a trace looks at.
const SEARCHED: usize = 20_000;
/// And how many that have ended.
const FORMER: usize = 1000;

#[derive(Serialize, ToSchema)]
pub struct Handover {
    pub listener: String,
    pub name: String,
    /// `delivered`, `pending`, `retrying`, `given_up`, `skipped`, `dropped` or `damaged`.
    pub status: &'static str,
    /// What the client said of a failure, or why the event was dropped.
    pub detail: Option<String>,
    /// Whether the listener has ended since.
    pub ended: bool,
}

/// The listener's selector for the event's type, under the filters and `acts_as` that decide the event or have decided it.
pub async fn selector(app: &App, listener: &Listener, (event, then): Judged<'_>) -> Result<Option<Selector>, Problem> {
    let catalog = app.router.catalog();
    let (kind, time) = match catalog.get(&event.name) {
        Ok(present) if event.position > listener.place => (Some(present), Moment::NEVER),
        _ => (then, event.accepted_at),
    };
    let stored = || Selector::new(&listener.workspace, kind?, &listener.interest_in(&event.name)?.arguments).ok();
    Ok(match (stored(), &listener.login) {
        (Some(selector), Some(login)) if selector.covers(event) => {
            Some(app.router.directory().with_rules_at(login, selector, time).await?)
        }
        (selector, _) => selector,
    })
}

/// `None` if the event is not for this listener. `set_aside` are the records of the event's position.
pub async fn at(
    app: &App,
    listener: &Listener,
    (event, then): Judged<'_>,
    set_aside: &[SetAside],
) -> Result<Option<Handover>, Problem> {
    let selector = match event.position > listener.interest_in(&event.name).map_or(Position::MAX, |own| own.since) {
        true => selector(app, listener, (event, then)).await?,
        false => None,
    };
    let is_wanted = selector.is_some_and(|selector| selector.matches(event));
    let failure = listener.failure.as_ref().filter(|(tried, _)| tried.contains(&event.position));
    let (status, failure) = match set_aside.iter().find(|record| record.listener == listener.id) {
        Some(SetAside { is_queued: false, given_up, .. }) => ("given_up", given_up.as_ref()),
        None if !is_wanted => return Ok(None),
        None if listener.pause.has_skipped(event.position) => ("skipped", None),
        _ if event.is_damaged() => ("damaged", None),
        None if event.position <= listener.place => ("delivered", None),
        _ => failure.map_or(("pending", None), |(_, failure)| ("retrying", Some(failure))),
    };
    let detail = failure.map(|failure| failure.reason.clone());
    Ok(Some(Handover { listener: listener.id.clone(), name: listener.name.clone(), status, detail, ended: false }))
}

pub async fn set_aside(app: &App, event: &Event) -> Result<Vec<SetAside>, Problem> {
    Ok(app.router.directory().all(&[tag::position(event.position)]).await?)
}

/// Up to `most`, those in trouble first, and whether that is all of them.
pub async fn all(app: &App, event: &Event, most: usize) -> Result<(Vec<Handover>, bool), Problem> {
    let tags = [tag::workspace(&event.workspace), tag::event_type(&event.name)];
    let mut listeners = app.router.directory().list::<Listener>(&tags, "", SEARCHED).await?;
    let set_aside = set_aside(app, event).await?;
    // One that has given the event up may have other types by now.
    for record in &set_aside {
        let listener = app.router.directory().get::<Listener>(&record.listener).await?;
        listeners.extend(listener.filter(|listener| listener.interest_in(&event.name).is_none()));
    }
    let (mut handovers, then) = (Vec::new(), app.router.type_of(event).await?);
    for listener in &listeners {
        handovers.extend(at(app, listener, (event, then.as_ref()), &set_aside).await?);
    }
    let former = app.router.directory().list::<FormerListener>(&tags, "", FORMER).await?;
    let has_all_former = former.get(FORMER - 1).is_none_or(|oldest| oldest.end < event.position);
    for mut former in former.into_iter().filter(|former| event.position <= former.end) {
        former.set_aside.retain(|record| record.position == event.position);
        handovers.extend(at(app, &former.listener, (event, then.as_ref()), &former.set_aside).await?.map(|handover| {
            match handover.status {
                "pending" | "retrying" => {
                    Handover { status: "dropped", detail: Some(former.reason), ended: true, ..handover }
                }
                _ => Handover { ended: true, ..handover },
            }
        }));
    }
    let is_complete = listeners.len() < SEARCHED && has_all_former && handovers.len() <= most;
    handovers.sort_by_key(|handover| handover.status == "delivered");
    handovers.truncate(most);
    Ok((handovers, is_complete))
}
