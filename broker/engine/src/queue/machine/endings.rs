//! How messages have lately left the queue, as far as it takes to tell whether an ack that is tried again has counted.
//!
//! Nearly every message is acked at its first attempt, and that needs no note.

use std::collections::BTreeMap;

use tidelog_proto::Timestamp;

use crate::offset_set::OffsetSet;
use crate::timing;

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

    pub(super) fn note_retried(&mut self, deliveries: Vec<(u64, u64)>) {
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

    /// All that is noted. A whole record has no tokens, so its reader confirms no ack of these.
    pub(super) fn offsets(&self) -> OffsetSet {
        let retried = self.periods.iter().flat_map(|it| it.retried.keys()).collect();
        self.periods.iter().fold(retried, |all: OffsetSet, it| all | &it.unacked)
    }

    pub(super) fn advance(&mut self, now: Timestamp) {
        if !(self.newer_since..self.newer_since.plus(timing::ENDINGS_KEPT_FOR)).contains(&now) {
            (self.periods[1], self.newer_since) = (std::mem::take(&mut self.periods[0]), now);
        }
    }
}
