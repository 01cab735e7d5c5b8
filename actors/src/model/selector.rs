//! Which events somebody asked for. Webhooks, poll, push and tools all match through this.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;

use crate::model::catalog::{Catalog, EventType, Filter, Op, Pattern, Term};
use crate::model::event::Event;
use crate::model::key::Key;
use crate::model::limits::ARGUMENT_BYTES;
use crate::model::refusal::Refusal;
use crate::model::{json, key};

#[derive(Clone, Debug)]
pub struct Selector {
    pub workspace: Box<str>,
    pub kind: Arc<EventType>,
    conditions: Box<[Condition]>,
    rules: Option<Arc<WakeRules>>,
}

/// What a login has set for all that wakes it.
#[derive(Debug)]
struct WakeRules {
    /// The actors whose events are its own.
    own: Vec<Term>,
    per_hour: Option<u32>,
}

#[derive(Clone, Debug)]
struct Condition {
    filter: usize,
    given: Box<[Term]>,
    /// For a filter that reads text.
    pattern: Option<Box<Pattern>>,
}

impl Condition {
    fn new<'a>(filter: usize, values: impl IntoIterator<Item = &'a Value>) -> Self {
        let given: BTreeSet<Term> = values.into_iter().map(|value| json::canonical(value).into()).collect();
        Self { filter, given: given.into_iter().collect(), pattern: None }
    }
}

/// Why an event is not selected.
#[derive(Debug)]
pub enum Miss<'a> {
    Workspace,
    Type,
    Filter(&'a Filter, &'a [Term]),
}

impl Selector {
    /// Checks `arguments` against the type's filters.
    pub fn new(workspace: &str, kind: &Arc<EventType>, arguments: &Value) -> Result<Self, Refusal> {
        Self::checked(workspace, kind, arguments, true)
    }

    /// For `takes_anywhere`. It need not give the filters that clients must.
    pub fn condition(kind: &Arc<EventType>, arguments: &Value) -> Result<Self, Refusal> {
        Self::checked("", kind, arguments, false)
    }

    fn checked(workspace: &str, kind: &Arc<EventType>, arguments: &Value, is_client: bool) -> Result<Self, Refusal> {
        let invalid = |message| Err(Refusal::Invalid(message));
        let Some(members) = arguments.as_object() else {
            return invalid("`arguments` must be an object of filter names and values".into());
        };
        if json::canonical(arguments).len() > ARGUMENT_BYTES {
            return invalid(format!("`arguments` is longer than {ARGUMENT_BYTES} bytes; give fewer or shorter values"));
        }
        let mut conditions = Vec::with_capacity(members.len());
        for (name, argument) in members {
            let Some(index) = kind.filters().iter().position(|filter| filter.name == *name) else {
                let known: Vec<_> = kind.filters().iter().map(|filter| filter.name.as_str()).collect();
                let known =
                    if known.is_empty() { "it has none".into() } else { format!("it has {}", known.join(", ")) };
                return invalid(format!("{} has no filter {}; {known}", kind.name, json::excerpt(name)));
            };
            let op = kind.filters[index].op;
            let values = match argument {
                Value::Array(items) if op.takes_list() => items.as_slice(),
                one => std::slice::from_ref(one),
            };
            if !matches!(op, Op::Min | Op::Max) && values.iter().any(has_lost_digits) {
                return invalid(format!("`arguments.{name}` is an integer beyond 64 bits; filter on it as a string"));
            }
            let pattern = match (op, argument.as_str()) {
                (Op::Contains, Some(text)) => Ok(Some(Pattern::contains(text))),
                (Op::Glob, Some(text)) => Pattern::glob(text).map(Some),
                _ if op.reads_text() => Err("must be one string".into()),
                _ => Ok(None),
            };
            let pattern = pattern.map_err(|fault| Refusal::Invalid(format!("`arguments.{name}` {fault}")))?;
            conditions.push(Condition { pattern: pattern.map(Box::new), ..Condition::new(index, values) });
        }
        let counts = |error: &jsonschema::ValidationError| is_client || !error.instance_path().as_str().is_empty();
        if let Some(error) = kind.input.iter_errors(arguments).find(counts) {
            let complaint = json::shorten(&error.to_string(), 300).into_owned();
            return invalid(format!(
                "arguments{}: {complaint}; see the inputSchema of {} in events/list",
                error.instance_path(),
                kind.name
            ));
        }
        Ok(Self { workspace: workspace.into(), kind: kind.clone(), conditions: conditions.into(), rules: None })
    }

    /// The selector of a stored subscription, if the catalog still allows it.
    pub fn stored(catalog: &Catalog, workspace: &str, name: &str, arguments: &str) -> Option<Self> {
        Self::stored_for(catalog.get(name).ok()?, workspace, arguments)
    }

    pub fn stored_for(kind: &Arc<EventType>, workspace: &str, arguments: &str) -> Option<Self> {
        Self::new(workspace, kind, &serde_json::from_str(arguments).ok()?).ok()
    }

    /// The events in which each named filter has one of its values. The error is a name that the type cannot look up.
    pub fn pinned<'a>(
        workspace: &str,
        kind: &Arc<EventType>,
        pins: &'a BTreeMap<String, Vec<Value>>,
    ) -> Result<Self, &'a str> {
        let condition = |(name, values): (&'a String, &Vec<Value>)| {
            let filter = kind.filters().iter().position(|filter| filter.name == *name && filter.op.is_indexed());
            Ok(Condition::new(filter.ok_or(name.as_str())?, values))
        };
        Ok(Self {
            workspace: workspace.into(),
            kind: kind.clone(),
            conditions: pins.iter().map(condition).collect::<Result<_, &str>>()?,
            rules: None,
        })
    }

    /// Those of these events that the type's fetch tool returns for `argument`, which may spell a number as a string.
    pub fn fetching(&self, argument: &Value) -> Option<Self> {
        self.kind.definition.fetch_tool.as_ref()?;
        let number = argument.as_str().and_then(|text| text.parse::<serde_json::Number>().ok()).map(Value::from);
        let condition = Condition::new(self.kind.filters().len(), number.iter().chain([argument]));
        Some(Self { conditions: self.conditions.iter().cloned().chain([condition]).collect(), ..self.clone() })
    }

    /// Leaves out the events of these actors, and carries a limit on wakes. A name may spell a number.
    pub fn with_rules(self, acts_as: &[String], per_hour: Option<u32>) -> Self {
        let terms = |name: &String| [Some(json::quote(name)), name.parse::<i128>().is_ok().then(|| name.clone())];
        let own: Vec<_> = acts_as.iter().flat_map(terms).flatten().map(Into::into).collect();
        let rules = (!own.is_empty() || per_hour.is_some()).then(|| Arc::new(WakeRules { own, per_hour }));
        Self { rules, ..self }
    }

    /// For reading, which wakes nobody.
    pub fn without_rules(self) -> Self {
        Self { rules: None, ..self }
    }

    pub fn wakes_per_hour(&self) -> Option<u32> {
        self.rules.as_ref()?.per_hour
    }

    /// Whether its login alone has caused the event.
    pub fn is_own(&self, event: &Event) -> bool {
        let Some(rules) = self.rules.as_ref().filter(|rules| !rules.own.is_empty()) else { return false };
        event.actors(&self.kind).is_some_and(|actors| actors.iter().all(|actor| rules.own.contains(actor)))
    }

    pub fn reads_text(&self) -> bool {
        self.conditions.iter().any(|condition| condition.pattern.is_some())
    }

    /// The filters that were given, each with its values.
    pub fn conditions(&self) -> impl Iterator<Item = (&Filter, &[Term])> {
        self.conditions.iter().map(|condition| (&self.kind.filters[condition.filter], &*condition.given))
    }

    /// A test event matches nothing: it goes only to the subscription that it was made for.
    pub fn matches(&self, event: &Event) -> bool {
        !event.is_test && self.covers(event) && !self.is_own(event)
    }

    /// Whether a whole event of any workspace has its type and passes its filters.
    pub fn takes_anywhere(&self, event: &Event) -> bool {
        self.kind.name == event.name && !event.is_test && !event.is_damaged() && self.failed_filter(event).is_none()
    }

    pub fn covers(&self, event: &Event) -> bool {
        self.miss(event).is_none()
    }

    /// A damaged event is missed only for what is still known of it, so that whoever may have lost it is told.
    pub fn miss(&self, event: &Event) -> Option<Miss<'_>> {
        if event.is_damaged() && event.name.is_empty() {
            None
        } else if *self.workspace != event.workspace {
            Some(Miss::Workspace)
        } else if self.kind.name != event.name {
            Some(Miss::Type)
        } else if event.is_damaged() {
            None
        } else {
            self.failed_filter(event)
        }
    }

    pub fn failed_filter(&self, event: &Event) -> Option<Miss<'_>> {
        self.conditions.iter().find_map(|Condition { filter, given, pattern }| {
            let filter = &self.kind.filters[*filter];
            let holds = match pattern {
                Some(pattern) => event.has_text(&filter.field, pattern),
                None => event.values(&filter.field).is_some_and(|found| filter.op.holds(&found, given)),
            };
            (!holds).then_some(Miss::Filter(filter, given))
        })
    }

    /// One or more sets of keys. Every matching event has a key in each set, so any one set finds them all.
    pub fn key_sets(&self) -> Vec<Vec<Key>> {
        let type_key = key::of_type(&self.workspace, &self.kind.name);
        let keys_of = |(filter, given): (&Filter, &[Term])| {
            let pointer = &filter.field.pointer;
            let blind_layouts = self.kind.layouts.iter().filter(|layout| !layout.contains(pointer));
            let layout_keys = blind_layouts.map(|layout| key::of_layout(type_key, layout.iter().map(String::as_str)));
            given.iter().map(|term| key::of_value(type_key, pointer, term)).chain(layout_keys).collect()
        };
        let sets: Vec<_> = self.conditions().filter(|(filter, _)| filter.op.is_indexed()).map(keys_of).collect();
        if sets.is_empty() { vec![vec![type_key]] } else { sets }
    }
}

fn has_lost_digits(value: &Value) -> bool {
    value.is_f64() && value.as_f64().is_some_and(|float| float >= u64::MAX as f64 || float <= i64::MIN as f64)
}
