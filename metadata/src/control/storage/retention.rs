//! Removes a partition's oldest segments once its topic no longer has to keep them, or their messages are deleted.

use tidelog_proto::{LogKind, Offset, PartitionId, Release, Timestamp};

use super::{ask_for_seal, claims};
use crate::control::topic_deleted;
use crate::{Catalog, Change, Partition, Refusal, Seal, Segment};

/// Bounds one proposal. The removals bring the partition up for another look.
const SEGMENTS_AT_ONCE: usize = 1_000;

/// Removes what is due, and returns when the oldest segment that stays will be.
pub(super) fn expire(draft: &mut Catalog, id: PartitionId, now: Timestamp) -> Option<Timestamp> {
    let settings = draft.settings_of(id)?;
    if settings.drop_settled
        && let Some(settled) = settled_by_all(draft, id)
    {
        move_start(draft, id, settled).ok()?;
    }
    if settings.age_limit().is_some() {
        date_undated(draft, id, now);
    }
    if has_deleted_messages_on_a_full_bookie(draft, id) {
        ask_for_seal(draft, id);
    }
    let before = draft.clone();
    let partition = before.partition(id)?;
    let sealed = || before.log(id, LogKind::Messages).map_while(|segment| Some((segment, segment.seal?)));
    let mut kept_bytes: u64 = settings.size_limit().map_or(0, |_| sealed().map(|(_, seal)| seal.size_bytes).sum());

    let covered = sealed().take_while(|(segment, _)| segment.id.number < partition.upkeep.covered);
    for (segment, seal) in covered.take(SEGMENTS_AT_ONCE) {
        kept_bytes = kept_bytes.saturating_sub(seal.size_bytes);
        let expires_at = settings.age_limit().zip(segment.ages_from()).map(|(limit, since)| since.plus(limit));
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

/// The offset before which every subscription has settled all. Any consumer may open a temporary subscription, at any
/// position, so those only hold messages back, and never let any go by themselves.
fn settled_by_all(catalog: &Catalog, id: PartitionId) -> Option<Offset> {
    let topic = catalog.partition(id)?.topic;
    catalog.subscriptions_of(topic).find(|subscription| !subscription.is_temporary)?;
    catalog.subscriptions_of(topic).map(|subscription| catalog.floor(id, subscription.key.1).offset).min()
}

/// A segment that was recovered, or sealed before format 2, has only a broker's time. Where that lies ahead of the
/// cluster's clock, its age counts from now.
fn date_undated(draft: &mut Catalog, id: PartitionId, now: Timestamp) {
    let before = draft.clone();
    let is_ahead = |segment: &&Segment| segment.sealed_at.is_none() && segment.ages_from() > Some(now);
    if before.format() >= Release::FORMAT_2 {
        for segment in before.log(id, LogKind::Messages).filter(is_ahead) {
            draft.apply(Change::Segment(Segment { sealed_at: Some(now), ..segment.clone() }));
        }
    }
}

/// Whether the open segment holds space that is needed, and that only a seal can free.
fn has_deleted_messages_on_a_full_bookie(catalog: &Catalog, id: PartitionId) -> bool {
    let open = catalog.log(id, LogKind::Messages).next_back().filter(|segment| segment.seal.is_none());
    open.is_some_and(|open| catalog.full_members(open).next().is_some())
        && catalog.partition(id).is_some_and(|partition| partition.start > catalog.sealed_end(partition))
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
