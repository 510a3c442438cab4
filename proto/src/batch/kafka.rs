//! Stored batches as a Kafka consumer is sent them.

use bytes::{BufMut, Bytes, BytesMut};

use super::{
    ATTRIBUTES_AT, Batch, BatchBuilder, CONTROL, Compression, LEADER_EPOCH_AT, LENGTH_AT, ProducerStamp, TRANSACTIONAL,
    VERSION_AT,
};
use crate::{Fetched, Message, Offset, ProducerId, Sequence, StoredBatch, Timestamp};

/// A control record's body: version 0, coordinator epoch 0.
const MARKER_BODY: &[u8] = &[0; 6];

impl StoredBatch {
    /// What a Kafka consumer is sent, in two parts: a start with the batch's offset and this leader epoch, neither of
    /// which its checksum covers, and the rest as it is stored.
    pub fn to_kafka(&self, leader_epoch: i32) -> ([u8; VERSION_AT], Bytes) {
        let mut start = [0; VERSION_AT];
        let mut unwritten = &mut start[..];
        unwritten.put_u64(self.first_offset.0);
        unwritten.put_slice(&self.batch.0[LENGTH_AT..LEADER_EPOCH_AT]);
        unwritten.put_i32(leader_epoch);
        (start, self.batch.0.slice(VERSION_AT..))
    }
}

impl Fetched {
    /// Has a read from `asked` that has passed offsets, and found no message, end in a transaction's marker.
    ///
    /// A Kafka consumer moves on only over batches, and a marker is the one that it does not show. An empty batch would
    /// not do, since librdkafka takes that for a sign of a message that is too large.
    pub fn mark_gap(&mut self, asked: Offset) {
        if self.batches.is_empty() && self.offset > asked {
            let batch = Batch::marker((ProducerId(0), 0), true, Timestamp(0));
            self.batches.push(StoredBatch { first_offset: Offset(self.offset.0 - 1), batch });
        }
    }
}

impl Batch {
    /// The control batch that ends a transaction of this producer and epoch.
    pub fn marker((id, epoch): (ProducerId, u16), is_commit: bool, now: Timestamp) -> Self {
        // The key is a version and a type.
        let (key, mut builder) = (vec![0, 0, 0, is_commit.into()], BatchBuilder::default());
        builder.push(&Message::new(MARKER_BODY).with_key(key), now);
        let mut bytes = BytesMut::from(builder.finish(Compression::None, None).0);
        (&mut bytes[ATTRIBUTES_AT..]).put_u16(TRANSACTIONAL | CONTROL);
        super::builder::stamp(bytes, Some(ProducerStamp { id, epoch, sequence: Sequence(u32::MAX) }))
    }
}

#[cfg(test)]
mod tests {
    use bytes::Buf;

    use super::*;

    fn sent(offset: u64, batches: Vec<StoredBatch>, asked: u64) -> BytesMut {
        let mut fetched = Fetched { offset: Offset(offset), batches, end: Offset(100), unstable: None };
        fetched.mark_gap(Offset(asked));
        let parts = fetched.batches.iter().map(|stored| stored.to_kafka(-1));
        parts.flat_map(|(start, rest)| start.into_iter().chain(rest)).collect()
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
        assert_eq!((marker.offset_span(), marker.attributes()), (1, TRANSACTIONAL | CONTROL));
    }
}
