//! The cluster as Kafka clients are to see it: numbered brokers, a leader for each partition and a coordinator for each
//! group. All of it follows from the catalog, so every broker tells the same.

use kafka_protocol::messages::BrokerId;
use tidelog_metadata::{Catalog, Node, NodeRole, Partition};
use twox_hash::XxHash3_128;

/// A broker's number, which is a hash of its Kafka address and so outlasts restarts. Should two brokers have the same,
/// clients see one of them, and that one forwards for the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct KafkaId(i32);

impl KafkaId {
    /// Java clients number a coordinator's connection from the top of the range down, so ids stay in its lower half.
    pub(super) fn of(address: &str) -> Self {
        Self((XxHash3_128::oneshot(address.as_bytes()) % 1_000_000_000) as i32)
    }
}

impl From<KafkaId> for BrokerId {
    fn from(id: KafkaId) -> Self {
        Self(id.0)
    }
}

/// A broker that is up and has a Kafka port.
#[derive(Clone, Copy)]
pub(super) struct Broker<'a> {
    pub(super) id: KafkaId,
    pub(super) node: &'a Node,
}

impl<'a> Broker<'a> {
    fn of(node: &'a Node) -> Option<Self> {
        (node.up && !node.kafka_address.is_empty()).then(|| Self { id: KafkaId::of(&node.kafka_address), node })
    }

    pub(super) fn host_and_port(&self) -> (&'a str, i32) {
        let (host, port) = self.node.kafka_address.rsplit_once(':').unwrap_or_default();
        (host.trim_matches(['[', ']']), port.parse().unwrap_or(0))
    }
}

/// In order of id.
pub(super) fn all(catalog: &Catalog) -> Vec<Broker<'_>> {
    let mut brokers: Vec<_> = catalog.nodes(NodeRole::Broker).filter_map(Broker::of).collect();
    brokers.sort_by_key(|broker| broker.id);
    brokers.dedup_by_key(|broker| broker.id);
    brokers
}

/// The partition's owner, or one that forwards to it if it has no Kafka port.
pub(super) fn leader<'a>(catalog: &'a Catalog, partition: &Partition) -> Option<Broker<'a>> {
    let owner = catalog.node(partition.owner?).filter(|owner| owner.up)?;
    Broker::of(owner).or_else(|| chosen_for(catalog, &partition.id.0.to_be_bytes()))
}

pub(super) fn coordinator<'a>(catalog: &'a Catalog, group: &str) -> Option<Broker<'a>> {
    chosen_for(catalog, group.as_bytes())
}

/// Rendezvous hashing: a broker that comes or goes takes or leaves its own share, and moves no other.
fn chosen_for<'a>(catalog: &'a Catalog, key: &[u8]) -> Option<Broker<'a>> {
    let brokers = catalog.nodes(NodeRole::Broker).filter_map(Broker::of);
    brokers.max_by_key(|broker| (!broker.node.leaving, XxHash3_128::oneshot_with_seed(broker.id.0 as u64, key)))
}
