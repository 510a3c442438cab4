//! Finds the tiered segments of a lost cluster: by its snapshot and manifests as far as the bucket bears those out, and
//! otherwise by the objects' own indexes.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use tidelog_metadata::{Catalog, ObjectKind, ObjectName, ReadManifests, Segment};
use tidelog_node::bucket::{Bucket, BucketError};
use tidelog_proto::{Epoch, SegmentId};

use crate::tiering::format::Index;
use crate::tiering::indexes::{READS_AT_ONCE, read_index};

/// The objects in the bucket, with their sizes.
type Sizes = BTreeMap<ObjectName, u64>;

/// The segments and manifests that can be used. Some may overlap. Each index that is read is shown to `learn`.
pub(super) async fn find(
    bucket: &dyn Bucket,
    old: &Catalog,
    sizes: &Sizes,
    mut learn: impl FnMut(&Index) -> tidelog_proto::Result<()>,
    problems: &mut Vec<String>,
) -> Result<Vec<Segment>, BucketError> {
    let mut found: Vec<_> = old.segments_and_set_aside().filter(|it| is_whole(it, sizes)).cloned().collect();
    let mut manifests = sound_manifests(bucket, old, sizes).await?;
    let is_wanted = |name: &ObjectName| {
        let set_aside = old.set_aside(name.segment.partition).iter();
        let is_known = set_aside
            .chain(old.segment(name.segment))
            .any(|it| ObjectName::of(it) == Some(*name) && is_whole(it, sizes));
        let is_gone = name.is_dead(old) || old.is_partition_deleted(name.segment.partition);
        name.kind == ObjectKind::Messages && !is_known && !is_gone
    };
    let mut unread: Vec<_> = sizes.keys().copied().filter(is_wanted).collect();
    loop {
        let is_unlisted = |name: &mut ObjectName| name.depends_on(old).is_none_or(|it| !manifests.contains(&it.id));
        let names: Vec<_> = unread.extract_if(.., is_unlisted).collect();
        if names.is_empty() {
            found.extend(manifests.iter().filter_map(|id| old.segment(*id)).cloned());
            return Ok(found);
        }
        let read = |name| async move { (name, read_index(bucket, name, sizes[&name]).await) };
        let mut indexes = stream::iter(names).map(read).buffered(READS_AT_ONCE);
        while let Some((name, index)) = indexes.next().await {
            let damaged = |error| bucket.damaged(&name.path(), &error);
            let index = match index.and_then(|index| learn(&index).map(|()| index).map_err(damaged)) {
                Err(BucketError::Damaged(problem)) => {
                    problems.push(problem);
                    continue;
                }
                Ok(index) if index.0.is_set_aside => continue,
                index => index?,
            };
            // Some of a manifest's segments have been rewritten since, so the others must be taken one by one.
            let numbers = index.0.first_segment..=name.segment.number;
            let overlaps = |it: &&Segment| {
                it.manifest()
                    .is_some_and(|list| list.first_segment <= *numbers.end() && *numbers.start() <= it.id.number)
            };
            old.manifests(name.segment.partition).filter(overlaps).for_each(|it| _ = manifests.remove(&it.id));
            let (seal, object) = (Some(index.seal()), Some(index.object()));
            found.push(Segment {
                id: name.segment,
                epoch: Epoch(0),
                ensemble: Vec::new(),
                seal,
                sealed_at: None,
                object,
            });
        }
    }
}

/// Those that can be read, and whose segments are all there.
async fn sound_manifests(
    bucket: &dyn Bucket,
    old: &Catalog,
    sizes: &Sizes,
) -> Result<BTreeSet<SegmentId>, BucketError> {
    let manifests: Vec<_> = old.segments().filter(|segment| segment.manifest().is_some()).cloned().collect();
    let read = |manifest: Segment| async move { (manifest.id, bucket.listed(&manifest, 0, usize::MAX).await) };
    let (mut read, mut sound) = (stream::iter(manifests).map(read).buffered(READS_AT_ONCE), BTreeSet::new());
    while let Some((id, listed)) = read.next().await {
        match listed {
            Ok(listed) => sound.extend(listed.segments.iter().all(|it| is_whole(it, sizes)).then_some(id)),
            Err(BucketError::Damaged(_) | BucketError::NotFound(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(sound)
}

fn is_whole(segment: &Segment, sizes: &Sizes) -> bool {
    let name = ObjectName::of(segment).filter(|name| name.kind == ObjectKind::Messages);
    name.is_some_and(|name| sizes.get(&name) == Some(&segment.tiered_bytes()))
}
