//! What a relay shows at `/metrics`.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

#[derive(Default)]
pub(crate) struct Metrics {
    pub(crate) active: Gauge,
    pub(crate) aside_rows: Gauge,
    pub(crate) published_rows: Counter,
    pub(crate) refused_rows: Counter,
    pub(crate) failures: Counter,
}

impl Metrics {
    pub(crate) fn registry(&self) -> Registry {
        let mut registry = Registry::with_prefix("tidelog_relay");
        registry.register("active", "1 while this relay works, and 0 while it stands by or waits", self.active.clone());
        registry.register("aside_rows", "Rows that are set aside, or wait behind one that is", self.aside_rows.clone());
        registry.register("published_rows", "Rows whose message was confirmed", self.published_rows.clone());
        registry.register("refused_rows", "Rows that were set aside with a reason", self.refused_rows.clone());
        registry.register(
            "failures",
            "Tries that failed because PostgreSQL or the cluster was down",
            self.failures.clone(),
        );
        registry
    }
}
