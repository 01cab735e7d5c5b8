//! Turns the JSON of a verified request into events, by the source's rules.

use std::borrow::Cow;
use std::collections::BTreeMap;

use rookery_actors::model::catalog::EventType;
use rookery_actors::model::event::{Event, EventId, Submission};
use rookery_actors::model::json;

use super::Request;
use super::item::Item;
use super::signature::{Verifier, epoch_time};
use super::tree::{self, Tree};
use crate::config::source::{Answer, Place, Pointer};
use crate::config::{DEFAULT_WORKSPACE, check_tenant};
use crate::sources::batch::{Batch, about_event, checked_or};
use crate::sources::parse::{id_text, timestamp, unquote};
use crate::web::problem::Problem;

/// The unknown types of one request that the operator is told of.
const IGNORED_TYPES: usize = 20;

pub struct Taken {
    pub events: Vec<Event>,
    /// The types that the catalog lacks.
    pub ignored: Vec<Ignored>,
    /// How many events those had.
    pub ignored_count: u64,
    /// No rule took any part of the request.
    pub is_unread: bool,
    pub answer: Option<Answer>,
}

pub struct Ignored {
    pub name: String,
    pub workspace: Option<String>,
    /// The payload of its first event.
    pub sample: String,
}

pub struct Reader<'r> {
    pub verifier: Verifier<'r>,
    pub request: &'r Request,
}

impl Reader<'_> {
    pub fn read(&self, text: &str, mut batch: Batch) -> Result<Taken, Problem> {
        let (source, headers) = (self.verifier.source, &self.request.headers);
        let is_split = source.rules.iter().any(|rule| !rule.each.0.is_empty());
        let tree = &Tree::new(text)
            .filter(|tree| is_split || tree.root.is_object())
            .ok_or_else(|| Problem::bad_request("The signature is good, but the body is not a JSON object."))?;
        let within_limit = || match tree.is_too_large() {
            true => Err(Problem::too_large(format!("The source would read more than {} values.", tree::VALUES))),
            false => Ok(()),
        };
        within_limit()?;
        if !source.timestamp_field.is_empty() {
            let whole = Item { source, rule: &source.defaults, headers, tree, way: &[&tree.root] };
            self.verifier.require_fresh(whole.text(&source.timestamp_field).as_deref(), self.request.at)?;
        }

        // By their place in the body, so that events keep their order and the first rule that takes an item has it.
        let mut items = BTreeMap::new();
        for rule in &source.rules {
            tree.each(&mut vec![&tree.root], &rule.each.0, &mut |way| {
                let item = Item { source, rule, headers, tree, way };
                if item.is_taken() {
                    items.entry(item.node().text.as_ptr()).or_insert_with(|| (rule, way.to_vec()));
                }
            });
        }
        batch.require_room_for(items.len())?;

        let first_rule = items.values().next().map_or(&source.defaults, |(rule, _)| rule);
        let mut taken = Taken {
            events: Vec::new(),
            ignored: Vec::new(),
            ignored_count: 0,
            is_unread: items.is_empty() && !tree.children(&tree.root).is_empty(),
            answer: first_rule.answer.clone(),
        };
        for (index, (rule, way)) in items.values().enumerate().filter(|(_, (rule, _))| !rule.skip) {
            let outcome = take(&Item { source, rule, headers, tree, way }, index, &mut batch, &mut taken);
            within_limit().and(outcome)?;
        }
        within_limit().map(|()| Taken { events: batch.events, ..taken })
    }
}

fn take(item: &Item, index: usize, batch: &mut Batch, taken: &mut Taken) -> Result<(), Problem> {
    let rule = item.rule;
    let kind = rule.type_places().into_iter().find_map(|places| item.text(places)).ok_or_else(|| {
        let place = rule.type_places().into_iter().find(|places| !places.is_empty()).map_or("", |places| &places.name);
        Problem { index: Some(index), ..Problem::unprocessable(format!("The request has no event type in {place}.")) }
    })?;
    if let Some(echo) = rule.echo.as_ref().filter(|echo| echo.kind == kind) {
        let key = json::steps(&echo.field.name).last().unwrap_or_default();
        let body = json::with_member("{}", &key, &item.json(&echo.field).unwrap_or("null".into()));
        taken.answer = Some(Answer { body, ..Answer::default() });
        return Ok(());
    }
    let mut name = [&rule.prefix, &*kind].concat();
    if let Some(action) = item.json(&rule.action_field).as_deref().and_then(unquote).filter(|action| !action.is_empty())
    {
        name.extend([".", &action]);
    }

    let Some(kind) = batch.catalog.get(&name).ok().filter(|kind| kind.takes_events()) else {
        taken.ignored_count += 1;
        let name = json::shorten(&name, 300).into_owned();
        if taken.ignored.len() < IGNORED_TYPES && taken.ignored.iter().all(|ignored| ignored.name != name) {
            let sample = item.payload().into_owned();
            let workspace = workspace(item, &sample).ok().map(Into::into);
            taken.ignored.push(Ignored { name, workspace, sample });
        }
        return Ok(());
    };
    let event = event(item, index, kind).map_err(|problem| about_event(index, problem))?;
    batch.push(event)
}

fn event(item: &Item, index: usize, kind: &EventType) -> Result<Event, Problem> {
    let (rule, data) = (item.rule, item.payload());
    let (in_header, in_item) = (item.text(&rule.id_header), || item.text(&rule.id_field));
    let id = match in_header {
        // It names the request, and all of its items share it.
        Some(shared) if !rule.each.0.is_empty() => in_item().or_else(|| Some(format!("{shared}-{index}").into())),
        own => own.or_else(in_item),
    };
    // A time that cannot be read is no reason to lose the event.
    let timestamp = item
        .texts(&rule.time_field)
        .find_map(|time| timestamp(&epoch_time(&time).map_or(time.into_owned(), |time| time.to_string())).ok());
    let submission = Submission {
        workspace: &workspace(item, &data)?,
        id: id.as_deref().map(EventId::given),
        timestamp,
        data: &data,
    };
    let where_to = submission.workspace;
    checked_or(kind, submission, (!rule.only_mapped).then(|| item.data()))
        .map_err(|problem| problem.about(id.as_deref(), Some(&kind.name), Some(where_to)))
}

/// `workspace_field` is looked for in the item, and then in the payload.
fn workspace<'t>(item: &Item<'t, '_>, payload: &str) -> Result<Cow<'t, str>, Problem> {
    let places = &item.rule.workspace_field;
    if places.is_empty() {
        return Ok(item.rule.workspace.as_deref().unwrap_or(DEFAULT_WORKSPACE).into());
    }
    let in_payload = |place: &Place| {
        let Place::Field(Pointer { up: 0, steps }) = place else { return None };
        let pointer: String = steps.iter().map(|step| json::pointer_step(step)).collect();
        Some(id_text(json::pointed(payload, &pointer)).ok()??.into_owned().into())
    };
    let workspace = item.text(places).or_else(|| places.all.iter().find_map(in_payload));
    let workspace =
        workspace.ok_or_else(|| Problem::unprocessable(format!("it has no workspace at {}", places.name)))?;
    check_tenant("workspace_field", &workspace).map(|()| workspace).map_err(Problem::unprocessable)
}
