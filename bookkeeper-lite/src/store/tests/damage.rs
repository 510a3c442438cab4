use AppendResult::{Fenced, ReadOnly, Stored};
use tidelog_test_disk::Failure;

use super::*;

/// Thirty entries of partition 1, of which the first twenty or so are in a closed extent.
async fn filled() -> (Machine, Store) {
    let mut machine = Machine::new(0);
    let store = machine.start().await;
    for first in (0..30).step_by(5) {
        store.put(entries(segment(1), first..first + 5)).await;
    }
    store.mark().await.unwrap();
    (machine, store)
}

#[tokio::test(start_paused = true)]
async fn a_damaged_entry_is_cant_tell_until_a_copy_replaces_it() {
    let (mut machine, store) = filled().await;
    flip_near(&machine.disk, ".extent", b"<1/messages/0:7>", 100);
    assert_eq!(store.read_from(segment(1), 0).await.unwrap().len(), 7);
    assert!(matches!(store.read_from(segment(1), 7).await, Err(ReadError::Damaged(_))));
    assert_eq!(store.read_from(segment(1), 8).await.unwrap().len(), 22);
    assert_eq!(store.holding(segment(1)).await, None);

    assert_eq!(store.offer(entries(segment(1), 7..8), Source::Repair).await, [Stored]);
    assert_eq!(store.holding(segment(1)).await, Some(30));
    assert!(machine.restart().await.read_all(segment(1)).await == entries(segment(1), 0..30));
}

#[tokio::test(start_paused = true)]
async fn rot_in_the_last_flush_is_damage_once_the_marker_is_written() {
    let (mut machine, store) = filled().await;
    store.put(entries(segment(1), 30..31)).await;
    let written_bytes = store.shared.metrics.written_bytes.get();
    until(async || store.shared.metrics.written_bytes.get() > written_bytes).await;
    flip_near(&machine.disk, ".extent", b"<1/messages/0:30>", 100);
    let store = machine.restart().await;
    assert_eq!((store.holding(segment(1)).await, store.holding(segment(2)).await), (None, Some(0)));
}

#[tokio::test(start_paused = true)]
async fn lost_records_stop_appends_until_epochs_are_reloaded_however_often_it_restarts() {
    let faults: [fn(&Machine); 6] = [
        |machine| machine.disk.flip_bit(machine.files(".extent").last().unwrap(), 40).unwrap(),
        |machine| flip_near(&machine.disk, ".extent", b"<1/messages/0:29>", -50),
        |machine| machine.disk.truncate(machine.files(".extent").last().unwrap(), 8192).unwrap(),
        |machine| machine.disk.remove(machine.files(".extent").last().unwrap()).unwrap(),
        |machine| machine.disk.flip_bit(&machine.files("manifest")[0], 1).unwrap(),
        |machine| machine.files("").iter().for_each(|path| machine.disk.remove(path).unwrap()),
    ];
    for fault in faults {
        let (mut machine, _) = filled().await;
        machine.cut_power();
        fault(&machine);
        machine.start().await;
        let store = machine.restart().await;
        assert_eq!(store.holding(segment(2)).await, None);
        assert!(store.read_from(segment(1), 30).await.is_err());
        assert_eq!(store.offer(entries(segment(2), 0..1), OWNER).await, [ReadOnly]);

        store.reload(store.loss().unwrap(), vec![(PartitionId(1), Epoch(7))], [segment(1)].into()).await.unwrap();
        let store = machine.restart().await;
        assert_eq!((store.holding(segment(1)).await, store.holding(segment(2)).await), (None, Some(0)));
        assert_eq!(store.offer(entries(segment(1), 30..31), OWNER).await, [Fenced]);
        store.put(entries(segment(2), 0..1)).await;

        store.offer(entries(segment(1), 0..30), Source::Repair).await;
        assert!(!store.vouch_for(segment(1), EntryId(31)) && store.vouch_for(segment(1), EntryId(30)));
        assert_eq!(store.holding(segment(1)).await, Some(30));
    }
}

#[tokio::test(start_paused = true)]
async fn a_search_that_may_end_in_a_gap_is_cant_tell() {
    let (mut machine, _) = filled().await;
    flip_near(&machine.disk, ".extent", b"<1/messages/0:24>", -50);
    let store = machine.restart().await;
    let at = |start| Query { start, ..Query::entries(segment(1), EntryId(0)..EntryId(30), 1) };
    assert!(store.read(at(Start::Offset(Offset(245)))).await.is_err());
    assert!(store.read(at(Start::Timestamp(Timestamp(2400)))).await.is_err());
    assert!(store.read(at(Start::Offset(Offset(250)))).await.unwrap() == entries(segment(1), 25..26));
}

#[tokio::test(start_paused = true)]
async fn a_short_closed_extent_damages_only_its_own_entries() {
    let (mut machine, _) = filled().await;
    machine.disk.truncate(&machine.files(".extent")[0], 8192).unwrap();
    let store = machine.restart().await;
    assert_eq!((store.holding(segment(1)).await, store.holding(segment(2)).await), (None, Some(0)));
    assert_eq!(store.read_from(segment(1), 0).await.unwrap().len(), 2);
    assert_eq!(store.first_missing(segment(1), EntryId(30)).unwrap().start, EntryId(2));
}

#[tokio::test(start_paused = true)]
async fn a_damaged_index_is_rebuilt_at_a_restart_or_by_a_read() {
    for (bit, restart) in [(8, true), (200, true), (4000, true), (4000, false)] {
        let (mut machine, mut store) = filled().await;
        machine.disk.flip_bit(&machine.files(".index")[0], bit).unwrap();
        if restart {
            store = machine.restart().await;
        }
        assert!(store.read_all(segment(1)).await == entries(segment(1), 0..30));
        assert_eq!(store.holding(segment(1)).await, Some(30));
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_error_that_passes_leaves_no_damage() {
    let (machine, store) = filled().await;
    machine.disk.fail_next(Failure::Read, 2);
    assert!(store.read_from(segment(1), 29).await.is_err());
    assert_eq!(store.holding(segment(1)).await, None);
    assert_eq!(store.read_from(segment(1), 29).await.unwrap().len(), 1);
    assert_eq!(store.holding(segment(1)).await, Some(30));
}
