//! The unsettled messages that have no row, as sets of offsets. Nothing here is kept for a single message.

use tidelog_proto::{Timestamp, limits};

use super::Facts;
use super::resting::Resting;
use super::timers::Timers;
use crate::offset_set::OffsetSet;

pub(super) type ByPriority = [OffsetSet; limits::PRIORITY as usize + 1];

/// A message is in one of `unsorted`, `ready` and `delayed` at most.
#[derive(Clone, Debug, Default)]
pub(super) struct Index {
    /// To be read before it is known where they belong.
    pub(super) unsorted: OffsetSet,
    /// Those of them that may have a priority.
    pub(super) urgent: OffsetSet,
    /// Ready or delayed, and to be read again for the sake of their times.
    pub(super) vague: OffsetSet,
    /// With the messages that have been tried and are ready again.
    pub(super) ready: ByPriority,
    pub(super) delayed: ByPriority,
    /// These two may still have messages that have gone.
    pub(super) due: Timers,
    pub(super) expiries: Timers,
    /// What is known of those that have been delivered. [`Index::withdraw`] leaves it.
    pub(super) resting: Resting,
}

impl Index {
    pub(super) fn withdraw(&mut self, offsets: &OffsetSet) {
        let sets = [&mut self.unsorted, &mut self.urgent, &mut self.vague]
            .into_iter()
            .chain(&mut self.ready)
            .chain(&mut self.delayed);
        sets.filter(|set| !set.is_empty()).for_each(|set| *set -= offsets);
    }

    /// Puts a message that is in no set where it belongs.
    pub(super) fn place(&mut self, Facts { offset, priority, due_at, expires_at, .. }: Facts, now: Timestamp) {
        match due_at.filter(|due_at| *due_at > now) {
            _ if self.resting.is_waiting(offset) => _ = self.delayed[usize::from(priority)].insert(offset),
            Some(due_at) => {
                self.delayed[usize::from(priority)].insert(offset);
                self.due.set(offset, due_at);
            }
            None => _ = self.ready[usize::from(priority)].insert(offset),
        }
        expires_at.into_iter().for_each(|expires_at| self.expiries.set(offset, expires_at));
    }

    /// Makes ready what has become due. Returns that, and what has expired.
    pub(super) fn advance(&mut self, now: Timestamp) -> [OffsetSet; 2] {
        let [mut released, mut expired] = <[OffsetSet; 2]>::default();
        let rested = self.resting.take_due(now).map(|due| [due, OffsetSet::new()]);
        for [due, vague] in self.due.take_due(now).into_iter().chain(rested) {
            for (delayed, ready) in self.delayed.iter_mut().zip(&mut self.ready) {
                let moving = &due & &*delayed;
                *delayed -= &moving;
                *ready |= &moving;
                released |= moving;
                self.vague |= &vague & &*delayed;
            }
        }
        if let Some([due, vague]) = self.expiries.take_due(now) {
            for placed in self.ready.iter().chain(&self.delayed) {
                expired |= &due & placed;
                self.vague |= &vague & placed;
            }
        }
        [released, expired]
    }

    pub(super) fn priority_if_ready(&self, offset: u64) -> Option<u8> {
        self.ready.iter().position(|ready| ready.contains(offset)).map(|priority| priority as u8)
    }

    pub(super) fn next_time(&self) -> Option<Timestamp> {
        [self.due.next(), self.expiries.next(), self.resting.next()].into_iter().flatten().min()
    }
}

pub(super) fn total(sets: &[OffsetSet]) -> u64 {
    sets.iter().map(OffsetSet::len).sum()
}
