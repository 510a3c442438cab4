use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tidelog_proto::Offset;

use super::*;

fn stored(offset: u64) -> Result<Published> {
    Ok(Published { first_offset: Offset(offset), ..Published::default() })
}

fn refused(code: ErrorCode) -> Result<Published> {
    Err(Error::new(code, "why"))
}

/// A pipeline of batches named by letters, with two messages each.
struct Script {
    pipeline: Pipeline<char>,
    tags: BTreeMap<char, Tag>,
    next_tag: Tag,
}

impl Script {
    /// Has stored one batch, and sent `batches` after it.
    fn flowing(producer: Option<ProducerId>, batches: &str) -> Self {
        let mut script = Self { pipeline: Pipeline::new(producer), tags: BTreeMap::new(), next_tag: 0 };
        script.pipeline.push(2, |_| '_');
        script.sends();
        script.answer('_', stored(0));
        assert_eq!(script.outcomes(), "_=0");
        batches.chars().for_each(|name| script.pipeline.push(2, |_| name));
        script.sends();
        script
    }

    fn idempotent(batches: &str) -> Self {
        Self::flowing(Some(ProducerId(7)), batches)
    }

    /// What is sent, as `name@epoch.sequence`.
    fn sends(&mut self) -> String {
        let mut sent = Vec::new();
        while let Some((&mut name, stamp)) = self.pipeline.poll_send(self.next_tag) {
            self.tags.insert(name, self.next_tag);
            self.next_tag += 1;
            sent.push(stamp.map_or(name.to_string(), |stamp| format!("{name}@{}.{}", stamp.epoch, stamp.sequence.0)));
        }
        sent.join(" ")
    }

    fn answer(&mut self, name: char, answer: Result<Published>) {
        self.pipeline.handle_answer(self.tags[&name], answer, |name, _| [name, name.to_ascii_uppercase()]);
    }

    fn refuse(&mut self, names: &str, code: ErrorCode) {
        names.chars().for_each(|name| self.answer(name, refused(code)));
    }

    fn outcomes(&mut self) -> String {
        let outcomes = std::iter::from_fn(|| self.pipeline.poll_outcome()).map(|(name, outcome)| match outcome {
            Ok(published) => format!("{name}={}", published.first_offset),
            Err(error) => format!("{name}={}", error.code.name()),
        });
        outcomes.collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn the_first_batch_goes_alone_so_that_none_arrives_before_it() {
    let mut pipeline = Pipeline::new(Some(ProducerId(7)));
    pipeline.push(1, |_| ());
    assert!(pipeline.poll_send(0).is_some() && !pipeline.has_room());
}

#[test]
fn no_more_batches_are_open_than_a_partition_remembers() {
    let mut script = Script::idempotent("abcde");
    "bcde".chars().for_each(|name| script.answer(name, stored(9)));
    assert_eq!(script.outcomes(), "");
    assert!(!script.pipeline.has_room());
}

#[test]
fn batches_with_lost_answers_are_resent_in_order_under_their_first_stamps() {
    let mut script = Script::idempotent("abc");
    script.refuse("ab", ErrorCode::OutcomeUnknown);
    assert_eq!(script.sends(), "");
    script.refuse("c", ErrorCode::OutOfOrderSequence);
    assert_eq!(script.sends(), "a@0.2");
    script.answer('a', stored(2));
    assert_eq!(script.sends(), "b@0.4 c@0.6");
}

#[test]
fn a_forgotten_producer_starts_over_without_the_batches_in_doubt() {
    let mut script = Script::idempotent("abc");
    script.refuse("ac", ErrorCode::UnknownProducer);
    script.refuse("b", ErrorCode::OutcomeUnknown);
    assert_eq!(script.sends(), "a@0.2");
    script.refuse("a", ErrorCode::UnknownProducer);
    assert_eq!(script.sends(), "a@1.0");
    script.answer('a', stored(2));
    assert_eq!(script.outcomes(), "a=2 b=outcome_unknown");
    assert_eq!(script.sends(), "c@1.2");
}

#[test]
fn batches_behind_a_refused_one_are_restamped_even_if_their_answers_were_lost() {
    let mut script = Script::idempotent("ab");
    script.refuse("a", ErrorCode::InvalidArgument);
    script.refuse("b", ErrorCode::OutcomeUnknown);
    script.sends();
    script.refuse("a", ErrorCode::InvalidArgument);
    assert_eq!(script.outcomes(), "a=invalid_argument");
    assert_eq!(script.sends(), "b@1.0");
}

#[test]
fn a_batch_without_room_is_halved_and_only_what_does_not_fit_fails() {
    for (first_half, outcomes, next) in [
        (stored(2), "a=2", "A@1.1 b@1.2"),
        (refused(ErrorCode::SubscriptionFull), "a=subscription_full A=subscription_full", "b@2.0"),
    ] {
        let mut script = Script::idempotent("ab");
        script.refuse("a", ErrorCode::SubscriptionFull);
        script.refuse("b", ErrorCode::OutcomeUnknown);
        assert_eq!(script.sends(), "a@0.2");
        script.refuse("a", ErrorCode::SubscriptionFull);
        assert_eq!((script.outcomes().as_str(), script.sends().as_str()), ("", "a@1.0"));
        script.answer('a', first_half);
        assert_eq!((script.outcomes().as_str(), script.sends().as_str()), (outcomes, next));
    }
}

#[test]
fn halves_are_not_sent_further_ahead_than_a_partition_remembers() {
    let mut script = Script::idempotent("abcde");
    script.refuse("abcde", ErrorCode::SubscriptionFull);
    script.sends();
    script.refuse("a", ErrorCode::SubscriptionFull);
    script.pipeline.mode = Mode::Flowing;
    assert_eq!(script.sends(), "a@1.0 A@1.1 b@1.2 c@1.4 d@1.6");
    "Abcd".chars().for_each(|name| script.answer(name, stored(9)));
    assert_eq!(script.sends(), "");
}

#[test]
fn a_timeout_says_whether_the_batch_may_be_stored() {
    for (code, expected) in
        [(ErrorCode::NotOwner, "a=unavailable"), (ErrorCode::OutcomeUnknown, "a=outcome_unknown b=outcome_unknown")]
    {
        let mut script = Script::idempotent("ab");
        script.refuse("ab", code);
        script.sends();
        script.refuse("a", ErrorCode::Unavailable);
        script.pipeline.handle_timeout("too late");
        assert_eq!(script.outcomes(), expected);
    }
}

#[test]
fn without_stamps_only_batches_behind_all_that_may_be_stored_are_resent() {
    let mut script = Script::flowing(None, "abcd");
    script.refuse("ad", ErrorCode::Unavailable);
    script.answer('b', stored(2));
    script.refuse("c", ErrorCode::OutcomeUnknown);
    assert_eq!(script.outcomes(), "a=unavailable b=2 c=outcome_unknown");
    assert_eq!(script.sends(), "d");
}

#[test]
fn a_producer_that_runs_out_of_epochs_takes_another_id() {
    let last = ProducerStamp { id: ProducerId(i64::MAX as u64), epoch: i16::MAX as u16, sequence: Sequence(9) };
    assert_eq!(successor(last), ProducerStamp { id: ProducerId(0), epoch: 0, sequence: Sequence(0) });
}

/// A partition as a producer meets it. Each batch has one message, and is named by a number.
#[derive(Default)]
struct ModelPartition {
    log: Vec<u32>,
    /// The last stamps that were stored, with their offsets.
    remembered: VecDeque<(ProducerStamp, u64)>,
}

impl ModelPartition {
    fn publish(&mut self, batch: u32, stamp: Option<ProducerStamp>) -> Result<Published> {
        if batch % 11 == 10 {
            return refused(ErrorCode::InvalidArgument);
        }
        let offset = self.log.len() as u64;
        if let Some(stamp) = stamp {
            if let Some((_, first)) = self.remembered.iter().find(|(known, _)| *known == stamp) {
                return stored(*first);
            }
            match self.remembered.back() {
                None if stamp.sequence.0 != 0 => return refused(ErrorCode::UnknownProducer),
                Some((last, _)) if stamp.epoch < last.epoch => return refused(ErrorCode::Conflict),
                Some((last, _))
                    if stamp.sequence.0 != if stamp.epoch == last.epoch { last.sequence.0 + 1 } else { 0 } =>
                {
                    return refused(ErrorCode::OutOfOrderSequence);
                }
                _ => self.remembered.push_back((stamp, offset)),
            }
            if self.remembered.len() > limits::BATCHES_IN_FLIGHT {
                self.remembered.pop_front();
            }
        }
        self.log.push(batch);
        stored(offset)
    }
}

/// A pipeline, a partition, and the network between them.
struct World {
    pipeline: Pipeline<u32>,
    partition: ModelPartition,
    requests: Vec<(Tag, u32, Option<ProducerStamp>)>,
    answers: Vec<(Tag, Result<Published>)>,
    outcomes: Vec<Result<Published>>,
    pushed: u32,
    next_tag: Tag,
}

impl World {
    fn step(&mut self, action: u8, choice: usize) {
        // Stamps put right what arrives out of order. Without them a producer relies on the order of its stream.
        let idempotent = self.pipeline.next_stamp.is_some();
        let request = (!self.requests.is_empty()).then(|| if idempotent { choice % self.requests.len() } else { 0 });
        match (action, request) {
            (0..=4, _) if self.pipeline.has_room() => {
                self.pipeline.push(1, |_| self.pushed);
                self.pushed += 1;
            }
            (5..=10, Some(index)) => {
                let (tag, batch, stamp) = self.requests.remove(index);
                self.answers.push((tag, self.partition.publish(batch, stamp)));
            }
            (11..=16, _) if !self.answers.is_empty() => {
                let (tag, answer) = self.answers.remove(choice % self.answers.len());
                self.pipeline.handle_answer(tag, answer, |_, _| unreachable!("it has room for all"));
            }
            (17, Some(index)) => self.answers.push((self.requests.remove(index).0, refused(ErrorCode::NotOwner))),
            (18, Some(index)) => {
                self.give_up();
                self.requests.remove(index);
            }
            (19, _) => self.give_up(),
            (20, _) if choice.is_multiple_of(3) => {
                self.give_up();
                self.pipeline.handle_timeout("too late");
            }
            (21, _) if self.no_first_stamp_can_arrive() => self.partition.remembered.clear(),
            _ => {}
        }
        self.outcomes.extend(std::iter::from_fn(|| self.pipeline.poll_outcome()).map(|(_, outcome)| outcome));
        while let Some((batch, stamp)) = self.pipeline.poll_send(self.next_tag) {
            self.requests.push((self.next_tag, *batch, stamp));
            self.next_tag += 1;
        }
    }

    /// Requests that are given up on stay on their way, and may arrive much later.
    fn give_up(&mut self) {
        for tag in self.pipeline.unanswered().collect::<Vec<_>>() {
            self.pipeline.give_up(tag, "why");
        }
    }

    /// A partition remembers a producer for longer than a first batch is resent: it could not tell it from a new one.
    fn no_first_stamp_can_arrive(&self) -> bool {
        let open = self.pipeline.slots.iter().map(|slot| slot.stamp);
        self.requests.iter().map(|request| request.2).chain(open).flatten().all(|stamp| stamp.sequence.0 != 0)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn whatever_is_lost_each_batch_is_stored_at_most_once_and_its_outcome_is_true(
        idempotent: bool,
        steps in prop::collection::vec((0..22u8, 0..60usize), 0..300),
    ) {
        let mut world = World {
            pipeline: Pipeline::new(idempotent.then_some(ProducerId(7))),
            partition: ModelPartition::default(),
            requests: Vec::new(),
            answers: Vec::new(),
            outcomes: Vec::new(),
            pushed: 0,
            next_tag: 0,
        };
        steps.into_iter().for_each(|(action, choice)| world.step(action, choice));
        for _ in 0..world.requests.len() + world.answers.len() + 40 {
            world.step(5, 0);
            world.step(11, 0);
        }

        let log = &world.partition.log;
        prop_assert_eq!(world.outcomes.len(), world.pushed as usize, "the pipeline is stuck");
        prop_assert!(log.is_sorted_by(|earlier, later| earlier < later), "doubled or reordered: {:?}", log);
        for (batch, outcome) in (0..).zip(&world.outcomes) {
            match outcome {
                Ok(published) => prop_assert_eq!(log.get(published.first_offset.0 as usize), Some(&batch)),
                Err(error) => prop_assert!(error.code == ErrorCode::OutcomeUnknown || !log.contains(&batch)),
            }
        }
    }
}
