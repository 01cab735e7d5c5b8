//! The pages about the router as a whole.

use std::sync::Arc;

use askama::Template;
use rookery_actors::model::catalog::{Catalog, EventType};
use rookery_actors::model::history::Verdict;
use rookery_actors::router::{Held, Topic};

use super::charts::Chart;
use super::{Outcome, Visit, show};
use crate::admin::recent::RefusalView;
use crate::admin::sources::{self, SourceView};
use crate::admin::{Page, recent};

#[derive(Template)]
#[template(path = "dashboard/overview.html")]
struct Overview<'a> {
    v: &'a Visit<'a>,
    tiles: Vec<(&'static str, String)>,
    span: String,
    charts: Vec<Chart>,
    refusals: Vec<RefusalView>,
    trouble: Option<String>,
    held: Held,
}

pub(super) async fn overview(v: &Visit<'_>) -> Outcome {
    let (router, metrics) = (&v.app.router, v.app.router.metrics());
    let mut refusals = recent::refusals(v.app, v.operator.workspace()).await?;
    refusals.truncate(5);
    let trouble =
        router.reader().log.health().await.err().map(|error| crate::web::problem::Problem::from(error).detail);
    let mut page = Overview {
        v,
        tiles: Vec::new(),
        span: String::new(),
        charts: Vec::new(),
        refusals,
        trouble,
        held: Held::new(),
    };
    // The figures cover all workspaces.
    if v.operator.workspace().is_none() {
        let (bounds, (span, charts)) = (router.reader().log.bounds().await?, v.state.samples.charts());
        (page.span, page.charts) = (humantime::format_duration(span).to_string(), charts);
        // The trouble above tells of a store that is away.
        page.held = router.subscriptions.held().await.unwrap_or_default();
        page.tiles = vec![
            ("Webhooks", metrics.subscriptions.get().to_string()),
            ("Open streams", metrics.streams.get().to_string()),
            ("Events stored", (bounds.head - bounds.trimmed).to_string()),
            ("Delivered since start", metrics.counted(Verdict::Delivered).to_string()),
            ("Backlog", metrics.backlog().to_string()),
            ("Oldest in backlog", format!("{} s", metrics.backlog_age.get())),
        ];
    }
    show(&page)
}

#[derive(Template)]
#[template(path = "dashboard/refusals.html")]
struct Refusals<'a> {
    v: &'a Visit<'a>,
    refusals: Vec<RefusalView>,
}

impl RefusalView {
    fn title(&self) -> &'static str {
        match self.kind {
            Topic::RefusedIngest => "Ingest refused",
            Topic::FailedSubscribe => "Subscribe failed",
            Topic::IgnoredType => "Type ignored",
        }
    }
}

pub(super) async fn refusals(v: &Visit<'_>) -> Outcome {
    show(&Refusals { v, refusals: recent::refusals(v.app, v.operator.workspace()).await? })
}

#[derive(Template)]
#[template(path = "dashboard/sources.html")]
struct Sources<'a> {
    v: &'a Visit<'a>,
    page: Page<SourceView>,
}

pub(super) async fn sources(v: &Visit<'_>, state: &crate::sources::State) -> Outcome {
    show(&Sources { v, page: sources::list(v.app, state, v.operator.workspace(), &v.paging()).await? })
}

#[derive(Template)]
#[template(path = "dashboard/catalog.html")]
struct CatalogPage<'a> {
    v: &'a Visit<'a>,
    catalog: Arc<Catalog>,
}

impl CatalogPage<'_> {
    fn descriptor(&self, kind: &EventType) -> String {
        format!("{:#}", kind.descriptor)
    }
}

pub(super) fn catalog(v: &Visit<'_>) -> Outcome {
    show(&CatalogPage { v, catalog: v.app.router.catalog() })
}
