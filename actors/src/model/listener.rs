//! Listeners: named places in the log, from which a client takes events in order and says what became of them.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use wildmatch::WildMatch;

use crate::model::budget::Budget;
use crate::model::catalog::{Catalog, EventType};
use crate::model::cursor::Position;
use crate::model::event::Event;
use crate::model::json::excerpt;
use crate::model::login::Login;
use crate::model::refusal::Refusal;
use crate::model::selector::Selector;
use crate::model::subscription::Pause;
use crate::model::time::Moment;

pub const ID_PREFIX: &str = "lsn_";
/// Each read of a listener searches the log once for each of its types.
const MOST_TYPES: usize = 200;
/// As long as a type's name can be.
const PATTERN_BYTES: usize = 200;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listener {
    pub id: String,
    pub name: String,
    pub workspace: String,
    /// `None` for one that an operator's key has made.
    pub login: Option<String>,
    pub interests: Vec<Interest>,
    /// Whether it is only for one run of its client. Operators see such a one as a stream.
    pub is_temporary: bool,
    /// Its place when it was made, or its interests last changed.
    pub changed_at: Position,
    /// Every event up to here is handed over or set aside.
    pub place: Position,
    pub created_at: Moment,
    pub used_at: Moment,
    /// Of the events that its client is still trying.
    pub failure: Option<(RangeInclusive<Position>, Failure)>,
    pub pause: Pause,
    /// Each event that its place passes spends of it.
    pub budget: Budget,
}

/// A type, with arguments for its filters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interest {
    pub name: String,
    pub arguments: Value,
    /// Events of this type are taken only after this, so that a type without replay has no past.
    pub start: Position,
    /// These arguments have counted for the events after this.
    pub since: Position,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub at: Moment,
    /// In the client's words.
    pub reason: String,
}

/// A listener that has ended, kept for the traces of its events.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FormerListener {
    /// Sorts the newest first.
    pub key: String,
    pub listener: Listener,
    pub set_aside: Vec<SetAside>,
    /// The head of the log when it ended.
    pub end: Position,
    pub at: Moment,
    pub reason: String,
}

/// An event behind a listener's place that was given up, or is to be handed over again, or both.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SetAside {
    pub id: String,
    pub listener: String,
    pub position: Position,
    pub given_up: Option<Failure>,
    pub is_queued: bool,
}

/// What a client says of events that it has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Delivered,
    /// It will try again.
    Failed,
    GivenUp,
}

impl Listener {
    pub fn id_of(owner: &Login, name: &str) -> String {
        format!("{ID_PREFIX}{}", hex::encode(&Sha256::digest(json!([owner.id, name]).to_string())[..16]))
    }

    /// One selector for each interest, if `owner` may still read them all. So no event is passed over for want of access.
    pub fn selectors(&self, catalog: &Catalog, owner: &Login) -> Result<Vec<Selector>, Refusal> {
        self.interests.iter().map(|interest| owner.select(catalog.get(&interest.name)?, &interest.arguments)).collect()
    }

    pub fn interest_in(&self, name: &str) -> Option<&Interest> {
        self.interests.iter().find(|interest| interest.name == name)
    }

    /// Whether the event is from before it listened for that type.
    pub fn is_too_late_for(&self, event: &Event) -> bool {
        self.interest_in(&event.name).is_some_and(|interest| event.position <= interest.start)
    }

    /// With other interests and the same place. `head` is the log's.
    pub fn with_interests(mut self, mut interests: Vec<Interest>, catalog: &Catalog, head: Position) -> Self {
        for new in &mut interests {
            let old = self.interest_in(&new.name);
            let has_replay = catalog.get(&new.name).is_ok_and(|kind| kind.replay);
            new.start = old.map_or(if has_replay { self.place } else { head }, |old| old.start);
            new.since = match old {
                Some(old) if old.arguments == new.arguments => old.since,
                _ => new.start.max(self.place),
            };
        }
        if interests != self.interests {
            self.interests = interests;
            self.changed_at = self.place;
            self.failure = None;
        }
        self
    }

    /// Where its login has a budget: how many events may come now, and from when one may if that is none.
    pub fn wakes_left(&self, selectors: &[Selector], now: Moment) -> Option<(u64, Moment)> {
        let per_hour = selectors.first()?.wakes_per_hour()?;
        Some((self.budget.left(per_hour, now), self.budget.next_at(per_hour)))
    }

    /// The id of its login, or of the one that stands for its workspace's operators.
    pub fn owner_id(&self) -> String {
        self.login.clone().unwrap_or_else(|| operators_id(&self.workspace))
    }
}

impl SetAside {
    pub fn new(listener: &str, position: Position) -> Self {
        let id = format!("{listener}:{position:016x}");
        Self { id, listener: listener.into(), position, given_up: None, is_queued: false }
    }
}

fn operators_id(workspace: &str) -> String {
    format!("operators:{workspace}")
}

/// Stands for the operators of a workspace, who may read every type there.
pub fn operators(workspace: &str, catalog: &Catalog) -> Login {
    let scopes = catalog.all_types().iter().map(|kind| kind.scope.clone()).collect();
    Login { id: operators_id(workspace), workspace: workspace.into(), scopes, ..Login::default() }
}

/// The id of `owner`, unless it stands for operators.
pub fn login_id(owner: &Login) -> Option<String> {
    (owner.id != operators_id(&owner.workspace)).then(|| owner.id.clone())
}

impl Interest {
    /// Takes names and patterns. A pattern stands for the types that `owner` may read and that have the given filters.
    pub fn resolve(
        catalog: &Catalog,
        owner: &Login,
        types: &[String],
        arguments: &Value,
    ) -> Result<Vec<Self>, Refusal> {
        if types.is_empty() || types.len() > MOST_TYPES {
            return Err(Refusal::Invalid(format!("Give 1 to {MOST_TYPES} event types.")));
        }
        let mut interests = Vec::new();
        for name in types {
            for kind in types_named(catalog, owner, name, arguments)? {
                let arguments = with_lists(kind, arguments);
                owner.select(kind, &arguments)?;
                interests.push(Self { name: kind.name.clone(), arguments, start: 0, since: 0 });
            }
        }
        interests.sort_by(|a, b| a.name.cmp(&b.name));
        interests.dedup();
        if interests.len() > MOST_TYPES {
            return Err(Refusal::Invalid(format!(
                "That is more than {MOST_TYPES} event types; use several listeners."
            )));
        }
        Ok(interests)
    }
}

/// Whether a type's name is this, or fits this pattern.
pub fn stands_for(pattern: &str, name: &str) -> bool {
    pattern.len() <= PATTERN_BYTES && WildMatch::new(pattern).matches(name)
}

fn types_named<'a>(
    catalog: &'a Catalog,
    owner: &Login,
    name: &str,
    arguments: &Value,
) -> Result<Vec<&'a Arc<EventType>>, Refusal> {
    if let Ok(kind) = catalog.get(name) {
        return Ok(vec![kind]);
    }
    let offered = if name.starts_with("rookery.") { catalog.all_types() } else { catalog.types() };
    let readable: Vec<_> = offered.iter().filter(|kind| owner.view(kind).is_ok()).collect();
    let matching: Vec<_> = readable.iter().copied().filter(|kind| stands_for(name, &kind.name)).collect();
    let Some(first) = matching.first() else {
        let names: Vec<_> = readable.iter().map(|kind| kind.name.as_str()).collect();
        let names = if names.is_empty() { "none that this login may read".into() } else { names.join(", ") };
        return Err(Refusal::Invalid(format!("There is no event type {}; the catalog has {names}.", excerpt(name))));
    };
    let filters: Vec<_> = arguments.as_object().into_iter().flat_map(|arguments| arguments.keys()).collect();
    let has_filters = |kind: &&Arc<EventType>| filters.iter().all(|name| kind.definition.filters.contains_key(*name));
    let fitting: Vec<_> = matching.iter().copied().filter(has_filters).collect();
    // Where none fits, the first one's refusal names the filter.
    Ok(if fitting.is_empty() { vec![first] } else { fitting })
}

/// One value for a filter that takes a list counts as a list of one.
fn with_lists(kind: &EventType, arguments: &Value) -> Value {
    let mut arguments = arguments.clone();
    for filter in kind.filters().iter().filter(|filter| filter.op.takes_list()) {
        if let Some(value) = arguments.get_mut(&filter.name).filter(|value| !value.is_array()) {
            *value = json!([value.take()]);
        }
    }
    arguments
}
