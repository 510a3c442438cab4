use super::*;

const LEFT: Log = Log { topic: "ledger", partition: 0 };
const RIGHT: Log = Log { topic: "ledger", partition: 1 };
const INPUT: Input = Input { topic: "jobs", number: 0 };

type Sent = (Tag, Bytes);

/// An open transaction with the number zero, and a message for each log.
fn open() -> (TransactionHistory, Sent, Sent) {
    let mut history = TransactionHistory::default();
    let number = history.begin();
    let (left, right) = (history.write(number, LEFT, None), history.write(number, RIGHT, None));
    (history, left, right)
}

fn in_doubt() -> (TransactionHistory, Sent, Sent) {
    let (mut history, left, right) = open();
    history.committing(0);
    (history, left, right)
}

fn holding(log: Log, messages: &[(u64, &Sent)]) -> FinalLog {
    let messages = messages.iter().map(|(offset, (_, body))| (*offset, body.clone())).collect();
    FinalLog { log, start: 0, messages, held_up_at: None }
}

fn both(left: &Sent, right: &Sent) -> [FinalLog; 2] {
    [holding(LEFT, &[(0, left)]), holding(RIGHT, &[(0, right)])]
}

/// A committed transaction with one message.
fn put(history: &mut TransactionHistory, key: Option<u8>, offset: u64) -> Sent {
    let number = history.begin();
    let sent = history.write(number, LEFT, key);
    assert_eq!((history.stored(sent.0, offset), history.committed(number)), (Ok(()), Ok(())));
    sent
}

#[test]
fn a_transaction_in_doubt_may_be_there_whole_or_not_at_all() {
    let (mut history, left, right) = in_doubt();
    assert_eq!(history.verdict(&[]), Ok(Outcomes { committed: 0, aborted: 1, in_doubt: 1 }));
    assert_eq!(history.verdict(&both(&left, &right)), Ok(Outcomes { committed: 1, aborted: 0, in_doubt: 1 }));
}

#[test]
fn a_part_of_a_transaction_in_doubt_is_torn() {
    let (mut history, left, right) = in_doubt();
    assert_eq!(history.verdict(&[holding(LEFT, &[(0, &left)])]), Err(Anomaly::Torn { seen: left.0, missing: right.0 }));
}

#[test]
fn a_read_before_the_commit_is_found() {
    let (mut history, left, _) = open();
    assert_eq!(history.read(LEFT, 0, &left.1), Err(Anomaly::IntermediateRead(left.0)));
}

#[test]
fn a_read_of_what_is_aborted_or_refused_is_found() {
    let (mut history, left, right) = in_doubt();
    history.refused(left.0);
    assert_eq!(history.read(LEFT, 0, &left.1), Err(Anomaly::AbortedRead(left.0)));
    assert_eq!(history.aborted(0), Ok(()));
    assert_eq!(history.read(RIGHT, 0, &right.1), Err(Anomaly::AbortedRead(right.0)));
}

#[test]
fn a_false_answer_of_aborted_is_found() {
    let (mut history, left, _) = in_doubt();
    assert_eq!(history.read(LEFT, 0, &left.1), Ok(left.0));
    assert_eq!(history.aborted(0), Err(Anomaly::CommittedThoughAborted(0)));

    let (mut fenced, ..) = open();
    assert_eq!(fenced.aborted(0), Ok(()));
    fenced.committing(0);
    assert_eq!(fenced.committed(0), Err(Anomaly::CommittedThoughAborted(0)));
}

#[test]
fn the_loss_of_what_was_committed_or_read_is_found() {
    let mut history = TransactionHistory::default();
    let sent = put(&mut history, None, 0);
    assert_eq!(history.verdict(&[]), Err(Anomaly::Lost(sent.0)));

    let (mut history, left, _) = in_doubt();
    assert_eq!(history.read(LEFT, 0, &left.1), Ok(left.0));
    assert_eq!(history.verdict(&[]), Err(Anomaly::Lost(left.0)));
}

#[test]
fn a_message_at_two_offsets_or_in_another_log_is_found() {
    let (mut history, left, _) = in_doubt();
    let twice = holding(LEFT, &[(0, &left), (3, &left)]);
    assert_eq!(history.verdict(&[twice]), Err(Anomaly::Doubled { tag: left.0, first: 0, second: 3 }));
    assert_eq!(history.read(RIGHT, 0, &left.1), Err(Anomaly::Invented { log: RIGHT, offset: 0 }));
}

#[test]
fn a_reader_that_passed_over_a_message_is_found() {
    let (mut history, left, right) = in_doubt();
    assert_eq!(history.page(LEFT, 0..2, &[]), Ok(()));
    assert_eq!(history.verdict(&both(&left, &right)), Err(Anomaly::Skipped(left.0)));
}

#[test]
fn compaction_may_remove_only_what_a_later_commit_replaces() {
    let mut history = TransactionHistory::default();
    let (old, new) = (put(&mut history, Some(1), 0), put(&mut history, Some(1), 2));
    assert!(history.verdict(&[holding(LEFT, &[(2, &new)])]).is_ok());
    assert_eq!(history.verdict(&[holding(LEFT, &[(0, &old)])]), Err(Anomaly::Lost(new.0)));
}

#[test]
fn an_input_that_is_consumed_never_or_twice_is_found() {
    let mut history = TransactionHistory::default();
    let (first, second) = (put(&mut history, None, 0), put(&mut history, None, 2));
    let logs = [holding(LEFT, &[(0, &first), (2, &second)])];
    history.offer(INPUT);
    assert_eq!(history.verdict(&logs), Err(Anomaly::NotConsumedOnce { input: INPUT, by: vec![] }));
    history.consume(0, INPUT);
    assert!(history.verdict(&logs).is_ok());
    history.consume(1, INPUT);
    assert_eq!(history.verdict(&logs), Err(Anomaly::NotConsumedOnce { input: INPUT, by: vec![0, 1] }));
}

#[test]
fn a_stable_offset_that_sticks_is_found() {
    let stuck = FinalLog { held_up_at: Some(4), ..holding(LEFT, &[]) };
    assert_eq!(open().0.verdict(&[stuck]), Err(Anomaly::Stuck { log: LEFT, offset: 4 }));
}

#[test]
fn only_what_lies_before_the_start_may_be_gone() {
    for (start, is_excused) in [(3, false), (4, true)] {
        let mut history = TransactionHistory::default();
        let number = history.begin();
        let (tag, _) = history.write(number, LEFT, None);
        history.stored(tag, 3).unwrap();
        history.committed(number).unwrap();
        let verdict = history.verdict(&[FinalLog { start, ..holding(LEFT, &[]) }]);
        assert_eq!(verdict.err(), (!is_excused).then_some(Anomaly::Lost(tag)));
    }
}

#[test]
fn reader_of_everything_may_see_an_open_message_and_must_not_miss_it() {
    for is_shown in [true, false] {
        let mut history = TransactionHistory::default();
        let number = history.begin();
        let (tag, body) = history.write(number, LEFT, None);
        let messages = vec![(0, body)];
        history.uncommitted_page(LEFT, 0..1, &messages[..is_shown.into()]).unwrap();
        history.committed(number).unwrap();
        let verdict = history.verdict(&[FinalLog { messages, ..holding(LEFT, &[]) }]);
        assert_eq!(verdict.err(), (!is_shown).then_some(Anomaly::Skipped(tag)));
    }
}
