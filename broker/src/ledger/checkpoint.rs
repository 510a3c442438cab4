//! The stored form of a ledger: the payload of one entry in the partition's state log, whose checksum covers it.
//!
//! ```text
//! 0  format version  u8  1
//! 1  tidelog.state.v1.Checkpoint, in protobuf
//! ```

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use tidelog_proto::wire::state::v1 as wire;
use tidelog_proto::{EntryId, Error, ErrorCode, Offset, ProducerId, Result, Sequence, Timestamp};

use super::Ledger;
use super::ids::IdHash;
use super::producers::{Producer, Sent};
use crate::offset_set;

const VERSION: u8 = 1;
const ID_BYTES: usize = 32;

/// A place between two entries of the message log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LogPosition {
    /// The segment's number.
    pub(crate) segment: u64,
    /// The first entry after the place.
    pub(crate) entry: EntryId,
}

impl LogPosition {
    pub(crate) fn start_of(segment: u64) -> Self {
        Self { segment, entry: EntryId(0) }
    }
}

/// A ledger as it was after some entry. Where that entry ends up is known only once it is confirmed.
pub(crate) struct Snapshot(wire::Checkpoint);

impl Snapshot {
    /// The checkpoint that covers the log up to `position`.
    pub(crate) fn encode(self, position: LogPosition) -> Bytes {
        let checkpoint = wire::Checkpoint { segment: position.segment, entry: position.entry.0, ..self.0 };
        let mut bytes = vec![VERSION];
        checkpoint.encode(&mut bytes).expect("a vector grows");
        bytes.into()
    }
}

impl Ledger {
    pub(crate) fn snapshot(&mut self, now: Timestamp) -> Snapshot {
        self.producers.forget_expired(now);
        let producers = self.producers.0.iter().map(|(id, producer)| wire::Producer {
            id: id.0,
            epoch: producer.epoch.into(),
            seen_at: producer.seen_at.0,
            batches: producer.batches.iter().map(|sent| (*sent).into()).collect(),
        });
        let mut ids = Vec::with_capacity(self.ids.iter().len() * ID_BYTES);
        for (id, offset, at) in self.ids.iter() {
            ids.put_slice(&id.0);
            ids.put_u64_le(offset.0);
            ids.put_i64_le(at.0);
        }
        let [marked, urgent] = [&self.marks.marked, &self.marks.urgent].map(offset_set::encode);
        Snapshot(wire::Checkpoint {
            producers: producers.collect(),
            ids: ids.into(),
            marked,
            urgent,
            ..Default::default()
        })
    }

    /// The ledger in a checkpoint, and the place in the log from which it needs the entries recorded again.
    pub(crate) fn decode(stored: &Bytes) -> Result<(Self, LogPosition)> {
        let unreadable = |why: String| Error::new(ErrorCode::DataDamaged, format!("a checkpoint is unreadable: {why}"));
        match stored.first() {
            Some(&VERSION) => {}
            Some(other) => {
                return Err(unreadable(format!("it has format version {other}, and this release reads {VERSION}")));
            }
            None => return Err(unreadable("it is empty".to_owned())),
        }
        let checkpoint = wire::Checkpoint::decode(stored.slice(1..)).map_err(|error| unreadable(error.to_string()))?;

        let mut ledger = Self::default();
        ledger.marks.marked = offset_set::decode(&checkpoint.marked)?;
        ledger.marks.urgent = offset_set::decode(&checkpoint.urgent)?;
        for stored in checkpoint.producers {
            let batches = stored.batches.into_iter().map(Sent::from).collect();
            let producer = Producer { epoch: stored.epoch as u16, seen_at: Timestamp(stored.seen_at), batches };
            ledger.producers.0.insert(ProducerId(stored.id), producer);
        }
        for mut fields in checkpoint.ids.chunks_exact(ID_BYTES) {
            let id = IdHash(fields.get_u128_le().to_le_bytes());
            ledger.ids.record(id, Offset(fields.get_u64_le()), Timestamp(fields.get_i64_le()));
        }
        Ok((ledger, LogPosition { segment: checkpoint.segment, entry: EntryId(checkpoint.entry) }))
    }
}

impl From<Sent> for wire::Batch {
    fn from(Sent { sequence, count, first_offset, next_offset }: Sent) -> Self {
        Self { sequence: sequence.0, count, first_offset: first_offset.0, next_offset: next_offset.0 }
    }
}

impl From<wire::Batch> for Sent {
    fn from(wire::Batch { sequence, count, first_offset, next_offset }: wire::Batch) -> Self {
        Self {
            sequence: Sequence(sequence),
            count,
            first_offset: Offset(first_offset),
            next_offset: Offset(next_offset),
        }
    }
}
