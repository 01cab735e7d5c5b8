//! The pages of listeners.

use askama::Template;

use super::{Done, Outcome, Visit, forms};
use crate::admin::listeners::{ListenerDetails, ListenerFilter, ListenerView};
use crate::admin::{Page, listeners, pauses};
use crate::web::problem::Problem;

#[derive(Template)]
#[template(path = "dashboard/listeners.html")]
struct List<'a> {
    v: &'a Visit<'a>,
    page: Page<ListenerView>,
}

pub(super) async fn list(v: &Visit<'_>) -> Outcome {
    let [workspace, login, name, health] = ["workspace", "login", "name", "health"].map(|key| v.query.given(key));
    let filter = ListenerFilter { workspace, login, name, health };
    v.render(&List { v, page: listeners::list(v.app, v.operator(), &filter, &v.paging()).await? })
}

#[derive(Template)]
#[template(path = "dashboard/listener.html")]
struct One<'a> {
    v: &'a Visit<'a>,
    details: ListenerDetails,
}

impl One<'_> {
    fn is_busy(&self) -> bool {
        let listener = &self.details.listener;
        listener.waiting > 0 && matches!(listener.status, "listening" | "retrying")
    }
}

pub(super) async fn show(v: &Visit<'_>, id: &str) -> Outcome {
    v.render(&One { v, details: listeners::one(v.app, v.operator(), id).await? })
}

pub(super) async fn act(v: &Visit<'_>, id: &str, action: &str) -> Result<Done, Problem> {
    let (app, operator) = (v.app, v.operator());
    match action {
        "delete" => listeners::remove(app, operator, id).await.map(|()| Done::removal(v, action, id)),
        "pause" | "resume" | "skip" => {
            let switch = forms::switch(action, &listeners::find(app, operator, id).await?.pause)?;
            pauses::listener(app, operator, id, switch).await.map(|_| Done::new(action, 1))
        }
        "redeliver" => {
            Ok(Done::new(action, listeners::send_again(app, operator, id, forms::redelivery(v)).await?.count))
        }
        _ => Err(Problem::not_found("A listener has no such action.")),
    }
}
