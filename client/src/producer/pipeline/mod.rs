//! What a producer decides for one partition: which batch to send, under which stamp, and what each answer means.
//! No I/O and no clock.
//!
//! Batches follow each other without waiting for as long as all succeed. After an error the pipeline lets the
//! unanswered ones come back, and then sends the oldest alone, as a *probe*. Only the answer to a probe is a verdict:
//! any other batch may have been refused just because the one before it was missing.
//!
//! | answer to a probe | what follows |
//! |---|---|
//! | stored | the others are sent again, in order |
//! | try again | another probe |
//! | the sequence is not the expected one | the partition forgot us: batches in doubt fail, the others get new stamps |
//! | the topic has grown | the owner would have known the batch, so it is not stored whatever happened before; as below |
//! | a subscription has no room | its halves are tried in turn. Once a single message is refused, the rest of the batch fails |
//! | refused for good, or out of time | the batch fails, and the others get new stamps unless that could double them |
//!
//! Invariants: a batch that may be stored under one stamp is never sent under another, or without one; a batch fails
//! with another code than `outcome_unknown` only if it is not stored and never will be; batches that succeed are
//! stored in the order in which they were pushed.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use tidelog_proto::batch::ProducerStamp;
use tidelog_proto::{Error, ErrorCode, ProducerId, Published, Result, Sequence, limits};

/// Names one sending of one batch.
pub(super) type Tag = u64;

struct Slot<T> {
    batch: T,
    messages: u32,
    stamp: Option<ProducerStamp>,
    /// The sending whose answer is awaited.
    sent: Option<Tag>,
    /// Whether an earlier sending may have been stored, or may yet be.
    in_doubt: bool,
    /// Whether it was pushed as one batch with the slot before it.
    is_later_part: bool,
    last_error: Option<Error>,
    outcome: Option<Result<Published>>,
}

impl<T> Slot<T> {
    fn new(batch: T, messages: u32, stamp: Option<ProducerStamp>, is_later_part: bool) -> Self {
        Self { batch, messages, stamp, sent: None, in_doubt: false, is_later_part, last_error: None, outcome: None }
    }

    fn is_open(&self) -> bool {
        self.outcome.is_none()
    }

    fn fail(&mut self, cause: &Error) {
        self.outcome = Some(Err(if self.in_doubt {
            Error::outcome_unknown(format!("the message may or may not be stored: {cause}"))
        } else {
            cause.clone()
        }));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Probing,
    Flowing,
    /// A batch was not stored, and others are still unanswered.
    Draining,
}

/// The oldest batches of one partition, each represented by a `T`.
pub(super) struct Pipeline<T> {
    /// In order. A batch leaves only from the front, so that the partition still remembers all that may be resent.
    slots: VecDeque<Slot<T>>,
    mode: Mode,
    next_stamp: Option<ProducerStamp>,
}

impl<T> Pipeline<T> {
    /// Without a `producer` id nothing is stamped, and a batch in doubt fails at once.
    pub(super) fn new(producer: Option<ProducerId>) -> Self {
        let next_stamp = producer.map(|id| ProducerStamp { id, epoch: 0, sequence: Sequence(0) });
        Self { slots: VecDeque::new(), mode: Mode::Probing, next_stamp }
    }

    /// Whether a batch that is pushed would be sent without waiting for an answer.
    pub(super) fn has_room(&self) -> bool {
        self.slots.is_empty() || (self.mode == Mode::Flowing && self.slots.len() < limits::BATCHES_IN_FLIGHT)
    }

    /// Adds a batch of so many `messages`, which `seal` makes for its first stamp.
    pub(super) fn push(&mut self, messages: u32, seal: impl FnOnce(Option<ProducerStamp>) -> T) {
        assert!(self.has_room(), "a batch is pushed only when there is room");
        let stamp = take_stamp(&mut self.next_stamp, messages);
        self.slots.push_back(Slot::new(seal(stamp), messages, stamp, false));
    }

    /// The next batch to send, under `tag`, and the stamp that it must carry.
    pub(super) fn poll_send(&mut self, tag: Tag) -> Option<(&mut T, Option<ProducerStamp>)> {
        let window = match self.mode {
            Mode::Probing => 1,
            Mode::Flowing => limits::BATCHES_IN_FLIGHT,
            Mode::Draining => 0,
        };
        let mut window = self.slots.iter_mut().skip_while(|slot| !slot.is_open()).take(window);
        let slot = window.find(|slot| slot.is_open() && slot.sent.is_none())?;
        slot.sent = Some(tag);
        Some((&mut slot.batch, slot.stamp))
    }

    /// The next batch that is done with.
    pub(super) fn poll_outcome(&mut self) -> Option<(T, Result<Published>)> {
        let outcome = self.slots.front_mut()?.outcome.take()?;
        Some((self.slots.pop_front()?.batch, outcome))
    }

    /// The oldest batch that is not done with.
    pub(super) fn oldest(&self) -> Option<&T> {
        self.slots.iter().find(|slot| slot.is_open()).map(|slot| &slot.batch)
    }

    /// The sendings whose answers are awaited.
    pub(super) fn unanswered(&self) -> impl Iterator<Item = Tag> {
        self.slots.iter().filter_map(|slot| slot.sent)
    }

    /// Takes the answer to a sending. If a batch is to be divided, `split` does that, with so many messages in the first part.
    pub(super) fn handle_answer(&mut self, tag: Tag, answer: Result<Published>, split: impl FnOnce(T, u32) -> [T; 2]) {
        let Some(index) = self.slots.iter().position(|slot| slot.sent == Some(tag)) else { return };
        let (slot, was_probe) = (&mut self.slots[index], self.mode == Mode::Probing);
        slot.sent = None;
        match answer {
            Ok(published) => {
                slot.outcome = Some(Ok(published));
                if was_probe {
                    self.mode = Mode::Flowing;
                }
            }
            Err(error) => {
                slot.in_doubt |= error.code == ErrorCode::OutcomeUnknown;
                slot.last_error = Some(error.clone());
                self.mode = Mode::Draining;
                if was_probe && error.code == ErrorCode::SubscriptionFull && !slot.in_doubt {
                    self.handle_lack_of_room(index, &error, split);
                } else if was_probe && !error.code.is_transient() {
                    self.handle_refusal(index, &error);
                }
            }
        }
        if self.mode == Mode::Draining && self.unanswered().next().is_none() {
            self.mode = Mode::Probing;
            if self.next_stamp.is_none() {
                self.fail_what_cannot_be_resent();
            }
        }
    }

    /// Stops waiting for the answer to a sending.
    pub(super) fn give_up(&mut self, tag: Tag, why: &str) {
        self.handle_answer(tag, Err(Error::outcome_unknown(why)), |_, _| unreachable!("a batch in doubt stays whole"));
    }

    /// Fails the oldest batch, which is out of time. No answer may be awaited.
    pub(super) fn handle_timeout(&mut self, why: &str) {
        assert!(self.unanswered().next().is_none(), "sendings are given up on before their batch");
        let Some(index) = self.slots.iter().position(Slot::is_open) else { return };
        let cause = match &self.slots[index].last_error {
            _ if self.slots[index].in_doubt => why.to_owned(),
            Some(error) => format!("the message was not stored: {why} ({error})"),
            None => format!("the message was not stored: {why}"),
        };
        self.fail_oldest(index, &Error::unavailable(cause));
    }

    fn handle_refusal(&mut self, index: usize, error: &Error) {
        let lost_our_place = matches!(error.code, ErrorCode::UnknownProducer | ErrorCode::OutOfOrderSequence);
        // A first stamp is always welcome. If it was refused, new ones would be too.
        if lost_our_place && self.slots[index].stamp.is_some_and(|stamp| stamp.sequence != Sequence(0)) {
            self.start_over(error);
        } else {
            self.slots[index].in_doubt &= !(error.code == ErrorCode::TopicGrew && self.next_stamp.is_some());
            self.fail_oldest(index, error);
        }
    }

    /// The sender has not chosen how its messages are batched, so those that fit must not fail with the others.
    fn handle_lack_of_room(&mut self, index: usize, error: &Error, split: impl FnOnce(T, u32) -> [T; 2]) {
        // Its sequences stay missing for good, so the partition accepts nothing that follows them.
        self.slots.iter_mut().for_each(|slot| slot.in_doubt = false);
        if self.slots[index].messages == 1 {
            self.slots[index].fail(error);
            self.slots
                .range_mut(index + 1..)
                .take_while(|slot| slot.is_later_part)
                .filter(|slot| slot.is_open())
                .for_each(|slot| slot.fail(error));
        } else if let Some(Slot { batch, messages, is_later_part, .. }) = self.slots.remove(index) {
            let [first, second] = split(batch, messages / 2);
            self.slots.insert(index, Slot::new(first, messages / 2, None, is_later_part));
            self.slots.insert(index + 1, Slot::new(second, messages - messages / 2, None, true));
        }
        self.start_over(error);
    }

    fn fail_oldest(&mut self, index: usize, cause: &Error) {
        self.slots[index].fail(cause);
        if self.next_stamp.is_some() && !self.slots[index].in_doubt {
            // Its sequences stay missing for good, so the partition accepts nothing that follows them.
            self.slots.iter_mut().for_each(|slot| slot.in_doubt = false);
        }
        self.start_over(cause);
    }

    /// Goes on from sequence 0 under a higher epoch, which also shuts out whatever is still on its way.
    fn start_over(&mut self, cause: &Error) {
        self.mode = Mode::Probing;
        self.next_stamp = self.next_stamp.map(successor);
        for slot in self.slots.iter_mut().filter(|slot| slot.is_open()) {
            if slot.in_doubt {
                slot.fail(cause);
            } else {
                slot.stamp = take_stamp(&mut self.next_stamp, slot.messages);
            }
        }
    }

    /// Without stamps, resending a batch in doubt could double it, and resending one that was overtaken reorders.
    fn fail_what_cannot_be_resent(&mut self) {
        let last_stored = self.slots.iter().rposition(|slot| slot.in_doubt || matches!(slot.outcome, Some(Ok(_))));
        for slot in self.slots.iter_mut().take(last_stored.map_or(0, |index| index + 1)).filter(|slot| slot.is_open()) {
            let cause = slot.last_error.take().expect("a batch that was sent and is still open has had an error");
            slot.fail(&cause);
        }
    }
}

fn take_stamp(next: &mut Option<ProducerStamp>, messages: u32) -> Option<ProducerStamp> {
    let stamp = (*next)?;
    next.replace(ProducerStamp { sequence: stamp.sequence.after(messages), ..stamp })
}

/// The id next to a random one is as unlikely to be taken as another random one.
fn successor(ProducerStamp { id, epoch, .. }: ProducerStamp) -> ProducerStamp {
    let (id, epoch) =
        if epoch < i16::MAX as u16 { (id, epoch + 1) } else { (ProducerId((id.0 + 1) & i64::MAX as u64), 0) };
    ProducerStamp { id, epoch, sequence: Sequence(0) }
}
