//! Records the carriers of objects on bookies, and removes them after their objects: see `catalog/carriers.rs`.

use std::collections::{BTreeMap, BTreeSet};

use tidelog_proto::{LogKind, PartitionId, SegmentId, Timestamp};

use super::claims::Job;
use crate::control::{conflict, segments};
use crate::timing::READER_GRACE;
use crate::{Catalog, Change, Claim, Object, Refusal, Segment, Work};

/// Records the carrier of an object, which has one if and only if its claim is for bookies.
pub(super) fn record(
    draft: &mut Catalog,
    claim: &Claim,
    object: Object,
    carrier: Option<Segment>,
) -> Result<(), Refusal> {
    let carries = |carrier: &Segment| {
        let is_whole = carrier.seal.is_some_and(|seal| seal.next_offset.0 == object.size_bytes);
        is_whole && claim.carriers().contains(&carrier.id) && object.carrier == Some(carrier.id.number)
    };
    match carrier {
        None if !claim.is_for_bookies && object.carrier.is_none() => Ok(()),
        Some(carrier) if claim.is_for_bookies && carries(&carrier) => {
            segments::check_ensemble(draft, &carrier.ensemble).map(|()| draft.apply(Change::Segment(carrier)))
        }
        _ => Err(conflict(format!("the object is not where claim {} was to put it", claim.id))),
    }
}

/// The oldest object that is still on bookies, if the cluster has got a store since.
pub(super) fn transfer_due(catalog: &Catalog, id: PartitionId) -> Option<Job> {
    catalog.log(id, LogKind::Objects).next().filter(|_| !catalog.store().url.is_empty())?;
    let number = catalog.log(id, LogKind::Messages).find(|segment| segment.carrier().is_some())?.id.number;
    Some(Job { work: Work::Transfer, segments: number..=number })
}

/// When each carrier whose object has gone is to go too. A new leader starts the wait again.
#[derive(Default)]
pub(super) struct Unused(BTreeMap<PartitionId, BTreeMap<SegmentId, Timestamp>>);

impl Unused {
    /// Removes the carriers that no read can be using any more, and returns when the next will be due.
    pub(super) fn remove_due(&mut self, draft: &mut Catalog, id: PartitionId, now: Timestamp) -> Option<Timestamp> {
        let known = self.0.remove(&id).unwrap_or_default();
        draft.log(id, LogKind::Objects).next()?;
        let used: BTreeSet<_> = draft.log(id, LogKind::Messages).filter_map(Segment::carrier).collect();
        let unused = draft.log(id, LogKind::Objects).map(|carrier| carrier.id).filter(|id| !used.contains(id));
        let dated = unused.map(|id| (id, known.get(&id).copied().unwrap_or(now.plus(READER_GRACE))));
        let (due, waiting): (BTreeMap<_, _>, _) = dated.partition(|(_, at)| *at <= now);
        due.into_keys().for_each(|id| draft.apply(Change::SegmentRemoved(id)));
        let next = waiting.values().min().copied()?;
        self.0.insert(id, waiting);
        Some(next)
    }
}
