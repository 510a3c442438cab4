//! What a store counts.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

/// Clones count together.
#[derive(Clone)]
pub(crate) struct StoreMetrics {
    pub(super) written_bytes: Counter,
    pub(super) read_bytes: Counter,
    pub(super) moved_bytes: Counter,
    pub(super) damaged_entries: Counter,
    flush_seconds: Histogram,
}

impl StoreMetrics {
    pub(crate) fn register(registry: &mut Registry) -> Self {
        let mut counter = |name: &str, help: &str| {
            let counter = Counter::default();
            registry.register(name, help, counter.clone());
            counter
        };
        let metrics = Self {
            written_bytes: counter("written_bytes", "Bytes of the append stream, padding included"),
            read_bytes: counter("read_bytes", "Bytes of entries read from extents"),
            moved_bytes: counter("moved_bytes", "Bytes of live entries moved out of mostly dead extents"),
            damaged_entries: counter("damaged_entries", "Entries that could not be read back"),
            flush_seconds: Histogram::new(exponential_buckets(50e-6, 2.0, 16)),
        };
        registry.register("flush_seconds", "Time to write and flush one batch", metrics.flush_seconds.clone());
        metrics
    }

    pub(super) fn count_flush(&self, size_bytes: u64, took: Duration) {
        self.written_bytes.inc_by(size_bytes);
        self.flush_seconds.observe(took.as_secs_f64());
    }
}
