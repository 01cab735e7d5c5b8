//! When a timer fires.

use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use rookery_actors::model::time::{Moment, millis};

#[derive(Clone, Debug)]
pub enum Schedule {
    Every(Duration),
    Cron(Box<Cron>, TimeZone),
}

fn zoned(time: Moment, zone: &TimeZone) -> Option<ZonedDateTime> {
    Some(Timestamp::from_second(time.seconds().try_into().ok()?).ok()?.to_zoned_datetime(zone.clone()))
}

fn moment(time: ZonedDateTime) -> Option<Moment> {
    time.timestamp().as_millisecond().try_into().ok().map(Moment)
}

impl Schedule {
    /// A time that summer time skips fires right after the gap, and one that comes twice fires once.
    /// With `*` or a step for the hour or minute, it follows the wall clock.
    pub fn cron(pattern: &str, zone: TimeZone) -> Result<Self, String> {
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed);
        let cron = parser.sloppy_ranges(true).fixed_time_rule(FixedTimeRule::NoWildcard).build().parse(pattern);
        let cron = cron.map_err(|error| format!("give five fields, such as \"0 9 * * mon-fri\" ({error})"))?;
        let schedule = Self::Cron(cron.into(), zone);
        if schedule.after(Moment::now()) == Moment::NEVER { Err("this time never comes".into()) } else { Ok(schedule) }
    }

    /// The time that follows `last`.
    pub fn after(&self, last: Moment) -> Moment {
        match self {
            Self::Every(period) => last + *period,
            Self::Cron(cron, zone) => zoned(last, zone)
                .and_then(|last| moment(cron.find_next_occurrence(&last, false).ok()?))
                .unwrap_or(Moment::NEVER),
        }
    }

    /// The latest time after `last` that has come by `now`.
    pub fn latest(&self, last: Moment, now: Moment) -> Option<Moment> {
        let next = Some(self.after(last)).filter(|next| *next <= now)?;
        Some(match self {
            Self::Every(period) => Moment(now.0 - (now.0 - last.0) % millis(*period)),
            Self::Cron(cron, zone) => zoned(now, zone)
                .and_then(|now| moment(cron.find_previous_occurrence(&now, true).ok()?))
                .map_or(next, |latest| latest.max(next)),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(time: &str) -> Moment {
        Moment(time.parse::<Timestamp>().unwrap().as_millisecond() as u64)
    }

    /// The first three times after `from` in Amsterdam, as a timer that is never late finds them.
    fn times(pattern: &str, from: &str) -> [String; 3] {
        let (schedule, mut last) =
            (Schedule::cron(pattern, TimeZone::get("Europe/Amsterdam").unwrap()).unwrap(), at(from));
        [(); 3].map(|()| {
            last = schedule.latest(last, schedule.after(last) + Duration::from_millis(3)).unwrap();
            last.to_string()[5..16].into()
        })
    }

    #[test]
    fn a_fixed_time_fires_once_on_the_days_when_summer_time_changes() {
        assert_eq!(times("30 2 * * *", "2027-03-27T00:00Z"), ["03-27T01:30", "03-28T01:00", "03-29T00:30"]);
        assert_eq!(times("30 2 * * *", "2027-10-30T00:00Z"), ["10-30T00:30", "10-31T00:30", "11-01T01:30"]);
        assert_eq!(times("30 2,14 * * *", "2027-10-30T20:00Z"), ["10-31T00:30", "10-31T13:30", "11-01T01:30"]);
        assert_eq!(times("0 9 * * mon-fri", "2027-03-25T12:00Z"), ["03-26T08:00", "03-29T07:00", "03-30T07:00"]);
    }

    #[test]
    fn an_hourly_time_fires_in_each_real_hour() {
        assert_eq!(times("30 * * * *", "2027-10-31T00:00Z"), ["10-31T00:30", "10-31T01:30", "10-31T02:30"]);
        assert_eq!(times("30 * * * *", "2027-03-28T00:00Z"), ["03-28T00:30", "03-28T01:30", "03-28T02:30"]);
    }

    #[test]
    fn after_downtime_only_the_latest_time_is_due() {
        let (last, now) = (at("2027-01-01T09:10Z"), at("2027-01-09T12:15Z"));
        let schedules =
            [Schedule::Every(Duration::from_secs(3600)), Schedule::cron("0 9 * * *", TimeZone::UTC).unwrap()];
        for (schedule, latest) in schedules.iter().zip(["2027-01-09T12:10Z", "2027-01-09T09:00Z"].map(at)) {
            assert_eq!([schedule.latest(last, now), schedule.latest(latest, now)], [Some(latest), None]);
        }
    }
}
