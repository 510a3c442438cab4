use AppendResult::{ReadOnly, Stored};

use super::*;

/// Appends to a segment until the store refuses, and returns how many entries it took.
async fn fill(store: &Store, segment: SegmentId) -> u64 {
    let mut count = 0;
    while store.append(vec![(entry(segment, count, 3000), OWNER)]).await.await.is_ok_and(|result| result == [Stored]) {
        count += 1;
    }
    count
}

#[tokio::test(start_paused = true)]
async fn a_full_store_restarts_serves_reads_and_fences_and_takes_writes_again_unaided() {
    const LIMIT: u64 = 16 * EXTENT;
    for by_file_system in [false, true] {
        let mut machine = Machine::new(0);
        if by_file_system {
            machine.disk.set_capacity(LIMIT)
        } else {
            machine.config.max_disk_bytes = Some(LIMIT)
        }
        let count = fill(&machine.start().await, segment(1)).await;
        assert!(count * 4096 > LIMIT / 2 && machine.disk.used_bytes() <= LIMIT, "{count}");

        let store = machine.restart().await;
        assert!(!store.status().writable);
        assert_eq!(store.read_all(segment(1)).await.len() as u64, count);
        assert_eq!(store.fence_one(segment(1), 2).await, (2, Some(count)));
        assert_eq!(store.offer(entries(segment(2), 0..1), OWNER).await, [ReadOnly]);
        assert_eq!(store.offer(entries(segment(1), count..count + 1), Source::Copy).await, [Stored]);
        store.put(entries(SegmentId { log: LogKind::State, ..segment(2) }, 0..1)).await;

        store.delete_partitions(vec![PartitionId(1)..=PartitionId(1)]).await.unwrap();
        until(async || store.status().writable).await;
        assert!(fill(&store, segment(2)).await > count / 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_system_that_others_fill_to_the_last_byte_is_survived() {
    let mut machine = Machine::new(0);
    let store = machine.start().await;
    store.put(entries(segment(1), 0..200)).await;
    until(async || !machine.files("ballast").is_empty()).await;
    machine.cut_power();
    machine.disk.set_capacity(machine.disk.used_bytes());

    let store = machine.start().await;
    assert_eq!(store.fence_one(segment(1), 2).await, (2, Some(200)));
    store.drop_segment(segment(1));
    until(async || store.status().writable).await;
    store.put(entries(segment(2), 0..1)).await;
    assert_eq!(machine.restart().await.fence_one(segment(1), 0).await.0, 2);
}

#[tokio::test(start_paused = true)]
async fn an_index_is_rebuilt_on_a_full_file_system() {
    let mut machine = Machine::new(0);
    machine.start().await.put(entries(segment(1), 0..30)).await;
    until(async || !machine.files("ballast").is_empty()).await;
    machine.cut_power();
    machine.disk.remove(&machine.files(".index")[0]).unwrap();
    machine.disk.set_capacity(machine.disk.used_bytes());
    assert!(machine.start().await.read_all(segment(1)).await == entries(segment(1), 0..30));
}

#[tokio::test(start_paused = true)]
async fn fences_outlive_their_recycled_extents_and_old_entries_do_not() {
    let mut machine = Machine::new(0);
    let store = machine.start().await;
    store.fence_one(segment(9), 4).await;
    store.put(entries(segment(1), 0..100)).await;
    store.put(entries(segment(2), 0..20)).await;
    store.drop_segment(segment(1));
    until(async || machine.files(".spare").len() > 1 && machine.files(".extent").len() <= 2).await;
    store.put(entries(segment(2), 20..45)).await;

    let store = machine.restart().await;
    assert_eq!(store.fence_one(segment(9), 0).await, (4, Some(0)));
    assert!(store.read_all(segment(2)).await == entries(segment(2), 0..45));
    assert!(!store.read_from(segment(1), 0).await.is_ok_and(|entries| !entries.is_empty()));
}

#[tokio::test(start_paused = true)]
async fn live_entries_move_out_of_mostly_dead_extents_under_a_reader() {
    let mut machine = Machine::new(0);
    let store = machine.start().await;
    for number in 0..12 {
        store
            .put([entries(segment(1), number * 15..number * 15 + 15), entries(segment(2), number..number + 1)].concat())
            .await;
    }
    assert!(machine.files(".extent").len() > 8);
    store.drop_segment(segment(1));
    until(async || {
        assert!(store.read_all(segment(2)).await == entries(segment(2), 0..12));
        machine.files(".extent").len() <= 2
    })
    .await;
    assert!(machine.restart().await.read_all(segment(2)).await == entries(segment(2), 0..12));
}

#[tokio::test(start_paused = true)]
async fn restarts_waste_no_extent() {
    let mut machine = Machine::new(0);
    for number in 0..10 {
        machine.restart().await.put(entries(segment(1), number..number + 1)).await;
    }
    assert_eq!(machine.files(".extent").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_short_first_extent_is_followed_by_whole_ones() {
    let mut machine = Machine::new(0);
    machine.config.first_extent_share = 0.25;
    for number in 0..10 {
        machine.restart().await.put(entries(segment(1), number..number + 1)).await;
    }
    assert_eq!((machine.files(".extent").len(), machine.restart().await.read_all(segment(1)).await.len()), (2, 10));
}

fn limited(extents: u64) -> Machine {
    let mut machine = Machine::new(0);
    machine.config.max_disk_bytes = Some(extents * EXTENT);
    machine
}

fn queue_log(number: u64) -> SegmentId {
    SegmentId { log: LogKind::Queues, number, ..segment(9) }
}

#[tokio::test(start_paused = true)]
async fn neither_a_large_entry_nor_dead_letters_take_the_space_of_queue_logs() {
    let mut machine = limited(16);
    let store = machine.start().await;
    let large = |extents| vec![entry(segment(1), 0, (extents * EXTENT) as usize)];
    assert_eq!(store.offer(large(15), OWNER).await, [ReadOnly]);
    assert_eq!(store.offer(large(12), OWNER).await, [Stored]);
    assert!(!store.status().writable);

    let (letters, mut count) = (Source::DeadLetters(Epoch(1)), 0);
    assert_eq!(store.offer(vec![entry(segment(2), 0, 3 * EXTENT as usize)], letters).await, [ReadOnly]);
    while store.offer(entries(segment(2), count..count + 1), letters).await == [Stored] {
        count += 1;
    }
    assert!(count > 10, "{count}");
    store.put(entries(queue_log(0), 0..10)).await;
}

#[tokio::test(start_paused = true)]
async fn a_full_store_wins_back_space_that_is_spread_thinly_over_its_extents() {
    let mut machine = Machine::new(0);
    (machine.config.extent_bytes, machine.config.max_disk_bytes) = (4 * EXTENT, Some(64 * EXTENT));
    let (store, mut number) = (machine.start().await, 0);
    while store.status().writable {
        let round = [entries(segment(1), number * 6..number * 6 + 6), entries(segment(2), number..number + 1)];
        store.offer(round.concat(), OWNER).await;
        number += 1;
    }
    store.drop_segment(segment(2));
    until(async || store.status().writable).await;
}

#[tokio::test(start_paused = true)]
async fn a_full_store_takes_settlements_without_end_and_then_rests() {
    let mut machine = limited(16);
    let store = machine.start().await;
    fill(&store, segment(1)).await;
    let letters = Source::DeadLetters(Epoch(1));
    let mut count = 0;
    while store.offer(entries(segment(2), count..count + 1), letters).await == [Stored] {
        count += 1;
    }
    // Each takes a block of its own, so together they are several times the whole disk.
    for number in 0..100 {
        for place in 0..10 {
            let settlement = || vec![entry(queue_log(number), place, 50)];
            until(async || store.offer(settlement(), OWNER).await == [Stored]).await;
        }
        store.drop_segment(queue_log(number));
    }
    tokio::time::sleep(Duration::from_secs(10)).await;
    let written_bytes = store.shared.metrics.written_bytes.get();
    tokio::time::sleep(Duration::from_secs(60)).await;
    assert_eq!(store.shared.metrics.written_bytes.get(), written_bytes);
}
