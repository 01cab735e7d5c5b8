//! The pages of listeners.

use askama::Template;

use super::{Outcome, Visit, done, show as render};
use crate::admin::actions::Redelivery;
use crate::admin::listeners::{ListenerDetails, ListenerFilter, ListenerView, TypeView};
use crate::admin::{Page, listeners, pauses};
use crate::web::problem::Problem;

fn filters(interest: &TypeView) -> Vec<String> {
    interest.arguments.as_object().into_iter().flatten().map(|(name, value)| format!("{name} = {value}")).collect()
}

#[derive(Template)]
#[template(path = "dashboard/listeners.html")]
struct List<'a> {
    v: &'a Visit<'a>,
    page: Page<ListenerView>,
}

pub(super) async fn list(v: &Visit<'_>) -> Outcome {
    let [workspace, login, name] = ["workspace", "login", "name"].map(|key| v.query.given(key));
    let filter = ListenerFilter { workspace, login, name };
    render(&List { v, page: listeners::list(v.app, &v.operator, &filter, &v.paging()).await? })
}

#[derive(Template)]
#[template(path = "dashboard/listener.html")]
struct One<'a> {
    v: &'a Visit<'a>,
    details: ListenerDetails,
}

pub(super) async fn show(v: &Visit<'_>, id: &str) -> Outcome {
    render(&One { v, details: listeners::one(v.app, &v.operator, id).await? })
}

pub(super) async fn act(v: &Visit<'_>, id: &str, action: &str) -> Outcome {
    match action {
        "delete" => listeners::remove(v.app, &v.operator, id).await.and_then(|()| done("listeners", action, 1)),
        "pause" | "resume" | "skip" => {
            pauses::listener(v.app, &v.operator, id, super::switch(action)).await?;
            done(&format!("listeners/{}", super::escape(id)), action, 1)
        }
        "redeliver" => {
            let what = Redelivery { event_id: v.form.given("eventId"), since: v.form.given("since") };
            let queued = listeners::send_again(v.app, &v.operator, id, what).await?;
            done(&format!("listeners/{}", super::escape(id)), action, queued.count)
        }
        _ => Err(Problem::not_found("A listener has no such action.")),
    }
}
