//! The last batches of each idempotent producer.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tidelog_proto::batch::ProducerStamp;
use tidelog_proto::entry::Contents;
use tidelog_proto::{Error, ErrorCode, Offset, ProducerId, Result, Sequence, Timestamp, limits};

/// A producer that has been silent this long is forgotten at the next checkpoint, unless it moves dead letters.
const EXPIRY: Duration = Duration::from_secs(7 * 24 * 3600);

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
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Producers(pub(super) BTreeMap<ProducerId, Producer>);

impl Producers {
    /// The batch's first sending if it is a resend, `None` if it is the producer's next, and otherwise an error.
    pub(super) fn find(&self, stamp: ProducerStamp, count: u32) -> Result<Option<Sent>> {
        let ProducerStamp { id, epoch, sequence } = stamp;
        let expected = match self.0.get(&id) {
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

    pub(super) fn record(&mut self, contents: &Contents) {
        let Some((ProducerStamp { id, epoch, sequence }, count)) = contents.producer else { return };

        let producer = self.0.entry(id).or_default();
        let continues = producer.batches.back().is_some_and(|last| last.sequence.after(last.count) == sequence);
        if producer.epoch != epoch || !continues {
            producer.batches.clear();
        }
        if producer.batches.len() == limits::BATCHES_IN_FLIGHT {
            producer.batches.pop_front();
        }
        let Contents { first_offset, next_offset, appended_at, .. } = *contents;
        producer.batches.push_back(Sent { sequence, count, first_offset, next_offset });
        (producer.epoch, producer.seen_at) = (epoch, appended_at);
    }

    /// Past `capacity`, forgets those that have been silent longest, and an eighth more so that this is rare.
    /// It goes by place in the log, which no clock can disturb.
    pub(super) fn forget_quietest(&mut self, capacity: usize) {
        let Some(excess @ 1..) = self.0.len().checked_sub(capacity) else { return };
        let last_offset = |producer: &Producer| producer.batches.back().map(|last| last.next_offset);
        let mut by_age: Vec<_> =
            self.0.iter().map(|(id, producer)| ((id.is_mover(), last_offset(producer)), *id)).collect();
        by_age.sort_unstable();
        for (_, id) in &by_age[..excess + capacity / 8] {
            self.0.remove(id);
        }
    }

    pub(super) fn forget_expired(&mut self, now: Timestamp) {
        self.0.retain(|id, producer| id.is_mover() || now.since(producer.seen_at) < EXPIRY);
    }
}
