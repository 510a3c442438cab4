//! What only Kafka's groups do. Their members assign partitions themselves, and keep a text with each offset.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tidelog_metadata::{Command, Group, KafkaCommand, Note, Roster};
use tidelog_proto::{MemberId, PartitionId, Result};

use super::Groups;
use crate::access::{Caller, rules};

impl Groups {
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
