use std::collections::BTreeSet;

use proptest::prelude::*;
use tidelog_proto::{GroupId, MemberId, Offset, SettingsChange, TopicId};

use super::*;
use crate::testing::seeded;
use crate::{Attachment, GroupMember, MemberKey, Terms};

pub(super) const GROUP: GroupId = GroupId(1);
const SESSION: Duration = Duration::from_secs(10);
const PROCESSING: Duration = Duration::from_secs(60);

fn key(member: u64) -> MemberKey {
    (GROUP, MemberId(member))
}

fn stream(token: u64) -> Attachment {
    Attachment { broker: NodeId(1), token }
}

fn join_as(member: u64, instance: &str, topics: impl IntoIterator<Item = u64>) -> Command {
    join_in_place_of(None, member, instance, topics)
}

fn join_in_place_of(
    former: Option<u64>,
    member: u64,
    instance: &str,
    topics: impl IntoIterator<Item = u64>,
) -> Command {
    let terms = Terms {
        instance: instance.to_owned(),
        topics: topics.into_iter().map(TopicId).collect(),
        session_timeout: SESSION,
        processing_timeout: PROCESSING,
        ..Terms::default()
    };
    let (group, replaces, attachment) = ("g".to_owned(), former.map(MemberId), stream(member));
    GroupCommand::Join { group, member: MemberId(member), replaces, terms, attachment, offsets: BTreeMap::new() }.into()
}

pub(super) fn join(member: u64) -> Command {
    join_as(member, "", [1])
}

pub(super) fn leave(member: u64) -> Command {
    GroupCommand::Leave { key: key(member), attachment: stream(member) }.into()
}

fn commit(member: u64, partition: u64, offset: u64) -> Command {
    GroupCommand::Commit { key: key(member), offsets: [(PartitionId(partition), Offset(offset))].into() }.into()
}

pub(super) fn set_offset(partition: u64, offset: u64) -> Command {
    GroupCommand::SetOffsets { group: "g".to_owned(), offsets: [(PartitionId(partition), Offset(offset))].into() }
        .into()
}

fn accept(member: &GroupMember) -> Command {
    GroupCommand::Accept { key: member.key, assignment: member.assignment }.into()
}

impl Leader {
    pub(super) fn with_topic(partitions: u32) -> Self {
        let mut leader = Self::with_brokers(2);
        leader.run(create("t", partitions));
        leader
    }

    fn member(&self, member: u64) -> &GroupMember {
        self.catalog.member(key(member)).unwrap()
    }

    pub(super) fn assigned(&self, member: u64) -> Vec<u64> {
        self.member(member).assigned.iter().map(|id| id.0).collect()
    }

    fn groups_and_offsets(&self) -> (usize, usize) {
        (self.catalog.group_count(), self.catalog.offset_count())
    }

    /// Lets every member accept until none has anything to give up, and returns how many partitions were given up.
    fn accept_all(&mut self) -> usize {
        let mut moved = 0;
        for _ in 0..20 {
            let busy: Vec<_> = self.catalog.members().filter(|member| !member.revoked.is_empty()).cloned().collect();
            if busy.is_empty() {
                return moved;
            }
            moved += busy.iter().map(|member| member.revoked.len()).sum::<usize>();
            self.round(false, busy.iter().map(|member| accept(member)).collect());
        }
        panic!("the group does not settle");
    }
}

#[test]
fn a_commit_is_sent_to_no_node_until_its_partition_changes_hands() {
    let mut leader = Leader::with_topic(1);
    [join(1), join(2), commit(1, 1, 5)].into_iter().for_each(|command| leader.run(command));
    let before = leader.catalog.clone();
    leader.run(commit(1, 1, 9));
    assert_eq!(leader.catalog.followed().changes_since(&before.followed()).count(), 0);
    assert_eq!(leader.catalog.committed(GROUP, PartitionId(1)), Some(Offset(9)));

    leader.run(leave(1));
    assert_eq!(leader.assigned(2), [1]);
    assert_eq!(leader.catalog.followed().committed(GROUP, PartitionId(1)), Some(Offset(9)));
    assert!(leader.catalog.changes_since(&before).all(|change| !change.concerns_bookies()));
}

#[test]
fn a_partition_is_given_up_before_it_is_given_out_and_only_its_holder_commits() {
    let mut leader = Leader::with_topic(2);
    leader.run(join(1));
    leader.run(join(2));
    assert_eq!((leader.assigned(1), leader.assigned(2)), (vec![1], vec![]));
    leader.run(commit(1, 2, 5));
    assert_eq!(leader.rejection(commit(2, 2, 6)).code, ErrorCode::MemberLost);

    leader.run(accept(leader.member(1)));
    assert_eq!((leader.assigned(1), leader.assigned(2)), (vec![1], vec![2]));
    assert_eq!(leader.rejection(commit(1, 2, 6)).message, "the member does not hold partition 1 of topic \"t\"");
    leader.run(commit(2, 2, 4));
    assert_eq!(leader.catalog.committed(GROUP, PartitionId(2)), Some(Offset(5)));
}

#[test]
fn accepting_an_earlier_assignment_frees_nothing_that_a_later_one_has_revoked() {
    let mut leader = Leader::with_topic(6);
    leader.run(join(1));
    leader.run(join(2));
    let earlier = accept(leader.member(1));
    leader.run(join(3));
    leader.run(earlier);
    assert_eq!(leader.member(1).revoked.len(), 1);
}

#[test]
fn a_rebalance_ends_at_once_when_the_last_awaited_member_leaves() {
    let mut leader = Leader::with_topic(6);
    leader.round(false, vec![join(1), join(2)]);
    leader.run(join(3));
    leader.run(accept(leader.member(1)));
    leader.run(leave(2));
    assert_eq!([1, 3].map(|member| (leader.assigned(member).len(), leader.member(member).revoked.len())), [(3, 0); 2]);
}

#[test]
fn an_instance_that_restarts_gets_its_partitions_back_and_its_former_self_is_shut_out() {
    let mut leader = Leader::with_topic(4);
    leader.round(false, vec![join_as(1, "a", [1]), join_as(2, "b", [1])]);
    let (had, other) = (leader.assigned(1), leader.member(2).clone());
    leader.run(GroupCommand::Detach { key: key(1), attachment: stream(1) }.into());
    leader.wait(SESSION / 2);
    leader.run(join_in_place_of(Some(1), 3, "a", [1]));
    leader.wait(SESSION);
    assert_eq!((&leader.assigned(3), leader.member(2)), (&had, &other));
    assert_eq!(leader.rejection(commit(1, had[0], 1)).code, ErrorCode::MemberLost);
}

#[test]
fn every_broker_knows_where_an_instance_that_restarts_goes_on() {
    let mut leader = Leader::with_topic(1);
    [join_as(1, "a", [1]), commit(1, 1, 5), commit(1, 1, 9)].into_iter().for_each(|command| leader.run(command));
    leader.run(join_in_place_of(Some(1), 2, "a", [1]));
    assert_eq!(leader.catalog.followed().committed(GROUP, PartitionId(1)), Some(Offset(9)));
}

#[test]
fn a_repeated_join_does_not_take_an_instance_back() {
    let mut leader = Leader::with_topic(1);
    let joins = [(None, 1), (Some(1), 2), (Some(2), 3)].map(|(former, id)| join_in_place_of(former, id, "a", [1]));
    joins.iter().for_each(|join| leader.run(join.clone()));
    let [first, second, last] = joins;
    assert_eq!([first, second].map(|join| leader.rejection(join).code), [ErrorCode::Unavailable; 2]);
    leader.run(last);
    assert_eq!((leader.catalog.members().len(), leader.assigned(3)), (1, vec![1]));
}

#[test]
fn a_member_outlives_its_broker_by_its_session_timeout_and_for_good_on_another_stream() {
    let mut leader = Leader::with_topic(2);
    leader.round(false, vec![join(1), join(2)]);
    leader.lose(NodeId(1));
    leader.wait(TICK);
    leader.wait(SESSION - TICK);
    leader.run(GroupCommand::Attach { key: key(1), attachment: Attachment { broker: NodeId(2), token: 9 } }.into());
    leader.run(leave(1));
    assert_eq!(leader.catalog.members().len(), 2);
    leader.wait(TICK);
    assert_eq!((leader.catalog.members().len(), leader.assigned(1)), (1, vec![1, 2]));
}

#[test]
fn a_member_that_does_not_let_go_is_removed_after_its_processing_timeout() {
    let mut leader = Leader::with_topic(2);
    leader.run(join(1));
    leader.run(join(2));
    leader.wait(TICK);
    leader.wait(PROCESSING - TICK);
    assert!(leader.assigned(2).is_empty());
    leader.wait(TICK);
    assert_eq!(leader.assigned(2), [1, 2]);
}

#[test]
fn the_processing_timeout_starts_again_with_progress_in_a_revoked_partition_only() {
    let mut leader = Leader::with_topic(2);
    leader.run(join(1));
    leader.run(join(2));
    for offset in 1..4 {
        leader.run(commit(1, 2, offset));
        leader.wait(TICK);
        leader.wait(PROCESSING - 2 * TICK);
    }
    leader.run(commit(1, 1, 9));
    assert!(leader.assigned(2).is_empty());
    leader.wait(2 * TICK);
    assert_eq!(leader.assigned(2), [1, 2]);
}

#[test]
fn a_topic_does_not_grow_past_the_room_for_its_groups_offsets() {
    let mut leader = Leader::with_topic(1);
    let start = |number| {
        GroupCommand::SetOffsets { group: format!("g{number}"), offsets: [(PartitionId(1), Offset(0))].into() }.into()
    };
    leader.round(false, (0..2_000).map(start).collect());
    let change = SettingsChange { partitions: Some(1_001), ..SettingsChange::default() };
    let refusal = leader.rejection(Command::UpdateTopic { topic: TopicId(1), change, kafka: Default::default() });
    assert!(refusal.message.contains("2000 groups needs an offset in 1000 more partitions"), "{refusal}");
    assert_eq!((leader.catalog.partitions().len(), leader.groups_and_offsets()), (1, (2_000, 2_000)));
}

#[test]
fn offsets_are_set_from_outside_and_a_group_is_deleted_only_without_members() {
    let mut leader = Leader::with_topic(1);
    assert_eq!(leader.rejection(set_offset(9, 5)).code, ErrorCode::TopicNotFound);
    leader.run(set_offset(1, 5));
    leader.run(join(1));
    assert_eq!(leader.catalog.committed(GROUP, PartitionId(1)), Some(Offset(5)));
    let delete = Command::from(GroupCommand::Delete { group: GROUP });
    assert_eq!(
        [set_offset(1, 2), delete.clone()].map(|command| leader.rejection(command).code),
        [ErrorCode::Conflict; 2]
    );
    leader.run(leave(1));
    leader.run(set_offset(1, 2));
    leader.run(delete);
    assert_eq!(leader.groups_and_offsets(), (0, 0));
}

#[test]
fn a_group_follows_its_topic_through_growth_and_deletion() {
    let mut leader = Leader::with_topic(1);
    leader.run(join(1));
    let change = SettingsChange { partitions: Some(2), ..SettingsChange::default() };
    leader.run(Command::UpdateTopic { topic: TopicId(1), change, kafka: Default::default() });
    assert_eq!((leader.assigned(1), leader.catalog.committed(GROUP, PartitionId(2))), (vec![1, 2], Some(Offset(0))));
    leader.run(Command::erase(TopicId(1)));
    assert_eq!((leader.assigned(1), leader.groups_and_offsets()), (vec![], (1, 0)));
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn one_join_or_leave_moves_no_more_than_evenness_needs(
        sizes in prop::collection::vec(1..20u32, 1..4),
        steps in prop::collection::vec(prop::option::weighted(0.3, any::<prop::sample::Index>()), 1..16),
    ) {
        let (mut leader, mut members) = (Leader::with_brokers(1), Vec::new());
        sizes.iter().enumerate().for_each(|(topic, size)| leader.run(create(&topic.to_string(), *size)));
        let total = sizes.iter().sum::<u32>() as usize;
        for (id, step) in (1..).zip(steps) {
            let needed = match step.filter(|_| members.len() > 1) {
                Some(index) => {
                    leader.run(leave(members.swap_remove(index.index(members.len()))));
                    0
                }
                None => {
                    leader.run(join_as(id, "", 1..=sizes.len() as u64));
                    members.push(id);
                    if members.len() == 1 { 0 } else { total / members.len() }
                }
            };
            prop_assert_eq!(leader.accept_all(), needed);
            let loads: Vec<_> = members.iter().map(|member| leader.assigned(*member).len()).collect();
            prop_assert_eq!(loads.iter().sum::<usize>(), total);
            prop_assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1);
        }
    }

    #[test]
    fn whatever_members_read_and_however_they_come_and_go_no_partition_has_two(
        steps in prop::collection::vec((0..3u8, 1..8u64, prop::collection::btree_set(1..4u64, 1..4)), 1..40),
    ) {
        let mut leader = Leader::with_brokers(1);
        [3, 5, 8].into_iter().for_each(|size| leader.run(create(&size.to_string(), size)));
        for (kind, member, topics) in steps {
            let command = match (kind, leader.catalog.member(key(member))) {
                (_, None) => join_as(member, "", topics),
                (0, Some(_)) => leave(member),
                (_, Some(member)) => accept(member),
            };
            leader.round(false, vec![command]);
            let held: Vec<_> = leader.catalog.members().flat_map(|member| member.held()).collect();
            prop_assert_eq!(held.iter().collect::<BTreeSet<_>>().len(), held.len());
        }
        leader.accept_all();
        for partition in leader.catalog.partitions() {
            let readers = || leader.catalog.members().filter(|member| member.terms.topics.contains(&partition.topic));
            let Some(least) = readers().map(|member| member.assigned.len()).min() else { continue };
            let holder = readers().find(|member| member.holds(partition.id));
            prop_assert!(holder.is_some_and(|holder| holder.assigned.len() <= least + 1));
        }
    }
}
