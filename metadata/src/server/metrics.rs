//! What `/metrics` shows. Gauges are read when they are asked for, so they cost nothing in between.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::Node;

pub(super) fn registry(node: &Arc<Node>) -> Registry {
    let mut registry = Registry::with_prefix("tidelog_metadata");
    registry.register("proposals", "Proposals that this node has made as leader", node.proposals.clone());
    let help = "Brokers and bookies that this node, as leader, has found down without their leaving first";
    registry.register("nodes_marked_down", help, node.nodes_marked_down.clone());
    registry.register_collector(Box::new(Gauges(node.clone())));
    registry
}

#[derive(derive_more::Debug)]
struct Gauges(#[debug(skip)] Arc<Node>);

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut gauge = |name: &str, help: &str, value: u64| {
            let gauge = ConstGauge::new(i64::try_from(value).unwrap_or(i64::MAX));
            gauge.encode(encoder.encode_descriptor(name, help, None, gauge.metric_type())?)
        };
        let Node { group, leadership, .. } = &*self.0;
        let (state, catalog) = (group.metrics(), group.me.applied.catalog());
        gauge("leader", "Whether this node leads and a majority answers it.", leadership.borrow().is_some().into())?;
        gauge("has_leader", "Whether this node knows of a leader.", state.current_leader.is_some().into())?;
        gauge("term", "The Raft term.", state.current_term)?;
        gauge("log_index", "The index of the last entry in the log.", state.last_log_index.unwrap_or(0))?;
        gauge(
            "purged_index",
            "The last index that is in the snapshot only.",
            state.purged.map_or(0, |last| last.index),
        )?;
        gauge("catalog_version", "The version of the catalog on this node.", catalog.version())?;
        let mut sizes = catalog.sizes().into_iter();
        sizes.try_for_each(|(kind, count)| gauge(kind, &format!("The {kind} in the catalog."), count as u64))
    }
}
