use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tidelog_proto::{EntryId, ErrorCode, ProducerId, Sequence};

use super::*;

const NOW: Timestamp = Timestamp(1_700_000_000_000);

/// A batch with one message for each character of `ids`, where `-` is a message without an id.
fn offer(producer: Option<(u64, u32)>, ids: &str) -> Offer {
    let stamp = |(id, sequence)| ProducerStamp { id: ProducerId(id), epoch: 0, sequence: Sequence(sequence) };
    let hashes = (0..).zip(ids.chars()).filter(|(_, id)| *id != '-').map(|(at, id)| (at, IdHash::of(&id.to_string())));
    Offer {
        is_private: false,
        is_timed: false,
        is_urgent: false,
        producer: producer.map(stamp),
        count: ids.len() as u32,
        max_timestamp: NOW,
        ids: hashes.collect(),
    }
}

/// Publishes as the partition's task does, and returns each message's offset.
fn publish(ledger: &mut Ledger, producer: Option<(u64, u32)>, ids: &str) -> Result<Vec<u64>, ErrorCode> {
    let offered = offer(producer, ids);
    let published = match ledger.screen(&offered).map_err(|error| error.code)? {
        Verdict::Known(published) => published,
        Verdict::Fresh(published) => {
            let fresh = (0..).zip(ids.chars()).filter(|(index, _)| !published.place(*index).duplicate);
            let kept = offer(None, &fresh.map(|(_, id)| id).collect::<String>());
            ledger.record(&ledger.contents(&offered, &kept, NOW), &kept);
            published
        }
    };
    Ok((0..offered.count).map(|index| published.place(index).offset.0).collect())
}

fn through_checkpoint(ledger: &mut Ledger) -> Ledger {
    let (mut loaded, _) = Ledger::decode(&ledger.snapshot(NOW).encode(LogPosition::default())).unwrap();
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
    ledger.record(&ledger.contents(&near_the_end, &near_the_end, NOW), &near_the_end);
    assert_eq!(publish(ledger, Some((7, 1)), "-"), Ok(vec![2]));
}

#[test]
fn an_id_is_forgotten_by_age_or_for_lack_of_room() {
    let ledger = &mut Ledger::default();
    assert_eq!(publish(ledger, None, "abca"), Ok(vec![0, 1, 2, 0]));
    assert_eq!(ledger.forget(NOW.plus(ids::WINDOW), Capacity { ids: 2, producers: 1 }), Some(ids::WINDOW));
    assert_eq!(publish(ledger, None, "ab"), Ok(vec![3, 1]));
    ledger.forget(NOW.plus(ids::WINDOW * 2), Capacity { ids: 100, producers: 1 });
    assert_eq!(publish(ledger, None, "b"), Ok(vec![4]));
}

#[test]
fn the_quietest_producers_make_room() {
    let ledger = &mut Ledger::default();
    for id in (0..=8).rev() {
        publish(ledger, Some((id, 0)), "-").unwrap();
    }
    ledger.forget(NOW, Capacity { ids: 1, producers: 8 });
    assert_eq!(publish(ledger, Some((8, 1)), "-"), Err(ErrorCode::UnknownProducer));
    assert!(publish(ledger, Some((1, 1)), "-").is_ok());
}

#[test]
fn version_1_keeps_opening_and_an_unknown_one_is_refused_by_name() {
    let stored = include_bytes!("../../fixtures/checkpoint-v1.bin");
    let (mut ledger, position) = Ledger::decode(&Bytes::from_static(stored)).unwrap();
    assert_eq!(position, LogPosition { segment: 3, entry: EntryId(9) });
    assert_eq!(ledger.marks.within(0..1024), [(256..768).collect(), (512..768).collect()]);
    let (id, mover) = ledger.producers.0.last_key_value().unwrap();
    assert_eq!((*id, mover.epoch, mover.seen_at), (ProducerId::of_mover(9 << 16), 3, NOW));
    assert_eq!(publish(&mut ledger, Some((7, 2)), "ac"), Ok(vec![0, 2]));
    assert_eq!(publish(&mut ledger, None, "b"), Ok(vec![1]));
    let newer = Ledger::decode(&[&[2], &stored[1..]].concat().into()).unwrap_err();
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
