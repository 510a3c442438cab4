//! How the partitions are shared among brokers. It follows from their records, and spares a pass over them.

use std::ops::RangeInclusive;

use imbl::{OrdMap, OrdSet};
use tidelog_proto::{NodeId, PartitionId, TopicId};

use super::{Catalog, Partition};

/// One broker's part of some partitions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    /// How many it owns.
    pub owned: i64,
    /// How many it will own once every successor has taken over.
    pub destined: i64,
}

/// `None` has the partitions without an owner. An empty share is not kept.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Shares {
    of_cluster: OrdMap<Option<NodeId>, Share>,
    of_topics: OrdMap<(TopicId, Option<NodeId>), Share>,
    with_successor: OrdSet<PartitionId>,
}

impl Shares {
    pub(super) fn replace(&mut self, before: Option<&Partition>, after: Option<&Partition>) {
        let counted = |it: &Partition| (it.topic, it.owner, it.successor);
        if before.map(counted) != after.map(counted) {
            before.into_iter().for_each(|partition| self.add(partition, -1));
            after.into_iter().for_each(|partition| self.add(partition, 1));
        }
    }

    fn add(&mut self, &Partition { id, topic, owner, successor, .. }: &Partition, sign: i64) {
        let owned = Share { owned: sign, destined: 0 };
        for (broker, share) in [(owner, owned), (successor.or(owner), Share { owned: 0, destined: sign })] {
            add(&mut self.of_cluster, broker, share);
            add(&mut self.of_topics, (topic, broker), share);
        }
        match successor {
            Some(_) if sign > 0 => drop(self.with_successor.insert(id)),
            Some(_) => drop(self.with_successor.remove(&id)),
            None => {}
        }
    }
}

fn add<Key: Ord + Copy>(shares: &mut OrdMap<Key, Share>, key: Key, more: Share) {
    let share = shares.entry(key).or_default();
    share.owned += more.owned;
    share.destined += more.destined;
    if *share == Share::default() {
        shares.remove(&key);
    }
}

fn all_of(topic: TopicId) -> RangeInclusive<(TopicId, Option<NodeId>)> {
    (topic, None)..=(topic, Some(NodeId(u64::MAX)))
}

impl Catalog {
    /// A broker's part of all partitions.
    pub fn share(&self, broker: NodeId) -> Share {
        self.shares.of_cluster.get(&Some(broker)).copied().unwrap_or_default()
    }

    /// The part of each broker that has one, and under `None` the partitions without an owner.
    pub(crate) fn shares(&self) -> impl Iterator<Item = (Option<NodeId>, Share)> {
        self.shares.of_cluster.iter().map(|(owner, share)| (*owner, *share))
    }

    /// A broker's part of one topic's partitions.
    pub fn share_of_topic(&self, broker: NodeId, topic: TopicId) -> Share {
        self.shares.of_topics.get(&(topic, Some(broker))).copied().unwrap_or_default()
    }

    /// The brokers that own partitions of a topic, in order of id.
    pub fn owners(&self, topic: TopicId) -> impl Iterator<Item = NodeId> {
        let shares = self.shares.of_topics.range(all_of(topic));
        shares.filter(|(_, share)| share.owned > 0).filter_map(|((_, broker), _)| *broker)
    }

    /// The partitions whose owners have been asked to release them, in order of id.
    pub fn partitions_with_successor(&self) -> impl Iterator<Item = &Partition> {
        self.shares.with_successor.iter().filter_map(|id| self.partition(*id))
    }
}
