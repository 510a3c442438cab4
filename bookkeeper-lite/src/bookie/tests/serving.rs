use tidelog_node::data_dir::Problem;
use tidelog_test_disk::Failure;
use tonic::Code;

use super::*;

#[tokio::test]
async fn each_append_gets_its_own_answer_in_order() {
    use AppendResult::{Damaged, Fenced, Gap, Stored};
    let cluster = Cluster::start().await;
    let bookie = cluster.bookie().await;
    bookie.fence(segment(2), 2).await.unwrap();
    let mut sent = [entries(segment(1), 0..3), entries(segment(2), 0..1)].concat();
    sent[1].payload.truncate(5);
    assert_eq!(bookie.append(sent, Some(Epoch(1))).await.unwrap(), [Stored, Damaged, Gap, Fenced]);
    assert_eq!(bookie.append(entries(segment(2), 0..1), None).await.unwrap(), [Stored]);
    assert_eq!((bookie.holding().await, bookie.read(1).await.unwrap()), (Some(1), vec![]));
}

#[tokio::test]
async fn a_wiped_bookie_does_not_answer_for_its_former_self() {
    let cluster = Cluster::start().await;
    let former = cluster.bookie().await;
    let (target, disk) = (former.target, former.cut_power().await);
    disk.wipe();
    let wiped = Running { target, ..cluster.bookie_on(&disk).await };
    assert_eq!(wiped.fence(segment(1), 1).await.unwrap_err().code(), Code::FailedPrecondition);
    assert_eq!(wiped.read(0).await.unwrap_err().code(), Code::FailedPrecondition);
    assert_eq!(wiped.append(entries(segment(1), 0..1), None).await.unwrap_err().code(), Code::FailedPrecondition);
}

#[tokio::test]
async fn a_restarted_bookie_serves_only_reads_without_metadata_and_refuses_another_cluster() {
    let mut cluster = Cluster::start().await;
    let bookie = cluster.bookie().await;
    cluster.open(&[(&bookie, COUNT)]).await;
    let (target, disk) = (bookie.target, bookie.cut_power().await);

    let silent = Env::real().network.listen("127.0.0.1:0").await.unwrap();
    cluster.address = silent.address().to_string();
    let alone = Running { target, ..cluster.launch(&disk).await };
    until(async || alone.has_all().await).await;
    assert!(!alone.lifecycle.is_ready());
    assert_eq!(alone.fence(segment(1), 1).await.unwrap_err().code(), Code::Unavailable);

    let other = Cluster::start().await;
    let refusal = other.launch(&alone.stop().await).await.task.await.unwrap();
    assert!(matches!(refusal, Err(BookieError::DataDir(DataDirError { problem: Problem::OtherCluster { .. }, .. }))));
}

#[tokio::test]
async fn a_failed_flush_ends_the_bookie_with_an_error() {
    let cluster = Cluster::start().await;
    let bookie = cluster.bookie().await;
    bookie.disk.fail_next(Failure::Flush, u32::MAX);
    assert!(bookie.append(entries(segment(1), 0..1), None).await.is_err());
    assert!(matches!(bookie.task.await.unwrap(), Err(BookieError::Store { .. })));
}

#[tokio::test]
async fn a_deleted_topic_is_fenced_and_its_space_is_freed() {
    let cluster = Cluster::start().await;
    let bookie = cluster.bookie().await;
    cluster.open(&[(&bookie, COUNT)]).await;
    cluster.until_reported(&bookie, |report| report.used_bytes > COUNT * 3000).await;
    cluster.propose(Command::erase(cluster.metadata.catalog().counters().last_topic)).await;
    // The open extent stays, with its index.
    cluster.until_reported(&bookie, |report| report.used_bytes <= 68 << 10).await;
    assert_eq!(bookie.fence(segment(1), 0).await.unwrap(), (Epoch::DELETED.0, Some(0)));
}
