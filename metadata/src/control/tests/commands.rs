//! `Leader::run` repeats each command, and `Leader::refusal` checks that nothing changed.

use tidelog_proto::LogKind::{Messages, State};
use tidelog_proto::{EntryId, LogKind, Offset, SegmentId, SettingsChange, TopicId};

use super::*;
use crate::Seal;

const TOPIC: TopicId = TopicId(1);
const PARTITION: PartitionId = PartitionId(1);
const EPOCH: Epoch = Epoch(1);

fn with_topic() -> Leader {
    let mut leader = Leader::with_brokers(1);
    leader.run(create("orders", 1));
    leader
}

fn id(log: LogKind, number: u64) -> SegmentId {
    SegmentId { partition: PARTITION, log, number }
}

fn open(log: LogKind, number: u64) -> Command {
    Command::OpenSegment { id: id(log, number), epoch: EPOCH, ensemble: BOOKIES.into() }
}

fn seal(log: LogKind, number: u64, first: u64, next: u64) -> Command {
    let (end, first_offset, next_offset) = (EntryId(next.abs_diff(first)), Offset(first), Offset(next));
    let seal = Seal { end, first_offset, next_offset, ..Seal::default() };
    Command::SealSegment { id: id(log, number), epoch: EPOCH, seal }
}

fn update(partitions: Option<u32>, replicas: Option<u32>) -> Command {
    Command::UpdateTopic {
        topic: TOPIC,
        change: SettingsChange { partitions, replicas, ..SettingsChange::default() },
        kafka: Default::default(),
    }
}

fn numbers(leader: &Leader, log: LogKind) -> Vec<u64> {
    leader.catalog.log(PARTITION, log).map(|segment| segment.id.number).collect()
}

#[test]
fn creating_a_topic_again_tells_whether_it_is_the_same() {
    let mut leader = with_topic();
    let again =
        |settings| Command::CreateTopic { name: "orders".into(), settings, token: 2, kafka: Default::default() };
    assert_eq!(leader.round(false, vec![again(TopicSettings::default())]), [Ok(Outcome::Existed)]);
    let error = leader.rejection(again(TopicSettings { partitions: 4, compact: true, ..TopicSettings::default() }));
    assert_eq!(error.code, ErrorCode::TopicExists);
    assert!(error.message.ends_with("`partitions` is 1, not 4; `compact` is false, not true"), "{error}");
    assert_eq!(leader.rejection(create("a/b", 1)).code, ErrorCode::InvalidArgument);
}

#[test]
fn replicas_need_bookies_that_are_neither_lost_nor_leaving() {
    let mut leader = with_topic();
    assert_eq!(leader.rejection(update(None, Some(5))).code, ErrorCode::NotEnoughBookies);
    leader.lose(BOOKIES[0]);
    leader.run(create("while-one-is-down", 1));
    leader.run(Command::SetLeaving { node: BOOKIES[1], leaving: true });
    assert_eq!(leader.rejection(create("refused", 1)).code, ErrorCode::NotEnoughBookies);
    leader.run(update(Some(2), None));
    assert_eq!(leader.rejection(Command::SetLeaving { node: NodeId(9), leaving: true }).code, ErrorCode::NotFound);
}

#[test]
fn a_topic_grows_and_its_ids_are_never_used_again() {
    let mut leader = with_topic();
    leader.run(open(Messages, 0));
    leader.run(open(State, 0));
    leader.run(update(Some(3), None));
    assert_eq!(leader.catalog.partitions().map(|partition| partition.number).collect::<Vec<_>>(), [0, 1, 2]);
    assert_eq!(leader.rejection(update(Some(2), None)).code, ErrorCode::Conflict);

    leader.run(Command::erase(TOPIC));
    assert_eq!((leader.catalog.partitions().len(), leader.catalog.segments().count()), (0, 0));
    leader.run(create("orders", 1));
    assert_eq!(leader.catalog.topic_named("orders").unwrap().partitions, [PartitionId(4)]);
    assert!(leader.catalog.is_segment_deleted(id(Messages, 0)));
    assert_eq!(leader.rejection(update(Some(4), None)).code, ErrorCode::TopicNotFound);
    assert_eq!(leader.refusal(open(Messages, 1)), Refusal::Deposed);
}

#[test]
fn a_segment_opens_in_turn_on_different_registered_bookies() {
    let mut leader = with_topic();
    let on =
        |ensemble: &[NodeId]| Command::OpenSegment { id: id(Messages, 0), epoch: EPOCH, ensemble: ensemble.into() };
    for bad in [on(&[]), on(&[BOOKIES[0]; 2]), on(&[NodeId(1)]), on(&[NodeId(9)]), open(Messages, 1)] {
        leader.rejection(bad);
    }
    leader.run(open(Messages, 0));
    assert_eq!(leader.rejection(on(&BOOKIES[..1])).code, ErrorCode::Conflict);
}

#[test]
fn seals_come_in_order_continue_each_other_and_never_change() {
    let mut leader = with_topic();
    (0..3).for_each(|number| leader.run(open(Messages, number)));
    for bad in [seal(Messages, 1, 0, 5), seal(Messages, 1, 0, 0), seal(Messages, 0, 1, 5), seal(Messages, 3, 0, 0)] {
        assert_eq!(leader.rejection(bad).code, ErrorCode::Conflict);
    }
    leader.run(seal(Messages, 0, 0, 5));
    leader.run(seal(Messages, 1, 0, 0));
    for bad in [seal(Messages, 0, 0, 6), seal(Messages, 0, 0, 0), seal(Messages, 1, 5, 6), seal(Messages, 2, 5, 4)] {
        assert_eq!(leader.rejection(bad).code, ErrorCode::Conflict);
    }
    leader.run(seal(Messages, 2, 5, 9));
    assert_eq!(numbers(&leader, Messages), [0, 2]);
    leader.rejection(open(Messages, 1));
}

#[test]
fn trimming_removes_only_sealed_state_before_the_kept_segment() {
    let mut leader = with_topic();
    (0..4).for_each(|number| leader.run(open(State, number)));
    (0..2).for_each(|number| leader.run(seal(State, number, 7, 8)));
    leader.run(Command::RecordCheckpoint {
        segment: id(State, 1),
        entry: EntryId(0),
        covered: 0,
        keep_from: None,
        epoch: EPOCH,
    });
    assert_eq!(numbers(&leader, State), [1, 2, 3]);
    leader.run(Command::RecordCheckpoint {
        segment: id(State, 3),
        entry: EntryId(0),
        covered: 0,
        keep_from: None,
        epoch: EPOCH,
    });
    assert_eq!(numbers(&leader, State), [2, 3]);
    leader.rejection(Command::RecordCheckpoint {
        segment: id(Messages, 1),
        entry: EntryId(0),
        covered: 0,
        keep_from: None,
        epoch: EPOCH,
    });
}

#[test]
fn an_old_epoch_changes_no_segment() {
    let mut leader = with_topic();
    leader.run(open(Messages, 0));
    leader.run(Command::Release { partition: PARTITION, epoch: EPOCH });
    let released = leader.catalog.partition(PARTITION).unwrap();
    assert_eq!((released.owner, released.epoch), (Some(NodeId(1)), Epoch(2)));
    let trim = Command::RecordCheckpoint {
        segment: id(State, 1),
        entry: EntryId(0),
        covered: 0,
        keep_from: None,
        epoch: EPOCH,
    };
    let from_the_future = Command::Release { partition: PARTITION, epoch: Epoch(3) };
    for late in [open(Messages, 0), open(Messages, 1), seal(Messages, 0, 0, 5), trim, from_the_future] {
        assert_eq!(leader.refusal(late), Refusal::Deposed);
    }
}

#[test]
fn a_member_is_replaced_only_after_the_seal_and_only_once() {
    let mut leader = with_topic();
    let [spare, other_spare] = [NodeId(104), NodeId(105)];
    [spare, other_spare].into_iter().for_each(|id| leader.hear(registration(id, NodeRole::Bookie)));
    let replace = |old, new| Command::ReplaceMember { segment: id(Messages, 0), old, new };
    leader.run(open(Messages, 0));
    leader.rejection(replace(BOOKIES[1], spare));
    leader.run(seal(Messages, 0, 0, 5));
    leader.rejection(replace(BOOKIES[1], BOOKIES[2]));
    leader.rejection(replace(BOOKIES[1], NodeId(9)));
    leader.run(replace(BOOKIES[1], spare));
    leader.rejection(replace(BOOKIES[1], other_spare));
    assert_eq!(leader.catalog.segment(id(Messages, 0)).unwrap().ensemble, [BOOKIES[0], spare, BOOKIES[2]]);
}

#[test]
fn commands_on_topics_and_segments_survive_the_wire() {
    for command in [
        create("orders", 3),
        update(Some(4), None),
        Command::erase(TOPIC),
        open(State, 2),
        seal(Messages, 3, 4, 9),
        Command::RecordCheckpoint {
            segment: id(State, 2),
            entry: EntryId(0),
            covered: 0,
            keep_from: None,
            epoch: Epoch(5),
        },
        Command::Release { partition: PARTITION, epoch: Epoch(5) },
        Command::ReplaceMember { segment: id(Messages, 3), old: BOOKIES[0], new: BOOKIES[1] },
        Command::SetLeaving { node: BOOKIES[0], leaving: true },
    ] {
        assert_eq!(Command::try_from(pb::Command::from(command.clone())), Ok(command));
    }
}
