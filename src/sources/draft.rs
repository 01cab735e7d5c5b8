//! Drafts an `[[events]]` block from one payload. It holds the names of fields, and none of their values.

use std::collections::{HashMap, VecDeque};
use std::fmt::Write;

use rookery_actors::model::catalog::EventType;
use rookery_actors::model::json::{self, quote};
use rookery_actors::router::Draft;

const DEPTH: usize = 4;
const FIELDS: usize = 2_000;
const POINTER_BYTES: usize = 120;
const FILTERS: usize = 8;
const KEPT: usize = 30;
/// A payload up to this size is short enough for an agent as it is.
const SMALL_BYTES: usize = 1024;

/// Fields that people search in.
const TEXTS: [&str; 9] = ["title", "subject", "summary", "text", "body", "content", "message", "note", "description"];
const BRANCHES: [&str; 2] = ["branch", "ref"];
/// Fields with few values, by which people choose events.
const CHOICES: [&str; 24] = [
    "status",
    "state",
    "conclusion",
    "level",
    "severity",
    "priority",
    "urgency",
    "environment",
    "category",
    "channel",
    "project",
    "team",
    "customer",
    "to",
    "currency",
    "recipient",
    "chat",
    "guild",
    "action",
    "account",
    "broadcast",
    "thread",
    "mailbox",
    "number",
];
/// Objects that stand for whoever has caused the event.
const ACTORS: [&str; 6] = ["sender", "actor", "agent", "author", "user", "from"];
/// The members by which an object is known, the best first.
const NAMES: [&str; 8] = ["full_name", "path_with_namespace", "login", "username", "slug", "key", "name", "id"];

/// A string, number or boolean of the payload. `*` among its steps is an array's items.
struct Leaf<'a> {
    steps: Vec<String>,
    value: &'a str,
}

impl Leaf<'_> {
    fn pointer(&self) -> String {
        self.steps.iter().map(|step| json::pointer_step(step)).collect()
    }

    fn names(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.steps.iter().map(String::as_str).filter(|step| *step != "*")
    }

    /// Whether its name is one of these, alone or as a last word such as that of `head_branch`.
    fn is_one_of(&self, words: &[&str]) -> bool {
        let name = self.names().next_back().unwrap_or_default().to_lowercase();
        words.iter().any(|word| name.strip_suffix(word).is_some_and(|rest| rest.is_empty() || rest.ends_with('_')))
    }

    fn is_list(&self) -> bool {
        self.steps.iter().any(|step| step == "*")
    }

    fn is_text(&self) -> bool {
        self.value.starts_with('"')
    }

    /// Of use to a program, but not to a reader.
    fn is_noise(&self) -> bool {
        let is_link =
            self.value.starts_with("\"http") && !self.is_one_of(&["html_url", "web_url", "permalink", "response_url"]);
        is_link && self.steps.last().is_some_and(|name| name != "url")
            || self.is_one_of(&["node_id", "token", "secret"])
    }
}

/// The shallow ones first. The first item of an array stands for all.
fn leaves(payload: &str) -> Vec<Leaf<'_>> {
    let (mut leaves, mut queue) = (Vec::new(), VecDeque::from([Leaf { steps: Vec::new(), value: payload.trim() }]));
    let mut room = FIELDS;
    while let Some(Leaf { steps, value }) = queue.pop_front() {
        let mut visit = |step: &str, value| {
            let leaf = Leaf { steps: [&steps[..], &[step.into()]].concat(), value };
            if room > 0 && steps.len() < DEPTH && step.len() <= POINTER_BYTES && leaf.pointer().len() <= POINTER_BYTES {
                room -= 1;
                queue.push_back(leaf);
            }
        };
        if value.starts_with('{') {
            json::each_member(value, |key, value| {
                if key != "*" {
                    visit(&key, value)
                }
            });
        } else if value.starts_with('[') {
            json::pointed(value, "/0").into_iter().for_each(|first| visit("*", first));
        } else {
            leaves.push(Leaf { steps, value });
        }
    }
    leaves
}

/// For each object, the member by which it is known.
type Identities<'l, 'a> = HashMap<&'l [String], &'l Leaf<'a>>;

fn identities<'l, 'a>(leaves: &'l [Leaf<'a>]) -> Identities<'l, 'a> {
    let named = |name| {
        leaves.iter().filter(move |leaf| leaf.value != "null" && leaf.steps.last().is_some_and(|last| last == name))
    };
    NAMES.into_iter().rev().flat_map(named).map(|leaf| (&leaf.steps[..leaf.steps.len() - 1], leaf)).collect()
}

fn actor<'l, 'a>(leaves: &'l [Leaf<'a>], identities: &Identities<'l, 'a>) -> Option<&'l Leaf<'a>> {
    let is_actor = |path: &[String]| path.last().is_some_and(|name| ACTORS.contains(&name.as_str()));
    leaves.iter().filter(|leaf| !leaf.is_list()).find_map(|leaf| match &leaf.steps[..] {
        path if is_actor(path) && leaf.is_text() => Some(leaf),
        [path @ .., _] if is_actor(path) => identities.get(path).copied(),
        _ => None,
    })
}

fn is_choice(name: Option<&str>) -> bool {
    name.is_some_and(|name| CHOICES.contains(&name))
}

/// The likely filters, each with its name and the keys that follow `field`.
fn filters<'l, 'a>(
    leaves: &'l [Leaf<'a>],
    identities: &Identities,
    actor: Option<&Leaf>,
) -> Vec<(String, &'l Leaf<'a>, String)> {
    let mut filters = Vec::<(String, _, _)>::new();
    for leaf in leaves.iter().filter(|leaf| leaf.value != "null" && actor.is_none_or(|actor| actor.steps != leaf.steps))
    {
        let (mut names, path) = (leaf.names().rev(), &leaf.steps[..leaf.steps.len() - 1]);
        let (own, parent) = (names.next().unwrap_or_default(), names.next());
        let is_identity = || {
            (path.len() == 1 || leaf.is_list()) && identities.get(path).is_some_and(|found| found.steps == leaf.steps)
        };
        let (name, op) = match parent {
            _ if leaf.is_text() && leaf.is_one_of(&TEXTS) => (own, ", op = \"contains\""),
            _ if leaf.is_text() && leaf.is_one_of(&BRANCHES) => (own, ", op = \"glob\""),
            _ if leaf.is_one_of(&CHOICES) || is_choice(own.strip_suffix("_id")) => (own, ""),
            Some(parent)
                if own == "id"
                    && is_choice(Some(parent))
                    && identities.get(path).is_some_and(|best| best.steps == leaf.steps) =>
            {
                (parent, "")
            }
            _ if leaf.is_text() && leaf.steps.last().is_some_and(|step| step == "*") => (own, ""),
            Some(parent) if own != "id" && is_identity() => (parent, ""),
            _ => continue,
        };
        let op = if op.is_empty() && leaf.is_list() { ", op = \"any_of\"" } else { op };
        let schema = match leaf.value.bytes().next() {
            Some(b'"') => "",
            Some(b't' | b'f') => ", schema = { type = \"boolean\" }",
            _ => ", schema = { type = \"number\" }",
        };
        let name: String = name.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '_').collect();
        if !name.is_empty() && filters.len() < FILTERS && filters.iter().all(|(other, ..)| *other != name) {
            filters.push((name, leaf, [op, schema].concat()));
        }
    }
    filters
}

/// `None` if no type can have this name.
pub fn of(name: &str, source: &str, payload: &str) -> Option<Draft> {
    let leaves = leaves(payload);
    let identities = identities(&leaves);
    let (actor, scope) = (actor(&leaves, &identities), format!("{source}:read"));
    let filters = filters(&leaves, &identities, actor);
    let description = quote(&format!("The source {source} sent {name}."));
    let mut block =
        format!("[[events]]\nname = {}\ndescription = {description}\nscope = {}\n", quote(name), quote(&scope));
    if let Some(actor) = actor {
        let _ = writeln!(block, "actor = {}", quote(&actor.pointer()));
    }
    for (name, leaf, keys) in &filters {
        let _ = writeln!(block, "filters.{name} = {{ field = {}{keys} }}", quote(&leaf.pointer()));
    }
    if payload.len() > SMALL_BYTES {
        let chosen = actor.into_iter().chain(filters.iter().map(|(_, leaf, _)| *leaf));
        let is_telling = |leaf: &&Leaf| leaf.is_one_of(&TEXTS) || leaf.is_one_of(&["html_url", "web_url"]);
        let others = leaves.iter().filter(is_telling).chain(&leaves).filter(|leaf| !leaf.is_noise());
        let mut kept = Vec::new();
        for pointer in chosen.chain(others).map(|leaf| quote(&leaf.pointer())) {
            if kept.len() < KEPT && !kept.contains(&pointer) {
                kept.push(pointer);
            }
        }
        kept.sort();
        let lines: String = kept.chunks(4).map(|line| format!("  {},\n", line.join(", "))).collect();
        block.extend((!kept.is_empty()).then(|| format!("keep = [\n{lines}]\n")));
    }
    // TOML takes JSON's strings, except for this one character.
    let block = block.replace('\u{7f}', "\\u007f");
    let definition = toml::from_str(block.strip_prefix("[[events]]")?).ok()?;
    EventType::new(definition).ok().map(|_| Draft { name: name.into(), block })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn the_fields_that_people_choose_by_become_filters_and_no_value_is_copied() {
        let payload = json!({
            "repository": { "full_name": "value", "id": 1, "forks_url": "https://value" },
            "sender": { "id": 2, "login": "value" },
            "ticket": { "title": "value", "state": "value", "number": 3, "labels": [{ "name": "value" }], "body": "value".repeat(300) },
        });
        let block = of("shop.ticket.opened", "shop", &payload.to_string()).unwrap().block;
        let drafted = json!(block.parse::<toml::Table>().unwrap())["events"][0].take();
        assert_eq!([&drafted["scope"], &drafted["actor"]], ["shop:read", "/sender/login"]);
        assert_eq!(
            drafted["filters"],
            json!({
                "repository": { "field": "/repository/full_name" },
                "title": { "field": "/ticket/title", "op": "contains" },
                "body": { "field": "/ticket/body", "op": "contains" },
                "state": { "field": "/ticket/state" },
                "number": { "field": "/ticket/number", "schema": { "type": "number" } },
                "labels": { "field": "/ticket/labels/*/name", "op": "any_of" },
            })
        );
        assert!(
            block.contains("\"/ticket/body\",") && !block.contains("forks_url") && !block.contains("value"),
            "{block}"
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn any_names_of_fields_give_a_valid_block(keys in proptest::collection::vec("(?s).{0,6}(_title|_state)?|user|\\*", 3)) {
            let payload = json!({ &keys[0]: { &keys[1]: "x".repeat(2000), "name": [1] }, &keys[2]: [["a"]] });
            prop_assert!(of("t", "s", &payload.to_string()).is_some());
        }
    }
}
