//! What each broker has served, for the console's charts.

use std::time::Duration;

use futures::future::join_all;
use tidelog_metadata::NodeRole;
use tidelog_proto::Result;
use tidelog_proto::wire::v1;

use crate::core::Core;
use crate::metrics::Latency;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) async fn traffic(core: &Core, only_this_broker: bool) -> Result<v1::GetTrafficResponse> {
    let (id, metrics, catalog) = (core.context()?.id, core.metrics(), core.metadata()?.catalog());
    let read = [&metrics.cache_read_bytes, &metrics.bookie_read_bytes, &metrics.tiered_read_bytes];
    let mut brokers = vec![v1::Traffic {
        id: id.to_string(),
        address: core.config().advertise_client.clone(),
        published_messages: metrics.confirmed_messages.get(),
        published_bytes: metrics.confirmed_bytes.get(),
        read_bytes: read.iter().map(|counter| counter.get()).sum(),
        latency_counts: metrics.publish_seconds.counts().collect(),
    }];
    let others = catalog.nodes(NodeRole::Broker).filter(|other| other.up && other.id != id && !only_this_broker);
    let answers = join_all(others.map(|other| ask(core, &other.address)).collect::<Vec<_>>()).await;
    let latency_bounds_seconds = Latency::BOUNDS.to_vec();
    // Another release may count by other bounds.
    let comparable = answers.into_iter().flatten().filter(|answer| answer.latency_bounds_seconds == Latency::BOUNDS);
    brokers.extend(comparable.flat_map(|answer| answer.brokers));
    Ok(v1::GetTrafficResponse { latency_bounds_seconds, brokers })
}

async fn ask(core: &Core, address: &str) -> Option<v1::GetTrafficResponse> {
    let mut broker = core.cluster_at(address).ok()?;
    let asking = broker.get_traffic(v1::GetTrafficRequest { only_this_broker: true });
    Some(tokio::time::timeout(ANSWER_TIMEOUT, asking).await.ok()?.ok()?.into_inner())
}
