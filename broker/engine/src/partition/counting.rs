//! Counts a partition's messages. That is not a difference of offsets, because four kinds of offset have no message:
//!
//! - Holes, which a loss has left. The catalog lists them.
//! - Those of private entries, for all but their one reader. The log state has them.
//! - Those that compaction has emptied. It works on objects, whose indexes have counts.
//! - Markers and aborted messages. The tail has the recent ones, and entry headers count all.

use std::ops::Range;

use bookkeeper_lite::{ReadFrom, ReadLimits};
use futures::{StreamExt, TryStreamExt, stream};
use tidelog_proto::transaction::Role;
use tidelog_proto::{LogKind, Offset, Result};

use super::{OwnedPartition, Reader, moved, store_failure};
use crate::log_state::PrivateView;
use crate::offset_set;

const OBJECTS_AT_ONCE: usize = 4;

impl OwnedPartition {
    /// How many messages `reader` finds at `offsets`. Before the partition's start, how many it would have found.
    pub(crate) async fn count_messages(&self, offsets: Range<Offset>, reader: Reader<'_>) -> Result<u64> {
        if offsets.is_empty() {
            return Ok(0);
        }
        self.end_for(offsets.end).await?;
        let offsets = offsets.start..offsets.end.min(self.stable_end().await?).max(offsets.start);
        let private = &self.private_entries(offsets.clone(), reader).await?;
        let catalog = &self.context.metadata.catalog();
        let record = catalog.partition(self.id).ok_or_else(moved)?;
        let unless_compacted = |offsets: &Range<Offset>| {
            record.count_messages(offsets.clone()).saturating_sub(offset_set::count(&private.hidden, offsets))
        };

        let is_compacted = catalog.settings_of(self.id).is_some_and(|settings| settings.compact);
        let (mut count, mut counting) = (unless_compacted(&offsets), Vec::new());
        let mut left_out = record.upkeep.holes.clone();
        for segment in catalog.log(self.id, LogKind::Messages) {
            let may_have_gaps = |first: Offset| is_compacted || first < record.upkeep.compacted_to;
            let Some(seal) = segment.seal.filter(|seal| may_have_gaps(seal.first_offset)) else { break };
            let part = offsets.start.max(seal.first_offset).max(record.start)..offsets.end.min(seal.next_offset);
            // A manifest lists nothing that has been compacted.
            if segment.object.is_some_and(|object| object.manifest.is_none()) && !part.is_empty() {
                count -= unless_compacted(&part).min(count);
                let has_own = |offsets: &Range<Offset>| offset_set::count(&private.own, offsets) > 0;
                left_out.push(part.clone());
                counting.push(self.context.objects.count_messages(catalog, segment, part, has_own));
            }
        }
        let tiered: Vec<_> =
            stream::iter(counting).buffered(OBJECTS_AT_ONCE).try_collect().await.map_err(store_failure)?;
        for span in spans_between(left_out, offsets) {
            count -= self.count_hidden(span, record.start).await?.min(count);
        }
        Ok(count + tiered.into_iter().sum::<u64>())
    }

    /// The markers and aborted messages at `offsets`, which have no gaps. Before `start`, only recent ones are known.
    async fn count_hidden(&self, offsets: Range<Offset>, start: Offset) -> Result<u64> {
        let at_hand = |tail: &super::Tail| {
            let forgotten = tail.transactions.forgotten();
            let unknown = offsets.start.max(forgotten.start).max(start)..offsets.end.min(forgotten.end);
            let known = tail.transactions.count_hidden(&offsets) - tail.transactions.count_hidden(&unknown);
            (known, unknown)
        };
        let (known, unknown) = self.with_tail(at_hand).await?;
        if unknown.is_empty() {
            return Ok(known);
        }
        let before = Box::pin(self.hidden_before(unknown.start, unknown.start)).await?;
        let through = Box::pin(self.hidden_before(Offset(unknown.end.0 - 1), unknown.end)).await?;
        Ok(known + through.saturating_sub(before))
    }

    /// How many there have been before `end`, going by the entry that has the offset `within`.
    async fn hidden_before(&self, within: Offset, end: Offset) -> Result<u64> {
        // Asked first: what it has forgotten by now is in an object by the time of the read.
        let aborted = self.with_tail(|tail| tail.transactions.aborted.count_before(end)).await?;
        let read =
            self.read_entries(|seal| seal.next_offset > within, ReadFrom::Offset(within), ReadLimits::ONE).await?;
        let Some(contents) = read.and_then(|(_, entries)| Some(entries.first()?.header.contents)) else { return Ok(0) };
        let (fields, own) = (contents.transactions.unwrap_or_default(), end.0.saturating_sub(contents.first_offset.0));
        let own_if = |applies: bool| if applies { own } else { 0 };
        let aborted = aborted.unwrap_or(fields.aborted_before + own_if(fields.role == Role::Aborted));
        Ok(fields.markers_before + own_if(fields.role.is_marker()) + aborted)
    }

    /// The offset from which on `reader` finds `count` messages, or the start if there are fewer.
    pub(crate) async fn offset_of_last(&self, count: u64, reader: Reader<'_>) -> Result<Offset> {
        let end = self.stable_end().await?;
        let start = self.context.metadata.catalog().partition(self.id).ok_or_else(moved)?.start;
        // The answer lies in `low..=high`, and `lacking` more messages are needed than there are from `high` on.
        let (mut low, mut high) = (start, Offset(end.0.saturating_sub(count)).max(start));
        let mut lacking = count.saturating_sub(self.count_messages(high..end, reader).await?);
        if lacking == 0 {
            return Ok(high);
        }
        while high.0.saturating_sub(low.0) > 1 {
            let middle = low + (high - low) / 2;
            match self.count_messages(middle..high, reader).await? {
                found if found >= lacking => low = middle,
                found => (high, lacking) = (middle, lacking - found),
            }
        }
        Ok(low)
    }

    /// The private entries at `offsets`, as `reader` sees them.
    pub(super) async fn private_entries(&self, offsets: Range<Offset>, reader: Reader<'_>) -> Result<PrivateView> {
        loop {
            let (group, offsets) = (self.group_of(reader), offsets.clone());
            match self.with_log_state(move |log_state| log_state.private.view(&offsets, group)).await? {
                Ok(view) => return Ok(view),
                Err(unsurveyed) => Box::pin(self.survey(unsurveyed)).await?,
            }
        }
    }

    /// Reads `offsets`, and whatever more comes with them, and tells the log state of the private entries there.
    async fn survey(&self, offsets: Range<Offset>) -> Result<()> {
        let (end, mut reached, mut found) = (offsets.end.min(self.stable_end().await?), offsets.start, Vec::new());
        while reached < end {
            let batches;
            (batches, reached) = self.read_logged(reached, 0).await?;
            let private = batches.into_iter().filter(|logged| logged.is_private);
            found.extend(private.map(|logged| logged.stored.first_offset..logged.stored.next_offset()));
        }
        let surveyed = offsets.start..reached.max(offsets.end);
        self.with_log_state(move |log_state| log_state.private.handle_survey(surveyed, found)).await
    }
}

/// What is left of `offsets` without the `left_out` ones.
fn spans_between(mut left_out: Vec<Range<Offset>>, offsets: Range<Offset>) -> Vec<Range<Offset>> {
    left_out.push(offsets.end..offsets.end);
    left_out.sort_by_key(|it| it.start);
    let between = left_out.into_iter().scan(offsets.start, |reached, it| {
        Some(std::mem::replace(reached, it.end.max(*reached))..it.start.min(offsets.end))
    });
    between.filter(|span| !span.is_empty()).collect()
}
