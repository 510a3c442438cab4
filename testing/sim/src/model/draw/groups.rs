//! Groups and their members.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::join_request::Request;
use tidelog_proto::wire::v1::join_response::Event;
use tidelog_proto::{Error, dead_letter};
use tokio::time::timeout;

use super::Conversation;
use super::transactions::spans_growth;
use crate::door::next;
use crate::model::spec::Membership;
use crate::model::{Answer, Model, Sequence};

const JOIN: &str = "Groups/Join";
const NAMES: [&str; 3] = ["g", "x", "eu/g: 1"];

/// A member with unread messages gets some within this time.
const POLL_PATIENCE: Duration = Duration::from_secs(5);

type Member = Conversation<v1::JoinRequest, v1::JoinResponse>;

impl Sequence {
    pub(super) fn any_group(&self) -> String {
        let existing = self.maybe(1, &Vec::from_iter(self.model.groups.keys().cloned()));
        existing.filter(|_| !self.dice.one_in(8)).unwrap_or_else(|| self.dice.pick(&NAMES).to_owned())
    }

    /// Any but a group's own dead-letter topic.
    pub(super) fn topic_for_group(&self) -> String {
        let topic = self.any_topic();
        topic
            .strip_suffix(".group.dlq")
            .or(topic.strip_suffix(".group-hex.dlq"))
            .and_then(|it| it.rsplit_once('.'))
            .map_or(&*topic, |(source, _)| source)
            .to_owned()
    }

    pub(super) async fn join(&mut self) -> Result<()> {
        let topic = self.topic_for_group();
        let hello = v1::Hello {
            group: self.any_group(),
            from: self.maybe(2, &[self.any_position(&topic).into()]),
            topics: vec![topic],
            instance: self.maybe(3, &["first"]).unwrap_or_default().to_owned(),
            session_timeout: self.maybe_seconds(3, &[60]),
            processing_timeout: self.maybe_seconds(3, &[60]),
            member_id: 0,
            max_messages: self.dice.pick(&[0, 1, 3]),
            label: self.maybe(3, &["a host"]).unwrap_or_default().to_owned(),
        };
        // A transaction that ends while the member waits must not change where that starts, or what there is to read.
        let (group, topic) = (&hello.group, &hello.topics[0]);
        let may_wait = hello.from.is_none() && self.caller.is_none() && !self.gets_letters(topic);
        self.end_transactions(|model, open| {
            let is_in_the_way = !may_wait || open.topics().any(|it| it == topic);
            (open.offsets.contains_key(group) && is_in_the_way) || spans_growth(model, open)
        })
        .await?;
        let membership = self.be_member(hello.clone()).await;
        self.record(JOIN, hello, membership, Model::join);
        Ok(())
    }

    /// Joins, reads and commits a few pages or all that there is, and leaves. It may commit in transactions.
    async fn be_member(&mut self, hello: v1::Hello) -> Answer<Membership> {
        let logs = self.model.topics.get(&hello.topics[0]).map(|topic| topic.logs.clone()).unwrap_or_default();
        let group = hello.group.clone();
        let mut member = self.converse(JOIN, v1::JoinRequest { request: Some(Request::Hello(hello)) }).await?;
        let assignment = self.until_all_are_assigned(&mut member, &group, logs.len()).await?;
        self.tell(&member, Request::Heartbeat(v1::Heartbeat { number: 1, cut_off: false }));
        let mut positions = BTreeMap::from_iter(assignment.partitions.iter().map(|it| (it.partition, it.offset)));
        let mut membership = Membership { assigned: assignment.partitions, ..Membership::default() };
        if let Some(at) = self.maybe(4, &membership.assigned) {
            let past_the_end = v1::PartitionOffset { offset: logs[at.partition as usize].next_offset() + 1, ..at };
            membership.overshoot = Some(self.commit(&mut member, past_the_end).await?.unwrap_or_default().code);
        }
        for _ in 0..self.dice.pick(&[0, 1, 3, 100]) {
            if positions.iter().all(|(partition, offset)| *offset >= logs[*partition as usize].end) {
                break;
            }
            self.tell(&member, Request::Poll(v1::Poll {}));
            let page = loop {
                let unread = |error: Error| error.within(format_args!("at {positions:?}"));
                match hear(&mut member).await.map_err(unread)? {
                    Event::Messages(page) => break page,
                    Event::Missed(missed) => membership.missed.push(missed),
                    _ => {}
                }
            };
            let reached = page.next_offset.clone().unwrap_or_default();
            positions.insert(reached.partition, reached.offset);
            membership.pages.push(page);
            if !self.model.producers.is_empty() && self.dice.one_in(3) {
                let commit =
                    v1::OffsetCommit { group: group.clone(), member_id: assignment.member_id, offsets: vec![reached] };
                let request =
                    v1::TransactRequest { actions: Some(v1::Actions { commit: vec![commit], ..Default::default() }) };
                let _: v1::TransactResponse = self.door().call("Transactions/Transact", request).await?;
                continue;
            }
            self.commit(&mut member, reached).await?.map_or(Ok(()), |error| Err(Error::from(error)))?;
        }
        self.tell(&member, Request::Leave(v1::Leave {}));
        while next(&mut member.answers).await?.is_some() {}
        Ok(membership)
    }

    /// Ends the transactions that commit offsets of the group, once the member has been given what it need not wait for.
    async fn until_all_are_assigned(
        &mut self,
        member: &mut Member,
        group: &str,
        count: usize,
    ) -> Answer<v1::Assignment> {
        let pending = self.model.transactions.iter().filter(|(_, open)| open.offsets.contains_key(group));
        let mut pending = Vec::from_iter(pending.map(|(name, _)| self.model.producers[name].current.clone()));
        loop {
            let Event::Assignment(assignment) = hear(member).await? else { panic!("a member waits for an assignment") };
            self.tell(member, Request::Accept(v1::Accept { assignment: assignment.number }));
            for transaction in pending.drain(..) {
                self.end(transaction).await;
            }
            if assignment.partitions.len() >= count {
                return Ok(assignment);
            }
        }
    }

    fn tell(&mut self, member: &Member, request: Request) {
        self.say(JOIN, member, v1::JoinRequest { request: Some(request) });
    }

    /// Returns the refusal, if there is one.
    async fn commit(&mut self, member: &mut Member, offset: v1::PartitionOffset) -> Answer<Option<v1::Error>> {
        self.tell(member, Request::Commit(v1::Commit { offsets: vec![offset] }));
        loop {
            if let Event::Committed(committed) = hear(member).await? {
                return Ok(committed.error);
            }
        }
    }

    pub(super) async fn commit_offsets(&mut self) -> Result<()> {
        let topic = self.topic_for_group();
        let (partition, offset) = self.any_place(&topic);
        let offsets = vec![v1::PartitionOffset { topic, partition, offset }];
        let request = v1::CommitOffsetsRequest { group: self.any_group(), offsets };
        drop(self.call("Groups/CommitOffsets", request, Model::commit_offsets).await);
        Ok(())
    }

    pub(super) async fn seek_group(&mut self) -> Result<()> {
        let topic = self.topic_for_group();
        let (to, partition) = (Some(self.any_position(&topic).into()), self.any_place(&topic).0);
        let topic = self.maybe(1, &[topic.clone(), topic, String::new()]).unwrap_or_default();
        let partitions = Vec::from_iter(self.maybe(2, &[partition]).filter(|_| !topic.is_empty()));
        let (group, dry_run) = (self.any_group(), self.dice.one_in(2));
        let request = v1::SeekGroupRequest { group: group.clone(), to, topic, partitions, dry_run, moves: Vec::new() };
        let moves = self.call("Groups/SeekGroup", request, Model::seek_group).await.unwrap_or_default().moves;
        if dry_run && !moves.is_empty() {
            if self.dice.one_in(2) {
                self.commit_offsets().await?
            } else {
                self.publish().await?
            }
            let request = v1::SeekGroupRequest { group, moves, ..Default::default() };
            drop(self.call("Groups/SeekGroup", request, Model::confirm_group_seek).await);
        }
        Ok(())
    }

    /// Members give up on messages before the group is described, and between that and the redrive.
    pub(super) async fn redrive_group(&mut self) -> Result<()> {
        let group = self.any_group();
        self.give_up(&group).await?;
        let shown = self.seen.groups.get(&group).filter(|_| self.dice.one_in(2));
        let until = shown.map(|shown| shown.dead_letter_ends.clone()).unwrap_or_default();
        self.give_up(&group).await?;
        drop(self.call("Groups/RedriveGroup", v1::RedriveGroupRequest { group, until }, Model::redrive_group).await);
        Ok(())
    }

    /// Most often publishes a dead letter of the group, as a member does.
    async fn give_up(&mut self, group: &str) -> Result<()> {
        let read = Vec::from_iter(self.model.topics_read(group));
        let Some(topic) = self.maybe(1, &read).filter(|_| !self.dice.one_in(3)) else { return Ok(()) };
        let (name, settings) = (dead_letter::group_topic(&topic, group)?, Some(dead_letter::topic_settings(1).into()));
        let request = v1::CreateTopicRequest { name: name.clone(), settings };
        drop(self.call("Topics/CreateTopic", request, Model::create_topic).await);
        let mut messages = vec![self.any_message(true)];
        self.drop_undecided_ids(&name, &mut messages, None);
        let request = v1::PublishRequest { topic: name, messages, ..Default::default() };
        drop(self.call("Messages/Publish", request, Model::publish).await);
        self.come_to_rest().await
    }

    pub(super) async fn delete_group(&mut self) -> Result<()> {
        let request = v1::DeleteGroupRequest { name: self.any_group() };
        drop(self.call("Groups/DeleteGroup", request, Model::delete_group).await);
        Ok(())
    }
}

async fn hear(member: &mut Member) -> Answer<Event> {
    let answer = timeout(POLL_PATIENCE, next(&mut member.answers)).await.unwrap_or(Ok(None))?;
    answer.and_then(|answer| answer.event).ok_or_else(|| Error::unavailable("the member has waited in vain"))
}
