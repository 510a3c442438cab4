//! Decides who is in each group, who holds which partition, and which commits count.
//!
//! All of that is in the catalog, and one proposal changes it in one step. So a commit is judged against the very
//! assignment that gives its partition away, and neither a broker's death nor a new leader costs a group a rebalance.

mod assignor;
mod kafka;
mod members;
mod offsets;
mod ranges;
mod timeouts;
mod transactions;

use std::collections::BTreeSet;
use std::sync::Arc;

use tidelog_proto::{Error, GroupId, Offset, Timestamp, TopicId, check_group_name};
use tokio::time::Instant;

pub(super) use self::offsets::check_growth;
use self::timeouts::Timeouts;
pub(super) use self::transactions::forget_ended;
use super::conflict;
use crate::{Catalog, Change, Counters, Group, GroupCommand, GroupMember, KafkaCommand, Refusal, TransactionCommand};

/// Every node holds the whole catalog, so each kind of record has a bound.
const CLUSTER_GROUPS: usize = 100_000;

/// The leader's memory of groups.
#[derive(Default)]
pub(super) struct GroupManager {
    /// The groups whose partitions are to be assigned anew in this round.
    unsettled: BTreeSet<GroupId>,
    timeouts: Timeouts,
}

impl GroupManager {
    pub(super) fn carry_out(&mut self, draft: &mut Catalog, command: GroupCommand) -> Result<(), Refusal> {
        // A copy of the catalog costs nothing, and spares each step from undoing the ones before it.
        let undone_if_refused = |draft: &mut Catalog, steps: &dyn Fn(&mut Catalog) -> Result<GroupId, Refusal>| {
            let mut attempt = draft.clone();
            steps(&mut attempt).inspect(|_| *draft = attempt)
        };
        let is_kafka = |group| draft.has_kafka_members(group);
        match command {
            GroupCommand::Join { group, .. } if draft.group_named(&group).is_some_and(|it| is_kafka(it.id)) => {
                return Err(kafka::mixed(&group));
            }
            GroupCommand::Attach { key, .. } | GroupCommand::Commit { key, .. }
                if draft.roster(key.0).is_some() || draft.member(key).is_some_and(|it| it.terms.kafka.is_some()) =>
            {
                return Err(Error::member_lost().into());
            }
            GroupCommand::Join { group, member, replaces, terms, attachment, offsets } => {
                self.unsettled.insert(undone_if_refused(draft, &|draft| {
                    let group = find_or_create(draft, &group)?;
                    offsets::start(draft, group, &terms.topics, &offsets)?;
                    members::join(draft, (group, member), replaces, terms.clone(), attachment).map(|()| group)
                })?);
            }
            GroupCommand::Attach { key, attachment } => members::attach(draft, key, attachment)?,
            GroupCommand::Detach { key, attachment } => members::detach(draft, key, attachment),
            GroupCommand::Leave { key, attachment } => {
                members::leave(draft, key, attachment);
                self.unsettled.insert(key.0);
            }
            GroupCommand::Commit { key, offsets } => offsets::commit(draft, key, offsets)?,
            GroupCommand::Accept { key, assignment } => {
                members::accept(draft, key, assignment)?;
                self.unsettled.insert(key.0);
            }
            GroupCommand::SetOffsets { group, offsets } => {
                undone_if_refused(draft, &|draft| {
                    let group = find_or_create(draft, &group)?;
                    offsets::set(draft, group, &offsets).map(|()| group)
                })?;
            }
            GroupCommand::Delete { group } => delete(draft, group)?,
        }
        Ok(())
    }

    pub(super) fn carry_out_for_kafka(&mut self, draft: &mut Catalog, command: KafkaCommand) -> Result<(), Refusal> {
        self.unsettled.extend(kafka::carry_out(draft, command)?);
        Ok(())
    }

    pub(super) fn carry_out_for_transaction(
        &mut self,
        draft: &mut Catalog,
        command: TransactionCommand,
        now: Timestamp,
    ) -> Result<(), Refusal> {
        match command {
            TransactionCommand::Pend { transaction, group, by, notes } => {
                transactions::pend(draft, transaction, (&group, by), notes)?
            }
            TransactionCommand::Conclude { transaction, is_commit } => {
                let groups = transactions::conclude(draft, transaction, is_commit, now);
                self.unsettled.extend(groups.into_iter().filter(|group| !draft.has_kafka_members(*group)));
            }
        }
        Ok(())
    }

    /// Starts the groups that read a topic at the beginning of the partitions that it has gained. Wherever a group
    /// started in the others, all that is in these came later.
    pub(super) fn handle_growth(&mut self, draft: &mut Catalog, id: TopicId, old_partitions: usize) {
        let before = draft.clone();
        let Some(topic) = before.topic(id).filter(|topic| topic.partitions.len() > old_partitions) else { return };
        let (old, new) = topic.partitions.split_at(old_partitions);
        for group in offsets::groups_in(&before, old) {
            old.iter().for_each(|partition| offsets::announce(draft, group, *partition));
            new.iter().for_each(|partition| draft.apply(Change::Offset((group, *partition), Offset(0))));
            self.unsettled.insert(group);
        }
        // A Kafka member may not have committed anything yet.
        self.unsettled.extend(before.members().filter(|it| it.terms.topics.contains(&id)).map(|it| it.key.0));
    }

    /// Takes a topic that is about to be deleted from all members.
    pub(super) fn handle_deletion(&mut self, draft: &mut Catalog, id: TopicId) {
        let before = draft.clone();
        let is_gone = |partition: &_| before.partition(*partition).is_some_and(|partition| partition.topic == id);
        for member in before.members().filter(|member| member.terms.topics.contains(&id)) {
            let mut member = GroupMember { assignment: member.assignment + 1, ..GroupMember::clone(member) };
            member.terms.topics.remove(&id);
            member.assigned.retain(|partition| !is_gone(partition));
            member.revoked.retain(|partition, _| !is_gone(partition));
            self.unsettled.insert(member.key.0);
            draft.apply(Change::Member(Arc::new(member)));
        }
    }

    pub(super) fn run(&mut self, draft: &mut Catalog, now: Instant, periodic: bool) {
        if periodic {
            for key in self.timeouts.overdue(draft, now) {
                // A member of a roster is overdue only if no broker has taken its group over.
                match draft.roster(key.0) {
                    Some(_) => kafka::disband(draft, key.0),
                    None => draft.apply(Change::MemberRemoved(key)),
                }
                self.unsettled.insert(key.0);
            }
        }
        self.unsettled.retain(|group| draft.roster(*group).is_none());
        std::mem::take(&mut self.unsettled).into_iter().for_each(|group| assignor::assign(draft, group));
    }
}

/// Comes before the topic is erased.
pub(super) fn remove_offsets(draft: &mut Catalog, topic: TopicId) {
    let before = draft.clone();
    let is_gone = |partition| before.partition(partition).is_some_and(|partition| partition.topic == topic);
    for group in before.groups().map(|group| group.id) {
        for (partition, _) in before.kept_offsets_of(group).filter(|(partition, _)| is_gone(*partition)) {
            draft.apply(Change::OffsetRemoved((group, partition)));
        }
    }
}

fn find_or_create(draft: &mut Catalog, name: &str) -> Result<GroupId, Refusal> {
    if let Some(group) = draft.group_named(name) {
        return Ok(group.id);
    }
    check_group_name(name)?;
    if draft.group_count() >= CLUSTER_GROUPS {
        return Err(conflict(format!("a cluster holds at most {CLUSTER_GROUPS} groups; delete those that are unused")));
    }
    let id = GroupId(draft.counters().last_group.0 + 1);
    draft.apply(Change::Counters(Counters { last_group: id, ..draft.counters() }));
    draft.apply(Change::Group(Arc::new(Group { id, name: name.to_owned() })));
    Ok(id)
}

fn delete(draft: &mut Catalog, group: GroupId) -> Result<(), Refusal> {
    let before = draft.clone();
    if let members @ 1.. = before.members_of(group).count() {
        return Err(conflict(format!("the group has members ({members}); stop them first")));
    }
    if before.has_pending(group) {
        return Err(transactions::has_pending_offsets());
    }
    before.kept_offsets_of(group).for_each(|(partition, _)| draft.apply(Change::OffsetRemoved((group, partition))));
    draft.apply(Change::GroupRemoved(group));
    Ok(())
}
