//! The first half of a read: from a position in a segment to the slots of the entries there. It reads indexes only.

use std::ops::Range;

use tidelog_env::disk::Disk;
use tidelog_proto::EntryId;
use tidelog_proto::entry::EntryHeader;

use super::Shared;
use super::files::ExtentId;
use super::index::{self, Slot};
use super::read::{Query, Start};

/// A read of tiny entries stops here, since each costs more memory than its size.
const MAX_ENTRIES: usize = 16_384;

/// A read stops after this many look-ups in indexes, so that it ends well within its caller's deadline.
const MAX_STEPS: usize = 256;

/// Slots are fetched in doubling steps, since their headers alone tell how many fit in the answer.
const FIRST_STEP: u64 = 32;
const LONGEST_STEP: u64 = 2048;

/// Why slots were not found.
pub(super) enum Miss {
    /// Entries that may be the ones asked for are lost.
    InDoubt,
    /// The index of this extent is damaged or unreadable, or the extent has just been reclaimed.
    Index(u64),
}

pub(super) struct Locator<'a> {
    pub shared: &'a Shared,
    pub disk: &'a dyn Disk,
    pub query: Query,
}

impl Locator<'_> {
    /// The slots of consecutive entries, within the query's limits.
    pub(super) fn locate(&self) -> Result<Vec<(ExtentId, Slot)>, Miss> {
        let mut next = self.first_entry()?;
        let (mut found, mut size_bytes, mut messages, mut step) = (Vec::new(), 0, 0, FIRST_STEP);
        for _ in 0..MAX_STEPS {
            let (extent, slots) = match self.slots(next..self.query.end.min(EntryId(next.0.saturating_add(step)))) {
                Ok(Some(slots)) => slots,
                Err(miss) if found.is_empty() => return Err(miss),
                Ok(None) | Err(_) => break,
            };
            next += slots.len() as u64;
            step = (step * 2).min(LONGEST_STEP);
            for slot in slots {
                size_bytes += self.query.answer_bytes(&slot.header);
                let is_full = size_bytes > self.query.max_bytes || messages >= self.query.max_messages;
                if !found.is_empty() && (is_full || found.len() == MAX_ENTRIES) {
                    return Ok(found);
                }
                let contents = &slot.header.contents;
                messages = messages.saturating_add(contents.next_offset.0.saturating_sub(contents.first_offset.0));
                found.push((extent, slot));
            }
        }
        Ok(found)
    }

    /// The entry at the query's start, or where the search for it has run out of entries.
    fn first_entry(&self) -> Result<EntryId, Miss> {
        let Query { segment, start, end, .. } = self.query;
        if let Start::Entry(entry) = start {
            return Ok(entry);
        }
        let mut next = {
            let state = self.shared.state.lock();
            let runs = state.runs(segment).all();
            let passed = runs.partition_point(|run| !start.is_reached_by(run.next_offset, run.latest_timestamp));
            runs[..passed].last().map_or(EntryId(0), |run| run.end)
        };
        // A run's bounds may be too high, so the entry is in the next run or in a later one.
        loop {
            let run = self.shared.state.lock().runs(segment).from(next).first().copied();
            let Some(run) = run.filter(|run| run.first < end) else { return Ok(next) };
            let entry = self.search(run.first.max(next)..run.end.min(end))?;
            let follows_gap = entry == run.first && entry > next;
            if follows_gap && !start.is_surely_in(&self.header(entry)?) {
                return Err(Miss::InDoubt);
            }
            if entry < run.end {
                return Ok(entry);
            }
            next = entry;
        }
    }

    /// The first of `entries` that reaches the query's start, or their end.
    fn search(&self, Range { start: mut low, end: mut high }: Range<EntryId>) -> Result<EntryId, Miss> {
        while low < high {
            let middle = EntryId(low.0.midpoint(high.0));
            let contents = self.header(middle)?.contents;
            if self.query.start.is_reached_by(contents.next_offset, contents.latest_timestamp) {
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        Ok(low)
    }

    fn header(&self, entry: EntryId) -> Result<EntryHeader, Miss> {
        let slot = self.slots(entry..entry + 1)?.and_then(|(_, mut slots)| slots.pop());
        slot.map(|slot| slot.header).ok_or(Miss::InDoubt)
    }

    /// The slots of as many of `entries` as share a run with the first. `None` if the copy ends before them.
    fn slots(&self, entries: Range<EntryId>) -> Result<Option<(ExtentId, Vec<Slot>)>, Miss> {
        let segment = self.query.segment;
        if entries.is_empty() {
            return Ok(None);
        }
        let state = self.shared.state.lock();
        let runs = state.runs(segment);
        let Some(run) = runs.holding(entries.start) else {
            let in_doubt = state.doubt.covers(segment) || !runs.from(entries.start).is_empty();
            return if in_doubt { Err(Miss::InDoubt) } else { Ok(None) };
        };
        let (entries, extent) = (entries.start..entries.end.min(run.end), &state.extents[&run.extent]);
        let id = extent.id;
        let Some((layout, first)) = extent.layout.zip(run.slot_of(entries.start)) else {
            return Ok(Some((id, state.index.slots(segment, entries))));
        };
        drop(state);

        let numbers = u64::from(first)..u64::from(first) + (entries.end - entries.start);
        let slots = index::read_slots(self.disk, &self.shared.config.dir, id, layout, numbers).unwrap_or_default();
        let is_expected = |(slot, entry): (&Slot, u64)| (slot.header.segment, slot.header.entry.0) == (segment, entry);
        let slots = slots.filter(|slots| slots.iter().zip(entries.start.0..).all(is_expected));
        slots.map(|slots| Some((id, slots))).ok_or(Miss::Index(id.number))
    }
}
