//! One part of a request that becomes an event, and the values that a rule's places find in and around it.

use std::borrow::Cow;

use actix_web::http::header::HeaderMap;
use rookery_actors::model::event::EventId;
use rookery_actors::model::json;

use super::tree::{Node, Tree};
use crate::config::source::{Conditions, Map, Mapped, Part, Place, Places, Pointer, Rule, Webhook};
use crate::sources::parse::unquote;

pub struct Item<'t, 'a> {
    pub source: &'t Webhook,
    pub rule: &'t Rule,
    pub headers: &'t HeaderMap,
    pub tree: &'t Tree<'a>,
    /// From the whole body down to the item.
    pub way: &'t [&'t Node<'a>],
}

/// The text of a string, a number or a boolean.
fn scalar(json: &str) -> Option<Cow<'_, str>> {
    if json.starts_with(['"', '{', '[']) { unquote(json) } else { Some(json.into()) }
}

impl<'t, 'a> Item<'t, 'a> {
    pub fn node(&self) -> &'t Node<'a> {
        self.way[self.way.len() - 1]
    }

    fn field(&self, pointer: &Pointer) -> Option<&'a str> {
        let start = *self.way.iter().nth_back(pointer.up)?;
        let node = pointer.steps.iter().try_fold(start, |node, step| self.tree.child(node, step))?;
        Some(node.text).filter(|text| *text != "null" && (pointer.up == 0 || self.tree.may_read_again(text)))
    }

    fn part(&self, part: &'t Part) -> Option<Cow<'t, str>> {
        let text = match part {
            Part::Text(text) => text.into(),
            Part::Field { pointer, prefix } if prefix.is_empty() => scalar(self.field(pointer)?)?,
            Part::Field { pointer, prefix } => scalar(self.field(pointer)?)?.strip_prefix(prefix)?.to_owned().into(),
            Part::Header(name) => self.headers.get(name)?.to_str().ok()?.into(),
            Part::Key => Cow::Borrowed(&*self.node().key),
            Part::Content => self.content().into(),
        };
        Some(text).filter(|text| !text.is_empty())
    }

    fn text_at(&self, place: &'t Place) -> Option<Cow<'t, str>> {
        match place {
            Place::Field(pointer) => scalar(self.field(pointer)?),
            Place::Template(parts) => match &parts[..] {
                [part] => self.part(part),
                parts => parts.iter().map(|part| self.part(part)).collect::<Option<String>>().map(Cow::Owned),
            },
        }
    }

    fn json_at(&self, place: &'t Place) -> Option<Cow<'a, str>> {
        match place {
            Place::Field(pointer) => self.field(pointer).map(Cow::Borrowed),
            Place::Template(_) => self.text_at(place).map(|text| json::quote(&text).into()),
        }
    }

    /// The first text at these places that is not empty.
    pub fn text(&self, places: &'t Places) -> Option<Cow<'t, str>> {
        self.texts(places).next()
    }

    pub fn texts(&self, places: &'t Places) -> impl Iterator<Item = Cow<'t, str>> {
        places.all.iter().filter_map(|place| self.text_at(place)).filter(|text| !text.is_empty())
    }

    /// The first value at these places, as JSON.
    pub fn json(&self, places: &'t Places) -> Option<Cow<'a, str>> {
        places.all.iter().find_map(|place| self.json_at(place))
    }

    pub fn is_taken(&self) -> bool {
        let hold = |conditions: &'t Conditions| {
            conditions.0.iter().all(|(place, texts)| match &texts[..] {
                [] => self.json_at(place).is_some(),
                texts => self.text_at(place).is_some_and(|found| texts.iter().any(|text| *text == found)),
            })
        };
        hold(&self.rule.when) && (self.rule.unless.0.is_empty() || !hold(&self.rule.unless))
    }

    /// The payload as the provider has written it.
    pub fn data(&self) -> &'a str {
        let field = |place: &Place| if let Place::Field(pointer) = place { self.field(pointer) } else { None };
        self.rule.data_field.all.iter().find_map(field).filter(|data| data.starts_with('{')).unwrap_or(self.node().text)
    }

    /// The payload with the members of the rule's map.
    pub fn payload(&self) -> Cow<'a, str> {
        match self.members(&self.rule.map) {
            members if self.rule.only_mapped => json::with_members("{}", &members).into(),
            members if members.is_empty() => self.data().into(),
            members => json::with_members(self.data(), &members).into(),
        }
    }

    /// Those that have a value. An object has one if any of its members has.
    fn members(&self, map: &'t Map) -> Vec<(&'t str, Cow<'a, str>)> {
        let value = |mapped: &'t Mapped| match mapped {
            Mapped::Value(places) => self.json(places),
            Mapped::Object(inner) => {
                let members = self.members(inner);
                (!members.is_empty()).then(|| json::with_members("{}", &members).into())
            }
        };
        map.iter().filter_map(|(key, mapped)| Some((key.as_str(), value(mapped)?))).collect()
    }

    /// A retry may renew the time of sending, so that is left out where the event has a time of its own.
    fn content(&self) -> String {
        let data = self.data();
        let is_in_data = |text: &&str| data.as_bytes().as_ptr_range().contains(&text.as_ptr());
        let field = |place: &Place| if let Place::Field(pointer) = place { self.field(pointer) } else { None };
        let sent_at = self.source.timestamp_field.all.iter().find_map(field).filter(is_in_data);
        let own_time = self.rule.time_field.all.iter().find_map(field);
        match sent_at.zip(own_time).filter(|(sent_at, own_time)| !std::ptr::eq(*sent_at, *own_time)) {
            Some((sent_at, _)) => {
                let gap = json::span(data, sent_at);
                EventId::hashed(&[&data[..gap.start], &data[gap.end..]].concat()).to_string()
            }
            None => EventId::hashed(data).to_string(),
        }
    }
}
