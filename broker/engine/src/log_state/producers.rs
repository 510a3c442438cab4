//! The last batches of each idempotent producer.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tidelog_proto::batch::ProducerStamp;
use tidelog_proto::entry::Contents;
use tidelog_proto::{Error, ErrorCode, Offset, ProducerId, Result, Sequence, Timestamp, limits};

use super::budget::Shortage;

/// A producer that has been silent this long is forgotten at the next checkpoint, unless it moves dead letters.
const EXPIRY: Duration = Duration::from_secs(7 * 24 * 3600);

/// Where there are too many producers, one is forgotten that has been silent this long. By then it has given up on any
/// batch that it had no answer for.
const QUIET: Duration = limits::ID_WINDOW;

/// A partition always has room for this many producers, whatever the broker's other partitions have.
pub(super) const FEW: usize = 1_000;

/// Beyond this many, quiet ones are forgotten.
pub(super) const MANY: usize = 10_000;

/// With this many that are not quiet, new ones wait. So many fit into a checkpoint.
const MOST: usize = 100_000;

/// A batch that its producer may send again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sent {
    pub(super) sequence: Sequence,
    pub(super) count: u32,
    pub(super) first_offset: Offset,
    pub(super) next_offset: Offset,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Producer {
    pub(super) epoch: u16,
    pub(super) seen_at: Timestamp,
    /// Oldest first.
    pub(super) batches: VecDeque<Sent>,
    /// The highest number among its transactions that have a marker here.
    pub(super) ended: u64,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Producers {
    pub(super) known: BTreeMap<ProducerId, Producer>,
    /// A search for quiet ones takes a pass over all, so there is none before this time.
    next_search: Timestamp,
}

impl Producers {
    /// The batch's first sending if it is a resend, `None` if it is the producer's next, and otherwise an error.
    pub(super) fn find(&self, stamp: ProducerStamp, count: u32, is_oldest_unanswered: bool) -> Result<Option<Sent>> {
        let ProducerStamp { id, epoch, sequence } = stamp;
        let expected = match self.known.get(&id) {
            None if is_oldest_unanswered => sequence,
            // Taking any first sequence would let a batch overtake an earlier one that failed.
            None if sequence != Sequence(0) => {
                let message = format!("producer {id} is not known here, so its sequence must start at 0");
                return Err(Error::new(ErrorCode::UnknownProducer, message));
            }
            Some(known) if epoch < known.epoch => {
                return Err(Error::new(
                    ErrorCode::Conflict,
                    format!("producer {id} has moved on to epoch {}", known.epoch),
                ));
            }
            Some(known) if epoch == known.epoch => {
                if let Some(sent) = known.batches.iter().find(|sent| (sent.sequence, sent.count) == (sequence, count)) {
                    return Ok(Some(*sent));
                }
                known.batches.back().map_or(Sequence(0), |last| last.sequence.after(last.count))
            }
            _ => Sequence(0),
        };
        if sequence == expected {
            return Ok(None);
        }
        let message = format!("producer {id} sent sequence {}, and the next one is {}", sequence.0, expected.0);
        Err(Error::new(ErrorCode::OutOfOrderSequence, message))
    }

    pub(super) fn record(&mut self, contents: &Contents, at: Timestamp) {
        let Some((ProducerStamp { id, epoch, sequence }, count)) = contents.producer else { return };

        let producer = self.known.entry(id).or_default();
        let marker = contents.transactions.filter(|fields| fields.role.is_marker());
        producer.ended = producer.ended.max(marker.map_or(0, |fields| fields.number));
        if count == 0 {
            // Without a sequence, an entry can only raise the epoch.
            producer.batches.retain(|_| epoch <= producer.epoch);
            return (producer.epoch, producer.seen_at) = (epoch.max(producer.epoch), at);
        }
        let continues = producer.batches.back().is_some_and(|last| last.sequence.after(last.count) == sequence);
        if producer.epoch != epoch || !continues {
            producer.batches.clear();
        }
        if producer.batches.len() == limits::BATCHES_IN_FLIGHT {
            producer.batches.pop_front();
        }
        let Contents { first_offset, next_offset, .. } = *contents;
        producer.batches.push_back(Sent { sequence, count, first_offset, next_offset });
        (producer.epoch, producer.seen_at) = (epoch, at);
    }

    pub(super) fn has_room_for(&self, id: ProducerId, shortage: Shortage) -> bool {
        self.known.len() < if shortage.no_room_for_producers { FEW } else { MOST } || self.known.contains_key(&id)
    }

    /// Where there are too many, forgets the quiet ones that have been silent longest, and an eighth more so that this
    /// is rare.
    pub(super) fn forget_quietest(&mut self, now: Timestamp, shortage: Shortage) {
        let capacity = if shortage.many_producers { FEW } else { MANY };
        let Some(excess @ 1..) = self.known.len().checked_sub(capacity).filter(|_| now >= self.next_search) else {
            return;
        };
        self.next_search = now.plus(Duration::from_secs(1));
        let quiet = self.known.iter().filter(|(_, producer)| now.since(producer.seen_at) > QUIET);
        let mut by_age: Vec<_> = quiet.map(|(id, producer)| (id.is_mover(), producer.seen_at, *id)).collect();
        by_age.sort_unstable();
        // One that moves dead letters repeats a batch after any length of time, so it goes only if such are the surplus.
        let (movers, others) =
            (self.known.keys().filter(|id| id.is_mover()).count(), by_age.partition_point(|it| !it.0));
        for (.., id) in by_age.into_iter().take((excess + capacity / 8).min(others + movers.saturating_sub(MANY))) {
            self.known.remove(&id);
        }
    }

    pub(super) fn forget_expired(&mut self, now: Timestamp) {
        self.known.retain(|id, producer| id.is_mover() || now.since(producer.seen_at) < EXPIRY);
    }
}
