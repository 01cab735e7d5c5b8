//! Turns the text of an ingest request into checked events.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use actix_web::http::header::HeaderMap;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rookery_actors::model::catalog::{Catalog, EventType};
use rookery_actors::model::event::{BadPayload, Event, EventId, Submission};
use rookery_actors::model::json::{excerpt, shorten};
use serde::Deserialize;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::config::{ANY_WORKSPACE, check_tenant};
use crate::web::problem::Problem;

/// Each is an entry of the index. That takes about as long to write as the most events of a request do.
const LISTED_VALUES: usize = 300_000;

/// One event as a source writes it.
#[derive(Deserialize, ToSchema)]
#[serde(expecting = "an event: an object with `name` and `data`")]
#[schema(as = Event)]
pub struct EventForm<'a> {
    /// The event type.
    #[serde(borrow)]
    #[schema(value_type = String)]
    name: Option<&'a RawValue>,
    /// Accepted for `name`.
    #[serde(rename = "type")]
    #[schema(value_type = Option<String>)]
    kind: Option<&'a RawValue>,
    /// The payload, delivered as it is written.
    #[schema(value_type = Object)]
    data: Option<&'a RawValue>,
    /// Makes a repeat a duplicate. Rookery makes one where it is absent.
    #[serde(rename = "eventId")]
    #[schema(value_type = Option<String>)]
    event_id: Option<&'a RawValue>,
    /// Accepted for `eventId`.
    #[schema(value_type = Option<String>)]
    id: Option<&'a RawValue>,
    /// RFC 3339; now by default.
    #[schema(value_type = Option<String>)]
    timestamp: Option<&'a RawValue>,
    /// Needed with a source key for all workspaces.
    #[schema(value_type = Option<String>)]
    workspace: Option<&'a RawValue>,
    /// `1.0` makes this a CloudEvent, whose `source` and `id` together are its id.
    #[schema(value_type = Option<String>)]
    specversion: Option<&'a RawValue>,
    #[schema(value_type = Option<String>)]
    source: Option<&'a RawValue>,
    /// A CloudEvent's timestamp.
    #[schema(value_type = Option<String>)]
    time: Option<&'a RawValue>,
    /// A CloudEvent's JSON payload, in place of `data`.
    #[schema(value_type = Option<String>)]
    data_base64: Option<&'a RawValue>,
}

/// The attributes of a CloudEvent in binary mode, as the JSON of its structured form.
pub fn binary_cloud_event(headers: &HeaderMap) -> Option<String> {
    let is_structured =
        || headers.get("content-type").is_some_and(|kind| kind.as_bytes().starts_with(b"application/cloudevents"));
    headers.get("ce-specversion").filter(|_| !is_structured())?;
    let attribute = |name| {
        Some((
            name,
            percent_encoding::percent_decode(headers.get(format!("ce-{name}"))?.as_bytes()).decode_utf8_lossy(),
        ))
    };
    let attributes: BTreeMap<_, _> =
        ["specversion", "id", "source", "type", "time", "workspace"].into_iter().filter_map(attribute).collect();
    serde_json::to_string(&attributes).ok()
}

/// The rules for one request.
pub struct Intake {
    pub catalog: Arc<Catalog>,
    /// The workspace of the key.
    pub workspace: String,
    pub most: usize,
}

impl Intake {
    /// Takes an array of events, or events one after the other, which covers a single one and NDJSON.
    pub fn parse(&self, text: &str) -> Result<Vec<Event>, Problem> {
        let mut batch = Batch { intake: self, events: Vec::new(), listed_values: 0, problem: None };
        let mut json = serde_json::Deserializer::from_str(text);
        let read = match text.trim_start().bytes().next() {
            None => {
                return Err(Problem::bad_request(
                    r#"The body is empty; send an event such as {"name": "…", "data": {}}."#,
                ));
            }
            Some(b'[') => json.deserialize_seq(&mut batch).and_then(|()| json.end()),
            Some(_) => json.into_iter().try_for_each(|form| batch.take(form?)),
        };
        read.map(|()| batch.events).map_err(|error| {
            let (fault, cause) = (if error.is_data() { "is wrong" } else { "is not JSON" }, error.to_string());
            batch.problem.unwrap_or_else(|| {
                Problem::bad_request(format!("The body {fault}: {}. Nothing was stored.", shorten(&cause, 300)))
            })
        })
    }

    /// Takes a CloudEvent whose attributes came in headers, and whose body is its data.
    pub fn parse_binary(&self, attributes: &str, body: &str) -> Result<Vec<Event>, Problem> {
        let read = || {
            Ok(EventForm {
                data: Some(body).filter(|body| !body.trim().is_empty()).map(serde_json::from_str).transpose()?,
                ..serde_json::from_str(attributes)?
            })
        };
        let form = read().map_err(|error: serde_json::Error| {
            Problem::bad_request(format!("The CloudEvent's data is not JSON: {error}."))
        })?;
        Ok(vec![self.event(form).map_err(|problem| about_event(0, problem))?])
    }

    fn event(&self, form: EventForm) -> Result<Event, Problem> {
        let version = string("specversion", form.specversion)?;
        let name = string("name", if version.is_some() { form.kind } else { form.name.or(form.kind) })?
            .ok_or_else(|| Problem::unprocessable("it has no `name` or `type`"))?;
        let workspace = match (string("workspace", form.workspace)?, self.workspace.as_str()) {
            (None, ANY_WORKSPACE) => {
                return Err(Problem::unprocessable("it names no `workspace`, which a key for all workspaces needs"));
            }
            (Some(named), ANY_WORKSPACE) => {
                check_tenant("workspace", &named).map(|()| named).map_err(Problem::unprocessable)?
            }
            (Some(named), own) if named != own => {
                return Err(Problem::forbidden(format!(
                    "it names the workspace {}, and this key is for {}",
                    excerpt(&named),
                    excerpt(own)
                )));
            }
            (_, own) => own.into(),
        };
        let kind = self.catalog.get(&name).map_err(|_| {
            Problem::unprocessable(format!(
                "its type {} is not in the catalog; add it under [[events]]",
                excerpt(&name)
            ))
        })?;
        if let Some(origin) = &kind.definition.from {
            return Err(Problem::unprocessable(format!(
                "its type {name} is derived, so only Rookery makes it; send {origin}"
            )));
        }
        let (id, time, data) = match version.as_deref() {
            None => {
                let data = form.data.ok_or_else(|| {
                    Problem::unprocessable("it has no `data`; give {} for an event without a payload")
                })?;
                (
                    id_text(form.event_id.or(form.id).map(RawValue::get))?,
                    string("timestamp", form.timestamp)?,
                    data.get().into(),
                )
            }
            Some("1.0") => (Some(cloud_event_id(&form)?.into()), string("time", form.time)?, cloud_event_data(&form)?),
            Some(other) => {
                return Err(Problem::unprocessable(format!(
                    "it is CloudEvents {}, and only 1.0 is understood",
                    excerpt(other)
                )));
            }
        };
        let (id, timestamp, data) =
            (id.map(|id| EventId::given(&id)), time.map(|text| timestamp(&text)).transpose()?, &data);
        checked(kind, Submission { workspace: &workspace, id, timestamp, data })
    }
}

/// An id is unique only within its source. The line break, which no URI has, makes sure that the pair is mapped.
fn cloud_event_id(form: &EventForm) -> Result<String, Problem> {
    let (source, id) =
        (string("source", form.source)?.filter(|source| !source.is_empty()), id_text(form.id.map(RawValue::get))?);
    source
        .zip(id)
        .map(|(source, id)| format!("{source}\n{id}"))
        .ok_or_else(|| Problem::unprocessable("a CloudEvent needs `source` and `id`"))
}

fn cloud_event_data<'a>(form: &EventForm<'a>) -> Result<Cow<'a, str>, Problem> {
    let Some(encoded) = string("data_base64", form.data_base64)? else {
        return Ok(form.data.map_or("{}", RawValue::get).into());
    };
    let bytes =
        BASE64_STANDARD.decode(&*encoded).map_err(|_| Problem::unprocessable("its `data_base64` is not base64"))?;
    Ok(crate::web::body::text(&bytes)
        .map_err(|_| Problem::unprocessable("its `data_base64` is not JSON text"))?
        .trim()
        .to_owned()
        .into())
}

/// The errors of these helpers are clauses about one event; `about_event` makes them whole.
pub fn about_event(index: usize, problem: Problem) -> Problem {
    let detail = format!("The event at index {index} was refused, because {}. Nothing was stored.", problem.detail);
    Problem { index: Some(index), detail, ..problem }
}

pub fn checked(kind: &EventType, submission: Submission) -> Result<Event, Problem> {
    Event::new(kind, submission).map_err(|error| match &error {
        BadPayload::Json(_) => Problem::bad_request(error.to_string()),
        BadPayload::TooManyValues => Problem::too_large(error.to_string()),
        BadPayload::NotAnObject => Problem::unprocessable(error.to_string()),
        BadPayload::Schema { pointer, .. } => {
            Problem { pointer: Some(pointer.as_str().into()), ..Problem::unprocessable(error.to_string()) }
        }
    })
}

/// An id's text, from the JSON of a string or an integer. `None` where it is absent, null or empty.
pub fn id_text(json: Option<&str>) -> Result<Option<Cow<'_, str>>, Problem> {
    match json {
        None | Some("null") => Ok(None),
        Some(number) if number.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit()) => {
            Ok(Some(number.into()))
        }
        Some(json) => unquote(json)
            .map(|id| Some(id).filter(|id| !id.is_empty()))
            .ok_or_else(|| Problem::unprocessable("its id must be a string or an integer")),
    }
}

pub fn unquote(json: &str) -> Option<Cow<'_, str>> {
    match json.strip_prefix('"')?.strip_suffix('"')? {
        plain if !plain.contains('\\') => Some(plain.into()),
        _ => serde_json::from_str::<String>(json).ok().map(Cow::Owned),
    }
}

fn string<'a>(field: &str, value: Option<&'a RawValue>) -> Result<Option<Cow<'a, str>>, Problem> {
    value
        .map(|value| {
            unquote(value.get()).ok_or_else(|| Problem::unprocessable(format!("its `{field}` must be a string")))
        })
        .transpose()
}

pub fn timestamp(text: &str) -> Result<jiff::Timestamp, Problem> {
    const YEAR_ZERO: i64 = -62_167_219_200;
    let instant = text.parse::<jiff::Timestamp>().ok().filter(|instant| instant.as_second() >= YEAR_ZERO);
    instant.ok_or_else(|| {
        Problem::unprocessable(format!(
            "its time {} is not RFC 3339 with an offset, such as \"2027-01-31T09:30:00Z\"",
            excerpt(text)
        ))
    })
}

/// Checks each event as soon as it is read, so that a bad request is refused before it fills memory.
struct Batch<'a> {
    intake: &'a Intake,
    events: Vec<Event>,
    listed_values: usize,
    problem: Option<Problem>,
}

impl Batch<'_> {
    fn take<E: de::Error>(&mut self, form: EventForm) -> Result<(), E> {
        self.add(form).map_err(|problem| E::custom(self.problem.insert(problem)))
    }

    fn add(&mut self, form: EventForm) -> Result<(), Problem> {
        let (index, most) = (self.events.len(), self.intake.most);
        if index >= most {
            let excess = format!("more than {most} events, which is limits.ingest_events");
            return Err(Problem::too_large(format!("The request has {excess}; split it.")));
        }
        let event = self.intake.event(form).map_err(|problem| about_event(index, problem))?;
        self.listed_values += event.listed_values();
        if self.listed_values > LISTED_VALUES {
            let excess = format!("more than {LISTED_VALUES} values in lists that filters read");
            return Err(Problem::too_large(format!("The request has {excess}; split it.")));
        }
        self.events.push(event);
        Ok(())
    }
}

impl<'de> Visitor<'de> for &mut Batch<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an array of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while let Some(form) = items.next_element()? {
            self.take::<A::Error>(form)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    fn intake() -> Intake {
        let kind = EventType::new(serde_json::from_str(r#"{"name": "t", "scope": "s"}"#).unwrap()).unwrap();
        Intake { catalog: Catalog::new(vec![kind]).into(), workspace: "w".into(), most: 100 }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(400))]

        #[test]
        fn every_layout_gives_the_same_events(
            payloads in proptest::collection::vec(select(vec!["{}", "{ \"z\":1.0,\r\n\"a\":\"\\u00e9\"}", r#"{"a":[{"data":"}"}]}"#]), 1..5),
            (open, between, close) in select(vec![("[", ",", "]"), ("", "\n", "\n"), ("\r\n", "\r\n\r\n", ""), (" [\n", " ,\n", "\n] ")]),
        ) {
            let events: Vec<_> = payloads.iter().map(|data| format!(r#"{{"data": {data}, "type": "t"}}"#)).collect();
            let parsed = intake().parse(&[open, &events.join(between), close].concat()).unwrap();
            prop_assert_eq!(parsed.iter().map(|event| event.data.as_str()).collect::<Vec<_>>(), payloads);
        }

        #[test]
        fn damaged_text_gives_valid_webhooks_or_a_client_error(at in 0usize..90, length in 0usize..9, text in r#"[\[\]{}",:\\a1e-]{0,4}|\\ud800|null"#) {
            let mut body = r#"[{"name":"t","id":"a.b","timestamp":"2027-01-02T03:04:05+01:00","data":{"k":["v",1]}},{"name":"t","data":{}}]"#.to_owned();
            body.replace_range(at..at + length, &text);
            match intake().parse(&body) {
                Ok(events) => prop_assert!(events.iter().all(|event| serde_json::from_slice::<serde_json::Value>(&event.webhook_body(None).unwrap().piece(0..usize::MAX)).is_ok())),
                Err(problem) => prop_assert!([400, 422].contains(&problem.status)),
            }
        }
    }
}
