//! The event types that a router offers.

mod filter;
mod keep;
mod outline;
pub mod own;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jsonschema::Validator;
use serde::Deserialize;
use serde_json::{Map, Value, json};

pub use self::filter::{Field, Filter, FilterDefinition, Op, Term, Terms};
use self::keep::Keep;
pub use self::outline::Outline;
pub use self::own::is_own_type;
pub use self::text::{Pattern, fold};
use crate::model::refusal::Refusal;
use crate::model::shape::Shape;

pub const RECENT_TOOL: &str = "events_recent";
pub const GET_TOOL: &str = "events_get";
pub const TYPES_TOOL: &str = "events_types";
/// The tools of every router, whose names no fetch tool can have.
pub const OWN_TOOLS: [&str; 3] = [RECENT_TOOL, GET_TOOL, TYPES_TOOL];

/// Two fields that a derived event has beside its payload: the positions of its origins, and who has caused them.
pub(crate) const ORIGINS: &str = "origins";
pub(crate) const ACTORS: &str = "actors";

/// An event type as the configuration gives it.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Definition {
    pub name: String,
    pub scope: String,
    pub description: Option<String>,
    pub replay: Option<bool>,
    pub payload_schema: Option<Value>,
    #[serde(default)]
    pub filters: BTreeMap<String, FilterDefinition>,
    pub truncate: Option<Truncate>,
    pub fetch_tool: Option<FetchTool>,
    pub keep: Option<Vec<String>>,
    #[serde(default)]
    pub suggest: Vec<Suggestion>,
    /// The field that says who has caused an event.
    pub actor: Option<String>,
    /// For a derived type: its origin, the arguments that choose among the origin's events, and how those are gathered.
    pub from: Option<String>,
    #[serde(rename = "where")]
    pub condition: Option<Value>,
    pub digest: Option<Digest>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Digest {
    /// Filters of the origin.
    pub by: Vec<String>,
    #[serde(with = "humantime_serde")]
    pub quiet: Duration,
    #[serde(with = "humantime_serde")]
    pub longest: Duration,
    pub most: usize,
}

impl Default for Digest {
    fn default() -> Self {
        Self { by: Vec::new(), quiet: Duration::from_secs(30), longest: Duration::from_secs(300), most: 100 }
    }
}

/// The text to cut when a webhook would be too large, and the flag that then says so.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Truncate {
    pub field: String,
    pub flag: String,
}

/// A tool that returns the whole event whose `field` equals its `argument`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FetchTool {
    pub name: String,
    pub argument: String,
    pub field: String,
}

/// A subscription to propose after a tool call, with filter values taken from its result.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Suggestion {
    pub after_tool: String,
    #[serde(default)]
    pub arguments: BTreeMap<String, String>,
}

/// A fault in a definition: the key that has it, and what to do.
pub type Mistake = (&'static str, String);

/// The sorted pointers of the payload fields that a type indexes.
pub type Layout = Vec<String>;

#[derive(Clone, Debug)]
pub struct EventType {
    pub name: String,
    pub scope: String,
    pub replay: bool,
    pub definition: Definition,
    /// Its entry in `events/list`.
    pub descriptor: Value,
    /// Of what sources send, as agents get it.
    pub outline: Outline,
    /// The filters that clients may give, then one for the field of the fetch tool.
    pub(crate) filters: Arc<[Filter]>,
    pub(crate) fields: Arc<[Field]>,
    pub(crate) actor: Option<Arc<Field>>,
    /// Every layout that stored events of this type can have, the current one included.
    pub(crate) layouts: Vec<Layout>,
    /// The other scopes that this type has had.
    pub(crate) earlier_scopes: Vec<String>,
    /// Counts the outlines that its payloads have had, from 0.
    pub(crate) schema_version: u32,
    /// The versions that the present one has broken.
    pub(crate) broken_versions: Vec<u32>,
    /// What its filters and its schema read of a payload.
    pub(crate) shape: Shape,
    pub(crate) keep: Option<Keep>,
    pub(crate) payload: Option<Arc<Validator>>,
    pub(crate) input: Arc<Validator>,
}

impl EventType {
    pub fn new(definition: Definition) -> Result<Self, Vec<Mistake>> {
        let mut mistakes = check(&definition);
        let properties: Map<_, _> =
            definition.filters.iter().map(|(name, filter)| (name.clone(), filter.argument_schema(name))).collect();
        let mut input_schema = json!({ "type": "object", "properties": properties, "additionalProperties": false });
        let required: Vec<_> =
            definition.filters.iter().filter(|(_, filter)| filter.required).map(|(name, _)| name).collect();
        if !required.is_empty() {
            input_schema["required"] = json!(required);
        }
        let mut compile = |key, schema: &Value| {
            let validator = jsonschema::validator_for(schema);
            validator
                .map(Arc::new)
                .map_err(|error| mistakes.push((key, format!("not a valid JSON Schema: {error}"))))
                .ok()
        };
        let payload = definition.payload_schema.as_ref().and_then(|schema| compile("payload_schema", schema));
        let input = compile("filters", &input_schema);
        let Some(input) = input.filter(|_| mistakes.is_empty()) else { return Err(mistakes) };

        let replay = definition.replay.unwrap_or(true);
        let keep = definition.keep.as_deref().map(Keep::new);
        let mut payload_schema = definition.payload_schema.clone().unwrap_or_else(|| json!({ "type": "object" }));
        if let Some(keep) = &keep {
            payload_schema = keep.schema(&payload_schema);
        }
        let outline = Outline::of(&payload_schema);
        if let Some(rule) = &definition.truncate {
            declare_flag(&mut payload_schema, rule);
        }
        let mut descriptor = json!({
            "name": definition.name,
            "delivery": if replay { &["webhook", "push", "poll"][..] } else { &["webhook", "push"] },
            "inputSchema": input_schema,
            "payloadSchema": payload_schema,
        });
        if let Some(description) = &definition.description {
            descriptor["description"] = description.as_str().into();
        }

        let filter = |(name, filter): (&String, &FilterDefinition)| Filter {
            name: name.clone(),
            field: Field::new(filter.pointer(name)),
            op: filter.op,
        };
        let fetch = |tool: &FetchTool| Filter {
            name: tool.argument.clone(),
            field: Field::new(tool.field.clone()),
            op: Op::AnyOf,
        };
        let filters: Arc<[_]> =
            definition.filters.iter().map(filter).chain(definition.fetch_tool.iter().map(fetch)).collect();
        let is_derived = definition.from.is_some();
        let actor = definition.actor.as_deref().map(|pointer| if is_derived { ACTORS } else { pointer });
        let stored =
            filters.iter().filter(|filter| !filter.op.reads_text()).map(|filter| filter.field.pointer.as_str());
        let mut layout: Layout = stored.chain(actor).chain(is_derived.then_some(ORIGINS)).map(Into::into).collect();
        let actor = actor.map(|pointer| Arc::new(Field::new(pointer.into())));
        layout.sort();
        layout.dedup();
        let in_payload =
            filters.iter().map(|filter| &filter.field.pointer).chain(definition.actor.iter().filter(|_| !is_derived));
        let mut shape = in_payload.fold(Shape::default(), |shape, pointer| shape.with_pointer(pointer));
        // What a derived event is made of has been checked.
        let payload = payload.filter(|_| !is_derived);
        definition.payload_schema.iter().filter(|_| !is_derived).for_each(|schema| shape.add_schema(schema));
        Ok(Self {
            name: definition.name.clone(),
            scope: definition.scope.clone(),
            replay,
            definition,
            descriptor,
            outline,
            filters,
            fields: layout.iter().cloned().map(Field::new).collect(),
            actor,
            layouts: vec![layout],
            earlier_scopes: Vec::new(),
            schema_version: 0,
            broken_versions: Vec::new(),
            shape,
            keep,
            payload,
            input,
        })
    }

    /// Takes every outline that it has had, its own among them.
    pub(crate) fn learn_versions(&mut self, known: &[Outline]) {
        let (own, versions) = (&self.outline, (0..).zip(known));
        self.schema_version = versions.clone().find(|(_, outline)| *outline == own).map_or(0, |(version, _)| version);
        self.broken_versions = versions.filter(|(_, old)| old.is_broken_by(own)).map(|(version, _)| version).collect();
    }

    /// Requires that its payloads still are what somebody expects who began with this version of their schema.
    pub fn require_schema(&self, version: u32) -> Result<(), Refusal> {
        if self.broken_versions.contains(&version) { Err(Refusal::PayloadChanged) } else { Ok(()) }
    }

    /// Whether sources may send it. Rookery alone makes derived types and its own.
    pub fn takes_events(&self) -> bool {
        self.definition.from.is_none() && !is_own_type(&self.name)
    }

    pub fn filters(&self) -> &[Filter] {
        &self.filters[..self.definition.filters.len()]
    }
}

/// A schema that forbids other properties would not allow a payload that was cut.
fn declare_flag(schema: &mut Value, rule: &Truncate) {
    let target = schema["$ref"].as_str().and_then(|reference| reference.strip_prefix('#')).map(String::from);
    for pointer in target.iter().map(String::as_str).chain([""]) {
        let object = schema.pointer_mut(pointer).and_then(Value::as_object_mut);
        let properties = object.and_then(|object| object.entry("properties").or_insert(json!({})).as_object_mut());
        let meaning = format!("True if {} was cut to fit the webhook.", rule.field);
        properties.map(|properties| {
            properties.entry(&rule.flag).or_insert(json!({ "type": "boolean", "description": meaning }))
        });
    }
}

fn check(definition: &Definition) -> Vec<Mistake> {
    let mut mistakes = Vec::new();
    let mut require = |holds: bool, key, message: &str| {
        if !holds {
            mistakes.push((key, message.to_owned()));
        }
    };
    let name = &definition.name;
    let is_plain = !name.contains(|c: char| c.is_control() || c == '"' || c == '\\');
    require(
        is_plain && (1..=200).contains(&name.len()),
        "name",
        "give 1 to 200 bytes without quotes, backslashes or control characters",
    );
    require(
        crate::model::scope::is_scope(&definition.scope),
        "scope",
        "give one word without spaces or quotes, such as \"orders:read\"",
    );
    require(
        definition.payload_schema.as_ref().is_none_or(Value::is_object),
        "payload_schema",
        "give a table, or the path of a JSON Schema file",
    );

    let filters = definition.filters.values();
    let lists = filters.clone().filter_map(|filter| filter.schema.as_ref()).any(|schema| schema["type"] == "array");
    require(!lists, "filters", "`schema` describes one value; for a list of values set op = \"any_of\"");
    let suggested = definition.suggest.iter().flat_map(|suggestion| &suggestion.arguments);
    for (name, _) in suggested.clone() {
        require(
            definition.filters.contains_key(name),
            "suggest",
            &format!("{name:?} is not one of this type's filters"),
        );
    }
    let pointers = (filters.filter_map(|filter| filter.field.as_ref()).map(|field| ("filters", field)))
        .chain(definition.actor.iter().map(|field| ("actor", field)))
        .chain(definition.truncate.iter().map(|rule| ("truncate", &rule.field)))
        .chain(definition.fetch_tool.iter().map(|tool| ("fetch_tool", &tool.field)))
        .chain(definition.keep.iter().flatten().map(|field| ("keep", field)))
        .chain(suggested.map(|(_, field)| ("suggest", field)));
    for (key, pointer) in pointers {
        require(
            pointer.starts_with('/'),
            key,
            &format!("{pointer:?} is not a JSON pointer; start it with \"/\", as in \"/message/id\""),
        );
    }
    mistakes
}

/// The event types, in the order of the configuration, and then Rookery's own.
#[derive(Clone, Debug)]
pub struct Catalog {
    types: Vec<Arc<EventType>>,
    by_name: BTreeMap<String, usize>,
}

impl Default for Catalog {
    fn default() -> Self {
        Self::new(Vec::new())
    }
}

impl Catalog {
    pub fn new(mut types: Vec<EventType>) -> Self {
        types.extend_from_slice(own::types());
        let by_name = types.iter().enumerate().map(|(index, kind)| (kind.name.clone(), index)).collect();
        Self { types: types.into_iter().map(Arc::new).collect(), by_name }
    }

    /// Those of the configuration. Defaults are made of these, so none has Rookery's own.
    pub fn types(&self) -> &[Arc<EventType>] {
        &self.types[..self.types.len() - own::types().len()]
    }

    pub fn all_types(&self) -> &[Arc<EventType>] {
        &self.types
    }

    pub fn get(&self, name: &str) -> Result<&Arc<EventType>, Refusal> {
        self.by_name.get(name).map(|index| &self.types[*index]).ok_or_else(|| Refusal::UnknownEvent(name.into()))
    }

    /// Adds this catalog's scopes to `known`, and learns the earlier ones from it.
    pub(crate) fn share_scopes(&mut self, known: &mut BTreeMap<String, BTreeSet<String>>) {
        for kind in &mut self.types {
            let all = known.entry(kind.name.clone()).or_default();
            all.insert(kind.scope.clone());
            Arc::make_mut(kind).earlier_scopes = all.iter().filter(|scope| **scope != kind.scope).cloned().collect();
        }
    }

    pub(crate) fn types_mut(&mut self) -> impl Iterator<Item = &mut EventType> {
        self.types.iter_mut().map(Arc::make_mut)
    }

    /// Adds this catalog's layouts to `known`, and learns the earlier ones from it.
    pub(crate) fn share_layouts(&mut self, known: &mut BTreeMap<String, Vec<Layout>>) {
        for kind in &mut self.types {
            let all = known.entry(kind.name.clone()).or_default();
            all.extend(kind.layouts.iter().cloned());
            all.sort();
            all.dedup();
            Arc::make_mut(kind).layouts = all.clone();
        }
    }
}
