use prost::Message;
use tidelog_proto::wire::state::v1::QueueKey;

use super::*;

const NAME: &str = "checkout";
const TIMEOUT_MS: u64 = 60_000;

/// Written when coordinators first stored anything: one id with a transaction that is ending, and one that is open.
const FIXTURE: &[u8] = include_bytes!("../../../../fixtures/coordinator-records-v2.bin");

fn at(millis: i64) -> Moment {
    Moment { now: Now { wall: Timestamp(millis), steady: Timestamp(millis) }, random: (7 + millis as u64) << 16 }
}

fn code<T: std::fmt::Debug>(result: Result<T>) -> ErrorCode {
    result.unwrap_err().code
}

impl Coordinator {
    fn new_client(&mut self, name: &str) -> Result<Option<Holder>> {
        self.take(Take { name: name.into(), timeout_ms: TIMEOUT_MS, holder: None }, at(0))
    }

    fn publish(&mut self, holder: Option<Holder>, partitions: impl IntoIterator<Item = u64>) -> Result<u64> {
        let parts = Some(Parts { partitions: partitions.into_iter().collect(), ..Parts::default() });
        self.join(Join { name: NAME.into(), holder, parts, only_checks: false }, at(0).now)
    }

    fn conclude(&mut self, holder: Option<Holder>, outcome: Outcome) -> Result<Option<Holder>> {
        self.end(End { name: NAME.into(), holder, outcome: outcome.into(), protocol: Protocol::Native.into() }, at(1))
    }

    fn outcomes(&self) -> Vec<Outcome> {
        self.ids[NAME].ending.iter().map(Transaction::outcome).collect()
    }

    fn taken_over(&mut self, losses: u64) -> Self {
        Self::restore(0, self.poll_records(true), losses, at(2))
    }
}

#[test]
fn a_client_that_comes_back_to_an_expired_transaction_has_used_its_id() {
    let (mut coordinator, holder) = with_an_open_transaction();
    coordinator.handle_time(at(TIMEOUT_MS as i64));
    coordinator.handle_finished(NAME);
    let much_later = at(2 * IDLE.0.as_millis() as i64);
    let abort = End { name: NAME.into(), holder, outcome: Outcome::Aborted.into(), protocol: Protocol::Native.into() };
    let next = coordinator.end(abort, much_later).unwrap();
    coordinator.make_room(much_later.now.wall).unwrap();
    assert_eq!(coordinator.publish(next, [4]), Ok(2));
}

fn with_an_open_transaction() -> (Coordinator, Option<Holder>) {
    let mut coordinator = Coordinator::default();
    let holder = coordinator.new_client(NAME).unwrap();
    assert_eq!(coordinator.publish(holder, [4, 2]), Ok(1));
    (coordinator, holder)
}

#[test]
fn a_late_end_or_publish_does_not_touch_the_next_transaction() {
    let (mut coordinator, first) = with_an_open_transaction();
    let second = coordinator.conclude(first, Outcome::Aborted).unwrap();
    assert_eq!(coordinator.publish(second, [2]), Ok(2));
    let before = coordinator.ids.clone();

    assert_eq!(coordinator.conclude(first, Outcome::Aborted), Ok(second));
    assert_eq!(code(coordinator.conclude(first, Outcome::Committed)), ErrorCode::TransactionAborted);
    assert_eq!(code(coordinator.publish(first, [9])), ErrorCode::TransactionEnded);
    assert_eq!(coordinator.ids, before);
}

#[test]
fn a_successor_repeats_the_answer_to_a_commit_and_carries_it_out() {
    let (mut coordinator, first) = with_an_open_transaction();
    let second = coordinator.conclude(first, Outcome::Committed).unwrap();
    let mut successor = coordinator.taken_over(0);

    assert_eq!(successor.conclude(first, Outcome::Committed), Ok(second));
    assert_eq!(code(successor.conclude(first, Outcome::Aborted)), ErrorCode::Conflict);
    assert_eq!((successor.poll_decided(), successor.outcomes()), (vec![NAME.to_owned()], vec![Outcome::Committed]));
    assert_eq!(successor.first_ending(NAME).unwrap().parts.as_ref().unwrap().partitions, [2, 4]);
    successor.handle_finished(NAME);
    assert_eq!((successor.list(false), successor.part_count), (vec![], 0));
}

#[test]
fn a_commit_that_is_forgotten_is_not_said_to_be_aborted() {
    let (mut coordinator, first) = with_an_open_transaction();
    let second = coordinator.conclude(first, Outcome::Committed).unwrap();
    coordinator.publish(second, [2]).unwrap();
    coordinator.conclude(second, Outcome::Aborted).unwrap();
    assert_eq!(code(coordinator.conclude(first, Outcome::Committed)), ErrorCode::TransactionEnded);
}

#[test]
fn another_client_aborts_what_is_open_and_fences_the_first() {
    let (mut coordinator, first) = with_an_open_transaction();
    coordinator.new_client(NAME).unwrap();
    assert_eq!(coordinator.outcomes(), [Outcome::Fenced]);
    assert_eq!(code(coordinator.publish(first, [2])), ErrorCode::ProducerFenced);
    assert_eq!(code(coordinator.conclude(first, Outcome::Committed)), ErrorCode::ProducerFenced);
    let again = Take { name: NAME.into(), timeout_ms: TIMEOUT_MS, holder: first };
    assert_eq!(code(coordinator.take(again, at(1))), ErrorCode::ProducerFenced);
}

#[test]
fn a_timeout_outlasts_a_take_over_and_its_client_may_go_on() {
    let (mut coordinator, first) = with_an_open_transaction();
    let mut coordinator = coordinator.taken_over(0);
    coordinator.handle_time(at(TIMEOUT_MS as i64 - 1));
    assert_eq!((coordinator.outcomes(), coordinator.poll_deadline()), (vec![], Some(Timestamp(TIMEOUT_MS as i64))));
    coordinator.handle_time(at(TIMEOUT_MS as i64));

    assert_eq!((coordinator.outcomes(), coordinator.poll_deadline()), (vec![Outcome::Expired], None));
    assert_eq!(code(coordinator.conclude(first, Outcome::Committed)), ErrorCode::TransactionExpired);
    let second = coordinator.conclude(first, Outcome::Aborted).unwrap();
    assert_eq!(coordinator.publish(second, [2]), Ok(2));
}

#[test]
fn an_operator_aborts_what_is_open_but_not_what_is_committed() {
    let (mut coordinator, first) = with_an_open_transaction();
    let id = |number| TransactionId { producer: ProducerId(first.unwrap().producer), number };
    let second = coordinator.conclude(first, Outcome::Committed).unwrap();
    coordinator.publish(second, [2]).unwrap();
    assert_eq!(code(coordinator.force(id(1), at(1))), ErrorCode::TransactionEnded);
    assert_eq!(code(coordinator.force(id(3), at(1))), ErrorCode::TransactionNotFound);
    assert_eq!(coordinator.force(id(2), at(1)), Ok(()));
    assert_eq!(coordinator.outcomes(), [Outcome::Committed, Outcome::Forced]);
}

#[test]
fn after_the_last_epoch_comes_a_new_producer_and_the_old_one_stays_out() {
    let (mut coordinator, first) = with_an_open_transaction();
    let mut holder = first;
    let last = loop {
        let next = coordinator.conclude(holder, Outcome::Committed).unwrap();
        let ended = std::mem::replace(&mut holder, next);
        if next.unwrap().producer != first.unwrap().producer {
            break ended;
        }
    };
    assert_eq!((last.unwrap().epoch, holder.unwrap().epoch), (LAST_EPOCH, 0));
    assert_eq!(coordinator.conclude(last, Outcome::Committed), Ok(holder));
    assert_eq!(code(coordinator.publish(first, [2])), ErrorCode::ProducerFenced);
    assert_eq!(coordinator.publish(holder, [2]), Ok(2));
}

#[test]
fn after_a_loss_nobody_can_commit_on_what_may_be_outdated() {
    let (mut coordinator, first) = with_an_open_transaction();
    let mut restored = coordinator.taken_over(1);
    assert_eq!(restored.outcomes(), [Outcome::Fenced]);
    assert_eq!(code(restored.conclude(first, Outcome::Committed)), ErrorCode::ProducerFenced);
}

#[test]
fn parts_and_ids_are_bounded_and_idle_ids_make_room() {
    let (mut coordinator, first) = with_an_open_transaction();
    let most = limits::TRANSACTION_PARTITIONS as u64;
    assert_eq!(code(coordinator.publish(first, 0..=most)), ErrorCode::TooLarge);
    assert_eq!(coordinator.publish(first, 0..most), Ok(1));

    (1..IDS).for_each(|number| _ = coordinator.new_client(&number.to_string()).unwrap());
    assert_eq!(code(coordinator.new_client("one more")), ErrorCode::Overloaded);
    let later = at(IDLE.1.as_millis() as i64);
    assert!(coordinator.take(Take { name: "one more".into(), timeout_ms: 1, holder: None }, later).is_ok());
    assert!(coordinator.ids[NAME].open.is_some());
}

#[test]
fn the_first_stored_records_still_open() {
    let (mut expected, first) = with_an_open_transaction();
    let holder = expected.conclude(first, Outcome::Committed).unwrap();
    let queues = vec![QueueKey { topic: 3, subscription: 5, partition: 1 }];
    let parts = Some(Parts { partitions: vec![6], queues, has_offsets: true });
    expected.join(Join { name: NAME.into(), holder, parts, only_checks: false }, at(1).now).unwrap();

    let restored = Coordinator::restore(0, CoordinatorRecords::decode(FIXTURE).unwrap(), 0, at(2));
    assert_eq!((&restored.ids, &restored.live, restored.part_count), (&expected.ids, &expected.live, 4));
}
