//! Objects on bookies.
//!
//! Compaction rewrites objects, so a cluster without a store needs a place for them too. There, each object's bytes are
//! the entries of one sealed segment, its *carrier*, which bookies serve, scrub and heal like any other.
//!
//! A carrier is written first and recorded afterwards, together with its object. Its number is made of the id of its
//! claim, so a bookie can tell one that is being written from one that never will be recorded.

use std::ops::RangeInclusive;

use tidelog_proto::{ClaimId, LogKind, PartitionId, SegmentId};

use super::{Catalog, Claim, Segment};

/// A carrier's number has this many bits for its place among those of its claim. No catalog has room for more segments.
const PLACE_BITS: u32 = 24;

impl Claim {
    /// The id for the carrier of one of its objects, which count from 0.
    pub fn carrier(&self, place: usize) -> SegmentId {
        assert!(place < 1 << PLACE_BITS, "a claim writes no more objects than it has segments");
        carrier(self.partition, (self.id.0 << PLACE_BITS) + place as u64)
    }

    /// All the ids that its carriers may have.
    pub fn carriers(&self) -> RangeInclusive<SegmentId> {
        self.carrier(0)..=self.carrier((1 << PLACE_BITS) - 1)
    }
}

impl Segment {
    /// The id of the segment that carries its object, if that is on bookies.
    pub fn carrier(&self) -> Option<SegmentId> {
        Some(carrier(self.id.partition, self.object?.carrier?))
    }

    /// Whether its messages are in the object store.
    pub fn is_tiered(&self) -> bool {
        self.object.is_some_and(|object| object.carrier.is_none())
    }
}

impl Catalog {
    /// The segment under whose id bookies hold what `segment` has: itself or its carrier, unless it is tiered.
    pub fn as_on_bookies<'a>(&'a self, segment: &'a Segment) -> Option<&'a Segment> {
        if segment.object.is_none() { Some(segment) } else { self.segment(segment.carrier()?) }
    }
}

/// The claim under which a carrier is written.
pub(super) fn claim_of(carrier: SegmentId) -> ClaimId {
    ClaimId(carrier.number >> PLACE_BITS)
}

fn carrier(partition: PartitionId, number: u64) -> SegmentId {
    SegmentId { partition, log: LogKind::Objects, number }
}
