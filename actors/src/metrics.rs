//! The counters of the routing core. No label takes a value from a client or a source.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::model::count::Count;
use crate::model::history::Verdict;
use crate::model::time::millis;

/// Counters that differ in one label.
pub type Counters = Family<[(&'static str, &'static str); 1], Counter>;

pub struct Metrics {
    pub accepted: Counter,
    pub duplicates: Counter,
    pub too_large: Counter,
    deliveries: [Counter; Verdict::ALL.len()],
    delivery_seconds: Histogram,
    /// The sum and the greatest of the latencies since they were last taken, in milliseconds.
    latency_ms: [AtomicU64; 2],
    pub subscriptions: Gauge,
    pub streams: Gauge,
    backlog: Gauge,
    backlog_exact: Gauge,
    deliveries_exact: Gauge,
    pub backlog_age: Gauge,
    pub restarts: Counter,
    pub history_dropped: Counter,
    pub listener_give_ups: Counter,
    pub derived: Counter,
}

impl Metrics {
    pub fn new(registry: &mut Registry) -> Self {
        let (events, deliveries) = (Counters::default(), Counters::default());
        let [accepted, duplicates, too_large] =
            ["accepted", "duplicate", "too_large"].map(|status| events.get_or_create_owned(&[("status", status)]));
        let metrics = Self {
            accepted,
            duplicates,
            too_large,
            deliveries: Verdict::ALL.map(|verdict| deliveries.get_or_create_owned(&[("outcome", verdict.name())])),
            delivery_seconds: Histogram::new(exponential_buckets(0.001, 4.0, 13)),
            latency_ms: Default::default(),
            subscriptions: Gauge::default(),
            streams: Gauge::default(),
            backlog: Gauge::default(),
            backlog_exact: Gauge::default(),
            deliveries_exact: Gauge::default(),
            backlog_age: Gauge::default(),
            restarts: Counter::default(),
            history_dropped: Counter::default(),
            listener_give_ups: Counter::default(),
            derived: Counter::default(),
        };
        metrics.backlog_exact.set(1);
        metrics.deliveries_exact.set(1);
        registry.register("ingested_events", "Events answered 202, by status", events);
        registry.register("deliveries", "Webhook attempts and dropped events, by outcome", deliveries);
        registry.register(
            "deliveries_exact",
            "1, or 0 once `expired` or `dropped` is only a lower bound",
            metrics.deliveries_exact.clone(),
        );
        registry.register(
            "delivery_latency_seconds",
            "Time from acceptance to a callback's 2xx",
            metrics.delivery_seconds.clone(),
        );
        registry.register("subscriptions", "Subscription actors on this router", metrics.subscriptions.clone());
        registry.register("streams", "Open push streams and held listeners", metrics.streams.clone());
        registry.register("backlog", "Deliveries in flight, waiting or to be retried", metrics.backlog.clone());
        registry.register(
            "backlog_exact",
            "1, or 0 while the backlog is only a lower bound",
            metrics.backlog_exact.clone(),
        );
        registry.register("backlog_age_seconds", "Age of the oldest event in the backlog", metrics.backlog_age.clone());
        registry.register("actor_restarts", "Subscription actors rebuilt after a panic", metrics.restarts.clone());
        registry.register(
            "history_dropped",
            "Attempts left out of the history because it could not be written",
            metrics.history_dropped.clone(),
        );
        registry.register(
            "listener_give_ups",
            "Events that the clients of listeners gave up",
            metrics.listener_give_ups.clone(),
        );
        registry.register("derived_events", "Views and digests that this router has made", metrics.derived.clone());
        metrics
    }

    pub fn count(&self, verdict: Verdict) {
        self.deliveries[verdict as usize].inc();
    }

    pub fn count_drops(&self, verdict: Verdict, events: Count) {
        self.deliveries[verdict as usize].inc_by(events.value);
        if !events.is_exact {
            self.deliveries_exact.set(0);
        }
    }

    pub fn are_drops_exact(&self) -> bool {
        self.deliveries_exact.get() == 1
    }

    pub fn set_backlog(&self, count: Count) {
        self.backlog.set(count.value as i64);
        self.backlog_exact.set(count.is_exact.into());
    }

    pub fn backlog(&self) -> Count {
        Count { value: self.backlog.get() as u64, is_exact: self.backlog_exact.get() == 1 }
    }

    pub fn delivered_after(&self, latency: Duration) {
        self.delivery_seconds.observe(latency.as_secs_f64());
        self.latency_ms[0].fetch_add(millis(latency), Relaxed);
        self.latency_ms[1].fetch_max(millis(latency), Relaxed);
    }

    pub fn take_latency_ms(&self) -> [u64; 2] {
        self.latency_ms.each_ref().map(|value| value.swap(0, Relaxed))
    }

    pub fn counted(&self, verdict: Verdict) -> u64 {
        self.deliveries[verdict as usize].get()
    }
}
