//! What a partition remembers in order to store each message once: producers' sequences and recent message ids.
//! Beside those, it has the marks that its queues go by.
//!
//! The ledger is a function of the message log. The owner [records](Ledger::record) each entry as it writes it, and
//! a new owner records the same entries again on top of the last checkpoint, so the two cannot disagree. It runs ahead
//! of confirmation, and is never rolled back: an owner that cannot confirm an entry drops its ledger and the partition.

mod checkpoint;
mod ids;
mod marks;
mod producers;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use tidelog_proto::batch::{Batch, ProducerStamp, Summary};
use tidelog_proto::entry::Contents;
use tidelog_proto::{Error, Offset, Published, Result, Timestamp};

pub(crate) use self::checkpoint::{LogPosition, Snapshot};
use self::ids::{IdHash, RecentIds};
pub(crate) use self::marks::Marks;
use self::producers::{Producers, Sent};

/// What the ledger needs to know of a valid batch.
#[derive(Clone, Debug, Default)]
pub(crate) struct Offer {
    pub(crate) producer: Option<ProducerStamp>,
    pub(crate) count: u32,
    pub(crate) max_timestamp: Timestamp,
    /// By index in the batch, in order.
    ids: Vec<(u32, IdHash)>,
    is_urgent: bool,
    is_timed: bool,
    /// Only the subscription that its messages name may read them.
    pub(crate) is_private: bool,
}

impl Offer {
    pub(crate) fn new(batch: &Batch, summary: &Summary) -> Self {
        let ids = summary.ids.iter().map(|(index, id)| (*index, IdHash::of(id))).collect();
        let Summary { max_timestamp, is_urgent, is_timed, .. } = *summary;
        let (producer, count) = (batch.producer(), batch.message_count());
        Self { producer, count, max_timestamp, ids, is_urgent, is_timed, is_private: false }
    }

    /// The offer that a batch makes which has been validated before.
    pub(crate) fn of_stored(batch: &Batch) -> Result<Self> {
        Ok(Self::new(batch, &batch.summarize()?))
    }

    pub(crate) fn has_id_on_every_message(&self) -> bool {
        self.ids.len() == self.count as usize
    }
}

/// How much one ledger may remember.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    ids: usize,
    producers: usize,
}

impl Capacity {
    /// An equal share of what a broker remembers: about 90 MB of ids, and 150 MB of producers.
    pub(crate) fn shared_by(partitions: usize) -> Self {
        Self {
            ids: (1_000_000 / partitions).clamp(1_000, 250_000),
            producers: (500_000 / partitions).clamp(1_000, 10_000),
        }
    }
}

/// What to do with a batch.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Write nothing, and answer this once all that has been written is confirmed.
    Known(Published),
    /// Write an entry with the messages that are not duplicates, even if that is none.
    Fresh(Published),
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Ledger {
    producers: Producers,
    ids: RecentIds,
    pub(crate) marks: Marks,
    next_offset: Offset,
    latest_timestamp: Timestamp,
}

impl Ledger {
    /// Goes on from the end of a log that has been recorded, or whose records have expired.
    pub(crate) fn continue_at(&mut self, next_offset: Offset, latest_timestamp: Timestamp) {
        (self.next_offset, self.latest_timestamp) = (next_offset, latest_timestamp);
    }

    /// Decides what a batch is. It changes nothing.
    pub(crate) fn screen(&self, offer: &Offer) -> Result<Verdict> {
        if let Some(stamp) = offer.producer
            && let Some(sent) = self.producers.find(stamp, offer.count)?
        {
            return self.placed_before(offer, sent).map(Verdict::Known);
        }
        let (duplicates, _) = self.place(offer, self.next_offset, |_| true);
        let all_known = duplicates.len() == offer.count as usize;
        let published = Published { first_offset: self.next_offset, duplicates, resent: false };
        // A producer's sequence must advance in the log, or the next owner would find a gap in it.
        Ok(if all_known && offer.producer.is_none() { Verdict::Known(published) } else { Verdict::Fresh(published) })
    }

    /// The answer that a batch got when it was first sent.
    fn placed_before(&self, offer: &Offer, sent: Sent) -> Result<Published> {
        let mut published = Published { first_offset: sent.first_offset, duplicates: Vec::new(), resent: true };
        if sent.next_offset - sent.first_offset < u64::from(offer.count) {
            let next_offset;
            (published.duplicates, next_offset) = self.place(offer, sent.first_offset, |at| at < sent.first_offset);
            if next_offset != sent.next_offset {
                return Err(Error::outcome_unknown("the batch was stored long ago, and its offsets are forgotten"));
            }
        }
        Ok(published)
    }

    /// Lays a batch out from `first_offset`, taking those known ids as duplicates whose offset `counts`.
    /// Returns the duplicates, and the offset after the other messages.
    fn place(
        &self,
        offer: &Offer,
        first_offset: Offset,
        counts: impl Fn(Offset) -> bool,
    ) -> (Vec<(u32, Offset)>, Offset) {
        let mut duplicates = Vec::new();
        let mut in_batch = HashMap::new();
        for &(index, id) in &offer.ids {
            let own = first_offset + u64::from(index - duplicates.len() as u32);
            match self.ids.offset_of(id).filter(|at| counts(*at)).or_else(|| in_batch.get(&id).copied()) {
                Some(original) => duplicates.push((index, original)),
                None => drop(in_batch.insert(id, own)),
            }
        }
        let next_offset = first_offset + u64::from(offer.count - duplicates.len() as u32);
        (duplicates, next_offset)
    }

    /// The header of the entry that stores `kept`, which is `offered` without its duplicates.
    pub(crate) fn contents(&self, offered: &Offer, kept: &Offer, now: Timestamp) -> Contents {
        Contents {
            first_offset: self.next_offset,
            next_offset: self.next_offset + u64::from(kept.count),
            latest_timestamp: self.latest_timestamp.max(kept.max_timestamp),
            appended_at: now,
            producer: offered.producer.map(|stamp| (stamp, offered.count)),
            has_ids: !kept.ids.is_empty(),
            is_urgent: kept.is_urgent,
            is_timed: kept.is_timed,
            is_private: offered.is_private,
        }
    }

    /// Notes the log's next entry. `stored` describes its batch, and matters only if that has ids.
    pub(crate) fn record(&mut self, contents: &Contents, stored: &Offer) {
        self.producers.record(contents);
        self.marks.record(contents);
        for (index, id) in &stored.ids {
            self.ids.record(*id, contents.first_offset + u64::from(*index), contents.appended_at);
        }
        self.continue_at(contents.next_offset, contents.latest_timestamp);
    }

    /// Forgets the ids and producers of messages that have been lost, so that none is answered as stored.
    pub(crate) fn lose(&mut self, hole: &Range<Offset>) {
        let is_lost = |sent: &Sent| sent.next_offset > hole.start && sent.first_offset < hole.end;
        self.producers.0.retain(|_, producer| !producer.batches.iter().any(is_lost));
        self.ids.retain(|offset| !hole.contains(&offset));
    }

    /// Forgets what is too old or beyond `capacity`. Tells how long the last id to go had been remembered.
    pub(crate) fn forget(&mut self, now: Timestamp, capacity: Capacity) -> Option<Duration> {
        self.producers.forget_quietest(capacity.producers);
        self.ids.forget(now, capacity.ids)
    }
}
