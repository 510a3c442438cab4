//! Finds the objects that no catalog refers to, by listing the bucket a few partitions at a time.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use tidelog_node::bucket::{Bucket, BucketError};
use tidelog_proto::PartitionId;
use tokio::time::Instant;

use super::{ObjectName, ReadManifests};
use crate::Catalog;

/// Between two sweeps of the whole bucket: at least the first, and the second for each partition in it.
const INTERVAL: (Duration, Duration) = (Duration::from_secs(600), Duration::from_secs(1));

/// However many claims break, sweeps are this far apart for each partition.
const GAP_PER_PARTITION: Duration = Duration::from_millis(100);

/// After a claim has broken: once for what is there, and once for what its holder was still writing.
const AFTER_A_BREAK: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(30)];

/// A step lists so many partitions, and holds the names of that many at once.
const PARTITIONS: (usize, usize) = (16, 4);

/// Which partitions are to be swept, and when all of them next.
pub(super) struct Sweeper {
    pending: BTreeSet<PartitionId>,
    due: Instant,
    /// A sweep that must follow the next one.
    late: Option<Instant>,
    rested_at: Instant,
}

impl Sweeper {
    pub(super) fn new(now: Instant) -> Self {
        Self { pending: BTreeSet::new(), due: now, late: Some(now + AFTER_A_BREAK[1]), rested_at: now }
    }

    pub(super) fn next_due(&self) -> Instant {
        if self.pending.is_empty() { self.due } else { Instant::now() }
    }

    pub(super) fn is_whole_sweep_due(&self) -> bool {
        self.due <= Instant::now()
    }

    /// Says that a partition has dead objects whose names are not known.
    pub(super) fn suspect(&mut self, partition: PartitionId) {
        self.pending.insert(partition);
    }

    /// Says that any partition may have, now or in a moment.
    pub(super) fn suspect_all(&mut self) {
        let [soon, late] = AFTER_A_BREAK.map(|pause| Instant::now() + pause);
        (self.due, self.late) = (self.due.min(soon.max(self.rested_at)), Some(late));
    }

    /// Begins a sweep of the `partitions` that the bucket had at `now`.
    pub(super) fn begin_whole_sweep(&mut self, partitions: Vec<PartitionId>, now: Instant) {
        let count = partitions.len() as u32;
        self.pending.extend(partitions);
        self.rested_at = now + GAP_PER_PARTITION * count;
        let due = self.late.take().filter(|late| *late > now).unwrap_or(now + INTERVAL.0.max(INTERVAL.1 * count));
        self.due = due.max(self.rested_at);
    }

    /// The next few partitions. If their sweep fails, they must be suspected again.
    pub(super) fn take_next(&mut self) -> Vec<PartitionId> {
        std::iter::from_fn(|| self.pending.pop_first()).take(PARTITIONS.0).collect()
    }
}

/// The dead objects of some partitions.
pub(super) async fn sweep(
    bucket: &dyn Bucket,
    catalog: &Catalog,
    partitions: Vec<PartitionId>,
) -> Result<Vec<ObjectName>, BucketError> {
    stream::iter(partitions).map(|id| dead_objects(bucket, catalog, id)).buffered(PARTITIONS.1).try_concat().await
}

pub(super) async fn dead_objects(
    bucket: &dyn Bucket,
    catalog: &Catalog,
    partition: PartitionId,
) -> Result<Vec<ObjectName>, BucketError> {
    let mut names: BTreeSet<_> =
        ObjectName::list(bucket, Some(partition)).map_ok(|(name, _)| name).try_collect().await?;
    for manifest in catalog.manifests(partition) {
        match bucket.listed(manifest, 0, usize::MAX).await {
            Ok(listed) => {
                let live = listed.segments.iter().chain(&listed.lists).filter_map(ObjectName::of);
                live.for_each(|name| _ = names.remove(&name));
            }
            // Any of them may be needed to make the manifest again.
            Err(BucketError::Damaged(_) | BucketError::NotFound(_)) => {
                names.retain(|name| name.depends_on(catalog) != Some(manifest));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(names.into_iter().filter(|name| name.is_dead(catalog) || name.depends_on(catalog).is_some()).collect())
}
