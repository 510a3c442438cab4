//! Holds the catalog to its rules, through every change that reaches a watcher.

use anyhow::{Result, ensure};
use tidelog_metadata::{Catalog, Change, MetadataClient, Partition, Segment};
use tidelog_proto::LogKind;

use crate::bucket::SimulatedStore;

/// Returns only with a broken rule.
pub(crate) async fn watch(metadata: &MetadataClient, store: &SimulatedStore) -> Result<()> {
    let (mut catalogs, mut earlier) = (metadata.watch(), metadata.catalog());
    loop {
        catalogs.changed().await?;
        let later = catalogs.borrow_and_update().clone();
        ensure!(later.version() >= earlier.version(), "the catalog went back");
        later.changes_since(&earlier).try_for_each(|change| check(&earlier, &later, &change))?;
        let stored = store.segments().await;
        for segment in later.segments_and_set_aside().filter(|segment| segment.is_tiered() && !store.is_spoilt()) {
            let names = store.objects_of(segment).await;
            if !names.as_ref().is_ok_and(|names| names.iter().all(|name| stored.contains(name)))
                && let Ok(latest) = metadata.sync().await
            {
                ensure!(
                    latest.segments_and_set_aside().all(|it| it != segment),
                    "the bucket lacks some of {segment:?}: {names:?}"
                );
            }
        }
        earlier = later;
    }
}

fn check(earlier: &Catalog, later: &Catalog, change: &Change) -> Result<()> {
    tracing::debug!(?change);
    let partition = match change {
        Change::Partition(now) => {
            let Some(before) = earlier.partition(now.id) else { return Ok(()) };
            let same_owner = now.owner == before.owner || now.owner.is_none();
            let epoch_fits = now.epoch > before.epoch || (now.epoch == before.epoch && same_owner);
            ensure!(epoch_fits && now.start >= before.start, "{before:?} became {now:?}");
            now.id
        }
        Change::Segment(now) => {
            if let Some(before) = earlier.segment(now.id) {
                ensure!(may_become(before, now), "{before:?} became {now:?}");
            }
            let is_recalled = now.object.is_some() && earlier.manifest_with(now.id).is_some();
            ensure!(is_recalled || !earlier.is_segment_deleted(now.id), "segment {} came back", now.id);
            now.id.partition
        }
        Change::SegmentRemoved(id) => id.partition,
        Change::Member(member) => {
            let mut others = later.members_of(member.key.0).filter(|other| other.key != member.key);
            let rival = others.find(|other| other.held().any(|partition| member.holds(partition)));
            ensure!(rival.is_none(), "{member:?} and {rival:?} hold the same partition");
            return Ok(());
        }
        // No scenario seeks. Kafka's commits may go back, and its members check how far.
        Change::Offset((group, partition), offset)
            if !earlier.has_kafka_members(*group) && !later.has_kafka_members(*group) =>
        {
            let before = earlier.committed(*group, *partition);
            ensure!(before <= Some(*offset), "a committed offset went from {before:?} to {offset}");
            return Ok(());
        }
        _ => return Ok(()),
    };
    let Some((before, now)) = earlier.partition(partition).zip(later.partition(partition)) else { return Ok(()) };
    ensure!(later.sealed_end(now) >= earlier.sealed_end(before), "partition {partition} lost its last segment");
    ensure!(is_whole(later, now), "the segments of {now:?} leave a gap, or overlap");
    let mut carriers = later.log(partition, LogKind::Messages).filter_map(Segment::carrier);
    ensure!(carriers.all(|id| later.segment(id).is_some()), "an object of {now:?} has lost its carrier");
    Ok(())
}

/// A seal never changes, except that a rewritten object has fewer entries and may begin earlier.
fn may_become(before: &Segment, now: &Segment) -> bool {
    let seal_fits = match (before.seal, now.seal) {
        (_, None) => false,
        (None, Some(_)) => true,
        (Some(old), Some(new)) if now.object.is_some() => new.next_offset == old.next_offset,
        (Some(old), Some(new)) => new == old && before.object.is_none(),
    };
    seal_fits && now.epoch == before.epoch
}

/// Whether sealed segments and recorded holes follow each other from the partition's base on.
fn is_whole(catalog: &Catalog, partition: &Partition) -> bool {
    let past_hole =
        |offset| partition.upkeep.holes.iter().find(|hole| hole.start == offset).map_or(offset, |hole| hole.end);
    let mut seals = catalog.log(partition.id, LogKind::Messages).filter_map(|segment| segment.seal);
    let follow =
        |reached, seal: tidelog_metadata::Seal| (seal.first_offset == past_hole(reached)).then_some(seal.next_offset);
    seals.try_fold(partition.base(), follow).is_some()
}
