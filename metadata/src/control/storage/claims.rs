//! Granting and ending claims, and recording the objects that they write.
//!
//! A claim is a lock on its segments and a name for its objects. Once it has ended nothing is recorded under it, so
//! whatever the bucket holds under its name, and the catalog does not, may be deleted.

use std::ops::RangeInclusive;
use std::time::Duration;

use tidelog_proto::{ClaimId, LogKind, NodeId, Offset, PartitionId, Timestamp};

use super::{aside, carriers};
use crate::control::assignment::is_up;
use crate::control::conflict;
use crate::{Catalog, Change, Claim, NodeRole, Object, Refusal, Seal, Segment, Store, Turn, Work};

/// How many uploads a bookie runs at once, and how many claims on manifests. Small objects need this many to hide the
/// store's latency.
const MANY: usize = 16;

/// How many merges and compactions a bookie runs at once, and how many of the others just after one has failed.
const FEW: usize = 2;

const PROBLEM_CHARS: usize = 500;

/// Kinds of work that have their own limits and pauses, so that none holds another up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Lane {
    Uploads,
    Rewrites,
    Manifests,
}

impl Lane {
    pub(super) fn of(work: Work) -> Self {
        match work {
            Work::Upload => Self::Uploads,
            Work::Merge | Work::Compact | Work::SetAside | Work::Transfer => Self::Rewrites,
            Work::Archive | Work::Recall => Self::Manifests,
        }
    }
}

/// Work that is due.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Job {
    pub work: Work,
    pub segments: RangeInclusive<u64>,
}

/// Gives the job to the least busy bookie that can do it, and tells whether there was one.
pub(super) fn grant(draft: &mut Catalog, partition: PartitionId, job: Job, now: Timestamp, is_wary: bool) -> bool {
    let id = ClaimId(draft.store().last_claim.0 + 1);
    let Job { work, segments } = job;
    let is_for_bookies = draft.store().url.is_empty();
    let claim = Claim { id, bookie: NodeId(0), work, partition, segments, granted_at: now, is_for_bookies };
    let mut candidates: Vec<_> = match draft.segment(claim.segment(*claim.segments.start())) {
        Some(segment) if work == Work::Upload => segment.ensemble.clone(),
        _ => draft.nodes(NodeRole::Bookie).filter(|node| !node.leaving).map(|node| node.id).collect(),
    };
    candidates.retain(|bookie| is_up(draft, *bookie));
    // Equals take turns, so that a retry goes to another bookie.
    let turn = id.0.checked_rem(candidates.len() as u64).unwrap_or(0);
    candidates.rotate_left(turn as usize);

    let lane = Lane::of(work);
    let limit = if lane == Lane::Rewrites || is_wary { FEW } else { MANY };
    let load = |bookie| draft.claims().filter(|claim| claim.bookie == bookie && Lane::of(claim.work) == lane).count();
    let loads = candidates.into_iter().map(|bookie| (load(bookie), bookie));
    let Some((_, bookie)) = loads.filter(|(load, _)| *load < limit).min_by_key(|(load, _)| *load) else { return false };
    draft.apply(Change::Store(Store { last_claim: id, ..draft.store().clone() }));
    draft.apply(Change::Claim(Claim { bookie, ..claim }));
    true
}

pub(in crate::control) fn record_turn(draft: &mut Catalog, turn: Turn, cleared_claim: ClaimId) {
    let store = draft.store().clone();
    let turn = if turn.number > store.turn.number { turn } else { store.turn };
    draft.apply(Change::Store(Store { turn, cleared_claim: cleared_claim.max(store.cleared_claim), ..store }));
}

/// Revokes the claims of bookies that are down, those on segments that are gone, and compactions that may not go on.
pub(super) fn revoke_stale(draft: &mut Catalog) {
    let is_stale = |claim: &&Claim| {
        let Some(newest) = draft.segment(claim.segment(*claim.segments.end())) else { return true };
        let is_unwanted =
            claim.work == Work::Compact && !newest.seal.is_some_and(|seal| may_compact(draft, claim, seal));
        is_unwanted || !is_up(draft, claim.bookie)
    };
    let stale: Vec<_> = draft.claims().filter(is_stale).map(|claim| claim.id).collect();
    stale.into_iter().for_each(|id| revoke(draft, id));
}

/// Since the claim was granted, the topic may have been altered, or a subscription created or moved back.
fn may_compact(catalog: &Catalog, claim: &Claim, through: Seal) -> bool {
    let newest = catalog.segment(claim.segment(*claim.segments.end())).and_then(Segment::ages_from);
    let is_ripe = |delay: Duration| delay.is_zero() || newest.is_some_and(|it| it.plus(delay) <= claim.granted_at);
    catalog.settings_of(claim.partition).is_some_and(|settings| settings.compact && is_ripe(settings.compaction_delay))
        && catalog.holding_back(claim.partition, through.next_offset).next().is_none()
}

/// Revokes the claims on one partition's segments up to this number.
pub(in crate::control) fn revoke_through(draft: &mut Catalog, partition: PartitionId, number: u64) {
    let touched = draft.claims().filter(|claim| claim.partition == partition && *claim.segments.start() <= number);
    touched.map(|claim| claim.id).collect::<Vec<_>>().into_iter().for_each(|id| revoke(draft, id));
}

pub(super) fn revoke(draft: &mut Catalog, id: ClaimId) {
    draft.apply(Change::ClaimRemoved(id));
    draft.apply(Change::Store(Store { broken_claims: draft.store().broken_claims + 1, ..draft.store().clone() }));
}

pub(in crate::control) fn store_object(
    draft: &mut Catalog,
    id: ClaimId,
    partition: PartitionId,
    numbers: RangeInclusive<u64>,
    (seal, object): (Seal, Object),
    carrier: Option<Segment>,
    now: Timestamp,
) -> Result<(), Refusal> {
    let (first, last) = numbers.into_inner();
    let Some(claim) = draft.claim(id).cloned() else {
        let set_aside = draft.set_aside(partition);
        let is_repeat =
            draft.log(partition, LogKind::Messages).chain(set_aside).any(|segment| segment.object == Some(object));
        return if is_repeat { Ok(()) } else { Err(conflict(format!("claim {id} has ended"))) };
    };
    if claim.work == Work::SetAside {
        return aside::store(draft, &claim, first, (seal, object), now);
    }
    let replaced: Vec<_> = draft.log_from(claim.segment(first)).take_while(|s| s.id.number <= last).cloned().collect();
    let (Some(oldest), Some(newest)) = (replaced.first(), replaced.last()) else {
        return Err(conflict(format!("segments {first} to {last} are gone")));
    };
    if newest.object == Some(object) {
        return Ok(());
    }
    if claim.work == Work::Compact && !may_compact(draft, &claim, seal) {
        return Err(conflict(format!("the messages that claim {id} would compact are to be kept after all")));
    }
    let is_same_range = oldest.seal.is_some_and(|old| old.first_offset == seal.first_offset)
        && newest.seal.is_some_and(|old| old.next_offset == seal.next_offset && newest.id.number == last);
    let (is_manifest, objects) = (object.manifest.is_some(), || replaced.iter().map(|segment| segment.object));
    let fits = match claim.work {
        Work::Upload => !is_manifest && newest.seal == Some(seal),
        Work::Merge | Work::Compact | Work::Transfer => {
            !is_manifest && objects().all(|it| it.is_some_and(|it| it.manifest.is_none()))
        }
        Work::Archive => {
            let listed: u64 = replaced.iter().map(Segment::objects).sum();
            objects().all(|it| it.is_some()) && object.manifest.is_some_and(|manifest| manifest.objects == listed)
        }
        Work::Recall | Work::SetAside => false,
    };
    if !(is_same_range && fits && object.claim == id && [first, last].iter().all(|n| claim.segments.contains(n))) {
        return Err(conflict(format!("the object does not match segments {first} to {last} under claim {id}")));
    }

    carriers::record(draft, &claim, object, carrier)?;
    replaced.iter().for_each(|segment| draft.apply(Change::SegmentRemoved(segment.id)));
    let tiered = Segment { ensemble: Vec::new(), seal: Some(seal), object: Some(object), ..newest.clone() };
    draft.apply(Change::Segment(tiered));
    if claim.work != Work::Compact {
        draft.apply(Change::ClaimRemoved(id));
    }
    let recorded_objects = draft.store().recorded_objects + 1;
    draft.apply(Change::Store(Store { recorded_objects, problem: String::new(), ..draft.store().clone() }));
    Ok(())
}

/// Ends a claim, and returns it if it has failed.
pub(in crate::control) fn end(draft: &mut Catalog, id: ClaimId, result: Result<Offset, String>) -> Option<Claim> {
    let claim = draft.claim(id)?.clone();
    match result {
        Ok(compacted_to) => {
            draft.apply(Change::ClaimRemoved(id));
            let mut partition = draft.partition(claim.partition)?.clone();
            partition.upkeep.compacted_to = partition.upkeep.compacted_to.max(compacted_to);
            draft.apply(Change::Partition(partition));
            None
        }
        Err(problem) => {
            revoke(draft, id);
            let problem = problem.chars().take(PROBLEM_CHARS).collect();
            draft.apply(Change::Store(Store { problem, ..draft.store().clone() }));
            Some(claim)
        }
    }
}
