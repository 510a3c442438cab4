//! Decides what becomes of each append and fence, and gathers the records of the next flush. It does no I/O.

use std::collections::BTreeMap;

use tidelog_proto::entry::Entry;
use tidelog_proto::wire::bookie::v1::AppendResult;
use tidelog_proto::{EntryId, Epoch, LogKind, PartitionId, SegmentId};

use super::Source;
use super::flush::{self, BLOCK, Record};
use super::index;
use super::space::Claim;
use super::state::State;

/// What is accepted and not flushed yet. Dropping it leaves the store as it was.
#[derive(Default)]
pub(super) struct Batch {
    pub records: Vec<Record>,
    pub record_bytes: u64,
    longest_header_bytes: usize,
    fences: BTreeMap<PartitionId, Epoch>,
    prefixes: BTreeMap<SegmentId, EntryId>,
}

impl Batch {
    pub(super) fn fence(&self, state: &State, partition: PartitionId) -> Epoch {
        state.fences.of(partition).max(self.fences.get(&partition).copied().unwrap_or_default())
    }

    fn prefix(&self, state: &State, segment: SegmentId) -> EntryId {
        self.prefixes.get(&segment).copied().unwrap_or_else(|| state.runs(segment).prefix())
    }

    /// The answer to an append that needs no record, or `None` if the entry is to be written.
    pub(super) fn settle(&self, state: &State, entry: &Entry, source: Source) -> Option<AppendResult> {
        let (segment, id) = (entry.header.segment, entry.header.entry);
        let fence = self.fence(state, segment.partition);
        // Before "I have that one already", or a deposed owner could confirm an entry that its successor left out.
        if fence == Epoch::DELETED
            || matches!(source, Source::Owner(epoch) | Source::DeadLetters(epoch) if epoch < fence)
        {
            return Some(AppendResult::Fenced);
        }
        if state.doubt.everything {
            return Some(AppendResult::ReadOnly);
        }
        let (held, prefix) = (state.runs(segment).holding(id), self.prefix(state, segment));
        match source {
            // Its segment was dropped while the entry was on its way.
            Source::Move if held.is_none() => return Some(AppendResult::Gap),
            Source::Move => {}
            _ if id > prefix => return Some(AppendResult::Gap),
            _ if id < prefix && held.is_none_or(|run| !run.damaged) => return Some(AppendResult::Stored),
            _ => {}
        }
        let claim = match source {
            Source::Owner(_) if segment.log == LogKind::Messages => Claim::Ordinary,
            Source::Repair => Claim::Ordinary,
            Source::DeadLetters(_) => Claim::Freeing,
            Source::Copy if segment.log == LogKind::Objects => Claim::Freeing,
            Source::Owner(_) | Source::Copy => Claim::State,
            Source::Move => Claim::Move,
        };
        let staged_bytes = self.record_bytes + index::slots_bytes(self.records.len(), self.longest_header_bytes);
        (!state.space.admits(claim, staged_bytes, entry.size_bytes() as u64)).then_some(AppendResult::ReadOnly)
    }

    /// Whether the open extent can take the batch with one more record, and a marker after it.
    pub(super) fn has_room_for(&self, state: &State, record: &Record) -> bool {
        let needed_bytes = flush::padded_bytes(self.record_bytes + record.size_bytes()) + BLOCK;
        state.open_extent().is_some_and(|extent| extent.end + needed_bytes <= extent.size_bytes)
            && state.index.has_room_for(self.records.len() + 1, self.longest_header_bytes.max(header_bytes(record)))
    }

    pub(super) fn push(&mut self, state: &State, record: Record) {
        match &record {
            Record::Entry(Entry { header, .. }) => {
                if header.entry == self.prefix(state, header.segment) {
                    self.prefixes.insert(header.segment, state.runs(header.segment).reach(header.entry + 1));
                }
            }
            Record::Fence(partition, epoch) => drop(self.fences.insert(*partition, *epoch)),
        }
        self.longest_header_bytes = self.longest_header_bytes.max(header_bytes(&record));
        self.record_bytes += record.size_bytes();
        self.records.push(record);
    }
}

fn header_bytes(record: &Record) -> usize {
    match record {
        Record::Entry(entry) => entry.header.encoded().len(),
        Record::Fence(..) => 0,
    }
}
