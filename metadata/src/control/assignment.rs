//! Which broker gets a partition.
//!
//! The one with the fewest partitions does, and among those the one with the fewest of that topic. A partition that
//! has a successor counts for the successor already.

use std::collections::BTreeMap;

use tidelog_proto::{Epoch, NodeId, TopicId};

use crate::{Catalog, Change, Node, NodeRole, Partition};

/// How many partitions each broker has. It counts a catalog when first asked, and stays right for as long as
/// partitions are changed through [`Loads::put`] only.
#[derive(Default)]
pub(super) struct Loads(Option<Counts>);

#[derive(Default)]
pub(super) struct Counts {
    all: BTreeMap<NodeId, isize>,
    by_topic: BTreeMap<(NodeId, TopicId), isize>,
}

impl Counts {
    pub(super) fn of(&self, broker: NodeId) -> isize {
        self.all.get(&broker).copied().unwrap_or(0)
    }

    pub(super) fn of_topic(&self, broker: NodeId, topic: TopicId) -> isize {
        self.by_topic.get(&(broker, topic)).copied().unwrap_or(0)
    }

    fn add(&mut self, partition: &Partition, amount: isize) {
        if let Some(broker) = partition.successor.or(partition.owner) {
            *self.all.entry(broker).or_default() += amount;
            *self.by_topic.entry((broker, partition.topic)).or_default() += amount;
        }
    }
}

impl Loads {
    pub(super) fn counts(&mut self, catalog: &Catalog) -> &Counts {
        self.0.get_or_insert_with(|| {
            let mut counts = Counts::default();
            catalog.partitions().for_each(|partition| counts.add(partition, 1));
            counts
        })
    }

    /// The least loaded of the brokers that are `eligible`, for a partition of `topic`.
    pub(super) fn pick(
        &mut self,
        catalog: &Catalog,
        topic: TopicId,
        eligible: impl Fn(&Node) -> bool,
    ) -> Option<NodeId> {
        let counts = self.counts(catalog);
        let brokers = catalog.nodes(NodeRole::Broker).filter(|broker| eligible(broker)).map(|broker| broker.id);
        brokers.min_by_key(|broker| (counts.of(*broker), counts.of_topic(*broker, topic)))
    }

    pub(super) fn put(&mut self, draft: &mut Catalog, partition: Partition) {
        if let Some(before) = draft.partition(partition.id) {
            let keeps_tenure = (partition.owner, partition.epoch) == (before.owner, before.epoch);
            assert!(keeps_tenure || partition.epoch > before.epoch, "an epoch has one owner, and epochs only rise");
        }
        if let Some(counts) = &mut self.0 {
            draft.partition(partition.id).into_iter().for_each(|before| counts.add(before, -1));
            counts.add(&partition, 1);
        }
        draft.apply(Change::Partition(partition));
    }
}

/// Gives a partition, under a higher epoch, to the first there is of: its successor, another broker that takes work,
/// its owner if that takes work, any other broker that is up, its owner if that is up, and nobody.
pub(super) fn hand_over(draft: &mut Catalog, loads: &mut Loads, partition: Partition) {
    let Partition { topic, owner, successor, epoch, .. } = partition;
    let owner = (successor.filter(|successor| takes_work(draft, *successor)))
        .or_else(|| loads.pick(draft, topic, |broker| broker.takes_work() && Some(broker.id) != owner))
        .or_else(|| owner.filter(|owner| takes_work(draft, *owner)))
        .or_else(|| loads.pick(draft, topic, |broker| broker.up && Some(broker.id) != owner))
        .or_else(|| owner.filter(|owner| is_up(draft, *owner)));
    loads.put(draft, Partition { owner, successor: None, epoch: Epoch(epoch.0 + 1), ..partition });
}

/// Finds an owner for every partition whose owner is down, removed or nobody.
pub(super) fn take_over(draft: &mut Catalog, loads: &mut Loads) {
    let any_up = draft.nodes(NodeRole::Broker).any(|broker| broker.up);
    let before = draft.clone();
    for partition in before.partitions() {
        if partition.owner.map_or(any_up, |owner| !is_up(&before, owner)) {
            hand_over(draft, loads, partition.clone());
        }
    }
}

pub(super) fn takes_work(catalog: &Catalog, broker: NodeId) -> bool {
    catalog.node(broker).is_some_and(Node::takes_work)
}

pub(super) fn is_up(catalog: &Catalog, node: NodeId) -> bool {
    catalog.node(node).is_some_and(|node| node.up)
}
