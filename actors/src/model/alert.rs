//! The changes in Rookery's own health, each of which becomes one event.

use serde_json::{Value, json};

use crate::model::catalog::own;
use crate::model::event::EventId;
use crate::model::listener::Listener;
use crate::model::subscription::Subscription;
use crate::model::time::Moment;

/// In the order of `own::types`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Topic {
    CallbackDown,
    CallbackRecovered,
    GivenUp,
    SourceFailing,
    SourceRecovered,
    Throttled,
}

/// Troubles that have no clear end are told once for each hour of the clock at most.
pub fn hour_of(time: Moment) -> Moment {
    Moment(time.0 - time.0 % 3_600_000)
}

/// One change of state. It may be raised again, after a restart or on another node, and still makes one event.
#[derive(Clone, Debug)]
pub struct Alert {
    pub topic: Topic,
    pub workspace: String,
    pub id: EventId,
    pub data: Value,
}

impl Alert {
    /// `subject` and `episode` tell this change from every other of its topic.
    fn new(topic: Topic, workspace: &str, (subject, episode): (&str, Moment), since: Moment, mut data: Value) -> Self {
        data["since"] = since.to_string().into();
        data.as_object_mut().into_iter().for_each(|members| members.retain(|_, value| !value.is_null()));
        let id = EventId::hashed(&json!([own::types()[topic as usize].name, subject, episode.0]).to_string());
        Self { topic, workspace: workspace.into(), id, data }
    }

    pub fn name(&self) -> &'static str {
        &own::types()[self.topic as usize].name
    }

    pub fn of_webhook(topic: Topic, record: &Subscription, episode: Moment, since: Moment) -> Self {
        let (id, client) = (record.id.to_string(), record.client.as_ref().map(|client| &client.name));
        let (login, event, origin) = (&record.login, &record.name, record.url.origin());
        let data = json!({ "subscription": id, "client": client, "login": login, "event": event, "origin": origin });
        Self::new(topic, &record.workspace, (&id, episode), since, data)
    }

    pub fn given_up_by(listener: &Listener, event: &str, now: Moment) -> Self {
        let data = json!({ "listener": listener.id, "client": listener.name, "login": listener.login, "event": event });
        Self::new(Topic::GivenUp, &listener.workspace, (&listener.id, hour_of(now)), now, data)
    }

    pub fn throttled(workspace: &str, login: &str, now: Moment) -> Self {
        Self::new(Topic::Throttled, workspace, (login, hour_of(now)), now, json!({ "login": login }))
    }

    pub fn of_source(topic: Topic, workspace: &str, source: &str, since: Moment) -> Self {
        Self::new(topic, workspace, (source, since), since, json!({ "source": source }))
    }
}
