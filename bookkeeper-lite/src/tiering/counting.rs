//! Counts the messages of a tiered segment, which are fewer than its offsets once it has been compacted.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;
use tidelog_metadata::{Catalog, ObjectName, Segment};
use tidelog_node::bucket::BucketError;
use tidelog_proto::batch::Batch;
use tidelog_proto::entry::Entry;
use tidelog_proto::{Offset, Result};

use super::format::Block;
use super::parts::{Tiered, weight};
use super::reader::ObjectReader;
use crate::ReadLimits;

/// So many blocks hold 300 GB, and their counts take a few megabytes.
const COUNTED_BLOCKS: usize = 100_000;

/// The counts of blocks whose index has none, by their place in their object, so that each is read once.
#[derive(Default)]
pub(super) struct CountedBlocks(Mutex<BTreeMap<(ObjectName, u64), u64>>);

impl ObjectReader {
    /// How many messages a tiered segment has at `offsets`. Those of a private entry count only if `has_own` is true of
    /// its offsets. Only the index is read, and the blocks in which `offsets` begin and end.
    pub async fn count_messages(
        &self,
        catalog: &Catalog,
        segment: &Segment,
        offsets: Range<Offset>,
        has_own: impl Fn(&Range<Offset>) -> bool,
    ) -> Result<u64, BucketError> {
        let Some(tiered) = Tiered::new(catalog, segment) else { return Ok(0) };
        let blocks: Vec<_> = self.parts.index(&tiered).await?.blocks().collect();
        let mut count = 0;
        for block in blocks {
            let part = block.offsets.start.max(offsets.start)..block.offsets.end.min(offsets.end);
            let (is_whole, key) = (part == block.offsets && !has_own(&part), (tiered.name, block.bytes.start));
            let known = block.messages.or_else(|| self.counted.0.lock().get(&key).copied());
            count += match known {
                _ if part.is_empty() => 0,
                Some(messages) if is_whole => messages,
                Some(messages) if messages == block.offsets.end - block.offsets.start => part.end - part.start,
                _ => {
                    let messages = self.count_in_block(&tiered, &block, part, &has_own).await?;
                    if is_whole {
                        let mut counted = self.counted.0.lock();
                        if counted.len() >= COUNTED_BLOCKS {
                            counted.clear();
                        }
                        counted.insert(key, messages);
                    }
                    messages
                }
            };
        }
        Ok(count)
    }

    async fn count_in_block(
        &self,
        tiered: &Tiered,
        block: &Block,
        offsets: Range<Offset>,
        has_own: &impl Fn(&Range<Offset>) -> bool,
    ) -> Result<u64, BucketError> {
        let _memory = self.reads.acquire_many(weight(&block.bytes)).await;
        let (mut count, mut reached) = (0, offsets.start);
        while reached < offsets.end {
            let limits = ReadLimits::bytes(usize::MAX);
            for entry in self.parts.entries(tiered, block, move |next, _| next > reached, limits).await? {
                let contents = entry.header.contents;
                reached = contents.next_offset;
                if !contents.role().is_hidden() && (!contents.is_private || has_own(&(contents.first_offset..reached)))
                {
                    let damaged = |error| BucketError::Damaged(format!("segment {}: {error}", tiered.name.segment));
                    count += messages_at(&entry, &offsets).map_err(damaged)?;
                }
            }
        }
        Ok(count)
    }
}

/// How many of an entry's messages lie at `offsets`.
pub(super) fn messages_at(entry: &Entry, offsets: &Range<Offset>) -> Result<u64> {
    let held = entry.header.contents.first_offset..entry.header.contents.next_offset;
    let part = held.start.max(offsets.start)..held.end.min(offsets.end);
    if part.is_empty() {
        return Ok(0);
    }
    let batch = Batch::parse(entry.payload.clone())?;
    match u64::from(batch.message_count()) {
        count if part == held => Ok(count),
        count if count == held.end - held.start => Ok(part.end - part.start),
        _ => batch.records()?.map(|record| Ok(u64::from(part.contains(&(held.start + u64::from(record?.0)))))).sum(),
    }
}
