//! Samples the metrics, and turns them into the lines of the overview's charts.

use std::collections::VecDeque;
use std::time::Duration;

use actix_web::web::Data;
use parking_lot::Mutex;
use rookery_actors::model::history::Verdict;

use crate::context::App;

const EVERY: Duration = Duration::from_secs(2);
/// An hour of them.
const SAMPLES: usize = 1800;
const POINTS: usize = 60;

/// What happened in one period.
#[derive(Clone, Copy)]
struct Sample {
    accepted: u64,
    delivered: u64,
    failed: u64,
    lost: u64,
    latency_sum_ms: u64,
    latency_most_ms: u64,
}

#[derive(Default)]
pub struct Samples(Mutex<VecDeque<Sample>>);

pub async fn sample(app: Data<App>, state: Data<super::State>) {
    let (metrics, mut before) = (app.router.metrics(), [0; 4]);
    loop {
        tokio::time::sleep(EVERY).await;
        let lost = [Verdict::GivenUp, Verdict::Expired, Verdict::Stale, Verdict::TooLarge, Verdict::Damaged]
            .map(|verdict| metrics.counted(verdict))
            .iter()
            .sum();
        let totals = [
            metrics.accepted.get() + metrics.too_large.get(),
            metrics.counted(Verdict::Delivered),
            metrics.counted(Verdict::Failed),
            lost,
        ];
        let [accepted, delivered, failed, lost] = std::array::from_fn(|index| totals[index] - before[index]);
        let ([latency_sum_ms, latency_most_ms], mut samples) = (metrics.take_latency_ms(), state.samples.0.lock());
        if samples.len() == SAMPLES {
            samples.pop_front();
        }
        samples.push_back(Sample { accepted, delivered, failed, lost, latency_sum_ms, latency_most_ms });
        before = totals;
    }
}

pub struct Chart {
    pub title: &'static str,
    pub peak: String,
    /// Each with its name, its colour's class, and its points in a box of 100 by 100.
    pub lines: [(&'static str, &'static str, String); 2],
}

impl Chart {
    fn new(title: &'static str, unit: &str, lines: [(&'static str, &'static str, Vec<f64>); 2]) -> Self {
        let peak = lines.iter().flat_map(|(.., values)| values).copied().fold(0.0, f64::max);
        let points = |values: Vec<f64>| {
            let point = |(index, value): (usize, &f64)| {
                format!(
                    "{:.1},{:.1} ",
                    index as f64 * 100.0 / (values.len() - 1) as f64,
                    98.0 - 96.0 * value / peak.max(f64::MIN_POSITIVE)
                )
            };
            values.iter().enumerate().map(point).collect()
        };
        Self {
            title,
            peak: format!("{peak:.*} {unit}", usize::from(peak < 10.0)),
            lines: lines.map(|(name, class, values)| (name, class, points(values))),
        }
    }
}

impl Samples {
    /// The time that the charts cover, and the charts; none until there are two points to join.
    pub fn charts(&self) -> (Duration, Vec<Chart>) {
        let mut samples = self.0.lock();
        let (count, samples) = (samples.len(), samples.make_contiguous());
        if count < 2 {
            return (Duration::ZERO, Vec::new());
        }
        let groups = || samples.chunks(count.div_ceil(POINTS));
        let sum = |group: &[Sample], field: fn(&Sample) -> u64| group.iter().map(field).sum::<u64>() as f64;
        let rate =
            |field| groups().map(|group| sum(group, field) / (EVERY * group.len() as u32).as_secs_f64()).collect();
        let mean = groups()
            .map(|group| sum(group, |sample| sample.latency_sum_ms) / sum(group, |sample| sample.delivered).max(1.0))
            .collect();
        let most =
            groups().map(|group| group.iter().map(|sample| sample.latency_most_ms).max().unwrap_or(0) as f64).collect();
        let charts = vec![
            Chart::new(
                "Throughput",
                "a second",
                [
                    ("events in", "accent", rate(|sample| sample.accepted)),
                    ("delivered", "good", rate(|sample| sample.delivered)),
                ],
            ),
            Chart::new(
                "Failures",
                "a second",
                [
                    ("to be retried", "warn", rate(|sample| sample.failed)),
                    ("given up", "bad", rate(|sample| sample.lost)),
                ],
            ),
            Chart::new("Latency to the callback's 2xx", "ms", [("slowest", "warn", most), ("mean", "accent", mean)]),
        ];
        (EVERY * count as u32, charts)
    }
}
