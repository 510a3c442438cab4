//! Removes a partition's oldest segments once its topic no longer has to keep them, or their messages are deleted.

use tidelog_proto::{LogKind, Offset, PartitionId, Timestamp};

use super::claims;
use crate::control::topic_deleted;
use crate::{Catalog, Change, Partition, Refusal, Seal, Segment};

/// Bounds one proposal. The removals bring the partition up for another look.
const SEGMENTS_AT_ONCE: usize = 1_000;

/// Removes what is due, and returns when the oldest segment that stays will be.
pub(super) fn expire(draft: &mut Catalog, id: PartitionId, now: Timestamp) -> Option<Timestamp> {
    let settings = draft.settings_of(id)?;
    let floors = draft.subscriptions_of(draft.partition(id)?.topic).map(|it| draft.floor(id, it.key.1).offset);
    if let Some(settled) = floors.min().filter(|_| settings.drop_settled) {
        move_start(draft, id, settled).ok()?;
    }
    let before = draft.clone();
    let partition = before.partition(id)?;
    let sealed = || before.log(id, LogKind::Messages).map_while(|segment| Some((segment, segment.seal?)));
    let mut kept_bytes: u64 = settings.size_limit().map_or(0, |_| sealed().map(|(_, seal)| seal.size_bytes).sum());

    let covered = sealed().take_while(|(segment, _)| segment.id.number < partition.upkeep.covered);
    for (segment, seal) in covered.take(SEGMENTS_AT_ONCE) {
        kept_bytes = kept_bytes.saturating_sub(seal.size_bytes);
        let expires_at = settings.age_limit().map(|limit| seal.appended_at.plus(limit));
        let is_deleted = seal.first_offset < partition.start && seal.next_offset <= partition.start;
        let is_surplus = is_deleted || settings.size_limit().is_some_and(|limit| kept_bytes >= limit);
        if !is_surplus && expires_at.is_none_or(|expiry| now < expiry) {
            return expires_at;
        }
        // A floor that rises brings the partition up for another look.
        if !is_surplus && before.holding_back(id, seal.next_offset).next().is_some() {
            return None;
        }
        remove_oldest(draft, segment, seal);
    }
    None
}

fn remove_oldest(draft: &mut Catalog, segment: &Segment, seal: Seal) {
    let id = segment.id.partition;
    claims::revoke_through(draft, id, segment.id.number);
    draft.apply(Change::SegmentRemoved(segment.id));
    if let Some(partition) = draft.partition(id) {
        let start = partition.start.max(seal.next_offset);
        draft.apply(Change::Partition(starting_at(partition, seal.next_offset, start)));
    }
}

/// Hides the messages before `start` at once. Each segment goes when it has nothing else, and may be removed.
pub(in crate::control) fn move_start(draft: &mut Catalog, id: PartitionId, start: Offset) -> Result<(), Refusal> {
    let partition = draft.partition(id).ok_or_else(topic_deleted)?;
    if start > partition.start {
        draft.apply(Change::Partition(starting_at(partition, partition.base(), start)));
    }
    Ok(())
}

fn starting_at(partition: &Partition, base: Offset, start: Offset) -> Partition {
    let mut moved = Partition { start, ..partition.clone() };
    moved.upkeep.hidden = start - base;
    moved
}
