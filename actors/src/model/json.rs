//! Canonical JSON, and ways into JSON text that leave its spelling alone.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

/// One text for each JSON value: sorted keys, no spaces, and `1.0` written as `1`.
pub fn canonical(value: &Value) -> String {
    match value {
        Value::Number(number) => match number.as_f64() {
            Some(float) if number.is_f64() && float.fract() == 0.0 && float.abs() < 1e19 => (float as i128).to_string(),
            _ => number.to_string(),
        },
        Value::Array(items) => format!("[{}]", items.iter().map(canonical).collect::<Vec<_>>().join(",")),
        Value::Object(members) => {
            let mut members: Vec<_> = members.iter().collect();
            members.sort_by_key(|(key, _)| *key);
            let members = members.iter().map(|(key, value)| format!("{}:{}", quote(key), canonical(value)));
            format!("{{{}}}", members.collect::<Vec<_>>().join(","))
        }
        Value::String(text) => quote(text),
        other => other.to_string(),
    }
}

/// `text` as a JSON string.
pub fn quote(text: &str) -> String {
    serde_json::to_string(text).unwrap_or_default()
}

/// The start of somebody's text, quoted for an error message.
pub fn excerpt(text: &str) -> String {
    quote(&shorten(text, 120))
}

pub fn shorten(text: &str, chars: usize) -> Cow<'_, str> {
    match text.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// The unescaped steps of a JSON pointer.
pub fn steps(pointer: &str) -> impl Iterator<Item = String> {
    pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~"))
}

/// A key as one step of a JSON pointer, with its slash.
pub fn pointer_step(key: &str) -> String {
    format!("/{}", key.replace('~', "~0").replace('/', "~1"))
}

/// The members of a JSON object in their order, each with its own text.
pub fn members(text: &str) -> Option<Vec<(String, &str)>> {
    serde_json::from_str::<Members>(text).ok().map(|members| members.0)
}

/// The items of a JSON array, each with its own text.
pub fn items(text: &str) -> Option<Vec<&str>> {
    let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
    Some(items.into_iter().map(RawValue::get).collect())
}

/// The text of one member. Where a key repeats, the last one counts, as it does for parsers.
pub fn member<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    members(text)?.into_iter().rev().find(|(name, _)| name == key).map(|(_, value)| value)
}

/// The text of the value at a JSON pointer.
pub fn pointed<'a>(text: &'a str, pointer: &str) -> Option<&'a str> {
    steps(pointer).try_fold(text, |inner, step| {
        member(inner, &step).or_else(|| items(inner)?.get(step.parse::<usize>().ok()?).copied())
    })
}

/// Where `part`, a slice of `text`, lies in it.
pub fn span(text: &str, part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - text.as_ptr().addr();
    start..start + part.len()
}

/// The object `text` with one member replaced or added, and every other byte kept.
pub fn with_member(text: &str, key: &str, value: &str) -> String {
    if let Some(old) = member(text, key) {
        let old = span(text, old);
        return [&text[..old.start], value, &text[old.end..]].concat();
    }
    let (open, close) = text.split_at(text.rfind('}').unwrap_or(text.len()));
    let comma = if open.trim() == "{" { "" } else { "," };
    [open, comma, &quote(key), ":", value, close].concat()
}

/// The object `text` without the members that `is_dropped` names.
pub fn without_members(text: &str, is_dropped: impl Fn(&str) -> bool) -> String {
    let kept = members(text)
        .into_iter()
        .flatten()
        .filter(|(key, _)| !is_dropped(key))
        .map(|(key, value)| format!("{}:{value}", quote(&key)));
    format!("{{{}}}", kept.collect::<Vec<_>>().join(","))
}

struct Members<'a>(Vec<(String, &'a str)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            self.0.push((key, value.get()));
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::{json_value, seeded};

    #[test]
    fn canonical_text_ignores_spelling_but_not_digits() {
        let text = |json| canonical(&serde_json::from_str(json).unwrap());
        assert_eq!(text(r#"{ "b": 1.0, "a": ["\u00e9", 1e2, -0.0] }"#), r#"{"a":["é",100,0],"b":1}"#);
        assert_eq!(text("1152921506151679042"), "1152921506151679042");
        assert_eq!(text("18446744073709551615"), "18446744073709551615");
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn pointers_into_text_agree_with_the_parser(value in json_value(), pointer in "(/[ab01]){0,3}") {
            let text = format!("{value:#}");
            let found = pointed(&text, &pointer).map(|found| serde_json::from_str::<Value>(found).unwrap());
            prop_assert_eq!(found.as_ref(), value.pointer(&pointer));
        }

        #[test]
        fn setting_a_member_changes_nothing_else(a in proptest::option::of(json_value()), key in "[ab]") {
            let mut value = a.map_or(json!({}), |a| json!({ "a": a }));
            let changed = with_member(&format!("{value:#}"), &key, "true");
            value[&key] = json!(true);
            prop_assert_eq!(serde_json::from_str::<Value>(&changed).unwrap(), value);
        }
    }
}
