//! Rounds against a model of a table and of a broker that fails in every way.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tidelog_proto::Message;

use super::*;

const PARTITIONS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Flaw {
    None,
    /// The relay sees it.
    Malformed,
    /// Only the broker does, and refuses the whole batch.
    Unwelcome,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    None,
    Unavailable,
    Full,
    AnswerLost,
    OutOfTime,
}

#[derive(Clone, Debug)]
struct Row {
    key: u8,
    flaw: Flaw,
    body_bytes: usize,
}

fn letter(id: usize, row: &Row) -> Result<Letter> {
    static BODY: [u8; WAVE_BYTES] = [0; WAVE_BYTES];
    match row.flaw {
        Flaw::Malformed => Err(Error::invalid("malformed")),
        _ => Ok(Letter { topic: "t".into(), message: Message::new(&BODY[..row.body_bytes]).with_id(id.to_string()) }),
    }
}

fn full() -> Error {
    Error::new(ErrorCode::SubscriptionFull, "full")
}

/// Runs rounds until the outbox is empty. Returns the log, and the rows aside with whether they have a reason.
fn relay(rows: &[Row], mut faults: impl Iterator<Item = Fault>) -> (Vec<usize>, Vec<(usize, bool)>) {
    let (mut outbox, mut log, mut aside) = (Vec::from_iter(0..rows.len()), Vec::new(), Vec::<(usize, bool)>::new());
    while !outbox.is_empty() {
        let mut round = Round::default();
        for &id in &outbox {
            let is_behind = aside.iter().any(|(other, _)| rows[*other].key == rows[id].key);
            round.push(Some(Key(vec![rows[id].key].into())), is_behind, letter(id, &rows[id]));
        }
        while let Some(wave) = round.poll_wave() {
            assert!(wave.len() == 1 || wave.iter().map(size_bytes).sum::<usize>() <= WAVE_BYTES);
            let ids: Vec<usize> =
                wave.iter().map(|letter| letter.message.id.as_ref().unwrap().parse().unwrap()).collect();
            let partition_of = |id: &usize| usize::from(rows[*id].key) % PARTITIONS;
            let mut is_out_of_time = false;
            let by_partition: [_; PARTITIONS] = std::array::from_fn(|partition| {
                let mut batch: Vec<_> = ids.iter().copied().filter(|id| partition_of(id) == partition).collect();
                let outcome = match faults.next().unwrap_or(Fault::None) {
                    Fault::Unavailable => return Err(Error::unavailable("down")),
                    Fault::Full => return Err(full()),
                    _ if batch.iter().any(|id| rows[*id].flaw == Flaw::Unwelcome) => return Err(Error::invalid("no")),
                    Fault::AnswerLost => Err(Error::outcome_unknown("lost")),
                    fault => {
                        is_out_of_time |= matches!(fault, Fault::OutOfTime);
                        Ok(())
                    }
                };
                batch.retain(|id| !log.contains(id));
                log.extend(batch);
                outcome
            });
            round.handle_outcomes(ids.iter().map(|id| by_partition[partition_of(id)].clone()).collect());
            if is_out_of_time {
                break;
            }
        }
        for (id, fate) in std::mem::take(&mut outbox).into_iter().zip(round.finish()) {
            match fate {
                Fate::Open => outbox.push(id),
                Fate::Confirmed => assert!(log.contains(&id)),
                Fate::Refused(_) | Fate::Behind => aside.push((id, fate != Fate::Behind)),
            }
        }
    }
    (log, aside)
}

fn any_row() -> impl Strategy<Value = Row> {
    let flaw = prop_oneof![12 => Just(Flaw::None), 1 => Just(Flaw::Malformed), 1 => Just(Flaw::Unwelcome)];
    (0..5u8, flaw, prop_oneof![3 => 0..9usize, 1 => 0..=WAVE_BYTES]).prop_map(|(key, flaw, body_bytes)| Row {
        key,
        flaw,
        body_bytes,
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn each_key_is_published_in_order_up_to_its_first_flawed_row_and_set_aside_in_order_from_there(
        rows in prop::collection::vec(any_row(), 0..40),
        faults in prop::collection::vec(
            prop::sample::select(&[
                Fault::None, Fault::None, Fault::Unavailable, Fault::Full, Fault::AnswerLost, Fault::OutOfTime,
            ]),
            0..60,
        ),
    ) {
        let (log, aside) = relay(&rows, faults.into_iter());
        for key in 0..5 {
            let has_key = |id: &usize| rows[*id].key == key;
            let ids: Vec<_> = (0..rows.len()).filter(has_key).collect();
            let (sound, held) = ids.split_at(ids.iter().take_while(|id| rows[**id].flaw == Flaw::None).count());
            prop_assert_eq!(Vec::from_iter(log.iter().copied().filter(has_key)), sound);
            let expected: Vec<_> = held.iter().map(|id| (*id, *id == held[0])).collect();
            prop_assert_eq!(Vec::from_iter(aside.iter().copied().filter(|(id, _)| has_key(id))), expected);
        }
    }
}

#[test]
fn a_busy_key_needs_one_wave_and_a_row_without_a_key_holds_up_no_other() {
    let [sound, malformed] = [Flaw::None, Flaw::Malformed].map(|flaw| Row { key: 0, flaw, body_bytes: 100 });
    let mut round = Round::default();
    round.push(None, false, letter(0, &malformed));
    round.push(None, false, letter(1, &sound));
    (2..1000).for_each(|id| round.push(Some(Key("busy".into())), false, letter(id, &sound)));
    assert_eq!(round.poll_wave().unwrap().len(), 999);
}

#[test]
fn a_round_fills_the_room_that_a_subscription_has_and_other_topics_go_on() {
    for room in [0, 1, 100, 499] {
        let (mut round, mut left, mut waves) = (Round::default(), room, 0);
        for id in 0..1000 {
            let topic = ["limited", "free"][id % 2].to_owned();
            round.push(None, false, Ok(Letter { topic, message: Message::new("") }));
        }
        while let Some(wave) = round.poll_wave() {
            let limited = wave.iter().filter(|letter| letter.topic == "limited").count();
            let fits = limited <= left;
            left -= if fits { limited } else { 0 };
            let outcome = |letter: &Letter| if fits || letter.topic == "free" { Ok(()) } else { Err(full()) };
            round.handle_outcomes(wave.iter().map(outcome).collect());
            waves += 1;
        }
        assert!(waves < 30, "{waves} waves");
        assert_eq!(round.setback().unwrap().code, ErrorCode::SubscriptionFull);
        let expected = |id: usize| if id % 2 == 1 || id / 2 < room { Fate::Confirmed } else { Fate::Open };
        assert_eq!(round.finish(), Vec::from_iter((0..1000).map(expected)));
    }
}
