//! One filter of an event type: the payload field that it reads, and how it compares.

use std::cmp::Ordering;
use std::ops::Deref;
use std::sync::OnceLock;

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::model::json;
use crate::model::limits::{ARGUMENT_BYTES, READ_VALUES};
use crate::model::shape::Shape;

/// A payload value or an argument, as canonical JSON text.
pub type Term = Box<str>;

const SHORT_LIST: usize = 3;

/// A payload's values at one field, sorted as text.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Terms {
    sorted: Box<[Term]>,
    /// Made once, for all the subscriptions that ask.
    #[serde(skip)]
    summary: OnceLock<Box<Summary>>,
}

/// What makes a long list quick to compare.
#[derive(Clone, Debug)]
struct Summary {
    /// The least and the greatest number.
    extremes: Vec<Term>,
    hashes: FxHashSet<u64>,
}

impl Terms {
    pub fn new(mut terms: Vec<Term>) -> Self {
        // No argument is this long, so such a value equals none and need not be stored twice.
        terms.retain(|term| term.len() <= ARGUMENT_BYTES);
        terms.sort_unstable();
        terms.dedup();
        Self { sorted: terms.into(), summary: OnceLock::new() }
    }

    /// `None` for a list that is short.
    fn summary(&self) -> Option<&Summary> {
        let summarize = || {
            let numbers = || self.iter().filter(|term| term.parse::<f64>().is_ok());
            let order = |a: &&Term, b: &&Term| compare(a, b).unwrap_or(Ordering::Equal);
            let extremes = numbers().min_by(order).into_iter().chain(numbers().max_by(order)).cloned().collect();
            Box::new(Summary { extremes, hashes: self.iter().map(|term| xxh3_64(term.as_bytes())).collect() })
        };
        (self.len() > SHORT_LIST).then(|| &**self.summary.get_or_init(summarize))
    }

    /// Those that decide whether any is within a bound.
    fn extremes(&self) -> &[Term] {
        self.summary().map_or(self, |summary| &summary.extremes)
    }

    /// `given` is sorted.
    fn has_any(&self, given: &[Term]) -> bool {
        let Some(summary) = (self.len() > given.len()).then(|| self.summary()).flatten() else {
            return self.iter().any(|term| given.binary_search(term).is_ok());
        };
        given.iter().any(|term| summary.hashes.contains(&xxh3_64(term.as_bytes())) && self.binary_search(term).is_ok())
    }
}

impl Deref for Terms {
    type Target = [Term];

    fn deref(&self) -> &[Term] {
        &self.sorted
    }
}

impl PartialEq for Terms {
    fn eq(&self, other: &Self) -> bool {
        self.sorted == other.sorted
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Op {
    #[default]
    Equals,
    AnyOf,
    NoneOf,
    Min,
    Max,
    Contains,
    Glob,
}

impl Op {
    /// Whether the events that match can be looked up by the argument's values.
    pub fn is_indexed(self) -> bool {
        matches!(self, Self::Equals | Self::AnyOf)
    }

    /// Whether it reads the payload's texts, and not its stored values.
    pub fn reads_text(self) -> bool {
        matches!(self, Self::Contains | Self::Glob)
    }

    pub fn takes_list(self) -> bool {
        matches!(self, Self::AnyOf | Self::NoneOf)
    }

    /// Compares the payload's values with the argument's, which are sorted.
    pub fn holds(self, found: &Terms, given: &[Term]) -> bool {
        let within = |beyond| {
            let is_within =
                |term: &Term| given.iter().all(|bound| compare(term, bound).is_some_and(|order| order != beyond));
            found.extremes().iter().any(is_within)
        };
        match self {
            Self::Equals | Self::AnyOf => found.has_any(given),
            Self::NoneOf => !found.has_any(given),
            Self::Min => within(Ordering::Less),
            Self::Max => within(Ordering::Greater),
            Self::Contains | Self::Glob => unreachable!("a selector has a pattern for a filter that reads text"),
        }
    }

    pub fn phrase(self) -> &'static str {
        match self {
            Self::Equals => "equals",
            Self::AnyOf => "is any of",
            Self::NoneOf => "is none of",
            Self::Min => "is at least",
            Self::Max => "is at most",
            Self::Contains => "contains",
            Self::Glob => "fits the pattern",
        }
    }
}

/// Integers are compared as integers, since 64-bit ones lose digits as floats.
fn compare(a: &str, b: &str) -> Option<Ordering> {
    match (a.parse::<i128>(), b.parse::<i128>()) {
        (Ok(a), Ok(b)) => Some(a.cmp(&b)),
        _ => a.parse::<f64>().ok()?.partial_cmp(&b.parse().ok()?),
    }
}

/// A filter as the configuration gives it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FilterDefinition {
    pub field: Option<String>,
    pub op: Op,
    /// The schema of one value, also where the argument is a list.
    pub schema: Option<Value>,
    pub description: Option<String>,
    pub required: bool,
}

impl FilterDefinition {
    pub(super) fn pointer(&self, name: &str) -> String {
        self.field.clone().unwrap_or_else(|| json::pointer_step(name))
    }

    /// This filter's entry in `inputSchema`.
    pub(super) fn argument_schema(&self, name: &str) -> Value {
        let is_bound = matches!(self.op, Op::Min | Op::Max);
        let mut schema =
            self.schema.clone().unwrap_or_else(|| json!({ "type": if is_bound { "number" } else { "string" } }));
        if self.op.takes_list() {
            schema = json!({ "type": "array", "items": schema, "minItems": 1 });
        }
        if let Some(schema) = schema.as_object_mut() {
            if let Some(description) = &self.description {
                schema.insert("description".into(), description.as_str().into());
            } else if self.op != Op::Equals {
                let pointer = self.pointer(name);
                let meaning = match self.op {
                    Op::Contains => format!("Only events where {pointer} contains this text, in any case."),
                    Op::Glob => format!(
                        "Only events where {pointer} fits this pattern, with * for any text and ? for one character."
                    ),
                    op => format!("Only events where {pointer} {} this.", op.phrase()),
                };
                schema.entry("description").or_insert(meaning.into());
            }
        }
        schema
    }
}

#[derive(Debug)]
pub struct Filter {
    pub name: String,
    pub field: Field,
    pub op: Op,
}

/// A JSON pointer into the payload, in which the step `*` stands for every item of an array.
#[derive(Debug)]
pub struct Field {
    pub pointer: String,
    steps: Vec<String>,
}

impl Field {
    pub fn new(pointer: String) -> Self {
        Self { steps: json::steps(&pointer).collect(), pointer }
    }

    /// The values at this field, with an array giving its items. `None` where it is missing or null.
    pub fn values(&self, payload: &Value) -> Option<Terms> {
        let mut terms = Vec::new();
        gather(payload, &self.steps, &mut |value| terms.push(json::canonical(value).into())).then(|| Terms::new(terms))
    }

    /// The same, from the text of a payload that has been accepted. `None` too if ingest would now refuse it for its size.
    pub fn values_in(&self, payload: &str) -> Option<Terms> {
        self.values(&self.read(payload)?)
    }

    /// What `copy` makes of each string at this field.
    pub fn texts_in(&self, payload: &str, copy: impl Fn(&str) -> String) -> Vec<String> {
        let mut texts = Vec::new();
        gather(&self.read(payload).unwrap_or_default(), &self.steps, &mut |value| {
            texts.extend(value.as_str().map(&copy))
        });
        texts
    }

    fn read(&self, payload: &str) -> Option<Value> {
        let mut room = READ_VALUES;
        Shape::default().with_pointer(&self.pointer).parse(payload, &mut room).ok()
    }
}

/// Returns whether the field is there.
fn gather(value: &Value, steps: &[String], take: &mut impl FnMut(&Value)) -> bool {
    match (value, steps.split_first()) {
        (Value::Null, _) => return false,
        (Value::Array(items), None) => items.iter().filter(|item| !item.is_null()).for_each(take),
        (_, None) => take(value),
        (Value::Array(items), Some((step, rest))) if step == "*" => {
            for item in items {
                gather(item, rest, take);
            }
        }
        (_, Some((step, rest))) => {
            let inner = value.get(step).or_else(|| value.get(step.parse::<usize>().ok()?));
            return inner.is_some_and(|inner| gather(inner, rest, take));
        }
    }
    true
}
