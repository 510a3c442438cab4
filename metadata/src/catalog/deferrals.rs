//! Lets retention pass a message that is delayed for long, and keep that message alone.
//!
//! Such a message holds its subscription's floor back. So the queue also says how far it has come apart from those: its
//! *deferral*. Retention goes by that. Before it removes a segment with a deferred message, the message is *set aside* in
//! an object of its own, where only queues look for it.

use std::ops::Range;

use tidelog_proto::{Offset, PartitionId, SubscriptionId, Timestamp};

use super::{Catalog, Partition, Segment};

/// Says that each message before `end` is settled, unless it has a time of delivery and lies within `offsets`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Deferral {
    /// Beyond the subscription's floor.
    pub end: Offset,
    /// In order, and few: neighbours are joined, with all that lies between them.
    pub offsets: Vec<Range<Offset>>,
}

impl Deferral {
    /// Gives up the messages before `offset`.
    pub(crate) fn cut_off(&mut self, offset: Offset) {
        self.offsets.retain(|range| range.end > offset);
        self.offsets.iter_mut().for_each(|range| range.start = range.start.max(offset));
    }
}

impl Partition {
    /// The offsets that any of its queues may still need, wherever its start is.
    pub fn deferred(&self) -> impl Iterator<Item = &Range<Offset>> {
        self.upkeep.deferrals.values().flat_map(|deferral| &deferral.offsets)
    }

    /// The first of those from `offset` on.
    pub fn next_deferred(&self, offset: Offset) -> Option<Offset> {
        self.deferred().filter(|range| range.end > offset).map(|range| range.start.max(offset)).min()
    }

    /// Whether a queue can read the message at `offset`.
    pub fn keeps_for_queues(&self, offset: Offset) -> bool {
        let is_kept = offset >= self.start || self.next_deferred(offset) == Some(offset);
        is_kept && self.count_messages(offset..offset + 1) > 0
    }

    /// Whether a sealed segment has any deferred offset.
    pub fn defers(&self, segment: &Segment) -> bool {
        segment.seal.is_some_and(|seal| self.next_deferred(seal.first_offset).is_some_and(|it| it < seal.next_offset))
    }

    /// The first offset that a subscription can go back to.
    pub fn start_for(&self, subscription: SubscriptionId) -> Offset {
        let first = self.upkeep.deferrals.get(&subscription).and_then(|deferral| deferral.offsets.first());
        first.map_or(self.start, |range| range.start.min(self.start))
    }
}

impl Catalog {
    /// What has been set aside in a partition, oldest first.
    pub fn set_aside(&self, partition: PartitionId) -> &[Segment] {
        self.partition(partition).map_or(&[], |partition| &partition.upkeep.set_aside)
    }

    /// All segments, and then all that has been set aside.
    pub fn segments_and_set_aside(&self) -> impl Iterator<Item = &Segment> {
        self.segments().chain(self.partitions().flat_map(|partition| &partition.upkeep.set_aside))
    }

    /// When the newest of a partition's deferred messages before its start had been stored, if they are all set aside.
    pub fn deferred_by(&self, partition: PartitionId) -> Option<Timestamp> {
        let partition = self.partition(partition)?;
        let is_in_the_log = partition.next_deferred(partition.base()).is_some_and(|next| next < partition.start);
        Some(partition.upkeep.set_aside.last().filter(|_| !is_in_the_log)?.seal?.appended_at)
    }

    /// The offset before which a subscription needs nothing but what it has deferred.
    pub fn passed(&self, partition: PartitionId, subscription: SubscriptionId) -> Offset {
        let deferral = self.partition(partition).and_then(|it| it.upkeep.deferrals.get(&subscription));
        self.floor(partition, subscription).offset.max(deferral.map_or(Offset(0), |it| it.end))
    }
}
