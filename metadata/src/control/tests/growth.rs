use tidelog_proto::limits::ID_WINDOW;
use tidelog_proto::{EntryId, LogKind, Offset, SettingsChange, SubscriptionSettings, TopicId};

use super::*;
use crate::{Growth, Seal, Topic};

const TOPIC: TopicId = TopicId(1);

fn update(change: SettingsChange) -> Command {
    Command::UpdateTopic { topic: TOPIC, change, kafka: Default::default() }
}

fn grow(partitions: u32) -> Command {
    update(SettingsChange { partitions: Some(partitions), ..SettingsChange::default() })
}

impl Leader {
    fn grown(&self) -> &Topic {
        self.catalog.topic(TOPIC).unwrap()
    }

    fn release_all(&mut self) {
        let asked = self.catalog.partitions().filter(|partition| partition.successor.is_some());
        let releases = asked.map(|partition| Command::Release { partition: partition.id, epoch: partition.epoch });
        self.round(false, releases.collect());
    }
}

#[test]
fn a_growth_is_complete_only_once_no_old_epoch_can_store_more() {
    let mut leader = Leader::with_brokers(2);
    leader.run(create("t", 2));
    let first = leader.catalog.partition(PartitionId(1)).unwrap().clone();
    let id = first.next_segment(LogKind::Messages);
    leader.run(Command::OpenSegment { id, epoch: first.epoch, ensemble: BOOKIES.into() });
    leader.run(grow(3));
    leader.release_all();
    assert_eq!(leader.catalog.partition(first.id).unwrap().owner, first.owner);

    // A new leader finds the growth, and the segment that the old epoch left open holds it up.
    leader.controller = Controller::new(leader.now);
    leader.wait(TICK);
    assert!(leader.grown().is_growing());
    let seal = Seal { end: EntryId(1), next_offset: Offset(7), ..Seal::default() };
    leader.run(Command::SealSegment { id, epoch: Epoch(first.epoch.0 + 1), seal });
    assert!(!leader.grown().is_growing());
    assert_eq!(leader.grown().growths, [Growth { ends: vec![Offset(7), Offset(0)] }]);
    assert!(leader.grown().earlier_counts().eq([2]));
}

#[test]
fn an_empty_topic_remembers_no_growth_and_needs_no_owner_for_one() {
    for brokers in [0, 1] {
        let mut leader = Leader::with_brokers(brokers);
        leader.run(create("t", 2));
        leader.run(grow(3));
        leader.run(grow(5));
        leader.release_all();
        assert!(!leader.grown().is_growing() && leader.grown().growths.is_empty());
    }
}

#[test]
fn former_numbers_of_partitions_are_kept_for_as_long_as_ids_hold_whatever_the_wall_clock_says() {
    let mut leader = Leader::with_brokers(1);
    leader.run(create("t", 2));
    for partitions in [3, 5] {
        leader.run(grow(partitions));
        leader.release_all();
        leader.time = leader.time.plus(100 * ID_WINDOW);
        leader.wait(ID_WINDOW);
    }
    assert_eq!(leader.grown().former_partitions, [2, 3]);
    // A new leader does not know how long ago that was.
    leader.controller = Controller::new(leader.now);
    [TICK, ID_WINDOW].into_iter().for_each(|time| leader.wait(time));
    assert_eq!(leader.grown().former_partitions, [2, 3]);
    leader.wait(TICK);
    assert!(leader.grown().former_partitions.is_empty());
}

#[test]
fn a_stored_topic_with_former_numbers_of_partitions_keeps_opening() {
    let stored = <pb::Topic as prost::Message>::decode(&include_bytes!("../../../fixtures/topic-grown-v2.bin")[..]);
    let topic = <Topic as crate::wire::Wire<_>>::from_wire(Some(stored.unwrap()), "topic").unwrap();
    assert_eq!((topic.partitions.len(), topic.former_partitions), (5, vec![2, 3]));
}

#[test]
fn a_topic_does_not_grow_past_the_room_for_its_subscriptions_queues() {
    let mut leader = Leader::with_brokers(1);
    leader.run(create("t", 1));
    for token in 0..500 {
        let (name, settings) = (format!("s{token}"), Box::new(SubscriptionSettings::new("t", "s")));
        let starts = BTreeMap::new();
        leader.run(
            SubscriptionCommand::Create { topic: TOPIC, name, settings, token, starts, worker: None, sqs: None }.into(),
        );
    }
    assert!(leader.rejection(grow(2_001)).message.contains("at most 1000000 partitions in all"));
    leader.run(grow(2_000));
}
