//! Parses only those parts of a JSON text that something is going to read, since a parsed value can take
//! 85 times the memory of its text. The rest is checked just as strictly, and dropped.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::model::json::{self, Key};

/// Keywords of a JSON Schema that look at nothing inside an object or an array.
const SHALLOW_KEYWORDS: [&str; 21] = [
    "$schema",
    "$id",
    "$comment",
    "$defs",
    "definitions",
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "type",
    "format",
    "pattern",
    "minLength",
    "maxLength",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
];

/// What is read of a value. By default that is a scalar, or only that it is an object or an array.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    is_whole: bool,
    members: BTreeMap<String, Shape>,
    items: Option<Box<Shape>>,
}

#[derive(Debug, thiserror::Error)]
pub enum Unread {
    #[error(transparent)]
    Json(serde_json::Error),
    #[error("too many values")]
    TooMany,
}

impl Shape {
    pub fn whole() -> Self {
        Self { is_whole: true, ..Self::default() }
    }

    /// Adds all that is at a JSON pointer, in which the step `*` stands for every item of an array.
    pub fn with_pointer(mut self, pointer: &str) -> Self {
        self.add_steps(&json::steps(pointer).collect::<Vec<_>>());
        self
    }

    fn add_steps(&mut self, steps: &[String]) {
        let Some((step, rest)) = steps.split_first() else {
            self.is_whole = true;
            return;
        };
        self.members.entry(step.clone()).or_default().add_steps(rest);
        if step == "*" || step.parse::<usize>().is_ok() {
            self.items.get_or_insert_default().add_steps(rest);
        }
    }

    /// Adds what a JSON Schema looks at. Under a keyword that is not known to look at less, that is everything.
    pub fn add_schema(&mut self, schema: &Value) {
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            match (keyword.as_str(), value) {
                ("properties", Value::Object(properties)) => {
                    for (name, inner) in properties {
                        self.members.entry(name.clone()).or_default().add_schema(inner);
                    }
                }
                ("required", Value::Array(names)) => {
                    names
                        .iter()
                        .filter_map(Value::as_str)
                        .for_each(|name| _ = self.members.entry(name.into()).or_default());
                }
                ("items", Value::Object(_)) => self.items.get_or_insert_default().add_schema(value),
                ("additionalProperties", Value::Bool(true)) => {}
                _ => self.is_whole |= !SHALLOW_KEYWORDS.contains(&keyword.as_str()),
            }
        }
    }

    /// Each value that is kept takes one of `room`.
    pub fn parse(&self, text: &str, room: &mut usize) -> Result<Value, Unread> {
        let (left, mut json) = (Cell::new(Some(*room)), serde_json::Deserializer::from_str(text));
        let parsed = Reading { shape: Some(self), room: &left }.deserialize(&mut json);
        let parsed = parsed.and_then(|value| json.end().map(|()| value));
        *room = left.get().ok_or(Unread::TooMany)?;
        parsed.map_err(Unread::Json)
    }
}

/// Without a shape, the value is dropped.
#[derive(Clone, Copy)]
struct Reading<'a> {
    shape: Option<&'a Shape>,
    /// `None` once it has run out.
    room: &'a Cell<Option<usize>>,
}

impl<'a> Reading<'a> {
    fn inner(self, choose: impl FnOnce(&'a Shape) -> Option<&'a Shape>) -> Self {
        Self { shape: self.shape.and_then(|shape| if shape.is_whole { Some(shape) } else { choose(shape) }), ..self }
    }
}

impl<'de> DeserializeSeed<'de> for Reading<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        if self.shape.is_some() {
            self.room.set(self.room.get().and_then(|room| room.checked_sub(1)));
            self.room.get().ok_or_else(|| de::Error::custom(Unread::TooMany))?;
        }
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reading<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(self.shape.map_or(Value::Null, |_| text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let (inner, mut kept) = (self.inner(|shape| shape.items.as_deref()), Vec::new());
        while let Some(item) = items.next_element_seed(inner)? {
            kept.extend(inner.shape.map(|_| item));
        }
        Ok(kept.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        let mut kept = Map::new();
        while let Some(Key(key)) = members.next_key()? {
            let inner = self.inner(|shape| shape.members.get(&*key));
            let value = members.next_value_seed(inner)?;
            if inner.shape.is_some() {
                kept.insert(key.into(), value);
            }
        }
        Ok(kept.into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use serde_json::json;

    use super::*;
    use crate::model::catalog::Field;
    use crate::testing::{json_value, seeded};

    fn schema() -> impl Strategy<Value = Value> {
        let leaves = [
            json!({}),
            json!(false),
            json!({ "type": ["string", "object"] }),
            json!({ "required": ["b"] }),
            json!({ "minItems": 2 }),
            json!({ "const": { "a": 1 } }),
            json!({ "additionalProperties": false }),
        ];
        select(leaves.to_vec()).prop_recursive(3, 8, 2, |inner| {
            prop_oneof![
                inner.clone().prop_map(|inner| json!({ "properties": { "a": inner } })),
                inner.clone().prop_map(|inner| json!({ "items": inner })),
                inner.prop_map(|inner| json!({ "not": inner })),
            ]
        })
    }

    #[test]
    fn only_what_is_kept_takes_room_and_the_rest_is_still_checked() {
        let shape = Shape::default().with_pointer("/a");
        let parse = |text, mut room| shape.parse(text, &mut room).map_err(|error| error.to_string());
        assert_eq!(parse(r#"{"a":[1],"b":[1,2,3]}"#, 3), Ok(json!({ "a": [1] })));
        assert_eq!(parse(r#"{"a":[1,2]}"#, 3), Err("too many values".into()));
        for text in [r#"{"b":"\ud800"}"#, r#"{"b":1e999}"#, r#"{"b":1} 2"#] {
            assert!(parse(text, 9).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(seeded(2048))]

        #[test]
        fn filters_and_schemas_see_what_they_would_see_in_the_whole(
            whole in json_value(),
            pointer in "(/[ab1*]){1,3}",
            schema in schema(),
        ) {
            let mut shape = Shape::default().with_pointer(&pointer);
            shape.add_schema(&schema);
            let part = shape.parse(&whole.to_string(), &mut 1000).unwrap();
            let field = Field::new(pointer);
            prop_assert_eq!(field.values(&part), field.values(&whole));
            prop_assert_eq!(jsonschema::is_valid(&schema, &part), jsonschema::is_valid(&schema, &whole));
        }
    }
}
