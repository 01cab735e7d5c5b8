//! Canonical JSON, and ways into JSON text that leave its spelling alone.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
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

/// A member's name, borrowed unless it has escapes.
#[derive(Deserialize)]
pub struct Key<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// Hands over the members of a JSON object in their order, each with its own text. `None` if it is no object.
pub fn each_member<'a>(text: &'a str, take: impl FnMut(Cow<'a, str>, &'a str)) -> Option<()> {
    let mut json = serde_json::Deserializer::from_str(text);
    json.deserialize_map(Members(take)).and_then(|()| json.end()).ok()
}

/// Hands over the items of a JSON array, each with its own text. `None` if it is no array.
pub fn each_item<'a>(text: &'a str, take: impl FnMut(&'a str)) -> Option<()> {
    let mut json = serde_json::Deserializer::from_str(text);
    json.deserialize_seq(Items(take)).and_then(|()| json.end()).ok()
}

pub fn items(text: &str) -> Option<Vec<&str>> {
    let mut items = Vec::new();
    each_item(text, |item| items.push(item)).map(|()| items)
}

/// The text of one member. Where a key repeats, the last one counts, as it does for parsers.
pub fn member<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut found = None;
    each_member(text, |name, value| found = (name == key).then_some(value).or(found))?;
    found
}

fn item(text: &str, index: usize) -> Option<&str> {
    let (mut found, mut indexes) = (None, 0..);
    each_item(text, |item| found = found.or((indexes.next() == Some(index)).then_some(item)))?;
    found
}

/// The text of the value at a JSON pointer.
pub fn pointed<'a>(text: &'a str, pointer: &str) -> Option<&'a str> {
    steps(pointer).try_fold(text, |inner, step| member(inner, &step).or_else(|| item(inner, step.parse().ok()?)))
}

/// Adds a member or an item to the open object or array at the end of `out`.
pub fn push(out: &mut String, key: Option<&str>, value: &str) {
    if !out.ends_with(['{', '[']) {
        out.push(',');
    }
    out.extend(key.map(|key| quote(key) + ":"));
    out.push_str(value);
}

/// Where `part`, a slice of `text`, lies in it.
pub fn span(text: &str, part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - text.as_ptr().addr();
    start..start + part.len()
}

/// The object `text` with one member replaced or added, and every other byte kept.
pub fn with_member(text: &str, key: &str, value: &str) -> String {
    with_members(text, &[(key, value)])
}

/// The same for several members, whose keys differ.
pub fn with_members(text: &str, members: &[(&str, impl AsRef<str>)]) -> String {
    let mut out = String::with_capacity(text.len() + 64 * members.len());
    let (mut copied, mut is_empty, mut is_set) = (0, true, vec![false; members.len()]);
    each_member(text, |name, old| {
        is_empty = false;
        if let Some(index) = members.iter().position(|(key, _)| *key == name) {
            let old = span(text, old);
            out.extend([&text[copied..old.start], members[index].1.as_ref()]);
            copied = old.end;
            is_set[index] = true;
        }
    });
    let close = text.rfind('}').unwrap_or(text.len()).max(copied);
    out.push_str(&text[copied..close]);
    for ((key, value), _) in members.iter().zip(is_set).filter(|(_, is_set)| !is_set) {
        out.extend([if is_empty { "" } else { "," }, &quote(key), ":", value.as_ref()]);
        is_empty = false;
    }
    out + &text[close..]
}

/// The object `text` without the members that `is_dropped` names.
pub fn without_members(text: &str, is_dropped: impl Fn(&str) -> bool) -> String {
    let mut kept = String::from("{");
    each_member(text, |key, value| {
        if !is_dropped(&key) {
            push(&mut kept, Some(&key), value);
        }
    });
    kept + "}"
}

struct Members<F>(F);

impl<'de, F: FnMut(Cow<'de, str>, &'de str)> Visitor<'de> for Members<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        while let Some((Key(key), value)) = members.next_entry::<_, &RawValue>()? {
            self.0(key, value.get());
        }
        Ok(())
    }
}

struct Items<F>(F);

impl<'de, F: FnMut(&'de str)> Visitor<'de> for Items<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<&RawValue>()? {
            self.0(item.get());
        }
        Ok(())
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
