//! The event types, and sending an event of one.

use std::sync::Arc;

use askama::Template;
use rookery_actors::model::catalog::{Catalog, EventType};
use rookery_actors::model::event::{Event, Submission};
use rookery_actors::model::selector::Selector;

use super::payload::{self, Compose};
use super::{Done, Outcome, Visit};
use crate::admin::events::EventView;
use crate::admin::sample;
use crate::config::check_tenant;
use crate::context::App;
use crate::web::problem::Problem;

#[derive(Template)]
#[template(path = "dashboard/catalog.html")]
struct List<'a> {
    v: &'a Visit<'a>,
    catalog: Arc<Catalog>,
}

impl List<'_> {
    fn descriptor(&self, kind: &EventType) -> String {
        format!("{:#}", kind.descriptor)
    }

    fn groups(&self) -> [(&'static str, Vec<&Arc<EventType>>); 3] {
        let (sent, derived) = self.catalog.types().iter().partition(|kind| kind.takes_events());
        let own = self.catalog.all_types()[self.catalog.types().len()..].iter().collect();
        [("From sources", sent), ("Views and digests", derived), ("Rookery's own", own)]
    }
}

pub(super) fn list(v: &Visit<'_>) -> Outcome {
    v.render(&List { v, catalog: v.app.router.catalog() })
}

fn sendable(app: &App, name: &str) -> Result<Arc<EventType>, Problem> {
    let kind = app.router.catalog().get(name).ok().filter(|kind| kind.takes_events()).cloned();
    kind.ok_or_else(|| Problem::not_found("The catalog has no such type that events can be sent to."))
}

pub(super) async fn compose(v: &Visit<'_>, name: &str) -> Outcome {
    let kind = sendable(v.app, name)?;
    let every_event = Selector::pinned(v.operator().place(None)?, &kind, &Default::default()).ok();
    let sample = sample::payload(v.app, &every_event.expect("there is no pin to lack")).await?;
    v.render(&Compose { v, name, webhook: None, payload: payload::editable(sample) })
}

pub(super) async fn send(v: &Visit<'_>, name: &str) -> Result<Done, Problem> {
    let (kind, data, workspace) = (sendable(v.app, name)?, payload::typed(v)?, v.form.given("workspace"));
    let workspace = v.operator().place(workspace.as_deref())?;
    check_tenant("workspace", workspace).map_err(Problem::unprocessable)?;
    let event = Event::new(&kind, Submission { workspace, id: None, timestamp: None, data: data.get() });
    let event = event.map_err(|error| Problem::unprocessable(format!("Nothing was sent, because {error}.")))?;
    let mut view = EventView::from(&event);
    view.event_id = v.app.router.publish(vec![event]).await?.into_iter().map(|(id, _)| id.to_string()).collect();
    Ok(Done::new("send", 1).leading_to(v.event_link(&view)))
}
