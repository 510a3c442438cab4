//! Reads manifests through the cache, and does the work of the claims that change them.
//!
//! A manifest holds nothing that its segments' objects do not say of themselves. So one that is damaged or missing
//! loses no message: it is made again from their indexes, and the next one that is written is sound.

use std::cmp::Reverse;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use object_store::ObjectStoreExt;
use tidelog_metadata::{Claim, Command, Manifest, ObjectKind, ObjectName, ReadManifests, Recalled, Segment};
use tidelog_node::bucket::{Bucket, BucketError};
use tidelog_proto::SegmentId;

use super::Failure;
use super::indexes::{READS_AT_ONCE, read_index};
use super::parts::Parts;
use super::worker::Worker;

/// The leader is offered so many of a manifest's oldest segments, and takes what it needs.
const OFFERED: usize = 128;

pub(super) async fn archive(worker: &Worker, claim: &Claim) -> Result<(), Failure> {
    let mut run = worker.claimed(claim);
    // Retention will not see these for a long time, so it cannot date those whose broker's clock was ahead.
    let undated = run.iter_mut().filter(|it| it.sealed_at.is_none() && it.ages_from() > Some(claim.granted_at));
    undated.for_each(|segment| segment.sealed_at = Some(claim.granted_at));
    let first = run.first().ok_or(Failure::Gone)?.id.number;
    let manifest = Manifest::write(&*worker.link.bucket().await?, &worker.parts, &run, claim.id).await?;
    let (seal, object) = manifest.seal.zip(manifest.object).expect("a manifest has both");
    let SegmentId { partition, number: last, .. } = manifest.id;
    worker.propose(Command::StoreObject { claim: claim.id, partition, first, last, seal, object, carrier: None }).await
}

pub(super) async fn recall(worker: &Worker, claim: &Claim) -> Result<(), Failure> {
    let manifest = worker.claimed(claim).pop().ok_or(Failure::Gone)?;
    let segments = worker.parts.listed(&manifest, 0, OFFERED).await?.segments;
    let recalled = Recalled { manifest: manifest.object.ok_or(Failure::Gone)?.claim, segments };
    worker.propose(Command::Recall { claim: claim.id, recalled }).await
}

#[async_trait]
impl ReadManifests for Parts {
    async fn records(&self, list: &Segment) -> Result<Vec<Segment>, BucketError> {
        let (bucket, name) = (self.link.bucket().await?, ObjectName::of(list).expect("a manifest is an object"));
        let key = format!("{}/{}", self.link.cluster(), name.path());
        let read = async || {
            let (from, wanted) = (bucket.clone(), list.clone());
            let download = async move { sound_object(&*from, name, &wanted).await };
            let decoded = Manifest::decode(&*bucket, list, &self.cache.get(key.clone(), download.boxed()).await?);
            Ok(decoded.inspect_err(|_| self.cache.remove(&key)))
        };
        // What was downloaded has been verified, so the fault is the cache's.
        match read().await? {
            Err(_) => read().await?,
            records => records,
        }
    }
}

async fn sound_object(bucket: &dyn Bucket, name: ObjectName, list: &Segment) -> Result<Bytes, BucketError> {
    let stored = async { bucket.objects().get(&name.path()).await?.bytes().await };
    let stored = stored.await.map_err(|error| bucket.explain(error));
    match stored.and_then(|bytes| Manifest::decode(bucket, list, &bytes).map(|_| bytes)) {
        Err(error @ (BucketError::Damaged(_) | BucketError::NotFound(_))) => {
            tracing::warn!(%error, "a manifest is made again from its segments' objects");
            let records = from_indexes(bucket, list).await?;
            if list.is_made_of(&records) { Ok(Manifest::encode(list, records)) } else { Err(error) }
        }
        read => read,
    }
}

/// The segments that `list` stands for. Where two objects overlap, the later claim wins.
async fn from_indexes(bucket: &dyn Bucket, list: &Segment) -> Result<Vec<Segment>, BucketError> {
    let numbers = list.manifest().unwrap_or_default().first_segment..=list.id.number;
    let mut names: Vec<_> = ObjectName::list(bucket, Some(list.id.partition)).try_collect().await?;
    names.retain(|(name, _)| name.kind == ObjectKind::Messages && numbers.contains(&name.segment.number));
    names.sort_by_key(|(name, _)| Reverse((name.segment, name.claim)));
    let read = |(name, size_bytes)| read_index(bucket, name, size_bytes).map_ok(move |index| (name, index));
    let mut indexes = stream::iter(names).map(read).buffered(READS_AT_ONCE);
    let (mut records, mut before) = (Vec::new(), u64::MAX);
    while let Some((name, index)) = indexes.try_next().await? {
        if name.segment.number < before {
            before = index.0.first_segment;
            // None was sealed later than the last, so by that time none expires early.
            let (seal, object) = (Some(index.seal()), Some(index.object()));
            records.push(Segment { id: name.segment, seal, object, ..list.clone() });
        }
    }
    records.reverse();
    Ok(records)
}
