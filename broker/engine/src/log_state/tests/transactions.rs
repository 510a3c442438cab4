use super::*;

/// A batch of a transaction, as [`offer`] makes them.
fn part(producer: u64, sequence: u32, ids: &str) -> Offer {
    let transaction = Some(Step { producer: ProducerId(producer), epoch: 0, ends: None });
    Offer { transaction, ..offer(Some((producer, sequence)), ids) }
}

fn marker(producer: u64, number: u64, is_commit: bool) -> Offer {
    Offer::of_marker(Step { producer: ProducerId(producer), epoch: 0, ends: Some((number, is_commit)) })
}

/// Stores a batch that its coordinator has `joined` under a number, and returns how many offsets that took.
fn append(log_state: &mut LogState, offer: &Offer, joined: Option<u64>) -> Result<u64, ErrorCode> {
    let before = log_state.next_offset;
    if let Verdict::Fresh(_) = log_state.screen(offer, None).map_err(|error| error.code)? {
        let transactions = log_state.transaction_fields(offer, joined).map_err(|error| error.code)?;
        log_state.record(&Contents { transactions, ..log_state.contents(offer, offer, NOW) }, offer, NOW);
    }
    Ok(log_state.next_offset - before)
}

/// Producer 7 has 0, 1 and 3, and has aborted them at 4. Producer 8 has 2, which is open.
fn interleaved() -> LogState {
    let mut log_state = LogState::default();
    let steps =
        [(part(7, 0, "a-"), Some(1)), (part(8, 0, "b"), Some(5)), (part(7, 2, "-"), None), (marker(7, 1, false), None)];
    steps.iter().for_each(|(offer, joined)| assert_eq!(append(&mut log_state, offer, *joined), Ok(offer.count.into())));
    log_state
}

fn hidden(log_state: &LogState) -> Vec<u64> {
    log_state.transactions.hidden_among(&(0..99).collect()).iter().collect()
}

#[test]
fn the_oldest_open_transaction_holds_the_stable_offset_and_its_marker_is_stored_once() {
    let mut log_state = through_checkpoint(&mut interleaved());
    assert_eq!((log_state.transactions.unstable_from(), hidden(&log_state)), (Some(Offset(2)), vec![0, 1, 3, 4]));
    assert_eq!([(); 2].map(|()| append(&mut log_state, &marker(8, 5, true), None)), [Ok(1), Ok(0)]);
    assert_eq!((log_state.transactions.unstable_from(), hidden(&log_state)), (None, vec![0, 1, 3, 4, 5]));
}

#[test]
fn a_marker_cancels_the_approval_of_a_batch_that_it_has_overtaken() {
    let mut log_state = through_checkpoint(&mut interleaved());
    for joined in [None, Some(1)] {
        assert!(append(&mut log_state, &part(7, 3, "-"), joined).is_err());
    }
    assert_eq!(append(&mut log_state, &part(7, 3, "-"), Some(2)), Ok(1));
}

#[test]
fn an_id_is_free_again_after_an_abort_and_undecided_until_then() {
    let log_state = &mut interleaved();
    assert_eq!(publish(log_state, None, "a"), Ok(vec![5]));
    assert_eq!(publish(log_state, None, "b"), Err(ErrorCode::Unavailable));
    append(log_state, &marker(8, 5, true), None).unwrap();
    assert_eq!(publish(log_state, None, "b"), Ok(vec![2]));
}

#[test]
fn a_checkpoint_with_transactions_keeps_opening() {
    let stored = Bytes::from_static(include_bytes!("../../../../fixtures/checkpoint-v2-transactions.bin"));
    let log_state = restored(&stored, CLOCKS);
    assert_eq!((&log_state.transactions, hidden(&log_state)), (&interleaved().transactions, vec![0, 1, 3, 4]));
    assert_eq!(log_state.producers.known[&ProducerId(7)].ended, 1);
}
