//! The fields of a payload schema with their types: what a subscriber relies on, and a later schema has to keep.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::json;

/// About the most that an outline takes when stored, which is some 1,000 fields. A schema can refer to itself, and a
/// provider's can have tens of thousands.
const BYTES: usize = 40_000;
const BYTES_PER_FIELD: usize = 20;

/// By JSON pointer, in which `*` stands for an array's items. A field without types can have any.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outline(BTreeMap<String, BTreeSet<String>>);

impl Outline {
    /// It has the shallowest fields, and those of one object either all or not at all.
    pub fn of(root: &Value) -> Self {
        let (mut fields, mut queue) = (BTreeMap::new(), VecDeque::from([(String::new(), root)]));
        let mut room = BYTES;
        while let Some((pointer, schema)) = queue.pop_front() {
            let target = schema["$ref"].as_str().and_then(|reference| root.pointer(reference.strip_prefix('#')?));
            let schema = target.unwrap_or(schema);
            let properties = schema["properties"].as_object().into_iter().flatten();
            let mut inner: Vec<_> =
                properties.map(|(name, inner)| (pointer.clone() + &json::pointer_step(name), inner)).collect();
            inner.extend(schema.get("items").map(|items| (format!("{pointer}/*"), items)));
            if let Some(left) = room.checked_sub(inner.iter().map(|(pointer, _)| pointer.len() + BYTES_PER_FIELD).sum())
            {
                room = left;
                queue.extend(inner);
            }
            let types = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
            fields.insert(pointer, types.iter().filter_map(Value::as_str).map(String::from).collect());
        }
        Self(fields)
    }

    /// Whether `new` gives a field another type, or describes its object without it. To allow null breaks nothing.
    pub fn is_broken_by(&self, new: &Self) -> bool {
        let parent = |pointer: &str| pointer.rsplit_once('/').map(|(parent, _)| parent.to_owned());
        let described: BTreeSet<_> = new.0.keys().filter_map(|pointer| parent(pointer)).collect();
        self.0.iter().any(|(pointer, old)| {
            let was_allowed =
                |kind: &String| kind == "null" || old.contains(kind) || (kind == "integer" && old.contains("number"));
            match new.0.get(pointer) {
                Some(types) => !old.is_empty() && !types.iter().all(was_allowed),
                None => parent(pointer).is_some_and(|parent| described.contains(&parent)),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_that_is_retyped_or_removed_breaks_an_outline_and_additions_do_not() {
        let with =
            |properties| Outline::of(&json!({ "properties": properties, "$defs": { "text": { "type": "string" } } }));
        let list = |item| json!({ "type": "array", "items": { "type": item } });
        let old = with(json!({ "a": { "type": "number" }, "b": list("string") }));
        for (properties, breaks) in [
            (json!({ "a": { "type": ["integer", "null"] }, "b": list("string"), "c": {} }), false),
            (json!({ "a": {}, "b": { "type": "array" } }), false),
            (json!({}), false),
            (json!({ "a": { "$ref": "#/$defs/text" }, "b": list("string") }), true),
            (json!({ "a": { "type": "number" }, "b": list("object") }), true),
            (json!({ "a": { "type": "number" } }), true),
        ] {
            assert_eq!(old.is_broken_by(&with(properties.clone())), breaks, "{properties}");
        }
        let endless = Outline::of(&json!({ "properties": { "a": { "$ref": "#" }, "b": { "$ref": "#" } } }));
        assert!(json!(endless).to_string().len() < BYTES);
    }
}
