//! Which of the messages that a member has taken may be handled next: one of each key at a time, oldest first.
//!
//! Those of a revoked partition go before all others, lowest offset first. A member keeps its place only while that
//! partition's committed offset rises.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use tidelog_proto::Offset;

use super::Received;
use super::standing::Handout;

/// A topic's place in the member's list, and a key.
pub(super) type Lane = (usize, Bytes);

pub(super) struct Job {
    pub(super) handout: Handout,
    pub(super) received: Received,
    is_urgent: bool,
}

impl Job {
    pub(super) fn new(handout: Handout, received: Received) -> Self {
        Self { handout, received, is_urgent: false }
    }

    /// Jobs of the same rank start in the order in which they became ready.
    fn rank(&self) -> Offset {
        if self.is_urgent { self.handout.first } else { Offset(u64::MAX) }
    }

    /// A message without a key waits for no other.
    pub(super) fn lane(&self) -> Option<Lane> {
        Some((self.handout.place.0, self.received.message.key.clone()?))
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    ready: VecDeque<Job>,
    /// For each key with a message that is ready or running, the later ones.
    behind: BTreeMap<Lane, VecDeque<Job>>,
    /// Of those that are ready or behind.
    count: usize,
    size_bytes: usize,
}

impl Lanes {
    pub(super) fn push(&mut self, job: Job) {
        (self.count, self.size_bytes) = (self.count + 1, self.size_bytes + job.received.message.size_bytes());
        match job.lane().map(|lane| self.behind.entry(lane)) {
            Some(Entry::Occupied(behind)) => behind.into_mut().push_back(job),
            Some(Entry::Vacant(lane)) => {
                lane.insert(VecDeque::new());
                self.ready.push_back(job);
            }
            None => self.ready.push_back(job),
        }
    }

    /// The next job to start. Its key stays taken until [`Lanes::free`].
    pub(super) fn pop(&mut self) -> Option<Job> {
        let job = self.ready.pop_front()?;
        (self.count, self.size_bytes) = (self.count - 1, self.size_bytes - job.received.message.size_bytes());
        Some(job)
    }

    pub(super) fn free(&mut self, lane: Option<Lane>) {
        let Some(lane) = lane else { return };
        match self.behind.get_mut(&lane).and_then(VecDeque::pop_front) {
            Some(next) => self.ready.insert(self.ready.partition_point(|job| job.rank() <= next.rank()), next),
            None => drop(self.behind.remove(&lane)),
        }
    }

    /// Drops the jobs that have not started and fail `keep`.
    pub(super) fn retain(&mut self, mut keep: impl FnMut(&Job) -> bool) {
        self.behind.values_mut().for_each(|behind| behind.retain(&mut keep));
        let (kept, dropped): (VecDeque<_>, VecDeque<_>) = self.ready.drain(..).partition(keep);
        self.ready = kept;
        dropped.into_iter().for_each(|job| self.free(job.lane()));
        let sizes =
            self.ready.iter().chain(self.behind.values().flatten()).map(|job| job.received.message.size_bytes());
        (self.count, self.size_bytes) = sizes.fold((0, 0), |(count, sum), size| (count + 1, sum + size));
    }

    /// Lets the waiting jobs that are urgent start first.
    pub(super) fn hasten(&mut self, mut is_urgent: impl FnMut(&Job) -> bool) {
        self.ready.iter_mut().chain(self.behind.values_mut().flatten()).for_each(|job| job.is_urgent = is_urgent(job));
        self.ready.make_contiguous().sort_by_key(Job::rank);
    }

    /// How many jobs wait, and their size.
    pub(super) fn waiting(&self) -> (usize, usize) {
        (self.count, self.size_bytes)
    }
}

#[cfg(test)]
mod tests {
    use tidelog_proto::Message;

    use super::*;

    #[test]
    fn a_revoked_partition_is_finished_first_and_from_its_lowest_offset() {
        let mut lanes = Lanes::default();
        for (partition, offset, key) in [(0, 0, "x"), (0, 1, "y"), (1, 0, "a"), (1, 1, "a"), (1, 2, "b"), (1, 3, "a")] {
            let (offset, message) = (Offset(offset), Message::new("").with_key(key));
            let handout = Handout { place: (0, partition), grant: partition.into(), first: offset };
            lanes.push(Job::new(handout, Received { topic: "t".into(), partition, offset, message }));
        }
        lanes.hasten(|job| job.received.partition == 1);
        let handled = std::iter::from_fn(|| {
            let job = lanes.pop()?;
            lanes.free(job.lane());
            Some((job.received.partition, job.received.offset.0))
        });
        assert_eq!(Vec::from_iter(handled), [(1, 0), (1, 1), (1, 2), (1, 3), (0, 0), (0, 1)]);
    }
}
