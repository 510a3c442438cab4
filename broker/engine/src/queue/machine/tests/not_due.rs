//! What is not due takes no place from what is.

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

fn rig_of(partitions: usize, settings: SubscriptionSettings, facts: impl Fn(Facts) -> Facts + 'static) -> Rig {
    let log = move |offset| Some(facts(Facts { offset, key: offset, ..Default::default() }));
    Rig::new(settings, Capacity::shared_by(partitions), log)
}

fn settings(mode: Mode) -> SubscriptionSettings {
    SubscriptionSettings { mode, ..SubscriptionSettings::new("t", "s") }
}

/// Gives one verdict on all that comes, and tells how many messages that was.
fn judge_all(rig: &mut Rig, verdict: &Verdict) -> usize {
    let rounds = std::iter::from_fn(|| {
        let taken = take(rig, None, 400);
        rig.queue.handle_verdict(verdict, &taken, rig.now);
        (!taken.is_empty()).then_some(taken.len())
    });
    rounds.sum()
}

#[test]
fn any_number_of_nacked_messages_wait_in_few_rows_and_keep_their_attempts() {
    for mode in [Mode::Shared, Mode::Fifo] {
        let mut rig = rig_of(200, settings(mode), |facts| facts);
        rig.append(5_000);
        assert_eq!(judge_all(&mut rig, &Verdict::Nack { delay: Some(HOUR), note: None }), 5_000);
        assert!(rig.queue.backlog.tried.len() <= 1_000);
        rig.take_over();
        rig.append(1);
        assert_eq!((judge_all(&mut rig, &ACK), rig.queue.counts().delayed), (1, 5_000));
        let explained = rig.queue.explain(Facts::default());
        assert_eq!((explained.state.as_str(), explained.attempts), ("delayed", 1));

        let due = rig.now.plus(HOUR);
        rig.now = Timestamp(due.0 - 1);
        assert_eq!(take(&mut rig, None, 9), []);
        rig.now = due.plus(HOUR / 256);
        rig.catch_up();
        let taker = rig.taker(None, 1);
        assert_eq!(rig.take(&taker)[0].attempt, 2);
        assert_eq!(judge_all(&mut rig, &ACK), 4_999);
    }
}

#[test]
fn a_nacked_message_without_a_row_still_expires() {
    let mut rig =
        rig_of(200, settings(Mode::Shared), |facts| Facts { expires_at: Some(Timestamp(1_060_000)), ..facts });
    rig.append(2_000);
    judge_all(&mut rig, &Verdict::Nack { delay: Some(HOUR), note: None });
    rig.now = Timestamp(1_060_000);
    rig.catch_up();
    assert_eq!((rig.queue.counts().expired, rig.queue.counts().backlog), (2_000, 0));
}

#[test]
fn delayed_keys_keep_no_other_out_and_hold_their_own_later_messages() {
    const DELAYED: u64 = 105_000;
    let due_at = Timestamp(9_000_000);
    let facts = move |it: Facts| match it.offset {
        ..DELAYED => Facts { due_at: Some(due_at), ..it },
        DELAYED => Facts { key: DELAYED - 1, ..it },
        _ => it,
    };
    let mut rig = rig_of(1, settings(Mode::Fifo), facts);
    rig.append(DELAYED);
    rig.append(2);
    assert_eq!((offsets(&take(&mut rig, None, 9)), rig.queue.counts().behind), (vec![DELAYED + 1], 1));
    rig.queue.handle_cancel(&[DELAYED - 1].into(), rig.now);
    assert_eq!(offsets(&take(&mut rig, None, 9)), [DELAYED]);
}

#[test]
fn neither_blocked_keys_nor_letters_that_cannot_move_keep_a_message_out() {
    for on_exhausted in [OnExhausted::BlockKey, OnExhausted::DeadLetter] {
        let mut rig = rig_of(200, SubscriptionSettings { on_exhausted, ..settings(Mode::Fifo) }, |facts| facts);
        rig.append(3_000);
        assert_eq!(judge_all(&mut rig, &Verdict::Reject { note: None }), 3_000);
    }
}

#[test]
fn a_key_that_becomes_dormant_during_a_read_misses_none_of_its_messages() {
    let capacity = Capacity { awake: 0, line: 2, ..Capacity::shared_by(1) };
    let log = |offset| Some(Facts { offset, key: offset % 2, ..Default::default() });
    let mut rig = Rig::new(settings(Mode::Fifo), capacity, log);
    rig.append(6);
    rig.catch_up();
    let taker = rig.taker(None, 2);
    assert_eq!(rig.take(&taker).len(), 2);
    let deliveries = [(0, taker.token), (1, taker.token)];
    rig.queue.handle_verdict(&ACK, &deliveries[..1], rig.now);
    rig.queue.handle_cancel(&[2].into(), rig.now);
    let wanted = rig.queue.poll_wanted().unwrap();

    rig.queue.handle_verdict(&Verdict::Nack { delay: Some(HOUR), note: None }, &deliveries[1..], rig.now);
    rig.queue.handle_cancel(&[1].into(), rig.now);
    let facts = rig.read(&wanted.offsets);
    rig.queue.handle_read(&wanted, wanted.offsets.len(), &facts, rig.now);
    assert_eq!(judge_all(&mut rig, &ACK), 3);
}
