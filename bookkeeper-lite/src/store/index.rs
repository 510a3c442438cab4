//! An extent's index: where each entry is, with its header. It is in memory while the extent is written, and a file
//! afterwards. The file holds nothing that a scan of the extent cannot find again.
//!
//! ```text
//! header   0  format version    u8   1
//!          1  magic             "tli"
//!          4  rows              u32
//!          8  slot length       u32
//!         12  end of the extent u32
//!         16  checksum          u32  of the extent's salt and the fields above
//! row      0  partition u64, log kind u8, segment number u64
//!         17  first entry u64, entries u32, their size u32
//!         33  next offset u64 and latest timestamp i64 of the last entry
//!             after the last row, a checksum (u32) of the salt and all rows
//! slot     0  position          u32  of the entry's header in the extent
//!          4  the entry's header, and zeros up to the checksum
//!             checksum          u32  of the salt and the slot
//! ```
//!
//! A row is a run of consecutive entries, and slots follow in the order of the rows. A restart reads the rows alone.
//! Slots have one length and their own checksums, so a read fetches just those that it needs, through the page cache.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::Path;

use bytes::{Buf, BufMut, Bytes};
use tidelog_env::disk::{self, Access, Disk, File};
use tidelog_proto::entry::EntryHeader;
use tidelog_proto::{EntryId, LogKind, Offset, PartitionId, SegmentId, Timestamp};

use super::StoreError;
use super::files::{self, ExtentId};
use super::runs::Run;

const VERSION: u8 = 1;
const MAGIC: &[u8] = b"tli";
const HEADER_BYTES: usize = 20;
const ROW_BYTES: usize = 49;
const SLOT_OVERHEAD_BYTES: usize = 8;

/// An extent of tiny entries is closed early, at about 100,000 of them, since its index is in memory until then.
const MAX_SLOTS_BYTES: u64 = 10 << 20;

/// The space that so many entries take in an index file.
pub(super) fn slots_bytes(entries: usize, longest_header_bytes: usize) -> u64 {
    (entries * (SLOT_OVERHEAD_BYTES + longest_header_bytes)) as u64
}

/// An entry's header, and its position in an extent.
#[derive(Clone)]
pub(super) struct Slot {
    pub position: u64,
    pub header: EntryHeader,
}

/// The index of the extent that is being written. Of two copies of an entry, it has the later.
#[derive(Clone, Default)]
pub(super) struct Index {
    slots: BTreeMap<(SegmentId, EntryId), (u32, Bytes)>,
    longest_header_bytes: usize,
}

/// How to find the slots in an index file.
#[derive(Clone, Copy, Default)]
pub(super) struct Layout {
    first_slot: u64,
    slot_bytes: usize,
    pub size_bytes: u64,
}

/// An index file without its slots.
pub(super) struct Summary {
    pub runs: Vec<(SegmentId, Run)>,
    pub layout: Layout,
    pub extent_end: u64,
}

impl Index {
    pub(super) fn insert(&mut self, position: u64, header: &EntryHeader) {
        self.longest_header_bytes = self.longest_header_bytes.max(header.encoded().len());
        // A copy, so that the header does not keep the whole request alive.
        let encoded = Bytes::copy_from_slice(header.encoded());
        self.slots.insert((header.segment, header.entry), (position as u32, encoded));
    }

    pub(super) fn has_room_for(&self, entries: usize, longest_header_bytes: usize) -> bool {
        slots_bytes(self.slots.len() + entries, self.longest_header_bytes.max(longest_header_bytes)) <= MAX_SLOTS_BYTES
    }

    /// About how large its file will be.
    pub(super) fn size_bytes(&self) -> u64 {
        slots_bytes(self.slots.len(), self.longest_header_bytes)
    }

    pub(super) fn slots(&self, segment: SegmentId, entries: Range<EntryId>) -> Vec<Slot> {
        self.slots.range((segment, entries.start)..(segment, entries.end)).map(|(_, slot)| decode(slot)).collect()
    }

    pub(super) fn all_slots(&self) -> impl Iterator<Item = Slot> {
        self.slots.values().map(decode)
    }

    /// Durably writes the index file.
    pub(super) fn save(&self, disk: &dyn Disk, dir: &Path, extent: ExtentId, extent_end: u64) -> io::Result<Summary> {
        let (salt, runs) = (extent.salt.to_le_bytes(), self.runs(extent));
        let slot_bytes = SLOT_OVERHEAD_BYTES + self.longest_header_bytes;
        let mut bytes = Vec::with_capacity(HEADER_BYTES + runs.len() * ROW_BYTES + 4 + self.slots.len() * slot_bytes);
        bytes.put_u8(VERSION);
        bytes.put_slice(MAGIC);
        [runs.len() as u32, slot_bytes as u32, extent_end as u32].into_iter().for_each(|field| bytes.put_u32_le(field));
        files::append_checksum(&salt, &mut bytes, 0);
        for (segment, run) in &runs {
            put_segment(&mut bytes, *segment);
            bytes.put_u64_le(run.first.0);
            bytes.put_u32_le(run.count() as u32);
            bytes.put_u32_le(run.size_bytes);
            bytes.put_u64_le(run.next_offset.0);
            bytes.put_i64_le(run.latest_timestamp.0);
        }
        files::append_checksum(&salt, &mut bytes, HEADER_BYTES);
        let first_slot = bytes.len() as u64;
        for (position, header) in self.slots.values() {
            let start = bytes.len();
            bytes.put_u32_le(*position);
            bytes.put_slice(header);
            bytes.put_bytes(0, self.longest_header_bytes - header.len());
            files::append_checksum(&salt, &mut bytes, start);
        }
        disk::replace_file(disk, dir, &extent.index_name(), &bytes)?;
        Ok(Summary { runs, layout: Layout { first_slot, slot_bytes, size_bytes: bytes.len() as u64 }, extent_end })
    }

    fn runs(&self, extent: ExtentId) -> Vec<(SegmentId, Run)> {
        let mut runs: Vec<(SegmentId, Run)> = Vec::new();
        for (number, Slot { header, .. }) in (0..).zip(self.all_slots()) {
            let run = Run { first_slot: Some(number), ..Run::of(&header, extent.number) };
            if !runs.last_mut().is_some_and(|(segment, last)| *segment == header.segment && last.absorb(&run)) {
                runs.push((header.segment, run));
            }
        }
        runs
    }
}

fn decode((position, header): &(u32, Bytes)) -> Slot {
    Slot { position: u64::from(*position), header: EntryHeader::parse(header).expect("it was verified on its way in") }
}

pub(super) fn put_segment(bytes: &mut Vec<u8>, segment: SegmentId) {
    bytes.put_u64_le(segment.partition.0);
    bytes.put_u8(segment.log as u8);
    bytes.put_u64_le(segment.number);
}

pub(super) fn get_segment(fields: &mut &[u8]) -> Option<SegmentId> {
    let partition = PartitionId(fields.try_get_u64_le().ok()?);
    let log = LogKind::from_number(fields.try_get_u8().ok()?.into())?;
    Some(SegmentId { partition, log, number: fields.try_get_u64_le().ok()? })
}

/// Reads an index file's rows. `None` if it is missing or they are damaged.
pub(super) fn load(disk: &dyn Disk, dir: &Path, extent: ExtentId) -> Result<Option<Summary>, StoreError> {
    let Some(file) = open(disk, dir, extent)? else { return Ok(None) };
    let salt = extent.salt.to_le_bytes();
    let Some(header) = read(&*file, 0, HEADER_BYTES)? else { return Ok(None) };
    let Some(mut fields) = files::verified(&salt, &header) else { return Ok(None) };
    StoreError::check_version(&extent.index_name(), fields.get_u8(), VERSION)?;
    fields.advance(MAGIC.len());
    let (rows, slot_bytes, extent_end) = (fields.get_u32_le() as usize, fields.get_u32_le(), fields.get_u32_le());
    if (slot_bytes as usize) < SLOT_OVERHEAD_BYTES {
        return Ok(None);
    }
    let Some(table) = read(&*file, HEADER_BYTES as u64, rows * ROW_BYTES + 4)? else { return Ok(None) };
    let first_slot = (HEADER_BYTES + table.len()) as u64;
    let layout = Layout { first_slot, slot_bytes: slot_bytes as usize, size_bytes: file.size_bytes()? };
    let runs = files::verified(&salt, &table).and_then(|table| parse_rows(table, extent));
    Ok(runs.map(|runs| Summary { runs, layout, extent_end: extent_end.into() }))
}

fn parse_rows(table: &[u8], extent: ExtentId) -> Option<Vec<(SegmentId, Run)>> {
    let mut slots = 0;
    let parse = |mut row: &[u8]| {
        let (segment, first, count) = (get_segment(&mut row)?, EntryId(row.get_u64_le()), row.get_u32_le());
        let run = Run {
            first,
            end: EntryId(first.0.checked_add(count.into())?),
            extent: extent.number,
            first_slot: Some(slots),
            size_bytes: row.get_u32_le(),
            next_offset: Offset(row.get_u64_le()),
            latest_timestamp: Timestamp(row.get_i64_le()),
            damaged: false,
        };
        slots = count.checked_add(slots)?;
        Some((segment, run))
    };
    table.chunks(ROW_BYTES).map(parse).collect()
}

/// Reads slots from an index file, by their numbers. `None` if it is missing or they are damaged.
pub(super) fn read_slots(
    disk: &dyn Disk,
    dir: &Path,
    extent: ExtentId,
    layout: Layout,
    slots: Range<u64>,
) -> io::Result<Option<Vec<Slot>>> {
    let Some(file) = open(disk, dir, extent)? else { return Ok(None) };
    let position = layout.first_slot + slots.start * layout.slot_bytes as u64;
    let Some(bytes) = read(&*file, position, (slots.end - slots.start) as usize * layout.slot_bytes)? else {
        return Ok(None);
    };
    let parse = |slot| {
        let mut fields = files::verified(&extent.salt.to_le_bytes(), slot)?;
        let position = fields.get_u32_le().into();
        Some(Slot { position, header: EntryHeader::parse(&bytes.slice_ref(fields)).ok()? })
    };
    Ok(bytes.chunks(layout.slot_bytes).map(parse).collect())
}

fn open(disk: &dyn Disk, dir: &Path, extent: ExtentId) -> io::Result<Option<std::sync::Arc<dyn File>>> {
    files::if_present(disk.open(&dir.join(extent.index_name()), Access::Buffered))
}

/// `None` if the file is too short.
fn read(file: &dyn File, position: u64, length: usize) -> io::Result<Option<Bytes>> {
    // The length may come from the file, so nothing is set aside for bytes that are not there.
    if position.saturating_add(length as u64) > file.size_bytes()? {
        return Ok(None);
    }
    let mut bytes = vec![0; length];
    match file.read_at(&mut bytes, position) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
        result => result.map(|()| Some(bytes.into())),
    }
}
