//! The marker and snapshots, as they are stored.

mod manifests;

use object_store::ObjectStoreExt;
use tidelog_env::Env;
use tidelog_node::bucket::MemoryBucket;
use tidelog_proto::{ClaimId, ClusterId, LogKind, PartitionId, SegmentId, Timestamp};

use super::*;
use crate::{Catalog, fixtures};

const MARKER: &[u8] = include_bytes!("../../../fixtures/bucket-marker-v1");
const SNAPSHOT: &[u8] = include_bytes!("../../../fixtures/bucket-snapshot-v1");
const SNAPSHOT_PATH: &str = "snapshots/0002-0000000000000000";

const SEGMENT: SegmentId = SegmentId { partition: PartitionId(4), log: LogKind::Messages, number: 6 };

fn snapshot() -> Snapshot {
    Snapshot { catalog: fixtures::catalog(), taken_at: Timestamp(1_800_000_000_000) }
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
async fn version_1_is_what_we_write() {
    let bucket = MemoryBucket::default();
    Marker { cluster: ClusterId(7), recovered: true }.write(&bucket).await.unwrap();
    snapshot().write(&Env::real(), &bucket).await.unwrap();
    for (path, stored) in [("cluster", MARKER), (SNAPSHOT_PATH, SNAPSHOT)] {
        assert_eq!(read(&bucket, &path.into()).await.unwrap()[..], *stored, "{path}");
    }
}

#[tokio::test]
async fn the_records_of_a_clusters_history_keep_opening() {
    let mut catalog = Catalog::default();
    fixtures::history().into_iter().for_each(|change| catalog.apply(change));
    let snapshot = Snapshot { catalog, ..snapshot() };
    let bucket = holding(&[(SNAPSHOT_PATH, include_bytes!("../../../fixtures/bucket-snapshot-history-v2"))]).await;
    assert_eq!(Snapshot::newest(&bucket).await, Ok((Some(snapshot), Vec::new())));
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

    let unmarked = holding(&[(ObjectName::new(SEGMENT, ClaimId(1)).path().as_ref(), b"")]).await;
    assert!(matches!(Marker::claim(&unmarked, ClusterId(1)).await, Err(BucketError::Refused(_))));
}
