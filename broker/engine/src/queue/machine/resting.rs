//! Messages that have been delivered and have given up their row.
//!
//! A row costs some hundred bytes, and any number of messages may be nacked with a long delay. Beyond the bound on rows
//! they are kept here, in sets. That forgets what their nack said, and rounds up the time at which they come again.

use std::collections::BTreeMap;

use tidelog_proto::Timestamp;

use crate::offset_set::OffsetSet;

/// A message comes again late by at most its remaining wait divided by this.
const WAIT_PER_LATENESS: u64 = 256;
const LEAST_STEP_MS: u64 = 8;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Resting {
    /// By how often they have been delivered. A message stays here until it is delivered again or settled.
    pub(super) attempts: BTreeMap<u32, OffsetSet>,
    /// By when they come again.
    pub(super) until: BTreeMap<Timestamp, OffsetSet>,
    /// All of those together.
    waiting: OffsetSet,
}

impl Resting {
    pub(super) fn from_parts(attempts: BTreeMap<u32, OffsetSet>, until: BTreeMap<Timestamp, OffsetSet>) -> Self {
        Self { waiting: until.values().fold(OffsetSet::new(), |all, some| all | some), attempts, until }
    }

    pub(super) fn note_attempts(&mut self, offset: u64, attempts: u32) {
        self.attempts.entry(attempts).or_default().insert(offset);
    }

    pub(super) fn wait(&mut self, offset: u64, until: Timestamp, now: Timestamp) {
        // Steps are powers of two, so that messages which are nacked at different times still share their sets.
        let step = 1 << (until.since(now).as_millis() as u64 / WAIT_PER_LATENESS).max(LEAST_STEP_MS).ilog2();
        self.until.entry(Timestamp((until.0 + step - 1) & !(step - 1))).or_default().insert(offset);
        self.waiting.insert(offset);
    }

    pub(super) fn attempts_of(&self, offset: u64) -> u32 {
        self.attempts.iter().find(|(_, offsets)| offsets.contains(offset)).map_or(0, |(attempts, _)| *attempts)
    }

    pub(super) fn is_waiting(&self, offset: u64) -> bool {
        self.waiting.contains(offset)
    }

    pub(super) fn waits_until(&self, offset: u64) -> Option<Timestamp> {
        self.until.iter().find(|(_, offsets)| offsets.contains(offset)).map(|(until, _)| *until)
    }

    pub(super) fn forget(&mut self, offsets: &OffsetSet) {
        subtract(&mut self.attempts, offsets);
        if !self.waiting.is_disjoint(offsets) {
            self.waiting -= offsets;
            subtract(&mut self.until, offsets);
        }
    }

    /// Takes out the messages whose wait is over.
    pub(super) fn take_due(&mut self, now: Timestamp) -> Option<OffsetSet> {
        self.next().filter(|next| *next <= now)?;
        let due = self.until.extract_if(..=now, |_, _| true).fold(OffsetSet::new(), |all, (_, some)| all | some);
        self.waiting -= &due;
        Some(due)
    }

    pub(super) fn next(&self) -> Option<Timestamp> {
        self.until.first_key_value().map(|(until, _)| *until)
    }
}

fn subtract<K: Ord>(sets: &mut BTreeMap<K, OffsetSet>, offsets: &OffsetSet) {
    sets.retain(|_, set| {
        *set -= offsets;
        !set.is_empty()
    });
}
