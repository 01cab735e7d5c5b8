//! What the router has lately refused or ignored, kept for operators in bounded space.

use std::collections::VecDeque;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::model::json::shorten;
use crate::model::time::Moment;

const PER_TOPIC: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    RefusedIngest,
    FailedSubscribe,
    /// A provider sent a type that the catalog lacks.
    IgnoredType,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notice {
    pub topic: Topic,
    pub workspace: Option<String>,
    pub who: String,
    pub detail: String,
    /// The latest time of the `count` that were alike.
    pub at: Moment,
    pub count: u64,
    pub draft: Option<Draft>,
    pub event: Option<RefusedEvent>,
}

/// What a refused event said of itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RefusedEvent {
    pub id: Option<String>,
    pub name: Option<String>,
    pub workspace: Option<String>,
}

/// The configuration that would offer a type which was ignored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Draft {
    pub name: String,
    /// An `[[events]]` table, as TOML.
    pub block: String,
}

#[derive(Default)]
pub struct Notices([Mutex<VecDeque<Notice>>; 3]);

/// Drops the oldest notice of the workspace that has the most, so that one noisy sender hides nobody else's.
fn make_room(notices: &mut VecDeque<Notice>) {
    let mut counts = FxHashMap::<_, usize>::default();
    notices.iter().for_each(|notice| *counts.entry(&notice.workspace).or_default() += 1);
    let oldest = (0..notices.len()).max_by_key(|index| counts[&notices[*index].workspace]);
    notices.remove(oldest.unwrap_or_default());
}

impl Notices {
    pub(super) fn list(&self) -> Vec<Notice> {
        self.0.iter().flat_map(|notices| notices.lock().clone()).collect()
    }

    pub fn add(&self, topic: Topic, workspace: Option<&str>, who: &str, detail: &str) {
        self.add_with(topic, workspace, (who, None), detail, || None);
    }

    /// `draft` is called only for the first of the notices that are alike.
    pub fn add_with(
        &self,
        topic: Topic,
        workspace: Option<&str>,
        (who, event): (&str, Option<RefusedEvent>),
        detail: &str,
        draft: impl FnOnce() -> Option<Draft>,
    ) {
        tracing::debug!(?topic, workspace, who, detail, "notice");
        let (who, detail) = (shorten(who, 200), shorten(detail, 600));
        let is_alike = |notice: &Notice| {
            notice.detail == detail
                && notice.who == who
                && notice.workspace.as_deref() == workspace
                && notice.event == event
        };
        let is_first = !self.0[topic as usize].lock().iter().any(is_alike);
        let draft = is_first.then(draft).flatten();
        let mut notices = self.0[topic as usize].lock();
        let (count, draft) = match notices.iter().position(is_alike).and_then(|index| notices.remove(index)) {
            Some(notice) => (notice.count + 1, notice.draft),
            None => (1, draft),
        };
        if notices.len() >= PER_TOPIC {
            make_room(&mut notices);
        }
        notices.push_front(Notice {
            topic,
            workspace: workspace.map(Into::into),
            who: who.into(),
            detail: detail.into(),
            at: Moment::now(),
            count,
            draft,
            event,
        });
    }
}
