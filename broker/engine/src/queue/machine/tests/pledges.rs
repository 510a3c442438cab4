//! Acks in transactions.

use tidelog_proto::wire::queue::v1::Conclusion;
use tidelog_proto::{ProducerId, TransactionId};

use super::*;

const FIRST: TransactionId = TransactionId { producer: ProducerId(7), number: 1 };
const SECOND: TransactionId = TransactionId { number: 2, ..FIRST };
const DAY: Duration = Duration::from_secs(24 * 3600);

/// Two messages are in flight, and the first transaction has acked the first.
fn with_a_pledge() -> (Rig, Vec<(u64, u64)>) {
    let mut rig = rig(Mode::Shared, |facts| facts);
    rig.append(2);
    let taken = take(&mut rig, None, 2);
    assert!(rig.queue.handle_pledge(FIRST, &taken[..1], rig.now).is_empty());
    (rig, taken)
}

/// What comes again after every timeout and backoff, with its attempt.
fn much_later(rig: &mut Rig) -> Vec<(u64, u32)> {
    for _ in 0..2 {
        rig.now = rig.now.plus(DAY);
        rig.queue.advance(rig.now);
    }
    rig.catch_up();
    let taker = rig.taker(None, 9);
    rig.take(&taker).iter().map(|it| (it.offset, it.attempt)).collect()
}

#[test]
fn a_pledged_message_outlasts_its_timeout_its_receipt_and_its_owner_until_the_commit_settles_it() {
    let (mut rig, taken) = with_a_pledge();
    rig.queue.handle_verdict(&Verdict::Nack { delay: None, note: None }, &taken[..1], rig.now);
    rig.take_over();
    assert_eq!((much_later(&mut rig), rig.queue.pledgees()), (vec![(1, 2)], vec![FIRST]));

    (0..2).for_each(|_| rig.queue.handle_conclusion(FIRST, Conclusion::Committed, rig.now));
    assert_eq!((much_later(&mut rig), rig.queue.tally.acked), (vec![(1, 3)], 1));
}

#[test]
fn an_abort_counts_as_an_attempt_and_a_withdrawal_leaves_the_receipt_good() {
    let (mut rig, taken) = with_a_pledge();
    rig.queue.handle_conclusion(FIRST, Conclusion::Withdrawn, rig.now);
    assert!(rig.queue.handle_pledge(SECOND, &taken[..1], rig.now).is_empty());
    rig.queue.handle_conclusion(SECOND, Conclusion::Aborted, rig.now);
    assert_eq!(rig.queue.stale_for(SECOND, &taken), [0]);
    assert_eq!(much_later(&mut rig), [(0, 2), (1, 2)]);
}

#[test]
fn one_receipt_that_another_transaction_has_keeps_all_from_being_pledged() {
    let (mut rig, taken) = with_a_pledge();
    assert_eq!(rig.queue.handle_pledge(SECOND, &taken, rig.now), [0]);
    assert_eq!(rig.queue.pledgees(), [FIRST]);
}

#[test]
fn a_stored_pledge_keeps_opening() {
    let (mut rig, taken) = with_a_pledge();
    rig.records =
        vec![QueueRecord::decode(&include_bytes!("../../../../../fixtures/queue-pledge-v2.bin")[..]).unwrap()];
    rig.restore();
    assert_eq!((rig.queue.pledgees(), rig.queue.stale_for(SECOND, &taken)), (vec![FIRST], vec![0]));
}
