use super::*;

#[tokio::test(start_paused = true)]
async fn a_power_cut_takes_back_no_progress() {
    for seed in 0..20 {
        let mut machine = Machine::new(seed);
        let store = machine.start().await;
        store.put(entries(segment(1), 0..3 * seed + 1)).await;
        let recorded = store.progress();
        let store = machine.restart().await;
        store.resume(recorded, Vec::new()).await;
        assert_eq!(store.holding(segment(1)).await, Some(3 * seed + 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_with_less_progress_than_was_recorded_stays_in_doubt_and_goes_on_beyond_it() {
    let mut machine = Machine::new(0);
    let store = machine.start().await;
    store.put(entries(segment(1), 0..3)).await;
    let recorded = store.progress() + 1;
    store.resume(recorded, vec![(segment(1).partition, Epoch(5))]).await;

    let store = machine.restart().await;
    assert!(store.progress() > recorded, "a later snapshot of the lost past must look old too");
    assert_eq!(store.fence_one(segment(1), 0).await, (5, None));
    assert_eq!(store.read_from(segment(1), 0).await.unwrap(), entries(segment(1), 0..3));
}
