//! A partition's read path: the tail cache first, then a bookie. Only confirmed entries are ever read.

use std::time::Duration;

use bookkeeper_lite::{ReadFrom, ReadLimits};
use tidelog_metadata::{Seal, Segment};
use tidelog_proto::batch::Batch;
use tidelog_proto::entry::Entry;
use tidelog_proto::{
    Error, ErrorCode, FetchLimits, Fetched, LogKind, Offset, Position, Result, StoredBatch, Timestamp,
};

use super::{OwnedPartition, READ_BYTES, moved};

/// How long the owner tries to make sure that it still is one.
const CHECK_PATIENCE: Duration = Duration::from_secs(1);

impl OwnedPartition {
    pub(crate) async fn fetch(&self, from: Position, limits: FetchLimits) -> Result<Fetched> {
        let (offset, mut end) = self.resolve(from).await?;
        if offset == end && !limits.wait.is_zero() {
            end = self.end_once(limits.wait, |end| end > offset).await?.unwrap_or(end);
        }
        let mut answer =
            Answer { fetched: Fetched { offset, batches: Vec::new(), end }, limits, size_bytes: 0, full: false };
        while !answer.full && answer.fetched.next_offset() < end && !self.read_cache(&mut answer) {
            match Box::pin(self.read_bookie(&mut answer)).await {
                Ok(()) => {}
                Err(error) if answer.fetched.batches.is_empty() => return Err(error),
                // The next fetch starts where this failed, and reports it if it lasts.
                Err(_) => break,
            }
        }
        answer.fetched.end = end.max(answer.fetched.next_offset());
        Ok(answer.fetched)
    }

    /// The offset that `from` stands for, and an end that is not before it.
    async fn resolve(&self, from: Position) -> Result<(Offset, Offset)> {
        let mut end = self.end().await?;
        let start = self.context.metadata.catalog().partition(self.id).ok_or_else(moved)?.start;
        let offset = match from {
            Position::Earliest => start,
            Position::Latest => end,
            Position::Offset(offset) => offset,
            Position::Time(time) => Box::pin(self.offset_at(time)).await?.unwrap_or(end).clamp(start, end),
        };
        if offset > end {
            // A deposed owner's end is too low, and "out of range" would make a consumer reset its position.
            Box::pin(self.check_still_owner()).await?;
            end = self.end().await?;
        }
        if (start..=end).contains(&offset) {
            Ok((offset, end))
        } else {
            Err(Error::offset_out_of_range(offset, start..end))
        }
    }

    async fn check_still_owner(&self) -> Result<()> {
        let unsure = |_| {
            Error::unavailable(
                "the offset is past the end that this broker knows, and the metadata service does not answer; try again",
            )
        };
        let catalog = tokio::time::timeout(CHECK_PATIENCE, self.context.metadata.sync()).await.map_err(unsure)??;
        catalog.partition(self.id).filter(|record| record.epoch == self.epoch).map(drop).ok_or_else(moved)
    }

    /// The first message with a timestamp of `time` or later.
    async fn offset_at(&self, time: Timestamp) -> Result<Option<Offset>> {
        let Some((segment, seal)) = self.first_segment(|seal| seal.latest_timestamp >= time) else { return Ok(None) };
        let entries =
            self.context.bookies.read_entries(&segment, ReadFrom::Time(time), seal.end, ReadLimits::ONE).await?;
        let Some(entry) = entries.into_iter().next() else { return Ok(None) };
        let next_offset = entry.header.contents.next_offset;
        if let Some(stored) = stored_batch(entry)? {
            for message in stored.messages(0, stored.first_offset)? {
                let message = message?;
                if message.message.timestamp >= Some(time) {
                    return Ok(Some(message.offset));
                }
            }
        }
        Ok(Some(next_offset))
    }

    /// Tells whether the cache had the answer's next batch. It then had all that follow, or the answer is full.
    fn read_cache(&self, answer: &mut Answer) -> bool {
        let (before, mut found) = (answer.size_bytes, false);
        self.context.cache.read((self.id, self.epoch), answer.fetched.next_offset(), |stored| {
            found = true;
            answer.add(stored)
        });
        self.context.metrics.cache_read_bytes.inc_by((answer.size_bytes - before) as u64);
        found
    }

    /// Adds what one read of one segment gives.
    async fn read_bookie(&self, answer: &mut Answer) -> Result<()> {
        let offset = answer.fetched.next_offset();
        let (segment, seal) = self.first_segment(|seal| seal.next_offset > offset).ok_or_else(moved)?;
        let limits = ReadLimits {
            max_bytes: answer.limits.max_bytes - answer.size_bytes,
            max_messages: answer.limits.max_messages - answer.message_count(),
        };
        let _memory = self.context.read_bytes.acquire_many(limits.max_bytes.min(READ_BYTES) as u32).await;
        let entries = self.context.bookies.read_entries(&segment, ReadFrom::Offset(offset), seal.end, limits).await?;

        let before = answer.size_bytes;
        let last_bytes = entries.last().map_or(0, Entry::size_bytes);
        for entry in entries {
            if stored_batch(entry)?.is_some_and(|stored| !answer.add(stored)) {
                break;
            }
        }
        // Another read would most likely fetch a batch only to find that it does not fit.
        answer.full |= answer.size_bytes + 2 * last_bytes > answer.limits.max_bytes;
        self.context.metrics.bookie_read_bytes.inc_by((answer.size_bytes - before) as u64);
        Ok(())
    }

    /// The first segment whose confirmed part `reaches` what is sought, with that part's extent.
    fn first_segment(&self, reaches: impl Fn(&Seal) -> bool) -> Option<(Segment, Seal)> {
        // The tail is read first: it lets go of a segment only after the catalog has its seal.
        let recent = self.tail.borrow().as_ref()?.recent.iter().find(|(_, seal)| reaches(seal)).copied();
        let catalog = self.context.metadata.catalog();
        match catalog.first_sealed(self.id, LogKind::Messages, reaches) {
            Some(sealed) => Some((sealed.clone(), sealed.seal?)),
            None => recent.and_then(|(id, confirmed)| Some((catalog.segment(id)?.clone(), confirmed))),
        }
    }
}

/// The entry's batch, unless it holds none.
fn stored_batch(entry: Entry) -> Result<Option<StoredBatch>> {
    let Entry { header, payload } = entry;
    if payload.is_empty() {
        return Ok(None);
    }
    let damaged = |error| Error::new(ErrorCode::DataDamaged, format!("segment {}: {error}", header.segment));
    Ok(Some(StoredBatch { first_offset: header.contents.first_offset, batch: Batch::parse(payload).map_err(damaged)? }))
}

/// A fetch's answer while it is being filled.
struct Answer {
    fetched: Fetched,
    limits: FetchLimits,
    size_bytes: usize,
    full: bool,
}

impl Answer {
    /// Adds the next batch if it fits or is the first, and tells whether there is room for more.
    fn add(&mut self, stored: StoredBatch) -> bool {
        /// What protobuf puts around each batch, at most.
        const FRAMING_BYTES: usize = 32;

        let size_bytes = self.size_bytes + stored.batch.size_bytes() + FRAMING_BYTES;
        if size_bytes <= self.limits.max_bytes || self.fetched.batches.is_empty() {
            self.fetched.batches.push(stored);
            self.size_bytes = size_bytes;
        }
        self.full = size_bytes >= self.limits.max_bytes || self.message_count() >= self.limits.max_messages;
        !self.full
    }

    fn message_count(&self) -> usize {
        (self.fetched.next_offset() - self.fetched.offset) as usize
    }
}
