//! The Kafka front door: Kafka's wire protocol, on a port of its own.
//!
//! A [`connection`] reads [`frame`]s, and a frame becomes a [`request`] once its [`layout`] has been checked. One module
//! answers each kind of request, from a [`view`] of the catalog and through the core or the [`groups`]. Whatever a client can make the
//! door hold is drawn from a pool of [`memory`].

mod brokers;
mod configs;
mod connection;
mod fetch;
mod frame;
mod groups;
mod layout;
mod memory;
mod metadata;
mod offsets;
mod produce;
mod refusal;
mod request;
mod topics;
mod view;

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::protocol::StrBytes;
use tidelog_env::network::Listener;
use tidelog_metadata::MetadataClient;
use tidelog_proto::NodeId;
use tokio::task::JoinSet;

use self::brokers::KafkaId;
use self::groups::coordinator::{self, Coordinator};
use self::memory::Pools;
use super::Uploads;
use crate::core::Core;
use crate::metrics::Metrics;

/// Each may hold a few small buffers that no pool counts. Further ones are closed at once.
const CONNECTIONS: usize = 16_384;

/// A failed accept, for example for lack of file descriptors, would otherwise be retried in a busy loop.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// A broker's port for Kafka clients.
pub struct KafkaPort {
    /// The bound port.
    pub listener: Box<dyn Listener>,
    /// Where clients reach it.
    pub advertise: String,
}

/// What all connections share.
struct Door {
    core: Core,
    metadata: MetadataClient,
    node: NodeId,
    id: KafkaId,
    uploads: Uploads,
    pools: Pools,
    coordinator: Coordinator,
    metrics: Metrics,
}

/// Serves a broker that the catalog lists as `node`. Dropping the future cuts every connection.
pub(crate) async fn serve(port: KafkaPort, core: Core, node: NodeId, metadata: MetadataClient, uploads: Uploads) {
    let (id, metrics) = (KafkaId::of(&port.advertise), core.metrics().clone());
    let (coordinator, inbox) = Coordinator::new();
    let door = Arc::new(Door { core, metadata, node, id, uploads, pools: Pools::default(), coordinator, metrics });
    let _coordinating = tidelog_env::spawn(coordinator::run(door.clone(), inbox));
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = connections.join_next() => {}
            accepted = port.listener.accept() => match accepted {
                Ok(_) if connections.len() >= CONNECTIONS => drop(door.metrics.kafka_cut_connections.inc()),
                Ok(stream) => drop(connections.spawn(connection::converse(door.clone(), stream))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a Kafka connection");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            },
        }
        door.metrics.kafka_connections.set(connections.len() as i64);
    }
}

/// A string, or one of the protocol's names for one.
fn text<T: From<StrBytes>>(text: impl ToString) -> T {
    StrBytes::from_string(text.to_string()).into()
}

/// A duration in a request. Negative means none.
fn millis(millis: i32) -> Duration {
    Duration::from_millis(millis.try_into().unwrap_or(0))
}
