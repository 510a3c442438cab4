//! Removes a partition's oldest segments once its topic no longer has to keep them, or their messages are deleted.

use tidelog_proto::{LogKind, Offset, PartitionId, Release, Timestamp};

use super::{aside, ask_for_seal, claims};
use crate::control::topic_deleted;
use crate::{Catalog, Change, Partition, Refusal, Segment};

/// Bounds one proposal. The removals bring the partition up for another look.
const SEGMENTS_AT_ONCE: usize = 1_000;

/// Removes what is due, and returns when the oldest segment that stays will be.
pub(super) fn expire(draft: &mut Catalog, id: PartitionId, now: Timestamp) -> Option<Timestamp> {
    let settings = draft.settings_of(id)?;
    if settings.drop_settled
        && let Some(settled) = settled_by_all(draft, id)
    {
        hide(draft, id, settled).ok()?;
    }
    aside::forget_settled(draft, id);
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
        if settings.size_limit().is_some_and(|limit| kept_bytes >= limit) {
            aside::cut_off(draft, id, seal.next_offset);
        } else if !has_served(&before, partition, segment, now) || partition.defers(segment) {
            // A floor that rises brings the partition up for another look, and so does the end of a claim.
            return expires_at(&before, segment).filter(|expiry| now < *expiry);
        }
        remove_oldest(draft, segment);
    }
    None
}

/// Whether a sealed segment has no message left that must be kept, but for deferred ones.
pub(super) fn has_served(catalog: &Catalog, partition: &Partition, segment: &Segment, now: Timestamp) -> bool {
    let Some(seal) = segment.seal else { return false };
    let is_deleted = seal.first_offset < partition.start && seal.next_offset <= partition.start;
    let has_expired = expires_at(catalog, segment).is_some_and(|expiry| expiry <= now);
    is_deleted || (has_expired && catalog.holding_back(partition.id, seal.next_offset).next().is_none())
}

fn expires_at(catalog: &Catalog, segment: &Segment) -> Option<Timestamp> {
    Some(segment.ages_from()?.plus(catalog.settings_of(segment.id.partition)?.age_limit()?))
}

/// The offset before which every subscription has settled all. Any consumer may open a temporary subscription, at any
/// position, so those only hold messages back, and never let any go by themselves.
fn settled_by_all(catalog: &Catalog, id: PartitionId) -> Option<Offset> {
    let topic = catalog.partition(id)?.topic;
    catalog.kept_subscriptions_of(topic).find(|subscription| !subscription.is_temporary)?;
    catalog.kept_subscriptions_of(topic).map(|subscription| catalog.passed(id, subscription.key.1)).min()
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

pub(super) fn remove_oldest(draft: &mut Catalog, segment: &Segment) {
    let (id, seal) = (segment.id.partition, segment.seal.unwrap_or_default());
    claims::revoke_through(draft, id, segment.id.number);
    draft.apply(Change::SegmentRemoved(segment.id));
    if let Some(partition) = draft.partition(id) {
        let start = partition.start.max(seal.next_offset);
        draft.apply(Change::Partition(starting_at(partition, seal.next_offset, start)));
    }
}

/// Deletes the messages before `start`, whoever waits for them.
pub(in crate::control) fn move_start(draft: &mut Catalog, id: PartitionId, start: Offset) -> Result<(), Refusal> {
    aside::cut_off(draft, id, start);
    hide(draft, id, start)
}

/// Hides the messages before `start` at once. Each segment goes when it has nothing else, and may be removed.
fn hide(draft: &mut Catalog, id: PartitionId, start: Offset) -> Result<(), Refusal> {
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
