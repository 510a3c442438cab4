//! Counts which entries of one segment a majority of its ensemble has.

use tidelog_metadata::majority_of;
use tidelog_proto::{EntryId, NodeId};

/// How far each member of an ensemble has come.
#[derive(Debug)]
pub(crate) struct Quorum {
    members: Vec<Member>,
}

#[derive(Debug)]
struct Member {
    bookie: NodeId,
    /// It has flushed every entry before this one.
    flushed: EntryId,
    /// It missed an entry. A bookie holds no gaps, so it gets no more of this segment.
    left_behind: bool,
}

impl Quorum {
    pub(crate) fn new(ensemble: &[NodeId]) -> Self {
        let is_distinct = (0..ensemble.len()).all(|at| !ensemble[..at].contains(&ensemble[at]));
        assert!(is_distinct && !ensemble.is_empty(), "a majority of an ensemble is so many disks");
        Self {
            members: ensemble
                .iter()
                .map(|&bookie| Member { bookie, flushed: EntryId(0), left_behind: false })
                .collect(),
        }
    }

    /// `bookie` has flushed `entry`, and so every earlier one. That counts even if it has been left behind since.
    pub(crate) fn handle_stored(&mut self, bookie: NodeId, entry: EntryId) {
        if let Some(member) = self.member(bookie) {
            member.flushed = member.flushed.max(entry + 1);
        }
    }

    pub(crate) fn handle_failed(&mut self, bookie: NodeId) {
        if let Some(member) = self.member(bookie) {
            member.left_behind = true;
        }
    }

    /// The end of the entries that a majority has flushed.
    pub(crate) fn confirmed(&self) -> EntryId {
        let holders = |end: &EntryId| self.members.iter().filter(|member| member.flushed >= *end).count();
        self.ends().filter(|end| holders(end) >= majority_of(self.members.len())).max().unwrap_or_default()
    }

    /// The end of the entries that any member has flushed.
    pub(crate) fn flushed_anywhere(&self) -> EntryId {
        self.ends().max().unwrap_or_default()
    }

    /// The members that are still sent entries.
    pub(crate) fn followers(&self) -> impl Iterator<Item = NodeId> {
        self.members.iter().filter(|member| !member.left_behind).map(|member| member.bookie)
    }

    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    /// Whether another entry could be confirmed.
    pub(crate) fn has_majority(&self) -> bool {
        self.followers().count() >= majority_of(self.members.len())
    }

    fn ends(&self) -> impl Iterator<Item = EntryId> {
        self.members.iter().map(|member| member.flushed)
    }

    fn member(&mut self, bookie: NodeId) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| member.bookie == bookie)
    }
}
