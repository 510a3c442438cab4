//! Which of the messages that a member has taken may be handled next: one of each key at a time, oldest first.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::Received;
use super::standing::Handout;

/// A topic's place in the member's list, and a key.
pub(super) type Lane = (usize, Bytes);

pub(super) struct Job {
    pub(super) handout: Handout,
    pub(super) received: Received,
}

impl Job {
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
            Some(std::collections::btree_map::Entry::Occupied(behind)) => behind.into_mut().push_back(job),
            vacant => {
                vacant.into_iter().for_each(|lane| _ = lane.or_default());
                self.ready.push_back(job);
            }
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
            Some(next) => self.ready.push_back(next),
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

    /// How many jobs wait, and their size.
    pub(super) fn waiting(&self) -> (usize, usize) {
        (self.count, self.size_bytes)
    }
}
