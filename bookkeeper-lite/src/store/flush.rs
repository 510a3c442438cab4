//! The format of an extent: a chain of flushes, each of which starts on a fresh block.
//!
//! ```text
//! flush    0  format version  u8   1
//!          1  magic           "tlf"
//!          4  length          u32  of this header and the records; zeros follow up to the next block
//!          8  generation      u64  random, and chosen at each start of the bookie
//!         16  serial          u32  tells a flush from an attempt at the same place that found the disk full
//!         20  checksum        u32  of the extent's salt, the flush's position and the fields above
//!         24  records
//!
//! record   0  kind            u8   1 for an entry, 2 for a fence
//!          1  checksum        u32  of the flush's checksum, the record's position, its kind and its head
//!          5  head            an entry's header, or a fence's partition (u64) and epoch (u64)
//!             payload         of an entry, whose header holds its checksum
//! ```
//!
//! Numbers are little-endian and checksums CRC-32C. A flush is written only once the one before it is on disk, so its
//! position is also how far the extent was flushed. A flush without records is the marker that says only that.

use std::io;

use bytes::{Buf, BufMut};
use tidelog_env::disk::{AlignedBuf, BLOCK_BYTES, File};
use tidelog_proto::entry::Entry;
use tidelog_proto::{Epoch, PartitionId};

use super::StoreError;
use super::files::{self, ExtentId};

const VERSION: u8 = 1;
const MAGIC: &[u8] = b"tlf";

pub(super) const FLUSH_HEADER_BYTES: u64 = 24;
pub(super) const RECORD_HEADER_BYTES: u64 = 5;
pub(super) const FENCE_BYTES: u64 = 16;
pub(super) const ENTRY_KIND: u8 = 1;
pub(super) const FENCE_KIND: u8 = 2;

pub(super) const BLOCK: u64 = BLOCK_BYTES as u64;

/// One item of the append stream.
#[expect(clippy::large_enum_variant, reason = "nearly all are entries, and a box would cost each an allocation")]
pub(super) enum Record {
    Entry(Entry),
    Fence(PartitionId, Epoch),
}

impl Record {
    pub(super) fn size_bytes(&self) -> u64 {
        RECORD_HEADER_BYTES
            + match self {
                Self::Entry(entry) => entry.size_bytes() as u64,
                Self::Fence(..) => FENCE_BYTES,
            }
    }
}

/// The space that a flush with this many bytes of records takes.
pub(super) fn padded_bytes(record_bytes: u64) -> u64 {
    (FLUSH_HEADER_BYTES + record_bytes).next_multiple_of(BLOCK)
}

/// A flush's header, and where it is.
#[derive(Clone, Copy)]
pub(super) struct FlushHeader {
    pub position: u64,
    pub record_bytes: u64,
    pub generation: u64,
    encoded: [u8; FLUSH_HEADER_BYTES as usize],
}

impl FlushHeader {
    pub(super) fn new(extent: ExtentId, position: u64, record_bytes: u64, generation: u64, serial: u32) -> Self {
        let mut bytes = vec![VERSION];
        bytes.put_slice(MAGIC);
        bytes.put_u32_le(u32::try_from(FLUSH_HEADER_BYTES + record_bytes).expect("a flush fits in an extent"));
        bytes.put_u64_le(generation);
        bytes.put_u32_le(serial);
        files::append_checksum(&seed(extent, position), &mut bytes, 0);
        Self { position, record_bytes, generation, encoded: bytes.try_into().expect("the fields add up") }
    }

    /// The header at the start of `block`, if one was written for this place.
    pub(super) fn parse(extent: ExtentId, position: u64, block: &[u8]) -> Result<Option<Self>, StoreError> {
        let Some(encoded) = block.first_chunk().filter(|header| &header[1..4] == MAGIC) else { return Ok(None) };
        let Some(mut fields) = files::verified(&seed(extent, position), encoded) else { return Ok(None) };
        StoreError::check_version(&extent.file_name(), fields.get_u8(), VERSION)?;
        fields.advance(MAGIC.len());
        let record_bytes = u64::from(fields.get_u32_le()).saturating_sub(FLUSH_HEADER_BYTES);
        Ok(Some(Self { position, record_bytes, generation: fields.get_u64_le(), encoded: *encoded }))
    }

    pub(super) fn first_record(&self) -> u64 {
        self.position + FLUSH_HEADER_BYTES
    }

    /// Where the next flush starts.
    pub(super) fn end(&self) -> u64 {
        self.position + padded_bytes(self.record_bytes)
    }

    pub(super) fn record_checksum(&self, position: u64, kind: u8, head: &[u8]) -> u32 {
        files::checksum(&[&self.encoded[20..], &position.to_le_bytes(), &[kind], head])
    }

    /// Writes the flush through `buffer`, in one call if it fits there.
    pub(super) fn write(&self, records: &[Record], file: &dyn File, buffer: &mut AlignedBuf) -> io::Result<()> {
        let mut output = Output { file, buffer, start: self.position, filled: 0 };
        output.put(&self.encoded)?;
        for record in records {
            match record {
                Record::Entry(entry) => {
                    self.put_head(&mut output, ENTRY_KIND, entry.header.encoded())?;
                    output.put(&entry.payload)?;
                }
                Record::Fence(partition, epoch) => {
                    let head = [partition.0.to_le_bytes(), epoch.0.to_le_bytes()];
                    self.put_head(&mut output, FENCE_KIND, head.as_flattened())?;
                }
            }
        }
        output.drain()
    }

    fn put_head(&self, output: &mut Output, kind: u8, head: &[u8]) -> io::Result<()> {
        let checksum = self.record_checksum(output.start + output.filled as u64, kind, head);
        output.put(&[kind])?;
        output.put(&checksum.to_le_bytes())?;
        output.put(head)
    }
}

fn seed(extent: ExtentId, position: u64) -> [u8; 16] {
    (u128::from(position) << 64 | u128::from(extent.salt)).to_le_bytes()
}

struct Output<'a> {
    file: &'a dyn File,
    buffer: &'a mut AlignedBuf,
    start: u64,
    filled: usize,
}

impl Output<'_> {
    fn put(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.filled == self.buffer.len() {
                self.drain()?;
            }
            let count = bytes.len().min(self.buffer.len() - self.filled);
            bytes.copy_to_slice(&mut self.buffer[self.filled..self.filled + count]);
            self.filled += count;
        }
        Ok(())
    }

    fn drain(&mut self) -> io::Result<()> {
        let padded = self.filled.next_multiple_of(BLOCK_BYTES);
        self.buffer[self.filled..padded].fill(0);
        self.file.write_at(&self.buffer[..padded], self.start)?;
        (self.start, self.filled) = (self.start + padded as u64, 0);
        Ok(())
    }
}
