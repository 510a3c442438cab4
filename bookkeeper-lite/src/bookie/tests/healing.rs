use std::time::Duration;

use super::*;
use crate::store::tests::flip_near;

#[tokio::test]
async fn a_bookie_that_fell_behind_catches_up_once_the_segment_is_sealed() {
    let cluster = Cluster::start().await;
    let (ahead, behind, absent) = (cluster.bookie().await, cluster.bookie().await, cluster.bookie().await);
    cluster.open(&[(&ahead, COUNT), (&behind, 7), (&absent, 0)]).await;
    let (ahead, absent) = (ahead.stop().await, absent.cut_power().await);
    cluster.seal().await;
    cluster.until_reported(&behind, |report| report.missing_copies == 1).await;

    let (_ahead, absent) = (cluster.bookie_on(&ahead).await, cluster.bookie_on(&absent).await);
    for bookie in [behind, absent] {
        until(async || bookie.has_all().await).await;
        cluster.until_reported(&bookie, |report| report.missing_copies == 0).await;
    }
}

#[tokio::test]
async fn two_copies_that_are_damaged_in_different_places_heal_each_other() {
    let cluster = Cluster::start().await;
    let (first, second) = (cluster.bookie().await, cluster.bookie().await);
    cluster.open(&[(&first, COUNT), (&second, COUNT)]).await;
    for (bookie, number) in [(&first, 5), (&second, 6)] {
        flip_near(&bookie.disk, ".extent", format!("<1/messages/0:{number}>").as_bytes(), 100);
        assert_eq!(bookie.read(number).await.unwrap_err().code(), tonic::Code::DataLoss);
    }
    until(async || first.has_all().await && second.has_all().await).await;
    assert_eq!([first.holding().await, second.holding().await], [Some(COUNT); 2]);
}

#[tokio::test]
async fn a_lost_fence_is_reloaded_and_doubt_ends_with_the_seal() {
    let cluster = Cluster::start().await;
    let (sound, hurt) = (cluster.bookie().await, cluster.bookie().await);
    cluster.open(&[(&sound, COUNT), (&hurt, COUNT)]).await;
    cluster.propose(Command::Release { partition: segment(1).partition, epoch: cluster.epoch() }).await;
    let Epoch(epoch @ 1..) = cluster.epoch() else { panic!("a release raises the epoch") };
    hurt.fence(segment(1), epoch).await.unwrap();
    let disk = hurt.stop().await;
    let mut extents = disk.files().into_iter().filter(|(path, _)| path.extension().is_some_and(|end| end == "extent"));
    disk.truncate(&extents.next_back().unwrap().0, 0).unwrap();

    let hurt = cluster.bookie_on(&disk).await;
    cluster.until_reported(&hurt, |report| report.writable && report.missing_copies == 1).await;
    assert_eq!(hurt.fence(segment(1), 0).await.unwrap(), (epoch, None));
    assert_eq!(hurt.fence(segment(2), 0).await.unwrap(), (0, Some(0)));
    cluster.seal().await;
    cluster.until_reported(&hurt, |report| report.missing_copies == 0).await;
    assert!(hurt.has_all().await && hurt.holding().await == Some(COUNT));
}

#[tokio::test]
async fn a_lost_member_is_replaced_by_a_complete_copy() {
    let cluster = Cluster::start().await;
    let (kept, lost, spare) = (cluster.bookie().await, cluster.bookie().await, cluster.bookie().await);
    cluster.open(&[(&kept, COUNT), (&lost, COUNT)]).await;
    let node = lost.id();
    cluster.propose(Command::SetLeaving { node, leaving: true }).await;
    lost.cut_power().await;
    until(async || cluster.metadata.catalog().node(node).unwrap().lost).await;
    cluster.seal().await;
    until(async || cluster.is_member(spare.id())).await;
    assert!(spare.has_all().await && !cluster.is_member(node));
}

#[tokio::test]
async fn a_repair_that_is_interrupted_again_and_again_resumes_and_its_disk_use_stays_bounded() {
    const MORE: u64 = 1000;
    let cluster = Cluster::start().await;
    let leaving = cluster.bookie().await;
    cluster.open(&[(&leaving, MORE)]).await;
    let seal = Seal { end: EntryId(MORE), ..Seal::default() };
    cluster.propose(Command::SealSegment { id: segment(1), epoch: cluster.epoch(), seal }).await;
    cluster.propose(Command::SetLeaving { node: leaving.id(), leaving: true }).await;

    let (mut disk, mut held) = (MemoryDisk::new(0), 0);
    // The disk is slow, so that each life ends in the middle of a write.
    disk.set_latency(Duration::from_millis(4)..=Duration::from_millis(6));
    for _ in 0..5 {
        let spare = cluster.bookie_on(&disk).await;
        let (before, found) = (disk.used_bytes(), spare.holding().await.unwrap());
        assert!(found >= std::mem::replace(&mut held, found));
        until(async || disk.used_bytes() > before + (128 << 10) || cluster.is_member(spare.id())).await;
        disk = spare.cut_power().await;
    }
    assert!(held > 0);
    disk.set_latency(Duration::ZERO..=Duration::ZERO);
    let spare = cluster.bookie_on(&disk).await;
    until(async || cluster.is_member(spare.id())).await;
    assert_eq!(spare.holding().await, Some(MORE));
    assert!(disk.used_bytes() < MORE * 3000 * 3 / 2, "{}", disk.used_bytes());
}
