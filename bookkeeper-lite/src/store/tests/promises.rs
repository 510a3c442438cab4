use AppendResult::{Fenced, Gap, Stored};
use tidelog_env::disk::OsDisk;
use tidelog_test_disk::Failure;

use super::*;

#[tokio::test(start_paused = true)]
async fn a_segment_is_a_gap_free_prefix_and_a_repeat_is_stored_once() {
    let mut machine = Machine::new(0);
    let store = machine.start().await;
    let offered = [0, 0, 2, 1, 2].map(|number| entry(segment(1), number, 3000));
    assert_eq!(store.offer(offered.into(), OWNER).await, [Stored, Stored, Gap, Stored, Stored]);
    assert_eq!(store.read_all(segment(1)).await, entries(segment(1), 0..3));
    assert_eq!((store.holding(segment(1)).await, store.holding(segment(2)).await), (Some(3), Some(0)));
}

#[tokio::test(start_paused = true)]
async fn fence_survives_restart_and_is_checked_before_a_repeat() {
    let mut machine = Machine::new(0);
    let store = machine.start().await;
    store.put(entries(segment(1), 0..2)).await;
    assert_eq!(store.fence_one(segment(1), 5).await, (5, Some(2)));

    let store = machine.restart().await;
    assert_eq!(store.offer(entries(segment(1), 1..3), Source::Owner(Epoch(4))).await, [Fenced, Fenced]);
    assert_eq!(store.offer(entries(segment(1), 2..3), Source::Copy).await, [Stored]);
    assert_eq!(store.offer(entries(segment(1), 3..4), Source::Owner(Epoch(5))).await, [Stored]);
    assert_eq!(store.fence_one(segment(1), 3).await, (5, Some(4)));
}

#[tokio::test(start_paused = true)]
async fn a_fence_counts_the_appends_before_it_and_stops_those_after_it() {
    let mut machine = Machine::new(0);
    let store = machine.start().await;
    let before = store.append(vec![(entry(segment(1), 0, 10), OWNER)]).await;
    let (fenced, after) = futures::join!(store.fence_one(segment(1), 2), store.offer(entries(segment(1), 1..2), OWNER));
    assert_eq!((before.await.unwrap(), fenced, after), (vec![Stored], (2, Some(1)), vec![Fenced]));
}

#[tokio::test(start_paused = true)]
async fn an_entry_is_not_read_before_it_is_flushed() {
    let mut machine = Machine::new(0);
    let store = machine.start().await;
    store.put(entries(segment(1), 0..1)).await;
    machine.disk.set_latency(Duration::from_secs(5)..=Duration::from_secs(5));
    let stored = store.append(vec![(entry(segment(1), 1, 3000), OWNER)]).await;
    tokio::task::yield_now().await;
    machine.disk.set_latency(Duration::ZERO..=Duration::ZERO);
    assert_eq!(store.read_all(segment(1)).await.len(), 1);
    stored.await.unwrap();
    assert_eq!(store.read_all(segment(1)).await.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn appends_of_many_segments_share_a_flush() {
    let mut machine = Machine::new(0);
    let store = machine.start().await;
    futures::future::join_all((1..=25).map(|partition| store.put(vec![entry(segment(partition), 0, 20)]))).await;
    assert_eq!(store.shared.metrics.written_bytes.get(), flush::BLOCK);
}

#[tokio::test(start_paused = true)]
async fn reads_start_at_an_entry_an_offset_or_a_time_and_keep_to_their_limits() {
    let mut machine = Machine::new(0);
    let mut store = machine.start().await;
    for number in 0..50 {
        store.put([1, 2].map(|partition| entry(segment(partition), number, 3000)).into()).await;
    }
    let all = Query::entries(segment(2), EntryId(0)..EntryId(48), usize::MAX);
    let at = |start| Query { start, ..all };
    let mut cases = vec![
        (Query { max_bytes: 7000, ..all }, 0..2),
        (Query { max_bytes: 0, ..all }, 0..1),
        (Query { max_messages: 21, ..all }, 0..3),
        (Query { max_bytes: 7000, headers_only: true, ..all }, 0..48),
        (at(Start::Entry(EntryId(u64::MAX))), 0..0),
    ];
    for first in 0..55 {
        cases.push((at(Start::Entry(EntryId(first))), first..48));
        cases.push((at(Start::Offset(Offset(first * 10 + first % 10))), first..48));
        cases.push((at(Start::Timestamp(Timestamp(first as i64 * 100 - first as i64 % 2))), first..48));
    }
    for _ in 0..2 {
        for (query, numbers) in cases.clone() {
            let mut expected = entries(segment(2), numbers);
            expected.iter_mut().filter(|_| query.headers_only).for_each(|entry| entry.payload.clear());
            assert!(store.read(query).await.unwrap() == expected, "{query:?}");
        }
        store = machine.restart().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_entry_larger_than_an_extent_gets_one_of_its_own() {
    let mut machine = Machine::new(0);
    let sent: Vec<_> = (0..).zip([10, 200_000, 0]).map(|(number, size)| entry(segment(1), number, size)).collect();
    machine.start().await.put(sent.clone()).await;
    assert!(machine.restart().await.read_all(segment(1)).await == sent);
}

#[tokio::test(start_paused = true)]
async fn a_failed_write_or_flush_is_not_answered_and_stops_the_store() {
    for failure in [Failure::Write, Failure::Flush] {
        let mut machine = Machine::new(0);
        let store = machine.start().await;
        store.put(entries(segment(1), 0..1)).await;
        until(async || !machine.files(".spare").is_empty()).await;
        machine.disk.fail_next(failure, 1);
        for _ in 0..2 {
            assert!(store.append(vec![(entry(segment(1), 1, 3000), OWNER)]).await.await.is_err());
        }
        assert!(matches!(machine.task.take().unwrap().await, Ok(Err(StoreError::Io(_)))));
        assert_eq!(machine.restart().await.read_all(segment(1)).await[0], entry(segment(1), 0, 3000));
    }
}

#[tokio::test(start_paused = true)]
async fn a_deleted_partition_stays_fenced_and_its_entries_stay_gone() {
    let mut machine = Machine::new(0);
    let store = machine.start().await;
    store.put(entries(segment(1), 0..2)).await;
    store.delete_partitions(vec![PartitionId(1)..=PartitionId(9)]).await.unwrap();
    let store = machine.restart().await;
    assert_eq!(store.offer(entries(segment(1), 0..1), Source::Copy).await, [Fenced]);
    assert!(store.segments().is_empty());
}

#[tokio::test]
async fn a_real_disk_keeps_entries_and_fences_across_restarts() {
    let (mut machine, dir) = (Machine::new(0), tempfile::tempdir().unwrap());
    (machine.env.disk, machine.config.dir) = (Arc::new(OsDisk), dir.path().to_owned());
    for round in 0..3 {
        let store = machine.start().await;
        assert_eq!(store.fence_one(segment(2), 0).await.0, round);
        store.put(entries(segment(1), round * 30..round * 30 + 30)).await;
        store.fence_one(segment(2), round + 1).await;
        assert!(store.read_all(segment(1)).await == entries(segment(1), 0..round * 30 + 30));
        store.mark().await.unwrap();
        machine.task = None;
    }
}
