//! Gives a new owner its log state: the last checkpoint, and the entries after it.

use std::ops::Range;
use std::sync::Arc;

use bookkeeper_lite::{ReadFrom, ReadLimits, last_seal};
use tidelog_metadata::{Catalog, Seal, Segment};
use tidelog_proto::batch::Batch;
use tidelog_proto::entry::{Contents, Entry, EntryHeader};
use tidelog_proto::limits::ID_WINDOW;
use tidelog_proto::{EntryId, Error, ErrorCode, LogKind, Offset, PartitionId, Result, SegmentId};

use super::checkpoints::Debt;
use super::{Context, moved, store_failure};
use crate::journal;
use crate::log_state::{Checkpoint, LogPosition, LogState, Offer};

const REPLAY_LIMITS: ReadLimits = ReadLimits::bytes(1 << 20);

/// A log state as of the end of the message log.
#[derive(Default)]
pub(super) struct Loaded {
    pub(super) log_state: LogState,
    pub(super) debt: Debt,
}

/// Reads the last checkpoint and the entry headers after it. Both logs have been recovered, so all is sealed.
pub(super) async fn load(context: &Context, partition: PartitionId) -> Result<Loaded> {
    let catalog = context.metadata.catalog();
    let (mut loaded, mut from) = (Loaded::default(), LogPosition::default());
    if let Some(stored) = last_checkpoint(context, &catalog, partition).await? {
        let checkpoint = Checkpoint::decode(&stored.payload)?;
        loaded.restore_pages(context, &catalog, partition, &checkpoint).await?;
        if let Some(first) = checkpoint.ids_left_out_from() {
            let offsets = first..stored.header.contents.first_offset;
            unless_damaged(loaded.restore_left_out_ids(context, &catalog, partition, offsets).await)?;
        }
        (from, loaded.debt.cost.checkpoint_bytes) = (checkpoint.position(), stored.payload.len() as u64);
        loaded.debt.holds_pages = checkpoint.names_pages();
        loaded.log_state.restore(checkpoint, context.log_state_time())?;
    }
    let record = catalog.partition(partition).ok_or_else(moved)?;
    record.upkeep.holes.iter().for_each(|hole| loaded.log_state.lose(hole));
    let first = SegmentId { partition, log: LogKind::Messages, number: from.segment };
    // A tiered segment comes after the checkpoint only if a newer one has been lost.
    for segment in catalog.log_from(first).filter(|segment| segment.object.is_none()).collect::<Vec<_>>() {
        loaded.replay(context, segment, if segment.id == first { from.entry } else { EntryId(0) }).await?;
    }
    let latest_timestamp = last_seal(&catalog, partition, LogKind::Messages).map(|seal| seal.latest_timestamp);
    loaded.log_state.continue_at(catalog.sealed_end(record), latest_timestamp.unwrap_or_default());
    Ok(loaded)
}

/// The state log's last entry. If that is lost, the copy in the newest object is the next best.
async fn last_checkpoint(context: &Context, catalog: &Catalog, partition: PartitionId) -> Result<Option<Entry>> {
    if let Some(segment @ Segment { seal: Some(seal), .. }) = catalog.log(partition, LogKind::State).next_back() {
        let last = ReadFrom::Entry(EntryId(seal.end.0 - 1));
        let read = context.bookies.read_entries(segment, last, seal.end, ReadLimits::ONE).await;
        if let Some(mut entries) = unless_damaged(read.map_err(Error::from))? {
            return Ok(entries.pop());
        }
    }
    let Some(tiered) = catalog.log(partition, LogKind::Messages).rfind(|segment| segment.object.is_some()) else {
        return Ok(None);
    };
    let read =
        async { context.objects.checkpoint(catalog, &context.objects.locate(tiered, &|_| false).await?.0).await };
    Ok(unless_damaged(read.await.map_err(store_failure))?.flatten())
}

fn unless_damaged<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.code == ErrorCode::DataDamaged => {
            tracing::warn!(%error, "a checkpoint is damaged, so older producers and ids may be forgotten");
            Ok(None)
        }
        read => read.map(Some),
    }
}

impl Loaded {
    /// A page is missing only after a loss: the copy of a checkpoint in an object comes without them.
    async fn restore_pages(
        &mut self,
        context: &Context,
        catalog: &Catalog,
        partition: PartitionId,
        checkpoint: &Checkpoint,
    ) -> Result<()> {
        for page in checkpoint.pages(context.log_state_time()) {
            let LogPosition { segment: number, entry } = page.at;
            let segment = catalog.segment(SegmentId { partition, log: LogKind::State, number });
            let Some(segment) = segment.filter(|segment| segment.seal.is_some_and(|seal| entry < seal.end)) else {
                tracing::warn!("a checkpoint is missing, so older ids may be forgotten");
                continue;
            };
            let read = context.bookies.read_entries(segment, ReadFrom::Entry(entry), entry + 1, ReadLimits::ONE).await;
            for stored in unless_damaged(read.map_err(Error::from))?.into_iter().flatten() {
                self.log_state.restore_page(page, &Checkpoint::decode(&stored.payload)?, context.log_state_time());
            }
        }
        Ok(())
    }

    /// Reads the ids that the copy of a checkpoint in an object has left out, as far as they still hold.
    async fn restore_left_out_ids(
        &mut self,
        context: &Context,
        catalog: &Arc<Catalog>,
        partition: PartitionId,
        Range { start: mut next, end }: Range<Offset>,
    ) -> Result<()> {
        let now = context.log_state_time();
        let holds = |stored_at| now.steady.since(now.steady_from_stored(stored_at)) <= ID_WINDOW;
        while next < end {
            let reaches = move |seal: &Seal| seal.next_offset > next && holds(seal.appended_at);
            let Some(found) = catalog.first_sealed(partition, LogKind::Messages, reaches) else { break };
            let (segment, _) = context.objects.locate(found, &reaches).await.map_err(store_failure)?;
            let seal = segment.seal.unwrap_or_default();
            let from = ReadFrom::Offset(next.max(seal.first_offset));
            let entries = match segment.object {
                Some(_) => context.objects.read(catalog, &segment, from, REPLAY_LIMITS).await.map_err(store_failure)?,
                None => context.bookies.read_entries(&segment, from, seal.end, REPLAY_LIMITS).await?,
            };
            next = entries.last().map_or(seal.next_offset, |last| last.header.contents.next_offset);
            for Entry { header: EntryHeader { contents, .. }, payload } in entries {
                if contents.has_ids && contents.first_offset < end {
                    let stored = Offer::of_stored(&Batch::parse(payload)?, contents.is_private)?;
                    self.log_state.record_ids(&contents, &stored, now.steady_from_stored(contents.appended_at));
                }
            }
        }
        Ok(())
    }

    async fn replay(&mut self, context: &Context, segment: &Segment, mut next: EntryId) -> Result<()> {
        let end = segment.seal.map(|seal| seal.end).unwrap_or_default();
        self.debt.add_segment();
        while next < end {
            let headers = context.bookies.read_headers(segment, ReadFrom::Entry(next), end, REPLAY_LIMITS).await?;
            let page = next;
            next += headers.len() as u64;
            // Ids are in the payloads. One read from the first entry with ids to the last beats one for each run of them.
            let first = headers.iter().position(|header| header.contents.has_ids).unwrap_or(headers.len());
            let after = headers.iter().rposition(|header| header.contents.has_ids).map_or(first, |last| last + 1);
            headers[..first].iter().for_each(|header| self.record(context, header, &Offer::default()));
            self.replay_ids(context, segment, page + first as u64..page + after as u64).await?;
            headers[after..].iter().for_each(|header| self.record(context, header, &Offer::default()));
        }
        Ok(())
    }

    async fn replay_ids(&mut self, context: &Context, segment: &Segment, entries: Range<EntryId>) -> Result<()> {
        let record = |Entry { header, payload }| {
            let Contents { has_ids, is_private, .. } = header.contents;
            let stored =
                if has_ids { Offer::of_stored(&Batch::parse(payload)?, is_private)? } else { Offer::default() };
            self.record(context, &header, &stored);
            self.log_state.forget(context.log_state_time().steady, Default::default());
            Ok(())
        };
        journal::replay(&context.bookies, segment, entries, REPLAY_LIMITS, record).await
    }

    fn record(&mut self, context: &Context, header: &EntryHeader, stored: &Offer) {
        let at = context.log_state_time().steady_from_stored(header.contents.appended_at);
        self.log_state.record(&header.contents, stored, at);
        self.debt.add_entry(&header.contents, header.payload_bytes());
    }
}
