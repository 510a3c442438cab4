//! The memory that all log states of a broker share. Each takes what it needs, so idle partitions cost busy ones nothing.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use prometheus_client::metrics::gauge::Gauge;

/// Beyond this many producers, which take about 150 MB, those that have gone quiet are forgotten before their week is
/// over. Beyond twice as many, new ones wait.
const PRODUCERS: usize = 500_000;

/// What the log states of one broker hold together.
pub(crate) struct Budget {
    most_ids: usize,
    ids: Gauge,
    producers: AtomicUsize,
}

impl Budget {
    /// `ids` is where the number of remembered ids is kept.
    pub(crate) fn new(most_ids: usize, ids: Gauge) -> Arc<Self> {
        Arc::new(Self { most_ids, ids, producers: AtomicUsize::new(0) })
    }
}

/// What a broker is short of.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Shortage {
    pub(super) no_room_for_ids: bool,
    pub(super) many_producers: bool,
    pub(super) no_room_for_producers: bool,
}

/// One log state's part of a budget, until it is dropped.
pub(crate) struct Share {
    budget: Arc<Budget>,
    ids: usize,
    producers: usize,
}

impl Share {
    pub(crate) fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), ids: 0, producers: 0 }
    }

    pub(crate) fn resize(&mut self, (ids, producers): (usize, usize)) {
        if (ids, producers) != (self.ids, self.producers) {
            self.budget.ids.inc_by(ids as i64 - self.ids as i64);
            self.budget.producers.fetch_add(producers.wrapping_sub(self.producers), Relaxed);
            (self.ids, self.producers) = (ids, producers);
        }
    }

    pub(crate) fn shortage(&self) -> Shortage {
        let producers = self.budget.producers.load(Relaxed);
        Shortage {
            no_room_for_ids: self.budget.ids.get() as usize >= self.budget.most_ids,
            many_producers: producers > PRODUCERS,
            no_room_for_producers: producers >= 2 * PRODUCERS,
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.resize((0, 0));
    }
}
