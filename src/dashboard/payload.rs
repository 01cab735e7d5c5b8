//! Payloads as people read and edit them.

use askama::Template;
use rookery_actors::model::json;
use serde_json::value::RawValue;

use super::Visit;
use crate::web::problem::Problem;

/// How much of a payload a page shows.
pub const SHOWN_CHARS: usize = 100_000;
/// So many still fit a form when each is percent-encoded.
pub const EDITED_BYTES: usize = 20_000;
/// What is deeper stays on one line.
const LEVELS: usize = 12;

/// The page on which a payload is written and sent.
#[derive(Template)]
#[template(path = "dashboard/compose.html")]
pub struct Compose<'a> {
    pub v: &'a Visit<'a>,
    pub name: &'a str,
    /// The webhook that alone gets it.
    pub webhook: Option<&'a str>,
    pub payload: String,
}

pub fn editable(data: String) -> String {
    [formatted(&data), data].into_iter().find(|text| text.len() <= EDITED_BYTES).unwrap_or("{}".into())
}

pub fn typed(v: &Visit) -> Result<Box<RawValue>, Problem> {
    serde_json::from_str(v.form.get("data"))
        .map_err(|error| Problem::unprocessable(format!("The payload is not JSON: {error}.")))
}

/// One member on each line. Their order stays, and so does the text of each value.
pub fn formatted(data: &str) -> String {
    if data.len() > SHOWN_CHARS { json::shorten(data, SHOWN_CHARS).into() } else { indented(data.trim(), 0) }
}

fn indented(text: &str, level: usize) -> String {
    let (mut lines, margin) = (Vec::new(), "  ".repeat(level));
    let line = |key: String, value| format!("{margin}  {key}{}", indented(value, level + 1));
    match text.as_bytes().first() {
        Some(b'{') if level < LEVELS => {
            json::each_member(text, |key, value| lines.push(line(json::quote(&key) + ": ", value)))
        }
        Some(b'[') if level < LEVELS => json::each_item(text, |value| lines.push(line(String::new(), value))),
        _ => None,
    }
    .filter(|()| !lines.is_empty())
    .map_or(text.into(), |()| format!("{}\n{}\n{margin}{}", &text[..1], lines.join(",\n"), &text[text.len() - 1..]))
}

#[cfg(test)]
mod tests {
    #[test]
    fn formatting_changes_no_value_and_no_order() {
        let formatted = super::formatted(r#"{"z":[1.0,{}],"a":"\u00e9"}"#);
        assert_eq!(formatted, "{\n  \"z\": [\n    1.0,\n    {}\n  ],\n  \"a\": \"\\u00e9\"\n}");
    }
}
