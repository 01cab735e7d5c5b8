//! Logins, and the one check of what a login may read.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::catalog::EventType;
use crate::model::dialect::Dialect;
use crate::model::json;
use crate::model::refusal::Refusal;
use crate::model::selector::Selector;
use crate::model::time::Moment;

/// How many earlier lists of `acts_as` are kept, so that the trace of an event does not change with the list.
const EARLIER_NAMES: usize = 8;

/// An authenticated MCP principal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Login {
    pub id: String,
    pub name: String,
    pub workspace: String,
    pub organization: String,
    pub scopes: Vec<String>,
    /// Filters that it must give, each with the values that are its own.
    pub only: BTreeMap<String, Vec<Value>>,
    /// For a client that does not say which it speaks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dialect: Option<Dialect>,
    /// The actors whose events do not wake it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub acts_as: Vec<String>,
    /// The latest lists before that one, newest first, each with when it was replaced.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub acted_as: Vec<(Moment, Vec<String>)>,
    /// For each of its webhooks and listeners.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wakes_per_hour: Option<u32>,
    pub created_at: Moment,
    /// For an OAuth grant: the login whose key made it, and beyond which it never reaches.
    pub parent: Option<String>,
    /// For a login from an external issuer: its subject, and when the token that set `scopes` was issued.
    pub subject: Option<String>,
    pub issued_at: Moment,
    /// Set when a login that tokens could bring back is revoked. It is in force while `issued_at` is not later.
    pub revoked_at: Option<Moment>,
    pub client: Option<Client>,
}

/// What is kept of a login that was removed, so that the past can name it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FormerLogin {
    pub id: String,
    pub name: String,
    pub at: Moment,
}

/// The application behind a login, as it describes itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Client {
    pub name: String,
    pub logo: Option<String>,
}

impl Client {
    pub fn new(name: &str, logo: Option<&str>) -> Self {
        let logo = logo.filter(|logo| logo.len() <= 1024 && logo.starts_with("http"));
        Self { name: json::shorten(name, 100).into_owned(), logo: logo.map(Into::into) }
    }
}

impl Login {
    pub fn is_revoked(&self) -> bool {
        self.revoked_at.is_some_and(|revoked_at| self.issued_at <= revoked_at)
    }

    pub fn holds(&self, scope: &str) -> bool {
        self.scopes.iter().any(|held| held == scope)
    }

    pub fn require<'a>(&self, scopes: impl IntoIterator<Item = &'a str>) -> Result<(), Refusal> {
        let missing: Vec<_> = scopes.into_iter().filter(|scope| !self.holds(scope)).map(String::from).collect();
        if missing.is_empty() { Ok(()) } else { Err(Refusal::MissingScopes(missing)) }
    }

    /// All that this login may read of a type. Every way of reading events is bounded by this.
    pub fn view(&self, kind: &Arc<EventType>) -> Result<Selector, Refusal> {
        self.require([kind.scope.as_str()])?;
        self.require_pin_values()?;
        Selector::pinned(&self.workspace, kind, &self.only).map_err(|name| {
            Refusal::Pinned(format!("This login is pinned by the filter `{name}`, which {} does not have.", kind.name))
        })
    }

    pub fn require_pin_values(&self) -> Result<(), Refusal> {
        match self.only.iter().find(|(_, values)| values.is_empty()) {
            Some((name, _)) => {
                Err(Refusal::Pinned(format!("This login is pinned to no value of `{name}`, so it sees no events.")))
            }
            None => Ok(()),
        }
    }

    /// The type's entry in `events/list`, in which each pinned filter is required and lists its values.
    pub fn describe(&self, kind: &EventType) -> Value {
        let mut descriptor = kind.descriptor.clone();
        let schema = &mut descriptor["inputSchema"];
        for (filter, values) in kind.filters().iter().filter_map(|filter| Some((filter, self.only.get(&filter.name)?)))
        {
            let argument = &mut schema["properties"][&filter.name];
            match if filter.op.takes_list() { &mut argument["items"] } else { argument } {
                Value::Object(one_value) => drop(one_value.insert("enum".into(), values.as_slice().into())),
                any => *any = serde_json::json!({ "enum": values }),
            }
            let mut required = schema["required"].as_array().cloned().unwrap_or_default();
            required.extend(Some(Value::from(&*filter.name)).filter(|name| !required.contains(name)));
            schema["required"] = required.into();
        }
        descriptor
    }

    /// The selector for `arguments`, if it stays within this login's view.
    pub fn select(&self, kind: &Arc<EventType>, arguments: &Value) -> Result<Selector, Refusal> {
        let view = self.view(kind)?;
        let selector = Selector::new(&self.workspace, kind, arguments)?;
        for (pin, own) in view.conditions() {
            if !selector
                .conditions()
                .any(|(filter, given)| filter.name == pin.name && given.iter().all(|term| own.contains(term)))
            {
                let own = json::shorten(&own.join(", "), 300).into_owned();
                return Err(Refusal::Pinned(format!(
                    "This login must give the filter `{}`, with no value but its own: {own}.",
                    pin.name
                )));
            }
        }
        Ok(self.with_rules(selector))
    }

    pub fn set_acts_as(&mut self, names: Vec<String>, now: Moment) {
        if names != self.acts_as {
            self.acted_as.truncate(EARLIER_NAMES - 1);
            self.acted_as.insert(0, (now, std::mem::replace(&mut self.acts_as, names)));
        }
    }

    /// Its own `acts_as` at an earlier time.
    pub fn acts_as_at(&self, time: Moment) -> &[String] {
        self.acted_as.iter().rfind(|(replaced_at, _)| time < *replaced_at).map_or(&self.acts_as, |(_, names)| names)
    }

    /// The selector as it wakes this login.
    pub fn with_rules(&self, selector: Selector) -> Selector {
        selector.with_rules(&self.acts_as, self.wakes_per_hour)
    }

    /// Whether its selectors can change while its subscriptions' records do not.
    pub fn shapes_selectors(&self) -> bool {
        !self.only.is_empty() || !self.acts_as.is_empty() || self.wakes_per_hour.is_some()
    }
}
