//! What the commands print, and the `key=value` words that they read.

use std::io::Write;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct Closed;

pub fn say(text: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Err(Closed.into()),
        written => Ok(written?),
    }
}

/// A line for the person, beside what a script reads.
pub fn warn(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(text));
}

/// Spells out what a terminal would obey, in JSON's way, so that JSON stays the same JSON.
pub fn printable(text: &str) -> String {
    let is_obeyed = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let (mut shown, mut copied) = (String::with_capacity(text.len()), 0);
    for (at, obeyed) in text.char_indices().filter(|(_, c)| is_obeyed(*c)) {
        shown.push_str(&text[copied..at]);
        shown.push_str(&format!("\\u{:04x}", obeyed as u32));
        copied = at + obeyed.len_utf8();
    }
    shown + &text[copied..]
}

/// JSON text on one line.
pub fn json_line(text: &str) -> String {
    printable(&text.replace(['\n', '\r', '\t'], " "))
}

pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => printable(text),
        Value::Array(items) if items.iter().all(Value::is_string) => {
            items.iter().map(cell).collect::<Vec<_>>().join(" ")
        }
        other => printable(&other.to_string()),
    }
}

pub fn table(rows: &[Value], columns: &[&str]) -> String {
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(columns.iter().map(|column| column.to_uppercase()));
    table.add_rows(rows.iter().map(|row| columns.iter().map(|column| cell(&row[column])).collect::<Vec<_>>()));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// One line for each of these members.
pub fn fields(row: &Value, names: &[&str]) -> String {
    let width = names.iter().map(|name| name.len()).max().unwrap_or(0);
    names.iter().map(|name| format!("{name:width$}  {}", cell(&row[name]))).collect::<Vec<_>>().join("\n")
}

/// The text of a JSON object, from that text itself or from words of the form `key=text` and `key:=json`.
pub fn object(words: &[String]) -> Result<String> {
    if let [text] = words
        && text.trim_start().starts_with('{')
    {
        return serde_json::from_str::<Value>(text).map(|_| text.clone()).context("the argument is not JSON");
    }
    let member = |word: &String| {
        let (key, value) = word
            .split_once('=')
            .with_context(|| format!("{word:?} is neither key=text, key:=json nor a JSON object"))?;
        Ok(match key.strip_suffix(':') {
            Some(key) => (
                key.into(),
                serde_json::from_str(value)
                    .with_context(|| format!("the value of {key} is not JSON; write {key}=… for text"))?,
            ),
            None => (key.into(), value.into()),
        })
    };
    Ok(Value::Object(words.iter().map(member).collect::<Result<Map<_, _>>>()?).to_string())
}
