//! The names of the objects that hold a partition's segments, and of the manifests that list them.

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use tidelog_node::bucket::{Bucket, BucketError};
use tidelog_proto::{ClaimId, LogKind, PartitionId, SegmentId};

use crate::{Catalog, Manifest, Segment};

const FOLDER: &str = "segments";

/// What an object holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ObjectKind {
    /// One segment.
    Messages,
    /// A manifest that the catalog names.
    Manifest,
    /// A page of a manifest, at this [depth](Manifest::page_depth).
    Page(u32),
}

/// Names one object for good: no two attempts at writing it share a claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectName {
    /// The message segment that it holds, or the last that it lists.
    pub segment: SegmentId,
    /// The claim under which it was written.
    pub claim: ClaimId,
    /// What it holds.
    pub kind: ObjectKind,
}

impl ObjectName {
    /// The name under which a claim writes a segment's messages.
    pub const fn new(segment: SegmentId, claim: ClaimId) -> Self {
        Self { segment, claim, kind: ObjectKind::Messages }
    }

    /// The name of a tiered segment's object.
    pub fn of(segment: &Segment) -> Option<Self> {
        let kind = match segment.manifest() {
            None => ObjectKind::Messages,
            Some(Manifest { page_depth: 0, .. }) => ObjectKind::Manifest,
            Some(Manifest { page_depth, .. }) => ObjectKind::Page(page_depth),
        };
        Some(Self { segment: segment.id, claim: segment.object?.claim, kind })
    }

    /// Where it is in the bucket.
    pub fn path(self) -> Path {
        let stem = format!("{FOLDER}/{}/{:010}-{}", self.segment.partition, self.segment.number, self.claim);
        match self.kind {
            ObjectKind::Messages => stem.into(),
            ObjectKind::Manifest => format!("{stem}.manifest").into(),
            ObjectKind::Page(depth) => format!("{stem}.page{depth}").into(),
        }
    }

    /// The name whose path this is. Anything else in the bucket is not ours to touch.
    pub fn parse(path: &Path) -> Option<Self> {
        let (partition, file) = path.as_ref().strip_prefix(FOLDER)?.strip_prefix('/')?.split_once('/')?;
        let (stem, kind) = match file.split_once('.') {
            None => (file, ObjectKind::Messages),
            Some((stem, "manifest")) => (stem, ObjectKind::Manifest),
            Some((stem, page)) => (stem, ObjectKind::Page(page.strip_prefix("page")?.parse().ok()?)),
        };
        let (number, claim) = stem.split_once('-')?;
        let (partition, number) = (PartitionId(partition.parse().ok()?), number.parse().ok()?);
        let segment = SegmentId { partition, log: LogKind::Messages, number };
        Some(Self { segment, claim: ClaimId(claim.parse().ok()?), kind }).filter(|name| name.path() == *path)
    }

    /// The name whose path `text` ends with, as an object's URL does.
    pub fn at_end_of(text: &str) -> Option<Self> {
        Self::parse(&text[text.rfind(FOLDER)?..].into())
    }

    /// All such objects in a bucket, or those of one partition, each with its size.
    pub fn list(bucket: &dyn Bucket, of: Option<PartitionId>) -> BoxStream<'_, Result<(Self, u64), BucketError>> {
        let folder = of.map_or(FOLDER.into(), |partition| format!("{FOLDER}/{partition}").into());
        let listed = bucket.objects().list(Some(&folder)).map_err(|error| bucket.explain(error));
        listed.try_filter_map(async |found| Ok(Self::parse(&found.location).map(|name| (name, found.size)))).boxed()
    }

    /// The partitions that have a folder in the bucket.
    pub(super) async fn partitions(bucket: &dyn Bucket) -> Result<Vec<PartitionId>, BucketError> {
        let listed = bucket.objects().list_with_delimiter(Some(&FOLDER.into())).await;
        let folders = listed.map_err(|error| bucket.explain(error))?.common_prefixes;
        Ok(folders.iter().filter_map(|folder| folder.filename()?.parse().ok().map(PartitionId)).collect())
    }

    /// Whether no catalog from this one on can refer to the object. Holds however stale the catalog is.
    pub fn is_dead(self, catalog: &Catalog) -> bool {
        let set_aside = catalog.set_aside(self.segment.partition).iter();
        let is_recorded = set_aside.chain(catalog.segment(self.segment)).any(|it| Self::of(it) == Some(self));
        catalog.has_ended(self.claim) && !is_recorded && self.depends_on(catalog).is_none()
    }

    /// The manifest that decides the object's fate: it is dead unless it is listed there.
    pub fn depends_on(self, catalog: &Catalog) -> Option<&Segment> {
        catalog
            .manifest_with(self.segment)
            .filter(|_| self.kind != ObjectKind::Manifest && catalog.has_ended(self.claim))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_names_are_recognised() {
        let segment = SegmentId { partition: PartitionId(7), log: LogKind::Messages, number: 12 };
        let kinds = [(ObjectKind::Messages, ""), (ObjectKind::Manifest, ".manifest"), (ObjectKind::Page(2), ".page2")];
        for (kind, ending) in kinds {
            let name = ObjectName { segment, claim: ClaimId(40), kind };
            assert_eq!(name.path().as_ref(), format!("segments/7/0000000012-40{ending}"));
            assert_eq!(ObjectName::parse(&name.path()), Some(name));
        }
        for foreign in ["segments/7/12-40", "segments/7/0000000012-40.bak", "a/segments/7/0000000012-40", "segments"] {
            assert_eq!(ObjectName::parse(&foreign.into()), None, "{foreign}");
        }
    }
}
