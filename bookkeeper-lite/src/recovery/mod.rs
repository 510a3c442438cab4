//! Takes a partition's logs over from its earlier owners: fence, find the end, copy, seal.
//!
//! Each partition recovers by itself, in plain steps. The fences and seals of all partitions that recover at one time
//! are gathered into shared calls below this level. A crash at any step leaves nothing to undo: no entry is served
//! from a segment until its seal is recorded, and the next owner starts again from the fence.

mod salvage;
mod tally;

use std::ops::Range;
use std::time::Duration;

use futures::StreamExt;
use futures::future::try_join_all;
use tidelog_metadata::{Command, MetadataError, Refusal, Seal, Segment};
use tidelog_proto::entry::EntryHeader;
use tidelog_proto::{EntryId, Epoch, LogKind, NodeId, Offset, PartitionId, SegmentId};
use tokio::sync::mpsc;

pub use self::salvage::examine;
use self::tally::{Plan, Tally};
use crate::client::{Bookies, FenceAnswer, Origin, ReadError, ReadFrom, ReadLimits, Stored};
use crate::seal::{log_end, seal_through, segment_start};

/// How long the first attempt waits for the rest of the ensemble in the hope of sparing a copy. Each later attempt
/// waits longer, so that a failed copy is followed by another majority.
const PATIENCE: Duration = Duration::from_millis(20);

const COPY_STEP_BYTES: u64 = 4 << 20;

/// Why an attempt at recovery failed.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum RecoveryError {
    /// Stop. After any other error, try again.
    #[error("the partition has a newer owner")]
    Deposed,
    #[error("no majority of the bookies of segment {0} can tell where it ends")]
    NoMajority(SegmentId),
    #[error("bookie {bookie} did not take a copy of segment {segment}")]
    CopyFailed { segment: SegmentId, bookie: NodeId },
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Metadata(MetadataError),
}

impl From<MetadataError> for RecoveryError {
    fn from(error: MetadataError) -> Self {
        match error {
            MetadataError::Refused(Refusal::Deposed) => Self::Deposed,
            other => Self::Metadata(other),
        }
    }
}

/// Seals every open segment of a partition that this node owns under `epoch`. `attempt` counts from 0.
pub async fn recover(
    bookies: &Bookies,
    partition: PartitionId,
    epoch: Epoch,
    attempt: u32,
) -> Result<(), RecoveryError> {
    if attempt > 0 {
        // A seal that went unanswered may have been recorded.
        bookies.metadata().sync().await?;
    }
    let recovery = Recovery { bookies, epoch, patience: PATIENCE * 2u32.pow(attempt.min(7)) };
    try_join_all(LogKind::OWNED.map(|log| recovery.seal_log(partition, log))).await.map(drop)
}

struct Recovery<'a> {
    bookies: &'a Bookies,
    epoch: Epoch,
    patience: Duration,
}

impl Recovery<'_> {
    async fn seal_log(&self, partition: PartitionId, log: LogKind) -> Result<(), RecoveryError> {
        let (open, mut offset) = {
            let catalog = self.bookies.metadata().catalog();
            // Under any later epoch, an open segment could be a live owner's.
            let owned = catalog.partition(partition).filter(|found| found.epoch == self.epoch);
            let owned = owned.ok_or(RecoveryError::Deposed)?;
            let mut open: Vec<_> =
                catalog.log(partition, log).rev().take_while(|s| s.seal.is_none()).cloned().collect();
            open.reverse();
            (open, log_end(&catalog, owned, log))
        };
        let last_headers = try_join_all(open.iter().map(|segment| self.settle(segment))).await?;
        for (segment, last) in open.iter().zip(last_headers) {
            let empty = Seal { first_offset: offset, next_offset: offset, ..Seal::default() };
            let seal = last.map_or(empty, |last| seal_through(segment_start(offset, &last), &last));
            self.bookies.metadata().propose(Command::SealSegment { id: segment.id, epoch: self.epoch, seal }).await?;
            offset = seal.next_offset;
        }
        Ok(())
    }

    /// Fixes the segment's end, gets all entries before it onto a majority, and returns the last one's header.
    async fn settle(&self, segment: &Segment) -> Result<Option<EntryHeader>, RecoveryError> {
        let Plan { end, holders, copies } = self.fence(segment).await?;
        assert!(holders.len() + copies.len() > segment.ensemble.len() / 2, "what is sealed is on a majority");
        let Some(last) = end.0.checked_sub(1).map(EntryId) else { return Ok(None) };
        let source = Segment { ensemble: holders, ..segment.clone() };
        let header =
            self.bookies.read_headers(&source, ReadFrom::Entry(last), end, ReadLimits::ONE).await?.swap_remove(0);
        assert_eq!((header.segment, header.entry), (segment.id, last), "a seal is made from the last entry");
        let entry_bytes = seal_through(Offset(0), &header).size_bytes.div_ceil(end.0);
        // Sealing before the copies are flushed would serve entries that one lost disk could take back.
        try_join_all(copies.into_iter().map(|(from, bookie)| self.copy(&source, from..end, entry_bytes, bookie)))
            .await?;
        Ok(Some(header))
    }

    async fn fence(&self, segment: &Segment) -> Result<Plan, RecoveryError> {
        let mut answers = self.bookies.fence(segment, self.epoch);
        let mut tally = Tally::new(segment.ensemble.len());
        loop {
            let answer = match tally.plan() {
                None => answers.next().await.ok_or(RecoveryError::NoMajority(segment.id))?,
                Some(plan) if plan.copies.is_empty() => return Ok(plan),
                Some(plan) => match tokio::time::timeout(self.patience, answers.next()).await {
                    Ok(Some(answer)) => answer,
                    Ok(None) | Err(_) => return Ok(plan),
                },
            };
            match answer {
                (bookie, FenceAnswer::Holds(end)) => tally.handle_holding(bookie, end),
                (_, FenceAnswer::CannotTell) => {}
                (_, FenceAnswer::Superseded) => return Err(RecoveryError::Deposed),
            }
        }
    }

    /// `entry_bytes` is the size of an average entry, so that a small copy takes little of the shared memory.
    async fn copy(
        &self,
        source: &Segment,
        entries: Range<EntryId>,
        entry_bytes: u64,
        bookie: NodeId,
    ) -> Result<(), RecoveryError> {
        let (Range { start: mut next, end }, (ack_sender, mut acks)) = (entries, mpsc::unbounded_channel());
        while next < end {
            let step_bytes = (2 * entry_bytes * (end - next)).min(COPY_STEP_BYTES);
            let _memory = self.bookies.copy_bytes.acquire_many(step_bytes as u32).await;
            let limits = ReadLimits::bytes(step_bytes as usize);
            let entries = self.bookies.read_entries(source, ReadFrom::Entry(next), end, limits).await?;
            let count = entries.len();
            entries.into_iter().for_each(|entry| self.bookies.append(bookie, entry, Origin::Copy, &ack_sender));
            for _ in 0..count {
                if acks.recv().await.is_none_or(|ack| ack.stored != Stored::Yes) {
                    return Err(RecoveryError::CopyFailed { segment: source.id, bookie });
                }
            }
            next += count as u64;
        }
        Ok(())
    }
}
