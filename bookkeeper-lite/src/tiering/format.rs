//! A tiered segment's object.
//!
//! ```text
//! | "TIDELOGS" | version | block | block | ... | checkpoint | version | index | length | checksum |
//!                                                           ^ index_at
//! ```
//!
//! A block is whole entries, each a header and a payload with their own checksums. The checkpoint is one entry of the
//! state log, or nothing. The index is an `ObjectIndex` message, `length` is its size, and the checksum is the CRC-32C
//! of all from `index_at` up to itself. The numbers are 32 bits, little-endian.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use tidelog_metadata::{Object, ObjectName, Seal};
use tidelog_proto::entry::{Entry, EntryError, EntryHeader};
use tidelog_proto::wire::metadata::v1 as pb;
use tidelog_proto::{ClaimId, Offset, Timestamp};

const MAGIC: &[u8; 8] = b"TIDELOGS";
const VERSION: u32 = 1;

pub(super) const HEADER_BYTES: u64 = 12;
pub(super) const FOOTER_BYTES: u64 = 8;

/// A block ends before the entry that would take it past this. Large enough that a request's latency is a small part
/// of its time, and small enough that a read of one message does not cost much more.
pub(super) const BLOCK_BYTES: u64 = 3 << 20;

pub(super) fn header() -> Vec<u8> {
    [MAGIC.as_slice(), &VERSION.to_le_bytes()].concat()
}

/// The size of all from `index_at` on, as told by the footer.
pub(super) fn index_bytes(mut footer: &[u8]) -> Option<u64> {
    Some(size_of::<u32>() as u64 + u64::from(footer.try_get_u32_le().ok()?) + FOOTER_BYTES)
}

/// Why an index cannot be used.
#[derive(Debug, thiserror::Error)]
pub(super) enum Unreadable {
    #[error("it has format version {0}, and this release reads version {VERSION}")]
    Version(u32),
    #[error("{0}")]
    Damaged(&'static str),
}

/// What an object holds, and where.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Index(pub pb::ObjectIndex);

/// One block of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Block {
    /// Its place in the object.
    pub bytes: Range<u64>,
    /// From the end of the block before it to the end of its last entry.
    pub offsets: Range<Offset>,
    pub latest_timestamp: Timestamp,
    /// How many messages it has outside private entries, if the index says.
    pub messages: Option<u64>,
}

impl Block {
    pub(super) fn size_bytes(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }
}

impl Index {
    /// All from `index_at` on.
    pub(super) fn encode(&self) -> Bytes {
        let mut bytes = VERSION.to_le_bytes().to_vec();
        bytes.extend(self.0.encode_to_vec());
        bytes.put_u32_le(self.0.encoded_len() as u32);
        bytes.put_u32_le(crc_fast::crc32_iscsi(&bytes));
        bytes.into()
    }

    /// Reads all from `index_at` on, and makes sure that it is the index of the object called `name`.
    pub(super) fn decode(bytes: &[u8], name: ObjectName) -> Result<Self, Unreadable> {
        let checked =
            bytes.split_last_chunk().filter(|(all, sum)| crc_fast::crc32_iscsi(all) == u32::from_le_bytes(**sum));
        let fields = checked.and_then(|(all, _)| all.split_last_chunk::<4>()?.0.split_first_chunk());
        let (version, message) = fields.ok_or(Unreadable::Damaged("its index is cut short or fails its checksum"))?;
        match u32::from_le_bytes(*version) {
            VERSION => {}
            other => return Err(Unreadable::Version(other)),
        }
        let index = pb::ObjectIndex::decode(message).map_err(|_| Unreadable::Damaged("its index is malformed"))?;
        if (index.partition, index.segment, index.claim)
            != (name.segment.partition.0, name.segment.number, name.claim.0)
        {
            return Err(Unreadable::Damaged("it holds another segment than its name says"));
        }
        Ok(Self(index))
    }

    pub(super) fn seal(&self) -> Seal {
        self.0.seal.unwrap_or_default().try_into().expect("a seal has only numbers")
    }

    /// The catalog's record of the object, if that is in the bucket.
    pub(super) fn object(&self) -> Object {
        let index_at = self.checkpoint().end;
        Object {
            claim: ClaimId(self.0.claim),
            size_bytes: index_at.saturating_add(self.encode().len() as u64),
            index_at,
            level: self.0.level,
            oldest_tombstone: self.0.oldest_tombstone.map(Timestamp),
            manifest: None,
            carrier: None,
        }
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Block> + '_ {
        self.0.blocks.iter().scan((HEADER_BYTES, self.seal().first_offset), |reached, block| {
            let end = (reached.0.saturating_add(block.size_bytes), Offset(block.next_offset));
            let (position, offset) = std::mem::replace(reached, end);
            Some(Block {
                bytes: position..end.0,
                offsets: offset..end.1,
                latest_timestamp: Timestamp(block.latest_timestamp),
                messages: block.messages,
            })
        })
    }

    /// Where the checkpoint is. Empty if there is none.
    pub(super) fn checkpoint(&self) -> Range<u64> {
        let start = self.blocks().last().map_or(HEADER_BYTES, |block| block.bytes.end);
        start..start.saturating_add(self.0.checkpoint_bytes)
    }
}

/// An entry whose header has been verified, and whose payload has not.
pub(super) struct Unverified(pub EntryHeader, Bytes);

impl Unverified {
    pub(super) fn verify(self) -> Result<Entry, EntryError> {
        self.0.with_payload(self.1)
    }

    /// The same, in memory of its own.
    pub(super) fn detached(self) -> Result<Self, EntryError> {
        Ok(Self(EntryHeader::parse(&Bytes::copy_from_slice(self.0.encoded()))?, Bytes::copy_from_slice(&self.1)))
    }
}

/// The entries of a block. After an error there are no more.
pub(super) fn entries(mut block: Bytes) -> impl Iterator<Item = Result<Unverified, EntryError>> {
    std::iter::from_fn(move || {
        let mut rest = Some(std::mem::take(&mut block)).filter(|rest| !rest.is_empty())?;
        Some(EntryHeader::parse(&rest).map(|header| {
            rest.advance(header.encoded().len());
            let payload = rest.split_to(header.payload_bytes().min(rest.len()));
            block = rest;
            Unverified(header, payload)
        }))
    })
}
