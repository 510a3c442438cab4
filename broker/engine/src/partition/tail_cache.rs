//! The newest confirmed batches of all of a broker's partitions, under one bound in bytes.
//!
//! Only what has just been confirmed enters it, so a replay of old data cannot evict the tail. Batches are kept by epoch,
//! so an owner reads only what it has confirmed itself, and what an earlier one left just ages out.
//!
//! Partitions that nobody reads share a small part of it, and what has lain there for a while is dropped.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_proto::batch::Batch;
use tidelog_proto::{Epoch, Offset, PartitionId, StoredBatch, Timestamp};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

/// What a batch costs beside its bytes.
const OVERHEAD_BYTES: usize = 192;

/// A smaller batch is copied, because it would keep the whole buffer that it arrived in alive.
const COPY_BELOW_BYTES: usize = 16 << 10;

/// The part of the cache for partitions that nobody reads is one in so many.
const UNREAD_SHARE: usize = 16;

/// A batch is kept for so long at least, unless there is no room, and a read counts for as long.
pub(super) const KEPT_FOR: Duration = Duration::from_secs(20);

type Source = (PartitionId, Epoch);

/// Each with the time at which it was accepted.
type Batches = BTreeMap<(Source, Offset), (Batch, Timestamp)>;

pub(super) struct TailCache {
    capacity_bytes: usize,
    state: Mutex<State>,
    is_used: Notify,
}

#[derive(Default)]
struct State {
    batches: Batches,
    /// Of the partitions that are being read, and of the others.
    read: Lane,
    unread: Lane,
    read_at: BTreeMap<Source, Instant>,
}

#[derive(Default)]
struct Lane {
    oldest_first: VecDeque<((Source, Offset), Instant)>,
    size_bytes: usize,
}

impl TailCache {
    pub(super) fn new(capacity_bytes: usize) -> Self {
        Self { capacity_bytes, state: Mutex::default(), is_used: Notify::new() }
    }

    pub(super) fn insert(&self, source: Source, stored: StoredBatch, appended_at: Timestamp) {
        assert!(self.share(source, stored, appended_at), "an owner confirms an offset once");
    }

    /// Keeps a batch for further readers, and tells whether it is new here.
    pub(super) fn share(
        &self,
        source: Source,
        StoredBatch { first_offset, batch }: StoredBatch,
        appended_at: Timestamp,
    ) -> bool {
        let batch = if batch.size_bytes() < COPY_BELOW_BYTES { batch.detached() } else { batch };
        let State { batches, read, unread, read_at } = &mut *self.state.lock();
        let Entry::Vacant(place) = batches.entry((source, first_offset)) else { return false };
        let lane = if read_at.contains_key(&source) { &mut *read } else { &mut *unread };
        lane.size_bytes += batch.size_bytes() + OVERHEAD_BYTES;
        lane.oldest_first.push_back(((source, first_offset), Instant::now()));
        place.insert((batch, appended_at));
        unread.evict(batches, |size_bytes, _| size_bytes > self.capacity_bytes / UNREAD_SHARE);
        read.evict(batches, |size_bytes, _| size_bytes + unread.size_bytes > self.capacity_bytes);
        self.is_used.notify_one();
        true
    }

    /// Drops what is old. It has no timer while the cache is empty.
    pub(super) async fn shrink(&self) -> Infallible {
        loop {
            self.is_used.notified().await;
            sleep(KEPT_FOR).await;
            let State { batches, read, unread, read_at } = &mut *self.state.lock();
            [read, unread].into_iter().for_each(|lane| lane.evict(batches, |_, at| at.elapsed() >= KEPT_FOR));
            read_at.retain(|_, at| at.elapsed() < KEPT_FOR);
        }
    }

    /// Offers consecutive batches from the one that holds `offset`, for as long as `take` wants more.
    pub(super) fn read(
        &self,
        source: Source,
        mut offset: Offset,
        mut take: impl FnMut(StoredBatch, Timestamp) -> bool,
    ) {
        let mut state = self.state.lock();
        state.read_at.insert(source, Instant::now());
        self.is_used.notify_one();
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

impl Lane {
    /// Drops the oldest batch for as long as it `must_go`, given the lane's size and when the batch came.
    fn evict(&mut self, batches: &mut Batches, must_go: impl Fn(usize, Instant) -> bool) {
        while let Some((oldest, _)) = self.oldest_first.pop_front_if(|(_, at)| must_go(self.size_bytes, *at)) {
            self.size_bytes -= batches.remove(&oldest).map_or(0, |(batch, _)| batch.size_bytes() + OVERHEAD_BYTES);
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
        assert_eq!([read(&cache, 1, 0), read(&cache, 2, 0)], [[0; 0]; 2]);
        for (partition, offset) in [(1, 0), (1, 2), (2, 4), (1, 8)] {
            cache.insert((PartitionId(partition), Epoch(1)), two_messages_at(offset), Timestamp(0));
        }
        assert_eq!([read(&cache, 1, 1), read(&cache, 1, 4), read(&cache, 2, 2)], [vec![0, 2], vec![], vec![]]);
        cache.insert((PartitionId(1), Epoch(1)), two_messages_at(10), Timestamp(0));
        assert_eq!([read(&cache, 1, 1), read(&cache, 1, 9)], [vec![], vec![8, 10]]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_partition_that_nobody_reads_gets_little_and_an_idle_one_nothing() {
        let cache = TailCache::new(2 * UNREAD_SHARE * (two_messages_at(0).batch.size_bytes() + OVERHEAD_BYTES));
        read(&cache, 1, 0);
        for (partition, offset) in [1, 2].into_iter().flat_map(|partition| [0, 2, 4].map(|offset| (partition, offset)))
        {
            cache.insert((PartitionId(partition), Epoch(1)), two_messages_at(offset), Timestamp(0));
        }
        assert_eq!([read(&cache, 1, 0), read(&cache, 2, 0), read(&cache, 2, 2)], [vec![0, 2, 4], vec![], vec![2, 4]]);
        tokio::time::timeout(3 * KEPT_FOR, cache.shrink()).await.unwrap_err();
        let state = cache.state.lock();
        assert!(state.batches.is_empty() && state.read_at.is_empty());
    }
}
