//! How a provider's request is read: which parts of it are events, their type, id and payload, and the answer.

use std::collections::BTreeMap;

use actix_web::http::StatusCode;
use actix_web::http::header::HeaderValue;
use rookery_actors::model::json;
use serde::Deserialize;
use serde_json::Value;

use super::place::{Names, Place, Places};
use crate::config::check_tenant;
use crate::config::load::Mistakes;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    pub each: Each,
    pub when: Conditions,
    pub unless: Conditions,
    /// What the rule takes is answered, and makes no event.
    pub skip: bool,
    pub answer: Option<Answer>,
    pub echo: Option<Echo>,

    pub workspace: Option<String>,
    pub workspace_field: Places,
    pub prefix: String,
    #[serde(rename = "type", deserialize_with = "Places::texts")]
    pub kind: Places,
    #[serde(deserialize_with = "Places::headers")]
    pub type_header: Places,
    pub type_field: Places,
    pub action_field: Places,
    #[serde(deserialize_with = "Places::headers")]
    pub id_header: Places,
    pub id_field: Places,
    pub time_field: Places,
    pub data_field: Places,
    pub map: Map,
    pub only_mapped: bool,
}

/// The steps to the items of a request. With none, the whole body is the one item.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Each(pub Vec<String>);

impl TryFrom<String> for Each {
    type Error = &'static str;

    fn try_from(pointer: String) -> Result<Self, Self::Error> {
        if pointer.is_empty() || pointer.starts_with('/') {
            Ok(Self(json::steps(&pointer).collect()))
        } else {
            Err("give a JSON pointer with * for every item, such as \"/events/*\"")
        }
    }
}

/// Places, each with the texts of which it must have one. With no texts, it only has to be there.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "BTreeMap<String, Value>")]
pub struct Conditions(pub Vec<(Place, Vec<String>)>);

impl TryFrom<BTreeMap<String, Value>> for Conditions {
    type Error = String;

    fn try_from(table: BTreeMap<String, Value>) -> Result<Self, String> {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let condition = |(place, wanted): (String, Value)| {
            let texts = match &wanted {
                value if value.is_object() || value.as_array().is_some_and(Vec::is_empty) => {
                    return Err(format!("give {place:?} a value, a list of values, or \"*\" for any"));
                }
                Value::Array(values) => values.iter().map(text).collect(),
                any if any == "*" => Vec::new(),
                value => vec![text(value)],
            };
            Ok((place.parse()?, texts))
        };
        table.into_iter().map(condition).collect::<Result<_, _>>().map(Self)
    }
}

/// Members of the payload, and where their values come from.
pub type Map = BTreeMap<String, Mapped>;

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Value")]
pub enum Mapped {
    Value(Places),
    Object(Map),
}

impl TryFrom<Value> for Mapped {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        if value.is_object() {
            return Map::deserialize(value).map(Self::Object).map_err(|error| error.to_string());
        }
        Names::deserialize(value).map_err(|error| error.to_string())?.try_into().map(Self::Value)
    }
}

/// The answer that a provider wants in place of Rookery's own.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Answer {
    pub status: u16,
    pub content_type: String,
    pub body: String,
}

impl Default for Answer {
    fn default() -> Self {
        Self { status: 200, content_type: "application/json".into(), body: String::new() }
    }
}

/// A provider's check of the address, answered with a value from its request.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Echo {
    #[serde(rename = "type")]
    pub kind: String,
    pub field: Places,
}

impl Rule {
    /// The keys that give the type, in the order in which they count.
    pub fn type_places(&self) -> [&Places; 3] {
        [&self.kind, &self.type_header, &self.type_field]
    }

    pub(super) fn check(&self, at: &impl Fn(&str) -> String, mistakes: &mut Mistakes) {
        mistakes.require(
            self.skip || self.type_places().iter().any(|places| !places.is_empty()),
            &at("type_field"),
            "say where the event's type is, with type_header or type_field, or give it as type",
        );
        mistakes.require(
            self.workspace.is_none() || self.workspace_field.is_empty(),
            &at("workspace_field"),
            "give workspace or workspace_field, not both",
        );
        if let Some(workspace) = &self.workspace {
            mistakes.check(&at("workspace"), check_tenant("workspace", workspace));
        }
        if let Some(answer) = &self.answer {
            let is_success = StatusCode::from_u16(answer.status).is_ok_and(|status| status.is_success());
            mistakes.require(is_success, &at("answer"), "give a status from 200 to 299");
            let is_header = HeaderValue::from_str(&answer.content_type).is_ok();
            mistakes.require(is_header, &at("answer"), "give a content_type such as \"text/xml\"");
        }
        let is_pointer = |place: &Place| matches!(place, Place::Field(_));
        mistakes.require(
            self.data_field.all.iter().all(is_pointer),
            &at("data_field"),
            "give a JSON pointer to an object",
        );
        mistakes.require(!self.only_mapped || !self.map.is_empty(), &at("only_mapped"), "this needs a map");

        let of = |places: &Places| places.all.iter().map(Place::height).max().unwrap_or(0);
        let in_conditions = |all: &Conditions| all.0.iter().map(|(place, _)| place.height()).max().unwrap_or(0);
        let heights = [
            ("when", in_conditions(&self.when)),
            ("unless", in_conditions(&self.unless)),
            ("type", of(&self.kind)),
            ("type_field", of(&self.type_field)),
            ("action_field", of(&self.action_field)),
            ("id_field", of(&self.id_field)),
            ("time_field", of(&self.time_field)),
            ("data_field", of(&self.data_field)),
            ("workspace_field", of(&self.workspace_field)),
            ("map", leaves(&self.map).into_iter().map(of).max().unwrap_or(0)),
        ];
        for (key, height) in heights {
            mistakes.require(height <= self.each.0.len(), &at(key), "`..` leads out of the body; see `each`");
        }
    }
}

fn leaves(map: &Map) -> Vec<&Places> {
    let lists = map.values().map(|mapped| match mapped {
        Mapped::Value(places) => vec![places],
        Mapped::Object(inner) => leaves(inner),
    });
    lists.flatten().collect()
}
