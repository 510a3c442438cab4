//! Copies the deferred messages of a segment that retention is about to take into an object of their own.

use std::ops::Range;
use std::sync::Arc;

use tidelog_metadata::Claim;
use tidelog_proto::batch::Batch;
use tidelog_proto::entry::Entry;
use tidelog_proto::{Offset, Result};

use super::Failure;
use super::parts::Tiered;
use super::rewrite::{self, Kept};
use super::worker::Worker;

/// What has been set aside before is written again with the new messages: always up to the first size, and never beyond
/// the second.
const JOINED_BYTES: (u64, u64) = (1 << 20, 1 << 30);

pub(super) async fn run(worker: &Worker, claim: &Claim) -> Result<(), Failure> {
    let (catalog, segment) = (worker.metadata.catalog(), rewrite::claimed(worker, claim).pop().ok_or(Failure::Gone)?);
    let partition = catalog.partition(claim.partition).ok_or(Failure::Gone)?;
    let deferred: Arc<[_]> = partition.deferred().cloned().collect();
    let mut inputs: Vec<_> = partition.upkeep.set_aside.iter().filter_map(|it| Tiered::new(&catalog, it)).collect();
    drop(catalog);
    inputs.drain(..inputs.len() - joined(inputs.iter().rev().map(|input| input.object.size_bytes)));
    inputs.push(segment);
    tracing::debug!(partition = %claim.partition, "deferred messages are being set aside");
    let keep = |entries| {
        let deferred = deferred.clone();
        async move { Ok(worker.env.compute(move || sift(entries, &deferred)).await?) }
    };
    rewrite::rewrite(worker, (claim, 0), &inputs, 0, keep).await
}

/// How many objects of these sizes, newest first, are to be written again. Each that stays is more than twice as large
/// as the next, so they are few, and a message is copied only a few times once there is a mebibyte of them.
fn joined(sizes: impl Iterator<Item = u64>) -> usize {
    let (mut count, mut total_bytes) = (0, 0);
    for size_bytes in sizes {
        if count > 0 && (size_bytes > 2 * total_bytes || total_bytes + size_bytes > JOINED_BYTES.1) {
            break;
        }
        (count, total_bytes) = (count + 1, total_bytes + size_bytes);
    }
    if count > 1 || total_bytes <= JOINED_BYTES.0 { count } else { 0 }
}

fn sift(entries: Vec<Entry>, deferred: &[Range<Offset>]) -> Result<Kept> {
    let mut kept = Kept::default();
    for Entry { header, payload } in entries.into_iter().filter(|entry| !entry.payload.is_empty()) {
        let (first, next) = (header.contents.first_offset, header.contents.next_offset);
        let near: Vec<_> = deferred.iter().filter(|range| range.start < next && first < range.end).collect();
        if near.is_empty() {
            continue;
        }
        let batch = Batch::parse(payload)?.compacted(|delta, message| {
            message.deliver_at.is_some() && near.iter().any(|range| range.contains(&(first + u64::from(delta))))
        })?;
        kept.entries.extend(batch.map(|it| Entry::new(header.segment, header.entry, 0, header.contents, it.into())));
    }
    Ok(kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_year_of_hourly_segments_leaves_few_objects_and_copies_each_message_a_few_times() {
        let (each_bytes, mut sizes, mut written_bytes) = (100_000, Vec::<u64>::new(), 0);
        for _ in 0..24 * 365 {
            let taken = sizes.split_off(sizes.len() - joined(sizes.iter().rev().copied()));
            sizes.push(taken.iter().sum::<u64>() + each_bytes);
            written_bytes += sizes[sizes.len() - 1];
            assert!(sizes.len() <= 10, "{sizes:?}");
        }
        assert!(written_bytes <= 20 * sizes.iter().sum::<u64>(), "{written_bytes}");
    }
}
