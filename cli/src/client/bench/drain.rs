//! Works a subscription off as fast as it goes.

use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Serialize;
use tidelog_client::{Outcome, Queue, WorkerOptions};
use tokio::time::{Instant, timeout};

const PREFETCH: u32 = 16_000;
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Serialize)]
pub(super) struct Drained {
    pub(super) acked: u64,
    /// From before the worker connects until its last ack is on a majority of bookies.
    pub(super) seconds: f64,
    pub(super) messages_per_second: f64,
}

/// Receives `count` messages and acks each by its own receipt. The subscription's counts must agree afterwards.
pub(super) async fn drain(queue: &Queue, count: u64) -> anyhow::Result<Drained> {
    let start = Instant::now();
    let worker = queue.worker(WorkerOptions::default().prefetch(PREFETCH)).await?;
    for acked in 0..count {
        let job = timeout(PATIENCE, worker.next())
            .await
            .with_context(|| format!("only {acked} of {count} messages came"))??;
        worker.settle(&job, Outcome::Ack);
    }
    let stale = worker.flush().await?;
    let seconds = start.elapsed().as_secs_f64();
    worker.close().await?;
    let counts = queue.describe().await?.counts.unwrap_or_default();
    ensure!(
        (stale, counts.acked, counts.backlog) == (0, count, 0),
        "of {count} acks {stale} were stale, and the subscription counts {} acked and {} left",
        counts.acked,
        counts.backlog
    );
    Ok(Drained { acked: count, seconds, messages_per_second: count as f64 / seconds })
}
