mod transactions;

use std::time::Duration;

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tidelog_proto::limits::ID_WINDOW;
use tidelog_proto::{EntryId, ProducerId, Sequence};

use super::*;

const NOW: Timestamp = Timestamp(1_700_000_000_000);
const CLOCKS: Now = Now { wall: NOW, steady: NOW };
const SECOND: Duration = Duration::from_secs(1);
const PLENTY: Shortage = Shortage { no_room_for_ids: false, many_producers: false, no_room_for_producers: false };

/// A batch with one message for each character of `ids`, where `-` is a message without an id.
fn offer(producer: Option<(u64, u32)>, ids: &str) -> Offer {
    let stamp = |(id, sequence)| ProducerStamp { id: ProducerId(id), epoch: 0, sequence: Sequence(sequence) };
    let hashes = (0..).zip(ids.chars()).filter(|(_, id)| *id != '-').map(|(at, id)| (at, IdHash::of(&id.to_string())));
    let (producer, count) = (producer.map(stamp), ids.len() as u32);
    Offer { producer, count, max_timestamp: NOW, ids: hashes.collect(), ..Offer::default() }
}

/// Publishes as the partition's task does, and returns each message's offset.
fn publish(log_state: &mut LogState, producer: Option<(u64, u32)>, ids: &str) -> Result<Vec<u64>, ErrorCode> {
    let offered = offer(producer, ids);
    let published = match log_state.screen(&offered, None).map_err(|error| error.code)? {
        Verdict::Known(published) => published,
        Verdict::Fresh(published) => {
            let fresh = (0..).zip(ids.chars()).filter(|(index, _)| !published.place(*index).duplicate);
            let kept = offer(None, &fresh.map(|(_, id)| id).collect::<String>());
            log_state.record(&log_state.contents(&offered, &kept, NOW), &kept, NOW);
            published
        }
    };
    Ok((0..offered.count).map(|index| published.place(index).offset.0).collect())
}

/// A batch whose ids are these numbers.
fn numbered(numbers: Range<usize>) -> Offer {
    let ids: Vec<_> = (0..).zip(numbers).map(|(index, number)| (index, IdHash::of(&number.to_string()))).collect();
    Offer { count: ids.len() as u32, ids, ..Offer::default() }
}

fn store(log_state: &mut LogState, offer: &Offer, at: Timestamp) {
    log_state.record(&log_state.contents(offer, offer, at), offer, at);
}

fn restored(stored: &Bytes, now: Now) -> LogState {
    let mut log_state = LogState::default();
    log_state.restore(Checkpoint::decode(stored).unwrap(), now).unwrap();
    log_state.forget(now.steady, PLENTY);
    log_state
}

fn through_checkpoint(log_state: &mut LogState) -> LogState {
    let mut loaded = restored(&log_state.snapshot(CLOCKS).encode(LogPosition::default()), CLOCKS);
    loaded.continue_at(log_state.next_offset, log_state.latest_timestamp);
    loaded
}

#[test]
fn each_of_the_last_five_batches_gets_its_first_offsets_again() {
    let log_state = &mut LogState::default();
    let first: Vec<_> = (0..6).map(|batch| publish(log_state, Some((7, batch * 2)), "--")).collect();
    let again: Vec<_> = (0..6).map(|batch| publish(log_state, Some((7, batch * 2)), "--")).collect();
    assert_eq!(first[5], Ok(vec![10, 11]));
    assert_eq!((&again[0], &again[1..]), (&Err(ErrorCode::OutOfOrderSequence), &first[1..]));
    assert_eq!(log_state.next_offset, Offset(12));
}

#[test]
fn no_batch_overtakes_a_missing_one() {
    let log_state = &mut LogState::default();
    assert_eq!(publish(log_state, Some((7, 2)), "-"), Err(ErrorCode::UnknownProducer));
    assert_eq!(publish(log_state, Some((7, 0)), "-"), Ok(vec![0]));
    assert_eq!(publish(log_state, Some((7, 2)), "-"), Err(ErrorCode::OutOfOrderSequence));
}

#[test]
fn sequences_wrap() {
    let log_state = &mut LogState::default();
    let near_the_end = offer(Some((7, Sequence::MAX.0)), "--");
    store(log_state, &near_the_end, NOW);
    assert_eq!(publish(log_state, Some((7, 1)), "-"), Ok(vec![2]));
}

#[test]
fn each_id_holds_for_its_whole_window_and_its_memory_is_given_back_afterwards() {
    let log_state = &mut LogState::default();
    for second in 0..700 {
        let now = NOW.plus(SECOND * second as u32);
        log_state.forget(now, Shortage { no_room_for_ids: true, ..PLENTY });
        store(log_state, &numbered(second * 20..second * 20 + 20), now);
        let oldest = second.saturating_sub(300) * 20;
        let found = |number: usize| log_state.offset_of(IdHash::of(&number.to_string()));
        assert_eq!((found(oldest), oldest.checked_sub(1).and_then(found)), (Some(Offset(oldest as u64)), None));
    }
    assert_eq!(log_state.size(), (301 * 20, 0));
    assert!(log_state.ids.held() < 301 * 20 * 5 / 4, "{} ids take memory", log_state.ids.held());
    log_state.forget(NOW.plus(1_000 * SECOND), PLENTY);
    assert!(!log_state.may_shrink() && log_state.ids.held() == 0);
}

#[test]
fn without_room_new_ids_wait_but_for_a_few_in_each_partition() {
    let (log_state, full) = (&mut LogState::default(), Shortage { no_room_for_ids: true, ..PLENTY });
    assert_eq!(log_state.check_room(&numbered(0..FEW_IDS), 0, full), Ok(()));
    store(log_state, &numbered(0..FEW_IDS), NOW);
    let one_more = numbered(FEW_IDS - 1..FEW_IDS + 1);
    assert_eq!(log_state.check_room(&one_more, 1, full).unwrap_err().code, ErrorCode::Overloaded);
    assert_eq!(
        [log_state.check_room(&one_more, 1, PLENTY), log_state.check_room(&offer(None, "-"), 0, full)],
        [Ok(()), Ok(())]
    );
}

#[test]
fn a_wall_clock_that_is_set_shortens_no_window_across_a_checkpoint() {
    let (day, id) = (86_400 * SECOND, IdHash::of("a"));
    let (ahead, behind) = (Now { wall: NOW.plus(8 * day), ..CLOCKS }, Now { wall: Timestamp(0), ..CLOCKS });
    let corrected = Now { wall: ahead.wall, steady: ahead.wall };
    for (writer, reader) in [(CLOCKS, ahead), (ahead, CLOCKS), (behind, CLOCKS), (CLOCKS, behind), (ahead, corrected)] {
        let log_state = &mut LogState::default();
        publish(log_state, Some((7, 0)), "a").unwrap();
        let mut loaded = restored(&log_state.snapshot(writer).encode(LogPosition::default()), reader);
        loaded.forget(reader.steady.plus(ID_WINDOW), PLENTY);
        loaded.snapshot(reader);
        assert_eq!((loaded.offset_of(id), loaded.size()), (Some(Offset(0)), (1, 1)), "{writer:?} {reader:?}");
        loaded.forget(reader.steady.plus(ID_WINDOW + SECOND), PLENTY);
        assert_eq!(loaded.offset_of(id), None);
    }
}

#[test]
fn a_resend_with_an_id_from_another_partition_gets_its_first_answer() {
    let (log_state, offered) = (&mut LogState::default(), offer(Some((7, 0)), "ab"));
    let elsewhere = Elsewhere::from([(IdHash::of("a"), (3, Offset(40)))]);
    let Ok(Verdict::Fresh(first)) = log_state.screen(&offered, Some(&elsewhere)) else { panic!("it is new") };
    assert_eq!([0, 1].map(|index| (first.partition(index, 9), first.place(index).offset.0)), [(3, 40), (9, 0)]);
    let kept = offer(None, "b");
    log_state.record(&log_state.contents(&offered, &kept, NOW), &kept, NOW);
    assert_eq!(log_state.screen(&offered, Some(&elsewhere)), Ok(Verdict::Known(Published { resent: true, ..first })));
}

#[test]
fn only_producers_that_have_gone_quiet_make_room() {
    let log_state = &mut LogState::default();
    for id in 0..2 * producers::MANY as u64 {
        store(log_state, &offer(Some((id, 0)), "-"), NOW.plus(SECOND * u32::from(id >= 100)));
    }
    let short = Shortage { many_producers: true, no_room_for_producers: true, ..PLENTY };
    log_state.forget(NOW.plus(ID_WINDOW), short);
    assert_eq!(log_state.size().1, 2 * producers::MANY);
    assert_eq!(
        log_state.check_room(&offer(Some((1 << 40, 0)), "-"), 0, short).unwrap_err().code,
        ErrorCode::Overloaded
    );
    assert_eq!(log_state.check_room(&offer(Some((5, 1)), "-"), 0, short), Ok(()));

    log_state.forget(NOW.plus(ID_WINDOW + SECOND), PLENTY);
    assert_eq!(publish(log_state, Some((99, 1)), "-"), Err(ErrorCode::UnknownProducer));
    assert!(publish(log_state, Some((100, 1)), "-").is_ok());
}

/// A log state with a page, an id after that, and private entries of a subscription and of group 7.
fn of_format_2() -> LogState {
    let mut log_state = LogState::default();
    store(&mut log_state, &offer(None, "ab"), NOW);
    log_state.handle_page(Page { at: LogPosition { segment: 4, entry: EntryId(1) }, last: (Offset(1), NOW) });
    store(&mut log_state, &offer(None, "c"), NOW);
    store(&mut log_state, &Offer { is_private: true, ..offer(None, "--") }, NOW);
    store(&mut log_state, &Offer { is_private: true, group: Some(GroupId(7)), ..offer(None, "-") }, NOW);
    log_state
}

#[test]
fn a_checkpoint_with_pages_and_private_entries_keeps_opening() {
    let stored = Bytes::from_static(include_bytes!("../../../../fixtures/checkpoint-v1-pages.bin"));
    for stored in [stored, of_format_2().snapshot(CLOCKS).encode(LogPosition::default())] {
        let pages = Checkpoint::decode(&stored).unwrap().pages(CLOCKS);
        assert_eq!(pages, [Page { at: LogPosition { segment: 4, entry: EntryId(1) }, last: (Offset(1), NOW) }]);
        let log_state = restored(&stored, CLOCKS);
        assert_eq!(["a", "c"].map(|id| log_state.offset_of(IdHash::of(id))), [None, Some(Offset(2))]);
        let view = log_state.private.view(&(Offset(4)..Offset(9)), Some(GroupId(7))).ok().unwrap();
        assert_eq!([view.hidden, view.own].map(Vec::from_iter), [[4], [5]]);
    }
}

#[test]
fn the_marked_stretches_of_a_first_checkpoint_are_read_before_they_are_counted() {
    let mut log_state = restored(&Bytes::from_static(include_bytes!("../../../../fixtures/checkpoint-v1.bin")), CLOCKS);
    let all = Offset(0)..Offset(1024);
    assert_eq!(log_state.private.view(&all, None).err(), Some(Offset(256)..Offset(512)));
    log_state.private.handle_survey(Offset(256)..Offset(600), vec![Offset(300)..Offset(302)]);
    let mut log_state = through_checkpoint(&mut log_state);
    assert_eq!(log_state.private.view(&all, None).err(), Some(Offset(512)..Offset(768)));
    log_state.private.handle_survey(Offset(512)..Offset(768), Vec::new());
    assert_eq!(Vec::from_iter(log_state.private.view(&all, None).ok().unwrap().hidden), [300, 301]);
}

#[test]
fn version_1_keeps_opening_and_an_unknown_one_is_refused_by_name() {
    let stored = Bytes::from_static(include_bytes!("../../../../fixtures/checkpoint-v1.bin"));
    let mut log_state = restored(&stored, CLOCKS);
    log_state.continue_at(Offset(1024), NOW);
    assert_eq!(Checkpoint::decode(&stored).unwrap().position(), LogPosition { segment: 3, entry: EntryId(9) });
    assert_eq!(log_state.marks.within(0..1024), [(256..768).collect(), (512..768).collect()]);
    let (id, mover) = log_state.producers.known.last_key_value().unwrap();
    assert_eq!((*id, mover.epoch, mover.seen_at), (ProducerId::of_mover(9 << 16), 3, NOW));
    assert_eq!(publish(&mut log_state, Some((7, 2)), "ac"), Ok(vec![0, 2]));
    assert_eq!(publish(&mut log_state, None, "b"), Ok(vec![1]));
    let newer = Checkpoint::decode(&[&[2], &stored[1..]].concat().into()).err().unwrap();
    assert!(newer.message.contains("format version 2"), "{newer}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// The model is the log itself: a list of ids, searched from the start.
    #[test]
    fn every_message_is_stored_once_through_resends_and_checkpoints(
        steps in proptest::collection::vec((any::<bool>(), "[a-m---]{1,4}", any::<bool>()), 1..30),
    ) {
        let (mut log_state, mut log, mut sequence) = (LogState::default(), Vec::new(), 0);
        for (idempotent, ids, new_owner) in steps {
            let expected = ids.chars().map(|id| {
                log.iter().position(|stored| id != '-' && *stored == id).unwrap_or_else(|| {
                    log.push(id);
                    log.len() - 1
                }) as u64
            });
            let expected = Ok(expected.collect());
            let producer = idempotent.then_some((7, sequence));
            prop_assert_eq!(&publish(&mut log_state, producer, &ids), &expected);
            if new_owner {
                log_state = through_checkpoint(&mut log_state);
            }
            if idempotent {
                prop_assert_eq!(&publish(&mut log_state, producer, &ids), &expected);
                sequence += ids.len() as u32;
            }
            prop_assert_eq!(log_state.next_offset, Offset(log.len() as u64));
        }
    }
}
