//! Each partition's lowest allowed epoch.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use tidelog_proto::{Epoch, PartitionId};

/// Fences only rise.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Fences {
    pub epochs: BTreeMap<PartitionId, Epoch>,
    /// Sorted, and apart from each other. A partition that exists lies between any two, so they do not pile up.
    pub deleted: Vec<RangeInclusive<PartitionId>>,
}

impl Fences {
    pub(super) fn of(&self, partition: PartitionId) -> Epoch {
        let place = self.deleted.partition_point(|range| *range.end() < partition);
        if self.deleted.get(place).is_some_and(|range| range.contains(&partition)) {
            return Epoch::DELETED;
        }
        self.epochs.get(&partition).copied().unwrap_or_default()
    }

    pub(super) fn raise(&mut self, partition: PartitionId, epoch: Epoch) {
        if epoch > self.of(partition) {
            self.epochs.insert(partition, epoch);
        }
    }

    /// Whether all of `partitions` are known to be deleted.
    pub(super) fn has_deleted(&self, partitions: &RangeInclusive<PartitionId>) -> bool {
        let place = self.deleted.partition_point(|range| range.end() < partitions.end());
        self.deleted.get(place).is_some_and(|range| range.contains(partitions.start()))
    }

    pub(super) fn delete(&mut self, partitions: Vec<RangeInclusive<PartitionId>>) {
        for range in &partitions {
            self.epochs.extract_if(range.clone(), |_, _| true).for_each(drop);
        }
        self.deleted.extend(partitions);
        self.deleted.sort_by_key(|range| *range.start());
        self.deleted.dedup_by(|next, range| {
            let touches = next.start().0 <= range.end().0.saturating_add(1);
            if touches {
                *range = *range.start()..=*range.end().max(next.end());
            }
            touches
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deleted_partitions_stay_fenced_and_take_no_record_each() {
        let mut fences = Fences::default();
        (1..=6).for_each(|id| fences.raise(PartitionId(id), Epoch(3)));
        fences.delete(vec![PartitionId(4)..=PartitionId(5)]);
        fences.delete(vec![PartitionId(1)..=PartitionId(3)]);
        fences.raise(PartitionId(2), Epoch(9));
        fences.raise(PartitionId(6), Epoch(2));
        assert_eq!([2, 5, 6, 7].map(|id| fences.of(PartitionId(id)).0), [u64::MAX, u64::MAX, 3, 0]);
        assert_eq!((fences.epochs.len(), fences.deleted.len()), (1, 1));
    }
}
