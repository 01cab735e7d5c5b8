//! Leads from an event to the views and digests that have it, and back.

use std::sync::Arc;

use rookery_actors::model::catalog::EventType;
use rookery_actors::model::derived;
use rookery_actors::model::event::Event;
use rookery_actors::router::derive::Place;
use rookery_actors::store::Order;
use serde::Serialize;
use utoipa::ToSchema;

use super::events::EventView;
use super::explain::failed_filter;
use crate::context::App;
use crate::web::problem::Problem;

/// How many events that share a key are looked at.
const COLLISIONS: usize = 8;

/// What one type that is derived from an event's own has made of it.
#[derive(Serialize, ToSchema)]
pub struct Derived {
    pub name: String,
    /// `made`, `pending` while its digest is open, or `left_out`.
    pub status: &'static str,
    pub event: Option<EventView>,
    /// Why it is left out.
    pub detail: Option<String>,
}

/// Those of its origins that are still stored, oldest first.
pub async fn origins(app: &App, event: &Event) -> Result<Vec<EventView>, Problem> {
    let mut positions: Vec<_> = event.origins().collect();
    positions.sort_unstable();
    let mut origins = Vec::new();
    for position in positions {
        origins.extend(app.router.reader().log.get(position).await?.as_deref().map(EventView::from));
    }
    Ok(origins)
}

pub async fn derived(app: &App, event: &Event) -> Result<Vec<Derived>, Problem> {
    let catalog = app.router.catalog();
    let Ok(origin) = catalog.get(&event.name) else { return Ok(Vec::new()) };
    let mut all = Vec::new();
    for kind in catalog.types().iter().filter(|kind| kind.definition.from.as_ref() == Some(&event.name)) {
        // Read first, since the place moves only after the event is stored.
        let place = app.router.directory().get::<Place>(&kind.name).await?;
        let made = made_of(app, kind, event).await?;
        let condition = derived::condition(&kind.definition, origin).ok();
        let miss = condition.and_then(|condition| failed_filter(&condition, event));
        let (status, detail) = match (&made, miss, place) {
            (Some(_), ..) => ("made", None),
            (_, Some(miss), _) => ("left_out", Some(format!("In its `where`, the {miss}"))),
            _ if event.is_test || event.is_damaged() => ("left_out", Some("It takes no test or damaged event.".into())),
            (.., Some(place)) if event.position <= place.floor => {
                ("left_out", Some("The type was added, or got its present `where`, after the event.".into()))
            }
            _ => ("pending", None),
        };
        all.push(Derived { name: kind.name.clone(), status, event: made.as_deref().map(Into::into), detail });
    }
    Ok(all)
}

async fn made_of(app: &App, kind: &EventType, event: &Event) -> Result<Option<Arc<Event>>, Problem> {
    let log = &app.router.reader().log;
    let later = event.position + 1..=log.bounds().await?.head;
    for position in log.search(&[event.key_in(kind)], later, Order::OldestFirst, COLLISIONS).await? {
        let has_it =
            |found: &Arc<Event>| found.name == kind.name && found.origins().any(|origin| origin == event.position);
        if let Some(found) = log.get(position).await?.filter(has_it) {
            return Ok(Some(found));
        }
    }
    Ok(None)
}
