//! The marker and snapshots, as they are stored.

use std::sync::Arc;

use object_store::ObjectStoreExt;
use tidelog_env::Env;
use tidelog_env::bucket::MemoryBucket;
use tidelog_proto::{ClaimId, ClusterId, LogKind, PartitionId, SegmentId, Timestamp, TopicId, TopicSettings};

use super::*;
use crate::{Catalog, Change, Object, Partition, Seal, Segment, Store, Topic};

const MARKER: &[u8] = include_bytes!("../../fixtures/bucket-marker-v1");
const SNAPSHOT: &[u8] = include_bytes!("../../fixtures/bucket-snapshot-v1");
const SNAPSHOT_PATH: &str = "snapshots/0002-0000000000000000";

const SEGMENT: SegmentId = SegmentId { partition: PartitionId(4), log: LogKind::Messages, number: 6 };

fn snapshot() -> Snapshot {
    let (id, settings) = (TopicId(3), TopicSettings::default());
    let object = Some(Object { claim: ClaimId(9), size_bytes: 700, index_at: 600, level: 1, oldest_tombstone: None });
    let mut catalog = Catalog::default();
    for change in [
        Change::Topic(Arc::new(Topic {
            id,
            name: "orders".into(),
            settings,
            partitions: vec![SEGMENT.partition],
            creation_token: 1,
            growths: Vec::new(),
            growing_from: Vec::new(),
        })),
        Change::Partition(Partition::new(SEGMENT.partition, id, 0)),
        Change::Segment(Segment {
            id: SEGMENT,
            epoch: Default::default(),
            ensemble: Vec::new(),
            seal: Some(Seal::default()),
            object,
        }),
        Change::Store(Store { url: "s3://bucket".into(), recoveries: 2, ..Store::default() }),
    ] {
        catalog.apply(change);
    }
    Snapshot { catalog, taken_at: Timestamp(1_800_000_000_000) }
}

async fn holding(objects: &[(&str, &[u8])]) -> MemoryBucket {
    let bucket = MemoryBucket::default();
    for (path, bytes) in objects {
        bucket.objects().put(&Path::from(*path), bytes.to_vec().into()).await.unwrap();
    }
    bucket
}

#[tokio::test]
async fn version_1_keeps_opening() {
    let bucket = holding(&[("cluster", MARKER), (SNAPSHOT_PATH, SNAPSHOT)]).await;
    assert_eq!(Marker::read(&bucket).await, Ok(Some(Marker { cluster: ClusterId(7), recovered: true })));
    assert_eq!(Snapshot::newest(&bucket).await, Ok((Some(snapshot()), Vec::new())));
}

#[tokio::test]
async fn a_damaged_snapshot_is_named_and_the_one_before_it_is_used() {
    let bucket = holding(&[("snapshots/0002-0000000000000005", b"rubbish")]).await;
    snapshot().write(&Env::real(), &bucket).await.unwrap();
    let (found, problems) = Snapshot::newest(&bucket).await.unwrap();
    assert_eq!(found, Some(snapshot()));
    assert!(problems.concat().contains("0000000000000005 is damaged"), "{problems:?}");
}

#[tokio::test]
async fn a_snapshot_of_an_unknown_version_is_refused_by_name() {
    let mut future = Vec::new();
    frame::put_as(2, &mut future, b"");
    let refusal = Snapshot::newest(&holding(&[(SNAPSHOT_PATH, &future)]).await).await.unwrap_err();
    assert!(matches!(&refusal, BucketError::Refused(why) if why.contains("format version 2")), "{refusal}");
}

#[tokio::test]
async fn a_prefix_goes_to_the_first_cluster_that_claims_it_and_only_if_it_has_no_segments() {
    let bucket = MemoryBucket::default();
    for _ in 0..2 {
        assert_eq!(Marker::claim(&bucket, ClusterId(1)).await, Ok(()));
    }
    assert!(Marker::claim(&bucket, ClusterId(2)).await.unwrap_err().to_string().contains("another cluster"));

    let unmarked = holding(&[(ObjectName { segment: SEGMENT, claim: ClaimId(1) }.path().as_ref(), b"")]).await;
    assert!(matches!(Marker::claim(&unmarked, ClusterId(1)).await, Err(BucketError::Refused(_))));
}
