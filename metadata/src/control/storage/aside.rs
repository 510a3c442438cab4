//! Keeps queues' deferrals, and sets their messages aside before retention takes the segment: see `catalog/deferrals.rs`.

use std::collections::BTreeMap;

use tidelog_proto::{LogKind, Offset, PartitionId, SubscriptionId, Timestamp, TopicId};

use super::claims::{self, Job};
use super::retention;
use crate::control::conflict;
use crate::{Catalog, Change, Claim, Deferral, Object, Refusal, Seal, Segment, Upkeep, Work};

/// Takes a queue's word, unless it has said more before.
pub(in crate::control) fn defer(draft: &mut Catalog, id: PartitionId, subscription: SubscriptionId, mut new: Deferral) {
    let Some(start) = draft.partition(id).map(|partition| partition.start_for(subscription)) else { return };
    if new.end >= draft.passed(id, subscription) {
        // The queue may not have heard of a deletion yet.
        new.cut_off(start);
        edit(draft, id, |upkeep| _ = upkeep.deferrals.insert(subscription, new));
    }
}

/// Drops a deferral that has nothing left before `floor`.
pub(in crate::control) fn overtake(draft: &mut Catalog, id: PartitionId, subscription: SubscriptionId, floor: Offset) {
    edit_deferrals(draft, id, |deferrals| deferrals.retain(|of, deferral| *of != subscription || deferral.end > floor));
}

/// After a seek, a queue needs all that the log has. What it had deferred stays until it has counted what it skips.
pub(in crate::control) fn rewind(draft: &mut Catalog, id: PartitionId, subscription: SubscriptionId) {
    let start = draft.partition(id).map(|partition| partition.start).unwrap_or_default();
    edit_deferrals(draft, id, |deferrals| {
        _ = deferrals.entry(subscription).and_modify(|it| it.end = it.end.min(start))
    });
}

/// Deletes deferred messages, as a deletion or a limit on size does any other.
pub(super) fn cut_off(draft: &mut Catalog, id: PartitionId, offset: Offset) {
    edit_deferrals(draft, id, |deferrals| deferrals.values_mut().for_each(|deferral| deferral.cut_off(offset)));
}

/// Drops the objects whose messages nobody waits for any more.
pub(super) fn forget_settled(draft: &mut Catalog, id: PartitionId) {
    if let Some(partition) = draft.partition(id).filter(|it| !it.upkeep.set_aside.is_empty()).cloned() {
        edit(draft, id, |upkeep| upkeep.set_aside.retain(|segment| partition.defers(segment)));
    }
}

/// Comes with whatever may make a subscription need more than a claim's holder has been told.
pub(in crate::control) fn revoke(draft: &mut Catalog, topic: TopicId) {
    let is_of_topic = |claim: &&Claim| draft.partition(claim.partition).is_some_and(|it| it.topic == topic);
    let claims = draft.claims().filter(|claim| claim.work == Work::SetAside).filter(is_of_topic);
    claims.map(|claim| claim.id).collect::<Vec<_>>().into_iter().for_each(|id| claims::revoke(draft, id));
}

/// The oldest segment, if it would have gone but for deferred messages.
pub(super) fn due(catalog: &Catalog, id: PartitionId, now: Timestamp) -> Option<Job> {
    let (partition, oldest) = (catalog.partition(id)?, catalog.log(id, LogKind::Messages).next()?);
    let is_object = oldest.object.is_some_and(|object| object.manifest.is_none());
    (is_object && partition.defers(oldest) && retention::has_served(catalog, partition, oldest, now))
        .then_some(Job { work: Work::SetAside, segments: oldest.id.number..=oldest.id.number })
}

/// Puts an object in the place of its claim's segment, and of those set aside from the number `first` on.
pub(super) fn store(
    draft: &mut Catalog,
    claim: &Claim,
    first: u64,
    (seal, object): (Seal, Object),
    now: Timestamp,
) -> Result<(), Refusal> {
    let is_still_due = due(draft, claim.partition, now).is_some_and(|job| job.segments == claim.segments);
    let oldest = draft.segment(claim.segment(*claim.segments.end())).filter(|_| is_still_due).cloned();
    let fits = |oldest: &Segment| oldest.seal.is_some_and(|it| it.next_offset == seal.next_offset);
    if !oldest.as_ref().is_none_or(fits) || object.claim != claim.id {
        return Err(conflict(format!("the object does not match the segment of claim {}", claim.id)));
    }
    draft.apply(Change::ClaimRemoved(claim.id));
    // Otherwise the object is left to a sweep.
    if let Some(oldest) = oldest {
        retention::remove_oldest(draft, &oldest);
        edit(draft, claim.partition, |upkeep| {
            upkeep.set_aside.retain(|earlier| earlier.id.number < first);
            upkeep.set_aside.push(Segment { seal: Some(seal), object: Some(object), ..oldest });
        });
    }
    Ok(())
}

/// Costs nothing in a partition that has none.
fn edit_deferrals(draft: &mut Catalog, id: PartitionId, change: impl FnOnce(&mut BTreeMap<SubscriptionId, Deferral>)) {
    if draft.partition(id).is_some_and(|partition| !partition.upkeep.deferrals.is_empty()) {
        edit(draft, id, |upkeep| change(&mut upkeep.deferrals));
    }
}

fn edit(draft: &mut Catalog, id: PartitionId, edit: impl FnOnce(&mut Upkeep)) {
    let Some(mut partition) = draft.partition(id).cloned() else { return };
    edit(&mut partition.upkeep);
    if draft.partition(id) != Some(&partition) {
        draft.apply(Change::Partition(partition));
    }
}
