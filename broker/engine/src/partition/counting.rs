//! Counts a partition's messages. That is not a difference of offsets, because three kinds of offset have no message:
//!
//! - Holes, which a loss has left. The catalog lists them.
//! - Those of private entries, for all but their one reader. The log state has them.
//! - Those that compaction has emptied. It works on objects, whose indexes have counts.

use std::ops::Range;

use futures::{StreamExt, TryStreamExt, stream};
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
        let offsets = offsets.start..offsets.end.min(self.end_for(offsets.end).await?);
        let private = &self.private_entries(offsets.clone(), reader).await?;
        let catalog = &self.context.metadata.catalog();
        let record = catalog.partition(self.id).ok_or_else(moved)?;
        let unless_compacted = |offsets: &Range<Offset>| {
            record.count_messages(offsets.clone()).saturating_sub(offset_set::count(&private.hidden, offsets))
        };

        let is_compacted = catalog.settings_of(self.id).is_some_and(|settings| settings.compact);
        let (mut count, mut counting) = (unless_compacted(&offsets), Vec::new());
        for segment in catalog.log(self.id, LogKind::Messages) {
            let may_have_gaps = |first: Offset| is_compacted || first < record.upkeep.compacted_to;
            let Some(seal) = segment.seal.filter(|seal| may_have_gaps(seal.first_offset)) else { break };
            let part = offsets.start.max(seal.first_offset).max(record.start)..offsets.end.min(seal.next_offset);
            // A manifest lists nothing that has been compacted.
            if segment.object.is_some_and(|object| object.manifest.is_none()) && !part.is_empty() {
                count -= unless_compacted(&part).min(count);
                let has_own = |offsets: &Range<Offset>| offset_set::count(&private.own, offsets) > 0;
                counting.push(self.context.objects.count_messages(catalog, segment, part, has_own));
            }
        }
        let tiered: Vec<_> =
            stream::iter(counting).buffered(OBJECTS_AT_ONCE).try_collect().await.map_err(store_failure)?;
        Ok(count + tiered.into_iter().sum::<u64>())
    }

    /// The offset from which on `reader` finds `count` messages, or the start if there are fewer.
    pub(crate) async fn offset_of_last(&self, count: u64, reader: Reader<'_>) -> Result<Offset> {
        let end = self.end().await?;
        let start = self.context.metadata.catalog().partition(self.id).ok_or_else(moved)?.start;
        // The answer lies in `low..=high`, and `lacking` more messages are needed than there are from `high` on.
        let (mut low, mut high) = (start, Offset(end.0.saturating_sub(count)).max(start));
        let mut lacking = count.saturating_sub(self.count_messages(high..end, reader).await?);
        if lacking == 0 {
            return Ok(high);
        }
        while high - low > 1 {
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
        let (end, mut reached, mut found) = (offsets.end.min(self.end().await?), offsets.start, Vec::new());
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
