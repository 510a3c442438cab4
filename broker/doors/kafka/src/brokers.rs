//! The cluster as Kafka clients are to see it: numbered brokers, a leader for each partition and a coordinator for each
//! group. All of it follows from the catalog, so every broker tells the same.

use std::collections::BTreeSet;

use kafka_protocol::messages::BrokerId;
use kafka_protocol::protocol::StrBytes;
use tidelog_metadata::{Catalog, Node, NodeRole, Partition};
use tidelog_proto::LogKind;
use twox_hash::XxHash3_128;

use super::{Door, text};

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

    fn host_and_port(&self) -> (&'a str, &'a str) {
        self.node.kafka_address.rsplit_once(':').unwrap_or_default()
    }

    pub(super) fn host(&self) -> StrBytes {
        text(self.host_and_port().0.trim_matches(['[', ']']))
    }

    pub(super) fn port(&self) -> i32 {
        self.host_and_port().1.parse().unwrap_or(0)
    }

    pub(super) fn rack(&self) -> Option<StrBytes> {
        Some(&self.node.zone).filter(|zone| !zone.is_empty()).map(text)
    }
}

/// Fills in the address of a broker, in any of the protocol's many types for that.
macro_rules! with_address {
    ($entry:expr, $broker:expr) => {
        $entry.with_host($broker.host()).with_port($broker.port()).with_rack($broker.rack())
    };
}

pub(super) use with_address;

/// Who is said to hold a partition.
pub(super) struct Placement {
    pub(super) leader: Option<BrokerId>,
    pub(super) replicas: Vec<BrokerId>,
    pub(super) in_sync: Vec<BrokerId>,
}

/// Copies are on bookies, which clients never see, but tools judge a topic's health by its replicas. So a partition lists as
/// many brokers as it has copies, and as many in sync as there are bookies up to take them.
pub(super) struct Placements<'a> {
    catalog: &'a Catalog,
    pub(super) brokers: Vec<Broker<'a>>,
    /// They stand in where there are too few brokers.
    bookies: Vec<BrokerId>,
    bookies_up: usize,
    zones: BTreeSet<&'a str>,
}

impl<'a> Placements<'a> {
    pub(super) fn new(catalog: &'a Catalog) -> Self {
        let bookies = || catalog.nodes(NodeRole::Bookie);
        Self {
            catalog,
            brokers: all(catalog),
            zones: catalog.nodes(NodeRole::Broker).map(|broker| broker.zone.as_str()).collect(),
            bookies: bookies().map(|bookie| KafkaId::of(&bookie.id.to_string()).into()).collect(),
            bookies_up: bookies().filter(|bookie| bookie.up).count(),
        }
    }

    pub(super) fn of(&self, partition: &Partition, copies: u32) -> Placement {
        let leader = leader(self.catalog, partition).map(|leader| BrokerId::from(leader.id));
        let (before, from) = self.brokers.split_at(self.brokers.partition_point(|it| Some(it.id.into()) < leader));
        // A consumer reads only from a broker that is listed, so each other zone's comes next after the leader.
        let readers = self.zones.iter().filter_map(|zone| reader_in(self.catalog, zone, partition));
        let brokers = readers.chain(from.iter().chain(before).copied()).map(|broker| broker.id.into());
        let mut replicas = Vec::from_iter(leader);
        for id in brokers.chain(self.bookies.iter().copied()) {
            if replicas.len() == copies as usize {
                break;
            }
            replicas.extend((!replicas.contains(&id)).then_some(id));
        }
        let open = self.catalog.log(partition.id, LogKind::Messages).next_back().filter(|newest| newest.seal.is_none());
        let is_up = |bookie: &&_| self.catalog.node(**bookie).is_some_and(|bookie| bookie.up);
        let taking_copies = open.map_or(self.bookies_up, |open| open.ensemble.iter().filter(is_up).count());
        Placement { leader, in_sync: replicas.iter().take(taking_copies.max(1)).copied().collect(), replicas }
    }
}

/// A partition's first owner has epoch 1, and Kafka's first leader epoch 0.
pub(super) fn leader_epoch(partition: &Partition) -> i32 {
    partition.epoch.0.saturating_sub(1).try_into().unwrap_or(i32::MAX)
}

/// Any broker serves any administrative request.
pub(super) fn controller(door: &Door, brokers: &[Broker]) -> BrokerId {
    brokers.first().map_or(door.id, |broker| broker.id).into()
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

/// The broker that serves a zone's consumers in place of the leader.
pub(super) fn reader_in<'a>(catalog: &'a Catalog, zone: &str, partition: &Partition) -> Option<Broker<'a>> {
    catalog.reader_in(zone, partition).and_then(Broker::of)
}

pub(super) fn coordinator<'a>(catalog: &'a Catalog, group: &str) -> Option<Broker<'a>> {
    chosen_for(catalog, group.as_bytes())
}

/// Rendezvous hashing: a broker that comes or goes takes or leaves its own share, and moves no other.
fn chosen_for<'a>(catalog: &'a Catalog, key: &[u8]) -> Option<Broker<'a>> {
    let brokers = catalog.nodes(NodeRole::Broker).filter_map(Broker::of);
    brokers.max_by_key(|broker| (!broker.node.leaving, XxHash3_128::oneshot_with_seed(broker.id.0 as u64, key)))
}
