//! How messages have lately left the queue, as far as it takes to tell whether an ack that is tried again has counted.
//!
//! A message that had one delivery and is no dead letter needs no note, and nearly all are such.

use std::collections::BTreeMap;
use std::time::Duration;

use tidelog_proto::Timestamp;

use super::backlog::Stage;
use crate::offset_set::OffsetSet;

/// Well beyond the time for which a broker tries an ack again.
const KEPT_FOR: Duration = Duration::from_secs(15);

#[derive(Debug, Default)]
pub(super) struct Endings {
    /// The newer first.
    periods: [Period; 2],
    newer_since: Timestamp,
}

#[derive(Debug, Default)]
struct Period {
    /// The messages that have become dead letters, or were delivered more than once.
    offsets: OffsetSet,
    /// The token of the delivery that has ended one. A whole record leaves these out, so its reader knows of no ack.
    tokens: BTreeMap<u64, u64>,
}

impl Endings {
    pub(super) fn note(&mut self, offsets: &OffsetSet) {
        self.periods[0].offsets |= offsets;
    }

    pub(super) fn note_retried(&mut self, offset: u64, last: Stage) {
        self.periods[0].offsets.insert(offset);
        if let Stage::InFlight { token, .. } = last {
            self.periods[0].tokens.insert(offset, token);
        }
    }

    /// Whether a settled message may have been ended by an ack of this delivery.
    pub(super) fn fits(&self, offset: u64, token: u64) -> bool {
        self.periods.iter().all(|it| !it.offsets.contains(offset) || it.tokens.get(&offset) == Some(&token))
    }

    pub(super) fn offsets(&self) -> OffsetSet {
        &self.periods[0].offsets | &self.periods[1].offsets
    }

    pub(super) fn advance(&mut self, now: Timestamp) {
        if !(self.newer_since..self.newer_since.plus(KEPT_FOR)).contains(&now) {
            (self.periods[1], self.newer_since) = (std::mem::take(&mut self.periods[0]), now);
        }
    }
}
