//! What a topic remembers of growing, and how far that lets a group read.
//!
//! A key goes to its hash modulo the number of partitions. So when that number changes, keys move between old
//! partitions as well as to new ones, and can move between any two whose numbers are equal modulo the greatest common
//! divisor of the two counts.

use tidelog_proto::{GroupId, Offset, PartitionId};

use super::{Catalog, Topic};

/// One rise in a topic's number of partitions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Growth {
    /// For each partition that there was, the offset before which keys were routed by the old number, and from which on
    /// by the new one.
    pub ends: Vec<Offset>,
}

impl Growth {
    /// Where the messages begin in a partition that were routed after this growth.
    pub fn boundary(&self, partition: u32) -> Offset {
        self.ends.get(partition as usize).copied().unwrap_or_default()
    }
}

impl Topic {
    /// The earlier numbers of partitions by which messages that it still has may have been routed.
    pub fn earlier_counts(&self) -> impl Iterator<Item = u32> {
        let counts = self.growths.iter().map(|growth| growth.ends.len()).chain([self.growing_from.len()]);
        counts.filter(|count| *count > 0).map(|count| count as u32)
    }

    /// Whether a growth from so many partitions is complete. It may have been forgotten since.
    pub fn has_grown_beyond(&self, partitions: u32) -> bool {
        self.growths.iter().any(|growth| growth.ends.len() == partitions as usize)
            || (self.partitions.len() > partitions as usize && !self.is_growing())
    }
}

impl Catalog {
    /// Whether [`Catalog::growth_limit`] may differ between this offset of a group and a higher one.
    pub(crate) fn growth_depends_on(&self, id: PartitionId, offset: Offset) -> bool {
        let Some((partition, topic)) = self.partition(id).and_then(|it| Some((it, self.topic(it.topic)?))) else {
            return false;
        };
        let is_behind = |growth: &Growth| offset <= growth.boundary(partition.number).max(partition.start);
        topic.is_growing() || topic.growths.last().is_some_and(is_behind)
    }

    /// The offset before `up_to` at which a group has to stop in a partition, if there is one: beyond it are messages
    /// whose keys may have earlier ones in partitions that the group has not finished. It may be before the partition's
    /// start, and then the group may read nothing there.
    pub fn growth_limit(&self, group: Option<GroupId>, topic: &Topic, partition: u32, up_to: Offset) -> Option<Offset> {
        let committed =
            |number: usize| group.and_then(|group| self.committed(group, topic.partitions[number])).unwrap_or_default();
        let start = |number: usize| self.partition(topic.partitions[number]).map(|it| it.start).unwrap_or_default();
        let reached = |number: usize| committed(number).max(start(number));
        let own = partition as usize;
        // No key is routed to the partitions of a growth that is not complete.
        let routed = if topic.is_growing() { topic.growing_from.len() } else { topic.partitions.len() };
        topic.growths.iter().enumerate().find_map(|(index, growth)| {
            let count = topic.growths.get(index + 1).map_or(routed, |next| next.ends.len());
            let boundary = growth.boundary(partition);
            let is_unfinished = |earlier: &Growth| {
                let step = greatest_common_divisor(earlier.ends.len(), count);
                let mut sources = (own % step..earlier.ends.len()).step_by(step);
                sources.any(|source| source != own && reached(source) < earlier.ends[source])
            };
            // A group that has committed beyond the boundary was let through, or was moved there on purpose. One that is
            // at the partition's start has only been carried there by retention.
            let is_let_through = committed(own) > boundary.max(start(own));
            let is_ahead = own < count && boundary < up_to && !is_let_through;
            (is_ahead && topic.growths[..=index].iter().any(is_unfinished)).then_some(boundary)
        })
    }
}

fn greatest_common_divisor(one: usize, other: usize) -> usize {
    if other == 0 { one } else { greatest_common_divisor(other, one % other) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use tidelog_proto::{Epoch, TopicId, TopicSettings};

    use super::*;
    use crate::testing::seeded;
    use crate::{Change, Partition};

    const GROUP: GroupId = GroupId(1);

    fn topic(partitions: usize, growths: Vec<Growth>) -> Topic {
        let partitions = (0..partitions as u64).map(PartitionId).collect();
        Topic { partitions, growths, ..Topic::new(TopicId(1), "t".to_owned(), TopicSettings::default()) }
    }

    #[test]
    fn a_topic_that_doubles_waits_for_one_partition_only() {
        let topic = topic(4, vec![Growth { ends: vec![Offset(5), Offset(7)] }]);
        let mut catalog = Catalog::default();
        catalog.apply(Change::Offset((GROUP, PartitionId(0)), Offset(5)));
        let limits = [0, 1, 2, 3].map(|number| catalog.growth_limit(Some(GROUP), &topic, number, Offset(99)));
        assert_eq!(limits, [None, None, None, Some(Offset(0))]);
    }

    #[test]
    fn a_growth_under_way_leaves_the_limits_of_the_one_before_as_they_are() {
        let grown = topic(4, vec![Growth { ends: vec![Offset(5), Offset(7)] }]);
        let topic = Topic { growing_from: vec![Epoch(1); 3], ..grown };
        let mut catalog = Catalog::default();
        catalog.apply(Change::Offset((GROUP, PartitionId(0)), Offset(5)));
        let limits = [0, 1, 2].map(|number| catalog.growth_limit(Some(GROUP), &topic, number, Offset(99)));
        assert_eq!(limits, [Some(Offset(5)), None, Some(Offset(0))]);
    }

    #[test]
    fn retention_carries_no_group_past_a_limit() {
        let topic = topic(3, vec![Growth { ends: vec![Offset(5), Offset(7)] }]);
        let mut catalog = Catalog::default();
        catalog
            .apply(Change::Partition(Partition { start: Offset(20), ..Partition::new(PartitionId(0), topic.id, 0) }));
        let mut limit_after = |partition, committed| {
            catalog.apply(Change::Offset((GROUP, PartitionId(partition)), Offset(committed)));
            catalog.growth_limit(Some(GROUP), &topic, 0, Offset(99))
        };
        assert_eq!([limit_after(0, 3), limit_after(0, 20)], [Some(Offset(5)); 2]);
        assert_eq!([limit_after(1, 6), limit_after(1, 7)], [Some(Offset(5)), None]);
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn in_whatever_order_a_group_reads_it_gets_to_the_end_with_every_key_in_order(
            eras in prop::collection::vec((1..4usize, prop::collection::vec(0..60usize, 0..12)), 1..5),
            picks in prop::collection::vec(any::<prop::sample::Index>(), 48),
        ) {
            let (mut logs, mut growths, mut serial) = (Vec::<Vec<(usize, usize)>>::new(), Vec::new(), 0);
            for (added, hashes) in eras {
                if !logs.is_empty() {
                    growths.push(Growth { ends: logs.iter().map(|log| Offset(log.len() as u64)).collect() });
                }
                let count = logs.len() + added;
                logs.resize(count, Vec::new());
                for hash in hashes {
                    serial += 1;
                    logs[hash % count].push((hash, serial));
                }
            }
            let (topic, mut catalog, mut latest) = (topic(logs.len(), growths), Catalog::default(), BTreeMap::new());
            for pick in &picks[..serial] {
                let next = |number: usize| catalog.committed(GROUP, PartitionId(number as u64)).unwrap_or_default();
                let may_read = |number: &usize| {
                    let limit = catalog.growth_limit(Some(GROUP), &topic, *number as u32, next(*number) + 1);
                    (next(*number).0 as usize) < logs[*number].len() && limit.is_none()
                };
                let readable: Vec<_> = (0..logs.len()).filter(may_read).collect();
                prop_assert!(!readable.is_empty(), "the group is stuck");
                let (number, offset) = (*pick.get(&readable), next(*pick.get(&readable)));
                let (hash, serial) = logs[number][offset.0 as usize];
                prop_assert!(latest.insert(hash, serial) < Some(serial));
                catalog.apply(Change::Offset((GROUP, PartitionId(number as u64)), offset + 1));
            }
        }
    }
}
