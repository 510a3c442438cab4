//! Holds the catalog to its rules, through every change that reaches a watcher.

use anyhow::{Result, ensure};
use tidelog_metadata::{Catalog, Change, MetadataClient, Segment};
use tidelog_proto::LogKind;

/// Returns only with a broken rule.
pub(crate) async fn watch(metadata: &MetadataClient) -> Result<()> {
    let (mut catalogs, mut earlier) = (metadata.watch(), metadata.catalog());
    loop {
        catalogs.changed().await?;
        let later = catalogs.borrow_and_update().clone();
        ensure!(later.version() >= earlier.version(), "the catalog went back");
        later.changes_since(&earlier).try_for_each(|change| check(&earlier, &later, &change))?;
        earlier = later;
    }
}

fn check(earlier: &Catalog, later: &Catalog, change: &Change) -> Result<()> {
    tracing::debug!(?change);
    match change {
        Change::Partition(now) => {
            let Some(before) = earlier.partition(now.id) else { return Ok(()) };
            let same_owner = now.owner == before.owner || now.owner.is_none();
            ensure!(now.epoch > before.epoch || (now.epoch == before.epoch && same_owner), "{before:?} became {now:?}");
        }
        Change::Segment(now) => {
            if let Some(before) = earlier.segment(now.id) {
                let allowed = now.seal.is_some() && before.seal.is_none_or(|seal| now.seal == Some(seal));
                ensure!(allowed && now.epoch == before.epoch, "{before:?} became {now:?}");
            }
            ensure!(!earlier.is_segment_deleted(now.id), "segment {} came back", now.id);
            ensure!(now.id.log == LogKind::State || continues_its_log(later, now), "{now:?} leaves a gap in its log");
        }
        Change::SegmentRemoved(id) => {
            let had_messages =
                id.log == LogKind::Messages && earlier.segment(*id).is_some_and(|was| was.seal.is_some());
            ensure!(!had_messages || later.partition(id.partition).is_none(), "the sealed segment {id} was removed");
        }
        _ => {}
    }
    Ok(())
}

fn continues_its_log(catalog: &Catalog, segment: &Segment) -> bool {
    let before = catalog.log(segment.id.partition, segment.id.log).rev().find(|other| other.id < segment.id);
    let expected = before.map_or(Some(Default::default()), |before| before.seal.map(|seal| seal.next_offset));
    segment.seal.is_none_or(|seal| Some(seal.first_offset) == expected)
}
