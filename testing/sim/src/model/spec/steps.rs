//! What a transaction's steps do, and what waits in a partition until it has ended.

use std::collections::BTreeSet;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use tidelog_proto::access::Right;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Receipt};

use super::transactions::Ending;
use super::{Answer, Entry, Log, Model, Stage, Topic, accepted, refuse_if, same};

/// The name of a transaction that is one request. No other can have it.
const ONE_REQUEST: &str = "";

/// A message beyond the end that readers see.
#[derive(Clone)]
pub(super) struct Waiting {
    pub(super) entry: Rc<Entry>,
    /// The name of its transaction, while that is open.
    pub(super) part_of: Option<String>,
}

/// An offset that has no message for any reader.
#[derive(Clone, Copy)]
pub(super) struct Hidden {
    /// As an explanation has it.
    pub(super) state: &'static str,
    pub(super) size_bytes: usize,
}

type Parts = BTreeSet<(String, u32, String)>;

impl Model {
    pub(crate) fn step(&mut self, request: &v1::StepRequest, answer: &Answer<v1::StepResponse>) -> Result<()> {
        let transaction = request.transaction.as_ref().ok_or_else(|| Error::invalid(""))?;
        self.require_transactional_id(&transaction.name)?;
        let (name, actions) = (&transaction.name, request.actions.clone().unwrap_or_default());
        let parts = self.vet_actions(&actions)?;
        self.producer(transaction, answer)?.check_current(transaction)?;
        self.name_parts(name, parts, &actions);
        let (before, published) = (self.clone(), answer.clone().map(|it| it.published));
        match self.act(name, &actions, &published)? {
            Some(refusal) if refusal.message.contains("has been aborted") => self.conclude(name, Ending::Aborted),
            Some(_) => *self = before,
            None => {}
        }
        Ok(())
    }

    pub(crate) fn transact(
        &mut self,
        request: &v1::TransactRequest,
        answer: &Answer<v1::TransactResponse>,
    ) -> Result<()> {
        let actions = request.actions.clone().unwrap_or_default();
        let parts = self.vet_actions(&actions)?;
        self.name_parts(ONE_REQUEST, parts, &actions);
        let before = self.clone();
        if self.act(ONE_REQUEST, &actions, &answer.clone().map(|it| it.published))?.is_some() {
            *self = before;
        }
        self.conclude(ONE_REQUEST, if answer.is_ok() { Ending::Committed } else { Ending::Aborted });
        Ok(())
    }

    /// What can be wrong with a step in whichever transaction. Returns the parts that it names.
    pub(super) fn vet_actions(&self, v1::Actions { publish, ack, commit }: &v1::Actions) -> Result<Parts> {
        refuse_if(publish.is_empty() && ack.is_empty() && commit.is_empty(), ErrorCode::InvalidArgument)?;
        publish.iter().try_for_each(|it| self.require(Right::Produce, &it.topic))?;
        let mut parts = Parts::new();
        for v1::Acknowledgement { topic, subscription, receipts } in ack {
            self.require_for_queue(Right::Consume, topic, subscription)?;
            let at_most_once = self.queue(topic, subscription)?.settings.at_most_once;
            refuse_if(at_most_once || receipts.is_empty(), ErrorCode::InvalidArgument)?;
            for receipt in receipts {
                let partition = receipt.parse::<Receipt>()?.partition;
                refuse_if(self.topic(topic)?.log(partition).is_err(), ErrorCode::StaleReceipt)?;
                parts.insert((topic.clone(), partition, subscription.clone()));
            }
        }
        for v1::OffsetCommit { group, offsets, .. } in commit {
            self.require_for_group(Right::Consume, group)?;
            for v1::PartitionOffset { topic, partition, offset } in offsets {
                self.require(Right::Consume, topic)?;
                refuse_if(*offset > self.topic(topic)?.log(*partition)?.next_offset(), ErrorCode::OffsetOutOfRange)?;
            }
        }
        for publication in publish {
            for route in self.vet_messages(&as_request(publication))?.1 {
                parts.insert((publication.topic.clone(), route.context("each has a route")?, String::new()));
            }
        }
        Ok(parts)
    }

    fn name_parts(&mut self, name: &str, parts: Parts, actions: &v1::Actions) {
        let open = self.open(name);
        open.parts.extend(parts);
        open.commits_offsets |= !actions.commit.is_empty();
    }

    /// Does the actions up to the first that must be refused, and returns that refusal.
    fn act(
        &mut self,
        name: &str,
        actions: &v1::Actions,
        answer: &Answer<Vec<v1::PublishResponse>>,
    ) -> Result<Option<Error>> {
        let Err(failure) = self.do_actions(name, actions, answer) else { return accepted(answer).map(|_| None) };
        let due = failure.downcast::<Error>()?;
        same("the refusal", answer.as_ref().err().map(|error| error.code), Some(due.code))?;
        Ok(answer.clone().err())
    }

    fn do_actions(
        &mut self,
        name: &str,
        actions: &v1::Actions,
        answer: &Answer<Vec<v1::PublishResponse>>,
    ) -> Result<()> {
        for v1::Acknowledgement { topic, subscription, receipts } in &actions.ack {
            let queue = self.queue_mut(topic, subscription)?;
            for wanted in receipts {
                let holder = queue.jobs.values_mut().find(|job| match &job.stage {
                    Stage::InFlight { receipt, .. } => receipt == wanted,
                    Stage::Acked { receipt, by } => receipt == wanted && by == name,
                    _ => false,
                });
                let job = holder.ok_or_else(|| Error::new(ErrorCode::StaleReceipt, ""))?;
                job.stage = Stage::Acked { receipt: wanted.clone(), by: name.to_owned() };
            }
        }
        for v1::OffsetCommit { group, member_id, offsets } in &actions.commit {
            // No group has a member between two steps of a sequence.
            refuse_if(*member_id != 0, ErrorCode::MemberLost)?;
            self.group_or_new(group);
            let offsets = offsets.iter().map(|it| ((it.topic.clone(), it.partition), it.offset));
            self.open(name).offsets.entry(group.clone()).or_default().extend(offsets);
        }
        for (number, publication) in actions.publish.iter().enumerate() {
            let answer = answer.clone().map(|all| all.get(number).cloned().unwrap_or_default());
            ensure!(answer.iter().flat_map(|it| &it.results).all(|it| it.error.is_none()), "a part has been stored");
            self.publisher = Some(name.to_owned());
            let published = self.publish(&as_request(publication), &answer);
            self.publisher = None;
            published?;
        }
        Ok(())
    }

    /// Fails unless a partition names its oldest open transaction, and counts what waits for that.
    pub(super) fn check_holdup(&self, log: &Log, seen: Option<&v1::Holdup>) -> Result<()> {
        let due = log.waiting.values().next().map(|first| v1::Holdup {
            transaction: first.part_of.iter().map(|name| self.transactions[name].id.clone()).collect(),
            age: Some(tidelog_proto::duration_to_wire(self.now.since(first.entry.stored_at))),
            waiting: log.waiting.len() as u64,
        });
        same("what holds it up", seen, due.as_ref())
    }
}

impl Topic {
    /// Ends a transaction in one partition. Its marker takes an offset.
    pub(super) fn mark(&mut self, partition: u32, name: &str, is_commit: bool) {
        let log = &mut self.logs[partition as usize];
        let own = Vec::from_iter(log.waiting.extract_if(.., |_, it| it.part_of.as_deref() == Some(name)));
        for (offset, Waiting { entry, .. }) in own {
            if is_commit {
                log.waiting.insert(offset, Waiting { entry, part_of: None });
            } else {
                log.hidden.insert(offset, Hidden { state: "aborted", size_bytes: entry.message.size_bytes() });
                self.ids.retain(|_, (place, _)| *place != (partition, offset));
            }
        }
        let offset = log.take_offset();
        log.hidden.insert(offset, Hidden { state: "marker", size_bytes: 0 });
        self.release(partition);
    }

    /// Gives readers and subscriptions all that lies before a partition's first open transaction.
    pub(super) fn release(&mut self, partition: u32) {
        let log = &mut self.logs[partition as usize];
        let first_open = log.waiting.iter().find(|(_, it)| it.part_of.is_some()).map(|(offset, _)| *offset);
        let end = first_open.unwrap_or(log.next_offset());
        (log.end, log.unstable) = (end, log.next_offset() - end);
        for (offset, Waiting { entry, .. }) in log.waiting.extract_if(..end, |_, _| true) {
            self.queues.values_mut().for_each(|queue| queue.take_in((partition, offset), &entry));
            log.entries.insert(offset, entry);
        }
    }

    /// Whether the message with this id is part of another open transaction than `own`.
    pub(crate) fn is_undecided(&self, id: &str, own: Option<&str>) -> bool {
        let waiting = self.ids.get(id).and_then(|((partition, at), _)| self.logs[*partition as usize].waiting.get(at));
        waiting.and_then(|it| it.part_of.as_deref()).is_some_and(|name| Some(name) != own)
    }

    /// Whether messages from before a growth wait for a transaction.
    pub(crate) fn has_grown_while_held_up(&self) -> bool {
        let mut waiting = self.logs.iter().flat_map(|log| log.waiting.values());
        waiting.any(|it| it.entry.partitions < self.settings.partitions)
    }
}

impl Log {
    /// The offset that the next message or marker gets.
    pub(crate) fn next_offset(&self) -> u64 {
        self.end + self.unstable
    }

    pub(super) fn take_offset(&mut self) -> u64 {
        (self.unstable, self.appended) = (self.unstable + 1, self.appended + 1);
        self.next_offset() - 1
    }
}

fn as_request(v1::Publication { topic, messages }: &v1::Publication) -> v1::PublishRequest {
    v1::PublishRequest { topic: topic.clone(), messages: messages.clone(), ..Default::default() }
}
