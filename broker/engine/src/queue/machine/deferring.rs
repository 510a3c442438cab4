//! What a queue says of its messages that are delayed for long, so that retention need not wait for them.

use std::ops::Range;

use tidelog_metadata::Deferral;
use tidelog_proto::{Offset, Timestamp};

use super::{Log, Queue};
use crate::offset_set::{self, OffsetSet};

/// The most that a deferral has.
const RANGES: usize = 32;

impl Queue {
    /// Whether [`Queue::deferral`] may say more than is `known`. This costs next to nothing.
    pub(crate) fn may_defer(&self, known: Option<&Deferral>) -> bool {
        let Some(known) = known else {
            let is_delayed = |oldest| self.backlog.index.delayed.iter().any(|delayed| delayed.contains(oldest));
            return self.backlog.index.due.next().is_some() && self.backlog.unsettled.min().is_some_and(is_delayed);
        };
        let is_tight = |range: &Range<Offset>| {
            [range.start.0, range.end.0 - 1].iter().all(|offset| self.backlog.unsettled.contains(*offset))
        };
        self.backlog.taken_in > known.end.0 || known.end <= self.floor().offset || !known.offsets.iter().all(is_tight)
    }

    /// Goes on from what is `known`, past the messages that are due from `distant` on.
    pub(crate) fn deferral(&self, known: Option<&Deferral>, distant: Option<Timestamp>) -> Option<Deferral> {
        let (unsettled, from) = (&self.backlog.unsettled, known.map_or(0, |known| known.end.0));
        let mut ranges = Vec::<Range<u64>>::new();
        for range in known.into_iter().flat_map(|known| &known.offsets) {
            let [skipped, reached] =
                [range.start, range.end].map(|it| offset_set::count_before(unsettled, it.0.min(from)));
            if skipped < reached {
                ranges.push(unsettled.select(skipped)?..unsettled.select(reached - 1)? + 1);
            }
        }
        let buckets = distant.into_iter().flat_map(|distant| self.backlog.index.due.buckets.range(distant..));
        let distant = buckets.fold(OffsetSet::new(), |all, (_, bucket)| all | &bucket.offsets);
        let mut end = self.backlog.taken_in.max(from);
        for offset in offset_set::starting_at(unsettled, from) {
            match ranges.last_mut() {
                _ if !distant.contains(offset) => {
                    end = offset;
                    break;
                }
                Some(last) if last.end == offset => last.end += 1,
                _ => ranges.push(offset..offset + 1),
            }
            if ranges.len() > RANGES {
                let closest = (1..ranges.len()).min_by_key(|later| ranges[*later].start - ranges[later - 1].end)?;
                ranges[closest - 1].end = ranges.remove(closest).end;
            }
        }
        let offsets = ranges.into_iter().map(|range| Offset(range.start)..Offset(range.end)).collect();
        (end > self.floor().offset.0).then_some(Deferral { end: Offset(end), offsets })
    }

    /// Lets a queue that starts anew, after a seek or a loss, find the messages that it has deferred.
    pub(super) fn take_in_deferred(&mut self, Deferral { end, offsets }: &Deferral) {
        let (backlog, end) = (&mut self.backlog, end.0);
        if backlog.taken_in < end {
            let from = std::mem::replace(&mut backlog.taken_in, end);
            for range in offsets.iter().map(|range| range.start.0.max(from)..range.end.0.min(end)) {
                backlog.unsettled.insert_range(range.clone());
                backlog.index.unsorted.insert_range(range);
            }
            self.is_new = true;
        }
    }
}

impl Log<'_> {
    /// The offsets before its start that have not been kept for the queue.
    pub(super) fn passed(&self) -> impl Iterator<Item = Range<u64>> {
        let spared = self.deferral.into_iter().flat_map(|deferral| &deferral.offsets);
        let spared = spared.map(|range| range.start.0..range.end.0).chain(std::iter::once(self.start..self.start));
        spared.scan(0, |reached, spared| Some(std::mem::replace(reached, spared.end)..spared.start.min(self.start)))
    }
}
