//! Finds out what is left of a partition whose take-over can never finish, or whose data no bookie has whole.
//!
//! Nothing is changed here. A bookie that does not answer counts as gone for good, which only an operator can know.

use futures::StreamExt;
use futures::future::try_join_all;
use tidelog_metadata::{Catalog, Partition, Salvage, Seal, Segment, majority_of};
use tidelog_proto::{EntryId, Epoch, LogKind};

use super::RecoveryError;
use crate::client::{Bookies, FenceAnswer, ReadFrom, ReadLimits};
use crate::seal::seal_through;

const STEP_BYTES: usize = 1 << 20;

/// The segments that must be cut down before the partition can serve all that it lists. None if it is sound.
pub async fn examine(
    bookies: &Bookies,
    catalog: &Catalog,
    partition: &Partition,
) -> Result<Vec<Salvage>, RecoveryError> {
    let logs = LogKind::OWNED.into_iter().flat_map(|log| catalog.log(partition.id, log));
    let (listed, segments): (Vec<_>, Vec<_>) = logs.filter_map(|it| Some((it, catalog.as_on_bookies(it)?))).unzip();
    let holdings = try_join_all(segments.iter().map(|segment| holdings(bookies, segment, partition.epoch))).await?;
    let examined = || segments.iter().zip(&holdings);

    let is_broken = |(segment, ends): &(&&Segment, &Vec<EntryId>)| match segment.seal {
        Some(seal) => ends.iter().all(|end| *end < seal.end),
        None => ends.len() < majority_of(segment.ensemble.len()),
    };
    // Where one open segment ends decides where the next begins, so they are settled together.
    let open_logs: Vec<_> =
        examined().filter(is_broken).filter(|(s, _)| s.seal.is_none()).map(|(s, _)| s.id.log).collect();
    let mut salvages = Vec::new();
    for (found @ (segment, ends), listed) in examined().zip(listed) {
        if is_broken(&found) || (segment.seal.is_none() && open_logs.contains(&segment.id.log)) {
            let seal = readable(bookies, segment, ends.iter().max().copied().unwrap_or_default()).await;
            // Each copy may be damaged in another place, and then repair makes them whole.
            if Some(seal) != segment.seal {
                // An object's index is at its end, so no part of one can be kept.
                let seal = if listed.object.is_some() { Seal::default() } else { seal };
                salvages.push(Salvage { segment: listed.id, was: listed.seal, seal });
            }
        }
    }
    Ok(salvages)
}

/// Where each member's sound copy ends, for those that can tell. A fence at the present epoch stops no present owner.
async fn holdings(bookies: &Bookies, segment: &Segment, epoch: Epoch) -> Result<Vec<EntryId>, RecoveryError> {
    let (mut answers, mut ends) = (bookies.fence(segment, epoch), Vec::new());
    while let Some((_, answer)) = answers.next().await {
        match answer {
            FenceAnswer::Holds(end) => ends.push(end),
            FenceAnswer::CannotTell => {}
            FenceAnswer::Superseded => return Err(RecoveryError::Deposed),
        }
    }
    Ok(ends)
}

/// The longest prefix that can be read, from whichever members. One of them has all before `known`.
async fn readable(bookies: &Bookies, segment: &Segment, known: EntryId) -> Seal {
    let end = segment.seal.map_or(EntryId(u64::MAX), |seal| seal.end);
    let read = |from| bookies.read_entries(segment, ReadFrom::Entry(from), end, ReadLimits::bytes(STEP_BYTES));
    let Some(first) = read(EntryId(0)).await.ok().and_then(|entries| entries.into_iter().next()) else {
        return Seal::default();
    };
    let mut seal = seal_through(first.header.contents.first_offset, &first.header);
    let mut next = seal.end.max(EntryId(known.0.saturating_sub(1)));
    while next < end
        && let Some(last) = read(next).await.ok().and_then(|mut entries| entries.pop())
    {
        seal = seal_through(seal.first_offset, &last.header);
        next = seal.end;
    }
    seal
}
