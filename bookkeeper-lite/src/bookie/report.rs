//! Keeps the report that heartbeats carry, and the metrics that show it, up to date with the store.

use std::time::Duration;

use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tidelog_metadata::Report;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::store::{Status, Store};

const TICK: Duration = Duration::from_millis(500);

/// Each report of progress costs a heartbeat.
const PROGRESS_PAUSE: Duration = Duration::from_millis(50);

pub(super) async fn run(store: Store, report: watch::Sender<Report>, gauges: Gauges) {
    loop {
        timeout(TICK, store.changed()).await.ok();
        let was_writable = report.borrow().writable;
        update(&store, &report, &gauges);
        match (was_writable, report.borrow().writable) {
            (true, false) => tracing::warn!("the bookie is read-only: its disk is full, or records are lost"),
            (false, true) => tracing::info!("the bookie takes appends again"),
            _ => {}
        }
    }
}

/// Reports the first write after a pause at once, and then no more often than [`PROGRESS_PAUSE`].
pub(super) async fn progress(store: Store, report: watch::Sender<Report>) {
    loop {
        store.progressed().await;
        report.send_modify(|report| report.progress = store.progress());
        sleep(PROGRESS_PAUSE).await;
    }
}

pub(super) fn update(store: &Store, report: &watch::Sender<Report>, gauges: &Gauges) {
    let Status { writable, used_bytes, live_bytes, free_bytes, reserve_bytes } = store.status();
    report.send_modify(|report| {
        report.progress = store.progress();
        *report = Report { writable, used_bytes, free_bytes, reserve_bytes, ..*report };
        gauges.writable.set(report.writable.into());
        gauges.used_bytes.set(report.used_bytes.cast_signed());
        gauges.live_bytes.set(live_bytes.cast_signed());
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
