//! Finds the first message of a time.
//!
//! Entry headers and seals carry the highest timestamp so far, so two binary searches find the first entry that has a
//! timestamp of that time or later. Nearly always the message is in there. But timestamps are the producers', and after
//! one that lies far ahead, every search ends at that message. So a message that is dated ahead of the time at which it
//! was stored counts as being of that time, and the lookup reads on from where the searches have ended.
//!
//! Kafka's clients expect timestamps to be taken as they are. Their lookups read on too, where the message that the
//! searches have led to is gone, private or aborted.

use std::time::Duration;

use bookkeeper_lite::{ReadFrom, ReadLimits};
use tidelog_proto::entry::{Contents, Entry};
use tidelog_proto::{GroupId, Offset, Result, SubscriptionId, Timestamp};

use super::reader::stored_batch;
use super::sight::Sight;
use super::{OwnedPartition, Reader, moved};
use crate::returned::Addressee;

/// How far a producer's clock may be ahead of the broker's for its timestamps to be believed.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(5);

const READ: ReadLimits = ReadLimits::bytes(1 << 20);

#[derive(Clone, Copy)]
struct Sought<'a> {
    sight: &'a Sight,
    time: Timestamp,
    trusts_timestamps: bool,
    group: Option<GroupId>,
    subscription: Option<SubscriptionId>,
    /// The partition's start.
    start: Offset,
}

impl OwnedPartition {
    /// The first message of `time` or later.
    pub(super) async fn offset_at(&self, time: Timestamp, reader: Reader<'_>, sight: &Sight) -> Result<Option<Offset>> {
        let start = self.context.metadata.catalog().partition(self.id).ok_or_else(moved)?.start;
        let Reader { subscription, trusts_timestamps, .. } = reader;
        let sought = Sought { sight, time, trusts_timestamps, group: self.group_of(reader), subscription, start };
        let found = self.search(sought).await?;
        if found.is_some() || sought.trusts_timestamps || time <= self.context.now().plus(CLOCK_TOLERANCE) {
            return Ok(found);
        }
        // Where the newest message too is dated as far ahead, the timestamps are a schedule, and no mistake.
        let Some(end) = self.tail.borrow().as_ref().map(|tail| tail.end).filter(|end| *end > start) else {
            return Ok(None);
        };
        let (as_dated, newest) = (Sought { trusts_timestamps: true, ..sought }, Offset(end.0 - 1));
        let entries = self.entries_from(newest, ReadLimits::ONE).await?.map(|(entries, _)| entries).unwrap_or_default();
        match self.first_among(entries, Sought { start: newest, ..as_dated }).await? {
            Some(_) => self.search(as_dated).await,
            None => Ok(None),
        }
    }

    async fn search(&self, sought: Sought<'_>) -> Result<Option<Offset>> {
        let Sought { time, start, .. } = sought;
        let first = self.read_entries(|seal| seal.latest_timestamp >= time, ReadFrom::Time(time), ReadLimits::ONE);
        let mut read = first.await?.map(|(seal, entries)| with_end(entries, seal.next_offset));
        let mut reads = 0;
        while let Some((entries, mut reached)) = read {
            if let Some(found) = self.first_among(entries, sought).await? {
                return Ok(Some(found));
            }
            reads += 1;
            // The message is not close by. Unless it is dated ahead, it was not stored before its time.
            if reads == 2 {
                let stored_since = Timestamp(time.0.saturating_sub(CLOCK_TOLERANCE.as_millis() as i64));
                let Some(later) = self.first_stored_since(stored_since, reached).await? else { break };
                reached = later;
            }
            read = self.entries_from(reached.max(start), READ).await?;
        }
        Ok(None)
    }

    /// An offset from `from` on before which all was stored earlier than `time`, unless that goes for every message.
    async fn first_stored_since(&self, time: Timestamp, from: Offset) -> Result<Option<Offset>> {
        let Some(seal) = self.first_seal(|seal| seal.next_offset > from && seal.appended_at >= time) else {
            return Ok(None);
        };
        let (mut low, mut high) = (from.max(seal.first_offset), seal.next_offset);
        while low < high {
            let middle = low + (high - low) / 2;
            let probed = self.entries_from(middle, ReadLimits::ONE).await?;
            match probed.as_ref().and_then(|(entries, _)| entries.first()).map(|entry| entry.header.contents) {
                Some(contents) if contents.appended_at < time => low = contents.next_offset,
                Some(contents) => high = contents.first_offset.min(middle),
                None => high = middle,
            }
        }
        Ok(Some(low))
    }

    /// Some entries from the one that holds `offset`, and where to read on. `None` at the partition's end.
    async fn entries_from(&self, offset: Offset, limits: ReadLimits) -> Result<Option<(Vec<Entry>, Offset)>> {
        let read = self.read_entries(|seal| seal.next_offset > offset, ReadFrom::Offset(offset), limits).await?;
        Ok(read.map(|(seal, entries)| with_end(entries, seal.next_offset)))
    }

    async fn first_among(&self, mut entries: Vec<Entry>, sought: Sought<'_>) -> Result<Option<Offset>> {
        let Sought { sight, time, trusts_timestamps, start, .. } = sought;
        entries.retain(|it| !it.header.contents.role().is_marker() && sight.shows_entry(&it.header.contents));
        let reader = sought.subscription.map(Addressee::Subscription).or(sought.group.map(Addressee::Group));
        let search = move || {
            for entry in entries {
                let Contents { appended_at: stored_at, is_private, .. } = entry.header.contents;
                let Some(stored) = stored_batch(entry)? else { continue };
                for message in stored.messages(0, start)? {
                    let mut message = message?;
                    if is_private && !reader.is_some_and(|it| it.open(&mut message.message)) {
                        break;
                    }
                    let dated = message.message.timestamp.unwrap_or_default();
                    let is_believed = trusts_timestamps || dated <= stored_at.plus(CLOCK_TOLERANCE);
                    if time <= if is_believed { dated } else { stored_at } {
                        return Ok(Some(message.offset));
                    }
                }
            }
            Ok(None)
        };
        self.context.env.compute(search).await
    }
}

/// A read of a segment gives no entries if compaction has left none up to the segment's end.
fn with_end(entries: Vec<Entry>, segment_end: Offset) -> (Vec<Entry>, Offset) {
    let reached = entries.last().map_or(segment_end, |last| last.header.contents.next_offset);
    (entries, reached)
}
