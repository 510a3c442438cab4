//! A histogram of times that the broker can read back, which the library's own cannot.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

/// Clones count together.
#[derive(Clone, Debug, Default)]
pub(crate) struct Latency {
    counts: Arc<[AtomicU64; Self::BOUNDS.len() + 1]>,
    total_micros: Arc<AtomicU64>,
}

impl Latency {
    /// In seconds.
    pub(crate) const BOUNDS: [f64; 16] =
        [1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0];

    pub(crate) fn observe(&self, time: Duration) {
        self.counts[Self::BOUNDS.partition_point(|bound| *bound < time.as_secs_f64())].fetch_add(1, Relaxed);
        self.total_micros.fetch_add(time.as_micros() as u64, Relaxed);
    }

    /// For each bound, the times above the one before and up to it; then those above all.
    pub(crate) fn counts(&self) -> impl Iterator<Item = u64> {
        self.counts.iter().map(|count| count.load(Relaxed))
    }
}

impl EncodeMetric for Latency {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> std::fmt::Result {
        let buckets: Vec<_> = Self::BOUNDS.into_iter().chain([f64::MAX]).zip(self.counts()).collect();
        let (sum, count) = (self.total_micros.load(Relaxed) as f64 / 1e6, buckets.iter().map(|(_, count)| count).sum());
        encoder.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}
