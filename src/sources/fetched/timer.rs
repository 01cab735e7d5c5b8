//! `timer`. Its place is the last time at which it has fired.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use rookery_actors::model::time::Moment;
use serde_json::{Map, Value};

use super::memory::Memory;
use super::{Fetcher, Found, Item};
use crate::config::source::Schedule;

/// A place that is further ahead was left by a wrong clock, and would stall the timer.
const AHEAD: Duration = Duration::from_secs(60);

pub struct Timer<'a> {
    schedule: &'a Schedule,
    data: &'a Map<String, Value>,
    next: Moment,
}

impl<'a> Timer<'a> {
    pub fn new(schedule: &'a Schedule, data: &'a Map<String, Value>) -> Self {
        Self { schedule, data, next: Moment(0) }
    }

    fn item(&self, time: Moment) -> Item {
        let timestamp = jiff::Timestamp::from_millisecond(time.0.cast_signed()).ok();
        let (id, mut data) = (timestamp.map(|time| time.to_string()).unwrap_or_default(), self.data.clone());
        data.insert("scheduled_at".into(), id.as_str().into());
        Item { id, payload: Some(Value::Object(data).to_string()), timestamp, ..Item::default() }
    }
}

#[async_trait(?Send)]
impl Fetcher for Timer<'_> {
    async fn look(&mut self, memory: &Memory) -> Result<Found> {
        let now = Moment::now();
        let last = memory.place.as_u64().map(Moment).filter(|last| last.since(now) < AHEAD).unwrap_or(now);
        let due = self.schedule.latest(last, now);
        let last = due.unwrap_or(last);
        self.next = self.schedule.after(last);
        Ok(Found {
            items: due.map(|time| self.item(time)).into_iter().collect(),
            place: last.0.into(),
            warnings: Vec::new(),
        })
    }

    async fn sample(&mut self) -> Result<Found> {
        Ok(Found { items: vec![self.item(self.schedule.after(Moment::now()))], ..Found::default() })
    }

    fn pause(&self) -> Duration {
        self.next.since(Moment::now())
    }

    fn back_off_from(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn remembers(&self) -> usize {
        0
    }
}
