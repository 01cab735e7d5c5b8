//! Turns the text of an ingest request into checked events.

use std::borrow::Cow;
use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rookery_actors::model::event::{Event, EventId, Submission};
use rookery_actors::model::json::{self, excerpt, shorten};
use serde::Deserialize;
use serde::de::{self, Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::batch::{Batch, about_event, checked_or};
use crate::config::{ANY_WORKSPACE, check_tenant};
use crate::web::problem::Problem;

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
    /// A CloudEvent's source, which its payload gets as `ce_source`.
    #[schema(value_type = Option<String>)]
    source: Option<&'a RawValue>,
    /// A CloudEvent's subject, which its payload gets as `ce_subject`.
    #[schema(value_type = Option<String>)]
    subject: Option<&'a RawValue>,
    /// A CloudEvent's timestamp.
    #[schema(value_type = Option<String>)]
    time: Option<&'a RawValue>,
    /// A CloudEvent's JSON payload, in place of `data`.
    #[schema(value_type = Option<String>)]
    data_base64: Option<&'a RawValue>,
}

/// The workspaces that a sender may write to.
pub enum Access {
    Only(String),
    /// Any that an event names. One that names none goes to `default`, or is refused.
    All {
        default: Option<&'static str>,
    },
}

impl Access {
    pub fn of_key(workspace: &str) -> Self {
        if workspace == ANY_WORKSPACE { Self::All { default: None } } else { Self::Only(workspace.into()) }
    }

    fn workspace<'a>(&'a self, named: Option<Cow<'a, str>>) -> Result<Cow<'a, str>, Problem> {
        match (named, self) {
            (None, Self::All { default }) => default
                .map(Cow::Borrowed)
                .ok_or_else(|| Problem::unprocessable("it names no `workspace`, which a key for all workspaces needs")),
            (Some(named), Self::All { .. }) => {
                check_tenant("workspace", &named).map(|()| named).map_err(Problem::unprocessable)
            }
            (Some(named), Self::Only(own)) if named != **own => Err(Problem::forbidden(format!(
                "it names the workspace {}, and this key is for {}",
                excerpt(&named),
                excerpt(own)
            ))),
            (_, Self::Only(own)) => Ok(own.into()),
        }
    }
}

/// Checks each event as soon as it is read, so that a bad request is refused before it fills memory.
pub struct Intake {
    batch: Batch,
    access: Access,
    problem: Option<Problem>,
}

impl Intake {
    pub fn new(batch: Batch, access: Access) -> Self {
        Self { batch, access, problem: None }
    }

    /// Takes an array of events, or events one after the other, which covers a single one and NDJSON.
    pub fn parse(mut self, text: &str) -> Result<Vec<Event>, Problem> {
        let mut json = serde_json::Deserializer::from_str(text);
        let read = match text.trim_start().bytes().next() {
            None => {
                return Err(Problem::bad_request(
                    r#"The body is empty; send an event such as {"name": "…", "data": {}}."#,
                ));
            }
            Some(b'[') => json.deserialize_seq(&mut self).and_then(|()| json.end()),
            Some(_) => json.into_iter().try_for_each(|form| self.take(form?)),
        };
        read.map(|()| self.batch.events).map_err(|error| {
            let (fault, cause) = (if error.is_data() { "is wrong" } else { "is not JSON" }, error.to_string());
            self.problem.unwrap_or_else(|| {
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

    fn take<E: de::Error>(&mut self, form: EventForm) -> Result<(), E> {
        self.add(form).map_err(|problem| E::custom(self.problem.insert(problem)))
    }

    fn add(&mut self, form: EventForm) -> Result<(), Problem> {
        self.batch.require_room_for(1)?;
        let event = self.event(form).map_err(|problem| about_event(self.batch.events.len(), problem))?;
        self.batch.push(event)
    }

    fn event(&self, form: EventForm) -> Result<Event, Problem> {
        self.checked(&form).map_err(|problem| {
            let id = id_text(form.event_id.or(form.id).map(RawValue::get)).unwrap_or_default();
            let name = string("name", form.name.or(form.kind)).unwrap_or_default();
            let workspace = string("workspace", form.workspace).and_then(|named| self.access.workspace(named));
            problem.about(id.as_deref(), name.as_deref(), workspace.as_deref().ok())
        })
    }

    fn checked(&self, form: &EventForm) -> Result<Event, Problem> {
        let version = string("specversion", form.specversion)?;
        let name = string("name", if version.is_some() { form.kind } else { form.name.or(form.kind) })?
            .ok_or_else(|| Problem::unprocessable("it has no `name` or `type`"))?;
        let workspace = self.access.workspace(string("workspace", form.workspace)?)?;
        let kind = self.batch.catalog.get(&name).map_err(|_| {
            Problem::unprocessable(format!(
                "its type {} is not in the catalog; add it under [[events]]",
                excerpt(&name)
            ))
        })?;
        if let Some(origin) = &kind.definition.from {
            return Err(Problem::unprocessable(format!(
                "its type {name} is derived, so only Rookery makes it; send {origin}"
            )));
        } else if !kind.takes_events() {
            return Err(Problem::unprocessable(format!("its type {name} is Rookery's own, so only Rookery makes it")));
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
            Some("1.0") => (Some(cloud_event_id(form)?.into()), string("time", form.time)?, cloud_event_data(form)?),
            Some(other) => {
                return Err(Problem::unprocessable(format!(
                    "it is CloudEvents {}, and only 1.0 is understood",
                    excerpt(other)
                )));
            }
        };
        let (id, timestamp) = (id.map(|id| EventId::given(&id)), time.map(|text| timestamp(&text)).transpose()?);
        let extended = version.and_then(|_| with_attributes(&data, form));
        let submission =
            Submission { workspace: &workspace, id, timestamp, data: extended.as_deref().unwrap_or(&data) };
        checked_or(kind, submission, Some(&data))
    }
}

/// A CloudEvent's data with its source and subject, under names that the data does not use. `None` if it is no object.
fn with_attributes(data: &str, form: &EventForm) -> Option<String> {
    let attributes = [("ce_source", form.source), ("ce_subject", form.subject)];
    let mut members: Vec<_> = attributes.into_iter().filter_map(|(name, value)| Some((name, value?.get()))).collect();
    json::each_member(data, |own, _| members.retain(|(name, _)| *name != own))?;
    Some(json::with_members(data, &members))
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

impl<'de> Visitor<'de> for &mut Intake {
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
    use rookery_actors::model::catalog::{Catalog, EventType};

    use super::*;

    fn intake() -> Intake {
        let kind = EventType::new(serde_json::from_str(r#"{"name": "t", "scope": "s"}"#).unwrap()).unwrap();
        Intake::new(Batch::within(&Default::default(), Catalog::new(vec![kind]).into()), Access::of_key("w"))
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
