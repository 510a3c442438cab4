//! The names of tiered segments' objects.

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use tidelog_node::bucket::{Bucket, BucketError};
use tidelog_proto::{ClaimId, LogKind, PartitionId, SegmentId};

use crate::{Catalog, Segment};

const FOLDER: &str = "segments";

/// Names one object for good: no two attempts at writing a segment share a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectName {
    /// The message segment that it holds.
    pub segment: SegmentId,
    /// The claim under which it was written.
    pub claim: ClaimId,
}

impl ObjectName {
    /// The name of a tiered segment's object.
    pub fn of(segment: &Segment) -> Option<Self> {
        Some(Self { segment: segment.id, claim: segment.object?.claim })
    }

    /// Where it is in the bucket.
    pub fn path(self) -> Path {
        format!("{FOLDER}/{}/{:010}-{}", self.segment.partition, self.segment.number, self.claim).into()
    }

    /// The name whose path this is. Anything else in the bucket is not ours to touch.
    pub fn parse(path: &Path) -> Option<Self> {
        let (partition, file) = path.as_ref().strip_prefix(FOLDER)?.strip_prefix('/')?.split_once('/')?;
        let (number, claim) = file.split_once('-')?;
        let (partition, number) = (PartitionId(partition.parse().ok()?), number.parse().ok()?);
        let segment = SegmentId { partition, log: LogKind::Messages, number };
        Some(Self { segment, claim: ClaimId(claim.parse().ok()?) }).filter(|name| name.path() == *path)
    }

    /// All such objects in a bucket, each with its size.
    pub fn list(bucket: &dyn Bucket) -> BoxStream<'_, Result<(Self, u64), BucketError>> {
        let listed = bucket.objects().list(Some(&FOLDER.into())).map_err(|error| bucket.explain(error));
        listed.try_filter_map(async |found| Ok(Self::parse(&found.location).map(|name| (name, found.size)))).boxed()
    }

    /// Whether no catalog from this one on can refer to the object. Holds however stale the catalog is.
    pub fn is_dead(self, catalog: &Catalog) -> bool {
        let has_ended = self.claim <= catalog.store().last_claim && catalog.claim(self.claim).is_none();
        has_ended && catalog.segment(self.segment).and_then(Self::of) != Some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_names_are_recognised() {
        let segment = SegmentId { partition: PartitionId(7), log: LogKind::Messages, number: 12 };
        let name = ObjectName { segment, claim: ClaimId(40) };
        assert_eq!(name.path().as_ref(), "segments/7/0000000012-40");
        assert_eq!(ObjectName::parse(&name.path()), Some(name));
        for foreign in ["segments/7/12-40", "segments/7/0000000012-40.bak", "a/segments/7/0000000012-40", "segments"] {
            assert_eq!(ObjectName::parse(&foreign.into()), None, "{foreign}");
        }
    }
}
