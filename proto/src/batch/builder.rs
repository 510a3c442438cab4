//! Writes batches.

use bytes::{BufMut, BytesMut};

use super::{
    ATTRIBUTES_AT, Batch, CHECKSUM_AT, Compression, HEADER_BYTES, LEADER_EPOCH_AT, PRODUCER_AT, ProducerStamp, VERSION,
    record,
};
use crate::{Message, Timestamp};

/// A batch that is being filled.
#[derive(Debug)]
pub struct BatchBuilder {
    /// Room for the header, then the records.
    bytes: BytesMut,
    count: u32,
    /// The number of offsets covered, which is more than `count` once compaction has left gaps.
    span: u32,
    base_timestamp: Timestamp,
    max_timestamp: Timestamp,
}

impl Default for BatchBuilder {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl BatchBuilder {
    /// An empty batch with room for about `records_bytes` of messages.
    pub fn with_capacity(records_bytes: usize) -> Self {
        let mut bytes = BytesMut::with_capacity(HEADER_BYTES + records_bytes);
        bytes.put_bytes(0, HEADER_BYTES);
        Self { bytes, count: 0, span: 0, base_timestamp: Timestamp(0), max_timestamp: Timestamp(0) }
    }

    /// Adds a message that has passed [`Message::check`]. If it has no timestamp, it gets `now`.
    pub fn push(&mut self, message: &Message, now: Timestamp) {
        let timestamp = message.timestamp.unwrap_or(now);
        if self.count == 0 {
            self.base_timestamp = timestamp;
        }
        self.put(self.count, message, timestamp);
        self.span = self.count;
    }

    /// An empty batch that covers the same offsets as `batch`, for some of its messages.
    pub(super) fn in_place_of(batch: &Batch) -> Self {
        Self { span: batch.offset_span(), base_timestamp: batch.base_timestamp(), ..Self::default() }
    }

    /// A batch that covers `span` offsets, and lacks the `count` records that its header will tell of. Their highest
    /// timestamp is not looked for.
    pub(super) fn without_records(count: u32, span: u32, base_timestamp: Timestamp) -> Self {
        Self { count, span, base_timestamp, max_timestamp: base_timestamp, ..Self::default() }
    }

    /// Adds a stored message, and leaves out any offsets between the last one and it.
    pub(super) fn push_at(&mut self, offset_delta: u32, message: &Message) {
        let timestamp = message.timestamp.unwrap_or_default();
        if self.count == 0 {
            self.base_timestamp = timestamp;
        }
        self.put(offset_delta, message, timestamp);
        self.span = offset_delta + 1;
    }

    pub(super) fn put(&mut self, offset_delta: u32, message: &Message, timestamp: Timestamp) {
        self.max_timestamp = self.max_timestamp.max(timestamp);
        record::write(&mut self.bytes, message, offset_delta, timestamp.0.wrapping_sub(self.base_timestamp.0));
        self.count += 1;
    }

    /// The number of messages so far.
    pub fn message_count(&self) -> u32 {
        self.count
    }

    /// The size so far, before compression.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// The finished batch. It stays uncompressed if compression does not shrink it.
    pub fn finish(self, compression: Compression, producer: Option<ProducerStamp>) -> Batch {
        let (mut bytes, compression) = match compression.compress(&self.bytes[HEADER_BYTES..], HEADER_BYTES) {
            Some(compressed) if compressed.len() < self.bytes.len() => (compressed, compression),
            _ => (self.bytes, Compression::None),
        };
        let length = (bytes.len() - LEADER_EPOCH_AT) as u32;
        let mut header = &mut bytes[..HEADER_BYTES];
        header.put_i64(0);
        header.put_u32(length);
        header.put_i32(-1);
        header.put_u8(VERSION);
        header.put_u32(0);
        header.put_u16(compression as u16);
        header.put_u32(self.span.wrapping_sub(1));
        header.put_i64(self.base_timestamp.0);
        header.put_i64(self.max_timestamp.0);
        header.put_bytes(0, size_of::<i64>() + size_of::<i16>() + size_of::<i32>());
        header.put_u32(self.count);
        stamp(bytes, producer)
    }
}

/// Fills in the producer's fields, and then the checksum that covers them.
pub(super) fn stamp(mut bytes: BytesMut, producer: Option<ProducerStamp>) -> Batch {
    let mut fields = &mut bytes[PRODUCER_AT..];
    fields.put_u64(producer.map_or(u64::MAX, |stamp| stamp.id.0));
    fields.put_u16(producer.map_or(u16::MAX, |stamp| stamp.epoch));
    fields.put_u32(producer.map_or(u32::MAX, |stamp| stamp.sequence.0));
    let checksum = crc_fast::crc32_iscsi(&bytes[ATTRIBUTES_AT..]);
    (&mut bytes[CHECKSUM_AT..]).put_u32(checksum);
    Batch(bytes.freeze())
}
