//! The catalog's records of tiering.

use tidelog_proto::{ClaimId, EntryId, Error, NodeId, Offset, PartitionId, Result, Timestamp};

use super::{pb, required};
use crate::{Claim, Object, Store, Turn, Upkeep, Work};

impl From<Store> for pb::Store {
    fn from(store: Store) -> Self {
        Self {
            url: store.url,
            recoveries: store.recoveries,
            last_claim: store.last_claim.0,
            recorded_objects: store.recorded_objects,
            broken_claims: store.broken_claims,
            problem: store.problem,
            turn: (store.turn.number > 0).then(|| store.turn.into()),
            cleared_claim: store.cleared_claim.0,
        }
    }
}

impl From<pb::Store> for Store {
    fn from(wire: pb::Store) -> Self {
        Self {
            url: wire.url,
            recoveries: wire.recoveries,
            last_claim: ClaimId(wire.last_claim),
            recorded_objects: wire.recorded_objects,
            broken_claims: wire.broken_claims,
            problem: wire.problem,
            turn: wire.turn.unwrap_or_default().into(),
            cleared_claim: ClaimId(wire.cleared_claim),
        }
    }
}

impl From<Turn> for pb::Turn {
    fn from(Turn { number, token }: Turn) -> Self {
        Self { number, token }
    }
}

impl From<pb::Turn> for Turn {
    fn from(pb::Turn { number, token }: pb::Turn) -> Self {
        Self { number, token }
    }
}

impl From<Object> for pb::Object {
    fn from(Object { claim, size_bytes, index_at, level, oldest_tombstone }: Object) -> Self {
        Self { claim: claim.0, size_bytes, index_at, level, oldest_tombstone: oldest_tombstone.map(|time| time.0) }
    }
}

impl From<pb::Object> for Object {
    fn from(pb::Object { claim, size_bytes, index_at, level, oldest_tombstone }: pb::Object) -> Self {
        Self { claim: ClaimId(claim), size_bytes, index_at, level, oldest_tombstone: oldest_tombstone.map(Timestamp) }
    }
}

impl From<Upkeep> for pb::Upkeep {
    fn from(upkeep: Upkeep) -> Self {
        let Upkeep { checkpoint, covered, seal_before, seal_queues_before, compacted_to, holes, hidden, losses } =
            upkeep;
        Self {
            checkpoint_segment: checkpoint.map(|(segment, _)| segment),
            checkpoint_entry: checkpoint.map_or(0, |(_, entry)| entry.0),
            covered,
            seal_before,
            seal_queues_before,
            compacted_to: compacted_to.0,
            holes: holes.into_iter().map(|hole| pb::Hole { start: hole.start.0, end: hole.end.0 }).collect(),
            hidden,
            losses,
        }
    }
}

impl From<pb::Upkeep> for Upkeep {
    fn from(wire: pb::Upkeep) -> Self {
        Self {
            checkpoint: wire.checkpoint_segment.map(|segment| (segment, EntryId(wire.checkpoint_entry))),
            covered: wire.covered,
            seal_before: wire.seal_before,
            seal_queues_before: wire.seal_queues_before,
            compacted_to: Offset(wire.compacted_to),
            holes: wire.holes.into_iter().map(|hole| Offset(hole.start)..Offset(hole.end)).collect(),
            hidden: wire.hidden,
            losses: wire.losses,
        }
    }
}

impl From<Claim> for pb::Claim {
    fn from(claim: Claim) -> Self {
        let work = match claim.work {
            Work::Upload => pb::Work::Upload,
            Work::Merge => pb::Work::Merge,
            Work::Compact => pb::Work::Compact,
        };
        Self {
            id: claim.id.0,
            bookie: claim.bookie.0,
            work: work.into(),
            partition: claim.partition.0,
            first_segment: *claim.segments.start(),
            last_segment: *claim.segments.end(),
            granted_at: claim.granted_at.0,
        }
    }
}

impl TryFrom<pb::Claim> for Claim {
    type Error = Error;

    fn try_from(wire: pb::Claim) -> Result<Self> {
        Ok(Self {
            id: ClaimId(wire.id),
            bookie: NodeId(wire.bookie),
            work: match wire.work() {
                pb::Work::Upload => Work::Upload,
                pb::Work::Merge => Work::Merge,
                pb::Work::Compact => Work::Compact,
                pb::Work::Unspecified => required("work", None)?,
            },
            partition: PartitionId(wire.partition),
            segments: wire.first_segment..=wire.last_segment,
            granted_at: Timestamp(wire.granted_at),
        })
    }
}
