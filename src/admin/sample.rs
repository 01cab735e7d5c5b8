//! Makes up a payload for a test.

use regex_syntax::hir::{Class, Hir, HirKind};
use rookery_actors::model::catalog::Op;
use rookery_actors::model::event::{Event, Submission};
use rookery_actors::model::json;
use rookery_actors::model::selector::Selector;
use rookery_actors::reader::SEARCHED_PAGES;
use serde_json::{Value, json};

use crate::context::App;
use crate::web::problem::Problem;

/// A schema can refer to itself, and can ask for lists and texts of any length.
const DEEPEST: usize = 6;
const LONGEST: usize = 200;
const MOST_ITEMS: usize = 3;

/// One from the schema and the filters, or if the schema refuses that, the latest that the selector has matched.
pub async fn payload(app: &App, selector: &Selector) -> Result<String, Problem> {
    let (data, reader) = (made_up(selector).to_string(), app.router.reader());
    if Event::new(&selector.kind, Submission { workspace: "", id: None, timestamp: None, data: &data }).is_ok() {
        return Ok(data);
    }
    let bounds = reader.log.bounds().await?;
    let latest =
        reader.latest(std::slice::from_ref(selector), bounds.trimmed + 1..=bounds.head, 1, SEARCHED_PAGES).await?;
    Ok(latest.events.first().map_or(data, |event| event.data.clone()))
}

/// A payload with the schema's fields, that passes the filters where those name plain fields.
fn made_up(selector: &Selector) -> Value {
    let schema = selector.kind.definition.payload_schema.as_ref();
    let mut data = schema.map(|root| sample(root, root, 0)).filter(Value::is_object).unwrap_or_else(|| json!({}));
    for (filter, given) in
        selector.conditions().filter(|(filter, _)| filter.op != Op::NoneOf && !filter.field.pointer.contains('*'))
    {
        let place = json::steps(&filter.field.pointer)
            .try_fold(&mut data, |value, step| Some(value.as_object_mut()?.entry(step).or_insert(json!({}))));
        if let Some((place, value)) = place.zip(given.first().and_then(|term| serde_json::from_str::<Value>(term).ok()))
        {
            *place = if place.is_array() { json!([value]) } else { value };
        }
    }
    data
}

fn sample(schema: &Value, root: &Value, depth: usize) -> Value {
    let inner = |schema| sample(schema, root, depth + 1);
    let mut given = [&schema["const"], &schema["examples"][0], &schema["default"], &schema["enum"][0]].into_iter();
    let target = schema["$ref"].as_str().and_then(|reference| root.pointer(reference.strip_prefix('#')?));
    let other = target.or(schema["oneOf"].get(0)).or(schema["anyOf"].get(0)).filter(|_| schema["properties"].is_null());
    match (schema["type"].as_str().or(schema["type"][0].as_str()), given.find(|value| !value.is_null())) {
        (_, Some(given)) => given.clone(),
        _ if depth > DEEPEST => json!({}),
        (None, _) if other.is_some() => other.map(inner).unwrap_or_default(),
        (Some("string"), _) => text(schema).into(),
        (Some("integer" | "number"), _) => {
            let above = schema["exclusiveMinimum"].as_i64().map(|bound| bound.saturating_add(1));
            schema.get("minimum").cloned().unwrap_or(above.unwrap_or(0).into())
        }
        (Some("boolean"), _) => false.into(),
        (Some("null"), _) => Value::Null,
        (Some("array"), _) => (0..least(schema, "minItems").min(MOST_ITEMS)).map(|_| inner(&schema["items"])).collect(),
        _ => {
            let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
            let described = schema["properties"].as_object().into_iter().flatten();
            let members = required.map(|key| (key.into(), "test".into()));
            Value::Object(members.chain(described.map(|(key, schema)| (key.clone(), inner(schema)))).collect())
        }
    }
}

fn least(schema: &Value, key: &str) -> usize {
    schema[key].as_u64().map_or(0, |least| least.min(LONGEST as u64) as usize)
}

fn text(schema: &Value) -> String {
    if let Some(pattern) = schema["pattern"].as_str().and_then(|pattern| regex_syntax::parse(pattern).ok()) {
        return fitting(&pattern);
    }
    match schema["format"].as_str() {
        Some("date-time") => jiff::Timestamp::now().strftime("%FT%TZ").to_string(),
        Some("date") => jiff::Timestamp::now().strftime("%F").to_string(),
        Some("email") => "test@example.com".into(),
        Some("uri") => "https://example.com/".into(),
        _ => format!("{:t<width$}", "test", width = least(schema, "minLength")),
    }
}

/// A short text that the pattern matches.
fn fitting(pattern: &Hir) -> String {
    let text = match pattern.kind() {
        HirKind::Literal(literal) => String::from_utf8_lossy(&literal.0).into(),
        HirKind::Class(Class::Unicode(class)) => {
            let has = |letter: &char| class.iter().any(|range| (range.start()..=range.end()).contains(letter));
            ['a', 'A', '1']
                .into_iter()
                .find(has)
                .or(class.iter().next().map(|range| range.start()))
                .into_iter()
                .collect()
        }
        HirKind::Repetition(repetition) => fitting(&repetition.sub).repeat((repetition.min as usize).min(LONGEST)),
        HirKind::Capture(capture) => fitting(&capture.sub),
        HirKind::Concat(parts) => parts.iter().map(fitting).collect(),
        HirKind::Alternation(choices) => fitting(&choices[0]),
        HirKind::Empty | HirKind::Look(_) | HirKind::Class(Class::Bytes(_)) => String::new(),
    };
    text.chars().take(LONGEST).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_has_what_is_required_in_the_form_that_is_asked_for() {
        let schema = json!({
            "required": ["id", "bare"],
            "properties": {
                "id": { "type": "string", "pattern": r"^(ord|inv)_[0-9a-f]{2}-\d+$" },
                "lines": { "type": "array", "minItems": 1, "items": { "$ref": "#/$defs/line" } },
            },
            "$defs": { "line": { "type": "integer", "exclusiveMinimum": 0 } },
        });
        assert_eq!(sample(&schema, &schema, 0), json!({ "id": "ord_aa-1", "bare": "test", "lines": [1] }));
    }
}
