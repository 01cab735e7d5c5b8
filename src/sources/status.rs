//! Each source's times and failures as metrics, read when they are scraped.

use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use rookery_actors::model::time::Moment;
use rookery_actors::router::{SourceStatus, SourceStatuses};

type Gauge = (&'static str, &'static str, fn(&SourceStatus) -> Option<u64>);

const GAUGES: [Gauge; 5] = [
    ("source_last_look_seconds", "When a source was last looked at or called, in Unix time", |status| {
        status.last_look.map(Moment::seconds)
    }),
    ("source_last_event_seconds", "When it last made an event", |status| status.last_event.map(Moment::seconds)),
    ("source_last_error_seconds", "When it last had an error", |status| Some(status.last_error.as_ref()?.0.seconds())),
    ("source_next_look_seconds", "When it is next looked at", |status| status.next_look.map(Moment::seconds)),
    ("source_failures", "Its looks or requests that have failed in a row", |status| Some(status.failures.into())),
];

#[derive(Debug)]
pub struct Gauges(pub Arc<SourceStatuses>);

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let statuses = self.0.all();
        for (name, help, read) in GAUGES {
            let mut gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (source, value) in statuses.iter().filter_map(|(source, status)| Some((source.as_str(), read(status)?)))
            {
                gauge.encode_family(&[("source", source)])?.encode_gauge(&value.cast_signed())?;
            }
        }
        Ok(())
    }
}
