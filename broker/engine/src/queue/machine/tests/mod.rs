//! Scenarios that are too large or too finely timed for real processes.

mod letters;
mod model;
mod not_due;
mod own_terms;
mod pledges;
mod property;
mod rig;
mod stored;
mod turns;

use std::time::Duration;

use prost::Message as _;
use tidelog_proto::subscription::{Mode, OnExhausted, SubscriptionSettings};
use tidelog_proto::wire::state::v1::QueueRecord;

use self::rig::{Rig, worker};
use super::*;

const ACK: Verdict = Verdict::Ack { is_cumulative: false };

fn rig(mode: Mode, facts: impl Fn(Facts) -> Facts + 'static) -> Rig {
    let settings = SubscriptionSettings { mode, max_attempts: 0, ..SubscriptionSettings::new("t", "s") };
    Rig::new(settings, Capacity::shared_by(1), move |offset| {
        Some(facts(Facts { offset, key: offset, ..Default::default() }))
    })
}

/// Catches up and takes, and returns each offset with its token.
fn take(rig: &mut Rig, by: Option<Attachment>, most: usize) -> Vec<(u64, u64)> {
    rig.catch_up();
    let taker = rig.taker(by, most);
    rig.take(&taker).iter().map(|it| (it.offset, taker.token)).collect()
}

fn offsets(taken: &[(u64, u64)]) -> Vec<u64> {
    taken.iter().map(|(offset, _)| *offset).collect()
}

fn whole_bytes(rig: &mut Rig) -> usize {
    rig.store(true);
    rig.records[0].encoded_len()
}

#[test]
fn a_message_that_is_nacked_a_million_times_takes_one_row() {
    let mut rig = rig(Mode::Shared, |facts| facts);
    rig.append(1);
    rig.catch_up();
    let (nack, taker) = (Verdict::Nack { delay: Some(Duration::ZERO), note: None }, rig.taker(None, 1));
    let sizes = [1_000, 999_000].map(|nacks| {
        for _ in 0..nacks {
            assert_eq!(rig.take(&taker).len(), 1);
            rig.queue.handle_verdict(&nack, &[(0, 1)], rig.now);
        }
        whole_bytes(&mut rig)
    });
    // The count of attempts has grown by a byte.
    assert_eq!(sizes[1], sizes[0] + 1);
    rig.take_over();
    assert_eq!(rig.take(&taker)[0].attempt, 1_000_001);
}

#[test]
fn a_cumulative_ack_covers_each_stream_and_answer_up_to_its_own_highest_receipt() {
    let mut rig = rig(Mode::Shared, |facts| facts);
    rig.append(10);
    let taken =
        [Some(worker(1)), None, None, Some(worker(2)), Some(worker(1))].map(|by| take(&mut rig, by, 2)).concat();
    let receipts = [taken[8], taken[2], taken[0], (7, 99)];
    assert_eq!(rig.queue.handle_verdict(&Verdict::Ack { is_cumulative: true }, &receipts, rig.now), [3]);
    assert_eq!((0..10).filter(|offset| rig.queue.is_settled(*offset)).collect::<Vec<_>>(), [0, 1, 2, 8]);
}

#[test]
fn a_near_delay_is_on_time_behind_ten_million_distant_ones_after_a_take_over() {
    const DISTANT: u64 = 10_000_000;
    let due_at =
        |offset| Timestamp(1_000_000 + if offset < DISTANT { 86_400_000 + offset as i64 / 100 } else { 2_000 });
    let mut rig = rig(Mode::Shared, move |facts| Facts { due_at: Some(due_at(facts.offset)), ..facts });
    rig.append(DISTANT + 1);
    rig.catch_up();
    assert!(whole_bytes(&mut rig) < 256 << 10, "{}", whole_bytes(&mut rig));
    rig.reads = 0;
    rig.take_over();
    assert_eq!((take(&mut rig, None, 10), rig.queue.counts().delayed), (vec![], DISTANT + 1));
    rig.now = due_at(DISTANT);
    assert_eq!((offsets(&take(&mut rig, None, 10)), rig.reads), (vec![DISTANT], 1));
}

#[test]
fn an_urgent_message_is_found_without_reading_the_backlog() {
    const BACKLOG: u64 = 10_000_000;
    let mut rig = rig(Mode::Shared, |facts| Facts { priority: if facts.offset == BACKLOG { 9 } else { 0 }, ..facts });
    rig.append(BACKLOG);
    rig.append(1);
    assert_eq!(offsets(&take(&mut rig, None, 2)), [BACKLOG, 0]);
    assert!(rig.reads < 300, "{}", rig.reads);
}

#[test]
fn a_stuck_key_with_a_long_backlog_starves_no_other() {
    const STUCK: u64 = 300_000;
    let mut rig = rig(Mode::Fifo, |facts| Facts { key: u64::from(facts.offset == STUCK), ..facts });
    rig.append(STUCK + 1);
    let taken = take(&mut rig, None, 10);
    assert_eq!(offsets(&taken), [0, STUCK]);
    rig.queue.handle_verdict(&ACK, &taken, rig.now);
    for next in 1..3_000 {
        let taken = take(&mut rig, None, 10);
        assert_eq!(offsets(&taken), [next]);
        rig.queue.handle_verdict(&ACK, &taken, rig.now);
    }
}

#[test]
fn fresh_keys_flow_to_a_new_worker_while_the_old_one_holds_a_message() {
    let mut rig = rig(Mode::KeyShared, |facts| facts);
    rig.workers.push(worker(1));
    rig.append(1);
    assert_eq!(offsets(&take(&mut rig, Some(worker(1)), 1)), [0]);
    rig.workers.push(worker(2));
    rig.append(100);
    let [new, old] = [2, 1].map(|token| take(&mut rig, Some(worker(token)), 100).len());
    assert!(new > 25 && new + old == 100, "{new} and {old}");
}

#[test]
fn what_a_worker_leaves_during_a_slow_read_comes_before_what_was_being_read() {
    let mut rig = rig(Mode::Exclusive, |facts| Facts { key: 0, ..facts });
    rig.workers = vec![worker(1), worker(2)];
    rig.append(4);
    assert_eq!(offsets(&take(&mut rig, Some(worker(1)), 2)), [0, 1]);
    let slow = rig.taker(Some(worker(1)), 2);
    let being_read = rig.queue.choose(&slow);
    assert_eq!(being_read, [2, 3]);

    rig.workers.remove(0);
    rig.catch_up();
    let facts = rig.read(&being_read);
    for taker in [slow, rig.taker(Some(worker(2)), 2)] {
        assert_eq!(rig.queue.handle_delivery(&taker, &being_read, &facts, rig.now), []);
    }
    assert_eq!(offsets(&take(&mut rig, Some(worker(2)), 9)), [0, 1, 2, 3]);
}

#[test]
fn a_new_owner_charges_no_attempt_to_messages_that_waited_behind_a_lost_one() {
    let mut rig = rig(Mode::Exclusive, |facts| Facts { key: 0, ..facts });
    rig.workers.push(worker(1));
    rig.append(3);
    assert_eq!(take(&mut rig, Some(worker(1)), 3).len(), 3);
    rig.workers = vec![worker(2)];
    rig.take_over();
    rig.catch_up();
    rig.now = rig.now.plus(Duration::from_secs(1));
    rig.catch_up();
    let taker = rig.taker(Some(worker(2)), 3);
    assert_eq!(rig.take(&taker).iter().map(|it| it.attempt).collect::<Vec<_>>(), [2, 1, 1]);
}

#[test]
fn messages_that_were_recalled_behind_a_stuck_one_keep_no_other_key_out() {
    let settings = SubscriptionSettings { mode: Mode::Exclusive, ..SubscriptionSettings::new("t", "s") };
    let facts = |offset| Some(Facts { offset, key: offset / 1_000, ..Default::default() });
    let mut rig = Rig::new(settings, Capacity::shared_by(1_000), facts);
    rig.workers.push(worker(1));
    rig.append(1_001);
    let taken = take(&mut rig, Some(worker(1)), 1_000);
    rig.queue.handle_verdict(&Verdict::Nack { delay: None, note: None }, &taken[..1], rig.now);
    assert_eq!(offsets(&take(&mut rig, Some(worker(1)), 9)), [1_000]);
}

/// One message at each stage, in a whole record and one of changes.
fn every_stage() -> Rig {
    let settings =
        SubscriptionSettings { on_exhausted: OnExhausted::DeadLetter, ..SubscriptionSettings::new("t", "s") };
    let facts = |offset| Facts { offset, due_at: (offset == 0).then_some(Timestamp(9_000_000)), ..Default::default() };
    let mut rig = Rig::new(settings, Capacity::shared_by(1), move |offset| Some(facts(offset)));
    rig.append(7);
    let (taken, reject) = (take(&mut rig, Some(worker(1)), 5), Verdict::Reject { note: Some("no".into()) });
    rig.queue.handle_verdict(&reject, &taken[..1], rig.now);
    rig.finish_moves();
    rig.store(true);
    for (verdict, delivery) in [ACK, reject, Verdict::Nack { delay: None, note: None }].iter().zip(&taken[1..]) {
        rig.queue.handle_verdict(verdict, &[*delivery], rig.now);
    }
    rig.store(false);
    rig
}

#[test]
fn records_of_the_first_format_still_open() {
    let mut rig = every_stage();
    let mut stored = &include_bytes!("../../../../../fixtures/queue-records-v1.bin")[..];
    let (counts, next) = (rig.queue.counts(), || {
        (!stored.is_empty()).then(|| QueueRecord::decode_length_delimited(&mut stored).unwrap())
    });
    rig.records = std::iter::from_fn(next).collect();
    rig.restore();
    assert_eq!(rig.queue.counts(), counts);
    assert_eq!(
        (counts.ready, counts.in_flight, counts.delayed, counts.moving, counts.dead_lettered, counts.acked),
        (1, 1, 2, 1, 1, 1)
    );
    assert_eq!(rig.queue.attempts_and_reason(3), (1, "rejected: no".to_owned()));
    assert_eq!(rig.queue.handle_verdict(&ACK, &[(5, 1), (4, 1)], rig.now), [1]);
}

#[test]
fn what_compaction_takes_from_a_queue_counts_as_removed_and_frees_its_key() {
    let facts = |offset| Facts { offset, ..Facts::default() };
    let settings = SubscriptionSettings { mode: Mode::Fifo, ..SubscriptionSettings::new("t", "s") };
    let mut rig = Rig::new(settings, Capacity::shared_by(1), move |offset| Some(facts(offset)));
    rig.append(3);
    assert_eq!(offsets(&take(&mut rig, None, 9)), [0]);
    rig.log = Box::new(move |offset| (offset == 2).then(|| facts(offset)));
    rig.queue.handle_compaction(super::Compaction { end: 3, ..Default::default() });
    rig.catch_up();
    let counts = rig.queue.counts();
    assert_eq!((counts.backlog, counts.ready, counts.removed), (1, 1, 2));
}

#[test]
fn what_compaction_takes_during_a_take_over_counts_as_removed() {
    let facts = |offset| Facts { offset, ..Facts::default() };
    let settings = SubscriptionSettings { holds_retention: false, ..SubscriptionSettings::new("t", "s") };
    // The first message had gone before the subscription came to it.
    let mut rig = Rig::new(settings.clone(), Capacity::shared_by(1), move |offset| (offset > 0).then(|| facts(offset)));
    rig.terms.is_compacted = true;
    rig.alter(settings);
    for count in [2, 2] {
        rig.append(count);
        rig.catch_up();
        rig.store(false);
    }
    rig.log = Box::new(move |offset| (offset % 2 == 1).then(|| facts(offset)));
    rig.restore();
    rig.catch_up();
    let counts = rig.queue.counts();
    assert_eq!((counts.backlog, counts.removed), (2, 1));
}

#[test]
fn a_limit_and_a_time_to_live_that_are_set_together_drop_nothing_for_what_has_expired() {
    let settings = SubscriptionSettings::new("t", "s");
    let mut rig =
        Rig::new(settings.clone(), Capacity::shared_by(1), |offset| Some(Facts { offset, ..Facts::default() }));
    rig.append(3);
    let taken = take(&mut rig, None, 3);
    rig.queue.handle_verdict(&Verdict::Nack { delay: None, note: None }, &taken, rig.now);
    let now = rig.now;
    rig.log =
        Box::new(move |offset| Some(Facts { offset, expires_at: (offset > 0).then_some(now), ..Facts::default() }));
    rig.alter(SubscriptionSettings { ttl: Duration::from_secs(1), max_length: 1, ..settings });
    rig.catch_up();
    let counts = rig.queue.counts();
    assert_eq!((counts.backlog, counts.expired, counts.overflowed), (1, 2, 0));
}

#[test]
fn a_deferral_covers_every_distant_message_in_few_ranges_and_ends_at_any_other() {
    let (distant, is_distant) = (Timestamp(9_000_000_000), |offset: u64| offset.isqrt().pow(2) == offset);
    let mut rig = rig(Mode::Shared, move |it| Facts { due_at: is_distant(it.offset).then_some(distant), ..it });
    let mut known = None;
    for round in 1..=50 {
        (0..100).for_each(|_| rig.append(1));
        let mut taken = take(&mut rig, None, 200);
        let (held, _) = taken.pop().unwrap();
        rig.queue.handle_verdict(&ACK, &taken, rig.now);
        assert!(rig.queue.may_defer(known.as_ref()));
        let deferral = rig.queue.deferral(known.as_ref(), Some(distant)).unwrap();
        let is_covered = |offset| deferral.offsets.iter().any(|range| range.contains(&tidelog_proto::Offset(offset)));
        assert_eq!(deferral.end.0, held, "in round {round}");
        assert!((0..held).filter(|offset| is_distant(*offset)).all(is_covered) && deferral.offsets.len() <= 32);
        rig.queue.handle_undo(taken[0].1, rig.now);
        known = Some(deferral);
    }
    rig.queue.handle_cancel(&offset_set::of_range(0..5_000), rig.now);
    assert_eq!(rig.queue.deferral(known.as_ref(), Some(distant)), None);
}
