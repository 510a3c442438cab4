//! Where a segment's entries are: a sorted list of runs that do not overlap.
//!
//! A segment has one writer, so all copies of an entry are equal and a later one simply takes the place of an earlier
//! one. Repair and the move out of a mostly dead extent both work that way. Only damage leaves a gap between runs.

use std::ops::Range;

use tidelog_proto::entry::EntryHeader;
use tidelog_proto::{EntryId, Offset, Timestamp};

/// Consecutive entries of one segment in one extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub first: EntryId,
    pub end: EntryId,
    pub extent: u64,
    /// The first entry's slot in the index file, once the extent has one.
    pub first_slot: Option<u32>,
    /// Exact for a whole run, and shared out evenly when it is split.
    pub size_bytes: u32,
    /// At least the last entry's.
    pub next_offset: Offset,
    /// At least the last entry's.
    pub latest_timestamp: Timestamp,
    /// They were stored, and could not be read back.
    pub damaged: bool,
}

impl Run {
    /// The run of one entry.
    pub(super) fn of(header: &EntryHeader, extent: u64) -> Self {
        Self {
            first: header.entry,
            end: header.entry + 1,
            extent,
            first_slot: None,
            size_bytes: (header.encoded().len() + header.payload_bytes()) as u32,
            next_offset: header.contents.next_offset,
            latest_timestamp: header.contents.latest_timestamp,
            damaged: false,
        }
    }

    pub(super) fn count(&self) -> u64 {
        self.end - self.first
    }

    /// The slot of one of its entries in the index file.
    pub(super) fn slot_of(&self, entry: EntryId) -> Option<u32> {
        self.first_slot.map(|slot| slot + (entry - self.first) as u32)
    }

    /// Grows by `next`, if that continues it in every respect.
    pub(super) fn absorb(&mut self, next: &Self) -> bool {
        let continues = (self.end, self.extent, self.slot_of(self.end), self.damaged)
            == (next.first, next.extent, next.first_slot, next.damaged);
        if continues {
            let size_bytes = self.size_bytes + next.size_bytes;
            *self = Self { first: self.first, first_slot: self.first_slot, size_bytes, ..*next };
        }
        continues
    }

    fn split_off(&mut self, at: EntryId) -> Self {
        let size_bytes = (u64::from(self.size_bytes) * (self.end - at) / self.count()) as u32;
        let rest = Self { first: at, first_slot: self.slot_of(at), size_bytes, ..*self };
        (self.end, self.size_bytes) = (at, self.size_bytes - size_bytes);
        rest
    }
}

/// This bookie's copy of one segment.
#[derive(Clone, Debug, Default)]
pub(super) struct Runs {
    runs: Vec<Run>,
    /// Where the first gap starts. It is asked for on every append.
    prefix: EntryId,
}

impl Runs {
    pub(super) const NONE: &Self = &Self { runs: Vec::new(), prefix: EntryId(0) };

    pub(super) fn all(&self) -> &[Run] {
        &self.runs
    }

    /// The run that holds `entry`, if any, and all later ones.
    pub(super) fn from(&self, entry: EntryId) -> &[Run] {
        &self.runs[self.runs.partition_point(|run| run.end <= entry)..]
    }

    pub(super) fn holding(&self, entry: EntryId) -> Option<&Run> {
        self.from(entry).first().filter(|run| run.first <= entry)
    }

    /// The end of the gap-free prefix, damaged entries included.
    pub(super) fn prefix(&self) -> EntryId {
        self.prefix
    }

    /// The first entry from `entry` on that is not here.
    pub(super) fn reach(&self, mut entry: EntryId) -> EntryId {
        for run in self.from(entry) {
            if run.first > entry {
                break;
            }
            entry = run.end;
        }
        entry
    }

    /// Whether it has neither a gap nor a damaged entry.
    pub(super) fn is_sound(&self) -> bool {
        self.runs.iter().all(|run| !run.damaged && run.end <= self.prefix)
    }

    /// The first entries before `end` that are absent or damaged.
    pub(super) fn first_missing(&self, end: EntryId) -> Option<Range<EntryId>> {
        let damaged = self.runs.iter().find(|run| run.damaged && run.first < self.prefix);
        let gap = self.prefix..self.from(self.prefix).first().map_or(end, |run| run.first);
        let missing = damaged.map_or(gap, |run| run.first..run.end);
        Some(missing.start..missing.end.min(end)).filter(|missing| !missing.is_empty())
    }

    /// Adds a run, and returns what it takes the place of.
    pub(super) fn insert(&mut self, run: Run) -> Vec<Run> {
        let place = self.isolate(run.first..run.end);
        let replaced = self.runs.drain(place.clone()).collect();
        if !self.runs[..place.start].last_mut().is_some_and(|before| before.absorb(&run)) {
            self.runs.insert(place.start, run);
        }
        self.prefix = self.reach(self.prefix);
        replaced
    }

    /// Removes and returns the entries from `end` on.
    pub(super) fn truncate(&mut self, end: EntryId) -> Vec<Run> {
        self.prefix = self.prefix.min(end);
        let kept = self.split(end);
        self.runs.split_off(kept)
    }

    /// Changes the part of the runs that is within `entries` and in `extent`.
    pub(super) fn update(&mut self, entries: Range<EntryId>, extent: u64, change: impl Fn(&mut Run)) {
        let place = self.isolate(entries);
        self.runs[place].iter_mut().filter(|run| run.extent == extent).for_each(change);
    }

    /// Records whether entries could be read from `extent`.
    pub(super) fn set_damaged(&mut self, entries: Range<EntryId>, extent: u64, damaged: bool) {
        self.update(entries, extent, |run| run.damaged = damaged);
        self.runs.dedup_by(|next, run| run.absorb(next));
    }

    fn isolate(&mut self, entries: Range<EntryId>) -> Range<usize> {
        self.split(entries.start)..self.split(entries.end)
    }

    /// Makes sure that no run crosses `at`, and returns how many lie before it.
    fn split(&mut self, at: EntryId) -> usize {
        let place = self.runs.partition_point(|run| run.end <= at);
        let Some(run) = self.runs.get_mut(place).filter(|run| run.first < at) else { return place };
        let rest = run.split_off(at);
        self.runs.insert(place + 1, rest);
        place + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(entries: Range<u64>, extent: u64) -> Run {
        Run {
            first: EntryId(entries.start),
            end: EntryId(entries.end),
            extent,
            first_slot: Some(entries.start as u32),
            size_bytes: 100 * (entries.end - entries.start) as u32,
            next_offset: Offset(0),
            latest_timestamp: Timestamp(0),
            damaged: false,
        }
    }

    #[test]
    fn a_later_copy_takes_the_place_of_an_earlier_one() {
        let mut runs = Runs::default();
        runs.insert(run(0..4, 1));
        runs.insert(run(4..10, 1));
        assert_eq!(runs.insert(run(3..5, 2)), [run(3..5, 1)]);
        assert_eq!(runs.all(), [run(0..3, 1), run(3..5, 2), run(5..10, 1)]);
    }

    #[test]
    fn gaps_and_damage_are_missing_in_order_until_they_are_filled() {
        let mut runs = Runs::default();
        runs.insert(run(0..4, 1));
        runs.insert(run(6..8, 1));
        runs.set_damaged(EntryId(1)..EntryId(2), 1, true);
        for missing in [1..2, 4..6, 8..9] {
            assert_eq!(runs.is_sound(), missing.start == 8);
            assert_eq!(runs.first_missing(EntryId(9)), Some(EntryId(missing.start)..EntryId(missing.end)));
            runs.insert(run(missing, 2));
        }
        assert_eq!((runs.first_missing(EntryId(9)), runs.prefix()), (None, EntryId(9)));
    }
}
