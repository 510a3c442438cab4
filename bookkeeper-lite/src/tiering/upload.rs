//! Makes an object of a sealed segment, entry for entry.

use tidelog_metadata::{Claim, Seal, Segment};
use tidelog_proto::entry::Entry;
use tidelog_proto::{EntryId, LogKind, PartitionId, SegmentId};

use super::Failure;
use super::outcomes::Outcomes;
use super::worker::{Worker, describe};
use crate::store::Query;
use crate::{ReadError, ReadFrom, ReadLimits, seal_through};

const STEP_BYTES: usize = 2 << 20;

pub(super) async fn run(worker: &Worker, claim: &Claim) -> Result<(), Failure> {
    let id = claim.segment(*claim.segments.start());
    let segment = worker.metadata.catalog().segment(id).cloned().ok_or(Failure::Gone)?;
    let seal = segment.seal.ok_or(Failure::Gone)?;
    let _memory = worker.room_for(seal.size_bytes).await;

    let checkpoint = checkpoint(worker, id.partition).await?;
    let outcomes =
        || checkpoint.as_ref().and_then(|it| Outcomes::before(seal.next_offset, it)).ok_or(Failure::Undecided(id));
    let outcomes = seal.has_transactions.then(outcomes).transpose()?;
    let mut writer = worker.start(claim, id, 0).await?;
    let mut written = Seal { first_offset: seal.first_offset, next_offset: seal.first_offset, ..Seal::default() };
    while written.end < seal.end {
        for entry in read(worker, &segment, written.end, seal.end).await? {
            if (entry.header.entry, entry.header.contents.first_offset) != (written.end, written.next_offset) {
                return Err(Failure::NotAsSealed(id));
            }
            let entry = outcomes.iter().fold(entry, |entry, outcomes| outcomes.apply(entry));
            writer.push(&entry).await?;
            written = seal_through(seal.first_offset, &entry.header);
        }
    }
    if written != seal {
        return Err(Failure::NotAsSealed(id));
    }
    let index = describe(&worker.metadata.catalog(), claim, id.number, id.number, seal)?;
    let written = writer.finish(index, worker.copy_of(checkpoint, seal)).await?;
    worker.record(written).await
}

/// From this bookie's disk if it can, and otherwise from any other member.
async fn read(worker: &Worker, segment: &Segment, from: EntryId, end: EntryId) -> Result<Vec<Entry>, ReadError> {
    match worker.store.read(Query::entries(segment.id, from..end, STEP_BYTES)).await {
        Ok(entries) if !entries.is_empty() => Ok(entries),
        _ => worker.bookies.read_entries(segment, ReadFrom::Entry(from), end, ReadLimits::bytes(STEP_BYTES)).await,
    }
}

/// The partition's newest recorded checkpoint, unless every copy of it is damaged.
async fn checkpoint(worker: &Worker, partition: PartitionId) -> Result<Option<Entry>, ReadError> {
    let newest = || {
        let catalog = worker.metadata.catalog();
        let (number, entry) = catalog.partition(partition)?.upkeep.checkpoint?;
        Some((catalog.segment(SegmentId { partition, log: LogKind::State, number })?.clone(), entry))
    };
    loop {
        let Some((segment, entry)) = newest() else { return Ok(None) };
        match read(worker, &segment, entry, entry + 1).await {
            Ok(mut entries) => return Ok(entries.pop()),
            // A newer one has been recorded, and this one's segment has gone.
            Err(_) if newest().is_some_and(|(now, _)| now.id != segment.id) => {}
            Err(error) if error.is_damage() => return Ok(None),
            Err(error) => return Err(error),
        }
    }
}
