//! Stored batches as a Kafka consumer is sent them.

use bytes::{BufMut, BytesMut};

use super::{ATTRIBUTES_AT, Batch, BatchBuilder, Compression, LEADER_EPOCH_AT, LENGTH_AT, ProducerStamp, VERSION_AT};
use crate::{Fetched, Message, Offset, ProducerId, Sequence, StoredBatch, Timestamp};

const TRANSACTIONAL_AND_CONTROL: u16 = 0b11_0000;

/// A control record's key: version 0, type "commit".
const COMMIT_KEY: &[u8] = &[0, 0, 0, 1];

/// Its body: version 0, coordinator epoch 0.
const COMMIT_BODY: &[u8] = &[0; 6];

impl Fetched {
    /// What a Kafka consumer is sent: the batches, each with its offset and this leader epoch.
    pub fn to_kafka(&self, leader_epoch: i32) -> BytesMut {
        let mut records = BytesMut::with_capacity(self.size_bytes());
        for StoredBatch { first_offset, batch } in &self.batches {
            // The checksum covers neither.
            records.put_u64(first_offset.0);
            records.put_slice(&batch.0[LENGTH_AT..LEADER_EPOCH_AT]);
            records.put_i32(leader_epoch);
            records.put_slice(batch.at(VERSION_AT));
        }
        records
    }

    /// Has a read from `asked` that has passed offsets, and found no message, end in a transaction's marker.
    ///
    /// A Kafka consumer moves on only over batches, and a marker is the one that it does not show. An empty batch would
    /// not do, since librdkafka takes that for a sign of a message that is too large.
    pub fn mark_gap(&mut self, asked: Offset) {
        if self.batches.is_empty() && self.offset > asked {
            self.batches.push(StoredBatch { first_offset: Offset(self.offset.0 - 1), batch: marker() });
        }
    }
}

fn marker() -> Batch {
    let mut builder = BatchBuilder::default();
    builder.push(&Message::new(COMMIT_BODY).with_key(COMMIT_KEY), Timestamp(0));
    let mut bytes = BytesMut::from(builder.finish(Compression::None, None).0);
    (&mut bytes[ATTRIBUTES_AT..]).put_u16(TRANSACTIONAL_AND_CONTROL);
    super::builder::stamp(bytes, Some(ProducerStamp { id: ProducerId(0), epoch: 0, sequence: Sequence(u32::MAX) }))
}

#[cfg(test)]
mod tests {
    use bytes::Buf;

    use super::*;

    fn sent(offset: u64, batches: Vec<StoredBatch>, asked: u64) -> BytesMut {
        let mut fetched = Fetched { offset: Offset(offset), batches, end: Offset(100) };
        fetched.mark_gap(Offset(asked));
        fetched.to_kafka(-1)
    }

    #[test]
    fn a_batch_gets_its_offset_and_keeps_its_checksum() {
        let mut builder = BatchBuilder::default();
        builder.push(&Message::new("paid"), Timestamp(1));
        let batch = builder.finish(Compression::None, None);
        let records = sent(7, vec![StoredBatch { first_offset: Offset(7), batch: batch.clone() }], 3);
        assert_eq!(records.clone().get_u64(), 7);
        assert_eq!(Batch::parse(records.freeze()).unwrap().at(LENGTH_AT), batch.at(LENGTH_AT));
    }

    #[test]
    fn offsets_without_messages_end_in_a_marker() {
        assert!(sent(100, Vec::new(), 100).is_empty());
        let records = sent(100, Vec::new(), 40);
        assert_eq!(records.clone().get_u64(), 99);
        let marker = Batch::parse(records.freeze()).unwrap();
        assert_eq!((marker.offset_span(), marker.attributes()), (1, TRANSACTIONAL_AND_CONTROL));
    }
}
