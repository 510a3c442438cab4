//! Batches that have come from a bookie or the store, or were compressed. A worker that takes one message at a time
//! would otherwise have the whole batch read for each.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_proto::batch::Records;
use tidelog_proto::{ClaimId, PartitionId, Timestamp};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

pub(super) const RECENT_BYTES: usize = 32 << 20;

/// What a batch costs beside its bytes.
const OVERHEAD_BYTES: usize = 256;

/// A batch is kept for so long at least, unless there is no room.
const KEPT_FOR: Duration = Duration::from_secs(20);

/// A batch that is ready to be read.
#[derive(Clone)]
pub(super) struct Opened {
    pub(super) offsets: Range<u64>,
    pub(super) records: Records,
    pub(super) appended_at: Timestamp,
    pub(super) is_private: bool,
    /// The compaction that had last rewritten it when it was read. A later one may have removed messages.
    pub(super) compacted_by: Option<ClaimId>,
}

/// Opened batches of all of a broker's partitions. The oldest goes first.
#[derive(Default)]
pub(super) struct RecentBatches {
    state: Mutex<State>,
    has_grown: Notify,
}

#[derive(Default)]
struct State {
    batches: BTreeMap<(PartitionId, u64), Opened>,
    oldest_first: VecDeque<((PartitionId, u64), Instant)>,
    size_bytes: usize,
}

impl RecentBatches {
    pub(super) fn get(&self, partition: PartitionId, offset: u64) -> Option<Opened> {
        let state = self.state.lock();
        let (_, found) = state.batches.range((partition, 0)..=(partition, offset)).next_back()?;
        found.offsets.contains(&offset).then(|| found.clone())
    }

    pub(super) fn insert(&self, partition: PartitionId, opened: &Opened) {
        let (mut state, key) = (self.state.lock(), (partition, opened.offsets.start));
        state.size_bytes += opened.records.size_bytes() + OVERHEAD_BYTES;
        match state.batches.insert(key, opened.clone()) {
            Some(replaced) => state.size_bytes -= replaced.records.size_bytes() + OVERHEAD_BYTES,
            None => state.oldest_first.push_back((key, Instant::now())),
        }
        state.evict(|size_bytes, _| size_bytes > RECENT_BYTES);
        self.has_grown.notify_one();
    }

    /// Drops what is old. It has no timer while there is nothing.
    pub(super) async fn shrink(&self) -> Infallible {
        loop {
            self.has_grown.notified().await;
            sleep(KEPT_FOR).await;
            self.state.lock().evict(|_, at| at.elapsed() >= KEPT_FOR);
        }
    }
}

impl State {
    /// Drops the oldest for as long as it `must_go`, given the size of all and the time at which it came.
    fn evict(&mut self, must_go: impl Fn(usize, Instant) -> bool) {
        while let Some((oldest, _)) = self.oldest_first.pop_front_if(|(_, at)| must_go(self.size_bytes, *at)) {
            self.size_bytes -= self.batches.remove(&oldest).map_or(0, |it| it.records.size_bytes() + OVERHEAD_BYTES);
        }
    }
}

#[cfg(test)]
mod tests {
    use tidelog_proto::Message;
    use tidelog_proto::batch::{BatchBuilder, Compression};
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_batch_goes_when_there_is_no_room_or_it_is_old() {
        let (recent, partition, mut builder) = (RecentBatches::default(), PartitionId(1), BatchBuilder::default());
        builder.push(&Message::new(vec![0; 1 << 20]), Timestamp(1));
        let records = builder.finish(Compression::None, None).records().unwrap();
        for offset in 0..40 {
            let (offsets, records, appended_at) = (offset..offset + 1, records.clone(), Timestamp(1));
            recent.insert(partition, &Opened { offsets, records, appended_at, is_private: false, compacted_by: None });
        }
        let oldest = || (0..40).find(|offset| recent.get(partition, *offset).is_some());
        let mut shrinking = std::pin::pin!(recent.shrink());
        timeout(KEPT_FOR / 2, &mut shrinking).await.unwrap_err();
        assert_eq!(oldest(), Some(9));
        timeout(KEPT_FOR, shrinking).await.unwrap_err();
        assert_eq!(oldest(), None);
    }
}
