//! Groups: their members, and which partitions each holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tidelog_proto::{GroupId, MemberId, NodeId, PartitionId, TopicId};

use super::{Catalog, Change, KafkaTerms, difference};

/// Consumers that share partitions and commit offsets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// Its id.
    pub id: GroupId,
    /// Its name.
    pub name: String,
}

/// Names a member in the whole cluster.
pub type MemberKey = (GroupId, MemberId);

/// What a member asks for when it joins.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// A name that outlasts its process, or empty.
    pub instance: String,
    /// For people.
    pub label: String,
    /// What it reads.
    pub topics: BTreeSet<TopicId>,
    /// How long it keeps its partitions without a stream.
    pub session_timeout: Duration,
    /// How long it may take to give a partition up.
    pub processing_timeout: Duration,
    /// Present for a Kafka member that is in no roster.
    pub kafka: Option<Arc<KafkaTerms>>,
}

/// One stream of a member, or of a subscription's worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Attachment {
    /// The broker that it is on.
    pub broker: NodeId,
    /// Random, so that what is said about an earlier stream does not count for a later one.
    pub token: u64,
}

/// A consumer in a group. No two members of a group hold the same partition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GroupMember {
    /// Its group and id.
    pub key: MemberKey,
    /// What it has asked for.
    pub terms: Terms,
    /// `None` while it has no stream.
    pub attachment: Option<Attachment>,
    /// Rises whenever `assigned` changes.
    pub assignment: u64,
    /// The partitions that it is to read.
    pub assigned: BTreeSet<PartitionId>,
    /// Those that it is to give up and still holds, each with the number of the first assignment without it.
    pub revoked: BTreeMap<PartitionId, u64>,
}

impl GroupMember {
    /// Whether it may commit in the partition.
    pub fn holds(&self, partition: PartitionId) -> bool {
        self.assigned.contains(&partition) || self.revoked.contains_key(&partition)
    }

    /// The partitions that it may commit in.
    pub fn held(&self) -> impl Iterator<Item = PartitionId> {
        self.assigned.iter().chain(self.revoked.keys()).copied()
    }
}

impl Catalog {
    /// A group, by id.
    pub fn group(&self, id: GroupId) -> Option<&Arc<Group>> {
        self.groups.get(&id)
    }

    /// A group, by name.
    pub fn group_named(&self, name: &str) -> Option<&Arc<Group>> {
        self.group(*self.group_names.get(name)?)
    }

    /// All groups, in order of name.
    pub fn groups(&self) -> impl Iterator<Item = &Arc<Group>> {
        self.group_names.values().filter_map(|id| self.group(*id))
    }

    /// A member.
    pub fn member(&self, key: MemberKey) -> Option<&Arc<GroupMember>> {
        self.members.get(&key)
    }

    /// The members of all groups.
    pub fn members(&self) -> impl ExactSizeIterator<Item = &Arc<GroupMember>> {
        self.members.values()
    }

    /// The members of one group, in order of id.
    pub fn members_of(&self, group: GroupId) -> impl Iterator<Item = &Arc<GroupMember>> {
        self.members.range((group, MemberId(0))..=(group, MemberId(u64::MAX))).map(|(_, member)| member)
    }

    /// The member of a group that has this instance. None has the empty one.
    pub fn member_as(&self, group: GroupId, instance: &str) -> Option<&Arc<GroupMember>> {
        self.members_of(group).take_while(|_| !instance.is_empty()).find(|member| member.terms.instance == instance)
    }

    /// The part of [`Catalog::changes_since`] that is about members.
    pub fn member_changes_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = Change> + 'a {
        difference(&earlier.members, &self.members, Change::Member, Change::MemberRemoved)
    }

    pub(crate) fn group_count(&self) -> usize {
        self.groups.len()
    }
}
