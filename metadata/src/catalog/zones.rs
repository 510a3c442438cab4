//! Who serves a client that names its zone.

use super::{Catalog, Node, NodeRole, Partition};

impl Node {
    /// Whether bytes between it and `zone` cross a zone's border. Nothing is known of what has no zone.
    pub fn is_far_from(&self, zone: &str) -> bool {
        !zone.is_empty() && !self.zone.is_empty() && self.zone != zone
    }
}

impl Catalog {
    /// The broker through which a zone's consumers read a partition, if that is another than its owner. It is the same
    /// for all of them, so that they share what it has fetched.
    pub fn reader_in(&self, zone: &str, partition: &Partition) -> Option<&Node> {
        self.node(partition.owner?).filter(|owner| owner.is_far_from(zone))?;
        let brokers = || self.nodes(NodeRole::Broker).filter(|broker| broker.zone == zone && broker.takes_work());
        // Owners take partitions in turn, so the plain remainder could leave one of these brokers all that is far.
        let mixed = partition.id.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> u32::BITS;
        brokers().nth((mixed as usize).checked_rem(brokers().count())?)
    }
}
