//! What a broker shows at `/metrics`.

mod latency;
mod meter;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};

pub(crate) use self::latency::Latency;
pub(crate) use self::meter::{Meter, total_rate};

/// The bytes of messages that have crossed between this broker's zone and another, by what made them.
#[derive(Clone)]
pub(crate) struct CrossZone {
    pub(crate) replication: Counter,
    pub(crate) bookie_reads: Counter,
    pub(crate) forwarding: Counter,
    pub(crate) clients: Counter,
}

/// Cheap to clone.
#[derive(Clone)]
pub(crate) struct Metrics {
    pub(crate) owned_partitions: Gauge,
    pub(crate) awake_partitions: Gauge,
    pub(crate) awake_hosts: Gauge,
    pub(crate) take_overs: Counter,
    pub(crate) confirmed_messages: Counter,
    pub(crate) confirmed_bytes: Counter,
    pub(crate) cache_read_bytes: Counter,
    pub(crate) bookie_read_bytes: Counter,
    pub(crate) tiered_read_bytes: Counter,
    pub(crate) forwarded_calls: Counter,
    pub(crate) cross_zone: CrossZone,
    pub(crate) remembered_ids: Gauge,
    pub(crate) publish_seconds: Latency,
    refused_calls: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Metrics {
    pub(crate) fn register(registry: &mut Registry) -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(format!("tidelog_broker_{name}"), help, metric.clone());
            metric
        }
        let paths = Family::<[(&str, &str); 1], Counter>::default();
        let paths = add(registry, "cross_zone_bytes", "Bytes of messages to and from other zones", paths);
        let [replication, bookie_reads, forwarding, clients] = ["replication", "bookie_reads", "forwarding", "clients"]
            .map(|path| paths.get_or_create(&[("path", path)]).clone());
        let mut counter = |name, help| add(registry, name, help, Counter::default());
        Self {
            cross_zone: CrossZone { replication, bookie_reads, forwarding, clients },
            take_overs: counter("take_overs", "Partitions taken over from an owner that left a segment open"),
            confirmed_messages: counter("confirmed_messages", "Messages that a majority has flushed"),
            confirmed_bytes: counter("confirmed_bytes", "The size of their batches"),
            cache_read_bytes: counter("cache_read_bytes", "Bytes fetched from the tail cache"),
            bookie_read_bytes: counter("bookie_read_bytes", "Bytes fetched from bookies"),
            tiered_read_bytes: counter("tiered_read_bytes", "Bytes fetched from the object store and its cache"),
            forwarded_calls: counter("forwarded_calls", "Publishes and fetches passed on to a partition's owner"),
            refused_calls: add(registry, "refused_calls", "Calls refused for who makes them", Family::default()),
            publish_seconds: add(
                registry,
                "publish_seconds",
                "Time for an owner to confirm a batch",
                Latency::default(),
            ),
            owned_partitions: add(registry, "owned_partitions", "Partitions that this broker owns", Gauge::default()),
            awake_partitions: add(registry, "awake_partitions", "Those of them that are not asleep", Gauge::default()),
            awake_hosts: add(registry, "awake_queue_hosts", "Those whose queues are not asleep", Gauge::default()),
            remembered_ids: add(registry, "remembered_ids", "Message ids of the last five minutes", Gauge::default()),
        }
    }

    pub(crate) fn count_refusal(&self, reason: &'static str) {
        self.refused_calls.get_or_create(&[("reason", reason)]).inc();
    }
}
