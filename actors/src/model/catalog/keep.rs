//! `keep`: the part of a payload that agents get, and the schema of that part.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::model::json;

/// A tree of the kept fields. A leaf keeps its whole value.
#[derive(Clone, Debug, Default)]
pub struct Keep {
    is_whole: bool,
    inner: BTreeMap<String, Keep>,
}

impl Keep {
    pub fn new(pointers: &[String]) -> Self {
        let mut root = Self::default();
        for pointer in pointers {
            json::steps(pointer).fold(&mut root, |node, step| node.inner.entry(step).or_default()).is_whole = true;
        }
        root
    }

    /// The kept fields of `text`, in the source's order and spelling.
    pub fn apply(&self, text: &str) -> Option<String> {
        if self.is_whole || text == "null" {
            return Some(text.into());
        }
        let keep = |kept: &mut String, inner: Option<&Self>, key: Option<&str>, value| {
            if let Some(value) = inner.and_then(|inner| inner.apply(value)) {
                json::push(kept, key, &value);
            }
        };
        let mut kept = String::from("{");
        if json::each_member(text, |key, value| keep(&mut kept, self.inner.get(&*key), Some(&key), value)).is_some() {
            return Some(kept + "}");
        }
        let (mut kept, mut index) = (String::from("["), 0);
        json::each_item(text, |item| {
            keep(&mut kept, self.inner.get("*").or_else(|| self.inner.get(&index.to_string())), None, item);
            index += 1;
        })?;
        Some(kept + "]")
    }

    /// The schema of the kept fields, given that of the whole payload.
    pub fn schema(&self, whole: &Value) -> Value {
        let mut schema = self.narrow(whole, whole);
        schema["type"] = "object".into();
        for key in ["$schema", "$defs", "definitions"] {
            if let Some(shared) = whole.get(key) {
                schema[key] = shared.clone();
            }
        }
        schema
    }

    fn narrow(&self, schema: &Value, root: &Value) -> Value {
        if self.is_whole {
            return if schema.is_null() { json!({}) } else { schema.clone() };
        }
        let target = schema["$ref"].as_str().and_then(|reference| root.pointer(reference.strip_prefix('#')?));
        let schema = target.unwrap_or(schema);
        let mut narrow: Map<_, _> = ["type", "description"]
            .into_iter()
            .filter_map(|key| Some((key.into(), schema.get(key)?.clone())))
            .collect();
        if let Some(each) = self.inner.get("*") {
            narrow.insert("items".into(), each.narrow(&schema["items"], root));
        } else {
            let properties =
                self.inner.iter().map(|(key, inner)| (key.clone(), inner.narrow(&schema["properties"][key], root)));
            narrow.insert("properties".into(), Value::Object(properties.collect()));
            let is_kept = |key: &&Value| key.as_str().is_some_and(|key| self.inner.contains_key(key));
            let required: Vec<_> = schema["required"].as_array().into_iter().flatten().filter(is_kept).collect();
            if !required.is_empty() {
                narrow.insert("required".into(), json!(required));
            }
        }
        narrow.into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::catalog::Field;
    use crate::testing::{json_value, seeded};

    #[test]
    fn kept_fields_keep_their_order_and_spelling() {
        let keep = Keep::new(&["/a/n".into(), "/z".into(), "/list/*/name".into(), "/gone/x".into()]);
        let text = r#"{"z": 1.0, "b": 2, "a": {"n": "\u00e9", "m": 1}, "list": [{"name": "x", "id": 1}, {"id": 2}]}"#;
        assert_eq!(keep.apply(text).unwrap(), r#"{"z":1.0,"a":{"n":"\u00e9"},"list":[{"name":"x"},{}]}"#);
    }

    #[test]
    fn the_schema_requires_only_what_is_kept() {
        let whole =
            json!({ "type": "object", "required": ["a", "b"], "properties": { "a": { "type": "string" }, "b": {} } });
        let expected =
            json!({ "type": "object", "required": ["a"], "properties": { "a": { "type": "string" }, "c": {} } });
        assert_eq!(Keep::new(&["/a".into(), "/c".into()]).schema(&whole), expected);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn a_kept_field_has_the_same_values(a in json_value(), pointer in "/a(/[ab*]){0,2}") {
            let whole = json!({ "a": a, "b": 1 });
            let kept: Value = serde_json::from_str(&Keep::new(std::slice::from_ref(&pointer)).apply(&whole.to_string()).unwrap()).unwrap();
            let field = Field::new(pointer);
            prop_assert_eq!(field.values(&kept), field.values(&whole));
            prop_assert!(kept.get("b").is_none());
        }
    }
}
