//! What only Kafka's groups do. Their members have no streams, may assign partitions themselves, and keep a note with each
//! offset.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tidelog_metadata::{Attachment, Command, Group, GroupCommand, GroupMember, KafkaCommand, Note, Roster, Terms};
use tidelog_proto::{Error, GroupId, MemberId, PartitionId, Result};

use super::Groups;
use super::attendance::Seat;
use crate::access::{Caller, rules};

/// Stands for the stream of a Kafka member whose partitions the metadata leader assigns. Once it is dropped, the member
/// has its session timeout to turn up at another broker.
pub struct Presence {
    groups: Groups,
    seat: Seat,
}

impl Presence {
    /// Whether the catalog has the member here.
    pub fn has(&self, member: &GroupMember) -> bool {
        member.attachment == Some(self.seat.attachment)
    }

    /// Records the member as being here, with these terms. Returns it with the partitions that it has then.
    pub async fn enrol(
        &mut self,
        caller: &Caller,
        group: &str,
        terms: Terms,
        is_joining: bool,
    ) -> Result<Arc<GroupMember>> {
        caller.require(rules::COMMIT.on(group))?;
        let (router, (_, member), attachment) = (&self.groups.router, self.seat.key, self.seat.attachment);
        let catalog = router.catalog();
        let mut topics = terms.topics.iter().filter_map(|id| catalog.topic(*id));
        topics.try_for_each(|topic| caller.require(rules::COMMIT_IN_TOPIC.on(&topic.name)))?;
        self.groups
            .propose(KafkaCommand::Enrol { group: group.to_owned(), member, terms, attachment, is_joining })
            .await?;
        let catalog = router.catalog();
        self.seat.key.0 = catalog.group_named(group).ok_or_else(Error::member_lost)?.id;
        catalog.member(self.seat.key).cloned().ok_or_else(Error::member_lost)
    }

    /// Frees the partitions that the assignments up to this one have taken from the member.
    pub async fn accept(&self, assignment: u64) -> Result<()> {
        self.propose(GroupCommand::Accept { key: self.seat.key, assignment }).await
    }

    /// Leaves the member's partitions to the next process with its instance.
    pub async fn step_aside(&self) -> Result<()> {
        self.accept(u64::MAX).await?;
        self.propose(GroupCommand::Detach { key: self.seat.key, attachment: self.seat.attachment }).await
    }

    /// Removes the member, unless it has moved to another broker.
    pub async fn leave(&self) -> Result<()> {
        self.propose(GroupCommand::Leave { key: self.seat.key, attachment: self.seat.attachment }).await
    }

    async fn propose(&self, command: GroupCommand) -> Result<()> {
        Ok(self.groups.router.metadata().propose(command.into()).await.map(drop)?)
    }
}

impl Groups {
    /// A place on this broker for a member that is yet to be [enrolled](Presence::enrol).
    pub fn presence(&self, member: MemberId) -> Presence {
        let attachment = Attachment { broker: self.router.id(), token: self.router.env().random.next_u64() };
        Presence { groups: self.clone(), seat: self.attendance.seat((GroupId(0), member), attachment) }
    }

    /// Has the leader assign from now on among the members of the roster with this token.
    pub async fn convert_roster(&self, group: GroupId, replaces: u64, terms: BTreeMap<MemberId, Terms>) -> Result<()> {
        self.propose(KafkaCommand::Convert { group, replaces, terms }).await
    }

    /// Records the result of a rebalance, unless the group's roster is no longer the one whose token it `replaces`.
    pub async fn record_roster(
        &self,
        group: &str,
        replaces: u64,
        roster: Roster,
        holdings: BTreeMap<MemberId, BTreeSet<PartitionId>>,
    ) -> Result<()> {
        self.propose(KafkaCommand::Record { group: group.to_owned(), replaces, roster: Arc::new(roster), holdings })
            .await
    }

    /// Commits offsets that [`Groups::limit_to_ends`] has passed, `by` a member in a generation or from outside the group.
    pub async fn commit_notes(
        &self,
        caller: &Caller,
        group: &str,
        by: Option<(MemberId, i32)>,
        notes: BTreeMap<PartitionId, Note>,
    ) -> Result<()> {
        caller.require(rules::COMMIT.on(group))?;
        let catalog = self.router.catalog();
        let mut topics = notes.keys().filter_map(|id| catalog.topic(catalog.partition(*id)?.topic));
        topics.try_for_each(|topic| caller.require(rules::COMMIT_IN_TOPIC.on(&topic.name)))?;
        self.propose(KafkaCommand::Commit { group: group.to_owned(), by, notes }).await
    }

    /// Removes a group's offsets in some partitions.
    pub async fn delete_offsets(
        &self,
        caller: &Caller,
        group: &Group,
        partitions: BTreeSet<PartitionId>,
    ) -> Result<()> {
        caller.admit(rules::DELETE_OFFSETS.on(&group.name)).await?;
        self.propose(KafkaCommand::DeleteOffsets { group: group.id, partitions }).await
    }

    async fn propose(&self, command: KafkaCommand) -> Result<()> {
        self.router.metadata().propose(Command::Kafka(command)).await?;
        Ok(())
    }
}
