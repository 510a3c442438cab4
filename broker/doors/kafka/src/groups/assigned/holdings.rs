//! Which partitions a member may be reading.
//!
//! The leader assigns whenever the group changes, and a member hears of it only at its next heartbeat. So a partition may be
//! given and taken again unheard, and nobody must wait for the member to give that one up.

use std::collections::BTreeSet;

use tidelog_metadata::GroupMember;
use tidelog_proto::PartitionId;

type Partitions = BTreeSet<PartitionId>;

#[derive(Default)]
pub(super) struct Holdings {
    /// `None` until the member has told this broker.
    possible: Option<Partitions>,
    /// The last assignment that it has been sent, with its number.
    told: Option<(u64, Partitions)>,
}

impl Holdings {
    /// The member says what it has in an epoch. It may still be taking up the assignment of that epoch.
    pub(super) fn handle_report(&mut self, epoch: u64, mut owned: Partitions) {
        owned.extend(self.told.iter().filter(|(number, _)| *number == epoch).flat_map(|(_, told)| told));
        self.possible = Some(owned);
    }

    /// The member is sent its assignment.
    pub(super) fn handle_telling(&mut self, member: &GroupMember) {
        self.possible.iter_mut().for_each(|possible| possible.extend(&member.assigned));
        self.told = Some((member.assignment, member.assigned.clone()));
    }

    /// The latest assignment up to which the member has given up all that was taken from it, if that frees anything.
    pub(super) fn accepted(&self, member: &GroupMember) -> Option<u64> {
        let possible = self.possible.as_ref()?;
        let kept = member.revoked.iter().filter(|(partition, _)| possible.contains(partition)).map(|(_, by)| *by).min();
        member.revoked.values().copied().filter(|by| kept.is_none_or(|kept| *by < kept)).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MOVING: PartitionId = PartitionId(1);

    fn given() -> GroupMember {
        GroupMember { assignment: 5, assigned: [MOVING].into(), ..GroupMember::default() }
    }

    fn taken() -> GroupMember {
        GroupMember { assignment: 6, revoked: [(MOVING, 6)].into(), ..GroupMember::default() }
    }

    fn joined() -> Holdings {
        let mut holdings = Holdings::default();
        holdings.handle_report(0, Partitions::new());
        holdings
    }

    #[test]
    fn a_partition_is_freed_only_once_a_member_that_has_heard_of_it_has_let_go() {
        let mut holdings = joined();
        holdings.handle_telling(&given());
        assert_eq!(holdings.accepted(&taken()), None);
        // It has not taken the partition up yet, and is about to.
        holdings.handle_report(5, Partitions::new());
        assert_eq!(holdings.accepted(&taken()), None);
        holdings.handle_telling(&taken());
        holdings.handle_report(6, [MOVING].into());
        assert_eq!(holdings.accepted(&taken()), None);
        holdings.handle_report(6, Partitions::new());
        assert_eq!(holdings.accepted(&taken()), Some(6));
    }

    #[test]
    fn nobody_waits_for_a_partition_that_the_member_has_never_heard_of() {
        assert_eq!(joined().accepted(&taken()), Some(6));
        let mut answer_lost = joined();
        answer_lost.handle_telling(&given());
        answer_lost.handle_report(4, Partitions::new());
        assert_eq!(answer_lost.accepted(&taken()), Some(6));
    }

    #[test]
    fn a_new_coordinator_frees_nothing_until_it_is_told() {
        assert_eq!(Holdings::default().accepted(&taken()), None);
    }
}
