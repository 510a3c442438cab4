//! Which segments are on bookies and how much is in the store, kept up with each change. What is asked often then takes
//! no pass over all that has been tiered.

use imbl::OrdSet;
use tidelog_proto::SegmentId;

use super::{Catalog, Segment};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Tiers {
    on_bookies: OrdSet<SegmentId>,
    objects: u64,
    tiered_bytes: u64,
}

impl Tiers {
    /// The sums wrap, so that no record can make them panic.
    pub(super) fn replace<'a>(
        &mut self,
        old: impl IntoIterator<Item = &'a Segment>,
        new: impl IntoIterator<Item = &'a Segment>,
    ) {
        for segment in old {
            self.on_bookies.remove(&segment.id);
            self.count(segment, u64::wrapping_sub);
        }
        for segment in new {
            self.on_bookies.extend(segment.object.is_none().then_some(segment.id));
            self.count(segment, u64::wrapping_add);
        }
    }

    fn count(&mut self, segment: &Segment, by: fn(u64, u64) -> u64) {
        self.objects = by(self.objects, segment.objects());
        self.tiered_bytes = by(self.tiered_bytes, segment.tiered_bytes());
    }
}

impl Catalog {
    /// The segments that have an ensemble, in order of id. Carriers are among them, and what those carry is not.
    pub fn segments_on_bookies(&self) -> impl Iterator<Item = &Segment> {
        self.tiers.on_bookies.iter().filter_map(|id| self.segment(*id))
    }

    /// How many objects hold messages, and their size.
    pub fn tiered(&self) -> (u64, u64) {
        (self.tiers.objects, self.tiers.tiered_bytes)
    }
}
