//! The pages about the router as a whole.

use askama::Template;
use rookery_actors::model::history::Verdict;
use rookery_actors::router::Topic;

use super::charts::Chart;
use super::{HOME, Outcome, State, Visit, escape};
use crate::admin::attention::{self, Concern, Subject, Thing};
use crate::admin::refusals::{self, RefusalFilter, RefusalView};
use crate::admin::sources::{self, SourceFilter, SourceView};
use crate::admin::{Page, Paging, listeners, logins};
use crate::web::problem::Problem;
use crate::web::state;

#[derive(Template)]
#[template(path = "dashboard/overview.html")]
struct Overview<'a> {
    v: &'a Visit<'a>,
    trouble: Option<String>,
    concerns: Vec<Concern>,
    /// Nobody can be woken yet.
    is_new: bool,
    tiles: Vec<(&'static str, String)>,
    span: String,
    charts: Vec<Chart>,
    refusals: Vec<RefusalView>,
}

impl Concern {
    fn noun(&self) -> &'static str {
        let (one, several) = match self.subject {
            Subject::Webhooks => ("webhook", "webhooks"),
            Subject::Listeners => ("listener", "listeners"),
            Subject::Sources => ("source", "sources"),
            Subject::Types => ("type", "types"),
            Subject::Events => ("event", "events"),
        };
        if self.count == 1 { one } else { several }
    }

    /// The list that has them all.
    fn link(&self) -> String {
        match (self.subject, self.state) {
            (Subject::Webhooks, health) => format!("{HOME}/webhooks?health={health}"),
            (Subject::Listeners, health) => format!("{HOME}/listeners?health={health}"),
            (Subject::Sources, health) => format!("{HOME}/sources?health={health}"),
            (Subject::Types | Subject::Events, _) => format!("{HOME}/refusals"),
        }
    }

    fn link_to(&self, thing: &Thing) -> String {
        let id = escape(&thing.id);
        match (self.subject, self.state) {
            (Subject::Webhooks, "held") => format!("{HOME}/webhooks?name={id}"),
            (Subject::Webhooks, _) => format!("{HOME}/webhooks/{id}"),
            (Subject::Listeners, _) => format!("{HOME}/listeners/{id}"),
            (Subject::Sources, _) => format!("{}#{id}", self.link()),
            (Subject::Types | Subject::Events, _) => format!("{HOME}/refusals?search={id}"),
        }
    }
}

pub(super) async fn overview(v: &Visit<'_>) -> Outcome {
    let (app, operator, router) = (v.app, v.operator(), &v.app.router);
    let first = |rows: usize| Paging { limit: rows.try_into().ok(), cursor: None };
    let mut page = Overview {
        v,
        trouble: router.reader().log.health().await.err().map(|error| Problem::from(error).detail),
        concerns: attention::concerns(app, state(v.request), operator.workspace()).await?,
        is_new: logins::list(app, operator, &Default::default(), &first(1)).await?.data.is_empty()
            && listeners::list(app, operator, &Default::default(), &first(1)).await?.data.is_empty(),
        tiles: Vec::new(),
        span: String::new(),
        charts: Vec::new(),
        refusals: refusals::list(app, operator, &RefusalFilter::default(), &first(5)).await?.data,
    };
    // The figures cover all workspaces.
    if operator.workspace().is_none() {
        let (bounds, metrics) = (router.reader().log.bounds().await?, router.metrics());
        let (span, charts) = state::<State>(v.request).samples.charts();
        (page.span, page.charts) = (humantime::format_duration(span).to_string(), charts);
        page.tiles = vec![
            ("Webhooks", metrics.subscriptions.get().to_string()),
            ("Open streams", metrics.streams.get().to_string()),
            ("Events stored", (bounds.head - bounds.trimmed).to_string()),
            ("Delivered since start", metrics.counted(Verdict::Delivered).to_string()),
            ("Backlog", metrics.backlog().to_string()),
            ("Oldest in backlog", format!("{} s", metrics.backlog_age.get())),
        ];
    }
    v.render(&page)
}

#[derive(Template)]
#[template(path = "dashboard/refusals.html")]
struct Refusals<'a> {
    v: &'a Visit<'a>,
    page: Page<RefusalView>,
}

impl RefusalView {
    pub(super) fn title(&self) -> &'static str {
        match self.kind {
            Topic::RefusedIngest => "Ingest refused",
            Topic::FailedSubscribe => "Subscribe failed",
            Topic::IgnoredType => "Type ignored",
        }
    }
}

pub(super) async fn refusals(v: &Visit<'_>) -> Outcome {
    let filter = RefusalFilter { workspace: v.query.given("workspace"), search: v.query.given("search") };
    v.render(&Refusals { v, page: refusals::list(v.app, v.operator(), &filter, &v.paging()).await? })
}

#[derive(Template)]
#[template(path = "dashboard/sources.html")]
struct Sources<'a> {
    v: &'a Visit<'a>,
    page: Page<SourceView>,
}

pub(super) async fn sources(v: &Visit<'_>) -> Outcome {
    let filter = SourceFilter { workspace: v.query.given("workspace"), health: v.query.given("health") };
    v.render(&Sources { v, page: sources::list(v.app, state(v.request), v.operator(), &filter, &v.paging()).await? })
}
