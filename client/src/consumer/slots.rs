//! Bounds the answers that a consumer holds. Each takes a slot, from before it is asked for until the application has
//! taken all of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Slots besides one for each long poll, so that a partition can fetch while its last answers are being read.
pub(super) const SPARE_SLOTS: usize = 4;

pub(super) type Slot = OwnedSemaphorePermit;

pub(super) struct Slots {
    free: Arc<Semaphore>,
    /// The most long polls so far. Slots are not taken back.
    long_polls: AtomicUsize,
    fetching: Arc<AtomicUsize>,
}

impl Default for Slots {
    fn default() -> Self {
        let (long_polls, fetching) = Default::default();
        Self { free: Arc::new(Semaphore::new(SPARE_SLOTS)), long_polls, fetching }
    }
}

impl Slots {
    pub(super) fn make_room_for(&self, long_polls: usize) {
        self.free.add_permits(long_polls.saturating_sub(self.long_polls.fetch_max(long_polls, Relaxed)));
    }

    /// A slot, and what to drop once its fetch has ended. Safe to cancel.
    pub(super) async fn take(&self) -> (Slot, Counted) {
        let slot = self.free.clone().acquire_owned().await.expect("the slots are never closed");
        (slot, Counted::new(&self.fetching))
    }

    pub(super) fn free(&self) -> usize {
        self.free.available_permits()
    }

    /// Whether every slot holds an answer that the application has yet to take.
    pub(super) fn are_all_filled(&self) -> bool {
        self.free() == 0 && self.fetching.load(Relaxed) == 0
    }
}

/// One more in a count, until it is dropped.
pub(super) struct Counted(Arc<AtomicUsize>);

impl Counted {
    pub(super) fn new(count: &Arc<AtomicUsize>) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
