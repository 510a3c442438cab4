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
fn publish(ledger: &mut Ledger, producer: Option<(u64, u32)>, ids: &str) -> Result<Vec<u64>, ErrorCode> {
    let offered = offer(producer, ids);
    let published = match ledger.screen(&offered, None).map_err(|error| error.code)? {
        Verdict::Known(published) => published,
        Verdict::Fresh(published) => {
            let fresh = (0..).zip(ids.chars()).filter(|(index, _)| !published.place(*index).duplicate);
            let kept = offer(None, &fresh.map(|(_, id)| id).collect::<String>());
            ledger.record(&ledger.contents(&offered, &kept, NOW), &kept, NOW);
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

fn store(ledger: &mut Ledger, offer: &Offer, at: Timestamp) {
    ledger.record(&ledger.contents(offer, offer, at), offer, at);
}

fn restored(stored: &Bytes, now: Now) -> Ledger {
    let mut ledger = Ledger::default();
    ledger.restore(Checkpoint::decode(stored).unwrap(), now).unwrap();
    ledger.forget(now.steady, PLENTY);
    ledger
}

fn through_checkpoint(ledger: &mut Ledger) -> Ledger {
    let mut loaded = restored(&ledger.snapshot(CLOCKS).encode(LogPosition::default()), CLOCKS);
    loaded.continue_at(ledger.next_offset, ledger.latest_timestamp);
    loaded
}

#[test]
fn each_of_the_last_five_batches_gets_its_first_offsets_again() {
    let ledger = &mut Ledger::default();
    let first: Vec<_> = (0..6).map(|batch| publish(ledger, Some((7, batch * 2)), "--")).collect();
    let again: Vec<_> = (0..6).map(|batch| publish(ledger, Some((7, batch * 2)), "--")).collect();
    assert_eq!(first[5], Ok(vec![10, 11]));
    assert_eq!((&again[0], &again[1..]), (&Err(ErrorCode::OutOfOrderSequence), &first[1..]));
    assert_eq!(ledger.next_offset, Offset(12));
}

#[test]
fn no_batch_overtakes_a_missing_one() {
    let ledger = &mut Ledger::default();
    assert_eq!(publish(ledger, Some((7, 2)), "-"), Err(ErrorCode::UnknownProducer));
    assert_eq!(publish(ledger, Some((7, 0)), "-"), Ok(vec![0]));
    assert_eq!(publish(ledger, Some((7, 2)), "-"), Err(ErrorCode::OutOfOrderSequence));
}

#[test]
fn sequences_wrap() {
    let ledger = &mut Ledger::default();
    let near_the_end = offer(Some((7, Sequence::MAX.0)), "--");
    store(ledger, &near_the_end, NOW);
    assert_eq!(publish(ledger, Some((7, 1)), "-"), Ok(vec![2]));
}

#[test]
fn each_id_holds_for_its_whole_window_and_its_memory_is_given_back_afterwards() {
    let ledger = &mut Ledger::default();
    for second in 0..700 {
        let now = NOW.plus(SECOND * second as u32);
        ledger.forget(now, Shortage { no_room_for_ids: true, ..PLENTY });
        store(ledger, &numbered(second * 20..second * 20 + 20), now);
        let oldest = second.saturating_sub(300) * 20;
        let found = |number: usize| ledger.offset_of(IdHash::of(&number.to_string()));
        assert_eq!((found(oldest), oldest.checked_sub(1).and_then(found)), (Some(Offset(oldest as u64)), None));
    }
    assert_eq!(ledger.size(), (301 * 20, 0));
    assert!(ledger.ids.held() < 301 * 20 * 5 / 4, "{} ids take memory", ledger.ids.held());
    ledger.forget(NOW.plus(1_000 * SECOND), PLENTY);
    assert!(!ledger.may_shrink() && ledger.ids.held() == 0);
}

#[test]
fn without_room_new_ids_wait_but_for_a_few_in_each_partition() {
    let (ledger, full) = (&mut Ledger::default(), Shortage { no_room_for_ids: true, ..PLENTY });
    assert_eq!(ledger.check_room(&numbered(0..FEW_IDS), 0, full), Ok(()));
    store(ledger, &numbered(0..FEW_IDS), NOW);
    let one_more = numbered(FEW_IDS - 1..FEW_IDS + 1);
    assert_eq!(ledger.check_room(&one_more, 1, full).unwrap_err().code, ErrorCode::Overloaded);
    assert_eq!(
        [ledger.check_room(&one_more, 1, PLENTY), ledger.check_room(&offer(None, "-"), 0, full)],
        [Ok(()), Ok(())]
    );
}

#[test]
fn a_wall_clock_that_is_set_shortens_no_window_across_a_checkpoint() {
    let (day, id) = (86_400 * SECOND, IdHash::of("a"));
    let (ahead, behind) = (Now { wall: NOW.plus(8 * day), ..CLOCKS }, Now { wall: Timestamp(0), ..CLOCKS });
    let corrected = Now { wall: ahead.wall, steady: ahead.wall };
    for (writer, reader) in [(CLOCKS, ahead), (ahead, CLOCKS), (behind, CLOCKS), (CLOCKS, behind), (ahead, corrected)] {
        let ledger = &mut Ledger::default();
        publish(ledger, Some((7, 0)), "a").unwrap();
        let mut loaded = restored(&ledger.snapshot(writer).encode(LogPosition::default()), reader);
        loaded.forget(reader.steady.plus(ID_WINDOW), PLENTY);
        loaded.snapshot(reader);
        assert_eq!((loaded.offset_of(id), loaded.size()), (Some(Offset(0)), (1, 1)), "{writer:?} {reader:?}");
        loaded.forget(reader.steady.plus(ID_WINDOW + SECOND), PLENTY);
        assert_eq!(loaded.offset_of(id), None);
    }
}

#[test]
fn a_resend_with_an_id_from_another_partition_gets_its_first_answer() {
    let (ledger, offered) = (&mut Ledger::default(), offer(Some((7, 0)), "ab"));
    let elsewhere = Elsewhere::from([(IdHash::of("a"), (3, Offset(40)))]);
    let Ok(Verdict::Fresh(first)) = ledger.screen(&offered, Some(&elsewhere)) else { panic!("it is new") };
    assert_eq!([0, 1].map(|index| (first.partition(index, 9), first.place(index).offset.0)), [(3, 40), (9, 0)]);
    let kept = offer(None, "b");
    ledger.record(&ledger.contents(&offered, &kept, NOW), &kept, NOW);
    assert_eq!(ledger.screen(&offered, Some(&elsewhere)), Ok(Verdict::Known(Published { resent: true, ..first })));
}

#[test]
fn only_producers_that_have_gone_quiet_make_room() {
    let ledger = &mut Ledger::default();
    for id in 0..2 * producers::MANY as u64 {
        store(ledger, &offer(Some((id, 0)), "-"), NOW.plus(SECOND * u32::from(id >= 100)));
    }
    let short = Shortage { many_producers: true, no_room_for_producers: true, ..PLENTY };
    ledger.forget(NOW.plus(ID_WINDOW), short);
    assert_eq!(ledger.size().1, 2 * producers::MANY);
    assert_eq!(ledger.check_room(&offer(Some((1 << 40, 0)), "-"), 0, short).unwrap_err().code, ErrorCode::Overloaded);
    assert_eq!(ledger.check_room(&offer(Some((5, 1)), "-"), 0, short), Ok(()));

    ledger.forget(NOW.plus(ID_WINDOW + SECOND), PLENTY);
    assert_eq!(publish(ledger, Some((99, 1)), "-"), Err(ErrorCode::UnknownProducer));
    assert!(publish(ledger, Some((100, 1)), "-").is_ok());
}

/// A ledger with a page, an id after that, and private entries of a subscription and of group 7.
fn of_format_2() -> Ledger {
    let mut ledger = Ledger::default();
    store(&mut ledger, &offer(None, "ab"), NOW);
    ledger.handle_page(Page { at: LogPosition { segment: 4, entry: EntryId(1) }, last: (Offset(1), NOW) });
    store(&mut ledger, &offer(None, "c"), NOW);
    store(&mut ledger, &Offer { is_private: true, ..offer(None, "--") }, NOW);
    store(&mut ledger, &Offer { is_private: true, group: Some(GroupId(7)), ..offer(None, "-") }, NOW);
    ledger
}

#[test]
fn a_checkpoint_with_pages_and_private_entries_keeps_opening() {
    let stored = Bytes::from_static(include_bytes!("../../fixtures/checkpoint-v1-pages.bin"));
    for stored in [stored, of_format_2().snapshot(CLOCKS).encode(LogPosition::default())] {
        let pages = Checkpoint::decode(&stored).unwrap().pages(CLOCKS);
        assert_eq!(pages, [Page { at: LogPosition { segment: 4, entry: EntryId(1) }, last: (Offset(1), NOW) }]);
        let ledger = restored(&stored, CLOCKS);
        assert_eq!(["a", "c"].map(|id| ledger.offset_of(IdHash::of(id))), [None, Some(Offset(2))]);
        let view = ledger.private.view(&(Offset(4)..Offset(9)), Some(GroupId(7))).ok().unwrap();
        assert_eq!([view.hidden, view.own].map(Vec::from_iter), [[4], [5]]);
    }
}

#[test]
fn the_marked_stretches_of_a_first_checkpoint_are_read_before_they_are_counted() {
    let mut ledger = restored(&Bytes::from_static(include_bytes!("../../fixtures/checkpoint-v1.bin")), CLOCKS);
    let all = Offset(0)..Offset(1024);
    assert_eq!(ledger.private.view(&all, None).err(), Some(Offset(256)..Offset(512)));
    ledger.private.handle_survey(Offset(256)..Offset(600), vec![Offset(300)..Offset(302)]);
    let mut ledger = through_checkpoint(&mut ledger);
    assert_eq!(ledger.private.view(&all, None).err(), Some(Offset(512)..Offset(768)));
    ledger.private.handle_survey(Offset(512)..Offset(768), Vec::new());
    assert_eq!(Vec::from_iter(ledger.private.view(&all, None).ok().unwrap().hidden), [300, 301]);
}

#[test]
fn version_1_keeps_opening_and_an_unknown_one_is_refused_by_name() {
    let stored = Bytes::from_static(include_bytes!("../../fixtures/checkpoint-v1.bin"));
    let mut ledger = restored(&stored, CLOCKS);
    ledger.continue_at(Offset(1024), NOW);
    assert_eq!(Checkpoint::decode(&stored).unwrap().position(), LogPosition { segment: 3, entry: EntryId(9) });
    assert_eq!(ledger.marks.within(0..1024), [(256..768).collect(), (512..768).collect()]);
    let (id, mover) = ledger.producers.known.last_key_value().unwrap();
    assert_eq!((*id, mover.epoch, mover.seen_at), (ProducerId::of_mover(9 << 16), 3, NOW));
    assert_eq!(publish(&mut ledger, Some((7, 2)), "ac"), Ok(vec![0, 2]));
    assert_eq!(publish(&mut ledger, None, "b"), Ok(vec![1]));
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
        let (mut ledger, mut log, mut sequence) = (Ledger::default(), Vec::new(), 0);
        for (idempotent, ids, new_owner) in steps {
            let expected = ids.chars().map(|id| {
                log.iter().position(|stored| id != '-' && *stored == id).unwrap_or_else(|| {
                    log.push(id);
                    log.len() - 1
                }) as u64
            });
            let expected = Ok(expected.collect());
            let producer = idempotent.then_some((7, sequence));
            prop_assert_eq!(&publish(&mut ledger, producer, &ids), &expected);
            if new_owner {
                ledger = through_checkpoint(&mut ledger);
            }
            if idempotent {
                prop_assert_eq!(&publish(&mut ledger, producer, &ids), &expected);
                sequence += ids.len() as u32;
            }
            prop_assert_eq!(ledger.next_offset, Offset(log.len() as u64));
        }
    }
}
