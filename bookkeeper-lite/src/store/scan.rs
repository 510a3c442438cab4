//! Reads an extent from end to end, and tells a torn write from damage.
//!
//! A place is *known flushed* if the manifest says so, or if a sound flush header lies after it.
//!
//! | found | known flushed | verdict |
//! |---|---|---|
//! | anything bad | no | a torn write: nobody was told of it, and the whole flush is dropped |
//! | a bad payload under a sound header | yes | that entry is damaged |
//! | a bad header or fence | yes | records are lost, up to the next sound flush |
//! | the file is short or missing | | records are lost |
//! | a sound header of an unknown version | | refused |

use std::io;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use tidelog_env::disk::{Access, AlignedBuf, Disk, File};
use tidelog_proto::entry::EntryHeader;
use tidelog_proto::{EntryId, Epoch, PartitionId, SegmentId};

use super::StoreError;
use super::files::{self, ExtentId};
use super::flush::{BLOCK, ENTRY_KIND, FENCE_BYTES, FENCE_KIND, FlushHeader, RECORD_HEADER_BYTES};
use super::index::Index;

const WINDOW_BYTES: u64 = 1 << 20;

/// What is known of an extent before it is read.
#[derive(Clone, Copy)]
pub(super) struct Expected {
    /// How much of the file must exist. Nothing past it is read.
    pub size_bytes: u64,
    /// All before this position was flushed.
    pub flushed: u64,
    /// The only generation that counts from `flushed` on, where known.
    pub generation: Option<u64>,
}

impl Expected {
    pub(super) fn closed_at(end: u64) -> Self {
        Self { size_bytes: end, flushed: end, generation: None }
    }
}

/// What an extent holds.
#[derive(Default)]
pub(super) struct Scan {
    pub index: Index,
    pub fences: Vec<(PartitionId, Epoch)>,
    /// The entries of the index whose payloads are bad.
    pub damaged: Vec<(SegmentId, EntryId)>,
    /// Where the last flush that is kept ends.
    pub end: u64,
    /// Whether flushed records are gone, and nothing tells what they were.
    pub lost_records: bool,
}

/// The records of one flush, as far as they can be read.
struct Flush {
    header: FlushHeader,
    entries: Vec<(u64, EntryHeader, bool)>,
    fences: Vec<(PartitionId, Epoch)>,
    has_all_records: bool,
}

impl Flush {
    fn is_sound(&self) -> bool {
        self.has_all_records && self.entries.iter().all(|(_, _, sound)| *sound)
    }
}

impl Scan {
    fn keep(&mut self, flush: Flush) {
        self.lost_records |= !flush.has_all_records;
        self.end = flush.header.end();
        self.fences.extend(flush.fences);
        for (position, header, sound) in flush.entries {
            let place = (header.segment, header.entry);
            self.damaged.retain(|earlier| *earlier != place);
            self.damaged.extend((!sound).then_some(place));
            self.index.insert(position, &header);
        }
    }
}

pub(super) fn scan(disk: &dyn Disk, dir: &Path, extent: ExtentId, expected: Expected) -> Result<Scan, StoreError> {
    let Some(file) = files::if_present(disk.open(&extent.path(dir), Access::Direct))? else {
        return Ok(Scan { lost_records: true, ..Scan::default() });
    };
    let limit = file.size_bytes()?.min(expected.size_bytes) / BLOCK * BLOCK;
    let mut window = Window { file, limit, start: 0, bytes: Bytes::new() };
    let mut scan = Scan { lost_records: limit < expected.size_bytes, ..Scan::default() };
    let counts = |header: &FlushHeader| {
        header.position < expected.flushed || expected.generation.is_none_or(|current| current == header.generation)
    };

    let (mut position, mut last) = (0, None);
    while let Some(block) = window.get(position, BLOCK)? {
        let Some(header) = FlushHeader::parse(extent, position, &block)?.filter(counts) else {
            position += BLOCK;
            continue;
        };
        if let Some(earlier) = last.replace(read_flush(&mut window, header)?) {
            scan.keep(earlier);
        }
        scan.lost_records |= scan.end != position;
        position = header.end();
    }
    if let Some(last) = last.filter(|last| last.is_sound() || last.header.position < expected.flushed) {
        scan.keep(last);
    }
    scan.lost_records |= scan.end < expected.flushed;
    Ok(scan)
}

fn read_flush(window: &mut Window, header: FlushHeader) -> io::Result<Flush> {
    let mut flush = Flush { header, entries: Vec::new(), fences: Vec::new(), has_all_records: false };
    let mut position = header.first_record();
    while position < header.first_record() + header.record_bytes {
        let Some((kind, mut head)) = read_head(window, &header, position)? else { return Ok(flush) };
        let start = position + RECORD_HEADER_BYTES;
        position = start + head.len() as u64;
        if kind == FENCE_KIND {
            flush.fences.push((PartitionId(head.get_u64_le()), Epoch(head.get_u64_le())));
            continue;
        }
        // A copy, so that the header does not keep the whole window alive.
        let Ok(entry) = EntryHeader::parse(&Bytes::copy_from_slice(&head)) else { return Ok(flush) };
        let payload = window.get(position, entry.payload_bytes() as u64)?;
        position += entry.payload_bytes() as u64;
        let sound = payload.is_some_and(|payload| entry.clone().with_payload(payload).is_ok());
        flush.entries.push((start, entry, sound));
    }
    flush.has_all_records = true;
    Ok(flush)
}

/// The kind and the head of the record at `position`, if they are sound.
fn read_head(window: &mut Window, flush: &FlushHeader, position: u64) -> io::Result<Option<(u8, Bytes)>> {
    let Some(mut start) = window.get(position, RECORD_HEADER_BYTES + 4)? else { return Ok(None) };
    let (kind, checksum) = (start.get_u8(), start.get_u32_le());
    let head_bytes = match kind {
        ENTRY_KIND => u16::from_le_bytes([start[2], start[3]]).into(),
        FENCE_KIND => FENCE_BYTES,
        _ => return Ok(None),
    };
    let head = window.get(position + RECORD_HEADER_BYTES, head_bytes)?;
    Ok(head.filter(|head| flush.record_checksum(position, kind, head) == checksum).map(|head| (kind, head)))
}

/// Turns small reads that move forward into large aligned ones.
struct Window {
    file: Arc<dyn File>,
    limit: u64,
    start: u64,
    bytes: Bytes,
}

impl Window {
    /// `None` past the limit.
    fn get(&mut self, position: u64, length: u64) -> io::Result<Option<Bytes>> {
        let end = position + length;
        if end > self.limit {
            return Ok(None);
        }
        if position < self.start || end > self.start + self.bytes.len() as u64 {
            self.start = position / BLOCK * BLOCK;
            self.bytes = read_blocks(&*self.file, self.start, end.max(self.start + WINDOW_BYTES).min(self.limit))?;
        }
        Ok(Some(self.bytes.slice((position - self.start) as usize..(end - self.start) as usize)))
    }
}

/// The blocks from the one at `start` up to `end`.
pub(super) fn read_blocks(file: &dyn File, start: u64, end: u64) -> io::Result<Bytes> {
    let mut buffer = AlignedBuf::to_overwrite((end - start) as usize);
    file.read_at(&mut buffer, start)?;
    Ok(Bytes::from_owner(buffer))
}
