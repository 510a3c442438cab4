//! The newest confirmed batches of all of a broker's partitions, under one bound in bytes.
//!
//! Only confirmation fills it, so a replay of old data cannot evict the tail. Batches are kept by epoch, so an owner
//! reads only what it has confirmed itself, and what an earlier one left just ages out.

use std::collections::{BTreeMap, VecDeque};

use parking_lot::Mutex;
use tidelog_proto::batch::Batch;
use tidelog_proto::{Epoch, Offset, PartitionId, StoredBatch, Timestamp};

/// What a batch costs beside its bytes.
const OVERHEAD_BYTES: usize = 192;

/// A smaller batch is copied, because it would keep the whole buffer that it arrived in alive.
const COPY_BELOW_BYTES: usize = 16 << 10;

type Source = (PartitionId, Epoch);

pub(super) struct TailCache {
    capacity_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Each with the time at which it was accepted.
    batches: BTreeMap<(Source, Offset), (Batch, Timestamp)>,
    oldest_first: VecDeque<(Source, Offset)>,
    size_bytes: usize,
}

impl TailCache {
    pub(super) fn new(capacity_bytes: usize) -> Self {
        Self { capacity_bytes, state: Mutex::default() }
    }

    pub(super) fn insert(
        &self,
        source: Source,
        StoredBatch { first_offset, batch }: StoredBatch,
        appended_at: Timestamp,
    ) {
        let batch = if batch.size_bytes() < COPY_BELOW_BYTES { batch.detached() } else { batch };
        let mut state = self.state.lock();
        state.size_bytes += batch.size_bytes() + OVERHEAD_BYTES;
        state.oldest_first.push_back((source, first_offset));
        let replaced = state.batches.insert((source, first_offset), (batch, appended_at));
        assert!(replaced.is_none(), "an owner confirms an offset once");
        while state.size_bytes > self.capacity_bytes
            && let Some(oldest) = state.oldest_first.pop_front()
        {
            state.size_bytes -=
                state.batches.remove(&oldest).map_or(0, |(batch, _)| batch.size_bytes() + OVERHEAD_BYTES);
        }
    }

    /// Offers consecutive batches from the one that holds `offset`, for as long as `take` wants more.
    pub(super) fn read(
        &self,
        source: Source,
        mut offset: Offset,
        mut take: impl FnMut(StoredBatch, Timestamp) -> bool,
    ) {
        let state = self.state.lock();
        let Some((first, _)) = state.batches.range((source, Offset(0))..=(source, offset)).next_back() else {
            return;
        };
        for (&(_, first_offset), (batch, appended_at)) in state.batches.range(*first..=(source, Offset(u64::MAX))) {
            let stored = StoredBatch { first_offset, batch: batch.clone() };
            let next_offset = stored.next_offset();
            if !(first_offset..next_offset).contains(&offset) || !take(stored, *appended_at) {
                return;
            }
            offset = next_offset;
        }
    }
}

#[cfg(test)]
mod tests {
    use tidelog_proto::Message;
    use tidelog_proto::batch::{BatchBuilder, Compression};

    use super::*;

    fn two_messages_at(offset: u64) -> StoredBatch {
        let mut builder = BatchBuilder::default();
        (0..2).for_each(|_| builder.push(&Message::new("x"), Timestamp(0)));
        StoredBatch { first_offset: Offset(offset), batch: builder.finish(Compression::None, None) }
    }

    fn read(cache: &TailCache, partition: u64, offset: u64) -> Vec<u64> {
        let mut offsets = Vec::new();
        cache.read((PartitionId(partition), Epoch(1)), Offset(offset), |stored, _| {
            offsets.push(stored.first_offset.0);
            true
        });
        offsets
    }

    #[test]
    fn a_read_stops_at_a_gap_and_the_oldest_batch_goes_first() {
        let cache = TailCache::new(4 * (two_messages_at(0).batch.size_bytes() + OVERHEAD_BYTES));
        for (partition, offset) in [(1, 0), (1, 2), (2, 4), (1, 8)] {
            cache.insert((PartitionId(partition), Epoch(1)), two_messages_at(offset), Timestamp(0));
        }
        assert_eq!([read(&cache, 1, 1), read(&cache, 1, 4), read(&cache, 2, 2)], [vec![0, 2], vec![], vec![]]);
        cache.insert((PartitionId(1), Epoch(1)), two_messages_at(10), Timestamp(0));
        assert_eq!([read(&cache, 1, 1), read(&cache, 1, 9)], [vec![], vec![8, 10]]);
    }
}
