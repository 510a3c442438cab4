//! The catalog's records of tiering.

use tidelog_proto::{ClaimId, EntryId, NodeId, Offset, PartitionId, Result, Timestamp};

use super::{Wire, pb, required};
use crate::{Claim, Store, Upkeep, Work};

impl Wire<pb::Store> for Store {
    fn to_wire(self) -> pb::Store {
        pb::Store {
            url: self.url,
            recoveries: self.recoveries,
            last_claim: self.last_claim.0,
            recorded_objects: self.recorded_objects,
            broken_claims: self.broken_claims,
            problem: self.problem,
            turn: (self.turn.number > 0).then(|| self.turn.to_wire()),
            cleared_claim: self.cleared_claim.0,
            followed_version: self.followed_version,
        }
    }

    fn from_wire(wire: pb::Store, field: &str) -> Result<Self> {
        Ok(Self {
            url: wire.url,
            recoveries: wire.recoveries,
            last_claim: ClaimId(wire.last_claim),
            recorded_objects: wire.recorded_objects,
            broken_claims: wire.broken_claims,
            problem: wire.problem,
            turn: Wire::from_wire(wire.turn.unwrap_or_default(), field)?,
            cleared_claim: ClaimId(wire.cleared_claim),
            followed_version: wire.followed_version,
        })
    }
}

/// It is left out while there is nothing in it.
impl Wire<Option<pb::Upkeep>> for Upkeep {
    fn to_wire(self) -> Option<pb::Upkeep> {
        (self != Self::default()).then(|| pb::Upkeep {
            checkpoint_segment: self.checkpoint.map(|(segment, _)| segment),
            checkpoint_entry: self.checkpoint.map_or(0, |(_, entry)| entry.0),
            covered: self.covered,
            seal_before: self.seal_before,
            seal_queues_before: self.seal_queues_before,
            compacted_to: self.compacted_to.0,
            holes: self.holes.to_wire(),
            hidden: self.hidden,
            losses: self.losses,
            sleepers: self.sleepers.map(Wire::to_wire),
            deferrals: self.deferrals.to_wire(),
            set_aside: self.set_aside.to_wire(),
        })
    }

    fn from_wire(wire: Option<pb::Upkeep>, field: &str) -> Result<Self> {
        let Some(wire) = wire else { return Ok(Self::default()) };
        Ok(Self {
            checkpoint: wire.checkpoint_segment.map(|segment| (segment, EntryId(wire.checkpoint_entry))),
            covered: wire.covered,
            seal_before: wire.seal_before,
            seal_queues_before: wire.seal_queues_before,
            compacted_to: Offset(wire.compacted_to),
            holes: Wire::from_wire(wire.holes, field)?,
            hidden: wire.hidden,
            losses: wire.losses,
            sleepers: wire.sleepers.map(|it| Wire::from_wire(it, field)).transpose()?,
            deferrals: Wire::from_wire(wire.deferrals, field)?,
            set_aside: Wire::from_wire(wire.set_aside, field)?,
        })
    }
}

impl Wire<pb::Claim> for Claim {
    fn to_wire(self) -> pb::Claim {
        let work = match self.work {
            Work::Upload => pb::Work::Upload,
            Work::Merge => pb::Work::Merge,
            Work::Compact => pb::Work::Compact,
            Work::Archive => pb::Work::Archive,
            Work::Recall => pb::Work::Recall,
            Work::SetAside => pb::Work::SetAside,
            Work::Transfer => pb::Work::Transfer,
        };
        pb::Claim {
            id: self.id.0,
            bookie: self.bookie.0,
            work: work.into(),
            partition: self.partition.0,
            first_segment: *self.segments.start(),
            last_segment: *self.segments.end(),
            granted_at: self.granted_at.0,
            is_for_bookies: self.is_for_bookies,
        }
    }

    fn from_wire(wire: pb::Claim, _: &str) -> Result<Self> {
        Ok(Self {
            id: ClaimId(wire.id),
            bookie: NodeId(wire.bookie),
            work: match wire.work() {
                pb::Work::Upload => Work::Upload,
                pb::Work::Merge => Work::Merge,
                pb::Work::Compact => Work::Compact,
                pb::Work::Archive => Work::Archive,
                pb::Work::Recall => Work::Recall,
                pb::Work::SetAside => Work::SetAside,
                pb::Work::Transfer => Work::Transfer,
                pb::Work::Unspecified => required("work", None)?,
            },
            partition: PartitionId(wire.partition),
            segments: wire.first_segment..=wire.last_segment,
            granted_at: Timestamp(wire.granted_at),
            is_for_bookies: wire.is_for_bookies,
        })
    }
}
