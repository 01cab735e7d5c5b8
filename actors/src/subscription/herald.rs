//! Tells operators of each change in a subscription's health: in the list of troubles, and by an alert.

use crate::model::alert::{self, Alert, Topic};
use crate::model::catalog::is_own_type;
use crate::model::progress::Misses;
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

    /// A crash may have lost the alert of an outage, so it is raised again for as long as the log would drop a repeat.
    pub fn resume(&mut self, shared: &Shared, record: &Subscription, misses: Option<Misses>) {
        match misses.and_then(Misses::outage) {
            Some(since) if Moment::now().since(since) >= shared.settings.retention => {
                (self.outage, self.given_up) = (Some(since), since)
            }
            _ => self.tell_outage(shared, record, misses),
        }
    }

    pub fn tell_outage(&mut self, shared: &Shared, record: &Subscription, misses: Option<Misses>) {
        let (topic, since) = match (std::mem::replace(&mut self.outage, misses.and_then(Misses::outage)), self.outage) {
            (None, Some(since)) => (Topic::CallbackDown, since),
            (Some(since), None) => (Topic::CallbackRecovered, since),
            _ => return,
        };
        raise(shared, record, Alert::of_webhook(topic, record, since, since));
    }

    /// Once in an outage, and otherwise once in an hour.
    pub fn tell_given_up(&mut self, shared: &Shared, record: &Subscription, misses: Option<Misses>, now: Moment) {
        let episode = misses.map_or(alert::hour_of(now), |misses| misses.since);
        let is_news = self.outage.is_some() || alert::hour_of(self.given_up) != alert::hour_of(now);
        if is_news && std::mem::replace(&mut self.given_up, episode) != episode {
            raise(shared, record, Alert::of_webhook(Topic::GivenUp, record, episode, now));
        }
    }
}
