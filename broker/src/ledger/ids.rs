//! The message ids that a partition has stored lately.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use tidelog_proto::{Offset, Timestamp};

/// How long an id is remembered, memory allowing.
pub(super) const WINDOW: Duration = Duration::from_secs(300);

/// Stands for an id of any length. With 128 bits, two ids of one window do not collide by accident.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct IdHash(pub(super) [u8; 16]);

impl IdHash {
    pub(super) fn of(id: &str) -> Self {
        Self(twox_hash::XxHash3_128::oneshot(id.as_bytes()).to_le_bytes())
    }
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct RecentIds {
    offsets: HashMap<IdHash, Offset>,
    /// Oldest first.
    log: VecDeque<(IdHash, Offset, Timestamp)>,
}

impl RecentIds {
    pub(super) fn offset_of(&self, id: IdHash) -> Option<Offset> {
        self.offsets.get(&id).copied()
    }

    pub(super) fn record(&mut self, id: IdHash, offset: Offset, at: Timestamp) {
        self.offsets.insert(id, offset);
        self.log.push_back((id, offset, at));
    }

    pub(super) fn forget(&mut self, now: Timestamp, capacity: usize) -> Option<Duration> {
        let mut remembered_for = None;
        while let Some(&(id, offset, at)) = self.log.front()
            && (self.log.len() > capacity || now.since(at) > WINDOW)
        {
            self.log.pop_front();
            // A new owner may replay an id that was stored again after the old owner had forgotten it.
            if self.offset_of(id) == Some(offset) {
                self.offsets.remove(&id);
            }
            remembered_for = Some(now.since(at));
        }
        if remembered_for.is_some() && self.log.len() < self.log.capacity() / 4 {
            self.log.shrink_to_fit();
            self.offsets.shrink_to_fit();
        }
        remembered_for
    }

    pub(super) fn retain(&mut self, keep: impl Fn(Offset) -> bool) {
        self.offsets.retain(|_, offset| keep(*offset));
        self.log.retain(|(_, offset, _)| keep(*offset));
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &(IdHash, Offset, Timestamp)> {
        self.log.iter()
    }
}
