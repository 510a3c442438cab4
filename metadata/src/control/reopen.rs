//! Accepts a loss: cuts segments whose majority is gone for good down to what is left of them.

use tidelog_proto::{EntryId, Epoch, LogKind, PartitionId};

use super::conflict;
use super::storage::{claims, manifests};
use crate::{Catalog, Change, Recalled, Refusal, Salvage, Segment, Upkeep};

pub(super) fn reopened(
    catalog: &Catalog,
    id: PartitionId,
    salvages: &[Salvage],
    recalled: &[Recalled],
) -> Result<Catalog, Refusal> {
    let mut partition = catalog.partition(id).cloned().ok_or(Refusal::Deposed)?;
    let wanted = |salvage: &Salvage| (salvage.seal.end > EntryId(0)).then_some(Some(salvage.seal));
    let found = |Salvage { segment, .. }: &Salvage| {
        catalog.manifest_with(*segment).or(catalog.segment(*segment)).map(|it| it.seal)
    };
    let mut draft = catalog.clone();
    let is_given_up = |it: &mut Segment| salvages.iter().any(|salvage| salvage.segment == it.id);
    let set_aside: Vec<_> = partition.upkeep.set_aside.extract_if(.., is_given_up).map(|it| it.id).collect();
    if !set_aside.is_empty() {
        draft.apply(Change::Partition(partition.clone()));
    }
    let salvages: Vec<_> = salvages.iter().filter(|it| !set_aside.contains(&it.segment)).cloned().collect();
    if salvages.iter().all(|salvage| found(salvage) == wanted(salvage)) {
        return Ok(draft);
    }
    recalled.iter().try_for_each(|recalled| manifests::take_out(&mut draft, id, recalled))?;
    let is_as_it_was = |salvage: &Salvage| {
        let segment = draft.segment(salvage.segment).filter(|segment| segment.id.partition == id);
        segment.is_some_and(|segment| {
            segment.seal == salvage.was && (segment.object.is_none() || wanted(salvage).is_none())
        })
    };
    let open: Vec<_> = draft.log(id, LogKind::Messages).filter(|segment| segment.seal.is_none()).collect();
    let closed = open.iter().filter(|segment| salvages.iter().any(|salvage| salvage.segment == segment.id)).count();
    if !salvages.iter().all(is_as_it_was) || (closed != 0 && closed != open.len()) {
        return Err(conflict("the partition has changed since it was examined; run the command again".to_owned()));
    }

    let end = draft.sealed_end(&partition);
    for salvage in &salvages {
        match draft.segment(salvage.segment).cloned().zip(wanted(salvage)) {
            Some((segment, seal)) => draft.apply(Change::Segment(Segment { seal, ..segment })),
            None => draft.apply(Change::SegmentRemoved(salvage.segment)),
        }
    }
    // Of an open segment nobody knows how far it got, so the offsets that it may have given out are passed over.
    let end = if closed == 0 { end } else { end.max(draft.sealed_end(&partition)) + Upkeep::JUMP };
    partition = draft.with_holes(partition, end);
    if salvages.iter().any(|salvage| salvage.segment.log == LogKind::State) {
        (partition.upkeep.checkpoint, partition.upkeep.covered) = (None, 0);
    }
    partition.upkeep.losses += 1;
    partition.upkeep.sleepers = None;
    partition.epoch = Epoch(partition.epoch.0 + 1);
    draft.apply(Change::Partition(partition));
    claims::revoke_through(&mut draft, id, u64::MAX);
    Ok(draft)
}
