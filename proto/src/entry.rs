//! The entry: what a bookie stores. A small header, which can be read alone, and a payload.
//!
//! ```text
//!  0  format version    u8   1
//!  1  log kind          u8
//!  2  header length     u16  100 to 133; later fields go before the checksum, and readers skip what they do not know
//!  4  flags             u16  bit 0: the batch has message ids; 1: the producer fields are set; 2: urgent; 3: timed;
//!                            4: private; 5: the header has `grace from`; 6: it has the fields of transactions
//!  6  producer epoch    u16
//!  8  partition         u64
//! 16  segment number    u64
//! 24  entry             u64
//! 32  first offset      u64
//! 40  next offset       u64
//! 48  latest timestamp  i64
//! 56  appended at       i64
//! 64  producer id       u64
//! 72  first sequence    u32
//! 76  sequence count    u32  zero in a marker, and in a transaction's batch that has no sequence
//! 80  bytes before      u64  the size of the segment's earlier entries
//! 88  payload length    u32
//! 92  payload checksum  u32  CRC-32C
//! 96  grace from        i64  only with its flag, and only in objects
//!  …  role              u8   these four only with their flag: see `TransactionFields`
//!  …  transaction       u64
//!  …  markers before    u64
//!  …  aborted before    u64
//!  …  header checksum   u32  CRC-32C of the header before it
//! ```
//!
//! Numbers are little-endian. The owner computes both checksums, and every later holder verifies them. Because the
//! header names the entry's place, a sound entry that turns up in the wrong place is noticed too.

use bytes::{Buf, BufMut, Bytes};

use crate::batch::ProducerStamp;
use crate::transaction::{Role, TransactionFields};
use crate::wire::bookie::v1 as wire;
use crate::{EntryId, LogKind, Offset, PartitionId, ProducerId, SegmentId, Sequence, Timestamp};

const VERSION: u8 = 1;
const HAS_IDS: u16 = 1;
const HAS_PRODUCER: u16 = 2;
const IS_URGENT: u16 = 4;
const IS_TIMED: u16 = 8;
const IS_PRIVATE: u16 = 16;
const HAS_GRACE: u16 = 32;
const HAS_TRANSACTIONS: u16 = 64;

const TRANSACTIONS_BYTES: usize = 25;

/// The size of a header without optional fields.
pub const HEADER_BYTES: usize = 100;

/// Why bytes are not a sound entry.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum EntryError {
    #[error("an entry has format version {0}, and this release reads version {VERSION}")]
    UnknownVersion(u8),
    #[error("an entry's header is damaged")]
    DamagedHeader,
    #[error("the payload of entry {entry} of segment {segment} is damaged")]
    DamagedPayload { segment: SegmentId, entry: EntryId },
}

/// What an entry holds, as far as take-over and lookups need to know without reading its payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Contents {
    /// The offset of its first message. In a state log, the position in the message log that the entry covers. In a
    /// queue log, the entry's own number. In an object log, the position of its bytes in their object.
    pub first_offset: Offset,
    /// The offset after its last message. Equal to `first_offset` if it holds none.
    pub next_offset: Offset,
    /// The highest message timestamp in the log up to and including this entry. It never falls, so a binary search
    /// finds the first entry with a message at or after a given time.
    pub latest_timestamp: Timestamp,
    /// The owner's wall time when it accepted the entry.
    pub appended_at: Timestamp,
    /// The idempotent producer that sent the batch, and how many messages it sent, duplicates by id included.
    pub producer: Option<(ProducerStamp, u32)>,
    /// Whether any of its messages has an id.
    pub has_ids: bool,
    /// Whether any has a priority above 0.
    pub is_urgent: bool,
    /// Whether any has a due time or an expiry.
    pub is_timed: bool,
    /// Whether they are dead letters that have returned to one subscription. Nobody else reads them.
    pub is_private: bool,
    /// If compaction has left it a tombstone, when the grace period of that began, by the cluster's clock.
    pub grace_from: Option<Timestamp>,
    /// Present from the partition's first transaction on.
    pub transactions: Option<TransactionFields>,
}

impl Contents {
    /// What the entry is to transactions.
    pub fn role(&self) -> Role {
        self.transactions.map_or(Role::Outside, |fields| fields.role)
    }
}

/// A verified entry header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EntryHeader {
    /// The segment that the entry is in.
    pub segment: SegmentId,
    /// Its place there.
    pub entry: EntryId,
    /// The size of the segment's earlier entries, so that the last header alone tells the segment's size.
    pub bytes_before: u64,
    /// What it holds.
    pub contents: Contents,
    payload_bytes: u32,
    payload_checksum: u32,
    encoded: Bytes,
}

impl EntryHeader {
    /// Verifies the header at the start of `bytes`. What follows it is left alone.
    pub fn parse(bytes: &Bytes) -> Result<Self, EntryError> {
        let mut fields = bytes.get(..HEADER_BYTES).ok_or(EntryError::DamagedHeader)?;
        let (version, log, length) = (fields.get_u8(), fields.get_u8(), usize::from(fields.get_u16_le()));
        if version != VERSION {
            return Err(EntryError::UnknownVersion(version));
        }
        let whole = bytes.get(..length).filter(|_| length >= HEADER_BYTES);
        let (covered, checksum) = whole.and_then(<[u8]>::split_last_chunk).ok_or(EntryError::DamagedHeader)?;
        if crc_fast::crc32_iscsi(covered) != u32::from_le_bytes(*checksum) {
            return Err(EntryError::DamagedHeader);
        }

        let log = LogKind::from_number(log.into()).ok_or(EntryError::DamagedHeader)?;
        let (flags, epoch) = (fields.get_u16_le(), fields.get_u16_le());
        let segment = SegmentId { partition: PartitionId(fields.get_u64_le()), log, number: fields.get_u64_le() };
        let entry = EntryId(fields.get_u64_le());
        let mut optional = &covered[HEADER_BYTES - size_of::<u32>()..];
        let grace_from = (flags & HAS_GRACE != 0).then(|| optional.try_get_i64_le().ok()).flatten();
        let transactions =
            (flags & HAS_TRANSACTIONS != 0).then(|| parse_transactions(optional).ok_or(EntryError::DamagedHeader));
        let contents = Contents {
            first_offset: Offset(fields.get_u64_le()),
            next_offset: Offset(fields.get_u64_le()),
            latest_timestamp: Timestamp(fields.get_i64_le()),
            appended_at: Timestamp(fields.get_i64_le()),
            producer: {
                let (id, sequence) = (ProducerId(fields.get_u64_le()), Sequence(fields.get_u32_le()));
                Some((ProducerStamp { id, epoch, sequence }, fields.get_u32_le())).filter(|_| flags & HAS_PRODUCER != 0)
            },
            has_ids: flags & HAS_IDS != 0,
            is_urgent: flags & IS_URGENT != 0,
            is_timed: flags & IS_TIMED != 0,
            is_private: flags & IS_PRIVATE != 0,
            grace_from: grace_from.map(Timestamp),
            transactions: transactions.transpose()?,
        };
        let bytes_before = fields.get_u64_le();
        let (payload_bytes, payload_checksum) = (fields.get_u32_le(), fields.get_u32_le());
        Ok(Self {
            segment,
            entry,
            bytes_before,
            contents,
            payload_bytes,
            payload_checksum,
            encoded: bytes.slice(..length),
        })
    }

    /// The stored form.
    pub fn encoded(&self) -> &Bytes {
        &self.encoded
    }

    /// The size of the payload that belongs to it.
    pub fn payload_bytes(&self) -> usize {
        self.payload_bytes as usize
    }

    /// The whole entry, if `payload` is the one that this header was written for.
    pub fn with_payload(self, payload: Bytes) -> Result<Entry, EntryError> {
        if payload.len() == self.payload_bytes() && crc_fast::crc32_iscsi(&payload) == self.payload_checksum {
            Ok(Entry { header: self, payload })
        } else {
            Err(EntryError::DamagedPayload { segment: self.segment, entry: self.entry })
        }
    }
}

fn parse_transactions(bytes: &[u8]) -> Option<TransactionFields> {
    let mut fields = bytes.get(..TRANSACTIONS_BYTES)?;
    Some(TransactionFields {
        role: *Role::ALL.get(usize::from(fields.get_u8()))?,
        number: fields.get_u64_le(),
        markers_before: fields.get_u64_le(),
        aborted_before: fields.get_u64_le(),
    })
}

/// A verified entry. Cheap to clone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its place and what it holds.
    pub header: EntryHeader,
    /// A batch, a checkpoint, or nothing where an entry only advances a producer's sequence.
    pub payload: Bytes,
}

impl Entry {
    /// Makes an entry for one place in one segment.
    pub fn new(segment: SegmentId, entry: EntryId, bytes_before: u64, contents: Contents, payload: Bytes) -> Self {
        let payload_bytes = u32::try_from(payload.len()).expect("payloads are bounded by the request limit");
        let payload_checksum = crc_fast::crc32_iscsi(&payload);
        let nobody = ProducerStamp { id: ProducerId(0), epoch: 0, sequence: Sequence(0) };
        let (stamp, sequence_count) = contents.producer.unwrap_or((nobody, 0));

        let length = HEADER_BYTES
            + contents.grace_from.map_or(0, |_| size_of::<i64>())
            + contents.transactions.map_or(0, |_| TRANSACTIONS_BYTES);
        let mut encoded = Vec::with_capacity(length);
        encoded.put_u8(VERSION);
        encoded.put_u8(segment.log as u8);
        encoded.put_u16_le(length as u16);
        let flags = [
            (contents.has_ids, HAS_IDS),
            (contents.producer.is_some(), HAS_PRODUCER),
            (contents.is_urgent, IS_URGENT),
            (contents.is_timed, IS_TIMED),
            (contents.is_private, IS_PRIVATE),
            (contents.grace_from.is_some(), HAS_GRACE),
            (contents.transactions.is_some(), HAS_TRANSACTIONS),
        ];
        encoded.put_u16_le(flags.into_iter().map(|(is_set, flag)| u16::from(is_set) * flag).sum());
        encoded.put_u16_le(stamp.epoch);
        for field in [segment.partition.0, segment.number, entry.0, contents.first_offset.0, contents.next_offset.0] {
            encoded.put_u64_le(field);
        }
        encoded.put_i64_le(contents.latest_timestamp.0);
        encoded.put_i64_le(contents.appended_at.0);
        encoded.put_u64_le(stamp.id.0);
        encoded.put_u32_le(stamp.sequence.0);
        encoded.put_u32_le(sequence_count);
        encoded.put_u64_le(bytes_before);
        encoded.put_u32_le(payload_bytes);
        encoded.put_u32_le(payload_checksum);
        contents.grace_from.into_iter().for_each(|time| encoded.put_i64_le(time.0));
        if let Some(TransactionFields { role, number, markers_before, aborted_before }) = contents.transactions {
            encoded.put_u8(role as u8);
            [number, markers_before, aborted_before].into_iter().for_each(|field| encoded.put_u64_le(field));
        }
        encoded.put_u32_le(crc_fast::crc32_iscsi(&encoded));

        let header = EntryHeader {
            segment,
            entry,
            bytes_before,
            contents,
            payload_bytes,
            payload_checksum,
            encoded: encoded.into(),
        };
        Self { header, payload }
    }

    /// The size of header and payload together.
    pub fn size_bytes(&self) -> usize {
        self.header.encoded.len() + self.payload.len()
    }
}

impl From<Entry> for wire::Entry {
    fn from(entry: Entry) -> Self {
        Self { header: entry.header.encoded, payload: entry.payload }
    }
}

impl TryFrom<wire::Entry> for Entry {
    type Error = EntryError;

    fn try_from(wire: wire::Entry) -> Result<Self, EntryError> {
        EntryHeader::parse(&wire.header)?.with_payload(wire.payload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Entry {
        let stamp = ProducerStamp { id: ProducerId(77), epoch: 2, sequence: Sequence(40) };
        let contents = Contents {
            first_offset: Offset(100),
            next_offset: Offset(103),
            latest_timestamp: Timestamp(1_700_000_000_123),
            appended_at: Timestamp(1_700_000_000_456),
            producer: Some((stamp, 4)),
            has_ids: true,
            ..Contents::default()
        };
        let segment = SegmentId { partition: PartitionId(5), log: LogKind::Messages, number: 6 };
        Entry::new(segment, EntryId(7), 9000, contents, Bytes::from_static(b"payload"))
    }

    fn parse(stored: &[u8]) -> Result<Entry, EntryError> {
        let stored = Bytes::copy_from_slice(stored);
        let header = EntryHeader::parse(&stored)?;
        let payload = stored.slice(header.encoded.len()..);
        header.with_payload(payload)
    }

    const VERSION_1: &[u8] = include_bytes!("../fixtures/entry-v1.bin");

    #[test]
    fn version_1_keeps_opening_and_is_what_we_write() {
        let entry = sample();
        assert_eq!([&entry.header.encoded[..], &entry.payload[..]].concat(), VERSION_1);
        assert_eq!(parse(VERSION_1), Ok(entry));
    }

    #[test]
    fn the_start_of_a_grace_period_keeps_opening_and_is_what_we_write() {
        let (stored, Entry { header, payload }) = (include_bytes!("../fixtures/entry-grace-v2.bin"), sample());
        let contents = Contents { grace_from: Some(Timestamp(1_700_000_000_789)), ..header.contents };
        let entry = Entry::new(header.segment, header.entry, header.bytes_before, contents, payload);
        assert_eq!([&entry.header.encoded[..], &entry.payload[..]].concat(), stored);
        assert_eq!(parse(stored), Ok(entry));
    }

    #[test]
    fn the_fields_of_transactions_keep_opening_and_are_what_we_write() {
        let (stored, Entry { header, payload }) = (include_bytes!("../fixtures/entry-transaction-v2.bin"), sample());
        let fields = TransactionFields { role: Role::Aborted, number: 11, markers_before: 12, aborted_before: 13 };
        let contents = Contents { transactions: Some(fields), ..header.contents };
        let entry = Entry::new(header.segment, header.entry, header.bytes_before, contents, payload);
        assert_eq!([&entry.header.encoded[..], &entry.payload[..]].concat(), stored);
        assert_eq!(parse(stored), Ok(entry));
    }

    #[test]
    fn a_mirrors_gap_keeps_opening() {
        let Entry { header, .. } = sample();
        let transactions =
            Some(TransactionFields { role: Role::Gap, number: 0, markers_before: 12, aborted_before: 0 });
        let contents =
            Contents { first_offset: Offset(40), next_offset: Offset(1_040), transactions, ..Contents::default() };
        let entry = Entry::new(header.segment, header.entry, header.bytes_before, contents, Bytes::new());
        assert_eq!(parse(include_bytes!("../fixtures/entry-gap-v2.bin")), Ok(entry));
    }

    #[test]
    fn every_flipped_bit_is_noticed() {
        for bit in 0..VERSION_1.len() * 8 {
            let mut stored = VERSION_1.to_vec();
            stored[bit / 8] ^= 1 << (bit % 8);
            assert!(parse(&stored).is_err(), "bit {bit}");
        }
    }

    #[test]
    fn an_unknown_version_is_refused_by_name() {
        assert_eq!(parse(&[&[9], &VERSION_1[1..]].concat()), Err(EntryError::UnknownVersion(9)));
    }
}
