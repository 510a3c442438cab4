//! What a mirror shows at `/metrics`.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

type ByTopic<M> = Family<[(&'static str, String); 1], M>;

/// Cheap to clone.
#[derive(Clone, Default)]
pub struct Metrics {
    lag_offsets: ByTopic<Gauge>,
    failing: ByTopic<Gauge>,
    copied_messages: Counter,
    copied_bytes: Counter,
    missed_offsets: Counter,
    pub(crate) groups_failing: Gauge,
}

pub(crate) struct TopicMetrics {
    pub(crate) lag_offsets: Gauge,
    pub(crate) failing: Gauge,
    pub(crate) copied_messages: Counter,
    pub(crate) copied_bytes: Counter,
    pub(crate) missed_offsets: Counter,
}

impl Metrics {
    /// Shows them all.
    pub fn registry(&self) -> Registry {
        let (mut registry, all) = (Registry::with_prefix("tidelog_mirror"), self.clone());
        registry.register("lag_offsets", "Offsets that a copy lacked when the source last answered", all.lag_offsets);
        registry.register("failing", "1 while a topic cannot be copied", all.failing);
        registry.register("groups_failing", "1 while groups' offsets cannot be copied", all.groups_failing);
        registry.register("copied_messages", "Messages that have been confirmed as copies", all.copied_messages);
        registry.register("copied_bytes", "The size of their batches", all.copied_bytes);
        registry.register(
            "missed_offsets",
            "Offsets that the source deleted before they were copied",
            all.missed_offsets,
        );
        registry
    }

    pub(crate) fn of_topic(&self, name: &str) -> TopicMetrics {
        let [lag_offsets, failing] =
            [&self.lag_offsets, &self.failing].map(|it| it.get_or_create(&[("topic", name.to_owned())]).clone());
        let Self { copied_messages, copied_bytes, missed_offsets, .. } = self.clone();
        TopicMetrics { lag_offsets, failing, copied_messages, copied_bytes, missed_offsets }
    }

    pub(crate) fn forget_topic(&self, name: &str) {
        [&self.lag_offsets, &self.failing].into_iter().for_each(|it| _ = it.remove(&[("topic", name.to_owned())]));
    }
}
