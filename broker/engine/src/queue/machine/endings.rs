//! How messages have lately left the queue, as far as it takes to tell whether an ack that is tried again has counted.
//!
//! Nearly every message is acked at its first attempt, and that needs no note.

use std::collections::BTreeMap;

use tidelog_proto::Timestamp;

use crate::offset_set::OffsetSet;
use crate::timing;

/// A whole record has the tokens of at most this many messages. Only an ack that is on its way needs one.
pub(super) const STORED_TOKENS: usize = 16_384;

#[derive(Debug, Default)]
pub(super) struct Endings {
    /// The newer first.
    periods: [Period; 2],
    newer_since: Timestamp,
}

#[derive(Debug, Default)]
struct Period {
    /// Messages that may have been delivered, and were settled by something other than an ack.
    unacked: OffsetSet,
    /// For those that were settled at a later attempt, the token of that.
    retried: BTreeMap<u64, u64>,
}

impl Endings {
    pub(super) fn note_unacked(&mut self, offsets: &OffsetSet) {
        self.periods[0].unacked |= offsets;
    }

    pub(super) fn note_retried(&mut self, deliveries: impl IntoIterator<Item = (u64, u64)>) {
        self.periods[0].retried.extend(deliveries);
    }

    /// Without the messages from `offset` on, which a seek has made new.
    pub(super) fn before(mut self, offset: u64) -> Self {
        for Period { unacked, retried } in &mut self.periods {
            unacked.remove_range(offset..);
            retried.split_off(&offset);
        }
        self
    }

    /// Whether an ack of this delivery is what has settled its message, given that something has.
    pub(super) fn was_acked(&self, offset: u64, token: u64) -> bool {
        let fits =
            |it: &Period| !it.unacked.contains(offset) && it.retried.get(&offset).is_none_or(|its| *its == token);
        self.periods.iter().all(fits)
    }

    /// For a whole record: the messages of which no ack is to be confirmed, and those that have a token, by that.
    pub(super) fn to_store(&self) -> (OffsetSet, BTreeMap<u64, OffsetSet>) {
        let mut unacked = &self.periods[0].unacked | &self.periods[1].unacked;
        let mut by_token = BTreeMap::<u64, OffsetSet>::new();
        let latest_first = self.periods.iter().flat_map(|period| period.retried.iter().rev());
        for (place, (&offset, &token)) in latest_first.enumerate() {
            match place < STORED_TOKENS {
                true => by_token.entry(token).or_default().insert(offset),
                false => unacked.insert(offset),
            };
        }
        (unacked, by_token)
    }

    pub(super) fn advance(&mut self, now: Timestamp) {
        if !(self.newer_since..self.newer_since.plus(timing::ENDINGS_KEPT_FOR)).contains(&now) {
            (self.periods[1], self.newer_since) = (std::mem::take(&mut self.periods[0]), now);
        }
    }
}
