//! Groups' committed offsets, of which brokers follow only the part that they cannot ask for.
//!
//! Every broker has an *announced* offset for each partition of each group. It tells which topics the group reads, and
//! where a member begins in a partition that it is given. The commits since then stay with the metadata service, and go
//! only to a broker that asks: see [`MetadataClient::sync_groups`](crate::MetadataClient::sync_groups).

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use tidelog_proto::{GroupId, Offset, PartitionId};

use super::{Catalog, Change, Topic};

impl Catalog {
    /// The next offset that a group is to read in a partition. In a catalog that is only followed, it may be an old one.
    pub fn committed(&self, group: GroupId, partition: PartitionId) -> Option<Offset> {
        self.commits.get(&(group, partition)).copied().or_else(|| self.announced(group, partition))
    }

    /// A group's committed offsets, in order of partition id.
    pub fn offsets_of(&self, group: GroupId) -> impl Iterator<Item = (PartitionId, Offset)> {
        let is_deleted = |id| self.partition(id).is_some_and(|partition| self.is_deleted(partition.topic));
        let has_any = self.deleted_topics().next().is_some();
        self.kept_offsets_of(group).filter(move |(id, _)| !(has_any && is_deleted(*id)))
    }

    /// The same, with those in deleted topics.
    pub fn kept_offsets_of(&self, group: GroupId) -> impl Iterator<Item = (PartitionId, Offset)> {
        self.offsets.range(all_of(group)).map(|(key, announced)| (key.1, *self.commits.get(key).unwrap_or(announced)))
    }

    /// The topics in which a group has offsets, in order of name.
    pub fn topics_of(&self, group: GroupId) -> Vec<&Arc<Topic>> {
        let ids: BTreeSet<_> = self.offsets_of(group).filter_map(|(id, _)| Some(self.partition(id)?.topic)).collect();
        let mut topics: Vec<_> = ids.into_iter().filter_map(|id| self.topic(id)).collect();
        topics.sort_by_key(|topic| &topic.name);
        topics
    }

    pub(crate) fn announced(&self, group: GroupId, partition: PartitionId) -> Option<Offset> {
        self.offsets.get(&(group, partition)).copied()
    }

    /// What a broker needs, on top of what it follows, to know a group's offsets and their notes.
    ///
    /// It has what is pending too. The broker may have followed a transaction's end by the time this arrives, and would
    /// take the offset from before that for a stable one.
    pub(crate) fn unannounced(&self, group: GroupId) -> impl Iterator<Item = Change> {
        let commits = self.commits.range(all_of(group)).map(|(key, offset)| Change::Commit(*key, Some(*offset)));
        commits.chain(self.kafka.notes_in(all_of(group))).chain(self.transactions.pending_in(group))
    }

    /// How many committed offsets all groups have together.
    pub(crate) fn offset_count(&self) -> usize {
        self.offsets.len()
    }

    /// A note lasts only as long as the offset that it came with.
    pub(super) fn drop_outdated_note(&mut self, key @ (group, partition): (GroupId, PartitionId)) {
        if self.note(group, partition).is_some_and(|note| Some(note.offset) != self.committed(group, partition)) {
            self.kafka.set_note(key, None);
        }
    }
}

fn all_of(group: GroupId) -> RangeInclusive<(GroupId, PartitionId)> {
    (group, PartitionId(0))..=(group, PartitionId(u64::MAX))
}
