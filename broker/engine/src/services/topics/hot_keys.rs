//! Finds a topic's hottest keys by reading the newest messages of its fullest partitions. Publishing pays nothing for it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use tidelog_metadata::Topic;
use tidelog_proto::wire::v1;
use tidelog_proto::{FetchLimits, Position, Result};
use tokio::time::timeout;

use crate::routing::Router;

const PARTITIONS: usize = 8;
const SAMPLE: FetchLimits = FetchLimits { max_messages: 2_000, max_bytes: 4 << 20, wait: Duration::ZERO };
const PATIENCE: Duration = Duration::from_secs(2);

const KEYS: usize = 10;
const KEY_BYTES: usize = 256;

/// A partition that cannot be read in time is left out.
pub(super) async fn find(router: &Router, topic: &Arc<Topic>, partitions: &[v1::Partition]) -> Vec<v1::HotKey> {
    let size = |partition: &v1::Partition| partition.messages();
    let total = partitions.iter().map(size).sum::<u64>() as f64;
    let mut fullest: Vec<_> = partitions.iter().filter(|partition| size(partition) > 0).collect();
    fullest.sort_by_key(|partition| Reverse(size(partition)));
    let samples = fullest.into_iter().take(PARTITIONS).map(|partition| async move {
        let shares = timeout(PATIENCE, shares(router, topic, partition)).await.ok()?.ok()?;
        let weight = size(partition) as f64 / total;
        Some(shares.into_iter().map(move |(key, share)| v1::HotKey {
            key,
            partition: partition.partition,
            share: share * weight,
        }))
    });
    let mut keys: Vec<_> = join_all(samples.collect::<Vec<_>>()).await.into_iter().flatten().flatten().collect();
    keys.sort_by(|one, other| other.share.total_cmp(&one.share));
    keys.truncate(KEYS);
    keys
}

/// Each key's part of a partition's newest messages. One that appears once is not hot, however small the sample.
async fn shares(router: &Router, topic: &Arc<Topic>, partition: &v1::Partition) -> Result<Vec<(Bytes, f64)>> {
    let route = router.route_to(topic, partition.partition).await?;
    let from = router.offset_of_last(&route, SAMPLE.max_messages as u64).await?;
    let fetched = router.fetch(&route, Position::Offset(from), SAMPLE).await?;
    let count = move || {
        let (mut counts, mut sampled) = (BTreeMap::<Bytes, u32>::new(), 0);
        for batch in &fetched.batches {
            for stored in batch.messages(0, from)?.take(SAMPLE.max_messages - sampled) {
                sampled += 1;
                if let Some(key) = stored?.message.key {
                    *counts.entry(Bytes::copy_from_slice(&key[..key.len().min(KEY_BYTES)])).or_default() += 1;
                }
            }
        }
        let repeated = counts.into_iter().filter(|(_, count)| *count > 1);
        Ok(repeated.map(|(key, count)| (key, f64::from(count) / sampled as f64)).collect())
    };
    router.env().compute(count).await
}
