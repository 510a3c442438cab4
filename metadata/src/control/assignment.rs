//! Which broker gets a partition.
//!
//! The one with the fewest partitions does, and among those the one with the fewest of that topic. A partition that
//! has a successor counts for the successor already.

use tidelog_proto::{Epoch, NodeId, PartitionId, TopicId};

use crate::{Catalog, Change, Node, NodeRole, Partition};

/// The least loaded of the brokers that are `eligible`, for a partition of `topic`.
pub(super) fn pick(catalog: &Catalog, topic: TopicId, eligible: impl Fn(&Node) -> bool) -> Option<NodeId> {
    let brokers = catalog.nodes(NodeRole::Broker).filter(|broker| eligible(broker)).map(|broker| broker.id);
    brokers.min_by_key(|broker| (catalog.share(*broker).destined, catalog.share_of_topic(*broker, topic).destined))
}

pub(super) fn put(draft: &mut Catalog, partition: Partition) {
    if let Some(before) = draft.partition(partition.id) {
        let keeps_tenure = (partition.owner, partition.epoch) == (before.owner, before.epoch);
        assert!(keeps_tenure || partition.epoch > before.epoch, "an epoch has one owner, and epochs only rise");
    }
    draft.apply(Change::Partition(partition));
}

/// Gives a partition, under a higher epoch, to the first there is of: its successor, another broker that takes work,
/// its owner if that takes work, any other broker that is up, its owner if that is up, and nobody.
pub(super) fn hand_over(draft: &mut Catalog, partition: Partition) {
    let Partition { topic, owner, successor, epoch, .. } = partition;
    let owner = (successor.filter(|successor| takes_work(draft, *successor)))
        .or_else(|| pick(draft, topic, |broker| broker.takes_work() && Some(broker.id) != owner))
        .or_else(|| owner.filter(|owner| takes_work(draft, *owner)))
        .or_else(|| pick(draft, topic, |broker| broker.up && Some(broker.id) != owner))
        .or_else(|| owner.filter(|owner| is_up(draft, *owner)));
    put(draft, Partition { owner, successor: None, epoch: Epoch(epoch.0 + 1), ..partition });
}

/// Starts a new epoch at once, under the same owner. What that has under way fails, as in a take-over.
pub(super) fn begin_epoch(draft: &mut Catalog, id: PartitionId) {
    if let Some(partition) = draft.partition(id).cloned() {
        put(draft, Partition { epoch: Epoch(partition.epoch.0 + 1), ..partition });
    }
}

/// Has a new epoch start as soon as the owner has finished its writes.
pub(super) fn renew(draft: &mut Catalog, id: PartitionId) {
    match draft.partition(id).filter(|partition| partition.successor.is_none()).cloned() {
        Some(partition @ Partition { owner: Some(owner), .. }) if takes_work(draft, owner) => {
            put(draft, Partition { successor: Some(owner), ..partition });
        }
        Some(partition) => hand_over(draft, partition),
        None => {}
    }
}

/// How many partitions need another owner: theirs is down or removed, or they have none while a broker is up.
pub(super) fn orphans(catalog: &Catalog) -> usize {
    catalog.shares().filter(|(owner, _)| is_orphaning(catalog, *owner)).map(|(_, share)| share.owned as usize).sum()
}

/// Finds owners for all such partitions that are in use, and for so many of the `idle` ones.
pub(super) fn take_over(draft: &mut Catalog, mut idle: usize) {
    let before = draft.clone();
    let gone: Vec<_> = before.shares().map(|(owner, _)| owner).filter(|owner| is_orphaning(&before, *owner)).collect();
    for partition in before.partitions().filter(|partition| gone.contains(&partition.owner)) {
        let is_in_use = || {
            partition.successor.is_some()
                || before.has_open_segment(partition.id)
                || !before.queues_may_sleep(partition)
        };
        if idle > 0 || is_in_use() {
            idle = idle.saturating_sub(1);
            hand_over(draft, partition.clone());
        }
    }
}

fn is_orphaning(catalog: &Catalog, owner: Option<NodeId>) -> bool {
    owner.map_or_else(|| catalog.nodes(NodeRole::Broker).any(|broker| broker.up), |owner| !is_up(catalog, owner))
}

pub(super) fn takes_work(catalog: &Catalog, broker: NodeId) -> bool {
    catalog.node(broker).is_some_and(Node::takes_work)
}

pub(super) fn is_up(catalog: &Catalog, node: NodeId) -> bool {
    catalog.node(node).is_some_and(|node| node.up)
}
