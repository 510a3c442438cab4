//! Reads flushed entries, and verifies each one.
//!
//! A read holds no lock and no file between its steps, so an extent may be recycled under it. What it then finds fails
//! verification, and since the entry's place has changed, the read starts again instead of reporting damage.

use std::io;
use std::path::Path;

use bytes::Bytes;
use tidelog_env::disk::{Access, AlignedBuf, Disk, File};
use tidelog_proto::entry::{Entry, EntryHeader};
use tidelog_proto::{EntryId, Offset, SegmentId, Timestamp};

use super::files::ExtentId;
use super::flush::BLOCK;
use super::index::Slot;
use super::locate::{Locator, Miss};
use super::scan::read_blocks;
use super::writer::Chore;
use super::{READ_MEMORY_BYTES, Store, Unanswered};

/// No answer is larger, unless it holds a single entry.
const MAX_ANSWER_BYTES: usize = 8 << 20;

/// What an entry's framing adds to an answer, at most.
const FRAMING_BYTES: usize = 16;

/// Reading this much of other segments is cheaper than another call.
const MAX_GAP_BYTES: u64 = 64 << 10;
const MAX_SPAN_BYTES: u64 = 2 << 20;

/// A read of scattered entries stops here, so that it ends well within its caller's deadline.
const MAX_SPANS: usize = 512;

const ATTEMPTS: usize = 4;

/// Where a read starts.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Start {
    Entry(EntryId),
    /// The first entry whose next offset is above this one.
    Offset(Offset),
    /// The first entry whose latest timestamp is this one or later.
    Timestamp(Timestamp),
}

impl Start {
    pub(super) fn is_reached_by(self, next_offset: Offset, latest_timestamp: Timestamp) -> bool {
        match self {
            Self::Entry(_) => true,
            Self::Offset(offset) => next_offset > offset,
            Self::Timestamp(time) => latest_timestamp >= time,
        }
    }

    /// Whether an entry that reaches the start is the first to do so, judging by its own header.
    pub(super) fn is_surely_in(self, header: &EntryHeader) -> bool {
        matches!(self, Self::Offset(offset) if header.contents.first_offset <= offset)
    }
}

/// What to read. The answer may stop short of the limits, and has at least one entry if there is any.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Query {
    pub segment: SegmentId,
    pub start: Start,
    pub end: EntryId,
    pub max_bytes: usize,
    pub max_messages: u64,
    pub headers_only: bool,
}

impl Query {
    /// Whole entries, by number.
    pub(crate) fn entries(segment: SegmentId, entries: std::ops::Range<EntryId>, max_bytes: usize) -> Self {
        let start = Start::Entry(entries.start);
        Self { segment, start, end: entries.end, max_bytes, max_messages: u64::MAX, headers_only: false }
    }

    pub(super) fn answer_bytes(&self, header: &EntryHeader) -> usize {
        FRAMING_BYTES + header.encoded().len() + if self.headers_only { 0 } else { header.payload_bytes() }
    }
}

/// Why a read has no answer. None of these says that an entry is absent.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ReadError {
    #[error("this bookie's copy of segment {0} is damaged there, or may be")]
    Damaged(SegmentId),
    #[error("a damaged index was not rebuilt: {0}")]
    NotReindexed(#[from] Unanswered),
}

/// Entries that one call reads.
struct Span {
    extent: ExtentId,
    start: u64,
    end: u64,
    slots: Vec<Slot>,
}

impl Span {
    fn size_bytes(&self) -> usize {
        (self.end - self.start).next_multiple_of(BLOCK) as usize
    }

    fn payload_bytes(&self) -> usize {
        self.slots.iter().map(|slot| slot.header.payload_bytes()).sum()
    }
}

impl Store {
    /// Consecutive entries, or none if this bookie's copy ends before the start. With `headers_only`, their payloads
    /// are empty.
    pub(crate) async fn read(&self, query: Query) -> Result<Vec<Entry>, ReadError> {
        let query = Query { max_bytes: query.max_bytes.min(MAX_ANSWER_BYTES), ..query };
        let _turn = self.shared.readers.acquire().await;
        let mut reindexed = None;
        for _ in 0..ATTEMPTS {
            let shared = self.shared.clone();
            let slots =
                match self.shared.env.on_disk(move |disk| Locator { shared: &shared, disk, query }.locate()).await {
                    Ok(slots) => slots,
                    Err(Miss::Index(extent)) if reindexed.replace(extent) != Some(extent) => {
                        self.chore(Chore::Reindex(extent)).await?;
                        continue;
                    }
                    Err(Miss::InDoubt | Miss::Index(_)) => break,
                };
            if query.headers_only || slots.is_empty() {
                return Ok(without_payloads(slots));
            }
            if let Some(entries) = self.read_payloads(query.segment, slots).await? {
                return Ok(entries);
            }
        }
        Err(ReadError::Damaged(query.segment))
    }

    /// As [`Store::read`] for each of many `headers_only` queries, with one visit to the disk for all that go well.
    pub(crate) async fn read_headers(&self, queries: Vec<Query>) -> Vec<Result<Vec<Entry>, ReadError>> {
        let shared = self.shared.clone();
        let locate_all = move |disk: &dyn Disk| {
            let mut room_bytes = MAX_ANSWER_BYTES;
            let locate = |query: Query| {
                let query = Query { max_bytes: query.max_bytes.min(room_bytes), ..query };
                let slots =
                    Locator { shared: &shared, disk, query }.locate().map_err(|_| Query { max_bytes: 1, ..query })?;
                room_bytes =
                    room_bytes.saturating_sub(slots.iter().map(|(_, slot)| query.answer_bytes(&slot.header)).sum());
                Ok(without_payloads(slots))
            };
            queries.into_iter().map(locate).collect::<Vec<_>>()
        };
        let mut results = Vec::new();
        for located in self.shared.env.on_disk(locate_all).await {
            results.push(match located {
                Ok(entries) => Ok(entries),
                Err(query) => self.read(query).await,
            });
        }
        results
    }

    /// The entries up to the first bad one. `None` if the first has moved.
    async fn read_payloads(
        &self,
        segment: SegmentId,
        slots: Vec<(ExtentId, Slot)>,
    ) -> Result<Option<Vec<Entry>>, ReadError> {
        let places: Vec<_> = slots.iter().map(|(extent, slot)| (slot.header.entry, extent.number)).collect();
        let size_bytes: u64 = slots.iter().map(|(_, slot)| end_of(slot) - slot.position).sum();
        let _memory = self.shared.read_memory.acquire_many((size_bytes as usize).min(READ_MEMORY_BYTES) as u32).await;
        let (entries, ended) = self.shared.on_disk(move |disk, dir| read_spans(disk, dir, coalesce(slots))).await;
        self.shared.metrics.read_bytes.inc_by(entries.iter().map(|entry| entry.size_bytes() as u64).sum());

        let mut state = self.shared.state.lock();
        // What failed once, for a passing reason or with the rest of a short file, is good after all.
        if state.suspects.contains(&segment)
            && let Some(runs) = state.copies.get_mut(&segment)
        {
            for same in places[..entries.len()].chunk_by(|a, b| a.1 == b.1) {
                runs.set_damaged(same[0].0..same[0].0 + same.len() as u64, same[0].1, false);
            }
        }
        let Err(error) = ended else { return Ok(Some(entries)) };
        let (entry, extent) = places[entries.len()];
        if state.mark_damaged(segment, entry, extent) {
            tracing::warn!(%error, %segment, %entry, extent, "an entry is damaged");
            self.shared.metrics.damaged_entries.inc();
            self.shared.changed.notify_one();
        }
        match state.runs(segment).holding(entry) {
            _ if !entries.is_empty() => Ok(Some(entries)),
            Some(run) if run.extent == extent => Err(ReadError::Damaged(segment)),
            _ => Ok(None),
        }
    }
}

fn without_payloads(slots: Vec<(ExtentId, Slot)>) -> Vec<Entry> {
    slots.into_iter().map(|(_, slot)| Entry { header: slot.header, payload: Bytes::new() }).collect()
}

fn end_of(slot: &Slot) -> u64 {
    slot.position + (slot.header.encoded().len() + slot.header.payload_bytes()) as u64
}

fn coalesce(slots: Vec<(ExtentId, Slot)>) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    for (extent, slot) in slots {
        let (start, end) = (slot.position, end_of(&slot));
        let is_near = |span: &&mut Span| {
            span.extent == extent
                && (span.end..span.end + MAX_GAP_BYTES).contains(&start)
                && end - span.start <= MAX_SPAN_BYTES
        };
        if let Some(span) = spans.last_mut().filter(is_near) {
            span.end = end;
            span.slots.push(slot);
        } else if spans.len() < MAX_SPANS {
            spans.push(Span { extent, start: start / BLOCK * BLOCK, end, slots: vec![slot] });
        } else {
            break;
        }
    }
    spans
}

/// The entries that were read, and the failure of the next one, if any.
fn read_spans(disk: &dyn Disk, dir: &Path, spans: Vec<Span>) -> (Vec<Entry>, io::Result<()>) {
    let mut entries = Vec::new();
    let ended = spans.chunk_by(|a, b| a.extent == b.extent).try_for_each(|mut spans| {
        let file = disk.open(&spans[0].extent.path(dir), Access::Direct)?;
        while !spans.is_empty() {
            let ends = spans.iter().scan(0, |end, span| Some(*end + span.size_bytes() as u64).inspect(|it| *end = *it));
            let together;
            (together, spans) = spans.split_at(ends.take_while(|end| *end <= MAX_SPAN_BYTES).count().max(1));
            read_together(&*file, together, &mut entries)?;
        }
        Ok(())
    });
    (entries, ended)
}

/// Reads into one buffer, since a large one is reused, and lies on pages that the disk fills faster.
fn read_together(file: &dyn File, spans: &[Span], entries: &mut Vec<Entry>) -> io::Result<()> {
    let (mut buffer, mut filled) = (AlignedBuf::to_overwrite(spans.iter().map(Span::size_bytes).sum()), 0);
    let read = spans.iter().try_for_each(|span| {
        filled += span.size_bytes();
        file.read_at(&mut buffer[filled - span.size_bytes()..filled], span.start)
    });
    if read.is_err() {
        // One by one, so that a bad sector or a cut is blamed on the entry that it hits.
        return spans.iter().flat_map(|span| &span.slots).try_for_each(|slot| {
            let start = slot.position / BLOCK * BLOCK;
            extract(&read_blocks(file, start, end_of(slot))?, start, slot, false).map(|entry| entries.push(entry))
        });
    }
    // Sharing the buffer saves a copy, but keeps all of it alive.
    let is_shared = spans.iter().map(Span::payload_bytes).sum::<usize>() >= filled / 4 * 3;
    let mut rest = Bytes::from_owner(buffer);
    spans.iter().try_for_each(|span| {
        let bytes = rest.split_to(span.size_bytes());
        span.slots.iter().try_for_each(|slot| extract(&bytes, span.start, slot, is_shared).map(|it| entries.push(it)))
    })
}

/// Takes an entry out of `bytes`, which were read from `start`.
fn extract(bytes: &Bytes, start: u64, slot: &Slot, is_shared: bool) -> io::Result<Entry> {
    let end = (end_of(slot) - start) as usize;
    let payload = bytes.slice(end - slot.header.payload_bytes()..end);
    let payload = if is_shared { payload } else { Bytes::copy_from_slice(&payload) };
    slot.header.clone().with_payload(payload).map_err(io::Error::other)
}
