//! What each broker has served, for the console's charts.

use std::time::Duration;

use futures::future::join_all;
use tidelog_metadata::NodeRole;
use tidelog_proto::Result;
use tidelog_proto::wire::v1;

use super::Cluster;
use crate::access::{Caller, rules};
use crate::metrics::Latency;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

impl Cluster {
    /// What this broker has served, or each of them.
    pub async fn traffic(&self, caller: &Caller, only_this_broker: bool) -> Result<v1::GetTrafficResponse> {
        caller.admit(rules::MONITOR.on("")).await?;
        let (id, metrics, catalog) = (self.router.id(), &self.router.context().metrics, self.router.catalog());
        let read = [&metrics.cache_read_bytes, &metrics.bookie_read_bytes, &metrics.tiered_read_bytes];
        let mut brokers = vec![v1::Traffic {
            id: id.to_string(),
            address: self.client_address.clone(),
            published_messages: metrics.confirmed_messages.get(),
            published_bytes: metrics.confirmed_bytes.get(),
            read_bytes: read.iter().map(|counter| counter.get()).sum(),
            latency_counts: metrics.publish_seconds.counts().collect(),
        }];
        let others = catalog.nodes(NodeRole::Broker).filter(|other| other.up && other.id != id && !only_this_broker);
        let answers = join_all(others.map(|other| self.traffic_at(&other.address)).collect::<Vec<_>>()).await;
        let latency_bounds_seconds = Latency::BOUNDS.to_vec();
        // Another release may count by other bounds.
        let comparable =
            answers.into_iter().flatten().filter(|answer| answer.latency_bounds_seconds == Latency::BOUNDS);
        brokers.extend(comparable.flat_map(|answer| answer.brokers));
        Ok(v1::GetTrafficResponse { latency_bounds_seconds, brokers })
    }

    async fn traffic_at(&self, address: &str) -> Option<v1::GetTrafficResponse> {
        let mut broker = self.router.cluster_at(address).ok()?;
        let asking = broker.get_traffic(v1::GetTrafficRequest { only_this_broker: true });
        Some(tokio::time::timeout(ANSWER_TIMEOUT, asking).await.ok()?.ok()?.into_inner())
    }
}
