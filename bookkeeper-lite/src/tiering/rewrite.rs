//! Writes one new object in the place of some old ones. All kinds of rewrite differ only in what they keep.

use futures::TryStreamExt;
use tidelog_metadata::{Claim, Seal};
use tidelog_proto::entry::Entry;
use tidelog_proto::{EntryId, Offset, Timestamp};

use super::Failure;
use super::parts::Tiered;
use super::worker::{Worker, describe};

/// What a rewrite keeps of one block.
#[derive(Default)]
pub(super) struct Kept {
    pub entries: Vec<Entry>,
    pub oldest_tombstone: Option<Timestamp>,
}

pub(super) async fn merge(worker: &Worker, claim: &Claim) -> Result<(), Failure> {
    keep_all(worker, claim, 1).await
}

pub(super) async fn transfer(worker: &Worker, claim: &Claim) -> Result<(), Failure> {
    keep_all(worker, claim, 0).await
}

async fn keep_all(worker: &Worker, claim: &Claim, added_levels: u32) -> Result<(), Failure> {
    let inputs = claimed(worker, claim);
    let level = inputs.first().ok_or(Failure::Gone)?.object.level + added_levels;
    let oldest_tombstone = inputs.iter().filter_map(|input| input.object.oldest_tombstone).min();
    rewrite(worker, (claim, 0), &inputs, level, |entries| async move { Ok(Kept { entries, oldest_tombstone }) }).await
}

/// The segments that a claim is on.
pub(super) fn claimed(worker: &Worker, claim: &Claim) -> Vec<Tiered> {
    let catalog = worker.metadata.catalog();
    worker.claimed(claim).iter().map_while(|segment| Tiered::new(&catalog, segment)).collect()
}

/// Replaces `inputs`, which are in order, with one object of what `keep` leaves of each block. It has this `place` among
/// the objects of its claim.
pub(super) async fn rewrite<F: Future<Output = Result<Kept, Failure>>>(
    worker: &Worker,
    (claim, place): (&Claim, usize),
    inputs: &[Tiered],
    level: u32,
    keep: impl Fn(Vec<Entry>) -> F,
) -> Result<(), Failure> {
    let (Some(first), Some(last)) = (inputs.first(), inputs.last()) else { return Err(Failure::Gone) };
    let id = last.name.segment;
    let _memory = worker.room_for(inputs.iter().map(|input| input.object.size_bytes).sum()).await;
    let mut writer = worker.start(claim, id, place).await?;
    let mut seal = Seal { end: EntryId(0), size_bytes: 0, first_offset: first.seal.first_offset, ..last.seal };
    let mut oldest_tombstone = None;

    for input in inputs {
        let mut blocks = worker.parts.blocks(input, Offset(0)).await?;
        while let Some(entries) = blocks.try_next().await? {
            let kept = keep(entries).await?;
            oldest_tombstone = oldest_tombstone.into_iter().chain(kept.oldest_tombstone).min();
            // An entry that only advanced a sequence has done its work: a checkpoint covers it.
            for Entry { header, payload } in kept.entries.into_iter().filter(|entry| !entry.payload.is_empty()) {
                let entry = Entry::new(id, seal.end, seal.size_bytes, header.contents, payload);
                (seal.end, seal.size_bytes) = (seal.end + 1, seal.size_bytes + entry.size_bytes() as u64);
                writer.push(&entry).await?;
            }
        }
    }
    let mut index = describe(&worker.metadata.catalog(), claim, first.name.segment.number, id.number, seal)?;
    (index.0.level, index.0.oldest_tombstone) = (level, oldest_tombstone.map(|time: Timestamp| time.0));
    let checkpoint = if index.0.is_set_aside { None } else { worker.parts.checkpoint(last).await? };
    let written = writer.finish(index, worker.copy_of(checkpoint, seal)).await?;
    worker.record(written).await
}
