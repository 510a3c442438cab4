//! Offsets that a transaction commits. They pass a group's fence when they are named, and count when it is committed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tidelog_proto::units::format_size;
use tidelog_proto::{Error, ErrorCode, GroupId, PartitionId, Timestamp, TransactionId};

use super::{conflict, find_or_create, kafka, offsets};
use crate::{Catalog, Change, Committer, Note, Pending, Refusal};

/// Every broker holds them.
const CLUSTER_BYTES: usize = 64 << 20;

/// Far longer than any request is under way.
const ENDED_KEPT_FOR: Duration = Duration::from_secs(600);

pub(super) fn pend(
    draft: &mut Catalog,
    TransactionId { producer, number }: TransactionId,
    (name, by): (&str, Committer),
    notes: BTreeMap<PartitionId, Note>,
) -> Result<(), Refusal> {
    let mut pending = match draft.pending(producer) {
        Some(known) if known.number == number && known.ended_at.is_none() => known.clone(),
        Some(known) if known.number >= number => {
            return Err(
                Error::new(ErrorCode::TransactionEnded, "the offsets are for a transaction that is over").into()
            );
        }
        _ => Pending { number, ..Pending::default() },
    };
    let mut attempt = draft.clone();
    let group = find_or_create(&mut attempt, name)?;
    match (by.member, by.generation) {
        (Some(member), Some(generation)) if kafka::may_commit(&attempt, (group, member), generation, &notes) => {}
        (Some(_), Some(_)) => return Err(Error::member_lost().into()),
        (Some(member), None) => offsets::check_held(&attempt, (group, member), notes.keys())?,
        (None, None) => offsets::check_free(&attempt, group, |id| notes.contains_key(id))?,
        (None, Some(_)) => {}
    }
    offsets::check_room(&attempt, notes.keys().filter(|id| attempt.committed(group, **id).is_none()).count())?;

    let of_group = pending.groups.entry(group).or_default();
    of_group.notes.extend(notes);
    of_group.only_raises = by.member.is_some() && by.generation.is_none();
    attempt.apply(Change::Pending(producer, Some(Arc::new(pending))));
    if attempt.pending_bytes() > draft.pending_bytes().max(CLUSTER_BYTES) {
        let limit = format_size(CLUSTER_BYTES as u64);
        return Err(conflict(format!("the open transactions of a cluster commit at most {limit} of offsets")));
    }
    *draft = attempt;
    Ok(())
}

/// It cannot fail, since the rest of the transaction may be visible already. Returns the groups that had offsets in it.
pub(super) fn conclude(
    draft: &mut Catalog,
    TransactionId { producer, number }: TransactionId,
    is_commit: bool,
    now: Timestamp,
) -> BTreeSet<GroupId> {
    let known = draft.pending(producer).cloned().unwrap_or_default();
    if known.number > number || (known.number == number && known.ended_at.is_some()) {
        return BTreeSet::new();
    }
    for (&group, pending) in known.groups.iter().filter(|_| is_commit && known.number == number) {
        for (&partition, note) in &pending.notes {
            let is_overtaken = pending.only_raises && draft.committed(group, partition) >= Some(note.offset);
            if !is_overtaken && draft.partition(partition).is_some() {
                offsets::put(draft, group, partition, note.offset);
                draft.apply(Change::Note((group, partition), Some(note.clone()).filter(Note::says_more)));
            }
        }
    }
    let ended = Pending { number, groups: BTreeMap::new(), ended_at: Some(now) };
    draft.apply(Change::Pending(producer, Some(Arc::new(ended))));
    known.groups.into_keys().collect()
}

pub(in crate::control) fn forget_ended(draft: &mut Catalog, now: Timestamp) {
    let before = draft.clone();
    let is_old = |pending: &Pending| pending.ended_at.is_some_and(|at| at.plus(ENDED_KEPT_FOR) <= now);
    before.all_pending().filter(|(_, it)| is_old(it)).for_each(|(id, _)| draft.apply(Change::Pending(id, None)));
}

pub(super) fn has_pending_offsets() -> Refusal {
    conflict("an open transaction commits offsets of the group; wait for its end, or abort it".to_owned())
}
