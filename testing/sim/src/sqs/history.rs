//! What SQS's clients have seen, held to what a queue promises.
//!
//! A message's body is its number. It keeps its id as a dead letter, and gets a new one when it is moved back.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

pub(super) const GROUPS: u64 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Side {
    Work,
    DeadLetters,
}

/// Orders what the clients do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Moment(u64);

#[derive(Clone, Debug)]
pub(super) struct Received {
    pub(super) number: u64,
    pub(super) id: String,
    /// It ends in a hyphen and a token. What is before those tells one stored copy from another.
    pub(super) handle: String,
    /// In a FIFO queue.
    pub(super) sequence: Option<u64>,
}

#[derive(Default)]
pub(super) struct History {
    moments: u64,
    /// By number, the sequence number that its sender was told, in a FIFO queue.
    confirmed: BTreeMap<u64, Option<u64>>,
    /// By number, the id that it had before any move.
    first_ids: BTreeMap<u64, String>,
    /// By id.
    numbers: BTreeMap<String, u64>,
    copies: BTreeMap<(Side, String), String>,
    /// By id, when its deletion was confirmed.
    deleted: BTreeMap<String, Moment>,
    /// The numbers that a receiver has asked to delete, which may or may not have counted.
    done: BTreeSet<u64>,
    /// By group, when an answer began with which sequence number.
    heads: BTreeMap<(Side, u64), Vec<(Moment, u64)>>,
    has_moves: bool,
}

impl History {
    pub(super) fn now(&mut self) -> Moment {
        self.moments += 1;
        Moment(self.moments)
    }

    /// A sender waits for this before it sends a later message of the group, unless both are in one batch.
    pub(super) fn handle_confirmation(&mut self, number: u64, id: &str, sequence: Option<u64>) -> Result<()> {
        self.identify(number, id, true)?;
        let told = *self.confirmed.entry(number).or_insert(sequence);
        ensure!(told == sequence, "message {number} has the sequence numbers {told:?} and {sequence:?}");
        let earlier = number.checked_sub(GROUPS).and_then(|it| *self.confirmed.get(&it)?);
        ensure!(earlier.is_none() || earlier < sequence, "message {number} is stored before the one that it follows");
        Ok(())
    }

    fn identify(&mut self, number: u64, id: &str, is_first_life: bool) -> Result<()> {
        let owner = *self.numbers.entry(id.to_owned()).or_insert(number);
        ensure!(owner == number, "the messages {owner} and {number} share the id {id}");
        if is_first_life {
            let first = self.first_ids.entry(number).or_insert_with(|| id.to_owned());
            ensure!(first == id, "message {number} has the ids {first} and {id}, and has not been moved");
        }
        Ok(())
    }

    /// The answer to a receive that was `asked_at` some moment.
    pub(super) fn handle_answer(&mut self, side: Side, asked_at: Moment, answer: &[Received]) -> Result<()> {
        let (now, mut last_of_group) = (self.now(), BTreeMap::new());
        for Received { number, id, handle, sequence } in answer {
            self.identify(*number, id, !self.has_moves)?;
            let copy = handle.rsplit_once('-').map_or(handle.as_str(), |(copy, _)| copy);
            let known = self.copies.entry((side, id.clone())).or_insert_with(|| copy.to_owned());
            ensure!(known == copy, "message {number} is twice in {side:?}: as {known} and {copy}");
            // A deletion also succeeds if it is too late to keep the message from becoming a dead letter.
            let is_deleted = side == Side::Work && self.deleted.get(id).is_some_and(|at| *at < asked_at);
            ensure!(!is_deleted, "message {number} came after its deletion was confirmed");

            let Some(sequence) = *sequence else { continue };
            let heads = self.heads.entry((side, number % GROUPS)).or_default();
            let is_passed = match last_of_group.insert(number % GROUPS, sequence) {
                Some(before) => before >= sequence,
                None => {
                    heads.push((now, sequence));
                    heads.iter().any(|(at, head)| *at < asked_at && *head > sequence)
                }
            };
            ensure!(!is_passed, "message {number} came in {side:?} after a later one of its group");
        }
        Ok(())
    }

    pub(super) fn handle_deleting(&mut self, message: &Received) {
        self.done.insert(message.number);
    }

    pub(super) fn handle_deleted(&mut self, message: &Received) {
        let now = self.now();
        self.deleted.entry(message.id.clone()).or_insert(now);
    }

    pub(super) fn handle_starting_move(&mut self) {
        self.has_moves = true;
    }

    /// Both queues are empty, and the first has counted so many deletions. So each stored message has had exactly one.
    pub(super) fn check_end(&self, deletions: u64) -> Result<()> {
        let lost = self.numbers.values().find(|number| !self.done.contains(number));
        ensure!(lost.is_none(), "message {lost:?} is gone, and nobody has deleted it");
        let stored = self.done.len() as u64;
        ensure!(deletions == stored, "{stored} messages have ended in {deletions} deletions");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In its first life in a FIFO queue.
    fn message(number: u64) -> Received {
        Received { number, id: format!("id-{number}"), handle: format!("q-0-{number}-token"), sequence: Some(number) }
    }

    fn receive(history: &mut History, side: Side, answer: &[Received]) -> Result<()> {
        let asked_at = history.now();
        history.handle_answer(side, asked_at, answer)
    }

    #[test]
    fn a_message_must_not_come_to_a_receive_that_began_after_its_deletion() {
        let mut history = History::default();
        let under_way = history.now();
        history.handle_deleted(&message(0));
        history.handle_answer(Side::Work, under_way, &[message(0)]).unwrap();
        assert!(receive(&mut history, Side::Work, &[message(0)]).is_err());
    }

    #[test]
    fn a_group_may_come_again_and_never_out_of_order() {
        let (mut history, [first, second]) = (History::default(), [0, GROUPS].map(message));
        receive(&mut history, Side::Work, &[first.clone(), second.clone()]).unwrap();
        receive(&mut history, Side::Work, &[first.clone(), message(1)]).unwrap();
        receive(&mut history, Side::Work, std::slice::from_ref(&second)).unwrap();
        assert!(receive(&mut history, Side::Work, std::slice::from_ref(&first)).is_err());
        assert!(receive(&mut History::default(), Side::Work, &[second, first]).is_err());
    }

    #[test]
    fn a_repeated_send_gets_its_first_answer_and_a_group_is_stored_in_order() {
        let confirm_after_first = |number, id, sequence| {
            let mut history = History::default();
            history.handle_confirmation(0, "a", Some(5))?;
            history.handle_confirmation(number, id, Some(sequence))
        };
        let seconds = [(0, "a", 5), (GROUPS, "b", 6), (0, "b", 5), (0, "a", 6), (1, "a", 6), (GROUPS, "b", 4)];
        let verdicts = seconds.map(|(number, id, sequence)| confirm_after_first(number, id, sequence).is_ok());
        assert_eq!(verdicts, [true, true, false, false, false, false]);
    }

    #[test]
    fn a_dead_letter_is_stored_once_and_keeps_its_id_until_it_is_moved() {
        let (mut history, renamed) = (History::default(), [Received { id: "new".into(), ..message(0) }]);
        receive(&mut history, Side::Work, &[message(0)]).unwrap();
        receive(&mut history, Side::DeadLetters, &[message(0)]).unwrap();
        let copy = Received { handle: "q-0-1-token".into(), ..message(0) };
        assert!(receive(&mut history, Side::DeadLetters, &[copy]).is_err());
        assert!(receive(&mut history, Side::DeadLetters, &renamed).is_err());
        history.handle_starting_move();
        receive(&mut history, Side::Work, &renamed).unwrap();
    }

    #[test]
    fn each_message_ends_in_exactly_one_deletion() {
        let mut history = History::default();
        history.handle_confirmation(0, "id-0", None).unwrap();
        assert!(history.check_end(0).is_err());
        history.handle_deleting(&message(0));
        assert_eq!([0, 1, 2].map(|deletions| history.check_end(deletions).is_ok()), [false, true, false]);
    }
}
