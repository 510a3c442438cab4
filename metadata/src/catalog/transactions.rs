//! The little that the catalog has of transactions: their coordinators' partitions, and the offsets that they commit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use tidelog_proto::{GroupId, LogKind, PartitionId, ProducerId, Timestamp, TopicId, TransactionId};

use super::kafka::difference;
use super::{Catalog, Change, Note, Partition, Topic};

/// The topic whose partitions are the coordinators. No client can give a topic this name, and it is in no list.
pub const COORDINATORS: &str = "$transactions";

/// The offsets that a producer's latest transaction commits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pending {
    /// The transaction's number.
    pub number: u64,
    /// Empty once it has ended.
    pub groups: BTreeMap<GroupId, PendingOffsets>,
    /// When that was, by the cluster's clock. The record stays for a while, to turn late requests away.
    pub ended_at: Option<Timestamp>,
}

/// Those of one group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PendingOffsets {
    /// By partition.
    pub notes: BTreeMap<PartitionId, Note>,
    /// They are a native member's, whose offsets never go back.
    pub only_raises: bool,
}

impl Pending {
    fn offsets(&self) -> impl Iterator<Item = (GroupId, PartitionId, &Note)> {
        self.groups.iter().flat_map(|(group, it)| it.notes.iter().map(|(partition, note)| (*group, *partition, note)))
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.offsets().map(|(.., note)| note.size_bytes()).sum::<usize>()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct TransactionRecords {
    pub(super) coordinators: Option<TopicId>,
    pending: OrdMap<ProducerId, Arc<Pending>>,
    by_group: OrdSet<(GroupId, PartitionId, ProducerId)>,
    size_bytes: usize,
}

impl TransactionRecords {
    pub(super) fn set_pending(&mut self, producer: ProducerId, new: Option<Arc<Pending>>) {
        if let Some(old) = self.pending.remove(&producer) {
            old.offsets().for_each(|(group, partition, _)| _ = self.by_group.remove(&(group, partition, producer)));
            self.size_bytes -= old.size_bytes();
        }
        if let Some(new) = new {
            self.by_group.extend(new.offsets().map(|(group, partition, _)| (group, partition, producer)));
            self.size_bytes += new.size_bytes();
            self.pending.insert(producer, new);
        }
    }

    /// The records of the open transactions that commit offsets of a group.
    pub(super) fn pending_in(&self, group: GroupId) -> impl Iterator<Item = Change> {
        let all = (group, PartitionId(0), ProducerId(0))..=(group, PartitionId(u64::MAX), ProducerId(u64::MAX));
        let producers: BTreeSet<_> = self.by_group.range(all).map(|(.., producer)| *producer).collect();
        producers.into_iter().map(|producer| Change::Pending(producer, self.pending.get(&producer).cloned()))
    }

    pub(super) fn changes_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = Change> + 'a {
        difference(&earlier.pending, &self.pending).map(|(producer, pending)| Change::Pending(producer, pending))
    }
}

impl Catalog {
    /// The topic called [`COORDINATORS`], which the first transaction creates.
    pub fn coordinators(&self) -> Option<&Arc<Topic>> {
        self.topic(self.transactions.coordinators?)
    }

    /// Whether a partition's sealed segments may have markers, aborted messages or open transactions.
    pub fn has_transactions(&self, partition: PartitionId) -> bool {
        self.log(partition, LogKind::Messages).rev().find_map(|it| it.seal).is_some_and(|seal| seal.has_transactions)
    }

    /// Whether a partition's sealed segments are sure to have no open transaction. One that has is not covered.
    pub fn is_stable(&self, partition: &Partition) -> bool {
        let newest = self.log(partition.id, LogKind::Messages).rev().find_map(|it| Some((it.id.number, it.seal?)));
        newest.is_none_or(|(number, seal)| !seal.has_transactions || number < partition.upkeep.covered)
    }

    /// Whether an open transaction commits an offset of the group in this partition.
    pub fn is_pending(&self, group: GroupId, partition: PartitionId) -> bool {
        let any = (group, partition, ProducerId(0))..=(group, partition, ProducerId(u64::MAX));
        self.transactions.by_group.range(any).next().is_some()
    }

    /// The open transactions that commit offsets.
    pub fn pending_transactions(&self) -> impl Iterator<Item = TransactionId> {
        let open = self.all_pending().filter(|(_, pending)| pending.ended_at.is_none());
        open.map(|(producer, pending)| TransactionId { producer, number: pending.number })
    }

    pub(crate) fn has_pending(&self, group: GroupId) -> bool {
        let later = self.transactions.by_group.range((group, PartitionId(0), ProducerId(0))..).next();
        later.is_some_and(|(found, ..)| *found == group)
    }

    pub(crate) fn pending(&self, producer: ProducerId) -> Option<&Pending> {
        self.transactions.pending.get(&producer).map(Arc::as_ref)
    }

    pub(crate) fn all_pending(&self) -> impl Iterator<Item = (ProducerId, &Pending)> {
        self.transactions.pending.iter().map(|(producer, pending)| (*producer, &**pending))
    }

    pub(crate) fn pending_bytes(&self) -> usize {
        self.transactions.size_bytes
    }
}
