//! Opening, sealing, trimming and repairing segments.
//!
//! Within a log, numbers are never reused, sealed segments come before open ones, and a seal never changes. In the
//! message log, each seal starts at the offset where the one before it ended, or where a hole after that does.

use tidelog_proto::{EntryId, Epoch, Error, LogKind, NodeId, Release, SegmentId, Timestamp};

use super::{conflict, owned};
use crate::{Catalog, Change, NodeRole, Refusal, Seal, Segment};

const LARGEST_ENSEMBLE: usize = 5;

pub(super) fn open(draft: &mut Catalog, id: SegmentId, epoch: Epoch, ensemble: Vec<NodeId>) -> Result<(), Refusal> {
    let mut partition = owned(draft, id.partition, epoch)?;
    if draft.segment(id).is_some_and(|segment| segment.epoch == epoch && segment.ensemble == ensemble) {
        return Ok(());
    }
    if !LogKind::OWNED.contains(&id.log) {
        return Err(Error::invalid(format!("segment {id} is not in a log that an owner writes")).into());
    }
    let next = partition.next_segment(id.log);
    if id != next {
        return Err(conflict(format!("segment {id} cannot be opened: the log's next segment is {next}")));
    }
    check_ensemble(draft, &ensemble)?;
    partition.next_segments[id.log as usize] += 1;
    partition.upkeep.sleepers.take_if(|_| id.log == LogKind::Queues);
    draft.apply(Change::Partition(partition));
    draft.apply(Change::Segment(Segment { id, epoch, ensemble, seal: None, sealed_at: None, object: None }));
    Ok(())
}

pub(super) fn seal(
    draft: &mut Catalog,
    id: SegmentId,
    epoch: Epoch,
    seal: Seal,
    now: Timestamp,
) -> Result<(), Refusal> {
    let partition = owned(draft, id.partition, epoch)?;
    let is_empty = seal.end == EntryId(0);
    let segment = match draft.segment(id) {
        Some(open @ Segment { seal: None, .. }) => open.clone(),
        Some(sealed) if sealed.seal == Some(seal) => return Ok(()),
        // Only a segment that its writer's checkpoint covers is tiered or removed, and it may have been rewritten since.
        _ if id.log == LogKind::Messages && id.number < partition.upkeep.covered => return Ok(()),
        Some(_) => return Err(conflict(format!("segment {id} is sealed already, at another end"))),
        None if is_empty && draft.is_segment_deleted(id) => return Ok(()),
        None => return Err(conflict(format!("segment {id} does not exist"))),
    };
    if let Some(open) = draft.log(id.partition, id.log).rfind(|earlier| earlier.id < id).filter(|s| s.seal.is_none()) {
        return Err(conflict(format!("segment {} must be sealed before {id}", open.id)));
    }
    let continues_at = draft.sealed_end(&partition);
    if is_empty {
        draft.apply(Change::SegmentRemoved(id));
        return Ok(());
    }
    let Seal { first_offset, next_offset, .. } = seal;
    if id.log == LogKind::Messages && (first_offset != continues_at || next_offset < first_offset) {
        return Err(conflict(format!(
            "segment {id} must start at offset {continues_at}, and its seal says {first_offset} to {next_offset}"
        )));
    }
    let sealed_at = (id.log == LogKind::Messages && draft.format() >= Release::FORMAT_2).then_some(now);
    draft.apply(Change::Segment(Segment { seal: Some(seal), sealed_at, ..segment }));
    Ok(())
}

pub(super) fn record_checkpoint(
    draft: &mut Catalog,
    (keep, entry): (SegmentId, EntryId),
    covered: u64,
    keep_from: Option<u64>,
    epoch: Epoch,
) -> Result<(), Refusal> {
    let mut partition = owned(draft, keep.partition, epoch)?;
    match keep.log {
        LogKind::Messages | LogKind::Objects => {
            return Err(Error::invalid(format!("segment {keep} holds no checkpoints")).into());
        }
        LogKind::State => {
            partition.upkeep.checkpoint = partition.upkeep.checkpoint.max(Some((keep.number, entry)));
            partition.upkeep.covered = partition.upkeep.covered.max(covered);
            draft.apply(Change::Partition(partition));
        }
        LogKind::Queues => {}
    }
    let (before, keep) = (draft.clone(), SegmentId { number: keep.number.min(keep_from.unwrap_or(u64::MAX)), ..keep });
    for segment in before.log(keep.partition, keep.log).take_while(|old| old.id < keep && old.seal.is_some()) {
        draft.apply(Change::SegmentRemoved(segment.id));
    }
    Ok(())
}

pub(super) fn replace_member(draft: &mut Catalog, id: SegmentId, old: NodeId, new: NodeId) -> Result<(), Refusal> {
    let mut segment = sealed(draft, id)?;
    let place_of = |bookie| segment.ensemble.iter().position(|member| *member == bookie);
    let place = match (place_of(old), place_of(new)) {
        (Some(place), None) => place,
        (None, Some(_)) => return Ok(()),
        (Some(_), Some(_)) => return Err(conflict(format!("bookie {new} holds segment {id} already"))),
        (None, None) => return Err(conflict(format!("bookie {old} does not hold segment {id}"))),
    };
    check_bookie(draft, new)?;
    segment.ensemble[place] = new;
    draft.apply(Change::Segment(segment));
    Ok(())
}

/// An ensemble never shrinks, so once it has more than `members`, a request that was delayed can no longer succeed, and
/// its bookie may drop its copy.
pub(super) fn add_member(draft: &mut Catalog, id: SegmentId, members: usize, new: NodeId) -> Result<(), Refusal> {
    let mut segment = sealed(draft, id)?;
    if segment.ensemble.contains(&new) {
        return Ok(());
    }
    if segment.ensemble.len() != members || draft.members_wanted(&segment) == 0 {
        return Err(conflict(format!("segment {id} needs no member after its first {members}")));
    }
    check_bookie(draft, new)?;
    segment.ensemble.push(new);
    draft.apply(Change::Segment(segment));
    Ok(())
}

fn sealed(catalog: &Catalog, id: SegmentId) -> Result<Segment, Refusal> {
    let found = catalog.segment(id).filter(|segment| segment.seal.is_some()).cloned();
    found.ok_or_else(|| conflict(format!("segment {id} is still open, or does not exist")))
}

pub(super) fn check_ensemble(catalog: &Catalog, ensemble: &[NodeId]) -> Result<(), Refusal> {
    let repeats = |(place, bookie)| ensemble[..place].contains(bookie);
    if !(1..=LARGEST_ENSEMBLE).contains(&ensemble.len()) || ensemble.iter().enumerate().any(repeats) {
        return Err(Error::invalid(format!("an ensemble is 1 to {LARGEST_ENSEMBLE} different bookies")).into());
    }
    ensemble.iter().try_for_each(|bookie| check_bookie(catalog, *bookie))
}

fn check_bookie(catalog: &Catalog, id: NodeId) -> Result<(), Refusal> {
    match catalog.node(id) {
        Some(node) if node.role == NodeRole::Bookie => Ok(()),
        _ => Err(conflict(format!("{id} is not a registered bookie"))),
    }
}
