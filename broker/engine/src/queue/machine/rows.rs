//! The rows of the messages that have been delivered. Neighbours with equal rows share one, so what goes out together
//! and is acked together costs as much as one message.

use std::ops::{Index, Range};

use rangemap::{RangeMap, RangeSet};
use tidelog_proto::Timestamp;

use super::backlog::Tried;
use crate::offset_set::{self, OffsetSet};

#[derive(Debug, Default)]
pub(super) struct Rows {
    runs: RangeMap<u64, Tried>,
    /// The offsets that have a deadline, in its order.
    deadlines: RangeSet<(Timestamp, u64)>,
    len: usize,
}

impl Rows {
    /// How many messages have a row.
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn get(&self, offset: &u64) -> Option<&Tried> {
        self.runs.get(offset)
    }

    /// Each run, in order.
    pub(super) fn iter(&self) -> impl Iterator<Item = (Range<u64>, &Tried)> {
        self.runs.iter().map(|(offsets, tried)| (offsets.clone(), tried))
    }

    /// The parts of the runs that lie within `offsets`.
    pub(super) fn within(&self, offsets: Range<u64>) -> impl Iterator<Item = (Range<u64>, &Tried)> {
        let runs = self.runs.overlapping(offsets.clone());
        let parts = runs.map(move |(run, tried)| (run.start.max(offsets.start)..run.end.min(offsets.end), tried));
        parts.filter(|(part, _)| !part.is_empty())
    }

    /// The parts of the runs that are in `offsets`. Where that is the larger set, only the runs' offsets are looked up.
    pub(super) fn among(&self, offsets: &OffsetSet) -> Vec<(Range<u64>, &Tried)> {
        let parts = |offsets: &OffsetSet| offset_set::runs(offsets).flat_map(|run| self.within(run)).collect();
        match offsets.len() <= self.len as u64 {
            true => parts(offsets),
            false => parts(&(offset_set::of_runs(self.iter().map(|(run, _)| run)) & offsets)),
        }
    }

    /// Gives a row to messages that have none.
    pub(super) fn insert(&mut self, offsets: Range<u64>, tried: Tried) {
        assert!(!self.runs.overlaps(&offsets), "a message has one row");
        self.len += (offsets.end - offsets.start) as usize;
        self.deadlines.extend(tried.deadline().map(|at| (at, offsets.start)..(at, offsets.end)));
        self.runs.insert(offsets, tried);
    }

    /// Takes the rows from the messages at `offsets`, which all have this one.
    pub(super) fn remove(&mut self, offsets: Range<u64>, tried: &Tried) {
        self.len -= (offsets.end - offsets.start) as usize;
        tried.deadline().into_iter().for_each(|at| self.deadlines.remove((at, offsets.start)..(at, offsets.end)));
        self.runs.remove(offsets);
    }

    /// The messages whose deadline has come, earliest first.
    pub(super) fn overdue(&self, now: Timestamp) -> Vec<u64> {
        self.deadlines.iter().take_while(|run| run.start.0 <= now).flat_map(|run| run.start.1..run.end.1).collect()
    }

    pub(super) fn next_deadline(&self) -> Option<Timestamp> {
        self.deadlines.first().map(|run| run.start.0)
    }
}

impl Index<&u64> for Rows {
    type Output = Tried;

    fn index(&self, offset: &u64) -> &Tried {
        self.get(offset).expect("the sets follow the rows")
    }
}
