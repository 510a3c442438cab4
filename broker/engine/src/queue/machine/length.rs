//! A queue's part in its subscription's length limit.
//!
//! The limit is for all partitions together, so a queue can only tell how much of it is taken here, and drop what it is
//! told to. On its own it drops just what exceeds the whole limit, which is right whatever the others hold.

use tidelog_proto::Timestamp;
use tidelog_proto::subscription::Overflow;

use super::Queue;
use super::backlog::Reason;
use super::index::total;
use crate::offset_set::{self, OffsetSet};

/// How much of the limit a queue takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Length {
    pub(crate) certain: u64,
    /// Messages that have not been read and may not be meant for it, and dead letters that are about to arrive.
    pub(crate) possible: u64,
}

impl Queue {
    /// Of the messages before `end`. Those on their way to the dead-letter topic do not count.
    pub(crate) fn length_before(&self, end: u64) -> Length {
        let unsorted = offset_set::count_before(&self.backlog.index.unsorted, end);
        let arriving = self.letters.transfer.as_ref().filter(|transfer| transfer.from != self.terms.place);
        Length {
            certain: self.live_before(end) - unsorted,
            possible: unsorted + arriving.map_or(0, |transfer| transfer.offsets.len()),
        }
    }

    /// The unsettled messages before `end` that are not leaving, read or not. Only a seek makes them more.
    pub(crate) fn live_before(&self, end: u64) -> u64 {
        let before = |set| offset_set::count_before(set, end);
        before(&self.backlog.unsettled) - self.backlog.condemned.iter().map(before).sum::<u64>()
    }

    /// Up to `most` of the oldest messages that no worker holds.
    pub(crate) fn oldest_idle(&self, most: u64) -> OffsetSet {
        let idle = offset_set::before(&self.backlog.idle(), self.backlog.index.unsorted.min().unwrap_or(u64::MAX));
        offset_set::before(&idle, idle.select(most).unwrap_or(u64::MAX))
    }

    /// Drops those of the messages that no worker holds, unless there has been a seek, and tells how many that was.
    pub(crate) fn handle_shed(&mut self, generation: u64, offsets: &OffsetSet, now: Timestamp) -> u64 {
        let shed = if generation == self.generation { self.backlog.idle() & offsets } else { OffsetSet::new() };
        self.overflow(&shed);
        self.advance(now);
        shed.len()
    }

    fn overflow(&mut self, offsets: &OffsetSet) {
        self.tally.overflowed += offsets.len();
        self.dispose(offsets, Reason::Overflowed);
    }

    pub(super) fn shed_excess(&mut self) {
        let (settings, backlog) = (&self.terms.settings, &self.backlog);
        // A message that is about to be found expired or gone must not cost another its place.
        if settings.max_length > 0 && settings.overflow == Overflow::DropOldest && !backlog.must_read_again() {
            let length = backlog.unsettled.len() - total(&backlog.condemned) - backlog.index.unsorted.len();
            if length > settings.max_length {
                self.overflow(&self.oldest_idle(length - settings.max_length));
            }
        }
    }
}
