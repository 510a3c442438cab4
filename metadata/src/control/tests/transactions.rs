use tidelog_proto::{Offset, ProducerId, TransactionId};

use super::groups::{GROUP, join, leave, set_offset};
use super::*;
use crate::{Committer, Note};

fn id(number: u64) -> TransactionId {
    TransactionId { producer: ProducerId(7), number }
}

/// An offset in the only partition, by a member or by nobody.
fn pend(number: u64, member: Option<u64>, offset: u64) -> Command {
    let by = Committer { member: member.map(tidelog_proto::MemberId), generation: None };
    let notes = [(PartitionId(1), Note { offset: Offset(offset), text: "".into(), leader_epoch: None })].into();
    Command::Transaction(TransactionCommand::Pend { transaction: id(number), group: "g".to_owned(), by, notes })
}

fn conclude(number: u64, is_commit: bool) -> Command {
    Command::Transaction(TransactionCommand::Conclude { transaction: id(number), is_commit })
}

fn committed(leader: &Leader) -> Option<Offset> {
    leader.catalog.committed(GROUP, PartitionId(1))
}

#[test]
fn an_offset_counts_once_it_is_committed_and_a_late_one_never() {
    let mut leader = Leader::with_topic(1);
    [pend(1, None, 5), conclude(1, false), pend(2, None, 6)].into_iter().for_each(|command| leader.run(command));
    leader.run(conclude(1, true));
    assert_eq!((committed(&leader), leader.catalog.is_pending(GROUP, PartitionId(1))), (None, true));
    leader.run(conclude(2, true));
    assert_eq!((committed(&leader), leader.catalog.is_pending(GROUP, PartitionId(1))), (Some(Offset(6)), false));

    assert_eq!(leader.rejection(pend(2, None, 9)).code, ErrorCode::TransactionEnded);
    [set_offset(1, 2), conclude(2, true)].into_iter().for_each(|command| leader.run(command));
    assert_eq!(committed(&leader), Some(Offset(2)));
}

#[test]
fn offsets_that_were_read_before_a_commit_are_pending_at_a_broker_that_has_followed_it() {
    let mut leader = Leader::with_topic(1);
    [pend(1, None, 5), conclude(1, true), pend(2, None, 6)].into_iter().for_each(|command| leader.run(command));
    let read = Vec::from_iter(leader.catalog.unannounced(GROUP));
    leader.run(conclude(2, true));
    let mut at_broker = leader.catalog.clone();
    read.into_iter().for_each(|change| at_broker.apply(change));
    assert!(at_broker.is_pending(GROUP, PartitionId(1)));
}

#[test]
fn a_partition_whose_offset_is_pending_goes_to_nobody_until_the_outcome_is_known() {
    let mut leader = Leader::with_topic(1);
    [join(1), join(2)].into_iter().for_each(|command| leader.run(command));
    assert_eq!(leader.rejection(pend(1, Some(2), 5)).code, ErrorCode::MemberLost);
    [pend(1, Some(1), 5), leave(1)].into_iter().for_each(|command| leader.run(command));
    assert!(leader.assigned(2).is_empty());

    leader.run(conclude(1, true));
    assert_eq!(leader.assigned(2), [1]);
    assert_eq!(leader.catalog.followed().committed(GROUP, PartitionId(1)), Some(Offset(5)));
}
