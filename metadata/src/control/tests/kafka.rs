//! Groups whose members are Kafka clients. Topic 1 has the partitions 1 to 4.

use std::sync::Arc;

use tidelog_proto::{GroupId, MemberId, Offset, TopicId};

use super::*;
use crate::{Attachment, KafkaCommand, KafkaTerms, Note, Roster, Seat, Terms};

const GROUP: GroupId = GroupId(1);
const SESSION: Duration = Duration::from_secs(10);

/// Broker 1 records a generation, whose number is its token too, with one partition for each member.
fn record(replaces: u64, generation: u64, members: &[(u64, u64)]) -> Command {
    let protocols = vec![("range".to_owned(), "subscription".into())];
    let seat = Seat { session_timeout: SESSION, protocols, assignment: "assignment".into(), ..Seat::default() };
    let seats = members.iter().map(|(id, _)| (MemberId(*id), seat.clone())).collect();
    let roster =
        Roster { token: generation, coordinator: NodeId(1), generation: generation as i32, seats, ..Roster::default() };
    let holdings = members.iter().map(|(id, partition)| (MemberId(*id), [PartitionId(*partition)].into())).collect();
    Command::Kafka(KafkaCommand::Record { group: "g".to_owned(), replaces, roster: Arc::new(roster), holdings })
}

fn commit(by: Option<(u64, i32)>, partition: u64, offset: u64, text: &str) -> Command {
    let notes =
        [(PartitionId(partition), Note { offset: Offset(offset), text: text.into(), leader_epoch: None })].into();
    let by = by.map(|(member, generation)| (MemberId(member), generation));
    Command::Kafka(KafkaCommand::Commit { group: "g".to_owned(), by, notes })
}

fn set_offset(partition: u64, offset: u64) -> Command {
    GroupCommand::SetOffsets { group: "g".to_owned(), offsets: [(PartitionId(partition), Offset(offset))].into() }
        .into()
}

fn native_join() -> Command {
    let terms = Terms { topics: [TopicId(1)].into(), session_timeout: SESSION, ..Terms::default() };
    let attachment = Attachment { broker: NodeId(1), token: 9 };
    GroupCommand::Join {
        group: "g".to_owned(),
        member: MemberId(9),
        replaces: None,
        terms,
        attachment,
        offsets: BTreeMap::new(),
    }
    .into()
}

fn with_members() -> Leader {
    let mut leader = Leader::with_brokers(2);
    leader.run(create("t", 4));
    leader.run(record(0, 1, &[(1, 1), (2, 2)]));
    leader
}

fn holdings(leader: &Leader) -> Vec<Vec<u64>> {
    leader.catalog.members_of(GROUP).map(|member| member.held().map(|id| id.0).collect()).collect()
}

#[test]
fn of_two_coordinators_one_records_and_only_its_members_commit() {
    let mut leader = with_members();
    leader.run(commit(Some((1, 1)), 1, 10, ""));
    leader.run(record(1, 2, &[(2, 1), (3, 2)]));
    assert_eq!(leader.rejection(record(1, 3, &[(1, 1)])).code, ErrorCode::Conflict);
    for fenced in [Some((1, 1)), Some((1, 3)), Some((2, 1)), None] {
        assert_eq!(leader.rejection(commit(fenced, 1, 99, "")).code, ErrorCode::MemberLost, "{fenced:?}");
    }
    leader.run(commit(Some((2, 2)), 1, 5, ""));
    assert_eq!(leader.catalog.committed(GROUP, PartitionId(1)), Some(Offset(5)));
}

#[test]
fn others_set_offsets_only_where_no_member_reads() {
    let mut leader = with_members();
    let delete =
        |id| Command::Kafka(KafkaCommand::DeleteOffsets { group: GROUP, partitions: [PartitionId(id)].into() });
    for refused in [set_offset(1, 7), delete(1), GroupCommand::Delete { group: GROUP }.into()] {
        assert_eq!(leader.rejection(refused).code, ErrorCode::Conflict);
    }
    [commit(None, 3, 7, ""), delete(3), record(1, 0, &[]), set_offset(1, 7)].into_iter().for_each(|it| leader.run(it));
    assert_eq!(leader.catalog.offsets_of(GROUP).collect::<Vec<_>>(), [(PartitionId(1), Offset(7))]);
}

#[test]
fn kafka_and_native_members_do_not_mix() {
    let mut leader = with_members();
    assert!(leader.rejection(native_join()).message.contains("Kafka and native members"));
    let (key, attachment) = ((GROUP, MemberId(1)), Attachment { broker: NodeId(2), token: 1 });
    assert_eq!(leader.rejection(GroupCommand::Attach { key, attachment }.into()).code, ErrorCode::MemberLost);
    leader.run(commit(None, 3, 0, ""));
    leader.run(Command::UpdateTopic {
        topic: TopicId(1),
        change: tidelog_proto::SettingsChange { partitions: Some(6), ..Default::default() },
        kafka: Default::default(),
    });
    assert_eq!(holdings(&leader), [[1], [2]], "the native assignor leaves the group alone");

    leader.run(record(1, 0, &[]));
    leader.run(native_join());
    assert!(leader.rejection(record(0, 2, &[(1, 1)])).message.contains("Kafka and native members"));
}

#[test]
fn a_group_that_no_broker_coordinates_is_disbanded_after_a_session() {
    let mut leader = with_members();
    leader.wait(10 * SESSION);
    leader.lose(NodeId(1));
    leader.wait(TICK);
    assert_eq!(holdings(&leader), [[1], [2]]);
    leader.wait(SESSION);
    assert!(holdings(&leader).is_empty() && leader.catalog.roster(GROUP).is_none());
}

#[test]
fn a_group_with_a_coordinator_stays_even_if_a_member_is_reported_to_have_no_stream() {
    let mut leader = with_members();
    let attachment = Attachment { broker: NodeId(1), token: 0 };
    leader.run(GroupCommand::Detach { key: (GROUP, MemberId(1)), attachment }.into());
    (0..3).for_each(|_| leader.wait(SESSION));
    assert_eq!(holdings(&leader), [[1], [2]]);
}

#[test]
fn a_note_lasts_as_long_as_its_offset_also_for_a_watcher_that_skips_versions() {
    let mut leader = with_members();
    let steps = [commit(None, 3, 1, "a"), commit(None, 3, 2, "a"), set_offset(3, 1), commit(None, 3, 1, "b")];
    let mut seen = vec![Catalog::default()];
    for (step, note) in steps.into_iter().zip([Some("a"), Some("a"), None, Some("b")]) {
        leader.run(step);
        assert_eq!(leader.catalog.note(GROUP, PartitionId(3)).map(|note| &*note.text), note);
        for earlier in &seen {
            let mut watcher = Catalog::clone(earlier);
            leader
                .catalog
                .changes_since(earlier)
                .for_each(|it| watcher.apply(pb::Change::from(it).try_into().unwrap()));
            watcher.version = leader.catalog.version;
            assert_eq!(watcher, leader.catalog);
        }
        seen.push(leader.catalog.clone());
    }
    [record(1, 0, &[]), Command::erase(TopicId(1))].into_iter().for_each(|it| leader.run(it));
    assert_eq!(leader.catalog.kafka_bytes(), 0);
}

#[test]
fn commands_survive_the_wire() {
    for command in [record(1, 2, &[(1, 1)]), commit(Some((1, 2)), 3, 4, "a"), commit(None, 3, 4, "")] {
        assert_eq!(Command::try_from(pb::Command::from(command.clone())), Ok(command));
    }
}

fn kafka_terms(instance: &str, topics: &[u64], kafka: KafkaTerms) -> Terms {
    Terms {
        instance: instance.to_owned(),
        topics: topics.iter().copied().map(TopicId).collect(),
        session_timeout: SESSION,
        processing_timeout: SESSION,
        kafka: Some(Arc::new(kafka)),
        ..Terms::default()
    }
}

const COORDINATOR: Attachment = Attachment { broker: NodeId(1), token: 7 };

fn enrol(member: u64, terms: Terms) -> Command {
    let (group, member) = ("g".to_owned(), MemberId(member));
    Command::Kafka(KafkaCommand::Enrol { group, member, terms, attachment: COORDINATOR, is_joining: true })
}

fn accept(member: u64) -> Command {
    GroupCommand::Accept { key: (GROUP, MemberId(member)), assignment: u64::MAX }.into()
}

fn epoch(leader: &Leader, member: u64) -> i32 {
    leader.catalog.member((GROUP, MemberId(member))).unwrap().assignment as i32
}

#[test]
fn a_member_of_the_consumer_protocol_commits_where_it_holds_and_never_where_another_does() {
    let mut leader = Leader::with_brokers(1);
    leader.run(create("t", 2));
    leader.run(enrol(1, kafka_terms("", &[1], KafkaTerms::default())));
    let first = epoch(&leader, 1);
    assert_eq!(leader.catalog.offsets_of(GROUP).count(), 0, "it chooses where it starts");
    leader.run(enrol(2, kafka_terms("", &[1], KafkaTerms::default())));
    leader.run(commit(Some((1, first)), 2, 10, ""));
    leader.run(accept(1));
    assert_eq!(holdings(&leader), [[1], [2]]);
    for fenced in [(1, first), (1, epoch(&leader, 1)), (2, epoch(&leader, 2) + 1), (3, 1)] {
        assert_eq!(leader.rejection(commit(Some(fenced), 2, 5, "")).code, ErrorCode::MemberLost, "{fenced:?}");
    }
    assert_eq!(leader.rejection(native_join()).code, ErrorCode::Conflict);
}

#[test]
fn ranges_put_the_same_partition_of_several_topics_on_one_member() {
    let mut leader = Leader::with_brokers(1);
    ["t", "u"].into_iter().for_each(|name| leader.run(create(name, 3)));
    for (member, wants_ranges) in [(1, None), (2, Some(true))] {
        leader.run(enrol(member, kafka_terms("", &[1, 2], KafkaTerms { wants_ranges, ..KafkaTerms::default() })));
    }
    leader.run(accept(1));
    assert_eq!(holdings(&leader), [vec![1, 2, 4, 5], vec![3, 6]]);
}

#[test]
fn an_instance_passes_on_with_its_partitions_only_once_it_has_left() {
    let mut leader = Leader::with_brokers(1);
    leader.run(create("t", 2));
    let as_instance = |member| enrol(member, kafka_terms("first", &[1], KafkaTerms::default()));
    leader.run(as_instance(1));
    assert_eq!(leader.rejection(as_instance(2)).code, ErrorCode::Conflict);
    leader.run(GroupCommand::Detach { key: (GROUP, MemberId(1)), attachment: COORDINATOR }.into());
    leader.run(as_instance(2));
    assert_eq!((holdings(&leader), epoch(&leader, 2)), (vec![vec![1, 2]], 1));
}

#[test]
fn converted_members_keep_their_partitions_and_their_commits_count() {
    let mut leader = with_members();
    leader.run(record(1, 5, &[(1, 1), (2, 2)]));
    let guest = || kafka_terms("", &[1], KafkaTerms { is_classic: true, ..KafkaTerms::default() });
    let convert = |replaces| {
        Command::Kafka(KafkaCommand::Convert {
            group: GROUP,
            replaces,
            terms: [1, 2].map(|id| (MemberId(id), guest())).into(),
        })
    };
    assert_eq!(leader.rejection(convert(1)).code, ErrorCode::Conflict);
    leader.run(convert(5));
    assert_eq!((leader.catalog.roster(GROUP), holdings(&leader)), (None, vec![vec![1, 3], vec![2, 4]]));
    leader.run(commit(Some((2, 5)), 2, 10, ""));
    assert_eq!(leader.rejection(record(0, 6, &[(1, 1)])).code, ErrorCode::Conflict);
}
