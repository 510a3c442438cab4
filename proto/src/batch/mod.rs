//! The stored batch: Kafka's record batch, version 2.
//!
//! ```text
//!  0  base offset        i64  not used: the entry's header has the offset
//!  8  length             i32  of all that follows
//! 12  leader epoch       i32  not used
//! 16  format version     i8   2
//! 17  checksum           u32  CRC-32C of all that follows
//! 21  attributes         i16  bits 0-2 compression, 3 append time, 4 transactional, 5 control
//! 23  last offset delta  i32
//! 27  base timestamp     i64
//! 35  max timestamp      i64
//! 43  producer id        i64  -1 unless the producer is idempotent
//! 51  producer epoch     i16
//! 53  base sequence      i32
//! 57  record count       i32
//! 61  records, compressed as a whole
//! ```
//!
//! Numbers are big-endian. A batch from the outside gets [`Batch::parse`] and then [`Batch::validate`]; one that was
//! stored needs neither.

mod builder;
mod compression;
mod copies;
mod delivered;
mod kafka;
mod record;
mod snappy;
#[cfg(test)]
mod tests;

use bytes::{Buf, BufMut, Bytes, BytesMut};

pub use self::builder::BatchBuilder;
pub use self::compression::Compression;
pub use self::delivered::of_deliveries;
pub use self::record::Records;
use crate::entry::Entry;
use crate::trace::TraceParent;
use crate::units::format_size;
use crate::{Error, Message, ProducerId, Result, Sequence, Timestamp, limits};

const VERSION: u8 = 2;

const LENGTH_AT: usize = 8;
const LEADER_EPOCH_AT: usize = 12;
const VERSION_AT: usize = 16;
const CHECKSUM_AT: usize = 17;
const ATTRIBUTES_AT: usize = 21;
const LAST_DELTA_AT: usize = 23;
const BASE_TIMESTAMP_AT: usize = 27;
const MAX_TIMESTAMP_AT: usize = 35;
const PRODUCER_AT: usize = 43;
const COUNT_AT: usize = 57;
const HEADER_BYTES: usize = 61;

const COMPRESSION_BITS: u16 = 0b111;

/// Every message is dated with the batch's highest timestamp, whatever its record says.
const APPEND_TIME: u16 = 0b1000;

const TRANSACTIONAL: u16 = 0b1_0000;

/// It is a transaction's marker.
const CONTROL: u16 = 0b10_0000;

/// The most that a batch may hold after decompression.
const RECORDS_BYTES: usize = limits::REQUEST_BYTES;

/// Bounds the spans that one batch costs.
const TRACES: usize = 128;

/// What makes a batch idempotent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerStamp {
    /// Who sent it.
    pub id: ProducerId,
    /// A producer that raises this starts again at sequence 0, and its older self is refused.
    pub epoch: u16,
    /// The sequence of the batch's first message.
    pub sequence: Sequence,
}

/// What the broker needs to know about a valid batch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// The highest timestamp among its messages.
    pub max_timestamp: Timestamp,
    /// The lowest.
    pub min_timestamp: Timestamp,
    /// The size of its largest message.
    pub largest_bytes: usize,
    /// The indexes and ids of the messages that have one.
    pub ids: Vec<(u32, String)>,
    /// The index of the first message without a key.
    pub first_keyless: Option<u32>,
    /// Whether any message has a priority above 0.
    pub is_urgent: bool,
    /// Whether any message has a due time or an expiry.
    pub is_timed: bool,
    /// The first few spans that messages come from, of traces that are being recorded.
    pub traces: Vec<TraceParent>,
}

/// A batch whose framing and checksum are sound. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch(Bytes);

impl Batch {
    /// Checks the framing and the checksum of exactly one batch, without looking at its records.
    pub fn parse(bytes: Bytes) -> Result<Self> {
        let batch = Self::framed(bytes)?;
        let is_sound = batch.checksum() == crc_fast::crc32_iscsi(batch.at(ATTRIBUTES_AT));
        if is_sound { Ok(batch) } else { Err(malformed("its checksum is wrong")) }
    }

    /// The batch of an entry, whose own checksum covers all of it and has been verified.
    pub fn of_entry(entry: Entry) -> Result<Self> {
        Self::framed(entry.payload)
    }

    fn framed(bytes: Bytes) -> Result<Self> {
        let batch = Self(bytes);
        let size = batch.0.len();
        let problem = if size < HEADER_BYTES {
            format!("it has {size} bytes, and its header alone needs {HEADER_BYTES}")
        } else if batch.0[VERSION_AT] != VERSION {
            format!("it has format version {}, and only version {VERSION} is supported", batch.0[VERSION_AT])
        } else if batch.at(LENGTH_AT).get_u32() as usize != size - LEADER_EPOCH_AT {
            format!("its length field does not match its {size} bytes")
        } else {
            return Ok(batch);
        };
        Err(malformed(problem))
    }

    /// Decompresses the batch once and checks all that a producer could get wrong, in bounded memory.
    pub fn validate(&self) -> Result<Summary> {
        let count = self.message_count();
        if self.0.len() > HEADER_BYTES + RECORDS_BYTES {
            return Err(records_too_large());
        }
        if self.attributes() & !(COMPRESSION_BITS | TRANSACTIONAL) != 0 {
            return Err(Error::invalid("only a broker may write a control batch, or one with an append time"));
        }
        if count as usize > limits::REQUEST_MESSAGES {
            return Err(Error::too_large(format!("a batch may have at most {} messages", limits::REQUEST_MESSAGES)));
        }
        if count == 0 || count != self.offset_span() {
            return Err(malformed("its record count is zero or does not match its last offset delta"));
        }
        if self.producer().is_some_and(|stamp| stamp.sequence.0 > Sequence::MAX.0 || stamp.epoch > i16::MAX as u16) {
            return Err(malformed("it has a producer id and a negative sequence or epoch"));
        }
        self.summarize()
    }

    /// Decompresses the batch once, and checks and sums up its messages.
    pub fn summarize(&self) -> Result<Summary> {
        let mut summary = Summary::default();
        let mut header_count = 0;
        for (index, record) in (0..).zip(self.records()?) {
            let at_index = |error: Error| error.within(format_args!("message {index}"));
            let (delta, message) = record.map_err(at_index)?;
            message.check().map_err(at_index)?;
            if delta != index {
                return Err(malformed("its offset deltas do not count up from 0"));
            }
            header_count += message.headers.len();
            if header_count > limits::REQUEST_HEADERS {
                return Err(Error::too_large(format!("a batch may have at most {} headers", limits::REQUEST_HEADERS)));
            }
            let timestamp = message.timestamp.unwrap_or_default();
            summary.max_timestamp = summary.max_timestamp.max(timestamp);
            summary.min_timestamp = if index == 0 { timestamp } else { summary.min_timestamp.min(timestamp) };
            summary.largest_bytes = summary.largest_bytes.max(message.size_bytes());
            summary.first_keyless = summary.first_keyless.or(message.key.is_none().then_some(index));
            summary.is_urgent |= message.priority > Some(0);
            summary.is_timed |= message.deliver_at.is_some() || message.expires_at.is_some();
            if summary.traces.len() < TRACES
                && let Some(parent) = TraceParent::of(&message.headers)
                && parent.is_sampled
                && summary.traces.last() != Some(&parent)
            {
                summary.traces.push(parent);
            }
            summary.ids.extend(message.id.map(|id| (index, id)));
        }
        Ok(summary)
    }

    /// Decompresses the batch and yields each message with its offset relative to the first.
    pub fn records(&self) -> Result<Records> {
        let bytes = self.compression()?.decompress(self.0.slice(HEADER_BYTES..))?;
        Ok(Records::new(bytes, self.message_count(), self.base_timestamp(), self.append_time()))
    }

    /// The checksum that it carries, which tells it from any other batch at its offset.
    pub fn checksum(&self) -> u32 {
        self.at(CHECKSUM_AT).get_u32()
    }

    /// The number of messages.
    pub fn message_count(&self) -> u32 {
        self.at(COUNT_AT).get_u32()
    }

    /// The number of offsets that the batch covers.
    pub fn offset_span(&self) -> u32 {
        self.at(LAST_DELTA_AT).get_u32().wrapping_add(1)
    }

    /// The size as stored.
    pub fn size_bytes(&self) -> usize {
        self.0.len()
    }

    /// How the records are compressed.
    pub fn compression(&self) -> Result<Compression> {
        Compression::from_code(self.attributes() & COMPRESSION_BITS)
    }

    /// The idempotent producer that sent the batch, if one did.
    pub fn producer(&self) -> Option<ProducerStamp> {
        let mut fields = self.at(PRODUCER_AT);
        let id = ProducerId(fields.get_i64().try_into().ok()?);
        Some(ProducerStamp { id, epoch: fields.get_u16(), sequence: Sequence(fields.get_u32()) })
    }

    /// Whether a Kafka producer has sent it as part of a transaction.
    pub fn is_transactional(&self) -> bool {
        self.attributes() & TRANSACTIONAL != 0
    }

    /// Whether it ends a transaction.
    pub fn is_marker(&self) -> bool {
        self.attributes() & CONTROL != 0
    }

    /// The same messages under another producer stamp. Copies the batch only if it is shared.
    #[must_use]
    pub fn stamped(self, producer: Option<ProducerStamp>) -> Self {
        builder::stamp(self.0.into(), producer)
    }

    /// The same messages, all dated `now`. The records stay as they are, so nothing is decompressed.
    #[must_use]
    pub fn appended_at(self, now: Timestamp) -> Self {
        let attributes = self.attributes() | APPEND_TIME;
        self.redated(now, attributes)
    }

    /// Whether none of its messages has a timestamp, which Kafka writes as -1.
    pub fn is_undated(&self) -> bool {
        [BASE_TIMESTAMP_AT, MAX_TIMESTAMP_AT].iter().all(|position| self.at(*position).get_i64() == -1)
    }

    /// An undated batch, as if its producer had dated it `now`.
    #[must_use]
    pub fn dated(self, now: Timestamp) -> Self {
        let attributes = self.attributes();
        self.redated(now, attributes)
    }

    fn redated(self, now: Timestamp, attributes: u16) -> Self {
        let (producer, mut bytes) = (self.producer(), BytesMut::from(self.0));
        (&mut bytes[ATTRIBUTES_AT..]).put_u16(attributes);
        for position in [BASE_TIMESTAMP_AT, MAX_TIMESTAMP_AT] {
            (&mut bytes[position..]).put_i64(now.0);
        }
        builder::stamp(bytes, producer)
    }

    /// The messages whose index passes `keep`, as a batch without a producer stamp, or `None` if there are none.
    pub fn retain(&self, keep: impl Fn(u32) -> bool) -> Result<Option<Self>> {
        let mut builder = BatchBuilder::default();
        for record in self.records()? {
            let (index, message) = record?;
            if keep(index) {
                builder.push(&message, Timestamp::default());
            }
        }
        // Under a new base timestamp the records can outgrow what may be decompressed.
        let compression = if builder.size_bytes() > RECORDS_BYTES { Compression::None } else { self.compression()? };
        Ok((builder.message_count() > 0).then(|| builder.finish(compression, None)))
    }

    /// The messages that pass `keep`, at the offsets that they had, or `None` if there are none.
    pub fn compacted(&self, mut keep: impl FnMut(u32, &Message) -> bool) -> Result<Option<Self>> {
        let mut builder = BatchBuilder::in_place_of(self);
        for record in self.records()? {
            let (delta, message) = record?;
            if keep(delta, &message) {
                builder.put(delta, &message, message.timestamp.unwrap_or_default());
            }
        }
        Ok(match builder.message_count() {
            0 => None,
            count if count == self.message_count() => Some(self.clone()),
            _ => {
                let kept = builder.finish(self.compression()?, self.producer());
                Some(self.append_time().into_iter().fold(kept, Self::appended_at))
            }
        })
    }

    /// The messages at the offsets that they had, as `edit` leaves them, or `None` if it turns one down.
    pub fn edited(&self, mut edit: impl FnMut(&mut Message) -> bool) -> Result<Option<Self>> {
        let mut builder = BatchBuilder::in_place_of(self);
        for record in self.records()? {
            let (delta, mut message) = record?;
            if !edit(&mut message) {
                return Ok(None);
            }
            builder.put(delta, &message, message.timestamp.unwrap_or_default());
        }
        Ok(Some(builder.finish(Compression::None, None)))
    }

    /// A copy that does not keep the buffer alive which this batch is part of.
    #[must_use]
    pub fn detached(&self) -> Self {
        Self(Bytes::copy_from_slice(&self.0))
    }

    fn append_time(&self) -> Option<Timestamp> {
        (self.attributes() & APPEND_TIME != 0).then(|| Timestamp(self.at(MAX_TIMESTAMP_AT).get_i64()))
    }

    fn base_timestamp(&self) -> Timestamp {
        Timestamp(self.at(BASE_TIMESTAMP_AT).get_i64())
    }

    fn attributes(&self) -> u16 {
        self.at(ATTRIBUTES_AT).get_u16()
    }

    fn at(&self, position: usize) -> &[u8] {
        &self.0[position..]
    }
}

impl From<Batch> for Bytes {
    fn from(batch: Batch) -> Self {
        batch.0
    }
}

fn malformed(problem: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the batch is malformed: {problem}"))
}

fn records_too_large() -> Error {
    Error::too_large(format!("the batch has more than {}, uncompressed", format_size(RECORDS_BYTES as u64)))
}
