//! Keeps the store in step with the catalog: its deletions, and after a loss its epochs.
//!
//! Only a catalog that says so deletes anything, and what it says of deletion holds however stale it is.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::{Catalog, Change, MetadataClient};
use tidelog_proto::{NodeId, PartitionId};
use tokio::time::{Instant, sleep, timeout_at};

use crate::store::Store;

/// How often every stored segment is looked up. That finds those which came and went between two catalogs, and those
/// which a late append has brought back.
const SWEEP_INTERVAL: Duration = Duration::from_secs(20);

/// The catalog may change thousands of times a second, and nothing here is that urgent.
const CATALOG_PAUSE: Duration = Duration::from_millis(50);

const LOSS_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Drops what has been deleted or made an object, and the carriers that failed claims have left.
pub(super) async fn deletions(store: Store, metadata: MetadataClient) {
    let mut catalogs = metadata.watch();
    let (mut seen, mut next_sweep) = (Arc::<Catalog>::default(), Instant::now());
    loop {
        let catalog = catalogs.borrow_and_update().clone();
        let (mut segments, mut partitions_changed) = (Vec::new(), false);
        // Partitions that came and went between two catalogs show only in the counter.
        let mut unseen = catalog.counters().last_partition.0.saturating_sub(seen.counters().last_partition.0);
        for change in catalog.changes_since(&seen) {
            match change {
                Change::SegmentRemoved(id) => segments.push(id),
                Change::Segment(segment) if segment.object.is_some() => segments.push(segment.id),
                Change::ClaimRemoved(id) => {
                    let ended = seen.claim(id).filter(|claim| claim.is_for_bookies);
                    segments.extend(ended.into_iter().flat_map(|claim| store.segments_within(claim.carriers())));
                }
                Change::Partition(it) if it.id > seen.counters().last_partition => unseen = unseen.saturating_sub(1),
                Change::PartitionRemoved(_) => partitions_changed = true,
                _ => {}
            }
        }
        if Instant::now() >= next_sweep {
            (partitions_changed, next_sweep) = (true, Instant::now() + SWEEP_INTERVAL);
            segments.extend(store.segments());
        }
        // This fences before it drops. If the disk is too full for it, the next sweep tries again.
        if partitions_changed || unseen > 0 {
            store.delete_partitions(deleted_partitions(&catalog)).await.ok();
        }
        let is_object = |id| catalog.segment(id).is_some_and(|segment| segment.object.is_some());
        segments.retain(|id| {
            (is_object(*id) || catalog.is_segment_deleted(*id)) && !catalog.is_partition_deleted(id.partition)
        });
        segments.into_iter().for_each(|id| store.drop_segment(id));
        seen = catalog;
        sleep(CATALOG_PAUSE).await;
        timeout_at(next_sweep, catalogs.changed()).await.ok();
    }
}

/// The ids that have been given out and are not in use.
fn deleted_partitions(catalog: &Catalog) -> Vec<RangeInclusive<PartitionId>> {
    let (mut gaps, mut next) = (Vec::new(), 1);
    for id in catalog.partitions().map(|partition| partition.id.0).chain([catalog.counters().last_partition.0 + 1]) {
        if id > next {
            gaps.push(PartitionId(next)..=PartitionId(id - 1));
        }
        next = id + 1;
    }
    gaps
}

/// Lets a store that has lost records take appends again.
///
/// An epoch is committed before anyone fences with it, and a segment is registered before anyone writes to it. So a
/// catalog that is read after the loss has every fence and every segment that the loss can have touched.
pub(super) async fn reload_after_losses(id: NodeId, store: Store, metadata: MetadataClient) {
    loop {
        if let Some(loss) = store.loss()
            && let Ok(catalog) = metadata.sync().await
        {
            let epochs = catalog.partitions().map(|partition| (partition.id, partition.epoch)).collect();
            let own = catalog.segments_on_bookies().filter(|segment| segment.ensemble.contains(&id));
            let segments = own.map(|segment| segment.id).collect();
            if store.delete_partitions(deleted_partitions(&catalog)).await.is_ok()
                && store.reload(loss, epochs, segments).await.is_ok()
            {
                tracing::info!("epochs are reloaded from metadata");
            }
        }
        sleep(LOSS_CHECK_INTERVAL).await;
    }
}
