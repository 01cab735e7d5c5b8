//! Tells operators of each change in a subscription's health: in the list of troubles, and by an alert.

use super::machine::Machine;
use crate::model::alert::{self, Alert, Topic};
use crate::model::catalog::is_own_type;
use crate::model::subscription::Subscription;
use crate::model::time::Moment;
use crate::shared::Shared;
use crate::troubles::Trouble;

/// What has been told.
#[derive(Default)]
pub struct Herald {
    trouble: Option<Trouble>,
    outage: Option<Moment>,
    /// The episode in which events were last given up.
    given_up: Moment,
}

/// The delivery of an alert raises none, or a pager that is down would be sent ever more.
fn raise(shared: &Shared, record: &Subscription, alert: Alert) {
    if !is_own_type(&record.name) {
        shared.alert(alert);
    }
}

impl Herald {
    pub fn tell_trouble(&mut self, shared: &Shared, record: &Subscription, incarnation: u64, trouble: Option<Trouble>) {
        if std::mem::replace(&mut self.trouble, trouble) != trouble {
            shared.troubles.set(record, incarnation, trouble);
            if trouble == Some(Trouble::Throttled) {
                raise(shared, record, Alert::throttled(&record.workspace, &record.login, Moment::now()));
            }
        }
    }

    pub fn tell_outage(&mut self, shared: &Shared, record: &Subscription, machine: &Machine) {
        let (topic, since) = match (std::mem::replace(&mut self.outage, machine.outage()), self.outage) {
            (None, Some(since)) => (Topic::CallbackDown, since),
            (Some(since), None) => (Topic::CallbackRecovered, since),
            _ => return,
        };
        raise(shared, record, Alert::of_webhook(topic, record, since, since));
    }

    /// Once in an outage, and otherwise once in an hour.
    pub fn tell_given_up(&mut self, shared: &Shared, record: &Subscription, now: Moment) {
        let episode = self.outage.unwrap_or(alert::hour_of(now));
        if std::mem::replace(&mut self.given_up, episode) != episode {
            raise(shared, record, Alert::of_webhook(Topic::GivenUp, record, episode, now));
        }
    }
}
