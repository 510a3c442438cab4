//! Keeps the store and the metadata service informed of each other: deletions and epochs one way, reports the other.
//!
//! Only a catalog that says so deletes anything, and what it says of deletion holds however stale it is.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tidelog_metadata::{Catalog, Change, MetadataClient, Report};
use tidelog_proto::{NodeId, PartitionId};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::store::Store;

/// How often every stored segment is looked up. That finds those which came and went between two catalogs, and those
/// which a late append has brought back.
const SWEEP_INTERVAL: Duration = Duration::from_secs(20);

/// The catalog may change thousands of times a second, and nothing here is that urgent.
const CATALOG_PAUSE: Duration = Duration::from_millis(50);

const TICK: Duration = Duration::from_millis(500);

/// Drops what has been deleted or tiered.
pub(super) async fn deletions(store: Store, metadata: MetadataClient) {
    let mut catalogs = metadata.watch();
    let (mut seen, mut next_sweep) = (Arc::<Catalog>::default(), Instant::now());
    loop {
        let catalog = catalogs.borrow_and_update().clone();
        let (mut segments, mut partitions_changed) = (Vec::new(), false);
        for change in catalog.changes_since(&seen) {
            match change {
                Change::SegmentRemoved(id) => segments.push(id),
                Change::Segment(segment) if segment.object.is_some() => segments.push(segment.id),
                Change::PartitionRemoved(_) | Change::Counters(_) => partitions_changed = true,
                _ => {}
            }
        }
        if Instant::now() >= next_sweep {
            (partitions_changed, next_sweep) = (true, Instant::now() + SWEEP_INTERVAL);
            segments.extend(store.segments());
        }
        // This fences before it drops. If the disk is too full for it, the next sweep tries again.
        if partitions_changed {
            store.delete_partitions(deleted_partitions(&catalog)).await.ok();
        }
        let is_tiered = |id| catalog.segment(id).is_some_and(|segment| segment.object.is_some());
        segments.retain(|id| {
            (is_tiered(*id) || catalog.is_segment_deleted(*id)) && !catalog.is_partition_deleted(id.partition)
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
            let own = catalog.segments().filter(|segment| segment.ensemble.contains(&id));
            let segments = own.map(|segment| segment.id).collect();
            if store.delete_partitions(deleted_partitions(&catalog)).await.is_ok()
                && store.reload(loss, epochs, segments).await.is_ok()
            {
                tracing::info!("epochs are reloaded from metadata");
            }
        }
        sleep(TICK).await;
    }
}

/// Keeps the report that heartbeats carry up to date.
pub(super) async fn report(store: Store, report: watch::Sender<Report>, gauges: Gauges) {
    loop {
        timeout(TICK, store.changed()).await.ok();
        let was_writable = report.borrow().writable;
        update_report(&store, &report, &gauges);
        match (was_writable, report.borrow().writable) {
            (true, false) => tracing::warn!("the bookie is read-only: its disk is full, or records are lost"),
            (false, true) => tracing::info!("the bookie takes appends again"),
            _ => {}
        }
    }
}

pub(super) fn update_report(store: &Store, report: &watch::Sender<Report>, gauges: &Gauges) {
    let status = store.status();
    report.send_modify(|report| {
        (report.writable, report.used_bytes, report.free_bytes) =
            (status.writable, status.used_bytes, status.free_bytes);
        gauges.writable.set(report.writable.into());
        gauges.used_bytes.set(report.used_bytes.cast_signed());
        gauges.live_bytes.set(status.live_bytes.cast_signed());
        gauges.free_bytes.set(report.free_bytes.cast_signed());
        gauges.missing_copies.set(report.missing_copies.cast_signed());
    });
}

/// The report, as metrics.
#[derive(Clone)]
pub(super) struct Gauges {
    writable: Gauge,
    used_bytes: Gauge,
    live_bytes: Gauge,
    free_bytes: Gauge,
    missing_copies: Gauge,
}

impl Gauges {
    pub(super) fn register(registry: &mut Registry) -> Self {
        let mut gauge = |name: &str, help: &str| {
            let gauge = Gauge::default();
            registry.register(name, help, gauge.clone());
            gauge
        };
        Self {
            writable: gauge("writable", "1 while the bookie takes appends"),
            used_bytes: gauge("used_bytes", "Disk space of extents and indexes"),
            live_bytes: gauge("live_bytes", "The part of that which holds entries that are still needed"),
            free_bytes: gauge("free_bytes", "Disk space left before the bookie turns read-only"),
            missing_copies: gauge("missing_copies", "Segments whose copy here is short, damaged or in doubt"),
        }
    }
}
