//! What a recovery gives out afterwards, and whom it lets go on. The tests on real processes have the messages.

use tidelog_env::Env;
use tidelog_metadata::{Catalog, Change, Counters, Object, Partition, Seal, Segment, Snapshot, TakenTurn, Turn};
use tidelog_node::bucket::{Bucket, MemoryBucket};
use tidelog_proto::{ClaimId, ClusterId, Epoch, LogKind, Offset, PartitionId, Timestamp, TopicId};

use super::{put_partition, restore};

async fn lost_cluster() -> MemoryBucket {
    let (bucket, mut catalog) = (MemoryBucket::default(), Catalog::default());
    catalog.apply(Change::Counters(Counters { cluster: ClusterId(7), ..Counters::default() }));
    Snapshot { catalog, taken_at: Timestamp(0) }.write(&Env::real(), &bucket).await.unwrap();
    bucket
}

/// Recovers, and returns the last ids of the new catalog.
async fn recover(bucket: &MemoryBucket) -> [u64; 5] {
    let env = Env::real();
    restore(&env, bucket).await.unwrap().commit(&env, bucket).await.unwrap();
    let catalog = Snapshot::newest(bucket).await.unwrap().0.unwrap().catalog;
    let Counters { last_topic, last_partition, last_group, last_subscription, .. } = catalog.counters();
    [last_topic.0, last_partition.0, last_group.0, last_subscription.0, catalog.store().last_claim.0]
}

#[tokio::test]
async fn every_recovery_passes_over_the_ids_that_were_given_out_since_the_snapshot() {
    let (bucket, mut before) = (lost_cluster().await, [0; 5]);
    for recoveries in 1..=3 {
        let after = recover(&bucket).await;
        assert!(before.iter().zip(after).all(|(before, after)| after >= before + 1_000_000), "{before:?}, {after:?}");
        before = after;
        // The third recovery has only the snapshot that the second started from.
        if recoveries == 2 {
            bucket.delete(&"snapshots/0002-0000000000000000".into()).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_recovery_changes_nothing_if_the_store_has_been_used_while_it_was_read() {
    let (env, bucket) = (Env::real(), lost_cluster().await);
    let restored = restore(&env, &bucket).await.unwrap();
    assert_eq!(TakenTurn { turn: Turn::default().next(&env), recoveries: 0 }.take(&bucket).await, Ok(true));
    let refusal = restored.commit(&env, &bucket).await.unwrap_err().to_string();
    assert!(refusal.contains("not lost"), "{refusal}");
    assert_eq!(Snapshot::newest_name(&bucket).await, Ok(Some((0, 0))));
}

#[test]
fn messages_that_were_deleted_before_a_recovery_still_count_as_missed() {
    let mut record = Partition { start: Offset(11), ..Partition::new(PartitionId(1), TopicId(1), 0) };
    record.upkeep.hidden = 11;
    let tiered = Segment {
        id: record.next_segment(LogKind::Messages),
        epoch: Epoch(1),
        ensemble: Vec::new(),
        seal: Some(Seal { next_offset: Offset(5), ..Seal::default() }),
        sealed_at: None,
        object: Some(Object { claim: ClaimId(1), size_bytes: 9, ..Object::default() }),
    };
    let mut catalog = Catalog::default();
    let resumes_at = put_partition(&mut catalog, &Catalog::default(), "orders", record, vec![tiered], 1).resumes_at;
    assert_eq!(catalog.partition(PartitionId(1)).unwrap().count_messages(Offset(7)..resumes_at), 4);
}
